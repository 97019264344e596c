"""States and actions as a network takes them: numbers to embed, or standardised features."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Real

from dsirl.arrays import PyTree
from dsirl.data.columns import fill_masked

MAX_COUNT = 2**20  # of states or actions to embed


class Segments(PyTree):
    states: Real[Array, "*segments_steps_and_features"]
    actions: Real[Array, "*segments_steps_and_features"]
    mask: Bool[Array, "*segments steps"]
    counts: tuple[int, int] = dataclasses.field(metadata={"static": True})  # of each; 0 for features


class Code(NamedTuple):
    """Of the states, or of the actions."""

    role: str
    size: int  # how many there are to embed; 0 if they are features
    mean: Float[np.ndarray, "features"]
    scale: Float[np.ndarray, "features"]

    @classmethod
    def of(cls, role: str, steps: Real[np.ndarray, "steps *features"], size: int | None) -> Self:
        if steps.ndim == 1:
            if (size := size or int(steps.max()) + 1) > MAX_COUNT:
                raise ValueError(
                    f"There are {size:,} {role}s; the limit is {MAX_COUNT:,}. Give them as features."
                )
            return cls(role, size, np.zeros(0), np.zeros(0))
        scale = steps.std(axis=0, dtype=float)
        return cls(role, 0, steps.mean(axis=0, dtype=float), np.where(np.ptp(steps, axis=0) > 0, scale, 1))

    def __call__(self, steps: Any, axes: int) -> np.ndarray:
        """For an array with so many axes before any features."""
        steps = np.asarray(fill_masked(steps))
        if not self.size and steps.shape[axes:] == self.mean.shape and np.isfinite(steps).all():
            return ((steps - self.mean) / self.scale).astype(np.float32)
        if (
            self.size
            and steps.ndim == axes
            and steps.dtype.kind in "iu"
            and 0 <= steps.min() <= steps.max() < self.size
        ):
            return steps.astype(np.int32)
        wanted = f"whole numbers below {self.size}" if self.size else f"{len(self.mean)} finite features each"
        mend = " To allow for more than the training data had, pass learn_reward the `mdp`." * bool(self.size)
        raise ValueError(f"The network takes {self.role}s that are {wanted}.{mend}")


class Encoder(NamedTuple):
    states: Code
    actions: Code
    steps: int  # of the longest segment in training

    def __call__(self, states: Any, actions: Any, mask: Bool[np.ndarray, "*segments steps"]) -> Segments:
        coded = self.states(states, mask.ndim), self.actions(actions, mask.ndim)
        return Segments(*coded, mask, (self.states.size, self.actions.size))  # type: ignore[arg-type]
