"""Write a data set as CSV, if and only if the file reads back as the same data."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from jaxtyping import Shaped

from dsirl.data.array_cells import format_array
from dsirl.data.files import WORKBOOKS
from dsirl.inputs import expand_path
from dsirl.writing import get_format_suffix, write_csv

if TYPE_CHECKING:
    import pandas as pd

    from dsirl.data.rows import Table

LABEL_FIELDS = ("subjects", "episodes", "tasks")
OPTIONAL_ROLES = ("subject", "episode", "task", "time", "next_state")


def export_table(data: "Table", target: str | os.PathLike | BinaryIO) -> None:
    name = "the CSV"
    if isinstance(target, str | os.PathLike):
        name = str(path := expand_path(target))
        if any(source.is_same_file(path) for source in data.sources):
            raise ValueError(
                f"{path} is the file that these data were read from, so it is never overwritten. "
                "Name another file."
            )
        if get_format_suffix(path) in WORKBOOKS:
            raise ValueError(f"Cannot write {path}: to_csv writes text, not a workbook. Name a .csv file.")
    frame = data.to_frame()
    for covariate, values in data.covariates.items():
        if values.ndim > 1:
            frame[covariate] = frame[covariate].map(format_array)

    def check_draft(draft: Path) -> None:
        try:
            _check_equal(data, _read_draft(data, frame.columns, draft))
        except ValueError as error:
            raise ValueError(
                f"Cannot write {name}, because it would not read back as the same data: "
                f"{str(error).replace(str(draft), name)} To write it regardless, use to_frame().to_csv."
            ) from error

    write_csv(frame, target, check_draft)


def _read_draft(data: Any, columns: "pd.Index", draft: Path) -> "Table":
    roles: dict[str, Any] = {
        role: role for role in OPTIONAL_ROLES if role in columns and role not in data.covariates
    }
    return type(data).from_csv(
        draft,
        **roles,
        covariates=list(data.covariates),
        state_names=data.state_names,
        action_names=data.action_names,
    )


def _check_equal(original: "Table", restored: "Table") -> None:
    for field in dataclasses.fields(original):
        expected, actual = getattr(original, field.name), getattr(restored, field.name)
        if field.name == "positions" or not isinstance(expected, np.ndarray):
            continue
        if field.name in LABEL_FIELDS:
            _check_labels(original, field.name.removesuffix("s"), expected, actual)
        elif not np.array_equal(expected, actual):
            raise ValueError(f"the {field.name} would change. Give each state and action a distinct name.")
    for name, expected in original.covariates.items():
        if not np.array_equal(expected, restored.covariates[name]):
            raise ValueError(f"the covariate {name!r} would change. Rename it.")


def _check_labels(
    data: "Table", role: str, expected: Shaped[np.ndarray, "num_rows"], actual: Shaped[np.ndarray, "num_rows"]
) -> None:
    """A CSV has no types, so a label may change type. It must keep its rows and, if it is text, its text."""
    import pandas as pd

    (codes, labels), (actual_codes, actual_labels) = pd.factorize(expected), pd.factorize(actual)
    is_changed = codes != actual_codes
    if not is_changed.any() and expected.dtype.kind in "OU":
        # The reader normalizes line endings, inside a cell too.
        is_respelled = [
            isinstance(label, str) and label.splitlines() != str(actual_label).splitlines()
            for label, actual_label in zip(labels, actual_labels, strict=True)
        ]
        is_changed = np.array(is_respelled)[codes]
    if is_changed.any():
        row = int(is_changed.argmax())
        label, actual_label = (column[row : row + 1].tolist()[0] for column in (expected, actual))
        raise ValueError(
            f"{data.origin} {data.positions[row]}: the {role} {label!r} would be read as {actual_label!r}. "
            "Rename it."
        )
