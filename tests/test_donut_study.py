"""The paper's inverse problem, and the demo that tells its story."""

import re

import matplotlib.image
import numpy as np
import pytest

import dsirl
from dsirl.plot import policy_figure

pytestmark = [pytest.mark.optimised, pytest.mark.xdist_group("donut")]

grid = dsirl.envs.DonutGrid(temperature=0.01)
starts = np.repeat(np.flatnonzero(~grid.mdp.terminal), 50)
reward = dsirl.Param(-2, 2)


@pytest.mark.parametrize("make_agent", [grid.naive, grid.sophisticated], ids=["naive", "sophisticated"])
@pytest.mark.slow
def test_the_right_model_finds_that_only_system_1_likes_donuts(make_agent):
    seeds = range(16)
    model = dsirl.Model(grid.mdp, make_agent, dict.fromkeys(grid.truth, reward))
    replicates = [dsirl.simulate(grid.mdp, make_agent(), starts=starts, seed=seed) for seed in seeds]
    truth = dsirl.solve(grid.mdp, make_agent()).log_policy
    for data, fit in zip(replicates, dsirl.fit_many(model, replicates), strict=True):
        assert fit.converged
        assert fit.log_likelihood >= truth[data.states, data.actions].sum()
        assert fit.params["d1"] > 0 > fit.params["d2"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_fit_is_never_below_a_point_that_its_search_evaluated(seed):
    """The sophisticated model's maximum for naive data is in a thin region between discontinuities."""
    model = dsirl.Model(grid.mdp, grid.sophisticated, dict.fromkeys(grid.truth, reward))
    data, reported = dsirl.simulate(grid.mdp, grid.naive(), starts=starts), []
    fit = dsirl.fit(model, data, seed=seed, progress=reported.append)
    assert fit.converged and fit.log_likelihood > max(reported) - 0.01
    assert fit.params["d1"] == pytest.approx(0.32, abs=0.03)


@pytest.mark.slow
def test_the_test_tells_the_dieter_from_its_rational_imitation():
    rational = dsirl.Model(grid.mdp, grid.rational, {"donut": reward, "kale": reward})
    dual = dsirl.Model(grid.mdp, grid.naive, dict.fromkeys(grid.truth, reward))
    test = dsirl.dual_system_test(
        rational, dual, dsirl.simulate(grid.mdp, grid.naive(), starts=starts), draws=19
    )
    assert test.p_value == 0.05 and test.null_statistics.max() < 20 < test.statistic
    assert test.null_statistics.min() > -0.01  # the dual-system model contains the rational one
    assert (
        dsirl.compare({"rational": rational, "dual": dual}, test.rational.simulate(), folds=None).best()
        == "rational"
    )


@pytest.mark.parametrize(("make_agent", "donut"), [(grid.naive, 0.94), (grid.sophisticated, 0.84)])
@pytest.mark.slow
def test_a_rational_fit_believes_in_the_donut(make_agent, donut):
    model = dsirl.Model(grid.mdp, grid.rational, {"donut": reward, "kale": reward})
    fit = dsirl.fit(model, dsirl.simulate(grid.mdp, make_agent(), starts=starts))
    assert fit.converged and fit.params["donut"] == pytest.approx(donut, abs=0.02)


@pytest.mark.slow
def test_the_demo(tmp_path, capsys, command):
    assert command("demo", "--out", tmp_path / "policies.png") == 0
    story = " ".join(capsys.readouterr().out.split())
    assert re.search("the dieter likes donuts.*system 1 likes donuts.*system 2 dislikes donuts", story)
    assert matplotlib.image.imread(tmp_path / "policies.png").std() > 0.1

    assert command("demo", "--out", tmp_path / "nowhere" / "policies.png") == 1
    assert "folder that exists" in capsys.readouterr().err


def test_text_in_a_figure_stays_text(tmp_path):
    plans = {r"$\broken{$": dsirl.solve(grid.mdp, grid.naive())}
    figure = policy_figure(grid, plans, names={"D": r"$\also{$"})
    figure.savefig(tmp_path / "figure.png")
    assert figure.axes[0].get_title() == r"$\broken{$"
