"""The part of an estimate's sampling error that comes from estimated transitions.

Given the state and the action, the next state is independent of the choice's score. So this part adds to the
variance that any method finds for known transitions. It is measured by refitting the same choices under
resampled transitions, which holds on kinks and beyond the linear range.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import special

from dsirl._utils.progress import ProgressCallback
from dsirl.inference.estimates import Estimate, map_estimates
from dsirl.inference.quantities import Quantities, Values
from dsirl.optimize.batch import BatchedObjective
from dsirl.optimize.local import run_fisher_scoring
from dsirl.optimize.tasks import Task

NUM_DRAWS = 200  # which gives the standard deviation to about 5%
SEED = 0
MAX_STEPS = 100
MAX_FAILED_FRACTION = 0.05

Refits = Float[np.ndarray, "num_draws num_params"]  # NaN where the model has no plan


def refit_with_resampled_transitions(
    estimates: Sequence[Estimate], progress: ProgressCallback
) -> list[Refits]:
    """For estimates of one model, return the local maximum under each draw of its transitions."""

    def refit_batch(batch: BatchedObjective, own: list[Estimate]) -> list[Refits]:
        tasks = Task.build([estimate.point for estimate in own], np.arange(len(own)), max_steps=MAX_STEPS)

        def refit(draw: int) -> Float[np.ndarray, "num_datasets num_params"]:
            objective = own[0].objective.resample_transitions(SEED, draw)
            optima = run_fisher_scoring(dataclasses.replace(batch, objective=objective), tasks)
            return np.where(np.isfinite(optima.value)[:, None], optima.point, np.nan)

        return list(np.stack([refit(draw) for draw in range(NUM_DRAWS)], axis=1))

    return map_estimates(refit_batch, estimates, progress)


def compute_deviations(estimate: Estimate, refits: Refits, quantities: Quantities) -> Values:
    """Return each quantity's root mean square change, on the search scale; inf if too many refits failed."""
    draws = np.flatnonzero(~np.isnan(refits).any(axis=1)).tolist()
    if len(draws) < (1 - MAX_FAILED_FRACTION) * len(refits):
        return np.full(len(quantities), np.inf)
    values = np.array([quantities.evaluate_resampled(refits[draw], SEED, draw) for draw in draws])
    deviations = np.sqrt(np.mean((values - quantities(estimate.point)[0]) ** 2, axis=0))
    return np.where(np.isnan(deviations), np.inf, deviations)


def widen_intervals(
    ends: Float[np.ndarray, "2 *quantities"], centers: Values, deviations: Values, level: float
) -> Float[np.ndarray, "2 *quantities"]:
    """Add an independent normal error to each side of each interval, in quadrature."""
    margins = np.hypot(ends - centers, special.ndtri((1 + level) / 2) * deviations)
    return np.where(deviations > 0, np.stack([centers - margins[0], centers + margins[1]]), ends)
