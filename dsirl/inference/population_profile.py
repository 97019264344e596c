"""Profile-likelihood intervals for a population's means and deviations.

Each endpoint is the extreme of one coordinate over the populations whose marginal log-likelihood is within a
cutoff of the maximum. The searches move in trust regions, and get new draws wherever the stored ones are too
few, because importance sampling underestimates the likelihood of a population that its draws do not cover.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special
from scipy.optimize import minimize

from dsirl.inference.importance import ImportanceSampler, Moments
from dsirl.inference.marginal_likelihood import MarginalLikelihood, Normal
from dsirl.models.parameters import Vector

# The means, and then for each deviation log(hypot(deviation, noise)), where `noise` is the standard error of
# one subject's estimate. The information about that is nearly constant, even at a deviation of 0.
Coordinates = Float[np.ndarray, "num_coordinates"]
Box = Float[np.ndarray, "2 num_coordinates"]

TAIL = 0.025
# For the remaining endpoint of an unidentified quantity, whose likelihood ratio need not be chi-squared.
UNIDENTIFIED_TAIL = 0.001
MAX_ROUNDS = 20
MAX_REFINEMENTS = 4  # times that one search gets new draws while it stays near one point
MIN_EFFECTIVE_SIZE = 10  # for 95% of the subjects
# On the Monte Carlo error of a log-likelihood ratio, of which 0.1 moves an endpoint by 0.05 standard errors.
TARGET_ERROR, MAX_ERROR = 0.15, 0.5
VALUE_TOLERANCE = 0.05
MAX_EXCESS = 0.2  # in standard errors, by which another search's point may lie beyond an endpoint
MAX_WIDENING = 0.25  # of a deviation's coordinate, beyond the populations for which draws were made
MAX_INFLATION = 3.0  # of a proposal's standard deviations
MAX_ITERATIONS = 30  # of SLSQP in one round
# This deviation stands for 0, at which draws cannot be reweighted. It is in units of
# noise / num_subjects**0.25, in which the log-likelihood at 0 differs by about 0.7 times its square.
MIN_DEVIATION = 0.15
# An endpoint is open if it rests on the search range, and the log-likelihood rises this much per unit there.
MIN_OUTWARD_GRADIENT = 0.2


class PopulationProfile(NamedTuple):
    """The 95% intervals, with the low endpoint first and then the means before the deviations.

    Attributes:
        endpoints: For each endpoint, the population at which it is attained.
        is_open: Whether the data set no limit there, within the search range.
        maximum: The maximum likelihood estimate.
        converged: Whether every search ended, with a small Monte Carlo error.
    """

    endpoints: Float[np.ndarray, "2 2 num_params 2 num_params"]
    is_open: Bool[np.ndarray, "2 2 num_params"]
    maximum: Normal
    converged: bool

    @property
    def intervals(self) -> Float[np.ndarray, "2 2 num_params"]:
        attained = np.einsum("sijij->sij", self.endpoints)
        return np.where(self.is_open, np.array([[-np.inf, 0], [np.inf, np.inf]])[..., None], attained)


def compute_cutoffs(num_subjects: int, tail: float = TAIL) -> Float[np.ndarray, "2 2"]:
    """The drops in log-likelihood at the low and the high endpoint, of a mean and of a deviation.

    They give Student's and the chi-squared interval, which are exact for equal Gaussian likelihoods. With
    many subjects all four tend to 1.92 for the default `tail`.
    """
    degrees = num_subjects - 1
    for_mean = np.log1p(special.stdtrit(degrees, tail) ** 2 / degrees)
    ratios = special.chdtri(degrees, [tail, 1 - tail]) / num_subjects
    return num_subjects / 2 * np.column_stack([[for_mean] * 2, ratios - 1 - np.log(ratios)])


@dataclasses.dataclass
class _Search:
    """The search for the maximum, or for the extreme of `sign * point[index]`."""

    point: Coordinates
    sampled_point: Coordinates  # the elementwise maximum of the points for which draws were made
    index: int = 0
    sign: int = 0
    cutoff: float = 0.0
    gradient: Coordinates | float = 0.0
    value: float = -np.inf
    reference_value: float = -np.inf  # the maximum against which the endpoint was found
    is_stationary: bool = False  # the optimizer succeeded, inside its trust region
    is_finished: bool = False
    is_accurate: bool = False
    num_refinements: int = 0


class PopulationProfiler:
    """Finds the maximum and all endpoints together, so that they share their draws.

    Args:
        sampler: Draws that cover the posteriors under `estimate`. More are added to it.
        estimate: A population near the maximum.
        noise: The standard error of one subject's estimate, roughly.
        max_deviation: The search range of each deviation, and of each mean beyond both `estimate` and 0.
        num_draws: How many draws to add in a round.
    """

    def __init__(
        self,
        sampler: ImportanceSampler,
        estimate: Normal,
        noise: Vector,
        max_deviation: Vector,
        num_draws: int,
    ) -> None:
        self.sampler, self.estimate, self.noise, self.num_draws = sampler, estimate, noise, num_draws
        self.num_subjects, self.num_params, _ = sampler.positions.shape
        min_deviation = MIN_DEVIATION * noise / self.num_subjects**0.25
        smallest = Normal(estimate.mean.clip(max=0) - max_deviation, min_deviation)
        largest = Normal(estimate.mean.clip(min=0) + max_deviation, max_deviation)
        self.bounds: Box = np.array([self._encode(smallest), self._encode(largest)])

    def run(self, likelihood: MarginalLikelihood) -> tuple[PopulationProfile, MarginalLikelihood]:
        """The profile, and the marginal likelihood for all the draws that it took."""
        start = self._encode(self.estimate).clip(*self.bounds)
        best = _Search(start, start)
        self._maximize(likelihood, best)
        ends = self._initialize_endpoints(likelihood, best.point)
        for _ in range(MAX_ROUNDS):
            for end in ends:
                if not end.is_finished:
                    self._find_endpoint(likelihood, end, best.value)
            likelihood = self._refine(likelihood, best, [best, *ends])
            # An endpoint that moved along a ridge, or into another basin, may be above the maximum.
            if (highest := max(ends, key=lambda end: end.value)).value > best.value + TARGET_ERROR:
                highest.value = likelihood.evaluate(self._decode(highest.point)).value
                if highest.value > likelihood.evaluate(self._decode(best.point)).value + TARGET_ERROR:
                    best.point, best.is_finished = highest.point, False
            if not best.is_finished:
                self._maximize(likelihood, best)
            self._restart_outdated(ends, best)
            self._update_cutoffs(ends)
            if all(search.is_finished for search in (best, *ends)):
                break

        is_open = np.array([self._is_open(end) for end in ends])
        is_valid = is_open | [end.is_accurate for end in ends]
        converged = bool(is_valid.all()) and all(search.is_finished for search in (best, *ends))
        endpoints = np.array([self._decode(end.point) for end in ends])
        shape = 2, 2, self.num_params
        profile = PopulationProfile(
            endpoints.reshape(*shape, 2, -1), is_open.reshape(shape), self._decode(best.point), converged
        )
        return profile, likelihood

    def _initialize_endpoints(self, likelihood: MarginalLikelihood, maximum: Coordinates) -> list[_Search]:
        """Start on the Wald ellipsoid of the outer product of the subjects' scores."""
        units = self._compute_standard_errors(maximum)
        scores = self._evaluate(likelihood, maximum)[1] * units
        # A prior worth a few subjects keeps the matrix regular where they are fewer than the coordinates.
        weight = self.num_subjects / (self.num_subjects + 2 * len(units))
        covariance = np.linalg.inv(weight * scores.T @ scores + (1 - weight) * np.eye(len(units)))
        cutoffs = compute_cutoffs(self.num_subjects).repeat(self.num_params, axis=1)
        box, ends = self._compute_trust_region(maximum), []
        for (side, index), cutoff in np.ndenumerate(cutoffs):
            step = units * covariance[index] * np.sqrt(2 * cutoff / covariance[index, index])
            sign = 2 * side - 1
            start = (maximum + sign * step).clip(*box)
            ends.append(_Search(start, self._encode(self.estimate), index, sign, cutoff))
        return ends

    def _maximize(self, likelihood: MarginalLikelihood, search: _Search) -> None:
        self._optimize(likelihood, search, None)

    def _find_endpoint(self, likelihood: MarginalLikelihood, search: _Search, maximum: float) -> None:
        self._optimize(likelihood, search, maximum - search.cutoff)
        search.reference_value = maximum

    def _optimize(self, likelihood: MarginalLikelihood, search: _Search, min_value: float | None) -> None:
        """Within the trust region, maximize the likelihood, or the search's coordinate given `min_value`."""
        start, box = search.point, self._compute_trust_region(search.point)
        units, cache = self._compute_standard_errors(start), {}

        def evaluate(step: Coordinates) -> tuple[float, Coordinates]:
            if (key := step.tobytes()) not in cache:
                value, scores = self._evaluate(likelihood, (start + units * step).clip(*box))
                cache[key] = value, scores.sum(axis=0) * units
            return cache[key]

        bounds, options = ((box - start) / units).T, {"maxiter": MAX_ITERATIONS}
        run_slsqp = functools.partial(minimize, x0=0 * start, bounds=bounds, method="SLSQP", options=options)
        if min_value is None:
            result = run_slsqp(lambda x: -evaluate(x)[0], jac=lambda x: -evaluate(x)[1], tol=1e-4)
        else:
            # With the factor 2, the Hessian of the Lagrangian is near the identity, where SLSQP starts.
            slope = -2.0 * search.sign * np.eye(len(start))[search.index]
            constraint = {
                "type": "ineq",
                "fun": lambda x: evaluate(x)[0] - min_value,
                "jac": lambda x: evaluate(x)[1],
            }
            result = run_slsqp(lambda x: slope @ x, jac=lambda _: slope, constraints=constraint, tol=5e-3)

        search.point = (start + units * result.x).clip(*box)
        search.value, search.gradient = evaluate(result.x)[0], evaluate(result.x)[1] / units
        is_blocked = self._find_active_bounds(search, box) & (box != self.bounds)
        search.is_stationary = result.success and not is_blocked.any()
        if is_blocked.any():
            search.num_refinements = 0

    def _refine(
        self, likelihood: MarginalLikelihood, best: _Search, searches: list[_Search]
    ) -> MarginalLikelihood:
        """Finish the searches whose draws suffice, and add draws for those whose draws do not."""
        reference_errors = likelihood.estimate_errors(self._decode(best.point))[1]
        undersampled = []
        for search in searches:
            # Too few draws can only close an interval wrongly, so an open endpoint needs no more.
            search.is_finished |= search is not best and self._is_open(search)
            if search.is_finished:
                continue
            sizes, errors = likelihood.estimate_errors(self._decode(search.point))
            error = np.linalg.norm(errors - reference_errors)
            is_covered = np.mean(sizes >= MIN_EFFECTIVE_SIZE) >= 0.95
            # Tails without any draws cause a bias that `error` cannot show.
            if is_wider := (search.point - search.sampled_point)[self.num_params :].max() > MAX_WIDENING:
                search.num_refinements = 0
            search.is_accurate = bool(is_covered and error < MAX_ERROR)
            is_precise = is_covered and error < TARGET_ERROR and not is_wider
            if is_precise or search.num_refinements == MAX_REFINEMENTS:
                search.is_finished = search.is_stationary
            else:
                undersampled.append(search)
        if not undersampled:
            return likelihood

        # A quarter of a round for each search, but between one round and three in all.
        count = int(self.num_draws * np.clip(len(undersampled) / 4, 1, 3) / len(undersampled))
        self.sampler.add_draws([(self._propose(likelihood, search), count) for search in undersampled])
        for search in undersampled:
            search.sampled_point = np.maximum(search.sampled_point, search.point)
            search.num_refinements += 1
        best.is_finished = False
        anchors = [self._decode(search.point) for search in searches if not search.is_finished]
        return MarginalLikelihood(self.sampler, [self.estimate, *anchors])

    def _propose(self, likelihood: MarginalLikelihood, search: _Search) -> Moments:
        """The posteriors at the search's point, inflated along the deviations that it has increased.

        Moments that are matched to draws which miss the tails would miss them again.
        """
        means, covariances = likelihood.propose_posterior(self._decode(search.point))
        increases = (search.point - self._encode(self.estimate))[self.num_params :]
        factors = np.exp(increases.clip(0, np.log(MAX_INFLATION)))
        return Moments(means, covariances * np.outer(factors, factors))

    def _restart_outdated(self, ends: list[_Search], best: _Search) -> None:
        """Resume an endpoint if the maximum has changed, or another search has found a more extreme point."""
        for end in ends:
            if end.is_finished and self._is_open(end) and best.value < end.value + end.cutoff + MAX_ERROR:
                continue
            if abs(best.value - end.reference_value) > TARGET_ERROR:
                end.is_finished = False
            feasible = [own for own in (best, *ends) if own.value > best.value - end.cutoff - VALUE_TOLERANCE]
            extreme = max(feasible, key=lambda own: end.sign * own.point[end.index])
            excess = end.sign * (extreme.point - end.point) / self._compute_standard_errors(end.point)
            is_feasible = end.value > end.reference_value - end.cutoff - VALUE_TOLERANCE
            if not is_feasible or excess[end.index] > MAX_EXCESS:
                end.point, end.is_finished = extreme.point, False

    def _update_cutoffs(self, ends: list[_Search]) -> None:
        """Resume an endpoint with another cutoff if the opposite one has become unbounded, or bounded."""
        for end, opposite in zip(ends, ends[len(ends) // 2 :] + ends[: len(ends) // 2], strict=True):
            is_deviation = end.index >= self.num_params
            is_unbounded = self._is_open(opposite) and not (is_deviation and opposite.sign < 0)
            cutoffs = compute_cutoffs(self.num_subjects, UNIDENTIFIED_TAIL if is_unbounded else TAIL)
            cutoff = cutoffs[int(end.sign > 0), int(is_deviation)]
            if cutoff != end.cutoff and not self._is_open(end):
                end.cutoff, end.is_finished = cutoff, False

    def _is_open(self, search: _Search) -> bool:
        """Whether the search range stopped it, or a deviation's low endpoint is 0."""
        is_active = self._find_active_bounds(search, self.bounds)
        is_active[0, self.num_params :] &= np.arange(self.num_params, 2 * self.num_params) == search.index
        return bool(is_active.any())

    def _find_active_bounds(self, search: _Search, box: Box) -> Bool[np.ndarray, "2 num_coordinates"]:
        """The faces of `box` that keep the search from a better point."""
        units, outward = self._compute_standard_errors(search.point), np.array([[-1], [1]])
        is_reached = abs(search.point - box) < 1e-3 * units
        is_improving = outward * search.gradient * units * self.num_subjects**0.5 > MIN_OUTWARD_GRADIENT
        is_improving[:, search.index] |= outward[:, 0] == search.sign
        return is_reached & is_improving

    def _compute_trust_region(self, point: Coordinates) -> Box:
        radii = np.concatenate([2 * np.exp(point[self.num_params :]), np.ones(self.num_params)])
        return np.array([point - radii, point + radii]).clip(*self.bounds)

    def _compute_standard_errors(self, point: Coordinates) -> Coordinates:
        """Those that equal Gaussian likelihoods would give."""
        per_subject = np.concatenate([np.exp(point[self.num_params :]), np.full(self.num_params, 0.5**0.5)])
        return per_subject / self.num_subjects**0.5

    def _evaluate(
        self, likelihood: MarginalLikelihood, point: Coordinates
    ) -> tuple[float, Float[np.ndarray, "num_subjects num_coordinates"]]:
        population = self._decode(point)
        value, scores = likelihood.evaluate(population)
        scores[:, 1] *= 1 + (self.noise / population.deviation) ** 2
        return value, scores.reshape(self.num_subjects, -1)

    def _encode(self, population: Normal) -> Coordinates:
        return np.concatenate([population.mean, np.log(np.hypot(population.deviation, self.noise))])

    def _decode(self, point: Coordinates) -> Normal:
        return Normal(point[: self.num_params], np.sqrt(np.exp(2 * point[self.num_params :]) - self.noise**2))
