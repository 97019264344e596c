"""How a file writes its states and its actions: by name, in codes of its own, or counting from 0 or 1."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from dsirl.data.cells import as_index
from dsirl.data.columns import for_each_cell, refuse_cells
from dsirl.data.sheets import Sheet
from dsirl.data.vocabulary import UNKNOWN, Vocabulary, are_blank
from dsirl.problems.sections import Section

Read = TypeVar("Read")

KEYS = ("state_codes", "action_codes", "first_state", "first_action")


def decoded(section: Section, role: str, sheet: Sheet, columns: list[str]) -> Sheet:
    """With what each code stands for in its place."""
    table = section.section(f"{role}_codes", default={})
    if not table.entries:
        return sheet
    with table.blamed():
        codes = Vocabulary.of("code", table) or Vocabulary()
    meanings = np.array([*(str(table.get(it, str, int)) for it in table), ""], object)
    for name in columns:
        found = for_each_cell(codes.find, sheet[name], int)
        wrong = (found == UNKNOWN) & ~are_blank(sheet[name])
        refuse_cells(name, sheet[name], wrong, sheet.place, f"is not in {role}_codes. Add it there.")
        sheet = sheet.with_columns({name: meanings[found]})
    return sheet


class Counting:
    """Of the states, or of the actions.

    Attributes:
        numbers: Their columns, with NaN for blanks; none, unless all are numbers that can count from 0.
        first: The number that the problem file says they count from, if it does.
    """

    def __init__(
        self, section: Section, role: str, sheet: Sheet, columns: list[str], names: Vocabulary
    ) -> None:
        self.role, self.key = role, f"first_{role}"
        self.first = section.get(self.key, int, default=None)
        self.numbers = {}
        if f"{role}_codes" not in section and (names.takes_places or "0" in names):
            self.numbers = _as_numbers(sheet, columns)
        if self.first not in (None, 0, 1):
            section.fail(self.key, f"is {self.first}, but must be 0 or 1.")
        if self.first and not self.numbers:
            section.fail(self.key, f"is 1, but the {role}s are matched by name or by code. Leave it out.")

    @property
    def is_in_doubt(self) -> bool:
        return (
            self.first is None
            and bool(self.numbers)
            and not any((it < 1).any() for it in self.numbers.values())
        )


def _as_numbers(sheet: Sheet, columns: list[str]) -> dict[str, np.ndarray]:
    found = {
        it: sheet[it] if sheet[it].dtype.kind == "i" else for_each_cell(as_index, sheet[it], float)
        for it in columns
    }
    return {} if any((np.isnan(found[it]) & ~are_blank(sheet[it])).any() for it in columns) else found


def from_zero(read: Callable[[Sheet], Read], sheet: Sheet, countings: Sequence[Counting], table: str) -> Read:
    """What `read` makes of the sheet; unless it would also take it as counting from 1, and nothing says."""

    def attempt(from_one: Sequence[Counting]) -> Read:
        shifted = (own for own in countings if own.first or own in from_one)
        return read(sheet.with_columns({name: it - 1 for own in shifted for name, it in own.numbers.items()}))

    def is_possible(from_one: Sequence[Counting]) -> bool:
        try:
            attempt(from_one)
        except ValueError:
            return False
        return True

    doubtful = [it for it in countings if it.is_in_doubt]
    other = next(
        filter(is_possible, (it for size in (1, 2) for it in itertools.combinations(doubtful, size))), ()
    )
    if not other:
        return attempt(())
    roles, settings = (
        " and the ".join(f"{it.role}s" for it in other),
        " and ".join(f"{it.key} = 1" for it in other),
    )
    mend = f"If they do, set {settings} in [{table}]"
    try:
        attempt(())
    except ValueError as error:
        raise ValueError(f"{error} The {roles} seem to count from 1. {mend}.") from error
    column = next(iter(other[0].numbers.values()))
    raise ValueError(
        f"{sheet.place(int(np.nanargmin(column)))}: no {other[0].role} is below this row's "
        f"{np.nanmin(column):.0f}, so the {roles} may count from 1. {mend}; if not, the same with 0."
    )
