"""Each study's quick version, through the command, against what is known of its answer."""

import ast
from pathlib import Path

import jax
import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dsirl
from dsirl.studies import STUDIES
from dsirl.studies.irrationality import near_reward, observer, setup


def check_policies(table):
    start = table.query("row == 9 and column == 0")
    assert_allclose(start["steps"], [5, 11, 15, 27])
    assert_allclose(table.groupby("agent", sort=False)["ends_at_donut"].sum(), [98, 0, 8, 20], atol=1e-9)
    assert_allclose(start["value2"][1:], 0.99 ** (start["steps"][1:] - 1))


def check_inversion(table):
    fits = table.set_index(["model", "dieter", "parameter"]).sort_index()["estimate"]
    assert_allclose(fits["rational", "naive", "donut"], 0.94, atol=0.02)
    assert_allclose(fits["naive", "sophisticated", "d2"], 0.77, atol=0.02)
    for kind in "naive", "sophisticated":
        assert fits[kind, kind, "d1"].min() > 0 > fits[kind, kind, "d2"].max()
    # The maximum is on a thin ledge. A broad one near d1 = 0.8 is lower by about 150.
    assert_allclose(fits["sophisticated", "naive", "d1"], 0.32, atol=0.03)


def check_snack(table):
    assert ((table["choice"] == "kale") == (table["psi"] < 2 * (0.99 / 0.6) ** table["delay"])).all()


def check_stop_go(table):
    assert_allclose(table["cost_of_stopping"], [0.5 * 0.6, 0.5, 0, 0.5])


def check_harm(table):
    is_rational = table["according_to"] == "the rational fit"
    assert ((table["worth_of_a_donut"] > 0) == is_rational).all()
    assert ((table["gain_from_removing_it"] > 0) != is_rational).all()


def check_cycling(table):
    equal = table["discount1"] == 0.95
    assert (table["least_shortfall"] > -1e-9).all() and table["cycling"].max() > 0
    assert_allclose(table.loc[equal, ["cycling", "worst_shortfall"]], 0, atol=1e-9)


def check_biases(table):
    is_rational = table["human"].map({"Illusion of control": 1, "Optimism": 0}) == table["value"]
    assert is_rational.sum() == 6
    assert_allclose(table.loc[is_rational, "excess"], 0, atol=1e-9)
    # Both look at the next reward only.
    blind = table.query("(human == 'Myopic horizon' and value == 1) or (human == 'Extremal' and value == 0)")
    assert_allclose(*blind["log_loss"].to_numpy().reshape(2, 3))


def check_misspecified(table):
    last = table.query("steps == 30")
    assert set(last["world"]) == {"random MDPs", "merging car"}
    assert (last.query("model == 'right'")["log_loss"] < np.log(64)).all()
    assert (last.query("model == 'Boltzmann'")["excess"] > 0).all()


def check_near_reward(table):
    right, wrong = table.groupby("model", sort=False)["log_loss"].first()
    assert right == pytest.approx(np.log(64)) and wrong > 5 * right


def check_wrong_parameter(table):
    own = table.query("steps == 30 and human == model")
    typical = own["human"].map(lambda name: setup.KINDS[name].typical) == own["value"]
    assert own[typical]["log_loss"].mean() < own[~typical]["log_loss"].quantile(0.25)


def check_wrong_myopia(table):
    assert np.isfinite(table["log_loss"]).all()
    assert {("Myopic horizon", "Myopic discount"), ("Myopic discount", "Myopic horizon")} < set(
        zip(table["human"], table["model"], strict=True)
    )


def check_merging(table):
    assert_allclose(table.groupby("horizon")[["lane", "speed"]].last(), [[1, 1.2]] * 5)
    beside_a_car = np.minimum(abs(table["position"]), abs(table["position"] - 0.4)) < 0.1
    assert (table["lane"][beside_a_car] < 0.5).all()


