"""Figures of fits, posteriors and learned rewards."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dsirl.data import Preferences
from dsirl.inference.identification import CUTOFF
from dsirl.plot.canvas import new_figure, with_legend
from dsirl.results import Fit, Fits, LearnedReward, Population, Posterior
from dsirl.writing import printable

# From Okabe and Ito's palette. Shapes repeat what the colours say.
SURE, LOOSE = "#0072B2", "#D55E00"
MAX_PANELS, PANELS_A_ROW = 24, 4


def estimates_figure(result: Fit | Fits | Population) -> Figure:
    """Estimates and 95% intervals, a panel for each entry. Many subjects are drawn in the order of theirs."""
    table = result.to_frame().query("converged")
    if table.empty:
        raise ValueError("Nothing converged, so there are no estimates to draw. Print the result for why.")
    by_entry = dict(list(table.groupby("parameter", sort=False)))
    is_one = isinstance(result, Fit)
    figure, panels = _panels(list(by_entry), height=1.2 if is_one else 3.0)
    for axes, rows in zip(panels, by_entry.values(), strict=True):
        rows = rows.sort_values("estimate").assign(rank=np.arange(len(rows)) + 1)
        numbers = rows[["low", "estimate", "high"]].to_numpy()
        least, most = np.sort(numbers[np.isfinite(numbers)])[[0, -1]]
        margin = 0.1 * (most - least) or 1
        axes.set_xlim(least - margin, most + margin)
        size = float(np.clip(60 / np.sqrt(len(rows)), 3, 12)) / 2
        for is_loose, own in rows.groupby(rows["identified"].ne(True)):
            colour, name = (LOOSE, "not identified") if is_loose else (SURE, "estimate, with 95% interval")
            # An interval with no end runs off the panel.
            ends = own[["low", "high"]].clip(*axes.get_xlim()).to_numpy().T
            axes.hlines(own["rank"], *ends, color=colour, linewidth=size / 3, alpha=min(1, size / 6))
            axes.plot(
                own["estimate"], own["rank"], "x" if is_loose else "o", color=colour, ms=size, label=name
            )
        if is_one:
            axes.set_yticks([])
        else:
            axes.set_ylabel("rank")
    return with_legend(figure, columns=2)


def profile_figure(fit: Fit) -> Figure:
    """How the log-likelihood falls as each entry moves and the others follow."""
    _check_panels(fit.labels)
    curves = fit.profile().groupby("parameter", sort=False)
    figure, panels = _panels(fit.labels, height=2.6)
    for axes, (_, curve) in zip(panels, curves, strict=True):
        axes.plot(curve["value"], curve["drop"], ".-", color=SURE, label="profile")
        axes.axhline(CUTOFF, color="grey", linestyle="--", label="95% level, for independent choices")
        axes.set(ylim=(3 * CUTOFF, -0.3), ylabel="drop in log-likelihood")
    return with_legend(figure, columns=2)


def posterior_figure(posterior: Posterior, *, group: Any = None) -> Figure:
    """Each entry's marginal posterior; with groups, that of the one named."""
    if posterior.groups is not None and group not in posterior.groups:
        raise ValueError(
            f"There is a posterior for each group. Pass one, such as group={posterior.groups[0]!r}."
        )
    figure, panels = _panels(posterior.labels, height=2.6)
    for axes, (values, chances) in zip(panels, posterior.marginals().values(), strict=True):
        chances = chances if posterior.groups is None else chances[posterior.groups.index(group)]
        if len(values) > 120:
            axes.hist(values, 60, weights=chances, color=SURE)
        else:
            axes.bar(values, chances, 0.8 * np.diff(values).min() if len(values) > 1 else 0.8, color=SURE)
        axes.set_ylabel("probability")
    return figure


def steps_figure(learned: LearnedReward, pairs: Preferences, number: int) -> Figure:
    """The reward and the weight of each step of one pair's segments."""
    if not 0 <= number < len(pairs):
        raise ValueError(f"number is {number}; pass a pair's, from 0 to {len(pairs) - 1}.")
    pair = pairs.select(np.array([number]))
    figure = new_figure(8, 4.2)
    panels = figure.subplots(2, 2, sharex=True, sharey="row")
    for row, name, found in zip(panels, ("reward", "weight"), learned.steps(pair), strict=True):
        row[0].set_ylabel(name)
        for axes, values, length in zip(row, found[0], pair.lengths[0], strict=True):
            axes.bar(np.arange(length), values[:length], color=SURE)
            axes.locator_params("x", integer=True)
            axes.spines[["top", "right"]].set_visible(False)
    chance = learned.predict(pair)[0]
    for side, own in enumerate((1 - chance, chance)):
        panels[0, side].set_title(f"Segment {side}: preferred with probability {own:.2f}", fontsize="medium")
        panels[1, side].set_xlabel("step")
    return figure


def _check_panels(labels: Sequence[str]) -> None:
    if len(labels) > MAX_PANELS:
        raise ValueError(f"There are {len(labels)} entries, and room for {MAX_PANELS}. Plot from to_frame().")


def _panels(labels: Sequence[str], *, height: float) -> tuple[Figure, list[Axes]]:
    _check_panels(labels)
    rows = -(-len(labels) // PANELS_A_ROW)
    columns = -(-len(labels) // rows)
    figure = new_figure(max(3.0 * columns, 5), height * rows + 0.4)
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(len(labels))]
    for axes, label in zip(panels, labels, strict=True):
        axes.set_xlabel(printable(label), parse_math=False)
        axes.locator_params("x", nbins=4)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels
