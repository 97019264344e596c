"""Bad input names the place and the mend. Awkward input just works."""

import subprocess
import sys

import jax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import KINDS, make_agent, random_world
from scipy import sparse

import dsirl
from dsirl import MDP, Status, agents

UNIFORM = np.full((3, 2, 3), 1 / 3)


def with_row(row):
    transitions = UNIFORM.copy()
    transitions[2, 1] = row
    return transitions


@pytest.mark.parametrize(
    "build",
    [
        MDP,
        lambda p: MDP(sparse.csr_array(p.reshape(6, 3))),
        lambda p: MDP.from_successors(np.indices(p.shape)[2], p),
    ],
    ids=["dense", "sparse", "successors"],
)
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0.5, 0.4, 0], r"state 2, action 1 sum to 0.9, not 1.*Divide"),
        ([0, 0, 0], r"state 2, action 1 sum to 0.*terminal"),
        ([np.nan, 0.5, 0.5], "state 2, action 1 is NaN.*from 0 to 1"),
        ([1.5, -0.5, 0], "state 2, action 1 is negative.*from 0 to 1"),
    ],
)
def test_bad_probabilities(build, row, message):
    with pytest.raises(ValueError, match=message):
        build(with_row(row))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MDP(UNIFORM.swapaxes(0, 1)), r"\(actions, states, states\).*transpose\(1, 0, 2\)"),
        (lambda: MDP(sparse.eye_array(7, 3)), r"states \* actions"),
        (lambda: MDP([sparse.eye_array(3)] * 2), "one array"),
        (lambda: MDP(UNIFORM, allowed=[[1, 1], [0, 0], [1, 0]]), "State 1 has no allowed action.*terminal"),
        (lambda: MDP(UNIFORM, terminal=[2]), "terminal must be a boolean array"),
        (lambda: MDP(UNIFORM, initial=[1, 1, 0]), "initial sums to 2"),
        (lambda: MDP(UNIFORM, storage="fast"), "storage"),
        (lambda: MDP.from_successors([[0, 1], [1, 2]]), "state 1, action 1 to state 2.*0 to 1"),
        (lambda: MDP.from_successors(np.zeros((2, 2, 2), int)), "probs"),
        (lambda: dsirl.OnTransition([0, 0], [1, 1], [2, 2], [1, 2]), "next state 2 twice"),
        (lambda: dsirl.OnTransition([0, 1], [1], [2], [1]), "of one length"),
        (lambda: dsirl.OnTransition([-1], [1], [2], [1]), "out of range"),
        (lambda: dsirl.envs.Gridworld("..\n..."), "Row 1 of the map has 3 cells"),
        (lambda: dsirl.envs.Gridworld("..", terminal="G"), "no 'G'"),
    ],
)
def test_bad_mdps(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (agents.Rational([[0, 0], [0, np.nan], [0, 0]], 0.9), r"reward\[1, 1\] is NaN.*finite"),
        (agents.Rational(dsirl.OnArrival([0, -np.inf, 0]), 0.9), r"reward\[1\] is -inf.*allowed"),
        (agents.Rational(np.zeros((2, 3)), 0.9), r"reward has shape \(2, 3\).*\(3, 2\)"),
        (agents.Rational(np.zeros(3), 1.01), "discount is 1.01.*from 0 to 1"),
        (agents.Rational(np.zeros(3), -0.1), "discount is -0.1"),
        (agents.Rational(np.zeros(3), "0.9"), "discount holds"),
        (agents.Rational(np.zeros(3), [0.9, 0.8]), "solve_batch"),
        (agents.Soft(np.zeros(3), 0.9, temperature=-1), "temperature is -1"),
        (make_agent("Naive", np.zeros(3), np.zeros(3), psi=-1), "psi is -1"),
        (make_agent("Sophisticated", np.zeros(3), np.zeros(3), discount=2), "discount2 is 2"),
        (
            agents.Rational(dsirl.OnTransition([0], [2], [1], [1.0]), 0.9),
            "lists state 0, action 2.*2 actions",
        ),
        (agents.QuasiHyperbolic(np.zeros(3), 0.9, 0), "present_bias is 0.*above 0"),
        (agents.Rational, "Expected an agent"),
    ],
)
def test_bad_agents(agent, message):
    with pytest.raises(ValueError, match=message):
        dsirl.solve(MDP(UNIFORM), agent)


