"""The length of simulated episodes."""

import numpy as np
import pytest

import dsirl
from dsirl.agents import Soft
from dsirl.planning.simulation import play

ONE_STATE = dsirl.MDP.from_successors(np.zeros((1, 2), int))
# Action 0 stays in state 0, and action 1 terminates.
STOPPING = dsirl.MDP.from_successors([[0, 1], [1, 1]], terminal=[False, True])


def simulate_lengths(mdp, policies, episode_count=1, max_steps=None):
    policies = np.broadcast_to(np.array(policies, float), (len(policies), *mdp.plan_shape))
    return np.bincount(play(mdp, policies, episode_count, [0], max_steps, 0).episodes)


def test_simulate_reaches_a_horizon_above_200_steps():
    data = dsirl.simulate(ONE_STATE.with_horizon(365), Soft(np.zeros(1), 0.0), episodes=2)
    assert data.times.tolist() == 2 * list(range(365))


@pytest.mark.parametrize(
    ("horizon", "max_steps", "expected"),
    [(365, 300, 300), (365, 400, 365), (5, None, 5), (None, None, 200), (None, 250, 250)],
)
def test_length_without_terminal_states(horizon, max_steps, expected):
    lengths = simulate_lengths(ONE_STATE.with_horizon(horizon), [[0.5, 0.5]], max_steps=max_steps)
    assert lengths.tolist() == [expected]


def test_episodes_without_a_horizon_run_until_they_terminate():
    data = play(STOPPING, np.full((1, 2, 2), [0.995, 0.005]), 200, None, None, 0)
    assert (data.next_states == 1).sum() == 200
    assert np.bincount(data.episodes).max() > 200


@pytest.mark.parametrize("stop_probability", [0, 1e-60, 1e-9])
def test_episode_that_avoids_the_terminal_state_stops_after_200_steps(stop_probability):
    assert simulate_lengths(STOPPING, [[1 - stop_probability, stop_probability]]).tolist() == [200]


def test_long_episode_continues_until_it_terminates_or_is_absorbed():
    """State 299 leads to the terminal state 300 or, more often, to the absorbing state 301."""
    next_states = np.minimum(np.arange(302) + 1, 301)[:, None].repeat(2, axis=1)
    next_states[299] = 300, 301
    mdp = dsirl.MDP.from_successors(next_states, terminal=np.arange(302) == 300)
    assert simulate_lengths(mdp, [[0.2, 0.8]], 20).tolist() == [300] * 20


def test_termination_follows_the_policy_after_the_previous_action():
    """Action 0 advances and action 1 stays. Each is repeated forever."""
    states = np.arange(251)
    next_states = np.column_stack([np.minimum(states + 1, 250), states])
    mdp = dsirl.MDP.from_successors(next_states, terminal=states == 250)
    assert set(simulate_lengths(mdp, [[[0.5, 0.5]], [[1, 0]], [[0, 1]]], 40)) == {200, 250}


def test_problem_file_and_command_reach_a_horizon_above_200_steps(tmp_path, command):
    (tmp_path / "problem.toml").write_text(
        '[environment]\nmap = "K."\nhorizon = 365\n'
        '[agents.walker]\nkind = "Soft"\nreward.K = 1\ndiscount = 0.9\n'
    )
    assert len(dsirl.read_problem(tmp_path).simulate(episodes=1)) == 365
    assert command("simulate", tmp_path, "--episodes", 1, "--out", tmp_path / "choices.csv") == 0
    assert len((tmp_path / "choices.csv").read_text().splitlines()) == 1 + 365
