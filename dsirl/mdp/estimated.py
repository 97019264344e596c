"""`EstimatedMDP`: an MDP whose transition probabilities are sample frequencies."""

import zlib
from typing import Self

import numpy as np
from jaxtyping import Array, Float

from dsirl.arrays import own_stream
from dsirl.mdp.process import MDP

Weights = Float[Array | np.ndarray, "*transitions"]


class EstimatedMDP(MDP):
    """Plans as any MDP does. A fit adds the sampling error of its probabilities to every interval.

    Attributes:
        concentrations: The parameters of the Dirichlet distribution that stands for that error, about equal
            to the counts. They broadcast to `transitions.probs`; rows that share a sample share an entry.
    """

    concentrations: Weights

    __repr__ = MDP.__repr__

    @classmethod
    def from_mdp(cls, mdp: MDP, concentrations: Weights) -> Self:
        return cls._assemble(**vars(mdp), concentrations=concentrations)

    def draw_weights(self, seed: int, draw: int) -> Weights:
        """Return the argument of `reweight` for one draw. Equal estimates get equal weights."""
        shape = np.where(self.concentrations > 0, self.concentrations, 1.0)
        rng = own_stream(seed, f"transitions {zlib.crc32(shape.tobytes())}", draw)
        return rng.gamma(shape) / shape

    def reweight(self, weights: Weights) -> Self:
        """Return the MDP whose probabilities are proportional to these times `weights`."""
        return self.replace(transitions=self.transitions.normalize(self.transitions.probs * weights))
