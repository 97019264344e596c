"""`solve` and `solve_batch`: the planner with checked input, in float64, returning NumPy."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np

from dsirl._utils.float64 import float64_scope
from dsirl._utils.programs import bounded_jit
from dsirl._utils.tracing import TracedFunction, cast_to_float64, copy_to_numpy
from dsirl.agents import Agent
from dsirl.agents.dual import DualSystem
from dsirl.arrays import PyTree
from dsirl.mdp import MDP
from dsirl.memory import check_memory
from dsirl.planning.pure import check_limits, check_types, plan, sketch
from dsirl.planning.result import Plan
from dsirl.solvers.devices import in_chunks
from dsirl.solvers.status import Status


class PlanningError(ValueError):
    """There is no plan to return. `status` gives the reason, and `culprit` is as in a `Plan`."""

    def __init__(self, message: str, status: Status, culprit: int = -1) -> None:
        super().__init__(message, status, culprit)
        self.status, self.culprit = status, culprit

    def __str__(self) -> str:
        return self.args[0]


def check_agent(mdp: MDP, agent: Agent) -> None:
    """Raise a ValueError that names whatever is wrong with the agent's shapes or known numbers."""
    check_types(mdp, agent)
    agent.check_shapes(mdp)
    agent.check_ranges(mdp)


def solve(mdp: MDP, agent: Agent, *, tol: float | None = None, max_steps: int | None = None) -> Plan:
    """As `plan`, but in float64 and with NumPy results, and it raises rather than return a failed plan.

    Raises:
        ValueError: For bad input.
        PlanningError: A kind of ValueError, for a plan that does not converge.
    """
    check_agent(mdp, agent)
    with float64_scope():
        # Homotopy continuation is slow to compile, so it is added only for a plan that cycles.
        for planner in sketch, plan:
            result = copy_to_numpy(
                planner(copy_to_numpy(mdp), cast_to_float64(agent), tol=tol, max_steps=max_steps)
            )
            if result.status != Status.CYCLES:
                break
    status = Status(int(result.status))
    if not result.converged:
        raise PlanningError(result.explain(), status, int(result.culprit))
    return jax.tree.map(lambda leaf: leaf.item() if leaf.ndim == 0 else leaf, result).replace(status=status)


def solve_batch(
    mdp: MDP,
    make_agent: Callable[[Any], Agent],
    params: chex.ArrayTree,
    *,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Plan:
    """Solve for a population of agents, in float64, in chunks of bounded memory, on all devices.

    A member that fails is flagged in `converged` and `status`, is NaN, and leaves the others alone.

    Args:
        mdp: The dynamics, which all members share.
        make_agent: Builds one agent from one member of `params`, with `jax.numpy` operations.
        params: An array, or a pytree of arrays, whose first axis runs over the members.
        tol: As for `plan`.
        max_steps: As for `plan`.
    """
    batch = _to_batch(params)
    batch_size = len(jax.tree.leaves(batch)[0])
    check_limits(tol, max_steps)
    with float64_scope():
        first_params = jax.tree.map(operator.itemgetter(0), batch)
        traced_make_agent = TracedFunction.of(make_agent, first_params)
        element_count = _check_batch(mdp, traced_make_agent, first_params, batch_size)
    solver = _BatchSolver(
        copy_to_numpy(mdp), traced_make_agent, None if tol is None else float(tol), max_steps
    )

    plans: Any = None
    for indices, chunk_plans in in_chunks(solver, batch, element_count):
        if plans is None:
            plans = jax.tree.map(
                lambda leaf: np.empty((batch_size, *leaf.shape[1:]), leaf.dtype), chunk_plans
            )
        _assign_plans(plans, indices, chunk_plans)
    with float64_scope():
        for index in np.flatnonzero(plans.status == Status.CYCLES):
            element_params = jax.tree.map(operator.itemgetter(index), batch)
            _assign_plans(plans, index, _solve_with_continuation(solver, element_params))
    return plans


def _assign_plans(plans: Plan, indices: Any, new_plans: Plan) -> None:
    for target, source in zip(jax.tree.leaves(plans), jax.tree.leaves(new_plans), strict=True):
        target[indices] = source


class _BatchSolver(PyTree):
    mdp: MDP
    make_agent: TracedFunction
    tol: float | None
    max_steps: int | None = dataclasses.field(metadata={"static": True})

    def solve_element(self, planner: Callable[..., Plan], params: Any) -> Plan:
        agent = cast_to_float64(self.make_agent(params))
        return planner(self.mdp, agent, tol=self.tol, max_steps=self.max_steps)

    def __call__(self, batch: Any) -> Plan:
        return jax.vmap(functools.partial(self.solve_element, sketch))(batch)


@bounded_jit
def _solve_with_continuation(solver: _BatchSolver, params: Any) -> Plan:
    return solver.solve_element(plan, params)


def _check_batch(mdp: MDP, make_agent: TracedFunction, params: Any, batch_size: int) -> int:
    """Check what all agents share, and that their plans fit in memory. Return one plan's element count."""

    def make_checked_agent(params: Any) -> Agent:
        check_agent(mdp, agent := make_agent(params))
        return agent

    agent = jax.eval_shape(make_checked_agent, params)
    # A plan has arrays by state and action, and arrays by state.
    table_count, column_count = (5, 4) if isinstance(agent, DualSystem) else (3, 1)
    check_memory(
        8 * batch_size * math.prod(mdp.plan_shape[:-1]) * (table_count * mdp.n_actions + column_count),
        f"The plans of {batch_size:,} members for {mdp!r}",
        "Call solve_batch on slices of the population, and keep only what you need of each.",
    )
    return agent.cells(mdp)


def _to_batch(params: Any) -> Any:
    def is_array_like(node: Any) -> bool:
        # A list of numbers or of rows is one array; a tuple or a dict holds several.
        return isinstance(node, list) and not any(isinstance(item, dict) for item in node)

    def to_array(leaf: Any) -> np.ndarray:
        array = np.array(leaf)
        return array.astype(np.float64) if array.dtype.kind == "f" else array

    batch = jax.tree.map(to_array, params, is_leaf=is_array_like)
    shapes = [leaf.shape for leaf in jax.tree.leaves(batch)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"params holds arrays of shapes {shapes}. Give them all the same first axis, "
            "with one entry for each member, and at least one member."
        )
    return batch
