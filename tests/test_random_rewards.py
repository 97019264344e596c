"""Transitions with several possible rewards, against value iteration on an unmerged table of outcomes."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dsirl
from dsirl import OnTransition, biases
from dsirl.agents import Rational
from dsirl.envs import from_gymnasium
from dsirl.mdp.rewards import realised

DISCOUNT = 0.6
SHAPE = STATE_COUNT, ACTION_COUNT, OUTCOME_COUNT = 3, 2, 7
RNG = np.random.default_rng(0)
PROBS, REWARDS = RNG.dirichlet(np.ones(OUTCOME_COUNT), SHAPE[:2]), RNG.normal(1, 2, SHAPE)
NEXT_STATES = RNG.integers(STATE_COUNT, size=SHAPE)
TERMINATED = np.broadcast_to(np.arange(OUTCOME_COUNT) < 3, SHAPE)


def import_table(rewards=REWARDS):
    columns = PROBS, NEXT_STATES, rewards, TERMINATED
    table = [
        [
            list(zip(*(column[state, action] for column in columns), strict=True))
            for action in range(ACTION_COUNT)
        ]
        for state in range(STATE_COUNT)
    ]
    return from_gymnasium(SimpleNamespace(P=table, initial_state_distrib=np.ones(STATE_COUNT) / STATE_COUNT))


def compute_oracle_q(rewards=REWARDS, *, n=1, c=None, alpha=None, k=None, omega=0, sweep_count=100):
    successors = NEXT_STATES + STATE_COUNT * TERMINATED
    successor_probs = (PROBS[..., None, :] * (successors[..., None] == successors[..., None, :])).sum(axis=-1)
    beliefs = PROBS * successor_probs ** (n - 1)
    if c is not None:
        rewards = np.where(rewards > 0, 1, -c) * np.log1p(abs(rewards))
    q = np.zeros(SHAPE[:2])
    for _ in range(sweep_count):
        next_values = q.max(axis=1)[NEXT_STATES] * ~TERMINATED
        if alpha is not None:
            outcomes = np.maximum(rewards, (1 - alpha) * rewards + alpha * next_values)
        elif k is not None:
            outcomes = (rewards + next_values) / (1 + k * next_values)
        else:
            outcomes = rewards + DISCOUNT * next_values
        q = np.average(outcomes, axis=-1, weights=beliefs * np.exp(omega * outcomes))
    return q


@pytest.mark.parametrize(
    ("bias", "options"),
    [
        (biases.Prospect(2.0), {"c": 2.0}),
        (biases.IllusionOfControl(2.5), {"n": 2.5}),
        (biases.Extremal(0.7), {"alpha": 0.7}),
        (biases.Hyperbolic(0.05), {"k": 0.05}),
    ],
    ids=["Prospect", "IllusionOfControl", "Extremal", "Hyperbolic"],
)
def test_imported_plan_matches_the_unmerged_outcomes(bias, options):
    mdp, reward = import_table()
    plan = dsirl.solve(mdp, Rational(reward, DISCOUNT, biases=[bias]))
    assert_allclose(plan.q[:STATE_COUNT], compute_oracle_q(**options), rtol=1e-10)


def test_optimistic_batch_matches_the_unmerged_outcomes():
    mdp, reward = import_table()
    omegas = [-0.3, 0.0, 0.4]
    plans = dsirl.solve_batch(
        mdp, lambda omega: Rational(reward, DISCOUNT, biases=[biases.Optimism(omega)]), omegas
    )
    assert_allclose(plans.q[:, :STATE_COUNT], [compute_oracle_q(omega=omega) for omega in omegas], rtol=1e-10)


@pytest.mark.slow
def test_derivative_in_the_rewards_matches_finite_differences(float64):
    mdp, reward = import_table()

    def compute_q(scale):
        agent = Rational(
            reward.replace(reward=scale * reward.reward), DISCOUNT, biases=[biases.Optimism(0.4)]
        )
        return dsirl.plan(mdp.with_horizon(3), agent).q[0, 0, 0]

    low, high = (compute_oracle_q(scale * REWARDS, omega=0.4, sweep_count=3) for scale in (0.99999, 1.00001))
    assert jax.grad(compute_q)(1.0) == pytest.approx((high - low)[0, 0] / 2e-5, rel=1e-7)


def test_tax_under_a_nonlinear_bias_applies_to_each_next_state():
    mdp = dsirl.MDP(np.full((3, 1, 3), [0, 0.5, 0.5]), terminal=[False, True, True], horizon=1)
    agent = Rational(np.full((3, 1), 10.0), 0.9, biases=[biases.Prospect(2.0)])
    plan = dsirl.solve(*dsirl.changes.Tax([2], 20.0)(mdp, agent))
    assert plan.value[0, 0] == pytest.approx(-np.log(11) / 2)


def test_gamble_with_one_next_state_has_its_prospect_value():
    table = [[[(0.5, 1, 10.0, True), (0.5, 1, -10.0, True)]], [[(1.0, 1, 0.0, True)]]]
    mdp, reward = from_gymnasium(SimpleNamespace(P=table, initial_state_distrib=[1, 0]))
    plan = dsirl.solve(mdp.with_horizon(1), Rational(reward, 0.9, biases=[biases.Prospect(2.0)]))
    assert plan.value[0, 0] == pytest.approx(-np.log(11) / 2)


def test_observed_step_pays_its_mean_reward_at_that_time():
    mdp = dsirl.MDP(np.full((2, 1, 2), 0.5), horizon=2)
    amounts = [[8, 1, 4, 3, 9], [80, 10, 40, 30, 90]]
    reward = OnTransition([1, 0, 1, 0, 1], [0] * 5, [1, 0, 1, 1, 1], amounts, probs=[1, 7, 2, 7, 1])
    times, states, next_states = np.array([(0, 1, 1), (1, 1, 1), (0, 0, 1), (0, 1, 0), (1, 1, -1)]).T
    actual = jax.jit(realised)(reward, mdp, times, states, 0 * states, next_states)
    assert_allclose(actual, [6.25, 62.5, 3, 0, 31.25], rtol=1e-6)


@pytest.mark.parametrize(
    ("probs", "message"),
    [
        (None, "next state 1 twice.*`probs`"),
        ([1.0], r"probs of shape \(1,\).*\(2,\)"),
        ([1, 0], r"probs\[1\] = 0"),
        ([np.nan, 1], r"probs\[0\] = nan"),
    ],
)
def test_invalid_reward_probabilities_are_rejected(probs, message):
    with pytest.raises(ValueError, match=message):
        OnTransition([0, 0], [0, 0], [1, 1], [1.0, 2.0], probs=probs)
