"""The problems that several benchmarks share."""

import jax
import numpy as np

import dsirl


def slippery(side):
    return dsirl.envs.Gridworld(("." * side + "\n") * side, slip=0.2).mdp


def maze(side, seed):
    """A fifth of its cells are walls."""
    cells = np.where(np.random.default_rng(seed).random((side, side)) < 0.2, "#", ".")
    return dsirl.envs.Gridworld("\n".join(map("".join, cells)), slip=0.2).mdp


def stacked(mdps):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *mdps)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def eight_weights():
    """The MDP, the features, the discount and the data of a Soft agent."""
    mdp, features = slippery(32), normal(1024, 4, 8)
    agent = dsirl.agents.Soft(features @ np.linspace(-0.5, 0.5, 8), 0.95)
    return mdp, features, 0.95, dsirl.simulate(mdp, agent, episodes=500, max_steps=40)


def bus_engines():
    """The same for Rust's model, simulated at his estimates and for about as many months as he had."""
    bus = dsirl.envs.BusEngine()
    features = np.stack([bus.agent({"RC": rc, "theta11": 1 - rc}).reward for rc in (1.0, 0.0)], axis=2)
    data = dsirl.simulate(bus.mdp, bus.agent({"RC": 10.075, "theta11": 2.293}), episodes=37, max_steps=116)
    return bus.mdp, features, bus.discount, data
