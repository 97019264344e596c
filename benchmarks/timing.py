"""What the benchmarks share."""

import os
import platform
import statistics
import time

import jax


def timed(function):
    """The result of one call, and its seconds."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def race(contenders, rounds):
    """Each contender's result, first time and median later time. They take turns, to share any noise."""
    first = {name: timed(function) for name, function in contenders.items()}
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            times[name].append(timed(function)[1])
    return {name: (*first[name], statistics.median(times[name])) for name in contenders}


def describe_machine():
    device = jax.devices()[0].device_kind
    print(f"{device}, {os.cpu_count()} cores, Python {platform.python_version()}, JAX {jax.__version__}\n")
