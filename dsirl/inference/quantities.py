"""What intervals are for: the parameters' entries, or the outputs of a function of them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from dsirl._utils.float64 import float64_scope
from dsirl._utils.programs import bounded_jit
from dsirl._utils.tracing import TracedFunction
from dsirl.models.parameters import ParameterSpace, Vector

Values = Float[np.ndarray, "*batch quantities"]
Jacobian = Float[np.ndarray, "quantities entries"]

# An interval that is still open this many ranges from the estimate has no end. On the log scale a range is
# already a factor of thousands.
FAR, FAR_IN_LOGS = 1e3, 5.0


class Quantities:
    """The entries themselves, on the scale of the search."""

    def __init__(self, space: ParameterSpace) -> None:
        self.space = space
        self.limits: Values = space.limits
        self.far: Values = np.where(space.is_log_scale, FAR_IN_LOGS, FAR)

    def __len__(self) -> int:
        return len(self.far)

    def __call__(self, point: Vector) -> tuple[Values, Jacobian]:
        return point, np.eye(len(point))

    def evaluate_resampled(self, point: Vector, seed: int, draw: int) -> Values:
        """The values under that draw of the estimated transitions, on which they may also depend."""
        return self(point)[0]

    def shown(self, values: Values) -> Values:
        """On the user's scale."""
        inside = self.space.to_natural_scale(np.where(np.isinf(values), 0, values))
        return np.where(np.isinf(values), np.where(values < 0, *self.limits), inside)

    def stretch(self, point: Vector) -> Values:
        """The slope of `shown`."""
        return self.space.width * np.where(self.space.is_log_scale, self.space.to_natural_scale(point), 1)

    def named(self, values: Values) -> Any:
        """In the structure that the user knows them by."""
        return self.space.split_by_name(values)


class Outputs(Quantities):
    """What a function of the parameters returns: a number, an array, or a pytree of those."""

    def __init__(
        self,
        space: ParameterSpace,
        function: Callable[[dict[str, Any]], Any],
        point: Vector,
        evaluate_resampled: Callable[[Vector, int, int], Values] | None = None,
    ) -> None:
        """Pass `evaluate_resampled` if the function also depends on the model's transitions."""
        if not callable(function):
            raise ValueError("`of` must be a function of the parameters, like lambda p: p['a'] / p['b'].")
        self.space, self._evaluate_resampled = space, evaluate_resampled or super().evaluate_resampled
        with float64_scope():
            self.function = (
                function
                if isinstance(function, TracedFunction)
                else TracedFunction.of(function, space.decode(point))
            )
            self.shapes = jax.eval_shape(self.function, space.decode(point))
        size = sum(leaf.size for leaf in jax.tree.leaves(self.shapes))
        self.limits, self.far = np.outer([-np.inf, np.inf], np.ones(size)), np.full(size, FAR)

    def __call__(self, point: Vector) -> tuple[Values, Jacobian]:
        with float64_scope():
            jacobian, values = _measure(self.space, self.function, np.array(point))
        return np.asarray(values), np.asarray(jacobian)

    def evaluate_resampled(self, point: Vector, seed: int, draw: int) -> Values:
        return self._evaluate_resampled(point, seed, draw)

    def shown(self, values: Values) -> Values:
        return values

    def stretch(self, point: Vector) -> Values:
        return np.ones(len(self))

    def named(self, values: Values) -> Any:
        shapes, structure = jax.tree.flatten(self.shapes)
        batch = values.shape[:-1]
        parts = np.split(values, np.cumsum([it.size for it in shapes])[:-1], axis=-1)
        return jax.tree.unflatten(
            structure, [part.reshape(batch + it.shape) for part, it in zip(parts, shapes, strict=True)]
        )


@bounded_jit
def _measure(space: ParameterSpace, function: TracedFunction, point: Array) -> tuple[Array, Array]:
    def flat(point: Array) -> tuple[Array, Array]:
        values = ravel_pytree(function(space.decode(point)))[0].astype(jnp.float64)
        return values, values

    return jax.jacfwd(flat, has_aux=True)(point)
