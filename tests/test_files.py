"""However a table is saved it reads the same, and damage never passes in silence."""

import csv
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsirl import Demonstrations, Preferences
from dsirl.data import files

STATES, ACTIONS = ["home", "café, upstairs", '5" screen', "=1+1", "-x"], ["wait", "Go on", "NA"]
NAMES = {"state_names": STATES, "action_names": ACTIONS}
ROLES = {"subject": "subject", "episode": "episode", "covariates": "price"}

seeded = settings(
    max_examples=120,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

prices = st.integers(-(10**6), 10**6).map(lambda cents: cents / 100)
steps = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2), prices), min_size=1, max_size=4)
episodes = st.lists(
    st.tuples(st.sampled_from(["ann", "007", "7", "Zoë"]), steps, st.none() | st.integers(0, 4)),
    min_size=1,
    max_size=4,
)
habits = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from([",", ";", "\t", "|", "xlsx"]),
        "ending": st.sampled_from(["\n", "\r\n", "\r"]),
        "header": st.sampled_from([str, str.upper, " {} ".format, str.title]),
        "whole": st.sampled_from([str, "{:.1f}".format, " {} ".format, "{:e}".format]),
        "word": st.sampled_from([str, str.upper, " {} ".format]),
        "title": st.sampled_from([[], [["My study"], []], [["Exported", "2027-01-04"], ["state", "final"]]]),
        "order": st.randoms(use_true_random=False),
        **dict.fromkeys(["mark", "quoted", "commas", "gaps", "extra"], st.booleans()),
    }
)


def save(folder, header, rows, habit):
    """Written with the standard library or openpyxl. Gives the file, and the row that each one is in."""
    is_book = habit["delimiter"] == "xlsx"

    def typed(cell):
        if isinstance(cell, float) and not is_book:
            return f"{cell:.2f}".replace(".", "," if habit["commas"] else ".")
        return habit["whole"](cell) if isinstance(cell, int) and not is_book else cell

    lines = [[*map(habit["header"], header), "note"], *([*map(typed, row), 'a, b; "c"\nd'] for row in rows)]
    order = habit["order"].sample(range(len(header) + habit["extra"]), len(header) + habit["extra"])
    written, positions = list(habit["title"]), []
    for line in lines:
        written.append([line[it] for it in order])
        positions.append(len(written))
        written += [[], [""] * len(order)] * habit["gaps"]

    if is_book:
        book = openpyxl.Workbook()
        book.active.append(["Notes on the study"])
        sheet = book.create_sheet("data")
        for line in written:
            sheet.append(line)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
        book.save(folder / "table.xlsx")
        return folder / "table.xlsx", positions[1:]
    quoting = csv.QUOTE_ALL if habit["quoted"] else csv.QUOTE_MINIMAL
    text = io.StringIO()
    csv.writer(text, delimiter=habit["delimiter"], lineterminator="\n", quoting=quoting).writerows(written)
    content = "\ufeff" * habit["mark"] + text.getvalue().replace("\n", habit["ending"])
    (folder / "table.csv").write_bytes(content.encode())
    return folder / "table.csv", positions[1:]


def choice_rows(walks, habit, by_name):
    def spelt(number, names):
        return habit["word"](names[number]) if by_name else number

    rows = []
    for episode, (who, own, final) in enumerate(walks):
        rows += [[who, episode, spelt(s, STATES), spelt(a, ACTIONS), price] for s, a, price in own]
        rows += [] if final is None else [[who, episode, spelt(final, STATES), "", ""]]
    return ["subject", "episode", "state", "action", "price"], rows


@seeded
@given(episodes, habits, st.booleans())
def test_choices_read_the_same_however_they_are_saved(tmp_path, walks, habit, by_name):
    header, rows = choice_rows(walks, habit, by_name)
    path, positions = save(tmp_path, header, rows, habit)
    data = Demonstrations.from_csv(path, **ROLES, **NAMES)
    assert list(zip(data.states, data.actions, data.covariates["price"], strict=True)) == [
        step for _, own, _ in walks for step in own
    ]
    assert list(map(str, data.subjects)) == [who for who, own, _ in walks for _ in own]
    assert data.following().tolist() == [
        state
        for _, own, final in walks
        for state in [*(it[0] for it in own[1:]), -1 if final is None else final]
    ]
    assert data.positions.tolist() == [it for it, row in zip(positions, rows, strict=True) if row[3] != ""]


@seeded
@given(episodes, habits, st.booleans(), st.data())
def test_a_damaged_cell_is_refused_with_its_row(tmp_path, walks, habit, by_name, draw):
    header, rows = choice_rows(walks, habit, by_name)
    row = draw.draw(st.sampled_from([number for number, it in enumerate(rows) if it[3] != ""]))
    column, damage = draw.draw(
        st.sampled_from(
            [(0, ""), (1, ""), (2, ""), (2, 9), (2, -1), (3, 3), (4, ""), (4, "3 kg"), (4, "inf")]
        )
    )
    if by_name and len(rows) == 1 and column == 2:
        damage = "hmoe"
    rows[row][column] = damage
    path, positions = save(tmp_path, header, rows, habit)
    with pytest.raises(ValueError, match=f"row {positions[row]}: the {header[column]} is"):
        Demonstrations.from_csv(path, **ROLES, **NAMES)


segments = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), min_size=1, max_size=3)


