"""Large work, each at a tenth of its size too. Time and memory should grow no faster than the job."""

import functools
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from measure import Race
from problems import normal, slippery
from timing import timed

import dsirl
from dsirl import agents


def differentiate(states):
    mdp = jax.device_put(slippery(round(states**0.5)))
    reward = normal(mdp.n_states)

    def loss(reward, mdp):
        return dsirl.plan(mdp, agents.Soft(reward, 0.95)).log_policy[:, 0].sum()

    both, result = jax.jit(jax.value_and_grad(loss)), Race()
    result.alone(lambda: both(reward, mdp))
    assert np.isfinite(both(reward, mdp)[1]).all()
    return result


def solve(states):
    mdp = slippery(round(states**0.5))
    return Race().alone(
        functools.partial(dsirl.solve, mdp, agents.Rational(normal(mdp.n_states), 0.95), tol=1e-6)
    )


def stream(members):
    grid, snacks = dsirl.envs.DonutGrid(), dict(zip(("donut", "kale"), normal(2, members), strict=True))
    sizes = []

    def run():
        sizes.append(
            sum(it.nbytes for it in jax.tree.leaves(dsirl.solve_batch(grid.mdp, grid.rational, snacks)))
        )

    return Race().alone(run) | {"results (MB)": sizes[0] / 2**20}


def load_and_fit(rows):
    mdp = slippery(10)
    features = normal(100, 4, 3)
    model = dsirl.Model(
        mdp, lambda params: agents.Soft(features @ params["w"], 0.9), {"w": dsirl.Param(shape=3)}
    )
    _, agent = model.build({"w": np.ones(3)})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "choices.csv"
        for first in range(0, rows, 100_000):
            walks = dsirl.simulate(mdp, agent, episodes=2000, max_steps=50, seed=first)
            table = pd.DataFrame(
                {"episode": first + walks.episodes, "state": walks.states, "action": walks.actions}
            )
            table.to_csv(path, mode="a", header=not first, index=False)
        return Race().alone(lambda: dsirl.fit(model, dsirl.Demonstrations.from_csv(path, episode="episode")))


def refusal():
    mdp, scales = slippery(1000), np.ones(10**6)

    def refused():
        try:
            dsirl.solve_batch(mdp, lambda scale: agents.Rational(scale * np.ones(10**6), 0.9), scales)
        except ValueError as error:
            return str(error)

    message, seconds = timed(refused)
    assert "GB" in message
    return {"cold (s)": seconds}


WORK = {
    "solve, {:,} states": (solve, 10**6),
    "value and gradient, Soft, {:,} states": (differentiate, 10**6),
    "solve_batch, {:,} hypotheses of 100 states": (stream, 10**5),
    "load a CSV and fit, {:,} choices": (load_and_fit, 10**7),
}
RACES = {
    name.format(size): (None, functools.partial(run, size))
    for name, (run, most) in WORK.items()
    for size in (most // 10, most)
} | {"refuse a million plans of a million states": (None, refusal)}
