"""The likelihood of a population, with each subject's parameters integrated out by reweighting stored draws.

Where the population is narrower than a subject's likelihood, the Monte Carlo error would exceed the
differences that a profile needs. So a Gaussian approximation of that likelihood is a control variate: its
integral is known, and the ratio of that integral to its estimate from the same draws corrects the estimate.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from dsirl.inference.importance import (
    ImportanceSampler,
    Moments,
    PerDraw,
    PerSubject,
    Positions,
    compute_effective_size,
    temper_weights,
)
from dsirl.models.parameters import Vector

CHUNK_DRAWS = 2**15  # the draws of a chunk of subjects, whose temporary arrays stay in the CPU's cache
MIN_LOG_WEIGHT = -60.0  # relative to the largest; exp is slow where it underflows


class Normal(NamedTuple):
    """A population with independent parameters, in unconstrained coordinates."""

    mean: Vector
    deviation: Vector


class Evaluation(NamedTuple):
    value: float
    # Each subject's gradient in the means and in the logarithms of the deviations.
    scores: Float[np.ndarray, "num_subjects 2 num_params"]


class GaussianLikelihoods(NamedTuple):
    """For each subject, the log-likelihood `gradient @ x - x @ precision @ x / 2` at `center + x`."""

    centers: Float[np.ndarray, "num_subjects num_params"]
    gradients: Float[np.ndarray, "num_subjects num_params"]
    precisions: Float[np.ndarray, "num_subjects num_params num_params"]

    @classmethod
    def fit_draws(cls, positions: Positions, values: PerDraw, weights: PerDraw) -> "GaussianLikelihoods":
        """Weighted least squares, with negative curvature set to 0 so that every integral is finite."""
        num_subjects, num_params, _ = positions.shape
        centers, covariances = Moments.from_weights(positions, weights)
        scales = np.sqrt(np.linalg.diagonal(covariances)) + 1e-12
        rows, columns = np.triu_indices(num_params)
        coefficients = np.empty((num_subjects, 1 + num_params + len(rows)))
        for chunk in _split_subjects(weights):
            scaled = (positions[chunk] - centers[chunk, :, None]) / scales[chunk, :, None]
            features = np.hstack([np.ones_like(scaled[:, :1]), scaled, scaled[:, rows] * scaled[:, columns]])
            weighted = features * weights[chunk, None]
            targets = values[chunk] - np.vecdot(values[chunk], weights[chunk])[:, None]
            gram = weighted @ features.mT + 1e-8 * np.eye(features.shape[1])
            coefficients[chunk] = np.linalg.solve(gram, weighted @ targets[..., None])[..., 0]
        triangles = np.zeros_like(covariances)
        triangles[:, rows, columns] = coefficients[:, 1 + num_params :]
        eigenvalues, eigenvectors = np.linalg.eigh(-triangles - triangles.mT)
        roots = eigenvectors * np.sqrt(eigenvalues.clip(min=0))[:, None] / scales[..., None]
        return cls(centers, coefficients[:, 1 : 1 + num_params] / scales, roots @ roots.mT)

    def evaluate(self, positions: Positions) -> PerDraw:
        offsets = positions - self.centers[..., None]
        return ((self.gradients[..., None] - self.precisions @ offsets / 2) * offsets).sum(axis=1)

    def integrate(self, population: Normal) -> tuple[PerSubject, Moments]:
        """Each subject's marginal log-likelihood and posterior."""
        mean, deviation = population
        offsets, variances = mean - self.centers, np.outer(deviation, deviation)
        gradients = self.gradients - (self.precisions @ offsets[..., None])[..., 0]
        scaled_precisions = self.precisions * variances + np.eye(len(mean))
        covariances = np.linalg.inv(scaled_precisions) * variances
        shifts = (covariances @ gradients[..., None])[..., 0]
        exponents = np.vecdot(self.gradients + gradients, offsets) + np.vecdot(gradients, shifts)
        return (exponents - np.linalg.slogdet(scaled_precisions)[1]) / 2, Moments(mean + shifts, covariances)


