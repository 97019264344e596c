"""Standard errors from the curvature and the scores at an estimate, and what clustering does to them."""

from typing import Literal

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from dsirl._utils.progress import ignore_progress
from dsirl.arrays import MAX_CELLS
from dsirl.data import Grouping
from dsirl.inference.curvature import Curvature, Matrix
from dsirl.inference.estimates import Estimate, build_batch
from dsirl.inference.quantities import Jacobian, Values
from dsirl.optimize.batch import Points
from dsirl.optimize.derivatives import compute_scores
from dsirl.optimize.local import run_fisher_scoring
from dsirl.optimize.tasks import COARSE_TOLERANCE, Task

Formula = Literal["opg", "hessian", "robust", "clustered"]

# The Hessian is from differences of exact gradients, this many conditional standard errors apart.
HESSIAN_STEP = 1e-4


def variances(estimate: Estimate, jacobian: Jacobian, formula: Formula, by: Grouping) -> Values:
    """Of each quantity, with the parameters that are on a bound held there."""
    free, expected = ~estimate.on_bound, estimate.result.information
    if not free.any():
        return np.zeros(len(jacobian))
    point, block = estimate.point[free], np.ix_(free, free)
    (gradient,) = _compute_gradients(estimate, estimate.point[None])
    if Curvature(point, expected[block]).variance(gradient[free]) / 2 > 2 * COARSE_TOLERANCE:
        raise ValueError(
            "The maximum is on a kink or an edge of the likelihood, where its curvature means nothing. "
            'Use the profile intervals, or the method "bootstrap".'
        )
    if formula == "opg":
        data = estimate.task.count_choices()
        scores = compute_scores(estimate.objective, estimate.point, data)
        information = scores.T @ (data.counts.reshape(-1, 1) * scores) + estimate.prior.information
    else:
        information = _compute_observed_information(estimate, free)
    curvature = Curvature(point, information[block])
    if formula in ("opg", "hessian"):
        return curvature.variance(jacobian[:, free])
    scores = compute_group_scores(estimate, by if formula == "clustered" else "row")
    return _spread(scores[:, free] @ curvature.solve(jacobian[:, free]).T)


def _compute_gradients(estimate: Estimate, points: Points) -> Points:
    batch = build_batch([estimate.task], estimate.batch_size, ignore_progress)
    # Each result also holds an information matrix.
    chunks = np.array_split(points, min(1 + points.size * batch.num_params // MAX_CELLS, len(points)))
    return np.concatenate(
        [run_fisher_scoring(batch, Task.build(own, 0, max_steps=0)).gradient for own in chunks]
    )


def _compute_observed_information(estimate: Estimate, free: Bool[np.ndarray, "num_params"]) -> Matrix:
    """Minus the objective's Hessian."""
    point, space, expected = estimate.point, estimate.objective.space, estimate.result.information
    room = np.minimum(point - space.low, space.high - point)
    steps = np.minimum(HESSIAN_STEP / np.sqrt(np.maximum(expected.diagonal(), 1e-4)), room / 2)[free]
    moves = np.eye(len(point))[free] * steps[:, None]
    below, above = np.split(_compute_gradients(estimate, point + np.concatenate([-moves, moves])), 2)
    information = np.zeros_like(expected)
    information[free] = (below - above) / (2 * steps[:, None])
    return (information + information.T) / 2


def compute_group_scores(estimate: Estimate, by: Grouping) -> Float[np.ndarray, "num_groups num_params"]:
    """The gradient of each group's log-likelihood."""
    counts = estimate.task.design.count_choices_by(by)
    if counts.shape[0] < 2:
        raise ValueError(f"The data have only one {by}. Choose a smaller unit for `by`.")
    return counts @ compute_scores(estimate.objective, estimate.point, estimate.task.count_choices())


def _spread(influences: Float[np.ndarray, "groups quantities"]) -> Values:
    """The variance of a sum of independent groups."""
    return len(influences) * influences.var(axis=0, ddof=1)


def cutoffs(
    estimate: Estimate, jacobian: Jacobian, level: float, scores: Float[np.ndarray, "groups entries"] | None
) -> Values:
    """The drop in score at each quantity's ends: half a chi-squared quantile, if choices are independent.

    Groups that differ by more than chance raise it by the ratio of the clustered variance to the plain one.
    That excess is known only from the groups, so the quantile is Student's, with Satterthwaite's freedom.
    """
    tail = (1 + level) / 2
    if scores is None:
        return np.full(len(jacobian), special.ndtri(tail) ** 2 / 2)
    curvature = Curvature(estimate.point, estimate.result.information)
    plain = np.maximum(curvature.variance(jacobian), np.finfo(float).tiny)
    ratio = np.maximum(_spread(scores @ curvature.solve(jacobian).T) / plain, 1 + 1e-6)
    freedom = (len(scores) - 1) * (ratio / (ratio - 1)) ** 2
    return ratio * special.stdtrit(freedom, tail) ** 2 / 2
