"""Planning against the best of QuantEcon, mdpsolver and mdpax, in float64, to a verified error of 1e-6."""

import time

import jax
import numpy as np
from measure import Race
from peers.planners import absorbing, settings
from problems import maze, normal, slippery, stacked
from scipy import sparse
from scipy.sparse.linalg import spsolve

import dsirl
from dsirl.envs import random_mdp

ERROR = 1e-6
SLACK = 1e-8  # the error of the values that are taken as true
AUDITION = 3  # members


def exact(mdp, reward, discount, guess):
    """The true values, to within SLACK, by sweeps in SciPy from a guess that need not be right."""
    matrix, values = absorbing(mdp), np.asarray(guess).T
    if discount > 0.99:  # sweeps alone would take minutes
        chosen = (matrix @ values).reshape(mdp.n_states, mdp.n_actions, -1).argmax(axis=1)
        rows = chosen.T + mdp.n_actions * np.arange(mdp.n_states)
        systems = (sparse.eye_array(mdp.n_states) - discount * matrix[own] for own in rows)
        values = np.transpose(list(map(spsolve, systems, reward)))
    while True:
        swept = reward.T + discount * (matrix @ values).reshape(mdp.n_states, mdp.n_actions, -1).max(axis=1)
        low, high = (it(swept - values, axis=0) * discount / (1 - discount) for it in (np.min, np.max))
        if (high - low).max() < 2 * SLACK:
            return (swept + (low + high) / 2).T
        values = swept


def one_by_one(setting, groups, discount):
    """A peer's values for each MDP's rewards, and the seconds that it spends on solving alone."""
    values, seconds = [], 0
    for mdp, rewards in groups:
        prepare = setting(mdp, discount, ERROR)
        for reward in rewards:
            solve, start = prepare(reward), time.perf_counter()
            values.append(solve())
            seconds += time.perf_counter() - start
    return np.array(values), seconds


def best_peer(mdp, rewards, discount, truth):
    """The name and the setting of the fastest that is accurate, on a few members."""
    found = {}
    for name, setting in settings(mdp).items():
        try:
            values, seconds = one_by_one(setting, [(mdp, rewards[:1])], discount)
        except ModuleNotFoundError as error:
            print(f"  {name}: left out, as {error.name} is not installed")
            continue
        if seconds < min(3 * min(found, default=np.inf), 1):
            values, seconds = min(
                (one_by_one(setting, [(mdp, rewards)], discount) for _ in range(2)), key=lambda it: it[1]
            )
        error, seconds = abs(values - truth[: len(values)]).max(), seconds / len(values)
        print(f"  {name}: {1000 * seconds:.2f} ms a member, error {error:.0e}")
        if error <= ERROR + SLACK:
            found[seconds] = name, setting
    return found[min(found)]


def against_peers(groups, discount, ours):
    result = Race()
    values = result.first(ours)
    ends = np.cumsum([len(rewards) for _, rewards in groups])[:-1]
    truth = np.concatenate(
        [exact(*it, discount, own) for it, own in zip(groups, np.split(values, ends), strict=True)]
    )
    mdp, rewards = groups[0][0], groups[0][1][:AUDITION]
    one_by_one(settings(mdp)["QuantEcon, modified, k=3"], [(mdp, rewards[:1])], 0.1)  # compiles
    name, setting = best_peer(mdp, rewards, discount, truth[: len(rewards)])

    def theirs():
        found, seconds = one_by_one(setting, groups, discount)
        assert abs(found - truth).max() <= ERROR + SLACK, f"{name} missed the accuracy"
        return seconds

    assert abs(values - truth).max() <= ERROR + SLACK, "dsirl missed the accuracy"
    return result.against(name, theirs, ours)


def population(mdp, members, discount):
    rewards = normal(members, mdp.n_states)

    def make_agent(reward):
        return dsirl.agents.Rational(reward, discount)

    def ours():
        if members == 1:
            return dsirl.solve(mdp, make_agent(rewards[0]), tol=ERROR).value[None]
        return dsirl.solve_batch(mdp, make_agent, rewards, tol=ERROR).value

    return against_peers([(mdp, rewards)], discount, ours)


def mazes(count, side):
    mdps = [maze(side, seed) for seed in range(count)]
    batch = jax.device_put(stacked(mdps))
    rewards = normal(count, side**2) * ~np.asarray(batch.terminal)
    plan = jax.jit(
        jax.vmap(lambda mdp, reward: dsirl.plan(mdp, dsirl.agents.Rational(reward, 0.95), tol=ERROR))
    )
    return against_peers(
        list(zip(mdps, rewards[:, None], strict=True)), 0.95, lambda: np.asarray(plan(batch, rewards).value)
    )


# By name: the target, and the race.
RACES = {
    "256 hypotheses, 32x32 grid": (25, lambda: population(slippery(32), 256, 0.95)),
    "the same at discount 0.99": (10, lambda: population(slippery(32), 256, 0.99)),
    "256 hypotheses, random sparse, 1,024 states": (
        10,
        lambda: population(random_mdp(1024, 4, successors=3), 256, 0.95),
    ),
    "256 hypotheses, dense, 500 states": (
        10,
        lambda: population(random_mdp(500, 4, successors=500), 256, 0.95),
    ),
    "64 hypotheses, 100x100 grid": (6, lambda: population(slippery(100), 64, 0.95)),
    "one hypothesis, 32x32 grid": (2, lambda: population(slippery(32), 1, 0.95)),
    "one hypothesis, 316x316 grid": (2, lambda: population(slippery(316), 1, 0.95)),
    "64 hypotheses, 32x32 grid, discount 0.999": (2, lambda: population(slippery(32), 64, 0.999)),
    "100 hypotheses, 300 states, 20 actions, 25 successors": (
        2,
        lambda: population(random_mdp(300, 20, successors=25), 100, 0.95),
    ),
    "256 different 32x32 mazes": (4, lambda: mazes(256, 32)),
}
