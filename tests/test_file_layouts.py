"""No layout of a table drops a row or shifts a column without an error."""

import gzip
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from dsirl import Demonstrations, Preferences
from dsirl.data import files

NAMES = {"state_names": ["home", "park", "shop", "work"], "action_names": ["rest", "walk", "run"]}


@pytest.fixture
def read_text(tmp_path):
    def read(text, **options):
        (tmp_path / "choices.csv").write_text(text, encoding="utf-8")
        return list_choices(tmp_path / "choices.csv", **options)

    return read


def list_choices(path, **options):
    data = Demonstrations.from_csv(path, **options)
    return list(zip(data.states.tolist(), data.actions.tolist(), strict=True))


def make_workbook(rows, **other_sheets):
    workbook = openpyxl.Workbook()
    for name, sheet_rows in ({"Sheet": rows} | other_sheets).items():
        sheet = workbook[name] if name in workbook else workbook.create_sheet(name)
        for row in sheet_rows:
            sheet.append(row)
    return workbook


def save_workbook(directory, workbook, replacements=None):
    """Apply `replacements` to the XML, since openpyxl cannot store the value of a formula."""
    workbook.save(directory / "original.xlsx")
    path = directory / "choices.xlsx"
    with zipfile.ZipFile(directory / "original.xlsx") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            content = source.read(name).decode().replace("<v></v>", "<v />").replace("<v/>", "<v />")
            for old, new in (replacements or {}).items():
                content = content.replace(old, new)
            target.writestr(name, content)
    return path


@pytest.mark.parametrize("delimiter", list(files.DELIMITERS))
@pytest.mark.parametrize(
    ("text", "row_number"),
    [
        ('state,action,note\n0,1,left hand\n1,1,"\n2,1,"\n3,1,"\n4,1,"\n5,1,ok\n', 3),
        ('state,action,note\n0,1,"tired\n1,1,\n2,1,\n3,1,screen 24"\n4,1,\n', 2),
        ('note,state,action\nok,0,1\n",1,1\n",2,1\n', 3),
        ('state,note,action\n0,"tired,1\n1,24",0\n', 2),
        ('state,action,note,device\n0,1,"tired,\n1,1,,24"\n', 2),
        ('state,action,note,device\n0,1,"tired\n1,1\n2,0,24"\n', 2),
        ('state, action, note\n0, 1, "\n1, 1, "\n', 2),
        ('state,action,note\n0,1,"\n1,,"\n', 2),
        ('state,action,"note\n0,1,24"\n1,1,\n', 1),
    ],
    ids=["ditto", "inch", "first", "middle", "two_columns", "ragged", "spaces", "final_state", "header"],
)
def test_stray_quotes_around_rows_raise(read_text, text, row_number, delimiter):
    with pytest.raises(ValueError, match=f"row {row_number}: a quote opens a cell.*Remove the stray quotes"):
        read_text(text.replace(",", delimiter))


def test_stray_quotes_around_names_that_occur_once_raise(read_text):
    with pytest.raises(ValueError, match=r"row 2: a quote opens.*'park,walk,'"):
        read_text('state,action,note\nhome,rest,"\npark,walk,"\n', **NAMES)


@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_stray_quotes_are_detected_at_chunk_boundaries(read_text, offset):
    row_count = 2 * files.ROWS_AT_ONCE + offset
    with pytest.raises(ValueError, match=f"row {row_count + 2}: a quote opens"):
        read_text("state,action,note\n" + "0,1,\n" * row_count + '1,0,"\n2,0,"\n')


def test_ditto_marks_in_adjacent_columns_raise(read_text):
    with pytest.raises(ValueError, match="row 3: two quotes join several cells"):
        read_text('site,group,state,action,correct\nx,y,0,1,1\n",",2,0,1\n')


