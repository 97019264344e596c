"""Each subject's posterior, averaged over the populations that the data allow."""

import numpy as np
from jaxtyping import Float
from scipy import special

from dsirl.inference.importance import PerDraw
from dsirl.inference.marginal_likelihood import MarginalLikelihood, Normal
from dsirl.inference.population_profile import TAIL, PopulationProfile

NUM_DEVIATION_NODES = 7
MEAN_NODES = np.linspace(-2.4, 2.4, 5)  # in standard errors
EXTENSION = (
    0.5  # of the grid beyond each endpoint of the deviation, relative to its distance from the maximum
)


def average_weights(
    likelihood: MarginalLikelihood, profile: PopulationProfile, estimate: Normal, noise: float, index: int
) -> PerDraw:
    """The posterior weights for parameter `index`, with flat priors on its mean and its deviation.

    The quadrature is over these two, so its cost is linear in the number of parameters. The other means
    follow their profiles, which carries their uncertainty too, and the other deviations stay at `estimate`.
    """
    (mean_low, deviation_low), (mean_high, deviation_high) = profile.endpoints[:, :, index]
    path = np.array([deviation_low, profile.maximum, deviation_high])
    # In asinh(deviation / noise), the posterior is near normal both at 0 and far from it.
    low, middle, high = path_nodes = np.sort(np.arcsinh(path[:, 1, index] / noise))
    start, stop = max(low - EXTENSION * (middle - low), 0), high + EXTENSION * (high - middle)
    nodes = start + (stop - start) * (np.arange(NUM_DEVIATION_NODES) + 0.5) / NUM_DEVIATION_NODES

    num_subjects = len(likelihood.positions)
    mean_step = (mean_high[0] - mean_low[0]) / (2 * special.stdtrit(num_subjects - 1, 1 - TAIL))
    total, log_normalizer = np.zeros_like(likelihood.positions[:, 0]), -np.inf
    for node in nodes:
        center = np.array([np.interp(node, path_nodes, means) for means in path[:, 0].T])
        deviation = estimate.deviation.copy()
        deviation[index] = noise * np.sinh(node)
        for offset in MEAN_NODES * np.cosh(node) / np.cosh(middle):
            weights, value = likelihood.compute_posterior(Normal(center + offset * mean_step, deviation))
            # The spacing of the means and that of the deviations are both proportional to cosh(node).
            log_mass = value + 2 * np.log(np.cosh(node))
            log_normalizer = np.logaddexp(log_normalizer, log_mass)
            total += np.exp(log_mass - log_normalizer) * (weights - total)
    return total


def compute_intervals(values: PerDraw, weights: PerDraw) -> Float[np.ndarray, "2 num_subjects"]:
    """Equal-tailed 95% intervals. Each draw's weight is centered on it, which removes the steps' bias."""
    order = np.argsort(values, axis=1)
    values, weights = (np.take_along_axis(array, order, axis=1) for array in (values, weights))
    levels = weights.cumsum(axis=1) - weights / 2
    return np.transpose([np.interp([TAIL, 1 - TAIL], *pair) for pair in zip(levels, values, strict=True)])
