"""What every kind of data shares: rows that have labels, and so fall into groups."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, Self

import numpy as np
from jaxtyping import Float, Int, Shaped

from dsirl.data.columns import refuse_rows, to_python_values
from dsirl.data.export import export_table
from dsirl.data.files import Kind
from dsirl.data.sources import SheetReader, read_file_columns
from dsirl.data.vocabulary import Vocabulary
from dsirl.inputs import InputFile, expand_path, register_input

if TYPE_CHECKING:
    import pandas as pd

Grouping = Literal["row", "episode", "subject", "task"]
Names = str | Iterable[str] | None
Labels = Shaped[np.ndarray, "rows"] | None
Numbers = Int[np.ndarray, "rows"]


class Rows:
    """Observations that a model can be fitted to."""

    def __len__(self) -> int:
        raise NotImplementedError

    def select(self, rows: Int[np.ndarray, "chosen"]) -> Self:
        """The rows with these numbers."""
        raise NotImplementedError

    def refuse(self, wrong: np.ndarray, problem: str) -> None:
        """Raise a ValueError that names the first row that is wrong, if any is."""
        raise NotImplementedError

    def has(self, by: Grouping) -> bool:
        """Whether the rows have such labels."""
        raise NotImplementedError

    def groups(self, by: Grouping) -> tuple[list, Numbers]:
        """The sorted labels of the groups, and the number of each row's group."""
        raise NotImplementedError

    def tables(self) -> "list[Table]":
        """The data of each kind, in the order of their rows."""
        raise NotImplementedError

    def rows_by(self, by: Grouping) -> dict[Any, Int[np.ndarray, "chosen"]]:
        labels, numbers = self.groups(by)
        rows = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
        return dict(zip(labels, rows, strict=True))

    def split(self, *, by: Grouping = "subject") -> dict[Any, Self]:
        """Each group's own data, by label: what `fit_many` takes."""
        return {label: self.select(rows) for label, rows in self.rows_by(by).items()}


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Table(Rows):
    """Rows of one kind. Every array in it has them as its first axis.

    Attributes:
        subjects: The label of who chose; `None` if that is not known.
        episodes: The label of each row's episode; `None` if the rows are independent.
        tasks: The label of each row's task; `None` if there is only one.
        covariates: Other numbers that describe each row, by name.
        origin: What to call the place that a row came from, in messages.
        positions: Each row's number or label in that place.
        state_names, action_names: What the states and the actions are called; `None` if only by number.
        has_ambiguous_times: Whether the times started at 1 and no `first_time` was given. A subset inherits
            this, since its own smallest time is no evidence.
        sources: The files that the rows were read from, which `to_csv` does not replace.
    """

    subjects: Labels
    episodes: Labels = None
    tasks: Labels
    covariates: dict[str, Float[np.ndarray, "rows *each"]]
    origin: str
    positions: Shaped[np.ndarray, "rows"]
    state_names: Vocabulary | None = None
    action_names: Vocabulary | None = None
    has_ambiguous_times: bool = False
    sources: tuple[InputFile, ...] = ()

    @classmethod
    def from_sheet(cls, read: SheetReader) -> Self:
        raise NotImplementedError

    @classmethod
    def _read_file(cls, path: str | os.PathLike, sheet: str | None, names: dict[str, Any]) -> Self:
        sources = register_input(path := expand_path(path))
        data = cls.from_sheet(functools.partial(read_file_columns, path, sheet), **names)
        return dataclasses.replace(data, sources=sources)

    def __len__(self) -> int:
        return len(self.positions)

    def __add__(self, other: Any) -> "Joint":
        if not isinstance(other, Table) or type(other) is type(self):
            raise ValueError(
                "+ joins Demonstrations with Preferences. For more of one kind, join their frames."
            )
        return Joint(sorted([self, other], key=lambda table: type(table).__name__))

    def to_frame(self) -> "pd.DataFrame":
        raise NotImplementedError

    def _build_frame(self, columns: dict[str, Any], rows: Numbers | slice) -> "pd.DataFrame":
        """A data frame of `columns`, followed by the covariates of `rows`."""
        import pandas as pd

        if duplicates := columns.keys() & self.covariates.keys():
            raise ValueError(
                f"The covariate {min(duplicates)!r} has the name of another column of these data. Rename it."
            )
        covariates = {
            name: values[rows] if values.ndim == 1 else list(values[rows])
            for name, values in self.covariates.items()
        }
        return pd.DataFrame(columns | covariates)

    def to_csv(self, path: str | os.PathLike | BinaryIO) -> None:
        """Write `to_frame()` atomically, compressed if `path` has a suffix such as .gz.

        Raises:
            ValueError: If the data were read from `path`, or if `from_csv` would not read them back.
        """
        export_table(self, path)

    def tables(self) -> "list[Table]":
        return [self]

    def select(self, rows: Int[np.ndarray, "chosen"]) -> Self:
        columns = {name: cells[rows] for name, cells in vars(self).items() if isinstance(cells, np.ndarray)}
        covariates = {name: cells[rows] for name, cells in self.covariates.items()}
        return dataclasses.replace(self, covariates=covariates, **columns)  # type: ignore[arg-type]

    def has(self, by: Grouping) -> bool:
        return getattr(self, f"{by}s", None) is not None

    def groups(self, by: Grouping) -> tuple[list, Numbers]:
        """Each subject and task may have an episode 1, so an episode's label includes theirs."""
        import pandas as pd

        if by not in ("row", "episode", "subject", "task"):
            raise ValueError(f'by is {by!r}; choose "row", "episode", "subject" or "task".')
        if by == "row" or (by == "episode" and self.episodes is None):
            return list(range(len(self))), np.arange(len(self))
        if not self.has(by):
            raise ValueError(f"These data have no {by}s. Pass `{by}s`, or name the `{by}` column.")
        keys = getattr(self, f"{by}s")
        if by == "episode" and (within := [it for it in (self.subjects, self.tasks) if it is not None]):
            keys = pd.MultiIndex.from_arrays([*within, keys])
        numbers, labels = pd.factorize(keys, sort=True)
        return to_python_values(labels), numbers

    def refuse(self, wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            refuse_rows(
                wrong.reshape(len(self), -1).any(axis=1),
                lambda row: f"{self.origin} {self.positions[row]}",
                lambda row: self._describe(row, problem),
            )

    def _describe(self, row: int, problem: str) -> str:
        return problem


@dataclasses.dataclass(frozen=True, eq=False)
class Joint(Rows):
    """`demonstrations + preferences`. Its rows are those of the demonstrations, and then the pairs."""

    kinds: list[Table]

    def __len__(self) -> int:
        return sum(map(len, self.kinds))

    def tables(self) -> list[Table]:
        return self.kinds

    def select(self, rows: Int[np.ndarray, "chosen"]) -> Any:
        chosen, (first, second) = np.arange(len(self))[rows], self.kinds
        own = (
            first.select(chosen[chosen < len(first)]),
            second.select(chosen[chosen >= len(first)] - len(first)),
        )
        return Joint(list(own)) if all(map(len, own)) else max(own, key=len)

    def refuse(self, wrong: np.ndarray, problem: str) -> None:
        for table, own in zip(self.kinds, np.split(wrong, [len(self.kinds[0])]), strict=True):
            table.refuse(own, problem)

    def has(self, by: Grouping) -> bool:
        return (any if by == "episode" else all)(table.has(by) for table in self.kinds)

    def groups(self, by: Grouping) -> tuple[list, Numbers]:
        """A subject or a task is the same in both kinds. Each pair is an episode, labelled ("pair", row)."""
        import pandas as pd

        (labels, numbers), (others, own) = (table.groups(by) for table in self.kinds)
        numbers = np.concatenate([numbers, own + len(labels)])
        if by in ("row", "episode"):
            return list(range(len(self))) if by == "row" else labels + [
                ("pair", it) for it in others
            ], numbers
        codes, merged = pd.factorize(pd.Series(labels + others, dtype=object), sort=True)
        return merged.tolist(), codes[numbers]


def given(**columns: Any) -> dict[str, Any]:
    return {role: column for role, column in columns.items() if column is not None}


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def kinds_of(roles: dict[str, str]) -> dict[str, Kind]:
    """How to read the columns that have these roles."""
    kinds: dict[str, Kind] = {"state": "name", "action": "name", "next_state": "name", "label": "amount"}
    return {name: kinds.get(role, "label") for role, name in roles.items()}