class _Integrand(NamedTuple):
    """Functions of the draws, to be integrated over any population."""

    log_ratios: PerDraw  # of the function to the proposals' density
    origin: Vector
    # A population's log-density is linear in these: the draws' offsets from `origin`, and their squares.
    statistics: Float[np.ndarray, "num_subjects num_statistics num_draws"]

    def integrate(
        self, population: Normal
    ) -> tuple[PerSubject, Float[np.ndarray, "num_subjects num_statistics"]]:
        """The logarithms of the integrals, and the posterior means of the statistics."""
        log_integrals, moments = np.empty(len(self.statistics)), np.empty(self.statistics.shape[:2])
        for chunk, weights, totals, own_log_integrals in self._iterate_chunks(population):
            log_integrals[chunk] = own_log_integrals
            moments[chunk] = (self.statistics[chunk] @ weights[..., None])[..., 0] / totals
        return log_integrals, moments

    def compute_weights(self, population: Normal) -> tuple[PerDraw, PerSubject]:
        """The normalized posterior weights, and the logarithms of the integrals."""
        normalized, log_integrals = np.empty(self.log_ratios.shape), np.empty(len(self.statistics))
        for chunk, weights, totals, own_log_integrals in self._iterate_chunks(population):
            log_integrals[chunk] = own_log_integrals
            np.multiply(weights, 1 / totals, out=normalized[chunk])
        return normalized, log_integrals

    def compute_coefficients(self, population: Normal) -> tuple[Float[np.ndarray, "num_statistics"], float]:
        """The population's log-density, as coefficients of the statistics and a constant."""
        mean, precision = population.mean - self.origin, population.deviation**-2
        constant = -(mean**2 @ precision) / 2 - np.log(population.deviation * math.sqrt(2 * math.pi)).sum()
        return np.concatenate([mean * precision, -precision / 2]), constant

    def _iterate_chunks(
        self, population: Normal
    ) -> Iterator[tuple[slice, PerDraw, Float[np.ndarray, "num_subjects 1"], PerSubject]]:
        """Each chunk of subjects, its unnormalized weights, their sums, and its log-integrals."""
        coefficients, constant = self.compute_coefficients(population)
        for chunk in _split_subjects(self.log_ratios):
            weights = coefficients @ self.statistics[chunk]
            weights += self.log_ratios[chunk]
            maxima = weights.max(axis=1, keepdims=True)
            weights -= maxima
            # A weight needs only float32, in which exp is several times faster. Sums need float64.
            narrowed = np.maximum(weights, MIN_LOG_WEIGHT, out=weights).astype(np.float32)
            weights[:] = np.exp(narrowed, out=narrowed)
            totals = weights.sum(axis=1, keepdims=True)
            yield chunk, weights, totals, (maxima + np.log(totals))[:, 0] + constant


