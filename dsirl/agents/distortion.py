"""The parts of a backup that a bias may change, and the system that they make together.

    q(s, a) = Σ_s' belief(s') combine(utility(r(s, a, s')), V(s'))

A bias subclasses one part. Parts apply in the order in which they stand here.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dsirl.agents.numbers import Numbers
from dsirl.arrays import Number, PerState, Scalar, StateMask, total
from dsirl.mdp import MDP, PerAction, Reward, Transitions, elementwise
from dsirl.mdp.outcomes import Outcomes, PerOutcome, RewardDistribution
from dsirl.mdp.rewards import map_reward
from dsirl.solvers.equation import Character, System
from dsirl.solvers.lanes import look


class Bias(Numbers):
    """A change to one part of a backup. Its rule must be elementwise."""


class Belief(Bias):
    """Distorts the probabilities of the next states. Impossible moves stay impossible."""

    def __call__(self, probability: Array) -> Array:
        """The log of the believed odds."""
        raise NotImplementedError


class Utility(Bias):
    """Distorts each transition's reward, before any expectation is taken."""

    def __call__(self, reward: Array) -> Array:
        raise NotImplementedError


class Combine(Bias):
    """Joins a transition's utility to the next state's value, in place of r + γ V."""

    # Whether the result rises with the value, by at most `rate` times as much. Then `error` is finite.
    contracts: ClassVar[bool] = False

    def __call__(self, utility: Array, value: Array) -> Array:
        raise NotImplementedError

    def rate(self) -> Scalar | float:
        return 1.0

    def discount(self) -> Scalar | float:
        """1 where the rule is r + V, so that the plan must end; otherwise 0."""
        return 0.0

    def admits(self, value: PerState) -> StateMask:
        """Where the rule is defined. A plan fails as soon as a value lies elsewhere."""
        return ~jnp.isnan(value)


class Attention(Bias):
    """Distorts the belief by how each outcome turns out."""

    # Whether adding a constant to every outcome leaves the belief as it is, which lets the loop stop sooner.
    shifts: ClassVar[bool] = False

    def __call__(self, outcome: Array) -> Array:
        """What to add to the log of the believed odds, given combine(utility, V)."""
        raise NotImplementedError


class Foresight(Bias):
    """Cuts planning short."""

    def __call__(self) -> Number:
        """How many backups to make from V = 0."""
        raise NotImplementedError


PARTS = (Belief, Utility, Combine, Attention, Foresight)
Part = TypeVar("Part", bound=Bias)


def of_part(part: type[Part], biases: Sequence[Bias]) -> tuple[Part, ...]:
    return tuple(bias for bias in biases if isinstance(bias, part))


def in_order(biases: Any) -> tuple[Bias, ...]:
    """Check that the biases can be combined, and sort them by part and then by name."""
    listed = tuple(biases) if isinstance(biases, list | tuple) else (biases,)
    for bias in listed:
        if not isinstance(bias, PARTS):
            raise ValueError(f"biases holds {bias!r}; pass a list such as [dsirl.biases.Optimism(0.5)].")
        if sum(type(other) is type(bias) for other in listed) > 1:
            raise ValueError(f"biases holds {type(bias).__name__} twice; keep one.")
    for part, role in (Combine, "replace the discount"), (Foresight, "limit the steps"):
        if len(rivals := of_part(part, listed)) > 1:
            raise ValueError(f"{' and '.join(type(it).__name__ for it in rivals)} both {role}; keep one.")
    by_name = sorted(listed, key=lambda bias: type(bias).__name__)
    return tuple(bias for part in PARTS for bias in of_part(part, by_name))


def system(mdp: MDP, reward: Reward, discount: Any, biases: Sequence[Bias]) -> System:
    """The system of a biased agent. `mdp` is the one that it believes in."""
    for utility in of_part(Utility, biases):
        reward = map_reward(utility, reward)
    plain = System.of(mdp, reward, discount)
    combine, attention = next(iter(of_part(Combine, biases)), None), of_part(Attention, biases)
    if combine is None and not attention:
        return plain
    discount = discount if combine is None else jnp.asarray(combine.discount(), discount.dtype)
    utilities = RewardDistribution.from_reward(reward, mdp)
    return Distorted(plain.reward, plain.payoff, discount, utilities, combine, attention)


class Distorted(System):
    """A system that weighs the next states one by one. Its look-ahead is q itself."""

    utilities: RewardDistribution
    combine: Combine | None
    attention: tuple[Attention, ...]

    @property
    def character(self) -> Character:
        combine, attends = self.combine, bool(self.attention)
        return Character(
            contracts=not attends and (combine is None or combine.contracts),
            shifts=combine is None and all(bias.shifts for bias in self.attention),
            wavers=attends,
            limited=combine is not None and type(combine).admits is not Combine.admits,
        )

    @property
    def rate(self) -> Scalar:
        return (
            self.discount if self.combine is None else jnp.asarray(self.combine.rate(), self.discount.dtype)
        )

    @property
    def gearing(self) -> Scalar:
        return jnp.ones_like(self.discount)

    def admits(self, value: PerState) -> StateMask:
        assert self.combine is not None
        return self.combine.admits(value)

    def q(self, ahead: PerAction) -> PerAction:
        return ahead

    def look_ahead(self, transitions: Transitions, value: PerState) -> PerAction:
        def weigh(transitions: Transitions, value: PerState, system: Distorted) -> PerAction:
            outcomes = Outcomes(transitions)
            return system._weigh(outcomes, outcomes.following(value))

        return look(weigh, transitions, value, self)

    def slopes(self, transitions: Transitions, value: PerState) -> Transitions:
        def differentiate(transitions: Transitions, value: PerState, system: Distorted) -> Array:
            outcomes = Outcomes(transitions)
            q, pull_back = jax.vjp(lambda it: system._weigh(outcomes, it), outcomes.following(value))
            return outcomes.join(*pull_back(elementwise(jnp.ones_like, q)))

        return transitions.replace(probs=look(differentiate, transitions, value, self))

    def _weigh(self, outcomes: Outcomes, following: PerOutcome) -> PerAction:
        each = jax.tree.map
        worth, logits = self.utilities.marginalize(
            self.combine or (lambda r, value: r + self.discount * value),
            (lambda outcome: total(bias(outcome) for bias in self.attention)) if self.attention else None,
            following,
        )
        belief = outcomes.probs(like=worth)
        if not self.attention:
            return outcomes.sum(each(jnp.multiply, belief, worth))

        top = outcomes.highest(each(lambda p, logit: jnp.where(p > 0, logit, -jnp.inf), belief, logits))
        odds = each(_tilt, belief, logits, jax.lax.stop_gradient(top))
        mass = outcomes.sum(odds)
        return outcomes.sum(each(jnp.multiply, odds, worth)) / elementwise(lambda it: it + (it == 0), mass)


def _tilt(probability: Array, logit: Array, top: Array) -> Array:
    # Only an impossible move can exceed the top, and it must not overflow.
    return probability * jnp.exp(jnp.minimum(logit - top, 40))