def test_stray_quotes_in_preferences_raise(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text('pair,segment,state,action,label,note\n1,0,0,1,1,"\n1,0,1,1,1,"\n1,1,0,0,1,\n')
    with pytest.raises(ValueError, match="row 2: a quote opens"):
        Preferences.from_csv(path)


@pytest.mark.parametrize("use_names", [False, True])
@pytest.mark.parametrize("note_index", range(5))
@pytest.mark.parametrize(
    "note",
    [
        "a\nb",
        "tired, slow\nthen, later, fine, done, out",
        "a\n\nb, c\n",
        "3 errors, 2 late\n5, maybe",
        "1\n2",
    ],
)
def test_multiline_note_is_one_cell(read_text, note, note_index, use_names):
    steps = [["home", "walk"], ["shop", "rest"]] if use_names else [["0", "1"], ["2", "0"]]
    rows = [["state", "action", "rt", "block"], *([*step, "512", "1"] for step in steps)]
    for row, cell in zip(rows, ["note", f'"{note}"', f'"{note}"'], strict=True):
        row.insert(note_index, cell)
    assert read_text("\n".join(map(",".join, rows)), **NAMES) == [(0, 1), (2, 0)]


@pytest.mark.parametrize(
    "text",
    [
        'id,"RT\n(ms)",state,action,note\n7,512,3,1,\n7,430,2,0,\n',
        'state,"RT\n(ms)",action\n3,512,1\n2,430,0\n',
        'Study\nid;"RT\n(ms; mean)";state;action\n7;512;3;1\n7;430;2;0\n',
        '"a\nb",' * 60 + "state,action\n" + "," * 60 + "3,1\n" + "," * 60 + "2,0\n",
        '"Unclosed title\nstate,action,note\n3,1,24"\n2,0,\n',
        "Subject,7\nSession,2\n\nstate,action\n3,1\n2,0\n",
        "state,Ohio\nyear,2027\nstate,action\n3,1\n2,0\n",
        "2027\nstate,action\n3,1\n2,0\n",
        "state,action\n3,1,\n2,0,\n",
        "id,state,action,note\n7,3,1,a,\n7,2,0,b,\n",
        "state,action,note\n3,1\n2,0\n",
        ",state,action\n1,3,1\n2,2,0\n",
        "trial,state,action,\n1,3,1,late\n2,2,0,\n",
        '"state","action"\n"1",3,1\n"2",2,0\n',
        '"state"\t"action"\t"note"\n"4"\t3\t1\t\n"9"\t2\t0\t"late"\n',
    ],
)
def test_unambiguous_layout_gives_the_clean_result(read_text, text):
    assert read_text(text) == [(3, 1), (2, 0)]


def test_row_numbers_count_a_multiline_title_or_header_once(read_text):
    with pytest.raises(ValueError, match="row 4: the action is 'x'"):
        read_text('"My\nstudy"\n"RT\n(ms)",state,action\n512,0,1\n430,0,x\n')


@pytest.mark.parametrize(
    ("text", "row_number"),
    [
        ("state,choice\n0,1\n0,1\nstate,action\n0,0\n", 2),
        ("0,1\nstate,action\n0,0\n", 1),
        ("Study\ns,a\n0,1\n\nstate,action\n0,0\n", 3),
        ("who,when,state,choice\nann,noon,0,1\nstate,action\n0,0\n", 2),
        ("state,choice\npark,run\nstate,action\nhome,rest\n", 2),
        ("home,rest\nstate,action\nhome,rest\n", 1),
    ],
)
def test_data_above_the_header_raise(read_text, tmp_path, text, row_number):
    message = f"row {row_number} looks like data, but is above the header"
    with pytest.raises(ValueError, match=message):
        read_text(text, **NAMES)
    workbook = make_workbook(line.split(",") for line in text.splitlines())
    with pytest.raises(ValueError, match=message):
        list_choices(save_workbook(tmp_path, workbook), **NAMES)


@pytest.mark.parametrize("header", ["state,action", "action,state", '\ufeff"State","Action"'])
def test_repeated_header_raises(read_text, header):
    with pytest.raises(ValueError, match="row 3: this row is a second header"):
        read_text(f"state,action\n0,1\n{header}\n1,0\n")


def test_action_may_be_named_action(read_text):
    assert read_text("state,action\n0,action\n1,none\n", action_names=["none", "action"]) == [(0, 1), (1, 0)]


@pytest.mark.parametrize(
    "text",
    [
        '"state"\t"action"\t"note"\n"1"\t0\t1\t\n"2"\t1\t0\t\n',
        "state,action,note\n1,0,1,\n2,1,0,\n",
        "state,action\n1,0,1\n2,1,0\n",
        "state,action,\n1,0,1\n2,1,0\n",
    ],
    ids=["empty_last_column", "unquoted_empty_last_column", "unquoted", "saved_by_spreadsheet"],
)
def test_ambiguous_row_names_raise(read_text, text):
    with pytest.raises(ValueError, match=r"row 2 has \d cells.*row.names = FALSE"):
        read_text(text)


def test_row_names_in_a_workbook_raise(tmp_path):
    workbook = make_workbook([["state", "action"], [1, 0, 1], [2, 1, 0]])
    with pytest.raises(ValueError, match="'state' may be the first or the second column"):
        list_choices(save_workbook(tmp_path, workbook))


@pytest.mark.parametrize("visibility", ["hidden", "veryHidden"])
def test_hidden_sheet_is_read_only_by_name(tmp_path, visibility):
    workbook = make_workbook([["state", "choice"], [1, 1]], old=[["state", "action"], [0, 0]])
    workbook["old"].sheet_state = visibility
    path = save_workbook(tmp_path, workbook)
    with pytest.raises(ValueError, match="only in the hidden sheet 'old'"):
        list_choices(path)
    assert list_choices(path, sheet="old") == [(0, 0)]
    assert list_choices(path, action="choice") == [(1, 1)]
    workbook.active["B1"] = "action"
    with pytest.raises(ValueError, match=r"\['old'\] are hidden.*sheet = \"Sheet\""):
        list_choices(save_workbook(tmp_path, workbook))


def test_hidden_rows_and_columns_are_read(tmp_path):
    workbook = make_workbook([["state", "action"], [0, 1], [1, 0]])
    workbook.active.row_dimensions[2].hidden = workbook.active.column_dimensions["B"].hidden = True
    assert list_choices(save_workbook(tmp_path, workbook)) == [(0, 1), (1, 0)]


def test_merged_cell_applies_to_each_of_its_rows(tmp_path):
    workbook = make_workbook([[None, "episode", "state", "action"], [None, 1, 0, 1], [None, None, 2], []])
    workbook.active.merge_cells("B2:B4")
    workbook.active.merge_cells("D2:D3")
    assert list_choices(save_workbook(tmp_path, workbook), episode="episode") == [(0, 1), (2, 1)]


def test_record_merged_in_every_key_column_is_not_repeated(tmp_path):
    workbook = make_workbook([["state", "action", "note"], [0, 1, "slow"], [None, None, "and tired"]])
    workbook.active.merge_cells("A2:A3")
    workbook.active.merge_cells("B2:B3")
    with pytest.raises(ValueError, match="row 3: the state is missing"):
        list_choices(save_workbook(tmp_path, workbook))


@pytest.mark.parametrize("column_offset", [0, 27])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["state", "action"], [0, 1], ["=1", "=1"], [2, 0]], "row 3: the state"),
        ([["state", "action"], [0, 1], ["=1", "=1"]], "row 3: the state"),
        ([["state", "action"], [0, 1], [1, "=1"]], "row 3: the action"),
        ([["=1", "=1"], ["=1", "=1"]], "row 1: a header cell"),
    ],
    ids=["middle", "last", "final_action", "header"],
)
def test_formula_without_stored_value_raises(tmp_path, rows, message, column_offset):
    workbook = make_workbook([[None] * column_offset + row for row in rows])
    with pytest.raises(ValueError, match=f"{message} is a formula with no stored value"):
        list_choices(save_workbook(tmp_path, workbook))


