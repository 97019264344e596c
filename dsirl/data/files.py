"""Read a `Sheet` from delimited text or from a workbook."""

import contextlib
import csv
import functools
import io
import itertools
import lzma
import operator
import os
import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Int

from dsirl.data import layout
from dsirl.data.cells import BLANKS, DECIMAL, as_keyword, as_label, loosely
from dsirl.data.layout import MAX_TITLE_ROWS, KeyColumn, OpenTable, Row, has_content
from dsirl.data.sheets import Sheet, find_columns
from dsirl.inputs import expand_path

# A label groups rows. A name is looked up, so its spelling may vary. An amount may have a decimal comma.
Kind = Literal["label", "name", "amount"]
EncodedColumn = tuple[Int[np.ndarray, "rows"], list[str]]  # A code for each cell, and each code's text.

DELIMITERS = ",;\t|"
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
TOTALS = {"total", "totals", "grand total"}
MAX_LINE, MAX_HEADER_LINES = 10**6, 1000
MAX_BYTES, MAX_ROWS = 2 * 10**9, 50_000_000
ROWS_AT_ONCE = 512  # few enough to be freed before Python's collector looks at them
# pandas raises ValueError for an archive of several files, and ImportError if a codec is not installed.
READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    ImportError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
)


def read_sheet(
    path: str | os.PathLike,
    wanted: Mapping[str, Kind],
    *,
    optional: Collection[str] = (),
    sheet: str | None = None,
) -> Sheet:
    """The wanted columns of every row that has any content."""
    path, required = expand_path(path), [name for name in wanted if name not in optional]
    check_size(path)
    score_header = functools.partial(_likeness, required=required, optional=optional)
    with _open_table(path, score_header, sheet) as table:
        header = [cell.strip() for cell in next(table.rows, [])]
        layout.check_formulas(table, header)
        if not any(header):
            raise ValueError(
                f"{table.source} is empty. Give it a header, {required or list(wanted)}, and some rows."
            )
        sample = list(itertools.islice(table.rows, ROWS_AT_ONCE))
        header = layout.align_header(table, header, sample, required)
        places = find_columns(header, wanted, table.source, optional)
        keys = [KeyColumn(places[name], wanted[name] == "label") for name in required or places]
        layout.check_formulas(table, header, places.values())
        layout.check_preamble(table, header, sample, keys)
        layout.check_multiline_cells(table, [header, *sample], table.header_row_number, len(header), keys)
        positions, coded = _encode_columns(table, sample, len(header), list(places.values()), keys)

    titles = sum(map(has_content, table.preamble))
    found = Sheet({}, f"{table.source}, row", positions, header, titles)
    _check_repeated_header(
        found, {name: column for name, column in zip(places, coded, strict=True) if wanted[name] == "name"}
    )
    for name, (codes, texts) in zip(places, coded, strict=True):
        if wanted[name] == "amount":
            values = _as_amounts(_with_points(texts, codes, table.delimiter, name, found))
        else:
            labels = list(map(as_label, texts))
            if wanted[name] == "label":
                check_apart(labels := _without_blanks(labels), codes, name, found)
            values = _typed(labels)
        found.columns[name] = values[codes]
    return found


def _typed(labels: list[int | str]) -> np.ndarray:
    """Integers if all are, and otherwise text."""
    is_whole = all(isinstance(label, int) for label in labels)
    return np.array(labels) if is_whole else np.array(list(map(str, labels)), object)


def _as_amounts(texts: list[str]) -> np.ndarray:
    """A column that is not all numbers stays text, to be refused only in a row that is used."""
    if not all(isinstance(as_label(text), int) for text in texts) and all(map(DECIMAL.fullmatch, texts)):
        return np.fromiter(map(float, texts), float, len(texts))
    return _typed(list(map(as_label, texts)))


def check_size(path: Path, limit: int = MAX_BYTES) -> None:
    """Of an archive, what counts is its size when unpacked."""
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Check its name and its folder.")
    size = path.stat().st_size
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > limit:
        raise ValueError(
            f"{path} holds {size / 1e6:,.0f} MB, and the limit is {limit / 1e6:,.0f} MB. "
            "Keep only what is needed."
        )


def read_text(path: Path, limit: int) -> str:
    check_size(path, limit)
    with _as_utf8(path):
        return path.read_text(encoding="utf-8-sig")


@contextlib.contextmanager
def _as_utf8(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8: in Excel, as 'CSV UTF-8' or .xlsx."
        ) from error


def _likeness(row: Iterable[str], required: list[str], optional: Collection[str]) -> tuple[float, int, int]:
    """How much a row looks like the header. The first number is 1 if it has all that is required."""
    cells = [as_keyword(cell.strip().strip('"')) for cell in row if cell.strip()]
    present, extras = (sum(as_keyword(name) in cells for name in it) for it in (required, optional))
    if required and present == len(required):
        return 1, 0, 0  # so the first such row wins, and no table can pass for the title of a wider one
    return present / len(required) if required else min(extras, 1), extras, len(cells)


