"""Derivatives of a fixed point, of any order, without differentiating the loop that found it.

If V = T(V, θ), then dV = ∂T/∂θ dθ + ∂T/∂V dV: one linear system, however many sweeps V took.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool

from dsirl.arrays import Values
from dsirl.mdp import PerAction
from dsirl.solvers.equation import Equation
from dsirl.solvers.linear import solve_linear

Found = tuple[Values, tuple[PerAction, ...]]


@jax.custom_jvp
def as_fixed_point(equation: Equation, found: Found) -> Found:
    """The values that solve `equation` and their look-ahead, with the derivatives that follow from that."""
    return found


@functools.partial(as_fixed_point.defjvp, symbolic_zeros=True)
def _fixed_point_jvp(primals: tuple[Equation, Found], tangents: tuple) -> tuple[Found, Found]:
    equation, _ = primals
    values, ahead = as_fixed_point(*primals)
    _, direct = jvp_of_perturbed(lambda equation: equation.sweep(values), equation, tangents[0])
    jacobian = equation.jacobian_at(ahead, values)
    solve = functools.partial(solve_linear, equation, jacobian)
    change = jax.lax.custom_linear_solve(
        lambda change: jax.tree.map(jnp.subtract, change, jacobian(change)),
        direct,
        solve=lambda _, source: solve(source, transposed=False),
        transpose_solve=lambda _, source: solve(source, transposed=True),
    )
    _, change_ahead = jvp_of_perturbed(
        lambda both: both[0].look_ahead(both[1]), (equation, values), (tangents[0], change)
    )
    return (values, ahead), (change, change_ahead)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def unless_failed(function: Callable[[Any], tuple[Any, Bool[Array, ""]]], inputs: Any) -> tuple[Any, Array]:
    """`function(inputs)`, a result and whether it is sound. If not, it adds nothing to any derivative.

    Masking only the outputs would not do: going backwards, 0 times a failed member's NaN would reach
    every parameter that it shares with the others.
    """
    return function(inputs)


@functools.partial(unless_failed.defjvp, symbolic_zeros=True)
def _unless_failed_jvp(function: Callable[[Any], Any], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    _, ok = function(jax.lax.stop_gradient(*primals))
    return jvp_of_perturbed(
        function, primals[0], tangents[0], lambda leaf: jnp.where(ok, leaf, jax.lax.stop_gradient(leaf))
    )


def jvp_of_perturbed(
    function: Callable[[Any], Any],
    inputs: Any,
    tangents: Any,
    prepare: Callable[[Array], Array] = lambda leaf: leaf,
) -> tuple[Any, Any]:
    """`jax.jvp`, but leaves without a tangent, such as the transitions, stay constant and unbatched."""
    leaves, structure = jax.tree.flatten(inputs)
    perturbed = {
        place: tangent
        for place, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    }

    def of_perturbed(moved: dict[int, Array]) -> Any:
        filled = [prepare(moved[place]) if place in moved else leaf for place, leaf in enumerate(leaves)]
        return function(jax.tree.unflatten(structure, filled))

    return jax.jvp(of_perturbed, ({place: leaves[place] for place in perturbed},), (perturbed,))
