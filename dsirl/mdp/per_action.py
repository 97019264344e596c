"""A number for each action in each state, held in the form that XLA compiles best."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

from dsirl.arrays import UNROLL, PerState, PyTree


def _operator(operation: Callable, *, reflected: bool = False) -> Callable[[Any, Any], "PerAction"]:
    if reflected:
        return lambda self, other: elementwise(operation, other, self)
    return lambda self, other: elementwise(operation, self, other)


class PerAction(PyTree):
    """Supports arithmetic with its like, with per-state arrays and with scalars.

    A few actions are separate arrays. XLA then fuses a whole backup into one vectorised loop, which on a
    CPU is ten times faster than reducing over an axis. Many actions share one array, or compiling would
    take over. Code that uses this type is the same for both.
    """

    parts: tuple[Shaped[Array, "states *lanes"], ...] | Shaped[Array, "actions states *lanes"]

    @classmethod
    def build(cls, actions: int, select: Callable[[int | slice], Any]) -> Self:
        """From a function that gives one action's numbers for an index, and all of them for a slice."""
        return cls(tuple(map(select, range(actions))) if actions <= UNROLL else select(slice(None)))

    @classmethod
    def of(cls, table: Shaped[Array, "actions states *lanes"]) -> Self:
        return cls.build(len(table), lambda action: table[action])

    def stacked(self) -> Shaped[Array, "actions states *lanes"]:
        """The inverse of `of`."""
        return jnp.stack(jnp.broadcast_arrays(*self.parts)) if isinstance(self.parts, tuple) else self.parts

    def table(self) -> Shaped[Array, "states actions"]:
        """One array, with the axes in the order that users know."""
        if isinstance(self.parts, tuple):
            return self.parts[0].__array_namespace__().stack(self.parts, axis=-1)
        return self.parts.swapaxes(-1, -2)

    def sum(self) -> PerState:
        return functools.reduce(jnp.add, self.parts) if isinstance(self.parts, tuple) else self.parts.sum(0)

    def max(self) -> PerState:
        return (
            functools.reduce(jnp.maximum, self.parts) if isinstance(self.parts, tuple) else self.parts.max(0)
        )

    def __abs__(self) -> "PerAction":
        return elementwise(jnp.abs, self)

    __array_ufunc__ = None  # NumPy then leaves `array * self` to the operators below
    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__, __ge__ = _operator(operator.truediv), _operator(operator.ge)


def elementwise(function: Callable[..., Array], *args: Any) -> PerAction:
    """Apply an array function to arguments of which at least one is a `PerAction`."""

    def apply(*parts: Array) -> Array:
        remaining = iter(parts)
        return function(*(next(remaining) if isinstance(arg, PerAction) else arg for arg in args))

    return jax.tree.map(apply, *(arg for arg in args if isinstance(arg, PerAction)))


def apply_fusion_barrier(numbers: PerAction) -> PerAction:
    """Return `numbers`, computed once into one array instead of inside each operation that reads them."""
    return PerAction.of(jax.lax.optimization_barrier(numbers.stacked()))
