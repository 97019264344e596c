"""What an agent's actual behaviour is worth to it, and what it expects that to be worth."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from dsirl.agents import Agent, Following
from dsirl.arrays import Number
from dsirl.mdp import MDP, OnTransition, PerAction, Reward
from dsirl.mdp.rewards import Laid, at_time, expected_reward
from dsirl.planning import occupancy, plan, stationary
from dsirl.planning.checked import check_agent
from dsirl.planning.policies import Policy

PerStep = Float[Array, "*times states"]

_weighted = functools.partial(jnp.matmul, precision="highest")  # not TF32


class Welfare(NamedTuple):
    """Discounted values at the start, averaged over `mdp.initial`.

    Attributes:
        gross: System 2's value of what the agent really does. For one system, its unbiased value.
        net: The same, less the control costs that system 2 pays on the way.
        expected: What the agent itself believes that system 2, or its one system, will get. An agent that
            chooses a commitment well in advance goes by this.
    """

    gross: Any
    net: Any
    expected: Any


def welfare(mdp: MDP, agent: Agent) -> Welfare:
    """An agent's welfare. Like `plan` it is pure JAX and differentiable, and NaN if a plan fails."""
    check_agent(mdp, agent)
    return assess(mdp, agent)[0]


@jax.jit
def _rewards_by_state(mdp: MDP, policy: Policy, reward: Reward) -> PerStep:
    reward = Laid.of(reward, mdp) if isinstance(reward, OnTransition) else reward

    def mean(policy: Any, time: Any) -> Array:
        paid = expected_reward(at_time(reward, time, mdp), mdp)
        if not isinstance(paid, PerAction):
            return paid
        return jnp.where(mdp.terminal, 0, (policy * paid.table()).sum(axis=1))

    return mean(policy, 0) if mdp.horizon is None else jax.vmap(mean)(policy, jnp.arange(mdp.horizon))


def assess(mdp: MDP, agent: Any) -> tuple[Welfare, Policy]:
    result: Any = plan(mdp, agent)
    is_dual = result.control_cost is not None
    names = ("reward2", "discount2") if is_dual else ("reward", "discount")
    if not all(hasattr(agent, name) for name in names):
        raise ValueError(
            f"Welfare is measured by an agent's {' and '.join(names)}; give {type(agent).__name__} those."
        )
    reward, discount = (getattr(agent, name) for name in names)

    rewards = _rewards_by_state(mdp, result.policy, reward)
    costs = jnp.where(mdp.terminal, 0, result.control_cost) if is_dual else jnp.zeros_like(rewards)
    gross, cost = _totals(mdp, result.policy, jnp.stack([rewards, costs]), discount)
    own = result.value2 if is_dual else result.value
    found = Welfare(gross, gross - cost, _weighted(own if mdp.horizon is None else own[0], mdp.initial))
    return found, result.policy


def _totals(
    mdp: MDP, policy: Policy, amounts: Float[Array, "kinds *times states"], discount: Number
) -> Array:
    if mdp.horizon is not None:
        return (amounts * occupancy(mdp, policy, discount)).sum(axis=(1, 2))
    return jax.vmap(lambda it: _weighted(plan(mdp, Following(policy, it, discount)).value, mdp.initial))(
        amounts
    )


def visits(
    mdp: MDP, policy: Policy, watched: Bool[ArrayLike, "sets states"], *, ends: bool
) -> Float[Array, "sets"]:
    """To each set of states: in an episode if that `ends`, and otherwise a step, in the long run."""
    amounts = jnp.asarray(watched, float)
    if not ends:
        return _weighted(amounts, stationary(mdp, policy))
    return _totals(mdp, policy, amounts if mdp.horizon is None else amounts[:, None], 1.0)
