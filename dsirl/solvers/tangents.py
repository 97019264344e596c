"""Forward derivatives of a fixed point, from an initial guess and only as accurate as requested."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Int

from dsirl.arrays import PerSystem, Scalar
from dsirl.solvers.correction import (
    MAX_ITERATIONS,
    LocalModel,
    StoppingCriteria,
    build_linear_model,
    iterate_corrections,
)
from dsirl.solvers.derivatives import jvp_of_perturbed
from dsirl.solvers.direct import count_iterations_before_lu, should_compile_lu, solve_direct
from dsirl.solvers.equation import Equation
from dsirl.solvers.inexact import (
    broadcast_to_batch,
    build_criteria,
    get_chunk_size,
    is_greedy_choice,
    sanitize_guess,
)
from dsirl.solvers.jacobian import Jacobian
from dsirl.solvers.lanes import in_lanes
from dsirl.solvers.status import Status

# For the derivative of values that are only approximate.
APPROXIMATE_TANGENT_ITERATIONS = 2


@jax.custom_jvp
def attach_tangents(
    equation: Equation, values: PerSystem, guess: PerSystem, status: Int[Array, ""], tolerance: Scalar
) -> PerSystem:
    """Return `values`, with the forward derivative of the fixed point of `equation`.

    Its linear solve starts from the tangent of `guess` and stops at a relative error of `tolerance`. The
    derivative is NaN if that fails. Where `status` is CYCLES, it is finite and approximate.
    """
    return values


@functools.partial(attach_tangents.defjvp, symbolic_zeros=True)
def _differentiate_fixed_point(primals: tuple, tangents: tuple) -> tuple[PerSystem, PerSystem]:
    equation, values, _, status, tolerance = primals
    _, sources = jvp_of_perturbed(lambda equation: equation.sweep(tuple(values)), equation, tangents[0])
    source, jacobian = jnp.stack(sources), equation.linearise(values)
    guess = source if isinstance(tangents[2], SymbolicZero) else tangents[2]

    is_converged, is_approximate = status == Status.CONVERGED, status == Status.CYCLES
    criteria = build_criteria(equation, is_converged | is_approximate)._replace(relative_tolerance=tolerance)
    may_diverge = not (equation.contracts or is_greedy_choice(equation))
    if may_diverge:
        jacobian = jacobian.limit_gain(jnp.where(is_approximate, equation.rates.max(), jnp.inf))
        criteria = criteria._replace(ulps=equation.ulps * jacobian.gain())
    can_factorize = should_compile_lu(equation, may_diverge=may_diverge)
    max_iterations = count_iterations_before_lu(equation, is_eager=True) if can_factorize else MAX_ITERATIONS
    criteria = criteria._replace(
        max_iterations=jnp.where(is_approximate, APPROXIMATE_TANGENT_ITERATIONS, max_iterations)
    )

    def solve(jacobian: Jacobian, source: PerSystem, guess: PerSystem, rates: Array) -> PerSystem:
        start = sanitize_guess(guess, abs(source).max(), rates)
        inputs = jacobian.merge_actions(), source, start, criteria._replace(rates=rates)
        tangent, tangent_status = in_lanes(_solve_linear_system, *inputs, max_lanes=get_chunk_size(start))
        has_failed = is_converged & (tangent_status != Status.CONVERGED)
        fallback = solve_direct(jacobian, source, has_failed) if can_factorize else jnp.nan
        return jnp.where(has_failed, fallback, tangent)

    if not is_greedy_choice(equation) or len(source) == 1:
        return values, solve(jacobian, source, guess, equation.rates)
    # A greedy policy has no derivative, so the systems are independent, and become more batch elements.
    diagonal = jax.tree.map(
        lambda *parts: jnp.stack(parts), *(row[i] for i, row in enumerate(jacobian.weights))
    )
    solve_each = jax.vmap(lambda weights, *arrays: solve(jacobian.replace(weights=((weights,),)), *arrays))
    return values, solve_each(diagonal, source[:, None], guess[:, None], equation.rates[:, None])[:, 0]


def _solve_linear_system(
    jacobian: Jacobian, source: PerSystem, start: PerSystem, criteria: StoppingCriteria
) -> tuple[PerSystem, Int[Array, "batch"]]:
    def build_model(solution: PerSystem) -> LocalModel:
        return build_linear_model(jacobian, source + jacobian.stacked(solution) - solution)

    return iterate_corrections(build_model, broadcast_to_batch(start, jacobian, source, criteria), criteria)
