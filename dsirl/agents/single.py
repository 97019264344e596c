"""Agents with one reward and one discount."""

from collections.abc import Iterator, Sequence
from dataclasses import field
from typing import Any

import jax.numpy as jnp

from dsirl.agents import distortion
from dsirl.agents.base import Agent, Deliberation, Solve
from dsirl.agents.distortion import Attention, Belief, Bias, Combine, Foresight
from dsirl.agents.numbers import DISCOUNT, NON_NEGATIVE, REWARD, Range, within
from dsirl.arrays import Number, Scalar, Values
from dsirl.mdp import MDP, Actions, PerAction, Reward
from dsirl.solvers.equation import Backup
from dsirl.solvers.equilibrium import Choice


class Max(Backup):
    """V = max_a q."""

    contracts = shifts = True

    def __call__(self, actions: Actions, q: tuple[PerAction, ...]) -> Values:
        return (actions.max(*q),)

    def combine_term_sizes(self, sizes: tuple[PerAction, ...]) -> PerAction:
        return sizes[0]


class SoftMax(Backup):
    """V = τ log Σ_a exp(q / τ)."""

    temperature: Scalar
    contracts = shifts = True

    def __call__(self, actions: Actions, q: tuple[PerAction, ...]) -> Values:
        return (actions.soft_max(q[0], self.temperature),)

    def combine_term_sizes(self, sizes: tuple[PerAction, ...]) -> PerAction:
        return sizes[0]

    def scale(self) -> Scalar:
        return 4 * self.temperature


class SingleSystem(Agent):
    """An agent with q = E[r + γ V], or as its biases change that. Subclasses say how V follows from q."""

    reward: Reward = within(REWARD)
    discount: Number = within(DISCOUNT)
    temperature: Number = within(NON_NEGATIVE, default=0.0, kw_only=True)
    biases: Sequence[Bias] = field(default=(), kw_only=True, metadata={"range": None})

    def backup(self) -> Backup:
        raise NotImplementedError

    def deliberate(self, mdp: MDP, solve: Solve) -> Deliberation:
        system = distortion.system(mdp, self.reward, self.discount, self.biases)
        (q,), (value,), *_ = solve(self.backup(), system)
        return Deliberation(q, value, term_size=system.compute_term_size(q))

    def imagine(self, mdp: MDP) -> MDP:
        for belief in distortion.of_part(Belief, self.biases):
            mdp = mdp.replace(transitions=mdp.transitions.reweighted(belief))
        return mdp

    def cells(self, mdp: MDP) -> int:
        by_transition = any(isinstance(bias, Belief | Combine | Attention) for bias in self.biases)
        return max(super().cells(mdp), mdp.transitions.probs.size * by_transition)

    @property
    def foresight(self) -> Number | None:
        return next((limit() for limit in distortion.of_part(Foresight, self.biases)), None)

    def discounts(self) -> list[Any]:
        return [rule.discount() for rule in distortion.of_part(Combine, self.biases)] or super().discounts()

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["biases"] = distortion.in_order(self.biases)

    def numbers(self) -> Iterator[tuple[str, Any, Range]]:
        yield from super().numbers()
        for bias in self.biases:
            for name, value, allowed in bias.numbers():
                yield f"{type(bias).__name__}.{name}", value, allowed


class Rational(SingleSystem):
    """Plans on its best action, V = max_a q. Noise enters only the choice that it then makes."""

    def backup(self) -> Backup:
        return Max()


class Soft(SingleSystem):
    """Values having a choice, V = τ log Σ_a exp(q / τ): maximum causal entropy, and Rust's logit model."""

    temperature: Number = within(NON_NEGATIVE, default=1.0, kw_only=True)

    def backup(self) -> Backup:
        return SoftMax(jnp.asarray(self.temperature))


class Boltzmann(SingleSystem):
    """Plans on its own noisy choices, V = Σ_a softmax(q / τ) q (Chan, Critch and Dragan, 2021)."""

    temperature: Number = within(NON_NEGATIVE, default=1.0, kw_only=True)

    def backup(self) -> Backup:
        return Choice((jnp.ones_like(self.temperature),), self.temperature)
