"""Spread a population over the points whose objective value is within a cutoff, without gradients.

Where the likelihood is discontinuous, a local optimizer that meets the edge of that set cannot tell which
way it runs. Members here step by differences between others, and so take on the set's shape, however thin.
They first diffuse, and then each moves towards one end of one parameter.
"""

import numpy as np
from jaxtyping import Float

from dsirl.optimize.batch import BatchedObjective

POPULATION_SIZE, GENERATIONS = 48, 240
Population = Float[np.ndarray, "num_datasets population_size num_params"]


def spread_population(
    batch: BatchedObjective, points: Population, thresholds: Float[np.ndarray, "num_datasets"], seed: int
) -> Population:
    """Where the members end. They are compared by values that may be approximate."""
    (num_datasets, size, num_params), space = points.shape, batch.objective.space
    outward = np.concatenate([np.eye(num_params), -np.eye(num_params)])[np.arange(size) % (2 * num_params)]
    rng, datasets = np.random.default_rng(seed), np.arange(num_datasets).repeat(size)
    for generation in range(GENERATIONS):
        a, b, c, d = points[:, rng.integers(size, size=(4, size))].swapaxes(0, 1)
        long, short = 1.5 * rng.random((2, size, 1)) ** 3
        moves = long * (a - b + short * (c - d))
        if generation >= GENERATIONS // 3:
            moves = np.where((moves * outward).sum(axis=2, keepdims=True) < 0, -moves, moves)
        trials = np.clip(points + moves, space.low, space.high)
        values = batch.evaluate(trials.reshape(-1, num_params), datasets).values.reshape(-1, size)
        points = np.where((values >= thresholds[:, None])[..., None], trials, points)
    return points
