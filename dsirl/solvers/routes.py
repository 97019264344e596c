"""Where each block of sweeps starts: after a leap, after a Newton step, or just where the last one ended."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dsirl.arrays import PerSystem, PyTree, Scalar
from dsirl.solvers.equation import Discounting
from dsirl.solvers.jacobian import Jacobian
from dsirl.solvers.lanes import one_lane, update_lanes
from dsirl.solvers.loop import BLOCK, STRIDE, Block, Limits, Route, noise, reduce_states

# In units of the time that a change takes to fade. On random MDPs, runs that went on to converge stalled
# for at most 3 times 1/(1-γ) sweeps.
STALL, HASTY_STALL = 16, 3
SAMPLE = 200  # about as many states tell how far to leap


def _damped(block: Block) -> PerSystem:
    # Rounding can keep the values of a periodic chain swinging for ever; averaging stops that.
    return (block.late + block.last) / 2 + block.shift


def _fading(block: Block, limits: Limits) -> Bool[Array, "systems states lanes"]:
    """The values that are lost in the others' rounding, and falling fast enough to be on their way to 0.

    They would take until underflow to get there, and what is left of them would decide ties.
    """
    size, reach = abs(block.last), 4 * limits.horizon
    return (limits.rate < 1) & (size < reach * jnp.minimum(block.rounding, abs(block.late) - size))


def estimate_extrapolation_length(
    earlier: PerSystem, later: PerSystem, ignore_mean: Bool[Array, "systems lanes"] | None = None
) -> Scalar:
    """Return λ/(1-λ), or 0 if that is negative, for the least-squares λ of `later` = λ `earlier`."""
    sample = slice(None, None, earlier.shape[1] // SAMPLE | 1)
    earlier, later = earlier[:, sample], later[:, sample]
    if ignore_mean is not None:
        weight = ignore_mean / earlier.shape[1]
        earlier_sum, later_sum = reduce_states(jnp.add, 0, earlier, later)
        earlier, later = earlier - (weight * earlier_sum)[:, None], later - (weight * later_sum)[:, None]
    kept, lost = reduce_states(jnp.add, 0, earlier * later, earlier * (earlier - later))
    length = kept.sum(axis=0) / lost.sum(axis=0)
    return jnp.where(length > 0, length, 0)


class Extrapolating(NamedTuple):
    """For a sweep with one fixed point: leap to where the slowest part of the error is heading.

    If each stride shrinks the change by a factor λ, the strides to come add up to λ/(1-λ) times the
    last one. Leaping there removes the modes near γ that make value iteration slow. A leap can
    overshoot, so each one that fails to set a record for the residual doubles the wait for the next.
    In the end that leaves plain sweeps, which converge. The stopping rule trusts no leap.
    """

    furthest: Scalar  # the longest leap, in strides
    record: Scalar
    wait: Int[Array, "lanes"]
    due: Int[Array, "lanes"]

    @classmethod
    def begin(cls, start: PerSystem, horizon: Scalar, stride: int) -> Self:
        """`horizon` is 1/(1-γ), or 0 for a member that must not leap."""
        lanes = start.shape[-1]
        once = jnp.ones(lanes, jnp.int32)
        slowest = (1 - 1 / jnp.maximum(horizon, 1)) ** stride
        return cls(slowest / (1 - slowest), jnp.full(lanes, jnp.inf, start.dtype), once, once)

    def advance(self, block: Block, limits: Limits) -> tuple[PerSystem, Self, Bool[Array, "lanes"]]:
        length = estimate_extrapolation_length(block.middle - block.start, block.late - block.middle)
        length = jnp.minimum(length, self.furthest)

        due = block.number >= self.due
        shifting = abs(block.shift).max(axis=(0, 1)) > block.residual * limits.horizon
        leaps = due & (length > 0) & ~shifting & (block.residual > 2 * block.rounding)
        onward = jnp.where(leaps, block.late + length * (block.late - block.middle), _damped(block))

        improved = due & (block.residual < self.record)
        # Only after a record, so that it cannot undo the same progress for ever.
        onward = jnp.where(improved & _fading(block, limits), 0, onward)
        wait = jnp.where(improved, 1, jnp.where(due, 2 * self.wait, self.wait))
        route = self._replace(
            record=jnp.where(improved, block.residual, self.record),
            wait=wait,
            due=jnp.where(due, block.number + wait, self.due),
        )
        return onward, route, jnp.zeros_like(due)


class Newton(PyTree):
    """Extrapolate, but give Newton steps to the members for which that has cost as much as one would.

    For a maximum this is policy iteration. It rescues slow rotations, such as an engine's cycle of wear
    and replacement near discount 1, which a leap along one direction cannot remove.
    """

    first: Extrapolating
    linearise: Callable[[PerSystem], Jacobian] = dataclasses.field(metadata={"static": True})
    transposed: bool = dataclasses.field(metadata={"static": True})

    MAX_UNKNOWNS: ClassVar[int] = 2048  # the matrix is dense

    def advance(self, block: Block, limits: Limits) -> tuple[PerSystem, Self, Bool[Array, "lanes"]]:
        onward, first, circling = self.first.advance(block, limits)
        systems, states, _ = onward.shape
        unknowns = systems * states
        overdue = block.number * BLOCK > unknowns**2 // 128
        wanted = overdue & block.running & (first.furthest > 0) & (block.residual > 2 * block.rounding)

        def take_steps() -> PerSystem:
            jacobian, change = self.linearise(block.late), block.last - block.late
            identity = jnp.eye(unknowns, dtype=change.dtype)

            def step(lane: Int[Array, ""]) -> PerSystem:
                own_jacobian, own_change, own_values = one_lane((jacobian, change, block.late), lane)
                columns = own_jacobian(tuple(identity.reshape(systems, states, unknowns)))
                matrix = identity - jnp.concatenate(columns)
                move = jnp.linalg.solve(matrix.T if self.transposed else matrix, own_change.ravel())
                return own_values + move.reshape(own_values.shape)

            return update_lanes(onward, wanted, step)

        return jax.lax.cond(wanted.any(), take_steps, lambda: onward), self.replace(first=first), circling


def shortcuts(
    start: PerSystem,
    horizon: Scalar,
    stride: int,
    discounting: Discounting,
    linearise: Callable[[PerSystem], Jacobian],
    *,
    transposed: bool = False,
) -> Route:
    """The fastest route to a fixed point that is the only one."""
    route = Extrapolating.begin(start, horizon, stride)
    if discounting is Discounting.BRISK or start.shape[0] * start.shape[1] > Newton.MAX_UNKNOWNS:
        return route
    return Newton(route, linearise, transposed)


class Faithful(PyTree):
    """For a sweep whose answer is defined by plain iteration: follow it, and notice if it cycles.

    A cycle shows in one of two ways. The values return to a landmark, which is moved at every power of
    two (Brent's method). Or the residual does not halve in the time that a fixed policy would need to
    shrink it ten million times.

    A `hasty` watch is for where a cycle that is not one costs only a second look. It wants the residual to
    shrink every few blocks, by what a fixed policy would in half of one.
    """

    landmark: PerSystem
    record: Scalar
    record_block: Int[Array, "lanes"]
    hasty: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def begin(cls, start: PerSystem, *, hasty: bool) -> Self:
        lanes = start.shape[-1]
        return cls(start, jnp.full(lanes, jnp.inf, start.dtype), jnp.zeros(lanes, jnp.int32), hasty)

    def advance(self, block: Block, limits: Limits) -> tuple[PerSystem, Self, Bool[Array, "lanes"]]:
        only_rounding = block.residual <= block.rounding * limits.horizon
        onward = jnp.where(only_rounding, _damped(block), block.last + block.shift)
        distance = abs(onward - self.landmark).max(axis=(0, 1))
        returned = ~only_rounding & (distance * limits.horizon < 1e-3 * block.residual)

        brisk = self.hasty & (limits.rate < 1)
        shrunk = block.residual < self.record * jnp.maximum(brisk * limits.rate**STRIDE, 0.5)
        record_block = jnp.where(shrunk, block.number, self.record_block)
        # A change of mind can travel along a chain of states, one a sweep, without fading.
        travel = jnp.minimum(onward.shape[1] / 8, 4 * limits.horizon)
        fading = jnp.where(brisk, jnp.minimum(limits.horizon, BLOCK), limits.horizon)
        patience = (HASTY_STALL if self.hasty else STALL) * (fading + travel)
        patience = jnp.where(block.residual <= noise(block.rounding), 4 * limits.horizon + BLOCK, patience)
        stalled = (block.number - record_block) * BLOCK > patience

        route = self.replace(
            landmark=jnp.where(block.number & (block.number - 1) == 0, onward, self.landmark),
            record=jnp.where(shrunk, block.residual, self.record),
            record_block=record_block,
        )
        return onward, route, returned | stalled
