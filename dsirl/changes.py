"""Changes that might help an agent, for `dsirl.interventions`.

A change is any function from (mdp, agent) to a new (mdp, agent). States are given as a list of their numbers
or as a mask, such as a gridworld's `where("D")`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from dsirl.agents import Agent
from dsirl.agents.distortion import Attention, Combine, Utility
from dsirl.mdp import MDP, Actions, OnTransition, PerAction, Reward
from dsirl.mdp.rewards import map_reward, numbers_of, varies_in_time
from dsirl.memory import check_memory

__all__ = ["Forbid", "Tax", "WallOff"]

Chosen = ArrayLike | Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class WallOff:
    """A move into these states leaves the agent where it is. That removes whatever lies in them."""

    states: Chosen

    def __call__(self, mdp: MDP, agent: Agent) -> tuple[MDP, Agent]:
        walls = jnp.asarray(as_mask("states", self.states, mdp.n_states))
        return mdp.replace(transitions=mdp.transitions.bounced(walls)), agent


@dataclasses.dataclass(frozen=True, eq=False)
class Forbid:
    """A commitment device: these actions cannot be taken in these states, or by default in any."""

    actions: Chosen
    states: Chosen | None = None

    def __call__(self, mdp: MDP, agent: Agent) -> tuple[MDP, Agent]:
        states = np.arange(mdp.n_states) if self.states is None else self.states
        where = as_mask("states", states, mdp.n_states) & ~mdp.terminal
        allowed: Any = mdp.allowed & ~(where[:, None] & as_mask("actions", self.actions, mdp.n_actions))
        if isinstance(allowed, np.ndarray) and not (has_choice := allowed.any(axis=1)).all():
            raise ValueError(f"Forbid leaves state {has_choice.argmin()} no action. Leave it one.")
        return mdp.replace(actions=Actions(PerAction.of(allowed.T))), agent


@dataclasses.dataclass(frozen=True, eq=False)
class Tax:
    """Every system loses `amount` on entering these states; or if its reward is on states, in them.

    The tax is not given back, so it counts against welfare.
    """

    states: Chosen
    amount: float

    def __call__(self, mdp: MDP, agent: Agent) -> tuple[MDP, Agent]:
        due = self.amount * as_mask("states", self.states, mdp.n_states)
        biases = getattr(agent, "biases", ())
        is_nonlinear = any(isinstance(bias, Utility | Combine | Attention) for bias in biases)
        is_deterministic = mdp.transitions.probs.size == mdp.n_states * mdp.n_actions

        def taxed(reward: Reward) -> Reward:
            if isinstance(reward, OnTransition):
                raise ValueError(
                    "Tax cannot add to the list of an OnTransition. Write the change as a function "
                    "(mdp, agent) -> (mdp, agent), or give the reward in another form."
                )
            axes = np.ndim(numbers_of(reward)) - varies_in_time(reward, mdp)
            if axes == 2 and is_nonlinear and not is_deterministic:
                return _subtract_by_next_state(reward, due, mdp)
            owed = mdp.transitions.expect(jnp.asarray(due)).table() if axes == 2 else due
            return map_reward(lambda amounts: amounts - owed, reward)

        return mdp, agent.map_rewards(taxed)


def _subtract_by_next_state(
    reward: Any, tax: Float[np.ndarray, "states"], mdp: MDP
) -> Float[ArrayLike, "*times states actions states"]:
    """A nonlinear bias applies to each outcome's reward, so the expected tax cannot replace the tax."""
    check_memory(
        8 * np.size(reward) * mdp.n_states,
        "Tax on a (states, actions) reward under a nonlinear bias",
        "Write the change as a function that returns an OnTransition reward.",
    )
    amounts = reward[..., None] - tax
    # With as many times as states and actions, three axes would be ambiguous.
    return amounts + np.zeros((len(amounts), 1, 1, 1)) if amounts.shape == (mdp.horizon,) * 3 else amounts


def as_mask(name: str, chosen: Any, size: int) -> Bool[np.ndarray, "size"]:
    chosen = np.atleast_1d(chosen)
    if chosen.dtype == bool and chosen.shape == (size,):
        return chosen
    if chosen.dtype.kind not in "iu" or chosen.ndim != 1 or ((chosen < 0) | (chosen >= size)).any():
        raise ValueError(f"{name} must be a list of numbers from 0 to {size - 1}, or {size} booleans.")
    return np.isin(np.arange(size), chosen)
