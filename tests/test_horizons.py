"""Horizons in the data and the likelihood. The contract suite has each agent's plan."""

import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dsirl
from dsirl import Demonstrations, agents

world = oracles.random_world(5)._replace(horizon=5)
mdp = world.mdp()
STEADY, RISING = np.random.default_rng(5).normal(size=(2, 12, 3))


def make_agent(params):
    return agents.Soft(params["level"] * STEADY + params["trend"] * np.arange(5)[:, None, None] * RISING, 1)


TRUTH = {"level": 1.0, "trend": -0.3}
model = dsirl.Model(mdp, make_agent, dict.fromkeys(TRUTH, dsirl.Param()))


@pytest.fixture(scope="module")
def data():
    return dsirl.simulate(mdp, make_agent(TRUTH), episodes=3000)


def test_the_likelihood_uses_each_choices_time(data, float64, tmp_path):
    assert data.times.max() == 4
    rows = np.log(oracles.solve(world, make_agent(TRUTH))["policy"][data.times, data.states, data.actions])
    assert_allclose(dsirl.log_likelihood(model, TRUTH, data, by="row"), rows)

    data.to_frame().sample(frac=1, random_state=0).to_csv(tmp_path / "shuffled.csv", index=False)
    shuffled = Demonstrations.from_csv(tmp_path / "shuffled.csv", time="time")
    assert_allclose(dsirl.log_likelihood(model, TRUTH, shuffled), rows.sum())


def test_times_follow_from_the_order_of_each_episodes_rows(data):
    by_time = data.to_frame().sort_values("time", kind="stable")
    assert_array_equal(Demonstrations.from_frame(by_time, episode="episode").counts(mdp), data.counts(mdp))
    rows = Demonstrations.from_arrays([0, 0], [0, 0], episodes=["a", "a"]).split(by="row")
    assert rows[1].times.tolist() == [1]


def test_a_fit_recovers_a_reward_that_varies_in_time(data):
    fit = dsirl.fit(model, data, method="gradient")
    assert fit.converged and fit.params == pytest.approx(TRUTH, abs=0.05)
    assert_allclose(np.log(fit.predict(data)[np.arange(len(data)), data.actions]).sum(), fit.log_likelihood)


@pytest.mark.parametrize("form", ["state", "arrival", "listed"])
def test_every_form_of_reward_may_vary_in_time(form):
    amounts, edges = np.random.default_rng(0).normal(size=(5, 12)), mdp.edges()
    reward = amounts if form == "state" else dsirl.OnArrival(amounts)
    expected = oracles.solve(world, agents.Rational(reward, 0.9))
    if form == "listed":
        reward = dsirl.OnTransition(*edges, amounts[:, edges[2]])
    oracles.assert_matches(dsirl.solve(mdp, agents.Rational(reward, 0.9)), expected)


def test_the_stop_go_example_has_a_cost_at_the_start_only_for_the_naive():
    # Action 0 stops. Going on twice gets a donut.
    road = dsirl.MDP.from_successors([[2, 1], [2, 2], [2, 2]], terminal=[0, 0, 1], horizon=2)
    donut = np.array([[0, 0], [0, 1], [0, 0]])
    numbers = {"reward1": donut, "reward2": -donut, "discount1": 0.5, "discount2": 1, "psi": 0.8}
    naive, sophisticated = (
        dsirl.solve(road, kind(**numbers)) for kind in (agents.Naive, agents.Sophisticated)
    )
    assert_allclose([naive.control_cost[0, 0], sophisticated.control_cost[0, 0]], [0.4, 0])
    assert_allclose([naive.control_cost[1, 1], sophisticated.control_cost[1, 1]], 0.8)


def choices(**columns):
    state = np.flatnonzero(~world.terminal & world.allowed[:, 0])[0]
    return Demonstrations.from_arrays([state] * 6, [0] * 6, **columns).counts(mdp)


CUBE = dsirl.MDP(np.full((2, 2, 2), 0.5), horizon=2)
TWO = {"reward1": STEADY, "reward2": STEADY, "discount1": 0.5, "discount2": 0.9, "psi": 1}


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mdp.with_horizon(0), "horizon is 0"),
        (lambda: mdp.with_horizon(np.inf), "whole number"),
        (lambda: dsirl.solve(mdp, agents.Soft(np.zeros((4, 12)), 1)), "leading axis of 5 times"),
        (lambda: dsirl.solve(CUBE, agents.Soft(np.zeros((2, 2, 2)), 1)), "could be.*Broadcast"),
        (lambda: dsirl.solve(mdp.with_horizon(10**8), agents.Soft(STEADY, 1)), "limit.*Shorten"),
        (lambda: dsirl.solve(mdp.with_horizon(None), agents.Committed(**TWO)), "needs a horizon"),
        (lambda: dsirl.solve(mdp, agents.Committed(**TWO | {"discount2": 0})), "discount2 is 0"),
        (choices, "needs its time"),
        (lambda: choices(episodes=[1] * 6), "Row 5: this choice comes after the horizon"),
        (lambda: choices(times=[0, 1, 2, 3, 4, -1]), "Row 5: the time is -1"),
    ],
)
def test_bad_horizons_and_times(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
