"""Gymnasium's toy-text environments, read from their table of outcomes, `P`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from dsirl.mdp import MDP, OnTransition

_OUTCOME = np.dtype(
    [("state", int), ("action", int), ("prob", float), ("next_state", int), ("reward", float), ("ends", bool)]
)
Outcomes = Shaped[np.ndarray, "outcomes"]  # of the dtype above

# The classes whose `step` and `reset` pass on the dynamics and rewards of what they wrap.
_FAITHFUL_WRAPPERS = {
    "Autoreset",
    "HumanRendering",
    "ObservationWrapper",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
    "Wrapper",
}


def from_gymnasium(env: Any) -> tuple[MDP, OnTransition]:
    """The MDP and reward of FrozenLake, Taxi, CliffWalking or the like, with its own state numbers.

    Gymnasium ends an episode on a transition, and an MDP in a state. A state is terminal if a transition
    into it ends the episode, and no episode can go on from it. If episodes can both end in a state and go on
    from it, the endings lead to extra terminal states instead, which are numbered last.

    Outcomes that share a state, action and next state become one transition with a distribution of rewards.
    A time limit is ignored; `mdp.with_horizon` sets one.

    Args:
        env: The environment, wrapped or not. It needs `P` and `initial_state_distrib`.
    """
    env = _unwrap(env)
    outcomes = np.fromiter(_possible_outcomes(env.P), _OUTCOME)
    initial = np.array(env.initial_state_distrib, float)
    if initial.shape != (len(env.P),) or not (initial > 0).any():
        raise ValueError(
            f"initial_state_distrib has shape {initial.shape} and sums to {initial.sum():g}. "
            f"Give each of the {len(env.P)} states in P its probability."
        )

    visited = _visited(outcomes, initial)
    ends, next_states = outcomes["ends"], outcomes["next_state"]
    terminal = np.isin(np.arange(len(initial)), next_states[ends]) & ~visited
    unfinished = ends & ~terminal[next_states]
    if visited[outcomes["state"][unfinished]].any():
        # Different next states of one action stay different, since belief biases depend on their partition.
        ranks = _rank_next_states(outcomes[unfinished])
        outcomes["next_state"][unfinished] = len(terminal) + ranks
        padding = 0, ranks.max() + 1
        terminal, initial = np.pad(terminal, padding, constant_values=True), np.pad(initial, padding)

    outcomes = outcomes[~terminal[outcomes["state"]]]
    states, actions = len(terminal), len(env.P[0])
    cells = outcomes["state"] * actions + outcomes["action"], outcomes["next_state"]
    transitions = sparse.csr_array((outcomes["prob"], cells), shape=(states * actions, states))
    return MDP(transitions, terminal=terminal, initial=initial), _build_reward(outcomes)


def _unwrap(env: Any) -> Any:
    """The innermost environment, if its table tells all that happens."""
    inner = getattr(env, "unwrapped", env)
    for name in ("P", "initial_state_distrib"):
        if not hasattr(inner, name):
            raise ValueError(
                f"{type(inner).__name__} has no `{name}`. Pass one environment that lists its outcomes and "
                "starts, such as gymnasium.make('FrozenLake-v1')."
            )
    if getattr(inner, "fickle_passenger", False) and getattr(inner, "fickle_probability", 1):
        raise ValueError(
            "A fickle passenger changes destination in `step`, and P does not show it. "
            "Make the environment with fickle_passenger=False."
        )
    if any(map(_is_ready_made, type(inner).__mro__)) and not all(map(_is_ready_made, _drivers(inner))):
        raise ValueError(
            f"{type(inner).__name__} overrides `step` or `reset`, so P may not describe it. If it does, pass "
            "types.SimpleNamespace(P=..., initial_state_distrib=...)."
        )
    while env is not inner:
        if any(driver.__name__ not in _FAITHFUL_WRAPPERS for driver in _drivers(env)):
            raise ValueError(
                f"The wrapper {type(env).__name__} may change the dynamics or rewards, and P does not show "
                "it. Pass env.unwrapped to import the environment without its wrappers."
            )
        env = getattr(env, "env", inner)
    return inner


def _drivers(env: Any) -> list[type]:
    """The classes that give the environment its `step` and its `reset`."""
    definers = ([kind for kind in type(env).__mro__ if name in vars(kind)] for name in ("step", "reset"))
    return [kinds[0] for kinds in definers if kinds]


def _is_ready_made(kind: type) -> bool:
    return kind.__module__.startswith("gymnasium.envs.")


def _possible_outcomes(table: Any) -> Iterator[tuple]:
    for state in range(len(table)):
        action = 0
        try:
            for action in range(max(len(table[0]), len(table[state]))):
                if action >= len(table[0]):
                    raise IndexError(f"state 0 has no action {action}")
                for prob, next_state, reward, ends in table[state][action]:
                    if prob == 0:
                        continue
                    is_state = 0 <= next_state < len(table) and next_state % 1 == 0
                    if not (prob > 0 and is_state and np.isfinite(reward)):
                        raise ValueError(f"it holds ({prob}, {next_state}, {reward}, {ends})")
                    yield state, action, prob, next_state, reward, ends
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"P[{state}][{action}] cannot be read: {error!r}. Give the states, 0 to {len(table) - 1}, "
                "the same actions, each with a list of (probability, next state, finite reward, terminated)."
            ) from error


def _visited(outcomes: Outcomes, initial: Float[np.ndarray, "states"]) -> Bool[np.ndarray, "states"]:
    """The states in which an episode can have a choice to make."""
    onward = outcomes[~outcomes["ends"]]
    steps = np.array([onward["state"], onward["next_state"]], np.int32)  # csgraph's type for indices
    graph = sparse.csr_array((onward["prob"], steps), shape=initial.shape * 2)
    return np.isfinite(dijkstra(graph, indices=np.flatnonzero(initial), unweighted=True, min_only=True))


def _rank_next_states(outcomes: Outcomes) -> Int[np.ndarray, "outcomes"]:
    """Each outcome's index among the distinct next states of its state and action."""
    edges, edge_indices = np.unique(outcomes[["state", "action", "next_state"]], return_inverse=True)
    _, first_edges, pair_indices = np.unique(
        edges[["state", "action"]], return_index=True, return_inverse=True
    )
    return edge_indices - first_edges[pair_indices[edge_indices]]


def _build_reward(outcomes: Outcomes) -> OnTransition:
    fields = ["state", "action", "next_state", "reward"]
    distinct, indices = np.unique(outcomes[fields], return_inverse=True)
    return OnTransition(*(distinct[field] for field in fields), probs=np.bincount(indices, outcomes["prob"]))
