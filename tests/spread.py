"""Work for the tests of devices, machines and checkpoints. As a script, it has a process of its own."""

import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np

import dsirl

MDP = dsirl.envs.random_mdp(8, 2)
FEATURES = np.random.default_rng(0).normal(size=(8, 2, 2))


def agent(params):
    return dsirl.agents.Soft(FEATURES @ params["w"], 0.9)


MODEL = dsirl.Model(MDP, agent, {"w": dsirl.Param(-3, 3, shape=2)})


def datasets():
    return [
        dsirl.simulate(MDP, agent({"w": np.array([it / 3, -1.0])}), max_steps=30, seed=it) for it in range(5)
    ]


def estimates(**options):
    return np.array(
        [[*fit.params["w"], fit.log_likelihood] for fit in dsirl.fit_many(MODEL, datasets(), **options)]
    )


def everything():
    # 37 divides among no number of devices, and one member fails.
    weights = np.random.default_rng(1).normal(size=(37, 2))
    weights[5] = np.nan
    plans = dsirl.solve_batch(MDP, agent, {"w": weights})
    posterior = dsirl.posterior(MODEL, datasets()[0], grid=5)
    return {
        "q": plans.q,
        "status": plans.status,
        "posterior": posterior.log_likelihood,
        "fits": estimates(method="gradient"),
    }


def be_killed(directory):
    """In the middle of a search, once two of its stages have finished."""

    def listen(_):
        if len(list(directory.rglob("*.checkpoint"))) > 1:
            os.kill(os.getpid(), signal.SIGKILL)

    estimates(checkpoint=directory, progress=listen)


if __name__ == "__main__":
    task, path, *machine = sys.argv[1:]
    jax.config.update("jax_disable_most_optimizations", True)
    if task == "be killed":
        be_killed(Path(path))
    jax.config.update("jax_num_cpu_devices", 2 if machine else 3)
    if machine:
        address, number = machine
        jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)

    from dsirl.optimize import scheduler

    advance, used, dataset_counts = scheduler._advance_slots, set(), []
    scheduler._advance_slots = lambda *args: used.add(jax.numpy.zeros(()).device.id) or advance(*args)
    scheduler.FEW_SLOTS = 1  # so that five tasks need several devices
    choose_slot_count = scheduler.choose_slot_count
    scheduler.choose_slot_count = lambda batch: dataset_counts.append(len(batch)) or choose_slot_count(batch)
    np.savez(path, **everything(), used=len(used), datasets=sum(dataset_counts), devices=jax.device_count())
