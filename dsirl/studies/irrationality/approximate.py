"""An observer whose model is near the truth, against one that assumes Boltzmann.

The near one allows for slips, so the excess is over a Boltzmann model that allows for them too. The plain
Boltzmann model has rows of its own.
"""

import pandas as pd
from matplotlib.axes import Axes

from dsirl.studies.findings import MARKS
from dsirl.studies.irrationality.curves import draw_curve, draw_level
from dsirl.studies.irrationality.observer import LAPSE, behaviours, boltzmann, lapsing, log_losses, summary
from dsirl.studies.irrationality.setup import ASSUMED_BETA, KINDS, random_world

STEPS_DRAWN = 30
PLAIN, LAPSING = f"Boltzmann, β = {ASSUMED_BETA}", f"Boltzmann, β = {ASSUMED_BETA}, with {LAPSE:.0%} slips"


def measure(name: str, assumed: str, quick: bool, seed: int) -> pd.DataFrame:
    """For the typical human of one kind, and each value of the kind that the observer assumes."""
    world, values = random_world(name, quick, seed), KINDS[assumed].values
    found = {kind: behaviours(world, kind, KINDS[kind].values) for kind in {name, assumed}}
    human = found[name][KINDS[name].values.index(KINDS[name].typical)]
    usual = boltzmann(world)
    baseline = log_losses(world, human, lapsing(usual))
    rows = summary(log_losses(world, human, usual), baseline, human=name, model=PLAIN, value=ASSUMED_BETA)
    rows += summary(baseline, baseline, human=name, model=LAPSING, value=ASSUMED_BETA)
    for value, model in zip(values, found[assumed], strict=True):
        rows += summary(
            log_losses(world, human, lapsing(model)), baseline, human=name, model=assumed, value=value
        )
    return pd.DataFrame(rows)


def draw(axes: Axes, table: pd.DataFrame, assumed: str, label: str) -> None:
    models = dict(list(table[table["steps"] == STEPS_DRAWN].groupby("model")))
    draw_curve(axes, assumed, models[assumed], label=f"{label}, with {LAPSE:.0%} slips", **MARKS[0])
    draw_level(axes, models[PLAIN].iloc[0], color=MARKS[1]["color"], label=PLAIN)
    draw_level(axes, models[LAPSING].iloc[0], color=MARKS[2]["color"], linestyle="-.", label=LAPSING)
    axes.set(
        xlabel=f"the {KINDS[assumed].symbol} assumed", ylabel="log loss (lower is better)", ylim=(0, None)
    )
