"""Detect table layouts in which a parser would drop rows or shift columns without an error."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from dsirl.data.cells import BLANKS, DECIMAL, TRUTHS, as_keyword, loosely

Row = list[str]
Comparison = Literal["blank", "match", "unseen", "mismatch"]

MAX_TITLE_ROWS = 50
ROW_NAMES_HINT = (
    "If the first cell of each row is a row name, add a header cell for it (in R, write the file with "
    "row.names = FALSE)."
)


class OpenTable(NamedTuple):
    """A table whose header has been located.

    Attributes:
        source: The file and the sheet, for error messages.
        preamble: The rows above the header.
        rows: The header and all the rows below it.
        delimiter: `None` for a workbook.
        get_line_count: Returns the number of text lines consumed so far; always 0 for a workbook.
        has_r_quoting: Whether the first row starts with a quoted integer and has unquoted cells, as in R.
        unevaluated_cells: The row number and the column index of each formula without a stored value.
    """

    source: str
    preamble: list[Row]
    rows: Iterator[Row]
    delimiter: str | None
    get_line_count: Callable[[], int] = lambda: 0
    has_r_quoting: bool = False
    unevaluated_cells: Sequence[tuple[int, int]] = ()

    @property
    def header_row_number(self) -> int:
        return len(self.preamble) + 1


class KeyColumn(NamedTuple):
    """A column by which a data row is told from other text. A label column may mix numbers and words."""

    position: int
    is_label: bool


class ColumnProfile:
    """The values of one key column in a sample of rows."""

    def __init__(self, column: KeyColumn, sample: Sequence[Row]) -> None:
        self.position, self.is_label = column
        cells = {row[self.position] for row in sample if len(row) > self.position}
        self.values = {loosely(cell) for cell in cells if "\n" not in cell} - BLANKS
        self.is_numeric = 2 * sum(map(_is_number, self.values)) > len(self.values)

    def compare_cell(self, cell: str) -> Comparison:
        value = loosely(cell)
        if value in BLANKS:
            return "blank"
        if value in self.values or (self.is_numeric and _is_number(value)):
            return "match"
        return "mismatch" if self.is_numeric and not self.is_label else "unseen"


def has_content(row: Row) -> bool:
    return bool("".join(row).strip())


def _is_number(value: str) -> bool:
    return value in TRUTHS or bool(DECIMAL.fullmatch(value.replace(",", ".")))


def _count_filled(row: Row) -> int:
    return sum(map(bool, map(str.strip, row)))


def _compare_row(row: Row, profiles: Mapping[int, ColumnProfile]) -> Counter[Comparison]:
    """Count the result of comparing `row[index]` with `profiles[index]`, over all the profiles."""
    return Counter(
        profile.compare_cell(row[index]) if index < len(row) else "blank"
        for index, profile in profiles.items()
    )


def _is_data_row(comparisons: Counter[Comparison]) -> bool:
    return not comparisons["mismatch"] and 2 * comparisons["match"] > comparisons.total()


def align_header(table: OpenTable, header: Row, sample: Sequence[Row], required: Collection[str]) -> Row:
    """Return `header`, with a cell prepended if the rows start with R's row names.

    Raises:
        ValueError: If the rows can be read both with and without row names.
    """
    rows = list(filter(has_content, sample))
    named_width = max(index for index, name in enumerate(header) if name) + 1
    first_cells = [row[0].strip() for row in rows]
    if not rows or not header[0] or "" in first_cells or len(set(first_cells)) < len(rows):
        return header  # Row names are present and unique.
    if any(len(row) <= named_width or has_content(row[named_width + 1 :]) for row in rows):
        return header
    filled_count = sum(bool(row[named_width].strip()) for row in rows)
    if len(header) > named_width:
        # A spreadsheet pads the header, so this is R's layout after it was opened and saved again.
        is_counter = first_cells == list(map(str, range(1, len(rows) + 1)))
        is_ambiguous = is_counter and filled_count == len(rows) > 1
    elif filled_count and table.has_r_quoting:
        return ["", *header]
    else:
        # With row names the last column would be empty, which a required column cannot be.
        is_ambiguous = bool(filled_count) or as_keyword(header[-1]) not in map(as_keyword, required)
    if is_ambiguous:
        row_number = table.header_row_number + 1 + sample.index(rows[0])
        raise ValueError(
            f"{table.source}, row {row_number} has {named_width + 1} cells, but the header has "
            f"{named_width} names, so {header[0]!r} may be the first or the second column. {ROW_NAMES_HINT} "
            "Otherwise name the last column, or remove the delimiter at the end of each row."
        )
    return header


def check_preamble(table: OpenTable, header: Row, sample: Sequence[Row], keys: Sequence[KeyColumn]) -> None:
    """Raise a ValueError if a row above the header is data rather than a title."""
    if not table.preamble:
        return
    profiles = {key.position: ColumnProfile(key, sample) for key in keys}
    profiles_by_name = {as_keyword(header[index]): profile for index, profile in profiles.items()}
    column_names = set(map(as_keyword, header)) - {""}
    earlier_profiles: dict[int, ColumnProfile] = {}
    earlier_width = 0
    for row_number, row in enumerate(table.preamble, 1):
        keywords, width = list(map(as_keyword, row)), _count_filled(row)
        is_data = _is_data_row(_compare_row(row, profiles))
        if not is_data and column_names.intersection(keywords):
            # An earlier header may have other columns, in another order.
            earlier_profiles = {
                index: profiles_by_name[name]
                for index, name in enumerate(keywords)
                if name in profiles_by_name
            }
            earlier_width = width
        elif not is_data and earlier_profiles and width > 1:
            comparisons = _compare_row(row, earlier_profiles)
            has_table_width = width == earlier_width == _count_filled(header)
            is_data = _is_data_row(comparisons) or (has_table_width and not comparisons["mismatch"])
        if is_data:
            raise ValueError(
                f"{table.source}, row {row_number} looks like data, but is above the header in row "
                f"{table.header_row_number}. Put one header above all the data, or delete the rows above it."
            )


def check_multiline_cells(
    table: OpenTable, rows: Sequence[Row], first_row_number: int, width: int, keys: Sequence[KeyColumn]
) -> None:
    """Raise a ValueError if a quoted cell spans lines that are data rows rather than lines of a note."""
    delimiter = table.delimiter
    if delimiter is None or not keys:
        return
    min_width = max(key.position for key in keys) + 1
    profiles: dict[int, ColumnProfile] = {}
    for row_number, row in enumerate(rows, first_row_number):
        if not any("\n" in cell and delimiter in cell for cell in row):
            continue
        lines = _split_lines(row, delimiter)
        if len(lines[-1]) < min(len(row), width):
            lines.pop()  # The end of a note, followed by the remaining cells of its own row.
        is_header = row_number == table.header_row_number
        lines = [line for line in lines[int(is_header) :] if len(line) >= min_width]
        # One line of a data row holds that row's own cells, so it takes a second one to lose a row.
        threshold = 1 if is_header else 2
        if len(lines) < threshold:
            continue
        if not profiles:
            sample = rows[1:] if first_row_number == table.header_row_number else rows
            profiles = {key.position: ColumnProfile(key, sample) for key in keys}
        data_lines = [line for line in lines if _is_data_line(line, width, profiles)]
        if len(data_lines) >= threshold:
            raise ValueError(
                f"{table.source}, row {row_number}: a quote opens a cell that continues over lines that "
                f"look like data, such as {delimiter.join(data_lines[threshold - 1])[:80]!r}. Remove the "
                'stray quotes (a literal quote is written """"), or the line breaks if it is one cell.'
            )


