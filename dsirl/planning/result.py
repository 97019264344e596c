"""`Plan`, and how one is read out of an agent's deliberation."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dsirl.agents.base import Deliberation
from dsirl.arrays import Number, PyTree, Scalar
from dsirl.mdp import Actions
from dsirl.solvers.lanes import largest_of_all
from dsirl.solvers.status import Status

Table = Float[Array, "*members_and_times states actions"]
Column = Float[Array, "*members_and_times states"]


class Plan(PyTree):
    """An agent's plan. With a horizon its arrays have a leading axis of times, and a population's have
    one of members before that.

    Attributes:
        q: What the agent chooses by; -inf for a forbidden action.
        value: The agent's own value of each state.
        policy: softmax(q / temperature). At temperature 0, an even split among the best actions, or the odds
            of a mixed equilibrium.
        log_policy: Its logarithm, which stays finite where `policy` underflows.
        converged: If false, all of the arrays over states are NaN.
        status: A `Status` code that gives the reason.
        residual: A bound on how much another sweep would change the values, and on any equilibrium gap.
        error: A bound on the distance to the true values, rounding included; inf where none exists.
        steps: The number of sweeps.
        culprit: A state from which a plan at discount 1 does not end; otherwise -1.
        q1, value1, q2, value2: Each system's own, for a dual-system agent; otherwise `None`.
        control_cost: What such an agent's system 2 pays in each state, on average over `policy`.
    """

    q: Table
    value: Column
    policy: Table
    log_policy: Table
    converged: Bool[Array, "*members"]
    status: Int[Array, "*members"]
    residual: Float[Array, "*members"]
    error: Float[Array, "*members"]
    steps: Int[Array, "*members"]
    culprit: Int[Array, "*members"]
    q1: Table | None = None
    value1: Column | None = None
    q2: Table | None = None
    value2: Column | None = None
    control_cost: Column | None = None

    def explain(self) -> str:
        """In words, whether the plan converged and what to do if not."""
        codes = np.asarray(self.status)
        if codes.ndim == 0:
            place = f" It happens from state {int(self.culprit)}." if self.culprit >= 0 else ""
            return Status(int(codes)).advice + place
        return "\n".join(
            f"{count} of {codes.size} members (the first is {first}): {Status(code).advice}"
            for code, first, count in zip(*np.unique(codes, True, False, True), strict=True)
        )


class Verdict(NamedTuple):
    """The fields of a `Plan` that say how it ended."""

    status: Int[Array, ""]
    residual: Scalar
    error: Scalar
    steps: Int[Array, ""]
    culprit: Int[Array, ""]

    def held_to(self, tol: Scalar) -> "Verdict":
        """A failure, unless the plan is within `tol`. A `tol` of 0 asks for nothing."""
        reached = (tol == 0) | (jnp.where(jnp.isfinite(self.error), self.error, self.residual) <= tol)
        too_rough = (self.status == Status.CONVERGED) & ~reached
        return self._replace(status=jnp.where(too_rough, Status.PRECISION, self.status))


def assemble(arrays: dict[str, Array], verdict: Verdict, *, rough: bool = False) -> Plan:
    """A plan that is NaN unless it converged, or is allowed to be `rough` where it cycles."""
    converged = verdict.status == Status.CONVERGED
    kept = converged | (rough & (verdict.status == Status.CYCLES))
    shown: Any = {name: jnp.where(kept, array, jnp.nan) for name, array in arrays.items()}
    return Plan(**shown, converged=converged, **verdict._asdict())


def read_out(actions: Actions, thought: Deliberation, temperature: Number) -> dict[str, Array]:
    """The arrays of a plan, at one time."""
    policy, log_policy = _choose(actions, thought, jnp.asarray(temperature))
    arrays = {
        "q": actions.mask(thought.q).table(),
        "value": thought.value,
        "policy": policy,
        "log_policy": log_policy,
    }
    if (conflict := thought.conflict) is not None:
        arrays["q1"], arrays["q2"] = (actions.mask(q).table() for q in conflict.q)
        arrays["value1"], arrays["value2"] = conflict.values
        arrays["control_cost"] = (policy * conflict.control_cost.table()).sum(axis=1)
    return arrays


def _choose(actions: Actions, thought: Deliberation, temperature: Scalar) -> tuple[Table, Table]:
    def noisily() -> tuple[Table, Table]:
        log_policy = actions.log_softmax(thought.q, temperature)
        return jnp.exp(log_policy), log_policy

    def greedily() -> tuple[Table, Table]:
        if thought.policy is None:
            # All its odds are equal, so one logarithm a state is enough.
            even = actions.replace(term_size=thought.term_size).greedy(thought.q)
            policy, positive = even.table(), even.max()[:, None]
        else:
            policy = thought.policy.table()
            positive = jnp.where(policy > 0, policy, 1)
        return policy, jnp.where(policy > 0, jnp.log(positive), -jnp.inf)

    def either() -> tuple[Table, Table]:
        return jax.tree.map(functools.partial(jnp.where, temperature > 0), noisily(), greedily())

    # A branch that differs between members cannot be transposed once it has been differentiated.
    some_noisy, some_greedy = (
        largest_of_all(it.astype(jnp.int32)) for it in (temperature > 0, temperature == 0)
    )
    return jax.lax.switch(some_noisy + (some_noisy & some_greedy), [greedily, noisily, either])
