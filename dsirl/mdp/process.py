"""The MDP: dynamics only. Rewards and discounts belong to the agent."""

import dataclasses
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from scipy import sparse

from dsirl.arrays import PyTree, as_array, check_count, is_traced
from dsirl.mdp import checks
from dsirl.mdp.actions import Actions
from dsirl.mdp.per_action import PerAction
from dsirl.mdp.storage import Dense, Successors, Transitions, store_sparse, suits_dense
from dsirl.memory import check_memory


class MDP(PyTree):
    """A finite Markov decision process. It is a pytree, and its numbers may be traced or batched.

    Args:
        transitions: P(next state | state, action), as a dense array or as a SciPy sparse matrix with
            the row `state * actions + action`. Rows of terminal states and forbidden actions are ignored.
        terminal: The states that nothing follows, and in which no choice is made.
        allowed: The actions that may be taken in each state; by default, all.
        initial: Where simulated episodes start; by default, uniformly over the non-terminal states.
        horizon: The number of choices after which all ends; by default, there is no such limit.
        storage: "auto" keeps lists of successors unless a matrix product is faster. "dense" and "sparse"
            insist. A traced array always stays dense.
    """

    transitions: Transitions
    terminal: Bool[Array, "states"]
    initial: Float[Array, "states"]
    actions: Actions
    horizon: int | None = dataclasses.field(metadata={"static": True})

    def __init__(
        self,
        transitions: Float[ArrayLike, "states actions states"] | sparse.sparray | sparse.spmatrix,
        *,
        terminal: Bool[ArrayLike, "states"] | None = None,
        allowed: Bool[ArrayLike, "states actions"] | None = None,
        initial: Float[ArrayLike, "states"] | None = None,
        horizon: int | None = None,
        storage: Literal["auto", "dense", "sparse"] = "auto",
    ) -> None:
        if storage not in ("auto", "dense", "sparse"):
            raise ValueError(f'storage is {storage!r}; choose "auto", "dense" or "sparse".')
        probs = checks.as_probabilities("transitions", transitions)
        if sparse.issparse(probs):
            checks.check_sparse_shape(probs.shape)
            states, actions = probs.shape[1], probs.shape[0] // probs.shape[1]
        else:
            checks.check_dense_shape(probs.shape)
            states, actions, _ = probs.shape
        used = self._set_masks(states, actions, terminal, allowed, initial, horizon)
        vars(self)["transitions"] = _store(probs, used, storage)

    @classmethod
    def from_successors(
        cls,
        next_states: Int[ArrayLike, "states actions *successors"],
        probs: Float[ArrayLike, "states actions successors"] | None = None,
        *,
        terminal: Bool[ArrayLike, "states"] | None = None,
        allowed: Bool[ArrayLike, "states actions"] | None = None,
        initial: Float[ArrayLike, "states"] | None = None,
        horizon: int | None = None,
    ) -> Self:
        """An MDP from the states that may follow each state and action, and their probabilities.

        A deterministic MDP needs only `next_states`, of shape (states, actions). A successor may be
        listed twice, and a short list may be padded with any state at probability 0.
        """
        following, chances = _as_successors(next_states, probs)
        states, actions, _ = following.shape
        mdp = cls._assemble()
        used = mdp._set_masks(states, actions, terminal, allowed, initial, horizon)
        chances = checks.normalise_dense(chances, used)
        if is_traced(following, chances):
            outside = (following < 0) | (following >= states)
            chances = jnp.where(outside & (chances > 0), jnp.nan, chances)
        else:
            checks.check_next_states(following, chances > 0)
        following = following.clip(0, states - 1).astype(np.uint32)
        vars(mdp)["transitions"] = Successors(chances.T.copy(), following.T.copy())
        return mdp

    def _set_masks(
        self, states: int, actions: int, terminal: Any, allowed: Any, initial: Any, horizon: Any
    ) -> Any:
        """Store all but the transitions, and return which of their rows matter."""
        terminal = np.zeros(states, bool) if terminal is None else terminal
        terminal = checks.as_mask("terminal", terminal, (states,), "(states,)")
        used = ~terminal[:, None] & np.ones(actions, bool)
        if allowed is not None:
            allowed = checks.as_mask("allowed", allowed, (states, actions), "(states, actions)")
            allowed = allowed | terminal[:, None]
            if not is_traced(allowed):
                checks.check_some_action(allowed)
            used, allowed = used & allowed, PerAction.of(allowed.T.copy())
        vars(self).update(
            terminal=terminal, initial=checks.as_initial(initial, terminal), actions=Actions(allowed)
        )
        vars(self)["horizon"] = _as_horizon(horizon)
        return used

    def with_horizon(self, horizon: int | None) -> Self:
        """The same dynamics, ending after so many choices; or with `None`, without such a limit."""
        return self.replace(horizon=_as_horizon(horizon))

    @property
    def n_states(self) -> int:
        return self.transitions.shape[1]

    @property
    def n_actions(self) -> int:
        return self.transitions.shape[0]

    @property
    def plan_shape(self) -> tuple[int, ...]:
        """The shape of a plan's policy: (states, actions), after the times if there is a horizon."""
        return (*([self.horizon] if self.horizon else []), self.n_states, self.n_actions)

    @property
    def allowed(self) -> Bool[Array | np.ndarray, "states actions"]:
        """The actions that may be taken. A terminal state lists all, as its policy is uniform."""
        if self.actions.allowed is None:
            return np.ones((self.n_states, self.n_actions), bool)
        return self.actions.allowed.table()

    def to_sparse(self) -> sparse.csr_array:
        """The transitions as a SciPy matrix. Terminal states and forbidden actions have empty rows."""
        return self.transitions.to_sparse()

    def edges(self) -> tuple[Int[np.ndarray, "edges"], Int[np.ndarray, "edges"], Int[np.ndarray, "edges"]]:
        """The state, action and next state of every transition that can happen, sorted in that order."""
        rows, next_states = self.to_sparse().tocoo().coords
        states, actions = np.divmod(rows, self.n_actions)
        return states, actions, next_states

    def is_valid(self) -> Bool[Array, ""]:
        """What construction could not check of traced numbers."""
        sums = self.transitions.sum(self.transitions.probs).T
        fine = self.terminal[:, None] | ~self.allowed | (abs(sums - 1) <= checks.ROW_TOLERANCE)
        return fine.all() & jnp.any(self.allowed, axis=1).all()

    def __repr__(self) -> str:
        if not hasattr(self.transitions.probs, "shape"):
            return "MDP(placeholders)"
        horizon = f", horizon {self.horizon}" if self.horizon else ""
        return f"MDP({self.n_states} states, {self.n_actions} actions{horizon})"


