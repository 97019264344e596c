"""Fisher scoring in a trust region, within bounds and along kinks, as a pure `init` and `step`.

A greedy agent's log-likelihood is piecewise smooth, and its maximum is often on a kink, where plain scoring
stalls. So the state keeps a bundle of recent evaluations, each a smooth piece with the current curvature,
and a step maximizes their minimum. Where the objective is smooth, the older pieces are inactive.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsirl.arrays import PyTree
from dsirl.optimize.derivatives import QuadraticModel, WarmStart, compute_derivatives, init_warm_start
from dsirl.optimize.objective import (
    Data,
    Objective,
    Point,
    compute_parameter_range,
    select_tree,
)
from dsirl.optimize.subproblem import Step, Subproblem, solve_subproblem
from dsirl.optimize.tasks import COARSE_TOLERANCE, LocalOptimum, Task, Termination

MAX_BUNDLE_SIZE = 24
VALUE_NOISE = 1e-8  # below this improvement rounding hides the change in value, and steps follow the gradient
# Once the remaining improvement is this small, a smooth maximum needs only a few more steps. A kink could
# take hundreds, for no statistical gain.
NEGLIGIBLE_IMPROVEMENT, MAX_FINAL_STEPS = 1e-6, 6
# A rejected step adds a cut to the model, so the radius need shrink only a little, unless it adds none.
GROWTH, SHRINKAGE, MIN_RADIUS = 3.0, 0.7, 1e-10
# A bundle element's least slack: as a fraction of its violation of concavity, and of its squared distance.
CONVEX_SLACK, DISTANCE_SLACK = 0.3, 0.2
DOMINANCE_FACTOR, MIN_DOMINATED_STEPS = 4, 3
MAX_APPROXIMATE_STEPS = 16  # approximate values are too noisy to converge on
HISTORY_LENGTH = 5  # the steps over which the rate of improvement is measured


class Evaluation(NamedTuple):
    point: Point
    model: QuadraticModel
    residual: Float[Array, ""]  # the penalty is its square over 2
    residual_gradient: Point

    @property
    def value(self) -> Float[Array, ""]:
        return self.model.value - self.residual**2 / 2

    @property
    def gradient(self) -> Point:
        return self.model.gradient - self.residual * self.residual_gradient

    @property
    def information(self) -> Float[Array, "num_params num_params"]:
        return self.model.information + jnp.outer(self.residual_gradient, self.residual_gradient)


class Bundle(NamedTuple):
    """Earlier evaluations, the latest first. An unused element has the value -inf."""

    points: Float[Array, "bundle_size num_params"]
    values: Float[Array, "bundle_size"]
    gradients: Float[Array, "bundle_size num_params"]

    def push(self, evaluation: Evaluation) -> "Bundle":
        latest = Bundle(evaluation.point, evaluation.value, evaluation.gradient)
        return jax.tree.map(_prepend, latest, self)


class FisherScoringState(NamedTuple):
    current: Evaluation
    warm_start: WarmStart | None
    bundle: Bundle
    metric: Point
    radius: Float[Array, ""]  # about the change in a log-probability that the model is trusted for
    proposal: Step
    trial: Point
    max_error: Float[Array, ""]  # of the value at `trial`
    is_reevaluation: Bool[Array, ""]  # whether `trial` is the current point, at a higher precision
    history: Float[Array, "history_length"]  # of the value, the latest first
    final_steps: Int[Array, ""]
    has_undefined_gradient: Bool[Array, ""]
    has_met_approximation: Bool[Array, ""]
    step_count: Int[Array, ""]
    termination: Int[Array, ""]


class FisherScoring(PyTree):
    """A `LocalOptimizer`."""

    finite_differences: bool = dataclasses.field(default=False, metadata={"static": True})

    def init_warm_start(self, objective: Objective, data: Data) -> WarmStart | None:
        return None if self.finite_differences else init_warm_start(objective, data)

    def init(self, objective: Objective, task: Task, warm_start: Any) -> FisherScoringState:
        start, size = task.start, min(2 * len(task.start) + 2, MAX_BUNDLE_SIZE)
        vector, zero, count, false = jnp.zeros_like(start), jnp.float64(0), jnp.int32(0), jnp.bool_(False)
        model = QuadraticModel(zero - jnp.inf, vector, jnp.outer(vector, vector), vector, zero, false)
        rows = jnp.zeros((size, len(start)))
        return FisherScoringState(
            current=Evaluation(start, model, zero, vector),
            warm_start=warm_start,
            bundle=Bundle(rows, jnp.full(size, zero - jnp.inf), rows),
            metric=vector,
            radius=zero,
            proposal=Step(vector, zero + jnp.inf, zero + jnp.inf, zero),
            trial=start,
            max_error=jnp.where(task.max_steps > 1, zero + 1, zero),
            is_reevaluation=~false,
            history=jnp.full(HISTORY_LENGTH, zero - jnp.inf),
            final_steps=count,
            has_undefined_gradient=false,
            has_met_approximation=false,
            step_count=count,
            termination=count + Termination.RUNNING,
        )

    def step(
        self, objective: Objective, task: Task, data: Data, state: FisherScoringState
    ) -> FisherScoringState:
        """Evaluate the trial point, accept or reject it, and propose the next."""
        # A solver rejects NaN at once, so a finished task does not hold up the rest of its batch.
        point = jnp.where(state.termination == Termination.RUNNING, state.trial, jnp.nan)
        model, warm_start = compute_derivatives(
            objective,
            point,
            data,
            state.warm_start,
            state.max_error,
            finite_differences=self.finite_differences,
        )
        weight = jnp.sqrt(task.stiffness)
        residual = weight * (task.intercept - task.target + (task.slope * state.trial).sum())
        trial = Evaluation(state.trial, model, residual, weight * task.slope)
        state, is_accepted = _update_trust_region(state, trial, warm_start)
        return _propose_trial(objective, task, state, is_accepted)

    def get_result(self, objective: Objective, state: FisherScoringState) -> LocalOptimum:
        model, is_maximum = state.current.model, state.proposal.remaining_improvement <= COARSE_TOLERANCE
        return LocalOptimum(
            state.current.point,
            model.value,
            model.value_error,
            model.gradient,
            model.information,
            is_maximum=is_maximum,
            is_approximate=model.is_approximate,
            needs_certification=model.is_approximate | (state.has_met_approximation & ~is_maximum),
            has_undefined_gradient=state.has_undefined_gradient,
            termination=state.termination,
            step_count=state.step_count,
        )


def _prepend(element: Array, rows: Array) -> Array:
    return jnp.concatenate([element[None], rows[:-1]])


def _is_usable(evaluation: Evaluation) -> Bool[Array, ""]:
    terms = evaluation.gradient + evaluation.information.sum(axis=0) + evaluation.model.sensitivity
    return jnp.isfinite(evaluation.value + terms.sum())


def _update_trust_region(
    state: FisherScoringState, trial: Evaluation, warm_start: Any
) -> tuple[FisherScoringState, Bool[Array, ""]]:
    previous, proposal, is_step = state.current, state.proposal, ~state.is_reevaluation
    is_usable, predicted = _is_usable(trial), proposal.predicted_improvement
    improvement = jnp.where(is_usable, trial.value - previous.value, -jnp.inf)
    is_unverified = is_step & (predicted < VALUE_NOISE)
    is_accepted = ~is_step | (improvement > jnp.where(is_unverified, -VALUE_NOISE, 0))
    is_good = is_step & (improvement > predicted / 2)
    is_poor = is_step & ~(improvement > abs(predicted) / 10) & ~(is_unverified & is_accepted)
    # A step that fails within the error of the current value says nothing of the model.
    is_poor &= previous.model.value_error <= jnp.maximum(predicted, -improvement)

    pushed = state.bundle.push(select_tree(is_accepted, previous, trial))
    # Approximate and exact values never share a bundle, where their difference would pass for a kink.
    is_comparable = trial.model.is_approximate == previous.model.is_approximate
    has_new_cut = is_step & is_usable & is_comparable
    bundle = select_tree(has_new_cut, pushed, state.bundle)
    bundle = bundle._replace(values=jnp.where(is_accepted & ~is_comparable, -jnp.inf, bundle.values))

    current = select_tree(is_accepted, trial, previous)
    # The metric forgets slowly, as a parameter's effect may vanish at one point and return at the next.
    metric = jnp.where(is_accepted, jnp.maximum(trial.model.sensitivity, state.metric / 2), state.metric)
    metric = jnp.maximum(metric, 1 / compute_parameter_range(current.point))
    radius = jnp.select(
        [state.step_count == 0, is_good, is_poor],
        [
            # No step can gain more than minus the log-likelihood, so the gradient cannot hold for longer.
            jnp.minimum(jnp.maximum(-current.value, 1) / jnp.linalg.norm(current.gradient / metric), 1e100),
            jnp.maximum(state.radius, GROWTH * proposal.length),
            jnp.where(has_new_cut & ~is_unverified, SHRINKAGE, SHRINKAGE**4) * proposal.length,
        ],
        state.radius,
    )
    state = state._replace(
        current=current,
        warm_start=select_tree(is_accepted, warm_start, state.warm_start),
        bundle=bundle,
        metric=metric,
        radius=radius,
        history=_prepend(current.value, state.history),
        final_steps=state.final_steps
        + (is_unverified | (proposal.remaining_improvement < NEGLIGIBLE_IMPROVEMENT)),
        has_undefined_gradient=state.has_undefined_gradient
        | (~is_usable & (trial.value > jnp.where(is_step, previous.value, -jnp.inf))),
        has_met_approximation=state.has_met_approximation | trial.model.is_approximate,
        step_count=state.step_count + 1,
    )
    return state, is_accepted


def _propose_trial(
    objective: Objective, task: Task, state: FisherScoringState, was_accepted: Bool[Array, ""]
) -> FisherScoringState:
    point, space, is_usable = state.current.point, objective.space, _is_usable(state.current)
    problem = _build_subproblem(objective, state)
    # LAPACK need not return on a matrix that is not finite.
    problem = problem._replace(information=jnp.where(is_usable, problem.information, 0))
    is_needed = is_usable & (task.max_steps > 0) & (state.termination == Termination.RUNNING)
    proposal = solve_subproblem(problem, is_needed)
    remaining = jnp.where(is_needed, proposal.remaining_improvement, jnp.inf)
    predicted, move = proposal.predicted_improvement, proposal.move
    trial = jnp.select([move <= problem.lower, move >= problem.upper], [space.low, space.high], point + move)

    is_short = jnp.linalg.norm(move / problem.parameter_range) < task.min_step_length
    is_stalled = ~(state.radius > MIN_RADIUS) | (state.final_steps >= MAX_FINAL_STEPS)
    # A task is dominated if neither its recent progress nor, once it has some, its model can close the gap.
    gap = task.incumbent - state.current.model.value - 10 * COARSE_TOLERANCE
    is_dominated = gap > 10 * (state.history[0] - state.history[-1])
    is_dominated |= (gap > DOMINANCE_FACTOR * remaining) & (state.step_count >= MIN_DOMINATED_STEPS)
    is_futile = state.current.model.is_approximate & (state.step_count >= MAX_APPROXIMATE_STEPS)
    termination = jnp.select(
        [
            ~is_usable,
            remaining <= task.tolerance,
            is_stalled | (is_short & ~was_accepted),
            is_dominated,
            (state.step_count >= task.max_steps) | is_futile,
        ],
        [
            Termination.UNDEFINED_START,
            Termination.CONVERGED,
            Termination.STALLED,
            Termination.DOMINATED,
            Termination.MAX_STEPS,
        ],
        Termination.RUNNING,
    ).astype(jnp.int32)

    error, final_error = state.current.model.value_error, jnp.where(task.certify, 0, task.tolerance)
    is_done = termination != Termination.RUNNING
    is_imprecise = jnp.where(is_done, error > final_error, ~was_accepted & (error > predicted))
    is_reevaluation = is_usable & is_imprecise
    # Convergence is superlinear at best, so the error must be small beside the next predicted improvement.
    max_error = jnp.minimum(0.03 * abs(predicted), jnp.maximum(predicted**2 / 1000, task.tolerance))
    is_last = is_done | (task.certify & ~(max_error > task.tolerance))
    return state._replace(
        proposal=proposal._replace(remaining_improvement=remaining),
        trial=jnp.where(is_done | is_reevaluation, point, trial.clip(space.low, space.high)),
        max_error=jnp.where(is_last, final_error, max_error),
        is_reevaluation=is_reevaluation,
        termination=jnp.where(is_reevaluation, jnp.int32(Termination.RUNNING), termination),
    )


def _build_subproblem(objective: Objective, state: FisherScoringState) -> Subproblem:
    """Extend each bundle element to the current point, with the current curvature."""
    current, bundle = state.current, state.bundle
    information, offsets = current.information, current.point - bundle.points
    gradient_changes = offsets @ information
    curvatures = (gradient_changes * offsets).sum(axis=1)
    gaps = bundle.values - current.value + (bundle.gradients * offsets).sum(axis=1) - curvatures / 2
    # The objective need not be concave, so a distant element may restrict the step only a little.
    slacks = jnp.maximum(jnp.maximum(gaps, -CONVEX_SLACK * gaps), DISTANCE_SLACK * curvatures)
    # An element that passes below the current value is tilted to its slack, about its own point. If it were
    # shifted instead, it would not cut off the rejected step that it came from.
    normals = offsets * state.metric**2
    tilts = jnp.where(gaps < 0, (slacks - gaps) / (normals * offsets).sum(axis=1), 0)
    gradients = bundle.gradients - gradient_changes + tilts[:, None] * normals
    is_used = jnp.isfinite(gaps + gradients.sum(axis=1))
    gradients = jnp.where(is_used[:, None], gradients, 0)
    return Subproblem(
        information,
        jnp.concatenate([current.gradient[None], gradients]),
        jnp.concatenate([jnp.zeros(1), jnp.where(is_used, slacks, jnp.inf)]),
        state.metric,
        state.radius,
        compute_parameter_range(current.point),
        objective.space.low - current.point,
        objective.space.high - current.point,
    )
