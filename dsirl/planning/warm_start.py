"""Plans for an optimizer: warm-started, and only as accurate as it requests."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsirl.agents.base import Agent, Deliberation, Solution
from dsirl.agents.single import Max
from dsirl.arrays import PerSystem, Scalar
from dsirl.mdp import MDP, PerAction
from dsirl.mdp.per_action import apply_fusion_barrier
from dsirl.planning.endless import build_solution
from dsirl.planning.finite import induct_without_bounds
from dsirl.planning.pure import check_problem, precision, prepare_problem, sketch
from dsirl.planning.result import read_out
from dsirl.solvers.equation import Backup, Discounting, Equation, System
from dsirl.solvers.fixed_point import find_fixed_point
from dsirl.solvers.inexact import solve_values
from dsirl.solvers.loop import MAX_STEPS
from dsirl.solvers.search_actions import SearchActions
from dsirl.solvers.search_storage import use_state_major_order
from dsirl.solvers.status import Status
from dsirl.solvers.tangents import attach_tangents

# A later stage amplifies the error of an earlier one, by up to 2 ψ / (1 - discount) for `Naive`.
EARLY_STAGE_VALUE_FACTOR, EARLY_STAGE_TANGENT_FACTOR = 1e-4, 1e-2
# Relative to the size of each derivative.
MIN_TANGENT_TOLERANCE, MAX_TANGENT_TOLERANCE = 1e-11, 1e-2


class SearchPlan(NamedTuple):
    """The part of a plan that a likelihood needs.

    Attributes:
        log_policy: As in a `Plan`.
        q: As in a `Plan`.
        status: CONVERGED; CYCLES if the arrays are only approximate; or a failure, with NaN arrays.
        values: The next call's `guess`: each stage's values, or `()` if no stage is a fixed point.
    """

    log_policy: Float[Array, "*times states actions"]
    q: Float[Array, "*times states actions"]
    status: Int[Array, ""]
    values: tuple[PerSystem, ...]


def plan_for_search(
    mdp: MDP,
    agent: Agent,
    guess: tuple[PerSystem, ...] | None,
    tolerance: Scalar | float,
    *,
    max_discount: float,
    is_greedy: bool,
    rows: Int[Array, "num_rows"] | None = None,
) -> SearchPlan:
    """Plan from a guess. Works under `jit`, `vmap` and first-order forward differentiation.

    Args:
        mdp: The dynamics. Pass them through `share_successors` beforehand, on the host.
        agent: The rewards, the discounts and the way of planning.
        guess: `values` of a nearby plan, or None. Its tangent is the guess for the derivative of `values`.
            A bad guess costs only time.
        tolerance: The estimated error to accept in `log_policy`, or in `q` at temperature 0. At 0, the
            status CONVERGED certifies the result of `plan`, up to rounding.
        max_discount: An upper bound on the discounts, so that code they cannot need is not compiled.
        is_greedy: Whether the temperature is always 0. Ties then decide the policy, so the values are
            iterated from 0 to full precision.
        rows: Indices into the flattened times and states. The tables then have only these rows.
    """
    check_problem(mdp, agent)

    def select_rows(tables: tuple[Array, Array]) -> tuple[Array, Array]:
        return (
            tables
            if rows is None
            else jax.tree.map(lambda table: table.reshape(-1, mdp.n_actions)[rows], tables)
        )

    if agent.foresight is not None:
        result = sketch(mdp, agent)
        return SearchPlan(*select_rows((result.log_policy, result.q)), result.status, ())

    dtype = precision(mdp, agent)
    actions = SearchActions(mdp.actions.allowed)
    mdp = mdp if is_greedy else mdp.replace(actions=actions)
    mdp, agent, is_valid = prepare_problem(mdp, agent, dtype)
    mdp = agent.imagine(mdp)
    temperature = jnp.asarray(agent.temperature, dtype)  # type: ignore[attr-defined]
    tolerance = jax.lax.stop_gradient(jnp.asarray(tolerance, dtype))

    def compute_tables(solution: Deliberation) -> tuple[Array, Array]:
        if is_greedy:
            arrays = read_out(mdp.actions, solution, temperature)
            return arrays["log_policy"], arrays["q"]
        return actions.compute_log_policy(solution.q, temperature), mdp.actions.mask(solution.q).table()

    if mdp.horizon is None:
        solver = _StageSolver(mdp, guess, is_valid, tolerance, temperature, max_discount, is_greedy)
        tables = compute_tables(agent.deliberate(mdp, solver))
        status, values = solver.status, tuple(solver.values)
    else:
        tables, status = induct_without_bounds(use_state_major_order(mdp), agent, compute_tables)
        status, values = jnp.where(is_valid, status, Status.INVALID_INPUT), ()
    tables = select_rows(tables)
    if rows is not None and not is_greedy:
        # The first table is left unused, so that the other rows' exponentials are never computed.
        q_by_action = tables[1].T
        selected = SearchActions(PerAction.of(q_by_action > -jnp.inf))
        finite_q = PerAction.of(jnp.where(q_by_action > -jnp.inf, q_by_action, 0))
        tables = selected.compute_log_policy(finite_q, temperature), tables[1]
    if not is_greedy:
        has_unresolved_ties = (status == Status.CONVERGED) & (temperature == 0)
        status = jnp.where(has_unresolved_ties, Status.CYCLES, status)
    log_policy, q = (jnp.where(_is_usable(status), table, jnp.nan) for table in tables)
    return SearchPlan(log_policy, q, status.astype(jnp.int32), values)


class _StageSolver:
    """The `Solve` for an infinite horizon. It records the values and the status of the stages so far."""

    def __init__(
        self,
        mdp: MDP,
        guess: tuple[PerSystem, ...] | None,
        is_valid: Bool[Array, ""],
        tolerance: Scalar,
        temperature: Scalar,
        max_discount: float,
        is_greedy: bool,
    ) -> None:
        self.mdp, self.guess, self.is_greedy = mdp, guess, is_greedy
        self.discounting = Discounting.of([max_discount], tolerance.dtype)
        # An error in the values is divided by the temperature on its way to `log_policy`.
        scaled_tolerance = temperature * jnp.maximum(tolerance, jnp.finfo(tolerance.dtype).eps)
        self.value_tolerance = jnp.where(temperature > 0, scaled_tolerance, tolerance) * (not is_greedy)
        self.tangent_tolerance = jnp.clip(tolerance**0.5 / 10, MIN_TANGENT_TOLERANCE, MAX_TANGENT_TOLERANCE)
        self.status = jnp.where(is_valid, Status.CONVERGED, Status.INVALID_INPUT)
        self.values: list[PerSystem] = []

    def __call__(
        self, backup: Backup, *systems: System, exact: bool = False, reward_error: Any = 0.0
    ) -> Solution:
        equation = Equation.of(self.mdp, backup, systems, self.discounting)
        value_tolerance = self.value_tolerance * (EARLY_STAGE_VALUE_FACTOR if exact else 1)
        tangent_tolerance = self.tangent_tolerance * (EARLY_STAGE_TANGENT_FACTOR if exact else 1)
        zeros = jnp.zeros((len(systems), self.mdp.n_states), value_tolerance.dtype)
        guess = zeros if self.guess is None else self.guess[len(self.values)]

        values, status = self._solve_values(*jax.lax.stop_gradient((equation, guess, value_tolerance)))
        values = attach_tangents(equation, values, guess, status, tangent_tolerance)
        self.status = jnp.where(_is_usable(self.status) & (status != Status.CONVERGED), status, self.status)
        self.values.append(values)
        expected = tuple(map(apply_fusion_barrier, equation.look_ahead(tuple(values))))
        return build_solution(equation, (tuple(values), expected), value_tolerance)

    def _solve_values(
        self, equation: Equation, guess: PerSystem, tolerance: Scalar
    ) -> tuple[PerSystem, Int[Array, ""]]:
        def solve_as_plan_does(is_active: Bool[Array, ""]) -> tuple[PerSystem, Int[Array, ""]]:
            result = find_fixed_point(
                equation, is_active, tolerance, MAX_STEPS, traces=False, keep_batched=True
            )
            return jnp.stack(result.found[0]), result.status

        is_active, is_discounted = _is_usable(self.status), equation.discounts.max() < 1
        checks_termination = self.discounting is Discounting.PERHAPS_NONE
        if self.is_greedy or any(type(system) is not System for system in equation.systems):
            values, status = solve_as_plan_does(is_active & (is_discounted | checks_termination))
        else:
            hold_policy = equation.contracts and not isinstance(equation.backup, Max)
            values, status = solve_values(
                equation, guess, is_active & is_discounted, tolerance, hold_policy=hold_policy
            )
            status = jnp.where(status == Status.MAX_STEPS, Status.CYCLES, status)
            if checks_termination:
                undiscounted_values, undiscounted_status = solve_as_plan_does(is_active & ~is_discounted)
                values = jnp.where(is_discounted, values, undiscounted_values)
                status = jnp.where(is_discounted, status, undiscounted_status)
        if checks_termination:
            return values, status
        # Nothing is known of a plan at discount 1 without those checks, so it looks one step ahead.
        is_unsolved = is_active & ~is_discounted
        return jnp.where(is_unsolved, 0, values), jnp.where(is_unsolved, Status.CYCLES, status)


def _is_usable(status: Int[Array, ""]) -> Bool[Array, ""]:
    return (status == Status.CONVERGED) | (status == Status.CYCLES)
