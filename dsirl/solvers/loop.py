"""The fixed-point loop, and when it stops. All arrays here end in lanes.

Sweeps run in blocks, as testing for convergence costs several sweeps. After each block a `Route` picks
where the next one starts. A member that has finished is frozen, so it ends as it would have alone.

With d the change made by the last sweep of a γ-contraction, the fixed point lies between
γ/(1-γ) min d and γ/(1-γ) max d above the iterate (MacQueen's bounds). Where all of d has one sign, that
certain part is added at once, and only the rest counts as the residual.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsirl.arrays import PerSystem, Scalar, Values
from dsirl.solvers.lanes import materialised, repeated
from dsirl.solvers.status import RUNNING, Status

STRIDE = 8
BLOCK = 2 * STRIDE + 1
MAX_STEPS = 2_000_000
# With long rows a test costs little beside a sweep, and the values mix in a few.
SHORT_STRIDE, LONG_ROW = 4, 64


class Limits(NamedTuple):
    """What the stopping rule needs to know."""

    discounts: Float[Array, "systems lanes"]
    tol: Scalar | float  # 0 asks for all the precision there is
    ulps: Scalar | float  # the rounding of one sweep, relative to the size of its terms
    scale: Scalar | float  # the size of the terms other than the values
    shifts: Bool[Array, "lanes"] | bool  # whether adding c to all values adds γc to the sweep
    max_steps: Int[Array, ""] | int
    stride: int = STRIDE

    @property
    def rate(self) -> Scalar:
        return self.discounts.max(axis=0)

    @property
    def horizon(self) -> Scalar:
        return compute_horizon(self.rate)


class Block(NamedTuple):
    """The iterates of one block."""

    start: PerSystem
    middle: PerSystem  # a stride of sweeps after start
    late: PerSystem  # a stride after middle
    last: PerSystem  # one sweep after late
    shift: Float[Array, "systems 1 lanes"]  # what MacQueen's bounds allow adding to last
    residual: Scalar
    rounding: Scalar
    running: Bool[Array, "lanes"]
    number: Int[Array, ""]  # from 1


class Route(Protocol):
    """A way to the fixed point."""

    def advance(self, block: Block, limits: Limits) -> tuple[PerSystem, Any, Bool[Array, "lanes"]]:
        """The next block's start, the updated route, and which members are going round in circles."""


class Progress(NamedTuple):
    values: PerSystem
    status: Int[Array, "lanes"]
    residual: Scalar
    rounding: Scalar
    unsettled: Scalar  # the largest change that is more than rounding for its own state
    steps: Int[Array, "lanes"]

    @classmethod
    def begin(cls, start: PerSystem, status: Int[Array, "lanes"]) -> "Progress":
        unknown = jnp.full(status.shape, jnp.inf, start.dtype)
        return cls(start, status, unknown, unknown, unknown, jnp.zeros_like(status))


Sweep = Callable[[Values], Values]
Review = Callable[[Progress, Progress, Int[Array, ""], Any], tuple[Progress, Any]]


def compute_horizon(rate: Scalar) -> Scalar:
    """Return about how many sweeps reduce an error by a factor of e; at a `rate` of 1, a guess."""
    return jnp.where(rate < 1, 1 / (1 - rate), 1e4)


def error_bound(residual: Scalar, rounding: Scalar, rate: Scalar) -> Scalar:
    """How far from the fixed point of a contraction an iterate can be."""
    return jnp.where(rate < 1, (rate * residual + rounding) / (1 - rate), jnp.inf)


def noise(rounding: Scalar) -> Scalar:
    """The most that rounding may grow to in a rule that does not contract, such as a cold softmax."""
    return rounding * jnp.finfo(rounding.dtype).eps ** -0.25


