"""What a search returns."""

import enum
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

# In log-likelihood: two local maxima this close count as one.
SAME_VALUE = 5e-3


class Reason(enum.IntEnum):
    """Why a search stopped. Those from `GENERATION_LIMIT` on are failures."""

    STARTS_AGREE = 0
    POPULATION_AGREES = 1
    NO_IMPROVEMENT = 2
    POPULATION_CONVERGED = 3
    BEST_MEMBER_IS_MAXIMUM = 4
    LOCAL_MAXIMUM = 5
    GENERATION_LIMIT = 6
    LOCAL_STALL = 7
    UNDEFINED_GRADIENT = 8
    STEP_LIMIT = 9


_STARTS = "{num_agreeing} of {num_starts} local optimizations reached this log-likelihood"
_MESSAGES = {
    Reason.STARTS_AGREE: f"{_STARTS}, from well-separated starts.",
    Reason.POPULATION_AGREES: f"{_STARTS}, and evolution converged towards it.",
    Reason.NO_IMPROVEMENT: f"{_STARTS}, and further rounds of evolution did not improve on it.",
    Reason.POPULATION_CONVERGED: "The population converged to a point.",
    Reason.BEST_MEMBER_IS_MAXIMUM: "The best member of all generations is at a maximum.",
    Reason.LOCAL_MAXIMUM: "The optimizer reached a local maximum; no other was searched for.",
    Reason.GENERATION_LIMIT: "The search ran out of generations. Raise `generations`, or narrow the bounds.",
    Reason.LOCAL_STALL: (
        'The optimizer stalled before a maximum. Try method="auto", another start or another optimizer.'
    ),
    Reason.STEP_LIMIT: (
        "The log-likelihood was still rising at the optimizer's last step. Center nearly collinear features, "
        "or narrow the bounds."
    ),
    Reason.UNDEFINED_GRADIENT: (
        "The log-likelihood is finite here, but its gradient is NaN or infinite, as that of a root or a "
        "power is at 0. Guard that operation with jnp.where, or move the bounds away from it."
    ),
}


class OptimizeResult(NamedTuple):
    """Of one data set, or with a leading axis, of several."""

    point: Float[np.ndarray, "*datasets num_params"]
    value: Float[Any, "*datasets"]  # -inf if no point has one
    information: Float[np.ndarray, "*datasets num_params num_params"]  # of size 0 if it is too costly
    reason: Int[Any, "*datasets"]
    num_starts: Int[Any, "*datasets"]
    num_agreeing: Int[Any, "*datasets"]
    status_counts: Int[np.ndarray, "*datasets num_statuses"]  # of the global stage's plans
    # The best local maxima, for profiles to start from. An unused row has the value -inf.
    local_points: Float[np.ndarray, "*datasets num_kept num_params"]
    local_values: Float[np.ndarray, "*datasets num_kept"]

    @property
    def converged(self) -> Any:
        return (self.reason < Reason.GENERATION_LIMIT) & np.isfinite(self.value)

    @property
    def message(self) -> str:
        return _MESSAGES[self.reason].format(num_agreeing=self.num_agreeing, num_starts=self.num_starts)
