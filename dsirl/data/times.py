"""Convert a column of times to indices from 0."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Real

from dsirl.data.rows import Table


def apply_first_time(
    times: Int[np.ndarray, "num_rows *each"] | None, first_time: Any, rows: Table
) -> tuple[Int[np.ndarray, "num_rows *each"] | None, bool]:
    """Return `times` counted from 0, and the value of `Table.has_ambiguous_times`."""
    if first_time is None:
        return times, times is not None and bool(times.min() == 1)
    if not isinstance(first_time, int | np.integer) or first_time not in (0, 1):
        raise ValueError(f"first_time is {first_time!r}; pass 0 or 1.")
    if times is None:
        raise ValueError(
            "first_time is set, but the data have no times. Pass `times`, or name the `time` column."
        )
    rows.refuse(times < first_time, "the time is 0, but first_time is 1. Correct it, or set first_time = 0.")
    return times - int(first_time), False


def check_first_time(times: Int[np.ndarray, "num_rows *each"], rows: Table) -> None:
    """Call this where there is a horizon. Without one, only the differences between times matter."""
    if rows.has_ambiguous_times:
        rows.refuse(
            times == times.min(),
            "the times in the data start at 1, and the horizon counts from 0. If time 1 is an episode's "
            "first step, set first_time = 1; if it is the second, first_time = 0. That is an argument of "
            "from_csv, from_frame and from_arrays, and a key of [choices] and [preferences].",
        )


def check_row_order(
    times: Real[np.ndarray, "num_rows"],
    order: Int[np.ndarray, "num_rows"],
    is_run_start: Bool[np.ndarray, "num_rows"],
    rows: Table,
) -> None:
    """Raise a ValueError if an unnamed `time` column numbers each run's steps in another order."""
    times, continues_run = times[order].astype(float), ~is_run_start[1:]
    is_decreasing = continues_run & (np.diff(times) < 0)
    if not is_decreasing.any():
        return
    sorted_times = times[np.lexsort([times, is_run_start.cumsum()])]
    if (np.diff(sorted_times)[continues_run] == 1).all():
        rows.refuse(
            np.isin(np.arange(len(order)), order[1:][is_decreasing]),
            'the rows are not in the order of the column "time". To order them by it, set time = "time"; to '
            "ignore it, time=None, or in a problem file, time = false.",
        )
