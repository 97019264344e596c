"""Defect correction for x = F(x), from any start. All arrays here end in the batch axis.

Each iteration evaluates the residual F(x) - x, tests it, and takes an approximate Newton step. Only the
residual decides convergence, so neither a bad start nor a bad step can make a result wrong. An element that
has stopped keeps its x, so it ends as it would have alone.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsirl.arrays import PerSystem, Scalar, Values
from dsirl.solvers.jacobian import Jacobian
from dsirl.solvers.loop import STRIDE, Sweep, compute_horizon, reduce_states
from dsirl.solvers.routes import estimate_extrapolation_length
from dsirl.solvers.status import RUNNING, Status

SWEEPS_PER_ITERATION = 2 * STRIDE
MAX_ITERATIONS = 4096
# The bound residual / (1 - rate) is typically at least this many times the error.
BOUND_SLACK = 4


class StoppingCriteria(NamedTuple):
    """An element has converged when its estimated error is within the tolerances, or is only rounding."""

    is_active: Bool[Array, "*batch"]
    rates: Float[Array, "systems *batch"]  # the contraction factor of each system
    is_shift_invariant: Bool[Array, "*batch"]  # whether F(x + c) = F(x) + rate * c for a constant c
    ulps: Scalar | float  # the rounding error of F, relative to max |x| + `scale`
    scale: Scalar | float = 0.0
    absolute_tolerance: Scalar | float = 0.0
    relative_tolerance: Scalar | float = 0.0
    max_iterations: Int[Array, "*batch"] | int = MAX_ITERATIONS
    first_cycle_check: int = MAX_ITERATIONS  # the first iteration at which the residual must fall

    @property
    def rate(self) -> Scalar:
        return self.rates.max(axis=0)

    @property
    def horizon(self) -> Scalar:
        return compute_horizon(self.rate)

    @property
    def can_shift(self) -> Bool[Array, "systems batch"]:
        return self.is_shift_invariant & (self.rates < 1)


class LocalModel(NamedTuple):
    """F near x. Iterating `sweep` from `origin` leads to about `origin` plus the correction that x needs."""

    residual: PerSystem
    origin: PerSystem
    sweep: Sweep
    # Given the new x, which elements are running and the iteration's index, may replace some of the new x.
    refine: Callable[[PerSystem, Bool[Array, "batch"], Int[Array, ""]], PerSystem] | None = None


class _ResidualSummary(NamedTuple):
    norm: Scalar  # the largest entry, after removing any constant that a shift of x accounts for
    shift: Float[Array, "systems batch"]  # the estimate of that shift
    certain_shift: Float[Array, "systems batch"]  # its lower bound in magnitude
    spread: Scalar  # the same norm of x
    rounding: Scalar
    is_decaying: Bool[Array, "batch"]  # whether the largest entry moves x towards 0


class _Backoff(NamedTuple):
    """When to extrapolate, which helps a slow decay but harms a slow rotation."""

    best_norm: Scalar  # the lowest residual at an iteration that was due
    interval: Int[Array, "batch"]
    due_iteration: Int[Array, "batch"]

    def update(self, iteration: Int[Array, ""], norm: Scalar, rate: Scalar) -> "_Backoff":
        """Halve the interval if the last one did as well as plain sweeps must, and otherwise double it."""
        has_improved = norm / rate ** (SWEEPS_PER_ITERATION * self.interval) <= self.best_norm
        interval = jnp.where(has_improved, (self.interval + 1) // 2, 2 * self.interval)
        updated = _Backoff(jnp.minimum(norm, self.best_norm), interval, iteration + interval)
        return jax.tree.map(functools.partial(jnp.where, iteration >= self.due_iteration), updated, self)


class _State(NamedTuple):
    solution: PerSystem
    mean: PerSystem | None  # of the last iteration's sweeps, if they may cycle
    shift: Float[Array, "systems batch"]  # the constant that `solution` lacks
    status: Int[Array, "batch"]
    backoff: _Backoff
    iteration: Int[Array, ""]


def build_linear_model(jacobian: Jacobian, residual: PerSystem) -> LocalModel:
    """Return the model whose fixed point is the Newton step."""

    def sweep(step: Values) -> Values:
        return jax.tree.map(jnp.add, tuple(residual), jacobian(step))

    return LocalModel(residual, jnp.zeros_like(residual), sweep)


def iterate_corrections(
    build_model: Callable[[PerSystem], LocalModel],
    start: PerSystem,
    criteria: StoppingCriteria,
    *,
    has_unique_solution: bool = True,
) -> tuple[PerSystem, Int[Array, "batch"]]:
    """Return x and its status: CONVERGED, CYCLES, MAX_STEPS, OVERFLOW, or INVALID_INPUT if inactive.

    Unless the equation `has_unique_solution`, nothing is extrapolated, and cycles are detected early. The x
    of a cycle is the mean of its last sweeps, which is nearer to the equilibrium than any one of them.
    """

    def run_iteration(state: _State) -> _State:
        x, model = state.solution, build_model(state.solution)
        summary = _summarize_residual(x, model.residual, criteria)
        best_norm = None if has_unique_solution else state.backoff.best_norm
        status = _compute_status(summary, criteria, state.iteration, best_norm)
        status = jnp.where(state.status == RUNNING, status, state.status)

        def take_step() -> tuple[PerSystem, PerSystem | None]:
            first, mean = model.origin + summary.certain_shift[:, None], None
            if has_unique_solution:
                # Half a sweep damps the oscillation of a periodic chain.
                first += model.residual / 2
                middle, last = _run_strides(model.sweep, first)
                max_length = (state.iteration >= state.backoff.due_iteration) * criteria.horizon / STRIDE
                length = estimate_extrapolation_length(middle - first, last - middle, criteria.can_shift)
                last += jnp.minimum(length, max_length) * (last - middle)
            else:
                last, mean = _run_with_mean(model.sweep, first)
                mean = jnp.where(status == RUNNING, (x - model.origin) + mean, state.mean)  # type: ignore[arg-type]
            solution = (x - model.origin) + last
            if model.refine is not None:
                solution = model.refine(solution, status == RUNNING, state.iteration)
            return jnp.where(status == RUNNING, solution, x), mean

        if best_norm is None:
            backoff = state.backoff.update(state.iteration, summary.norm, criteria.rate)
        else:
            backoff = state.backoff._replace(best_norm=jnp.minimum(summary.norm, best_norm))
        solution, mean = jax.lax.cond((status == RUNNING).any(), take_step, lambda: (x, state.mean))
        return _State(solution, mean, summary.shift, status, backoff, state.iteration + 1)

    no_shift, zeros = jnp.zeros_like(start[:, 0]), jnp.zeros(start.shape[-1], jnp.int32)
    status = zeros + jnp.where(criteria.is_active, RUNNING, Status.INVALID_INPUT).astype(jnp.int32)
    backoff = _Backoff(no_shift[0] + jnp.inf, zeros + 1, zeros)
    state = _State(start, None if has_unique_solution else start, no_shift, status, backoff, jnp.int32(0))
    state = jax.lax.while_loop(lambda state: (state.status == RUNNING).any(), run_iteration, state)
    solution = state.solution + state.shift[:, None]
    if state.mean is not None:
        solution = jnp.where(state.status == Status.CYCLES, state.mean, solution)
    return solution, state.status


def _summarize_residual(x: PerSystem, residual: PerSystem, criteria: StoppingCriteria) -> _ResidualSummary:
    towards_zero = jnp.where(x > 0, -residual, residual * (x < 0))
    fall, rise, low, high, decay = reduce_states(
        jnp.maximum, -jnp.inf, -residual, residual, -x, x, towards_zero
    )
    # By MacQueen's bounds the constant part of the residual gives that of the error; the rest is tested.
    shift_gain = jnp.where(criteria.can_shift, 1 / (1 - criteria.rates), 0)
    shift = shift_gain * (rise - fall) / 2
    norm = jnp.where(criteria.can_shift, (fall + rise) / 2, jnp.maximum(fall, rise)).max(axis=0)
    # A start that is too large by a constant must not widen the allowance for rounding.
    size = jnp.minimum(jnp.maximum(low, high), 2 * jnp.maximum(low - shift, high + shift)).max(axis=0)
    return _ResidualSummary(
        norm=norm,
        shift=shift,
        certain_shift=shift_gain * jnp.clip(0, -fall, rise),
        spread=jnp.where(criteria.can_shift, (low + high) / 2, jnp.maximum(low, high)).max(axis=0),
        rounding=2 * criteria.ulps * jnp.finfo(x.dtype).eps * (size + criteria.scale),
        is_decaying=~criteria.is_shift_invariant & (decay.max(axis=0) >= norm),
    )


def _compute_status(
    summary: _ResidualSummary, criteria: StoppingCriteria, iteration: Int[Array, ""], best_norm: Scalar | None
) -> Int[Array, "batch"]:
    """Apply `criteria`. Cycles are detected only given `best_norm`, the lowest residual so far."""
    norm, horizon = summary.norm, criteria.horizon
    tolerance = criteria.absolute_tolerance + criteria.relative_tolerance * summary.spread
    has_converged = norm <= jnp.maximum(BOUND_SLACK * tolerance / horizon, summary.rounding)
    status = jnp.where(iteration >= criteria.max_iterations, Status.MAX_STEPS, RUNNING)
    if best_norm is not None:
        # Values that decay slowly towards 0 come from an abandoned policy, which usually returns.
        required_norm = best_norm * jnp.where(summary.is_decaying, 0.5, criteria.rate**4)
        is_cycling = (iteration >= criteria.first_cycle_check) & (norm >= required_norm)
        status = jnp.where(is_cycling, Status.CYCLES, status)
        # Plain iteration is not damped, so its rounding errors can accumulate.
        has_converged |= (norm >= best_norm) & (norm <= summary.rounding * jnp.minimum(horizon, 100))
    status = jnp.where(has_converged, Status.CONVERGED, status)
    return jnp.where(jnp.isfinite(norm), status, Status.OVERFLOW).astype(jnp.int32)


def _run_strides(sweep: Sweep, start: PerSystem) -> tuple[PerSystem, PerSystem]:
    """Return the iterates after one and two strides. The loops are nested so that `sweep` compiles once."""

    def run_stride(_: Array, iterates: tuple[Values, Values]) -> tuple[Values, Values]:
        return iterates[1], jax.lax.fori_loop(0, STRIDE, lambda _, values: sweep(values), iterates[1])

    middle, last = jax.lax.fori_loop(0, 2, run_stride, (tuple(start),) * 2)
    return jnp.stack(middle), jnp.stack(last)


def _run_with_mean(sweep: Sweep, start: PerSystem) -> tuple[PerSystem, PerSystem]:
    """Return the last iterate of two strides, and the mean of all their iterates."""

    def run_sweep(_: Array, carry: tuple[Values, Values]) -> tuple[Values, Values]:
        values, sums = carry
        return sweep(values), jax.tree.map(jnp.add, sums, values)

    carry = tuple(start), tuple(jnp.zeros_like(start))
    last, sums = jax.lax.fori_loop(0, SWEEPS_PER_ITERATION, run_sweep, carry)
    return jnp.stack(last), jnp.stack(sums) / SWEEPS_PER_ITERATION
