"""The traps that each bias sets."""

import jax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import dsirl
from dsirl import Status, agents
from dsirl.biases import Extremal, Hyperbolic, IllusionOfControl, Myopic, Optimism, Prospect

# From state 0, one action leads to the terminal states 1, 2 and 3. 1 is listed twice, and 3 never comes.
lottery = dsirl.MDP.from_successors(
    np.broadcast_to([1, 2, 1, 3], (4, 1, 4)),
    np.broadcast_to([0.4, 0.2, 0.4, 0], (4, 1, 4)),
    terminal=[0, 1, 1, 1],
)


def lottery_value(*biases):
    return dsirl.solve(lottery, agents.Rational(dsirl.OnArrival([0, 3, -7, 1e6]), 0.9, biases=biases)).value[
        0
    ]


@pytest.mark.parametrize(("n", "value"), [(0, -2), (2, (0.64 * 3 - 0.04 * 7) / 0.68), (5000, 3)])
def test_illusion_of_control_merges_successors_and_keeps_the_impossible_so(n, value):
    assert lottery_value(IllusionOfControl(n)) == pytest.approx(value)


@pytest.mark.parametrize(("omega", "value"), [(1000, 3), (-1000, -7)])
def test_boundless_optimism_expects_the_best_that_is_possible(omega, value):
    assert lottery_value(Optimism(omega)) == pytest.approx(value)


def test_prospect_feels_each_outcome_rather_than_their_mean():
    assert lottery_value(Prospect(2)) == pytest.approx(0.8 * np.log(4) - 0.2 * 2 * np.log(8))


def test_biases_compose_in_one_order_however_they_are_listed():
    odds = np.array([0.8, 0.2]) ** 2 * np.exp(0.1 * np.array([3, -7]))
    listed = [Optimism(0.1), IllusionOfControl(2)]
    assert (
        lottery_value(*listed) == lottery_value(*listed[::-1]) == pytest.approx(odds @ [3, -7] / odds.sum())
    )


@pytest.mark.slow
def test_optimism_settles_where_plain_iteration_cycles():
    cycled = 0
    for seed in range(12):
        world = oracles.World.of(mdp := dsirl.envs.random_mdp(10, 2, seed=seed))
        agent = agents.Rational(
            np.random.default_rng(seed).normal(size=(10, 2, 10)), 0.99, biases=[Optimism(3)]
        )
        values = np.zeros((2, 10))
        for _ in range(2000):
            before, values = values, np.array(oracles.step(world, agent, values, None)[0])
        cycled += abs(values - before).max() > 1e-3
        oracles.assert_matches(dsirl.solve(mdp, agent), oracles.solve(world, agent, sweeps=10_000), atol=1e-9)
    assert cycled > 0


def test_boltzmann_has_several_fixed_points_and_plans_the_one_reached_from_0():
    # To stay pays 1 and to leave nothing. An agent that expects to stay values staying, and so does stay.
    mdp = dsirl.MDP.from_successors([[0, 1], [1, 1]], terminal=[0, 1])
    world, agent = oracles.World.of(mdp), agents.Boltzmann([[1, 0], [0, 0]], 0.99, temperature=4)
    values = np.array([[0, 0], [100.0, 0]])
    for _ in range(1000):
        values = np.array(oracles.step(world, agent, values, None)[0])
    oracles.assert_matches(plan := dsirl.solve(mdp, agent), oracles.solve(world, agent))
    assert values[1, 0] > 10 > plan.value[0]


@pytest.mark.parametrize("bias", [Extremal(0.5), Hyperbolic(0.5)], ids=["extremal", "hyperbolic"])
def test_a_rule_that_combines_replaces_the_discount(bias):
    loop = dsirl.MDP.from_successors([[1], [0]])
    short, endless = (dsirl.solve(loop, agents.Rational([1, 0.5], it, biases=[bias])).value for it in (0, 1))
    assert_array_equal(short, endless)


def test_extremal_at_1_values_the_peak_without_having_to_end():
    loop = dsirl.MDP.from_successors([[1], [0]])
    assert_allclose(dsirl.solve(loop, agents.Rational([1, 4], 0.9, biases=[Extremal(1)])).value, [4, 4])


@pytest.mark.parametrize("horizon", [None, 9])
def test_hyperbolic_fails_if_it_crosses_its_pole_even_if_it_then_settles(horizon):
    # State 0, to which nothing leads, is worth -3 after one sweep and 2/6 from the second on.
    chain = dsirl.MDP.from_successors([[1], [1]], terminal=[0, 1], horizon=horizon)
    with pytest.raises(dsirl.PlanningError, match="1 \\+ k V") as raised:
        dsirl.solve(chain, agents.Rational([-3, 5], 0.9, biases=[Hyperbolic(1)]))
    assert raised.value.status is Status.POLE


def test_members_may_differ_in_foresight_and_need_not_end_at_discount_1(float64):
    loop = dsirl.MDP.from_successors([[0]])

    def value(reward, steps):
        return dsirl.plan(loop, agents.Rational(reward * np.ones(1), 1, biases=[Myopic(steps)])).value[0]

    values, slopes = jax.vmap(jax.value_and_grad(value), (None, 0))(2.0, np.array([1, 2, 7, 3000, 0, 2.5]))
    assert_allclose(values, [2, 4, 14, 6000, np.nan, np.nan])
    assert_allclose(slopes, [1, 2, 7, 3000, 0, 0])


def test_myopic_with_a_horizon_and_steady_rewards():
    world = oracles.random_world(1)._replace(horizon=5)
    agent = agents.Soft(np.random.default_rng(1).normal(size=12), 0.9, biases=[Myopic(2), Prospect(2)])
    oracles.assert_matches(dsirl.solve(world.mdp(), agent), oracles.solve(world, agent))


@pytest.mark.parametrize("rows", ["long", "uneven"])
def test_biases_on_long_and_uneven_lists_of_successors(rows):
    world = oracles.random_world(2, states=60, actions=9, successors=10 if rows == "long" else 2)
    if rows == "uneven":
        world.transitions[:3, 0] = 1 / 60
    matrix = sparse.csr_array(world.transitions.reshape(-1, 60))
    mdp = dsirl.MDP(matrix, terminal=world.terminal, allowed=world.allowed, storage="sparse")
    reward = dsirl.OnArrival(np.random.default_rng(2).normal(size=60))

    def make(n):
        return agents.Soft(reward, 0.8, biases=[IllusionOfControl(n), Optimism(-0.5)])

    batch = dsirl.solve_batch(mdp, make, [0.5, 2.0])
    for q, n in zip(batch.q, [0.5, 2.0], strict=True):
        assert_allclose(q, oracles.solve(world, make(n))["q"], atol=1e-10)


@pytest.mark.parametrize(
    ("biases", "message"),
    [
        ([Extremal(0.5), Hyperbolic(1)], "Extremal and Hyperbolic both replace the discount"),
        ([Optimism(1), Prospect(1), Optimism(2)], "Optimism twice"),
        ([Optimism], "pass a list such as"),
        ([Extremal(1.5)], r"Extremal.alpha is 1.5.*from 0 to 1"),
        ([Myopic(0)], "Myopic.steps is 0.*whole number"),
        ([Myopic(2.5)], "whole number"),
        ([Optimism(np.nan)], "Optimism.omega is NaN"),
        ([Prospect([1, 2])], "Prospect.c has shape.*solve_batch"),
    ],
)
def test_bad_biases(biases, message):
    with pytest.raises(ValueError, match=message):
        lottery_value(*biases)
