"""What the optimizers need of an objective.

Its value is linear in a data set's counts: `sum(counts * log_probs(point, conditions)) + log_prior(point)`.
So one table of log-probabilities serves every data set that has the same conditions.
"""

from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsirl._utils.counts import sum_log_probs

Point = Float[Array, "num_params"]
Table = Float[Array, "num_contexts num_alternatives"]


class Data(NamedTuple):
    """The sufficient statistics of a data set."""

    counts: Float[Any, "*batch num_contexts num_alternatives"]
    conditions: Any  # a pytree of arrays, on which the log-probabilities depend
    contexts: Any = None  # if `counts` has only some rows of the table, their indices


class Box(Protocol):
    """Normalized parameters: the initial design covers a unit box, and any bound is one of its faces."""

    @property
    def corner(self) -> Any: ...
    @property
    def low(self) -> Any: ...
    @property
    def high(self) -> Any: ...
    @property
    def start(self) -> Any: ...

    def compute_magnitude(self, point: Point) -> Point:
        """The distance in which each parameter changes by about its own size."""


class Objective(Protocol):
    """A pytree, so that its arrays are arguments of the compiled programs."""

    @property
    def space(self) -> Box: ...
    @property
    def is_discontinuous(self) -> bool: ...
    @property
    def relative_cost(self) -> int:
        """Of a table, per element, where a closed form costs 1."""

    @property
    def has_prior(self) -> bool: ...
    @property
    def certified(self) -> bool:
        """Whether it is evaluated by a slower method that is never approximate, and has reverse mode."""

    def replace(self, *, certified: bool) -> Self: ...

    def compute_log_probs(
        self, point: Point, conditions: Any, contexts: Any, guess: Any, tolerance: Any
    ) -> tuple[Table, Int[Array, ""], Any]:
        """The table to within `tolerance`, the solver's `Status`, and the solver's values.

        `contexts` selects rows, unless it is `None`. `Status.CYCLES` with a finite table marks it as
        approximate. `guess` is `None`, or like the values; its tangent is a guess at theirs.
        """

    def compute_log_prior(self, point: Point) -> Float[Array, ""]: ...


def compute_value(objective: Objective, point: Point, counts: Table, log_probs: Table) -> Float[Array, ""]:
    """-inf in place of NaN and +inf, so that an undefined point loses every comparison."""
    value = sum_log_probs(counts, log_probs) + objective.compute_log_prior(point)
    return jnp.where(value < jnp.inf, value, -jnp.inf)


def compute_parameter_range(point: Any) -> Any:
    """The distance that counts as large: the unit box, or the point's magnitude once it is outside it."""
    return point.__array_namespace__().maximum(abs(point), 1)


def select_tree(condition: Bool[Array, ""], if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
