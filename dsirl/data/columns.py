"""Turn the cells of a column into labels, indices or numbers, or name the first cell that is none."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from dsirl.arrays import first_index
from dsirl.data.array_cells import is_array_cell, parse_array
from dsirl.data.cells import DECIMAL, TRUTHS, as_index

Place = Callable[[int], str]  # names a row, for messages


def checked_columns(
    columns: dict[str, Any], origin: str, positions: Any = None, *, may_lack: Collection[str] = ()
) -> tuple[dict[str, np.ndarray], dict[str, Any], Place]:
    """The columns, checked to be flat, full and of one length; a `Table`'s fields; and a `Place`."""
    flat = {role: _as_flat(role, cells) for role, cells in columns.items()}
    lengths = {f"{role}s": len(cells) for role, cells in flat.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The lengths differ: {lengths}. Give each array one entry for each choice.")
    if not max(lengths.values()):
        raise ValueError("The data are empty. Give at least one row, with what was chosen.")
    positions = np.arange(max(lengths.values())) if positions is None else positions

    def place(row: int) -> str:
        return f"{origin} {positions[row]}"

    for role, cells in flat.items():
        if role not in may_lack:
            check_present(role, cells, place)
    labels = {f"{role}s": flat.get(role) for role in ("episode", "subject", "task")}
    return flat, labels | {"covariates": {}, "origin": origin, "positions": positions}, place


def as_covariates(covariates: Any, kept: Bool[np.ndarray, "rows"], place: Place) -> dict[str, np.ndarray]:
    """The covariates of the `kept` rows, as float64."""
    if covariates is None:
        return {}
    if not hasattr(covariates, "keys"):
        raise ValueError("covariates must be a dict of arrays by name, like {'price': prices}.")
    if taken := set(covariates) & {"state", "action", "episode", "subject", "task"}:
        raise ValueError(f"A covariate is called {min(taken)!r}, which has its own argument. Rename it.")
    found = {}
    for name in covariates:
        if len(cells := np.atleast_1d(to_array(covariates[name]))) != len(kept):
            raise ValueError(
                f"The lengths differ: the covariate {name} has {len(cells)} entries, for {len(kept)} rows. "
                "Give it one for each."
            )
        check_present(name, cells[kept], among(kept, place))
        found[name] = parse_covariate(name, cells[kept], among(kept, place))
    return found


def parse_covariate(
    name: str, cells: Shaped[np.ndarray, "num_rows *each"], place: Place
) -> Float[np.ndarray, "num_rows *shape"]:
    """As `as_numbers`, but each cell may also hold an array, as `to_frame` and `to_csv` write one."""
    if cells.dtype.kind == "O" and cells.ndim == 1 and is_array_cell(cells[0]):
        arrays: list[Any] = list(map(parse_array, cells))
        is_invalid = np.array([array is None or array.shape != np.shape(arrays[0]) for array in arrays])
        refuse_rows(
            is_invalid,
            place,
            lambda _: (
                f"the {name} is not an array of numbers with the first row's shape. "
                "Give every row one shape, and in a file write it like [1.0 2.5]."
            ),
        )
        cells = np.stack(arrays)
    return as_numbers(name, cells, place)


def fill_masked(values: Any) -> Any:
    """Replace masked entries with missing values, at any depth: `np.array` would expose their data."""
    if isinstance(values, np.ma.MaskedArray):
        if not np.ma.is_masked(values):
            return values.data
        if values.dtype.kind in "biuf":
            return np.where(values.mask, np.nan, values.data)[()]
        return np.where(values.mask, np.array(None), values.data.astype(object))
    is_object_array = isinstance(values, np.ndarray) and values.dtype.kind == "O"
    if is_object_array or isinstance(values, list | tuple):
        element_types = set(map(type, values.flat if is_object_array else values))
        if any(issubclass(element_type, np.ndarray | list | tuple) for element_type in element_types):
            if is_object_array:
                return np.frompyfunc(fill_masked, 1, 1)(values)
            return (list if isinstance(values, list) else tuple)(map(fill_masked, values))
    return values


def to_array(values: Any) -> np.ndarray:
    """Copy `values` to an array in which missing and masked entries are still missing."""
    array = np.array(values := fill_masked(values))
    if array.dtype.kind == "U" and not isinstance(values, np.ndarray) and (array == "nan").any():
        return np.array(values, object)  # among strings, NumPy converts NaN to the text "nan"
    return array


def to_python_values(values: Any) -> list[Any]:
    """As `tolist`, which would convert dates and durations in nanoseconds to integers."""
    import pandas as pd

    if values.dtype in ("datetime64[ns]", "timedelta64[ns]"):
        return pd.Index(values.ravel()).tolist()
    return values.tolist()


def among(kept: Bool[np.ndarray, "rows"], place: Place) -> Place:
    """Names the rows that are kept."""
    return lambda row: place(int(np.flatnonzero(kept)[row]))


def _as_flat(role: str, cells: Any) -> np.ndarray:
    mend = "Concatenate the episodes into one flat array, a choice an entry, and label them with `episodes`."
    try:
        array = to_array(cells)
    except ValueError as error:
        raise ValueError(f"{role}s is a list of lists. {mend}") from error
    if array.ndim != 1:
        raise ValueError(f"{role}s has shape {array.shape}. {mend}")
    return array


def check_present(role: str, cells: np.ndarray, place: Place) -> None:
    if cells.dtype.kind in "biu":
        return
    import pandas as pd

    flat = cells.ravel()
    missing = pd.isna(flat)
    if cells.dtype.kind in "OU":
        missing |= pd.Series(flat).isin([""]).to_numpy()
    missing = missing.reshape(len(cells), -1).any(axis=1)
    refuse_rows(missing, place, lambda _: f"the {role} is missing. Fill it in or remove the row.")


def as_indices(role: str, cells: np.ndarray, place: Place) -> Int[np.ndarray, "rows"]:
    numbers = cells if cells.dtype.kind in "biuf" else for_each_cell(as_index, cells, float)
    wrong = ~((numbers >= 0) & (numbers < 2.0**32))
    if numbers.dtype.kind == "f":
        wrong |= numbers != np.floor(numbers)
    problem = f"is out of range or not a plain whole number. Number the {role}s 0, 1, 2 and so on."
    refuse_cells(role, cells, wrong, place, problem)
    return numbers.astype(np.int64, copy=False)


def as_numbers(role: str, cells: np.ndarray, place: Place) -> Float[np.ndarray, "rows *each"]:
    """Integers become floats too, because integer arithmetic overflows and truncates without an error."""
    if cells.dtype.kind in "biuf":
        numbers = cells.astype(np.float64)
    else:
        numbers = for_each_cell(_number, cells.ravel(), np.float64).reshape(cells.shape)
    wrong = np.asarray(~np.isfinite(numbers).reshape(len(cells), -1).all(axis=1))
    problem = "is not a plain finite number. Write it like -1234.5, and code categories as 0, 1, 2."
    refuse_cells(role, cells, wrong, place, problem)
    return numbers


def for_each_cell(function: Callable[[Any], Any], cells: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Calls it once for each distinct cell, and with `None` for one that pandas counts as missing."""
    import pandas as pd

    codes, values = pd.factorize(cells)
    distinct_cells = to_python_values(values)
    if (codes < 0).any():
        distinct_cells.append(None)
    return np.array(list(map(function, distinct_cells)), dtype)[codes]


def distinct(columns: Iterable[np.ndarray]) -> tuple[Int[np.ndarray, "distinct"], Int[np.ndarray, "rows"]]:
    """A row that shows each combination of values, and the number of each row's combination."""
    import pandas as pd

    numbers: Any = 0
    for column in columns:
        for cells in column.reshape(len(column), -1).T:
            codes, values = pd.factorize(cells, use_na_sentinel=False)
            numbers, _ = pd.factorize(numbers * len(values) + codes)
    examples = np.empty(numbers.max() + 1, int)
    examples[numbers] = np.arange(len(numbers))
    return examples, numbers


def _number(cell: Any) -> Any:
    if isinstance(cell, str):
        if (truth := TRUTHS.get(cell.casefold())) is not None:
            return truth
        return float(cell) if DECIMAL.fullmatch(cell) else np.nan
    # NumPy's durations are a subclass of its integers.
    is_number = isinstance(cell, int | float | np.integer | np.floating | np.bool_)
    return cell if is_number and not isinstance(cell, np.timedelta64) else np.nan


def refuse_cells(role: str, cells: np.ndarray, wrong: np.ndarray, place: Place, problem: str) -> None:
    refuse_rows(
        wrong,
        place,
        lambda row: f"the {role} is {to_python_values(cells[row : row + 1])[0]!r}, which {problem}",
    )


def refuse_rows(wrong: Bool[Any, "rows"], place: Place, describe: Callable[[int], str]) -> None:
    """Raise a ValueError that names the first row that is wrong, if any is."""
    if wrong.any():
        (row,) = first_index(wrong)
        raise ValueError(f"{place(row)}: {describe(row)} (Rows like this: {wrong.sum()}.)")
