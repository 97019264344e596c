"""Evolution on evosax, with one population for each data set.

Only `ask` and `tell` are compiled here, for any model. Members are scored by the program that scores the
initial design, and a data set whose population has finished costs nothing further.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dsirl._utils.float64 import float64_scope
from dsirl._utils.programs import bounded_jit
from dsirl.optimize.batch import BatchedObjective, Evaluations, Indices, choose_bucket
from dsirl.optimize.checkpoint import Checkpoint
from dsirl.optimize.objective import Box
from dsirl.optimize.options import Options
from dsirl.optimize.tasks import assign_rows, take_rows
from dsirl.solvers.devices import backend
from dsirl.solvers.status import Status

GENERATIONS_PER_CHECKPOINT, MAX_INFEASIBLE_GENERATIONS = 16, 24
CONVERGED_MARGIN = 1e-5  # in log-likelihood: a population this close to its best has converged to a point
POPULATIONS_PER_CALL = {"cpu": (1, 16), "accelerator": (16, 512)}


@dataclasses.dataclass(frozen=True, eq=False)
class EvolutionConfig:
    """An evosax algorithm and its settings. Each instance compiles again, so get it from `get_config`."""

    algorithm: Any
    settings: Any
    population_size: int
    keeps_population: bool


def get_config(options: Options, num_params: int) -> EvolutionConfig:
    return _build_config(options.algorithm, options.get_population_size(num_params), num_params)


@functools.lru_cache(maxsize=64)
def _build_config(
    algorithm: str | Callable[..., Any], population_size: int, num_params: int
) -> EvolutionConfig:
    """From an algorithm's name in evosax, its class, or a function with that class's arguments."""
    # Importing evosax's algorithms starts the JAX backend, which importing dsirl must not.
    from evosax import algorithms
    from evosax.algorithms.population_based.base import PopulationBasedAlgorithm

    if isinstance(algorithm, str):
        known = {name.replace("_", "").lower(): build for name, build in algorithms.algorithms.items()}
        if (build := known.get("".join(filter(str.isalnum, algorithm)).lower())) is None:
            raise ValueError(
                f"evosax has no algorithm {algorithm!r}; choose from {list(algorithms.algorithms)}."
            )
    elif not callable(build := algorithm):
        raise ValueError("algorithm must be the name or the class of an evosax algorithm, not an instance.")

    extras = {"num_populations": 2, "sampling_fn": lambda key: jax.random.uniform(key, (num_params,))}
    parameters = inspect.signature(build).parameters.values()
    required = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
    arguments = {name: extras[name] for name in required & extras.keys()}
    with float64_scope():
        try:
            instance = build(population_size=population_size, solution=jnp.zeros(num_params), **arguments)
        except AssertionError as error:  # evosax's way of checking its arguments
            raise ValueError(
                f"algorithm={algorithm!r} does not take population={population_size}: {error} "
                "Pass another population."
            ) from error
        settings = instance.default_params
    if isinstance(instance, algorithms.DifferentialEvolution):
        # The default breeds only from the best member, and so often converges to a local optimum.
        settings = settings.replace(
            elitism=False, differential_weight=0.5, differential_weight_min=0.4, differential_weight_max=0.8
        )
    if hasattr(settings, "std_init"):
        settings = settings.replace(std_init=0.25)
    if hasattr(settings, "std_min"):
        settings = settings.replace(std_min=1e-12)
    size = getattr(instance, "total_population_size", population_size)
    return EvolutionConfig(instance, settings, size, isinstance(instance, PopulationBasedAlgorithm))


class Members(NamedTuple):
    """The best point that each member of each population has had."""

    points: Float[np.ndarray, "populations size num_params"]
    values: Float[np.ndarray, "populations size"]
    is_approximate: Bool[np.ndarray, "populations size"]


def count_statuses(statuses: Int[np.ndarray, "num_rows count"]) -> Int[np.ndarray, "num_rows num_statuses"]:
    """An approximate value counts as a success."""
    statuses = np.where(statuses == Status.CYCLES, Status.CONVERGED, statuses)
    bins = statuses + len(Status) * np.arange(len(statuses))[:, None]
    return np.bincount(bins.ravel(), minlength=len(statuses) * len(Status)).reshape(-1, len(Status))


def is_within(values: Float[np.ndarray, "populations size"], incumbent: Any, margin: Any) -> np.ndarray:
    """Whether half of each population is within `margin` of both its own best and the incumbent."""
    threshold = np.maximum(values.max(axis=1), incumbent) - margin
    return (values > threshold[:, None]).mean(axis=1) >= 0.5


class Evolution:
    """All populations draw the same random numbers, so that each evolves as it would alone."""

    def __init__(
        self,
        config: EvolutionConfig,
        batch: BatchedObjective,
        datasets: Indices,
        members: Members,
        seed: int,
        tolerance: float,
    ) -> None:
        self.config, self.batch, self.datasets = config, batch, datasets
        self.members = Members(*map(np.array, members))
        self.seed, self.tolerance = np.random.SeedSequence(seed).generate_state(1)[0], tolerance
        self.generation, self.status_counts = 1, np.zeros((len(datasets), len(Status)), int)
        # evosax minimizes. Its state goes with the members that it has asked for, which are not yet scored.
        scored = members.points, -members.values
        self.pending = self._call(_tell_and_ask, (self._call(_init, scored), *scored))

    def is_infeasible(self) -> Bool[np.ndarray, "populations"]:
        """Whether a population has long had no member with a value."""
        return np.isinf(self.members.values).all(axis=1) & (self.generation >= MAX_INFEASIBLE_GENERATIONS)

    def advance(self, stop: int, is_finished: Callable[[], np.ndarray], checkpoint: Checkpoint) -> None:
        """Run up to generation `stop` the populations that are neither finished nor infeasible."""

        def list_running() -> Indices:
            return np.flatnonzero(~is_finished() & ~self.is_infeasible())

        def run_until(end: int) -> list[np.ndarray]:
            while self.generation < end and len(rows := list_running()):
                self._run_generation(rows)
            return jax.tree.leaves((self.members, self.pending, self.status_counts))

        structure = jax.tree.structure((self.members, self.pending, self.status_counts))
        while self.generation < stop and len(list_running()):
            end = min(self.generation + GENERATIONS_PER_CHECKPOINT, stop)
            arrays = checkpoint.derive("evolution", self.seed, end).load_or_compute(
                functools.partial(run_until, end)
            )
            self.members, self.pending, self.status_counts = jax.tree.unflatten(structure, arrays)
            self.generation = end
        self.generation = stop

    def _run_generation(self, rows: Indices) -> None:
        state, asked = take_rows(self.pending, rows)
        points = reflect_at_bounds(self.batch.objective.space, asked)
        datasets = self.datasets[rows].repeat(points.shape[1])
        flat = self.batch.evaluate(points.reshape(len(datasets), -1), datasets, self.tolerance)
        values, statuses = (part.reshape(len(rows), -1) for part in flat)
        self.status_counts[rows] += count_statuses(statuses)
        self.batch.report_evaluations(Evaluations(values, statuses), self.datasets[rows], self.tolerance)

        population, member = improved = np.nonzero(values > self.members.values[rows])
        scored = Members(points, values, statuses != Status.CONVERGED)
        assign_rows(self.members, (rows[population], member), take_rows(scored, improved))

        losses = -values
        if not self.config.keeps_population:
            # These algorithms average their losses, so a failure must be merely the worst.
            worst = losses.max(axis=1, where=np.isfinite(losses), initial=0, keepdims=True)
            points, losses = asked, np.where(np.isfinite(losses), losses, worst + 1)
        self.generation += 1
        assign_rows(self.pending, rows, self._call(_tell_and_ask, (state, points, losses)))

    def _call(self, program: Callable[..., Any], inputs: Any) -> Any:
        count = len(inputs[-1])
        size = choose_bucket(count, POPULATIONS_PER_CALL[backend()])
        counter = np.array([self.seed, self.generation], np.uint32)
        with float64_scope():
            parts = [
                program(self.config, counter, take_rows(inputs, np.arange(first, first + size) % count))
                for first in range(0, count, size)
            ]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *jax.device_get(parts))


def reflect_at_bounds(space: Box, points: np.ndarray) -> np.ndarray:
    """Clipping would concentrate a population on the bounds."""
    nearest = points.clip(space.low, space.high)
    with np.errstate(invalid="ignore"):
        return nearest - np.fmod(points - nearest, space.high - space.low)


def _make_key(counter: Array) -> Array:
    return jax.random.fold_in(jax.random.key(counter[0]), counter[1])


@functools.partial(bounded_jit, static_argnums=0)
def _init(config: EvolutionConfig, counter: Array, inputs: tuple[Array, Array]) -> Any:
    algorithm, key = config.algorithm, _make_key(counter)

    def init(points: Array, losses: Array) -> Any:
        if config.keeps_population:
            return algorithm.init(key, points, losses, config.settings)
        if hasattr(algorithm, "num_populations"):
            return algorithm.init(key, points[losses.argsort()[: algorithm.num_populations]], config.settings)
        return algorithm.init(key, points[losses.argmin()], config.settings)

    return jax.vmap(init)(*inputs)


@functools.partial(bounded_jit, static_argnums=0)
def _tell_and_ask(config: EvolutionConfig, counter: Array, inputs: tuple) -> tuple[Any, Array]:
    """In generation 1 it only asks, so that `ask`, which is slow to compile, is in one program."""
    algorithm, (tell_key, ask_key) = config.algorithm, jax.random.split(_make_key(counter))

    def update(state: Any, points: Array, losses: Array) -> tuple[Any, Array]:
        told, _ = algorithm.tell(tell_key, points, losses, state, config.settings)
        state = jax.tree.map(
            lambda old, new: jnp.where(counter[1] > 1, new, old).astype(old.dtype), state, told
        )
        asked, state = algorithm.ask(ask_key, state, config.settings)
        return state, asked

    return jax.vmap(update)(*inputs)
