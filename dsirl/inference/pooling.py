"""Partial pooling: each subject's parameters are drawn from a population, which is fitted too.

The population is normal, parameter by parameter, in unconstrained coordinates. A subject's likelihood is
integrated over it by importance sampling, from proposals that adapt to that subject's posterior. That
needs no curvature, and so holds at kinks, at bounds and for subjects who always choose alike.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import minimize

from dsirl._utils.progress import ProgressCallback
from dsirl.inference.estimates import Estimate, map_estimates
from dsirl.inference.importance import ImportanceSampler, Moments, PerDraw, Positions, compute_effective_size
from dsirl.inference.marginal_likelihood import MarginalLikelihood, Normal
from dsirl.inference.population_profile import PopulationProfiler
from dsirl.inference.subject_posteriors import average_weights, compute_intervals
from dsirl.inference.transition_error import refit_with_resampled_transitions, widen_intervals
from dsirl.models.parameters import ParameterSpace, Vector
from dsirl.optimize.batch import BatchedObjective

MAX_PARAMS, MAX_ROUNDS = 12, 30
MAX_PROPOSALS = 8  # at this number, the older half is discarded while the estimate is still moving
MIN_EFFECTIVE_SIZE = 25  # of a well-sampled subject
# Of any round and of the last: in deviations for a mean, and on the log scale for a deviation.
MAX_STEP, MAX_FINAL_STEP = 0.7, 0.25
BOUND_MARGIN = 1e-3  # the distance, as a fraction of the range, at which an estimate on a bound is placed
PRIOR_MODE = 5  # of a deviation's weak prior, in multiples of its initial value
# The profile's search range: in standard deviations of the subjects' estimates, and in logits or logarithms.
RELATIVE_RANGE, LOG_RANGE = 20, 15
MAX_EXPONENT = 100  # draws are clipped so that neither a parameter nor its square overflows


class PooledEstimate(NamedTuple):
    """In unconstrained coordinates, except for `subject_means`. Unbounded endpoints are infinite."""

    population: Normal
    mean_interval: Float[np.ndarray, "2 num_params"]
    deviation_interval: Float[np.ndarray, "2 num_params"]
    subject_means: Float[np.ndarray, "num_subjects num_params"]  # on the natural scale
    subject_intervals: Float[np.ndarray, "2 num_subjects num_params"]
    is_well_sampled: Bool[np.ndarray, "num_subjects"]
    log_likelihood: float  # with the subjects' parameters integrated out
    converged: bool


def pool_estimates(
    estimates: Sequence[Estimate],
    joint: Estimate,
    is_unidentified: Bool[np.ndarray, "num_params"],
    num_draws: int,
    seed: int,
    progress: ProgressCallback,
) -> PooledEstimate:
    """Fit the population, and find its intervals and each subject's.

    Args:
        estimates: Each subject's own estimate.
        joint: The estimate for all subjects together.
        is_unidentified: The parameters that `joint` does not identify. Their intervals are unbounded.
        num_draws: For each subject, in one round.
        seed: Of the draws.
        progress: Is called during the likelihood evaluations.
    """
    space = joint.objective.space
    noise = _estimate_noise(joint, is_unidentified, len(estimates))
    evaluate = functools.partial(_evaluate_log_likelihoods, estimates, progress)
    sampler = ImportanceSampler(evaluate, len(estimates), len(noise), seed)
    population, proposal = _initialize(estimates, noise)
    prior_mode = PRIOR_MODE * population.deviation
    population, likelihood, converged = _fit_population(sampler, population, proposal, prior_mode, num_draws)

    intervals = np.full((2, 2, len(noise)), np.nan)
    if converged:
        max_deviation = np.minimum(
            RELATIVE_RANGE * np.hypot(population.deviation, noise),
            np.maximum(LOG_RANGE * _get_log_units(space), 3 * population.deviation),
        )
        profiler = PopulationProfiler(sampler, population, noise, max_deviation, num_draws)
        profile, likelihood = profiler.run(likelihood)
        # The profile's draws reach further into the tails, which can move the estimate along a ridge.
        for _ in range(MAX_ROUNDS):
            population, converged = _update_population(likelihood, population, prior_mode)
            if converged:
                break
        if converged := converged and profile.converged:
            # The prior on the deviations moves the estimate off the maximum, in rare cases past an endpoint.
            intervals = np.array(
                [np.minimum(profile.intervals[0], population), np.maximum(profile.intervals[1], population)]
            )
            intervals[:, :, is_unidentified] = np.array([[-np.inf, 0], [np.inf, np.inf]])[..., None]

    weights, log_likelihood = likelihood.compute_posterior(population)
    # Averaged over the populations, the mean of a parameter on the log scale could be infinite.
    subject_means = (weights[:, None] @ to_natural_scale(space, likelihood.positions.mT))[:, 0]
    subject_intervals = np.full((2, *subject_means.shape), np.nan)
    for index in range(len(noise) if converged else 0):
        if np.isinf(intervals[..., index]).any():
            # The posterior would be improper, or determined by the search range.
            subject_intervals[..., index] = [[-np.inf], [np.inf]]
            continue
        averaged = average_weights(likelihood, profile, population, noise[index], index)
        subject_intervals[..., index] = compute_intervals(likelihood.positions[:, index], averaged)
    return PooledEstimate(
        population,
        intervals[:, 0],
        intervals[:, 1],
        subject_means,
        subject_intervals,
        compute_effective_size(weights) >= MIN_EFFECTIVE_SIZE,
        log_likelihood,
        converged,
    )


def add_transition_error(
    pooled: PooledEstimate, estimates: Sequence[Estimate], joint: Estimate, progress: ProgressCallback
) -> PooledEstimate:
    """Widen the intervals by the error of estimated transitions, which all subjects share.

    That error shifts the population as it shifts the joint estimate, and scales it as it scales the
    interquartile range of the subjects' own estimates.
    """
    to_positions = functools.partial(joint.objective.space.to_unconstrained, margin=BOUND_MARGIN)
    fitted = to_positions(np.array([[estimate.point] for estimate in [joint, *estimates]]))
    refitted = to_positions(np.array(refit_with_resampled_transitions([joint, *estimates], progress)))
    shift_error = np.sqrt(np.nanmean((refitted[0] - fitted[0]) ** 2, axis=0))
    fitted_range, refitted_range = (
        np.ptp(np.nanquantile(positions[1:], [0.25, 0.75], axis=0), axis=0)
        for positions in (fitted, refitted)
    )
    scale_changes = (refitted_range - fitted_range) / np.where(fitted_range > 0, fitted_range, np.inf)
    scale_error = np.sqrt(np.nanmean(scale_changes**2, axis=0))

    mean, deviation = pooled.population
    centers = np.where(np.isfinite(pooled.subject_intervals), pooled.subject_intervals, mean).mean(axis=0)
    subject_errors = np.hypot(shift_error, scale_error * (centers - mean))
    widen = functools.partial(widen_intervals, level=0.95)
    return pooled._replace(
        mean_interval=widen(pooled.mean_interval, mean, shift_error),
        deviation_interval=widen(pooled.deviation_interval, deviation, scale_error * deviation).clip(min=0),
        subject_intervals=widen(pooled.subject_intervals, centers, subject_errors),
    )


def to_natural_scale(
    space: ParameterSpace, positions: Float[np.ndarray, "*batch num_params"]
) -> Float[np.ndarray, "*batch num_params"]:
    """An infinite position gives the parameter's limit."""
    with np.errstate(invalid="ignore"):
        values = space.to_natural_scale(_to_points(space, positions))
    return np.select([positions == -np.inf, positions == np.inf], list(space.limits), values)


