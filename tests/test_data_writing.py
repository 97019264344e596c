"""What dsirl writes reads back the same, and replaces neither an input nor a pipe."""

import io
import os
import socket
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dsirl
from dsirl import Demonstrations, Preferences

DATA = Demonstrations.from_arrays([0, 1, 2], [1, 0, 1], subjects=["ann", "ann", "Zoë"])
RESULT = dsirl.Interventions(["agent"], list("abcde"), *np.ones((4, 1, 5)), 0.9, {})
SOURCE = "pair,segment,state,action,label,response_time\n1,0,0,1,1,512\n1,1,0,0,1,400\n"
PROBLEM = """
[environment]
file = "moves.txt"
[features]
step = {}
[agents.only]
kind = "Soft"
reward = { step = 1 }
discount = 0.5
[choices]
file = "~/source.txt"
"""
LABELS = ["ann", "007", "7", "Zoë", "=1+1", "@home", "-x", "a, b", '5" screen', "it's", "NA"]
NAMES = {"state_names": ["home", "=A1", "café, upstairs", "NA"], "action_names": ["wait", "-go"]}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "source.txt").write_text(SOURCE)
    (tmp_path / "moves.txt").write_text("state,action,next_state\n0,0,0\n0,1,0\n")
    (tmp_path / "problem.toml").write_text(PROBLEM)
    return tmp_path


def draw_columns(rng, row_count):
    """Keyword arguments that both kinds of data take, with a random subset of the labels."""
    shapes = {"price": (), "pixels": (3,), "image": (2, 1, 2), "singleton": (1,)}
    covariates = {
        name: rng.normal(size=(row_count, *shape)) * 10.0 ** rng.integers(-20, 20, (row_count, *shape))
        for name, shape in shapes.items()
    }
    covariates |= {"count": rng.integers(-(10**9), 10**9, row_count), "flag": rng.random(row_count) < 0.5}
    labels = {"subjects": np.append("ann", rng.choice(LABELS, row_count - 1))}
    labels["tasks"] = rng.integers(-2, 3, row_count)
    return {name: values for name, values in labels.items() if rng.random() < 0.7} | {
        "covariates": covariates
    }


def draw_choices(rng):
    count = rng.integers(1, 12)
    next_states = np.ma.array(rng.integers(4, size=count), mask=rng.random(count) < 0.3)
    optional = {"episodes": rng.integers(3, size=count), "times": rng.permutation(count)}
    optional["next_states"] = next_states
    return Demonstrations.from_arrays(
        rng.integers(4, size=count),
        rng.integers(2, size=count),
        **{name: values for name, values in optional.items() if rng.random() < 0.7},
        **draw_columns(rng, count),
        **(NAMES if rng.random() < 0.5 else {}),
    )


def draw_pairs(rng):
    count = rng.integers(1, 6)
    return Preferences.from_arrays(
        rng.integers(4, size=(count, 2, rng.choice([3, 4]))),
        rng.integers(2, size=(count, 2, 3)),
        rng.choice([0, 0.5, 1, 1 / 3], count),
        lengths=rng.integers(1, 4, (count, 2)),
        times=rng.integers(5, size=(count, 2)) * rng.integers(2),
        **draw_columns(rng, count),
    )


@pytest.mark.parametrize("draw_data", [draw_choices, draw_pairs])
def test_writing_and_reading_is_the_identity(tmp_path, draw_data):
    for seed in range(25):
        data = draw_data(np.random.default_rng(seed))
        data.to_csv(tmp_path / "data.csv")
        frame = data.to_frame()
        names = {role: role for role in ("task", "time") if role in frame}
        names |= {"covariates": list(data.covariates), **(NAMES if data.state_names else {})}
        for restored in data.from_csv(tmp_path / "data.csv", **names), data.from_frame(frame, **names):
            for name in vars(data).keys() - {"origin", "positions", "sources"}:
                np.testing.assert_equal(getattr(restored, name), getattr(data, name), f"{name}, seed {seed}")


def test_every_element_of_a_long_array_covariate_is_written(tmp_path):
    pixels = np.arange(2000.0)[None] / 7
    Demonstrations.from_arrays([0], [1], covariates={"pixels": pixels}).to_csv(tmp_path / "data.csv")
    restored = Demonstrations.from_csv(tmp_path / "data.csv", covariates="pixels")
    assert_array_equal(restored.covariates["pixels"], pixels)


