"""`Preferences`: which of two segments of behaviour a judge preferred, one pair a row."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int, Real

from dsirl.arrays import first_index
from dsirl.data import segments
from dsirl.data.columns import as_covariates, as_numbers, check_present, checked_columns, to_array
from dsirl.data.rows import Names, Table, given, kinds_of, listed
from dsirl.data.sources import (
    Default,
    OptionalColumn,
    SheetReader,
    note_default_columns,
    read_frame_columns,
    resolve_roles,
)
from dsirl.data.times import apply_first_time, check_first_time
from dsirl.data.vocabulary import Vocabulary, named, quoted
from dsirl.mdp import MDP

if TYPE_CHECKING:
    import pandas as pd

Steps = Real[np.ndarray, "pairs 2 steps *features"]
PerSegment = Int[np.ndarray, "pairs 2"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Preferences(Table):
    """Judged pairs of segments. Build them with `from_arrays`, `from_starts`, `from_frame` or `from_csv`.

    Attributes:
        states, actions: Of each step: numbers from 0, or features along a last axis. Padding is 0.
        lengths: Each segment's number of steps.
        finals: The state after each segment's last step; -1 if it is not known.
        times: The time of each segment's first step, which matters with a horizon.
        labels: 1 if segment 1 was preferred, 0 if segment 0 was, and 0.5 for a tie.
    """

    states: Steps
    actions: Steps
    lengths: PerSegment
    finals: PerSegment
    times: PerSegment
    labels: Float[np.ndarray, "pairs"]

    @classmethod
    def from_arrays(
        cls,
        states: Any,
        actions: Any,
        labels: Float[ArrayLike, "pairs"],
        *,
        lengths: Int[ArrayLike, "pairs 2"] | None = None,
        times: Int[ArrayLike, "pairs 2"] | None = None,
        first_time: int | None = None,
        subjects: Any = None,
        tasks: Any = None,
        covariates: Mapping[str, Real[ArrayLike, "pairs *each"]] | None = None,
    ) -> Self:
        """From arrays or nested lists with the axes (pairs, 2, steps), and for features, one more.

        Segments may be ragged, masked, or padded: with NaN, with -1 if they have no features, or with
        anything if `lengths` is given. A state after a segment's last action is its final one.
        `first_time` is the time of an episode's first step, 0 or 1. A horizon needs it if `times` start at 1.
        """
        columns = given(label=labels, subject=subjects, task=tasks)
        return cls._checked(states, actions, lengths, times, first_time, columns, covariates, "Pair")

    @classmethod
    def from_starts(
        cls,
        mdp: MDP,
        starts: Int[ArrayLike, "pairs 2"],
        actions: Any,
        labels: Float[ArrayLike, "pairs"],
        **options: Any,
    ) -> Self:
        """As `from_arrays`, from each segment's first state and its actions, in a deterministic MDP."""
        moves, steps = mdp.to_sparse(), segments.padded("actions", actions)
        if np.diff(moves.indptr).max() > 1:
            raise ValueError(
                "The MDP is not deterministic, so actions do not tell the states. Use from_arrays."
            )
        if np.shape(starts) != steps.shape[:2] or steps.ndim != 3:
            raise ValueError(
                f"starts has shape {np.shape(starts)}; pass (pairs, 2), and actions (pairs, 2, steps)."
            )
        in_place = np.repeat(to_array(starts).astype(float)[..., None], steps.shape[2], axis=2)
        pairs = cls.from_arrays(in_place, steps, labels, **options)
        pairs._check_range(mdp)

        following = np.arange(mdp.n_states).repeat(mdp.n_actions)
        following[np.diff(moves.indptr) > 0] = moves.indices
        path = [pairs.states[..., 0]]
        for step in range(pairs.states.shape[2]):
            moved = following[path[-1] * mdp.n_actions + pairs.actions[..., step]]
            path.append(np.where(step < pairs.lengths, moved, path[-1]))
        states = np.stack(path[:-1], axis=2) * pairs.mask
        return dataclasses.replace(pairs, states=states, finals=path[-1]).within(mdp)

    @classmethod
    def from_frame(cls, frame: "pd.DataFrame", **names: Any) -> Self:
        """From a data frame with a row for each step. The names are as for `from_csv`."""
        return cls.from_sheet(functools.partial(read_frame_columns, frame), **names)

    @classmethod
    def from_csv(cls, path: str | os.PathLike, *, sheet: str | None = None, **names: Any) -> Self:
        """From UTF-8 text or a workbook, with a row for each step.

        Args:
            path: The file.
            sheet: A workbook's; by default, the one that has the columns.
            **names: The columns, by role. `pair`, `segment` (0 or 1), `state`, `action` and `label` have
                those names by default; `state` and `action` may be lists of features. `subject` is read if
                present, unless set to None. `time`, `task` and `covariates` are optional. Without `time`, a
                segment's rows are in order. `first_time` is as for `from_arrays`.
                `state_names` and `action_names` list what the states and the actions are called.
        """
        return cls._read_file(path, sheet, names)

    @classmethod
    def from_sheet(
        cls,
        read: SheetReader,
        *,
        pair: str = "pair",
        segment: str = "segment",
        state: Names = "state",
        action: Names = "action",
        label: str = "label",
        time: str | None = None,
        first_time: int | None = None,
        subject: OptionalColumn = Default.IF_PRESENT,
        task: str | None = None,
        covariates: Names = None,
        state_names: Iterable[str] | None = None,
        action_names: Iterable[str] | None = None,
    ) -> Self:
        """`read` gives the `Sheet` for the requested columns."""
        steps = {"state": state, "action": action}
        numbered = {role: name for role, name in steps.items() if isinstance(name, str)}
        amounts = [
            label,
            *listed(covariates),
            *(it for role in steps if role not in numbered for it in listed(steps[role])),
        ]
        requested = given(subject=subject, task=task, pair=pair, segment=segment, time=time)
        roles, optional = resolve_roles(requested, [*numbered.values(), *amounts])
        sheet = read(kinds_of(roles | numbered) | dict.fromkeys(amounts, "amount"), optional)
        roles = {role: name for role, name in roles.items() if name in sheet.columns}
        keys = {role: name for role, name in roles.items() if role in ("subject", "task", "pair")}
        if not len(sheet):
            raise ValueError("The data are empty. Give a row for each step of each segment.")
        with note_default_columns(sheet, optional):
            for role, name in roles.items():
                check_present(role, sheet[name], sheet.place)
            table = segments.LongTable(sheet, list(keys.values()), segment, time)

        names = {
            "state": Vocabulary.of("state", state_names),
            "action": Vocabulary.of("action", action_names),
        }
        states, actions = (
            table.steps(role, numbered[role], names[role]) if role in numbered else table.features(listed(it))
            for role, it in steps.items()
        )
        columns: dict[str, Any] = {role: sheet[keys[role]][table.firsts] for role in keys.keys() - {"pair"}}
        columns["label"] = table.once_a_pair("label", sheet[label])
        numbers = {name: table.once_a_pair(name, sheet[name]) for name in listed(covariates)}
        source = sheet.origin, sheet.positions[table.firsts]
        pairs = cls._checked(states, actions, None, table.times, first_time, columns, numbers, *source)
        pairs.refuse(
            table.lengths > pairs.lengths + 1,
            "a step's action is missing. Only a segment's last row may have none.",
        )
        return dataclasses.replace(pairs, state_names=names["state"], action_names=names["action"])

    @classmethod
    def _checked(
        cls,
        states: Any,
        actions: Any,
        lengths: Any,
        times: Any,
        first_time: int | None,
        columns: Any,
        covariates: Any,
        *source: Any,
    ) -> Self:
        states, actions = segments.padded("states", states), segments.padded("actions", actions)
        flat, fields, place = checked_columns(columns, *source)
        fields["covariates"] = as_covariates(covariates, np.ones(len(flat["label"]), bool), place)
        rows, labels = Table(**fields), as_numbers("label", flat["label"], place)
        steps = actions.shape[2]
        if not len(states) == len(actions) == len(rows) or states.shape[2] - steps not in (0, 1):
            raise ValueError(
                f"Got {len(rows)} labels, for states and actions of {states.shape} and {actions.shape}. "
                "Give each pair one label, and each action the state before it."
            )
        rows.refuse(
            (labels < 0) | (labels > 1), "the label is not from 0 to 1. Use 1 for segment 1, 0.5 for a tie."
        )

        # Without features a state after the last action is the final one, unless it may be padding.
        may_be_final = states.ndim == 3 and (lengths is None or states.shape[2] > steps)
        if lengths is None:
            has_action = segments.is_there(actions)
            lengths = (has_action * np.arange(1, steps + 1)).max(axis=2)
        lengths = _per_segment("lengths", lengths, rows)
        times = None if times is None else _per_segment("times", times, rows)
        times, fields["has_ambiguous_times"] = apply_first_time(times, first_time, rows)
        times = np.zeros_like(lengths) if times is None else times
        rows.refuse((lengths < 1) | (lengths > steps), f"a segment has no action, or a length above {steps}.")
        finals = np.full(lengths.shape, -1)
        if may_be_final:
            after = np.take_along_axis(
                np.dstack([states, np.full(lengths.shape, np.nan)]), lengths[..., None], 2
            )
            known = ~np.isnan(after)
            finals = np.where(known, segments.cleaned("state", after, known, rows.refuse), -1)[..., 0]

        used = np.arange(lengths.max()) < lengths[..., None]
        states, actions = (
            segments.cleaned(name, it[:, :, : lengths.max()], used, rows.refuse)
            for name, it in (("state", states), ("action", actions))
        )
        return cls(states, actions, lengths, finals, times, labels, **fields)

    def __repr__(self) -> str:
        ties = (self.labels == 0.5).sum()
        return f"Preferences({len(self)} pairs, {ties} tied, of up to {self.lengths.max()} steps)"

    def to_frame(self) -> "pd.DataFrame":
        """A row for each step and for each final state, as `from_frame` takes them."""
        self._check_numbered()
        paths, actions = self.paths, np.dstack([np.where(self.mask, self.actions, -1), 0 * self.lengths - 1])
        pair, side, step = cells = np.nonzero(paths >= 0)
        columns = {role: it[pair] for role, it in given(subject=self.subjects, task=self.tasks).items()}
        columns |= {"pair": pair, "segment": side}
        columns |= {"time": self.times[pair, side] + step} if self.times.any() else {}
        columns |= {
            "state": named(paths[cells], self.state_names),
            "action": named(actions[cells], self.action_names),
        }
        return self._build_frame(columns | {"label": self.labels[pair]}, pair)

    @property
    def mask(self) -> Bool[np.ndarray, "pairs 2 steps"]:
        """Which steps are not padding."""
        return np.arange(self.states.shape[2]) < self.lengths[..., None]

    @property
    def paths(self) -> Int[np.ndarray, "pairs 2 steps+1"]:
        """Each segment's states and then its final one, padded with -1."""
        paths = np.dstack([np.where(self.mask, self.states, -1), np.full(self.lengths.shape, -1)])
        np.put_along_axis(paths, self.lengths[..., None], self.finals[..., None], 2)
        return paths

    def within(self, mdp: MDP) -> Self:
        """The segments, each cut at its first terminal state; or a ValueError if the MDP rules one out."""
        if mdp.horizon:
            check_first_time(self.times, self)
        self._check_range(mdp)
        paths = self.paths
        is_end = np.asarray(mdp.terminal)[paths] & (paths >= 0)
        lengths = np.where(is_end.any(axis=2), is_end.argmax(axis=2), self.lengths)
        self.refuse(
            lengths == 0, "a segment starts in a terminal state, so nothing happens in it. Drop the pair."
        )
        finals = np.take_along_axis(paths, lengths[..., None], 2)[..., 0]
        used = np.arange(self.states.shape[2]) < lengths[..., None]
        self.refuse(
            used & ~np.asarray(mdp.allowed)[self.states, self.actions],
            "a segment takes an action that is not allowed. Correct it, or allow that.",
        )
        if mdp.horizon:
            self.refuse(
                self.times + lengths > mdp.horizon, f"a segment runs past the horizon, {mdp.horizon}."
            )
        cut = {
            "states": self.states * used,
            "actions": self.actions * used,
            "lengths": lengths,
            "finals": finals,
        }
        return dataclasses.replace(self, **cut)

    def check_moves(self, mdp: MDP, get_transitions: Callable[[], Any] | None = None) -> None:
        """As `Demonstrations.check_moves`, for the steps of the segments."""
        following = self.paths[..., 1:]
        chances = (get_transitions or mdp.to_sparse)()[
            (self.states * mdp.n_actions + self.actions).ravel(), following.clip(0).ravel()
        ]
        if (wrong := self.mask & (following >= 0) & (chances.reshape(following.shape) == 0)).any():
            step = first_index(wrong)
            state, reached = (quoted(it[step], self.state_names) for it in (self.states, following))
            self.refuse(
                wrong,
                f"segment {step[1]} makes a move of probability 0, from state {state} by action "
                f"{quoted(self.actions[step], self.action_names)} to state {reached}. Check how the "
                "states and actions are coded, and that the steps are in order; in an array, pad them with "
                "-1.",
            )

    def _check_numbered(self) -> None:
        if self.states.ndim == 4 or self.actions.ndim == 4:
            raise ValueError(
                "These segments have features, not an MDP's states and actions. Use dsirl.learn_reward."
            )

    def _check_range(self, mdp: MDP) -> None:
        self._check_numbered()
        self.refuse(
            self.paths >= mdp.n_states, f"a state is out of range. Number them from 0 to {mdp.n_states - 1}."
        )
        self.refuse(
            self.actions >= mdp.n_actions,
            f"an action is out of range. Number them from 0 to {mdp.n_actions - 1}.",
        )


def _per_segment(name: str, numbers: Any, rows: Table) -> PerSegment:
    numbers = to_array(numbers)
    if numbers.dtype.kind not in "iu" or numbers.shape not in ((), (len(rows), 2)) or (numbers < 0).any():
        raise ValueError(
            f"{name} must be whole numbers from 0, of shape ({len(rows)}, 2), with none missing."
        )
    return np.broadcast_to(numbers, (len(rows), 2)).astype(np.int64)
