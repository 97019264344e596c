"""Which scalar parameters are unidentified, and which of those trade off against each other.

The criteria compare a standard error with the width of the parameter's own 95% profile interval. So they do
not depend on its units, nor on its bounds unless those cut the profile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from dsirl._utils.progress import ProgressCallback, ignore_progress
from dsirl.inference.curvature import MAX_RELATIVE_ERROR, Curvature, Matrix
from dsirl.inference.estimates import Estimate, map_estimates
from dsirl.inference.intervals import Ends, collect_ends, search_endpoints
from dsirl.inference.profile import ACCURACY, run_searches
from dsirl.inference.quantities import Quantities
from dsirl.models.parameters import Vector
from dsirl.optimize.batch import BatchedObjective
from dsirl.optimize.objective import compute_parameter_range
from dsirl.optimize.tasks import LocalOptimum

LEVEL, CUTOFF = 0.95, 1.92
MAX_PROFILED_PARAMS = 16
# Two maxima tie within this log-likelihood, and are separate beyond this many standard errors.
TIED_VALUE, SEPARATE_MAXIMA = 0.02, 4.0
# A parameter is free if it may move this many widths. On a ridge of up to 16 parameters, each then has a
# standard error of at least a quarter of that.
FREE_WIDTHS, RIDGE_FRACTION = 1e3, 0.25
# Without a profile: the ratio of a marginal to a conditional variance that only a singular matrix has, and
# the drop at one standard error, for a parabola 0.5, that counts as flat.
MAX_VARIANCE_INFLATION, FLAT_DROP = 1e10, 0.05

Mask = Bool[np.ndarray, "num_params"]


class Identification(NamedTuple):
    loose: Mask
    ridges: list[list[int]]  # the unidentified parameters, in groups that move together


def identify(
    estimates: Sequence[Estimate], progress: ProgressCallback = ignore_progress
) -> list[tuple[Identification, Ends | None]]:
    """For estimates of one model that have their `information`. The ends are those at `LEVEL`, if found."""
    can_profile = len(estimates[0].point) <= MAX_PROFILED_PARAMS
    results = map_estimates(_check_profiles if can_profile else _check_curvatures, estimates, progress)
    return [
        (_group_into_ridges(estimate, is_unidentified | _has_second_maximum(estimate)), ends)
        for estimate, (is_unidentified, ends) in zip(estimates, results, strict=True)
    ]


def _group_into_ridges(estimate: Estimate, is_unidentified: Mask) -> Identification:
    curvature = Curvature(estimate.point, estimate.information)  # type: ignore[arg-type]
    is_flat = is_unidentified & curvature.is_loose(np.eye(len(is_unidentified)))
    singletons = [[index] for index in np.flatnonzero(is_unidentified & ~is_flat).tolist()]
    return Identification(is_unidentified, sorted(curvature.ridges(is_flat) + singletons))


def _has_second_maximum(estimate: Estimate) -> Mask:
    result = estimate.result
    variances = Curvature(estimate.point, result.information).variance(np.eye(len(estimate.point)))
    distances = result.local_points[result.local_values > result.value - TIED_VALUE] - estimate.point
    return (distances**2 > SEPARATE_MAXIMA**2 * variances).any(axis=0)


def _check_profiles(batch: BatchedObjective, estimates: list[Estimate]) -> list[tuple[Mask, Ends | None]]:
    params = Quantities(estimates[0].objective.space)
    searches = search_endpoints(batch, estimates, params, LEVEL, None)
    endpoints = run_searches(batch, params, [[search.evaluate_end() for search in row] for row in searches])
    all_ends = list(map(collect_ends, searches))
    return list(zip(map(_check_endpoints, estimates, all_ends, endpoints), all_ends, strict=True))


def _check_endpoints(estimate: Estimate, ends: Ends, endpoints: list[LocalOptimum]) -> Mask:
    """`endpoints` has the lower ends of all parameters, and then the upper ones."""
    space, num_params = estimate.objective.space, len(estimate.point)
    widths = np.where(
        np.isfinite(ends).all(axis=0), ends[1] - ends[0], compute_parameter_range(estimate.point)
    )
    widths = np.maximum(widths, np.finfo(float).eps * abs(estimate.point) + 1e-100)
    indices = np.tile(np.arange(num_params), 2)
    # From here on, each parameter is measured in widths of its interval.
    informations = [
        np.nan_to_num(
            (end.information - estimate.compute_prior(end.point).information) * np.outer(widths, widths)
        )
        for end in endpoints
    ]

    def compute_errors(prior_errors: Vector) -> Float[np.ndarray, "2 num_params"]:
        """At each end, the standard error of its parameter, given priors with these standard errors."""
        errors = [
            _compute_errors(matrix, prior_errors)[index]
            for matrix, index in zip(informations, indices, strict=True)
        ]
        return np.reshape(errors, (2, -1))

    errors = compute_errors(np.full(num_params, FREE_WIDTHS))
    slopes = np.reshape([end.gradient[index] for end, index in zip(endpoints, indices, strict=True)], (2, -1))
    is_at_bound = (ends * [[-1], [1]]) >= np.stack([-space.low, space.high]) - ACCURACY * widths
    # A bound that the data reject also cuts the interval short, but there the profile is steep.
    is_flat = (errors > 1) & ~(abs(slopes) * widths > 1)
    is_open = (np.isinf(ends) | (is_at_bound & is_flat)).any(axis=0)

    # Only the bounds of an open parameter may have closed the interval of one that trades off against it.
    follows_open = np.zeros(num_params, bool)
    if is_open.any():
        with_open, without_open = (compute_errors(np.where(is_open, it, FREE_WIDTHS)) for it in (1.0, 1e-6))
        follows_open = (with_open**2 - without_open**2 > MAX_RELATIVE_ERROR**2).any(axis=0)

    # A prior, or a search that lost the ridge, closes an interval although the information is singular.
    is_singular = errors > RIDGE_FRACTION * FREE_WIDTHS
    diagonals = np.reshape(
        [it[index, index] for it, index in zip(informations, indices, strict=True)], (2, -1)
    )
    is_constant = diagonals < (RIDGE_FRACTION * FREE_WIDTHS) ** -2
    is_unidentified = is_open | follows_open | (is_singular & ~is_constant).any(axis=0)
    # Between two jumps the likelihood is constant, and yet the data bracket the parameter.
    ends_at_jumps = estimate.objective.is_discontinuous and not estimate.objective.has_prior
    if ends_at_jumps and not is_unidentified.any():
        return is_unidentified
    return is_unidentified | is_singular.any(axis=0)


def _compute_errors(information: Matrix, prior_errors: Vector) -> Vector:
    regularized = information + np.diag(prior_errors**-2)
    return np.sqrt(Curvature(np.zeros(len(information)), regularized).variance(np.eye(len(information))))


def _check_curvatures(batch: BatchedObjective, estimates: list[Estimate]) -> list[tuple[Mask, Ends | None]]:
    return [(_check_curvature(batch, index, estimate), None) for index, estimate in enumerate(estimates)]


def _check_curvature(batch: BatchedObjective, dataset: int, estimate: Estimate) -> Mask:
    space, point, information = estimate.objective.space, estimate.point, estimate.information
    assert information is not None
    covariance = Curvature(point, information).solve(np.eye(len(point)))
    errors = np.sqrt(covariance.diagonal())
    is_singular = (errors**2 * information.diagonal() > MAX_VARIANCE_INFLATION) | (
        information.diagonal() <= 0
    )
    spans_bounds = errors > MAX_RELATIVE_ERROR * (space.high - space.low)

    # An estimate that diverges has a flat side, however large its standard error.
    moves = np.concatenate([-covariance, covariance]) / np.tile(errors, 2)[:, None]
    points = np.clip(point + moves, space.low, space.high)
    values = batch.evaluate(points, np.full(len(points), dataset)).values
    has_room = np.stack([point - space.low, space.high - point]) >= errors
    has_flat_side = has_room & (estimate.result.value - values < FLAT_DROP).reshape(2, -1)
    return is_singular | spans_bounds | has_flat_side.any(axis=0)
