"""Free parameters, and the normalized coordinates in which they are optimized."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped

from dsirl.arrays import PyTree, first_index

# Where a bound is missing, the initial search region extends this many times max(|start|, 1) from start.
UNBOUNDED_RADIUS = 5.0
MIN_MAGNITUDE = 1e-4  # stands in for that of a parameter at 0, as a fraction of its range or of 1

Vector = Float[np.ndarray, "num_params"]


@dataclasses.dataclass(frozen=True, eq=False)
class Param:
    """A free parameter: one number, or an array of them.

    Args:
        low: The lower bound, for all entries or for each. Bounds make a search faster and more reliable,
            but are optional.
        high: The upper bound.
        shape: The shape of an array of parameters.
        start: The initial value. By default it is the middle of the bounds, or 1 inside a single bound, or 0.
        log: Search on the log scale, for a positive parameter whose order of magnitude is unknown.
        prior: A function from the value to its log density, or a SciPy or NumPyro distribution. A fit then
            finds the mode of the posterior.
        names: A name for each entry of an array, for summaries.
    """

    low: ArrayLike = -math.inf
    high: ArrayLike = math.inf
    _: dataclasses.KW_ONLY
    shape: int | tuple[int, ...] = ()
    start: ArrayLike | None = None
    log: bool = False
    prior: Any = None
    names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        shape = (self.shape,) if isinstance(self.shape, int | np.integer) else tuple(self.shape)
        object.__setattr__(self, "shape", shape)
        if min(shape, default=1) < 1:
            raise ValueError(f"Param has shape {shape}; give every axis at least one entry.")
        low, high = self._flatten_field("low"), self._flatten_field("high")
        if (invalid_mask := ~(low < high)).any():
            (index,) = first_index(invalid_mask)
            raise ValueError(
                f"Param has low={low[index]} and high={high[index]}. Make low the smaller; "
                "to fix a number, write it into make_agent instead."
            )
        if self.log and ((high <= 0) | ((low < 0) & np.isfinite(low))).any():
            raise ValueError("Param has log=True and a negative bound. Use bounds above 0, or log=False.")
        if self.start is not None:
            start = self._flatten_field("start")
            if not (
                np.isfinite(start) & (low <= start) & (start <= high) & ((start > 0) | (not self.log))
            ).all():
                raise ValueError(f"Param has start={self.start}; put it between {self.low} and {self.high}.")
        if self.names is not None and len(self.names) != len(low):
            raise ValueError(f"Param has {len(self.names)} names for shape {shape}; give one for each entry.")
        if self.prior is not None:
            _resolve_log_density(self.prior)

    def log_prior(self, value: Float[Array, "*shape"]) -> Float[Array, ""]:
        return jnp.zeros(()) if self.prior is None else jnp.sum(_resolve_log_density(self.prior)(value))

    def _flatten_field(self, field: str) -> Float[np.ndarray, "num_params"]:
        values = np.asarray(getattr(self, field), float)
        try:
            return np.broadcast_to(values, self.shape).flatten()
        except ValueError as error:
            raise ValueError(
                f"Param has shape {self.shape}, but its {field} has {values.shape}; pass that as `shape`."
            ) from error

    def make_labels(self, name: str) -> list[str]:
        """The display label of each scalar parameter."""
        suffixes = self.names or [", ".join(map(str, index)) for index in np.ndindex(self.shape)]
        return [f"{name}[{suffix}]" if self.shape else name for suffix in suffixes]

    def _compute_search_region(self) -> Float[np.ndarray, "5 num_params"]:
        """On the search scale: low, high, start, and the two endpoints of the initial search region."""

        def to_search_scale(values: np.ndarray) -> np.ndarray:
            return np.log(np.maximum(values, 0)) if self.log else values

        with np.errstate(divide="ignore", invalid="ignore"):
            low, high = (
                to_search_scale(self._flatten_field("low")),
                to_search_scale(self._flatten_field("high")),
            )
            has_low, has_high = np.isfinite(low), np.isfinite(high)
            default_start = np.select(
                [has_low & has_high, has_low, has_high], [(low + high) / 2, low + 1, high - 1]
            )
        start = default_start if self.start is None else to_search_scale(self._flatten_field("start"))
        radius = UNBOUNDED_RADIUS * np.maximum(abs(start), 1)
        endpoints = np.where(has_low, low, start - radius), np.where(has_high, high, start + radius)
        return np.stack([low, high, start, *endpoints])


def _resolve_log_density(prior: Any) -> Callable[[Any], Any]:
    if hasattr(prior, "log_prob"):
        return prior.log_prob
    if hasattr(prior, "logpdf") and hasattr(prior, "dist"):
        from jax.scipy import stats

        if hasattr(jax_distribution := getattr(stats, prior.dist.name, None), "logpdf"):
            return lambda value: jax_distribution.logpdf(value, *prior.args, **prior.kwds)  # type: ignore[union-attr]
    elif callable(prior):
        return prior
    raise ValueError(
        "Param has a prior that JAX cannot evaluate. Pass a function from the value to its log density, "
        "or a SciPy distribution that jax.scipy.stats also has, such as scipy.stats.norm(0, 1)."
    )


class ParameterSpace(PyTree):
    """All of a model's parameters as one normalized vector, whose initial search region is a unit box.

    The natural scale is the user's. The search scale is its logarithm where `is_log_scale`, and otherwise the
    same. A normalized vector, or point, is (search scale - origin) / width. The origin is the value in that
    region that is nearest to 0, so that a small value keeps its precision however wide the region is.
    """

    corner: Vector  # the lowest point of the unit box
    low: Vector  # `corner`, or -inf
    high: Vector  # `corner + 1`, or inf
    start: Vector
    origin: Vector
    width: Vector
    is_log_scale: Bool[np.ndarray, "num_params"]
    natural_bounds: Float[np.ndarray, "2 num_params"]
    shapes: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_params(cls, params: Mapping[str, Param]) -> Self:
        region = np.concatenate([param._compute_search_region() for param in params.values()], axis=1)
        origin, width = np.clip(0, *region[3:]), region[4] - region[3]
        low, high, start, corner, _ = (region - origin) / width
        bounds = np.concatenate(
            [[param._flatten_field("low"), param._flatten_field("high")] for param in params.values()], axis=1
        )
        is_log_scale = np.concatenate([np.full(param.shape, param.log).ravel() for param in params.values()])
        shapes = tuple((name, param.shape) for name, param in params.items())
        return cls(corner, low, high, start, origin, width, is_log_scale, bounds, shapes)

    def decode(self, point: Float[Array | np.ndarray, "num_params"]) -> dict[str, Any]:
        """The parameters by name, on the natural scale and in the array library of `point`."""
        return self.split_by_name(self.to_natural_scale(point))

    def encode(self, params: Mapping[str, ArrayLike]) -> Vector:
        """The inverse of `decode`, clipped to the bounds."""
        natural = np.concatenate([np.ravel(params[name]) for name, _ in self.shapes])
        scaled = np.where(self.is_log_scale, np.log(np.where(self.is_log_scale, natural, 1)), natural)
        return np.clip((scaled - self.origin) / self.width, self.low, self.high)

    def to_natural_scale(self, point: Float[Array | np.ndarray, "*batch num_params"]) -> Any:
        xp = point.__array_namespace__()
        scaled = self.origin + self.width * point
        natural = xp.where(self.is_log_scale, xp.exp(xp.where(self.is_log_scale, scaled, 0)), scaled)
        # Rounding must neither carry a discount past 1, nor keep it from 1.
        low, high = self.natural_bounds
        clipped = xp.where(
            point <= self.low, low, xp.where(point >= self.high, high, xp.clip(natural, low, high))
        )
        # Unlike clip, this keeps the derivative on a bound.
        return clipped if xp is np else natural + jax.lax.stop_gradient(clipped - natural)

    @property
    def limits(self) -> Float[np.ndarray, "2 num_params"]:
        """The infimum and the supremum of each scalar parameter, on the natural scale."""
        return np.where(self.is_log_scale, np.maximum(self.natural_bounds, 0), self.natural_bounds)

    def compute_magnitude(self, point: Float[Array, "num_params"]) -> Float[Array, "num_params"]:
        """The normalized distance in which each parameter changes by about its own size."""
        magnitude = jnp.where(self.is_log_scale, 1, abs(self.to_natural_scale(point)))
        return jnp.maximum(magnitude, MIN_MAGNITUDE * jnp.minimum(self.width, 1)) / self.width

    def split_by_name(self, flat: Shaped[Array | np.ndarray, "*batch num_params"]) -> dict[str, Any]:
        return split_by_name(self.shapes, flat)

    def to_constrained(
        self, unconstrained: Float[Array | np.ndarray, "*batch num_params"]
    ) -> tuple[Any, Any]:
        """The point for an unconstrained vector, and the log of the diagonal of that map's Jacobian."""
        xp = unconstrained.__array_namespace__()
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        cases = [has_low & has_high, has_low, has_high]
        log_sigmoid, log_complement = -xp.logaddexp(0, -unconstrained), -xp.logaddexp(0, unconstrained)
        log_distance = xp.select(cases, [log_sigmoid, unconstrained, -unconstrained], 0)
        distance = xp.exp(log_distance)  # from the lower bound if there is one, else from the upper
        point = self.corner + xp.select(cases, [distance, distance, 1 - distance], unconstrained)
        return point, log_distance + xp.where(cases[0], log_complement, 0)

    def to_unconstrained(self, points: Float[np.ndarray, "*batch num_params"], margin: float) -> np.ndarray:
        """The inverse of `to_constrained`, after clipping `points` to `margin` inside their bounds."""
        points = np.clip(points, self.low + margin, self.high - margin) - self.corner
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        odds = np.where(has_low, points, 1) / np.where(has_high, 1 - points, 1)
        return np.where(has_low | has_high, np.log(odds), points)


def split_by_name(
    shapes: Sequence[tuple[str, Any]], flat: Shaped[Array | np.ndarray, "*batch num_params"]
) -> dict[str, Any]:
    """Split the last axis of `flat` into arrays with these names and shapes."""
    stops = itertools.accumulate(math.prod(shape) for _, shape in shapes)
    return {
        name: flat[..., stop - math.prod(shape) : stop].reshape(flat.shape[:-1] + shape)
        for (name, shape), stop in zip(shapes, stops, strict=True)
    }
