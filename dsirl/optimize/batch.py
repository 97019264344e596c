"""One objective with a batch of data sets, and its values at any number of points."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse

from dsirl._utils.programs import bounded_jit
from dsirl.arrays import MAX_CELLS
from dsirl.optimize.objective import Data, Objective, compute_value
from dsirl.optimize.tasks import assign_rows, take_rows
from dsirl.optimize.workers import list_worker_devices, run_workers
from dsirl.solvers.devices import backend, chosen_device
from dsirl.solvers.status import Status

Indices = Int[np.ndarray, "count"]
Points = Float[np.ndarray, "count num_params"]

# The points in one call. A CPU has one size for each model, which is as many as stay in its cache.
CPU_CHUNK_ELEMENTS, MIN_CPU_CHUNK = 2**17, 8
# A fixed point's batch waits for its slowest point, whereas a closed form's only amortizes the call.
MAX_ITERATIVE_CHUNK, MAX_CLOSED_FORM_CHUNK = 32, 256
# An accelerator's call takes about as long for few points as for many, so it has few, widely spaced sizes.
ACCELERATOR_CHUNKS = (64, 1024, 16384)
# A closed form's large table is computed only in the observed rows, if that is one in this many or fewer.
SPARSITY, MIN_SPARSE_TABLE = 16, 2**12
MAX_UNSHARED_DESIGNS = 2  # for more data sets, one whole table is faster than the observed rows of each


class Evaluations(NamedTuple):
    values: Float[np.ndarray, "*batch count"]  # -inf where the objective is undefined
    statuses: Int[np.ndarray, "*batch count"]  # `Status.CYCLES` marks an approximate value


@dataclasses.dataclass(frozen=True, eq=False)
class BatchedObjective:
    objective: Objective
    counts: Float[np.ndarray, "num_datasets num_contexts num_alternatives"]
    conditions: Any  # with a leading axis of data sets, unless `shares_conditions`
    shares_conditions: bool
    num_datasets_in_call: int  # the batch may be a part of them; chunk sizes depend only on this
    report: Callable[[float], object]  # is called with values that have been reached
    _on_device: dict[Any, Objective] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def stack(cls, objective: Objective, datasets: Sequence[Data], **fields: Any) -> Self:
        conditions = [data.conditions for data in datasets]
        first = jax.tree.leaves(conditions[0])
        is_shared = not first or all(
            all(map(np.array_equal, first, jax.tree.leaves(own))) for own in conditions[1:]
        )
        stacked = conditions[0] if is_shared else jax.tree.map(lambda *leaves: np.stack(leaves), *conditions)
        return cls(objective, np.stack([data.counts for data in datasets]), stacked, is_shared, **fields)

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def num_params(self) -> int:
        return len(self.objective.space.start)

    @property
    def table_size(self) -> int:
        return self.counts[0].size

    def as_certified(self) -> Self:
        return dataclasses.replace(self, objective=self.objective.replace(certified=True))

    def report_values(self, lower_bounds: np.ndarray, is_valid: np.ndarray) -> None:
        self.report(float(lower_bounds.max(where=is_valid, initial=-np.inf)))

    def report_evaluations(self, evaluations: Evaluations, datasets: Indices, tolerance: float) -> None:
        """For values with a row for each of `datasets`, which were evaluated to within `tolerance`."""
        errors = tolerance * self.num_choices[datasets, None]
        self.report_values(evaluations.values - errors, evaluations.statuses == Status.CONVERGED)

    @functools.cached_property
    def num_choices(self) -> Float[np.ndarray, "num_datasets"]:
        return self.counts.sum(axis=(1, 2))

    def get_device_objective(self) -> Objective:
        """The objective on the calling worker's device."""
        if (device := chosen_device()) not in self._on_device:
            self._on_device[device] = jax.device_put(self.objective)
        return self._on_device[device]

    def get_conditions(self, datasets: Indices | int) -> Any:
        return self.conditions if self.shares_conditions else take_rows(self.conditions, datasets)

    @functools.cached_property
    def _compact_data(self) -> Data | None:
        """The observed rows of each data set's counts, padded to one number, if few rows are observed."""
        is_observed = self.counts.any(axis=2)
        size = is_observed.shape[1] // SPARSITY
        if self.objective.relative_cost > 1 or self.table_size < MIN_SPARSE_TABLE:
            return None
        if is_observed.sum(axis=1).max() > size:
            return None
        contexts = np.argsort(~is_observed, axis=1, kind="stable")[:, :size]
        return Data(np.take_along_axis(self.counts, contexts[..., None], axis=1), None, contexts)

    def gather_data(self, datasets: Indices) -> Data:
        data = self._compact_data or Data(self.counts, None)
        return take_rows(data, datasets)._replace(conditions=self.get_conditions(datasets))

    def evaluate(self, points: Points, datasets: Indices, tolerance: float = 0.0) -> Evaluations:
        """The value of each point for its own data set, with log-probabilities within `tolerance`."""
        result = Evaluations(np.empty(len(points)), np.empty(len(points), int))

        def store(rows: Indices, outputs: "_Outputs") -> None:
            assign_rows(
                result,
                rows,
                Evaluations(*(np.asarray(part)[: len(rows)] for part in (outputs.value, outputs.status))),
            )

        self._evaluate_chunks(points, lambda rows: self.gather_data(datasets[rows]), tolerance, store)
        return result

    def evaluate_certified(self, points: Points, datasets: Indices) -> Float[np.ndarray, "count"]:
        values, statuses = self.evaluate(points, datasets)
        # The certified program is slow to compile, so that waits until a point needs it.
        if (is_approximate := statuses == Status.CYCLES).any():
            values[is_approximate] = self.as_certified().evaluate(
                *take_rows((points, datasets), is_approximate)
            )[0]
        return values

    def evaluate_design(self, points: Points, datasets: Indices, tolerance: float) -> Evaluations:
        """The value of every point for each data set.

        Shared conditions need only one table for each point, and give only one row of statuses.
        """
        shape = len(datasets), len(points)
        if not self.shares_conditions or (self._compact_data and len(datasets) <= MAX_UNSHARED_DESIGNS):
            flat = self.evaluate(np.tile(points, (shape[0], 1)), datasets.repeat(shape[1]), tolerance)
            return Evaluations(*(part.reshape(shape) for part in flat))

        # A sparse product never multiplies a count of 0 by the -inf of an impossible alternative.
        counts = sparse.csr_array(self.counts.reshape(len(self), -1)[datasets])
        observed = np.unique(counts.indices)
        counts, values, statuses = counts[:, observed], np.empty(shape), np.empty(len(points), int)

        def store(rows: Indices, outputs: "_Outputs") -> None:
            table, log_prior, _, status = (np.asarray(part)[: len(rows)] for part in outputs)
            values[:, rows] = counts @ table.reshape(len(rows), -1).T[observed] + log_prior
            statuses[rows] = status

        get_data = functools.cache(
            lambda size: Data(np.zeros((size, *self.counts.shape[1:])), self.conditions)
        )
        self._evaluate_chunks(points, lambda rows: get_data(len(rows)), tolerance, store)
        return Evaluations(np.where(values < np.inf, values, -np.inf), statuses[None])

    def _evaluate_chunks(
        self,
        points: Points,
        get_data: Callable[[Indices], Data],
        tolerance: float,
        store: Callable[[Indices, "_Outputs"], None],
    ) -> None:
        size = self._choose_chunk_size(len(points))
        firsts = range(0, len(points), size)

        def work(worker: int, num_workers: int) -> Iterator[None]:
            objective = self.get_device_objective()
            for first in firsts[worker::num_workers]:
                rows = np.arange(first, first + size).clip(max=len(points) - 1)
                chunk, count = points[rows], len(points) - first
                chunk[count:] = np.nan  # which a solver rejects at once
                outputs = _evaluate_chunk(
                    self.shares_conditions, objective, chunk, get_data(rows), np.float64(tolerance)
                )
                store(rows[:count], outputs)
                yield

        run_workers(work, list_worker_devices(size * self.table_size)[: len(firsts)])

    def _choose_chunk_size(self, num_points: int) -> int:
        if backend() == "cpu":
            most = MAX_ITERATIVE_CHUNK if self.objective.relative_cost > 1 else MAX_CLOSED_FORM_CHUNK
            size = min(max(CPU_CHUNK_ELEMENTS // self.table_size, MIN_CPU_CHUNK), most)
        else:
            size = choose_bucket(num_points, ACCELERATOR_CHUNKS)
        return round_down_to_power_of_two(min(size, MAX_CELLS // self.table_size))


def choose_bucket(count: int, buckets: Sequence[int]) -> int:
    """The smallest bucket that holds `count`, or the largest."""
    return next((size for size in buckets if size >= count), buckets[-1])


def round_down_to_power_of_two(count: int) -> int:
    return 2 ** (max(count, 1).bit_length() - 1)


def get_data_axes(shares_conditions: bool) -> Data:
    """The `in_axes` of `gather_data`'s result."""
    return Data(0, None if shares_conditions else 0, 0)


class _Outputs(NamedTuple):
    log_probs: Float[Array, "chunk num_contexts num_alternatives"]
    log_prior: Float[Array, "chunk"]
    value: Float[Array, "chunk"]
    status: Int[Array, "chunk"]


@functools.partial(bounded_jit, static_argnums=(0,))
def _evaluate_chunk(
    shares_conditions: bool, objective: Objective, points: Array, data: Data, tolerance: Array
) -> _Outputs:
    def evaluate(point: Array, data: Data) -> _Outputs:
        log_probs, status, _ = objective.compute_log_probs(
            point, data.conditions, data.contexts, None, tolerance
        )
        value = compute_value(objective, point, data.counts, log_probs)
        return _Outputs(log_probs, objective.compute_log_prior(point), value, status)

    return jax.vmap(evaluate, (0, get_data_axes(shares_conditions)))(points, data)