@pytest.mark.parametrize("cell", ["[1.0 2.0 3.0]", "[1.0 ... 2.0]", "3.0", "[1.0 [2.0]]"])
def test_malformed_array_cell_is_rejected(tmp_path, cell):
    (tmp_path / "data.csv").write_text(f"state,action,pixels\n0,0,[1.0 2.0]\n0,0,{cell}\n")
    with pytest.raises(ValueError, match="row 3: the pixels is not an array"):
        Demonstrations.from_csv(tmp_path / "data.csv", covariates="pixels")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects": ["7", "7.0"]}, "Row 1: the subject '7.0' would be read as 7"),
        ({"tasks": ["a", "b "]}, "Row 1: the task 'b ' would be read as 'b'"),
        ({"subjects": ["a", "'=b"]}, "would be read as '=b'"),
        ({"subjects": ["Ann", "ann"]}, "row 3: the subject is 'ann', and in an earlier row 'Ann'"),
        ({"episodes": ["a", "N/A"]}, "row 3: the episode is missing"),
        ({"state_names": ["=a", "'=a"]}, "the states would change"),
        ({"times": [0, 1], "covariates": {"time": [0.4, 0.5]}}, "covariate 'time' has the name of another"),
    ],
)
def test_data_that_would_not_read_back_are_not_written(tmp_path, options, message):
    (path := tmp_path / "data.csv").write_text("old")
    with pytest.raises(ValueError, match=message):
        Demonstrations.from_arrays([0, 1], [0, 0], **options).to_csv(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_date_labels_are_written_as_iso_text(tmp_path):
    days = np.array(["2026-03-01", "2026-03-02"], "datetime64[ns]")
    Demonstrations.from_arrays([0, 0], [0, 0], subjects=days).to_csv(tmp_path / "data.csv")
    assert Demonstrations.from_csv(tmp_path / "data.csv").subjects.tolist() == ["2026-03-01", "2026-03-02"]


@pytest.mark.parametrize("suffix", ["gz", "GZ", "bz2", "xz", "zip", "tar", "tar.gz"])
def test_suffix_selects_the_compression(tmp_path, suffix):
    DATA.to_csv(path := tmp_path / f"data.csv.{suffix}")
    assert not path.read_bytes().startswith(b"subject")
    assert pd.read_csv(path).to_dict("list") == DATA.to_frame().to_dict("list")


@pytest.mark.parametrize(("name", "message"), [("a.xlsx", "not a workbook"), ("a.csv.zst", "zstandard")])
def test_unsupported_format_is_rejected(tmp_path, monkeypatch, name, message):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(ValueError, match=message):
        DATA.to_csv(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "read_data", [Demonstrations.from_csv, Preferences.from_csv, lambda _: dsirl.read_problem(".").data]
)
def test_source_file_is_not_replaced_under_any_name(home, monkeypatch, read_data):
    subset = read_data("source.txt").select(np.array([0]))
    os.symlink("source.txt", "symbolic.dsirl")
    os.link("source.txt", "hard.dsirl")
    (home / "other").mkdir()
    monkeypatch.chdir("other")

    def assert_protected(path):
        for write in subset.to_csv, RESULT.save:
            with pytest.raises(ValueError, match="never overwrit"):
                write(path)

    for path in "../source.txt", "~/source.txt", "../symbolic.dsirl", "../hard.dsirl":
        assert_protected(path)
    (home / "source.txt").rename(home / "renamed")
    assert_protected("../renamed")
    assert (home / "renamed").read_text() == SOURCE


def test_save_replaces_a_result_but_no_table_and_no_file_of_a_problem(home):
    dsirl.read_problem(home)
    (home / "unread.csv").write_text(SOURCE)
    for name in "problem.toml", "moves.txt", "source.txt", "unread.csv":
        with pytest.raises(ValueError, match="never overwrites"):
            RESULT.save(name)
    (home / "result.dsirl").write_text("damaged")
    RESULT.save("result.dsirl")
    assert dsirl.load("result.dsirl").summary() == RESULT.summary()


def test_other_data_may_replace_a_file_that_was_read(home):
    Demonstrations.from_csv("source.txt")
    DATA.to_csv("source.txt")
    assert Demonstrations.from_csv("source.txt").states.tolist() == [0, 1, 2]


def test_home_directory_is_expanded(home):
    DATA.to_csv("~/data.csv")
    RESULT.save("~/result.dsirl")
    assert len(Demonstrations.from_csv("~/data.csv")) == 3
    assert dsirl.load(home / "result.dsirl").summary() == RESULT.summary()


def test_named_pipe_receives_the_output(home, command):
    os.mkfifo("pipe.csv")
    descriptor = os.open("pipe.csv", os.O_RDONLY | os.O_NONBLOCK)
    try:
        DATA.to_csv("pipe.csv")
        assert pd.read_csv(io.BytesIO(os.read(descriptor, 2**16)))["state"].tolist() == [0, 1, 2]
        RESULT.save("pipe.csv")
        (home / "copy.dsirl").write_bytes(os.read(descriptor, 2**16))
        assert command("plan", "--out", "pipe.csv") == 0
        assert pd.read_csv(io.BytesIO(os.read(descriptor, 2**16)))["probability"].tolist() == [0.5, 0.5]
    finally:
        os.close(descriptor)
    assert (home / "pipe.csv").is_fifo() and dsirl.load("copy.dsirl").summary() == RESULT.summary()


def test_socket_and_read_only_file_are_not_replaced(home, monkeypatch):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket.csv")
        with pytest.raises(ValueError, match="Cannot save"):
            DATA.to_csv("socket.csv")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root can write to a file of any mode
    with pytest.raises(ValueError, match="read-only"):
        DATA.to_csv("moves.txt")


def test_command_compresses_its_output_and_expands_the_home_directory(home, command):
    assert command("simulate", "--episodes", 2, "--steps", 3, "--out=~/out.csv.gz") == 0
    assert pd.read_csv(home / "out.csv.gz")["episode"].tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("name", ["plan", "simulate"])
def test_command_does_not_replace_its_saved_fit(home, command, capsys, name):
    RESULT.save("fit.dsirl")
    os.symlink("fit.dsirl", "out.csv")
    assert command(name, "--fit", "fit.dsirl", "--out", "out.csv", "--force") == 1
    assert "is an input" in capsys.readouterr().err
