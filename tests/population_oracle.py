"""The marginal likelihood of binomial counts under a normal population, by quadrature in NumPy and SciPy."""

import numpy as np
from scipy import stats
from scipy.optimize import brentq, minimize, minimize_scalar
from scipy.special import log_expit, logsumexp, softmax

NODES = np.linspace(-7, 7, 281)
LOG_WEIGHTS = np.log(softmax(-(NODES**2) / 2))


def compute_cutoffs(num_subjects, tail=0.025):
    """The drops in a normal sample's log-likelihood at Student's and the chi-squared endpoints."""
    sample = stats.zscore(np.arange(num_subjects))
    mean = stats.t.ppf(1 - tail, num_subjects - 1) * stats.sem(sample)
    low, high = np.sqrt(num_subjects / stats.chi2.ppf([1 - tail, tail], num_subjects - 1))
    alternatives = [(mean, np.hypot(1, mean)), (0, low), (0, high)]
    return [np.sum(stats.norm.logpdf(sample) - stats.norm.logpdf(sample, *pair)) for pair in alternatives]


def find_endpoint(compute_profile, start, limit, cutoff):
    """Where the profile has dropped by `cutoff` from `start`, or `limit` if it has dropped less there."""
    threshold = compute_profile(start) - cutoff
    if compute_profile(limit) > threshold:
        return limit
    return brentq(lambda value: compute_profile(value) - threshold, start, limit, xtol=1e-4)


class BinomialPopulation:
    """Each subject has the log-odds `to_log_odds(z)`, where z is normal."""

    def __init__(self, successes, num_choices, to_log_odds=lambda z: z):
        self.num_choices, self.to_log_odds = num_choices, to_log_odds
        self.successes, self.inverse, self.counts = np.unique(
            successes, return_inverse=True, return_counts=True
        )

    def compute_conditional(self, positions):
        log_odds, successes = self.to_log_odds(positions), self.successes[:, None]
        return successes * log_expit(log_odds) + (self.num_choices - successes) * log_expit(-log_odds)

    def compute_log_likelihood(self, mean, deviation):
        return self.counts @ logsumexp(
            self.compute_conditional(mean + deviation * NODES) + LOG_WEIGHTS, axis=1
        )

    def compute_intervals(self, tail=0.025):
        """The profile intervals of the mean and of the deviation, within [-10, 10] and [0, 10]."""

        def profile_mean(mean):
            return -minimize_scalar(
                lambda value: -self.compute_log_likelihood(mean, value), bounds=(0, 10)
            ).fun

        def profile_deviation(deviation):
            return -minimize_scalar(
                lambda value: -self.compute_log_likelihood(value, deviation), bounds=(-10, 10)
            ).fun

        mean, deviation = minimize(lambda pair: -self.compute_log_likelihood(*pair), [0, 1]).x
        for_mean, for_low, for_high = compute_cutoffs(len(self.inverse), tail)
        return (
            [find_endpoint(profile_mean, mean, limit, for_mean) for limit in (-10, 10)],
            [
                find_endpoint(profile_deviation, abs(deviation), *pair)
                for pair in [(0, for_low), (10, for_high)]
            ],
        )

    def compute_subject_intervals(self):
        """Each subject's 95% interval of z, with flat priors on the mean and the deviation."""
        (mean_low, mean_high), (low, high) = self.compute_intervals()
        means = np.linspace(2 * mean_low - mean_high, 2 * mean_high - mean_low, 61)
        edges = np.linspace(max(2 * low - high, 0), 2 * high - low, 41)
        deviations = (edges[1:] + edges[:-1]) / 2
        positions = np.linspace(means[0] - 3 * high, means[-1] + 3 * high, 2001)
        conditional = np.exp(self.compute_conditional(positions))
        priors = softmax(-(((positions - means[:, None, None]) / deviations[:, None]) ** 2) / 2, axis=2)
        priors = priors.reshape(-1, len(positions))
        marginals = np.maximum(conditional @ priors.T, 1e-300)
        posteriors = conditional * (softmax(self.counts @ np.log(marginals)) / marginals @ priors)
        levels = posteriors.cumsum(axis=1) - posteriors / 2
        intervals = np.array([np.interp([0.025, 0.975], own, positions) for own in levels])
        return intervals[self.inverse].T
