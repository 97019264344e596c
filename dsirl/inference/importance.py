"""Multiple importance sampling of each subject's parameters, in unconstrained coordinates.

Every draw is weighted against the mixture of all proposals (the balance heuristic). A poor proposal then
causes no extreme weights, and the draws that were made for one population serve every other.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import logit, softmax

Positions = Float[np.ndarray, "num_subjects num_params num_draws"]
PerDraw = Float[np.ndarray, "num_subjects num_draws"]
PerSubject = Float[np.ndarray, "num_subjects"]

LOGISTIC_SCALE = 0.65  # makes a proposal's standard deviation 1.18 times that of its covariance


class Moments(NamedTuple):
    """Each subject's mean and covariance. As a proposal they define a multivariate logistic distribution,
    whose tails are heavier than those of any posterior under a normal population."""

    means: Float[np.ndarray, "num_subjects num_params"]
    covariances: Float[np.ndarray, "num_subjects num_params num_params"]

    @classmethod
    def from_weights(cls, positions: Positions, weights: PerDraw) -> "Moments":
        means = positions @ weights[..., None]
        offsets = positions - means
        return cls(means[..., 0], (offsets * weights[:, None]) @ offsets.mT)

    def draw_positions(self, num_draws: int, rng: np.random.Generator) -> Positions:
        """One scrambled Halton sequence, with an independent random shift for each subject."""
        from scipy.stats import qmc  # slow to import

        sequence = qmc.Halton(self.means.shape[1], rng=rng).random(num_draws).T
        uniform = ((sequence + rng.random((*self.means.shape, 1))) % 1).clip(1e-12, 1 - 1e-12)
        return self.means[..., None] + self._compute_factors() @ logit(uniform)

    def compute_density(self, positions: Positions) -> PerDraw:
        factors = self._compute_factors()
        tails = np.exp(-abs(np.linalg.inv(factors) @ (positions - self.means[..., None])))
        volumes = np.linalg.diagonal(factors).prod(axis=1, keepdims=True)
        return (tails / (1 + tails) ** 2).prod(axis=1) / volumes

    def _compute_factors(self) -> Float[np.ndarray, "num_subjects num_params num_params"]:
        return LOGISTIC_SCALE * np.linalg.cholesky(self.covariances)


class ImportanceSampler:
    """The draws so far, with their log-likelihoods.

    Attributes:
        positions: The draws.
        log_likelihoods: Of each subject's data at each of its draws.
        densities: The sum over the proposals of their number of draws times their density.
        proposals: Each proposal with its number of draws, in the order of the draws.
    """

    def __init__(
        self, evaluate: Callable[[Positions], PerDraw], num_subjects: int, num_params: int, seed: int
    ) -> None:
        self._evaluate, self._rng = evaluate, np.random.default_rng(seed)
        self.positions: Positions = np.empty((num_subjects, num_params, 0))
        self.log_likelihoods: PerDraw = np.empty((num_subjects, 0))
        self.densities: PerDraw = np.empty((num_subjects, 0))
        self.proposals: list[tuple[Moments, int]] = []

    @property
    def num_draws(self) -> int:
        return self.positions.shape[2]

    def add_draws(self, proposals: list[tuple[Moments, int]]) -> None:
        added = np.concatenate([own.draw_positions(count, self._rng) for own, count in proposals], axis=2)
        self.proposals += proposals
        self.densities = np.hstack(
            [
                self.densities + _sum_densities(proposals, self.positions),
                _sum_densities(self.proposals, added),
            ]
        )
        self.positions = np.concatenate([self.positions, added], axis=2)
        self.log_likelihoods = np.hstack([self.log_likelihoods, self._evaluate(added)])

    def keep_last_proposals(self, num_proposals: int) -> None:
        self.proposals = self.proposals[-num_proposals:]
        start = self.num_draws - sum(count for _, count in self.proposals)
        self.positions, self.log_likelihoods = self.positions[..., start:], self.log_likelihoods[:, start:]
        self.densities = _sum_densities(self.proposals, self.positions)

    def get_half_signs(self) -> Float[np.ndarray, "num_draws"]:
        """1 for the first half of each proposal's draws, and -1 for the second.

        Each half has low discrepancy itself, so their difference estimates the quasi-Monte Carlo error.
        """
        return np.concatenate([np.sign((count - 1) / 2 - np.arange(count)) for _, count in self.proposals])


def compute_effective_size(weights: PerDraw) -> PerSubject:
    return 1 / np.vecdot(weights, weights)


def temper_weights(log_weights: PerDraw, min_effective_size: float) -> PerDraw:
    """Normalized weights, flattened for each subject until they have this effective sample size."""
    weights, power = softmax(log_weights, axis=1), 1.0
    for _ in range(60):
        if not (is_degenerate := compute_effective_size(weights) < min_effective_size).any():
            break
        power *= 0.6
        weights[is_degenerate] = softmax(power * log_weights[is_degenerate], axis=1)
    return weights


def _sum_densities(proposals: list[tuple[Moments, int]], positions: Positions) -> PerDraw:
    return np.sum([count * proposal.compute_density(positions) for proposal, count in proposals], axis=0)
