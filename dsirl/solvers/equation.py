"""What an agent asks a solver for: values V with V = backup(q), where q = r + γ E[V]."""

import dataclasses
import enum
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from dsirl.arrays import PerState, PerSystem, PyTree, Scalar, StateMask, Values, is_traced
from dsirl.mdp import MDP, Actions, PerAction, Reward, Transitions, elementwise
from dsirl.mdp.rewards import expected_reward
from dsirl.solvers.jacobian import Jacobian
from dsirl.solvers.lanes import expect
from dsirl.solvers.loop import LONG_ROW, SHORT_STRIDE, STRIDE
from dsirl.solvers.status import Status


class Discounting(enum.Enum):
    """What is known of the discounts before compiling, so that code they cannot need is left out."""

    BRISK = enum.auto()  # sweeps are enough
    PATIENT = enum.auto()  # Newton steps may pay
    PERHAPS_NONE = enum.auto()  # and a plan may have to be checked for endings

    @classmethod
    def of(cls, discounts: list[Any], dtype: Any) -> "Discounting":
        known = discounts and not is_traced(discounts)
        highest = max(np.asarray(discount, dtype) for discount in discounts) if known else 1
        return cls.BRISK if highest <= 0.995 else cls.PATIENT if highest < 1 else cls.PERHAPS_NONE


class Character(NamedTuple):
    """What a solver may assume of the way that a system's q follows from its values."""

    contracts: bool = True  # q rises with them, by at most `rate` times as much
    shifts: bool = True  # adding c to all of them adds `rate` times c to q
    wavers: bool = False  # plain iteration tends to cycle, so each sweep goes only half way
    limited: bool = False  # q is defined only for the values that the system `admits`


class System(PyTree):
    """One reward with its discount. Each system has values of its own."""

    reward: PerAction | PerState
    payoff: PerState | Scalar  # what a terminal state is worth
    discount: Scalar
    # Where `reward` is a difference: the total magnitude of its terms.
    reward_size: PerAction | None = dataclasses.field(default=None, kw_only=True)

    @classmethod
    def of(cls, mdp: MDP, reward: Reward, discount: Any) -> "System":
        expected = expected_reward(reward, mdp)
        payoff = jnp.zeros_like(discount) if isinstance(expected, PerAction) else expected
        return System(expected, payoff, discount)

    @property
    def character(self) -> Character:
        return Character()

    @property
    def rate(self) -> Scalar:
        return self.discount

    @property
    def gearing(self) -> Scalar:
        """The derivative of q in the look-ahead."""
        return self.discount

    def admits(self, value: PerState) -> StateMask:
        raise NotImplementedError

    def look_ahead(self, transitions: Transitions, value: PerState) -> PerAction:
        return expect(transitions, value)

    def slopes(self, transitions: Transitions, value: PerState) -> Transitions:
        """The derivative of `look_ahead` in each next state's value, in place of the probabilities."""
        return transitions

    def q(self, ahead: PerAction) -> PerAction:
        """The worth of each action, given the look-ahead."""
        return self.reward + self.discount * ahead

    def compute_term_size(self, q: PerAction) -> PerAction:
        """Return the magnitude of the terms of `q`, which exceeds its own where they cancel."""
        return abs(q) + (abs(self.reward) if self.reward_size is None else self.reward_size)


class Backup(PyTree):
    """A rule that turns each state's q, one for each system, into that state's values."""

    # A rule that rises with q, and by no more than q does, is a contraction: it has one fixed point, which
    # may be approached by any route, and the residual bounds the error. Any other rule is defined by its
    # plain iteration from 0.
    contracts: ClassVar[bool] = False
    # Whether adding a constant to a system's q adds the same to its value, which lets the loop stop sooner.
    shifts: ClassVar[bool] = False
    revises: ClassVar[bool] = False  # whether `revise` reads the old values

    def __call__(self, actions: Actions, q: tuple[PerAction, ...]) -> Values:
        raise NotImplementedError

    def revise(self, actions: Actions, q: tuple[PerAction, ...], old: Values) -> Values:
        return self(actions, q)

    def policy(self, actions: Actions, q: tuple[PerAction, ...], old: Values) -> PerAction | None:
        """The policy that the values follow, if the rule has one."""
        return None

    def combine_term_sizes(self, sizes: tuple[PerAction, ...]) -> PerAction | None:
        """Return the `Actions.term_size` of the q that the rule chooses by, given each system's."""
        return None

    def scale(self) -> Scalar | float:
        """The size of any term that the rule adds to q, whose rounding counts towards the error."""
        return 0.0

    def repels(self) -> Bool[Array, "*lanes"] | bool:
        """Whether iteration is known to lead away from the fixed point."""
        return False


