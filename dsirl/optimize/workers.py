"""Threads that keep every core, or every local device, busy with compiled programs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax

from dsirl._utils.float64 import float64_scope
from dsirl.solvers.devices import backend, chosen_device, cores, devices

# Above this many elements in a chunk, XLA spreads one call over the cores itself.
MAX_THREADED_ELEMENTS = 2**21

# Called with a worker's index and the number of workers. It yields between device calls, to be cancelled.
Work = Callable[[int, int], Iterator[None]]


def list_worker_devices(chunk_elements: int) -> Sequence[Any]:
    """The device of each worker. `None` is JAX's default: naming it would make JAX trace again."""
    local = [device for device in devices() if device.process_index == jax.process_index()]
    if len(local) > 1:
        return local
    is_threaded = backend() == "cpu" and chunk_elements <= MAX_THREADED_ELEMENTS
    return [chosen_device()] * (cores() if is_threaded else 1)


def run_workers(work: Work, worker_devices: Sequence[Any]) -> None:
    """Run `work` once for each device, in float64. An exception in one worker cancels the others."""
    is_cancelled = threading.Event()

    def run(index: int) -> None:
        with float64_scope(), jax.default_device(worker_devices[index]):
            for _ in work(index, len(worker_devices)):
                if is_cancelled.is_set():
                    return

    if len(worker_devices) == 1:
        return run(0)
    with ThreadPoolExecutor(len(worker_devices)) as pool:
        futures = [pool.submit(run, index) for index in range(len(worker_devices))]
        try:
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            is_cancelled.set()
    for future in futures:
        future.result()
