"""The text of an array covariate in one cell of a table, such as `[[1.0 2.0] [3.0 4.0]]`."""

import json
import re
from typing import Any

import numpy as np
from jaxtyping import Float


def format_array(array: Float[np.ndarray, "*shape"]) -> str:
    # Spaces separate the elements, because a comma in a numeric column is read as a decimal mark.
    return json.dumps(array.tolist(), separators=(" ", ":"))


def is_array_cell(cell: Any) -> bool:
    return cell.startswith("[") if isinstance(cell, str) else np.ndim(np.asarray(cell, object)) > 0


def parse_array(cell: Any) -> Float[np.ndarray, "*shape"] | None:
    """Convert the text of `format_array`, a list or an array. Return None if `cell` is none of those."""
    try:
        array = np.asarray(json.loads(re.sub(" +", ",", cell)) if isinstance(cell, str) else cell)
    except (ValueError, RecursionError):
        return None
    return array.astype(float) if array.ndim and array.dtype.kind in "biuf" else None
