"""Files that a release saved keep opening. Never make these again: add a folder for each new format."""

import json
from pathlib import Path

import pytest

import dsirl
from dsirl.results.saving import KINDS

FILES = sorted((Path(__file__).parent / "saved").glob("*/*.dsirl"))
PAIR = dsirl.Preferences.from_arrays([[[0, 1, 2], [4, 3, 3]]], [[[3, 3, 1], [2, 4, 0]]], [1])


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_saved_result_opens_whole(path):
    expected, loaded = json.loads(path.with_name("expected.json").read_text())[path.stem], dsirl.load(path)
    style = {"double_precision": 12, "default_handler": str, "date_format": "iso"}
    table = loaded.to_frame()[expected["table"]["columns"]]
    for row, known in zip(
        json.loads(table.to_json(orient="values", **style)), expected["table"]["data"], strict=True
    ):
        assert row == [pytest.approx(it) if isinstance(it, float) else it for it in known]
    assert loaded.summary()
    if "prediction" in expected:
        assert loaded.predict(PAIR)[0] == pytest.approx(expected["prediction"], abs=1e-5)


def test_every_kind_of_result_has_a_file():
    assert {type(dsirl.load(path)).__name__ for path in FILES} == KINDS.keys() - {"Fits"}
