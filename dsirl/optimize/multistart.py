"""The local optima that a batch of data sets has reached so far, and what they say of the global ones."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float
from scipy.special import xlogy

from dsirl.optimize.batch import BatchedObjective, Indices
from dsirl.optimize.checkpoint import Checkpoint
from dsirl.optimize.local import can_compute_information, run_fisher_scoring, run_local_optimizers
from dsirl.optimize.objective import compute_parameter_range
from dsirl.optimize.result import SAME_VALUE, OptimizeResult, Reason
from dsirl.optimize.tasks import (
    COARSE_TOLERANCE,
    FINE_TOLERANCE,
    LocalOptimum,
    Task,
    Termination,
    assign_rows,
    take_rows,
)
from dsirl.solvers.status import Status

Mask = Bool[np.ndarray, "num_datasets"]

COARSE_STEPS, FINE_STEPS = 40, 300
NUM_KEPT_OPTIMA = 32
CERTIFICATION_MARGIN = 2.0  # in log-likelihood
MAX_DEVIANCE_SCORE = 5  # in standard deviations
# The likelihood is a plateau along a direction whose standard error exceeds the parameters' range.
PLATEAU_CURVATURE = 1.0


class MultiStart:
    """Every array has a row for each data set. `starts`, `points` and `values` gain columns in each round."""

    def __init__(self, batch: BatchedObjective, transformation: Any, checkpoint: Checkpoint) -> None:
        self.batch, self.transformation, self.checkpoint = batch, transformation, checkpoint
        count, size = len(batch), batch.num_params
        self.starts, self.points = np.empty((2, count, 0, size))
        self.values = np.empty((count, 0))  # NaN in a round that the data set had no part in
        self.status_counts = np.zeros((count, len(Status)), int)
        information_size = size * can_compute_information(batch)
        self.best = LocalOptimum(
            np.tile(batch.objective.space.start, (count, 1)),
            np.full(count, -np.inf),
            np.zeros(count),
            np.zeros((count, size)),
            np.zeros((count, information_size, information_size)),
            *np.zeros((4, count), bool),
            *np.zeros((2, count), int),
        )

    def add_starts(self, datasets: Indices, starts: Float[np.ndarray, "datasets count num_params"]) -> None:
        """Optimize far enough to tell which start leads highest."""
        shape = starts.shape[:2]
        tasks = Task.build(
            starts.reshape(-1, starts.shape[2]),
            datasets.repeat(shape[1]),
            max_steps=COARSE_STEPS + self.batch.num_params,
            certify=False,
            incumbent=self.best.value[datasets].repeat(shape[1]),
        )
        results = self.run(tasks)
        firsts = shape[1] * np.arange(shape[0])
        self._certify_best_approximation(tasks, results, firsts[:, None] + np.arange(shape[1]))

        def append(columns: np.ndarray, added: np.ndarray) -> np.ndarray:
            block = np.full((len(columns), shape[1], *columns.shape[2:]), np.nan)
            block[datasets] = added.reshape(*shape, *columns.shape[2:])
            return np.concatenate([columns, block], axis=1)

        self.starts, self.points = append(self.starts, starts), append(self.points, results.point)
        self.values = append(self.values, np.where(results.is_approximate, -np.inf, results.value))
        self._keep_better(datasets, take_rows(results, firsts + _rank(results).reshape(shape).argmax(axis=1)))
        self._continue_best(datasets)

    def offer_points(self, datasets: Indices, points: Float[np.ndarray, "datasets num_params"]) -> None:
        """Make these points the best where they are higher, without moving them."""
        if len(datasets):
            self._keep_better(datasets, self.run(Task.build(points, datasets, max_steps=1)))
            self._continue_best(datasets)

    def _certify_best_approximation(self, tasks: Task, results: LocalOptimum, rows: np.ndarray) -> None:
        """Certification is slow. So for each data set, whose tasks are a row of `rows`, certify the highest
        approximate value, and optimize on from there only if that could give the best."""
        approximate_values = np.where(results.needs_certification, results.value, -np.inf)[rows]
        best_exact = np.where(
            results.is_approximate, tasks.incumbent, np.fmax(results.value, tasks.incumbent)
        )
        is_present = np.isfinite(approximate_values).any(axis=1)
        if not is_present.any():
            return
        highest = rows[np.arange(len(rows)), approximate_values.argmax(axis=1)][is_present]
        certified = self.batch.evaluate_certified(results.point[highest], tasks.dataset[highest])
        # The approximation's error at this point is the measure of what it may hide nearby.
        optimistic = certified + np.fmin(abs(certified - results.value[highest]), 1e300)
        if len(
            promising := highest[optimistic > best_exact[rows].max(axis=1)[is_present] - CERTIFICATION_MARGIN]
        ):
            resumed = tasks._replace(start=results.point, certify=np.ones_like(tasks.certify))
            assign_rows(
                results, promising, self.run(take_rows(resumed, promising), self.batch.as_certified())
            )

    def _keep_better(self, datasets: Indices, results: LocalOptimum) -> None:
        is_better = _rank(results) > _rank(self.best)[datasets]
        assign_rows(self.best, datasets[is_better], take_rows(results, is_better))

    def _continue_best(self, datasets: Indices) -> None:
        """Give more steps to a best task that ran out of them, since no other start may come as far."""
        datasets = datasets[self.best.termination[datasets] == Termination.MAX_STEPS]
        if len(datasets) and not self.batch.objective.is_discontinuous:
            tasks = Task.build(self.best.point[datasets], datasets, max_steps=FINE_STEPS)
            self._keep_better(datasets, self.run(tasks))

    def refine(self, datasets: Indices, starts: Float[np.ndarray, "datasets num_params"]) -> None:
        """Optimize to full precision, and make the certified results the best."""
        if not len(datasets):
            return
        tasks = Task.build(starts, datasets, tolerance=FINE_TOLERANCE, max_steps=FINE_STEPS)
        results = self.run(tasks)
        # Approximate values may have led away from a certified start.
        if (is_worse := results.value < self.best.value[datasets] - SAME_VALUE).any():
            assign_rows(results, is_worse, self.run(take_rows(tasks, is_worse), self.batch.as_certified()))
        assign_rows(self.best, datasets, results)

    def set_best(self, points: Float[np.ndarray, "num_datasets num_params"]) -> None:
        """Evaluate these points, and test them for maxima if that is affordable."""
        datasets = np.arange(len(points))
        if can_compute_information(self.batch):
            self.best = run_fisher_scoring(self.batch, Task.build(points, datasets, max_steps=1))
        else:
            self.best = self.best._replace(
                point=points, value=self.batch.evaluate_certified(points, datasets)
            )

    def run(self, tasks: Task, batch: BatchedObjective | None = None) -> LocalOptimum:
        def compute() -> list[np.ndarray]:
            return jax.tree.leaves(run_local_optimizers(batch or self.batch, tasks, self.transformation))

        return LocalOptimum(*self.checkpoint.derive("local", tasks, batch is None).load_or_compute(compute))

    def select_central_points(self) -> Float[np.ndarray, "num_datasets num_params"]:
        """Of the optima that tie with the best, the one nearest their mean.

        On a flat ridge rounding decides which is highest, and an end of the ridge would misrepresent it.
        """
        best = self.best
        is_tied = (self.values > best.value[:, None] - COARSE_TOLERANCE) & best.is_maximum[:, None]
        points = np.concatenate([best.point[:, None], self.points], axis=1)
        is_tied = np.concatenate([np.ones((len(points), 1), bool), is_tied], axis=1)
        means = points.mean(axis=1, where=is_tied[..., None], keepdims=True)
        distances = np.where(is_tied, np.linalg.norm(points - means, axis=2), np.inf)
        return points[np.arange(len(points)), distances.argmin(axis=1)]

    def count_starts(self) -> tuple[np.ndarray, np.ndarray]:
        """Those that were made, and those that reached the best value."""
        is_agreeing = self.values > self.best.value[:, None] - SAME_VALUE
        return (~np.isnan(self.values)).sum(axis=1), is_agreeing.sum(axis=1)

    def is_unanimous(self) -> Mask:
        num_starts, num_agreeing = self.count_starts()
        return (num_starts > 0) & (num_agreeing == num_starts)

    def is_regular(self) -> Mask:
        """Whether the best point is a maximum off every bound and plateau, which attract distant starts."""
        best, space = self.best, self.batch.objective.space
        is_regular = best.is_maximum & ((space.low < best.point) & (best.point < space.high)).all(axis=1)
        if best.information.size:
            scale = compute_parameter_range(best.point[is_regular])
            information = best.information[is_regular] * scale[:, None] * scale[:, :, None]
            is_regular[is_regular] = np.linalg.eigvalsh(information)[:, 0] > PLATEAU_CURVATURE
        return is_regular

    def is_doubtful(self) -> Mask:
        """Whether the best point is against a discontinuity, or has a deviance far above its expectation."""
        counts = self.batch.counts
        visits = counts.sum(axis=2, keepdims=True)
        saturated = xlogy(counts, counts / np.where(visits > 0, visits, 1)).sum(axis=(1, 2))
        freedom = np.count_nonzero(visits, axis=(1, 2)) * (counts.shape[2] - 1)
        fits_well = 2 * (saturated - self.best.value) < freedom + MAX_DEVIANCE_SCORE * np.sqrt(2 * freedom)
        return np.isfinite(self.best.value) & ~(self.best.is_maximum & fits_well)

    def build_result(self, reasons: np.ndarray) -> OptimizeResult:
        best = self.best
        has_no_gradient = best.has_undefined_gradient & (best.termination == Termination.UNDEFINED_START)
        padding = [(0, 0), (0, NUM_KEPT_OPTIMA)]
        values = np.pad(np.fmax(self.values, -np.inf), padding, constant_values=-np.inf)
        kept = (
            np.arange(len(values))[:, None],
            np.argsort(-values, axis=1, kind="stable")[:, :NUM_KEPT_OPTIMA],
        )
        return OptimizeResult(
            best.point,
            best.value,
            best.information,
            np.where(has_no_gradient, Reason.UNDEFINED_GRADIENT, reasons),
            *self.count_starts(),
            self.status_counts,
            np.pad(self.points, [*padding, (0, 0)])[kept],
            values[kept],
        )


def _rank(results: LocalOptimum) -> Float[np.ndarray, "tasks"]:
    """A verified maximum outranks a point that is higher by a negligible amount."""
    return np.where(results.is_approximate, -np.inf, results.value + SAME_VALUE * results.is_maximum)
