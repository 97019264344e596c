"""Hash what a jaxpr computes, independently of the Python function that it was traced from.

`str(jaxpr)` is no substitute: it is slow, contains function names, and omits nested constants, array
literals, custom derivative rules and the identity of callbacks.
"""

import dataclasses
import enum
import hashlib
import inspect
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

# A derivative rule usually calls its own function, so rules nest without end. Hessians need two levels.
DERIVATIVE_ORDER = 2
_RULE_PARAMS = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}

# By derivative order. JAX caches the jaxprs of jitted functions, so most nested ones are seen repeatedly.
_nested_fingerprints: list[weakref.WeakKeyDictionary[Any, "Fingerprint"]] = [
    weakref.WeakKeyDictionary() for _ in range(DERIVATIVE_ORDER + 1)
]


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """A SHA-256 hash, and what was encountered while computing it.

    Attributes:
        digest: The hash.
        opaque_objects: Python objects, such as callbacks, that were hashed by `id`. Holding them prevents
            the reuse of their ids.
        arrays: The literals and nested constants that were hashed by value.
    """

    digest: bytes
    opaque_objects: tuple[Any, ...] = dataclasses.field(compare=False)
    arrays: tuple[Any, ...] = dataclasses.field(compare=False)


def fingerprint_jaxpr(closed_jaxpr: ClosedJaxpr) -> Fingerprint:
    """Hash `closed_jaxpr`. Its own `consts` contribute only their types, as its arguments do."""
    encoder = _Encoder(DERIVATIVE_ORDER)
    encoder.add_equations(closed_jaxpr.jaxpr)
    return encoder.finish()


class _Encoder:
    def __init__(self, derivative_order: int) -> None:
        self.derivative_order = derivative_order
        self.tokens: list[Any] = []
        self.opaque_objects: list[Any] = []
        self.arrays: list[Any] = []

    def finish(self) -> Fingerprint:
        digest = hashlib.sha256(repr(self.tokens).encode()).digest()
        return Fingerprint(digest, tuple(self.opaque_objects), tuple(self.arrays))

    def add_equations(self, jaxpr: Jaxpr) -> None:
        indices: dict[Any, int] = {}

        def define_variables(variables: Any) -> None:
            self.tokens.append("define")
            for variable in variables:
                indices[variable] = len(indices)
                self.add_type(variable.aval)

        def add_operands(atoms: Any) -> None:
            self.tokens.append("use")
            for atom in atoms:
                if isinstance(atom, Literal):
                    self.add_type(atom.aval)
                    self.add_value(atom.val)
                else:
                    self.tokens.append(indices[atom])

        define_variables(jaxpr.constvars)
        define_variables(jaxpr.invars)
        for equation in jaxpr.eqns:
            self.add_primitive(equation)
            add_operands(equation.invars)
            define_variables(equation.outvars)
        add_operands(jaxpr.outvars)

    def add_type(self, aval: Any) -> None:
        if isinstance(aval, jax.core.ShapedArray):
            # str(dtype) takes microseconds, and extended dtypes have no `str` attribute.
            self.tokens.append((aval.shape, getattr(aval.dtype, "char", aval.dtype), aval.weak_type))
        else:
            self.tokens.append(str(aval))

    def add_primitive(self, equation: JaxprEqn) -> None:
        name, params = equation.primitive.name, dict(equation.params)
        if name == "jit":
            del params["name"]
        elif name in _RULE_PARAMS:
            rules = [params.pop(key, None) for key in _RULE_PARAMS[name]]
            if self.derivative_order > 0:
                try:
                    derivative = _trace_derivative(equation)
                except Exception:  # A broken rule is an error only once the function is differentiated.
                    self.add_value(rules)
                else:
                    self.add_nested_jaxpr(derivative, self.derivative_order - 1)
        self.tokens.append(name)
        self.add_value(params)

    def add_nested_jaxpr(self, jaxpr: Any, derivative_order: int) -> None:
        fingerprint = _nested_fingerprints[derivative_order].get(jaxpr)
        if fingerprint is None:
            encoder = _Encoder(derivative_order)
            encoder.add_equations(getattr(jaxpr, "jaxpr", jaxpr))
            encoder.add_value(list(getattr(jaxpr, "consts", ())))
            fingerprint = encoder.finish()
            # A constant may be a view of the user's array, which can be modified in place.
            if not any(array.ndim for array in fingerprint.arrays):
                _nested_fingerprints[derivative_order][jaxpr] = fingerprint
        self.tokens.append(fingerprint.digest)
        self.opaque_objects += fingerprint.opaque_objects
        self.arrays += fingerprint.arrays

    def add_value(self, value: Any) -> None:
        if value is None or isinstance(value, bool | int | float | complex | str | bytes | enum.Enum):
            self.tokens.append(repr(value))
        elif isinstance(value, tuple | list):
            self.tokens.append(("sequence", len(value)))
            for item in value:
                self.add_value(item)
        elif isinstance(value, Mapping):
            self.tokens.append(("mapping", len(value)))
            for key in sorted(value, key=str):
                self.add_value(key)
                self.add_value(value[key])
        elif isinstance(value, Jaxpr | ClosedJaxpr):
            self.add_nested_jaxpr(value, self.derivative_order)
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            self.add_array(value)
        else:
            self.add_object(value)

    def add_array(self, array: Any) -> None:
        if isinstance(array, jax.core.Tracer) or array.dtype == object:
            self.add_identity(array)
            return
        self.arrays.append(array)
        content = np.asarray(jax.random.key_data(array) if is_key_array(array) else array)
        self.tokens.append((content.shape, content.dtype.str, hashlib.sha256(content.tobytes()).digest()))

    def add_object(self, value: Any) -> None:
        value_type = type(value)
        if isinstance(value, np.dtype) or (isinstance(value, jax.sharding.Mesh) and value.empty):
            self.tokens.append(repr(value))
        elif isinstance(value, set | frozenset):
            self.add_value(sorted(value, key=repr))
        elif isinstance(value, jax.tree_util.PyTreeDef):
            self.add_value((value.node_data(), value.children()))
        elif isinstance(value, type) or _is_jax_function(value):
            self.tokens.append((value.__module__, value.__qualname__))
        elif inspect.ismethod(value):
            self.add_identity(value.__self__)
            self.add_identity(value.__func__)
        elif dataclasses.is_dataclass(value) and value_type.__dataclass_params__.frozen:
            self.add_value([value_type, *(getattr(value, field.name) for field in dataclasses.fields(value))])
        elif _is_jax_module(value_type.__module__) and not callable(value) and "0x" not in repr(value):
            self.tokens.append(repr(value))  # shardings and layouts
        else:
            self.add_identity(value)

    def add_identity(self, value: Any) -> None:
        self.tokens.append(("id", id(value)))
        self.opaque_objects.append(value)


