"""The forms a reward may take, and what each pays for a transition or is worth for an action.

With a horizon, any form may have a leading axis of times. The planner takes one time at a time.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32
from scipy import sparse

from dsirl.arrays import PerState, PyTree, as_real, first_index, is_traced
from dsirl.mdp.checks import as_probabilities
from dsirl.mdp.per_action import PerAction
from dsirl.mdp.process import MDP


class OnArrival(PyTree):
    """A reward that is paid on entering a state, rather than for being in it."""

    reward: Float[Array, "*times states"]

    def __init__(self, reward: Float[ArrayLike, "*times states"]) -> None:
        vars(self)["reward"] = as_real(reward)


class OnTransition(PyTree):
    """A reward for each listed transition, in memory linear in the list. The others pay nothing.

    `mdp.edges()` lists all that can happen. Only `reward` may be traced.

    With `probs`, a transition may be listed several times, and pays one of its rewards at random. `probs` is
    normalized within each transition, so it may hold joint or conditional probabilities, or counts.
    """

    reward: Float[Array, "*times listed"]
    edges: UInt32[Array, "3 listed"]  # state, action and next state, sorted in that order
    probs: Float[Array, "listed"] | None  # None if every transition has one reward
    max_reward_count: int = dataclasses.field(metadata={"static": True})  # of one transition

    def __init__(
        self,
        states: Int[ArrayLike, "listed"],
        actions: Int[ArrayLike, "listed"],
        next_states: Int[ArrayLike, "listed"],
        reward: Float[ArrayLike, "*times listed"],
        *,
        probs: Float[ArrayLike, "listed"] | None = None,
    ) -> None:
        reward = as_real(reward)
        edges = _as_edges((states, actions, next_states), np.shape(reward))
        order = np.lexsort(edges[::-1])
        edges = edges[:, order]
        is_repeat = (edges[:, 1:] == edges[:, :-1]).all(axis=0)
        if probs is not None:
            probs = _as_reward_probs(probs, len(order))[order]
        elif is_repeat.any():
            state, action, following = edges[:, first_index(is_repeat)[0]]
            raise ValueError(
                f"OnTransition lists state {state}, action {action}, next state {following} twice. "
                "Give each transition one reward, or pass each reward's probability in `probs`."
            )
        max_reward_count = int(np.bincount(np.append(0, np.cumsum(~is_repeat))).max())
        vars(self).update(
            reward=reward[..., order],
            edges=edges,
            probs=probs if max_reward_count > 1 else None,
            max_reward_count=max_reward_count,
        )


class Laid(PyTree):
    """An `OnTransition` that has been matched to an MDP's storage.

    Where a transition may have several rewards, `places` and `probs` have a leading axis for them.
    """

    reward: Float[Array, "*times listed+1"]  # the last is what the unlisted pay
    places: Int[Array, "*rewards_and_transitions"]  # in `reward`
    probs: Float[Array, "rewards *transitions"] | None = None  # P(reward | transition)

    @classmethod
    def of(cls, listed: OnTransition, mdp: MDP) -> Self:
        return cls.matching(listed, mdp.transitions.indices())

    @classmethod
    def matching(cls, listed: OnTransition, keys: tuple[Any, Any, Any]) -> Self:
        # A binary search on all three keys, since their product can overflow 32 bits.
        wanted = jnp.broadcast_arrays(*(jnp.asarray(key, jnp.uint32) for key in keys))
        edges, count = jnp.asarray(listed.edges), listed.edges.shape[-1]

        def narrow(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) // 2
            before = jnp.zeros(middle.shape, bool)
            for keys, key in zip(edges[::-1], wanted[::-1], strict=True):
                before = jnp.where(keys[middle] == key, before, keys[middle] < key)
            return jnp.where(before, middle + 1, low), jnp.where(before, high, middle)

        def is_match(indices: Int[Array, "*transitions"]) -> Bool[Array, "*transitions"]:
            return (indices < count) & (edges[:, indices] == jnp.stack(wanted)).all(axis=0)

        first = jnp.zeros(wanted[0].shape, jnp.int32)
        _, places = jax.lax.fori_loop(0, count.bit_length(), narrow, (first, first + count - 1))
        places = jnp.where(is_match(places), places, count)
        reward = jnp.concatenate([listed.reward, jnp.zeros_like(listed.reward[..., :1])], axis=-1)
        if listed.probs is None:
            return cls(reward, places)

        # A transition's rewards are adjacent. Padding repeats the first one with probability 0.
        indices = jax.vmap(places.__add__)(jnp.arange(listed.max_reward_count, dtype=jnp.int32))
        is_used = jax.vmap(is_match)(indices).at[0].set(True)
        indices = jnp.where(is_used, indices, places)
        weights = jnp.where(is_used, jnp.append(listed.probs, 1)[indices], 0)
        return cls(reward, indices, weights / weights.sum(axis=0))

    def compute_mean(self, *times: Int[Array, "*transitions"]) -> Float[Array, "*transitions"]:
        """E[reward | transition]. Pass `times` if `reward` has that axis."""
        amounts = jnp.asarray(self.reward)[*times, self.places]
        return amounts if self.probs is None else (self.probs * amounts).sum(axis=0)


Wrapped = OnArrival | OnTransition | Laid
Reward = Float[ArrayLike, "*axes"] | Wrapped


def as_reward(name: str, reward: Any) -> Any:
    """A reward as users give it, in one of the forms above."""
    if not sparse.issparse(reward):
        return reward if isinstance(reward, Wrapped) else as_real(reward)
    if reward.ndim != 2 or reward.shape[0] % reward.shape[1]:
        raise ValueError(
            f"Sparse {name} has shape {reward.shape}. Pass (states * actions, states), as for transitions."
        )
    # Listing the last cell, if only as 0, keeps the shape, which is later checked against the MDP's.
    entries, last = sparse.coo_array(reward), np.subtract(reward.shape, 1)
    cells = np.column_stack([entries.coords, last])
    entries = sparse.coo_array((np.append(entries.data, 0), cells), shape=reward.shape)
    entries.sum_duplicates()
    states, actions = np.divmod(entries.row, reward.shape[0] // reward.shape[1])
    return OnTransition(states, actions, entries.col, entries.data)


def numbers_of(reward: Reward) -> Any:
    """The array that holds the amounts."""
    return reward.reward if isinstance(reward, Wrapped) else reward


def map_reward(function: Callable[[Array], Array], reward: Reward) -> Reward:
    """A reward of the same form, with `function` applied to its amounts."""
    numbers = function(numbers_of(reward))
    return reward.replace(reward=numbers) if isinstance(reward, Wrapped) else numbers


def check_reward_shape(name: str, reward: Reward, mdp: MDP) -> None:
    shape, shapes = np.shape(numbers_of(reward)), _steady_shapes(reward, mdp)
    if shape not in shapes and not varies_in_time(reward, mdp):
        form = f"is {type(reward).__name__} of" if isinstance(reward, Wrapped) else "has"
        times = f", with or without a leading axis of {mdp.horizon} times" if mdp.horizon else ""
        raise ValueError(
            f"{name} {form} shape {shape}, but the MDP has {mdp.n_states} states and {mdp.n_actions} "
            f"actions. Pass {' or '.join(map(str, shapes))}{times}; for many rewards at once, use "
            "solve_batch or jax.vmap."
        )
    if shape == (mdp.horizon,) * 3 and shape in shapes:
        raise ValueError(
            f"{name} has shape {shape}, which could be (times, states, actions) or (states, actions, "
            "states). Broadcast it to (times, states, actions, states)."
        )
    if isinstance(reward, OnTransition) and not is_traced(reward.edges):
        sizes = np.array([[mdp.n_states], [mdp.n_actions], [mdp.n_states]])
        if (outside := (np.asarray(reward.edges) >= sizes).any(axis=0)).any():
            state, action, following = reward.edges[:, first_index(outside)[0]]
            raise ValueError(
                f"{name} lists state {state}, action {action}, next state {following}, but the MDP has "
                f"{mdp.n_states} states and {mdp.n_actions} actions. Number both from 0."
            )


def varies_in_time(reward: Reward, mdp: MDP) -> bool:
    shape, shapes = np.shape(numbers_of(reward)), _steady_shapes(reward, mdp)
    return shape not in shapes and shape[:1] == (mdp.horizon,) and shape[1:] in shapes


def at_time(reward: Reward, time: Int[Array, ""], mdp: MDP) -> Reward:
    return map_reward(lambda numbers: numbers[time], reward) if varies_in_time(reward, mdp) else reward


def per_transition(reward: Reward, mdp: MDP) -> Float[Array, "*transitions"]:
    """E[reward | state, action, next state], laid out as the MDP's probabilities are."""
    if isinstance(reward, Laid):
        return reward.compute_mean()
    numbers, indices = jnp.asarray(numbers_of(reward)), mdp.transitions.indices()
    paid = numbers[indices[2]] if isinstance(reward, OnArrival) else numbers[indices[: numbers.ndim]]
    return jnp.broadcast_to(paid, mdp.transitions.probs.shape)


