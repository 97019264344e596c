"""The points that every data set of a model is scored on, and each data set's choice of starts from them."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from dsirl.optimize.objective import Box, compute_parameter_range
from dsirl.optimize.result import SAME_VALUE

Points = Float[np.ndarray, "size num_params"]

MAX_NEIGHBOR_DEVIATION = 0.25  # in parameter ranges
MIN_MIDPOINT_WEIGHT = 0.4  # of the higher end; concavity would give 0.5


def build_design(space: Box, size: int, seed: int) -> Points:
    """The start, and then a scrambled Sobol sequence that is densest near the bounds.

    Maxima are often near a bound, as that of a discount is, and the likelihood changes fastest there.
    """
    uniform = _draw_sobol(len(space.start), size, seed)
    angles = np.pi / 2 * uniform
    points = space.corner + np.select(
        _classify_bounds(space), [np.sin(angles) ** 2, 1 - np.cos(angles), np.sin(angles)], uniform
    )
    points[0] = space.start
    return points.clip(space.low, space.high)


def add_midpoints(points: Points) -> Points:
    """Twice as many points: the second half lie midway between each point and the next."""
    return np.concatenate([points, (points + np.roll(points, -1, axis=0)) / 2])


def is_nearly_concave(values: Float[np.ndarray, "num_datasets size"]) -> Bool[np.ndarray, "num_datasets"]:
    """From the values at `add_midpoints`' result, whether no midpoint is well below the mean of its ends."""
    ends, midpoints = np.split(values, 2, axis=1)
    lower, higher = np.sort([ends, np.roll(ends, -1, axis=1)], axis=0)
    return (midpoints >= (1 - MIN_MIDPOINT_WEIGHT) * lower + MIN_MIDPOINT_WEIGHT * higher - SAME_VALUE).all(
        axis=1
    )


def sample_neighbors(
    points: Float[np.ndarray, "num_datasets num_params"],
    information: Float[np.ndarray, "num_datasets num_params num_params"],
    count: int,
    standard_errors: float,
    seed: Sequence[int],
) -> Float[np.ndarray, "num_datasets count num_params"]:
    """Normal draws `standard_errors` from each point, but within its range along flat directions."""
    scale = compute_parameter_range(points)[:, None]
    curvatures, axes = np.linalg.eigh(information * scale * scale.swapaxes(1, 2))
    deviations = (curvatures.clip(min=0) / standard_errors**2 + MAX_NEIGHBOR_DEVIATION**-2) ** -0.5
    draws = np.random.default_rng(seed).normal(size=(count, points.shape[1]))
    return points[:, None] + scale * ((draws * deviations[:, None]) @ axes.swapaxes(1, 2))


def select_starts(
    space: Box,
    points: Float[np.ndarray, "num_datasets size num_params"],
    values: Float[np.ndarray, "num_datasets size"],
    separations: Sequence[float],
    visited: Float[np.ndarray, "num_datasets num_visited num_params"],
) -> Float[np.ndarray, "num_datasets num_starts num_params"]:
    """For each of `separations`, each data set's best point that is that far from its earlier starts.

    A separation is a fraction of the typical distance between design points. Where no candidate is far
    enough, the farthest is taken. A point without a value is a last resort. `visited` may hold NaN.
    """
    rows = np.arange(len(values))
    best = np.argsort(-values, axis=1, kind="stable")
    candidates, is_defined = points[rows[:, None], best], np.isfinite(values[rows[:, None], best])
    coordinates = _to_uniform(space, candidates)

    def measure_from(origin: np.ndarray) -> np.ndarray:
        return ((coordinates - origin[:, None]) ** 2).sum(axis=2)

    distances = np.where(is_defined, np.inf, -1.0)
    for origin in _to_uniform(space, visited).swapaxes(0, 1):
        distances = np.fmin(distances, measure_from(origin))
    chosen = []
    for separation in separations:
        # Uniform points in the unit box have a mean squared distance of 1/6 in each coordinate.
        chosen.append(np.minimum(distances, separation**2 * points.shape[2] / 6).argmax(axis=1))
        distances = np.minimum(distances, measure_from(coordinates[rows, chosen[-1]]))
    return candidates[rows[:, None], np.transpose(chosen)]


def _classify_bounds(space: Box) -> list[np.ndarray]:
    has_low, has_high = np.isfinite(space.low), np.isfinite(space.high)
    return [has_low & has_high, has_low, has_high]


def _to_uniform(space: Box, points: np.ndarray) -> np.ndarray:
    """The coordinates in which `build_design`'s points are uniform. Beyond the unit box they are linear."""
    points = points - space.corner
    inside = points.clip(0, 1)
    angles = [np.arcsin(np.sqrt(inside)), np.arccos(1 - inside), np.arcsin(inside)]
    return np.select(_classify_bounds(space), angles, np.pi / 2 * inside) / (np.pi / 2) + points - inside


@functools.lru_cache(maxsize=16)
def _draw_sobol(num_params: int, size: int, seed: int) -> Points:
    from scipy.stats import qmc  # slow to import

    if num_params > qmc.Sobol.MAXDIM:
        return np.random.default_rng(seed).random((size, num_params))
    return qmc.Sobol(num_params, rng=seed).random_base2((size - 1).bit_length())[:size]
