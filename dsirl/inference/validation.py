"""Cross-validation: each row's log-probability under a fit that has not seen its group."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from dsirl._utils.progress import ProgressCallback
from dsirl.data import Grouping, Rows
from dsirl.inference.estimates import FitTask, estimate_all

Folds = Int[np.ndarray, "rows"]


def deal(data: Rows, by: Grouping, folds: int, seed: int) -> Folds:
    """Each row's fold. Groups stay whole, and with fewer groups than folds each is a fold."""
    labels, numbers = data.groups(by)
    return (np.random.default_rng(seed).permutation(len(labels)) % folds)[numbers]


def held_out(
    problems: Sequence[FitTask], dealt: Sequence[Folds], watch: ProgressCallback
) -> list[Float[np.ndarray, "rows"]]:
    """NaN for a fold whose fit did not converge, and for data that have only one fold."""
    jobs = [(it, fold) for it, folds in enumerate(dealt) if folds.any() for fold in range(folds.max() + 1)]

    def without(number: int, fold: int) -> FitTask:
        return problems[number].with_counter(
            lambda: problems[number].design.count_choices(1.0 * (dealt[number] != fold))
        )

    found = [np.full(len(folds), np.nan) for folds in dealt]
    for (number, fold), refit in zip(jobs, estimate_all([without(*job) for job in jobs], watch), strict=True):
        if refit.converged:
            rows = dealt[number] == fold
            found[number][rows] = refit.compute_row_log_probs()[rows]
    return found


def excess_errors(
    losses: Float[np.ndarray, "models rows"], groups: Int[np.ndarray, "rows"]
) -> Float[np.ndarray, "models"]:
    """The standard error of each model's mean loss less the best one's, if the groups are independent."""
    kept = np.isfinite(losses).all(axis=0)
    numbers, groups = np.unique(groups[kept], return_inverse=True)
    if len(numbers) < 2:
        return np.full(len(losses), np.nan)
    excess = losses[:, kept] - losses[losses[:, kept].sum(axis=1).argmin(), kept]
    sums = np.array([np.bincount(groups, own - own.mean()) for own in excess])
    return np.sqrt(len(numbers) * sums.var(axis=1, ddof=1)) / kept.sum()
