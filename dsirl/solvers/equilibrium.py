"""Backups in which every system values the choice that the agent will really make.

The choice is by q = Σ_i w_i Q_i, so a fixed point is an equilibrium between the agent's successive selves.
Iteration need not reach one. At temperature 0 there may be only mixed ones, in which some states are
indifferent between actions and take them with just the odds that keep them so.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from dsirl.arrays import Number, PerState, Scalar, StateMask, Values, total
from dsirl.mdp import Actions, PerAction, elementwise
from dsirl.solvers.equation import Backup


class Choice(Backup):
    """V_i = Σ_a π Q_i for one system or two, with π = softmax(Σ_i w_i Q_i / τ). A second w is above 0."""

    weights: tuple[Number, ...]
    temperature: Number | None  # `None` is 0, known before compiling
    shifts = True

    def __call__(self, actions: Actions, q: tuple[PerAction, ...]) -> Values:
        return self.revise(actions, q, ())

    def revise(self, actions: Actions, q: tuple[PerAction, ...], old: Values) -> Values:
        policy = self.policy(actions, q, old)
        return tuple((policy * own).sum() for own in q)

    def policy(self, actions: Actions, q: tuple[PerAction, ...], old: Values) -> PerAction:
        joint = self.joint(q)
        return actions.greedy(joint) if self.temperature is None else actions.softmax(joint, self.noise)

    def joint(self, q: tuple[Any, ...]) -> Any:
        return total(weight * own for weight, own in zip(self.weights, q, strict=True))

    def combine_term_sizes(self, sizes: tuple[PerAction, ...]) -> PerAction:
        return total(abs(weight) * size for weight, size in zip(self.weights, sizes, strict=True))

    @property
    def noise(self) -> Scalar:
        return jnp.zeros_like(self.weights[0]) if self.temperature is None else jnp.asarray(self.temperature)


class Mix(NamedTuple):
    """The part of a traced equilibrium's policy that its q does not determine."""

    policy: PerAction
    log_policy: PerAction  # finite, even for a forbidden action
    held: StateMask  # the states that follow it
    mixing: StateMask  # those of them that must stay indifferent, at temperature 0


class Held(Choice):
    """The states of a mix keep to it, so that iteration evaluates it and settles the other states."""

    mix: Mix

    def policy(self, actions: Actions, q: tuple[PerAction, ...], old: Values) -> PerAction:
        return elementwise(jnp.where, self.mix.held, self.mix.policy, super().policy(actions, q, old))

    def compute_gaps(self, actions: Actions, q: tuple[PerAction, ...]) -> PerState:
        """Return what each state gains by leaving the mix, counting the entropy that noise rewards."""
        worth = self.joint(q) - self.noise * self.mix.log_policy
        gains = actions.max(worth) - (self.mix.policy * worth).sum()
        return jnp.where(self.mix.held, gains, 0)


class Balanced(Choice):
    """An equation that holds at a mixed equilibrium and is smooth there, for its derivatives.

    Mixing moves a state's two values along a line on which their weighted sum is constant. So V1 tells the
    odds, and in a state that mixes, indifference takes the place of V1's own equation. Above temperature 0
    that equation is merely scaled down, as its slope grows like 1/τ.
    """

    mix: Mix
    revises = True

    def repels(self) -> Bool[Array, "*lanes"]:
        return self.mix.held.any(axis=0)

    def policy(self, actions: Actions, q: tuple[PerAction, ...], old: Values) -> PerAction:
        mixing, odds, lean = self.mix.mixing, self.mix.policy, self._lean(q)
        shift = (old[0] - (odds * q[0]).sum()) / jnp.where(mixing, (lean * q[0]).sum(), 1)
        mixed = odds + jnp.where(mixing, shift - jax.lax.stop_gradient(shift), 0) * lean
        return elementwise(
            jnp.where, self.mix.held & (self.noise == 0), mixed, super().policy(actions, q, old)
        )

    def revise(self, actions: Actions, q: tuple[PerAction, ...], old: Values) -> Values:
        new = super().revise(actions, q, old)
        if len(q) == 1:
            return new
        mixing, lean = self.mix.mixing, self._lean(q)
        pull = self.noise * (new[0] - old[0]) + jnp.where(mixing, (lean * self.joint(q)).sum(), 0)
        damping = jax.lax.stop_gradient(self.noise + stiffness(lean, self.weights))
        damped = mixing | (self.mix.held & (self.noise > 0))
        first = jnp.where(damped, old[0] + pull / jnp.where(damped, damping, 1), new[0])
        return first, new[1] + self.weights[0] / self.weights[1] * (new[0] - first)

    def _lean(self, q: tuple[PerAction, ...]) -> PerAction:
        """The change of odds that raises V1."""
        first = jax.lax.stop_gradient(q[0])
        # Twice, since a rare action's share of the mean is lost in rounding the first time.
        for _ in range(2):
            first = first - (self.mix.policy * first).sum()
        return self.mix.policy * first


def stiffness(lean: PerAction, weights: tuple[Number, ...]) -> PerState:
    """τ times the most that a state's V1 moves, through its odds, when all the values move by 1."""
    return abs(lean).sum() * total(weights)
