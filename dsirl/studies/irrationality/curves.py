"""Log loss against a bias's parameter."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from dsirl.studies.irrationality.setup import KINDS


def draw_curve(axes: Axes, kind: str, rows: pd.DataFrame, **style: Any) -> None:
    """The values are set at even steps, as they span orders of magnitude on both sides of 0."""
    values = KINDS[kind].values
    places = rows["value"].map(values.index)
    axes.errorbar(places, rows["log_loss"], rows["log_loss_error"], capsize=2, markersize=4, **style)
    axes.set_xticks(range(len(values)), [f"{value:g}" for value in values], fontsize="small")


def mark_value(axes: Axes, kind: str, value: float | None, label: str) -> None:
    if value is not None:
        axes.axvline(KINDS[kind].values.index(value), color="0.4", linestyle="--", linewidth=1, label=label)


def draw_level(axes: Axes, row: pd.Series, **style: Any) -> None:
    loss, error = row["log_loss"], row["log_loss_error"]
    axes.axhline(loss, **style)
    axes.axhspan(loss - error, loss + error, color=style["color"], alpha=0.15, linewidth=0)
