"""Each interface on a small and a large input, in float64. There are no peers here."""

import functools
import os
import resource
import subprocess
import sys
import tempfile

import jax
import numpy as np
from measure import Race, peak_megabytes
from problems import normal

import dsirl
from dsirl import Model, Param, agents, changes

# Unlike the grids on which the solver was tuned, these have terminal states and no locality.
SIZES = {"small": 60, "large": 6000}
WEIGHTS, MEMBERS = 4, 64


class Setting:
    def __init__(self, states):
        self.mdp = dsirl.envs.random_mdp(states, 3, successors=4, terminals=states // 30)
        self.features, self.members = normal(2, states, WEIGHTS), normal(MEMBERS, WEIGHTS)
        self.truth = {"w": np.linspace(-1, 1, WEIGHTS)}
        self.model, self.rival = (
            Model(self.mdp, it, {"w": Param(-3, 3, shape=WEIGHTS)}) for it in (self.agent, self.soft)
        )

    def agent(self, params):
        rewards = {"reward1": self.features[0].sum(axis=1), "reward2": self.features[1] @ params["w"]}
        return agents.Naive(**rewards, discount1=0.5, discount2=0.97, psi=0.5, temperature=1.0)

    def soft(self, params):
        return agents.Soft(self.features[1] @ params["w"], 0.97)

    def value(self, weights):
        return dsirl.plan(self.mdp, self.agent({"w": weights})).value.mean()

    def simulate(self, seed=0):
        return dsirl.simulate(self.mdp, self.agent(self.truth), episodes=5 * self.mdp.n_states, seed=seed)

    def fit(self):
        return dsirl.fit(self.model, self.simulate())


def intervals(it):
    fit, random = it.fit(), np.random.default_rng(0)
    # A fit keeps the intervals of each level that it has been asked for.
    return lambda: fit.intervals(random.uniform(0.94, 0.96))


call = functools.partial
# Each gives the call to time. What it does first is not timed.
CALLS = {
    "plan": lambda it: call(dsirl.plan, it.mdp, it.agent(it.truth)),
    "vmap(plan), 64 members": lambda it: call(jax.jit(jax.vmap(it.value)), it.members),
    "grad": lambda it: call(jax.jit(jax.grad(it.value)), it.truth["w"]),
    "solve": lambda it: call(dsirl.solve, it.mdp, it.agent(it.truth)),
    "solve_batch, 64 members": lambda it: call(dsirl.solve_batch, it.mdp, it.agent, {"w": it.members}),
    "simulate": lambda it: it.simulate,
    "fit": lambda it: call(dsirl.fit, it.model, it.simulate()),
    "fit_many, 4 data sets": lambda it: call(dsirl.fit_many, it.model, list(map(it.simulate, range(4)))),
    "intervals": intervals,
    "posterior, 1,296 hypotheses": lambda it: call(dsirl.posterior, it.model, it.simulate(), grid=6),
}
SMALL_CALLS = {
    "intervals, by 39 bootstraps": lambda it: call(it.fit().intervals, method="bootstrap", draws=39),
    "compare, 2 models, 5 folds": lambda it: call(dsirl.compare, {0: it.model, 1: it.rival}, it.simulate()),
    "dual_system_test, 39 draws": lambda it: call(
        dsirl.dual_system_test, it.rival, it.model, it.simulate(), draws=39
    ),
    "interventions": lambda it: call(dsirl.interventions, it.fit(), {"tax": changes.Tax([0], 1.0)}),
}
COMMANDS = ("--help", "demo", "plan --agent naive", "simulate --agent naive", "fit", "compare", "report")


def command(*arguments):
    """In a folder that has the example of `dsirl init`. Warm, it finds its compiled code on disk."""
    with tempfile.TemporaryDirectory() as folder:

        def run(*arguments, caches):
            line, settings = (
                [sys.executable, "-m", "dsirl", *arguments],
                {"XDG_CACHE_HOME": f"{folder}/{caches}"},
            )
            subprocess.run(line, cwd=folder, env=os.environ | settings, check=True, capture_output=True)

        run("init", caches="other")
        result = Race().alone(lambda: run(*arguments, caches="own"))
    return result | {"peak (MB)": peak_megabytes(resource.RUSAGE_CHILDREN)}


def timing(make, size):
    return None, lambda: Race().alone(make(Setting(SIZES[size])))


RACES = {f"{name}, {size}": timing(make, size) for name, make in CALLS.items() for size in SIZES}
RACES |= {f"{name}, small": timing(make, "small") for name, make in SMALL_CALLS.items()}
RACES |= {f"dsirl {line}": (None, call(command, *line.split())) for line in COMMANDS}
