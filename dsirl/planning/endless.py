"""Planning without a limit on the steps: each of an agent's stages is a fixed point.

An agent deliberates twice. The first time its numbers are constants, and the loops find its fixed points
and whether they converged. The second time the fixed points are given, and derivatives flow.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from dsirl.agents.base import Agent, Solution
from dsirl.arrays import Scalar
from dsirl.mdp import MDP
from dsirl.planning.result import Plan, Verdict, assemble, read_out
from dsirl.solvers.derivatives import Found, as_fixed_point, unless_failed
from dsirl.solvers.equation import Backup, Discounting, Equation, System
from dsirl.solvers.equilibrium import Balanced, Choice
from dsirl.solvers.fixed_point import FixedPoint, find_fixed_point
from dsirl.solvers.status import Status


def plan_endless(
    mdp: MDP,
    agent: Agent,
    valid: Bool[Array, ""],
    tol: Scalar,
    max_steps: int,
    discounting: Discounting,
    traces: bool,
) -> Plan:
    find = functools.partial(find_fixed_point, valid=valid, max_steps=max_steps, traces=traces)
    stages = _find_stages(*jax.lax.stop_gradient((mdp, agent, tol)), find, discounting)
    last, steps = stages[-1], jnp.stack([stage.steps for stage in stages]).sum()
    verdict = Verdict(last.status, last.residual, last.error, steps, last.culprit).held_to(tol)
    for stage in reversed(stages[:-1]):
        failed = stage.status != Status.CONVERGED
        verdict = verdict._replace(
            status=jnp.where(failed, stage.status, verdict.status),
            culprit=jnp.where(failed, stage.culprit, verdict.culprit),
        )
    inputs = mdp, agent, stages, verdict.status == Status.CONVERGED
    arrays, _ = unless_failed(functools.partial(_read_stages, discounting), inputs)
    return assemble(arrays, verdict, rough=not traces)


def _find_stages(
    mdp: MDP, agent: Agent, tol: Scalar, find: Callable[..., FixedPoint], discounting: Discounting
) -> list[FixedPoint]:
    mdp, stages = agent.imagine(mdp), []

    def solve(backup: Backup, *systems: System, exact: bool = False, reward_error: Any = 0.0) -> Solution:
        equation = Equation.of(mdp, backup, systems, discounting)
        inherited = reward_error / (1 - equation.rates.max())
        bounded = jnp.isfinite(inherited)
        own_tol = jnp.zeros_like(tol) if exact else jnp.maximum(tol - jnp.where(bounded, inherited, 0), 0)
        stage = find(equation, tol=own_tol)
        stages.append(stage._replace(error=jnp.where(bounded, stage.error + inherited, jnp.inf)))
        return build_solution(_smooth(equation, stage), stage.found, stages[-1].error)

    agent.deliberate(mdp, solve)
    return stages


def _read_stages(discounting: Discounting, inputs: tuple) -> tuple[dict[str, Array], Bool[Array, ""]]:
    mdp, agent, stages, converged = inputs
    mdp, remaining = agent.imagine(mdp), iter(stages)

    def solve(backup: Backup, *systems: System, **_: Any) -> Solution:
        stage = next(remaining)
        equation = _smooth(Equation.of(mdp, backup, systems, discounting), stage)
        return build_solution(equation, as_fixed_point(equation, stage.found), stage.error)

    return read_out(mdp.actions, agent.deliberate(mdp, solve), agent.temperature), converged


def _smooth(equation: Equation, stage: FixedPoint) -> Equation:
    """An equation that holds at the stage's values, even if they are a mixed equilibrium."""
    choice = equation.backup
    if not isinstance(choice, Choice) or stage.mix is None:
        return equation
    return equation.replace(backup=Balanced(choice.weights, choice.temperature, stage.mix))


def build_solution(equation: Equation, found: Found, error: Scalar) -> Solution:
    """Back up the look-ahead of a fixed point once."""
    values, ahead = found
    q = equation.q(ahead)
    return Solution(q, equation.back_up(ahead, values), error, equation.compute_policy(q, values))
