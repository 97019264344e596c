"""Solve an `Equation` from an initial guess, only as accurately as requested."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dsirl.arrays import PerSystem, Scalar
from dsirl.solvers.correction import (
    LocalModel,
    StoppingCriteria,
    build_linear_model,
    iterate_corrections,
)
from dsirl.solvers.direct import count_iterations_before_lu, should_compile_lu, solve_direct
from dsirl.solvers.equation import Equation
from dsirl.solvers.equilibrium import Choice
from dsirl.solvers.lanes import count_lanes, in_lanes, vmap_lanes

# A CPU runs a batch in chunks of about this many unknowns in all, which fit in a core's cache.
CHUNK_UNKNOWNS = 8192
# LLVM unrolls a loop over fewer batch elements instead of vectorizing it.
MIN_CHUNK_SIZE = 32


def solve_values(
    equation: Equation, guess: PerSystem, is_active: Bool[Array, ""], tolerance: Scalar, *, hold_policy: bool
) -> tuple[PerSystem, Int[Array, ""]]:
    """Return values within about `tolerance` of the fixed point, and a status. Not differentiable.

    Args:
        equation: One of plain systems, with discounts below 1.
        guess: Where a contraction starts. Any other backup is defined by its plain iteration from 0.
        is_active: If false, the element costs nothing and its status is INVALID_INPUT.
        tolerance: At 0, the residual must be within rounding.
        hold_policy: For a contraction with a costly backup: make most sweeps linear, with the policy of the
            last full one (modified policy iteration).
    """
    criteria = build_criteria(equation, is_active)._replace(
        scale=equation.backup.scale(), absolute_tolerance=tolerance
    )
    if equation.contracts:
        magnitudes: list[Any] = [abs(system.reward) for system in equation.systems]
        reward_size = jnp.stack([jnp.max(magnitude.max()) for magnitude in magnitudes]).max()
        start = sanitize_guess(guess, reward_size + equation.backup.scale(), equation.rates)
    else:
        # A policy change can travel for many sweeps without shrinking, and a softmax settles more slowly.
        state_count = guess.shape[-1]
        first_check = 3 + state_count // 128 if is_greedy_choice(equation) else 8 + state_count // 32
        start, criteria = jnp.zeros_like(guess), criteria._replace(first_cycle_check=first_check)
    return in_lanes(
        _get_value_iterator(hold_policy), equation, start, criteria, max_lanes=get_chunk_size(start)
    )


def _iterate_values(
    equation: Equation, start: PerSystem, criteria: StoppingCriteria, *, hold_policy: bool
) -> tuple[PerSystem, Int[Array, "batch"]]:
    can_factorize = equation.contracts and should_compile_lu(equation)

    def build_model(values: PerSystem) -> LocalModel:
        expected = equation.look_ahead(tuple(values))
        residual = jnp.stack(equation.back_up(expected, tuple(values))) - values
        jacobian = equation.jacobian_at(expected, tuple(values)) if hold_policy else None

        def take_newton_steps(solution: PerSystem, is_running: Array, iteration: Array) -> PerSystem:
            is_due = is_running & (iteration >= count_iterations_before_lu(equation, is_eager=hold_policy))

            def factorize() -> PerSystem:
                steps = vmap_lanes(solve_direct, jacobian or equation.linearise(values), residual, is_due)
                return jnp.where(is_due, values + steps, solution)

            return jax.lax.cond(is_due.any(), factorize, lambda: solution)

        refine = take_newton_steps if can_factorize else None
        if jacobian is None:
            return LocalModel(residual, values, equation.fuse_ties().sweep, refine)
        return build_linear_model(jacobian.merge_actions(), residual)._replace(refine=refine)

    start = broadcast_to_batch(start, equation, criteria)
    return iterate_corrections(build_model, start, criteria, has_unique_solution=equation.contracts)


@functools.cache
def _get_value_iterator(hold_policy: bool) -> Callable[..., tuple[PerSystem, Array]]:
    """Return the same function object each time, so that programs share its traces."""
    return lambda *inputs: _iterate_values(*inputs, hold_policy=hold_policy)


def build_criteria(equation: Equation, is_active: Bool[Array, ""]) -> StoppingCriteria:
    """Return the criteria for full precision, for `equation` or for its derivative."""
    is_shift_invariant = equation.shifts & ~jnp.stack(equation.ends).any()
    return StoppingCriteria(is_active, equation.rates, is_shift_invariant, equation.ulps)


def sanitize_guess(guess: PerSystem, source_size: Scalar, rates: Array) -> PerSystem:
    """Clip `guess` to the largest solution for a source of `source_size`, and zero its non-finite entries."""
    bound = source_size / jnp.maximum(1 - rates.max(), 1e-8)
    return jnp.where(jnp.isfinite(guess), guess.clip(-bound, bound), 0)


def broadcast_to_batch(start: PerSystem, *other_inputs: Any) -> PerSystem:
    """Give `start` the full batch axis of a call through `in_lanes`."""
    return jnp.broadcast_to(start, (*start.shape[:-1], count_lanes((start, other_inputs))))


def get_chunk_size(values: PerSystem) -> int:
    """Return the most batch elements of this size that a CPU should solve at once."""
    return max(CHUNK_UNKNOWNS // values.size, MIN_CHUNK_SIZE)


def is_greedy_choice(equation: Equation) -> bool:
    """Return whether every system evaluates one greedy policy, as for `Sophisticated`."""
    return type(equation.backup) is Choice and equation.backup.temperature is None