def test_formula_outside_the_requested_cells_is_ignored(tmp_path):
    rows = [["=TODAY()"], ["state", "action", "sum"], [0, 1, "=A3+B3"], [None, None, "=C3"]]
    assert list_choices(save_workbook(tmp_path, make_workbook(rows, other=[["=1"]] * 3))) == [(0, 1)]


def test_stored_formula_values_are_read_unless_they_are_placeholders(tmp_path):
    workbook = make_workbook([["state", "action"], [2, "=1-1"], ["=T(1)", "=T(1)"]])
    values = {"<f>1-1</f><v />": "<f>1-1</f><v>0</v>", "><f>T(1)</f>": ' t="str"><f>T(1)</f>'}
    assert list_choices(save_workbook(tmp_path, workbook, values | {'fullCalcOnLoad="1"': ""})) == [(2, 0)]
    # XlsxWriter stores 0 for every formula, and sets fullCalcOnLoad.
    with pytest.raises(ValueError, match="row 2: the action is a formula with no stored value"):
        list_choices(save_workbook(tmp_path, workbook, {"<v />": "<v>0</v>"}))


def save_ods(path, formula_attributes):
    header = "".join(
        f'<table:table-cell office:value-type="string"><text:p>{name}</text:p></table:table-cell>'
        for name in ("state", "action")
    )
    zeros = '<table:table-cell office:value-type="float" office:value="0" table:number-columns-repeated="2"/>'
    formulas = f'<table:table-cell table:formula="of:=1" {formula_attributes}/>' * 2
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            '<table:table table:name="a">'
            f"<table:table-row>{header}</table:table-row>"
            f'<table:table-row table:number-rows-repeated="2">{zeros}</table:table-row>'
            f"<table:table-row>{formulas}</table:table-row>"
            "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return path


