"""Choice layers: transformations from a plan's policy to the probabilities of observed choices."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

LogProbs = Float[Array, "*num_contexts num_actions"]
Mask = Bool[Array, "*num_contexts num_actions"]


class ChoiceLayer:
    """Changes the log-probabilities of the actions. They are normalised afterwards."""

    uses_previous_action: ClassVar[bool] = False  # whether it needs `repeat_mask`

    def __call__(
        self, params: Mapping[str, Array], log_probs: LogProbs, allowed: Mask, repeat_mask: Mask
    ) -> Any:
        """`repeat_mask` is true for the action that was chosen last."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Lapse(ChoiceLayer):
    """At this rate, the choice is uniform over the allowed actions. Give a number or a parameter's name."""

    rate: str | float

    def __post_init__(self) -> None:
        if not isinstance(self.rate, str) and not 0 <= self.rate <= 1:
            raise ValueError(f"The lapse rate is {self.rate}; pass a probability, or a parameter's name.")

    def __call__(
        self, params: Mapping[str, Array], log_probs: LogProbs, allowed: Mask, repeat_mask: Mask
    ) -> Any:
        rate = resolve_scalar(self.rate, params)
        probs = (1 - rate) * jnp.exp(log_probs) + rate / allowed.sum(axis=-1, keepdims=True)
        # At rate 0 the exponential can underflow. Otherwise the mixture gives the derivative in `rate`.
        is_representable = probs > jnp.finfo(probs.dtype).tiny ** 0.25
        mixed_log_probs = jnp.where(
            is_representable, jnp.log(jnp.where(is_representable, probs, 1)), log_probs
        )
        return jnp.where((rate >= 0) & (rate <= 1), mixed_log_probs, jnp.nan)


@dataclasses.dataclass(frozen=True)
class Habit(ChoiceLayer):
    """Adds this to the log-odds of repeating the last action. Give a number or a parameter's name."""

    strength: str | float
    uses_previous_action = True

    def __call__(
        self, params: Mapping[str, Array], log_probs: LogProbs, allowed: Mask, repeat_mask: Mask
    ) -> Any:
        return log_probs + resolve_scalar(self.strength, params) * repeat_mask


@dataclasses.dataclass(frozen=True)
class _FunctionLayer(ChoiceLayer):
    function: Callable[[Mapping[str, Array], LogProbs], LogProbs]

    def __call__(
        self, params: Mapping[str, Array], log_probs: LogProbs, allowed: Mask, repeat_mask: Mask
    ) -> Any:
        return self.function(params, log_probs)


Choice = ChoiceLayer | Callable[..., Any] | Sequence[ChoiceLayer | Callable[..., Any]] | None


@dataclasses.dataclass(frozen=True)
class ChoiceLayers:
    """A model's `choice`, applied in order."""

    layers: tuple[ChoiceLayer, ...]

    @classmethod
    def from_choice(cls, choice: Choice) -> "ChoiceLayers":
        layers = [] if choice is None else choice if isinstance(choice, list | tuple) else [choice]
        if any(not callable(layer) or isinstance(layer, type) for layer in layers):
            raise ValueError(
                f"choice is {choice!r}; pass a layer such as dsirl.Lapse('lapse'), a function "
                "(params, log_policy) -> log-probabilities, or a list of those."
            )
        return cls(tuple(map(_convert_to_layer, layers)))

    @property
    def uses_previous_action(self) -> bool:
        return any(layer.uses_previous_action for layer in self.layers)

    def __call__(
        self, inputs: tuple[Any, LogProbs, Mask]
    ) -> Float[Array, "num_previous_actions num_policy_rows num_actions"]:
        """One table for no previous action; then, if `uses_previous_action`, one for each action."""
        params, log_probs, allowed = inputs
        num_actions = log_probs.shape[-1]
        num_tables = 1 + num_actions if self.uses_previous_action else 1
        repeat_mask = jnp.eye(num_tables, num_actions, k=-1, dtype=bool)[:, None]
        log_probs = jnp.broadcast_to(log_probs, (len(repeat_mask), *log_probs.shape))
        for layer in self.layers:
            logits = layer(params, log_probs, allowed, repeat_mask)
            log_probs = jax.nn.log_softmax(jnp.where(allowed, logits, -jnp.inf))
        return log_probs


def _convert_to_layer(layer: Any) -> ChoiceLayer:
    return layer if isinstance(layer, ChoiceLayer) else _FunctionLayer(layer)


def resolve_scalar(name_or_value: str | float, params: Mapping[str, Array]) -> Any:
    return params[name_or_value] if isinstance(name_or_value, str) else name_or_value
