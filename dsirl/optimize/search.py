"""The three ways to maximize an objective, each for a batch of data sets at once."""

import numpy as np
from jaxtyping import Float

from dsirl.optimize.batch import BatchedObjective
from dsirl.optimize.checkpoint import Checkpoint
from dsirl.optimize.evolution import (
    CONVERGED_MARGIN,
    Evolution,
    Members,
    count_statuses,
    get_config,
    is_within,
)
from dsirl.optimize.global_search import GlobalSearch
from dsirl.optimize.initial_design import build_design
from dsirl.optimize.multistart import MultiStart
from dsirl.optimize.options import Options
from dsirl.optimize.result import OptimizeResult, Reason
from dsirl.optimize.tasks import take_rows
from dsirl.solvers.status import Status


def maximize(batch: BatchedObjective, options: Options, checkpoint: Checkpoint) -> OptimizeResult:
    if options.method == "gradient":
        starts = np.tile(batch.objective.space.start, (len(batch), 1))
        return maximize_locally(batch, starts, options, checkpoint)
    if options.method == "evolution":
        return _maximize_by_evolution(batch, options, checkpoint)
    return GlobalSearch(batch, options, checkpoint).run()


def maximize_locally(
    batch: BatchedObjective,
    starts: Float[np.ndarray, "num_datasets num_params"],
    options: Options,
    checkpoint: Checkpoint,
) -> OptimizeResult:
    optima = MultiStart(batch, options.optimizer, checkpoint)
    optima.refine(np.arange(len(batch)), starts)
    return optima.build_result(np.where(optima.best.is_maximum, Reason.LOCAL_MAXIMUM, Reason.LOCAL_STALL))


def _maximize_by_evolution(
    batch: BatchedObjective, options: Options, checkpoint: Checkpoint
) -> OptimizeResult:
    config, datasets = get_config(options, batch.num_params), np.arange(len(batch))
    points = build_design(batch.objective.space, config.population_size, options.seed)
    values, statuses = batch.evaluate_design(points, datasets, tolerance=0.0)
    is_approximate = np.broadcast_to(statuses != Status.CONVERGED, values.shape)
    members = Members(np.broadcast_to(points, (len(batch), *points.shape)), values, is_approximate)
    evolution = Evolution(config, batch, datasets, members, options.seed, tolerance=0.0)

    def has_converged() -> np.ndarray:
        return is_within(evolution.members.values, -np.inf, CONVERGED_MARGIN)

    evolution.advance(options.generations, has_converged, checkpoint)
    best = take_rows(evolution.members, (datasets, evolution.members.values.argmax(axis=1)))
    optima = MultiStart(batch, None, checkpoint)
    optima.set_best(best.points)
    optima.status_counts += count_statuses(statuses) + evolution.status_counts
    # The highest approximate value need not be at the highest true one. Some algorithms never converge.
    conditions = [has_converged() & ~best.is_approximate, optima.best.is_maximum]
    reasons = [Reason.POPULATION_CONVERGED, Reason.BEST_MEMBER_IS_MAXIMUM]
    return optima.build_result(np.select(conditions, reasons, Reason.GENERATION_LIMIT))
