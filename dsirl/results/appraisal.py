"""`Appraisal`: what is known of an estimate's precision. It is worked out when first needed, and kept."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from dsirl.data import Grouping
from dsirl.inference import errors, intervals, transition_error
from dsirl.inference.errors import Formula
from dsirl.inference.estimates import Estimate
from dsirl.inference.identification import LEVEL, Identification, identify
from dsirl.inference.intervals import Ends
from dsirl.inference.quantities import Outputs, Quantities, Values
from dsirl.results.progress import showing_progress

ErrorMethod = Literal["opg", "hessian", "robust", "clustered", "bootstrap"]
IntervalMethod = Literal["profile"] | ErrorMethod
ERROR_METHODS = ("opg", "hessian", "robust", "clustered", "bootstrap")
# Fewer units can agree by chance, and then their clustered variance is far too small.
MIN_RELIABLE_CLUSTERS = 20


@dataclasses.dataclass(eq=False)
class Appraisal:
    estimate: Estimate | None = None  # None after loading, or if there is none
    identification: Identification | None = None
    profiles: dict[tuple[float, Grouping | None], Ends] = dataclasses.field(default_factory=dict)  # as shown
    default_ends: Ends | None = None  # the profile that identification found, on the search scale
    transition_refits: transition_error.Refits | None = None

    @property
    def can_go_on(self) -> bool:
        return self.estimate is not None and self.estimate.converged and self.estimate.information is not None

    def loose(self, quantities: Quantities) -> np.ndarray:
        identify_all([self])
        return intervals.loose_quantities(self.estimate, quantities, self.identification.loose)  # type: ignore[arg-type, union-attr]

    def ends(
        self,
        quantities: Quantities,
        level: float,
        method: IntervalMethod,
        by: Grouping | None,
        draws: int,
        seed: int,
    ) -> Ends:
        """On the user's scale."""
        estimate: Estimate = self.estimate  # type: ignore[assignment]
        if method == "profile":
            return _profiled([self], quantities, level, by)[0]
        unit = self._select_unit(method, by)
        centers = quantities.shown(quantities(estimate.point)[0])
        groups = len(estimate.task.design.data.groups(unit)[0])
        if method == "bootstrap":
            intervals.check_draws(draws, level)
            ends = intervals.by_percentiles(self._resampled(quantities, by, draws, seed), level, groups)
        else:
            ends = intervals.by_errors(
                centers, self._compute_formula_errors(quantities, method, by), level, groups
            )
        deviations = self.compute_transition_errors(quantities) * quantities.stretch(estimate.point)
        ends = transition_error.widen_intervals(ends, centers, deviations, level)
        ends = np.where(self._is_pinned(quantities), np.nan, ends)
        ends = np.where(self.loose(quantities), [[-np.inf], [np.inf]], ends)
        return ends.clip(*quantities.limits)

    def errors(
        self, quantities: Quantities, method: ErrorMethod | None, by: Grouping | None, draws: int, seed: int
    ) -> Values:
        """Infinite for what is unidentified, and NaN for what depends on an entry that is on its bound."""
        estimate: Estimate = self.estimate  # type: ignore[assignment]
        if method == "bootstrap":
            found = self._resampled(quantities, by, draws, seed).std(axis=0, ddof=1)
        elif method is None:
            found = self._compute_default_errors(quantities, by)
        else:
            found = self._compute_formula_errors(quantities, method, by)
        found = np.hypot(
            found, self.compute_transition_errors(quantities) * quantities.stretch(estimate.point)
        )
        return np.select([self.loose(quantities), self._is_pinned(quantities)], [np.inf, np.nan], found)

    def compute_transition_errors(self, quantities: Quantities) -> Values:
        """The standard errors that are due to estimated transitions, on the search scale."""
        refit_all([self])
        if self.estimate is None or self.transition_refits is None:
            return np.zeros(len(quantities))
        return transition_error.compute_deviations(self.estimate, self.transition_refits, quantities)

    def _compute_default_errors(self, quantities: Quantities, by: Grouping | None) -> Values:
        data = self.estimate.task.design.data  # type: ignore[union-attr]
        if (unit := by or intervals.largest_unit(data, ["subject"])) == "row":
            return self._compute_formula_errors(quantities, "opg", None)
        clustered = self._compute_formula_errors(quantities, "clustered", unit)
        if len(data.groups(unit)[0]) >= MIN_RELIABLE_CLUSTERS:
            return clustered
        return np.maximum(clustered, self._compute_formula_errors(quantities, "opg", None))

    def _compute_formula_errors(self, quantities: Quantities, method: Formula, by: Grouping | None) -> Values:
        estimate: Estimate = self.estimate  # type: ignore[assignment]
        variances = errors.variances(
            estimate, quantities(estimate.point)[1], method, self._select_unit(method, by)
        )
        return np.sqrt(variances) * quantities.stretch(estimate.point)

    def _is_pinned(self, quantities: Quantities) -> np.ndarray:
        point = self.estimate.point  # type: ignore[union-attr]
        return (quantities(point)[1] != 0) @ self.estimate.on_bound  # type: ignore[union-attr]

    def _select_unit(self, method: ErrorMethod, by: Grouping | None) -> Grouping:
        if method in ("bootstrap", "clustered"):
            return by or intervals.largest_unit(self.estimate.task.design.data)  # type: ignore[union-attr]
        if by not in (None, "row"):
            raise ValueError(
                f"by is {by!r}, but the method {method!r} treats every row as independent. "
                'Use the method "clustered" or "bootstrap", or leave out `by`.'
            )
        return "row"

    def _resampled(self, quantities: Quantities, by: Grouping | None, draws: int, seed: int) -> Values:
        estimate: Estimate = self.estimate  # type: ignore[assignment]
        unit = self._select_unit("bootstrap", by)
        with showing_progress(doing="Resampling") as watch:
            found = intervals.resampled(estimate, quantities, unit, draws, seed, watch)
        return quantities.shown(found)


