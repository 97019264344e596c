"""Whether a user's function of a table treats each row alone, so that it may be given only some of them."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import export
from jax.extend.core import jaxprs_in_params

# None of these moves data along an axis, or reads an index or a length.
ROW_PRESERVING_PRIMITIVES = frozenset(
    """
    abs add and broadcast_in_dim clamp convert_element_type copy custom_jvp_call div dot_general eq erf exp
    exp2 expm1 ge gt integer_pow is_finite jit le lgamma log log1p logistic lt max min mul ne neg not or pow
    reduce_and reduce_max reduce_min reduce_or reduce_sum rsqrt select_n sign sqrt square squeeze
    stop_gradient sub tanh transpose
    """.split()  # noqa: SIM905
)


def is_row_independent(function: Callable[[tuple], Any], params: Any, num_columns: int) -> bool:
    """For a function of (params, table, mask). It is traced with a symbolic number of rows.

    Each operation that involves that number must be known to preserve rows, and keep exactly one such axis.
    """
    shape = export.symbolic_shape(f"num_rows, {num_columns}")
    tables = jax.ShapeDtypeStruct(shape, np.float64), jax.ShapeDtypeStruct(shape, bool)

    # A trace that ends in an exception would hold the user's arrays for good; see `_utils.tracing`.
    def call_function(inputs: tuple) -> Any:
        try:
            return function(inputs)
        except Exception:  # it needs the actual number of rows
            return None

    closed_jaxpr = jax.make_jaxpr(call_function)((params, *tables))
    return bool(closed_jaxpr.out_avals) and all(map(_preserves_rows, _list_equations(closed_jaxpr.jaxpr)))


def _list_equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _list_equations(inner)


def _preserves_rows(equation: Any) -> bool:
    def count_row_axes(variable: Any) -> int:
        return sum(map(export.is_symbolic_dim, variable.aval.shape))

    if not any(map(count_row_axes, (*equation.invars, *equation.outvars))):
        return equation.primitive.name != "dim_as_value"
    if equation.primitive.name not in ROW_PRESERVING_PRIMITIVES:
        return False
    has_body = any(True for _ in jaxprs_in_params(equation.params))
    return has_body or all(count_row_axes(variable) == 1 for variable in equation.outvars)