class MarginalLikelihood:
    """A smooth function of the population, for the draws that `sampler` has now.

    Args:
        sampler: The draws.
        anchors: The populations near which it will be evaluated, for which the control variates are fitted.
    """

    def __init__(self, sampler: ImportanceSampler, anchors: Sequence[Normal]) -> None:
        self.positions, self._half_signs = sampler.positions, sampler.get_half_signs()
        origin, log_densities = anchors[0].mean, np.log(sampler.densities)
        offsets = self.positions - origin[:, None]
        statistics = np.hstack([offsets, offsets**2])
        self._integrand = _Integrand(sampler.log_likelihoods - log_densities, origin, statistics)

        mean_weights = np.zeros_like(log_densities)
        for anchor in anchors:
            mean_weights += self.compute_weights(anchor) / len(anchors)
        self._gaussians = GaussianLikelihoods.fit_draws(self.positions, sampler.log_likelihoods, mean_weights)
        control = _Integrand(self._gaussians.evaluate(self.positions) - log_densities, origin, statistics)

        # A control variate adds variance where the likelihood is far from Gaussian.
        variance_reductions = np.zeros(len(offsets))
        for anchor in anchors:
            weights, control_weights = self.compute_weights(anchor), control.compute_weights(anchor)[0]
            variance_reductions += np.vecdot(2 * weights - control_weights, control_weights)
        self._is_controlled = mask = variance_reductions > len(anchors) / sampler.num_draws
        self._control = (
            control if mask.all() else _Integrand(control.log_ratios[mask], origin, statistics[mask])
        )

    def evaluate(self, population: Normal) -> Evaluation:
        log_integrals, moments = self._integrand.integrate(population)
        control_log_integrals, control_moments = self._control.integrate(population)
        exact_log_integrals, exact = self._gaussians.integrate(population)
        offsets = exact.means - self._integrand.origin
        exact_moments = np.hstack([offsets, offsets**2 + np.linalg.diagonal(exact.covariances)])
        log_integrals[self._is_controlled] += exact_log_integrals[self._is_controlled] - control_log_integrals
        moments[self._is_controlled] += exact_moments[self._is_controlled] - control_moments

        # Fisher's identity: the score is the posterior mean of the gradient of the population's log-density.
        first, second = np.hsplit(moments, 2)
        mean, variance = population.mean - self._integrand.origin, population.deviation**2
        scores = (first - mean) / variance, (second - 2 * first * mean + mean**2) / variance - 1
        return Evaluation(float(log_integrals.sum()), np.stack(scores, axis=1))

    def compute_weights(self, population: Normal) -> PerDraw:
        """The normalized posterior weights."""
        return self._integrand.compute_weights(population)[0]

    def compute_posterior(self, population: Normal) -> tuple[PerDraw, float]:
        """The normalized posterior weights, and the value that `evaluate` gives."""
        weights, log_integrals = self._integrand.compute_weights(population)
        exact_log_integrals = self._gaussians.integrate(population)[0][self._is_controlled]
        corrections = exact_log_integrals - self._control.integrate(population)[0]
        return weights, float(log_integrals.sum() + corrections.sum())

    def estimate_errors(self, population: Normal) -> tuple[PerSubject, PerSubject]:
        """Each subject's effective sample size, and a realization of its term's Monte Carlo error.

        Errors at two populations are correlated as those of `evaluate` are, so they can be subtracted.
        """
        weights = self.compute_weights(population)
        errors = weights @ self._half_signs
        errors[self._is_controlled] -= self._control.compute_weights(population)[0] @ self._half_signs
        return compute_effective_size(weights), errors

    def propose_tempered(self, population: Normal, min_effective_size: float) -> Moments:
        """The posterior moments, widened where few draws have weight. This assumes no shape of likelihood."""
        log_ratios, _, statistics = self._integrand
        log_weights = self._integrand.compute_coefficients(population)[0] @ statistics + log_ratios
        return Moments.from_weights(self.positions, temper_weights(log_weights, min_effective_size))

    def propose_posterior(self, population: Normal) -> Moments:
        """The posterior moments, shrunk towards the Gaussian approximation's where few draws have weight."""
        weights = self.compute_weights(population)
        prior_size = 10 + 2 * self.positions.shape[1]
        shrinkage = (prior_size / (prior_size + compute_effective_size(weights)))[:, None]
        sampled = Moments.from_weights(self.positions, weights)
        gaussian = self._gaussians.integrate(population)[1]
        # A Gaussian fitted to another shape may have its mean anywhere, so the shift towards it is limited.
        deviations = np.sqrt(np.linalg.diagonal(gaussian.covariances))
        shifts = (gaussian.means - sampled.means).clip(-3 * deviations, 3 * deviations)
        corrections = shrinkage[..., None] * (gaussian.covariances - sampled.covariances)
        return Moments(sampled.means + shrinkage * shifts, sampled.covariances + corrections)


def _split_subjects(values: PerDraw) -> Iterator[slice]:
    size = max(CHUNK_DRAWS // values.shape[1], 1)
    return (slice(start, start + size) for start in range(0, len(values), size))
