"""Solve x = source + J x for one member, even where iterating it would diverge. No matrix is formed.

This is restarted GMRES, in the form of conjugate residuals. JAX's own compiles slower, and its steps cost as
much with one vector in the basis as with all.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dsirl.arrays import MAX_CELLS, Scalar

Vector = Float[Array, "*shape"]

# Sweeps are far cheaper than GMRES's own steps, and leave it only the few modes that they cannot damp.
SWEEPS = 8
MIN_BASIS, MAX_BASIS = 32, 256
MAX_RESTARTS = 200


def solve_krylov(
    step: Callable[[Vector], Vector], source: Vector, guess: Vector, floor: Scalar | float
) -> tuple[Vector, Scalar]:
    """The solution and its residual's norm: at most `floor` plus rounding, unless progress stopped first.

    If the system has many solutions, this is the one that differs from `guess` by some (I - J) y.
    """
    eps = jnp.finfo(source.dtype).eps

    def swept(y: Vector) -> tuple[Vector, Vector]:
        """x = y + J y + ... + J^(k-1) y, and (I - J) x."""
        x, rest = jax.lax.fori_loop(0, SWEEPS, lambda _, it: (it[0] + it[1], step(it[1])), (0 * y, y))
        return x, y - rest

    def restart(carry: tuple) -> tuple:
        best, least, x, _, count = carry
        residual = source + step(x) - x
        size = abs(residual).max()
        norm = jnp.where(size == 0, 0, size * jnp.linalg.norm(residual / size))
        target = floor + 2 * eps * abs(x).max()
        goes_on = (norm > target) & (norm < 0.95 * least) & (count < MAX_RESTARTS)
        tol = jnp.maximum(target / norm / 2, eps**0.6)
        onward = jax.lax.cond(goes_on, lambda: x + norm * _minimise(swept, residual / norm, tol), lambda: x)
        return jnp.where(norm < least, x, best), jnp.minimum(norm, least), onward, goes_on, count + 1

    unknown = jnp.array(jnp.inf, source.dtype)
    return jax.lax.while_loop(lambda carry: carry[3], restart, (guess, unknown, guess, True, 0))[:2]


def get_max_batch_size(unknown_count: int) -> int:
    """Return how many systems of this size can be solved at once, with all their bases in `MAX_CELLS`."""
    return max(MAX_CELLS // (2 * unknown_count * _get_basis_size(unknown_count)), 1)


def _get_basis_size(unknown_count: int) -> int:
    return max(min(MAX_CELLS // (2 * unknown_count), MAX_BASIS, MIN_BASIS + unknown_count // 4), 2)


def _minimise(swept: Callable[[Vector], tuple[Vector, Vector]], unit: Vector, tol: Scalar) -> Vector:
    """The x whose (I - J) x comes within `tol` of a unit vector, or as near as one basis allows.

    Each direction is kept with its image, and the images are made orthonormal. The best step along a new
    direction then leaves the earlier steps as they were.
    """
    most = _get_basis_size(unit.size)

    def extend(carry: tuple) -> tuple:
        x, residual, basis, probe, count = carry

        def project(turn: Array, pair: Array) -> Array:
            return pair - (basis[turn, 1] * pair[1]).sum() * basis[turn]

        pair = jax.lax.fori_loop(0, count, project, jnp.stack(swept(probe)))
        length = jnp.linalg.norm(pair[1])
        move, image = pair = pair / (length + (length == 0))
        share = (image * residual).sum()
        residual = residual - share * image
        # A residual that has hardly changed would lead to the same direction again.
        probe = jnp.where(abs(share) > 0.1 * jnp.linalg.norm(residual), residual, image)
        return x + share * move, residual, basis.at[count].set(pair), probe, count + 1

    def unfinished(carry: tuple) -> Array:
        return (jnp.linalg.norm(carry[1]) > tol) & (carry[-1] < most)

    basis = jax.lax.empty((most, 2, *unit.shape), unit.dtype)
    return jax.lax.while_loop(unfinished, extend, (0 * unit, unit, basis, unit, 0))[0]
