"""Maxima, means and choice rules over each state's allowed actions: the vocabulary of a backup."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dsirl.arrays import PerState, PyTree, Scalar
from dsirl.mdp.per_action import PerAction, apply_fusion_barrier, elementwise

# Each q is uncertain by this many ulps of its own terms, and an action is among the best unless another is
# certainly better. An absolute threshold would tie everything far from a reward, where all values are tiny.
TIE_ULPS = 8
# Values that fade towards a true 0 stall a little above the least normal number, each at its own level.
UNDERFLOW = 4096


class Actions(PyTree):
    """The actions of every state.

    Attributes:
        allowed: `None` allows all, at no cost.
        term_size: The total magnitude of the terms that sum to each q, which sets its rounding error. By
            default, that of q itself.
        fuses_ties: Whether XLA may recompute the set of best actions in each operation that reads it.
    """

    allowed: PerAction | None
    term_size: PerAction | None = None
    fuses_ties: bool = dataclasses.field(default=False, metadata={"static": True})

    def mask(self, q: PerAction, fill: float = -jnp.inf) -> PerAction:
        """`q`, with `fill` for the forbidden actions."""
        return q if self.allowed is None else elementwise(jnp.where, self.allowed, q, fill)

    def max(self, q: PerAction) -> PerState:
        """max_a q. At a tie its derivative is that of the even split."""
        return _max(self, q)

    def mean(self, q: PerAction) -> PerState:
        """The mean of q under the uniform policy."""
        return self.mask(q, 0).sum() / self.mask(elementwise(jnp.ones_like, q), 0).sum()

    def soft_max(self, q: PerAction, temperature: Scalar) -> PerState:
        """τ log Σ_a exp(q / τ), which is max_a q at τ = 0."""
        best = self.max(q)
        return best + temperature * _log_sum_exp(self._logits(q - best, temperature))

    def greedy(self, q: PerAction) -> PerAction:
        """The policy that splits evenly among the best actions."""
        best = self._best(q)
        return best * (1 / best.sum())

    def softmax(self, q: PerAction, temperature: Scalar) -> PerAction:
        """The policy proportional to exp(q / τ), which is the greedy one at τ = 0."""
        logits = self._logits(q - jax.lax.stop_gradient(self.mask(q).max()), temperature)
        odds = elementwise(jnp.where, temperature > 0, elementwise(jnp.exp, logits), self._best(q))
        return odds * (1 / odds.sum())

    def log_softmax(self, q: PerAction, temperature: Scalar) -> Float[Array, "states actions"]:
        """The log of the policy proportional to exp(q / τ), for τ > 0."""
        logits = self._logits(q - jax.lax.stop_gradient(self.max(q)), temperature)
        # Subtracted before stacking, the normaliser would be computed once for each action.
        return logits.table() - _log_sum_exp(logits)[:, None]

    def _best(self, q: PerAction) -> PerAction:
        q, size = jax.lax.stop_gradient((q, abs(q) if self.term_size is None else self.term_size))
        floats = jnp.finfo(jax.tree.leaves(q)[0].dtype)
        margin = TIE_ULPS * floats.eps * size
        threshold = self.mask(q - margin).max() - UNDERFLOW * floats.tiny
        best = elementwise(jnp.astype, self.mask(q + margin) >= threshold, floats.dtype)
        # Two copies of q can differ by a fused multiply-add. They may then select different actions, and
        # the policy would not sum to 1.
        return best if self.fuses_ties else apply_fusion_barrier(best)

    def _logits(self, advantage: PerAction, temperature: Scalar) -> PerAction:
        return self.mask(advantage * (1 / jnp.where(temperature > 0, temperature, 1)))


def _log_sum_exp(logits: PerAction) -> PerState:
    return jnp.log(elementwise(jnp.exp, logits).sum())


@jax.custom_jvp
def _max(actions: Actions, q: PerAction) -> PerState:
    return actions.mask(q).max()


@_max.defjvp
def _max_jvp(primals: tuple[Actions, PerAction], tangents: tuple) -> tuple[PerState, PerState]:
    actions, q = primals
    return _max(actions, q), (actions.greedy(q) * tangents[1]).sum()
