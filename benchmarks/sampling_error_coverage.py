"""How often the default 95% intervals cover the truth when the choices are not the only sampling error."""

import argparse

import jax.numpy as jnp
import numpy as np
from scipy.special import expit, logit, roots_hermitenorm
from timing import describe_machine

import dsirl


def check_estimated_transitions(data, make_agent, truth, terminal=None):
    estimated = dsirl.envs.from_choices(data, terminal=terminal, unseen="stay")
    known = dsirl.MDP(estimated.to_sparse(), terminal=terminal)
    params, coverage = {"w": dsirl.Param(-20, 20, shape=truth.shape)}, {}
    for name, mdp in ("default", estimated), ("taken as known", known):
        low, high = dsirl.fit(dsirl.Model(mdp, make_agent, params), data).intervals()["w"]
        coverage[name] = (low <= truth) & (truth <= high)
    return coverage


def run_random_mdp(seed):
    """A `Soft` agent with two weights on a random MDP of 8 states: 100 episodes of 20 steps."""
    mdp, features = dsirl.envs.random_mdp(8, 2), np.random.default_rng(0).normal(size=(8, 2))
    truth = np.array([1.0, -0.5])

    def make_agent(params):
        return dsirl.agents.Soft(features @ params["w"], 0.9)

    data = dsirl.simulate(mdp, make_agent({"w": truth}), episodes=100, max_steps=20, seed=seed)
    return check_estimated_transitions(data, make_agent, truth)


def run_gamble(seed):
    """1,000 choices between a sure 5 and a prize of 9, whose probability of 0.6 is estimated."""
    transitions, terminal, truth = np.zeros((4, 2, 4)), np.arange(4) > 0, np.array([9.0])
    transitions[0] = [[0, 1, 0, 0], [0, 0, 0.6, 0.4]]

    def make_agent(params):
        return dsirl.agents.Soft(dsirl.OnArrival(5 * np.eye(4)[1] + params["w"] * np.eye(4)[2]), 0.9)

    mdp = dsirl.MDP(transitions, terminal=terminal)
    data = dsirl.simulate(mdp, make_agent({"w": truth}), episodes=1000, seed=seed)
    return check_estimated_transitions(data, make_agent, truth, terminal)


def run_clustered_subjects(seed):
    """40 subjects of 100 choices, whose log-odds have standard deviation 1.5: estimate ± 1.96 errors."""
    nodes, weights = roots_hermitenorm(60)
    truth = logit(np.average(expit(0.5 + 1.5 * nodes), weights=weights))
    rng, subjects = np.random.default_rng(seed), np.arange(40).repeat(100)
    actions = rng.random(len(subjects)) < expit(rng.normal(0.5, 1.5, 40))[subjects]
    model = dsirl.Heuristic(lambda params: jnp.array([0, 1]) * params["w"], {"w": dsirl.Param(-9, 9)})
    fit = dsirl.fit(model, dsirl.Demonstrations.from_arrays(0 * subjects, actions, subjects=subjects))
    errors = {"default": fit.standard_errors(), "opg": fit.standard_errors("opg")}
    return {name: abs(fit.params["w"] - truth) <= 1.96 * error["w"] for name, error in errors.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=200)
    options = parser.parse_args()
    describe_machine()
    for run_case in run_clustered_subjects, run_gamble, run_random_mdp:
        results = [run_case(seed) for seed in range(options.sets)]
        print(run_case.__doc__)
        for name in results[0]:
            print(f"  {name}: {np.mean([result[name] for result in results], axis=0)}", flush=True)


if __name__ == "__main__":
    main()
