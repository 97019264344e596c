"""A number for each transition, for backups that weigh the next states one by one."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dsirl.arrays import UNROLL, PerState, PyTree, total
from dsirl.mdp.per_action import PerAction, elementwise
from dsirl.mdp.process import MDP
from dsirl.mdp.rewards import Laid, Reward, per_transition
from dsirl.mdp.storage import Successors, Transitions, look_up, padded

# Short lists of successors are unrolled, for the reason that actions are. `jax.tree.map` serves both forms.
PerOutcome = tuple[PerAction, ...] | Float[Array, "*transitions"]


class Outcomes(PyTree):
    """Converts between numbers for each state, for each action and for each transition."""

    transitions: Transitions

    @property
    def _unrolled(self) -> bool:
        return isinstance(self.transitions, Successors) and len(self.transitions.probs) <= UNROLL

    def split(self, terms: Float[Array, "*transitions"]) -> PerOutcome:
        """From the layout of the probabilities."""
        return tuple(map(PerAction.of, terms)) if self._unrolled else terms

    def join(self, terms: Any) -> Float[Array, "*transitions"]:
        """The inverse of `split`."""
        return jnp.stack([part.stacked() for part in terms]) if self._unrolled else terms

    def probs(self, like: PerOutcome) -> PerOutcome:
        return jax.tree.map(padded, self.split(self.transitions.probs), like)

    def following(self, value: PerState) -> PerOutcome:
        """The value of the state that each transition leads to."""
        next_states = jnp.broadcast_arrays(*self.transitions.indices())[2].astype(jnp.uint32)
        return jax.tree.map(functools.partial(look_up, value), self.split(next_states))

    def sum(self, terms: Any) -> PerAction:
        return total(terms) if self._unrolled else PerAction.of(self.transitions.sum(terms))

    def highest(self, terms: Any) -> PerOutcome:
        """For each transition, the largest of the terms of its state and action."""
        if self._unrolled:
            return (functools.reduce(functools.partial(elementwise, jnp.maximum), terms),) * len(terms)
        state, action, _ = self.transitions.indices()
        return self.transitions.max(terms)[action, state]


class RewardDistribution(PyTree):
    """The rewards that each transition may pay. A nonlinear backup cannot use their mean.

    If `probs` is not None, its leaves and those of `amounts` have a leading axis of rewards.
    """

    amounts: PerOutcome
    probs: PerOutcome | None

    @classmethod
    def from_reward(cls, reward: Reward, mdp: MDP) -> Self:
        split = Outcomes(mdp.transitions).split
        if isinstance(reward, Laid) and reward.probs is not None:
            return cls(jax.vmap(split)(reward.reward[reward.places]), jax.vmap(split)(reward.probs))
        return cls(split(per_transition(reward, mdp)), None)

    def marginalize(
        self,
        combine: Callable[[Array, Array], Array],
        compute_logit: Callable[[Array], Array] | None,
        next_values: PerOutcome,
    ) -> tuple[PerOutcome, PerOutcome | None]:
        """Return each transition's mean of `combine(reward, next value)`, and its log weight.

        With `compute_logit`, a result x is weighted by exp(compute_logit(x)), and a transition by the mean of
        those weights. Without it there are no log weights.
        """
        tree_map = jax.tree.map
        results = tree_map(combine, self.amounts, next_values)
        logits = None if compute_logit is None else tree_map(compute_logit, results)
        if self.probs is None:
            return results, logits
        probs = tree_map(padded, self.probs, results)
        if logits is not None:
            joint_logits = tree_map(_add_log_prob, logits, probs)
            probs = tree_map(functools.partial(jax.nn.softmax, axis=0), joint_logits)
            logits = tree_map(functools.partial(jax.nn.logsumexp, axis=0), joint_logits)
        return tree_map(lambda prob, result: (prob * result).sum(axis=0), probs, results), logits


def _add_log_prob(logit: Array, prob: Array) -> Array:
    # The padding has probability 0, where the logarithm's derivative would give NaN.
    return logit + jnp.log(jax.lax.stop_gradient(prob))
