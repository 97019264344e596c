"""Beyond the paper, which says that Algorithm 1 converges, and to the optimum of V2 + ψ V1.

With a horizon, the plan at each time is one more sweep of Algorithm 1 from V = 0 than that at the next. So
the first two times tell whether it has settled. `Committed` gives the optimum.
"""

import numpy as np
import pandas as pd

import dsirl
from dsirl.agents import Committed, Sophisticated
from dsirl.plot import with_legend
from dsirl.studies.findings import MARKS, Findings, panels

ACTIONS, DISCOUNT2, PSI = 4, 0.95, 5.0
DISCOUNTS1 = np.array([0.0, 0.2, 0.4, 0.6, 0.8, 0.9, DISCOUNT2])
SWEEPS, SETTLED = 800, 1e-9  # a fixed policy would by then change by 1e-18


def compare(states: int, seed: int) -> pd.DataFrame:
    """On one random MDP with normal rewards, a row for each of system 1's discounts."""
    mdp = dsirl.envs.random_mdp(states, ACTIONS, seed=seed)
    reward1, reward2 = np.random.default_rng([seed, 1]).normal(size=(2, states, ACTIONS))

    def values(kind: type, horizon: int | None) -> np.ndarray:
        def make_agent(discount1: float) -> dsirl.agents.Agent:
            return kind(reward1=reward1, reward2=reward2, discount1=discount1, discount2=DISCOUNT2, psi=PSI)

        return np.asarray(dsirl.solve_batch(mdp.with_horizon(horizon), make_agent, DISCOUNTS1).value)

    sweeps, optimum = values(Sophisticated, SWEEPS), values(Committed, SWEEPS)[:, 0].mean(axis=1)
    columns = {
        "states": states,
        "discount1": DISCOUNTS1,
        "cycles": abs(sweeps[:, 0] - sweeps[:, 1]).max(axis=1) > SETTLED,
        "shortfall": 1 - values(Sophisticated, None).mean(axis=1) / optimum,
    }
    return pd.DataFrame(columns)


def run(quick: bool, seed: int) -> Findings:
    sizes, count = ((30,), 10) if quick else ((10, 30, 100), 100)
    each = pd.concat([compare(states, seed * count + it) for states in sizes for it in range(count)])
    table = each.groupby(["states", "discount1"], as_index=False).agg(
        mdps=("shortfall", "count"),
        cycling=("cycles", "mean"),
        cycling_error=("cycles", "sem"),
        shortfall=("shortfall", "mean"),
        shortfall_error=("shortfall", "sem"),
        least_shortfall=("shortfall", "min"),
        worst_shortfall=("shortfall", "max"),
    )

    figure, every = panels(
        f"Algorithm 1 on {count} random MDPs, at γ2 = {DISCOUNT2} and ψ = {PSI:g}", 1, 2, (4.6, 3.3)
    )
    labels = {
        "cycling": "MDPs on which it cycles (%)",
        "shortfall": "equilibrium's V2 + ψ V1\nbelow Committed's (%)",
    }
    for axes, (column, label) in zip(every, labels.items(), strict=True):
        for marks, (states, own) in zip(MARKS, table.groupby("states"), strict=False):
            points = own["discount1"], 100 * own[column], 100 * own[f"{column}_error"]
            axes.errorbar(*points, capsize=3, label=f"{states} states (± standard error)", **marks)
        axes.set(xlabel="system 1's discount, γ1", ylabel=label)
    return Findings(table, with_legend(figure))
