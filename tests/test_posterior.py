"""Exact posteriors over sets of hypotheses, and the density for samplers."""

import tracemalloc

import blackjax
import jax
import logit
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

import dsirl
from dsirl import Demonstrations, Model, Param, Status, agents

world = oracles.random_world(4)
REWARDS = np.random.default_rng(4).normal(size=(16, 12))
greedy = Model(world.mdp(), lambda p: agents.Rational(p["r"], 0.9), {"r": Param(shape=12)})
POLICIES = np.array([oracles.solve(world, agents.Rational(it, 0.9))["policy"] for it in REWARDS])


def test_a_greedy_agents_posterior_log_loss_and_information():
    # Each hypothesis shows its choice in the same two states, so the information is the entropy of that pair.
    states = np.flatnonzero(~world.terminal)[:2]
    actions = POLICIES[:, states].argmax(axis=2)
    data = Demonstrations.from_arrays(np.tile(states, 16), actions.ravel(), subjects=np.arange(32) // 2)
    found = dsirl.posterior(greedy, data, {"r": REWARDS}, by="subject")
    alike = (actions[:, None] == actions).all(axis=2)
    assert_allclose(found.probabilities, alike / alike.sum(axis=1, keepdims=True))
    assert_allclose(found.log_loss(np.arange(16)), np.log(alike.sum(axis=1)))
    assert_allclose(found.log_loss({"r": REWARDS}), np.log(alike.sum(axis=1)))
    shares = np.unique(actions, axis=0, return_counts=True)[1]
    assert found.mutual_information() == pytest.approx(stats.entropy(shares))

    with pytest.raises(ValueError, match=r"No hypothesis can explain the data.*lapse"):
        dsirl.posterior(greedy, data, {"r": REWARDS})
    prior = np.arange(16.0)
    lapsing = dsirl.posterior(greedy, data, {"r": REWARDS}, lapse=0.3, prior=prior)
    uniform = world.allowed / np.maximum(world.allowed.sum(axis=1, keepdims=True), 1)
    joint = prior / prior.sum() * (0.7 * POLICIES + 0.3 * uniform)[:, data.states, data.actions].prod(axis=1)
    assert_allclose(lapsing.probabilities, joint / joint.sum())
    assert lapsing.log_evidence == pytest.approx(np.log(joint.sum()))


def test_a_choice_that_no_hypothesis_makes_is_named():
    state, action = np.argwhere(world.allowed & ~world.terminal[:, None] & (POLICIES[0] == 0))[0]
    with pytest.raises(ValueError, match=f"Row 0: no hypothesis ever takes action {action} in state {state}"):
        dsirl.posterior(greedy, Demonstrations.from_arrays([state], [action]), {"r": REWARDS[[0] * 16]})


def test_hypotheses_that_cycle_are_certified_and_those_without_a_plan_are_counted():
    def agent(params):
        rewards = {"reward1": [[0, 0], [0, 2]], "reward2": [[2, 0], [0, -1]]}
        return agents.Sophisticated(**rewards, discount1=0.5, discount2=0.9, psi=params["psi"])

    model = Model(dsirl.MDP.from_successors([[1, 0], [0, 1]]), agent, {"psi": Param(0, 2)})
    found = dsirl.posterior(model, Demonstrations.from_arrays([1], [1]), grid={"psi": [-1, 0, 1]})
    assert_allclose(np.exp(found.log_likelihood), [0, 0, 3 / 17])
    assert found.failed_plans == {Status.INVALID_INPUT: 1} and found.mode == {"psi": 1}


def test_a_million_hypotheses_need_little_more_memory_than_their_results():
    data, model = (
        logit.draw(0, each=50),
        logit.model(a=Param(-3, 3), b=Param(-3, 3, prior=stats.norm(0, 0.5))),
    )
    tracemalloc.start()
    found = dsirl.posterior(model, data, grid=1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found.probabilities) == 10**6 and peak < 120e6  # a number for each row would be 400 MB

    a, b = (it[::997, None] for it in found.hypotheses.values())
    expected = softmax(logit.rows(data, a, b).sum(axis=1) - 2 * b[:, 0] ** 2)
    assert_allclose(found.probabilities[::997] / found.probabilities[::997].sum(), expected, atol=1e-12)


@pytest.mark.slow
def test_blackjax_samples_the_posterior_that_a_grid_gives():
    mdp = dsirl.MDP.from_successors([[0, 1], [0, 1]])
    model = Model(
        mdp,
        lambda p: agents.Soft(p["prize"] * np.array([0, 1.0]), p["discount"]),
        {"prize": Param(0.01, 9, log=True, prior=stats.gamma(2)), "discount": Param(0, 0.9)},
    )
    data = dsirl.simulate(*model.build({"prize": 1.5, "discount": 0.6}), episodes=4, max_steps=10)
    density = dsirl.log_density(model, data)

    nuts = blackjax.nuts(density, step_size=0.3, inverse_mass_matrix=np.ones(2, np.float32))

    def step(state, key):
        state, _ = nuts.step(key, state)
        return state, state.position

    start = jax.jit(nuts.init)(density.position())
    _, positions = jax.lax.scan(step, start, jax.random.split(jax.random.key(0), 4000))
    exact = dsirl.posterior(model, data, grid={"prize": np.linspace(0.01, 9, 400), "discount": 100})
    for name, draws in density.params(positions).items():
        values, chances = exact.marginals()[name]
        assert (
            abs(
                np.interp(np.quantile(draws, [0.1, 0.5, 0.9]), values, chances.cumsum()) - [0.1, 0.5, 0.9]
            ).max()
            < 0.05
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either"),
        ({"grid": 3}, "no bounds"),
        ({"grid": 10**6}, "the limit is"),
        ({"grid": {"a": [1]}}, "exactly"),
        ({"hypotheses": {"a": [1, 2], "b": [1]}}, "lengths differ"),
        ({"hypotheses": {"a": [np.nan], "b": [1]}}, "finite"),
        ({"hypotheses": {"a": [1], "b": [1]}, "prior": [-1]}, "negative"),
    ],
)
def test_bad_hypotheses(options, message):
    with pytest.raises(ValueError, match=message):
        dsirl.posterior(logit.model(), logit.draw(0), **options)
