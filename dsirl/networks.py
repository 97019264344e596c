"""Neural models of preferences (Kim et al., 2023), for `dsirl.learn_reward`. Importing this imports flax.

Each maps a batch of segments to a reward r and a weight w for each step. A segment's score is Σ w r.
"""

import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from dsirl.arrays import check_count
from dsirl.preferences.encoding import Segments

__all__ = ["LSTM", "MarkovMLP", "PreferenceTransformer"]

PerStep = Float[Array, "segments steps"]
Hidden = Float[Array, "segments steps width"]


class Network(nn.Module):
    is_markov: ClassVar[bool] = False
    has_clock: ClassVar[bool] = False  # whether it knows only the times that it was trained on

    def __call__(self, segments: Segments, *, training: bool = False) -> tuple[PerStep, PerStep]:
        """The rewards and the weights. A reward sees no later step, and padding has weight 0."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        for name in {"width", "layers", "heads"} & vars(self).keys():
            check_count(name, getattr(self, name))
        super().__post_init__()


class MarkovMLP(Network):
    """A reward of the step's state and action alone. Every step has weight 1."""

    width: int = 256
    layers: int = 2
    is_markov: ClassVar[bool] = True

    @nn.compact
    def __call__(self, segments: Segments, *, training: bool = False) -> tuple[PerStep, PerStep]:
        hidden = nn.relu(sum(_embedded(segments, self.width)))
        for _ in range(self.layers - 1):
            hidden = nn.relu(nn.Dense(self.width)(hidden))
        return nn.Dense(1)(hidden)[..., 0], segments.mask.astype(hidden.dtype)


class LSTM(Network):
    """A reward of the steps so far. Every step has weight 1."""

    width: int = 128

    @nn.compact
    def __call__(self, segments: Segments, *, training: bool = False) -> tuple[PerStep, PerStep]:
        seen = nn.relu(sum(_embedded(segments, self.width)))
        memory = nn.RNN(nn.OptimizedLSTMCell(self.width))(seen)
        hidden = nn.relu(nn.Dense(self.width)(jnp.concatenate([seen, memory], axis=-1)))  # type: ignore[list-item]
        return nn.Dense(1)(hidden)[..., 0], segments.mask.astype(hidden.dtype)


class PreferenceTransformer(Network):
    """A causal transformer gives each step a reward, a query and a key. A step's weight is the mean
    attention that it gets from one bidirectional head, so the weights sum to 1."""

    width: int = 256
    layers: int = 1
    heads: int = 4
    dropout: float = 0.1
    has_clock: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads or not 0 <= self.dropout < 1:
            raise ValueError("Make width a multiple of heads, and dropout at least 0 and below 1.")

    @nn.compact
    def __call__(self, segments: Segments, *, training: bool = False) -> tuple[PerStep, PerStep]:
        count, steps = segments.mask.shape
        rate = self.dropout * training
        # It starts blind to time and to the past, with even weights, which overfits less.
        times = nn.Embed(steps, self.width, embedding_init=nn.initializers.zeros)(jnp.arange(steps))
        tokens = jnp.stack([it + times for it in _embedded(segments, self.width)], axis=2)
        hidden = _Dropout(rate)(nn.LayerNorm()(tokens.reshape(count, 2 * steps, self.width)))
        for layer in range(self.layers):
            # Only each step's action token is read in the end, so the last layer skips the states'.
            hidden = _Block(self.heads, rate, 2 if layer == self.layers - 1 else 1)(hidden)
        hidden = nn.LayerNorm()(hidden)

        queries, keys = (
            nn.Dense(self.width, kernel_init=nn.initializers.normal(0.02))(hidden) for _ in range(2)
        )
        attention = _softmax(queries @ keys.mT / math.sqrt(self.width), segments.mask[:, None])
        asking = segments.mask / segments.mask.sum(axis=1, keepdims=True)
        return nn.Dense(1)(hidden)[..., 0], (asking[:, None].astype(hidden.dtype) @ attention)[:, 0]


class _Block(nn.Module):
    """Causal attention and then an MLP, each after a norm. It answers for every `stride`th token."""

    heads: int
    rate: float
    stride: int

    @nn.compact
    def __call__(self, hidden: Hidden) -> Hidden:
        count, tokens, width = hidden.shape
        asked, size = slice(self.stride - 1, None, self.stride), width // self.heads

        def by_head(inputs: Hidden) -> Float[Array, "segments heads tokens size"]:
            return nn.Dense(width)(inputs).reshape(count, -1, self.heads, size).swapaxes(1, 2)

        normed = nn.LayerNorm()(hidden)
        queries, keys, values = by_head(normed[:, asked]), by_head(normed), by_head(normed)
        attention = _softmax(queries / math.sqrt(size) @ keys.mT, jnp.tri(tokens, dtype=bool)[asked])
        mixed = (_Dropout(self.rate)(attention) @ values).swapaxes(1, 2).reshape(count, -1, width)
        hidden = hidden[:, asked] + _Dropout(self.rate)(
            nn.Dense(width, kernel_init=nn.initializers.zeros)(mixed)
        )
        widened = nn.relu(nn.Dense(4 * width)(nn.LayerNorm()(hidden)))
        return hidden + _Dropout(self.rate)(nn.Dense(width)(widened))


class _Dropout(nn.Module):
    """At the nearest rate in 256ths. A byte for each input needs a quarter of flax's random numbers."""

    rate: float

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        if not self.rate:
            return inputs
        words = jax.random.bits(self.make_rng("dropout"), (-(-inputs.size // 4),), jnp.uint32)
        bytes_ = jax.lax.bitcast_convert_type(words, jnp.uint8).ravel()[: inputs.size].reshape(inputs.shape)
        dropped = min(max(round(256 * self.rate), 1), 255)
        return jnp.where(bytes_ >= dropped, inputs * (256 / (256 - dropped)), 0)


def _embedded(segments: Segments, width: int) -> list[Hidden]:
    """The states, and the actions."""
    pairs = zip((segments.states, segments.actions), segments.counts, strict=True)
    return [nn.Embed(count, width)(inputs) if count else nn.Dense(width)(inputs) for inputs, count in pairs]


def _softmax(logits: Array, visible: Bool[Array, "*axes"]) -> Array:
    return jax.nn.softmax(jnp.where(visible, logits, -jnp.inf))
