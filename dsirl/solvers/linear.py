"""Solve the linear system of a fixed point's derivative, for a whole population at once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsirl.arrays import PerSystem, Values
from dsirl.solvers.adjoint import transposed_sweep
from dsirl.solvers.equation import Equation
from dsirl.solvers.jacobian import Jacobian
from dsirl.solvers.krylov import get_max_batch_size, solve_krylov
from dsirl.solvers.lanes import count_lanes, in_lanes, one_lane, update_lanes
from dsirl.solvers.loop import MAX_STEPS, Limits, Progress, iterate, noise
from dsirl.solvers.routes import shortcuts
from dsirl.solvers.status import RUNNING, Status

# In units of 1/(1-γ) sweeps. A system that contracts at the rate γ needs at most 36.
PATIENCE = 64


def solve_linear(equation: Equation, jacobian: Jacobian, source: Values, *, transposed: bool) -> Values:
    """The x with x = source + J x, or with the transpose of J; NaN if there is none."""
    ulps, contracts, discounting = equation.ulps, equation.contracts, equation.discounting
    stride = equation.stride
    assert discounting is not None

    def solve(
        jacobian: Jacobian,
        source: Values,
        rates: Float[Array, "systems lanes"],
        shifts: Bool[Array, "lanes"],
        repels: Bool[Array, "lanes"],
    ) -> Values:
        lanes = count_lanes((jacobian, source, rates, shifts, repels))
        start = jnp.stack([jnp.broadcast_to(part, (len(part), lanes)) for part in source])
        step = transposed_sweep(jacobian, lanes) if transposed else jacobian

        def sweep(x: Values) -> Values:
            return jax.tree.map(jnp.add, source, step(x))

        limits = Limits(rates, 0.0, ulps, 0.0, shifts & (not transposed), MAX_STEPS, stride)
        if not contracts:
            sweeps = jnp.nan_to_num(PATIENCE * limits.horizon).max().clip(max=MAX_STEPS).astype(jnp.int32)
            limits = limits._replace(ulps=ulps * jacobian.gain(), max_steps=sweeps)
        route = shortcuts(
            start, limits.horizon, stride, discounting, lambda _: jacobian, transposed=transposed
        )
        status = jnp.broadcast_to(jnp.where(repels, Status.CYCLES, RUNNING).astype(jnp.int32), lanes)
        progress, _ = iterate(sweep, Progress.begin(start, status), route, limits)
        solved = progress.status == Status.CONVERGED
        solution = jnp.where(solved, progress.values, jnp.nan)

        def solve_alone(lane: Int[Array, ""]) -> PerSystem:
            own_jacobian, own_source = one_lane((jacobian, start), lane)
            step = transposed_sweep(own_jacobian, 1) if transposed else own_jacobian
            x, residual = solve_krylov(lambda x: jnp.stack(step(tuple(x))), own_source, 0 * own_source, 0.0)
            rounding = ulps * jnp.finfo(x.dtype).eps * abs(x).max() * x.size**0.5
            return jnp.where(residual <= noise(rounding), x, jnp.nan)

        chunk_size = get_max_batch_size(start.size // lanes)
        return tuple(solution if contracts else update_lanes(solution, ~solved, solve_alone, chunk_size))

    return in_lanes(solve, jacobian, source, equation.rates, equation.shifts, equation.backup.repels())
