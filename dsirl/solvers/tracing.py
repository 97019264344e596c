"""Follow the logit equilibrium of one member from a high temperature down to its own.

At a high temperature there is one equilibrium, and the path from it leads to temperature 0, though it may
turn back on the way. So each step moves along the tangent, and Newton's method returns to the path at a
right angle to it (pseudo-arclength continuation). Nothing here has lanes.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dsirl.arrays import PerSystem, Scalar
from dsirl.mdp import PerAction
from dsirl.solvers.equation import Equation
from dsirl.solvers.equilibrium import Mix
from dsirl.solvers.path import Path, Point

MAX_STEPS, MAX_LEAPS, MAX_CORRECTIONS = 5000, 32, 8
ATTEMPTS = 5
MAX_STATES = 2**14  # the path turns back more often as the states grow, and beyond this would take hours


class Attempt(NamedTuple):
    """How to trace. Temperatures are relative to the size of the values."""

    longest_stride: Scalar
    stop: Scalar  # the lowest temperature to walk to
    end: Scalar  # the one to extrapolate to from there
    holds_all: Bool[Array, ""]

    @classmethod
    def numbered(cls, number: Int[Array, ""], dtype: jnp.dtype) -> "Attempt":
        """Nearly always the first succeeds.

        Near the size of rounding, noise can drag the policy along a continuum of equilibria. So the first
        attempt stops short and extrapolates. The second walks all the way, and the others ever less far.
        """
        eps = float(jnp.finfo(dtype).eps)
        ends = [8 * eps ** (1 - power / 8) for power in (0, 0, 1, 2, 3)]
        table = jnp.array([(0.3, 0.3, 0.2, 0.1, 0.03), (max(1e-8, ends[0]), *ends[1:]), ends], dtype)
        return cls(table[0, number], table[1, number], table[2, number], number > 1)


class Walk(NamedTuple):
    point: Point
    tangent: Point  # its log τ is 1 or -1
    stride: Scalar
    doubt: Scalar  # how far from the path the point may be
    steps: Int[Array, ""]
    leaps: Int[Array, ""]
    arrived: Bool[Array, ""]


def trace(equation: Equation, number: Int[Array, ""]) -> tuple[PerSystem, Mix, Scalar]:
    """The values and the mix at the path's end, and the gap to allow there: NaN if it was not reached."""
    path = Path(equation)
    attempt = Attempt.numbered(number, path.weights.dtype)
    horizon = 1 / jnp.maximum(1 - equation.rates.max(), 1e-4)
    hottest = jnp.log(100 * horizon * path.stakes + path.choice.noise)
    zero, none = jnp.zeros_like(hottest), jnp.int32(0)
    still = Point(path.nothing, jnp.zeros(path.allowed.shape, zero.dtype), zero)
    start = path.moved(still, still._replace(log_temperature=hottest))

    def goes_on(walk: Walk) -> Bool[Array, ""]:
        on_track = (walk.leaps < MAX_LEAPS) & (walk.point.log_temperature <= hottest + 1)
        return ~walk.arrived & on_track & (walk.steps < MAX_STEPS)

    walk = Walk(
        start, still._replace(log_temperature=zero - 1), attempt.longest_stride, zero, none, none, none > 0
    )
    return _arrive(path, attempt, jax.lax.while_loop(goes_on, functools.partial(_step, path, attempt), walk))


