"""How a plan ended."""

import enum


class Status(enum.IntEnum):
    """Why a plan stopped. Arrays hold these as integers; `Status(int(code)).advice` explains one."""

    CONVERGED = 0
    INVALID_INPUT = 1
    OVERFLOW = 2
    MAX_STEPS = 3
    PRECISION = 4
    CYCLES = 5
    NEVER_ENDS = 6
    UNBOUNDED = 7
    POLE = 8

    @property
    def advice(self) -> str:
        """The reason, and what to do about it."""
        return _ADVICE[self]


RUNNING = -1

_ADVICE = {
    Status.CONVERGED: "The plan converged.",
    Status.INVALID_INPUT: (
        "A reward or probability is NaN or infinite, or a number is out of range. "
        "Pass this agent to dsirl.solve, which names it."
    ),
    Status.OVERFLOW: "The values overflowed. Scale the rewards down.",
    Status.MAX_STEPS: "The values had not converged after max_steps sweeps. Raise max_steps or loosen tol.",
    Status.PRECISION: (
        "Rounding at values of this size exceeds tol, or hides whether the smaller values converge. Loosen "
        "tol, use float64, or replace a huge penalty by a forbidden action."
    ),
    Status.CYCLES: (
        "The values cycle instead of settling, and no equilibrium could be certified; none is looked for "
        "above 16,384 states. Use float64, a horizon, a lower discount, more noise or a weaker bias."
    ),
    Status.NEVER_ENDS: (
        "At discount 1 every episode must end, and this plan never ends, so its values are undefined or "
        "unbounded. Use a discount below 1, or make a terminal state reachable and worth reaching."
    ),
    Status.UNBOUNDED: (
        "The values are unbounded: at discount 1 a loop pays more than it costs (for Soft, counting the "
        "bonus for having a choice). Use a discount below 1, or make every loop cost something."
    ),
    Status.POLE: (
        "The values left the range in which the bias is defined: for Hyperbolic, 1 + k V fell to 0 or "
        "below. Use rewards that are 0 or more, or a smaller k."
    ),
}
