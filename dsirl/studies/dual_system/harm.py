"""An assistant fits a model, and answers two questions by it: offer a donut, and take the donut away?"""

from typing import Any

import numpy as np
import pandas as pd

import dsirl
from dsirl.plot import with_legend
from dsirl.studies.dual_system.dieters import DIETERS, GRID, MODELS, watch
from dsirl.studies.findings import MARKS, Findings, panels

QUESTIONS = {
    "worth_of_a_donut": "A donut, or nothing?\nThe donut's worth",
    "gain_from_removing_it": "Take the donut off the grid?\nThe gain in mean value, before control costs",
}


def answers(agent: Any) -> tuple[float, float]:
    """By system 2, if the agent has two."""
    reward = agent.reward2 if hasattr(agent, "reward2") else agent.reward
    without_donut, _ = dsirl.changes.WallOff([GRID.donut])(GRID.mdp, agent)

    def value(mdp: dsirl.MDP) -> float:
        behaviour = dsirl.agents.Following(dsirl.solve(mdp, agent).policy, reward, GRID.discount2)
        return float(dsirl.solve(mdp, behaviour).value @ mdp.initial)

    return float(reward.reward[GRID.donut]), value(without_donut) - value(GRID.mdp)


def run(quick: bool, seed: int) -> Findings:
    rows: list[tuple] = []
    for dieter, truth in DIETERS.items():
        data = watch(dieter, seed)
        rows.append((dieter, "the truth", *answers(truth)))
        for source, model in ("the rational fit", "rational"), ("the dual-system fit", dieter):
            fit = dsirl.fit(MODELS[model], data, seed=seed)
            rows.append((dieter, source, *(answers(fit.build()[1]) if fit.converged else [np.nan] * 2)))
    table = pd.DataFrame(rows, columns=["dieter", "according_to", *QUESTIONS])

    figure, every = panels("What an assistant believes", 1, 2, (4.6, 3.4))
    for axes, (column, title) in zip(every, QUESTIONS.items(), strict=True):
        for number, (source, own) in enumerate(table.groupby("according_to", sort=False)):
            style = {"color": MARKS[number]["color"], "hatch": ("", "//", "..")[number], "edgecolor": "white"}
            bars = axes.bar(np.arange(2) + 0.28 * (number - 1), own[column], 0.26, label=source, **style)
            axes.bar_label(bars, fmt="%+.2f", padding=2)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_xticks(np.arange(2), [f"{name} dieter" for name in DIETERS])
        axes.set_title(title, fontsize="medium")
        axes.use_sticky_edges = False
        axes.margins(y=0.12)
    return Findings(table, with_legend(figure))
