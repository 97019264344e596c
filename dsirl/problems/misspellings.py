"""Detect misspelt states and actions in a table that defines its own names.

Similar names alone are no evidence (`walk`, `talk`), so each check also needs a sign in the table.
"""

import functools
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
from jaxtyping import Bool, Int

from dsirl.data.sheets import Sheet
from dsirl.data.spelling import find_similar_names
from dsirl.problems.world import Steps

# In observed choices, a name is suspect if a similar one is at least this many times as frequent.
MIN_FREQUENCY_RATIO = 10


class NameUsage:
    """The rows of a transition table in which each state, or each action, occurs.

    Args:
        steps: The indices of each row's state, action and next state.
        role: "state" or "action". The other one is the context of a name.
        name_count: The number of states or actions.
        is_partial: Whether each row may be one of several outcomes of its state and action.
    """

    def __init__(
        self, steps: Steps, role: str, name_count: int, is_partial: Bool[np.ndarray, "rows"]
    ) -> None:
        self.indices, self.contexts = steps[role], steps["action" if role == "state" else "state"]
        self.next_states, self.is_partial = steps["next_state"], is_partial
        self.row_counts = np.bincount(self.indices, minlength=name_count)

    @functools.cached_property
    def _rows_by_name(self) -> list[Int[np.ndarray, "name_rows"]]:
        return np.split(np.argsort(self.indices, kind="stable"), np.cumsum(self.row_counts)[:-1])

    def can_merge(self, candidate: int, other: int) -> bool:
        """Return whether the rows of `candidate` fill a gap in the rows of `other`."""
        rows, other_rows = self._rows_by_name[candidate], self._rows_by_name[other]
        shared_rows = other_rows[np.isin(self.contexts[other_rows], self.contexts[rows])]
        if not len(shared_rows):
            return True
        is_one_outcome = len(rows) == 1 and self.is_partial[rows[0]]
        return bool(is_one_outcome and self.next_states[rows[0]] not in self.next_states[shared_rows])


def check_state_spelling(
    sheet: Sheet,
    steps: Steps,
    names: Sequence[str],
    allowed: Bool[np.ndarray, "states actions"],
    is_partial: Bool[np.ndarray, "rows"],
    is_declared: Bool[np.ndarray, "states"],
) -> None:
    """Raise a ValueError if a state that is not `is_declared` has rows that belong to a similar one."""
    usage = NameUsage(steps, "state", len(names), is_partial)
    is_reached = np.zeros(len(names), bool)
    is_reached[steps["next_state"][steps["next_state"] != steps["state"]]] = True
    is_complete = np.asarray(allowed.all(axis=1))
    is_candidate = ~is_declared & (usage.row_counts > 0) & ~(is_reached & is_complete)
    # The rarer of two spellings is the likelier error, so it is reported first.
    candidates = sorted(np.flatnonzero(is_candidate).tolist(), key=usage.row_counts.__getitem__)
    for candidate, other in find_similar_names(names, candidates):
        if not is_reached[candidate]:
            evidence = "no other state leads to it"
        elif is_reached[other] and not is_complete[other] and (allowed[candidate] | allowed[other]).all():
            evidence = "each has the actions that the other lacks"
        else:
            continue
        if usage.can_merge(candidate, other):
            _raise_misspelling(
                sheet, steps["state"] == candidate, "state", names[candidate], names[other], evidence
            )


def check_action_spelling(
    sheet: Sheet, steps: Steps, names: Sequence[str], is_partial: Bool[np.ndarray, "rows"]
) -> None:
    """Raise a ValueError if an action has rows that belong to a similar one."""
    usage = NameUsage(steps, "action", len(names), is_partial)
    candidates = sorted(range(len(names)), key=lambda index: (usage.row_counts[index], -index))
    for candidate, other in find_similar_names(names, candidates):
        if usage.can_merge(candidate, other):
            evidence = "their rows fit together as one action"
            _raise_misspelling(
                sheet, steps["action"] == candidate, "action", names[candidate], names[other], evidence
            )


def check_observed_spelling(
    sheet: Sheet,
    role: str,
    names: Sequence[str],
    indices: Int[np.ndarray, "columns rows"],
    is_declared: Bool[np.ndarray, "names"],
) -> None:
    """Raise a ValueError if a name in observed choices is rare and similar to another.

    `indices` are the columns that hold names of this `role`, with -1 for a blank cell.
    """
    counts = np.max([np.bincount(column[column >= 0], minlength=len(names)) for column in indices], axis=0)
    is_rare = counts <= max(1, int(counts.max()) // MIN_FREQUENCY_RATIO)
    for candidate, other in find_similar_names(names, np.flatnonzero(is_rare & ~is_declared).tolist()[::-1]):
        if counts[candidate] <= max(1, counts[other] // MIN_FREQUENCY_RATIO):
            invalid_mask = (indices == candidate).any(axis=0)
            _raise_misspelling(sheet, invalid_mask, role, names[candidate], names[other], "it is rare")


def _raise_misspelling(
    sheet: Sheet, invalid_mask: Bool[np.ndarray, "rows"], role: str, name: str, other_name: str, evidence: str
) -> NoReturn:
    raise ValueError(
        f"{sheet.place(int(invalid_mask.argmax()))}: the {role} {name!r} may be a misspelling of "
        f"{other_name!r}: the names are similar, and {evidence}. Use one spelling, or list all the "
        f"`{role}s` in [environment] if they are different."
    )
