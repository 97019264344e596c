"""Covariates are floats: convert those that a caller passes, and diagnose a function that needs integers."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dsirl.arrays import as_array
from dsirl.data.columns import fill_masked
from dsirl.models.prediction import Covariates

NON_COVARIATE_KEYS = ("state", "task")


def cast_covariates_to_float(x: Covariates) -> Covariates:
    """Convert the numeric covariates in `x` to float arrays, as a data set holds them."""

    def cast_value(value: Any) -> Any:
        array = value if isinstance(value, jax.Array) else as_array(fill_masked(value))
        if array.dtype.kind in "biu":
            return array.astype(float)
        return array if array.dtype.kind == "f" else value

    return {name: value if name in NON_COVARIATE_KEYS else cast_value(value) for name, value in x.items()}


def find_index_covariates(function: Callable[[Covariates], Any], x: Covariates) -> list[str]:
    """The covariates for which `function` accepts an integer and raises for a float.

    JAX, NumPy and Python each have several errors for a float index, and none names the covariate.
    """
    names = [name for name in x if name not in NON_COVARIATE_KEYS]
    integer_x = x | {name: np.ones(np.shape(x[name]), int) for name in names}

    def is_accepted(trial_x: Covariates) -> bool:
        try:
            with np.errstate(all="ignore"):
                function(trial_x)
        except Exception:
            return False
        return True

    if not names or not is_accepted(integer_x):
        return []
    return [name for name in names if not is_accepted(integer_x | {name: integer_x[name].astype(float)})]
