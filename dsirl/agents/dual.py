"""Dual-system agents (Peysakhovich, 2019), and their rival, the quasi-hyperbolic discounter.

An impulsive system 1 proposes an action. A patient system 2 may overrule it, and pays ψ for each unit
of value that system 1 loses thereby. The agents differ in what system 1 expects to happen next.
"""

from dataclasses import KW_ONLY, field
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from dsirl.agents.base import Agent, Conflict, Deliberation, Solve
from dsirl.agents.numbers import DISCOUNT, NON_NEGATIVE, POSITIVE_SHARE, REWARD, within
from dsirl.agents.single import Max
from dsirl.arrays import Number, is_traced
from dsirl.mdp import MDP, Reward, elementwise
from dsirl.solvers.equation import Backup, System
from dsirl.solvers.equilibrium import Choice


class DualSystem(Agent):
    """The numbers of every dual-system agent: a reward and a discount for each system, and ψ."""

    _: KW_ONLY
    reward1: Reward = within(REWARD)
    reward2: Reward = within(REWARD)
    discount1: Number = within(DISCOUNT)
    discount2: Number = within(DISCOUNT)
    psi: Number = within(NON_NEGATIVE)
    temperature: Number = within(NON_NEGATIVE, default=0.0)

    def systems(self, mdp: MDP) -> tuple[System, System]:
        return System.of(mdp, self.reward1, self.discount1), System.of(mdp, self.reward2, self.discount2)

    def compromise(self, mdp: MDP, solve: Solve, noise: Number | None) -> Deliberation:
        """q = ψ Q1 + Q2, where both systems value the choice that is made by that q."""
        choice = Choice((self.psi, jnp.ones_like(self.psi)), noise)
        (q1, q2), (value1, value2), _, policy = solve(choice, *self.systems(mdp))
        conflict = Conflict((q1, q2), (value1, value2), self.psi * (mdp.actions.max(q1) - q1))
        return Deliberation(self.psi * q1 + q2, self.psi * value1 + value2, policy, conflict)


class Naive(DualSystem):
    """System 1 expects to get its way from now on, so system 2 maximises r2 - ψ (V1* - Q1*).

    If it `anticipates_noise`, each maximum becomes the mean under a softmax: of ψ Q1, and then of q.
    """

    anticipates_noise: bool = field(default=False, kw_only=True, metadata={"static": True})

    def deliberate(self, mdp: MDP, solve: Solve) -> Deliberation:
        def best(weight: Number) -> Backup:
            return Choice((weight,), self.temperature) if self.anticipates_noise else Max()

        system1, system2 = self.systems(mdp)
        (q1,), (value1,), error1, _ = solve(best(self.psi), system1, exact=True)
        control_cost = self.psi * (value1 - q1)
        reward_size = abs(system2.reward) + self.psi * (abs(value1) + system1.compute_term_size(q1))
        in_control = system2.replace(reward=system2.reward - control_cost, reward_size=reward_size)
        (q,), (value,), *_ = solve(
            best(jnp.ones_like(self.psi)), in_control, reward_error=2 * self.psi * error1
        )
        conflict = Conflict((q1, q), (value1, value), control_cost)
        return Deliberation(q, value, conflict=conflict, term_size=in_control.compute_term_size(q))


class Sophisticated(DualSystem):
    """System 1 knows what the agent will really do: q = ψ Q1 + Q2, with both Q's under its own policy.

    The plan is an equilibrium between the agent's successive selves: the one that the paper's Algorithm 1
    reaches from V = 0, or where that cycles, a traced one, which may be mixed. The policy that it plans on
    is greedy in q, or if it `anticipates_noise`, the softmax.
    """

    anticipates_noise: bool = field(default=False, kw_only=True, metadata={"static": True})

    def deliberate(self, mdp: MDP, solve: Solve) -> Deliberation:
        return self.compromise(mdp, solve, self.temperature if self.anticipates_noise else None)

    @property
    def jumps(self) -> bool:
        return not self.anticipates_noise


class Committed(DualSystem):
    """Keeps to the plan that is best by V2 + ψ V1 at the start. It needs a horizon.

    Seen from the start, system 1's weight at time t is ψ (γ1/γ2)^t.
    """

    discount2: Number = within(POSITIVE_SHARE, kw_only=True)

    def at_time(self, time: Int[Array, ""], mdp: MDP) -> Self:
        return super().at_time(time, mdp).replace(psi=self.psi * (self.discount1 / self.discount2) ** time)

    def deliberate(self, mdp: MDP, solve: Solve) -> Deliberation:
        return self.compromise(mdp, solve, None)

    def check_shapes(self, mdp: MDP) -> None:
        if mdp.horizon is None:
            raise ValueError(
                "Committed needs a horizon, as its plan changes in time; use mdp.with_horizon(n)."
            )
        super().check_shapes(mdp)


class QuasiHyperbolic(Agent):
    """q = r + b γ E[V]: all of the future counts b times less than the present.

    V is the γ-discounted value of the policy of an agent whose bias is `believed_bias`. At 1 the agent is
    naive, and at b, the default, sophisticated.
    """

    reward: Reward = within(REWARD)
    discount: Number = within(DISCOUNT)
    present_bias: Number = within(POSITIVE_SHARE)
    _: KW_ONLY
    believed_bias: Number | None = within(POSITIVE_SHARE, default=None)
    temperature: Number = within(NON_NEGATIVE, default=0.0)

    def deliberate(self, mdp: MDP, solve: Solve) -> Deliberation:
        bias = self.present_bias
        believed = jnp.asarray(bias if self.believed_bias is None else self.believed_bias)
        patient = System.of(mdp, self.reward, self.discount)
        present = patient.replace(discount=jnp.zeros_like(self.discount))
        (now, long_run), (_, value), _, expected = solve(
            Choice((1 - believed, believed), None), present, patient
        )
        q = (1 - bias) * now + bias * long_run
        policy = mdp.actions.replace(term_size=patient.compute_term_size(q)).greedy(q)
        return Deliberation(q, value, elementwise(jnp.where, believed == bias, expected, policy))

    @property
    def jumps(self) -> bool:
        return is_traced(self.believed_bias) or bool(self.believed_bias != 1)