def iterate(
    sweep: Sweep,
    progress: Progress,
    route: Route,
    limits: Limits,
    *,
    review: Review | None = None,
    notes: Any = None,
    stragglers: int = 0,
) -> tuple[Progress, Any]:
    """Sweep the members whose status is RUNNING until at most `stragglers` are.

    After each block, `review(before, after, block number, notes)` may overrule the progress and update
    its notes, which are returned too.
    """

    sweep = jax.jit(sweep)  # traced once, though a block calls it in several places

    def step(carry: tuple) -> tuple:
        before, route, notes, number = carry
        left = limits.max_steps - before.steps.max()
        stride = jnp.minimum((left - 1) // 4 * 2, limits.stride)  # even, and shorter only to honour max_steps
        is_last = left <= 2 * stride + 1
        block, unsettled = _run_block(sweep, before, stride, number + 1, limits)
        onward, route, circling = route.advance(block, limits)

        error = error_bound(block.residual, block.rounding, limits.rate)
        precise = jnp.maximum(error, block.residual) <= limits.tol
        # Far from any reward the values are tiny, yet they decide the greedy policy there. So sweeping
        # goes on below the rounding of the largest value, for as long as it still settles smaller ones.
        kept = limits.rate ** (2 * limits.stride + 1)
        settling = (unsettled > 0) & (unsettled < before.unsettled * (1 + kept) / 2)
        exhausted = (block.residual <= 2 * block.rounding) & (~settling | is_last)
        exhausted |= circling & (block.residual <= noise(block.rounding))
        verdict = jnp.select(
            [~jnp.isfinite(block.residual + block.rounding), precise | exhausted, circling, is_last],
            [Status.OVERFLOW, Status.CONVERGED, Status.CYCLES, Status.MAX_STEPS],
            RUNNING,
        ).astype(jnp.int32)

        values = jnp.where(verdict == RUNNING, onward, block.last + block.shift)
        steps = before.steps + 2 * stride + 1
        after = Progress(values, verdict, block.residual, block.rounding, unsettled, steps)
        after = jax.tree.map(lambda new, old: jnp.where(before.status == RUNNING, new, old), after, before)
        if review is not None:
            after, notes = review(before, after, block.number, notes)
        return after, route, notes, block.number

    progress, _, notes, _ = jax.lax.while_loop(
        lambda carry: (carry[0].status == RUNNING).sum() > stragglers,
        step,
        (progress, route, notes, jnp.int32(0)),
    )
    return progress, notes


def _run_block(
    sweep: Sweep,
    before: Progress,
    stride: Int[Array, ""],
    number: Int[Array, ""],
    limits: Limits,
) -> tuple[Block, Scalar]:
    # Every sweep ends at a branch or a loop that XLA cannot see through, or it would be recomputed inside
    # everything that reads it. Sweeps go in pairs, since a lone one cannot overwrite its input and must be
    # copied back.
    def pair(turn: Int[Array, ""], values: Values) -> Values:
        return sweep(materialised(sweep, values, stride - turn))

    def half(_: Int[Array, ""], marks: tuple[Values, Values]) -> tuple[Values, Values]:
        return marks[1], repeated(pair, marks[1], stride // 2, limits.stride // 2)

    start = before.values
    halfway, nearly = repeated(half, (tuple(start),) * 2, 2 * jnp.sign(number), 2)
    middle, late, last = map(jnp.stack, (halfway, nearly, materialised(sweep, nearly, number)))

    eps = jnp.finfo(start.dtype).eps
    change = last - late
    fall, rise, size, unsettled = reduce_states(
        jnp.maximum, -jnp.inf, -change, change, abs(last), abs(change) * (abs(change) > 2 * eps * abs(last))
    )
    common = jnp.where(limits.shifts & (limits.discounts < 1), jnp.clip(0, -fall, rise), 0)
    residual = jnp.maximum(rise - common, fall + common).max(axis=0)
    shift = jnp.where(common == 0, 0, common * limits.discounts / (1 - limits.discounts))
    rounding = limits.ulps * eps * ((size + abs(shift)).max(axis=0) + limits.scale)
    block = Block(
        start, middle, late, last, shift[:, None], residual, rounding, before.status == RUNNING, number
    )
    return block, unsettled.max(axis=0)


def reduce_states(
    combine: Callable[[Array, Array], Array], neutral: float, *arrays: PerSystem
) -> list[Float[Array, "systems lanes"]]:
    """Reduce several arrays over their states in one pass, which XLA fuses with whatever computes them."""
    neutrals = [jnp.array(neutral, array.dtype) for array in arrays]
    return jax.lax.reduce(list(arrays), neutrals, lambda a, b: list(map(combine, a, b)), (1,))
