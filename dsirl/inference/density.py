"""The posterior over continuous parameters, in the form that samplers take."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from dsirl.data import Rows
from dsirl.models.base import BaseModel, check_data, check_model, log_likelihood
from dsirl.models.parameters import ParameterSpace


class LogDensity:
    """The log posterior density of a flat vector that has no bounds, up to a constant. It is pure JAX.

    Give it to BlackJAX as `logdensity_fn`, or its negative to NumPyro as `potential_fn`. It is -inf where a
    plan fails. A parameter without a prior has a flat one between its bounds, on the log scale if `log`.
    """

    def __init__(self, model: BaseModel, data: Rows) -> None:
        check_model(model)
        check_data(data)
        self.model, self.data, self.space = model, data, ParameterSpace.from_params(model.params)
        has_prior = [np.full(it.shape, it.prior is not None).ravel() for it in model.params.values()]
        self.needs_log_slope = self.space.is_log_scale & np.concatenate(has_prior)

    def __call__(self, position: Float[ArrayLike, "entries"]) -> Float[Array, ""]:
        point, log_slopes = self.space.to_constrained(jnp.asarray(position))
        params = self.space.decode(point)
        log_slopes += jnp.log(jnp.where(self.needs_log_slope, self.space.to_natural_scale(point), 1))
        density = (
            log_likelihood(self.model, params, self.data) + self.model.log_prior(params) + log_slopes.sum()
        )
        return jnp.where(jnp.isnan(density), -jnp.inf, density)

    def position(self, params: dict[str, Any] | None = None) -> Float[np.ndarray, "entries"]:
        """Where a chain can begin: at these parameters, such as a fit's, or at their starts."""
        point = self.space.start if params is None else self.space.encode(self.model.validate_params(params))
        return self.space.to_unconstrained(point, 1e-3)

    def params(self, positions: Float[ArrayLike, "*draws entries"]) -> dict[str, Any]:
        """The parameters by name, at a position or at each of a chain's."""
        return self.space.decode(self.space.to_constrained(jnp.asarray(positions))[0])


def log_density(model: BaseModel, data: Rows) -> LogDensity:
    """The posterior of a model's parameters, for a sampler."""
    return LogDensity(model, data)
