"""One snack, eaten now or later. Kale wins if ψ < 2 (γ2/γ1)^delay, so a range of ψ reverses itself."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

import dsirl
from dsirl.plot import with_legend
from dsirl.studies.findings import MARKS, Findings, panels

DISCOUNT1, DISCOUNT2 = 0.6, 0.99
DELAYS, PSIS = range(4), np.arange(0.05, 10, 0.1)
MENU = dsirl.envs.DelayedChoice(max(DELAYS))  # action 0 is the donut, and 1 the kale


def dieter(member: dict[str, Any]) -> dsirl.agents.Naive:
    delay = member["delay"]
    return dsirl.agents.Naive(
        reward1=MENU.reward(1, delay, 0, delay),
        reward2=MENU.reward(-1, delay, 1, delay),
        discount1=DISCOUNT1,
        discount2=DISCOUNT2,
        psi=member["psi"],
    )


def run(quick: bool, seed: int) -> Findings:
    table = pd.DataFrame(itertools.product(DELAYS, PSIS.round(2)), columns=["delay", "psi"])
    plans = dsirl.solve_batch(MENU.mdp, dieter, {name: table[name].to_numpy() for name in table})
    table["kale_lead"] = plans.q[:, 0, 1] - plans.q[:, 0, 0]
    table["choice"] = np.where(table["kale_lead"] > 0, "kale", "donut")
    table["threshold"] = 2 * (DISCOUNT2 / DISCOUNT1) ** table["delay"]

    figure, (axes,) = panels("A donut today, but kale tomorrow", 1, 1, (7, 3.6))
    for marks, (delay, own) in zip(MARKS, table.groupby("delay"), strict=True):
        label = f"eaten in {delay} steps" if delay > 1 else ("eaten now", "eaten in 1 step")[delay]
        axes.plot(own["psi"], own["kale_lead"], markevery=10, label=label, **marks)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.axvspan(*table["threshold"].unique()[:2], color="0.9", label="reverses within one step")
    axes.set(
        xlabel="cost of control, ψ",
        ylabel="q of the kale less that of the donut",
        xlim=(0, 10),
        ylim=(-3, 2.2),
    )
    return Findings(table, with_legend(figure, 3))
