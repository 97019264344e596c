"""The command line, as a newcomer uses it."""

import base64
import io
import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pandas as pd
import pytest

import dsirl

NAME = "=1<script>$\\x{$"
PROBLEM = """
[environment]
file = "moves.csv"
terminal = "out"

[features]
'<i>leaving' = { next_state = "out" }

[choices]
file = "choices.csv"

[agents.'<b>$\\x{$']
kind = "Soft"
reward = { '<i>leaving' = { low = -5, high = 5, value = 1 } }
discount = 0.5
"""
AGENT = "<b>$\\x{$"


@pytest.fixture
def here(tmp_path, monkeypatch, command, capsys):
    """A small problem whose names would do harm if they were not kept as text."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "problem.toml").write_text(PROBLEM)
    moves = [[NAME, "@stay", NAME], [NAME, "走\x1b", "out"]]
    pd.DataFrame(moves, columns=["state", "action", "next_state"]).to_csv("moves.csv", index=False)
    assert command("simulate", "--episodes", 300, "--out", "choices.csv") == 0
    capsys.readouterr()
    return tmp_path


@pytest.fixture
def ask(command, capsys):
    """Runs a command with --json, and parses strictly."""

    def ask(*arguments, code=0):
        capsys.readouterr()
        assert command(*arguments, "--json") == code
        output = capsys.readouterr()
        assert output.err == ""
        return json.loads(output.out, parse_constant=pytest.fail)

    return ask


def test_help_needs_no_jax():
    line = [sys.executable, "-X", "importtime", "-m", "dsirl", "fit", "--help"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert "argparse" in done.stderr and "jax" not in done.stderr and "numpy" not in done.stderr
    assert done.returncode == 0 and "--choices" in done.stdout


@pytest.mark.slow
def test_the_donut_verdict(tmp_path, command, ask):
    assert command("init", tmp_path) == 0
    found = ask("compare", tmp_path, "--draws", 19, "--folds", 0)
    assert found["best"] == "naive" and found["two_systems"] and found["p_value"] == 0.05
    estimates = {it["parameter"]: it for it in found["agents"]["naive"]["estimates"]}
    assert estimates["reward1.donut"]["low"] > 0.8 and estimates["reward2.donut"]["high"] < -0.7
    assert "disagree about donut" in found["verdict"][-1]
    assert any("reward2.kale" in doubt for doubt in found["doubts"])

    values = "--set", "reward.donut=-1", "--set", "reward.kale=1"
    assert command("simulate", tmp_path, "--agent", "rational", *values, "--out", tmp_path / "calm.csv") == 0
    found = ask("compare", tmp_path, "--choices", tmp_path / "calm.csv", "--folds", 0)
    assert found["best"] == "rational" and found["two_systems"] is False and found["p_value"] is None
    on_a_kink = ask("fit", tmp_path, "--agent", "rational", "--errors", "opg")
    assert "kink" in on_a_kink["notes"][-1]
    assert on_a_kink["agents"]["rational"]["estimates"][0]["standard_error"] is None


@pytest.mark.slow
def test_a_search_that_is_cut_short_gives_no_answer(tmp_path, command, ask):
    assert command("init", tmp_path) == 0
    found = ask("report", tmp_path, "--generations", 1, code=3)
    assert found["best"] is None and found["two_systems"] is None
    assert "NO VERDICT" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert found["agents"]["naive"]["estimates"][0]["low"] is None
    naive, saved = (tmp_path, "--agent", "naive"), tmp_path / "rough.dsirl"
    assert command("fit", *naive, "--generations", 1, "--save", saved) == 3
    assert command("plan", *naive, "--fit", saved) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("example", "truth"), [("table", "present-biased"), ("preferences", "regretting")])
def test_the_other_examples_recover_their_agents(tmp_path, command, ask, example, truth):
    assert command("init", tmp_path, "--example", example) == 0
    found, values = ask("report", tmp_path), ask("plan", tmp_path, "--agent", truth)["values"]
    assert found["best"] == truth and found["rivals"] == []
    for row in found["agents"][truth]["estimates"]:
        assert abs(row["estimate"] - values[row["parameter"]]) < row["high"] - row["low"]


def test_fit_save_and_plan_agree_with_the_library(here, command, ask):
    problem = dsirl.read_problem(here)
    fit = dsirl.fit(problem.model(), problem.data)
    found = ask("fit", "--save", "fit.dsirl", "--out", "estimates.csv", "--errors", "opg")["agents"][AGENT]
    (row,) = found["estimates"]
    assert found["log_likelihood"] == pytest.approx(fit.log_likelihood) and row["low"] < 1 < row["high"]
    assert row["standard_error"] == pytest.approx(fit.standard_errors()[row["parameter"]])
    assert pd.read_csv("estimates.csv").loc[0, ["agent", "estimate"]].tolist() == [
        AGENT,
        pytest.approx(row["estimate"]),
    ]
    planned = ask("plan", "--fit", "fit.dsirl", "--out", "plan.csv")["plan"]
    assert [it["probability"] for it in planned] == pytest.approx(fit.plan().policy[0])
    assert planned[0]["state"] == NAME
    assert pd.read_csv("plan.csv").loc[0, ["state", "action"]].tolist() == [f"'{NAME}", "'@stay"]


def test_each_subject_alone(here, ask):
    table = pd.read_csv("choices.csv")
    table.assign(subject=table["episode"] % 2).to_csv("choices.csv", index=False)
    assert [it["subject"] for it in ask("fit", "--by", "subject")["agents"][AGENT]["estimates"]] == [0, 1]
    assert sum(it["choices"] for it in ask("compare", "--by", "subject")["comparison"]) == len(table)


@pytest.mark.slow
def test_preferences_from_simulation_to_estimate(here, command, ask):
    text = PROBLEM.replace("choices", "preferences") + 'judge = "partial return"'
    (here / "problem.toml").write_text(text)
    assert ask("simulate", "--pairs", 800, "--steps", 1, "--out", "preferences.csv")["pairs"] == 800
    (row,) = ask("fit")["agents"][AGENT]["estimates"]
    table = (
        pd.read_csv("preferences.csv")
        .dropna()
        .pivot(index=["pair", "label"], columns="segment", values="action")
    )
    mixed = table[table[0] != table[1]].reset_index()
    share = ((mixed[1] != "'@stay") == (mixed["label"] == 1)).mean()
    assert 1 / (1 + 2.718281828 ** -row["estimate"]) == pytest.approx(share, abs=1e-5)


def test_the_report_stands_alone_and_keeps_text_as_text(here, command, capsys):
    assert command("report") == 0 and command("plan") == 0
    assert "\x1b" not in capsys.readouterr().out
    page, tags, texts = HTMLParser(), [], []
    page.handle_starttag, page.handle_data = lambda *tag: tags.append(tag), texts.append
    page.feed(source := (here / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "i", "link"} & {name for name, _ in tags} and str(here) not in source
    assert AGENT in texts and "reward.<i>leaving" in texts and "What the data cannot tell" in texts
    images = [
        dict(attributes)["src"].removeprefix("data:image/svg+xml;base64,")
        for name, attributes in tags
        if name == "img"
    ]
    labels = {text for image in images for text in ElementTree.fromstring(base64.b64decode(image)).itertext()}
    assert len(images) == 3 and {NAME, "@stay", "走\\x1b", "reward.<i>leaving"} <= labels


def test_no_output_overwrites_an_input(here, command, capsys):
    os.symlink("choices.csv", "link.csv")
    os.link("problem.toml", "page.html")
    (here / "mine.csv").write_text("precious")
    before = {path: path.read_bytes() for path in here.iterdir()}
    for line, message in [
        ("simulate --out choices.csv --force", "is an input"),
        ("plan --out ./moves.csv --force", "is an input"),
        ("fit --out link.csv --force", "is an input"),
        ("fit --choices mine.csv --out mine.csv --force", "is an input"),
        ("report --out page.html", "is an input"),
        ("simulate --out mine.csv", "--force"),
        ("report --out mine.csv", r"Name a \.html"),
        ("compare --out nowhere/table.csv", "folder"),
        ("init", "never overwritten"),
    ]:
        assert command(*line.split()) == 1
        assert re.search(message, capsys.readouterr().err)
    assert {path: path.read_bytes() for path in here.iterdir()} == before
    assert command("simulate", "--out", "mine.csv", "--force") == 0


def test_a_write_that_fails_leaves_the_old_file(here, command, monkeypatch):
    def fail(self, file, **_):
        file.write(b"half")
        raise KeyboardInterrupt

    (here / "mine.csv").write_text("precious")
    before = set(here.iterdir())
    monkeypatch.setattr(pd.DataFrame, "to_csv", fail)
    assert command("simulate", "--out", "mine.csv", "--force") == 130
    assert (here / "mine.csv").read_text() == "precious" and set(here.iterdir()) == before


def test_exit_codes(here, command, capsys, monkeypatch):
    assert command("fit", "nowhere.toml") == 1 and command("plan", "--agent", "nobody") == 1
    assert command("plan", "--set", "discount=2") == 1
    with pytest.raises(SystemExit, match="2"):
        command("plan", "--set", "discount")
    capsys.readouterr()
    assert command("plan", "--set", "discount=1") == 3
    output = capsys.readouterr()
    assert output.out == "" and "has no plan" in output.err and "Traceback" not in output.err

    monkeypatch.setattr(dsirl.Problem, "plan", lambda *_: 1 / 0)
    assert command("plan") == 70 and "Traceback" not in capsys.readouterr().err


def test_simulate_writes_to_a_pipe(here, command, capsys):
    assert command("simulate", "--episodes", 300) == 0
    assert pd.read_csv(io.StringIO(capsys.readouterr().out)).equals(pd.read_csv("choices.csv"))
