"""Gridworlds drawn as text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from dsirl.mdp import MDP

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
WALL, START = "#", "S"
_SIDEWAYS = [[0, 2, 3], [1, 2, 3], [2, 0, 1], [3, 0, 1]]  # each move, then the two at right angles to it


class Gridworld:
    """A grid whose state is `width * row + column`, with row 0 on top.

    The actions are up, down, left and right. Walking into an edge or a wall leaves the agent in place.
    Walls are states too, terminal and out of reach, so that all maps of one size have one shape.

    Args:
        text: One line a row and one character a cell; spaces are ignored. `#` is a wall, `S` a start
            (without any, every open cell is one), and any other character is floor.
        terminal: The characters whose cells end an episode.
        slip: The chance of moving at a right angle instead, half to each side.

    Attributes:
        cells: The characters, by row and column.
        mdp: The dynamics.
    """

    def __init__(self, text: str, *, terminal: str = "", slip: float = 0.0) -> None:
        rows = [row for line in text.splitlines() if (row := "".join(line.split()))]
        if not rows:
            raise ValueError("The map is empty. Draw one line for each row, such as 'S..G'.")
        for number, row in enumerate(rows):
            if len(row) != len(rows[0]):
                raise ValueError(
                    f"Row {number} of the map has {len(row)} cells, but row 0 has {len(rows[0])}. "
                    "Make the rows equal, with '.' for floor and '#' for walls."
                )
        if not 0 <= slip <= 1:
            raise ValueError(f"slip is {slip}; pass a probability from 0 to 1.")
        self.cells = np.array([list(row) for row in rows])

        walls = self.cells.ravel() == WALL
        ends = walls | self.where(terminal)
        starts = self.cells.ravel() == START
        masks: dict[str, Any] = {"terminal": ends, "initial": starts / starts.sum() if starts.any() else None}
        moves = self._moves(walls)
        if slip:
            slips = moves[:, _SIDEWAYS]
            chances = np.broadcast_to([1 - slip, slip / 2, slip / 2], slips.shape)
            self.mdp = MDP.from_successors(slips, chances, **masks)
        else:
            self.mdp = MDP.from_successors(moves, **masks)

    def _moves(self, walls: Bool[np.ndarray, "states"]) -> np.ndarray:
        row, column = np.indices(self.cells.shape).reshape(2, -1, 1)
        down, right = np.array(list(MOVES.values())).T
        target = np.ravel_multi_index((row + down, column + right), self.cells.shape, mode="clip")
        return np.where(walls[target], np.arange(self.cells.size)[:, None], target)

    def state(self, row: int, column: int) -> int:
        """The number of a cell's state."""
        height, width = self.cells.shape
        if not (0 <= row < height and 0 <= column < width):
            raise ValueError(f"({row}, {column}) is off the grid; use (0, 0) to ({height - 1}, {width - 1}).")
        return width * row + column

    def where(self, symbols: str) -> Bool[np.ndarray, "states"]:
        """Which states show any of the characters."""
        for symbol in symbols:
            if symbol not in self.cells:
                raise ValueError(f"The map has no {symbol!r}; use one of {np.unique(self.cells).tolist()}.")
        return np.isin(self.cells.ravel(), list(symbols))

    def reward(self, amounts: Mapping[str, Any]) -> Float[np.ndarray, "states"]:
        """A reward for each state from one for each character, which may be traced. The rest pay 0."""
        return sum(
            (amount * self.where(symbol) for symbol, amount in amounts.items()), np.zeros(self.cells.size)
        )
