"""Three ways to hold transition probabilities, behind one interface.

`Successors` is the fast path: a short list of next states for each state and action. `Dense` is one
matrix product for a whole population. `Entries` serves when a few rows are far longer than the rest,
so that padding every list to the longest would waste memory.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Integer, UInt32
from scipy import sparse

from dsirl.arrays import UNROLL, PerState, PyTree
from dsirl.mdp.per_action import PerAction

# A gathered term costs about as much as this many terms of a matrix product.
GATHER_COST = 16
MAX_PADDING = 4

Row = tuple[Integer[Array, "outcomes"], Float[Array, "outcomes"]]


class Transitions(PyTree):
    """P(next state | state, action). The rows of terminal states and forbidden actions are zero."""

    probs: Float[Array, "*transitions"]

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of actions and of states."""
        raise NotImplementedError

    def indices(self) -> tuple[Any, Any, Any]:
        """The state, action and next state of each of `probs`, as arrays that broadcast to it."""
        raise NotImplementedError

    def sum(self, terms: Float[Array, "*transitions"]) -> Float[Array, "actions states"]:
        """Add up, for each state and action, terms that are laid out as `probs` is."""
        raise NotImplementedError

    def max(self, terms: Float[Array, "*transitions"]) -> Float[Array, "actions states"]:
        """As `sum`, but the largest."""
        raise NotImplementedError

    def expect(self, value: PerState) -> PerAction:
        """E[value(next state) | state, action]."""
        raise NotImplementedError

    def row(self, state: Int[Array, ""], action: Int[Array, ""]) -> Row:
        """Some next states, among them all that may follow, and their probabilities."""
        raise NotImplementedError

    def merged(self) -> Float[Array, "*transitions"]:
        """For each of `probs`, the whole probability of its next state, which a list may name twice."""
        return self.probs

    def reweighted(self, log_odds: Callable[[Array], Array]) -> Self:
        """The transitions proportional to exp(log_odds(P)), among those that are possible."""
        state, action, _ = self.indices()
        possible = self.probs > 0
        whole = jnp.where(possible, self.merged(), 1)
        logits = jnp.where(possible, log_odds(whole), -jnp.inf)
        top = jax.lax.stop_gradient(self.max(logits))[action, state]
        return self.normalize(self.probs / whole * jnp.exp(jnp.where(possible, logits - top, 0)))

    def normalize(self, odds: Float[Array, "*transitions"]) -> Self:
        """The transitions proportional to `odds`, which are laid out as `probs` is."""
        state, action, _ = self.indices()
        sums = self.sum(odds)
        return self.replace(probs=odds / jnp.where(sums > 0, sums, 1)[action, state])

    def bounced(self, walls: Bool[Array, "states"]) -> Self:
        """The same transitions, but one that leads into a wall stays where it is."""
        state, _, following = self.indices()
        return self.replace(next_states=jnp.where(walls[following], state, following).astype(jnp.uint32))

    def leaving(self) -> PerAction:
        """The probability of moving to another state."""
        state, _, following = self.indices()
        return PerAction.of(self.sum(jnp.where(following == state, 0, self.probs)))

    def astype(self, dtype: Any) -> Self:
        """The same transitions in another precision, with rows that sum to 1 in that precision."""
        probs = self.probs.astype(dtype)
        widens = jnp.finfo(dtype).bits > jnp.finfo(self.probs.dtype).bits
        return self.normalize(probs) if widens else self.replace(probs=probs)

    def to_sparse(self) -> sparse.csr_array:
        """The float64 matrix whose row `state * actions + action` is that pair's distribution."""
        actions, states = self.shape
        probs = np.asarray(self.probs, np.float64)
        possible = probs > 0
        state, action, following = (
            np.broadcast_to(index, probs.shape)[possible].astype(np.int64) for index in self.indices()
        )
        return sparse.csr_array(
            (probs[possible], (state * actions + action, following)), shape=(states * actions, states)
        )


class Successors(Transitions):
    """`probs` and `next_states` both have the axes (successors, actions, states)."""

    next_states: UInt32[Array, "successors actions states"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.next_states.shape[-2], self.next_states.shape[-1]

    def indices(self) -> tuple[Any, Any, Any]:
        actions, states = self.shape
        return np.arange(states), np.arange(actions)[:, None], self.next_states

    def sum(self, terms: Float[Array, "successors actions states"]) -> Float[Array, "actions states"]:
        return terms.sum(axis=0)

    def max(self, terms: Float[Array, "successors actions states"]) -> Float[Array, "actions states"]:
        return terms.max(axis=0)

    def row(self, state: Int[Array, ""], action: Int[Array, ""]) -> Row:
        return self.next_states[:, action, state], self.probs[:, action, state]

    def merged(self) -> Float[Array, "successors actions states"]:
        def add_successor(so_far: Array, successor: tuple[Array, Array]) -> tuple[Array, None]:
            return so_far + jnp.where(self.next_states == successor[1], successor[0], 0), None

        return jax.lax.scan(add_successor, jnp.zeros_like(self.probs), (self.probs, self.next_states))[0]

    def expect(self, value: PerState) -> PerAction:
        def unrolled(action: int | slice) -> Array:
            places = [(successor, action) for successor in range(len(self.probs))]
            terms = [_weighted_lookup(self.probs[at], self.next_states[at], value) for at in places]
            return functools.reduce(jnp.add, terms)

        if len(self.probs) <= UNROLL:
            return PerAction.build(self.shape[0], unrolled)

        # Accumulating keeps a long list from being gathered whole for every member of a population.
        def add_successor(so_far: Array, successor: tuple[Array, Array]) -> tuple[Array, None]:
            return so_far + _weighted_lookup(*successor, value), None

        nothing = jnp.zeros(self.shape + value.shape[1:], value.dtype)
        return PerAction.of(jax.lax.scan(add_successor, nothing, (self.probs, self.next_states), unroll=4)[0])


class Dense(Transitions):
    """`probs` has the axes (actions, states, next states)."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.probs.shape[-3], self.probs.shape[-2]

    def indices(self) -> tuple[Any, Any, Any]:
        actions, states = self.shape
        return np.arange(states)[:, None], np.arange(actions)[:, None, None], np.arange(states)

    def sum(self, terms: Float[Array, "actions states states"]) -> Float[Array, "actions states"]:
        return terms.sum(axis=2)

    def max(self, terms: Float[Array, "actions states states"]) -> Float[Array, "actions states"]:
        return terms.max(axis=2)

    def row(self, state: Int[Array, ""], action: Int[Array, ""]) -> Row:
        return jnp.arange(self.shape[1]), self.probs[action, state]

    def bounced(self, walls: Bool[Array, "states"]) -> Self:
        staying = (self.probs * walls).sum(axis=2, keepdims=True) * jnp.eye(
            len(walls), dtype=self.probs.dtype
        )
        return self.replace(probs=self.probs * ~walls + staying)

    def expect(self, value: PerState) -> PerAction:
        # Without "highest", GPUs round float32 products to TF32.
        return PerAction.of(jnp.tensordot(self.probs, value, axes=1, precision="highest"))


class Entries(Transitions):
    """`probs` lists the possible transitions; `rows` holds `action * states + state` for each."""

    rows: UInt32[Array, "entries"]
    next_states: UInt32[Array, "entries"]
    size: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def indices(self) -> tuple[Any, Any, Any]:
        action, state = divmod(self.rows, np.uint32(self.size[1]))
        return state, action, self.next_states

    def sum(self, terms: Float[Array, "entries *lanes"]) -> Float[Array, "actions states *lanes"]:
        return self._by_row(jax.ops.segment_sum, terms)

    def max(self, terms: Float[Array, "entries *lanes"]) -> Float[Array, "actions states *lanes"]:
        return self._by_row(jax.ops.segment_max, terms)

    def row(self, state: Int[Array, ""], action: Int[Array, ""]) -> Row:
        return self.next_states, self.probs * (self.rows == action * self.size[1] + state)

    def merged(self) -> Float[Array, "entries"]:
        # Only bouncing lists a next state twice, and that is the state itself.
        state, action, following = self.indices()
        stays = following == state
        return jnp.where(stays, self.sum(jnp.where(stays, self.probs, 0))[action, state], self.probs)

    def _by_row(self, reduce: Callable[..., Array], terms: Array) -> Array:
        rows = reduce(terms, self.rows, self.size[0] * self.size[1], mode="promise_in_bounds")
        return rows.reshape(self.size + terms.shape[1:])

    def expect(self, value: PerState) -> PerAction:
        return PerAction.of(self.sum(_weighted_lookup(self.probs, self.next_states, value)))


def look_up(value: PerState, next_states: Array) -> Array:
    # Unsigned indices that are promised in bounds leave XLA nothing to wrap or mask.
    return value.at[next_states].get(mode="promise_in_bounds")


def padded(probs: Array, like: Array) -> Array:
    """`probs`, with an axis for lanes if it lacks one that `like` has."""
    return probs.reshape(probs.shape + (1,) * (like.ndim - probs.ndim))


def _weighted_lookup(probs: Array, next_states: Array, value: PerState) -> Array:
    found = look_up(value, next_states)
    return padded(probs, found) * found


def suits_dense(entries: int, actions: int, states: int) -> bool:
    """Whether so many transitions are possible that a matrix product beats gathering them."""
    per_row = entries / (actions * states)
    return per_row > UNROLL and per_row * GATHER_COST > states


def store_sparse(matrix: sparse.csr_array) -> Transitions:
    """Store a matrix with the row `state * actions + action` in memory linear in its entries."""
    states = matrix.shape[1]
    actions = matrix.shape[0] // states
    lengths = np.diff(matrix.indptr)
    width = max(int(lengths.max()), 1)
    row = np.repeat(np.arange(len(lengths)), lengths)
    state, action = np.divmod(row, actions)
    if width > UNROLL and width * len(lengths) > MAX_PADDING * matrix.nnz:
        rows = (action * states + state).astype(np.uint32)
        return Entries(matrix.data, rows, matrix.indices.astype(np.uint32), (actions, states))

    place = (np.arange(matrix.nnz) - matrix.indptr[row], action, state)
    probs: Any = np.zeros((width, actions, states), matrix.dtype)
    next_states: Any = np.broadcast_to(np.arange(states, dtype=np.uint32), probs.shape).copy()
    probs[place], next_states[place] = matrix.data, matrix.indices
    return Successors(probs, next_states)