def test_bad_populations():
    with pytest.raises(ValueError, match=r"discount is 1\.5"):
        dsirl.solve_batch(MDP(UNIFORM), lambda r: agents.Rational(r, 1.5), np.zeros((4, 3)))
    for params in np.zeros((0, 3)), {"a": np.zeros(2), "b": np.zeros(3)}, 1.0:
        with pytest.raises(ValueError, match="same first axis"):
            dsirl.solve_batch(MDP(UNIFORM), lambda r: agents.Rational(r, 0.5), params)


def test_an_unconverged_plan_never_looks_like_an_answer():
    mdp, agent = random_world(0).mdp(), agents.Rational(np.arange(36.0).reshape(12, 3), 0.9)
    cut_short = dsirl.plan(mdp, agent, max_steps=4)
    assert cut_short.status == Status.MAX_STEPS and cut_short.steps == 4 and not cut_short.converged
    assert all(np.isnan(array).all() for array in (cut_short.q, cut_short.value, cut_short.policy))
    with pytest.raises(dsirl.PlanningError, match="Loosen tol"):
        dsirl.solve(mdp, agent, tol=1e-20)


def test_float32_rounding_is_accepted_and_leaves_no_trace():
    rows = np.random.default_rng(0).dirichlet(np.ones(50), (50, 2)).astype(np.float32)
    plan = dsirl.solve(MDP(rows), agents.Rational(np.ones(50), 0.9999))
    assert abs(plan.value - 1 / (1 - 0.9999)).max() <= plan.error < 1e-6


def test_the_rows_of_terminal_states_and_forbidden_actions_are_ignored():
    for masks in {"terminal": [0, 0, 1]}, {"allowed": [[1, 1], [1, 1], [1, 0]]}:
        assert MDP(with_row(np.nan), **masks).to_sparse()[[5]].nnz == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("scale", "offset", "temperature"),
    [(0, 0, 0), (0, 0, 1), (1, -10, 0.5), (1e6, 0, 1), (1, 0, 1e-6)],
    ids=["zero", "zero and noisy", "negative", "huge", "cold"],
)
@pytest.mark.parametrize("terminals", [True, False])
def test_awkward_rewards_and_temperatures(kind, scale, offset, temperature, terminals):
    world = random_world(4)
    world = world._replace(terminal=world.terminal & terminals)
    rewards = scale * np.random.default_rng(4).normal(size=(2, 12, 3)) + offset
    agent = make_agent(kind, *rewards, temperature=temperature)
    fields = oracles.solve(world, agent)
    plan = dsirl.solve(world.mdp(), agent)
    assert_allclose(plan.value, fields["value"], rtol=1e-11, atol=1e-11)
    assert_allclose(plan.policy, fields["policy"], atol=1e-9)
    assert temperature == 0 or np.isfinite(plan.log_policy[world.allowed]).all()


@pytest.mark.parametrize("kind", KINDS)
def test_one_state_and_one_action(kind):
    plan = dsirl.solve(MDP([[[1]]]), make_agent(kind, [2], [0]))
    assert_allclose(plan.value, [20])
    assert plan.policy.tolist() == [[1]]


@pytest.mark.slow
def test_arrays_work_in_both_precisions_in_either_order():
    mdp, third, order = MDP(UNIFORM), np.full(3, 1 / 3), np.arange(3)

    def make(scale):
        return agents.Rational((scale * third)[order], 0.0)

    def users_float32_code():
        return jax.jit(lambda scale: dsirl.plan(mdp, make(scale)).value)

    held = users_float32_code()
    assert_allclose(held(1.0), 1 / 3, rtol=1e-6)
    assert_allclose(dsirl.solve_batch(mdp, make, [1.0]).value, 1 / 3, rtol=1e-15)
    assert_allclose(users_float32_code()(1.0), 1 / 3, rtol=1e-6)


def test_importing_changes_no_setting_and_starts_no_backend():
    program = (
        "import jax; before = dict(jax.config.values); from dsirl import *;"
        "assert before.items() <= jax.config.values.items();"
        "assert not jax._src.xla_bridge.backends_are_initialized()"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