def test_ods_formula_needs_a_stored_value(tmp_path):
    path = tmp_path / "choices.ods"
    assert list_choices(save_ods(path, 'office:value-type="float" office:value="1"')) == [
        (0, 0),
        (0, 0),
        (1, 1),
    ]
    for attributes in "", 'office:value-type="float"':
        with pytest.raises(ValueError, match="row 4: the state is a formula with no stored value"):
            list_choices(save_ods(path, attributes))


def test_xls_formula_written_by_xlwt_raises(tmp_path):
    """The file has the rows (0, 1), (=1+0, =1+0) and (2, 0) below a header in B2."""
    path = tmp_path / "choices.xls"
    path.write_bytes(gzip.decompress((Path(__file__).parent / "workbooks" / "formulas.xls.gz").read_bytes()))
    with pytest.raises(ValueError, match="row 4: the state is a formula with no stored value"):
        list_choices(path)


@pytest.mark.parametrize("suffix", [".gz", ".GZ", ".bz2", ".xz", ".zip", ".tar", ".tar.gz"])
def test_compressed_table_is_read_and_a_truncated_one_raises(tmp_path, suffix):
    path = tmp_path / f"choices.csv{suffix}"
    pd.DataFrame({"state": [3, 2], "action": [1, 0]}).to_csv(path, index=False, encoding="utf-8-sig")
    assert list_choices(path) == [(3, 1), (2, 0)]
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(ValueError, match=r"choices\.csv.* cannot be read"):
        list_choices(path)


def test_limits_apply_to_decompressed_text(tmp_path, monkeypatch):
    path = tmp_path / "choices.csv.gz"
    path.write_bytes(gzip.compress(b"state,action\n" + b"0,1\n" * 1000))
    monkeypatch.setattr(files, "MAX_ROWS", 999)
    with pytest.raises(ValueError, match="limit is 999 rows"):
        list_choices(path)
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="decompresses to more than the limit"):
        list_choices(path)


def test_home_directory_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "choices.csv").write_text("state,action\n3,1\n")
    assert list_choices("~/choices.csv") == [(3, 1)]
