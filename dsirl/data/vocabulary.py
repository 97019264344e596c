"""`Vocabulary`: the names of states or of actions, and the numbers that they stand for."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from dsirl.data.cells import BLANKS, as_index, as_label, choose_from, loosely
from dsirl.data.columns import Place, among, as_indices, for_each_cell, refuse_cells
from dsirl.writing import defused

UNKNOWN = -1


class Vocabulary(tuple[str, ...]):
    """Names, in the order of their numbers."""

    @classmethod
    def of(cls, role: str, names: Iterable[Any] | None) -> Self | None:
        """A user's names, checked."""
        if names is None or isinstance(names, cls):
            return names
        labels = [] if isinstance(names, str) else [str(as_label(name)) for name in names]
        if not labels or "" in labels:
            raise ValueError(f"The names of the {role}s must be a list, with a name for each.")
        if twice := [name for name, count in Counter(labels).items() if count > 1]:
            raise ValueError(f"Two {role}s are called {twice[0]!r}. Give each its own name.")
        return cls(labels)

    @classmethod
    def counting(cls, count: int) -> Self:
        return cls(map(str, range(count)))

    @functools.cached_property
    def takes_places(self) -> bool:
        """Whether a number stands for a place in the list. If some names are numbers, it is a name."""
        return all(as_index(name) is None for name in self)

    @functools.cached_property
    def _exactly(self) -> dict[Any, int]:
        return {it: number for names in (map(defused, self), self) for number, it in enumerate(names)}

    @functools.cached_property
    def _loosely(self) -> dict[Any, int]:
        numbers: dict[Any, int] = {}
        for number, spelling in enumerate(map(loosely, self)):
            numbers[spelling] = UNKNOWN if spelling in numbers else number
        return numbers

    def find(self, cell: object) -> int:
        """The number of a name, or UNKNOWN. Letter case counts only if it tells two names apart."""
        if (label := cell if cell in self._exactly else str(as_label(cell))) in self._exactly:
            return self._exactly[label]
        if (index := as_index(cell)) is not None and str(index) in self._exactly:
            return self._exactly[str(index)]
        return self._loosely.get(loosely(cell), UNKNOWN)

    def number(self, role: str, cell: object, place: str) -> int:
        """Of one name or number, which stands alone in that place."""
        is_counted = type(cell) is int and self.takes_places and 0 <= cell < len(self)
        if (number := cell if is_counted else self.find(cell)) == UNKNOWN:
            raise ValueError(
                f"{place}: {cell!r} is not a known {role.removeprefix('next ')}. {choose_from(cell, self)}"
            )
        return number  # type: ignore[return-value]

    def numbers(self, role: str, cells: np.ndarray, place: Place) -> Int[np.ndarray, "rows"]:
        """Of a column that is all names, or all numbers: among names, a number may mean no answer."""
        if self.takes_places and self._are_numbers(cells):
            numbers = as_indices(role, cells, place)
            wrong = numbers >= len(self)
            problem = f"is out of range. Use their names, or number them from 0 to {len(self) - 1}."
        else:
            numbers = for_each_cell(self.find, cells, np.int64)
            wrong = numbers == UNKNOWN
            advice = choose_from(cells[wrong.argmax()], self) if wrong.any() else ""
            problem = f"is not a known {role.removeprefix('next ')}. {advice}"
        refuse_cells(role, cells, wrong, place, problem)
        return numbers

    def _are_numbers(self, cells: np.ndarray) -> bool:
        """Or are meant to be, so that a message names the cell that is not."""
        if cells.dtype.kind in "biuf":
            return True
        spellings = set(cells)
        return any(as_index(it) is not None for it in spellings) and all(
            self.find(it) == UNKNOWN for it in spellings
        )


def numbered(role: str, cells: np.ndarray, names: Vocabulary | None, place: Place) -> Int[np.ndarray, "rows"]:
    return as_indices(role, cells, place) if names is None else names.numbers(role, cells, place)


def numbered_where_given(
    role: str, cells: np.ndarray, names: Vocabulary | None, place: Place
) -> Int[np.ndarray, "rows"]:
    """-1 for a blank cell."""
    if (filled := ~are_blank(cells, names)).all():
        return numbered(role, cells, names, place)
    numbers = np.full(len(cells), UNKNOWN)
    if filled.any():
        numbers[filled] = numbered(role, cells[filled], names, among(filled, place))
    return numbers


def are_blank(cells: np.ndarray, names: Vocabulary | None = None) -> np.ndarray:
    """Empty, or NA and the like, unless that is a name."""
    if cells.dtype.kind in "biuf":
        return np.isnan(cells)

    def is_blank(cell: object) -> bool:
        return cell is None or (loosely(cell) in BLANKS and (names is None or names.find(cell) == UNKNOWN))

    return for_each_cell(is_blank, cells, bool)


def named(numbers: Int[np.ndarray, "rows"], names: Vocabulary | None) -> Any:
    """A column for a data frame, in which -1 is missing."""
    import pandas as pd

    if names is not None:
        return np.array([*names, None], object)[numbers]
    return pd.arrays.IntegerArray(numbers, numbers < 0) if (numbers < 0).any() else numbers


def quoted(number: int | np.integer, names: Vocabulary | None) -> str:
    """A state or an action, for a message."""
    if names is None or number >= len(names):
        return str(number)
    return repr(as_label(names[number]))
