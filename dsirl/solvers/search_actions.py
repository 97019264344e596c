"""The choice rules of `Actions`, arranged for the forward derivatives and short loops of a search."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dsirl.arrays import PerState, Scalar
from dsirl.mdp import Actions, PerAction, elementwise
from dsirl.mdp.actions import TIE_ULPS
from dsirl.mdp.per_action import apply_fusion_barrier

# Stands for 0 in `soft_max`: it changes no value, and its inverse square does not overflow.
MIN_TEMPERATURE = 1e-30


class SearchActions(Actions):
    """Computes each exponential once, and leaves ties out of the derivative of a softmax."""

    def soft_max(self, q: PerAction, temperature: Scalar) -> PerState:
        best = self.max(jax.lax.stop_gradient(q))
        temperature = jnp.where(temperature > 0, temperature, MIN_TEMPERATURE)
        return best + temperature * _compute_log_sum_exp(self._logits(q - best, temperature))

    def compute_log_policy(self, q: PerAction, temperature: Scalar) -> Float[Array, "states actions"]:
        """Return log softmax(q / temperature); at temperature 0, an even split among the best actions."""
        best = self.max(jax.lax.stop_gradient(q))
        margin = jnp.where(temperature > 0, jnp.inf, 2 * TIE_ULPS * jnp.finfo(best.dtype).eps * abs(best))
        logits = self._logits((q - best) * (temperature > 0), temperature)
        table = jax.lax.optimization_barrier(
            elementwise(jnp.where, q >= best - margin, logits, -jnp.inf).stacked()
        )
        return (table - jax.lax.optimization_barrier(_compute_log_sum_exp(PerAction.of(table)))).T


@jax.custom_jvp
def _compute_log_sum_exp(logits: PerAction) -> PerState:
    return jnp.log(apply_fusion_barrier(elementwise(jnp.exp, logits)).sum())


@_compute_log_sum_exp.defjvp
def _differentiate_log_sum_exp(primals: tuple[PerAction], tangents: tuple[PerAction]) -> tuple[Array, Array]:
    weights = apply_fusion_barrier(elementwise(jnp.exp, *primals))
    normalizer = weights.sum()
    return jnp.log(normalizer), (weights * tangents[0]).sum() * (1 / normalizer)
