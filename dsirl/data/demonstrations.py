"""`Demonstrations`: which action was chosen in which state, one choice a row."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int, Real

from dsirl.arrays import is_traced
from dsirl.data.columns import as_covariates, as_indices, checked_columns
from dsirl.data.rows import Grouping, Names, Table, given, kinds_of, listed
from dsirl.data.sources import (
    Default,
    OptionalColumn,
    SheetReader,
    note_default_columns,
    read_frame_columns,
    resolve_roles,
)
from dsirl.data.times import apply_first_time, check_first_time, check_row_order
from dsirl.data.vocabulary import UNKNOWN, Vocabulary, named, numbered, numbered_where_given, quoted
from dsirl.mdp import MDP

if TYPE_CHECKING:
    import pandas as pd  # imported where it is used, since it would double the time to import dsirl

UNTOLD_EPISODES = "If it is the last of an episode, name the `episode` column."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Demonstrations(Table):
    """Observed choices. Build them with `from_arrays`, `from_frame`, `from_csv` or `dsirl.simulate`.

    Attributes:
        states: The state of each choice, numbered from 0.
        actions: The action chosen, numbered from 0.
        times: How many choices of the episode came before, which matters with a horizon. If `None`, each
            episode's rows are taken to be all of its first choices, in order.
        next_states: Where each choice led, or -1; `None` if only the next row of the episode tells.
    """

    states: Int[np.ndarray, "rows"]
    actions: Int[np.ndarray, "rows"]
    times: Int[np.ndarray, "rows"] | None
    next_states: Int[np.ndarray, "rows"] | None = None

    @classmethod
    def from_arrays(
        cls,
        states: ArrayLike,
        actions: ArrayLike,
        *,
        episodes: Any = None,
        subjects: Any = None,
        tasks: Any = None,
        times: Int[ArrayLike, "rows"] | None = None,
        first_time: int | None = None,
        covariates: Mapping[str, Real[ArrayLike, "rows *each"]] | None = None,
        next_states: ArrayLike | None = None,
        state_names: Iterable[str] | None = None,
        action_names: Iterable[str] | None = None,
    ) -> Self:
        """From flat arrays of one length. Episodes, subjects and tasks may have any labels.

        States and actions are numbers from 0, or else from among `state_names` and `action_names`.
        `first_time` is the time of an episode's first step, 0 or 1. A horizon needs it if `times` start at 1.
        """
        columns = given(state=states, action=actions, next_state=next_states, time=times)
        columns |= given(episode=episodes, subject=subjects, task=tasks)
        return cls._from_columns(columns, covariates, ("Row", None), state_names, action_names, first_time)

    @classmethod
    def from_frame(cls, frame: "pd.DataFrame", **names: Any) -> Self:
        """From a pandas data frame. The names are as for `from_csv`."""
        return cls.from_sheet(functools.partial(read_frame_columns, frame), **names)

    @classmethod
    def from_csv(cls, path: str | os.PathLike, *, sheet: str | None = None, **names: Any) -> Self:
        """From UTF-8 text, separated by commas, semicolons, tabs or bars; or from a workbook.

        Args:
            path: The file. An episode's last row may have no action, and is then its final state.
            sheet: A workbook's; by default, the one that has the columns.
            **names: The columns, by role. `state` and `action` have those names by default. So do
                `subject`, `episode` and `next_state`, which are read if present, unless set to None.
                `task`, `time` and a list of `covariates` are optional. `first_time` is as for `from_arrays`.
                `state_names` and `action_names` list what the states and the actions are called.
        """
        return cls._read_file(path, sheet, names)

    @classmethod
    def from_sheet(
        cls,
        read: SheetReader,
        *,
        state: str = "state",
        action: str = "action",
        episode: OptionalColumn = Default.IF_PRESENT,
        subject: OptionalColumn = Default.IF_PRESENT,
        task: str | None = None,
        time: OptionalColumn = Default.IF_PRESENT,
        first_time: int | None = None,
        next_state: OptionalColumn = Default.IF_PRESENT,
        covariates: Names = None,
        state_names: Iterable[str] | None = None,
        action_names: Iterable[str] | None = None,
    ) -> Self:
        """`read` gives the `Sheet` for the requested columns."""
        covariate_names = listed(covariates)
        requested = given(state=state, action=action, next_state=next_state, time=time)
        requested |= given(episode=episode, subject=subject, task=task)
        roles, optional = resolve_roles(requested, covariate_names)
        sheet = read(kinds_of(roles) | dict.fromkeys(covariate_names, "amount"), optional)
        columns = {role: sheet[name] for role, name in roles.items() if name in sheet.columns}
        # Such a column often holds response times, so unless it is named, it only checks the order of rows.
        unnamed_times = columns.pop("time", None) if "time" in optional else None
        numbers = {name: sheet[name] for name in covariate_names}
        source = sheet.origin, sheet.positions
        with note_default_columns(sheet, [name for name in optional if name != "time"]):
            data = cls._from_columns(columns, numbers, source, state_names, action_names, first_time)
        if unnamed_times is not None and unnamed_times.dtype.kind in "iuf":
            if len(data) < len(unnamed_times):  # final rows are not choices
                unnamed_times = unnamed_times[np.isin(sheet.positions, data.positions)]
            check_row_order(unnamed_times, *data.runs(), data)
        return data

    @classmethod
    def _from_columns(
        cls,
        columns: dict[str, Any],
        covariates: Any,
        source: tuple,
        state_names: Any,
        action_names: Any,
        first_time: int | None,
    ) -> Self:
        names = Vocabulary.of("state", state_names), Vocabulary.of("action", action_names)
        flat, fields, place = checked_columns(columns, *source, may_lack=("action", "next_state"))
        rows = cls(
            numbered("state", flat["state"], names[0], place),
            numbered_where_given("action", flat["action"], names[1], place),
            as_indices("time", flat["time"], place) if "time" in flat else None,
            numbered_where_given("next state", flat["next_state"], names[0], place)
            if "next_state" in flat
            else None,
            state_names=names[0],
            action_names=names[1],
            **fields,
        )
        times, has_ambiguous_times = apply_first_time(rows.times, first_time, rows)
        rows = dataclasses.replace(rows, times=times, has_ambiguous_times=has_ambiguous_times)
        is_choice = rows.actions != UNKNOWN
        # Without episodes, rows may be independent and share times, unless one continues another.
        if rows.episodes is not None or not is_choice.all():
            rows._check_unique_times()
        choices = rows if is_choice.all() else rows._ending_in(~is_choice).select(is_choice)
        return dataclasses.replace(choices, covariates=as_covariates(covariates, is_choice, place))

    def _check_unique_times(self) -> None:
        """Raise a ValueError if two rows of a run share a time, which leaves their order undefined."""
        if self.times is None:
            return
        order, begins = self.runs()
        is_duplicate = np.zeros(len(self), bool)
        is_duplicate[order[1:]] = ~begins[1:] & (np.diff(self.times[order]) == 0)
        if is_duplicate.any():
            previous_row = order[np.flatnonzero(order == is_duplicate.argmax())[0] - 1]
            hint = "`subject` or `task`" if self.has("episode") else "`episode` or `subject`"
            self.refuse(
                is_duplicate,
                f"the time is the same as in row {self.positions[previous_row]}, so their order is unknown. "
                f"Remove the duplicate row, correct its time, or name the {hint} column that separates them.",
            )

    def _ending_in(self, is_final: Bool[np.ndarray, "rows"]) -> Self:
        """With each final row as where the choice before it led."""
        before, after = self._neighbours()
        ends_a_run = np.zeros(len(self), bool)
        ends_a_run[after], ends_a_run[before] = True, False
        self.refuse(
            is_final & ~ends_a_run,
            "the action is missing. Fill it in, or remove the row. "
            + ("Only an episode's last row may have none." if self.has("episode") else UNTOLD_EPISODES),
        )
        ending = is_final[after]
        return dataclasses.replace(self, next_states=self._joined(before[ending], after[ending]))

    def _neighbours(self) -> tuple[Int[np.ndarray, "steps"], Int[np.ndarray, "steps"]]:
        """The rows that another follows directly in their run, and those others."""
        order, begins = self.runs()
        is_next = ~begins[1:] if self.times is None else ~begins[1:] & (np.diff(self.times[order]) == 1)
        return order[:-1][is_next], order[1:][is_next]

    def _stated(self) -> Int[np.ndarray, "rows"]:
        return np.full(len(self), UNKNOWN) if self.next_states is None else self.next_states

    def _joined(self, before: np.ndarray, after: np.ndarray) -> Int[np.ndarray, "rows"]:
        joined = (next_states := self._stated()).copy()
        joined[before] = self.states[after]
        self.refuse(
            (next_states != UNKNOWN) & (next_states != joined),
            "the next state is {next}, but the episode's next row is in another. "
            "Correct one; or if rows are missing or out of order, name the `time` column.",
        )
        return joined

    def following(self) -> Int[np.ndarray, "rows"]:
        """Where each choice led, by `next_states` and by the episode's next row; -1 if that is not known."""
        return self._stated() if self.episodes is None else self._joined(*self._neighbours())

    def check_moves(self, mdp: MDP, get_transitions: Callable[[], Any] | None = None) -> None:
        """Raise a ValueError at the first choice that led where it cannot. Call `places` first.

        `get_transitions` replaces `mdp.to_sparse`, so that many data sets can share one matrix.
        """
        if self.episodes is None and self.next_states is None:
            return
        following = self.following()
        chances = (get_transitions or mdp.to_sparse)()[
            self.states * mdp.n_actions + self.actions, following.clip(0, mdp.n_states - 1)
        ]
        dataclasses.replace(self, next_states=following).refuse(
            (following != UNKNOWN) & ((chances == 0) | (following >= mdp.n_states)),
            "action {action} in state {state} is followed by state {next}, which has probability 0. "
            "Check how the states and actions are coded, and that each episode has its own label, and all "
            "its rows in order.",
        )

    def __repr__(self) -> str:
        led = "" if self.next_states is None else f", {(self.next_states >= 0).sum()} with their next state"
        return f"Demonstrations({len(self)} choices{led})"

    def to_frame(self) -> "pd.DataFrame":
        """Subject, episode, task and time, where known; state and action; any next_state and covariates."""
        columns = given(subject=self.subjects, episode=self.episodes, task=self.tasks, time=self.times)
        columns |= {
            "state": named(self.states, self.state_names),
            "action": named(self.actions, self.action_names),
        }
        if self.next_states is not None:
            columns["next_state"] = named(self.next_states, self.state_names)
        return self._build_frame(columns, slice(None))

    def split(self, *, by: Grouping = "subject") -> dict[Any, Self]:
        # A row on its own no longer shows its place in its episode.
        if by == "row" and self.episodes is not None and self.times is None:
            return dataclasses.replace(self, times=self._times()).split(by=by)
        return super().split(by=by)

    def runs(self) -> tuple[Int[np.ndarray, "rows"], Bool[np.ndarray, "rows"]]:
        """The rows in the order of their choices, and which places in that order begin a run of choices.

        A run is an episode, or where there are none, a subject's rows.
        """
        # The same order as `groups`, whose tuples of labels cost a millisecond for each data set.
        columns = [self.subjects] if self.episodes is None else [self.episodes, self.tasks, self.subjects]
        keys: Any = [_to_sort_key(labels) for labels in columns if labels is not None]
        sort_keys: Any = keys if self.times is None else [self.times, *keys]
        order = np.lexsort(sort_keys) if sort_keys else np.arange(len(self))
        begins = np.arange(len(self)) == 0
        for key in keys:
            begins[1:] |= key[order[1:]] != key[order[:-1]]
        return order, begins

    def previous_actions(self) -> Int[np.ndarray, "rows"]:
        """The action before each row's in its run, or -1."""
        if self.episodes is None:  # episodes were checked when the data were built
            self._check_unique_times()
        order, begins = self.runs()
        previous = np.empty(len(self), int)
        previous[order] = np.where(begins, -1, np.roll(self.actions[order], 1))
        return previous

    def _times(self) -> Int[np.ndarray, "rows"]:
        if self.times is not None:
            return self.times
        if self.episodes is None:
            raise ValueError(
                "With a horizon each choice needs its time. Pass `times` (or name the `time` column), "
                "counting from 0; or pass `episodes`, with each one's rows complete and in order."
            )
        order, begins = self.runs()
        times, places = np.empty(len(self), int), np.arange(len(self))
        times[order] = places - np.maximum.accumulate(places * begins)
        return times

    def counts(self, mdp: MDP) -> Float[np.ndarray, "*times states actions"]:
        """How often each action was chosen in each state, and with a horizon, at each time."""
        cells = np.ravel_multi_index(self.places(mdp), mdp.plan_shape)
        return np.bincount(cells, minlength=math.prod(mdp.plan_shape)).reshape(mdp.plan_shape).astype(float)

    def places(self, mdp: MDP) -> tuple[Int[np.ndarray, "rows"], ...]:
        """Each row's index in a plan's policy; a ValueError if the MDP rules a choice out."""
        if mdp.horizon is not None and self.times is not None:
            check_first_time(self.times, self)
        self.check_range("state", mdp.n_states)
        self.check_range("action", mdp.n_actions)
        if not is_traced(mdp.terminal, mdp.actions):
            self.refuse(
                np.asarray(mdp.terminal)[self.states],
                "state {state} is terminal, so no choice is made in it. Leave the action out, or unmark it.",
            )
            self.refuse(
                ~np.asarray(mdp.allowed)[self.states, self.actions],
                "action {action} is not allowed in state {state}. Correct the row, or allow it.",
            )
        if mdp.horizon is None:
            return self.states, self.actions
        times = self._times()
        self.refuse(
            times >= mdp.horizon,
            f"this choice comes after the horizon. Number each episode's times from 0 to {mdp.horizon - 1}, "
            "or lengthen the horizon.",
        )
        return times, self.states, self.actions

    def check_range(self, role: Literal["state", "action"], size: int) -> None:
        cells, names = getattr(self, f"{role}s"), getattr(self, f"{role}_names")
        if names is not None and len(names) < size:
            raise ValueError(
                f"The model has {size} {role}s, but {role}_names has {len(names)}. Name them all."
            )
        hint = " They seem to count from 1: subtract 1." if 0 < cells.min() <= cells.max() == size else ""
        problem = f"is out of range. Number the {role}s from 0 to {size - 1}, as the model does.{hint}"
        self.refuse(cells >= size, f"{role} {{{role}}} {problem}")

    def _describe(self, row: int, problem: str) -> str:
        words = {
            "state": quoted(self.states[row], self.state_names),
            "action": quoted(self.actions[row], self.action_names),
            "next": "" if self.next_states is None else quoted(self.next_states[row], self.state_names),
        }
        return re.sub("{(state|action|next)}", lambda it: words[it[1]], problem)


def _to_sort_key(labels: np.ndarray) -> np.ndarray:
    """Numbers that sort as `labels` do."""
    if labels.dtype.kind in "biuf":
        return labels
    import pandas as pd

    return pd.factorize(labels, sort=True)[0]