def is_key_array(value: Any) -> bool:
    """Return whether `value` holds typed PRNG keys, which NumPy cannot represent."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _is_jax_module(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in ("jax", "jaxlib")


def _is_jax_function(value: Any) -> bool:
    """Return whether `value` is a module-level function of JAX, and so is determined by its name."""
    module_name = getattr(value, "__module__", "")
    if not _is_jax_module(module_name):
        return False
    return getattr(sys.modules.get(module_name), getattr(value, "__qualname__", ""), None) is value


def _trace_derivative(equation: JaxprEqn) -> ClosedJaxpr:
    """Trace the rule of a `custom_jvp_call` or `custom_vjp_call`, which JAX stores as a Python function."""
    primitive, const_count = equation.primitive, equation.params["num_consts"]
    avals: list[Any] = [atom.aval for atom in equation.invars]
    differentiable_indices = [
        index
        for index, aval in enumerate(avals)
        if index >= const_count and jnp.issubdtype(aval.dtype, jnp.inexact)
    ]

    def differentiate(*operands: Any) -> Any:
        def call_primitive(*primals: Any) -> list[Any]:
            replacements = dict(zip(differentiable_indices, primals, strict=True))
            arguments = [replacements.get(index, operand) for index, operand in enumerate(operands)]
            outputs = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
            return [output for output in outputs if jnp.issubdtype(output.dtype, jnp.inexact)]

        primals = [operands[index] for index in differentiable_indices]
        if primitive.name == "custom_jvp_call":
            return jax.jvp(call_primitive, primals, _make_independent(primals))
        outputs, pullback = jax.vjp(call_primitive, *primals)
        return outputs, pullback(_make_independent(outputs))

    return jax.make_jaxpr(differentiate)(
        *(jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals)
    )


def _make_independent(arrays: list[Any]) -> list[Any]:
    """Return new variables of the same types, so that a rule's use of a tangent differs from a primal's."""
    return jax.lax.optimization_barrier(arrays)
