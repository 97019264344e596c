"""The three networks on a judge that is not Markov: accuracy on held-out pairs, and where the weights peak.

Accuracy is against the judge's own ranking, on the test pairs whose scores differ. A segment's weights peak
rightly if the greatest is on a step that tries the door, among the segments that have any.
"""

import argparse

import numpy as np
import pandas as pd
from timing import describe_machine, timed

import dsirl
from dsirl import networks

TASK = dsirl.envs.KeyDoor()


def trial(network, seed, pairs):
    training, test = TASK.preferences(pairs, seed=2 * seed), TASK.preferences(2000, seed=2 * seed + 1)
    learned, seconds = timed(lambda: dsirl.learn_reward(network, training, seed=seed))
    lead, at_door = np.diff(TASK.scores(test.states, test.actions))[:, 0], test.actions == TASK.open
    found = {"accuracy": ((learned.predict(test) > 0.5) == (lead > 0))[lead != 0].mean()}
    found |= {"loss": learned.loss(test), "epochs": len(learned.losses), "seconds": seconds}
    if isinstance(network, networks.PreferenceTransformer):
        deciding, weights = (it[at_door.any(axis=2)] for it in (at_door, learned.steps(test)[1]))
        found["peaks rightly"] = deciding[np.arange(len(weights)), weights.argmax(axis=1)].mean()
        found["weight on them"], found["by chance"] = (weights * deciding).sum(axis=1).mean(), deciding.mean()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--pairs", type=int, default=4000)
    parser.add_argument("--width", type=int, default=64, help="the transformer's")
    options = parser.parse_args()
    describe_machine()
    kinds = networks.MarkovMLP(), networks.LSTM(), networks.PreferenceTransformer(width=options.width)
    table = pd.DataFrame(
        {"network": type(network).__name__, "seed": seed} | trial(network, seed, options.pairs)
        for network in kinds
        for seed in options.seeds
    )
    print(table.round(3).to_string(index=False), end="\n\n")
    print(table.drop(columns="seed").groupby("network", sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
