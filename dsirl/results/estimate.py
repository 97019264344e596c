"""`Fit`: the estimates, and how far to trust them."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jaxtyping import Float

from dsirl._utils.tracing import copy_to_numpy
from dsirl.arrays import check_count, own_stream
from dsirl.data import Grouping, Rows
from dsirl.inference.estimates import Estimate
from dsirl.inference.identification import LEVEL, MAX_PROFILED_PARAMS, Identification
from dsirl.inference.intervals import check_level, curves
from dsirl.inference.quantities import Outputs, Quantities
from dsirl.inference.replicas import Replicator
from dsirl.models.base import BaseModel, check_data
from dsirl.models.design import pad_to_buckets
from dsirl.models.design_builder import DesignBuilder
from dsirl.models.model import resolve_task_label
from dsirl.models.parameters import split_by_name
from dsirl.models.planning_task import PlanningTask
from dsirl.planning import Plan, solve
from dsirl.results.appraisal import (
    ERROR_METHODS,
    Appraisal,
    ErrorMethod,
    IntervalMethod,
    identify_all,
    profile_all,
)
from dsirl.results.base import UNSAVED, Report, Result, interval, plain
from dsirl.results.progress import showing_progress
from dsirl.solvers.status import Status

if TYPE_CHECKING:
    import pandas as pd

Function = Callable[[dict[str, Any]], Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Result):
    """A fitted model. Print it for a summary.

    Attributes:
        params: The estimates by name: floats, or NumPy arrays. NaN if there is no estimate.
        log_likelihood: Of the data, at `params`, without any priors.
        converged: Whether the search finished. If not, `params` is only the best that it saw.
        message: Why the search stopped, and what to do if it did not converge.
        labels: What to call each entry of each parameter.
        at_bounds: The entries that sit on a bound.
        choices: The number of choices in the data.
        failed_plans: How many of the points of the global search had no plan, by `Status`.
        model: What was fitted; `None` after loading.
    """

    params: dict[str, Any]
    log_likelihood: float
    converged: bool
    message: str
    labels: list[str]
    at_bounds: tuple[str, ...]
    choices: int
    failed_plans: dict[Status, int]
    model: BaseModel | None = dataclasses.field(default=None, metadata=UNSAVED)
    _build_design: DesignBuilder | None = dataclasses.field(default=None, metadata=UNSAVED)
    _appraisal: Appraisal = dataclasses.field(default_factory=Appraisal, metadata=UNSAVED)
    # After loading, for `restore`. Format 1 has neither.
    _log_prior: float | None = dataclasses.field(default=None, metadata=UNSAVED)
    _local_maxima: dict[str, np.ndarray] | None = dataclasses.field(default=None, metadata=UNSAVED)

    @classmethod
    def found(cls, model: BaseModel, build_design: DesignBuilder, estimate: Estimate) -> Self:
        result, space = estimate.result, estimate.objective.space
        choices = len(estimate.task.design.data)
        failures = {
            Status(code): int(count) for code, count in enumerate(result.status_counts) if code and count
        }
        if not estimate.exists:
            failed = cls.failed(model, _why_none(failures, result.status_counts[Status.CONVERGED]), choices)
            return dataclasses.replace(failed, failed_plans=failures)
        return cls(
            params=_plain(space.decode(estimate.point)),
            log_likelihood=estimate.log_likelihood,
            converged=estimate.converged,
            message=result.message,
            labels=(labels := model.labels),
            at_bounds=tuple(itertools.compress(labels, estimate.on_bound)),
            choices=choices,
            failed_plans=failures,
            model=model,
            _build_design=build_design,
            _appraisal=Appraisal(estimate),
        )

    @classmethod
    def failed(cls, model: BaseModel, message: str, choices: int) -> Self:
        nothing = _plain({name: np.full(param.shape, np.nan) for name, param in model.params.items()})
        return cls(nothing, np.nan, False, message, model.labels, (), choices, {}, model)

    @property
    def ridges(self) -> tuple[tuple[str, ...], ...] | None:
        """The unidentified entries, in groups that trade off. `None` if that could not be checked."""
        identify_all([self._appraisal])
        found = self._appraisal.identification
        return found and tuple(tuple(self.labels[entry] for entry in ridge) for ridge in found.ridges)  # type: ignore[return-value]

    @property
    def unidentified(self) -> tuple[str, ...] | None:
        """The entries whose profile interval the data do not close. `None` as for `ridges`."""
        if (ridges := self.ridges) is None:
            return None
        return tuple(label for label in self.labels if any(label in ridge for ridge in ridges))

    def intervals(
        self,
        level: float = LEVEL,
        *,
        of: Function | None = None,
        method: IntervalMethod = "profile",
        by: Grouping | None = None,
        draws: int = 199,
        seed: int = 0,
    ) -> Any:
        """Confidence intervals, as {name: (low, high)}. They include the error of estimated transitions.

        Args:
            level: How often they should cover the truth.
            of: A function of the parameters, with `jax.numpy` operations, to find intervals for instead.
                The result has the structure of what it returns.
            method: "profile" follows the likelihood itself, and holds on ridges, kinks and bounds.
                "bootstrap" takes percentiles of refits. The others are those of `standard_errors`.
            by: The units that are independent: "subject", "episode" or "row". By default subjects, if
                there are several; or else rows for a profile, and episodes for the other methods.
            draws: The bootstrap's number of refits.
            seed: The bootstrap's.
        """
        check_level(level)
        if of is None and method == "profile":
            if (level, by) not in self._appraisal.profiles:
                self._finished()
                profile_all([self._appraisal], level, by)
            low, high = map(self._by_name, self._appraisal.profiles[level, by].copy())
            return {name: (low[name], high[name]) for name in self.params}
        quantities = self._quantities(of, method)
        low, high = map(quantities.named, self._appraisal.ends(quantities, level, method, by, draws, seed))
        return _in_order(jax.tree.map(lambda *ends: tuple(map(plain, ends)), low, high), low)

    def standard_errors(
        self,
        method: ErrorMethod | None = None,
        *,
        of: Function | None = None,
        by: Grouping | None = None,
        draws: int = 199,
        seed: int = 0,
    ) -> Any:
        """Standard errors, as {name: value}: inf for what is unidentified, and NaN for what is on a bound.

        By default they are clustered if `by` names a unit or there are several subjects, and otherwise "opg".
        "opg" is from the outer product of the choices' gradients, and "hessian" from the second
        derivatives. "robust" is their sandwich, and "clustered" that with the gradients summed `by` a
        unit. These four raise a ValueError on a kink. "bootstrap" is the deviation of refits. The other
        arguments are those of `intervals`.
        """
        quantities = self._quantities(of, "opg" if method is None else method, ERROR_METHODS)
        found = quantities.named(self._appraisal.errors(quantities, method, by, draws, seed))
        return _in_order(jax.tree.map(plain, found), found)

    def profile(self, *, points: int = 12) -> "pd.DataFrame":
        """The profile likelihood of each entry, at so many values a side: the drop from the maximum."""
        import pandas as pd

        with showing_progress(doing="Profiling") as watch:
            found = curves(self._finished(), check_count("points", points), watch)
        rows = [(label, *row) for label, curve in zip(self.labels, found, strict=True) for row in curve]
        return pd.DataFrame(rows, columns=["parameter", "value", "drop"])

    def build(self, x: Mapping[str, Any] | None = None, *, task: Hashable = None) -> tuple[Any, Any]:
        """The fitted MDP and agent, for these covariates and in this task."""
        estimate = self._estimate()
        with jax.enable_x64(True):
            return copy_to_numpy(self._builder(x, task)(estimate.objective.space.decode(estimate.point)))

    def plan(self, x: Mapping[str, Any] | None = None, *, task: Hashable = None) -> Plan:
        """The fitted agent's plan, before any choice layer."""
        return solve(*self.build(x, task=task))

    def predict(self, data: Rows) -> Float[np.ndarray, "rows actions"]:
        """The fitted probability of each action in each row's situation; for a pair, of each segment."""
        check_data(data)
        estimate = self._estimate()
        (design,) = pad_to_buckets([self._build_design(data)])  # type: ignore[misc]
        return np.exp(estimate.objective.predict(estimate.point, design.conditions))[design.contexts]

    def simulate(self, *, seed: int = 0) -> Any:
        """New choices from the fitted model, with the data's subjects, tasks, covariates and starts."""
        replicator = Replicator(self._estimate(), self._build_design)  # type: ignore[arg-type]
        return replicator.draw(own_stream(seed, "replica"))

    def _get_search_record(self) -> dict[str, Any]:
        """What `restore` needs to know of the search, beyond the estimates."""
        if (estimate := self._appraisal.estimate) is None:
            return {"log_prior": self._log_prior, "local_maxima": self._local_maxima}
        points = estimate.result.local_points[np.isfinite(estimate.result.local_values)]
        return {
            "log_prior": estimate.prior.log_density,
            "local_maxima": estimate.objective.space.decode(points),
        }

    def _builder(self, x: Mapping[str, Any] | None, task: Hashable, *resampling: int) -> Function:
        """With a seed and a draw as `resampling`, it builds the MDP with those resampled transitions."""
        predictor = self._estimate().objective.predictor
        labels = self._build_design.task_labels  # type: ignore[union-attr]
        planner = predictor.get_task(labels.index(resolve_task_label(labels, task)))
        if not isinstance(planner, PlanningTask):
            raise ValueError("A Heuristic has no agent and no plan. Use predict, or fit a Model.")
        planner = planner.resample_transitions(*resampling) if resampling else planner
        covariates = self._build_design.cast_covariates(dict(x or {}))  # type: ignore[union-attr]
        return lambda params: planner.build(params, covariates)

    def _estimate(self) -> Estimate:
        if np.isnan(self.log_likelihood):
            raise ValueError(f"This fit has no estimate. {self.message}")
        if self._appraisal.estimate is None:
            raise ValueError(
                "A file keeps a fit's numbers, but not its model or data. "
                "Get them back with dsirl.restore(fit, model, data)."
            )
        return self._appraisal.estimate

    def _finished(self) -> Estimate:
        estimate = self._estimate()
        if not self.converged:
            raise ValueError(f"This fit has not converged, so its precision is unknown. {self.message}")
        if estimate.information is None:
            raise ValueError(
                "The model is too large for intervals: the limits are 2,048 entries, and 2^25 entries times "
                "states times actions. Use fewer parameters, or sample from dsirl.log_density."
            )
        return estimate

    def _quantities(
        self, of: Function | None, method: str, known: tuple[str, ...] = ("profile", *ERROR_METHODS)
    ) -> Quantities:
        if method not in known:
            raise ValueError(f"method is {method!r}; choose from {list(known)}.")
        estimate = self._finished()
        space = estimate.objective.space
        return Quantities(space) if of is None else Outputs(space, of, estimate.point)

    def _by_name(self, flat: np.ndarray) -> dict[str, Any]:
        return _plain(split_by_name([(name, np.shape(value)) for name, value in self.params.items()], flat))

    def _default_ends(self) -> np.ndarray | None:
        """The intervals that a summary shows: those that are known, or quick to find."""
        if len(self.labels) <= MAX_PROFILED_PARAMS:
            profile_all([self._appraisal], LEVEL)
        return self._appraisal.profiles.get((LEVEL, None))

    def _columns(self) -> dict[str, Any]:
        ends, loose = self._default_ends(), self.unidentified
        low, high = np.full((2, len(self.labels)), np.nan) if ends is None else ends
        return {
            "parameter": self.labels,
            "estimate": np.concatenate([np.ravel(value) for value in self.params.values()]),
            "low": low,
            "high": high,
            "identified": [None if loose is None else label not in loose for label in self.labels],
            "on_bound": [label in self.at_bounds for label in self.labels],
            "converged": [self.converged] * len(self.labels),
        }

    def _report(self) -> Report:
        if np.isnan(self.log_likelihood):
            return Report(f"FIT FAILED. {self.message}")
        rows = [
            [
                label,
                f"{value:.6g}",
                "" if np.isnan(low) else interval(low, high),
                ", ".join(["not identified"] * (identified is False) + ["on a bound"] * on_bound),
            ]
            for label, value, low, high, identified, on_bound, _ in zip(
                *self._columns().values(), strict=True
            )
        ]
        columns = [
            "parameter",
            ">estimate" if self.converged else ">best seen",
            "95% interval" * bool(rows[0][2]),
            "",
        ]
        notes = [f"{'Converged.' if self.converged else 'NOT CONVERGED.'} {self.message}"]
        notes += describe_ridges(self.ridges) if self.converged else []
        notes += [
            f"{count:,} of the hypotheses tried had no plan ({status.name}), and were passed over."
            for status, count in self.failed_plans.items()
        ]
        return Report(
            f"Log-likelihood {self.log_likelihood:.3f} on {self.choices:,} choices", columns, rows, notes
        )

    def _state(self) -> Any:
        self._default_ends()
        identify_all([self._appraisal])
        found = self._appraisal.identification
        uncertainty = {"identification": found and tuple(found), "profiles": self._appraisal.profiles}
        return super()._state() | self._get_search_record() | uncertainty

    @classmethod
    def _from_state(cls, state: Any) -> Self:
        found, profiles = state.pop("identification"), state.pop("profiles")
        log_prior, local_maxima = state.pop("log_prior", None), state.pop("local_maxima", None)
        appraisal = Appraisal(None, found and Identification(*found), profiles)
        return cls(**state, _appraisal=appraisal, _log_prior=log_prior, _local_maxima=local_maxima)


def describe_ridges(ridges: tuple[tuple[str, ...], ...] | None) -> list[str]:
    if ridges is None:
        return ["Whether the data identify these parameters could not be checked."]
    notes = [f"The data cannot tell apart {', '.join(it)}: they trade off." for it in ridges if len(it) > 1]
    if alone := [ridge[0] for ridge in ridges if len(ridge) == 1]:
        notes.append(f"Far other values of {', '.join(alone)} fit the data as well.")
    return notes


def _why_none(failures: dict[Status, int], planned: int) -> str:
    if planned:
        return (
            "Under every hypothesis tried, some choice has probability 0. Check the data against what the "
            "model allows, or give it choice=dsirl.Lapse(0.05)."
        )
    advice = 'The start fails. Give each Param a `start` that works, or use method="auto".'
    advice = max(failures, key=lambda status: failures[status]).advice if failures else advice
    return f"No parameters were found that have a plan. {advice}"


def _plain(params: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: plain(value) for name, value in params.items()}


def _in_order(tree: Any, like: Any) -> Any:
    """JAX sorts a dict's keys."""
    return {key: tree[key] for key in like} if isinstance(like, dict) else tree