def expected_reward(reward: Reward, mdp: MDP) -> PerAction | PerState:
    """E[reward | state, action]. A reward on states stays one number a state, which is less to read."""
    if isinstance(reward, OnArrival):
        return mdp.transitions.expect(reward.reward)
    if isinstance(reward, Wrapped) or np.ndim(reward) == 3:
        return PerAction.of(mdp.transitions.sum(mdp.transitions.probs * per_transition(reward, mdp)))
    table = jnp.asarray(reward)
    return table if table.ndim == 1 else PerAction.of(table.T)


def realised(reward: Reward, mdp: MDP, time: Array, state: Array, action: Array, following: Array) -> Array:
    """What each of some steps paid. Where the state that follows is -1, what it was expected to."""
    varies, numbers = varies_in_time(reward, mdp), jnp.asarray(numbers_of(reward))
    when = (time,) * varies
    if not isinstance(reward, Wrapped) and numbers.ndim - varies == 1:
        # An unknown next state may be terminal, and then it pays too, unless the horizon comes first.
        has_next_step = time + 1 < mdp.horizon if mdp.horizon else True
        next_time = time + has_next_step
        on_termination = realised(OnArrival(numbers * mdp.terminal), mdp, next_time, state, action, following)
        return numbers[*when, state] + jnp.where((following < 0) & has_next_step, on_termination, 0)
    if isinstance(reward, OnTransition):
        listed = Laid.matching(reward, (state, action, following))
        paid, reward = listed.compute_mean(*when), Laid.of(reward, mdp)
    else:
        keys = (following,) if isinstance(reward, OnArrival) else (state, action, following)
        paid = numbers[(*when, *keys)[: numbers.ndim]]

    def table(time: Any) -> Array:
        return expected_reward(at_time(reward, time, mdp), mdp).table()  # type: ignore[union-attr]

    expected = (jax.vmap(table)(jnp.arange(len(numbers))) if varies else table(0))[*when, state, action]
    return jnp.where(jnp.asarray(mdp.terminal)[state], 0, jnp.where(following < 0, expected, paid))