def _step(path: Path, attempt: Attempt, walk: Walk) -> Walk:
    # Two stretches of the path can pass so close that rounding hides the turn. Then leap across, by a
    # length that differs each time, and go on along whichever stretch Newton's method finds.
    leaps = walk.stride < path.eps**0.5
    stride = jnp.where(leaps, attempt.longest_stride / (1 + walk.leaps % 8) ** 2, walk.stride)
    size, normal = path.size(walk.point.values), path.velocity(walk.point, walk.tangent)
    goal = jnp.log(jnp.maximum(path.choice.noise, attempt.stop * size))
    guess, is_last = _predict(path, walk, stride, goal)

    blur = 8 * path.eps * size / jnp.exp(guess.log_temperature)  # how far rounding tips the odds of a tie
    leeway = jnp.where(leaps, jnp.inf, stride / 2 + walk.doubt + blur)
    near = 0.03 * stride + blur
    # Short strides are needed where the equations are nearly singular, and so are accurate solves.
    tol = jnp.where(is_last, path.eps**0.5, jnp.minimum(1e-4, 1e-2 * stride**2))

    def correct(carry: tuple) -> tuple:
        point, tangent, misses, count = carry
        newton, slope = path.linearise(point, tangent.values * tangent.log_temperature, tol)
        across, along = ((normal * path.velocity(walk.point, move)).sum() for move in (newton, slope))
        warming = jnp.where(is_last, 0, -across / along)
        better = path.moved(point, jax.tree.map(lambda a, b: a + warming * b, newton, slope))
        tangent = jax.tree.map(lambda part: jnp.sign(along) * part, slope)
        return better, tangent, misses.at[count].set(path.distance(point, better)), count + 1

    def unfinished(carry: tuple) -> Bool[Array, ""]:
        _, _, misses, count = carry
        closing = misses[count - 1] < jnp.where(count > 1, misses[count - 2] / 2, leeway)
        hopeful = (closing | leaps | (is_last & (blur > 0.01))) & (count < MAX_CORRECTIONS)
        return (count == 0) | (hopeful & (misses[count - 1] > jnp.where(is_last, path.eps**0.6, near)))

    misses = jnp.zeros(MAX_CORRECTIONS, normal.dtype)
    point, tangent, misses, count = jax.lax.while_loop(unfinished, correct, (guess, walk.tangent, misses, 0))

    # A long correction or a sharp turn may have crossed to another stretch of the path.
    heading = path.velocity(point, tangent)
    straight = (heading * normal).sum() > jnp.linalg.norm(heading) * jnp.linalg.norm(normal) / 2
    taken = (misses[count - 1] <= near) & (misses[0] < leeway)
    taken &= straight | leaps | (stride < walk.doubt + 10 * blur)
    growth = jnp.where(taken, jnp.clip((0.2 * stride + blur) / misses[0], 0.7, 2), 0.4 * ~leaps)

    stride = jnp.minimum(stride * growth, attempt.longest_stride)
    stay = walk._replace(stride=stride, steps=walk.steps + 1, leaps=walk.leaps + leaps)
    onward = stay._replace(point=point, tangent=tangent, doubt=4 * misses[count - 1], arrived=is_last)
    return jax.tree.map(functools.partial(jnp.where, taken), onward, stay)


def _predict(path: Path, walk: Walk, stride: Scalar, goal: Scalar) -> tuple[Point, Bool[Array, ""]]:
    """A stride along the tangent, and whether it ends at the log-temperature `goal`."""
    point, tangent = walk.point, walk.tangent
    way, remaining = tangent.log_temperature, point.log_temperature - goal

    def ahead(length: Scalar) -> Point:
        # Near τ = 0 the values are linear in τ, and the log-odds of the worse actions in 1/τ.
        warming = way * length
        values, logits = way * jnp.expm1(warming), -way * jnp.expm1(-warming)
        return path.moved(point, Point(values * tangent.values, logits * tangent.log_policy, warming))

    def too_far(length: Scalar) -> Bool[Array, ""]:
        # The tangent does not show an action that is still very rare, but about to be taken up.
        return path.distance(point, ahead(length)) > 1.5 * stride

    longest = stride / abs(path.velocity(point, tangent)).max()
    longest = jnp.where(way < 0, jnp.clip(remaining, 0, longest), longest)
    length = jax.lax.while_loop(too_far, lambda length: 0.6 * length, longest)
    return ahead(length), (way < 0) & (length >= remaining)


def _arrive(path: Path, attempt: Attempt, walk: Walk) -> tuple[PerSystem, Mix, Scalar]:
    point, tangent, noisy = walk.point, walk.tangent, path.choice.noise > 0
    rest = jnp.where(noisy, 0, (attempt.end / attempt.stop - 1) * tangent.log_temperature)
    values = point.values + rest * tangent.values
    odds = path.policy(point.log_policy) * jnp.maximum(1 + rest * tangent.log_policy, 0)
    policy = odds / odds.sum(axis=0)

    leeway, first = 4 * attempt.end * path.size(values), path.q(values)[0]
    differs = path.allowed & (abs(first - (policy * first).sum(axis=0)) > 16 * leeway / path.weights.sum())
    mixing = ~noisy & (differs & (policy > path.eps**0.7)).any(axis=0)
    # A greedy choice splits its ties exactly, and is right even where the values are below rounding. So at
    # first a state keeps to the traced odds only if it nearly ties between actions that differ in Q1.
    held = noisy | attempt.holds_all | (differs & (point.log_policy > -1000)).any(axis=0)
    mix = Mix(PerAction.of(policy), PerAction.of(point.log_policy), held, mixing)
    return values, mix, jnp.where(walk.arrived, leeway, jnp.nan)
