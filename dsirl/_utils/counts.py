"""The multinomial log-likelihood, which models and optimizers share."""

import jax.numpy as jnp
from jaxtyping import Array, Float

Table = Float[Array, "num_contexts num_alternatives"]


def sum_log_probs(counts: Table, log_probs: Table) -> Float[Array, ""]:
    """An impossible alternative matters only if it was chosen."""
    return (counts * jnp.where(counts > 0, log_probs, 0)).sum()
