"""Rust's (1987) problem of when to replace a bus engine."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float

from dsirl.agents import Soft
from dsirl.arrays import check_count
from dsirl.mdp import MDP


class BusEngine:
    """The state is the mileage since the last replacement, in bins. Action 0 keeps, and 1 replaces.

    Args:
        increments: How often a month's driving adds 0, 1, 2, ... bins, as counts or probabilities.
            The default is the counts of Rust's group 4.
        states: The number of bins. Mileage stops at the last.
        discount: The monthly discount of `agent`.
    """

    def __init__(
        self,
        increments: Float[ArrayLike, "steps"] | tuple[float, ...] = (1682, 2555, 55),
        *,
        states: int = 90,
        discount: float = 0.9999,
    ) -> None:
        counts = np.asarray(increments, float)
        if counts.ndim != 1 or not (counts >= 0).all() or not 0 < counts.sum() < np.inf:
            raise ValueError(
                f"increments is {increments}; pass a count or probability for 0, 1, 2, ... bins."
            )
        mileage = np.arange(check_count("states", states))
        after_choice = np.stack([mileage, np.zeros_like(mileage)], axis=1)
        following = np.minimum(after_choice[..., None] + np.arange(len(counts)), states - 1)
        self.mdp = MDP.from_successors(
            following, np.broadcast_to(counts / counts.sum(), following.shape), initial=mileage == 0
        )
        self.discount = discount

    def agent(self, params: Mapping[str, Any]) -> Soft:
        """Rust's logit agent: replacing costs `RC`, and keeping costs 0.001 `theta11` for each bin."""
        mileage = np.arange(self.mdp.n_states)[:, None]
        keep, replace = np.eye(2)
        return Soft(-params["theta11"] * (0.001 * mileage * keep) - params["RC"] * replace, self.discount)
