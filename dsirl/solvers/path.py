"""The logit equilibria of one member, as a path through the temperatures. Nothing here has lanes.

The log-policy z is an unknown beside the values, with the equations q = τ z + const and V_i = Σ_a π Q_i.
These stay well behaved as τ falls to the size of rounding, where softmax(q / τ) would be noise. Each state's
z is eliminated from Newton's step, which leaves a linear system in the values that sweeps can solve.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dsirl.arrays import PerSystem, Scalar
from dsirl.mdp import PerAction
from dsirl.solvers.equation import Equation
from dsirl.solvers.equilibrium import Choice, stiffness
from dsirl.solvers.jacobian import Jacobian
from dsirl.solvers.krylov import solve_krylov

Table = Float[Array, "actions states"]
Blend = Float[Array, "systems systems states"]

# Lengths along the path are in the square roots of the probabilities, and in this multiple of log τ.
LOG_SCALE = 0.1


class Point(NamedTuple):
    """A place on or near the path, or a move from one."""

    values: PerSystem
    log_policy: Table  # 0 for a forbidden action
    log_temperature: Scalar


class Path:
    def __init__(self, equation: Equation) -> None:
        assert isinstance(equation.backup, Choice)
        self.equation, self.choice = equation, equation.backup
        self.weights = jnp.stack(self.choice.weights)
        self.eps = jnp.finfo(self.weights.dtype).eps
        allowed, shape = equation.actions.allowed, equation.transitions.shape
        self.allowed = jnp.ones(shape, bool) if allowed is None else allowed.stacked()
        gearing = jnp.stack([system.gearing for system in equation.systems])
        self.gearing = jnp.where(jnp.stack(equation.ends), 0, gearing[:, None])[:, None]
        self.nothing = jnp.zeros((len(self.weights), shape[1]), self.weights.dtype)
        rewards = self.joint(abs(self.q(self.nothing)))
        self.stakes = rewards.max()
        self.min_reward = rewards.min(where=rewards > 0, initial=self.stakes)

    def q(self, values: PerSystem) -> Float[Array, "systems actions states"]:
        q = self.equation.q(self.equation.look_ahead(tuple(values)))
        return jnp.where(self.allowed, jnp.stack([own.stacked() for own in q]), 0)

    def joint(self, q: Float[Array, "systems *axes"]) -> Float[Array, "*axes"]:
        return self.choice.joint(tuple(q))

    def policy(self, log_policy: Table) -> Table:
        return jnp.where(self.allowed, jnp.exp(log_policy), 0)

    def size(self, values: PerSystem) -> Scalar:
        """Of the joint values. It stays above 0 even if they vanish as τ does."""
        return self.joint(abs(values)).max() + 1e-6 * self.min_reward

    def moved(self, point: Point, move: Point) -> Point:
        values, logits, log_temperature = jax.tree.map(jnp.add, point, move)
        log_policy = jax.nn.log_softmax(logits, axis=0, where=self.allowed)
        return Point(values, jnp.where(self.allowed, log_policy, 0), log_temperature)

    def distance(self, here: Point, there: Point) -> Scalar:
        roots = abs(self.policy(here.log_policy / 2) - self.policy(there.log_policy / 2)).max()
        return jnp.maximum(roots, LOG_SCALE * abs(here.log_temperature - there.log_temperature))

    def velocity(self, point: Point, move: Point) -> Float[Array, "cells+1"]:
        """A small move, in the coordinates that lengths are measured in."""
        roots = self.policy(point.log_policy / 2) * move.log_policy / 2
        return jnp.append(roots, LOG_SCALE * move.log_temperature)

    def linearise(self, point: Point, guess: PerSystem, tol: Scalar) -> tuple[Point, Point]:
        """Newton's step at a fixed temperature, and how the equilibrium moves with log τ."""
        policy, temperature = self.policy(point.log_policy), jnp.exp(point.log_temperature)

        def centred(table: Array) -> Array:
            return table - (policy * table).sum(axis=-2, keepdims=True)

        q = self.q(point.values)
        errors = (policy * q).sum(axis=1) - point.values
        spread = centred(centred(q))  # twice, since a rare action's share of the mean is lost in rounding
        entropy = temperature * centred(point.log_policy)
        unfair = self.joint(spread) - entropy
        # Chasing rounding would tip the odds between actions that tie.
        unfair = centred(jnp.where(abs(unfair) > 2 * self.eps * self.size(point.values), unfair, 0))

        # With τ dz = dq + imbalance, system i's equation is dV_i = error_i + Σ_a π (dQ_i + spread_i dz).
        # The last system's spread follows from the joint one, which is only of the size of τ.
        leans = policy * jnp.stack([*spread[:-1], entropy + unfair]) / temperature
        blend, blend_leans = self._blends(leans[0])
        leans = (blend_leans[:, :, None] * leans).sum(axis=1)
        jacobian = self._jacobian(point.values, blend, blend[:, :, None] * policy, leans)

        # The change of z that raises V1 by 1, among the actions whose odds matter to it.
        tipping = spread[0] * jnp.minimum(abs(policy * spread[0]) * self.weights.sum() / temperature, 1)
        effect = (policy * spread[0] * tipping).sum(axis=0)
        tipping = tipping * (1 - blend[0, 0]) / (effect + (effect == 0))

        def solve(problem: tuple[PerSystem, Table, PerSystem]) -> tuple[PerSystem, Table]:
            errors, imbalance, guess = problem
            source = (blend * errors).sum(axis=1) + (leans * imbalance).sum(axis=1)
            change, _ = solve_krylov(jacobian.stacked, source, guess, tol * jnp.linalg.norm(source))
            dq = self.gearing * jnp.stack([jacobian.transitions.expect(own).stacked() for own in change])
            dz = centred(self.joint(dq) + imbalance) / temperature
            # Dividing by τ magnifies the solver's error. Where the odds matter, V1 tells them better.
            miss = change[0] - errors[0] - (policy * (dq[0] + spread[0] * dz)).sum(axis=0)
            return change, dz + tipping * miss

        problems = zip((errors, unfair, self.nothing), (self.nothing, -entropy, guess), strict=True)
        changes, dz = jax.lax.map(solve, tuple(map(jnp.stack, problems)))
        same = jnp.zeros_like(temperature)
        return Point(changes[0], dz[0], same), Point(changes[1], dz[1], same + 1)

    def _blends(self, lean: Table) -> tuple[Blend, Blend]:
        """How to recombine each state's equations, so that V1's has a slope of about 1 rather than 1/τ.

        The first is in terms of each system's own equation, the second of V1's and the joint one.
        """
        scale = 1 / (1 + stiffness(PerAction.of(lean), self.choice.weights))
        one, zero = jnp.ones_like(scale), jnp.zeros_like(scale)
        if len(self.weights) == 1:
            return one[None, None], one[None, None] / self.weights[0]
        first, second = self.weights
        return (
            jnp.array([[scale, zero], [(1 - scale) * first / second, one]]),
            jnp.array([[scale, zero], [-scale * first / second, one / second]]),
        )

    def _jacobian(self, values: PerSystem, blend: Blend, direct: Array, leans: Array) -> Jacobian:
        weights = (direct + self.weights[:, None, None] * leans[:, None]) * self.gearing
        return Jacobian(
            self.equation.slopes(tuple(values)),
            tuple(tuple(map(PerAction.of, row)) for row in weights),
            tuple(map(tuple, jnp.eye(len(values), dtype=values.dtype)[..., None] - blend)),
        )
