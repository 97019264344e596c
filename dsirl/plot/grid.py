"""Policies on gridworlds."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import sparse
from scipy.sparse.linalg import splu

from dsirl.envs.grid import MOVES, WALL, Gridworld
from dsirl.planning import Plan
from dsirl.plot.canvas import new_figure
from dsirl.writing import printable

# Okabe and Ito's palette, which stays distinct with the common kinds of colour blindness.
COLOURS = ["#E69F00", "#56B4E9", "#009E73", "#CC79A7", "#F0E442", "#D55E00", "#0072B2"]
_PATH = {"color": "black", "linewidth": 2.2}


def policy_figure(
    grid: Gridworld,
    plans: Mapping[str, Plan],
    *,
    start: int | None = None,
    names: Mapping[str, str] | None = None,
) -> Figure:
    """One panel for each titled plan, as `draw_policy` draws it, with a legend.

    `names` says what to call each terminal character of the map.
    """
    figure = new_figure(3.3 * len(plans), 4)
    for axes, (title, plan) in zip(
        figure.subplots(1, len(plans), squeeze=False)[0], plans.items(), strict=True
    ):
        draw_policy(axes, grid, plan, start=start)
        axes.set_title("\n".join(map(printable, str(title).split("\n"))), parse_math=False)
    policy_legend(figure, grid, names=names, path=start is not None)
    return figure


def policy_legend(
    figure: FigureBase, grid: Gridworld, *, names: Mapping[str, str] | None = None, path: bool = True
) -> None:
    """Explain the colours of `draw_policy`, and its path, below a figure whose layout is "constrained"."""
    handles: list = [
        Patch(color=colour, label=printable(f"leads to {(names or {}).get(symbol, symbol)}"))
        for symbol, colour in _ending_colours(grid).items()
    ]
    if path:
        handles.append(Line2D([], [], marker="o", markevery=[0], label="path from the start", **_PATH))  # type: ignore[arg-type]
    if handles:
        legend = figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)


def draw_policy(axes: Axes, grid: Gridworld, plan: Plan, *, start: int | None = None) -> None:
    """Draw the policy as arrows, colour cells by where it leads, and trace its likeliest path."""
    policy = np.asarray(plan.policy)
    if policy.shape != (grid.cells.size, len(MOVES)) or not plan.converged:
        raise ValueError("Only one converged plan for this grid can be drawn; get one from dsirl.solve.")
    height, width = grid.cells.shape
    rows, columns = np.divmod(np.arange(grid.cells.size), width)
    terminal = np.asarray(grid.mdp.terminal)
    axes.imshow(_shades(grid, policy).reshape(height, width, 3))

    state, action = np.nonzero((policy > 0.02) & ~terminal[:, None])
    down, right = np.array(list(MOVES.values())).T[:, action] * (0.25 + 0.17 * policy[state, action])
    axes.quiver(
        columns[state],
        rows[state],
        right,
        down,
        angles="xy",
        scale_units="xy",
        scale=1,
        color="0.25",
        units="xy",
        width=0.05,
        headwidth=3.5,
        headlength=3.5,
        headaxislength=3,
    )
    for end in np.flatnonzero(terminal & (grid.cells.ravel() != WALL)):
        symbol = printable(grid.cells.flat[end])
        axes.text(columns[end], rows[end], symbol, ha="center", va="center", weight="bold", parse_math=False)
    for cell in np.flatnonzero(~terminal & (grid.cells.ravel() != ".")):
        corner = columns[cell] - 0.45, rows[cell] - 0.45
        axes.text(*corner, printable(grid.cells.flat[cell]), va="top", fontsize="small", parse_math=False)
    if start is not None:
        path = _likeliest_path(grid, policy, start)
        x, y = columns[path].astype(float), rows[path].astype(float)
        if terminal[path[-1]] and len(path) > 1:  # stop short of the letter
            x[-1], y[-1] = x[-2:].mean(), y[-2:].mean()
        axes.plot(x, y, marker="o", markevery=[0], **_PATH)  # type: ignore[arg-type]
    axes.set(xticks=[], yticks=[])


def _ending_colours(grid: Gridworld) -> dict[str, tuple]:
    symbols = sorted(set(grid.cells.ravel()[np.asarray(grid.mdp.terminal)]) - {WALL})
    return {
        symbol: tuple(0.35 + 0.65 * np.array(to_rgb(COLOURS[number % len(COLOURS)])))
        for number, symbol in enumerate(symbols)
    }


def _shades(grid: Gridworld, policy: Float[np.ndarray, "states actions"]) -> Float[np.ndarray, "states 3"]:
    """The endings' colours, mixed by the chance of each; white where the policy never ends."""
    states, actions = policy.shape
    ink = np.zeros((states, 3))
    for symbol, colour in _ending_colours(grid).items():
        ink[grid.where(symbol)] = 1 - np.array(colour)
    choices = sparse.csr_array(
        (policy.ravel(), np.arange(policy.size), np.arange(0, policy.size + 1, actions))
    )
    # A discount just short of 1 keeps the system regular where the policy loops for ever.
    system = sparse.eye_array(states) - (1 - 1e-9) * choices @ grid.mdp.to_sparse()
    shades = (1 - splu(system.tocsc()).solve(ink)).clip(0, 1)
    shades[grid.cells.ravel() == WALL] = 0.3
    return shades


def _likeliest_path(grid: Gridworld, policy: Float[np.ndarray, "states actions"], start: int) -> list[int]:
    following = grid.mdp.to_sparse().argmax(axis=1).reshape(policy.shape)
    path = [start]
    while not grid.mdp.terminal[path[-1]] and path[-1] not in path[:-1]:
        path.append(int(following[path[-1], policy[path[-1]].argmax()]))
    return path
