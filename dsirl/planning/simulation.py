"""Draw episodes from an agent's plan."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float, Int
from scipy import sparse

from dsirl.agents import Agent
from dsirl.arrays import check_count, first_index
from dsirl.data import Demonstrations
from dsirl.mdp import MDP
from dsirl.memory import check_memory
from dsirl.planning.checked import solve
from dsirl.planning.termination import find_terminating_states

BYTES_A_CHOICE = 120  # five integers, in three copies
NON_TERMINATING_STEPS = 200  # the default length of an episode that would not terminate
FEWER = "Simulate fewer or shorter episodes at a time."


def simulate(
    mdp: MDP,
    agent: Agent,
    *,
    episodes: int | None = None,
    starts: Int[ArrayLike, "starts"] | Sequence[int] | None = None,
    max_steps: int | None = None,
    seed: int = 0,
) -> Demonstrations:
    """Simulate an agent. An episode ends in a terminal state, at the horizon, or after `max_steps` choices.

    Args:
        mdp: The dynamics.
        agent: Who chooses.
        episodes: How many in all; by default, one for each start.
        starts: The first states, taken in turn. By default they are drawn from `mdp.initial`, or without
            `episodes`, each state that it allows is used once.
        max_steps: The most choices in an episode. By default there is no limit, except that an episode that
            would not terminate stops after 200.
        seed: The same seed gives the same data.
    """
    _check_size(mdp, episodes, max_steps)  # before the wait for a plan
    return play(mdp, np.asarray(solve(mdp, agent).policy)[None], episodes, starts, max_steps, seed)


def play(
    mdp: MDP,
    chances: Float[np.ndarray, "previous *times states actions"],
    episodes: int | None,
    starts: Any,
    max_steps: int | None,
    seed: int,
) -> Demonstrations:
    """By one policy; or by one for an episode's first choice, and then one for after each action."""
    _check_size(mdp, episodes, max_steps)
    random = np.random.default_rng(check_count("seed", seed, least=0))
    choose, move = sampler(sparse.csr_array(chances.reshape(-1, mdp.n_actions))), sampler(mdp.to_sparse())
    terminal, stride = np.asarray(mdp.terminal), chances[0].size // mdp.n_actions * (len(chances) > 1)

    states = _first_states(mdp, episodes, starts, random)
    running, actions = np.arange(len(states)), np.full(len(states), -1)
    steps: list[np.ndarray] = []
    drawn = 0
    step_limit, terminating_mask = _get_step_limit(mdp, max_steps), None
    while len(running) and (time := len(steps)) != step_limit:
        check_memory(BYTES_A_CHOICE * (drawn := drawn + len(running)), "These episodes", FEWER)
        actions = choose((actions + 1) * stride + time * mdp.n_states * bool(mdp.horizon) + states, random)
        reached = move(states * mdp.n_actions + actions, random)
        steps.append(np.stack([running, np.full_like(running, time), states, actions, reached]))
        goes_on = ~terminal[reached]
        if step_limit is None and len(steps) >= NON_TERMINATING_STEPS and goes_on.any():
            if terminating_mask is None:
                terminating_mask = find_terminating_states(mdp, chances)
            # Stopping depends only on the past, so it does not bias a likelihood.
            goes_on &= terminating_mask[(actions + 1) * stride + reached]
        running, states, actions = running[goes_on], reached[goes_on], actions[goes_on]

    rows = np.concatenate(steps, axis=1)
    lengths, in_order = np.bincount(rows[0]), np.empty_like(rows)
    in_order[:, (lengths.cumsum() - lengths)[rows[0]] + rows[1]] = rows
    episode, times, state, action, next_state = in_order
    return Demonstrations.from_arrays(
        state, action, episodes=episode, times=times if mdp.horizon else None, next_states=next_state
    )


def _get_step_limit(mdp: MDP, max_steps: int | None) -> int | None:
    return min(filter(None, (max_steps, mdp.horizon)), default=None)


def _check_size(mdp: MDP, episodes: int | None, max_steps: int | None) -> None:
    if max_steps is not None:
        check_count("max_steps", max_steps)
    if episodes is not None:
        may_terminate = np.any(getattr(mdp, "terminal", True))
        steps = 1 if may_terminate else _get_step_limit(mdp, max_steps) or NON_TERMINATING_STEPS
        least = check_count("episodes", episodes) * steps
        check_memory(BYTES_A_CHOICE * least, f"Simulating {least:,} or more choices", FEWER)


def sampler(rows: sparse.csr_array) -> Callable[[np.ndarray, np.random.Generator], np.ndarray]:
    """A function that draws a column from each of some rows of probabilities."""
    edges = np.concatenate([[0], np.cumsum(rows.data)])

    def draw(chosen: Int[np.ndarray, "draws"], random: np.random.Generator) -> Int[np.ndarray, "draws"]:
        first, stop = rows.indptr[chosen], rows.indptr[chosen + 1]
        entries = np.searchsorted(edges, random.uniform(edges[first], edges[stop]), side="right") - 1
        return rows.indices[entries.clip(first, stop - 1)].astype(np.int64)

    return draw


def _first_states(
    mdp: MDP, episodes: int | None, starts: Any, random: np.random.Generator
) -> Int[np.ndarray, "episodes"]:
    terminal = np.asarray(mdp.terminal)
    if starts is None:
        chances = np.where(terminal, 0, np.asarray(mdp.initial, float))
        if not chances.any():
            raise ValueError("Every initial state is terminal, so there are no choices. Change `initial`.")
        if episodes is None:
            return np.flatnonzero(chances)
        return random.choice(mdp.n_states, episodes, p=chances / chances.sum())

    states = np.atleast_1d(starts)
    if states.ndim != 1 or states.dtype.kind not in "iu" or not len(states):
        raise ValueError("starts must be a flat, non-empty list of state numbers.")
    if (wrong := (states < 0) | (states >= mdp.n_states)).any():
        (start,) = first_index(wrong)
        raise ValueError(f"starts[{start}] is {states[start]}, out of range; use 0 to {mdp.n_states - 1}.")
    if (wrong := terminal[states]).any():
        (start,) = first_index(wrong)
        raise ValueError(
            f"starts[{start}] is the terminal state {states[start]}; start where there is a choice."
        )
    return np.resize(states, episodes or len(states)).astype(np.int64)
