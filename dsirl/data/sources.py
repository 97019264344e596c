"""Read the columns of a data set from a file or a data frame, including those found by their name."""

import contextlib
import dataclasses
import enum
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Shaped

from dsirl.data.cells import as_keyword
from dsirl.data.files import Kind, read_sheet
from dsirl.data.sheets import Sheet, find_columns
from dsirl.writing import unescape_formula

if TYPE_CHECKING:
    import pandas as pd

# Takes the requested columns, and the names of those that may be absent.
SheetReader = Callable[[Mapping[str, Kind], Collection[str]], Sheet]


class Default(enum.Enum):
    IF_PRESENT = enum.auto()  # read the column that has the role's name, if there is one


OptionalColumn = str | Default | None


def read_file_columns(
    path: str | os.PathLike, sheet_name: str | None, kinds: Mapping[str, Kind], optional: Collection[str]
) -> Sheet:
    sheet = read_sheet(path, kinds, optional=optional, sheet=sheet_name)
    columns = {
        name: _unescape_labels(cells) if kinds[name] == "label" else cells
        for name, cells in sheet.columns.items()
    }
    return dataclasses.replace(sheet, columns=columns)


def read_frame_columns(frame: "pd.DataFrame", kinds: Mapping[str, Kind], optional: Collection[str]) -> Sheet:
    return Sheet.of_frame(frame, find_columns(frame.columns, kinds, "The data frame", optional))


def resolve_roles(
    roles: Mapping[str, Any], other_columns: Iterable[str] = ()
) -> tuple[dict[str, str], list[str]]:
    """Return the column name of each role that is not None, and the names of the optional columns.

    A column that is named explicitly, in `roles` or in `other_columns`, gets no second role by default.
    """
    explicit = {role: name for role, name in roles.items() if name not in (None, Default.IF_PRESENT)}
    used_keywords = set(map(as_keyword, [*explicit.values(), *other_columns]))
    optional = [
        role
        for role, name in roles.items()
        if name is Default.IF_PRESENT and as_keyword(role) not in used_keywords
    ]
    return {role: explicit.get(role, role) for role in roles if role in (*explicit, *optional)}, optional


@contextlib.contextmanager
def note_default_columns(sheet: Sheet, optional: Collection[str]) -> Iterator[None]:
    """Add to a ValueError how to ignore the columns that the caller did not name."""
    try:
        yield
    except ValueError as error:
        if present := [name for name in optional if name in sheet.columns]:
            error.add_note(f"Columns read by default: {present}. To ignore one, pass {present[0]}=None.")
        raise


def _unescape_labels(cells: Shaped[np.ndarray, "num_rows"]) -> Shaped[np.ndarray, "num_rows"]:
    if cells.dtype.kind != "O":
        return cells
    import pandas as pd

    codes, labels = pd.factorize(cells)
    return np.array(list(map(unescape_formula, labels)), object)[codes]