def get_deviation_units(space: ParameterSpace) -> Vector:
    """The factor from an unconstrained deviation to one of the logit, the logarithm or the value itself."""
    return np.where(np.isinf(space.low) & np.isinf(space.high), space.width, 1)


def _get_log_units(space: ParameterSpace) -> Vector:
    """One unit of the logit or the logarithm in unconstrained coordinates; infinite if there is neither."""
    is_linear = np.isinf(space.low) & np.isinf(space.high) & ~space.is_log_scale
    return np.where(is_linear, np.inf, 1 / get_deviation_units(space))


def _to_points(
    space: ParameterSpace, positions: Float[np.ndarray, "*batch num_params"]
) -> Float[np.ndarray, "*batch num_params"]:
    limits = np.where(np.isinf(space.low) & np.isinf(space.high), 1e300, MAX_EXPONENT)
    points = space.to_constrained(positions.clip(-limits, limits))[0]
    return np.minimum(points, np.where(space.is_log_scale, MAX_EXPONENT / space.width, np.inf))


def _transform_information(
    estimates: Sequence[Estimate],
) -> tuple[Float[np.ndarray, "count num_params"], Float[np.ndarray, "count num_params num_params"]]:
    """The estimates and their information matrices in unconstrained coordinates."""
    space = estimates[0].objective.space
    positions = space.to_unconstrained(np.array([estimate.point for estimate in estimates]), BOUND_MARGIN)
    derivatives = np.exp(space.to_constrained(positions)[1])
    information = np.array([estimate.information for estimate in estimates])
    return positions, information * derivatives[:, :, None] * derivatives[:, None]


def _estimate_noise(
    joint: Estimate, is_unidentified: Bool[np.ndarray, "num_params"], num_subjects: int
) -> Vector:
    """The standard error of one subject's estimate given the other parameters, which sets every scale.

    It is at most one logit or logarithm, over which the likelihood can change whatever its local curvature.
    """
    information = _transform_information([joint])[1][0].diagonal() / num_subjects
    noise = np.maximum(information, 1e-200) ** -0.5
    noise = np.where(is_unidentified | ~(information > 0), np.fmin(noise, 1), noise)
    return np.minimum(noise, _get_log_units(joint.objective.space))


