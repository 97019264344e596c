"""Bring pairs of segments, ragged, padded or in the rows of a table, into one padded form."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from dsirl.data.columns import (
    among,
    as_indices,
    as_numbers,
    distinct,
    fill_masked,
    parse_covariate,
    refuse_rows,
)
from dsirl.data.sheets import Sheet
from dsirl.data.vocabulary import Vocabulary, are_blank, numbered_where_given

Padded = Float[np.ndarray, "pairs 2 steps *features"]  # NaN where there is no step
Lengths = Int[np.ndarray, "pairs 2"]

MAX_NUMBERS = 2**29  # in a padded array: 4 GB


def padded(name: str, segments: Any) -> Padded:
    shape = (
        f"Pass {name} as pairs of segments: (pairs, 2, steps), or with features, (pairs, 2, steps, features)."
    )
    segments = fill_masked(segments)
    try:
        array = np.array(segments, np.float32 if getattr(segments, "dtype", None) == np.float32 else float)
    except (ValueError, TypeError):
        try:
            flat = [
                np.array(segment, float, ndmin=1) for first, second in segments for segment in (first, second)
            ]
            longest = max(flat, key=len)
            array = blank((len(flat) // 2, 2, *longest.shape))
            for row, segment in zip(array.reshape(-1, *longest.shape), flat, strict=True):
                row[: len(segment)] = segment.reshape(len(segment), *longest.shape[1:])
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} cannot be read ({error}). {shape}") from error
    if array.ndim not in (3, 4) or array.shape[1] != 2 or not array.size:
        raise ValueError(f"{name} has shape {array.shape}. {shape}")
    return np.where(array == -1, np.nan, array) if array.ndim == 3 else array


def blank(shape: tuple[int, ...]) -> np.ndarray:
    if np.prod(shape, dtype=float) > MAX_NUMBERS:
        raise ValueError(
            f"Padded to the longest, the segments have shape {shape}; the limit is {MAX_NUMBERS:,} numbers. "
            "Shorten the longest."
        )
    return np.full(shape, np.nan)


def is_there(steps: Padded) -> Bool[np.ndarray, "pairs 2 steps"]:
    return ~np.isnan(steps).reshape(*steps.shape[:3], -1).all(axis=3)


def cleaned(
    name: str, steps: Padded, used: Bool[np.ndarray, "pairs 2 steps"], refuse: Callable[..., None]
) -> Any:
    """Whole numbers, or float32 features, with 0 for padding."""
    steps = np.where(used.reshape(used.shape + (1,) * (steps.ndim - 3)), steps, 0)
    refuse(
        ~np.isfinite(steps),
        f"a step's {name} is missing or infinite. Fill it in, or end the segment before it.",
    )
    if steps.ndim == 4:
        return steps.astype(np.float32)
    refuse(
        (steps < 0) | (steps >= 2**31) | (steps != np.floor(steps)),
        f"a step's {name} is not a whole number from 0. For continuous ones, give them an axis of features.",
    )
    return steps.astype(np.int64)


class LongTable:
    """A table with a row for each step of each segment."""

    def __init__(self, sheet: Sheet, keys: list[str], segment: str, time: str | None) -> None:
        self.sheet, self._refuse = sheet, sheet.refuse
        _, self.pair = distinct(sheet[key] for key in keys)
        self.firsts = np.unique(self.pair, return_index=True)[1]
        self.side = as_indices("segment", sheet[segment], sheet.place)
        self._refuse(self.side > 1, "the segment is neither 0 nor 1. Number the two of each pair so.")
        times = None if time is None else as_indices("time", sheet[time], sheet.place)

        run = 2 * self.pair + self.side
        counts = np.bincount(run, minlength=2 * len(self.firsts))
        self.lengths = counts.reshape(-1, 2)
        self._refuse(
            (self.lengths == 0).any(axis=1)[self.pair],
            "this pair has only one segment. Add the other.",
        )
        order, starts = np.lexsort([run] if times is None else [times, run]), np.cumsum(counts) - counts
        self.step = np.empty(len(run), int)
        self.step[order] = np.arange(len(run)) - starts[run[order]]
        self.times = None if times is None else times[order[starts]].reshape(-1, 2)
        if self.times is not None:
            is_astray = times != self.times[self.pair, self.side] + self.step
            self._refuse(is_astray, "a segment's times skip or repeat here. Give it one row for each step.")

    def numbers(self, role: str, cells: np.ndarray) -> Float[np.ndarray, "rows"]:
        """NaN for an empty cell."""
        filled, numbers = ~are_blank(cells), np.full(len(cells), np.nan)
        if filled.any():
            numbers[filled] = as_numbers(role, cells[filled], among(filled, self.sheet.place))
        return numbers

    def steps(self, role: str, column: str, names: Vocabulary | None) -> Padded:
        return self._laid([numbered_where_given(role, self.sheet[column], names, self.sheet.place)])[..., 0]

    def features(self, columns: list[str]) -> Padded:
        return self._laid([self.numbers(name, self.sheet[name]) for name in columns])

    def _laid(self, columns: list[np.ndarray]) -> Padded:
        found = blank((len(self.firsts), 2, self.step.max() + 1, len(columns)))
        found[self.pair, self.side, self.step] = np.transpose(columns)
        return found

    def once_a_pair(self, role: str, cells: np.ndarray) -> Float[np.ndarray, "pairs *each"]:
        """A number or an array that is in all of a pair's rows, or in some."""
        is_filled = _find_filled(cells)
        pairs = self.pair[is_filled]
        has_value = np.bincount(pairs, minlength=len(self.firsts)) > 0
        self._refuse(~has_value[self.pair], f"this pair has no {role}. Fill it in, or remove the pair.")
        locate = among(is_filled, self.sheet.place)
        values = parse_covariate(role, cells[is_filled], locate)
        pair_values = np.empty((len(self.firsts), *values.shape[1:]))
        pair_values[pairs] = values
        is_different = (values != pair_values[pairs]).reshape(len(pairs), -1).any(axis=1)
        refuse_rows(is_different, locate, lambda _: f"the {role} differs within this pair. Give it one.")
        return pair_values


def _find_filled(cells: np.ndarray) -> Bool[np.ndarray, "rows"]:
    if cells.dtype.kind != "O":
        return ~are_blank(cells)
    # `are_blank` hashes each cell, and arrays are not hashable.
    is_filled = np.array([isinstance(cell, np.ndarray | list) for cell in cells])
    is_filled[~is_filled] = ~are_blank(cells[~is_filled])
    return is_filled
