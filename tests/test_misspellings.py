"""A misspelt name in the source of an environment raises, and similar names that are distinct do not."""

import itertools

import numpy as np
import pytest

import dsirl
from dsirl.data.spelling import find_similar_names, is_within_one_edit

AGENT = '[agents.student]\nkind = "Soft"\nreward = {}\ndiscount = 0.9\n'
ESSAY = """state,action,next_state
blank,write,draft
blank,play,blank
draft,write,done
draft,play,draft
"""
COUNTS = """state,action,next_state,count
blank,write,draft,8
blank,write,blank,2
blank,play,blank,1
draft,write,done,6
draft,write,draft,4
draft,play,draft,1
"""
PROBABILITIES = COUNTS.replace("count", "probability").translate(
    {ord(digit): f"0.{digit}" for digit in "2468"}
)
CHOICES = "state,action,next_state\n" + "blank,write,draft\nblank,play,blank\ndraft,write,done\n" * 3


@pytest.fixture
def read_problem(tmp_path):
    def read(table, settings="", source='file = "table.csv"'):
        (tmp_path / "table.csv").write_text(table, encoding="utf-8")
        (tmp_path / "problem.toml").write_text(
            f'[environment]\n{source}\nterminal = ["done"]\n{settings}\n'
            f'[choices]\nfile = "table.csv"\n{AGENT}'
        )
        return dsirl.read_problem(tmp_path)

    return read


@pytest.mark.parametrize(
    ("table", "row_number"),
    [(ESSAY, 4), (COUNTS, 5), (PROBABILITIES, 5)],
    ids=["deterministic", "counts", "probabilities"],
)
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        *(
            (f"{name},write", f"state '{name}'.* of 'draft'")
            for name in ("drfat", "drat", "drafft", "dr aft")
        ),
        *(
            (f"draft,{name}", f"action '{name}'.* of 'write'")
            for name in ("wirte", "wrote", "writ", "write!")
        ),
    ],
)
def test_misspelt_name_raises_with_its_row(read_problem, table, row_number, cells, message):
    with pytest.raises(ValueError, match=f"row {row_number}: the {message}.*list all the"):
        read_problem(table.replace("draft,write,done", f"{cells},done"))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (ESSAY.replace("blank,write", "blnak,write"), "row 2: the state 'blnak'"),
        (ESSAY.replace("draft,play,draft", "drfat,play,drfat"), "row 5: the state 'drfat'"),
        (
            ESSAY.replace("draft,play,draft", "drfat,play,blank") + "blank,wait,drfat\ndraft,wait,draft\n",
            "'drfat'",
        ),
        (ESSAY + "dnoe,play,done\n", "row 6: the state 'dnoe'"),
        (ESSAY.replace("play,draft", "play,drfat"), "Did you mean 'draft'"),
        (PROBABILITIES.replace("draft,write", "draft,wirte"), "row 5: the action 'wirte'"),
        (
            ESSAY + ESSAY.replace("blank", "idea").replace("draft", "plan"),
            "row 6: this row is a second header",
        ),
    ],
    ids=["start", "self_loop", "reached", "terminal", "next_state", "two_rows", "header"],
)
def test_other_spurious_names_raise(read_problem, table, message):
    with pytest.raises(ValueError, match=message):
        read_problem(table)


@pytest.mark.parametrize(
    ("rows", "settings", "state_count", "action_count"),
    [
        ("idea,write,blank", "", 4, 2),
        ("stuck,wait,stuck", "", 4, 3),
        ("craft,write,done\ncraft,play,draft", "", 4, 2),
        ("day 1,think,day 2\nday 2,rest,blank", "", 5, 4),
        ("room A,goL,room B\nroom B,goR,blank", "", 5, 4),
        ("unemployed,accept,employed\nemployed,work,employed", "", 5, 4),
        ("blank,walk,draft\nblank,talk,blank", "", 3, 4),
        ("craft,sell,done", 'start = "craft"', 4, 3),
        ("craft,sell,done", 'states = ["blank", "draft", "craft", "done"]', 4, 3),
        ("blank,walk,draft\ndraft,talk,done", 'actions = ["write", "play", "walk", "talk"]', 3, 4),
    ],
)
def test_distinct_names_are_kept(read_problem, rows, settings, state_count, action_count):
    mdp = read_problem(ESSAY + rows, settings).mdp
    assert (mdp.n_states, mdp.n_actions) == (state_count, action_count)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("draft,wirte,done", "action 'wirte'.* of 'write'"),
        ("drfat,write,done", "state 'drfat'.* of 'draft'"),
        ("blank,write,drfat", "state 'drfat'.* of 'draft'"),
    ],
)
def test_misspelt_name_in_choices_raises_when_estimating(read_problem, row, message):
    with pytest.raises(ValueError, match=f"row 11: the {message}"):
        read_problem(CHOICES + row, 'unseen = "stay"', "estimate = true")


def test_frequent_similar_names_in_choices_are_kept(read_problem):
    problem = read_problem(CHOICES + "craft,write,done\n" * 2, 'unseen = "forbid"', "estimate = true")
    assert problem.state_names == ("blank", "draft", "craft", "done")


def test_misspelt_optional_array_raises(tmp_path):
    np.savez(tmp_path / "mdp.npz", next_states=[[0, 1], [1, 1]], alowed=[[True, False], [True, True]])
    (tmp_path / "problem.toml").write_text(f'[environment]\nfile = "mdp.npz"\n{AGENT}')
    with pytest.raises(ValueError, match="unused array 'alowed' and no array 'allowed'"):
        dsirl.read_problem(tmp_path)


def test_sequence_codes_are_not_similar():
    names = ["".join(flips) for flips in itertools.product("HT", repeat=4)]
    assert list(find_similar_names(names, range(len(names)))) == []
    assert list(find_similar_names([*names[:2], "done"], [0])) == [(0, 1)]


def test_one_edit_matches_brute_force():
    words = ["".join(letters) for size in range(5) for letters in itertools.product("abc", repeat=size)]
    for word in words:
        splits = [(word[:index], word[index:]) for index in range(len(word) + 1)]
        edits = {head + tail[:2][::-1] + tail[2:] for head, tail in splits} | {
            head + letter + tail[skip:] for head, tail in splits for letter in ("", *"abc") for skip in (0, 1)
        }
        assert {other for other in words if is_within_one_edit(word, other)} == edits.intersection(words)
