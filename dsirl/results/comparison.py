"""`compare`: which of several models accounts best for the same choices?"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from dsirl.arrays import check_count
from dsirl.data import Grouping, Rows
from dsirl.inference import validation
from dsirl.inference.intervals import largest_unit
from dsirl.models.base import BaseModel, check_data
from dsirl.optimize.options import Options
from dsirl.results.base import UNSAVED, Report, Result
from dsirl.results.estimate import Fit
from dsirl.results.fitting import check_models, fit_all
from dsirl.results.many import FitDict
from dsirl.results.progress import Shown, showing_progress

Table = Float[np.ndarray, "groups models"]
Criterion = Literal["held_out_loss", "bic", "aic"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Each array has a row for each subject, or one for all, and a column for each model.

    Attributes:
        names: The models'.
        subjects: The rows' labels; `None` if the data were pooled.
        parameters: Each model's number of free entries.
        choices: Each row's number of choices.
        log_likelihood: NaN where a fit did not converge.
        held_out_loss: Minus the mean log-probability of a choice, under a fit to the other folds.
        held_out_error: The standard error of each model's excess over the best in that loss, in all.
        folds: Each row's fold, for pooled data, so that other methods can be tried on the same.
        fits: By name, each model's `Fit`, or a dict of them by subject; `None` after loading.
    """

    names: list[Any]
    subjects: list[Any] | None
    parameters: np.ndarray
    choices: np.ndarray
    log_likelihood: Table
    held_out_loss: Table
    held_out_error: Float[np.ndarray, "models"]
    folds: np.ndarray | None
    fits: dict[Any, Any] | None = dataclasses.field(default=None, metadata=UNSAVED)

    @property
    def aic(self) -> Table:
        return 2 * self.parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> Table:
        return np.outer(np.log(self.choices), self.parameters) - 2 * self.log_likelihood

    def best(self, criterion: Criterion = "bic") -> Any:
        """The name of the model with the least of this, in all."""
        if criterion not in ("held_out_loss", "bic", "aic"):
            raise ValueError(f'criterion is {criterion!r}; choose "bic", "aic" or "held_out_loss".')
        totals = self._total(criterion)
        if np.isnan(totals).any():
            raise ValueError(
                f"Not every model has its {criterion}, so none is best. Print the comparison for why."
            )
        return self.names[totals.argmin()]

    def _total(self, criterion: str) -> Float[np.ndarray, "models"]:
        """Over the subjects for whom every model has it, so that the totals are of the same choices."""
        table = getattr(self, criterion)
        kept = ~np.isnan(table).any(axis=1)
        kept = kept if kept.any() else ~kept
        if criterion == "held_out_loss":
            return np.average(table[kept], axis=0, weights=self.choices[kept])
        return table[kept].sum(axis=0)

    def _columns(self) -> dict[str, Any]:
        groups, models = self.log_likelihood.shape
        columns = {
            "model": self.names * groups,
            "parameters": np.tile(self.parameters, groups),
            "choices": np.repeat(self.choices, models),
            **{
                name: getattr(self, name).ravel()
                for name in ("log_likelihood", "aic", "bic", "held_out_loss")
            },
            "converged": ~np.isnan(self.log_likelihood).ravel(),
        }
        if self.subjects is None:
            return columns | {"held_out_error": self.held_out_error}
        return {"subject": [label for label in self.subjects for _ in self.names]} | columns

    def _report(self) -> Report:
        formats = {"log_likelihood": ".2f", "aic": ".2f", "bic": ".2f", "held_out_loss": ".5f"}
        numbers = [(self._total(name), style) for name, style in formats.items()] + [
            (self.held_out_error, ".5f")
        ]
        columns = ["model", ">parameters", ">log-likelihood", ">AIC", ">BIC", ">held-out loss", ">±"]
        is_whole = ~np.isnan(self.bic).any(axis=1)
        if self.subjects is not None:
            numbers.append((np.bincount(self.bic[is_whole].argmin(axis=1), minlength=len(self.names)), "d"))
            columns.append(">best by BIC for")
        rows = [
            [
                self.names[it],
                self.parameters[it],
                *("" if np.isnan(own[it]) else format(own[it], style) for own, style in numbers),
            ]
            for it in np.argsort(self._total("bic"), kind="stable")
        ]
        notes = [
            "Lower AIC, BIC and loss are better. ± is the standard error of a loss's excess over the best."
        ]
        for name, failed, unheld in zip(
            self.names, np.isnan(self.bic).T, np.isnan(self.held_out_loss).T, strict=True
        ):
            whom = "" if self.subjects is None else " for {:,} subjects, who are left out of those totals"
            if failed.any():
                notes.append(f"NOT CONVERGED: {name}{whom.format(failed.sum())}.")
            elif unheld.any() and not np.isnan(self.held_out_loss).all():
                notes.append(
                    f"No held-out loss for {name}{whom.format(unheld.sum())}: a fold could not be fitted."
                )
        each = "" if self.subjects is None else f", fitted to each of {len(self.subjects):,} subjects"
        models = f"{len(self.names)} model{'s' * (len(self.names) > 1)}"
        return Report(f"{models} of {self.choices.sum():,} choices{each}", columns, rows, notes)


