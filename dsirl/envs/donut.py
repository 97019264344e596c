"""The dieter's walk past a donut (Peysakhovich, 2019). The paper gives no layout; this one is ours."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from dsirl.agents import Naive, Rational, Sophisticated
from dsirl.envs.grid import Gridworld
from dsirl.mdp import OnArrival

LAYOUT = """
    K.........
    ..........
    ..........
    ..........
    D.........
    ..........
    ..........
    ..........
    ..........
    ..........
"""

# What the donut and the kale are worth to system 1 and to system 2.
SNACKS = MappingProxyType({"d1": 1.0, "k1": 0.0, "d2": -1.0, "k2": 1.0})


class DonutGrid(Gridworld):
    """A 10 by 10 grid on which the donut lies between the dieter and the kale. Either ends the episode.

    `naive`, `sophisticated` and `rational` build agents from a mapping of rewards, so each can be a
    model's `make_agent`.

    Args:
        temperature: The noise in those agents' choices.
    """

    discount1, discount2, psi = 0.6, 0.99, 5.0
    kale, donut, start = 0, 40, 90
    truth = SNACKS

    def __init__(self, *, temperature: float = 0.0) -> None:
        super().__init__(LAYOUT, terminal="DK")
        self.temperature = temperature

    def snacks(self, donut: Any, kale: Any) -> OnArrival:
        """The reward that pays these amounts on reaching each snack."""
        return OnArrival(self.reward({"D": donut, "K": kale}))

    def naive(self, params: Mapping[str, Any] = SNACKS) -> Naive:
        """From the rewards d1, k1, d2 and k2."""
        return Naive(**self._two_systems(params))

    def sophisticated(self, params: Mapping[str, Any] = SNACKS) -> Sophisticated:
        """From the rewards d1, k1, d2 and k2."""
        return Sophisticated(**self._two_systems(params))

    def rational(self, params: Mapping[str, Any]) -> Rational:
        """From the rewards donut and kale, with system 2's discount."""
        reward = self.snacks(params["donut"], params["kale"])
        return Rational(reward, self.discount2, temperature=self.temperature)

    def _two_systems(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "reward1": self.snacks(params["d1"], params["k1"]),
            "reward2": self.snacks(params["d2"], params["k2"]),
            "discount1": self.discount1,
            "discount2": self.discount2,
            "psi": self.psi,
            "temperature": self.temperature,
        }
