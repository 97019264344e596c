"""Intervals by profile likelihood, by the bootstrap, and from standard errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from dsirl._utils.progress import ProgressCallback
from dsirl.arrays import check_count, own_stream
from dsirl.data import Grouping, Rows
from dsirl.inference import errors, level_set
from dsirl.inference.curvature import Curvature
from dsirl.inference.estimates import Estimate, estimate_all, map_estimates
from dsirl.inference.profile import EndpointSearch, Region, run_searches
from dsirl.inference.quantities import Outputs, Quantities, Values
from dsirl.models.design import ChoiceCounts
from dsirl.optimize.batch import BatchedObjective
from dsirl.optimize.local import run_fisher_scoring
from dsirl.optimize.objective import compute_parameter_range
from dsirl.optimize.tasks import Task

Ends = Float[np.ndarray, "2 quantities"]
Mask = Bool[np.ndarray, "quantities"]

MAX_PASSES = 4
TIGHT_FRACTION = 0.1  # of the range
# A profile is drawn as far as this level's interval, or this many ranges.
CURVE_LEVEL, OPEN_CURVE = 0.998, 2.0


def largest_unit(data: Rows, units: Sequence[Grouping] = ("subject", "episode")) -> Grouping:
    """The first of these that the data have several of, or else rows."""
    labelled = (by for by in units if data.has(by))
    return next((by for by in labelled if len(data.groups(by)[0]) > 1), "row")


def check_level(level: Any) -> None:
    if not (isinstance(level, float | np.floating) and 0 < level < 1):
        raise ValueError(f"level is {level!r}; pass a number between 0 and 1, such as 0.95.")


def loose_quantities(estimate: Estimate, quantities: Quantities, loose: Bool[np.ndarray, "entries"]) -> Mask:
    """Which quantities are unidentified, given which entries are."""
    if not isinstance(quantities, Outputs):
        return loose
    curvature = Curvature(estimate.point, estimate.information)  # type: ignore[arg-type]
    _, jacobian = quantities(estimate.point)
    beyond_a_kink = loose & ~curvature.is_loose(np.eye(len(loose)))
    is_flat = curvature.is_loose(jacobian) & (jacobian[:, loose] != 0).any(axis=1)
    return is_flat | (jacobian[:, beyond_a_kink] != 0).any(axis=1)


def by_profile(
    estimates: Sequence[Estimate],
    quantities: Quantities,
    level: float,
    by: Grouping | None,
    watch: ProgressCallback,
) -> list[Ends]:
    """The ends for each estimate, on the scale of the search."""

    def work(batch: BatchedObjective, own: list[Estimate]) -> list[Ends]:
        return list(map(collect_ends, search_endpoints(batch, own, quantities, level, by)))

    return map_estimates(work, estimates, watch)


def search_endpoints(
    batch: BatchedObjective,
    estimates: list[Estimate],
    quantities: Quantities,
    level: float,
    by: Grouping | None,
) -> list[list[EndpointSearch]]:
    """Return each estimate's finished searches."""
    entries = Quantities(quantities.space)
    units = [by or largest_unit(estimate.task.design.data, ["subject"]) for estimate in estimates]
    scores = [
        None if unit == "row" else errors.compute_group_scores(estimate, unit)
        for estimate, unit in zip(estimates, units, strict=True)
    ]
    regions = [Region(estimate) for estimate in estimates]

    # A function's ends may lie where its gradient does not lead, so the entries' are found first.
    for measured in (entries, quantities) if isinstance(quantities, Outputs) else (entries,):
        searches = [
            EndpointSearch.build_all(
                region, measured, errors.cutoffs(estimate, measured(estimate.point)[1], level, group_scores)
            )
            for estimate, region, group_scores in zip(estimates, regions, scores, strict=True)
        ]
        _find_ends(batch, measured, searches)
        if measured is entries and batch.objective.is_discontinuous:
            _explore_level_sets(batch, searches, estimates[0].task.options.seed)
            _find_ends(batch, measured, searches)
    return searches


def collect_ends(searches: list[EndpointSearch]) -> Ends:
    return np.reshape([search.end for search in searches], (2, -1)) * [[-1], [1]]


def _find_ends(batch: BatchedObjective, quantities: Quantities, searches: list[list[EndpointSearch]]) -> None:
    for _ in range(MAX_PASSES):
        pending = [
            [own.find_end() for own in row if own.end == -np.inf or own.is_overtaken()] for row in searches
        ]
        run_searches(batch, quantities, pending)


def _explore_level_sets(batch: BatchedObjective, searches: list[list[EndpointSearch]], seed: int) -> None:
    """Add to each region the points that a population finds beyond the discontinuities."""
    regions = [row[0].region for row in searches]
    cutoffs = np.array([max(search.cutoff for search in row) for row in searches])
    size = level_set.POPULATION_SIZE
    # The latest points are the ends that local optimization has found.
    starts = [
        np.resize(region.list_points_within(cutoff)[::-1], (size, batch.num_params))
        for region, cutoff in zip(regions, cutoffs, strict=True)
    ]
    thresholds = [region.maximum.value for region in regions] - cutoffs
    points = np.concatenate(level_set.spread_population(batch, np.array(starts), thresholds, seed))
    tasks = Task.build(points, np.arange(len(regions)).repeat(size), max_steps=0)
    for dataset, point, value in zip(
        tasks.dataset, points, run_fisher_scoring(batch, tasks).value, strict=True
    ):
        regions[dataset].known.append((point, value))