def _initialize(estimates: Sequence[Estimate], noise: Vector) -> tuple[Normal, Moments]:
    """A robust estimate of the population, and the Laplace approximation of each posterior under it."""
    positions, information = _transform_information(estimates)
    # An estimate that has diverged, or reached a bound, has almost no information and so almost no weight.
    precisions = np.linalg.diagonal(information).clip(min=0) * noise**2
    weights = precisions / (1 + precisions) + 1e-12
    get_median = functools.partial(np.quantile, q=0.5, axis=0, weights=weights, method="inverted_cdf")
    center = get_median(positions)
    population = Normal(center, np.maximum(1.5 * get_median(abs(positions - center)), noise))

    covariances = np.linalg.inv(information + np.diag(population.deviation**-2))
    means = center + (covariances @ information @ (positions - center)[..., None])[..., 0]
    return population, Moments(means, (covariances + covariances.mT) / 2)


def _fit_population(
    sampler: ImportanceSampler, population: Normal, proposal: Moments, prior_mode: Vector, num_draws: int
) -> tuple[Normal, MarginalLikelihood, bool]:
    """Alternate between drawing from each posterior and updating the population, until it has converged."""
    # Draws from the population find the modes of a subject's posterior that its own estimate is not in.
    defensive = Moments(
        np.broadcast_to(population.mean, proposal.means.shape),
        np.broadcast_to(np.diag(population.deviation**2), proposal.covariances.shape),
    )
    sampler.add_draws([(defensive, num_draws // 4), (proposal, num_draws - num_draws // 4)])
    likelihood = MarginalLikelihood(sampler, [population])
    population = _update_population(likelihood, population, prior_mode)[0]
    for _ in range(MAX_ROUNDS):
        matched = likelihood.propose_tempered(population, num_draws / 8)
        proposal = Moments(matched.means, 0.9 * matched.covariances + 0.1 * proposal.covariances)
        if len(sampler.proposals) == MAX_PROPOSALS:
            sampler.keep_last_proposals(MAX_PROPOSALS // 2)
        sampler.add_draws([(proposal, num_draws)])
        likelihood = MarginalLikelihood(sampler, [population])
        population, has_converged = _update_population(likelihood, population, prior_mode)
        sizes = compute_effective_size(likelihood.compute_weights(population))
        if has_converged and np.mean(sizes >= MIN_EFFECTIVE_SIZE) >= 0.95:
            return population, likelihood, True
    return population, likelihood, False


def _update_population(
    likelihood: MarginalLikelihood, start: Normal, prior_mode: Vector
) -> tuple[Normal, bool]:
    """The best population in the trust region that the draws cover, and whether the step was negligible.

    Each deviation s has the weak prior s exp(-s / prior_mode), which keeps it from 0 and from infinity.
    """
    unit = len(likelihood.positions) ** -0.5  # of a step, so that the Hessian is near the identity

    def apply_step(step: Float[np.ndarray, "num_coordinates"]) -> Normal:
        shift, log_ratio = np.split(unit * step, 2)
        return Normal(start.mean + shift * start.deviation, start.deviation * np.exp(log_ratio))

    def compute_loss(step: Float[np.ndarray, "num_coordinates"]) -> tuple[float, np.ndarray]:
        _, deviation = population = apply_step(step)
        value, scores = likelihood.evaluate(population)
        by_mean, by_deviation = scores.sum(axis=0)
        gradient = np.concatenate([by_mean * start.deviation, by_deviation + 1 - deviation / prior_mode])
        return -value - np.sum(np.log(deviation) - deviation / prior_mode), -unit * gradient

    initial = np.zeros(2 * len(prior_mode))
    bounds = [(-MAX_STEP / unit, MAX_STEP / unit)] * len(initial)
    best = minimize(compute_loss, initial, jac=True, bounds=bounds, options={"gtol": 0.01 * unit})
    is_negligible = unit * abs(best.x).max() < MAX_FINAL_STEP or compute_loss(initial)[0] - best.fun < 0.03
    return apply_step(best.x), is_negligible


def _evaluate_log_likelihoods(
    estimates: Sequence[Estimate], progress: ProgressCallback, positions: Positions
) -> PerDraw:
    points = dict(zip(estimates, _to_points(estimates[0].objective.space, positions.mT), strict=True))

    def evaluate_batch(batch: BatchedObjective, members: list[Estimate]) -> list[np.ndarray]:
        datasets = np.arange(len(members)).repeat(positions.shape[2])
        values = batch.evaluate_certified(np.concatenate([points[member] for member in members]), datasets)
        return np.split(values, len(members))

    # The floor keeps the weights defined for a subject whose draws all fail.
    return np.maximum(map_estimates(evaluate_batch, estimates, progress), -1e9)
