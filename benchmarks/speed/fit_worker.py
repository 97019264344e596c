"""Time fits in a fresh process, with whichever dsirl is first on the path.

It reads the keyword arguments of `time_fits` as a pickle from standard input, and prints the result as JSON.
"""

import json
import os
import pickle
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from measure import peak_megabytes
from workloads import WORKLOADS

import dsirl


def compute_union_length(intervals):
    """Return the total length of (start, end) pairs, counting overlaps once."""
    length, covered_until = 0.0, float("-inf")
    for start, end in sorted(intervals):
        length += max(end - max(start, covered_until), 0)
        covered_until = max(covered_until, end)
    return length


class DeviceCallRecorder:
    """While `is_recording`, makes each compiled program block until ready, and records when it ran."""

    def __init__(self):
        from dsirl._utils.programs import BoundedFunction  # not in 0.1.0

        self.intervals, self.is_recording = [], False
        # Wrapping the programs themselves counts the cache lookup, which is Python, as host time.
        make_program = BoundedFunction._make_program
        BoundedFunction._make_program = lambda *args: self.wrap_program(make_program(*args))

    def wrap_program(self, program):
        def call_program(*leaves):
            if not self.is_recording:
                return program(*leaves)
            start = time.perf_counter()
            result = jax.block_until_ready(program(*leaves))
            self.intervals.append((start, time.perf_counter()))
            return result

        return call_program


def fit_separately(model, datasets, seed):
    def fit_or_fail(data):
        try:
            return dsirl.fit(model, data, seed=seed)
        except ValueError:
            return types.SimpleNamespace(log_likelihood=float("nan"), converged=False)

    first = fit_or_fail(datasets[0])  # compiles
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [first, *pool.map(fit_or_fail, datasets[1:])]


def time_fits(workload, columns, seeds, package_root, profile_host=False, separately=False):
    """Call `fit_many` once for each of `seeds`, or `fit` if `columns` holds one data set.

    Args:
        workload: A key of `WORKLOADS`.
        columns: For each data set, the arguments of `Demonstrations.from_arrays`.
        seeds: The seed of each call.
        package_root: The directory from which dsirl must have been imported.
        profile_host: Whether to record the device calls of the last call.
        separately: Whether to call `fit` for each data set, on every core, so that an error loses only one.
    """
    if Path(dsirl.__file__).resolve().parents[1] != Path(package_root).resolve():
        raise RuntimeError(f"Imported {dsirl.__file__}, but expected the package in {package_root}.")
    jax.config.update("jax_enable_compilation_cache", False)
    recorder = DeviceCallRecorder() if profile_host else None
    compile_intervals = []

    def record_compilation(event, start, end, **_):
        if event.startswith("/jax/core/compile/"):  # tracing, lowering and XLA
            compile_intervals.append((start, end))

    jax.monitoring.register_event_time_span_listener(record_compilation)
    model = WORKLOADS[workload]().model
    datasets = [dsirl.Demonstrations.from_arrays(**arguments) for arguments in columns]
    fit, fit_many = dsirl.fit, dsirl.fit_many  # imported lazily, which is not part of a fit's time
    fit_many = fit_separately if separately else fit_many

    calls = []
    for index, seed in enumerate(seeds):
        compile_intervals.clear()
        if recorder:
            recorder.is_recording = index == len(seeds) - 1
        start = time.perf_counter()
        fits = (
            fit_many(model, datasets, seed=seed) if len(datasets) > 1 else [fit(model, *datasets, seed=seed)]
        )
        calls.append(
            {
                "seconds": time.perf_counter() - start,
                "compile_seconds": compute_union_length(compile_intervals),
                "log_likelihoods": [float(result.log_likelihood) for result in fits],
                "converged_count": sum(bool(result.converged) for result in fits),
                "peak_megabytes": peak_megabytes(),
            }
        )
    if recorder:
        calls[-1]["device_seconds"] = compute_union_length(recorder.intervals)
        calls[-1]["device_call_count"] = len(recorder.intervals)
    return calls


if __name__ == "__main__":
    print(json.dumps(time_fits(**pickle.load(sys.stdin.buffer))))
