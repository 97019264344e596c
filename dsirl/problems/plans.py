"""`NamedPlan`: a plan as a table, with states and actions by name."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from dsirl.data.vocabulary import named
from dsirl.planning import Plan
from dsirl.problems.world import World
from dsirl.results.base import MAX_ROWS, Report
from dsirl.writing import printable

ARROWS = np.array(list("^v<>"))
MAX_ACTIONS_SHOWN, MAX_MAP_SIDE = 8, 50


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NamedPlan:
    """The `plan` of an `agent` of a problem file, at these `values`, before any lapses or habit."""

    agent: str
    values: dict[str, float]
    plan: Plan
    _world: World

    def to_frame(self) -> pd.DataFrame:
        """A row for each allowed action in each state that has a choice, and with a horizon, at each time."""
        mdp, arrays = self._world.mdp, vars(self.plan)
        cells = np.nonzero(np.broadcast_to(mdp.allowed & ~mdp.terminal[:, None], mdp.plan_shape))
        columns: dict[str, Any] = {"time": cells[0]} if mdp.horizon else {}
        columns["state"] = named(cells[-2], self._world.states)
        columns["action"] = named(cells[-1], self._world.actions)
        columns["probability"] = arrays["policy"][cells]
        for name in "q", "value", "q1", "q2", "control_cost":
            if arrays[name] is not None:
                columns[name] = arrays[name][cells[: arrays[name].ndim]]
        return pd.DataFrame(columns)

    def summary(self) -> str:
        mdp, actions = self._world.mdp, self._world.actions
        policy, allowed = self._at_first("policy"), mdp.allowed
        shown = range(len(actions) if len(actions) <= MAX_ACTIONS_SHOWN else 0)
        amounts = {
            it: self._at_first(it) for it in ("value", "control_cost") if vars(self.plan)[it] is not None
        }
        places = {name: int(np.clip(5 - np.log10(abs(it).max() or 1), 0, 12)) for name, it in amounts.items()}

        def row(state: int) -> list[str]:
            best = [actions[it] for it in np.flatnonzero(np.isclose(policy[state], policy[state].max()))]
            return [
                self._world.states[state],
                " or ".join(best[:3]) + " ..." * (len(best) > 3),
                *(f"{policy[state, it]:.3f}" if allowed[state, it] else "" for it in shown),
                *(f"{it[state]:z.{places[name]}f}" for name, it in amounts.items()),
            ]

        choosing = np.flatnonzero(~mdp.terminal)
        rows = [row(state) for state in choosing[:MAX_ROWS].tolist()] + [[]] * (len(choosing) - MAX_ROWS)
        columns = [
            "state",
            "likeliest",
            *(f">P({actions[it]})" for it in shown),
            *(f">{it}" for it in amounts),
        ]
        head = f"The plan of {self.agent}" + f", at the first of {mdp.horizon} times" * bool(mdp.horizon)
        numbers = ", ".join(f"{label}={value:g}" for label, value in self.values.items())
        return Report(head, columns, rows, [f"With {numbers}."]).text() + self._map(policy)

    def __repr__(self) -> str:
        return self.summary()

    def _at_first(self, name: str) -> np.ndarray:
        array = getattr(self.plan, name)
        return array[0] if self._world.mdp.horizon else array

    def _map(self, policy: np.ndarray) -> str:
        if (grid := self._world.grid) is None or max(grid.cells.shape) > MAX_MAP_SIDE:
            return ""
        cells = np.where(grid.mdp.terminal, grid.cells.ravel(), ARROWS[policy.argmax(axis=1)])
        rows = (printable(" ".join(row)) for row in cells.reshape(grid.cells.shape))
        return "\n\nA likeliest move from each cell" + "".join(f"\n  {row}" for row in rows)
