"""Figure 2: what each model concludes of each dieter, over replicated data sets."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import dsirl
from dsirl.plot import with_legend
from dsirl.studies.dual_system.dieters import DIETERS, GRID, MODELS, watch
from dsirl.studies.findings import MARKS, Findings, panels

REPLICATES, QUICK_REPLICATES = 16, 2
NAMES = {"d1": "donut,\nsystem 1", "k1": "kale,\nsystem 1", "d2": "donut,\nsystem 2", "k2": "kale,\nsystem 2"}


def replicated(replicates: int, seed: int) -> dict[tuple[str, int], dsirl.Demonstrations]:
    return {
        (dieter, number): watch(dieter, seed * replicates + number)
        for dieter in DIETERS
        for number in range(replicates)
    }


def fit_all(datasets: dict[tuple[str, int], dsirl.Demonstrations], seed: int) -> dict[str, Any]:
    return {name: dsirl.fit_many(model, datasets, seed=seed) for name, model in MODELS.items()}


def run(quick: bool, seed: int) -> Findings:
    rows = [
        {"model": model, "dieter": dieter, "replicate": number, "parameter": name}
        | {"estimate": estimate if fit.converged else np.nan, "log_likelihood": fit.log_likelihood}
        | {"identified": fit.unidentified is not None and name not in fit.unidentified}
        for model, fits in fit_all(replicated(QUICK_REPLICATES if quick else REPLICATES, seed), seed).items()
        for (dieter, number), fit in fits.items()
        for name, estimate in fit.params.items()
    ]
    table = pd.DataFrame(rows)
    alike = table.groupby(["model", "dieter", "parameter"])["estimate"]
    table = table.assign(mean=alike.transform("mean"), deviation=alike.transform("std"))
    return Findings(table, _draw(table))


def _draw(table: pd.DataFrame) -> Figure:
    figure, every = panels("What each model concludes", 2, 3, (4, 3), sharey=True)
    for axes, (dieter, model) in zip(every, itertools.product(DIETERS, MODELS), strict=True):
        own = table[(table["dieter"] == dieter) & (table["model"] == model)]
        names = list(MODELS[model].params)
        places, first = np.arange(len(names)), own.drop_duplicates("parameter")
        own = own.assign(place=own["parameter"].map(names.index) + 0.12 + own["replicate"] / (5 * REPLICATES))
        axes.axhline(0, color="0.8", zorder=0)
        for identified, fits in own.groupby("identified"):
            style, label = (".", "a fit") if identified else ("x", "a fit that leaves it unidentified")
            axes.plot(fits["place"], fits["estimate"], style, color="0.4", markersize=3.5, label=label)
        axes.errorbar(
            places, first["mean"], first["deviation"], ls="", capsize=4, label="mean ± deviation", **MARKS[0]
        )
        truth = [GRID.truth[name] for name in (("d2", "k2") if model == "rational" else names)]
        label = "the truth (for the rational model, system 2's)"
        axes.hlines(truth, places - 0.35, places + 0.35, color=MARKS[1]["color"], zorder=1, label=label)
        axes.set_xticks(places, [NAMES.get(name, name) for name in names])
        axes.set(title=f"{model} model, {dieter} dieter", ylim=(-2.15, 2.15), xlim=(-0.6, len(names) - 0.4))
    for axes in every[::3]:
        axes.set_ylabel("estimated reward")
    return with_legend(figure)
