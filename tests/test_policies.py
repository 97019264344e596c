"""Policy evaluation and occupancy, against linear algebra."""

import jax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import dsirl
from dsirl import agents

world = oracles.random_world(6)
mdp = world.mdp()
REWARD, TASTE = np.random.default_rng(6).normal(size=(2, 12, 3))
POLICY = oracles.choose(world, TASTE, 1)
CHAIN = np.einsum("sa,san->sn", POLICY, world.transitions) * ~world.terminal[:, None]

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("storage", ["dense", "sparse", "entries"])
def test_rollouts_visit_and_choose_as_the_policy_does(storage):
    transitions = world.transitions.copy()
    if storage == "entries":  # one long row among short ones
        transitions = np.eye(12)[transitions.argmax(axis=2)]
        transitions[0, world.allowed[0].argmax()] = 1 / 12
    masks = {"terminal": world.terminal, "allowed": world.allowed}
    own = dsirl.MDP(transitions, **masks, storage=storage.replace("entries", "sparse"))
    keys = jax.random.split(jax.random.key(0), 40_000)
    walks = jax.device_get(jax.vmap(lambda key: dsirl.rollout(own, POLICY, key, steps=3))(keys))

    flow = own.initial
    for states, actions, running in zip(*(it.T for it in walks), strict=True):
        expected = (flow * ~world.terminal)[:, None] * POLICY
        seen = np.bincount(3 * states + actions, running, 36).reshape(12, 3) / len(keys)
        assert (abs(seen - expected) <= 4.5 * np.sqrt(expected / len(keys))).all()
        flow = np.einsum("sa,san->n", expected, transitions)


def test_a_rollout_of_a_failed_plan_makes_no_choices():
    walks = jax.vmap(lambda policy: dsirl.rollout(mdp, policy, jax.random.key(0), steps=3))(
        np.stack([POLICY, np.nan * POLICY])
    )
    assert walks.running[0, 0] and not walks.running[1].any()
    with pytest.raises(ValueError, match="beyond the horizon"):
        dsirl.rollout(mdp.with_horizon(2), POLICY, jax.random.key(0), steps=3)


@pytest.mark.parametrize("discount", [0.9, 1])
def test_values_and_occupancy(discount):
    visits = np.linalg.inv(np.eye(12) - discount * CHAIN)
    plan = dsirl.evaluate(mdp, POLICY, REWARD, discount)
    assert abs(plan.value - visits @ ((POLICY * REWARD).sum(axis=1) * ~world.terminal)).max() <= min(
        plan.error, 1e-11
    )
    assert_allclose(dsirl.occupancy(mdp, POLICY, discount), mdp.initial @ visits, rtol=1e-11)


def test_with_a_horizon_and_a_policy_for_each_time():
    short = mdp.with_horizon(4)
    best = dsirl.solve(short, agents.Rational(REWARD, 0.9))
    assert_allclose(dsirl.solve(short, agents.Following(best.policy, REWARD, 0.9)).q, best.q)
    paid = (best.policy * REWARD).sum(axis=2) * ~world.terminal
    assert_allclose((dsirl.occupancy(short, best.policy, 0.9) * paid).sum(), mdp.initial @ best.value[0])


def test_a_policy_that_never_ends_has_no_occupancy_at_discount_1():
    assert np.isnan(dsirl.occupancy(dsirl.MDP.from_successors([[1], [0]]), np.ones((2, 1)), 1)).all()


def test_the_long_run_restarts_after_each_episode():
    visits = mdp.initial @ np.linalg.inv(np.eye(12) - CHAIN)
    assert_allclose(dsirl.stationary(mdp, POLICY), visits / visits.sum(), rtol=1e-11)


def test_the_long_run_of_a_slow_chain_has_forward_derivatives():
    bus = dsirl.envs.BusEngine(states=20)

    def worn(cost):
        policy = jax.nn.softmax(jax.numpy.outer(0.2 * np.arange(20) - cost, np.array([0, 1.0])))
        return dsirl.stationary(bus.mdp, policy)[11:].sum()

    at = jax.jit(lambda cost: jax.jvp(worn, (cost,), (1.0,)))
    for cost in np.linspace(2, 7, 21):
        assert_allclose(at(cost)[1], (at(cost + 1e-4)[0] - at(cost - 1e-4)[0]) / 2e-4, rtol=1e-5)


def test_the_long_run_of_a_periodic_chain_with_two_classes_and_its_derivatives():
    # State 0 chooses for good between the loop of 1 and 2, and state 3.
    fork = dsirl.MDP.from_successors([[1, 3], [2, 1], [1, 1], [3, 3]], initial=[1, 0, 0, 0])

    def shares(p):
        return dsirl.stationary(fork, p * np.array([1.0, -1]) + np.array([[0, 1.0]] * 4))

    def exact(p):
        return jax.numpy.array([0, p / (1 + p), p * p / (1 + p), 1 - p])

    def with_derivatives(function):
        return jax.jit(lambda p: (function(p), *jax.jvp(jax.jacrev(function), (p,), (1.0,))))

    found, expected = with_derivatives(shares), with_derivatives(exact)
    assert_allclose(found(0.3), expected(0.3), atol=1e-11)
    assert_allclose(found(1.0)[0], [0, 0.5, 0.5, 0], atol=1e-12)


def test_the_gradient_of_occupancy():
    def visits(boldness):
        policy = jax.nn.softmax(boldness * TASTE, where=world.allowed)
        return dsirl.occupancy(mdp, policy, 0.9) @ REWARD[:, 0]

    both = jax.jit(jax.value_and_grad(visits))
    assert_allclose(both(1.0)[1], (both(1 + 1e-6)[0] - both(1 - 1e-6)[0]) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: dsirl.evaluate(mdp, POLICY.argmax(axis=1), REWARD, 0.9), r"policy has shape \(12,\)"),
        (lambda: dsirl.evaluate(mdp, np.full((12, 3), 1 / 3), REWARD, 0.9), "0 for those that are forbidden"),
        (lambda: dsirl.occupancy(mdp, 2 * POLICY, 0.9), r"policy\[\d+\] is not a distribution"),
        (lambda: dsirl.occupancy(mdp, np.nan * POLICY, 0.9), "NaN.*converged"),
        (lambda: dsirl.stationary(mdp.with_horizon(3), POLICY), "no long run"),
    ],
)
def test_bad_policies(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
