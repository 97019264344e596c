"""The merging car of Chan, Critch and Dragan (2021). They give the speeds and features; the rest is ours."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from dsirl.mdp import MDP, OnArrival

# Positions along the road are measured from the rear car, so that the other two stand still.
POSITIONS = np.linspace(-0.75, 1.25, 81)
LANES = np.linspace(-1 / 3, 4 / 3, 11)  # in lane widths: 0 is the left lane's median, and 1 the right's
SPEEDS = np.linspace(0.4, 1.6, 13)
# Each action's change of (lane, speed), in cells.
CONTROLS = {"hold": (0, 0), "faster": (0, 1), "slower": (0, -1), "left": (-1, 0), "right": (1, 0)}

DRIVER = MappingProxyType({"speed": 10.0, "left": 0.0, "right": 1.0, "median": 1.0, "collision": 10.0})


class MergingCar:
    """A driver in the left lane wants the right one at speed 1.2, where two cars go at 0.8.

    A state is a position, a place across the lanes and a speed: 11,583 in all. A step lasts a quarter of a
    unit of time. The actions are hold, faster, slower, left and right.

    Args:
        slip: The chance that an action does nothing but hold.

    Attributes:
        position, lane, speed: Each state's.
        features: By name, each state's penalties: the square of the "speed" less 1.2; of the distance to the
            "left" lane's median, to the "right" one's and to the nearer "median"; and a smooth "collision".
        mdp: The dynamics. Episodes start in the left lane, behind the cars, at a speed from 0.8 to 1.2.
    """

    wanted_speed, others_speed, step = 1.2, 0.8, 0.25
    others = (0.0, 0.4)  # the positions of the other cars
    reach = (0.15, 0.5)  # how far along and across the road a collision fades by 1/e
    truth = DRIVER

    def __init__(self, *, slip: float = 0.1) -> None:
        if not 0 <= slip <= 1:
            raise ValueError(f"slip is {slip}; pass a probability from 0 to 1.")
        shape = len(POSITIONS), len(LANES), len(SPEEDS)
        along, across, pace = np.indices(shape).reshape(3, -1)
        self.position, self.lane, self.speed = POSITIONS[along], LANES[across], SPEEDS[pace]
        self.features = self._features()

        gain = np.rint((self.speed - self.others_speed) * self.step / np.diff(POSITIONS)[0]).astype(int)
        moves = np.transpose(
            [
                np.ravel_multi_index((along + gain, across + turn, pace + push), shape, mode="clip")
                for turn, push in CONTROLS.values()
            ]
        )
        following = np.stack(np.broadcast_arrays(moves, moves[:, :1]), axis=2)
        starts = (abs(self.position + 0.5) < 0.21) & (abs(self.lane) < 0.01) & (abs(self.speed - 1) < 0.21)
        self.mdp = MDP.from_successors(
            following, np.broadcast_to([1 - slip, slip], following.shape), initial=starts / starts.sum()
        )

    def _features(self) -> dict[str, np.ndarray]:
        left, right = self.lane**2, (self.lane - 1) ** 2
        gaps = [((self.position - car) / self.reach[0]) ** 2 for car in self.others]
        return {
            "speed": (self.speed - self.wanted_speed) ** 2,
            "left": left,
            "right": right,
            "median": np.minimum(left, right),
            "collision": np.exp(-(gaps + right / self.reach[1] ** 2)).sum(axis=0),
        }

    def state(self, position: float, lane: float, speed: float) -> int:
        """The number of the nearest state."""
        return int((abs(self.position - position) + abs(self.lane - lane) + abs(self.speed - speed)).argmin())

    def reward(self, weights: Mapping[str, Any] = DRIVER) -> OnArrival:
        """Minus the weighted sum of the features. The weights may be traced, and one left out is 0."""
        if unknown := weights.keys() - self.features.keys():
            raise ValueError(f"There is no feature {min(unknown)!r}; choose from {list(self.features)}.")
        return OnArrival(sum((-it * self.features[name] for name, it in weights.items()), 0 * self.speed))
