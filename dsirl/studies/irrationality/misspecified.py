"""Figure 6a: the right model against always assuming Boltzmann. The excess is over the right model."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dsirl.plot import with_legend
from dsirl.studies.findings import MARKS, Findings, panels
from dsirl.studies.irrationality.approximate import STEPS_DRAWN
from dsirl.studies.irrationality.observer import behaviours, boltzmann, log_losses, summary
from dsirl.studies.irrationality.setup import ASSUMED_BETA, KINDS, World, car_world, random_world

# The car's features are all losses, for which Hyperbolic is undefined.
DRIVERS = [name for name in KINDS if name != "Hyperbolic"]
QUICK_DRIVERS = ["Myopic horizon"]


def compare(world: World, names: list[str], place: str) -> list[dict]:
    assumed, rows = boltzmann(world), []
    for name in names:
        (human,) = behaviours(world, name, [KINDS[name].typical])
        right, wrong = (log_losses(world, human, model) for model in (human, assumed))
        labels = {"world": place, "human": name, "value": KINDS[name].typical}
        labels["prior_loss"] = np.log(len(world.rewards))
        rows += summary(right, right, **labels, model="right") + summary(
            wrong, right, **labels, model="Boltzmann"
        )
    return rows


def run(quick: bool, seed: int) -> Findings:
    rows = [row for name in KINDS for row in compare(random_world(name, quick, seed), [name], "random MDPs")]
    rows += compare(car_world(quick, seed), QUICK_DRIVERS if quick else DRIVERS, "merging car")
    table = pd.DataFrame(rows)
    return Findings(table, _draw(table[table["steps"] == STEPS_DRAWN]))


def _draw(table: pd.DataFrame) -> Figure:
    title = f"The right model against Boltzmann, after {STEPS_DRAWN} steps (± standard error)"
    figure, every = panels(title, 1, 2, (5, 3.8), sharey=True)
    labels = {
        "right": "the observer knows the bias",
        "Boltzmann": f"it assumes Boltzmann, β = {ASSUMED_BETA}",
    }
    for axes, (place, own) in zip(every, table.groupby("world", sort=False), strict=True):
        for marks, (model, rows) in zip(MARKS, own.groupby("model", sort=False), strict=False):
            places = rows["human"].map(list(KINDS).index)
            axes.errorbar(
                rows["log_loss"],
                places,
                xerr=rows["log_loss_error"],
                ls="",
                capsize=3,
                label=labels[model],
                **marks,
            )
        axes.set(title=place, xlabel="log loss (lower is better)", xlim=(0, None))
        axes.axvline(own["prior_loss"].iloc[0], color="0.4", linestyle="--", linewidth=1, label="the prior")
        axes.grid(axis="y", color="0.92")
    ticks = [f"{name}, {kind.symbol} = {kind.typical:g}" for name, kind in KINDS.items()]
    every[0].set_yticks(np.arange(len(KINDS)), ticks)
    every[0].invert_yaxis()
    return with_legend(figure)
