"""Five models of real people's preferences in the delivery task, on the same folds.

The data are the privileged/control arm of Hatgis-Kessell, Knox, Booth, Niekum and Stone (arXiv:2501.06416).
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from timing import describe_machine

import dsirl
from dsirl import Model, Param, agents, networks


def load(folder):
    task = json.loads((folder / "mdp.json").read_text())
    # Nothing leads into a house, so it can count as an end.
    ends = np.isin(np.arange(len(task["next_state"])), task["terminal_states"] + task["blocked_states"])
    mdp = dsirl.MDP.from_successors(task["next_state"], terminal=ends)
    table = pd.read_csv(folder / "preferences.csv").query("experiment == 'privileged' and arm == 'control'")
    actions = np.stack([table[[f"a{step}_{side}" for step in range(3)]] for side in (0, 1)], axis=1)
    return (
        task,
        mdp,
        dsirl.Preferences.from_starts(mdp, table[["start_0", "start_1"]], actions, table["label"]),
    )


def true_return(mdp, learned, truth):
    """Of the learned reward's optimal policy, averaged over the starts."""
    try:
        policy = dsirl.solve(mdp, agents.Rational(learned, 1)).policy
    except dsirl.PlanningError as error:
        return f"none ({error.status.name})"
    return f"{dsirl.solve(mdp, agents.Following(policy, truth, 1)).value @ mdp.initial:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with mdp.json and preferences.csv")
    task, mdp, pairs = load(parser.parse_args().folder)
    describe_machine()
    features = np.array(task["features"], float)
    truth = features @ task["reward_weights"]

    models = {}
    for judge in dsirl.PartialReturn, dsirl.Regret:
        scale, weights = {"scale": Param(0, 5)}, {"w": Param(shape=6, names=task["feature_names"])}
        known = Model(mdp, lambda _: agents.Rational(truth, 1), scale, judge=judge("scale"))
        models[f"{judge.__name__}, true reward"] = known
        models[judge.__name__] = Model(
            mdp, lambda p: agents.Rational(features @ p["w"], 1), weights, judge=judge()
        )
    comparison = dsirl.compare(models, pairs)
    print(comparison)
    print(f"\nThe true reward's own optimal return: {true_return(mdp, truth, truth)}")
    for name, fit in comparison.fits.items():
        print(f"\n{name}: loss {-fit.log_likelihood / len(pairs):.4f}\n{fit}")
        print(
            f"The true return of its optimal policy: {true_return(mdp, fit.build()[1].reward, truth)}",
            flush=True,
        )

    for network in networks.MarkovMLP(), networks.LSTM(), networks.PreferenceTransformer():
        total = 0.0
        for fold in np.unique(comparison.folds):
            held_out = pairs.select(comparison.folds == fold)
            learned = dsirl.learn_reward(network, pairs.select(comparison.folds != fold), mdp=mdp)
            total += len(held_out) * learned.loss(held_out)
        print(f"\n{type(network).__name__}: held-out loss {total / len(pairs):.4f}", flush=True)
        if network.is_markov:
            reward = dsirl.learn_reward(network, pairs, mdp=mdp).markov_reward()
            print(f"The true return of its optimal policy: {true_return(mdp, reward, truth)}")


if __name__ == "__main__":
    main()
