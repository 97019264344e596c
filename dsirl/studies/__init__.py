"""The experiments of the sources. They use only dsirl's public names, and so serve as examples too.

Each module's `run(quick, seed)` gives its `Findings`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dsirl.studies.findings import Findings

__all__ = ["STUDIES", "reproduce"]

# Each study's package, and what it shows.
STUDIES = {
    "policies": ("dual_system", "Peysakhovich's Figure 1: policies, values and control costs"),
    "inversion": ("dual_system", "his Figure 2: three models fitted to two kinds of dieter"),
    "snack": ("dual_system", "a donut today, but kale tomorrow"),
    "stop-go": ("dual_system", "why a naive agent pays to stop early"),
    "harm": ("dual_system", "what an assistant does that trusts each fit"),
    "cycling": ("dual_system", "how often Algorithm 1 cycles, and how far it falls from the optimum"),
    "biases": ("irrationality", "Chan, Critch and Dragan's Figure 3: what each bias reveals"),
    "misspecified": ("irrationality", "their Figure 6a: the right model against Boltzmann"),
    "near-reward": ("irrationality", "their Figure 6b: a myopic walker, taken for a Boltzmann one"),
    "wrong-parameter": ("irrationality", "their Figure 7: the right bias with the wrong parameter"),
    "wrong-myopia": ("irrationality", "their Figure 8: the wrong kind of myopia"),
    "merging": ("irrationality", "the merging car's paths, for several horizons"),
}


def reproduce(name: str, *, quick: bool = False, seed: int = 0) -> "Findings":
    """Run one of the `STUDIES`, for its `table` and its `figure`. A `quick` one is smaller, and noisier."""
    import jax

    if name not in STUDIES:
        raise ValueError(f"There is no study {name!r}; choose from {list(STUDIES)}.")
    if not isinstance(seed, int) or seed < 0:
        raise ValueError(f"seed is {seed!r}; pass a whole number, 0 or more.")
    study = importlib.import_module(f"{__name__}.{STUDIES[name][0]}.{name.replace('-', '_')}")
    with jax.enable_x64(True):
        return study.run(quick, seed)
