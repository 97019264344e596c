"""Decide from which states a simulated episode can be run until it terminates."""

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from dsirl.mdp import MDP

# A noisy policy reaches a terminal state with positive probability even if it avoids it for 1e100 steps, so
# reachability alone cannot tell whether a simulation would finish.
MAX_MEDIAN_STEPS = 10_000


def find_terminating_states(
    mdp: MDP, policies: Float[np.ndarray, "previous states actions"]
) -> Bool[np.ndarray, "previous*states"]:
    """Mark the states from which an episode can terminate, and probably does not run indefinitely.

    That is, with probability 1/2 or more, within `MAX_MEDIAN_STEPS` it reaches a terminal state or a state
    from which there is no path to one.

    Args:
        mdp: The dynamics, without a horizon.
        policies: One policy; or one for an episode's first choice, and then one for after each action.
    """
    terminal_mask = np.tile(np.asarray(mdp.terminal), len(policies))
    if not terminal_mask.any():
        return terminal_mask
    chain = _build_markov_chain(mdp, policies)
    distances = dijkstra(chain.T, indices=np.flatnonzero(terminal_mask), unweighted=True, min_only=True)
    transient_mask = np.isfinite(distances) & ~terminal_mask

    exit_probs = np.zeros(len(terminal_mask))
    increments = 1.0 * ~transient_mask
    for remaining_steps in reversed(range(MAX_MEDIAN_STEPS)):
        increments = (chain @ increments) * transient_mask
        exit_probs += increments
        # The largest increment never grows, which bounds what the remaining steps can add.
        upper_bounds = exit_probs + remaining_steps * increments.max()
        if not (transient_mask & (exit_probs < 0.5) & (upper_bounds >= 0.5)).any():
            break
    return exit_probs >= 0.5


def _build_markov_chain(mdp: MDP, policies: Float[np.ndarray, "previous states actions"]) -> sparse.csr_array:
    """The transition matrix under `policies`, with the index `previous * states + state` on both axes."""
    moves = mdp.to_sparse().tocoo()
    states, actions = np.divmod(moves.row, mdp.n_actions)
    probs = policies[:, states, actions] * moves.data
    rows = np.arange(len(policies))[:, None] * mdp.n_states + states
    columns = np.broadcast_to(moves.col + (actions + 1) * mdp.n_states * (len(policies) > 1), rows.shape)
    is_possible, size = probs > 0, len(policies) * mdp.n_states
    coordinates = np.array([rows[is_possible], columns[is_possible]], np.int32)  # csgraph's type for indices
    return sparse.csr_array((probs[is_possible], coordinates), shape=(size, size))
