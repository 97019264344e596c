"""What a study gives, and the look that the figures share."""

from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from dsirl.plot import new_figure

# From Okabe and Ito's palette. Shapes repeat what the colours say.
MARKS: list[dict[str, Any]] = [
    {"color": "#0072B2", "marker": "o"},
    {"color": "#D55E00", "marker": "s"},
    {"color": "#009E73", "marker": "^"},
    {"color": "#CC79A7", "marker": "D"},
]


class Findings(NamedTuple):
    table: pd.DataFrame
    figure: Figure


def panels(
    title: str, rows: int, columns: int, size: tuple[float, float], **sharing: Any
) -> tuple[Figure, Any]:
    """A figure, and a flat array of its axes, each of this size in inches."""
    figure = new_figure(size[0] * columns, size[1] * rows + 0.8)
    figure.suptitle(title, weight="bold")
    every = figure.subplots(rows, columns, squeeze=False, **sharing).ravel()
    for axes in every:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, every
