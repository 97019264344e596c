"""Demonstrations, their files, simulation and the ready-made problems."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_agent, random_world

import dsirl
from dsirl import Demonstrations

CLEAN = "subject,state,action\nb,0,1\na,2,0\nb,1,1\n"


def read(tmp_path, content):
    path = tmp_path / "choices.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Demonstrations.from_csv(path, subject="subject")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("2", "2,0"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("2", "2.000000000000000000e+00"),
        CLEAN.replace(",", ", ").replace("state", " State ").replace("2", "2.0"),
        "My study, January\n\n" + CLEAN.replace("a,", "\n,,\na,"),
        '"note","subject","state","action"\n"x, y",b,0,1\n"two\nlines",a,2,0\n,b,1,1',
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    expected = {"subject": ["b", "a", "b"], "state": [0, 2, 1], "action": [1, 0, 1]}
    assert read(tmp_path, content).to_frame().to_dict("list") == expected


@pytest.mark.parametrize(
    ("delimiter", "cells", "outcome"),
    [
        (",", ["1.125", "2.500"], [1.125, 2.5]),
        (",", ["1e-3", "-.5"], [0.001, -0.5]),
        (";", ["1,125", "2,5"], [1.125, 2.5]),
        (";", ["\N{MINUS SIGN}0,5", "3"], [-0.5, 3]),
        (";", ["0,125", "3"], [0.125, 3]),
        ("\t", ["1.125", "0.500"], [1.125, 0.5]),
        (",", ['"1,125"', "3"], "thousands"),
        (";", ["1.125", "3"], "thousands"),
        (";", ["1.125,5", "3"], "one decimal mark"),
        (",", ["$3", "3"], "row 2: the price is '.3'"),
        (",", ["3", "inf"], "row 3: the price is 'inf'"),
        (",", ["3", ""], "row 3: the price is missing"),
    ],
)
def test_covariates_in_a_file_are_right_or_refused(tmp_path, delimiter, cells, outcome):
    lines = [["state", "action", "Price", "maze"], *(["0", "1", cell, "x"] for cell in cells)]
    (tmp_path / "prices.csv").write_text("\n".join(map(delimiter.join, lines)))

    def prices():
        return Demonstrations.from_csv(tmp_path / "prices.csv", task="maze", covariates="price").to_frame()

    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            prices()
    else:
        assert prices().to_dict("list") == {
            "task": ["x"] * 2,
            "state": [0, 0],
            "action": [1, 1],
            "price": outcome,
        }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\nb,1,\nb,1,0\n", "row 6: the action is missing"),
        (CLEAN + ",1,1\n", "row 5: the subject is missing"),
        (CLEAN + "b,1.5,0\n", "row 5: the state is '1.5'"),
        (CLEAN + "b,1.000,0\n", "row 5: the state is '1.000'"),
        (CLEAN + "b,1,left\n", "row 5: the action is 'left'"),
        (CLEAN + "b,-1,0\n", "row 5: the state is -1"),
        (CLEAN + "subject,state,action,note\nb,0,1,x\n", "row 5 has 4 cells"),
        (CLEAN + "Total,3,2\n", "row 5 is a 'Total' row"),
        (CLEAN + "b,1,0,1\n", "row 5 has 4 cells"),
        (CLEAN + '"b,1,0\n', "quotes"),
        (CLEAN.replace("action", "choice"), "no column 'action'.*'choice'"),
        (CLEAN.replace("action", "state,action"), "2 columns named 'state'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("subject,state,action\n", "empty"),
        ("", "empty"),
    ],
)
def test_bad_files_name_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_labels_that_look_alike_stay_apart(tmp_path):
    assert list(read(tmp_path, "subject,state,action\n007,0,0\n7,0,0\nNA,0,0").split()) == ["007", "7", "NA"]


@pytest.mark.parametrize(
    ("states", "actions", "message"),
    [
        ([], [], "empty"),
        ([0, 1], [0], "lengths differ"),
        ([[0, 1], [0]], [[0, 1], [0]], "Concatenate"),
        ([0, np.nan], [0, 0], "Row 1: the state is missing"),
        ([0, 3], [0, 0], "Row 1: state 3 is out of range.*0 to 2"),
        ([0, 0], [1, 2], "Row 1: action 2 is out of range.*count from 1"),
        ([0, 1], [1, 1], "Row 1: action 1 is not allowed in state 1"),
        ([2, 0], [0, 0], "Row 0: state 2 is terminal"),
    ],
)
def test_bad_choices(states, actions, message):
    mdp = dsirl.MDP(np.full((3, 2, 3), 1 / 3), terminal=[0, 0, 1], allowed=[[1, 1], [1, 0], [1, 1]])
    with pytest.raises(ValueError, match=message):
        Demonstrations.from_arrays(states, actions).counts(mdp)


def test_subjects_have_their_own_episodes_and_rows_keep_their_labels():
    frame = pd.DataFrame(
        {"who": [2, 1, 2], "trip": [0, 0, 1], "state": [0, 1, 9], "action": 0}, index=[10, 20, 30]
    )
    data = Demonstrations.from_frame(frame, subject="who", episode="trip")
    assert data.groups("episode")[0] == [(1, 0), (2, 0), (2, 1)]
    people = data.split(by="subject")
    assert {who: own.states.tolist() for who, own in people.items()} == {1: [1], 2: [0, 9]}
    with pytest.raises(ValueError, match="row 30"):
        people[2].counts(dsirl.envs.random_mdp(3, 2))


def test_simulation_follows_the_policy_and_the_dynamics():
    world = random_world(0)
    mdp, agent = world.mdp(), make_agent("Soft", np.random.default_rng(0).normal(size=(12, 3)), None)
    data = dsirl.simulate(mdp, agent, episodes=20_000, max_steps=30)
    assert len(np.unique(data.episodes)) == 20_000
    assert 1 == np.bincount(data.episodes).min() < np.bincount(data.episodes).max() == 30

    def assert_drawn_from(counts, chances):
        expected = counts.sum(axis=-1, keepdims=True) * chances
        assert (abs(counts - expected) <= 5 * np.sqrt(expected)).all()

    assert_drawn_from(data.counts(mdp), dsirl.solve(mdp, agent).policy)
    moves = np.zeros((12, 3, 12))
    goes_on = data.episodes[1:] == data.episodes[:-1]
    np.add.at(moves, (data.states[:-1][goes_on], data.actions[:-1][goes_on], data.states[1:][goes_on]), 1)
    onward = world.transitions * ~world.terminal
    assert_drawn_from(moves, onward / onward.sum(axis=2, keepdims=True))


def test_starts_and_seeds():
    grid = dsirl.envs.DonutGrid(temperature=0.01)

    def run(**options):
        return dsirl.simulate(grid.mdp, grid.naive(), **options)

    assert run(starts=[90, 5], max_steps=1).states.tolist() == [90, 5]
    assert run(starts=[90, 5], episodes=3, max_steps=1).states.tolist() == [90, 5, 90]
    assert len(run(max_steps=1)) == 98
    assert run(seed=1).actions.tolist() == run(seed=1).actions.tolist() != run(seed=2).actions.tolist()
    for options, message in [
        ({"starts": [5, 40]}, r"starts\[1\].*terminal"),
        ({"starts": [100]}, "out of range"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(**options)


def test_a_gridworld_from_text():
    grid = dsirl.envs.Gridworld("S . #\n. . G", terminal="G", slip=0.2)
    transitions = grid.mdp.to_sparse().toarray().reshape(6, 4, 6)
    assert_allclose(transitions[grid.state(0, 1), 1], [0.1, 0.1, 0, 0, 0.8, 0])
    assert_array_equal(grid.mdp.terminal, [0, 0, 1, 0, 0, 1])
    assert_array_equal(grid.mdp.initial, [1, 0, 0, 0, 0, 0])
    assert_array_equal(grid.reward({"G": 2, ".": -1}), [0, -1, 0, -1, -1, 2])


def test_random_mdps_have_distinct_successors():
    assert (np.diff(dsirl.envs.random_mdp(6, 50, successors=5).to_sparse().indptr) == 5).all()