def curves(estimate: Estimate, points: int, watch: ProgressCallback) -> list[list[tuple[float, float]]]:
    """For each entry, its values on the user's scale and the profile's drop at each."""
    entries = Quantities(estimate.objective.space)
    (ends,) = by_profile([estimate], entries, CURVE_LEVEL, None, watch)
    limits = estimate.point + OPEN_CURVE * np.outer([-1, 1], compute_parameter_range(estimate.point))
    cutoffs = errors.cutoffs(estimate, np.eye(len(entries)), 0.95, None)
    sides = EndpointSearch.build_all(Region(estimate), entries, cutoffs)
    signed_ends = ends.clip(*limits) * [[-1], [1]]
    searches = [side.trace_curve(end, points) for side, end in zip(sides, signed_ends.flat, strict=True)]
    (found,) = map_estimates(lambda batch, _: run_searches(batch, entries, [searches]), [estimate], watch)

    def curve(entry: int) -> list[tuple[float, float]]:
        below, above = found[entry], found[entry + len(entries)]
        values, scores = np.transpose([(-value, score) for value, score in below[:0:-1]] + above)
        shown = entries.shown(np.where(np.arange(len(entries)) == entry, values[:, None], estimate.point))
        return list(zip(shown[:, entry], estimate.result.value - scores, strict=True))

    return list(map(curve, range(len(entries))))


def never_tight(estimate: Estimate, quantities: Quantities, ends: Ends, loose: Mask, level: float) -> Ends:
    """Open a tight profile interval if it may be of a ridge that was lost, or owes its width to a bound."""
    curvature = Curvature(estimate.point, estimate.information)  # type: ignore[arg-type]
    (_, jacobian), widths = quantities(estimate.point), ends[1] - ends[0]
    if isinstance(quantities, Outputs):
        # Most of a function's range lies across a ridge, and says nothing of how far it moves along it.
        is_suspect = loose & (widths < TIGHT_FRACTION * curvature.range_along_ridges(jacobian))
    else:
        # A parabola leaves less than this inside a bound only if the data reject the bound itself.
        least = (np.sqrt(2) - 1) * special.ndtri((1 + level) / 2) * np.sqrt(curvature.variance(jacobian))
        is_pressed = estimate.on_bound & ~loose & (widths < least)
        is_closed = (ends[0] > quantities.space.low) & (ends[1] < quantities.space.high)
        is_suspect = is_pressed | (loose & is_closed & (widths < TIGHT_FRACTION * curvature.range(jacobian)))
    return np.where(is_suspect, [[-np.inf], [np.inf]], ends)


def resampled(
    estimate: Estimate, quantities: Quantities, by: Grouping, draws: int, seed: int, watch: ProgressCallback
) -> Float[np.ndarray, "draws quantities"]:
    """Refit, with the same search, to groups that are drawn with replacement."""
    design = estimate.task.design
    labels, numbers = design.data.groups(by)
    if len(labels) < 2:
        raise ValueError(f"The data have only one {by}. Choose a smaller unit for `by`.")

    def count(draw: int) -> ChoiceCounts:
        picks = own_stream(seed, "bootstrap", draw).integers(len(labels), size=len(labels))
        return design.count_choices(np.bincount(picks, minlength=len(labels))[numbers].astype(float))

    problems = [
        estimate.task.with_counter(count, draw) for draw in range(check_count("draws", draws, least=2))
    ]
    refits = estimate_all(problems, watch)
    if (failed := sum(not refit.converged for refit in refits)) > draws / 20:
        raise ValueError(
            f"{failed} of {draws} refits did not converge. Fit with more `generations` or narrower bounds."
        )
    return np.array([quantities(refit.point)[0] for refit in refits])


def check_draws(draws: int, level: float) -> None:
    if check_count("draws", draws) < (needed := int(np.ceil(2 / (1 - level) - 1 - 1e-9))):
        raise ValueError(f"draws is {draws}, too few for level {level}; pass {needed} or more.")


def by_percentiles(values: Float[np.ndarray, "draws quantities"], level: float, groups: int) -> Ends:
    """Resampling few groups understates their variance, so the percentiles move out to make up for it."""
    tail = special.ndtr(np.sqrt(groups / (groups - 1)) * special.stdtrit(groups - 1, (1 - level) / 2))
    return np.quantile(values, [tail, 1 - tail], axis=0, method="weibull")


def by_errors(values: Values, errors: Values, level: float, groups: int) -> Ends:
    return values + special.stdtrit(groups - 1, (1 + level) / 2) * np.outer([-1, 1], errors)
