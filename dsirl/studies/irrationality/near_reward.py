"""Figure 6b: a walker who looks four steps ahead never sees the far reward, however large it is.

An observer who takes it for a Boltzmann walker concludes that the far reward is not much the larger.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

import dsirl
from dsirl.plot import draw_policy
from dsirl.studies.findings import Findings, panels
from dsirl.studies.irrationality.setup import ASSUMED_BETA, KINDS

GRID = dsirl.envs.Gridworld("\n".join([".F.", *["..."] * 4, ".S.", "...", ".N."]), terminal="FN")
START, DISCOUNT, HORIZON = GRID.state(5, 1), 0.9, 4
AMOUNTS, TRUTH = np.arange(1.0, 9.0), {"far": 8.0, "near": 2.0}
OBSERVERS = {"Myopic horizon": HORIZON, "Boltzmann": ASSUMED_BETA}


def model(kind: str, value: float) -> dsirl.Model:
    def make_agent(params: dict[str, Any]) -> dsirl.agents.Agent:
        reward = dsirl.OnArrival(GRID.reward({"F": params["far"], "N": params["near"]}))
        return KINDS[kind].make(reward, DISCOUNT, value)

    return dsirl.Model(GRID.mdp, make_agent, dict.fromkeys(TRUTH, dsirl.Param(*AMOUNTS[[0, -1]])))


def run(quick: bool, seed: int) -> Findings:
    _, walker = model("Myopic horizon", HORIZON).build(TRUTH)
    walk = dsirl.simulate(GRID.mdp, walker, starts=[START], seed=seed)
    title = f"The far reward (F) is {TRUTH['far']:g} and the near one (N) is {TRUTH['near']:g}"
    figure, (left, *others) = panels(title, 1, 3, (3.9, 3.6), width_ratios=[1, 2, 2])
    draw_policy(left, GRID, dsirl.solve(GRID.mdp, walker), start=START)
    left.set_title(f"Looking {HORIZON} steps ahead\n(colour: where it ends)", fontsize="medium")
    left.spines[:].set_visible(True)

    tables = []
    for axes, (kind, value) in zip(others, OBSERVERS.items(), strict=True):
        found = dsirl.posterior(model(kind, value), walk, grid=dict.fromkeys(TRUTH, AMOUNTS))
        tables.append(found.to_frame().assign(model=kind, log_loss=found.log_loss(TRUTH)))
        _draw_posterior(axes, tables[-1])
        heading = f"Assuming {kind}, {KINDS[kind].symbol} = {value}\nlog loss {found.log_loss(TRUTH):.1f}"
        axes.set_title(heading, fontsize="medium")
    return Findings(pd.concat(tables, ignore_index=True), figure)


def _draw_posterior(axes: Axes, table: pd.DataFrame) -> None:
    chances = table.pivot(index="far", columns="near", values="probability")
    cells = axes.pcolormesh(AMOUNTS, AMOUNTS, chances, cmap="Blues", vmin=0, vmax=0.04)
    axes.figure.colorbar(cells, label="posterior probability")
    axes.text(TRUTH["near"], TRUTH["far"], "truth", ha="center", va="center", weight="bold", fontsize="small")
    axes.set(xlabel="near reward", ylabel="far reward", aspect="equal", xticks=AMOUNTS, yticks=AMOUNTS)
