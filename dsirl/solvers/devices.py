"""Run a population in chunks that bound its memory, on all the devices and machines that JAX has."""

import collections
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dsirl._utils.float64 import float64_scope
from dsirl._utils.programs import bounded_jit
from dsirl.arrays import MAX_CELLS

# Members times states times actions in one device's chunk. A CPU is fastest while a sweep stays in its
# cache; an accelerator needs much more work to be busy.
CHUNK_CELLS = {"cpu": 2**19, "accelerator": MAX_CELLS}
MIN_LANES, VECTOR = 32, 8

Item = TypeVar("Item")
Result = TypeVar("Result")


def backend() -> str:
    """Which of two sets of sizes to use."""
    return "cpu" if jax.default_backend() == "cpu" else "accelerator"


def chosen_device() -> Any:
    """What `jax.default_device` has set in this thread, to hand on to others; usually None."""
    return jax.config.values["jax_default_device"]


def devices() -> list[Any]:
    """Those of all the machines; or only the one that the user has made JAX's default."""
    chosen = chosen_device()
    return jax.devices(chosen) if chosen is None or isinstance(chosen, str) else [chosen]


def even_chunk(size: int, most: int) -> int:
    """The smallest chunk that covers `size` in as few chunks as `most` would."""
    return -(-size // -(-size // most))


def members_at_once(size: int, cells: int) -> int:
    """How many of a population to plan for together, on one device."""
    most = max(CHUNK_CELLS[backend()] // cells, min(MIN_LANES, MAX_CELLS // cells), 1)
    chunk = even_chunk(size, most)
    return chunk if chunk == size or chunk < VECTOR else -(-chunk // VECTOR) * VECTOR


def in_chunks(function: Any, batch: Any, element_count: int) -> Iterator[tuple[slice, Any]]:
    """Yield each chunk's slice of `batch`, and `function(chunk)` as NumPy arrays, which may be read-only.

    With several processes, all must make the same call, and each gets all of the results.

    Args:
        function: A callable pytree of NumPy arrays. It is compiled, in float64.
        batch: A pytree of arrays with one leading axis.
        element_count: The number of array elements that one batch element needs, which sets the chunk size.
    """
    batch_size, used_devices, default_device = len(jax.tree.leaves(batch)[0]), devices(), chosen_device()
    device_count = len(used_devices)
    chunk_size = device_count * members_at_once(-(-batch_size // device_count), element_count)
    with float64_scope():
        if device_count == 1:
            evaluate = functools.partial(_call_compiled, jax.device_put(function))
        else:
            mesh = Mesh(np.array(used_devices), "batch")
            replicated = jax.device_put(function, NamedSharding(mesh, PartitionSpec()))
            evaluate = functools.partial(_call_on_mesh, mesh, replicated)

    def run_chunk(start: int) -> tuple[slice, Any]:
        # The last chunk repeats an element, so that all chunks have one shape and compile once.
        indices = np.minimum(np.arange(start, start + chunk_size), batch_size - 1)
        count = min(chunk_size, batch_size - start)
        with float64_scope(), jax.default_device(default_device):
            result = evaluate(jax.tree.map(lambda leaf: leaf[indices], batch))
        return slice(start, start + count), jax.tree.map(lambda leaf: np.asarray(leaf)[:count], result)

    # XLA spreads a small chunk over few cores. Collectives, though, must start in one order everywhere.
    max_threads = cores() if backend() == "cpu" and device_count == 1 else 1
    starts = range(0, batch_size, chunk_size)
    return in_threads(
        run_chunk, starts, min(max_threads, len(starts), MAX_CELLS // (chunk_size * element_count))
    )


@bounded_jit
def _call_compiled(function: Any, chunk: Any) -> Any:
    return function(chunk)


def _call_on_mesh(mesh: Mesh, function: Any, chunk: Any) -> Any:
    result = _call_sharded(mesh, function, chunk)
    return result if jax.process_count() == 1 else gathered(result, tiled=True)


@functools.partial(bounded_jit, static_argnums=0)
def _call_sharded(mesh: Mesh, function: Any, chunk: Any) -> Any:
    replicated, sharded = PartitionSpec(), PartitionSpec("batch")
    # Each device's loops stop when its own shard is done, which the check of varying axes cannot follow.
    return jax.shard_map(
        lambda function, shard: function(shard),
        mesh=mesh,
        in_specs=(replicated, sharded),
        out_specs=sharded,
        check_vma=False,
    )(function, chunk)


def gathered(tree: Any, *, tiled: bool = False) -> Any:
    """Every machine's part, on every machine."""
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(tree, tiled=tiled)


def exchanged(message: bytes) -> list[bytes]:
    """Every machine's message, on every machine."""
    lengths = gathered(np.int32(len(message)))
    rows = gathered(np.frombuffer(message.ljust(lengths.max()), np.uint8))
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """As `map`. It runs only a little ahead of its reader, so that results do not pile up."""
    if threads <= 1:
        yield from map(function, items)
        return
    waiting: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
