"""Trace users' functions in float64, whatever the precision of the calling program.

JAX caches the conversion of a NumPy array for as long as any jaxpr holds the result, and `jax.enable_x64`
is not part of that cache's key. In the other precision the array is then rounded silently, or causes a
dtype error. Host calls therefore pass only copies to JAX, and keep no reference to the user's arrays.
"""

import dataclasses
import gc
import re
import weakref
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from dsirl._utils.fingerprint import Fingerprint, fingerprint_jaxpr, is_key_array
from dsirl.arrays import PyTree, holds_indices

_32_BIT_DTYPE = re.compile(r"\b(float32|u?int32|complex64|[fiu]32)\b")

# The ids of downcast arrays that survived `jax.clear_caches()`, so that clearing again would be useless.
_uncollectable_arrays: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def copy_to_numpy(tree: Any) -> Any:
    """Return `tree` with a NumPy copy of each leaf."""
    return jax.tree.map(np.array, tree)


def cast_to_float64(tree: Any) -> Any:
    """Return `tree` with a float64 copy of each numeric leaf.

    Tracers stay traced, index arrays keep their dtype, and non-numeric leaves are left for later validation.
    """

    def cast_leaf(leaf: Any) -> Any:
        if holds_indices(leaf):
            return leaf if isinstance(leaf, jax.core.Tracer) else np.array(leaf)
        if isinstance(leaf, jax.core.Tracer):
            return leaf.astype(np.float64)
        return np.array(leaf, np.float64) if np.asarray(leaf).dtype.kind not in "OSUc" else leaf

    return jax.tree.map(cast_leaf, tree)


@dataclasses.dataclass(frozen=True)
class _Computation:
    """The static part of a `TracedFunction`."""

    fingerprint: Fingerprint
    input_structure: Any
    output_structure: Any
    jaxpr: Jaxpr = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return f"Computation({self.fingerprint.digest.hex()})"


class TracedFunction(PyTree):
    """A function of one pytree, as a jaxpr, with copies of the arrays that it closes over as leaves.

    Two instances have equal pytree structures if they apply the same operations to their leaves and their
    argument. A jitted function that takes one therefore compiles once for each distinct computation, and
    sees the arrays' values at the time of tracing. Python scalars, the constants of nested jitted functions
    and custom derivative rules belong to the structure. Callbacks are compared by identity.
    """

    arrays: list[np.ndarray]
    computation: _Computation = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[[Any], Any], example: Any) -> Self:
        """Trace `function` on arguments of the types of `example`. Call it under `jax.enable_x64`.

        If JAX has cached a 32-bit conversion of a 64-bit array that `function` uses, this calls
        `jax.clear_caches()`, which is the only way to release the conversion.

        Raises:
            ValueError: If `function` needs the concrete value of its argument.
        """
        try:
            for release_arrays in gc.collect, _clear_caches:
                if (traced := cls._trace_unless_downcast(function, example)) is not None:
                    return traced
                release_arrays()
            return cls.as_is(function, example)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise ValueError(
                f"{getattr(function, '__name__', function)} is traced by JAX, so it cannot look at its "
                "parameters. Use jax.numpy on them in place of NumPy and math, jnp.where in place of `if`, "
                "and x.at[i].set(v) in place of x[i] = v."
            ) from error

    @classmethod
    def as_is(cls, function: Callable[[Any], Any], example: Any) -> Self:
        """As `of`, but never clear a cache, and let JAX's errors propagate unchanged."""
        return cls._trace(function, example)[0]

    def __call__(self, argument: Any) -> Any:
        outputs = jax.core.eval_jaxpr(self.computation.jaxpr, self.arrays, *jax.tree.leaves(argument))
        return self.computation.output_structure.unflatten(outputs)

    @classmethod
    def _trace_unless_downcast(cls, function: Callable[[Any], Any], example: Any) -> Self | None:
        try:
            traced, has_downcast_array = cls._trace(function, example)
        except TypeError as error:
            # A failed trace does not reveal its constants, so any downcast array may be the cause.
            is_dtype_error = not isinstance(error, jax.errors.JAXTypeError) and _32_BIT_DTYPE.search(
                str(error)
            )
            if is_dtype_error and any(map(_is_downcast, gc.get_objects())):
                return None
            raise
        return None if has_downcast_array else traced

    @classmethod
    def _trace(cls, function: Callable[[Any], Any], example: Any) -> tuple[Self, bool]:
        """Return the traced function, and whether it uses a downcast array."""
        errors = []

        # A new function for each trace keeps JAX from caching it, and with it the user's arrays. A trace that
        # ends in an exception would hold them permanently, so the exception is raised after the trace.
        def call_function(argument: Any) -> Any:
            try:
                return function(argument)
            except Exception as error:
                errors.append(error)
                return ()

        closed_jaxpr, outputs = jax.make_jaxpr(call_function, return_shape=True)(example)
        if errors:
            del closed_jaxpr  # the traceback keeps this frame alive
            raise errors.pop()
        fingerprint = fingerprint_jaxpr(closed_jaxpr)
        has_downcast_array = any(map(_is_downcast, (*closed_jaxpr.consts, *fingerprint.arrays)))
        if any(isinstance(array, np.ndarray) and array.ndim for array in fingerprint.arrays):
            closed_jaxpr = _copy_constants(closed_jaxpr)
        else:
            closed_jaxpr = closed_jaxpr.replace(consts=list(map(_copy_constant, closed_jaxpr.consts)))
        computation = _Computation(
            dataclasses.replace(fingerprint, arrays=()),
            jax.tree.structure(example),
            jax.tree.structure(outputs),
            closed_jaxpr.jaxpr,
        )
        return cls(list(closed_jaxpr.consts), computation), has_downcast_array


def _copy_constant(constant: Any) -> Any:
    return constant if is_key_array(constant) else np.array(constant)


def _copy_constants(value: Any) -> Any:
    """Return a jaxpr, or an equation's parameter, with copies of the constants at every level of nesting."""
    if type(value) is tuple:
        return tuple(map(_copy_constants, value))
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    jaxpr: Any = getattr(value, "jaxpr", value)
    jaxpr = jaxpr.replace(
        eqns=[
            equation.replace(params={name: _copy_constants(param) for name, param in equation.params.items()})
            for equation in jaxpr.eqns
        ]
    )
    if not isinstance(value, ClosedJaxpr):
        return jaxpr
    return ClosedJaxpr(jaxpr, list(map(_copy_constant, value.consts)))


def _is_downcast(value: Any) -> bool:
    """Return whether `value` is JAX's cached 32-bit conversion of a 64-bit NumPy array.

    The cache refers weakly to the user's array and to a view of its conversion. If the dtype is unchanged,
    the view's base is the user's array. Otherwise it is a copy, to which nothing refers weakly.
    """
    return (
        issubclass(type(value), np.ndarray)  # isinstance would evaluate `__class__` on lazy proxies
        and type(value).__module__.startswith("jax.")
        and value.dtype in (np.float32, np.int32, np.uint32, np.complex64)
        and weakref.getweakrefcount(value) > 0
        and weakref.getweakrefcount(value.base) == 0
        and id(value) not in _uncollectable_arrays
    )


def _clear_caches() -> None:
    jax.clear_caches()
    gc.collect()  # discarded traces hold their constants in reference cycles
    _uncollectable_arrays.update({id(array): array for array in filter(_is_downcast, gc.get_objects())})
