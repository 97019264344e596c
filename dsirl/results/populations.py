"""Subjects who differ: by degree, in `fit_population`, or by kind, in `fit_mixture`."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from dsirl.arrays import check_count
from dsirl.data import Rows
from dsirl.inference import pooling
from dsirl.inference.mixture import MixtureEM
from dsirl.inference.mixture_identification import identify_mixture
from dsirl.models.base import BaseModel, check_data, check_model
from dsirl.optimize.options import Options
from dsirl.results.base import Report, Result, interval, plain
from dsirl.results.estimate import Fit, describe_ridges
from dsirl.results.fitting import check_models, fit_all, pose
from dsirl.results.progress import Shown, showing_progress


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Population(Result):
    """A population of subjects, each drawn towards the others as far as its own data allow.

    Every interval includes the uncertainty of the deviations. All are NaN unless the fit has converged.

    Attributes:
        params: The population's median, by name.
        subject_params: Each subject's posterior mean under the estimated population, by name, along a first
            axis in the order of `subjects`.
        subjects: Their labels.
        labels: What to call each entry of each parameter. The arrays below run over these.
        median_interval: The 95% profile-likelihood interval of the median.
        spread: Where 95% of the estimated population lie.
        subject_intervals: Each subject's 95% posterior interval. It and `spread` are the parameter's bounds
            unless both the median and the deviation are identified.
        ridges: As for a `Fit` to everyone. Their entries have their bounds for intervals.
        log_likelihood: With each subject's parameters integrated out.
        converged: Whether the estimate and its intervals converged, with 95% of the subjects well sampled.
        well_sampled: For each subject, whether the effective number of draws was enough.
        deviation: The population's standard deviation, on the scale on which it is normal. This and the
            attributes below are `None` in a result that release 0.1.0 saved.
        deviation_interval: Its 95% profile-likelihood interval.
        median_identified: Whether the data limit the median on both sides.
        deviation_identified: Whether the data limit the deviation from above.
    """

    params: dict[str, Any]
    subject_params: dict[str, np.ndarray]
    subjects: list[Any]
    labels: list[str]
    median_interval: Float[np.ndarray, "2 num_params"]
    spread: Float[np.ndarray, "2 num_params"]
    subject_intervals: Float[np.ndarray, "2 num_subjects num_params"]
    ridges: tuple[tuple[str, ...], ...] | None
    log_likelihood: float
    converged: bool
    well_sampled: Bool[np.ndarray, "num_subjects"]
    deviation: Float[np.ndarray, "num_params"] | None = None
    deviation_interval: Float[np.ndarray, "2 num_params"] | None = None
    median_identified: Bool[np.ndarray, "num_params"] | None = None
    deviation_identified: Bool[np.ndarray, "num_params"] | None = None

    def _get_identified(self) -> Bool[np.ndarray, "2 num_params"]:
        """For the medians, and for the deviations."""
        if self.median_identified is None:
            ridges = self.ridges or ()
            return np.array([[not any(label in ridge for ridge in ridges) for label in self.labels]] * 2)
        return np.array([self.median_identified, self.deviation_identified])

    def _columns(self) -> dict[str, Any]:
        return {
            "label": [subject for subject in self.subjects for _ in self.labels],
            "parameter": self.labels * len(self.subjects),
            "estimate": np.hstack([it.reshape(len(it), -1) for it in self.subject_params.values()]).ravel(),
            "low": self.subject_intervals[0].ravel(),
            "high": self.subject_intervals[1].ravel(),
            "identified": np.tile(self._get_identified().all(axis=0), len(self.subjects)),
            "converged": np.repeat(self.well_sampled & self.converged, len(self.labels)),
        }

    def _report(self) -> Report:
        def format_cells(estimates: np.ndarray, ends: np.ndarray, identified: np.ndarray) -> list[list[str]]:
            if not self.converged:
                return [[f"{estimate:.6g}" for estimate in estimates], [""] * len(estimates)]
            pairs = zip(estimates, identified, strict=True)
            texts = [
                f"{estimate:.6g}" if is_identified else "not identified" for estimate, is_identified in pairs
            ]
            return [texts, list(map(interval, *ends))]

        medians = np.concatenate([np.ravel(value) for value in self.params.values()])
        median_identified, deviation_identified = self._get_identified()
        names = ["parameter", ">median", "95% interval"]
        columns = [self.labels, *format_cells(medians, self.median_interval, median_identified)]
        notes = describe_ridges(self.ridges)
        if self.deviation is None or self.deviation_interval is None:
            notes.append("Saved by dsirl 0.1.0, whose intervals treat the deviations as known. Fit it again.")
        else:
            names += [">deviation", "95% interval"]
            columns += format_cells(self.deviation, self.deviation_interval, deviation_identified)
        columns.append(list(map(interval, *self.spread)) if self.converged else [""] * len(self.labels))

        if not self.converged:
            notes.insert(0, "NOT CONVERGED. Raise `draws`, or fit fewer parameters.")
        elif not (median_identified & deviation_identified).all():
            notes.append(
                "Where a median or a deviation is not identified, the marginal likelihood sets no limit on "
                "one side, and each subject's interval is the whole range."
            )
        if undersampled_count := int((~self.well_sampled).sum()):
            notes.append(
                f"The posteriors of {undersampled_count:,} subjects rest on few draws; see `well_sampled`."
            )
        head = f"A population of {len(self.subjects):,} subjects: log-likelihood {self.log_likelihood:.2f}"
        return Report(head, [*names, "95% of subjects"], list(zip(*columns, strict=True)), notes)


def fit_population(
    model: BaseModel,
    data: Rows,
    *,
    draws: int = 256,
    seed: int = 0,
    progress: Shown = None,
    **options: Any,
) -> Population:
    """Partial pooling. Across subjects each entry is normal: on the logit scale between two bounds, on the
    log scale beyond one, and otherwise as it is. The population takes the place of any priors.

    `draws` is how many values of each subject's parameters are planned for in a round. The options are
    those of `fit`, for the first estimates.
    """
    check_model(model)
    datasets = _subjects(data, 3)
    check_count("draws", draws, least=64)
    if len(model.labels) > pooling.MAX_PARAMS:
        raise ValueError(f"The model has {len(model.labels)} entries; pool {pooling.MAX_PARAMS} at most.")
    flat = {name: dataclasses.replace(param, prior=None) for name, param in model.params.items()}
    model = dataclasses.replace(model, params=flat)  # type: ignore[type-var]
    with showing_progress(progress, "Pooling") as watch:
        joint, *individual = fit_all(model, [data, *datasets.values()], Options(seed=seed, **options), watch)
        estimates = [fit._estimate() for fit in individual]
        is_unidentified = np.isin(model.labels, joint.unidentified or ())
        pooled = pooling.pool_estimates(estimates, joint._estimate(), is_unidentified, draws, seed, watch)
        if pooled.converged and estimates[0].objective.has_estimated_transitions:
            pooled = pooling.add_transition_error(pooled, estimates, joint._estimate(), watch)

    space = estimates[0].objective.space
    to_natural_scale = functools.partial(pooling.to_natural_scale, space)
    (mean, deviation), units = pooled.population, pooling.get_deviation_units(space)
    median_identified = np.isfinite(pooled.mean_interval).all(axis=0)
    deviation_identified = np.isfinite(pooled.deviation_interval[1])
    half_width = np.where(median_identified & deviation_identified, special.ndtri(0.975) * deviation, np.inf)
    return Population(
        params={name: plain(value) for name, value in space.split_by_name(to_natural_scale(mean)).items()},
        subject_params=space.split_by_name(pooled.subject_means),
        subjects=list(datasets),
        labels=model.labels,
        median_interval=to_natural_scale(pooled.mean_interval),
        spread=to_natural_scale(np.array([mean - half_width, mean + half_width])),
        subject_intervals=to_natural_scale(pooled.subject_intervals),
        ridges=joint.ridges,
        log_likelihood=pooled.log_likelihood,
        converged=pooled.converged,
        well_sampled=pooled.is_well_sampled,
        deviation=units * deviation,
        deviation_interval=units * pooled.deviation_interval,
        median_identified=median_identified,
        deviation_identified=deviation_identified,
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mixture(Result):
    """Subjects of several types, each with its own model and parameters.

    Attributes:
        shares: Of the population, by type.
        params: Each type's estimates.
        ridges: Each type's, as for a `Fit`, with those that arise because the subjects' types are unknown.
        subjects: Their labels.
        membership: The probability that each subject is of each type, in the order of `shares`.
        log_likelihood: With the types summed out.
        bic: Counting the shares among the parameters, and the subjects as the observations.
        converged: Whether the best start settled, and no search for one type could better it.
        shares_identified: Whether the data determine `shares`, and with them `membership`. `None` in a
            result that release 0.1.0 saved.
    """

    shares: dict[Any, float]
    params: dict[Any, dict[str, Any]]
    ridges: dict[Any, tuple[tuple[str, ...], ...] | None]
    subjects: list[Any]
    membership: Float[np.ndarray, "subjects types"]
    log_likelihood: float
    bic: float
    converged: bool
    shares_identified: bool | None = None

    @property
    def types(self) -> dict[Any, Any]:
        """Each subject's most probable type."""
        names = list(self.shares)
        return {
            label: names[it] for label, it in zip(self.subjects, self.membership.argmax(axis=1), strict=True)
        }

    def _columns(self) -> dict[str, Any]:
        return {
            "subject": [subject for subject in self.subjects for _ in self.shares],
            "type": list(self.shares) * len(self.subjects),
            "probability": self.membership.ravel(),
            "identified": [self.shares_identified] * self.membership.size,
        }

    def _report(self) -> Report:
        def format_estimates(name: Any) -> str:
            unidentified = [label for ridge in self.ridges[name] or () for label in ridge]
            params = self.params[name].items()
            texts = [f"{key} = {np.round(value, 4)}" for key, value in params if key not in unidentified]
            return ", ".join(texts + [f"{label} not identified" for label in unidentified])

        sure = (self.membership > 0.95).sum(axis=0)
        rows = [
            [
                name,
                "not identified" if self.shares_identified is False else f"{share:.3f}",
                count,
                format_estimates(name),
            ]
            for (name, share), count in zip(self.shares.items(), sure, strict=True)
        ]
        notes = ["NOT CONVERGED. Try more `starts`, or fewer types."] * (not self.converged)
        notes += [f"{name}: {note}" for name, own in self.ridges.items() for note in describe_ridges(own)]
        if (unsure := len(self.subjects) - sure.sum()) > len(self.subjects) / 2:
            notes.append(f"The type of {unsure:,} subjects is in doubt, so the shares say little.")
        head = f"A mixture of {len(self.subjects):,} subjects"
        head += f": log-likelihood {self.log_likelihood:.3f}, BIC {self.bic:.2f}"
        return Report(head, ["type", ">share", ">subjects, 95% sure", "estimates"], rows, notes)


