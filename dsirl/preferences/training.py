"""Fit a network to judged pairs: AdamW on minibatches, until the loss on held-out pairs stops falling."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dsirl.arrays import check_count
from dsirl.preferences.encoding import Segments
from dsirl.solvers.devices import even_chunk

# A minibatch is worked through in pieces of about this many steps: on a CPU, to stay in its cache.
STEPS_AT_ONCE = {"cpu": 400, "accelerator": 2**17}
NO_GAIN = 1e-4  # in the mean loss


@dataclasses.dataclass(frozen=True)
class Schedule:
    batch_size: int
    learning_rate: float
    weight_decay: float
    epochs: int
    patience: int

    def __post_init__(self) -> None:
        for name in "batch_size", "epochs", "patience":
            check_count(name, getattr(self, name))
        if not (0 < self.learning_rate < np.inf and 0 <= self.weight_decay < np.inf):
            raise ValueError("Pass a learning_rate above 0, and a weight_decay of 0 or more.")


class Batch(NamedTuple):
    pairs: Segments  # with the axes (pieces, pairs, 2, steps)
    labels: Float[Array, "pieces pairs"]
    shares: Float[Array, "pieces pairs"]  # of the loss; 0 for a pair that only fills up a piece


class Trained(NamedTuple):
    weights: Any  # those of the best epoch
    losses: Float[np.ndarray, "epochs 2"]  # in training, and on the held-out pairs
    stopped: bool  # before it ran out of epochs


def steps_of(network: Any, weights: Any, segments: Segments, key: Array | None = None) -> tuple[Array, Array]:
    """Each step's reward and weight, for segments along any leading axes. With a key, as in training."""
    shape = segments.mask.shape
    flat = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(shape) - 1 :]), segments)
    rewards, importance = network.apply(weights, flat, training=key is not None, rngs=key)
    return jnp.where(segments.mask, rewards.reshape(shape), 0), importance.reshape(shape)


def lead(rewards: Any, importance: Any) -> Any:
    """The log-odds that segment 1 is preferred."""
    scores = (rewards * importance).sum(axis=-1)
    return scores[..., 1] - scores[..., 0]


def cross_entropy(lead: Any, labels: Any) -> Any:
    return lead.__array_namespace__().logaddexp(0, lead) - labels * lead


_steps_of = jax.jit(steps_of, static_argnums=0)


def evaluate(
    network: Any, weights: Any, count: int, segments: Callable[[Int[np.ndarray, "chosen"]], Segments]
) -> tuple[np.ndarray, np.ndarray]:
    """`steps_of` for so many things, a piece at a time. `segments` gives those with some numbers."""
    size, weights = _at_once(segments(np.zeros(1, int)).mask.size), jax.device_put(weights)
    pieces = (np.minimum(first + np.arange(size), count - 1) for first in range(0, count, size))
    found = [jax.device_get(_steps_of(network, weights, segments(numbers))) for numbers in pieces]
    rewards, importance = (np.concatenate(parts)[:count].astype(float) for parts in zip(*found, strict=True))
    return rewards, importance


def take(segments: Segments, numbers: Int[np.ndarray, "*chosen"]) -> Segments:
    return jax.tree.map(lambda leaf: leaf[numbers], segments)


def train(
    network: Any,
    pairs: Segments,
    labels: Float[np.ndarray, "pairs"],
    is_held_out: np.ndarray,
    schedule: Schedule,
    seed: int,
    report: Callable[[int, float], object],
) -> Trained:
    random, (training, held_out) = (
        np.random.default_rng(seed),
        map(np.flatnonzero, (~is_held_out, is_held_out)),
    )
    key = jax.random.key(seed)
    state = _begin(network, key, take(pairs, np.zeros((), int)))
    size, rates = (
        even_chunk(len(training), schedule.batch_size),
        (schedule.learning_rate, schedule.weight_decay),
    )
    best, best_loss, fruitless, losses = state[0], np.inf, 0, []

    for epoch in range(schedule.epochs):
        order = random.permutation(training)
        sums = []
        for first in range(0, len(order), size):
            numbers = order[first : first + size]
            state, loss = _step(network, state, _batch(pairs, labels, numbers, size), key, rates)
            sums.append(loss * len(numbers))
        found = evaluate(network, state[0], len(held_out), lambda it: take(pairs, held_out[it]))
        loss = cross_entropy(lead(*found), labels[held_out]).mean()
        if not np.isfinite(loss):
            raise ValueError(f"The loss is {loss} after epoch {epoch + 1}. Lower the learning_rate.")
        losses.append((np.sum(sums) / len(order), loss))
        report(epoch + 1, loss)

        fruitless = 0 if loss < best_loss - NO_GAIN else fruitless + 1
        best, best_loss = (state[0], loss) if loss < best_loss else (best, best_loss)
        if fruitless >= schedule.patience:
            break
    return Trained(jax.device_get(best), np.array(losses), fruitless >= schedule.patience)


def _at_once(steps: int) -> int:
    return max(STEPS_AT_ONCE["cpu" if jax.default_backend() == "cpu" else "accelerator"] // steps, 1)


def _batch(pairs: Segments, labels: np.ndarray, numbers: Int[np.ndarray, "chosen"], size: int) -> Batch:
    piece = even_chunk(size, _at_once(pairs.mask[0].size))
    places = np.arange(-(-size // piece) * piece).reshape(-1, piece)
    filled = numbers[places % len(numbers)]
    shares = (places < len(numbers)) / len(numbers)
    return Batch(take(pairs, filled), labels[filled].astype(np.float32), shares.astype(np.float32))  # type: ignore[arg-type]


def _optimizer(learning_rate: Any = 0.0, weight_decay: Any = 0.0) -> Any:
    import optax

    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate, weight_decay=weight_decay))


@functools.partial(jax.jit, static_argnums=0)
def _begin(network: Any, key: Array, example: Segments) -> tuple[Any, Any, Array]:
    weights = network.init(key, example)
    return weights, _optimizer().init(weights), jnp.int32(0)


@functools.partial(jax.jit, static_argnums=0)
def _step(
    network: Any, state: tuple, batch: Batch, key: Array, rates: tuple[float, float]
) -> tuple[tuple, Array]:
    weights, moments, count = state

    def loss(weights: Any, piece: Batch, key: Array) -> Array:
        return cross_entropy(lead(*steps_of(network, weights, piece.pairs, key)), piece.labels) @ piece.shares

    def add(so_far: Any, inputs: tuple[Batch, Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, so_far, jax.value_and_grad(loss)(weights, *inputs)), None

    keys = jax.random.split(jax.random.fold_in(key, count), len(batch.labels))
    nothing = jnp.float32(0), jax.tree.map(jnp.zeros_like, weights)
    (value, gradient), _ = jax.lax.scan(add, nothing, (batch, keys))
    updates, moments = _optimizer(*rates).update(gradient, moments, weights)
    return (jax.tree.map(jnp.add, weights, updates), moments, count + 1), value
