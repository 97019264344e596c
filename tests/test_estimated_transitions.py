"""Intervals include the sampling error of transitions that are estimated from the data."""

import numpy as np
import pytest

import dsirl
from dsirl import Model, Param, agents

pytestmark = pytest.mark.xdist_group("estimated_transitions")

# In state 0, action 0 pays 5, and action 1 pays `prize` with probability 0.6.
NEXT_STATES = np.array([[[1, 1], [2, 3]]] + [[[state, state]] * 2 for state in (1, 2, 3)])
PROBS = np.array([[[1, 0], [0.6, 0.4]]] + [[[1, 0]] * 2] * 3)
TERMINAL = np.arange(4) > 0
PARAMS = {"prize": Param(0, 20)}
# The standard deviation of 200 draws has a relative error of 5%.
TOLERANCE = 0.15


def make_agent(params):
    return agents.Soft(dsirl.OnArrival(np.array([0, 5.0, 0, 0]) + np.eye(4)[2] * params["prize"]), 0.9)


@pytest.fixture(scope="module")
def data():
    mdp = dsirl.MDP.from_successors(NEXT_STATES, PROBS, terminal=TERMINAL)
    return dsirl.simulate(mdp, make_agent({"prize": 9.0}), episodes=1000)


@pytest.fixture(scope="module")
def mdp(data):
    return dsirl.envs.from_choices(data, terminal=TERMINAL)


@pytest.fixture(scope="module")
def fit(mdp, data):
    return dsirl.fit(Model(mdp, make_agent, PARAMS), data)


def compute_delta_method_errors(data):
    """Return the standard errors of prize = (logit(choice rate) + 5) / p, for a known and an estimated p."""
    rate, win_rate = data.actions.mean(), (data.following()[data.actions == 1] == 2).mean()
    prize = (np.log(rate / (1 - rate)) + 5) / win_rate
    known = (len(data) * rate * (1 - rate) * win_rate**2) ** -0.5
    return known, np.hypot(known, prize * np.sqrt((1 - win_rate) / (win_rate * data.actions.sum())))


@pytest.mark.parametrize("method", ["profile", "opg", "hessian", "robust", "clustered", "bootstrap"])
def test_every_method_matches_the_delta_method(fit, data, method):
    known, expected = compute_delta_method_errors(data)
    assert expected > 2.5 * known
    assert np.ptp(fit.intervals(method=method)["prize"]) == pytest.approx(3.92 * expected, rel=TOLERANCE)
    if method != "profile":
        assert fit.standard_errors(method)["prize"] == pytest.approx(expected, rel=TOLERANCE)


def test_function_of_the_parameters(fit):
    actual = fit.intervals(of=lambda params: 2 * params["prize"])
    assert actual == pytest.approx(2 * np.array(fit.intervals()["prize"]), rel=1e-3)


def test_copy_of_the_probabilities_counts_as_known(mdp, data):
    known = dsirl.fit(Model(dsirl.MDP(mdp.to_sparse(), terminal=TERMINAL), make_agent, PARAMS), data)
    assert known.standard_errors()["prize"] == pytest.approx(compute_delta_method_errors(data)[0], rel=1e-4)


@pytest.mark.slow
def test_horizons_functions_tasks_and_batches_keep_the_sampling_error(mdp, data, fit):
    expected = pytest.approx(fit.intervals()["prize"], rel=1e-3)
    assert dsirl.fit(Model(mdp.with_horizon(1), make_agent, PARAMS), data).intervals()["prize"] == expected
    assert dsirl.fit(Model(lambda _: mdp, make_agent, PARAMS), data).intervals()["prize"] == expected
    assert dsirl.fit_many(fit.model, [data, data]).intervals()[1]["prize"] == expected
    in_tasks = dsirl.Demonstrations.from_arrays(data.states, data.actions, tasks=np.arange(len(data)) % 2)
    by_task = dsirl.fit(Model({0: mdp, 1: mdp}, make_agent, PARAMS), in_tasks)
    assert by_task.intervals()["prize"] == expected


@pytest.mark.slow
def test_welfare_depends_on_the_transitions_directly_too(mdp, data, fit):
    # The choices identify the product of the prize and its probability, and welfare depends only on that.
    changes = {"tax": dsirl.changes.Tax([1], 1.0)}
    known = dsirl.fit(Model(dsirl.MDP(mdp.to_sparse(), terminal=TERMINAL), make_agent, PARAMS), data)
    expected, actual = (dsirl.interventions(it, changes, watch={"win": [2]}) for it in (known, fit))
    expected_widths, widths = expected.high - expected.low, actual.high - actual.low
    assert widths[:, :-1] == pytest.approx(expected_widths[:, :-1], rel=0.02, abs=1e-6)
    assert (widths[:, -1] > 1.3 * expected_widths[:, -1]).all()


@pytest.mark.slow
def test_null_draws_of_the_ratio_test_have_the_sampling_error(mdp, data):
    # The null model has the true prize. Under known transitions its ratio would be chi-squared, with mean 1.
    null = Model(mdp, lambda params: make_agent({"prize": 9 + 0 * params["prize"]}), PARAMS)
    result = dsirl.dual_system_test(null, Model(mdp, make_agent, PARAMS), data, draws=99)
    known, estimated = compute_delta_method_errors(data)
    assert result.null_statistics.mean() == pytest.approx((estimated / known) ** 2, rel=0.45)


@pytest.mark.slow
def test_population_shares_the_error_of_the_transitions(mdp, data):
    subjects = dsirl.Demonstrations.from_arrays(data.states, data.actions, subjects=np.arange(len(data)) % 20)
    known, estimated = (
        dsirl.fit_population(Model(dynamics, make_agent, PARAMS), subjects)
        for dynamics in (dsirl.MDP(mdp.to_sparse(), terminal=TERMINAL), mdp)
    )
    known_error, total_error = compute_delta_method_errors(data)
    expected = np.hypot(np.ptp(known.median_interval), 3.92 * np.sqrt(total_error**2 - known_error**2))
    assert np.ptp(estimated.median_interval) == pytest.approx(expected, rel=TOLERANCE)
    assert (np.ptp(estimated.subject_intervals, axis=0) > 0.95 * expected).all()
    assert estimated.deviation_interval[1] > known.deviation_interval[1]
