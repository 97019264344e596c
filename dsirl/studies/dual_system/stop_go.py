"""Stop or Go, twice, on the way to a donut. Both agents would stop at the second chance.

A sophisticated system 1 knows that, and loses nothing by stopping at the first. A naive one expects
the donut.
"""

import numpy as np
import pandas as pd

import dsirl
from dsirl.plot import with_legend
from dsirl.studies.findings import MARKS, Findings, panels

FIRST, SECOND, END, DONUT = range(4)
STOP, GO = range(2)
PSI = 0.5  # below 1, so that stopping at the second chance beats the donut


def run(quick: bool, seed: int) -> Findings:
    mdp = dsirl.MDP.from_successors(
        np.array([[END, SECOND], [END, DONUT], [END, END], [DONUT, DONUT]]), terminal=np.arange(4) >= END
    )
    donut = np.eye(4)[DONUT]
    rows = []
    for kind in dsirl.agents.Naive, dsirl.agents.Sophisticated:
        agent = kind(
            reward1=dsirl.OnArrival(donut),
            reward2=dsirl.OnArrival(-donut),
            discount1=0.6,
            discount2=0.99,
            psi=PSI,
        )
        plan = dsirl.solve(mdp, agent)
        assert plan.q1 is not None
        costs = PSI * (plan.q1.max(axis=1) - plan.q1[:, STOP])
        rows += [(kind.__name__, time, costs[time], plan.policy[time, STOP]) for time in (FIRST, SECOND)]
    table = pd.DataFrame(rows, columns=["agent", "time", "cost_of_stopping", "chance_of_stopping"])

    figure, (axes,) = panels("Stop or Go: what it costs to stop", 1, 1, (5.2, 3.2))
    for number, (name, own) in enumerate(table.groupby("agent")):
        style = {"color": MARKS[number]["color"], "hatch": "//" * number, "edgecolor": "white"}
        bars = axes.bar(
            own["time"] + 0.36 * (number - 0.5), own["cost_of_stopping"], 0.34, label=name, **style
        )
        axes.bar_label(bars, fmt="%.2f")
    axes.set_xticks([FIRST, SECOND], ["two steps from the donut", "one step from it"])
    axes.set_ylabel(f"control cost, at ψ = {PSI}")
    return Findings(table, with_legend(figure))
