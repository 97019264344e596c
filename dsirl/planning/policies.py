"""What a given policy is worth, and where it leads. Like `plan`, these are pure JAX."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from dsirl.agents import Following
from dsirl.arrays import Number, PerState, check_count
from dsirl.mdp import MDP, Reward
from dsirl.planning.checked import check_agent
from dsirl.planning.pure import cast, plan, precision
from dsirl.planning.result import Plan
from dsirl.solvers.derivatives import unless_failed
from dsirl.solvers.long_run import long_run_shares

Policy = Float[ArrayLike, "*times states actions"]


def evaluate(mdp: MDP, policy: Policy, reward: Reward, discount: Number) -> Plan:
    """The `value` and `q` of following a policy. For NumPy results, `solve` for `agents.Following`."""
    agent = Following(policy, reward, discount)
    check_agent(mdp, agent)
    return plan(mdp, agent)


def occupancy(mdp: MDP, policy: Policy, discount: Number) -> Float[Array, "*times states"]:
    """Σ_t γ^t P(state at t), starting from `mdp.initial`; with a horizon, the terms of that sum.

    A terminal state counts once. At discount 1 the result is NaN unless the policy ends from every state.
    """
    mdp, agent = _follower(mdp, policy, discount)
    if mdp.horizon is not None:
        return _if_valid(_occupancy_by_time, mdp, agent)

    # A state's occupancy is what a reward in that state would add to the value of the start.
    def start_value(reward: PerState) -> tuple[Array, Array]:
        result = plan(mdp, agent.replace(reward=reward))
        return (mdp.initial * result.value).sum(), result.converged

    visits, converged = jax.grad(start_value, has_aux=True)(jnp.zeros(mdp.n_states, precision(mdp, agent)))
    return jnp.where(converged, visits, jnp.nan)


def stationary(mdp: MDP, policy: Policy) -> Float[Array, "states"]:
    """The share of time spent in each state in the long run, starting from `mdp.initial`.

    After one step in a terminal state, the next episode starts.
    """
    mdp, agent = _follower(mdp, policy, 0.0)
    if mdp.horizon is not None:
        raise ValueError("An MDP with a horizon has no long run. Use occupancy, or mdp.with_horizon(None).")
    return _if_valid(_stationary, mdp, agent)


class Rollout(NamedTuple):
    """One episode. Once it has ended, `running` is false, the state stays and the action is 0."""

    states: Int[Array, "steps"]
    actions: Int[Array, "steps"]
    running: Bool[Array, "steps"]


def rollout(mdp: MDP, policy: Policy, key: Array, *, steps: int) -> Rollout:
    """Draw one episode from `mdp.initial`, with a `jax.random.key`. For many, `vmap` over keys or policies.

    A policy that is not valid, such as that of a failed plan, makes no choices.
    """
    if check_count("steps", steps) > (getattr(mdp, "horizon", None) or steps):
        raise ValueError(f"steps is {steps}, beyond the horizon. Pass {mdp.horizon} at most.")
    return _rollout(*_follower(mdp, policy, 0.0), key, steps)


@functools.partial(jax.jit, static_argnums=3)
def _rollout(mdp: MDP, agent: Following, key: Array, steps: int) -> Rollout:
    valid = mdp.is_valid() & agent.is_valid(mdp)
    draws = jax.random.uniform(key, (1 + steps, 2), precision(mdp, agent))

    def pick(chances: Float[Array, "options"], draw: Array) -> Int[Array, ""]:
        edges = chances.cumsum()
        return jnp.argmax((edges >= draw * edges[-1]) & (chances > 0)).astype(jnp.int32)

    def step(state: Array, time: Array) -> tuple[Array, Rollout]:
        running = valid & ~mdp.terminal[state]
        action = pick(jnp.asarray(agent.at_time(time, mdp).policy)[state], draws[time, 0]) * running
        following, chances = mdp.transitions.row(state, action)
        reached = following[pick(chances, draws[time, 1])].astype(jnp.int32)
        return jnp.where(running, reached, state), Rollout(state, action, running)

    return jax.lax.scan(step, pick(mdp.initial, draws[-1, 0]), jnp.arange(steps))[1]


def _follower(mdp: MDP, policy: Policy, discount: Number) -> tuple[MDP, Following]:
    # The narrowest reward leaves the precision to the other numbers.
    agent = Following(policy, np.zeros(getattr(mdp, "n_states", 0), np.float32), discount)
    check_agent(mdp, agent)
    return mdp, agent


@functools.partial(jax.jit, static_argnums=0)
def _if_valid(function: Callable[[MDP, Following], Array], mdp: MDP, agent: Following) -> Array:
    def compute(inputs: tuple[Any, Any]) -> tuple[Array, Array]:
        return function(*inputs), inputs[0].is_valid() & inputs[1].is_valid(inputs[0])

    result, valid = unless_failed(compute, cast(mdp, agent, precision(mdp, agent)))
    return jnp.where(valid, result, jnp.nan)


def _advance(mdp: MDP, agent: Following, flow: PerState) -> PerState:
    """Where the flow is one step later. What is in a terminal state is gone."""
    odds = agent.odds(mdp)
    return jax.vjp(lambda value: (odds * mdp.transitions.expect(value)).sum(), 0 * odds.sum())[1](flow)[0]


def _occupancy_by_time(mdp: MDP, agent: Following) -> Float[Array, "times states"]:
    def step(flow: PerState, time: Array) -> tuple[PerState, PerState]:
        return agent.discount * _advance(mdp, agent.at_time(time, mdp), flow), flow

    return jax.lax.scan(step, mdp.initial, jnp.arange(mdp.horizon))[1]


def _stationary(mdp: MDP, agent: Following) -> PerState:
    start = mdp.initial / mdp.initial.sum()

    def step(flow: PerState) -> PerState:
        return _advance(mdp, agent, flow) + (flow * mdp.terminal).sum() * start

    shares = long_run_shares(step, start)
    # Rounding can leave a state that is never revisited just below 0.
    return shares - jax.lax.stop_gradient(jnp.minimum(shares, 0))
