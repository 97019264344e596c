"""A task is one local optimization: one data set, from one start. Arrays of them share a leading axis."""

import enum
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from dsirl.optimize.objective import Data, Objective

# In units of log-likelihood. The coarse tolerance ranks local maxima, and the fine one puts the estimates
# within 1e-5 standard errors of one.
COARSE_TOLERANCE, FINE_TOLERANCE = 1e-3, 1e-11


class Termination(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    STALLED = 2  # the trust region collapsed, as it does at a discontinuity
    MAX_STEPS = 3
    DOMINATED = 4  # too slow to reach the incumbent
    UNDEFINED_START = 5


class Task(NamedTuple):
    start: Float[Any, "*tasks num_params"]
    dataset: Int[Any, "*tasks"]
    tolerance: Float[Any, "*tasks"]  # on the remaining improvement
    max_steps: Int[Any, "*tasks"]  # 1 only tests the start for a maximum, and 0 only evaluates it
    certify: Bool[Any, "*tasks"]  # whether the last evaluation must be at full precision
    incumbent: Float[Any, "*tasks"]  # a value that the task must be able to reach, or be abandoned
    min_step_length: Float[Any, "*tasks"]  # in parameter ranges
    # For a profile, the objective is less stiffness * (quantity - target)² / 2. The quantity is
    # intercept + slope · point: by default the parameter with that index.
    quantity: Int[Any, "*tasks"]
    target: Float[Any, "*tasks"]
    stiffness: Float[Any, "*tasks"]
    intercept: Float[Any, "*tasks"]
    slope: Float[Any, "*tasks num_params"]

    @classmethod
    def build(cls, start: Any, dataset: Any, **settings: Any) -> Self:
        """Tasks from their starts, with each other field broadcast to their number."""
        defaults = {
            "dataset": 0,
            "tolerance": COARSE_TOLERANCE,
            "max_steps": 1,
            "certify": True,
            "incumbent": -np.inf,
            "min_step_length": 0.0,
            "quantity": 0,
            "target": 0.0,
            "stiffness": 0.0,
            "intercept": 0.0,
        }
        given = defaults | settings | {"dataset": dataset}
        fields = {name: np.full(len(start), given[name], type(value)) for name, value in defaults.items()}
        start = np.array(start, float)
        slope = 1.0 * (fields["quantity"][:, None] == np.arange(start.shape[1]))
        return cls(start=start, slope=slope, **fields)


class LocalOptimum(NamedTuple):
    """Where a task ended. The value and its derivatives leave out any penalty."""

    point: Float[Any, "*tasks num_params"]
    value: Float[Any, "*tasks"]
    value_error: Float[Any, "*tasks"]
    gradient: Float[Any, "*tasks num_params"]
    information: Float[Any, "*tasks num_params num_params"]  # of size 0 if the optimizer has none
    is_maximum: Bool[Any, "*tasks"]
    is_approximate: Bool[Any, "*tasks"]
    needs_certification: Bool[
        Any, "*tasks"
    ]  # also if approximate values may have stopped it short of a maximum
    has_undefined_gradient: Bool[Any, "*tasks"]  # here, or at a better point that was therefore rejected
    termination: Int[Any, "*tasks"]
    step_count: Int[Any, "*tasks"]


class LocalOptimizer(Protocol):
    """A pytree of pure functions of one task. The scheduler batches them."""

    def init_warm_start(self, objective: Objective, data: Data) -> Any:
        """A pytree of zeros."""

    def init(self, objective: Objective, task: Task, warm_start: Any) -> Any:
        """A state with a `warm_start` and a `termination`. It evaluates nothing."""

    def step(self, objective: Objective, task: Task, data: Data, state: Any) -> Any: ...

    def get_result(self, objective: Objective, state: Any) -> LocalOptimum: ...


def take_rows(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def assign_rows(tree: Any, rows: Any, source: Any) -> None:
    for leaf, values in zip(jax.tree.leaves(tree), jax.tree.leaves(source), strict=True):
        leaf[rows] = values
