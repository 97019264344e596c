"""`plan` under jit, vmap and differentiation, and `solve_batch`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_agent, random_world

import dsirl
from dsirl import Status, agents
from dsirl.solvers import devices

world = random_world(3)
mdp = world.mdp()
REWARDS = np.random.default_rng(0).normal(size=(16, 2, 12, 3))


def central_differences(function, point, step=1e-6):
    return np.array(
        [(function(point + move) - function(point - move)) / (2 * step) for move in step * np.eye(len(point))]
    )


def test_a_batch_equals_its_members_and_a_bad_member_harms_no_other():
    rewards = REWARDS.copy()
    rewards[5, 0, 0, 0] = np.nan
    batch = dsirl.solve_batch(mdp, lambda both: make_agent("Naive", *both), rewards)
    assert batch.status[5] == Status.INVALID_INPUT
    assert "the first is 5" in batch.explain()
    assert batch.converged.sum() == 15
    assert np.isnan(batch.policy[~batch.converged]).all() and np.isnan(batch.value[~batch.converged]).all()
    for member in np.flatnonzero(batch.converged):
        assert_allclose(
            batch.q[member], dsirl.solve(mdp, make_agent("Naive", *rewards[member])).q, atol=1e-12
        )


def test_chunks_change_nothing(monkeypatch):
    def solve_all():
        params = {"reward": np.random.default_rng(1).normal(size=(35, 12)), "scale": np.arange(35)}
        return dsirl.solve_batch(mdp, lambda p: agents.Soft(p["scale"] * p["reward"], 0.9), params)

    whole = solve_all()
    monkeypatch.setattr(devices, "CHUNK_CELLS", {"cpu": 1, "accelerator": 1})
    assert_allclose(solve_all().q, whole.q, rtol=1e-12)


def test_nested_vmaps_over_mdps_and_agents(float64):
    mdps = [dsirl.envs.random_mdp(12, 3, terminals=seed, seed=seed) for seed in range(2)]
    population = agents.Soft(REWARDS[:3, 0], np.array([0.3, 0.9, 0.999]), temperature=np.array([0, 0.5, 2]))
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *mdps)
    plans = jax.vmap(jax.vmap(dsirl.plan, (None, 0)), (0, None))(stacked, population)
    for task, member in np.ndindex(2, 3):
        alone = dsirl.solve(mdps[task], jax.tree.map(lambda leaf, at=member: leaf[at], population))
        assert_allclose(plans.q[task, member], alone.q, rtol=1e-10)
        assert_allclose(plans.policy[task, member], alone.policy, atol=1e-9)


def test_a_users_vmap_sweeps_with_the_population_last():
    program = str(
        jax.make_jaxpr(jax.vmap(lambda r: dsirl.plan(mdp, agents.Rational(r, 0.9))))(np.ones((77, 12)))
    )
    carried = [line for line in program.splitlines() if "= while[" in line]
    assert any("f32[12,77]" in line for line in carried)
    assert not any("[77,12" in line for line in carried)


def test_a_second_call_does_not_trace_again():
    traces = []

    class Counting(agents.Rational):
        def backup(self):
            traces.append(1)
            return super().backup()

    def call(reward, discount):
        dsirl.solve(mdp, Counting(reward, discount))
        dsirl.solve_batch(mdp, lambda scale: Counting(scale * reward, discount), np.ones(3))

    call(REWARDS[0, 0], 0.9)
    first = len(traces)
    call(REWARDS[1, 0], 0.8)
    assert len(traces) == first > 0


def test_the_hessian_of_a_biased_agent_in_a_traced_dense_tensor(float64):
    def loss(x):
        odds = world.transitions + x[0]
        dense = dsirl.MDP(odds / odds.sum(axis=2, keepdims=True), terminal=world.terminal)
        agent = agents.Soft(x[1] * REWARDS[0, 0], 0.9, biases=[dsirl.biases.Extremal(x[2])])
        return (dsirl.plan(dense, agent).log_policy * REWARDS[1, 0]).sum()

    every = jax.jit(lambda x: (loss(x), jax.jacfwd(loss)(x), jax.hessian(loss)(x)))
    _, gradient, hessian = every(point := np.array([0.01, 1.0, 0.7]))
    assert_allclose(gradient, central_differences(lambda x: every(x)[0], point), rtol=1e-6)
    assert_allclose(hessian, central_differences(lambda x: every(x)[1], point), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("biases", [(), [dsirl.biases.Myopic(50_000)]], ids=["endless", "myopic"])
def test_a_gradient_stores_no_array_for_each_sweep(biases):
    large = dsirl.envs.random_mdp(5000, 2)
    gradient = jax.grad(lambda r: dsirl.plan(large, agents.Rational(r, 0.9999, biases=biases)).value[0])
    memory = jax.jit(gradient).lower(np.ones(5000)).compile().memory_analysis().temp_size_in_bytes
    assert memory < 500 * np.ones(5000, np.float32).nbytes


def test_gradients_in_the_transitions_at_a_discount_of_0_9999(float64):
    following = np.minimum(np.stack([np.arange(30), np.zeros(30, int)], axis=1)[..., None] + np.arange(2), 29)
    reward = np.stack([-0.02 * np.arange(30), np.full(30, -8)], axis=1)

    def loss(x):
        wear = dsirl.MDP.from_successors(
            following, jnp.broadcast_to(jnp.array([1 - x[0], x[0]]), following.shape)
        )
        return dsirl.plan(wear, agents.Soft(x[1] * reward, 0.9999)).log_policy[:, 1].sum()

    both, point = jax.jit(jax.value_and_grad(loss)), np.array([0.6, 1.0])
    assert_allclose(both(point)[1], central_differences(lambda x: both(x)[0], point, 1e-4), rtol=1e-5)


def test_the_derivative_at_a_tie_is_that_of_the_even_split():
    fork = dsirl.MDP.from_successors([[1, 1, 1], [1, 1, 1]], terminal=[False, True])
    gradient = jax.grad(lambda r: dsirl.plan(fork, agents.Rational(r, 0.9)).value[0])(jnp.zeros((2, 3)))
    assert_allclose(gradient, [[1 / 3] * 3, [0] * 3], rtol=1e-6)


def test_wrong_traced_numbers_are_flagged():
    @jax.jit
    def status(transitions, discount):
        return dsirl.plan(dsirl.MDP(transitions), agents.Rational(np.ones(12), discount)).status

    assert status(world.transitions, 0.9) == Status.CONVERGED
    assert status(0.9 * world.transitions, 0.9) == Status.INVALID_INPUT
    assert status(world.transitions, 1.1) == Status.INVALID_INPUT


def test_the_precision_follows_the_inputs(float64):
    single = dsirl.MDP(world.transitions.astype(np.float32))
    for given, used in (np.float32, np.float32), (np.float64, np.float64), (int, np.float64):
        assert dsirl.plan(single, agents.Rational(np.ones(12, given), 0.9)).value.dtype == used


def test_renumbering_changes_nothing():
    random = np.random.default_rng(0)
    states, actions = random.permutation(100), random.permutation(4)
    grid = dsirl.envs.DonutGrid()
    transitions = grid.mdp.to_sparse().toarray().reshape(100, 4, 100)[np.ix_(states, actions, states)]
    shuffled = dsirl.MDP(transitions, terminal=grid.mdp.terminal[states])
    for agent in grid.naive(), grid.sophisticated():
        moved = jax.tree.map(lambda leaf: leaf[states] if np.ndim(leaf) else leaf, agent)
        assert_array_equal(
            dsirl.solve(shuffled, moved).policy, dsirl.solve(grid.mdp, agent).policy[np.ix_(states, actions)]
        )


@pytest.mark.parametrize("max_steps", [None, 30])
def test_an_accelerators_loop_gives_the_same_plans_with_no_branch_in_a_block(max_steps, monkeypatch, float64):
    def program(members):
        return jax.vmap(lambda it: dsirl.plan(mdp, agents.Soft(it, 0.9), max_steps=max_steps)), REWARDS[
            members, 0
        ]

    def loops(jaxpr):
        for equation in jaxpr.eqns:
            inner = [it for own in jaxprs_in_params(equation.params) for it in loops(own)]
            yield from (
                [(equation.primitive.name, inner), *inner]
                if equation.primitive.name in ("while", "cond")
                else inner
            )

    function, rewards = program([0, 1])
    usual = function(rewards)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    # A population of a size that no other test has, so that it is traced afresh.
    function, rewards = program([0, 1] + [0] * 21)
    found = function(rewards)
    assert_allclose(found.q[:2], usual.q, rtol=1e-13)
    assert found.steps[:2].tolist() == usual.steps.tolist()
    assert [inner for name, inner in loops(jax.make_jaxpr(function)(rewards).jaxpr) if name == "while"] == [
        []
    ]
