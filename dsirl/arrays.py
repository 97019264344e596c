"""The array types and the pytree base class that every layer shares.

Inside the library the action axis comes before the state axis, so that one action's values are
contiguous. Inside a solver's loop every array also ends in an axis of *lanes*, one for each member
of a population. Elementwise code broadcasts over it, and so runs unchanged with or without it.
"""

import dataclasses
import functools
import operator
import zlib
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Number = Float[Array, "*lanes"] | float  # as users give it
Scalar = Float[Array, "*lanes"]
PerState = Float[Array, "states *lanes"]
PerSystem = Float[Array, "systems states *lanes"]
Values = tuple[PerState, ...]  # one for each system; unstacked, so that each is a loop of its own
StateMask = Bool[Array, "states *lanes"]

# Up to this length an axis is unrolled. Beyond it, compiling costs more than unrolling saves.
UNROLL = 8
# The most members times states times actions to work on at once: a few gigabytes.
MAX_CELLS = 2**25


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class PyTree:
    """Subclasses are frozen dataclasses whose fields are pytree children, unless marked `static`."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(
            cls, frozen=True, eq=False, init="__init__" not in vars(cls), repr="__repr__" not in vars(cls)
        )  # type: ignore[call-overload]
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        moving = [field.name for field in fields if field.name not in fixed]

        def flatten(node: Any) -> tuple[list, tuple]:
            return [getattr(node, name) for name in moving], tuple(getattr(node, name) for name in fixed)

        def flatten_with_keys(node: Any) -> tuple[list, tuple]:
            children, constants = flatten(node)
            return list(zip(map(jax.tree_util.GetAttrKey, moving), children, strict=True)), constants

        def unflatten(constants: tuple, children: Any) -> Any:
            return cls._assemble(**dict(zip(fixed + moving, (*constants, *children), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    @classmethod
    def _assemble(cls, **fields: Any) -> Self:
        # JAX rebuilds nodes from placeholders and batched leaves, which __init__ would reject.
        node = object.__new__(cls)
        vars(node).update(fields)
        return node

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}")
        return self._assemble(**(vars(self) | changes))


def is_traced(*trees: Any) -> bool:
    """Whether any number in the trees is unknown until JAX runs the program."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def as_array(numbers: Any) -> Any:
    """An array of the numbers: NumPy where they are known, since JAX would round them to float32."""
    return jnp.asarray(numbers) if is_traced(numbers) else np.asarray(numbers)


def as_real(numbers: Any) -> Any:
    """As `as_array`, but whole numbers become floats, which can be differentiated."""
    if isinstance(numbers, int | float):
        return float(numbers)  # a Python float takes the precision of the arrays it meets
    array = numbers if isinstance(numbers, jax.Array) else as_array(numbers)
    return array.astype(float) if array.dtype.kind in "biu" else array


def total(terms: Iterable[Any]) -> Any:
    """As `sum`, without a first term of 0 for XLA to add."""
    return functools.reduce(operator.add, terms)


def holds_indices(leaf: Any) -> bool:
    """Whether a leaf numbers states or actions, and so must keep its type when amounts change theirs."""
    return getattr(leaf, "dtype", None) == np.uint32


def first_index(mask: Bool[np.ndarray | np.bool_, "*shape"]) -> tuple[int, ...]:
    """Where the first true entry is, for error messages."""
    return tuple(int(index) for index in np.unravel_index(np.argmax(mask), np.shape(mask)))


def check_count(name: str, count: Any, *, least: int = 1) -> int:
    """The count as an int, or a ValueError."""
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < least:
        raise ValueError(f"{name} is {count!r}; pass a whole number, {least} or more.")
    return int(count)


def own_stream(seed: int, purpose: str, number: int = 0) -> np.random.Generator:
    """Random numbers that are independent of the user's own from the same seed, such as `simulate`'s."""
    key = zlib.crc32(purpose.encode()), number
    return np.random.default_rng(np.random.SeedSequence(check_count("seed", seed, least=0), spawn_key=key))
