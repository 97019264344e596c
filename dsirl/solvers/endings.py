"""Discount 1: a plan counts only if it ends from every state. All arrays here end in lanes.

Without discounting a zero residual proves nothing, and a growing one can grow slowly. So the loop is
reviewed whenever a member settles, and after 1, 2, 4, ... blocks, to fail the hopeless early.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dsirl.arrays import Values
from dsirl.solvers.equation import Equation
from dsirl.solvers.lanes import expect
from dsirl.solvers.loop import BLOCK, Progress, Sweep
from dsirl.solvers.status import RUNNING, Status

Marks = Bool[Array, "systems states lanes"]

MAX_RESTARTS = 32


class Notes(NamedTuple):
    restarts: Int[Array, "lanes"]
    culprit: Int[Array, "lanes"]  # a state from which the plan does not end, or -1


def review_endings(
    equation: Equation, before: Progress, after: Progress, number: Int[Array, ""], notes: Notes
) -> tuple[Progress, Notes]:
    """A `Review` for `iterate`."""
    watched = (before.status == RUNNING) & (equation.discounts == 1).any(axis=0)
    settled = watched & (after.status == Status.CONVERGED)
    moving = watched & (after.status != Status.CONVERGED) & (number & (number - 1) == 0)

    def review() -> tuple[Progress, Notes]:
        trapped, endless, growing = _diagnose(
            equation, after, jnp.where(moving.any(), number * BLOCK // 2, 0)
        )
        # A free wait keeps alive a gain whose cost lies just beyond the sweeps so far. Starting again
        # from the losses already found removes that phantom, and never undercuts waiting for ever.
        phantom = (endless & (after.values > 0)).any(axis=(0, 1))
        restart = settled & phantom & (notes.restarts < MAX_RESTARTS) & equation.backup.contracts

        unbounded = moving & growing.any(axis=(0, 1))
        faults = jnp.where(unbounded, growing, (moving & trapped) | (settled & ~restart & endless)).any(
            axis=0
        )
        failed = faults.any(axis=0)
        status = jnp.select(
            [unbounded, failed, restart], [Status.UNBOUNDED, Status.NEVER_ENDS, RUNNING], after.status
        )
        values = jnp.where(restart, jnp.minimum(after.values, 0), after.values)
        culprit = jnp.where(failed, faults.argmax(axis=0).astype(jnp.int32), notes.culprit)
        return after._replace(values=values, status=status), Notes(notes.restarts + restart, culprit)

    return jax.lax.cond((settled | moving).any(), review, lambda: (after, notes))


def _diagnose(equation: Equation, progress: Progress, sweeps: Int[Array, ""]) -> tuple[Marks, Marks, Marks]:
    """The states from which no policy ends, the present one never ends, and it gains without limit."""
    values = progress.values
    ends = jnp.stack(jnp.broadcast_arrays(values[0], *equation.ends)[1:]) | (equation.discounts < 1)[:, None]
    follow_plan = equation.linearise(values)
    paths = follow_plan.paths()

    def follow_any_action(marks: Values) -> Values:
        return tuple(equation.actions.mask(expect(equation.transitions, mark), 0).max() for mark in marks)

    # If keeping to the present policy gains something in every state of a set that it never leaves, it
    # can gain that again and again.
    change = jnp.stack(equation.sweep(tuple(values))) - values
    gain = jax.lax.fori_loop(0, sweeps, lambda _, gain: change + jnp.stack(follow_plan(tuple(gain))), change)
    gainless = gain <= (sweeps + 1) * progress.rounding
    return (
        ~_can_reach(ends, follow_any_action, values.dtype),
        ~_can_reach(ends, paths, values.dtype),
        ~_can_reach(ends | gainless, paths, values.dtype),
    )


def _can_reach(targets: Marks, follow: Sweep, dtype: Any) -> Marks:
    def widen(carry: tuple[Marks, Array]) -> tuple[Marks, Array]:
        reached, _ = carry
        # A chance that is lost in rounding cannot hold the values back either.
        wider = reached | (jnp.stack(follow(tuple(reached.astype(dtype)))) > jnp.finfo(dtype).eps)
        return wider, (wider != reached).any()

    return jax.lax.while_loop(lambda carry: carry[1], widen, (targets, jnp.array(True)))[0]
