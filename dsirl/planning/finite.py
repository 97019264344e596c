"""Planning by backward induction: from a horizon, or from as far ahead as the agent sees.

At each time the agent deliberates once, and each of its stages backs up that stage's values of the next time.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dsirl.agents.base import Agent, Deliberation, Solution
from dsirl.agents.numbers import REWARD
from dsirl.arrays import Scalar, Values
from dsirl.mdp import MDP
from dsirl.mdp.rewards import varies_in_time
from dsirl.planning.result import Plan, Verdict, assemble, read_out
from dsirl.solvers.derivatives import unless_failed
from dsirl.solvers.equation import Backup, Equation, System
from dsirl.solvers.repeats import repeat, swept
from dsirl.solvers.status import Status


class Stage(NamedTuple):
    values: Values
    error: Scalar
    status: Int[Array, ""]


def plan_finite(mdp: MDP, agent: Agent, valid: Bool[Array, ""], tol: Scalar, max_steps: int) -> Plan:
    # An invalid foresight could be any number, and would hold up the whole population.
    foresight = None if agent.foresight is None else jnp.where(valid, agent.foresight, 1).astype(jnp.int32)
    steps = jnp.int32(mdp.horizon) if foresight is None else foresight.clip(max=mdp.horizon)

    def induct(inputs: tuple) -> tuple[tuple[dict[str, Array], Verdict], Bool[Array, ""]]:
        mdp, agent, foresight, steps, valid, tol = inputs
        run = _look_ahead if mdp.horizon is None else _count_down
        arrays, stages = run(agent.imagine(mdp), agent, foresight)
        status = jnp.select(
            [~valid, steps > max_steps],
            [Status.INVALID_INPUT, Status.MAX_STEPS],
            jnp.stack([stage.status for stage in stages]).max(),
        )
        verdict = Verdict(status, jnp.zeros_like(tol), stages[-1].error.max(), steps, jnp.int32(-1)).held_to(
            tol
        )
        return (arrays, verdict), verdict.status == Status.CONVERGED

    (arrays, verdict), converged = unless_failed(induct, (mdp, agent, foresight, steps, valid, tol))
    return assemble(arrays, verdict._replace(error=jnp.where(converged, verdict.error, jnp.inf)))


def induct_without_bounds(
    mdp: MDP, agent: Agent, compute_outputs: Callable[[Deliberation], Any]
) -> tuple[Any, Int[Array, ""]]:
    """Return `compute_outputs` of each time, and a status, for an agent that plans to the horizon."""

    def step(later: list[Stage], time: Int[Array, ""]) -> tuple[list[Stage], Any]:
        solution, stages = _deliberate(mdp, agent.at_time(time, mdp), lambda index, _: later[index])
        # With the error bounds constant, their code is dropped.
        stages = [stage._replace(error=old.error) for stage, old in zip(stages, later, strict=True)]
        return stages, compute_outputs(solution)

    times = jnp.arange(mdp.horizon, dtype=jnp.int32)
    stages, outputs = jax.lax.scan(step, _build_terminal_stages(mdp, agent), times, reverse=True)
    return outputs, jnp.stack([stage.status for stage in stages]).max()


def _look_ahead(mdp: MDP, agent: Any, foresight: Int[Array, ""]) -> tuple[dict[str, Array], list[Stage]]:
    thought, stages = _deliberate(mdp, agent, lambda _, equation: _after(equation, foresight - 1))
    return read_out(mdp.actions, thought, agent.temperature), stages


def _count_down(
    mdp: MDP, agent: Any, foresight: Int[Array, ""] | None
) -> tuple[dict[str, Array], list[Stage]]:
    horizon: Any = mdp.horizon
    changing = any(kind is REWARD and varies_in_time(it, mdp) for _, it, kind in agent.numbers())

    def back_up(time: Int[Array, ""], later: list[Stage]) -> tuple[Deliberation, list[Stage]]:
        return _deliberate(mdp, agent.at_time(time, mdp), lambda stage, _: later[stage])

    at_end = _build_terminal_stages(mdp, agent)

    def step(later: list[Stage], time: Int[Array, ""]) -> tuple[list[Stage], tuple]:
        if foresight is not None and changing:
            last = jnp.minimum(time + foresight, horizon) - 1
            later = repeat(lambda turn, it: back_up(last - turn, it)[1], at_end, last - time, horizon)
        thought, now = back_up(time, later)
        report = read_out(mdp.actions, thought, agent.temperature), [it._replace(values=()) for it in now]
        if foresight is None:
            return now, report
        # With steady rewards, all times that are further from the end than the agent sees look alike.
        return jax.tree.map(functools.partial(jnp.where, horizon - time < foresight), now, later), report

    return jax.lax.scan(step, at_end, jnp.arange(horizon, dtype=jnp.int32), reverse=True)[1]


def _build_terminal_stages(mdp: MDP, agent: Agent) -> list[Stage]:
    first_try = functools.partial(_deliberate, mdp, following=lambda _, equation: _at_end(equation))
    _, shapes = jax.eval_shape(first_try, agent.at_time(jnp.int32(0), mdp))
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def _deliberate(mdp: MDP, agent: Agent, following: Any) -> tuple[Deliberation, list[Stage]]:
    """Deliberate at one time. `following(number, equation)` gives a stage as it is at the next."""
    stages: list[Stage] = []

    def solve(backup: Backup, *systems: System, exact: bool = False, reward_error: Any = 0.0) -> Solution:
        equation = Equation.of(mdp, backup, systems, None)
        later = following(len(stages), equation)
        ahead = equation.look_ahead(later.values)
        q, values = equation.q(ahead), equation.back_up(ahead, later.values)
        size = _size(values + later.values)
        error = equation.rates.max() * later.error + _rounding(equation, size) + reward_error
        error = jax.lax.stop_gradient(jnp.where(equation.contracts, error, jnp.inf))
        stages.append(Stage(values, error, jnp.where(jnp.isfinite(size), later.status, equation.breakdown)))
        return Solution(q, values, error, equation.compute_policy(q, later.values))

    return agent.deliberate(mdp, solve), stages


def _at_end(equation: Equation) -> Stage:
    nothing = jnp.zeros(equation.transitions.shape[1], equation.discounts.dtype)
    return Stage((nothing,) * len(equation.systems), nothing[0], jnp.int32(Status.CONVERGED))


def _after(equation: Equation, sweeps: Int[Array, ""]) -> Stage:
    end, rate = _at_end(equation), equation.rates.max()
    # No iterate exceeds the first by more than this factor, and no more roundings than this survive.
    reach = jnp.minimum(sweeps, 1 / (1 - rate))
    error = reach * _rounding(equation, reach * _size(equation.sweep(end.values)))
    return end._replace(values=swept(equation, end.values, sweeps), error=error)


def _size(values: Values) -> Scalar:
    return abs(jnp.stack(values)).max()


def _rounding(equation: Equation, size: Scalar) -> Scalar:
    return equation.ulps * jnp.finfo(size.dtype).eps * (size + equation.backup.scale())
