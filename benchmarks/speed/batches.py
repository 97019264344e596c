"""Batched fits against release 0.1.0. The shortfall is the largest loss of log-likelihood, at most 0.01.

Each version runs in a fresh process, on the same data, without a persistent compilation cache.
"""

import functools
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from workloads import BUS_PATH, STUDENT_DIRECTORY, WORKLOADS

BASELINE_COMMIT = "9b2cc93"
REPOSITORY = Path(__file__).resolve().parents[2]
WARM_CALL_COUNT = 3
STUDENT_SEEDS, STUDENT_TOLERANCE = (0, 1, 2), 0.05


class WorkerError(RuntimeError):
    """A worker process failed. The message is its standard error."""


def make_columns(workload, dataset_count):
    jax.config.update("jax_platforms", "cpu")  # leaves a GPU's memory to the workers
    return WORKLOADS[workload]().make_datasets(dataset_count)


def run_worker(package_root, **arguments):
    """Return the result of `fit_worker.time_fits`, with the dsirl in `package_root`."""
    search_path = [str(package_root), str(REPOSITORY / "benchmarks"), os.environ.get("PYTHONPATH")]
    process = subprocess.run(
        [sys.executable, Path(__file__).with_name("fit_worker.py")],
        input=pickle.dumps(arguments | {"package_root": package_root}),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))},
        capture_output=True,
    )
    if process.returncode:
        raise WorkerError(f"Exit code {process.returncode}.\n{process.stderr.decode()}")
    return json.loads(process.stdout.splitlines()[-1])


def run_baseline_worker(**arguments):
    archive = subprocess.check_output(["git", "archive", BASELINE_COMMIT, "dsirl"], cwd=REPOSITORY)
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["tar", "-x", "-f", "-", "-C", directory], input=archive, check=True)
        return run_worker(directory, **arguments)


def get_warm_seconds(calls):
    """Return the median of the later calls, or else the only call's time outside of compilation.

    The latter includes about a second of imports and other first-call costs, so it suits only slow calls.
    """
    if len(calls) > 1:
        return statistics.median(call["seconds"] for call in calls[1:])
    return calls[0]["seconds"] - calls[0]["compile_seconds"]


def summarize_calls(calls, baseline_calls):
    """Return the columns that compare the two versions."""
    row = {}
    for label, get_seconds in ("cold", lambda calls: calls[0]["seconds"]), ("warm", get_warm_seconds):
        seconds, baseline_seconds = get_seconds(calls), get_seconds(baseline_calls)
        row |= {f"{label} (s)": seconds, f"0.1.0 {label} (s)": baseline_seconds}
        row[f"{label} ratio"] = baseline_seconds / seconds
    # A failed fit has a NaN log-likelihood: an infinite shortfall here, and none if it is the baseline's.
    actual = np.array([call["log_likelihoods"] for call in calls])
    shortfalls = np.array(baseline_calls[0]["log_likelihoods"]) - np.where(np.isnan(actual), -np.inf, actual)
    row["shortfall"] = float(np.nanmax(shortfalls))
    row["note"] = "0.1.0 warm = cold - compilation" if len(baseline_calls) == 1 else ""
    return row


def compare_versions(workload, dataset_count, baseline_call_count):
    problem = {"workload": workload, "columns": make_columns(workload, dataset_count)}
    calls = run_worker(REPOSITORY, **problem, seeds=[0] * (1 + WARM_CALL_COUNT))
    return summarize_calls(calls, run_baseline_worker(**problem, seeds=[0] * baseline_call_count))


def compare_students(student_count):
    best_known = -pd.read_csv(STUDENT_DIRECTORY / "best_known.csv").negative_log_likelihood[:student_count]

    def count_matches(call):
        return int((np.array(call["log_likelihoods"]) > best_known - STUDENT_TOLERANCE).sum())

    problem = {"workload": "students", "columns": make_columns("students", student_count)}
    calls = run_worker(REPOSITORY, **problem, seeds=STUDENT_SEEDS)
    # The `fit_many` of 0.1.0 aborts on these data, with each of the seeds.
    baseline_calls = run_baseline_worker(**problem, seeds=STUDENT_SEEDS[:1], separately=True)
    counts = (
        f"{', '.join(str(count_matches(call)) for call in calls)} (0.1.0: {count_matches(baseline_calls[0])})"
    )
    return summarize_calls(calls, baseline_calls) | {"at best known": counts}


def profile_small_fits(dataset_count):
    columns = make_columns("small", dataset_count)
    # Blocking on each device call changes the timing, so a separate call is profiled.
    cold, warm, profiled = run_worker(
        REPOSITORY, workload="small", columns=columns, seeds=[0] * 3, profile_host=True
    )
    return {
        "cold (s)": cold["seconds"],
        "warm (s)": warm["seconds"],
        "peak (MB)": profiled["peak_megabytes"],
        "host (%)": 100 * (1 - profiled["device_seconds"] / profiled["seconds"]),
        "note": f"{profiled['device_call_count']} device calls, {warm['converged_count']} fits converged",
    }


def make_case(target, function, *arguments, requires=None):
    if requires and not requires.exists():
        return target, lambda: {"note": f"skipped: needs {os.path.relpath(requires, REPOSITORY)}"}
    return target, functools.partial(function, *arguments)


# The arguments of `compare_versions`: where 0.1.0 takes tens of seconds even when warm, it is called once.
RACES = {
    "Soft, 609 states, 16 data sets": make_case("warm 30", compare_versions, "soft", 16, 1),
    "buses, 96 resamples": make_case("warm 10", compare_versions, "buses", 96, 2, requires=BUS_PATH),
    "Naive, 48 data sets": make_case("warm 5", compare_versions, "naive", 48, 2),
    "Sophisticated, 8 data sets": make_case("warm 10", compare_versions, "sophisticated", 8, 1),
    "first fit: Soft, 609 states": make_case("cold 3", compare_versions, "soft", 1, 2),
    "first fit: buses": make_case("cold 3", compare_versions, "buses", 1, 2, requires=BUS_PATH),
    "first fit: Naive": make_case("cold 3", compare_versions, "naive", 1, 2),
    "first fit: Sophisticated": make_case("cold 3", compare_versions, "sophisticated", 1, 1),
    "first fit: Naive, 12 mazes": make_case(None, compare_versions, "mazes", 1, 1),
    "160 students": make_case("warm 10; 159", compare_students, 160, requires=STUDENT_DIRECTORY),
    "2,000 small fits": make_case("10%; 2 GB", profile_small_fits, 2000),
}
