"""Sophisticated on random MDPs: how often Algorithm 1 cycles, and the gap and time of the plan even so."""

import time

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve
from timing import describe_machine

import dsirl

DISCOUNTS, PSI, ACTIONS = (0.6, 0.95), 5.0, 4


def relative_gap(mdp, rewards, policy):
    """The equilibrium gap over the size of the values, with the policy evaluated by SciPy's sparse LU."""
    matrix, identity = mdp.to_sparse(), sparse.eye_array(mdp.n_states)
    chain = sparse.kron(identity, np.ones((1, ACTIONS))) * policy.ravel() @ matrix

    def q(reward, discount):
        value = spsolve((identity - discount * chain).tocsc(), (policy * reward).sum(axis=1))
        return reward + discount * (matrix @ value).reshape(policy.shape)

    q1, q2 = map(q, rewards, DISCOUNTS)
    value = (policy * (PSI * q1 + q2)).sum(axis=1)
    return ((PSI * q1 + q2).max(axis=1) - value).max() / abs(value).max()


def measure(mdp, seed):
    rewards = np.random.default_rng(seed).normal(size=(2, mdp.n_states, ACTIONS))
    agent = dsirl.agents.Sophisticated(
        reward1=rewards[0], reward2=rewards[1], discount1=DISCOUNTS[0], discount2=DISCOUNTS[1], psi=PSI
    )
    dsirl.solve(mdp, agent)  # compiles
    start = time.perf_counter()
    plan = dsirl.solve(mdp, agent)
    seconds = time.perf_counter() - start
    mixing = (plan.policy.max(axis=1) < 1).sum()
    return mixing, relative_gap(mdp, rewards, plan.policy), seconds


def main():
    describe_machine()
    print(
        f"{'':22}{'MDPs':>6}{'mixed':>7}{'most mixing':>13}"
        f"{'worst gap':>11}{'median (s)':>12}{'worst (s)':>11}"
    )
    groups = {
        f"random, {states:,} states": [
            dsirl.envs.random_mdp(states, ACTIONS, seed=seed) for seed in range(count)
        ]
        for states, count in ((4, 40), (10, 40), (30, 40), (60, 40), (100, 40), (1000, 5))
    }
    groups["32 x 32 grid"] = [dsirl.envs.Gridworld(("." * 32 + "\n") * 32, slip=0.2).mdp] * 3
    for name, mdps in groups.items():
        mixing, gaps, seconds = np.transpose([measure(mdp, seed) for seed, mdp in enumerate(mdps)])
        print(
            f"{name:22}{len(mdps):6}{(mixing > 0).sum():7}{mixing.max():13.0f}{gaps.max():11.1e}"
            f"{np.median(seconds):12.4f}{seconds.max():11.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
