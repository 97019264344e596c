"""An agent that follows a given policy, whose plan is therefore that policy's value."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from dsirl.agents.base import Agent, Deliberation, Solve
from dsirl.agents.numbers import DISCOUNT, REWARD, Range, within
from dsirl.arrays import Number, Values, first_index, is_traced
from dsirl.mdp import MDP, Actions, PerAction, Reward
from dsirl.mdp.checks import ROW_TOLERANCE
from dsirl.solvers.equation import Backup, System

POLICY = Range(lambda x: (x >= 0) & (x < np.inf), "Use probabilities, from a plan that converged.", False)


class Mean(Backup):
    """V = Σ_a π q."""

    odds: PerAction
    contracts = shifts = True

    def __call__(self, actions: Actions, q: tuple[PerAction, ...]) -> Values:
        return ((self.odds * q[0]).sum(),)


class Following(Agent):
    """Follows `policy` whatever it pays. With a horizon, the policy may have a leading axis of times."""

    policy: Float[ArrayLike, "*times states actions"] = within(POLICY)
    reward: Reward = within(REWARD)
    discount: Number = within(DISCOUNT)
    temperature: ClassVar[float] = 0.0

    def deliberate(self, mdp: MDP, solve: Solve) -> Deliberation:
        odds = self.odds(mdp)
        (q,), (value,), *_ = solve(Mean(odds), System.of(mdp, self.reward, self.discount))
        return Deliberation(q, value, odds)

    def odds(self, mdp: MDP) -> PerAction:
        """The policy without its rounding, and uniform in terminal states."""
        odds = PerAction.of(jnp.where(mdp.terminal[:, None], 1, self.policy).T)
        return odds / odds.sum()

    def at_time(self, time: Int[Array, ""], mdp: MDP) -> Self:
        policy = jnp.asarray(self.policy)
        return super().at_time(time, mdp).replace(policy=policy[time] if policy.ndim == 3 else policy)

    def check_shapes(self, mdp: MDP) -> None:
        shapes = sorted({mdp.plan_shape[-2:], mdp.plan_shape}, key=len)
        if np.shape(self.policy) not in shapes:
            raise ValueError(
                f"policy has shape {np.shape(self.policy)}; pass each action's probability in each state, "
                f"of shape {' or '.join(map(str, shapes))}."
            )
        super().check_shapes(mdp)

    def check_ranges(self, mdp: MDP) -> None:
        super().check_ranges(mdp)
        if not is_traced(self.policy, mdp):
            wrong = _wrong_rows(np.asarray(self.policy), np.asarray(mdp.allowed), np.asarray(mdp.terminal))
            if wrong.any():
                raise ValueError(
                    f"policy{list(first_index(wrong))} is not a distribution over that state's allowed "
                    "actions. Make it sum to 1, with 0 for those that are forbidden."
                )

    def is_valid(self, mdp: MDP) -> Bool[Array, ""]:
        return super().is_valid(mdp) & ~_wrong_rows(self.policy, mdp.allowed, mdp.terminal).any()


def _wrong_rows(policy: Any, allowed: Any, terminal: Any) -> Any:
    forbidden = (policy * ~allowed).sum(axis=-1) > 0
    return ~terminal & (forbidden | (abs(policy.sum(axis=-1) - 1) > ROW_TOLERANCE))
