"""Select a worksheet of a workbook, and read its cells as text."""

import contextlib
import itertools
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import python_calamine as calamine

from dsirl.data.formulas import CellIndex, find_unevaluated_ods_cells, find_unevaluated_xlsx_cells
from dsirl.data.layout import MAX_TITLE_ROWS, OpenTable, Row


@contextlib.contextmanager
def open_workbook(
    path: Path, score_header: Callable[[Row], tuple], sheet_name: str | None
) -> Iterator[OpenTable]:
    """Open the worksheet `sheet_name`, or by default the only one that has the columns.

    Args:
        path: The workbook.
        score_header: Ranks candidate header rows. The first item is 1 if a row has the required columns.
        sheet_name: A hidden worksheet is read only if it is named here.
    """
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            is_hidden = {
                metadata.name: metadata.visible != calamine.SheetVisibleEnum.Visible
                for metadata in workbook.sheets_metadata
                if metadata.typ == calamine.SheetTypeEnum.WorkSheet
            }
            if not is_hidden or sheet_name not in (None, *is_hidden):
                raise ValueError(f"{path} has no sheet {sheet_name!r}; its sheets are {list(is_hidden)}.")
            has_merged_cells = path.suffix.lower() != ".ods"
            worksheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
                for name in is_hidden
                if sheet_name in (None, name)
            }
            headers = {name: _find_header(sheet, score_header) for name, sheet in worksheets.items()}
            if sheet_name is None:
                sheet_name = _select_sheet(path, {name: headers[name][0] for name in headers}, is_hidden)
            worksheet, header_index = worksheets[sheet_name], headers[sheet_name][1]
            unevaluated_cells = _find_unevaluated_cells(path, workbook, worksheet)
            rows = _read_rows(worksheet)
            if has_merged_cells:
                rows = _fill_merged_cells(rows, worksheet, header_index, score_header)
            first_column = _get_first_column(worksheet)
            yield OpenTable(
                source=f"{path}, sheet {sheet_name!r}" if len(is_hidden) > 1 else str(path),
                preamble=list(itertools.islice(rows, header_index)),
                rows=rows,
                delimiter=None,
                unevaluated_cells=[(row + 1, column - first_column) for row, column in unevaluated_cells],
            )
    except (calamine.CalamineError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise ValueError(
            f"{path} cannot be read as a workbook ({error}). Save it again with no password, or as CSV."
        ) from error


def _select_sheet(path: Path, scores: dict[str, tuple], is_hidden: dict[str, bool]) -> str:
    """Return the only sheet with the required columns, or else the closest visible one."""
    matches = [name for name, score in scores.items() if score[0] == 1]
    visible_matches = [name for name in matches if not is_hidden[name]]
    if len(matches) > 1:
        hidden_matches = [name for name in matches if is_hidden[name]]
        hidden_note = f", of which {hidden_matches} are hidden" if hidden_matches else ""
        raise ValueError(
            f"{path} has the columns in each of the sheets {matches}{hidden_note}. Put all the rows in one, "
            f'or say which to use, as in sheet = "{(visible_matches or matches)[0]}".'
        )
    if matches and not visible_matches:
        raise ValueError(
            f"{path} has the columns only in the hidden sheet {matches[0]!r}. Rename the columns of a "
            f'visible sheet, or select the hidden one with sheet = "{matches[0]}".'
        )
    return max(scores, key=lambda name: (not is_hidden[name], scores[name]))


def _find_header(
    worksheet: calamine.CalamineSheet, score_header: Callable[[Row], tuple]
) -> tuple[tuple, int]:
    """Return the score and the index of the first row with the best score."""
    scores = list(map(score_header, itertools.islice(_read_rows(worksheet), MAX_TITLE_ROWS)))
    return (max(scores), scores.index(max(scores))) if scores else (score_header([]), 0)


def _get_first_column(worksheet: calamine.CalamineSheet) -> int:
    """`iter_rows` keeps the leading empty rows, but omits the leading empty columns."""
    return worksheet.start[1] if worksheet.start else 0


def _read_rows(worksheet: calamine.CalamineSheet) -> Iterator[Row]:
    return (list(map(_format_cell, row)) for row in worksheet.iter_rows(preserve_errors=True))


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")
    return cell.value if isinstance(cell, calamine.CellError) else str(cell)


def _fill_merged_cells(
    rows: Iterator[Row],
    worksheet: calamine.CalamineSheet,
    header_index: int,
    score_header: Callable[[Row], tuple],
) -> Iterator[Row]:
    """Repeat the value of a merged cell below the header in each row that it spans.

    Only the first row stores it, and an empty action in the others could pass for the end of an episode.
    """
    first_column = _get_first_column(worksheet)
    ranges_by_row = defaultdict(list)
    for (top, left), (bottom, _) in worksheet.merged_cell_ranges or ():
        if header_index < top < bottom and 0 <= left - first_column < worksheet.width:
            ranges_by_row[top].append((left - first_column, bottom))
    active_ranges: list[tuple[int, int, str]] = []
    key_columns: list[int] = []
    for row_index, row in enumerate(rows):
        if row_index == header_index:
            key_columns = [column for column, name in enumerate(row) if score_header([name])[0] > 0]
        active_ranges = [merged for merged in active_ranges if merged[1] >= row_index]
        # A row that is merged in every key column may only continue the record above, so it is not repeated.
        if active_ranges and any(row[column] for column in key_columns):
            for column, _, value in active_ranges:
                row[column] = value
        active_ranges += [
            (column, bottom, row[column]) for column, bottom in ranges_by_row.get(row_index, ())
        ]
        yield row


def _find_unevaluated_cells(
    path: Path, workbook: calamine.CalamineWorkbook, worksheet: calamine.CalamineSheet
) -> list[CellIndex]:
    if path.suffix.lower() == ".ods":
        return find_unevaluated_ods_cells(path, worksheet.name)
    if path.suffix.lower() != ".xls":
        return find_unevaluated_xlsx_cells(path, worksheet.name)
    # xlwt stores an empty string for each formula. Unlike an application, it writes no document properties.
    if workbook.workbook_properties.created is not None:
        return []
    return [
        (row_index, column_index)
        for row_index, row in enumerate(worksheet.iter_rows(preserve_errors=True, empty_as_none=True))
        for column_index, cell in enumerate(row, _get_first_column(worksheet))
        if cell == ""
    ]
