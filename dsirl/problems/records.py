"""[choices] and [preferences]: a file of data, and which of its columns hold what."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from dsirl.data import Demonstrations, Preferences
from dsirl.data.cells import as_index
from dsirl.data.columns import distinct, for_each_cell
from dsirl.data.rows import kinds_of
from dsirl.data.sheets import Sheet, as_keyword
from dsirl.data.sources import Default, read_file_columns, resolve_roles
from dsirl.data.vocabulary import Vocabulary
from dsirl.inputs import expand_path, register_input
from dsirl.problems import coding, filters
from dsirl.problems.sections import Section


class Records:
    """Nothing is read until it is needed, so a problem can simulate its own data."""

    kind: ClassVar[Any]
    required: ClassVar[tuple[str, ...]]
    usual: ClassVar[tuple[str, ...]]  # read if the file has them

    def __init__(self, section: Section, path: Path | None, extra: str | None = None) -> None:
        """`extra` is a column of numbers that the environment needs."""
        roles = (*self.required, *self.usual, "time")
        self.section = section.allow("file", "sheet", "where", "first_time", *coding.KEYS, *roles)
        self.path = expand_path(path) if path else section.path("file")
        self.extra, self.where = extra, section.section("where", default={})
        self.roles, self.optional = resolve_roles({role: self._get_column_name(role) for role in roles})
        if len(set(self.roles.values())) < len(self.roles):
            section.fail("", f"gives one column two roles: {self.roles}. Give each its own.")
        self.first_time = section.get("first_time", int, default=None)
        if self.first_time not in (None, 0, 1):
            section.fail("first_time", f"is {self.first_time}, but must be 0 or 1.")
        if self.first_time is not None and "time" not in self.roles:
            section.fail("first_time", 'is set, but `time` is not. Name that column, as in time = "round".')

    def _get_column_name(self, role: str) -> str | Default | None:
        if role not in self.required and self.section.entries.get(role) is False:
            return None
        if role not in self.usual:
            return self.section.get(role, str, default=role if role in self.required else None)
        return self.section.get(role, str, default=Default.IF_PRESENT)

    @functools.cached_property
    def whole(self) -> Sheet:
        others = filters.columns_of(self.where)
        if self.extra:
            others[self.extra] = "amount"
        optional, tab = set(self.optional) - others.keys(), self.section.get("sheet", str, default=None)
        kinds = others | kinds_of(self.roles)
        if "time" not in self.section and "time" not in map(as_keyword, kinds):
            kinds["time"] = "label"  # only to check the order of the rows
            optional.add("time")
        return read_file_columns(self.path, tab, kinds, optional)

    @functools.cached_property
    def columns(self) -> dict[str, str]:
        """Those that the file has, by role."""
        return {role: name for role, name in self.roles.items() if name in self.whole.columns}

    @functools.cached_property
    def kept(self) -> np.ndarray:
        return filters.passing(self.where, self.whole)

    @functools.cached_property
    def sheet(self) -> Sheet:
        """The rows that are kept, with names in place of any codes."""
        sheet = self.whole if self.kept.all() else self.whole.select(self.kept)
        for role in "state", "action":
            sheet = coding.decoded(self.section, role, sheet, self.holding(role))
        return sheet

    def holding(self, role: str) -> list[str]:
        """The columns of states, or of actions."""
        return [name for own, name in self.columns.items() if own in (role, f"next_{role}")]

    def read(self, states: Vocabulary, actions: Vocabulary, use: Callable[[Any], Any]) -> Any:
        """What `use` makes of the data. Whether it refuses them tells how they may be numbered."""
        countings = [
            coding.Counting(self.section, role, self.sheet, self.holding(role), names)
            for role, names in (("state", states), ("action", actions))
        ]

        def read(sheet: Sheet) -> Any:
            return use(self._build(sheet, state_names=states, action_names=actions))

        return coding.from_zero(read, self.sheet, countings, self.section.prefix.rstrip("."))

    def _build(self, sheet: Sheet, **names: Any) -> Any:
        # `sheet` also has the columns of `where`, which must get no role by default.
        roles = dict.fromkeys(self.usual) | self.columns
        if "time" in self.section:
            roles.setdefault("time", None)
        data = self.kind.from_sheet(lambda *_: sheet, first_time=self.first_time, **roles | names)
        return dataclasses.replace(
            data,
            has_ambiguous_times=self._has_ambiguous_times,
            sources=register_input(self.path) + register_input(self.section.file),
        )

    @functools.cached_property
    def _has_ambiguous_times(self) -> bool:
        """The rows that `where` leaves out are evidence too."""
        if self.first_time is not None or "time" not in self.columns:
            return False
        times = self.whole[self.columns["time"]]
        if times.dtype.kind != "i":
            times = for_each_cell(as_index, times, float)
        return bool(times[times >= 0].min() == 1)

    def _groups(self, unit: str) -> pd.Series:
        """The number of each row's episode or pair, whether it is kept or not."""
        keys = [self.whole[self.columns[role]] for role in ("subject", unit) if role in self.columns]
        return pd.Series(distinct(keys)[1])

    def account(self, data: Any) -> str:
        """What became of every row. It names no folder, since a report is passed on."""
        subjects = f" of {len(data.groups('subject')[0]):,} subjects" if data.has("subject") else ""
        others = {
            "Rows that only give a last state": self._finals(data),
            "Rows that `where` left out": len(self.whole) - len(self.sheet),
            "Rows above the header, taken for a title": self.whole.titles,
        }
        counts = "".join(f" {kind}: {count:,}." for kind, count in others.items() if count)
        return f"Read {self._counted(data)}{subjects} from {self.path.name}.{counts}"

    def _counted(self, data: Any) -> str:
        raise NotImplementedError

    def _finals(self, data: Any) -> int:
        raise NotImplementedError


