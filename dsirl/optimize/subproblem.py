"""The trust-region subproblem of a proximal bundle method, within bounds.

    maximize  min_j (slack_j + gradient_j · step) - step · information · step / 2

Element 0 of the bundle is the current point, whose slack is 0. With no other element active, the solution
is a Levenberg-Marquardt step. All linear algebra is in coordinates scaled by `metric`, so that neither the
parameters' units nor the width of their bounds affects its rounding.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dsirl.optimize.objective import Point, select_tree

Weights = Float[Array, "bundle_size"]

# Multiples of the damping that certainly keeps a step inside its radius, in increasing order.
DAMPING_GRID = np.concatenate([[1e-30], 2.0 ** np.arange(-64, 1)])
# In parameter ranges. Along a direction with no effect, only this keeps rounding from driving a long step.
MAX_STEP_LENGTH = 4.0
# Each bound that a step reaches costs another eigendecomposition. After this many the step is truncated.
MAX_BOUNDS_PER_STEP = 3
NEGLIGIBLE_FRACTION = 1e-4  # of a step


class Subproblem(NamedTuple):
    information: Float[Array, "num_params num_params"]
    gradients: Float[Array, "bundle_size num_params"]
    slacks: Weights  # inf for an unused element
    metric: Point  # the trust region is |metric * step| <= radius
    radius: Float[Array, ""]
    parameter_range: Point
    lower: Point  # bounds on the step
    upper: Point


class Step(NamedTuple):
    move: Point
    predicted_improvement: Float[Array, ""]
    remaining_improvement: Float[Array, ""]  # predicted for a step as long as the parameters' range
    length: Float[Array, ""]  # of the step for element 0 alone, in the metric


def solve_subproblem(problem: Subproblem, is_needed: Bool[Array, ""]) -> Step:
    """A primal active-set method: advance to the first bound, fix that parameter, and solve for the rest."""
    gradient, zero = problem.gradients[0], jnp.zeros_like(problem.radius)

    def advance(carry: tuple) -> tuple:
        previous, is_free, bound_count, _ = carry
        step = _solve_free(problem, is_free, jnp.where(is_free, 0, previous.move))
        direction = jnp.where(is_free, step.move - previous.move, 0)
        bound = jnp.where(direction > 0, problem.upper, problem.lower)
        room = jnp.where(direction == 0, jnp.inf, (bound - previous.move) / direction)
        fraction = jnp.minimum(room.min(), 1)
        is_reached = room <= fraction
        step = step._replace(move=jnp.where(is_reached, bound, previous.move + fraction * direction))
        # Optimality is judged with only the bounds that are active, or nearly so, at the current point.
        kept = previous._replace(move=step.move)
        step = select_tree(bound_count > 0, kept, step._replace(length=fraction * step.length))
        bound_count += fraction > NEGLIGIBLE_FRACTION
        return step, is_free & ~is_reached, bound_count, is_reached.any()

    is_blocked = ((problem.lower >= 0) & (gradient < 0)) | ((problem.upper <= 0) & (gradient > 0))
    step, *_ = jax.lax.while_loop(
        lambda carry: carry[3] & (carry[2] <= MAX_BOUNDS_PER_STEP),
        advance,
        (Step(jnp.zeros_like(gradient), zero, zero, zero), ~is_blocked, jnp.int32(0), is_needed),
    )
    move = step.move
    return step._replace(
        predicted_improvement=(problem.slacks + problem.gradients @ move).min()
        - move @ problem.information @ move / 2,
        length=jnp.maximum(step.length, jnp.linalg.norm(problem.metric * move)),
    )


def _solve_free(problem: Subproblem, is_free: Bool[Array, "num_params"], fixed_move: Point) -> Step:
    """The solution without bounds, given the moves of the parameters that are not free."""
    inverse_metric = is_free / problem.metric
    curvatures, axes = jnp.linalg.eigh(
        problem.information * inverse_metric * inverse_metric[:, None], symmetrize_input=False
    )
    axes = axes * inverse_metric[:, None]
    curvatures = jnp.maximum(curvatures, 1e-15 * curvatures[-1])
    gradients = (problem.gradients - problem.information @ fixed_move) @ axes
    slacks = problem.slacks + problem.gradients @ fixed_move

    def damp_curvatures(gradient: Point, radius: Array, max_length: float) -> Point:
        """With the least damping that keeps the step within both limits. The metric bounds the second."""
        largest = jnp.linalg.norm(gradient) / jnp.minimum(radius, max_length)
        damped = curvatures + DAMPING_GRID[:, None] * jnp.maximum(largest, 1e-100)
        moves = gradient / damped
        lengths = jnp.linalg.norm(moves @ axes.T / problem.parameter_range, axis=1)
        is_inside = (jnp.linalg.norm(moves, axis=1) <= radius) & (lengths <= max_length)
        return damped[jnp.minimum((~is_inside).sum(), len(damped) - 1)]

    damped = damp_curvatures(gradients[0], problem.radius, MAX_STEP_LENGTH)
    weights = solve_simplex_qp(gradients / jnp.sqrt(damped), slacks - slacks.min())
    aggregate = weights @ gradients
    # Any weights bound the improvement from above, so a longer step needs no second quadratic program.
    long_move = aggregate / damp_curvatures(aggregate, jnp.array(jnp.inf), 1.0)
    aggregate_slack = jnp.where(weights > 0, weights * slacks, 0).sum()
    return Step(
        move=fixed_move + axes @ (aggregate / damped),
        predicted_improvement=jnp.zeros_like(aggregate_slack),
        remaining_improvement=aggregate_slack + (long_move * (aggregate - curvatures * long_move / 2)).sum(),
        length=jnp.linalg.norm(gradients[0] / damped),
    )


def solve_simplex_qp(vectors: Float[Array, "bundle_size num_params"], offsets: Weights) -> Weights:
    """Minimize |weights · vectors|² / 2 + weights · offsets over the simplex, by an active-set method."""
    size = len(offsets)
    gram = vectors @ vectors.T
    scale = jnp.maximum(gram[0, 0], 1e-200)
    # Adding a constant changes nothing on the simplex, and makes affinely independent vectors independent.
    gram = gram / scale + 1
    gram, offsets = gram * (1 + 1e-14 * np.eye(size)), offsets / scale
    indices = jnp.arange(size)

    def find_entering(weights: Weights) -> Bool[Array, "bundle_size"]:
        slopes = gram @ weights + offsets
        level = jnp.where(weights > 0, weights * slopes, 0).sum()
        slopes = jnp.where((weights == 0) & (slopes < level - 1e-14), slopes, jnp.inf)
        return (indices == slopes.argmin()) & (slopes < jnp.inf)

    def pivot(carry: tuple) -> tuple:
        weights, support, _, count = carry
        matrix = jnp.where(support & support[:, None], gram, np.eye(size))
        sources = jnp.where(support, jnp.stack([jnp.ones(size), offsets]), 0)
        for_ones, for_offsets = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), sources.T).T
        target = for_ones * (1 + for_offsets.sum()) / for_ones.sum() - for_offsets
        room = jnp.where(support & (target < 0), weights / (weights - target), jnp.inf)
        fraction = jnp.minimum(room.min(), 1)
        updated = jnp.where(room <= fraction, 0, weights + fraction * (target - weights)).clip(min=0)
        is_usable = jnp.isfinite(target).all() & (fraction > 0)
        weights = jnp.where(is_usable, updated / updated.sum(), weights)
        entering = find_entering(weights) & (fraction == 1)
        return weights, (weights > 0) | entering, is_usable & (entering.any() | (fraction < 1)), count + 1

    def is_unsolved(carry: tuple[Weights, Array, Array, Int[Array, ""]]) -> Bool[Array, ""]:
        return carry[2] & (carry[3] < 2 * size)

    start = (indices == 0).astype(gram.dtype)
    entering = find_entering(start)
    return jax.lax.while_loop(
        is_unsolved, pivot, (start, (start > 0) | entering, entering.any(), jnp.int32(0))
    )[0]
