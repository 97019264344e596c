"""Ready-made problems, and those of other libraries."""

from dsirl.envs.bus import BusEngine
from dsirl.envs.delay import DelayedChoice
from dsirl.envs.donut import DonutGrid
from dsirl.envs.estimated import from_choices
from dsirl.envs.grid import Gridworld
from dsirl.envs.importers import from_gymnasium, from_mdptoolbox, from_quantecon
from dsirl.envs.key_door import KeyDoor
from dsirl.envs.merging import MergingCar
from dsirl.envs.random import random_mdp

__all__ = [
    "BusEngine",
    "DelayedChoice",
    "DonutGrid",
    "Gridworld",
    "KeyDoor",
    "MergingCar",
    "from_choices",
    "from_gymnasium",
    "from_mdptoolbox",
    "from_quantecon",
    "random_mdp",
]
