"""The JAX settings under which host calls trace and run their programs."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def float64_scope() -> Iterator[None]:
    """Float64, and NumPy's promotion rules even if the caller has configured stricter ones."""
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
