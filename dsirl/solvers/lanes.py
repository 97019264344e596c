"""Run a population along the last axis, whichever way it was vmapped.

`jax.vmap` puts its axis first, where every member gathers its successors one number at a time. With
the members last, one index fetches a contiguous row for all of them, and a sweep vectorises.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Int

from dsirl.arrays import PerState
from dsirl.mdp import PerAction, Transitions
from dsirl.mdp.storage import Dense
from dsirl.solvers.devices import backend


def count_lanes(tree: Any) -> int:
    """The size of the population, given that every leaf ends in that size or in 1."""
    return max(leaf.shape[-1] for leaf in jax.tree.leaves(tree))


def in_lanes(function: Callable[..., Any], *args: Any, max_lanes: int | None = None) -> Any:
    """Call `function` with a last axis on every leaf, into which all enclosing vmaps are merged.

    A leaf that the whole population shares has a last axis of length 1. Every result must have the full
    length. `function` must close over no traced number, and is not differentiable. On a CPU, a vmap that
    would exceed `max_lanes` is split into chunks that run in sequence.
    """
    population = custom_vmap(jax.jit(function))  # each vmap traces it again, unless the shapes recur

    @population.def_vmap
    def _(size: int, batched: list, *args: Any) -> tuple[Any, Any]:
        lanes = count_lanes(args)
        limit = 1 if _differ_in_dynamics(batched) else max(max_lanes // lanes, 1) if max_lanes else size + 1
        if backend() == "cpu" and (limit == 1 or limit < size):
            chunk_size = max(divisor for divisor in range(1, limit + 1) if size % divisor == 0)
            results = _in_turn(population, args, tuple(batched), chunk_size)
            return results, jax.tree.map(lambda _: True, results)

        def merge(leaf: Array, is_batched: bool) -> Array:
            if not is_batched and leaf.shape[-1] == 1:
                return leaf
            leaf = jnp.moveaxis(leaf, 0, -2) if is_batched else leaf[..., None, :]
            return jnp.broadcast_to(leaf, (*leaf.shape[:-2], size, lanes)).reshape(*leaf.shape[:-2], -1)

        def split(leaf: Array) -> Array:
            return jnp.moveaxis(leaf.reshape(*leaf.shape[:-1], size, lanes), -2, 0)

        results = population(*jax.tree.map(merge, args, tuple(batched)))
        return jax.tree.map(split, results), jax.tree.map(lambda _: True, results)

    results = population(*jax.tree.map(lambda leaf: jnp.asarray(leaf)[..., None], args))
    return jax.tree.map(lambda leaf: leaf[..., 0], results)


def _differ_in_dynamics(batched: Any) -> bool:
    """Then the members have no row to fetch together, and each is ten times faster alone, in the cache."""
    nodes = jax.tree.leaves(batched, is_leaf=lambda node: isinstance(node, Transitions))
    return any(getattr(it, "next_states", it.probs) for it in nodes if isinstance(it, Transitions))


def _in_turn(function: Callable[..., Any], args: Any, batched: Any, chunk_size: int = 1) -> Any:
    def member(own: Any) -> Any:
        return function(*jax.tree.map(lambda shared, it: shared if it is None else it, args, own))

    varying = jax.tree.map(lambda leaf, varies: leaf if varies else None, args, batched)
    return jax.lax.map(member, varying, batch_size=chunk_size if chunk_size > 1 else None)


def serialize_vmap(function: Callable[..., Any], shared: Any, *args: Any) -> Any:
    """Call `function(shared, *args)`. On a CPU, a vmap over `shared` runs its elements in sequence."""
    if backend() != "cpu":
        return function(shared, *args)
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, batched: list, *inputs: Any) -> tuple[Any, Any]:
        if any(jax.tree.leaves(batched[0])):
            results = _in_turn(wrapped, inputs, tuple(batched))
        else:
            axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
            results = serialize_vmap(jax.vmap(function, axes), *inputs)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped(shared, *args)


def one_lane(tree: Any, lane: Int[Array, ""]) -> Any:
    """One member of a population, as a population of one."""

    def select(leaf: Array) -> Array:
        return leaf if leaf.shape[-1] == 1 else jax.lax.dynamic_slice_in_dim(leaf, lane, 1, -1)

    return jax.tree.map(select, tree)


def update_lanes(
    results: Any, wanted: Bool[Array, "lanes"], compute: Callable[[Array], Any], max_chunk_size: int = 1
) -> Any:
    """Overwrite the wanted lanes of `results` with `compute(lane)`. The others cost nothing.

    A CPU computes them one by one, and an accelerator up to `max_chunk_size` at once.
    """
    chunk_size = 1 if backend() == "cpu" else min(max_chunk_size, len(wanted))
    if chunk_size > 1:
        return _update_in_chunks(results, wanted, compute, chunk_size)
    lanes = jnp.flatnonzero(wanted, size=len(wanted))

    def update(turn: Int[Array, ""], results: Any) -> Any:
        lane = lanes[turn]
        return jax.tree.map(lambda old, new: old.at[..., lane].set(new[..., 0]), results, compute(lane))

    return jax.lax.fori_loop(0, wanted.sum(), update, results)


def _update_in_chunks(
    results: Any, is_selected: Bool[Array, "lanes"], compute: Callable[[Array], Any], chunk_size: int
) -> Any:
    # The last chunk repeats the first selected element, which writes the same result again.
    padded_size = -(-len(is_selected) // chunk_size) * chunk_size
    indices = jnp.flatnonzero(is_selected, size=padded_size, fill_value=is_selected.argmax())
    chunks = indices.reshape(-1, chunk_size)

    def update(chunk_index: Int[Array, ""], results: Any) -> Any:
        chunk = chunks[chunk_index]
        updates = jax.vmap(compute, out_axes=-1)(chunk)
        return jax.tree.map(lambda old, new: old.at[..., chunk].set(new[..., 0, :]), results, updates)

    return jax.lax.fori_loop(0, -(-is_selected.sum() // chunk_size), update, results)


def materialised(function: Callable[[Any], Any], argument: Any, count: Int[Array, ""]) -> Any:
    """`function(argument)`, computed once and stored. `count` is any traced number that is 0 or more.

    XLA would otherwise recompute it inside each of its readers. Its CPU backend may ignore a barrier, but
    fuses nothing across a branch. On a GPU a branch would make the host wait for its predicate.
    """
    if backend() != "cpu":
        return jax.lax.optimization_barrier(function(argument))
    return jax.lax.cond(count >= 0, function, lambda x: jax.tree.map(jnp.zeros_like, function(x)), argument)


def repeated(step: Callable[[Array, Any], Any], start: Any, count: Int[Array, ""], most: int) -> Any:
    """`fori_loop(0, count, step, start)`. A GPU runs a loop without the host only if its length is known."""
    if backend() == "cpu":
        return jax.lax.fori_loop(0, count, step, start)

    def masked(turn: Int[Array, ""], old: Any) -> Any:
        return jax.tree.map(functools.partial(jnp.where, turn < count), step(turn, old), old)

    return jax.lax.fori_loop(0, most, masked, start)


def look(function: Callable[..., Any], transitions: Transitions, value: PerState, *args: Any) -> Any:
    """`function(transitions, value, *args)`, inside `in_lanes` or outside it.

    The function sees indices without lanes, and probabilities with them only where the members differ.
    """
    if value.ndim == 1:
        return function(transitions, value, *args)
    shared = transitions if isinstance(transitions, Dense) else transitions.replace(probs=value[..., :1])
    if count_lanes(shared) == 1:
        return function(_squeezed(transitions), value, *args)
    return vmap_lanes(function, transitions, value, *args)


def vmap_lanes(function: Callable[..., Any], *args: Any) -> Any:
    """Inside `in_lanes`, apply a `function` that expects no batch axis to each batch element."""
    axes = jax.tree.map(lambda leaf: None if leaf.shape[-1] == 1 else -1, args)
    return jax.vmap(function, axes, -1, axis_size=count_lanes(args))(*_squeezed(args))


def expect(transitions: Transitions, value: PerState) -> PerAction:
    return look(type(transitions).expect, transitions, value)


def _squeezed(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[..., 0] if leaf.shape[-1] == 1 else leaf, tree)


@custom_vmap
def largest_of_all(count: Int[Array, ""]) -> Int[Array, ""]:
    """The largest count in all enclosing vmaps. It is not batched, so a branch on it stays a branch."""
    return count


@largest_of_all.def_vmap
def _(size: int, batched: list, counts: Int[Array, "members"]) -> tuple[Array, bool]:
    return largest_of_all(counts.max()), False