def fit_mixture(
    models: Mapping[Any, BaseModel],
    data: Rows,
    *,
    starts: int = 4,
    seed: int = 0,
    progress: Shown = None,
    **options: Any,
) -> Mixture:
    """Fit a share and parameters for each type, where each subject is of one. A model may be listed twice.

    The best of several `starts` is kept. The options are those of `fit`.
    """
    check_models(models)
    subjects = list(_subjects(data, len(models)))
    problems, readers = zip(
        *(pose(it, data, Options(seed=seed, **options)) for it in models.values()), strict=True
    )
    with showing_progress(progress, "Mixing") as watch:
        algorithm = MixtureEM(problems, watch)
        state = algorithm.run(check_count("starts", starts), seed)
    shares_identified, unidentified_masks = identify_mixture(state, algorithm.subject_of_row)
    fits = dict(zip(models, map(Fit.found, models.values(), readers, state.estimates), strict=True))
    free = sum(len(fit.labels) + 1 for fit in fits.values()) - 1
    return Mixture(
        shares=dict(zip(models, state.shares.tolist(), strict=True)),
        params={name: fit.params for name, fit in fits.items()},
        ridges=dict(zip(fits, map(_extend_ridges, fits.values(), unidentified_masks), strict=True)),
        subjects=subjects,
        membership=state.membership,
        log_likelihood=float(state.log_likelihood),
        bic=float(free * np.log(len(subjects)) - 2 * state.log_likelihood),
        converged=state.converged,
        shares_identified=shares_identified,
    )


def _extend_ridges(
    fit: Fit, is_unidentified: Bool[np.ndarray, "num_params"]
) -> tuple[tuple[str, ...], ...] | None:
    """The fit's ridges, and one for each other parameter that `is_unidentified`."""
    labels = itertools.compress(fit.labels, is_unidentified)
    added = tuple((label,) for label in labels if label not in (fit.unidentified or ()))
    return (fit.ridges or ()) + added if added else fit.ridges


def _subjects(data: Rows, least: int) -> dict[Any, Rows]:
    check_data(data)
    if len(datasets := data.split(by="subject")) < least:
        raise ValueError(
            f"The data have {len(datasets)} subjects, and this needs {least} or more. Use dsirl.fit."
        )
    return datasets