def identify_all(appraisals: Sequence[Appraisal]) -> None:
    """Those that can be, together."""
    waiting = [it for it in appraisals if it.can_go_on and it.identification is None]
    for alike in _by_model(waiting):
        with showing_progress(doing="Checking identification") as watch:
            for appraisal, found in zip(alike, identify(_estimates(alike), watch), strict=True):
                appraisal.identification, appraisal.default_ends = found


def refit_all(appraisals: Sequence[Appraisal]) -> None:
    """Refit under resampled transitions, together, those whose transitions are estimated."""
    for alike in _by_model([it for it in appraisals if it.can_go_on and it.transition_refits is None]):
        if (estimates := _estimates(alike))[0].objective.has_estimated_transitions:
            with showing_progress(doing="Resampling transitions") as watch:
                refits = transition_error.refit_with_resampled_transitions(estimates, watch)
            for appraisal, points in zip(alike, refits, strict=True):
                appraisal.transition_refits = points


def profile_all(appraisals: Sequence[Appraisal], level: float, by: Grouping | None = None) -> None:
    for alike in _by_model([it for it in appraisals if it.can_go_on and (level, by) not in it.profiles]):
        entries = Quantities(_estimates(alike)[0].objective.space)
        for appraisal, ends in zip(alike, _profiled(alike, entries, level, by), strict=True):
            appraisal.profiles[level, by] = ends


def _profiled(
    alike: list[Appraisal], quantities: Quantities, level: float, by: Grouping | None
) -> list[Ends]:
    identify_all(alike)
    refit_all(alike)
    found = [appraisal.default_ends for appraisal in alike if appraisal.default_ends is not None]
    if len(found) < len(alike) or (level, by) != (LEVEL, None) or isinstance(quantities, Outputs):
        with showing_progress(doing="Profiling") as watch:
            found = intervals.by_profile(_estimates(alike), quantities, level, by, watch)

    def finish(appraisal: Appraisal, estimate: Estimate, ends: Ends) -> Ends:
        ends = intervals.never_tight(estimate, quantities, ends, appraisal.loose(quantities), level)
        centers, deviations = quantities(estimate.point)[0], appraisal.compute_transition_errors(quantities)
        return quantities.shown(transition_error.widen_intervals(ends, centers, deviations, level))

    return list(map(finish, alike, _estimates(alike), found))


def _estimates(appraisals: Sequence[Appraisal]) -> list[Estimate]:
    return [it.estimate for it in appraisals if it.estimate is not None]


def _by_model(appraisals: Sequence[Appraisal]) -> Iterator[list[Appraisal]]:
    groups = defaultdict(list)
    for appraisal, estimate in zip(appraisals, _estimates(appraisals), strict=True):
        groups[id(estimate.objective)].append(appraisal)
    return iter(groups.values())