def _steady_shapes(reward: Reward, mdp: MDP) -> list[tuple[int, ...]]:
    states, actions = mdp.n_states, mdp.n_actions
    if isinstance(reward, OnArrival):
        return [(states,)]
    if isinstance(reward, Wrapped):
        return [np.shape(reward.reward)[-1:]]
    return [(states,), (states, actions), (states, actions, states)]


def _as_edges(columns: tuple[Any, Any, Any], shape: tuple[int, ...]) -> UInt32[np.ndarray, "3 listed"]:
    if is_traced(columns):
        raise ValueError("OnTransition needs to know its transitions: list them outside jit, with NumPy.")
    arrays = [np.asarray(column) for column in columns]
    if not shape or 0 in shape or any(it.shape != shape[-1:] or it.dtype.kind not in "iu" for it in arrays):
        raise ValueError(
            f"OnTransition got indices of shapes {[it.shape for it in arrays]} and rewards of shape {shape}. "
            "Pass three flat, non-empty arrays of integers and one of rewards, all of one length."
        )
    edges = np.stack(arrays)
    if edges.min() < 0 or edges.max() >= 2**32:
        raise ValueError("OnTransition got an index that is out of range. Number states and actions from 0.")
    return edges.astype(np.uint32)


def _as_reward_probs(probs: Any, listed_count: int) -> Float[np.ndarray, "listed"]:
    if is_traced(probs):
        raise ValueError("OnTransition got traced `probs`. Compute them outside jit, with NumPy.")
    probs = as_probabilities("probs", probs)
    if probs.shape != (listed_count,):
        raise ValueError(
            f"OnTransition got probs of shape {probs.shape}. Pass one for each reward: ({listed_count},)."
        )
    if (invalid_mask := ~(np.isfinite(probs) & (probs > 0))).any():
        (index,) = first_index(invalid_mask)
        raise ValueError(
            f"OnTransition got probs[{index}] = {probs[index]:g}. Pass positive, finite numbers, and omit "
            "rewards that have probability 0."
        )
    return probs
