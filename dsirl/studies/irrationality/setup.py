"""The worlds and the kinds of human. The source's sizes are not known to us, so these are our choices."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

import dsirl
from dsirl import biases
from dsirl.agents import Agent, Boltzmann, Rational


class Kind(NamedTuple):
    """A kind of human, with one parameter."""

    symbol: str
    make: Callable[[Any, float, Any], Agent]  # from the reward, the world's discount and the parameter
    values: tuple[float, ...]
    typical: float  # the human's, where only the observer's varies
    most_rational: float | None


def _biased(bias: type) -> Callable[[Any, float, Any], Agent]:
    return lambda reward, discount, value: Rational(reward, discount, biases=[bias(value)])


KINDS = {
    "Boltzmann": Kind(
        "β",
        lambda reward, discount, beta: Boltzmann(reward, discount, temperature=1 / beta),
        (0.1, 0.3, 1, 3, 10, 30, 100, 1000),
        1,
        1000,
    ),
    "Illusion of control": Kind("n", _biased(biases.IllusionOfControl), (0, 0.25, 0.5, 1, 2, 4, 8, 16), 4, 1),
    "Optimism": Kind("ω", _biased(biases.Optimism), (-10, -3, -1, -0.3, 0, 0.3, 1, 3, 10), -1, 0),
    "Prospect": Kind("c", _biased(biases.Prospect), (0.1, 0.25, 0.5, 1, 2, 4, 10), 2, None),
    "Extremal": Kind("α", _biased(biases.Extremal), (0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.99), 0.6, None),
    "Myopic discount": Kind(
        "γ", lambda reward, _, gamma: Rational(reward, gamma), (0, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99), 0.5, 0.99
    ),
    "Myopic horizon": Kind("h", _biased(biases.Myopic), (1, 2, 3, 5, 10, 30, 100), 3, 100),
    "Hyperbolic": Kind("k", _biased(biases.Hyperbolic), (0.01, 0.03, 0.1, 0.3, 1, 3), 0.3, 0.01),
}
ASSUMED_BETA = 10


@dataclasses.dataclass(frozen=True)
class World:
    """Environments, and the hypotheses about the reward. Each in turn is the truth."""

    mdps: list[dsirl.MDP]
    rewards: Float[np.ndarray, "hypotheses states"]  # paid on arrival
    discount: float
    episodes: int  # for each MDP and truth
    seed: int


def random_world(kind: str, quick: bool, seed: int) -> World:
    """Three of ten states each pay one of four amounts. Hyperbolic cannot bear losses, so it has none."""
    count = 4 if quick else 100
    amounts = (1.0, 2.0, 3.0, 4.0) if kind == "Hyperbolic" else (-2.0, -1.0, 1.0, 2.0)
    rewards = np.pad(list(itertools.product(amounts, repeat=3)), [(0, 0), (0, 7)])
    mdps = [dsirl.envs.random_mdp(10, 2, seed=seed * count + number) for number in range(count)]
    return World(mdps, rewards, 0.99, 8, seed)


def car_world(quick: bool, seed: int) -> World:
    """The weights of the speed, the right lane and collisions are multiples of the usual driver's."""
    car = dsirl.envs.MergingCar()
    unknown = "speed", "right", "collision"
    rewards = [
        car.reward(
            car.truth | {name: it * car.truth[name] for name, it in zip(unknown, factors, strict=True)}
        )
        for factors in itertools.product((0.25, 2) if quick else (0.25, 0.5, 1, 2), repeat=3)
    ]
    return World([car.mdp], np.array([it.reward for it in rewards]), 0.95, 32, seed)
