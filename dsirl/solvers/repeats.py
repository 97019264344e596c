"""A given number of sweeps, which may be traced or batched, with derivatives in bounded memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from dsirl.arrays import Values
from dsirl.solvers.derivatives import jvp_of_perturbed
from dsirl.solvers.equation import Equation
from dsirl.solvers.lanes import count_lanes, in_lanes, largest_of_all, materialised

MAX_REPEATS = 100_000
LEVELS = 3


def repeat(step: Callable[[Int[Array, ""], Any], Any], start: Any, count: Int[Array, ""], most: int) -> Any:
    """`fori_loop(0, count, step, start)` for a count of at most `most`, but differentiable in reverse.

    Scans of a fixed length are nested, and skip what lies beyond the count. Going backwards each level
    recomputes the one below it, so only a few times the cube root of `most` iterates are ever stored.
    """
    width = math.ceil(most ** (1 / LEVELS))
    needed = largest_of_all(count)

    def run(span: int, first: Int[Array, ""], carry: Any) -> Any:
        if span == 1:
            return jax.tree.map(functools.partial(jnp.where, first < count), step(first, carry), carry)

        @jax.checkpoint
        def run_part(carry: Any, first: Int[Array, ""]) -> tuple[Any, None]:
            part = functools.partial(run, span // width, first)
            return jax.lax.cond(first < needed, part, lambda carry: carry, carry), None

        return jax.lax.scan(run_part, carry, first + span // width * jnp.arange(width, dtype=jnp.int32))[0]

    return run(width**LEVELS, jnp.int32(0), start)


@jax.custom_jvp
def swept(equation: Equation, start: Values, count: Int[Array, ""]) -> Values:
    """The values after `count` sweeps."""

    def sweep_all(equation: Equation, start: Values, counts: Int[Array, "lanes"]) -> Values:
        def sweep(turn: Int[Array, ""], old: Values) -> Values:
            return jax.tree.map(functools.partial(jnp.where, turn < counts), equation.sweep(old), old)

        def pair(turn: Int[Array, ""], values: Values) -> Values:
            return sweep(2 * turn + 1, materialised(functools.partial(sweep, 2 * turn), values, turn))

        lanes = count_lanes((equation, start, counts))
        start = tuple(jnp.broadcast_to(value, (len(value), lanes)) for value in start)
        return jax.lax.fori_loop(0, (counts.max() + 1) // 2, pair, start)

    return in_lanes(sweep_all, equation, start, count)


@functools.partial(swept.defjvp, symbolic_zeros=True)
def _swept_jvp(primals: tuple[Equation, Values, Array], tangents: tuple) -> tuple[Values, Values]:
    def sweep_all(inputs: tuple[Equation, Values, Array]) -> Values:
        equation, start, count = inputs
        return repeat(lambda _, values: equation.sweep(values), start, count, MAX_REPEATS)

    return jvp_of_perturbed(sweep_all, primals, tangents)
