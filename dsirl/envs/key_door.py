"""A task whose judge is not Markov, and cares mostly about a few steps."""

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit

from dsirl.agents import Following
from dsirl.arrays import check_count
from dsirl.data import Preferences
from dsirl.envs.grid import Gridworld
from dsirl.mdp import MDP
from dsirl.planning import simulate

LAYOUT = """
    ++-
    KD-
    -++
"""
OPENING_WEIGHT, SHARPNESS = 30, 5

Steps = Int[np.ndarray, "*segments steps"]


class KeyDoor:
    """A 3 by 3 room. Beside the four moves, one can take the key in its cell and try the door in its cell.

    The state is only the cell, and does not show who has the key. A walk's score is the weighted mean of its
    steps' rewards. The floor pays +1 or -1, with weight 1. Trying the door has weight 30, and pays +1 after
    taking the key and -1 before. The judge prefers a segment with probability sigmoid(5 * its lead).
    """

    take, open = 4, 5

    def __init__(self) -> None:
        self.grid = Gridworld(LAYOUT)
        moves, cells = self.grid.mdp.edges()[2].reshape(-1, 4), np.arange(self.grid.cells.size)
        allowed = np.column_stack([moves >= 0, self.grid.where("K"), self.grid.where("D")])
        self.mdp = MDP.from_successors(np.column_stack([moves, cells, cells]), allowed=allowed)

    def scores(self, states: Steps, actions: Steps) -> Float[np.ndarray, "*segments"]:
        has_key, opens = (actions == self.take).cumsum(axis=-1) > 0, actions == self.open
        rewards = np.where(opens, 2.0 * has_key - 1, self.grid.reward({"+": 1, "-": -1})[states])
        return np.average(rewards, axis=-1, weights=np.where(opens, OPENING_WEIGHT, 1))

    def preferences(self, pairs: int, *, steps: int = 20, seed: int = 0) -> Preferences:
        """Judged pairs of random walks, which take the key or try the door half the times that they can."""
        odds = self.mdp.allowed * np.array([1, 1, 1, 1, 4, 4])
        walker = Following(odds / odds.sum(axis=1, keepdims=True), np.zeros(len(odds)), 0.0)
        walks = simulate(
            self.mdp, walker, episodes=2 * check_count("pairs", pairs), max_steps=steps, seed=seed
        )
        states, actions = (it.reshape(pairs, 2, steps) for it in (walks.states, walks.actions))
        first, second = self.scores(states, actions).T
        chosen = np.random.default_rng([seed, 1]).random(pairs) < expit(SHARPNESS * (second - first))
        return Preferences.from_arrays(states, actions, chosen)
