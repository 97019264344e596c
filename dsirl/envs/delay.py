"""A choice between a payment sooner and one later."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from dsirl.arrays import check_count
from dsirl.mdp import MDP, OnArrival


class DelayedChoice:
    """State 0 is the only choice. Action 0 (sooner) and action 1 (later) each lead down a chain of waiting.

    Args:
        longest: The longest delay, in steps. A payment with delay t is discounted t times.
    """

    def __init__(self, longest: int) -> None:
        self.delays = np.arange(check_count("longest", longest, least=0) + 1)
        states = np.arange(1 + 2 * len(self.delays))
        following = np.stack([states + 1, states + 1], axis=1) % len(states)
        following[0, 1] = 1 + len(self.delays)
        self.mdp = MDP.from_successors(
            following,
            terminal=(states > 0) & (states % len(self.delays) == 0),
            allowed=np.stack([states >= 0, states == 0], axis=1),
            initial=states == 0,
        )

    def reward(self, sooner: Any, sooner_delay: Any, later: Any, later_delay: Any) -> OnArrival:
        """Pays two utilities after their delays. NaN, and so no plan, for a delay that is not a step."""

        def chain(utility: Any, delay: Any) -> Any:
            due = delay == self.delays
            return jnp.where(due.any(), utility * due, jnp.nan)

        return OnArrival(
            jnp.concatenate([jnp.zeros(1), chain(sooner, sooner_delay), chain(later, later_delay)])
        )
