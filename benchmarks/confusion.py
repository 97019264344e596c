"""Which kind of agent is this? Data from each kind, and how often BIC names each.

The MDP is random, with 12 states, 3 actions, 3 successors and a horizon of 8. Every model has two free reward
weights, discount 0.9 and temperature 0.2. Most have one more free parameter, which makes them differ from
Rational.
"""

import argparse

import numpy as np
import pandas as pd
from timing import describe_machine, timed

import dsirl
from dsirl import Param, agents, biases

MDP = dsirl.envs.random_mdp(12, 3, successors=3, seed=0).with_horizon(8)
FEATURES = np.random.default_rng(0).uniform(-0.3, 1, (12, 3))
WEIGHTS = np.array([1.0, 0.6])
NOISE = {"temperature": 0.2}


def reward(params):
    return dsirl.OnArrival(FEATURES[:, :2] @ params["w"])


def single(kind, bias=None):
    return lambda p: kind(reward(p), 0.9, **NOISE, biases=[bias(p)] if bias else [])


def dual(kind):
    temptation = {"reward1": dsirl.OnArrival(FEATURES[:, 2]), "discount1": 0.5}
    return lambda p: kind(**temptation, reward2=reward(p), discount2=0.9, psi=p["own"], **NOISE)


def present_biased(params):
    return agents.QuasiHyperbolic(reward(params), 0.9, params["own"], **NOISE)


def biased(bias):
    return single(agents.Rational, lambda p: bias(p["own"]))


# How to make each kind; and the truth and the bounds of its own parameter.
KINDS = {
    **{it.__name__: (single(it), None) for it in (agents.Rational, agents.Soft, agents.Boltzmann)},
    **{it.__name__: (dual(it), (1.5, 0, 4)) for it in (agents.Naive, agents.Sophisticated, agents.Committed)},
    "QuasiHyperbolic": (present_biased, (0.5, 0.05, 1)),
    "IllusionOfControl": (biased(biases.IllusionOfControl), (3, 0, 6)),
    "Optimism": (biased(biases.Optimism), (2, -4, 4)),
    "Prospect": (biased(biases.Prospect), (3, 0.2, 6)),
    "Extremal": (biased(biases.Extremal), (0.7, 0, 1)),
    "Hyperbolic": (biased(biases.Hyperbolic), (0.2, 0, 1)),
    "Myopic": (single(agents.Rational, lambda _: biases.Myopic(2)), None),
}


def confusion(names, sets, episodes):
    """How many of each kind's data sets (rows) each model (columns) wins."""
    models, frames = {}, []
    for name in names:
        make_agent, own = KINDS[name]
        params = {"w": Param(0, 3, shape=2)} | ({"own": Param(*own[1:])} if own else {})
        models[name] = dsirl.Model(MDP, make_agent, params)
        agent = make_agent({"w": WEIGHTS, "own": own and own[0]})
        for _ in range(sets):
            data = dsirl.simulate(MDP, agent, episodes=episodes, seed=len(frames))
            frames.append(data.to_frame().assign(subject=len(frames)))
    data = dsirl.Demonstrations.from_frame(pd.concat(frames), subject="subject", time="time")
    bic = dsirl.compare(models, data, by="subject", folds=None).bic
    print(f"{np.isnan(bic).sum()} of {bic.size} fits did not converge")
    winners = np.nanargmin(bic, axis=1).reshape(len(names), sets)
    return pd.DataFrame([np.bincount(row, minlength=len(names)) for row in winners], names, names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=20, help="of each kind")
    parser.add_argument("--episodes", type=int, default=500, help="in each")
    options = parser.parse_args()
    describe_machine()
    table, seconds = timed(lambda: confusion(list(KINDS), options.sets, options.episodes))
    print(table.rename(columns=lambda name: name[:4]).to_string())
    print(f"{np.trace(table)} of {table.to_numpy().sum()} named rightly, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
