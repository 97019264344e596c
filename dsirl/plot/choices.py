"""Figures of what was chosen, beside what a fit predicts."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dsirl.data import Demonstrations, Preferences
from dsirl.data.vocabulary import named
from dsirl.plot.canvas import new_figure, with_legend
from dsirl.plot.results import LOOSE, SURE
from dsirl.results import Fit
from dsirl.writing import printable

# A situation gets a point of its own if it was met this often. The rest are pooled by their prediction.
ENOUGH_CHOICES, POOLS = 20, 20
MAX_STATES, MAX_ACTIONS, MAX_TICKS, MAX_LETTERS = 100, 6, 50, 24


def choices_figure(fit: Fit, data: Demonstrations | Preferences) -> Figure:
    """How often each action or segment was chosen, against how often the fit says it would be."""
    if not isinstance(data, Demonstrations | Preferences):
        raise ValueError(f"This figure is of Demonstrations or of Preferences, not {type(data).__name__}.")
    predicted = fit.predict(data)
    if isinstance(data, Preferences):
        table = pd.DataFrame({"predicted": predicted[:, 1], "observed": data.labels})
        points, label = table.groupby(_pools(predicted[:, 1])), "segment 1 of like pairs (area: pairs)"
    else:
        alike = pd.DataFrame(predicted).assign(state=data.states)
        situations = alike.groupby(list(alike.columns), sort=False).ngroup().to_numpy()
        is_rare = np.bincount(situations)[situations] < ENOUGH_CHOICES
        rows, actions = np.nonzero(predicted)
        chances = predicted[rows, actions]
        table = pd.DataFrame({"predicted": chances, "observed": data.actions[rows] == actions})
        points = table.groupby([actions, np.where(is_rare[rows], -1 - _pools(chances), situations[rows])])
        label = "an action in a situation (area: choices)"
    means, sizes = points.mean(), points.size()

    figure = new_figure(4.6, 4.8)
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color="grey", linestyle="--", label="a perfect fit")
    area = 4 + 120 * sizes / sizes.max()
    style = {"color": SURE, "alpha": 0.5, "linewidths": 0, "rasterized": len(sizes) > 2000}
    axes.scatter(means["predicted"], means["observed"], area, label=label, **style)  # type: ignore[arg-type]
    axes.set(xlabel="predicted probability", ylabel="observed share", xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
    return with_legend(figure, columns=1)


def _pools(chances: np.ndarray) -> np.ndarray:
    return np.minimum(chances * POOLS, POOLS - 1).astype(int)


def states_figure(fit: Fit, data: Demonstrations) -> Figure:
    """The observed and the fitted share of the 6 commonest actions, in the 100 commonest states, by name."""
    if not isinstance(data, Demonstrations):
        raise ValueError(f"This figure is of Demonstrations, not {type(data).__name__}.")
    states, actions = _commonest(data.states, MAX_STATES), _commonest(data.actions, MAX_ACTIONS)
    predicted, observed = (
        pd.DataFrame(it).groupby(data.states).mean().loc[states].to_numpy().T
        for it in (fit.predict(data)[:, actions], data.actions[:, None] == actions)
    )
    visits, places = np.bincount(data.states)[states], np.arange(len(states))

    figure = new_figure(np.clip(0.5 * len(states), 5.5, 9), 1.3 * len(actions) + 1.4)
    panels = figure.subplots(len(actions), sharex=True, squeeze=False)[:, 0]
    for axes, name, seen, fitted in zip(
        panels, _labels(actions, data.action_names), observed, predicted, strict=True
    ):
        area = 6 + 50 * visits / visits.max()
        axes.scatter(
            places, seen, area, color=SURE, alpha=0.6, linewidths=0, label="observed share (area: choices)"
        )
        width = np.clip(450 / len(states), 5, 18)
        axes.plot(places, fitted, "_", color=LOOSE, markersize=width, markeredgewidth=1.5, label="fitted")
        axes.set_title(name, loc="left", fontsize="medium", parse_math=False)
        top = max(seen.max(), fitted.max())
        axes.set(xlim=(-0.7, len(states) - 0.3), ylim=(-0.08 * top, 1.1 * top))
        axes.spines[["top", "right"]].set_visible(False)
    ticks = places[:: -(-len(states) // MAX_TICKS)]
    labels = _labels(states[ticks], data.state_names)
    panels[-1].set_xticks(
        ticks, labels, rotation=90 * (sum(map(len, labels)) > 45), fontsize="small", parse_math=False
    )
    panels[-1].set_xlabel("state")
    return with_legend(figure, columns=2)


def _commonest(numbers: np.ndarray, most: int) -> np.ndarray:
    return np.sort(pd.Series(numbers).value_counts().index[:most])


def _labels(numbers: np.ndarray, names: Any) -> list[str]:
    texts = map(printable, named(numbers, names))
    return [text if len(text) <= MAX_LETTERS else text[: MAX_LETTERS - 1] + "…" for text in texts]
