"""The options of a search, as users pass them to `fit`."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, Literal

from dsirl.arrays import check_count

Method = Literal["auto", "evolution", "gradient"]


@dataclasses.dataclass(frozen=True)
class Options:
    method: Method = "auto"
    seed: int = 0
    algorithm: str | Callable[..., Any] = "DifferentialEvolution"
    population: int | None = None
    generations: int = 2000
    optimizer: Any = None
    checkpoint: str | os.PathLike | None = None

    def __post_init__(self) -> None:
        if self.method not in ("auto", "evolution", "gradient"):
            raise ValueError(f'method is {self.method!r}; choose "auto", "evolution" or "gradient".')
        check_count("seed", self.seed, least=0)
        check_count("generations", self.generations)
        if self.population is not None:
            check_count("population", self.population, least=4)
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise ValueError("optimizer must be an optax optimizer, such as optax.adam(0.01).")
        if self.checkpoint is not None and not (self.optimizer is None and isinstance(self.algorithm, str)):
            raise ValueError(
                "A checkpoint cannot tell whether code has changed. Name the algorithm and leave out the "
                "optimizer, or leave out the checkpoint."
            )

    @property
    def has_default_evolution(self) -> bool:
        return self.algorithm == Options.algorithm and self.population is None

    def get_population_size(self, num_params: int) -> int:
        return self.population or (32 if num_params <= 4 else 64)
