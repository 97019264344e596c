"""Biases of planning (Chan, Critch and Dragan, 2021), for Rational, Soft and Boltzmann.

Each changes one part of q(s, a) = Σ_s' belief(s') combine(utility(r(s, a, s')), V(s')). To write your own,
subclass `Belief`, `Utility`, `Combine`, `Attention` or `Foresight`.
"""

import jax.numpy as jnp
from jaxtyping import Array

from dsirl.agents.distortion import Attention, Belief, Bias, Combine, Foresight, Utility
from dsirl.agents.numbers import FINITE, NON_NEGATIVE, SHARE, Range, within
from dsirl.arrays import Number, PerState, Scalar, StateMask
from dsirl.solvers.repeats import MAX_REPEATS

__all__ = [
    "Attention",
    "Belief",
    "Bias",
    "Combine",
    "Extremal",
    "Foresight",
    "Hyperbolic",
    "IllusionOfControl",
    "Myopic",
    "Optimism",
    "Prospect",
    "Utility",
]

STEPS = Range(
    lambda x: (x >= 1) & (x <= MAX_REPEATS) & (x % 1 == 0),
    f"Use a whole number from 1 to {MAX_REPEATS:,}; to look further, leave the bias out.",
)


class IllusionOfControl(Belief):
    """belief ∝ P^n. Above 1 the likeliest outcome seems certain; at 0 all possible ones seem alike."""

    n: Number = within(NON_NEGATIVE)

    def __call__(self, probability: Array) -> Array:
        return self.n * jnp.log(probability)


class Optimism(Attention):
    """belief ∝ P exp(ω outcome). Below 0 it is pessimism."""

    omega: Number = within(FINITE)
    shifts = True

    def __call__(self, outcome: Array) -> Array:
        return self.omega * outcome


class Prospect(Utility):
    """log(1 + r) for gains, and -c log(1 + |r|) for losses."""

    c: Number = within(NON_NEGATIVE)

    def __call__(self, reward: Array) -> Array:
        return jnp.log1p(jnp.maximum(reward, 0)) - self.c * jnp.log1p(jnp.maximum(-reward, 0))


class Extremal(Combine):
    """max(r, (1 - α) r + α V): the peak counts, rather than the sum. It replaces the discount."""

    alpha: Number = within(SHARE)
    contracts = True

    def __call__(self, utility: Array, value: Array) -> Array:
        return (1 - self.alpha) * utility + self.alpha * jnp.maximum(utility, value)

    def rate(self) -> Scalar | float:
        return self.alpha


class Hyperbolic(Combine):
    """(r + V) / (1 + k V). It replaces the discount, and suits rewards that are 0 or more."""

    k: Number = within(NON_NEGATIVE)

    def __call__(self, utility: Array, value: Array) -> Array:
        return (utility + value) / (1 + self.k * value)

    def discount(self) -> Scalar | float:
        return (self.k == 0) * 1.0

    def admits(self, value: PerState) -> StateMask:
        return 1 + self.k * value > 0


class Myopic(Foresight):
    """Looks only so many steps ahead, and plans afresh at each step."""

    steps: Number = within(STEPS)

    def __call__(self) -> Number:
        return self.steps
