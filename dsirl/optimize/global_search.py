"""The default search. It escalates only as far as each data set's own evidence requires.

1. Score a small design. If the objective is concave on it, optimize from a few distant starts.
2. Unless those agree on a regular maximum, score a larger design and optimize from its best points.
3. Unless those agree on one, alternate evolution with local optimization from its members.
4. If many points compete and the best maximum is on bounds, score a design on those and optimize from it.
5. Optimize from around the best maximum. In place of 4 and 5, a discontinuous objective gets restarts.

The designs depend only on the model and the seed, so a result does not depend on the rest of the batch.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from dsirl.optimize.batch import BatchedObjective, Evaluations, Indices, Points, round_down_to_power_of_two
from dsirl.optimize.checkpoint import Checkpoint
from dsirl.optimize.evolution import (
    CONVERGED_MARGIN,
    Evolution,
    Members,
    count_statuses,
    get_config,
    is_within,
    reflect_at_bounds,
)
from dsirl.optimize.initial_design import (
    add_midpoints,
    build_design,
    is_nearly_concave,
    sample_neighbors,
    select_starts,
)
from dsirl.optimize.local import choose_optimizer
from dsirl.optimize.multistart import MultiStart
from dsirl.optimize.options import Options
from dsirl.optimize.result import SAME_VALUE, OptimizeResult, Reason
from dsirl.optimize.scheduler import compile_in_background
from dsirl.optimize.tasks import Termination, assign_rows, take_rows
from dsirl.solvers.status import Status

RUNNING = -1

# For each design: its most points, and its most work, in table elements times `relative_cost`.
SMALL_DESIGN, MEDIUM_DESIGN, LARGE_DESIGN = (32, 2**22), (1024, 2**25), (16384, 2**28)
MIN_DESIGN_SIZE = 16
POINTS_FOR_ONE_PARAM, GROWTH_PER_PARAM = 256, 8  # few parameters need no more points than this
# Data sets with covariates may each need their own tables, so their designs are smaller, even when alone.
COVARIATE_DIVISOR, MIN_COVARIATE_DESIGN = 16, 256
FACE_DIVISOR = 4  # of the large design's size; a face has fewer dimensions, so its points are still denser
NUM_CANDIDATES = 256  # the best points of a design that each data set keeps
RANKING_TOLERANCE = 1e-4  # of a log-probability, where values only rank points
# The large design pays only where many points score about as well as the best, as they do with few choices:
# there a narrow maximum may be the highest. This many are within this margin, in log-likelihood.
NUM_COMPETITIVE, COMPETITIVE_MARGIN = 8, 10.0

# The separation of each start. Distant starts test for a single basin; close ones tell nearby maxima apart.
FIRST_STARTS = 0.6, 0.6, 0.6, 0.6
SECOND_STARTS = 0.12, 0.12, 0.12, 0.12, 0.3, 0.6
CONFIRMING_STARTS = 0.12, 0.3  # in place of those, if several first starts reached the best value
FACE_STARTS = 0.06, 0.12, 0.12, 0.12
STARTS_FROM_POPULATION, LATER_STARTS = (0.03, 0.08, 0.15), (0.05, 0.12, 0.12)

FIRST_ROUND, LONGEST_ROUND, MAX_STALLED_ROUNDS = 8, 256, 5  # generations, generations and rounds
SURROUNDING_MARGIN = 2.0  # in log-likelihood: a population this close to a maximum has found its basin
TRAPPED_MARGIN = 0.1  # and one this close to its own best will not leave that basin
# Starts around the best maximum, and their distance in standard errors: if design points compete with it, and
# so have searched its wider surroundings; and if they do not.
NEAR_NEIGHBORS, FAR_NEIGHBORS = (4, 1.0), (10, 4.0)
ENOUGH_AGREEING = 3  # starts, to accept a maximum that a round of evolution has not beaten
MAX_RESTARTS, RESTART_GROWTH = 2, 4  # a region that 1 run in 4 found with 32 members, 12 of 12 found with 128


class GlobalSearch:
    def __init__(self, batch: BatchedObjective, options: Options, checkpoint: Checkpoint) -> None:
        self.batch, self.options, self.checkpoint = batch, options, checkpoint
        self.optima = MultiStart(batch, options.optimizer, checkpoint)
        self.reasons = np.full(len(batch), RUNNING)
        self.refined_values = np.full(len(batch), -np.inf)  # at which an earlier population converged
        # A bad algorithm is refused at once. The default one is imported only if evolution is needed.
        if not options.has_default_evolution:
            get_config(options, batch.num_params)

    def run(self) -> OptimizeResult:
        with compile_in_background(choose_optimizer(self.batch, self.options.optimizer), self.batch):
            if not self.batch.objective.is_discontinuous:
                self._search_single_basins(np.arange(len(self.batch)))
            if len(datasets := np.flatnonzero(self.reasons == RUNNING)):
                self._search_multiple_basins(datasets)
        best, coarse_values = self.optima.best, self.optima.best.value.copy()
        feasible = np.flatnonzero(np.isfinite(best.value))
        self.optima.refine(feasible, self.optima.select_central_points()[feasible])
        is_improving = (best.termination == Termination.MAX_STEPS) & (best.value > coarse_values + SAME_VALUE)
        self.reasons[is_improving & ~best.is_maximum] = Reason.STEP_LIMIT
        self.reasons[self.reasons == RUNNING] = Reason.GENERATION_LIMIT
        return self.optima.build_result(self.reasons)

    def _search_single_basins(self, datasets: Indices) -> None:
        points = add_midpoints(self._build_design(self._choose_design_size(*SMALL_DESIGN) // 2))
        evaluations = self._score(datasets, points)
        is_concave = is_nearly_concave(evaluations.values)
        candidates = take_rows(_keep_best(points, evaluations), is_concave)
        self._start_from(datasets[is_concave], candidates, FIRST_STARTS)
        self._accept_agreement(datasets[is_concave])

    def _search_multiple_basins(self, datasets: Indices) -> None:
        medium, large = (self._choose_design_size(*limits) for limits in (MEDIUM_DESIGN, LARGE_DESIGN))
        points = self._build_design(medium)
        candidates = _keep_best(points, self._score(datasets, points))
        is_competitive = candidates.values[:, NUM_COMPETITIVE] > candidates.values[:, 0] - COMPETITIVE_MARGIN
        if large > medium and is_competitive.any():
            points = self._build_design(large)
            better = _keep_best(
                points, self._score(datasets[is_competitive], points), candidates.values.shape[1]
            )
            assign_rows(candidates, is_competitive, better)

        is_repeated = (self.optima.count_starts()[1] > 1)[datasets]
        for mask, separations in (is_repeated, CONFIRMING_STARTS), (~is_repeated, SECOND_STARTS):
            self._start_from(datasets[mask], take_rows(candidates, mask), separations)
        self._accept_agreement(datasets[~is_competitive])
        is_running = self.reasons[datasets] == RUNNING
        if is_running.any():
            self._evolve(datasets[is_running], take_rows(candidates, is_running), self.options)
        if self.batch.objective.is_discontinuous:
            self._restart(np.flatnonzero(self.optima.is_doubtful()))
        else:
            self._search_faces(datasets[is_competitive], large // FACE_DIVISOR)
            self._start_from_neighbors(datasets[is_running & is_competitive], *NEAR_NEIGHBORS)
            self._start_from_neighbors(datasets[is_running & ~is_competitive], *FAR_NEIGHBORS)

    def _search_faces(self, datasets: Indices, max_size: int) -> None:
        """Search the face of the box that each best point is on, which a design otherwise never touches.

        A model's special case is such a face, and the likelihood may fall steeply away from it.
        """
        space, points = self.batch.objective.space, self.optima.best.point[datasets]
        is_fixed = (points <= space.low) | (points >= space.high)
        is_on_face = is_fixed.any(axis=1) & ~is_fixed.all(axis=1)
        if not is_on_face.any():
            return
        datasets, faces = datasets[is_on_face], np.where(is_fixed, points, np.inf)[is_on_face]
        faces, face_indices = np.unique(faces, axis=0, return_inverse=True)
        starts = np.empty((len(datasets), len(FACE_STARTS), self.batch.num_params))
        for index, face in enumerate(faces):
            size = max(min(max_size, _count_sufficient_points(np.isinf(face).sum())), MIN_DESIGN_SIZE)
            design, rows = np.where(np.isinf(face), self._build_design(size), face), face_indices == index
            candidates = _keep_best(design, self._score(datasets[rows], design))
            starts[rows] = self._select_starts(datasets[rows], candidates, FACE_STARTS)
        self.optima.add_starts(datasets, starts)

    def _start_from_neighbors(self, datasets: Indices, count: int, standard_errors: float) -> None:
        """Along a kinked ridge, maxima of similar height lie a few standard errors apart."""
        best, space = self.optima.best, self.batch.objective.space
        for index in range(MAX_STALLED_ROUNDS if best.information.size else 0):
            if not len(datasets := datasets[best.is_maximum[datasets]]):
                return
            before, information = best.value[datasets], best.information[datasets]
            points = sample_neighbors(
                best.point[datasets], information, count, standard_errors, [self.options.seed, index]
            )
            self.optima.add_starts(datasets, reflect_at_bounds(space, points))
            datasets = datasets[best.value[datasets] > before + SAME_VALUE]

    def _restart(self, datasets: Indices) -> None:
        """A discontinuous objective can have its maximum in a thin region, towards which no slope leads."""
        size = self.options.population or RESTART_GROWTH * self.options.get_population_size(
            self.batch.num_params
        )
        for index in range(MAX_RESTARTS):
            if not len(datasets):
                return
            before = self.optima.best.value[datasets]
            self.refined_values[datasets] = np.where(self.reasons[datasets] == RUNNING, -np.inf, before)
            options = dataclasses.replace(self.options, population=size, seed=self.options.seed + 1 + index)
            points = build_design(self.batch.objective.space, size, options.seed)
            self.reasons[datasets] = RUNNING
            self._evolve(datasets, _keep_best(points, self._score(datasets, points), size), options)
            datasets = datasets[self.optima.best.value[datasets] > before + SAME_VALUE]

    def _evolve(self, datasets: Indices, candidates: Members, options: Options) -> None:
        """Local optima never join the population, so that its convergence is independent evidence."""
        config = get_config(options, self.batch.num_params)
        fittest = take_rows(
            candidates, np.s_[:, np.arange(config.population_size) % candidates.values.shape[1]]
        )
        evolution = Evolution(config, self.batch, datasets, fittest, options.seed, RANKING_TOLERANCE)
        stalled_rounds = np.zeros(len(datasets), int)
        for stop in _schedule_rounds(self.options.generations):
            is_running = (self.reasons[datasets] == RUNNING) & ~evolution.is_infeasible()
            if not is_running.any():
                break
            has_improved = self._run_round(evolution, candidates, is_running, stop)
            stalled_rounds = np.where(has_improved, 0, stalled_rounds + 1)
            self.reasons[datasets[is_running]] = self._judge_round(evolution, stalled_rounds)[is_running]
        self.optima.status_counts[datasets] += evolution.status_counts

    def _run_round(
        self, evolution: Evolution, candidates: Members, is_running: np.ndarray, stop: int
    ) -> np.ndarray:
        """Evolve up to generation `stop`, optimize from the members, and return where the best improved."""
        datasets, best = evolution.datasets, self.optima.best
        before, is_refined = best.value[datasets], self._is_refined()[datasets]
        separations = STARTS_FROM_POPULATION if evolution.generation == 1 else LATER_STARTS

        def is_finished() -> np.ndarray:
            has_arrived = np.any(_locate_population(evolution.members.values, before, is_refined), axis=0)
            return ~is_running | (has_arrived & (evolution.generation > FIRST_ROUND))

        evolution.advance(stop, is_finished, self.checkpoint)
        members = take_rows(_concatenate_members(evolution.members, candidates), is_running)
        self._start_from(datasets[is_running], members, separations)
        # The fittest member may have been too close to an earlier start, or lost to an approximate value.
        exact_values = np.where(members.is_approximate, -np.inf, members.values)
        is_ahead = exact_values.max(axis=1) > best.value[datasets[is_running]] + SAME_VALUE / 5
        fittest = members.points[np.arange(len(is_ahead)), exact_values.argmax(axis=1)]
        self.optima.offer_points(datasets[is_running][is_ahead], fittest[is_ahead])
        return best.value[datasets] > before + SAME_VALUE

    def _judge_round(self, evolution: Evolution, stalled_rounds: np.ndarray) -> np.ndarray:
        """Each data set's reason to stop, or `RUNNING`."""
        best = take_rows(self.optima.best, evolution.datasets)
        num_agreeing = self.optima.count_starts()[1][evolution.datasets]
        is_at_best, is_trapped = _locate_population(
            evolution.members.values, best.value, self._is_refined()[evolution.datasets]
        )
        is_confirmed = (stalled_rounds > 0) & (evolution.generation > FIRST_ROUND)
        is_common = (num_agreeing >= ENOUGH_AGREEING) & (not self.batch.objective.is_discontinuous)
        is_unbeaten = best.is_maximum & (is_common | (stalled_rounds >= MAX_STALLED_ROUNDS))
        reasons = np.select(
            [is_at_best & best.is_maximum, is_at_best, is_unbeaten | is_trapped],
            [Reason.POPULATION_AGREES, Reason.POPULATION_CONVERGED, Reason.NO_IMPROVEMENT],
            RUNNING,
        )
        return np.where(is_confirmed, reasons, RUNNING)

    def _is_refined(self) -> np.ndarray:
        """Whether an optimizer or a population has converged at the best point."""
        return self.optima.best.is_maximum | (self.optima.best.value < self.refined_values + SAME_VALUE)

    def _start_from(self, datasets: Indices, members: Members, separations: Sequence[float]) -> None:
        if len(datasets):
            self.optima.add_starts(datasets, self._select_starts(datasets, members, separations))

    def _select_starts(self, datasets: Indices, members: Members, separations: Sequence[float]) -> np.ndarray:
        visited = np.concatenate([self.optima.starts[datasets], self.optima.points[datasets]], axis=1)
        return select_starts(self.batch.objective.space, members.points, members.values, separations, visited)

    def _accept_agreement(self, datasets: Indices) -> None:
        if not self.batch.objective.is_discontinuous:
            is_accepted = self.optima.is_unanimous() & self.optima.is_regular()
            self.reasons[datasets[is_accepted[datasets]]] = Reason.STARTS_AGREE

    def _choose_design_size(self, max_size: int, max_work: int) -> int:
        if jax.tree.leaves(self.batch.conditions):
            max_size = min(max_size, max(max_size // COVARIATE_DIVISOR, MIN_COVARIATE_DESIGN))
        affordable = max_work // (self.batch.table_size * self.batch.objective.relative_cost)
        size = min(max_size, affordable, _count_sufficient_points(self.batch.num_params))
        return max(round_down_to_power_of_two(size), MIN_DESIGN_SIZE)

    def _build_design(self, size: int) -> Points:
        return build_design(self.batch.objective.space, size, self.options.seed)

    def _score(self, datasets: Indices, points: Points) -> Evaluations:
        def compute() -> Evaluations:
            return self.batch.evaluate_design(points, datasets, RANKING_TOLERANCE)

        scored = Evaluations(*self.checkpoint.derive("design", points, datasets).load_or_compute(compute))
        self.optima.status_counts[datasets] += count_statuses(scored.statuses)
        self.batch.report_evaluations(scored, datasets, RANKING_TOLERANCE)
        return scored


def _count_sufficient_points(num_params: int) -> int:
    return POINTS_FOR_ONE_PARAM * GROWTH_PER_PARAM ** (int(num_params) - 1)


def _locate_population(
    values: np.ndarray, best_value: np.ndarray, is_refined: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each population has arrived at the best point, and whether it has converged below that."""
    # Against a discontinuity no optimizer can finish the work, so the population itself must.
    margin = np.where(is_refined, SURROUNDING_MARGIN, SAME_VALUE / 5)
    is_at_best = is_within(values, best_value, margin)
    is_far_below = values.max(axis=1) < best_value - SURROUNDING_MARGIN
    return is_at_best, is_within(values, -np.inf, np.where(is_far_below, TRAPPED_MARGIN, CONVERGED_MARGIN))


def _concatenate_members(first: Members, second: Members) -> Members:
    return Members(*(np.concatenate(parts, axis=1) for parts in zip(first, second, strict=True)))


def _keep_best(points: Points, evaluations: Evaluations, count: int = NUM_CANDIDATES) -> Members:
    """Each data set's best points, in decreasing order of value."""
    values, count = evaluations.values, min(count, len(points))
    rows = np.arange(len(values))[:, None]
    best = np.sort(np.argpartition(-values, count - 1, axis=1)[:, :count], axis=1)
    best = best[rows, np.argsort(-values[rows, best], axis=1, kind="stable")]
    statuses = np.broadcast_to(evaluations.statuses, values.shape)[rows, best]
    return Members(points[best], values[rows, best], statuses != Status.CONVERGED)


def _schedule_rounds(generations: int) -> Iterator[int]:
    """The generation at which each round stops. The initial population is generation 1."""
    lengths = (min(FIRST_ROUND * 2**index, LONGEST_ROUND) for index in itertools.count())
    for stop in itertools.accumulate(lengths):
        yield min(stop + 1, generations)
        if stop + 1 >= generations:
            return
