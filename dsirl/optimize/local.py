"""Local optimization: choose the optimizer, and repeat with a slower method the tasks that need one."""

from typing import Any

import numpy as np
from jaxtyping import Bool

from dsirl.arrays import MAX_CELLS
from dsirl.optimize.batch import BatchedObjective
from dsirl.optimize.fisher_scoring import FisherScoring
from dsirl.optimize.optax_optimizer import OptaxOptimizer, get_default_transformation
from dsirl.optimize.scheduler import Measure, run_tasks
from dsirl.optimize.tasks import COARSE_TOLERANCE, LocalOptimizer, LocalOptimum, Task, assign_rows, take_rows

# Fisher scoring needs few steps, but each costs a linear solve for every parameter.
MAX_SCORING_PARAMS = 64
# Up to here one such step is still worth its cost, to verify a maximum and find the flat directions.
MAX_INFORMATION_PARAMS = 2048
SCORING_STEPS_PER_CALL, OPTAX_STEPS_PER_CALL = 10, 100


def can_compute_information(batch: BatchedObjective) -> bool:
    return batch.num_params <= MAX_INFORMATION_PARAMS and batch.table_size * batch.num_params <= MAX_CELLS


def choose_optimizer(batch: BatchedObjective, transformation: Any) -> LocalOptimizer:
    """Fisher scoring where that is affordable, unless an optax `transformation` is given."""
    if transformation is None and batch.num_params <= MAX_SCORING_PARAMS and can_compute_information(batch):
        return FisherScoring()
    return OptaxOptimizer(transformation or get_default_transformation())


def run_local_optimizers(batch: BatchedObjective, tasks: Task, transformation: Any = None) -> LocalOptimum:
    if isinstance(optimizer := choose_optimizer(batch, transformation), FisherScoring):
        return run_fisher_scoring(batch, tasks)
    results = run_tasks(optimizer, batch, tasks, OPTAX_STEPS_PER_CALL)
    if not can_compute_information(batch):
        return results
    # One evaluation verifies each maximum. Scoring takes over where optax had no gradient to follow.
    space = batch.objective.space
    max_steps = np.where(results.has_undefined_gradient, tasks.max_steps, 1).clip(min=1)
    return run_fisher_scoring(
        batch, tasks._replace(start=results.point.clip(space.low, space.high), max_steps=max_steps)
    )


def run_fisher_scoring(
    batch: BatchedObjective, tasks: Task, measure: Measure | None = None, finite_differences: bool = False
) -> LocalOptimum:
    """A task that asks to `certify` never ends on an approximate value."""
    results = run_tasks(FisherScoring(finite_differences), batch, tasks, SCORING_STEPS_PER_CALL, measure)

    def resume(mask: Bool[np.ndarray, "tasks"], batch: BatchedObjective, finite_differences: bool) -> None:
        if mask.any():
            remaining = take_rows(tasks._replace(start=results.point), mask)
            assign_rows(results, mask, run_fisher_scoring(batch, remaining, measure, finite_differences))

    if not finite_differences:
        resume(_needs_finite_differences(tasks, results), batch, finite_differences=True)
    if not batch.objective.certified:
        resume(tasks.certify & results.needs_certification, batch.as_certified(), finite_differences)
    return results


def _needs_finite_differences(tasks: Task, results: LocalOptimum) -> Bool[np.ndarray, "tasks"]:
    """They need another program, so a poor start is dropped if its data set's best task has no such need."""
    is_blocked = results.has_undefined_gradient & ~results.is_maximum
    best = np.full(tasks.dataset.max() + 1, -np.inf)
    np.maximum.at(best, tasks.dataset, np.maximum(results.value, tasks.incumbent))
    is_best = results.value > best[tasks.dataset] - COARSE_TOLERANCE
    return is_blocked & (tasks.certify | np.isin(tasks.dataset, tasks.dataset[is_blocked & is_best]))
