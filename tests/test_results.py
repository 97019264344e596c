"""Printing, data frames, figures and files."""

import datetime
import json
import pickle

import logit
import numpy as np
import pandas as pd
import pytest

import dsirl
from dsirl import Param, plot

pytestmark = pytest.mark.xdist_group("intervals")  # whose programs these share

data = logit.draw(0, subjects=4, each=100)
NASTY = "<img src=x onerror=alert(1)> $\\broken{$ \x1b[2J"


@pytest.fixture(scope="module")
def results():
    models = {NASTY: logit.model(logit.flat, a=Param()), ("line", 2): logit.model()}
    labels = [NASTY, 7, ("a", 1), datetime.date(2020, 1, 2)]
    return {
        "fit": dsirl.fit(logit.model(), data),
        "fits": dsirl.fit_many(logit.model(), dict(zip(labels, data.split().values(), strict=True))),
        "list": dsirl.fit_many(logit.model(), [data, dsirl.Demonstrations.from_arrays([0], [0])]),
        "comparison": dsirl.compare(models, data, by="subject"),
        "test": dsirl.dual_system_test(*models.values(), data, draws=3),
        "posterior": dsirl.posterior(logit.model(), data, grid={"a": [0, 1], "b": [0, 0.5, 1]}, by="subject"),
        "population": dsirl.fit_population(logit.model(), data),
        "mixture": dsirl.fit_mixture(models, data),
        "interventions": dsirl.Interventions(
            [NASTY], list("abcde"), *np.ones((4, 1, 5)), 0.9, {NASTY: np.eye(2)}
        ),
    }


def test_every_result_prints_as_text_and_comes_back_from_its_file(results, tmp_path):
    for name, result in results.items():
        result.save(tmp_path / name)
        loaded = dsirl.load(tmp_path / name)
        assert type(loaded) is type(result) and repr(loaded) == str(result) == result.summary()
        pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
        assert "<img" not in result._repr_html_() and "\x1b" not in result.summary()
    assert "&lt;img" in results["comparison"]._repr_html_()
    assert {path.name for path in tmp_path.iterdir()} == set(results)


def test_a_loaded_fit_goes_on_once_it_has_its_model_and_data(results, tmp_path):
    fit = results["fit"]
    fit.save(tmp_path / "fit")
    loaded = dsirl.load(tmp_path / "fit")
    assert loaded.params == fit.params and loaded.intervals() == fit.intervals()
    with pytest.raises(ValueError, match="restore"):
        loaded.standard_errors()
    assert dsirl.restore(loaded, logit.model(), data).standard_errors() == pytest.approx(
        fit.standard_errors()
    )
    with pytest.raises(ValueError, match="Pass the ones that were fitted"):
        dsirl.restore(loaded, logit.model(), logit.draw(1))


def test_a_save_that_fails_leaves_the_old_file(results, tmp_path, monkeypatch):
    results["fit"].save(path := tmp_path / "fit")
    before = path.read_bytes()

    def fill_the_disk(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez_compressed", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        results["mixture"].save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_other_files_are_refused(results, tmp_path):
    def archive(version, **arrays):
        header = json.dumps({"version": version, "result": {"array": "x"}}).encode()
        np.savez(tmp_path / "made.npz", header=np.frombuffer(header, np.uint8), **arrays)
        return (tmp_path / "made.npz").read_bytes()

    results["fit"].save(tmp_path / "fit")
    contents = [b"", pickle.dumps({}), (tmp_path / "fit").read_bytes()[:-30], archive(1, x=np.array([{}]))]
    for content, message in [
        *((it, "not a whole dsirl result") for it in contents),
        (archive(99), "Upgrade"),
    ]:
        (tmp_path / "other").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            dsirl.load(tmp_path / "other")


def test_figures_show_the_results(results, tmp_path):
    fit = results["fit"]
    odd = dsirl.fit(logit.model(logit.flat, a=Param(), **{"$\\broken{$": Param()}), data, method="gradient")
    figures = {
        "estimates": plot.estimates_figure(fit),
        "odd": plot.estimates_figure(odd),
        "subjects": plot.estimates_figure(results["population"]),
        "profile": plot.profile_figure(fit),
        "posterior": plot.posterior_figure(results["posterior"], group=2),
        "choices": plot.choices_figure(fit, data),
    }
    for name, figure in figures.items():
        figure.savefig(tmp_path / f"{name}.png", dpi=30)
    first = {name: figure.axes[0] for name, figure in figures.items()}
    assert tuple(first["estimates"].collections[0].get_segments()[0][:, 0]) == fit.intervals()["a"]
    assert "not identified" in [text.get_text() for text in figures["odd"].legends[0].get_texts()]
    assert [bar.get_height() for bar in first["posterior"].patches] == results["posterior"].marginals()["a"][
        1
    ][2].tolist()
    shares = data.to_frame().groupby("dose")["action"].mean()
    assert sorted(first["choices"].collections[0].get_offsets()[:, 1]) == pytest.approx(
        sorted([*shares, *1 - shares])
    )
