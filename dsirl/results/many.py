"""The fits of one model to many data sets: a dict or a list, which also works as one result."""

from typing import Any, Self

import numpy as np

from dsirl.data import Grouping
from dsirl.inference.identification import MAX_PROFILED_PARAMS
from dsirl.inference.intervals import check_level
from dsirl.results.appraisal import identify_all, profile_all
from dsirl.results.base import Report, Result
from dsirl.results.estimate import LEVEL, Fit


class Fits(Result):
    """`to_frame`, `save` and `intervals` work out what they need for all the fits together."""

    def _labelled(self) -> dict[Any, Fit]:
        raise NotImplementedError

    def intervals(self, level: float = LEVEL, *, by: Grouping | None = None) -> dict[Any, Any]:
        """Each fit's profile intervals, by label or number; `None` for one that has none."""
        check_level(level)
        fits = self._labelled()
        profile_all([fit._appraisal for fit in fits.values()], level, by)
        return {
            label: fit.intervals(level, by=by) if (level, by) in fit._appraisal.profiles else None
            for label, fit in fits.items()
        }

    def _appraise(self) -> None:
        fits = self._labelled().values()
        identify_all([fit._appraisal for fit in fits])
        profile_all([fit._appraisal for fit in fits if len(fit.labels) <= MAX_PROFILED_PARAMS], LEVEL)

    def _columns(self) -> list[dict[str, Any]]:
        self._appraise()
        return [
            {"label": label, **dict(zip(columns, row, strict=True))}
            | {"log_likelihood": fit.log_likelihood, "choices": fit.choices}
            for label, fit in self._labelled().items()
            for columns in [fit._columns()]
            for row in zip(*columns.values(), strict=True)
        ]

    def _report(self) -> Report:
        labelled = self._labelled()
        done = [fit for fit in labelled.values() if fit.converged]
        head = f"{len(labelled):,} fits, of which {len(done):,} converged"
        notes = [
            f"NOT CONVERGED, {label}: {fit.message}" for label, fit in labelled.items() if not fit.converged
        ]
        notes = notes[:3] + [f"And {len(notes) - 3:,} more."] * (len(notes) > 3)
        if not done:
            return Report(head, notes=notes)

        identify_all([fit._appraisal for fit in done])
        values = np.array([np.concatenate([np.ravel(it) for it in fit.params.values()]) for fit in done])
        loose = [fit.labels if fit.unidentified is None else fit.unidentified for fit in done]
        rows = []
        for label, column in zip(done[0].labels, values.T, strict=True):
            known = column[[label not in it for it in loose]]
            quartiles = (
                [f"{it:.4g}" for it in np.quantile(known, [0.25, 0.5, 0.75])] if len(known) else [""] * 3
            )
            rows.append([label, len(known), *quartiles, sum(label in fit.at_bounds for fit in done)])
        head += f": log-likelihood {sum(fit.log_likelihood for fit in done):.3f}"
        head += f" on {sum(fit.choices for fit in done):,} choices"
        columns = ["parameter", ">identified in", ">25%", ">median", ">75%", ">on a bound in"]
        return Report(
            head, columns, rows, ["The quartiles are of the fits that identify the parameter.", *notes]
        )

    @classmethod
    def _from_state(cls, state: Any) -> Self:
        return cls(state)  # type: ignore[call-arg]


class FitDict(Fits, dict):
    def _labelled(self) -> dict[Any, Fit]:
        return self

    def _state(self) -> dict[Any, Fit]:
        self._appraise()
        return dict(self)


class FitList(Fits, list):
    def _labelled(self) -> dict[Any, Fit]:
        return dict(enumerate(self))

    def _state(self) -> list[Fit]:
        self._appraise()
        return list(self)
