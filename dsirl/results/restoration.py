"""`restore`: attach a model and data to a loaded `Fit`, after checking that they are the fitted ones."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from dsirl.data import Rows
from dsirl.inference.estimates import Estimate, estimate_all, evaluate_at
from dsirl.models.base import BaseModel
from dsirl.optimize.options import Options
from dsirl.results.appraisal import Appraisal
from dsirl.results.estimate import Fit
from dsirl.results.fitting import pose

MAX_RESTORED_GAIN = 0.01  # in log-likelihood: well above the tolerance of a search


def restore(saved: Fit, model: BaseModel, data: Rows, **options: Any) -> Fit:
    """Give a loaded fit its model and data back, without a search. The options are for any later refits.

    Its intervals and identification are computed again, since other subjects or bounds would change them.

    Raises:
        ValueError: If they do not give the log-likelihood and the prior density that were saved, or if the
            estimates are not a maximum for them.
    """
    task, build_design = pose(model, data, Options(**options))
    model.validate_params(saved.params)
    record, space = saved._get_search_record(), task.objective.space
    log_prior, local_maxima = record["log_prior"], record["local_maxima"] or {}
    local_params = [
        dict(zip(local_maxima, row, strict=True)) for row in zip(*local_maxima.values(), strict=True)
    ]
    points = np.array([space.encode(params) for params in (saved.params, *local_params)])
    estimate = evaluate_at(task, points[0], saved.converged, points)

    _check_equal("log-likelihood", estimate.log_likelihood, saved.log_likelihood)
    if log_prior is not None:
        _check_equal("log prior density", estimate.prior.log_density, log_prior)
    # With the same prior, only a bound that has moved can leave the estimates short of a maximum.
    if saved.converged and (log_prior is None or saved.at_bounds):
        _check_maximum(estimate)
    at_bounds = tuple(itertools.compress(saved.labels, estimate.on_bound))
    return dataclasses.replace(
        saved, at_bounds=at_bounds, model=model, _build_design=build_design, _appraisal=Appraisal(estimate)
    )


def _check_equal(name: str, actual: float, saved: float) -> None:
    if not np.isclose(actual, saved, rtol=1e-9, atol=1e-6):
        raise ValueError(
            f"This model and these data give {name} {actual:.6f}, but the fit had {saved:.6f}. "
            "Pass the ones that were fitted, or fit again."
        )


def _check_maximum(estimate: Estimate) -> None:
    (optimized,) = estimate_all([dataclasses.replace(estimate.task, start=estimate.point)])
    if (gain := optimized.result.value - estimate.result.value) > MAX_RESTORED_GAIN:
        raise ValueError(
            f"With this model's priors and bounds, the saved estimates are {gain:.3g} below a maximum. "
            "Pass the model that was fitted, or fit again."
        )
