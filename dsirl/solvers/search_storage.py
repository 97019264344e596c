"""Layouts of the transitions that make the sweeps of a search faster."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dsirl.arrays import UNROLL, PerState, is_traced, total
from dsirl.mdp import MDP, PerAction
from dsirl.mdp.storage import Dense, Successors, look_up, padded


class SharedSuccessors(Successors):
    """`Successors` whose `next_states` are equal along the action axis.

    On a slippery grid, 4 actions with 3 successors each reach only 4 distinct states. A sweep then gathers 4
    values instead of 12, and with the policy held it is a single weighted sum.
    """

    def expect(self, value: PerState) -> PerAction:
        gathered = [look_up(value, next_states[0]) for next_states in self.next_states]

        def compute_expectation(action: int | slice) -> Array:
            terms = [term[None] for term in gathered] if isinstance(action, slice) else gathered
            return total(padded(self.probs[slot, action], term) * term for slot, term in enumerate(terms))

        return PerAction.build(self.shape[0], compute_expectation)


class StateMajorDense(Dense):
    """`Dense` that multiplies in the user's axis order, so that traced probabilities are never transposed."""

    state_major_probs: Float[Array, "states actions states"]

    def expect(self, value: PerState) -> PerAction:
        expected = jnp.tensordot(self.state_major_probs, value, axes=1, precision="highest")
        return PerAction.of(jax.lax.optimization_barrier(expected.swapaxes(0, 1)))


def use_state_major_order(mdp: MDP) -> MDP:
    """Return the same MDP, stored as `StateMajorDense` if it is dense. Only for backward induction."""
    if type(mdp.transitions) is not Dense:
        return mdp
    probs = mdp.transitions.probs
    return mdp.replace(transitions=StateMajorDense(probs, probs.swapaxes(0, 1)))


def share_successors(mdp: MDP) -> MDP:
    """Return the same MDP, stored as `SharedSuccessors` if that at least halves the gathers of a sweep.

    The length of the lists must be known before compiling, so a traced MDP is returned as it is.
    """
    transitions = mdp.transitions
    if type(transitions) is not Successors or is_traced(transitions):
        return mdp
    action_count, state_count = transitions.shape
    probs = np.asarray(transitions.probs)
    is_possible = probs > 0
    state, action, next_state = (
        np.broadcast_to(index, probs.shape)[is_possible].astype(np.int64) for index in transitions.indices()
    )
    pairs, pair_index = np.unique(state * state_count + next_state, return_inverse=True)
    pair_state, pair_next_state = np.divmod(pairs, state_count)
    slot = np.arange(len(pairs)) - np.searchsorted(pair_state, pair_state)
    width = slot.max(initial=0) + 1
    if width > UNROLL or 2 * width > len(probs) * action_count:
        return mdp

    shared_probs: Any = np.zeros((width, action_count, state_count), probs.dtype)
    np.add.at(shared_probs, (slot[pair_index], action, state), probs[is_possible])
    next_states: Any = np.broadcast_to(np.arange(state_count, dtype=np.uint32), shared_probs.shape).copy()
    next_states[slot, :, pair_state] = pair_next_state[:, None]
    return mdp.replace(transitions=SharedSuccessors(shared_probs, next_states))
