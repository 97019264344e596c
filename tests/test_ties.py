"""Ties between actions, and plans beside very large penalties."""

import jax
import numpy as np
import pytest
from cases import CASES
from numpy.testing import assert_allclose, assert_array_equal

import dsirl
from dsirl import Status, agents

NUM_STATES = 30
PRECISIONS = {"float32": (False, 1e5, 3e-3), "float64": (True, 1e20, 1e-7)}  # x64, penalty, tolerance


def test_large_penalty_does_not_tie_the_other_actions():
    grid = dsirl.envs.Gridworld("G...S\nXXXXX", terminal="GX")

    def compute_start_value(goal):
        reward = goal * grid.reward({"G": 1.0}) + grid.reward({"X": -1e5})
        plan = dsirl.plan(grid.mdp, agents.Rational(dsirl.OnArrival(reward), 0.95))
        return plan.value[grid.state(0, 4)], plan.policy[grid.state(0, 4)]

    with jax.enable_x64(False):
        gradient, policy = jax.grad(compute_start_value, has_aux=True)(1.0)
    assert_array_equal(policy, [0, 0, 1, 0])
    assert gradient == pytest.approx(0.95**3, rel=1e-5)


def test_large_penalty_does_not_change_the_value():
    mdp = dsirl.MDP.from_successors(np.zeros((1, 3), int))
    plan = dsirl.solve(mdp, agents.QuasiHyperbolic(np.array([[1.0, 0.0, -1e20]]), 0.9, 0.7))
    assert plan.value[0] == pytest.approx(10)


def test_actions_tie_when_their_terms_cancel():
    # Potential-based rewards make all actions equal, even where the potential, and so q, is about 0.
    rng = np.random.default_rng(0)
    next_states, potential = rng.integers(1000, size=(1000, 3)), rng.normal(size=1000)
    potential[::10] *= 1e-6
    reward = 0.7 * potential[next_states] - potential[:, None]
    plan = dsirl.solve(dsirl.MDP.from_successors(next_states), agents.Rational(reward, 0.7))
    has_cancellation = (abs(potential) < 1e-5) & (abs(potential[next_states]) > 0.5).all(axis=1)
    assert has_cancellation.sum() > 5
    assert_allclose(plan.policy[has_cancellation], 1 / 3)


def build_problem(seed, penalty, leads_to_trap):
    """Return an MDP and two rewards. The last action is hopeless, or at `penalty` 0, forbidden."""
    rng = np.random.default_rng(seed)
    shape, trap = (NUM_STATES + 1, 4), NUM_STATES
    next_states, probs = rng.integers(NUM_STATES, size=(*shape, 2)), rng.dirichlet([1, 1], size=shape)
    rewards, allowed = rng.normal(size=(2, *shape)), np.ones(shape, bool)
    next_states[trap], rewards[:, trap], allowed[:trap, 3] = trap, 0, penalty > 0
    if leads_to_trap:
        next_states[:trap, 3], rewards[:, trap] = trap, -penalty
    else:
        rewards[:, :trap, 3] = -penalty
    return dsirl.MDP.from_successors(next_states, probs, allowed=allowed), rewards


def list_cases():
    default = {("Rational", "float32"), ("Naive", "float32")}
    names = ["Rational", "Soft", "Boltzmann", "Naive", "Sophisticated", "QuasiHyperbolic", "Optimism"]
    return [
        pytest.param(name, precision, marks=() if (name, precision) in default else pytest.mark.slow)
        for name in names
        for precision in PRECISIONS
    ]


@pytest.mark.parametrize(("name", "precision"), list_cases())
def test_hopeless_action_changes_no_plan(name, precision):
    uses_x64, penalty, tolerance = PRECISIONS[precision]

    @jax.jit
    def plan_case(mdp, rewards, factors):
        return dsirl.plan(mdp, CASES[name](*rewards, factors))

    def compare_plans(seed, temperature, leads_to_trap):
        factors = np.array([1.03, temperature, 2, 1])
        expected, actual = (
            jax.device_get(plan_case(*build_problem(seed, size, leads_to_trap), factors))
            for size in (0, penalty)
        )
        assert expected.converged
        if leads_to_trap and actual.status == Status.PRECISION:
            # A cycle below the rounding of the trap's value cannot be traced, and must not pass for a plan.
            assert name in ("Sophisticated", "QuasiHyperbolic")
            return False
        assert_allclose(actual.policy[:NUM_STATES], expected.policy[:NUM_STATES], atol=tolerance)
        assert_allclose(actual.value[:NUM_STATES], expected.value[:NUM_STATES], atol=tolerance)
        return True

    with jax.enable_x64(uses_x64):
        for temperature in 0.0, 1.0:
            assert all(compare_plans(seed, temperature, False) for seed in range(12))
            assert sum(compare_plans(seed, temperature, True) for seed in range(12)) >= 6
