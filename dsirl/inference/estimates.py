"""From models and designs to batches for `dsirl.optimize`, and from its results to `Estimate`s."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float

from dsirl._utils.float64 import float64_scope
from dsirl._utils.progress import ProgressCallback, ignore_progress
from dsirl.models.design import ChoiceCounts, Design
from dsirl.models.likelihood import Likelihood
from dsirl.models.parameters import Vector
from dsirl.optimize.batch import BatchedObjective
from dsirl.optimize.checkpoint import Checkpoint
from dsirl.optimize.derivatives import differentiate_prior
from dsirl.optimize.distribute import share_among_processes, split_into_batches
from dsirl.optimize.multistart import MultiStart
from dsirl.optimize.objective import Data
from dsirl.optimize.options import Options
from dsirl.optimize.result import OptimizeResult, Reason
from dsirl.optimize.search import maximize, maximize_locally
from dsirl.optimize.tasks import take_rows

Matrix = Float[np.ndarray, "num_params num_params"]
Result = TypeVar("Result")

# An estimate is on a bound if it is this close both as a fraction of its range, and in standard errors.
BOUND_DISTANCE, BOUND_STANDARD_ERRORS = 1e-6, 1e-2


@dataclasses.dataclass(frozen=True, eq=False)
class FitTask:
    """A model and a data set. The choices are counted only when their batch is built, to bound the memory."""

    objective: Likelihood
    design: Design
    options: Options
    counter: Callable[[], ChoiceCounts] | None = None  # if not each of the design's rows once
    start: Vector | None = None  # for one local optimization from here, in place of the search

    def count_choices(self) -> Data:
        return Data(*(self.counter or self.design.count_choices)())

    def with_counter(self, counter: Callable[..., ChoiceCounts], *arguments: Any) -> "FitTask":
        return dataclasses.replace(self, counter=functools.partial(counter, *arguments))

    @property
    def table_size(self) -> int:
        return math.prod(self.design.shape)

    def get_batch_key(self) -> Hashable:
        """What tasks must share to be in one batch."""
        shapes = [own and tuple(map(np.shape, jax.tree.leaves(own))) for own in self.design.conditions]
        return id(self.objective), id(self.options), self.start is None, str(shapes)


class Prior(NamedTuple):
    log_density: float
    information: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Estimate:
    """Where a search ended, with all that inference needs to continue from there."""

    task: FitTask
    result: OptimizeResult
    batch_size: int = 1  # of the search, whose compiled programs later work on the estimate reuses

    @property
    def objective(self) -> Likelihood:
        return self.task.objective

    @property
    def point(self) -> Vector:
        return self.result.point

    @property
    def exists(self) -> bool:
        return math.isfinite(self.result.value)

    @property
    def converged(self) -> bool:
        return bool(self.result.converged)

    @property
    def log_likelihood(self) -> float:
        return float(self.result.value - self.prior.log_density) if self.exists else np.nan

    @property
    def information(self) -> Matrix | None:
        """That of the data alone; `None` if it would cost too much."""
        return self.result.information - self.prior.information if self.result.information.size else None

    @functools.cached_property
    def prior(self) -> Prior:
        return self.compute_prior(self.point)

    def compute_prior(self, point: Vector) -> Prior:
        if not self.objective.has_prior:
            return Prior(0.0, 0.0)
        with float64_scope():
            # Without the predictor, every model that has these priors shares the program.
            value, _, information = differentiate_prior(self.objective.replace(predictor=None), point.copy())
        return Prior(float(value), np.asarray(information))

    @functools.cached_property
    def on_bound(self) -> Bool[np.ndarray, "num_params"]:
        space, information = self.objective.space, self.result.information
        distance = np.minimum(self.point - space.low, space.high - self.point)
        is_near = distance < BOUND_DISTANCE
        if information.size and is_near.any():
            is_near &= ~(distance.clip(max=1) ** 2 * information.diagonal() > BOUND_STANDARD_ERRORS**2)
        return is_near

    def compute_row_log_probs(self) -> Float[np.ndarray, "num_rows"]:
        """The log-probability of each row of the design, counted or not."""
        return self.task.design.sum_by_row(self.compute_log_probs())

    def compute_log_probs(self) -> Float[np.ndarray, "num_contexts num_alternatives"]:
        return self.objective.predict(self.point, self.task.design.conditions)


def estimate_all(tasks: Sequence[FitTask], progress: ProgressCallback = ignore_progress) -> list[Estimate]:
    """Search for every task's maximum, in as few batches as their shapes and the memory allow."""
    progress(begun=len(tasks))
    estimates: dict[int, Estimate] = {}
    for group in _group_tasks(tasks):

        def search_share(share: Sequence[int], group_size: int = len(group)) -> list[OptimizeResult]:
            batches = split_into_batches(share, tasks[share[0]].table_size)
            return [_search([tasks[index] for index in batch], group_size, progress) for batch in batches]

        rows = map(OptimizeResult._make, zip(*share_among_processes(search_share, group), strict=True))
        estimates |= {
            index: Estimate(tasks[index], row, len(group)) for index, row in zip(group, rows, strict=True)
        }
    return [estimates[index] for index in range(len(tasks))]