class Choices(Records):
    kind, required, usual = Demonstrations, ("state", "action"), ("next_state", "episode", "subject")

    @property
    def _is_in_file_order(self) -> bool:
        return "episode" in self.columns and "time" not in self.columns

    def _build(self, sheet: Sheet, **names: Any) -> Any:
        if not self._is_in_file_order or self.kept.all():
            return super()._build(sheet, **names)
        # Rows on either side of one that was left out must not pass for neighbours.
        episodes = self._groups("episode")
        times = episodes.groupby(episodes).cumcount().to_numpy()[self.kept]
        return super()._build(sheet.with_columns({"": times}), time="", **names)

    def check_together(self) -> None:
        """Where no transitions are known, nothing else shows that two episodes share a label."""
        if self._is_in_file_order and "next_state" not in self.columns:
            episodes = self._groups("episode")
            self.whole.refuse(
                (episodes.duplicated() & episodes.diff().ne(0)).to_numpy() & self.kept,
                "this episode's label was used further up. If it is another episode, name the `subject` "
                "column; if it is the same, name the `time` column.",
            )

    def _counted(self, data: Any) -> str:
        episodes = f" in {len(data.groups('episode')[0]):,} episodes" if data.has("episode") else ""
        return f"{len(data):,} choices{episodes}"

    def _finals(self, data: Any) -> int:
        return len(self.sheet) - len(data)


class Pairs(Records):
    kind, required, usual = Preferences, ("pair", "segment", "state", "action", "label"), ("subject",)

    def _build(self, sheet: Sheet, **names: Any) -> Any:
        if not self.kept.all():
            pairs = self._groups("pair")
            self.whole.refuse(
                pairs.isin(pairs[self.kept]).to_numpy() & ~self.kept,
                "`where` leaves this row out, but keeps others with its pair's label. Give each pair its own "
                "label, and the same value in all its rows of the columns in `where`.",
            )
        return super()._build(sheet, **names)

    def _counted(self, data: Any) -> str:
        return f"{len(data):,} pairs ({(data.labels == 0.5).sum():,} tied)"

    def _finals(self, data: Any) -> int:
        return len(self.sheet) - data.lengths.sum()
