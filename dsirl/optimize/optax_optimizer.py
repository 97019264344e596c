"""Any optax optimizer as a `LocalOptimizer`. It needs only gradients, and so suits many parameters."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsirl.arrays import PyTree
from dsirl.optimize.objective import Box, Data, Objective, Point, compute_value
from dsirl.optimize.tasks import LocalOptimum, Task, Termination

MAX_STEPS = 20_000
# An optimizer has converged after this many steps that change nothing, or that do not improve on the best.
MAX_UNCHANGED_STEPS, MAX_STEPS_WITHOUT_IMPROVEMENT = 3, 300
MIN_CHANGE = 1e-9  # in log-likelihood
BOUND_MARGIN = 1e-3  # of the unit box. On a bound itself the map from positions is flat, and holds a start.


class OptaxState(NamedTuple):
    position: Point  # unconstrained
    inner: Any
    value: Float[Array, ""]
    best_position: Point
    best_value: Float[Array, ""]
    unchanged_steps: Int[Array, ""]
    steps_without_improvement: Int[Array, ""]
    has_undefined_gradient: Bool[Array, ""]
    step_count: Int[Array, ""]
    termination: Int[Array, ""]
    warm_start: None = None


@functools.cache
def get_default_transformation() -> Any:
    import optax

    return optax.lbfgs(memory_size=30)


class OptaxOptimizer(PyTree):
    transformation: Any = dataclasses.field(metadata={"static": True})

    def init_warm_start(self, objective: Objective, data: Data) -> None:
        """Reverse mode needs the certified planner, which starts from 0."""

    def init(self, objective: Objective, task: Task, warm_start: Any) -> OptaxState:
        position = _to_unconstrained(objective.space, task.start)
        inner = self.transformation.init(position)
        # A loop's state may not have weak types.
        inner = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), inner)
        worst, zero = jnp.float64(-jnp.inf), jnp.int32(0)
        running = zero + Termination.RUNNING
        return OptaxState(position, inner, worst, position, worst, zero, zero, zero > 0, zero, running)

    def step(self, objective: Objective, task: Task, data: Data, state: OptaxState) -> OptaxState:
        import optax

        # The loss is for one choice, so that a learning rate means the same for any amount of data.
        def compute_loss(position: Point) -> Array:
            point = _to_constrained(objective.space, position)
            log_probs, *_ = objective.replace(certified=True).compute_log_probs(
                point, data.conditions, data.contexts, None, 0
            )
            return -compute_value(objective, point, data.counts, log_probs) / num_choices

        num_choices = data.counts.sum()
        if optax.tree.get(state.inner, "grad") is None:
            loss, gradient = jax.value_and_grad(compute_loss)(state.position)
        else:
            loss, gradient = optax.value_and_grad_from_state(compute_loss)(state.position, state=state.inner)
        update, inner = optax.with_extra_args_support(self.transformation).update(
            gradient, state.inner, state.position, value=loss, grad=gradient, value_fn=compute_loss
        )

        value = -loss * num_choices
        unchanged_steps = jnp.where(abs(value - state.value) < MIN_CHANGE, state.unchanged_steps + 1, 0)
        unimproved = jnp.where(value > state.best_value + MIN_CHANGE, 0, state.steps_without_improvement + 1)
        termination = jnp.select(
            [
                ~jnp.isfinite(value + gradient.sum()),
                (unchanged_steps >= MAX_UNCHANGED_STEPS) | (unimproved >= MAX_STEPS_WITHOUT_IMPROVEMENT),
                state.step_count + 1 >= MAX_STEPS,
            ],
            [Termination.STALLED, Termination.CONVERGED, Termination.MAX_STEPS],
            Termination.RUNNING,
        )
        return OptaxState(
            position=state.position + update,
            inner=inner,
            value=value,
            best_position=jnp.where(value > state.best_value, state.position, state.best_position),
            best_value=jnp.maximum(value, state.best_value),
            unchanged_steps=unchanged_steps,
            steps_without_improvement=unimproved,
            has_undefined_gradient=jnp.isfinite(value) & ~jnp.isfinite(gradient.sum()),
            step_count=state.step_count + 1,
            termination=termination.astype(jnp.int32),
        )

    def get_result(self, objective: Objective, state: OptaxState) -> LocalOptimum:
        point = _to_constrained(objective.space, state.best_position)
        return LocalOptimum(
            point,
            state.best_value,
            value_error=jnp.zeros(()),
            gradient=jnp.full_like(point, jnp.nan),
            information=jnp.zeros((0, 0)),
            is_maximum=state.termination == Termination.CONVERGED,
            is_approximate=jnp.bool_(False),
            needs_certification=jnp.bool_(False),
            has_undefined_gradient=state.has_undefined_gradient,
            termination=state.termination,
            step_count=state.step_count,
        )


# optax knows no bounds. These maps reach a bound at a finite position, where a sigmoid would only approach
# it, and they turn back beyond it.


def _to_constrained(space: Box, position: Point) -> Point:
    has_low, has_high = jnp.isfinite(space.low), jnp.isfinite(space.high)
    distance = jnp.hypot(position, 0.1) - 0.1
    point = jnp.where(has_low, distance, jnp.where(has_high, 1 - distance, position))
    return space.corner + jnp.where(has_low & has_high, (1 - jnp.cos(2 * position)) / 2, point)


def _to_unconstrained(space: Box, point: Point) -> Point:
    point = jnp.clip(point, space.low + BOUND_MARGIN, space.high - BOUND_MARGIN) - space.corner
    has_low, has_high = jnp.isfinite(space.low), jnp.isfinite(space.high)
    distance = abs(jnp.where(has_low, point, 1 - point))
    position = jnp.where(has_low | has_high, jnp.sqrt(distance * (distance + 0.2)), point)
    return jnp.where(has_low & has_high, jnp.arccos(1 - 2 * point.clip(0, 1)) / 2, position)