def compare(
    models: Mapping[Any, BaseModel],
    data: Rows,
    *,
    by: Literal["subject"] | None = None,
    folds: int | None = 5,
    split: Grouping | None = None,
    seed: int = 0,
    progress: Shown = None,
    **options: Any,
) -> Comparison:
    """Fit each model to the same data, and on the same folds.

    Args:
        models: Each a `Model` or a `Heuristic`, by name.
        data: The choices.
        by: "subject" fits each subject alone; by default they are pooled.
        folds: For the held-out loss; `None` skips it.
        split: What a fold keeps whole: "subject", "episode" or "row". By default, the largest of those
            that a fit's data have several of.
        seed: For the folds and the searches.
        progress: As for `fit`, whose other options it takes too.
    """
    check_models(models)
    check_data(data)
    if by not in (None, "subject") or (by and split == by):
        raise ValueError('Pass by=None to pool the data, or by="subject" with a split of "episode" or "row".')
    settings = Options(seed=seed, **options)
    datasets = {None: data} if by is None else data.split(by=by)
    units = [split or largest_unit(own) for own in datasets.values()]
    count = 1 if folds is None else check_count("folds", folds, least=2)
    dealt = [
        validation.deal(own, unit, count, seed) for own, unit in zip(datasets.values(), units, strict=True)
    ]

    fits, losses = {}, []
    with showing_progress(progress, "Comparing") as watch:
        for name, model in models.items():
            fits[name] = fit_all(model, list(datasets.values()), settings, watch)
            if not any(map(_has_estimate, fits[name])):
                raise ValueError(f"The model {name!r} could not be fitted. {fits[name][0].message}")
            losses.append(_losses(fits[name], dealt, watch))

    # Subjects are the independent units wherever each has its own fit.
    groups = (
        data.groups(units[0])[1] if by is None else np.repeat(np.arange(len(dealt)), list(map(len, dealt)))
    )
    return Comparison(
        names=list(models),
        subjects=None if by is None else list(datasets),
        parameters=np.array([len(model.labels) for model in models.values()]),
        choices=np.array([len(own) for own in datasets.values()]),
        log_likelihood=np.transpose(
            [[it.log_likelihood if it.converged else np.nan for it in own] for own in fits.values()]
        ),
        held_out_loss=np.transpose([[rows.mean() for rows in own] for own in losses]),
        held_out_error=validation.excess_errors(np.array([np.concatenate(own) for own in losses]), groups),
        folds=dealt[0] if by is None and folds else None,
        fits={
            name: own[0] if by is None else FitDict(zip(datasets, own, strict=True))
            for name, own in fits.items()
        },
    )


def _has_estimate(fit: Fit) -> bool:
    return not np.isnan(fit.log_likelihood)


def _losses(fits: list[Fit], dealt: list[np.ndarray], watch: Any) -> list[Float[np.ndarray, "rows"]]:
    done = [number for number, fit in enumerate(fits) if fit.converged]
    found = validation.held_out([fits[it]._estimate().task for it in done], [dealt[it] for it in done], watch)
    by_number = dict(zip(done, found, strict=True))
    return [-by_number.get(number, np.full(len(folds), np.nan)) for number, folds in enumerate(dealt)]
