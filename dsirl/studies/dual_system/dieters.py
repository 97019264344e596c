"""The paper's inverse problem: two kinds of dieter, and three models of them."""

import numpy as np

import dsirl

GRID = dsirl.envs.DonutGrid(temperature=0.01)
DIETERS = {"naive": GRID.naive(), "sophisticated": GRID.sophisticated()}
EPISODES_A_START = 50

REWARD = dsirl.Param(-2, 2)
MODELS = {
    "rational": dsirl.Model(GRID.mdp, GRID.rational, {"donut": REWARD, "kale": REWARD}),
    "naive": dsirl.Model(GRID.mdp, GRID.naive, dict.fromkeys(GRID.truth, REWARD)),
    "sophisticated": dsirl.Model(GRID.mdp, GRID.sophisticated, dict.fromkeys(GRID.truth, REWARD)),
}


def watch(dieter: str, seed: int) -> dsirl.Demonstrations:
    starts = np.repeat(np.flatnonzero(~GRID.mdp.terminal), EPISODES_A_START)
    return dsirl.simulate(GRID.mdp, DIETERS[dieter], starts=starts, seed=seed)
