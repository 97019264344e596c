"""Figure 3: how much each bias reveals to an observer who knows it. The excess is over a rational human."""

import pandas as pd
from matplotlib.figure import Figure

from dsirl.plot import with_legend
from dsirl.studies.findings import MARKS, Findings, panels
from dsirl.studies.irrationality.curves import draw_curve, mark_value
from dsirl.studies.irrationality.observer import behaviours, log_losses, rational, summary
from dsirl.studies.irrationality.setup import KINDS, random_world


def run(quick: bool, seed: int) -> Findings:
    rows = []
    for name, kind in KINDS.items():
        world = random_world(name, quick, seed)
        baseline = log_losses(world, *[rational(world)] * 2)
        for value, human in zip(kind.values, behaviours(world, name, kind.values), strict=True):
            rows += summary(log_losses(world, human, human), baseline, human=name, value=value)
    table = pd.DataFrame(rows)
    return Findings(table, _draw(table))


def _draw(table: pd.DataFrame) -> Figure:
    figure, every = panels("What each bias reveals, if it is known (± standard error)", 2, 4, (3.1, 2.9))
    for axes, (name, own) in zip(every, table.groupby("human", sort=False), strict=True):
        for marks, (steps, rows) in zip(MARKS, own.groupby("steps"), strict=False):
            draw_curve(axes, name, rows, label=f"{steps} steps", **marks)
            level = (rows["log_loss"] - rows["excess"]).iloc[rows["environments"].argmax()]
            axes.axhline(level, color=marks["color"], linestyle=":", linewidth=1.2)
        mark_value(axes, name, KINDS[name].most_rational, "the value nearest to rational")
        axes.set(title=name + " (gains only)" * (name == "Hyperbolic"), xlabel=KINDS[name].symbol)
    every[0].plot([], [], ":", color="black", label="a rational human, at each length")
    for axes in every[::4]:
        axes.set_ylabel("log loss (lower is better)")
    return with_legend(figure, 5)