def _as_horizon(horizon: Any) -> int | None:
    return None if horizon is None else check_count("horizon", horizon)


def _store(probs: Any, used: Any, storage: str) -> Transitions:
    states, actions = used.shape

    def wants_sparse(entries: int) -> bool:
        return storage == "sparse" or (storage == "auto" and not suits_dense(entries, actions, states))

    if sparse.issparse(probs):
        if is_traced(used):
            used = np.asarray(abs(probs).sum(axis=1)).reshape(states, actions) != 0
        probs = checks.normalise_sparse(probs, used)
        if wants_sparse(probs.nnz):
            return store_sparse(probs)
        check_memory(
            2 * probs.dtype.itemsize * states**2 * actions, "Dense transitions", 'Pass storage="auto".'
        )
        probs = probs.toarray().reshape(states, actions, states)
    else:
        probs = checks.normalise_dense(probs, used)
        if not is_traced(probs) and wants_sparse(int(np.count_nonzero(probs))):
            return store_sparse(sparse.csr_array(probs.reshape(-1, states)))
    return Dense(probs.swapaxes(0, 1).copy())


def _as_successors(next_states: Any, probs: Any) -> tuple[Any, Any]:
    following = as_array(next_states)
    if following.dtype.kind not in "iu" or following.ndim not in (2, 3) or following.size == 0:
        raise ValueError(
            f"next_states is {following.dtype} of shape {following.shape}. Pass integers of shape "
            "(states, actions, successors), or (states, actions) for a deterministic MDP."
        )
    if probs is None:
        if following.ndim == 3 and following.shape[2] > 1:
            raise ValueError("next_states lists several successors; pass their probabilities as `probs`.")
        # Exact in either precision, so it leaves the choice of dtype to the agent.
        probs = np.ones(following.shape, np.float32)
    probs = checks.as_probabilities("probs", probs)
    if probs.shape != following.shape:
        raise ValueError(f"probs has shape {probs.shape}; give it that of next_states, {following.shape}.")
    shape = (*following.shape[:2], -1)
    return following.astype(int).reshape(shape), probs.reshape(shape)
