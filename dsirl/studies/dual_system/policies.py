"""Figure 1: where each system would go alone, where they go together, and what that is worth and costs."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import dsirl
from dsirl.plot import draw_policy, new_figure, policy_legend
from dsirl.studies.findings import Findings

GRID = dsirl.envs.DonutGrid()


def plans() -> dict[str, dsirl.Plan]:
    dieter = GRID.naive()
    agents = {
        "System 1 alone": dsirl.agents.Rational(dieter.reward1, dieter.discount1),
        "System 2 alone": dsirl.agents.Rational(dieter.reward2, dieter.discount2),
        "Sophisticated": GRID.sophisticated(),
        "Naive": dieter,
    }
    return {name: dsirl.solve(GRID.mdp, agent) for name, agent in agents.items()}


def run(quick: bool, seed: int) -> Findings:
    found = plans()
    table = pd.concat([_by_state(name, plan) for name, plan in found.items()], ignore_index=True)
    return Findings(table, _draw(found, table))


def _by_state(name: str, plan: dsirl.Plan) -> pd.DataFrame:
    def worth(reward: Any, discount: Any) -> np.ndarray:
        return np.asarray(dsirl.evaluate(GRID.mdp, plan.policy, reward, discount).value)

    dieter = GRID.naive()
    row, column = np.indices(GRID.cells.shape).reshape(2, -1)
    columns = {
        "agent": name,
        "row": row,
        "column": column,
        **dict(zip(("up", "down", "left", "right"), plan.policy.T, strict=True)),
        "ends_at_donut": worth(GRID.snacks(1, 0), 1),
        "steps": worth(dsirl.OnArrival(np.ones(GRID.mdp.n_states)), 1),
        "value1": worth(dieter.reward1, dieter.discount1),
        "value2": worth(dieter.reward2, dieter.discount2),
        "control_cost": plan.control_cost if plan.control_cost is not None else np.nan,
    }
    return pd.DataFrame(columns)[~GRID.mdp.terminal]


def _draw(found: dict[str, dsirl.Plan], table: pd.DataFrame) -> Figure:
    figure = new_figure(12, 9.8)
    top, *rows = figure.subfigures(3, squeeze=False, height_ratios=[3.8, 3, 3]).flat
    for axes, (name, plan) in zip(top.subplots(1, 4), found.items(), strict=True):
        draw_policy(axes, GRID, plan, start=GRID.start)
        axes.set_title(name)
    policy_legend(top, GRID, names={"D": "the donut (D)", "K": "the kale (K)"})

    maps = {
        "value1": ("system 1's value", "Blues", 0, 1),
        "value2": ("system 2's value, before costs", "PuOr", -1, 1),
        "control_cost": ("control cost paid", "Oranges", 0, table["control_cost"].max()),
    }
    for row, name in zip(rows, ("Sophisticated", "Naive"), strict=True):
        own = table[table["agent"] == name]
        for axes, (column, (title, colours, low, high)) in zip(row.subplots(1, 3), maps.items(), strict=True):
            _draw_map(axes, own.pivot(index="row", columns="column", values=column), colours, low, high)
            axes.set_title(f"{name}: {title}", fontsize="medium")
    return figure


def _draw_map(axes: Axes, cells: pd.DataFrame, colours: str, low: float, high: float) -> None:
    axes.figure.colorbar(axes.imshow(cells, colours, vmin=low, vmax=high), shrink=0.9)
    for row, column in np.argwhere(GRID.mdp.terminal.reshape(GRID.cells.shape)).tolist():
        axes.text(column, row, GRID.cells[row, column], ha="center", va="center", weight="bold")
    axes.set(xticks=[], yticks=[])
