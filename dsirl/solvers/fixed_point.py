"""Solve an `Equation` for a whole population at once. The private functions' arrays end in lanes."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dsirl.arrays import PerSystem, Scalar, Values
from dsirl.mdp import PerAction
from dsirl.memory import check_memory, get_device_memory_limit
from dsirl.solvers.devices import backend, devices
from dsirl.solvers.endings import Notes, review_endings
from dsirl.solvers.equation import Discounting, Equation
from dsirl.solvers.equilibrium import Choice, Held, Mix
from dsirl.solvers.krylov import get_max_batch_size
from dsirl.solvers.lanes import count_lanes, in_lanes, materialised, one_lane, update_lanes
from dsirl.solvers.loop import Limits, Progress, error_bound, iterate, noise
from dsirl.solvers.resolution import has_unresolved_state
from dsirl.solvers.routes import Faithful, shortcuts
from dsirl.solvers.status import RUNNING, Status
from dsirl.solvers.tracing import ATTEMPTS, MAX_STATES, trace

# On a CPU, sweeping one member alone costs about as much as sweeping this many side by side.
SOLO_COST = 3


class FixedPoint(NamedTuple):
    found: tuple[Values, tuple[PerAction, ...]]  # the values and their look-ahead
    mix: Mix | None  # where a `Choice` may have been traced
    status: Int[Array, "*lanes"]
    residual: Scalar
    error: Scalar
    steps: Int[Array, "*lanes"]
    culprit: Int[Array, "*lanes"]


class Search(NamedTuple):
    progress: Progress
    culprit: Int[Array, "lanes"]
    mix: Mix | None


def find_fixed_point(
    equation: Equation,
    valid: Bool[Array, ""],
    tol: Scalar,
    max_steps: int,
    *,
    traces: bool,
    keep_batched: bool = False,
) -> FixedPoint:
    """Iterate from 0 to within `tol`, or as close as rounding allows. Not differentiable.

    Where the iteration of a `Choice` cycles, its equilibrium is traced. If not `traces`, the status says
    so, perhaps too soon, and the values are those of the last sweep. With `keep_batched`, which
    excludes `traces`, slow elements do not leave the batch, which saves compiling a second loop.
    """
    (actions, states), ulps, stride = equation.transitions.shape, equation.ulps, equation.stride
    # Without tracing this is a first try, or a rough one, and may give up soon.
    hasty, traces = not traces, traces and states <= MAX_STATES

    def find(equation: Equation, valid: Bool[Array, "lanes"], tol: Scalar) -> FixedPoint:
        lanes = count_lanes((equation, valid, tol))
        _check_size(lanes, actions, states, equation, tol.dtype)
        status = jnp.broadcast_to(jnp.where(valid, RUNNING, Status.INVALID_INPUT).astype(jnp.int32), lanes)
        start = jnp.zeros((len(equation.systems), states, lanes), tol.dtype)
        search = Search(Progress.begin(start, status), jnp.full_like(status, -1), None)
        sweep = functools.partial(_sweep, ulps, stride, max_steps, hasty)
        if keep_batched or not isinstance(equation.backup, Choice):
            return _conclude(equation, tol, sweep(equation, tol, search))

        # A member that cycles takes a hundred times as long as the rest, who should not sweep along.
        solo = lanes // SOLO_COST if backend() == "cpu" else 0
        if solo or (lanes > 1 and backend() != "cpu"):
            search = sweep(equation, tol, search, solo)
        if traces:
            nothing = jnp.zeros((actions, states, lanes), tol.dtype)
            odds, nowhere = PerAction.of(nothing), nothing[0] > 0
            search = search._replace(mix=Mix(odds, odds, nowhere, nowhere))

        def finish(lane: Int[Array, ""]) -> Search:
            member = one_lane((equation, tol, search), lane)
            return _sweep_or_trace(sweep, *member) if traces else sweep(*member)

        chunk_size = get_max_batch_size(len(equation.systems) * states) if traces else 1
        return _conclude(equation, tol, update_lanes(search, _is_open(search), finish, chunk_size))

    return in_lanes(find, equation, valid, tol)


def _check_size(lanes: int, actions: int, states: int, equation: Equation, dtype: Any) -> None:
    # The loop holds five sets of values, and its result a look-ahead for each action.
    size = lanes * states * len(equation.systems) * (5 + actions) * dtype.itemsize
    # Only inputs on a mesh can be sharded. Inside `shard_map`, `lanes` already counts one shard.
    meshes = {jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(equation)}
    shard_count = max(
        math.prod(length for axis, length in mesh.shape.items() if axis not in mesh.manual_axes)
        for mesh in meshes
    )
    local_devices = [device for device in devices() if device.process_index == jax.process_index()]
    check_memory(
        size,
        f"Planning for {lanes:,} members at once, on {states:,} states,",
        "Use dsirl.solve_batch, jax.lax.map with a batch_size, or jax.shard_map over several devices.",
        available=get_device_memory_limit(local_devices[0], shard_count),
    )


def _sweep(
    ulps: float,
    stride: int,
    max_steps: int,
    hasty: bool,
    equation: Equation,
    tol: Scalar,
    search: Search,
    stragglers: int = 0,
) -> Search:
    assert equation.discounting is not None
    start = search.progress.values
    limits = Limits(equation.rates, tol, ulps, equation.backup.scale(), equation.shifts, max_steps, stride)
    # At discount 1 even a rising backup has many fixed points, and a leap could pick a wrong one.
    horizon = jnp.where(limits.rate < 1, limits.horizon, 0)
    undiscounted = equation.discounting is Discounting.PERHAPS_NONE
    progress, notes = iterate(
        equation.fuse_ties().sweep,
        search.progress,
        shortcuts(start, horizon, stride, equation.discounting, equation.linearise)
        if equation.contracts
        else Faithful.begin(start, hasty=hasty),
        limits,
        review=functools.partial(review_endings, equation) if undiscounted else None,
        notes=Notes(restarts=jnp.zeros_like(search.culprit), culprit=search.culprit),
        stragglers=stragglers,
    )
    return search._replace(progress=progress, culprit=notes.culprit)


def _is_open(search: Search) -> Bool[Array, "lanes"]:
    status = search.progress.status
    return (status == RUNNING) | ((status == Status.CYCLES) & (search.mix is not None))


def _sweep_or_trace(sweep: Any, equation: Equation, tol: Scalar, search: Search) -> Search:
    """Iterate one member. If it cycles, trace a mix, evaluate that by iterating, and check its gap."""
    choice: Any = equation.backup

    def start_from_trace(search: Search, attempt: Int[Array, ""]) -> tuple[Search, Scalar]:
        traced = trace(jax.tree.map(lambda leaf: leaf[..., 0], equation), attempt)
        values, mix, leeway = jax.tree.map(lambda leaf: leaf[..., None], traced)
        status = jnp.where(jnp.isnan(leeway), Status.CYCLES, RUNNING).astype(jnp.int32)
        progress = Progress.begin(values, status)._replace(steps=search.progress.steps)
        return Search(progress, search.culprit, mix), leeway

    def go_on(carry: tuple[Search, Array]) -> tuple[Search, Array]:
        search, attempt = carry
        cycles = search.progress.status[0] == Status.CYCLES
        search, leeway = jax.lax.cond(cycles, start_from_trace, lambda it, _: (it, 0 * tol), search, attempt)
        backup = Held(choice.weights, choice.temperature, search.mix)
        search = sweep(equation.replace(backup=backup), jnp.where(cycles, 0, tol), search)

        progress = search.progress
        q = equation.q(equation.look_ahead(tuple(progress.values)))
        gap = backup.compute_gaps(equation.actions, q).max(axis=0)
        refuted = cycles & ~(gap <= leeway + noise(progress.rounding * sum(choice.weights)))
        status = jnp.where(refuted & (progress.status == Status.CONVERGED), Status.CYCLES, progress.status)
        progress = progress._replace(status=status, residual=jnp.maximum(progress.residual, gap))
        return search._replace(progress=progress), attempt + cycles

    return jax.lax.while_loop(
        lambda carry: _is_open(carry[0])[0] & (carry[1] < ATTEMPTS), go_on, (search, jnp.int32(0))
    )[0]


def _conclude(equation: Equation, tol: Scalar, search: Search) -> FixedPoint:
    progress = search.progress
    converged = progress.status == Status.CONVERGED
    values: PerSystem = jnp.where(converged | (progress.status == Status.CYCLES), progress.values, jnp.nan)
    error = error_bound(progress.residual, progress.rounding, equation.rates.max(axis=0))
    found = materialised(lambda it: (it, equation.look_ahead(it)), tuple(values), progress.steps[0])
    status = jnp.where(progress.status == Status.OVERFLOW, equation.breakdown, progress.status)
    if not equation.contracts:
        choice: Any = equation.backup
        backup = choice if search.mix is None else Held(choice.weights, choice.temperature, search.mix)
        is_unresolved = has_unresolved_state(
            equation.replace(backup=backup).fuse_ties(), values, found[1], tol
        )
        status = jnp.where(converged & is_unresolved, Status.PRECISION, status)
    return FixedPoint(
        found=found,
        mix=search.mix,
        status=status,
        residual=progress.residual,
        error=jnp.where(converged & equation.contracts, error, jnp.inf),
        steps=progress.steps,
        culprit=search.culprit,
    )
