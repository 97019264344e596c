"""Agreement with independent solvers on seeded random MDPs."""

import jax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import KINDS, make_agent, random_world
from quantecon.markov import DiscreteDP
from scipy import sparse

import dsirl
from dsirl import agents
from dsirl.planning.pure import sketch


def assert_matches(mdp, world, agent):
    oracles.assert_matches(dsirl.solve(mdp, agent), oracles.solve(world, agent), atol=1e-11)


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_agents_match_numpy(kind):
    compared = 0
    for seed in range(20):
        world = random_world(seed)
        agent = make_agent(kind, *np.random.default_rng(seed).normal(size=(2, 12, 3)), temperature=0)
        if oracles.solve(world, agent) is not None:
            assert_matches(world.mdp(), world, agent)
            compared += 1
    assert compared >= 15


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("form", ["state", "arrival"])
def test_every_form_of_reward(form, storage):
    world, random = random_world(0), np.random.default_rng(0)
    rewards = random.normal(size=(2, 12))
    rewards = map(dsirl.OnArrival, rewards) if form == "arrival" else rewards
    assert_matches(world.mdp(storage=storage), world, make_agent("Naive", *rewards))


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_a_sparse_matrix_of_rewards_equals_the_full_tensor(storage):
    world, reward = random_world(0), np.random.default_rng(0).normal(size=(12, 3, 12)).clip(0)
    agent = agents.Soft(sparse.csr_matrix(reward.reshape(36, 12)), 0.9, biases=[dsirl.biases.Optimism(1)])
    oracles.assert_matches(
        dsirl.solve(world.mdp(storage=storage), agent), oracles.solve(world, agent.replace(reward=reward))
    )


def test_rewards_on_the_transitions_of_a_large_mdp_and_their_gradient(float64):
    # The full tensor would take 240 GB, and its size overflows 32 bits.
    mdp = dsirl.envs.random_mdp(100_000, 3)
    states, actions, next_states = mdp.edges()
    height = np.random.default_rng(0).normal(size=100_000)
    order = np.random.default_rng(1).permutation(len(states))

    def values(scale):
        climb = scale * (0.5 * height[next_states] - height[states])
        reward = dsirl.OnTransition(states[order], actions[order], next_states[order], climb[order])
        return dsirl.plan(mdp, agents.Rational(reward, 0.5)).value

    # A reward that is the change of a potential adds up to minus the first potential, whatever is chosen.
    assert_allclose(jax.jvp(values, (2.0,), (1.0,)), [-2 * height, -height], atol=1e-12)


@pytest.mark.parametrize("kind", ["Soft", "Sophisticated"])
def test_many_actions_and_long_successor_lists(kind):
    world = random_world(1, states=20, actions=11, successors=10)
    agent = make_agent(kind, *np.random.default_rng(1).normal(size=(2, 20, 11)))
    assert_matches(world.mdp(storage="sparse"), world, agent)


def test_a_few_long_rows_among_short_ones():
    world = random_world(2, states=60, successors=2)
    world.transitions[:3, 0] = 1 / 60
    mdp = dsirl.MDP(
        sparse.csr_matrix(world.transitions.reshape(-1, 60)), terminal=world.terminal, allowed=world.allowed
    )
    assert mdp.transitions.probs.size <= np.count_nonzero(world.transitions)
    assert_matches(mdp, world, make_agent("Soft", np.random.default_rng(2).normal(size=(60, 3, 60)), None))


def policy_iteration(mdp, reward, discount):
    states, actions = np.divmod(np.arange(reward.size), mdp.n_actions)
    return DiscreteDP(reward.ravel(), mdp.to_sparse(), discount, states, actions).solve("pi", max_iter=10_000)


@pytest.mark.optimised
@pytest.mark.parametrize("successors", [1, 3, 40], ids=["deterministic", "sparse", "dense"])
@pytest.mark.parametrize("discount", [0.0, 0.5, 0.95, 0.9999])
def test_rational_matches_quantecon_within_its_stated_error(discount, successors):
    for seed in range(5):
        mdp = dsirl.envs.random_mdp(40, 4, successors=successors, seed=seed)
        reward = np.random.default_rng(seed).normal(size=(40, 4))
        exact = policy_iteration(mdp, reward, discount)
        plan = dsirl.solve(mdp, agents.Rational(reward, discount))
        assert abs(plan.value - exact.v).max() <= plan.error <= 1e-10 * abs(exact.v).max()
        assert (plan.policy.argmax(axis=1) == exact.sigma).all()


@pytest.mark.parametrize("discount", [0.95, 0.9999])
def test_the_error_is_honest_in_float32_and_at_a_loose_tolerance(discount):
    mdp = dsirl.envs.Gridworld("\n".join(["." * 8] * 8), slip=0.2).mdp
    for seed in range(5):
        reward = np.random.default_rng(seed).normal(size=(64, 4))
        exact = policy_iteration(mdp, reward, discount).v
        single = dsirl.plan(mdp, agents.Rational(reward, discount))
        assert single.value.dtype == np.float32
        assert abs(np.asarray(single.value) - exact).max() <= single.error < np.inf
        loose = dsirl.solve(mdp, agents.Rational(reward, discount), tol=0.01)
        assert abs(loose.value - exact).max() <= loose.error <= 0.01


@pytest.mark.optimised
def test_a_large_patient_problem_that_is_too_big_for_newton_steps():
    mdp = dsirl.envs.Gridworld("\n".join(["." * 50] * 50), slip=0.2).mdp
    reward = np.random.default_rng(0).normal(size=(2500, 4))
    plan = dsirl.solve(mdp, agents.Rational(reward, 0.9999), tol=1e-5)
    assert abs(plan.value - policy_iteration(mdp, reward, 0.9999).v).max() <= plan.error <= 1e-5


@pytest.mark.parametrize("period", [2, 7])
def test_rounding_does_not_keep_a_periodic_chain_from_converging(period):
    mdp = dsirl.MDP.from_successors(np.roll(np.arange(period), -1)[:, None])
    reward = np.random.default_rng(0).normal(size=period)
    exact = np.linalg.solve(np.eye(period) - 0.99 * mdp.to_sparse().toarray(), reward)
    for kind in "Rational", "Sophisticated":
        plan = sketch(mdp, make_agent(kind, reward, reward, discount=0.99, psi=0.0))
        assert_allclose(plan.value, exact, rtol=1e-3)
