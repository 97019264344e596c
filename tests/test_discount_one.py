"""At discount 1 a plan must end, and must fail early if it does not."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import KINDS, make_agent

import dsirl
from dsirl import Status, agents

# Action 0 goes one state on, and action 1 stays. State 2 is the end.
chain = dsirl.MDP.from_successors([[1, 0], [2, 2], [2, 2]], terminal=[0, 0, 1])


def chain_reward(first, second, stay):
    return np.array([[first, stay], [second, second], [0, 0]], float)


def failure(mdp, agent):
    with pytest.raises(dsirl.PlanningError) as raised:
        dsirl.solve(mdp, agent)
    return raised.value


@pytest.mark.parametrize("kind", KINDS)
def test_every_agent_plans_where_episodes_end(kind):
    agent = make_agent(kind, chain_reward(-1, -2, -100), np.zeros((3, 2)), discount=1, temperature=0)
    plan = dsirl.solve(chain, agent)
    assert_allclose(plan.value, [-3, -2, 0])
    assert plan.error == np.inf


@pytest.mark.parametrize("kind", KINDS)
def test_unbounded_values_are_an_error_that_names_a_state(kind):
    agent = make_agent(kind, chain_reward(-1, -2, 1e-3), np.zeros((3, 2)), discount=1, temperature=0)
    error = failure(chain, agent)
    assert error.status is Status.UNBOUNDED
    assert "state 0" in str(error) and "discount below 1" in str(error)


def test_a_free_wait_neither_inflates_a_value_nor_hides_a_real_plan():
    assert failure(chain, agents.Rational(chain_reward(1, -2, 0), 1)).status is Status.NEVER_ENDS
    assert_allclose(dsirl.solve(chain, agents.Rational(chain_reward(3, -2, 0), 1)).value, [1, -2, 0])


def test_hopeless_members_fail_early():
    loop = dsirl.MDP.from_successors([[1, 2], [0, 0], [2, 2]], terminal=[0, 0, 1])
    laps = np.array([[3, -1], [3, -4], [-1, 1.01]])
    batch = dsirl.solve_batch(loop, lambda lap: agents.Rational(jax.numpy.append(lap, 0), 1), laps)
    assert batch.status.tolist() == [Status.UNBOUNDED, Status.CONVERGED, Status.UNBOUNDED]
    assert batch.steps.max() < 1000

    trap = dsirl.plan(dsirl.MDP.from_successors([[0]]), agents.Rational([-1.0], 1))
    assert trap.status == Status.NEVER_ENDS and trap.steps < 100


def test_the_bonus_for_choice_can_make_soft_values_unbounded():
    grid = dsirl.envs.Gridworld("...\n...\n..G", terminal="G")
    assert failure(grid.mdp, agents.Soft(np.full(9, -0.1), 1)).status is Status.UNBOUNDED
    assert dsirl.solve(grid.mdp, agents.Soft(np.full(9, -2.0), 1)).converged


def test_an_absorbing_state_that_pays_nothing_is_an_end(float64):
    absorbing = dsirl.MDP.from_successors([[1, 0], [1, 1]])

    def start_value(cost):
        return dsirl.plan(absorbing, agents.Soft(cost * np.array([-1.0, 0.0]), 1)).value[0]

    # V = -c + log(1 + exp V)
    value, slope = jax.value_and_grad(start_value)(2.0)
    assert_allclose([value, slope], [-np.log(np.expm1(2)), -np.exp(2) / np.expm1(2)])


def test_a_slippery_walk_to_a_certain_goal():
    grid = dsirl.envs.Gridworld("S....\n.##..\n....G", terminal="G", slip=0.3)
    plan = dsirl.solve(grid.mdp, agents.Rational(grid.reward({"G": 1.0}), 1))
    assert_allclose(plan.value[~grid.where("#")], 1, rtol=1e-12)
