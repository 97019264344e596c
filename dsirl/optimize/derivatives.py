"""The gradient and the Fisher information of an objective, from the Jacobian of its log-probabilities."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dsirl._utils.float64 import float64_scope
from dsirl._utils.programs import bounded_jit
from dsirl.optimize.objective import Data, Objective, Point, Table, compute_value
from dsirl.solvers.status import Status

Matrix = Float[Array, "num_params num_params"]

MAX_TOLERANCE = 1e-2  # of a log-probability
# A central difference is most accurate at about the cube root of the rounding.
RELATIVE_STEP = 1e-5


class QuadraticModel(NamedTuple):
    """The objective near a point."""

    value: Float[Array, ""]  # -inf where the objective is undefined
    gradient: Point
    information: Matrix  # positive semidefinite; it stands in for minus the Hessian
    sensitivity: Point  # the root mean square derivative of a log-probability in each parameter
    value_error: Float[Array, ""]  # a bound on the error of `value`, beyond rounding
    is_approximate: Bool[Array, ""]  # then no bound holds, and only the certified objective can tell


class WarmStart(NamedTuple):
    """The solver's values as a linear function of the point. All zeros is a cold start."""

    point: Point
    values: Any
    jacobian: Any  # like `values`, with a leading axis of parameters

    def extrapolate(self, point: Point) -> Any:
        def extend(values: Array, jacobian: Array) -> Array:
            return values + jnp.tensordot(point - self.point, jacobian, axes=1)

        return jax.tree.map(extend, self.values, self.jacobian)


class Linearization(NamedTuple):
    log_probs: Table
    status: Int[Array, ""]
    jacobian: Float[Array, "num_params num_contexts num_alternatives"]
    warm_start: WarmStart | None = None


def init_warm_start(objective: Objective, data: Data) -> WarmStart | None:
    start = objective.space.start
    shapes = jax.eval_shape(
        lambda: objective.compute_log_probs(start, data.conditions, data.contexts, None, jnp.zeros(()))[2]
    )
    if not jax.tree.leaves(shapes):
        return None
    jacobian = jax.tree.map(lambda leaf: jnp.zeros((len(start), *leaf.shape)), shapes)
    return WarmStart(jnp.zeros_like(start), jax.tree.map(jnp.zeros_like, shapes), jacobian)


def linearize(
    objective: Objective, point: Point, data: Data, warm_start: WarmStart | None, tolerance: Any
) -> Linearization:
    """By forward-mode differentiation, with all parameters as columns of one linear solve."""

    # The previous Jacobian is the tangent of the guess, and so where the linear solve starts.
    guess, guess_jacobian = (
        (warm_start.extrapolate(point), warm_start.jacobian) if warm_start else (None, None)
    )

    def predict(point: Point, guess: Any) -> tuple[tuple[Table, Any], tuple]:
        log_probs, status, values = objective.compute_log_probs(
            point, data.conditions, data.contexts, guess, tolerance
        )
        return (log_probs, values), (log_probs, status, values)

    def push_forward(*tangents: Any) -> tuple:
        return jax.jvp(predict, (point, guess), tangents, has_aux=True)[1:]

    push_all = jax.vmap(push_forward, out_axes=(0, None))
    jacobians, (log_probs, status, values) = push_all(jnp.eye(len(point)), guess_jacobian)
    return Linearization(
        log_probs, status, jacobians[0], warm_start and WarmStart(point, values, jacobians[1])
    )


def linearize_by_differences(objective: Objective, point: Point, data: Data) -> Linearization:
    """By central differences, which are one-sided on a bound."""
    space, is_moved = objective.space, np.eye(len(point), dtype=bool)
    steps = RELATIVE_STEP * space.compute_magnitude(point)
    below, above = jnp.maximum(point - steps, space.low), jnp.minimum(point + steps, space.high)
    points = jnp.concatenate([point[None], *(jnp.where(is_moved, side, point) for side in (below, above))])
    tables, statuses, _ = jax.vmap(
        lambda own: objective.compute_log_probs(own, data.conditions, data.contexts, None, 0.0)
    )(points)
    lower, upper = jnp.split(tables[1:], 2)
    return Linearization(tables[0], statuses[0], (upper - lower) / (above - below)[:, None, None])


def compute_derivatives(
    objective: Objective,
    point: Point,
    data: Data,
    warm_start: WarmStart | None,
    max_error: Float[Array, ""],
    *,
    finite_differences: bool,
) -> tuple[QuadraticModel, WarmStart | None]:
    """The model at `point`, with a `value_error` of at most `max_error`, and the next warm start."""
    counts, num_choices = data.counts, data.counts.sum()
    # Only with a warm start does a later evaluation profit from an imprecise one.
    tolerance = jnp.minimum(max_error / num_choices, MAX_TOLERANCE) * (warm_start is not None)
    log_probs, status, jacobian, warm_start = (
        linearize_by_differences(objective, point, data)
        if finite_differences
        else linearize(objective, point, data, warm_start, tolerance)
    )
    expected = counts.sum(axis=1, keepdims=True) * jnp.exp(log_probs)
    # Where nothing was or could be chosen, a derivative that is not finite does no harm.
    jacobian = jnp.where(counts + expected > 0, jacobian, 0).reshape(len(point), -1)
    # Scaled first, since the square of a very improbable alternative's derivative may overflow.
    scaled = jacobian * jnp.sqrt(expected).ravel()
    gradient, information = jacobian @ counts.ravel(), scaled @ scaled.T
    if objective.has_prior:
        _, prior_gradient, prior_information = differentiate_prior(objective, point)
        gradient, information = gradient + prior_gradient, information + prior_information

    sum_of_squares = jnp.where(counts.ravel() > 0, jacobian, 0) ** 2 @ counts.ravel() + information.diagonal()
    model = QuadraticModel(
        compute_value(objective, point, counts, log_probs),
        gradient,
        information,
        sensitivity=jnp.sqrt(sum_of_squares / (2 * num_choices)),
        value_error=jnp.minimum(tolerance * num_choices, max_error),
        is_approximate=status == Status.CYCLES,
    )
    return model, warm_start


@bounded_jit
def differentiate_prior(objective: Objective, point: Point) -> tuple[Float[Array, ""], Point, Matrix]:
    """The log density, its gradient, and the positive part of minus its Hessian."""
    curvatures, axes = jnp.linalg.eigh(-jax.hessian(objective.compute_log_prior)(point))
    information = (axes * jnp.maximum(curvatures, 0)) @ axes.T
    return *jax.value_and_grad(objective.compute_log_prior)(point), information


def compute_scores(
    objective: Objective, point: np.ndarray, data: Data, *, finite_differences: bool = False
) -> Float[np.ndarray, "table_size num_params"]:
    """For the host: the gradient of each chosen alternative's log-probability, and 0 for the others."""
    with float64_scope():
        result = _linearize_cold(finite_differences, objective, np.array(point), data)
    scores = np.where(data.counts > 0, np.asarray(result.jacobian), 0).reshape(len(point), -1).T
    if int(result.status) == Status.CYCLES and not objective.certified:
        return compute_scores(objective.replace(certified=True), point, data)
    if not (finite_differences or np.isfinite(scores).all()):
        return compute_scores(objective, point, data, finite_differences=True)
    return scores


@functools.partial(bounded_jit, static_argnums=0)
def _linearize_cold(finite_differences: bool, objective: Objective, point: Point, data: Data) -> Any:
    if finite_differences:
        return linearize_by_differences(objective, point, data)
    return linearize(objective, point, data, None, jnp.zeros(()))