def in_group(name):
    """Studies that share their compiled programs share a worker."""
    fits, is_chans = name in ("inversion", "harm"), STUDIES[name][0] == "irrationality"
    group = pytest.mark.xdist_group("donut" if fits else STUDIES[name][0])
    slow = [pytest.mark.slow] * (
        name in ("inversion", "biases", "misspecified", "wrong-parameter", "wrong-myopia", "cycling", "harm")
    )
    return pytest.param(name, marks=[group, *slow, *[pytest.mark.optimised] * (fits or is_chans)])


@pytest.mark.parametrize("name", list(map(in_group, STUDIES)))
def test_a_study(name, tmp_path, command):
    assert command("reproduce", name, "--out", tmp_path / "new", "--quick") == 0
    assert matplotlib.image.imread(tmp_path / "new" / f"{name}.png").std() > 0.05
    globals()[f"check_{name.replace('-', '_')}"](pd.read_csv(tmp_path / "new" / f"{name}.csv"))


@pytest.mark.optimised
@pytest.mark.xdist_group("irrationality")
@pytest.mark.slow
def test_the_observers_loss_is_that_of_the_librarys_posterior(float64):
    world = setup.random_world("Boltzmann", True, 0)
    (human,), mdp = observer.behaviours(world, "Boltzmann", [1]), world.mdps[0]
    keys = jax.random.split(jax.random.key(0), (4, 8))[0]
    walk = jax.vmap(lambda policy, key: dsirl.rollout(mdp, policy, key, steps=30), (None, 0))
    walks = jax.vmap(walk, (0, None))(np.exp(human[0]), keys)
    data = dsirl.Demonstrations.from_arrays(
        walks.states.ravel(), walks.actions.ravel(), episodes=np.arange(64 * 8).repeat(30)
    )

    def assumed(params):
        return dsirl.agents.Boltzmann(dsirl.OnArrival(params["reward"]), 0.99, temperature=0.1)

    model = dsirl.Model(mdp, assumed, {"reward": dsirl.Param(shape=10)})
    found = dsirl.posterior(model, data, {"reward": world.rewards}, by="episode")
    loss = observer.log_losses(world, human, observer.boltzmann(world))[0, -1]
    assert loss == pytest.approx(found.log_loss(np.arange(64).repeat(8)).mean(), rel=1e-6)


@pytest.mark.optimised
@pytest.mark.xdist_group("irrationality")
def test_a_walker_needs_five_steps_to_see_the_far_reward():
    for horizon, action in (2, 1), (4, 1), (5, 0):
        plan = dsirl.solve(*near_reward.model("Myopic horizon", horizon).build(near_reward.TRUTH))
        assert plan.policy[near_reward.START, action] == 1


def test_the_car_moves_as_its_speed_says():
    car = dsirl.envs.MergingCar(slip=0.25)
    row = car.mdp.to_sparse()[[5 * car.state(0, 0, 1.2) + 4]]
    assert car.mdp.n_states >= 10_000
    assert dict(zip(row.indices, row.data, strict=True)) == {
        car.state(0.1, 0, 1.2): 0.25,
        car.state(0.1, 1 / 6, 1.2): 0.75,
    }
    assert car.reward().reward[car.state(1.25, 1, 1.2)] == pytest.approx(0, abs=1e-9)
    assert car.reward({"collision": 1}).reward[car.state(0.4, 1, 0.8)] == pytest.approx(-1, abs=0.01)


def test_studies_import_only_public_names():
    public = {"dsirl", "dsirl.agents", "dsirl.plot"}
    for path in Path(dsirl.studies.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("dsirl"):
                assert node.module in public or node.module.startswith("dsirl.studies"), path


def test_bad_requests(tmp_path, command, capsys):
    (taken := tmp_path / "file").write_text("kept")
    assert command("reproduce", "snack", "--out", taken) == 1
    assert "name a folder" in capsys.readouterr().err and taken.read_text() == "kept"
    with pytest.raises(ValueError, match="choose from"):
        dsirl.studies.reproduce("figure 9")
