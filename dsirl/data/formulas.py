"""Find the formulas of a worksheet that were never evaluated.

python-calamine returns only stored values, so it reads such a formula as an empty cell or as 0.
"""

import posixpath
import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

CellIndex = tuple[int, int]  # Row and column, from 0.

FORMULA_TAG = re.compile(rb"[<:]f[\s/>]")
ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def find_unevaluated_xlsx_cells(path: Path, sheet_name: str) -> list[CellIndex]:
    with zipfile.ZipFile(path) as archive:
        workbook_name = _find_part(archive, "", "Type", "/officeDocument")
        workbook = ElementTree.fromstring(archive.read(workbook_name))
        sheets = {sheet.get("name"): sheet for sheet in workbook.iterfind("{*}sheets/{*}sheet")}
        attributes = {name.rpartition("}")[2]: value for name, value in sheets[sheet_name].items()}
        part_name = _find_part(archive, workbook_name, "Id", attributes["id"])
        # Most worksheets have no formula, and this search is far faster than parsing them.
        if not FORMULA_TAG.search(archive.read(part_name)):
            return []
        values = _read_formula_values(archive, part_name)
    # XlsxWriter stores 0 for every formula and asks the application to recalculate.
    needs_recalculation = any(
        element.get("fullCalcOnLoad") in ("1", "true") for element in workbook.iterfind("{*}calcPr")
    )
    if needs_recalculation and set(values.values()) <= {None, "0"}:
        return list(values)
    return [cell_index for cell_index, value in values.items() if value is None]


def _find_part(archive: zipfile.ZipFile, source_name: str, attribute: str, value: str) -> str:
    """Return the archive member that `source_name` refers to in the relationship with that attribute."""
    directory, file_name = posixpath.split(source_name)
    relationships = archive.read(posixpath.join(directory, "_rels", f"{file_name}.rels"))
    targets = {
        # A type is a URI whose prefix differs between strict and transitional files.
        re.sub(".*/", "/", relationship.attrib[attribute]): relationship.attrib["Target"]
        for relationship in ElementTree.fromstring(relationships)
    }
    return posixpath.normpath(posixpath.join(directory, targets[value])).lstrip("/")


def _read_formula_values(archive: zipfile.ZipFile, part_name: str) -> dict[CellIndex, str | None]:
    """Return the stored value of each formula, or `None` if it has none."""
    values: dict[CellIndex, str | None] = {}
    row_index = -1
    with archive.open(part_name) as file:
        for _, row in ElementTree.iterparse(file):
            if not row.tag.endswith("}row"):
                continue
            namespace = row.tag.removesuffix("row")
            # The `r` attributes are optional, and default to the next row or column.
            row_index, column_index = int(row.get("r", row_index + 2)) - 1, -1
            for cell in row:
                reference = cell.get("r")
                column_index = _parse_column(reference) if reference else column_index + 1
                if cell.find(f"{namespace}f") is not None:
                    value = cell.findtext(f"{namespace}v")
                    # Only a formula of string type can evaluate to an empty value.
                    values[row_index, column_index] = value if cell.get("t") == "str" else value or None
            row.clear()
    return values


def _parse_column(reference: str) -> int:
    """Return the column index of a reference such as AB12."""
    column_number = 0
    for letter in reference.rstrip("0123456789").upper():
        column_number = 26 * column_number + ord(letter) - ord("A") + 1
    return column_number - 1


def find_unevaluated_ods_cells(path: Path, sheet_name: str) -> list[CellIndex]:
    cells: list[CellIndex] = []
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as file:
        row_index = 0
        for _, element in ElementTree.iterparse(file):
            if element.tag == f"{ODS_TABLE}table":
                if element.get(f"{ODS_TABLE}name") == sheet_name:
                    return cells
                cells, row_index = [], 0
            elif element.tag == f"{ODS_TABLE}table-row":
                column_index = 0
                for cell in element:
                    if f"{ODS_TABLE}formula" in cell.attrib and not _has_ods_value(cell):
                        cells.append((row_index, column_index))
                    column_index += int(cell.get(f"{ODS_TABLE}number-columns-repeated", 1))
                row_index += int(element.get(f"{ODS_TABLE}number-rows-repeated", 1))
                element.clear()
    return []


def _has_ods_value(cell: ElementTree.Element) -> bool:
    """A value is an attribute such as `office:date-value`, or a paragraph, which may be empty."""
    return len(cell) > 0 or any(name.endswith("value") for name in cell.attrib)
