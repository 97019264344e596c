"""Fits against their peers. A peer counts only where it comes within 0.01 of dsirl's log-likelihood."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from measure import Race, clock_of
from peers import donut, logit
from problems import bus_engines, eight_weights
from timing import timed

import dsirl
from dsirl.studies.dual_system import dieters, inversion

DATA_SETS = 5


def donut_fits(kind, name, peer):
    datasets, result = [dieters.watch(kind, seed) for seed in range(DATA_SETS)], Race()
    result.first(lambda: dsirl.fit(dieters.MODELS[kind], datasets[0]))
    counts = [data.counts(dieters.GRID.mdp).T.copy() for data in datasets]
    leads = np.array([dsirl.fit(dieters.MODELS[kind], it).log_likelihood for it in datasets]) - list(
        map(peer, counts)
    )
    print(f"  dsirl's lead in log-likelihood: {leads.round(3)}")
    assert leads.min() > -donut.ACCURACY, "dsirl missed the accuracy"
    matched = np.flatnonzero(leads < donut.ACCURACY)
    result = result.against(
        f"{name} (as accurate on {len(matched)} of {DATA_SETS})",
        clock_of(lambda: [peer(counts[it]) for it in matched]),
        lambda: [dsirl.fit(dieters.MODELS[kind], datasets[it]) for it in matched],
    )
    return result | {column: result[column] / len(matched) for column in ("warm (s)", "peer (s)")}


def compare_figure_two():
    datasets, row = inversion.replicated(inversion.REPLICATES, 0), Race()
    fit_all = functools.partial(inversion.fit_all, datasets, 0)
    assert all(fit.converged for fits in row.first(fit_all).values() for fit in fits.values())
    counts = [datasets["naive", index].counts(dieters.GRID.mdp).T for index in range(2)]
    peer_clock = clock_of(lambda: [donut.papers_method(table) for table in counts])
    return row.against("two naive fits by the paper's method", peer_clock, fit_all)


def compare_linear_fit(make_problem, method, make_peers):
    """Compare with the peer's fastest warm setting among those that reach the accuracy."""
    mdp, features, discount, data = make_problem()
    param = dsirl.Param(shape=features.shape[2])
    model = dsirl.Model(mdp, lambda params: dsirl.agents.Soft(features @ params["w"], discount), {"w": param})
    row, fit = Race(), functools.partial(dsirl.fit, model, data, method=method)
    log_likelihood = row.first(fit).log_likelihood
    peers, warm_seconds = make_peers(mdp, features, discount, data), {}
    for setting, peer in peers.items():
        shortfall = log_likelihood - dsirl.log_likelihood(model, {"w": peer()}, data)
        assert shortfall > -donut.ACCURACY or np.isnan(shortfall), "dsirl missed the accuracy"
        if shortfall < donut.ACCURACY:
            warm_seconds[setting] = timed(peer)[1]
        print(f"  {setting}: {warm_seconds.get(setting, np.nan):.3f} s, {shortfall:.1e} below", flush=True)
    best_setting = min(warm_seconds, key=warm_seconds.get)
    cold_ratio = time_cold_peer(make_problem, make_peers, best_setting) / row["cold (s)"]
    return row.against(best_setting, clock_of(peers[best_setting]), fit) | {"cold ratio": cold_ratio}


def time_cold_peer(make_problem, make_peers, setting):
    """In this process, a setting would reuse the programs that earlier settings compiled."""
    directory = Path(__file__).resolve().parent
    search_path = os.pathsep.join(filter(None, [str(directory.parent), os.environ.get("PYTHONPATH")]))
    output = subprocess.check_output(
        [sys.executable, directory / "peer_worker.py", make_problem.__name__, make_peers.__name__, setting],
        # On a GPU, this process already holds most of the memory.
        env=os.environ | {"PYTHONPATH": search_path, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    )
    return float(output.splitlines()[-1])


def numba_race(kind):
    peer = functools.partial(donut.with_numba, sophisticated=kind == "sophisticated")
    return donut_fits(kind, "SciPy over Numba", peer)


RACES = {
    "a naive donut fit": (2, lambda: numba_race("naive")),
    "a sophisticated donut fit": (2, lambda: numba_race("sophisticated")),
    "a naive donut fit, against the paper": (
        2,
        lambda: donut_fits("naive", "the paper's method", donut.papers_method),
    ),
    "the 96 fits of Figure 2": (2, compare_figure_two),
    "Soft, 8 weights, 32x32 grid, gradient": (
        2,
        lambda: compare_linear_fit(eight_weights, "gradient", logit.by_scipy),
    ),
    "Soft, 8 weights, 32x32 grid, auto": (
        20,
        lambda: compare_linear_fit(eight_weights, "auto", logit.by_econirl),
    ),
    "Rust's model, auto": (20, lambda: compare_linear_fit(bus_engines, "auto", logit.by_econirl)),
}
