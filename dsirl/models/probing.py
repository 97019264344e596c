"""Evaluate a model's traced functions at its start, and derive the planner's static hints.

Each function takes one small compiled program, where eager evaluation would compile every primitive.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from dsirl._utils.programs import bounded_jit
from dsirl._utils.tracing import TracedFunction, cast_to_float64, copy_to_numpy
from dsirl.agents import Agent
from dsirl.mdp import MDP
from dsirl.mdp.estimated import EstimatedMDP
from dsirl.models.planning_task import PlanningTask
from dsirl.models.prediction import Covariates, Params

# `max_discount` is rounded up to one of these, so that models with similar discounts share programs.
DISCOUNT_BUCKETS = 0.9, 0.99, 0.995, 0.999999, 1.0
MAX_CORNER_DIMENSIONS = 10  # discounts that depend on more scalar parameters count as unknown
MISSING_BOUND = 1e30

Limits = dict[str, Float[Any, "2 *shape"]]  # each parameter's lower and upper bounds


def probe_task(
    task: PlanningTask, start: Params, x: Covariates, limits: Limits
) -> tuple[PlanningTask, MDP, Any]:
    """A prepared `task` with its hints set, and its MDP and agent at `start`. Call under `jax.enable_x64`."""
    mdp = task.dynamics
    if not isinstance(mdp, MDP):
        mdp = copy_to_numpy(_evaluate_function(mdp, (start, x)))
        if isinstance(mdp, EstimatedMDP):
            task = task.replace(start_mdp=mdp, transition_weights=np.ones(mdp.concentrations.shape))
    agent, discount, is_greedy = copy_to_numpy(_probe_agent(task.make_agent, start, x, limits))
    # A NaN fails every comparison, and so counts as 1.
    max_discount = next((bucket for bucket in DISCOUNT_BUCKETS if discount <= bucket), 1.0)
    return task.replace(max_discount=max_discount, is_greedy=bool(is_greedy)), mdp, cast_to_float64(agent)


@bounded_jit
def _evaluate_function(function: TracedFunction, inputs: Any) -> Any:
    return function(inputs)


@bounded_jit
def _probe_agent(
    make_agent: TracedFunction, start: Params, x: Covariates, limits: Limits
) -> tuple[Any, Float[Array, ""] | float, Bool[Array, ""] | bool]:
    """The agent at `start`, its largest discount within `limits`, and whether its temperature is always 0."""
    agent = make_agent((start, x))
    if not isinstance(agent, Agent):
        return agent, 1.0, False  # the caller raises the error

    def compute_discount(params: Params, x: Covariates) -> Array:
        discounts = make_agent((params, x)).discounts() or [1.0]
        return jnp.stack([jnp.max(jnp.asarray(discount, float)) for discount in discounts]).max()

    def compute_temperature(params: Params, x: Covariates) -> Any:
        return make_agent((params, x)).temperature

    temperature_varies = any(jax.tree.leaves(_find_used_inputs(compute_temperature, start, x)))
    is_greedy = False if temperature_varies else jnp.all(jnp.asarray(compute_temperature(start, x)) == 0)
    return agent, _maximize_over_corners(compute_discount, start, x, limits), is_greedy


def _maximize_over_corners(
    compute_discount: Callable[[Params, Covariates], Array], start: Params, x: Covariates, limits: Limits
) -> Float[Array, ""] | float:
    is_param_used, is_covariate_used = _find_used_inputs(compute_discount, start, x)
    sizes = {name: start[name].size for name, is_used in is_param_used.items() if is_used}
    if any(is_covariate_used.values()) or sum(sizes.values()) > MAX_CORNER_DIMENSIONS:
        return 1.0
    if not sizes:
        return compute_discount(start, x)
    is_upper = np.array(list(itertools.product([False, True], repeat=sum(sizes.values()))))
    corners = {}
    for name, mask in zip(sizes, np.split(is_upper, np.cumsum(list(sizes.values()))[:-1], 1), strict=True):
        low, high = jnp.clip(limits[name], -MISSING_BOUND, MISSING_BOUND)
        corners[name] = jnp.where(mask.reshape(-1, *low.shape), high, low)
    discounts = jax.vmap(lambda corner: compute_discount(start | corner, x))(corners)
    return jnp.maximum(discounts.max(), compute_discount(start, x))


def _find_used_inputs(function: Callable[..., Any], *inputs: Any) -> Any:
    """For each leaf of `inputs`, whether the output of `function` may depend on it."""
    jaxpr = jax.make_jaxpr(function)(*inputs).jaxpr
    used_ids = set(map(id, jaxpr.outvars))  # by identity, since literals are not hashable
    for equation in reversed(jaxpr.eqns):
        if not used_ids.isdisjoint(map(id, equation.outvars)):
            used_ids.update(map(id, equation.invars))
    return jax.tree.unflatten(jax.tree.structure(inputs), [id(var) in used_ids for var in jaxpr.invars])