class Equation(PyTree):
    """A backup, its systems and the dynamics, in the form that goes through `in_lanes`."""

    backup: Backup
    systems: tuple[System, ...]
    ends: tuple[StateMask, ...]
    transitions: Transitions
    actions: Actions
    # `None` where the number of sweeps is given, so that they neither need to converge nor to end.
    discounting: Discounting | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, mdp: MDP, backup: Backup, systems: tuple[System, ...], discounting: Discounting | None
    ) -> Self:
        def ends(system: System) -> StateMask:
            if discounting is not Discounting.PERHAPS_NONE:
                return mdp.terminal
            # At discount 1, an absorbing state that pays nothing counts as an end.
            idle = mdp.actions.mask(mdp.transitions.leaving() + abs(system.reward), 0).max() == 0
            return mdp.terminal | (idle & (system.discount == 1))

        return cls(backup, systems, tuple(map(ends, systems)), mdp.transitions, mdp.actions, discounting)

    @property
    def discounts(self) -> Float[Array, "systems *lanes"]:
        return jnp.stack(jnp.broadcast_arrays(*(system.discount for system in self.systems)))

    @property
    def rates(self) -> Float[Array, "systems *lanes"]:
        """The share of an error in each system's values that survives a sweep."""
        rates = jnp.stack(jnp.broadcast_arrays(*(system.rate for system in self.systems)))
        return (1 + rates) / 2 if self.damped else rates

    @property
    def contracts(self) -> bool:
        return self.backup.contracts and all(system.character.contracts for system in self.systems)

    @property
    def damped(self) -> bool:
        return self.discounting is not None and any(system.character.wavers for system in self.systems)

    @property
    def limited(self) -> bool:
        return any(system.character.limited for system in self.systems)

    @property
    def breakdown(self) -> Status:
        """What it means if the values are no longer finite."""
        return Status.POLE if self.limited else Status.OVERFLOW

    @property
    def shifts(self) -> Bool[Array, "*lanes"] | bool:
        shifts = self.backup.shifts and all(system.character.shifts for system in self.systems)
        # An end takes no part in a shift. Its value shows that by standing still, unless it is damped.
        return ~self.ends[0].any(axis=0) if shifts and self.damped else shifts

    @property
    def ulps(self) -> float:
        """The rounding of a sweep: a few operations, and a sum, whose error is the root of its length."""
        return 3 + self._row_length**0.5

    @property
    def stride(self) -> int:
        return SHORT_STRIDE if self.contracts and self._row_length >= LONG_ROW else STRIDE

    @property
    def _row_length(self) -> float:
        actions, states = self.transitions.shape
        return self.transitions.probs.size / (actions * states)

    def sweep(self, values: Values) -> Values:
        """Back up every state once."""
        return self.back_up(self.look_ahead(values), values)

    def look_ahead(self, values: Values) -> tuple[PerAction, ...]:
        """The only step that reads other states' values."""
        return tuple(
            system.look_ahead(self.transitions, value)
            for system, value in zip(self.systems, values, strict=True)
        )

    def back_up(self, ahead: tuple[PerAction, ...], old: Values) -> Values:
        def settle(system: System, ends: StateMask, old: PerState, new: PerState) -> PerState:
            new = jnp.where(ends, system.payoff, new)
            new = (old + new) / 2 if self.damped else new
            # Once NaN, a value stays so, even in a state that nothing leads to.
            return jnp.where(system.admits(old) & system.admits(new), new, jnp.nan) if self.limited else new

        q = tuple(system.q(seen) for system, seen in zip(self.systems, ahead, strict=True))
        new = self.backup.revise(self._attach_term_size(q), q, old)
        return tuple(map(settle, self.systems, self.ends, old, new))

    def compute_policy(self, q: tuple[PerAction, ...], old: Values) -> PerAction | None:
        """Return the policy that the values follow, if the backup has one."""
        return self.backup.policy(self._attach_term_size(q), q, old)

    def fuse_ties(self) -> Self:
        """Return the equation for a loop over values, each of which reads the best actions only once."""
        return self.replace(actions=self.actions.replace(fuses_ties=True))

    def _attach_term_size(self, q: tuple[PerAction, ...]) -> Actions:
        sizes = tuple(map(System.compute_term_size, self.systems, q))
        return self.actions.replace(term_size=jax.lax.stop_gradient(self.backup.combine_term_sizes(sizes)))

    def q(self, ahead: tuple[PerAction, ...]) -> tuple[PerAction, ...]:
        return tuple(
            elementwise(jnp.where, ends, system.payoff, system.q(seen))
            for system, ends, seen in zip(self.systems, self.ends, ahead, strict=True)
        )

    def linearise(self, values: PerSystem) -> Jacobian:
        """The derivative of `sweep` at `values`."""
        return self.jacobian_at(self.look_ahead(tuple(values)), tuple(values))

    def jacobian_at(self, ahead: tuple[PerAction, ...], values: Values) -> Jacobian:
        # A state's backup reads only its own numbers, so one pull-back finds all states' weights.
        new, pull_back = jax.vjp(self.back_up, ahead, values)
        seeds = [tuple(jnp.full_like(value, value is chosen) for value in new) for chosen in new]
        weights, own = zip(*map(pull_back, seeds), strict=True)
        return Jacobian(self.slopes(values), weights, own if self.damped or self.backup.revises else None)

    def slopes(self, values: Values) -> Transitions:
        """Those of the look-ahead. Only a lone system may have other slopes than the probabilities."""
        return self.systems[0].slopes(self.transitions, values[0])