def evaluate_at(
    task: FitTask, point: Vector, converged: bool, local_points: Float[np.ndarray, "num_kept num_params"]
) -> Estimate:
    """The estimate at a point that an earlier search found, along with these other local maxima."""
    optima = MultiStart(build_batch([task], 1, ignore_progress), None, Checkpoint(None))
    optima.set_best(point[None])
    result = take_rows(
        optima.build_result(np.array([Reason.LOCAL_MAXIMUM if converged else Reason.LOCAL_STALL])), 0
    )
    local_values = optima.batch.evaluate_certified(local_points, np.zeros(len(local_points), int))
    return Estimate(task, result._replace(local_points=local_points, local_values=local_values))


def map_estimates(
    work: Callable[[BatchedObjective, list[Estimate]], Sequence[Result]],
    estimates: Sequence[Estimate],
    progress: ProgressCallback = ignore_progress,
) -> list[Result]:
    """Each estimate's result. `work` gets a batch of them, with their data sets in the same order."""
    progress(begun=len(estimates))
    results: dict[int, Result] = {}
    for group in _group_tasks([estimate.task for estimate in estimates]):
        for indices in split_into_batches(group, estimates[group[0]].task.table_size):
            own = [estimates[index] for index in indices]
            batch = build_batch([estimate.task for estimate in own], own[0].batch_size, lambda _: progress())
            results |= zip(indices, work(batch, own), strict=True)
            progress(finished=len(indices))
    return [results[index] for index in range(len(estimates))]


def build_batch(
    tasks: Sequence[FitTask], group_size: int, report: Callable[[float], object]
) -> BatchedObjective:
    datasets = [task.count_choices() for task in tasks]
    return BatchedObjective.stack(
        tasks[0].objective, datasets, num_datasets_in_call=group_size, report=report
    )


def _group_tasks(tasks: Sequence[FitTask]) -> list[list[int]]:
    groups = collections.defaultdict(list)
    for index, task in enumerate(tasks):
        groups[task.get_batch_key()].append(index)
    return list(groups.values())


def _search(tasks: Sequence[FitTask], group_size: int, progress: ProgressCallback) -> OptimizeResult:
    batch, options = build_batch(tasks, group_size, progress), tasks[0].options
    starts = None if tasks[0].start is None else np.array([task.start for task in tasks])
    checkpoint = _open_checkpoint(batch, options).derive(starts)

    def compute() -> OptimizeResult:
        if starts is None:
            return maximize(batch, options, checkpoint)
        return maximize_locally(batch, starts, options, checkpoint)

    result = OptimizeResult(*checkpoint.load_or_compute(compute))
    progress(float(result.value.max()), finished=len(tasks))
    return result


def _open_checkpoint(batch: BatchedObjective, options: Options) -> Checkpoint:
    """The model is identified by its program, so that a change to an agent's code is noticed too."""
    if options.checkpoint is None:
        return Checkpoint(None)

    def predict(objective: Likelihood, conditions: Any) -> Any:
        point: Any = objective.space.start
        return objective.compute_log_probs(point, conditions, None, None, 0.0), objective.compute_log_prior(
            point
        )

    with float64_scope():
        program = jax.jit(predict).lower(batch.objective, batch.get_conditions(0)).as_text()
    settings = repr(dataclasses.replace(options, checkpoint=None))
    inputs = batch.objective, batch.counts, batch.conditions
    return Checkpoint.open(options.checkpoint).derive(program.encode(), settings, inputs)
