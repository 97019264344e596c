"""Answers that can be worked out by hand, or that are published."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dsirl
from dsirl import agents

pytestmark = pytest.mark.optimised


def snack_choice(kind, psi, delayed):
    # State 0 chooses; 1 and 2 hold the donut or the kale for a step; 3 is the end.
    mdp = dsirl.MDP.from_successors([[1, 2], [3, 3], [3, 3], [3, 3]], terminal=[0, 0, 0, 1])

    def reward(donut, kale):
        return [[0, 0], [donut] * 2, [kale] * 2, [0, 0]] if delayed else [[donut, kale]] + [[0, 0]] * 3

    agent = kind(reward1=reward(1, 0), reward2=reward(-1, 1), discount1=0.6, discount2=0.99, psi=psi)
    return dsirl.solve(mdp, agent).policy[0].tolist()


@pytest.mark.parametrize("kind", [agents.Naive, agents.Sophisticated])
@pytest.mark.parametrize(("delayed", "threshold"), [(False, 2), (True, 2 * 0.99 / 0.6)])
def test_the_snack_is_kale_exactly_below_the_threshold(kind, delayed, threshold):
    assert snack_choice(kind, threshold - 1e-9, delayed) == [0, 1]
    assert snack_choice(kind, threshold, delayed) == [0.5, 0.5]
    assert snack_choice(kind, threshold + 1e-9, delayed) == [1, 0]


grid = dsirl.envs.DonutGrid()
dieter = grid.naive()


@pytest.mark.parametrize(
    ("agent", "steps", "end", "nearest", "best_q", "donut_starts"),
    [
        (agents.Rational(dieter.reward1, 0.6), 5, grid.donut, 0, 0.1296, 98),
        (agents.Rational(dieter.reward2, 0.99), 11, grid.kale, 1, 0.90438208, 0),
        (grid.sophisticated(), 15, grid.kale, 3, 0.86874581, 8),
        (dieter, 27, grid.kale, 4, -0.84170873, 20),
    ],
    ids=["system 1", "system 2", "sophisticated", "naive"],
)
def test_the_donut_grid(agent, steps, end, nearest, best_q, donut_starts):
    plan = dsirl.solve(grid.mdp, agent)
    following = grid.mdp.to_sparse().argmax(axis=1).reshape(100, 4)

    def walk(state):
        path = [state]
        while not grid.mdp.terminal[path[-1]]:
            path.append(following[path[-1], plan.policy[path[-1]].argmax()])
        return path

    path = walk(grid.start)
    assert (len(path) - 1, path[-1]) == (steps, end)
    assert min(abs(state // 10 - 4) + state % 10 for state in path) == nearest
    assert plan.q[grid.start].max() == pytest.approx(best_q, abs=5e-9)
    assert sum(walk(start)[-1] == grid.donut for start in np.flatnonzero(~grid.mdp.terminal)) == donut_starts


def test_greedy_policies_are_right_where_the_values_are_tiny():
    far = dsirl.envs.Gridworld("\n".join(["G" + "." * 31] + ["." * 32] * 31), terminal="G")
    row, column = np.divmod(np.arange(1024), 32)
    closer = np.stack([row > 0, row < 0, column > 0, column < 0], axis=1)[1:]
    agent = agents.Rational(far.reward({"G": 1.0}), 0.6)
    for plan in dsirl.solve(far.mdp, agent), dsirl.plan(far.mdp, agent):
        assert_array_equal(plan.policy[1:], closer / closer.sum(axis=1, keepdims=True))
        assert_allclose(plan.value, 0.6 ** (row + column), rtol=1e-5)


@pytest.mark.parametrize("discount", [0.6, 0.99])
def test_mirror_image_actions_tie_on_a_slippery_grid(discount):
    slippery = dsirl.envs.Gridworld("\n".join(["." * 15] * 14 + ["." * 14 + "G"]), slip=0.2)
    policy = dsirl.solve(slippery.mdp, agents.Rational(slippery.reward({"G": 1.0}), discount)).policy
    assert_array_equal(policy[::16], np.tile([0, 0.5, 0, 0.5], (15, 1)))


def test_a_state_reward_is_paid_once_in_a_terminal_state_and_others_not_at_all():
    mdp = dsirl.MDP.from_successors([[1, 1], [1, 1]], terminal=[False, True])
    for reward, value in [
        ([1, 10], [6, 10]),
        ([[1, 1], [10, 10]], [1, 0]),
        (dsirl.OnArrival([1, 10]), [10, 0]),
    ]:
        plan = dsirl.solve(mdp, agents.Rational(reward, 0.5))
        assert_allclose(plan.value, value)
        assert_array_equal(plan.policy[1], [0.5, 0.5])


def test_values_that_are_truly_zero_tie_and_do_not_take_until_underflow():
    # State 1 can avoid the losses for ever by either action, though a gain looks within reach at first.
    agent = agents.Rational(dsirl.OnArrival(np.pad([-2.0, -1, 1], (0, 7))), 0.99)
    plan = dsirl.solve(dsirl.envs.random_mdp(10, 2, seed=2), agent)
    assert plan.q[1].tolist() == [0, 0] and plan.policy[1].tolist() == [0.5, 0.5] and plan.steps < 1000
