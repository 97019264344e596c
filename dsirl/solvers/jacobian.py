"""A sweep, linearised."""

from collections.abc import Iterable
from typing import Self

import jax
import jax.numpy as jnp

from dsirl.arrays import PerSystem, PyTree, Scalar, Values, total
from dsirl.mdp import PerAction, Transitions
from dsirl.solvers.lanes import expect
from dsirl.solvers.search_storage import SharedSuccessors


class Jacobian(PyTree):
    """How system i's new value in a state moves with system j's old values."""

    transitions: Transitions  # how each look-ahead moves with each next state's value
    weights: tuple[tuple[PerAction, ...], ...]  # [i][j]: through j's look-ahead
    own: tuple[Values, ...] | None  # [i][j]: through j's value in the same state

    def __call__(self, changes: Values) -> Values:
        ahead = [expect(self.transitions, change) for change in changes]
        moved = tuple(
            total((weight * seen).sum() for weight, seen in zip(row, ahead, strict=True))
            for row in self.weights
        )
        return moved if self.own is None else add_local(moved, self.own, changes)

    def stacked(self, changes: PerSystem) -> PerSystem:
        return jnp.stack(self(tuple(changes)))

    def merge_actions(self) -> Self:
        """Return the same map, with a single action where that saves arithmetic in each product."""
        transitions = self.transitions
        if not isinstance(transitions, SharedSuccessors) or len(self.weights) > 1:
            return self
        probs = jnp.stack([(self.weights[0][0] * PerAction.of(probs)).sum() for probs in transitions.probs])
        merged = SharedSuccessors(probs[:, None], transitions.next_states[:, :1])
        return type(self)(merged, ((PerAction((jnp.ones_like(probs[0, :1]),)),),), self.own)

    def limit_gain(self, max_gain: Scalar) -> Self:
        """Return a map whose weights are scaled so that, in each state, they sum to at most `max_gain`."""

        def scale_row(row: tuple[PerAction, ...]) -> tuple[PerAction, ...]:
            factor = jnp.fmin(max_gain / total(abs(weight).sum() for weight in row), 1)
            return tuple(weight * factor for weight in row)

        return self.replace(weights=tuple(map(scale_row, self.weights)))

    def paths(self) -> Self:
        """A map that is positive wherever a system's value depends on its own value of a next state."""
        weights = tuple(
            tuple(abs(weight) * float(i == j) for j, weight in enumerate(row))
            for i, row in enumerate(self.weights)
        )
        return type(self)(self.transitions.replace(probs=abs(self.transitions.probs)), weights, None)

    def gain(self) -> Scalar:
        """About the most by which a sweep's terms exceed the values, and its rounding theirs."""
        sizes = [total(abs(weight).sum() for weight in row).max(axis=0) for row in self.weights]
        return jnp.maximum(jax.tree.reduce(jnp.maximum, sizes), 1)


def add_local(values: Values, weights: Iterable[Values], changes: Values) -> Values:
    """values + weights @ changes, state by state."""
    return tuple(
        value + total(map(jnp.multiply, row, changes)) for value, row in zip(values, weights, strict=True)
    )