@seeded
@given(
    st.lists(st.tuples(segments, segments, st.sampled_from([0.0, 0.5, 1.0])), min_size=1, max_size=3), habits
)
def test_preferences_read_the_same_however_they_are_saved(tmp_path, judged, habit):
    rows = [
        [pair, side, habit["word"](STATES[state]), action, label]
        for pair, (*both, label) in enumerate(judged)
        for side, own in enumerate(both)
        for state, action in own
    ]
    path, _ = save(tmp_path, ["pair", "segment", "state", "action", "label"], rows, habit)
    pairs = Preferences.from_csv(path, **NAMES)
    pairs.to_csv(tmp_path / "again.csv")
    for found in pairs, Preferences.from_csv(tmp_path / "again.csv", **NAMES):
        for number, (*both, label) in enumerate(judged):
            assert found.labels[number] == label
            for side, own in enumerate(both):
                taken = np.transpose([found.states[number, side], found.actions[number, side]])
                assert list(map(tuple, taken[: found.lengths[number, side]])) == own


@seeded
@given(st.lists(st.sampled_from([*'01,;\t"\n\r x', "\x00", "\ufeff", "1,0\n", "2,1\n", "é"]), max_size=25))
def test_any_text_is_read_whole_or_refused(tmp_path, pieces):
    body = "".join(pieces)
    (tmp_path / "any.csv").write_bytes(f"state,action\n{body}".encode())
    try:
        data = Demonstrations.from_csv(tmp_path / "any.csv")
    except ValueError as error:
        assert "any.csv" in str(error)
    else:
        rows = [
            row
            for row in csv.reader(io.StringIO(body, newline=None), skipinitialspace=True)
            if "".join(row).strip()
        ]
        assert len(data) + (data.next_states is not None) == len(rows)


def test_rows_keep_their_numbers_from_chunk_to_chunk(tmp_path):
    lines = ["state,action", *["1,0", ""] * files.ROWS_AT_ONCE, "1,x"]
    (tmp_path / "long.csv").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=f"row {len(lines)}: the action is 'x'"):
        Demonstrations.from_csv(tmp_path / "long.csv")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,home,wait\n1,Hmoe,wait", "row 3: the state is 'Hmoe'.*not a known state"),
        ("1,home,wait\n1,homee,wait", "Did you mean 'home'"),
        ("1,home,wait\n1,home,0", "row 3: the action is '0', which is not a known action"),
        ("1,home,wait\n1,home,\n1,home,wait", "row 3: the action is missing.*last row"),
        ("1,home,wait\n2,home,", "row 3: the action is missing"),
        ("1,home,wait\nNA,home,wait", "row 3: the episode is missing"),
        ("a,home,wait\n#DIV/0!,home,wait", "row 3: the episode is missing"),
        ("a,home,wait\nA,home,wait", "row 3: the episode is 'A', and in an earlier row 'a'"),
        ('1,home,"wait\n1,home,wait\n1,"home",wait', "line 4.*quotes"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, rows, message):
    (tmp_path / "walks.csv").write_text(f"episode,state,action\n{rows}")
    with pytest.raises(ValueError, match=message):
        Demonstrations.from_csv(tmp_path / "walks.csv", episode="episode", **NAMES)


def test_truth_values_and_the_blanks_of_r(tmp_path):
    (tmp_path / "r.csv").write_text(
        '"","episode","state","action"\n"1",1,0,FALSE\n"2",1,1,TRUE\n"3",1,0,NA\n'
    )
    data = Demonstrations.from_csv(tmp_path / "r.csv", episode="episode")
    assert data.actions.tolist() == [0, 1] and data.following().tolist() == [1, 0]
    again = Demonstrations.from_frame(pd.read_csv(tmp_path / "r.csv"), episode="episode")
    assert again.to_frame().equals(data.to_frame())


def test_workbooks_with_several_tables_errors_or_no_sense(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "walks.xlsx"
    for name, action in ("ann", 1), ("bob", "#DIV/0!"):
        sheet = book.create_sheet(name)
        for row in ["state", "action"], [0, 1], [1, action]:
            sheet.append(row)
    book.save(path)
    assert len(Demonstrations.from_csv(path, sheet="ann")) == 2
    for sheet, message in (None, "each of the sheets"), ("cy", "no sheet"), ("bob", "'bob', row 3.*#DIV/0!"):
        with pytest.raises(ValueError, match=message):
            Demonstrations.from_csv(path, sheet=sheet)
    book["ann"]["XFD1048576"] = "stray"
    book.save(path)
    with pytest.raises(ValueError, match="limit"):
        Demonstrations.from_csv(path, sheet="ann")
    path.write_text("state,action\n0,1")
    with pytest.raises(ValueError, match="cannot be read as a workbook"):
        Demonstrations.from_csv(path)


def test_files_beyond_the_limits_are_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit is 2,000 MB"):
        Demonstrations.from_csv(tmp_path / "huge.csv")

    with zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet", "0" * 10**6)
    with pytest.raises(ValueError, match="limit"):
        files.check_size(tmp_path / "packed.xlsx", 10**5)

    (tmp_path / "wide.csv").write_text("0," * files.MAX_LINE)
    with pytest.raises(ValueError, match="a line of over"):
        Demonstrations.from_csv(tmp_path / "wide.csv")

    monkeypatch.setattr(files, "MAX_ROWS", 3)
    (tmp_path / "long.csv").write_text("state,action\n" + "x,y\n" * 4)
    with pytest.raises(ValueError, match="limit is 3 rows"):
        Demonstrations.from_csv(tmp_path / "long.csv")


def test_written_text_is_no_formula_and_reads_back(tmp_path):
    data = Demonstrations.from_arrays(STATES, [0] * 5, subjects=["@a", "+b", "-1", "\tc", "d\r=e"], **NAMES)
    data.to_csv(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file)
    assert [row[0] for row in rows] == ["'@a", "'+b", "-1", "'\tc", "d\r=e"]
    assert [row[1] for row in rows[3:]] == ["'=1+1", "'-x"]
    assert Demonstrations.from_csv(tmp_path / "out.csv", **NAMES).states.tolist() == [0, 1, 2, 3, 4]
