"""`plan`: the planner as a pure JAX function."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from dsirl._utils.programs import bounded_jit
from dsirl.agents.base import Agent
from dsirl.arrays import Scalar, check_count, holds_indices, is_traced
from dsirl.mdp import MDP, OnTransition
from dsirl.mdp.rewards import Laid
from dsirl.planning.endless import plan_endless
from dsirl.planning.finite import plan_finite
from dsirl.planning.result import Plan
from dsirl.solvers.equation import Discounting
from dsirl.solvers.loop import MAX_STEPS

MAX_PLAN_CELLS = 2**28  # times, states and actions: 2 GB an array


def plan(mdp: MDP, agent: Agent, *, tol: ArrayLike | None = None, max_steps: int | None = None) -> Plan:
    """Plan for an agent. Works under `jit`, `vmap`, `grad` and `hessian`, in the inputs' precision.

    Only wrong shapes raise. Any other failure gives a plan that is NaN, has `converged` false and adds
    nothing to any derivative.

    Args:
        mdp: The dynamics.
        agent: The rewards, the discounts and the way of planning.
        tol: The largest `error` to accept, or where that is infinite, the largest `residual`. By default
            every state's value is as exact as its precision allows, so that greedy policies are right.
        max_steps: The most sweeps to spend on each of the agent's stages; by default, two million.
    """
    return _checked_plan(mdp, agent, tol, max_steps, traces=True)


def sketch(mdp: MDP, agent: Agent, *, tol: ArrayLike | None = None, max_steps: int | None = None) -> Plan:
    """As `plan`, but no equilibrium is traced, which saves most of the time to compile.

    Where the status is CYCLES the arrays come from the last sweep: a guide for a search, and no answer.
    """
    return _checked_plan(mdp, agent, tol, max_steps, traces=False)


def _checked_plan(mdp: MDP, agent: Agent, tol: Any, max_steps: int | None, *, traces: bool) -> Plan:
    check_problem(mdp, agent)
    check_limits(tol, max_steps)
    max_steps = MAX_STEPS if max_steps is None else min(int(max_steps), 2**30)
    dtype = precision(mdp, agent)
    if mdp.horizon is not None or agent.foresight is not None:
        return _plan(mdp, agent, tol, dtype, max_steps, None, False)
    return _plan(mdp, agent, tol, dtype, max_steps, Discounting.of(agent.discounts(), dtype), traces)


def check_problem(mdp: MDP, agent: Agent) -> None:
    """Raise a ValueError for wrong types or shapes, or for a plan above `MAX_PLAN_CELLS`."""
    check_types(mdp, agent)
    agent.check_shapes(mdp)
    if mdp.horizon and (cells := math.prod(mdp.plan_shape)) > MAX_PLAN_CELLS:
        raise ValueError(
            f"{mdp!r} needs {cells:,} numbers in each array of its plan; the limit is {MAX_PLAN_CELLS:,}. "
            "Shorten the horizon, or leave it out and use a discount."
        )


def check_limits(tol: Any, max_steps: Any) -> None:
    if tol is not None and not is_traced(tol) and not (np.ndim(tol) == 0 and np.asarray(tol) > 0):
        raise ValueError(f"tol is {tol}; pass a positive number, or leave it out for full precision.")
    if max_steps is not None:
        check_count("max_steps", max_steps)


def precision(mdp: MDP, agent: Agent) -> Any:
    """The dtype to plan in."""
    amounts = [leaf for leaf in jax.tree.leaves(agent) if not holds_indices(leaf)]
    return jnp.result_type(jnp.result_type(float, *amounts), mdp.transitions.probs)


def cast(mdp: MDP, agent: Agent, dtype: Any) -> tuple[MDP, Any]:
    mdp = mdp.replace(transitions=mdp.transitions.astype(dtype), initial=mdp.initial.astype(dtype))
    return mdp, jax.tree.map(lambda leaf: leaf if holds_indices(leaf) else jnp.asarray(leaf, dtype), agent)


def prepare_problem(mdp: MDP, agent: Agent, dtype: Any) -> tuple[MDP, Agent, Bool[Array, ""]]:
    """Cast to `dtype`, align listed rewards with the storage, and check the traced numbers' ranges."""
    mdp, agent = cast(mdp, agent, dtype)
    agent = agent.map_rewards(lambda it: Laid.of(it, mdp) if isinstance(it, OnTransition) else it)
    return mdp, agent, mdp.is_valid() & agent.is_valid(mdp)


def check_types(mdp: Any, agent: Any) -> None:
    if not isinstance(mdp, MDP):
        raise ValueError(f"Expected an MDP but got {type(mdp).__name__}; build one with dsirl.MDP(...).")
    if not isinstance(agent, Agent):
        raise ValueError(
            f"Expected an agent but got {type(agent).__name__}; "
            "pass or return one such as dsirl.agents.Rational(reward, discount)."
        )


@functools.partial(bounded_jit, static_argnums=(3, 4, 5, 6))
def _plan(
    mdp: MDP,
    agent: Agent,
    tol: Scalar | None,
    dtype: Any,
    max_steps: int,
    discounting: Discounting | None,
    traces: bool,
) -> Plan:
    problem = *prepare_problem(mdp, agent, dtype), jnp.asarray(0 if tol is None else tol, dtype)
    return (
        plan_finite(*problem, max_steps)
        if discounting is None
        else plan_endless(*problem, max_steps, discounting, traces)
    )