def _split_lines(row: Row, delimiter: str) -> list[Row]:
    """Return the rows that `row` would be if the quotes around its multiline cells were literal."""
    lines: list[Row] = [[]]
    for cell in row:
        if "\n" in cell:
            first_line, *other_lines = (line.split(delimiter) for line in cell.split("\n"))
            lines[-1] += first_line
            lines += other_lines
        else:
            lines[-1].append(cell)
    return lines


def _is_data_line(line: Row, width: int, profiles: Mapping[int, ColumnProfile]) -> bool:
    comparisons = _compare_row(line, profiles)
    if _is_data_row(comparisons):
        return True
    # A name may occur in this line only. Prose differs from it by the space after each delimiter.
    is_prose = any(cell.startswith(" ") for cell in line[1:])
    return len(line) == width and not is_prose and 2 * comparisons["mismatch"] <= len(profiles)


def pad_row(table: OpenTable, row: Row, row_number: int, width: int) -> Row:
    """Return `row` with at least `width` cells, or raise a ValueError if its columns are shifted."""
    if has_content(row[width:]):
        raise ValueError(
            f"{table.source}, row {row_number} has {len(row)} cells, but the header has {width}. "
            f"Name every column, and put quotes round any cell that contains {table.delimiter!r}."
        )
    if len(row) < width and table.delimiter is not None:
        # Ditto marks in two columns enclose the delimiters between them, which makes the row short.
        enclosed = re.escape(table.delimiter)
        for cell in row:
            if table.delimiter in cell and re.fullmatch(f"{enclosed}(.*{enclosed})? *", cell):
                raise ValueError(
                    f"{table.source}, row {row_number}: two quotes join several cells into {cell!r}. "
                    "Replace each stray quote with the value that it stands for."
                )
    return row + [""] * (width - len(row))


def check_formulas(table: OpenTable, header: Row, indices: Collection[int] = ()) -> None:
    """Raise a ValueError if a formula in the header, or below it in the columns `indices`, has no value."""
    for row_number, index in table.unevaluated_cells:
        if row_number == table.header_row_number:
            cell_name = "a header cell"
        elif row_number > table.header_row_number and index in indices:
            cell_name = f"the {header[index]}"
        else:
            continue
        raise ValueError(
            f"{table.source}, row {row_number}: {cell_name} is a formula with no stored value. Recalculate "
            "and save the workbook in Excel or LibreOffice, or write values instead of formulas."
        )
