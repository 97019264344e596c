"""`fit` and `fit_many`: check the input, share out the work, and hand back `Fit`s."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from dsirl._utils.progress import ProgressCallback
from dsirl.data import Rows
from dsirl.inference.estimates import FitTask, estimate_all
from dsirl.models.base import BaseModel, check_model
from dsirl.models.design import pad_to_buckets
from dsirl.models.design_builder import DesignBuilder
from dsirl.optimize.options import Method, Options
from dsirl.results.estimate import Fit
from dsirl.results.many import FitDict, FitList
from dsirl.results.progress import Shown, showing_progress


def fit(
    model: BaseModel,
    data: Rows,
    *,
    method: Method = "auto",
    seed: int = 0,
    algorithm: str | Callable[..., Any] = Options.algorithm,
    population: int | None = None,
    generations: int = Options.generations,
    optimizer: Any = None,
    checkpoint: str | os.PathLike | None = None,
    progress: Shown = None,
) -> Fit:
    """Find the parameters under which the data are most likely, or with priors the mode, in float64.

    Args:
        model: A `Model` or a `Heuristic`.
        data: The choices.
        method: "auto" optimizes from the best points of a design, and adds evolution where those leave doubt.
            "evolution" is evolution alone. "gradient" is one local optimization from each `Param`'s start.
        seed: The same seed gives the same fit.
        algorithm: The name or class of an evosax algorithm, such as "CMA_ES".
        population: Its number of members; by default 32 for up to 4 parameters, and otherwise 64.
        generations: The most that it may run.
        optimizer: An optax optimizer for local optimization. By default Fisher scoring, or L-BFGS where there
            are more than 64 parameters.
        checkpoint: A directory in which to keep the progress. After a kill, the same call resumes from there.
        progress: Whether a long fit shows progress; by default, in a terminal or a notebook. Or a
            function, to call now and then with the best log-likelihood so far.

    Raises:
        ValueError: For bad input, or if no parameters have a plan.
    """
    options = Options(method, seed, algorithm, population, generations, optimizer, checkpoint)
    with showing_progress(progress) as watch:
        (result,) = fit_all(model, [data], options, watch)
    if np.isnan(result.log_likelihood):
        raise ValueError(result.message)
    return result


@overload
def fit_many(model: BaseModel, datasets: Mapping[Any, Rows], **options: Any) -> FitDict: ...
@overload
def fit_many(model: BaseModel, datasets: Iterable[Rows], **options: Any) -> FitList: ...
def fit_many(model: BaseModel, datasets: Any, *, progress: Shown = None, **options: Any) -> Any:
    """Fit one model to each of several data sets, such as `data.split(by="subject")`.

    It takes the options of `fit`, and gives a dict for a mapping and otherwise a list. A data set that
    cannot be fitted gets a `Fit` with NaN estimates whose `message` says why, and stops none of the others.
    """
    if isinstance(datasets, Rows):
        raise ValueError('fit_many takes several data sets. Pass data.split(by="subject"), or call fit.')
    listed = list(datasets.values() if isinstance(datasets, Mapping) else datasets)
    if not listed:
        raise ValueError("datasets is empty; pass at least one Demonstrations.")
    with showing_progress(progress) as watch:
        fits = fit_all(model, listed, Options(**options), watch)
    return FitDict(zip(datasets, fits, strict=True)) if isinstance(datasets, Mapping) else FitList(fits)


def fit_all(
    model: BaseModel, datasets: Sequence[Rows], options: Options, watch: ProgressCallback
) -> list[Fit]:
    check_model(model)
    objective, build_design = model.prepare(datasets)
    fits, designs = {}, {}
    for number, data in enumerate(datasets):
        try:
            designs[number] = build_design(data)
        except ValueError as error:
            fits[number] = Fit.failed(model, str(error), len(data))
    problems = [FitTask(objective, design, options) for design in pad_to_buckets(list(designs.values()))]
    for number, estimate in zip(designs, estimate_all(problems, watch), strict=True):
        fits[number] = Fit.found(model, build_design, estimate)
    return [fits[number] for number in range(len(datasets))]


def pose(
    model: BaseModel, data: Rows, options: Options, *, noisy: bool = True
) -> tuple[FitTask, DesignBuilder]:
    check_model(model)
    objective, build_design = model.prepare([data], noisy=noisy)
    return FitTask(objective, pad_to_buckets([build_design(data)])[0], options), build_design


def check_models(models: Any) -> None:
    if not isinstance(models, Mapping) or not models:
        raise ValueError(
            "models must be a dict of models by name, like {'naive': naive, 'rational': rational}."
        )
    for model in models.values():
        check_model(model)