def _open_table(
    path: Path, score_header: Callable[[Row], tuple], sheet: str | None
) -> contextlib.AbstractContextManager[OpenTable]:
    if path.suffix.lower() in WORKBOOKS:
        from dsirl.data.workbooks import open_workbook

        return open_workbook(path, score_header, sheet)
    if sheet is not None:
        raise ValueError(f"{path} is a text file, so it has no sheet {sheet!r}. Leave `sheet` out.")
    return _open_text(path, score_header)


def _open_decompressed(path: Path) -> Any:
    """Open `path` as `pandas.read_csv` does, with the compression that its suffix names."""
    from pandas.io.common import get_handle

    # pandas never takes an absolute path for a URL.
    return get_handle(path.absolute(), "rb", compression="infer", is_text=False)


def _check_text_size(path: Path) -> None:
    """Apply the limits to the decompressed text. This pass also verifies a compressed file's checksum."""
    line_count = byte_count = 0
    try:
        with _open_decompressed(path) as handles:
            while byte_count <= MAX_BYTES and (block := handles.handle.read(2**20)):
                line_count += block.count(b"\n")
                byte_count += len(block)
    except READ_ERRORS as error:
        raise ValueError(
            f"{path} cannot be read ({error}). Check that it is readable and complete, and that a "
            "compressed file holds one table in the format that its suffix names."
        ) from error
    if byte_count > MAX_BYTES:
        raise ValueError(
            f"{path} decompresses to more than the limit of {MAX_BYTES / 1e6:,.0f} MB. Split it."
        )
    if line_count > MAX_ROWS + 1:
        raise ValueError(f"{path} has {line_count:,} lines, and the limit is {MAX_ROWS:,} rows. Split it.")


def _make_reader(lines: Iterable[str], delimiter: str) -> Any:
    # In strict mode, a quote that is never closed is an error instead of the start of one last cell.
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _parse_first_row(lines: Sequence[str], delimiter: str) -> tuple[Row, int]:
    """Return the first row and its line count. Quotes are literal in a title that is not valid CSV."""
    reader = _make_reader(lines, delimiter)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return lines[0].split(delimiter), 1


@contextlib.contextmanager
def _open_text(path: Path, score_header: Callable[[Row], tuple]) -> Iterator[OpenTable]:
    _check_text_size(path)
    with (
        _as_utf8(path),
        _open_decompressed(path) as handles,
        io.TextIOWrapper(handles.handle, encoding="utf-8-sig") as file,
    ):
        lines = list(itertools.islice(file, MAX_TITLE_ROWS)) or [""]
        if max(map(len, lines)) > MAX_LINE:
            raise ValueError(
                f"{path} has a line of over {MAX_LINE:,} characters. Give each row its own line."
            )
        candidates = list(itertools.product(range(len(lines)), DELIMITERS))
        # A header may have a line break in every cell, and so end far below the line where it starts.
        lines += itertools.islice(file, MAX_HEADER_LINES)
        header_index, delimiter = max(
            candidates, key=lambda pair: score_header(_parse_first_row(lines[pair[0] :], pair[1])[0])
        )
        preamble, line_index = [], 0
        while line_index < header_index:
            row, line_count = _parse_first_row(lines[line_index:header_index], delimiter)
            preamble.append(row)
            line_index += line_count
        first_data_index = header_index + _parse_first_row(lines[header_index:], delimiter)[1]
        first_data_line = "".join(lines[first_data_index : first_data_index + 1])
        # R quotes its row names, even if they are integers, and never quotes a number.
        r_pattern = rf'"\d+"({re.escape(delimiter)}"[^"]*")*{re.escape(delimiter)}[^"]'
        has_r_quoting = lines[header_index].startswith('"') and bool(re.match(r_pattern, first_data_line))

        reader = _make_reader(itertools.chain(lines[header_index:], file), delimiter)
        try:
            yield OpenTable(str(path), preamble, reader, delimiter, lambda: reader.line_num, has_r_quoting)
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {header_index + reader.line_num}: {error}. Check the quotes there and above."
            ) from error


def _read_chunks(
    table: OpenTable, sample: list[Row], width: int, keys: Sequence[KeyColumn]
) -> Iterator[tuple[int, list[Row]]]:
    """Yield the first row number and the rows of each chunk, starting with `sample`, which is checked."""
    row_number, rows = table.header_row_number + 1, sample
    while rows:
        yield row_number, rows
        row_number += len(rows)
        previous_line_count = table.get_line_count()
        rows = list(itertools.islice(table.rows, ROWS_AT_ONCE))
        # Comparing the counts spares a search of every cell for line breaks.
        if table.get_line_count() - previous_line_count > len(rows):
            layout.check_multiline_cells(table, rows, row_number, width, keys)


