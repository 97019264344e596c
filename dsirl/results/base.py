"""What every result can do: print, show in a notebook, become a data frame, and be saved."""

import dataclasses
import html
import os
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from dsirl.data.files import WORKBOOKS
from dsirl.inputs import expand_path, is_registered_input
from dsirl.results import saving
from dsirl.writing import get_format_suffix, printable

if TYPE_CHECKING:
    import pandas as pd

WIDTH, MAX_ROWS = 100, 70
TABLE_SUFFIXES = {".csv", ".tsv", *WORKBOOKS}
UNSAVED = {"saved": False}  # marks a field that holds code


class Report(NamedTuple):
    head: str
    columns: Sequence[str] = ()  # one that starts with ">" is set flush right
    rows: Sequence[Sequence[Any]] = ()
    notes: Sequence[str] = ()

    def _cells(self) -> tuple[list[list[str]], list[str]]:
        """The table as text, with its header; and the notes."""
        table = [[name.lstrip(">") for name in self.columns], *self.rows[:MAX_ROWS]] if self.columns else []
        more = len(self.rows) - MAX_ROWS
        notes = [f"And {more:,} more rows, which to_frame() and a command's --out have."] * (more > 0) + list(
            self.notes
        )
        return [[printable(cell) for cell in row] for row in table], notes

    def text(self) -> str:
        table, notes = self._cells()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        styles = [
            f"{'>' if name[:1] == '>' else '<'}{it}" for name, it in zip(self.columns, widths, strict=True)
        ]
        lines = [("  " + "  ".join(map(format, row, styles))).rstrip() for row in table]
        head, *rest = (
            textwrap.fill(printable(it), WIDTH, break_on_hyphens=False) for it in (self.head, *notes)
        )
        return "\n".join([head, *lines, *rest])

    def html(self) -> str:
        table, notes = self._cells()
        sides = ["right" if name[:1] == ">" else "left" for name in self.columns]

        def line(tag: str, row: list[str]) -> str:
            cells = (
                f'<{tag} style="text-align:{it}">{html.escape(cell)}</{tag}>'
                for cell, it in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td" if number else "th", row) for number, row in enumerate(table))
        paragraphs = "".join(f"<p>{html.escape(printable(note))}</p>" for note in notes)
        # These classes keep MathJax from reading a label with dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(self.head)}</b></p>'
            f"<table>{body}</table>{paragraphs}</div>"
        )


class Result:
    def __init_subclass__(cls) -> None:
        saving.KINDS[cls.__name__] = cls

    def to_frame(self) -> "pd.DataFrame":
        """The table, as a pandas data frame."""
        import pandas as pd

        return pd.DataFrame(self._columns())

    def summary(self) -> str:
        """The result as text, with whatever should make a reader doubt it."""
        return self._report().text()

    def save(self, path: str | os.PathLike) -> None:
        """Write a file for `dsirl.load`. It appears whole or not at all, and never replaces a data file."""
        path = expand_path(path)
        # A result keeps no reference to its data, which pandas or another process may have read.
        is_table = path.is_file() and get_format_suffix(path.resolve()) in TABLE_SUFFIXES
        if is_table or is_registered_input(path):
            raise ValueError(
                f"{path} is a table or an input file, so a result never overwrites it. "
                "Name another file, such as fit.dsirl."
            )
        saving.save(self, path)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self._report().html()

    def _columns(self) -> Any:
        raise NotImplementedError

    def _report(self) -> Report:
        raise NotImplementedError

    def _state(self) -> Any:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {
            field.name: getattr(self, field.name) for field in fields if field.metadata.get("saved", True)
        }

    @classmethod
    def _from_state(cls, state: Any) -> Self:
        return cls(**state)


def plain(numbers: Any) -> Any:
    """A float, unless it is an array."""
    return numbers.item() if np.ndim(numbers) == 0 else numbers


def interval(low: float, high: float) -> str:
    """With enough digits to show its width."""
    size, width = max(abs(low), abs(high)), high - low
    digits = int(np.clip(np.log10(size / width) + 2.5, 3, 12)) if 0 < width < np.inf else 4
    return f"[{low:.{digits}g}, {high:.{digits}g}]"
