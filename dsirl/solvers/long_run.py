"""Where a Markov chain spends its time in the long run, even if it is periodic or has several closed classes.

With T the step from one distribution to the next, the shares d and the total excess h solve

    (I - T) d = 0,    d + (I - T) h = start.

Any vector splits into a part that T keeps and a part of the form (I - T) y. A Krylov solver stays among the
latter, so it solves this system although that is singular.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from dsirl.arrays import PerState
from dsirl.solvers.krylov import solve_krylov
from dsirl.solvers.loop import noise

Step = Callable[[PerState], PerState]
Pair = tuple[PerState, PerState]


def long_run_shares(step: Step, start: PerState) -> PerState:
    """The mean of start, T start, T² start, ...; NaN if it cannot be found. Differentiable in both."""

    def lazy(flow: PerState) -> PerState:
        """Has the same shares, but no period."""
        return (flow + step(flow)) / 2

    def system(unknowns: Pair) -> Pair:
        shares, excess = unknowns
        return shares - lazy(shares), shares + excess - lazy(excess)

    def solve_transposed(_: Callable, sources: Pair) -> Pair:
        backward = jax.linear_transpose(lazy, start)
        return _solve(lambda value: backward(value)[0], None, sources[::-1])[::-1]

    sources = jnp.zeros_like(start), start
    return jax.lax.custom_linear_solve(system, sources, functools.partial(_solve, lazy), solve_transposed)[0]


def _solve(step: Step, _: Callable | None, sources: Pair) -> Pair:
    def split(earlier: PerState, source: PerState) -> tuple[PerState, Pair]:
        """What T keeps of the vector, and the y of the rest."""
        vector = source - earlier
        rounding = 8 * jnp.finfo(vector.dtype).eps * jnp.linalg.norm(vector)

        def invert(image: PerState, _: None) -> tuple[PerState, PerState]:
            # Rounding leaves in the image a trace of what T keeps, which no y can match.
            floor = rounding + jnp.finfo(image.dtype).eps ** 0.8 * jnp.linalg.norm(image)
            y, residual = solve_krylov(step, image, 0 * image, floor)
            found = residual <= noise(floor) + 8 * jnp.finfo(y.dtype).eps * jnp.linalg.norm(y)
            return (jnp.where(found, y, jnp.nan),) * 2

        excess, (passing, _) = jax.lax.scan(invert, vector - step(vector), length=2)
        return excess, (vector - passing, excess)

    kept, excess = jax.lax.scan(split, jnp.zeros_like(sources[0]), jnp.stack(sources))[1]
    return excess[0] + kept[1], excess[1]