def _encode_columns(
    table: OpenTable, sample: list[Row], width: int, indices: list[int], keys: Sequence[KeyColumn]
) -> tuple[Int[np.ndarray, "rows"], list[EncodedColumn]]:
    """Return the number of each row that has content, and the columns at `indices`."""
    codebooks: list[dict] = [defaultdict(itertools.count().__next__) for _ in indices]
    chunks, last_row = [], [""]
    for first_row_number, rows in _read_chunks(table, sample, width, keys):
        row_numbers = np.arange(first_row_number, first_row_number + len(rows), dtype=np.int32)
        if set(map(len, rows)) != {width} or not all(map(str.strip, map("".join, rows))):
            row_numbers = row_numbers[list(map(has_content, rows))]
            rows = [
                layout.pad_row(table, row, row_number, width)
                for row, row_number in zip(filter(has_content, rows), row_numbers.tolist(), strict=True)
            ]
        codes = (
            np.fromiter(map(codebook.__getitem__, map(operator.itemgetter(index), rows)), np.int32, len(rows))
            for codebook, index in zip(codebooks, indices, strict=True)
        )
        chunks.append(np.stack([row_numbers, *codes]))
        last_row = rows[-1] if rows else last_row

    if not has_content(last_row):
        raise ValueError(f"{table.source} is empty below its header. Give it at least one row.")
    row_numbers, *columns = np.concatenate(chunks, axis=1)
    if loosely(label := next(filter(str.strip, last_row))).rstrip(":") in TOTALS:
        raise ValueError(f"{table.source}, row {row_numbers[-1]} is a {label.strip()!r} row. Remove it.")
    return row_numbers.copy(), [
        (column, list(map(str.strip, codebook))) for column, codebook in zip(columns, codebooks, strict=True)
    ]


def _check_repeated_header(sheet: Sheet, name_columns: dict[str, EncodedColumn]) -> None:
    """Raise a ValueError at a second header, which would define new names and may reorder the columns."""
    header_names, key_names = set(map(as_keyword, sheet.header)) - {""}, set(map(as_keyword, name_columns))
    has_only_header_names, has_key_name = np.True_, np.False_
    for codes, texts in name_columns.values():
        # Each file of a concatenation may start with a byte-order mark.
        keywords = [as_keyword(text.lstrip("\ufeff").strip('"')) for text in texts]
        if header_names.isdisjoint(keywords):
            return
        has_only_header_names &= np.array([keyword in header_names for keyword in keywords])[codes]
        has_key_name |= np.array([keyword in key_names for keyword in keywords])[codes]
    sheet.refuse(
        np.asarray(has_only_header_names & has_key_name),
        "this row is a second header. Remove it, and check that the rows below it have the same column "
        "order and their own episode or pair labels.",
    )


def _without_blanks(labels: list[Any]) -> list[Any]:
    """A missing label must not pass for one more subject. Among words, NA may be someone's initials."""
    texts = [it for it in labels if isinstance(it, str)]
    blanks = {it for it in texts if it.casefold() in BLANKS or re.fullmatch("#[A-Z0/]+[!?]", it)}
    blanks -= {"NA", "Na", "Nan"} if len(blanks) < len(texts) else set()
    return ["" if it in blanks else it for it in labels] if blanks else labels


def check_apart(labels: Iterable[Any], codes: np.ndarray, column: str, sheet: Sheet) -> None:
    """Ann and ann may be two people, or one."""
    seen: dict[str, Any] = {}
    for code, label in enumerate(labels):
        if isinstance(label, str) and (other := seen.setdefault(loosely(label), label)) != label:
            sheet.refuse(
                codes == code,
                f"the {column} is {label!r}, and in an earlier row {other!r}. "
                "Spell them alike if they are one, and further apart if they are two.",
            )


def _with_points(
    texts: list[str], codes: np.ndarray, delimiter: str | None, column: str, sheet: Sheet
) -> list[str]:
    """Amounts with decimal points, unless the column leaves open whether a mark groups thousands."""
    pointed, with_commas = ([text for text in texts if mark in text] for mark in ".,")

    def refuse(text: str, problem: str) -> None:
        sheet.refuse(codes == texts.index(text), f"the {column} is {text!r}, {problem}")

    if pointed and with_commas:
        refuse(
            with_commas[0], f"and elsewhere {pointed[0]!r}. Use one decimal mark, and none between thousands."
        )
    # In a workbook, and where commas separate the cells, a point is the decimal mark.
    doubtful = with_commas if delimiter in (",", None) else with_commas + pointed
    if doubtful and all(re.fullmatch(r"[+-]?[1-9]\d{0,2}([.,]\d{3})+", text) for text in doubtful):
        refuse(
            doubtful[0],
            "whose mark may be a decimal one or lie between thousands. "
            "Save the column with no mark between thousands, and with other than three decimals.",
        )
    return [text.replace(",", ".") for text in texts] if with_commas else texts
