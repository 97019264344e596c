"""Random MDPs, for tests and simulation studies."""

import numpy as np

from dsirl.arrays import check_count
from dsirl.mdp import MDP


def random_mdp(states: int, actions: int, *, successors: int = 2, terminals: int = 0, seed: int = 0) -> MDP:
    """An MDP in which each action leads to distinct, uniformly drawn states, with uniformly drawn odds.

    Args:
        states: The number of states.
        actions: The number of actions.
        successors: The number of states that may follow each state and action, or all if there are fewer.
        terminals: How many of the last states are terminal.
        seed: The same seed gives the same MDP.
    """
    shape = (check_count("states", states), check_count("actions", actions))
    successors = min(check_count("successors", successors), states)
    if check_count("terminals", terminals, least=0) >= states:
        raise ValueError(f"terminals is {terminals}; leave at least one of the {states} states open.")
    random = np.random.default_rng(check_count("seed", seed, least=0))
    terminal = np.arange(states) >= states - terminals
    chances = random.dirichlet(np.ones(successors), shape)
    if successors == states:
        return MDP(chances, terminal=terminal)

    # Floyd's sampling without replacement, for all rows at once.
    following = np.empty((*shape, successors), int)
    for drawn, top in enumerate(range(states - successors, states)):
        candidate = random.integers(top + 1, size=shape)
        taken = (following[..., :drawn] == candidate[..., None]).any(axis=-1)
        following[..., drawn] = np.where(taken, top, candidate)
    return MDP.from_successors(following, chances, terminal=terminal)
