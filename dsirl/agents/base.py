"""What all agents share: how they call the solver, and what they hand back."""

import math
from typing import Any, NamedTuple, Protocol, Self

from jaxtyping import Array, Int

from dsirl.agents.numbers import DISCOUNT, Numbers
from dsirl.arrays import Number, PerState, Scalar, Values
from dsirl.mdp import MDP, PerAction
from dsirl.mdp.rewards import at_time
from dsirl.solvers.equation import Backup, System


class Solution(NamedTuple):
    """Each system's q and values, a bound on the error of those values, and the backup's policy, if any."""

    q: tuple[PerAction, ...]
    values: Values
    error: Scalar | float
    policy: PerAction | None


class Solve(Protocol):
    def __call__(
        self, backup: Backup, *systems: System, exact: bool = False, reward_error: Scalar | float = 0.0
    ) -> Solution:
        """Find the fixed point of a backup, or with a horizon, back up the values of the next time.

        An agent with several stages solves the early ones `exact`ly, whatever tolerance the user asked
        for, and tells the later ones how much error their rewards inherit.
        """


class Conflict(NamedTuple):
    """A dual-system agent's two views, and what system 2 would pay for each action."""

    q: tuple[PerAction, ...]
    values: Values
    control_cost: PerAction


class Deliberation(NamedTuple):
    q: PerAction  # what the agent chooses by
    value: PerState
    policy: PerAction | None = None  # at temperature 0, if not an even split among the best actions
    conflict: Conflict | None = None
    term_size: PerAction | None = None  # as in `Actions`, for that even split


class Agent(Numbers):
    """A way of planning, with its rewards and other numbers, any of which may be traced or batched.

    A subclass declares its fields, among them a `temperature`, and implements `deliberate`. The agent
    chooses by softmax(q / temperature).
    """

    def deliberate(self, mdp: MDP, solve: Solve) -> Deliberation:
        """Plan. With a horizon this is called once for each time, on the agent `at_time`."""
        raise NotImplementedError

    def at_time(self, time: Int[Array, ""], mdp: MDP) -> Self:
        return self.map_rewards(lambda reward: at_time(reward, time, mdp))

    def imagine(self, mdp: MDP) -> MDP:
        """The MDP that the agent believes itself to be in."""
        return mdp

    def cells(self, mdp: MDP) -> int:
        """The size of the largest array that each member of a population needs."""
        return math.prod(mdp.plan_shape)

    @property
    def foresight(self) -> Number | None:
        """How many steps the agent looks ahead, if not to the end."""
        return None

    @property
    def jumps(self) -> bool:
        """Whether q often jumps as the agent's numbers vary, which makes a fit search more thoroughly."""
        return False

    def discounts(self) -> list[Any]:
        return [value for _, value, allowed in self.numbers() if allowed is DISCOUNT]
