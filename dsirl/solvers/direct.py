"""Solve x = source + J x with a dense LU factorization, for small or slowly mixing MDPs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsirl.arrays import PerSystem
from dsirl.mdp import PerAction
from dsirl.mdp.storage import Dense
from dsirl.solvers.correction import SWEEPS_PER_ITERATION
from dsirl.solvers.equation import Discounting, Equation
from dsirl.solvers.jacobian import Jacobian
from dsirl.solvers.lanes import largest_of_all, serialize_vmap
from dsirl.solvers.routes import Newton

# Above this rate and up to this size, a factorization is faster than sweeps from the first iteration.
EAGER_MIN_RATE, EAGER_MAX_UNKNOWNS = 0.995, 256
# At a lower rate, sweeps that have run this much longer than a factorization would are not converging.
EXTRA_ITERATIONS = 32
# These solve a short episodic task exactly, whereas each factorization has a fixed cost of several calls.
MIN_ITERATIONS = 2


def should_compile_lu(equation: Equation, *, may_diverge: bool = False) -> bool:
    """Return whether sweeps may be slow or diverge, and the matrix is small enough to factorize."""
    may_need_lu = may_diverge or equation.discounting is not Discounting.BRISK
    return may_need_lu and _count_unknowns(equation) <= Newton.MAX_UNKNOWNS


def count_iterations_before_lu(equation: Equation, *, is_eager: bool) -> Int[Array, "*batch"]:
    """Return how long to sweep: until that has cost as much as a factorization, or longer at a low rate.

    If `is_eager`, a small system at a high rate is factorized at once.
    """
    unknown_count = _count_unknowns(equation)
    break_even = max(unknown_count**2 // (128 * SWEEPS_PER_ITERATION), MIN_ITERATIONS)
    at_high_rate = 0 if is_eager and unknown_count <= EAGER_MAX_UNKNOWNS else break_even
    return jnp.where(equation.rates.max(axis=0) > EAGER_MIN_RATE, at_high_rate, break_even + EXTRA_ITERATIONS)


def solve_direct(jacobian: Jacobian, source: PerSystem, is_required: Bool[Array, ""]) -> PerSystem:
    """Return x if `is_required`, and otherwise any array of its shape. The arrays have no batch axis.

    Sources that are vmapped under one `jacobian` share its factorization. On a CPU each matrix is built and
    factorized alone: it stays in the cache, and batched LAPACK calls would block on XLA's thread pool.
    """

    def solve(jacobian: Jacobian, source: PerSystem, is_required: Bool[Array, ""]) -> PerSystem:
        def factorize_and_solve() -> PerSystem:
            matrix = jnp.eye(source.size, dtype=source.dtype) - _build_matrix(jacobian)
            return jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(matrix), source.ravel())

        is_any_required = largest_of_all(is_required.astype(jnp.int32)) > 0
        return jax.lax.cond(is_any_required, factorize_and_solve, source.ravel).reshape(source.shape)

    return serialize_vmap(solve, jacobian, source, is_required)


def _build_matrix(jacobian: Jacobian) -> Float[Array, "unknowns unknowns"]:
    transitions = jacobian.transitions
    state, action, next_state = transitions.indices()

    def build_block(weights: PerAction) -> Float[Array, "states states"]:
        terms = transitions.probs * weights.stacked()[action, state]
        if isinstance(transitions, Dense):
            return terms.sum(axis=0)
        block = jnp.zeros((transitions.shape[1],) * 2, terms.dtype)
        return block.at[state, next_state].add(terms, mode="promise_in_bounds")

    matrix = jnp.block([list(map(build_block, row)) for row in jacobian.weights])
    if jacobian.own is None:
        return matrix
    return matrix + jnp.block([list(map(jnp.diag, row)) for row in jacobian.own])


def _count_unknowns(equation: Equation) -> int:
    return len(equation.systems) * len(equation.ends[0])
