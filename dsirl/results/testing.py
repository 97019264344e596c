"""`dual_system_test`: do the choices need a second system?"""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from dsirl.arrays import check_count
from dsirl.data import Rows
from dsirl.inference import calibration
from dsirl.inference.estimates import estimate_all
from dsirl.models.base import BaseModel
from dsirl.optimize.options import Options
from dsirl.results.base import Report, Result
from dsirl.results.estimate import Fit
from dsirl.results.fitting import pose
from dsirl.results.progress import Shown, showing_progress


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RatioTest(Result):
    """A likelihood ratio, and how often the simpler model's own data give one as large.

    Attributes:
        p_value: (1 + the draws that did) / (1 + all draws).
        statistic: Twice the dual-system model's gain in log-likelihood.
        null_statistics: The same for each draw. NaN if its search failed, which counts as large.
        rational, dual: The two fits to the real data.
    """

    p_value: float
    statistic: float
    null_statistics: Float[np.ndarray, "draws"]
    rational: Fit
    dual: Fit

    @property
    def as_large(self) -> int:
        """How many draws gave a ratio as large."""
        return round(self.p_value * (len(self.null_statistics) + 1)) - 1

    def _columns(self) -> dict[str, Any]:
        return {
            "p_value": [self.p_value],
            "statistic": [self.statistic],
            "draws": [len(self.null_statistics)],
            "rational_log_likelihood": [self.rational.log_likelihood],
            "dual_log_likelihood": [self.dual.log_likelihood],
        }

    def _report(self) -> Report:
        draws, failed = len(self.null_statistics), np.isnan(self.null_statistics).sum()
        fits = {"rational": self.rational, "dual-system": self.dual}
        notes = [
            f"The likelihood ratio is {self.statistic:.3f}. Of {draws:,} data sets drawn from the "
            f"rational fit, {self.as_large:,} gave one as large.",
            "A small p says that this rational model is wrong, not that the other is right.",
        ]
        notes += [f"{failed:,} of those count as large only because their searches failed."] * bool(failed)
        rows = [[name, len(fit.labels), f"{fit.log_likelihood:.3f}"] for name, fit in fits.items()]
        return Report(
            f"Dual-system test: p = {self.p_value:.3g}",
            ["model", ">parameters", ">log-likelihood"],
            rows,
            notes,
        )


def dual_system_test(
    rational_model: BaseModel,
    dual_model: BaseModel,
    data: Rows,
    *,
    draws: int = 199,
    seed: int = 0,
    progress: Shown = None,
    **options: Any,
) -> RatioTest:
    """Test the first model against the second, by a likelihood ratio with a parametric bootstrap.

    Each draw comes from the first model's fit, keeps the data's design, and gets the same two searches as
    the data. Any two models will do, nested or not. The least p-value is 1 / (draws + 1). The options are
    those of `fit`.
    """
    check_count("draws", draws)
    models = {"rational_model": rational_model, "dual_model": dual_model}
    problems, readers = zip(
        *(pose(it, data, Options(seed=seed, **options)) for it in models.values()), strict=True
    )
    with showing_progress(progress, "Testing") as watch:
        estimates = estimate_all(problems, watch)
        fits = list(map(Fit.found, models.values(), readers, estimates))
        for name, fit in zip(models, fits, strict=True):
            if not fit.converged:
                raise ValueError(f"The fit of {name} has not converged, so there is no ratio. {fit.message}")
        drawn = calibration.null_ratios(estimates, readers, draws, seed, watch)
    statistic = calibration.ratio(*estimates)
    return RatioTest(calibration.p_value(statistic, drawn), statistic, drawn, *fits)
