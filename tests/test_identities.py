"""Agents that must agree with one another."""

import itertools

import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import dsirl
from dsirl import agents, biases

world = oracles.random_world(0)
mdp = world.mdp()
random = np.random.default_rng(0)
REWARD, OTHER = random.normal(size=(12, 3, 12)), random.normal(size=(12, 3))
NUMBERS = {
    "reward1": OTHER,
    "reward2": REWARD,
    "discount1": 0.6,
    "discount2": 0.9,
    "psi": 2.0,
    "temperature": 0.5,
}


def assert_alike(one, other, dynamics=mdp, scale=1):
    one, other = dsirl.solve(dynamics, one), dsirl.solve(dynamics, other)
    assert_allclose(one.q, scale * other.q, atol=1e-11)
    assert_allclose(one.policy, other.policy, atol=1e-10)


@pytest.mark.parametrize(
    ("bias", "discount"),
    [
        (biases.IllusionOfControl(1), 0.9),
        (biases.Optimism(0), 0.9),
        (biases.Myopic(1000), 0.9),
        (biases.Extremal(0), 0),
    ],
    ids=lambda it: type(it).__name__,
)
def test_a_bias_at_its_neutral_value_is_rational(bias, discount):
    assert_alike(agents.Rational(REWARD, 0.9, biases=[bias]), agents.Rational(REWARD, discount))


@pytest.mark.slow
def test_hyperbolic_at_0_is_rational_at_discount_1_and_must_end_likewise():
    hyperbolic = agents.Rational(-abs(REWARD), 0.5, biases=[biases.Hyperbolic(0)])
    assert_alike(hyperbolic, agents.Rational(-abs(REWARD), 1))
    with pytest.raises(dsirl.PlanningError, match="unbounded"):
        dsirl.solve(
            dsirl.MDP.from_successors([[0, 1], [1, 1]], terminal=[0, 1]), hyperbolic.replace(reward=[1, 0])
        )


def test_prospect_is_the_plain_agent_on_the_transformed_reward():
    felt = np.where(REWARD > 0, 1, -2) * np.log1p(abs(REWARD))
    assert_alike(agents.Soft(REWARD, 0.9, biases=[biases.Prospect(2)]), agents.Soft(felt, 0.9))


@pytest.mark.parametrize("kind", [agents.Soft, agents.Boltzmann])
def test_without_noise_all_single_systems_are_rational(kind):
    assert_alike(kind(REWARD, 0.9, temperature=0), agents.Rational(REWARD, 0.9))


@pytest.mark.parametrize("kind", [agents.Naive, agents.Sophisticated])
@pytest.mark.parametrize("noise", [False, True])
def test_a_dual_system_agent_and_what_data_cannot_tell(kind, noise):
    agent = kind(**NUMBERS, anticipates_noise=noise)
    alone = agents.Boltzmann if noise else agents.Rational
    assert_alike(agent.replace(psi=0), alone(REWARD, 0.9, temperature=0.5))
    assert_alike(agent, agent.replace(psi=0.5, reward1=4 * OTHER))
    assert_alike(agent.replace(reward1=3 * OTHER, reward2=3 * REWARD, temperature=1.5), agent, scale=3)
    if kind is agents.Sophisticated:
        assert_alike(agent.replace(discount1=0.9), alone(REWARD + 2 * OTHER[..., None], 0.9, temperature=0.5))


def test_naive_with_noise_is_boltzmann_twice():
    first = dsirl.solve(mdp, agents.Boltzmann(np.repeat(2 * OTHER[..., None], 12, 2), 0.6, temperature=0.5))
    cost = np.where(world.allowed, first.value[:, None] - first.q, 0)[..., None]
    assert_alike(
        agents.Naive(**NUMBERS, anticipates_noise=True), agents.Boltzmann(REWARD - cost, 0.9, temperature=0.5)
    )


@pytest.mark.parametrize("temperature", [0.01, 0.001, 0])
def test_anticipating_a_little_noise_leaves_the_donut_grid_as_it_was(temperature):
    grid = dsirl.envs.DonutGrid(temperature=temperature)
    following = grid.mdp.to_sparse().argmax(axis=1).reshape(100, 4)
    for agent, donut_starts in (grid.naive(), 20), (grid.sophisticated(), 8):
        best = dsirl.solve(grid.mdp, agent.replace(anticipates_noise=True)).policy.argmax(axis=1)
        states = np.flatnonzero(~grid.mdp.terminal)
        for _ in range(100):
            states = np.where(grid.mdp.terminal[states], states, following[states, best[states]])
        assert (states == grid.donut).sum() == donut_starts


def test_quasi_hyperbolic_from_naive_to_sophisticated():
    agent = agents.QuasiHyperbolic(REWARD, 0.9, 0.4, believed_bias=0.4, temperature=0.5)
    as_two = {"reward1": REWARD, "discount1": 0, "psi": 0.6 / 0.4, "temperature": 0.5 / 0.4}
    assert_alike(agent, agents.Sophisticated(**NUMBERS | as_two), scale=0.4)
    assert_alike(agent, agent.replace(believed_bias=None))
    assert_alike(
        agent.replace(present_bias=1, believed_bias=1), agents.Rational(REWARD, 0.9, temperature=0.5)
    )

    rational = dsirl.solve(mdp, agents.Rational(REWARD, 0.9)).value
    naive = dsirl.solve(mdp, agent.replace(believed_bias=1))
    assert_allclose(
        naive.q[world.allowed], oracles.q_of(world, REWARD, 0.4 * 0.9, rational, None)[world.allowed]
    )


def test_committed_is_the_optimum_and_so_never_worse_than_sophisticated():
    gains = []
    for seed in range(20):
        short = dsirl.envs.random_mdp(2, 2, seed=seed).with_horizon(4)
        rewards = np.random.default_rng(seed).normal(size=(2, 2, 2))
        numbers = {
            "reward1": rewards[0],
            "reward2": rewards[1],
            "discount1": 0.3,
            "discount2": 0.95,
            "psi": 4,
        }
        transitions = oracles.World.of(short).transitions

        def worth(policy, transitions=transitions, rewards=rewards):
            first = second = np.zeros(2)
            for odds in policy[::-1]:
                first = (odds * (rewards[0] + 0.3 * transitions @ first)).sum(axis=1)
                second = (odds * (rewards[1] + 0.95 * transitions @ second)).sum(axis=1)
            return second + 4 * first

        best = np.max(
            [worth(np.eye(2)[np.reshape(it, (4, 2))]) for it in itertools.product((0, 1), repeat=8)], axis=0
        )
        committed = dsirl.solve(short, agents.Committed(**numbers))
        assert_allclose([committed.value[0], worth(committed.policy)], [best, best])
        assert_allclose(committed.value2[0] + 4 * committed.value1[0], best)
        gains.append(best - dsirl.solve(short, agents.Sophisticated(**numbers)).value[0])
    assert np.min(gains) > -1e-12 and np.max(gains) > 0.01


def test_myopic_always_plans_like_the_start_of_a_horizon():
    myopic = dsirl.solve(mdp, agents.Rational(REWARD, 0.9, biases=[biases.Myopic(5)]))
    assert myopic.policy.shape == (12, 3)
    assert_allclose(myopic.q, dsirl.solve(mdp.with_horizon(5), agents.Rational(REWARD, 0.9)).q[0])
