"""`jax.jit` with a bound on the number of live executables.

Each CPU executable holds up to hundreds of memory maps, Linux allows a process 65,530 by default, and XLA
segfaults when they run out. JAX frees an executable only with the function that it was compiled from. So
each signature gets a function of its own here, which can be dropped without clearing any of JAX's caches.
"""

import collections
import functools
import gc
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

MAX_PROGRAMS = 256
# Programs differ a hundredfold in their memory maps, so those are counted too. The rest of the limit is left
# for compilations in progress and for the caller.
MAX_MEMORY_MAP_FRACTION = 0.5
# If the caller's own executables exceed that fraction, one fit's programs must still not evict each other.
MIN_PROGRAMS = 16

_programs: collections.OrderedDict[tuple[Any, ...], Callable[..., Any]] = collections.OrderedDict()
_lock = threading.RLock()


class BoundedFunction:
    """The result of `bounded_jit`."""

    def __init__(self, function: Callable[..., Any], static_argnums: Sequence[int]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._static_argnums = tuple(static_argnums)
        self._jitted = jax.jit(function, static_argnums=self._static_argnums)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        static_args = {index: args[index] for index in self._static_argnums if index < len(args)}
        dynamic_args = [None if index in static_args else arg for index, arg in enumerate(args)]
        leaves, structure = jax.tree.flatten((dynamic_args, kwargs))
        leaf_types = []
        for leaf in leaves:
            if isinstance(leaf, jax.core.Tracer):
                return self._jitted(*args, **kwargs)
            leaf_types.append((getattr(leaf, "shape", ()), getattr(leaf, "dtype", type(leaf))))
        # Devices, weak types and JAX's settings are left to `jax.jit`: they add few executables to a program.
        key = self, structure, tuple(leaf_types), tuple((type(arg), arg) for arg in static_args.values())

        with _lock:
            program = _programs.get(key)
            if program is None:
                _evict_programs()
                program = _programs[key] = self._make_program(structure, static_args)
            else:
                _programs.move_to_end(key)
        # Outside the lock, so that programs compile concurrently. `jax.jit` makes a second thread with the
        # same signature wait for the first one's compilation.
        return program(*leaves)

    def _make_program(self, structure: Any, static_args: dict[int, Any]) -> Callable[..., Any]:
        # Taking leaves spares `jax.jit` a second flattening, which runs Python code for each custom node.
        def call_with_leaves(*leaves: Any) -> Any:
            args, kwargs = structure.unflatten(leaves)
            return self._function(*(static_args.get(index, arg) for index, arg in enumerate(args)), **kwargs)

        call_with_leaves.__name__ = getattr(self._function, "__name__", "program")  # for logs and profiles
        return jax.jit(call_with_leaves)


def bounded_jit(function: Callable[..., Any], static_argnums: int | Sequence[int] = ()) -> BoundedFunction:
    """As `jax.jit`, but keep the executables in one least-recently-used cache that all such functions share.

    The result is thread-safe. If an argument is traced, it is plain `jax.jit`.

    Args:
        function: A module-level function. Each result of `bounded_jit` compiles its own programs.
        static_argnums: The nonnegative indices of hashable arguments, which must be passed by position.
    """
    return BoundedFunction(function, [static_argnums] if isinstance(static_argnums, int) else static_argnums)


def count_memory_maps() -> int:
    """Return the number of this process's memory maps. Raises OSError on systems other than Linux."""
    return Path("/proc/self/maps").read_bytes().count(b"\n")


def _has_too_many_memory_maps() -> bool:
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        return count_memory_maps() > MAX_MEMORY_MAP_FRACTION * limit
    except OSError:
        return False


def _evict_programs() -> None:
    """Make room for one program. A thread that is running an evicted program holds its own reference."""
    while len(_programs) >= MAX_PROGRAMS:
        _programs.popitem(last=False)
    while len(_programs) > MIN_PROGRAMS and _has_too_many_memory_maps():
        # A quarter at a time, since a collection is slow.
        for _ in range(min(len(_programs) // 4 + 1, len(_programs) - MIN_PROGRAMS)):
            _programs.popitem(last=False)
        gc.collect()
