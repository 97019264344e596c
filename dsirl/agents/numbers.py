"""The numbers of agents and biases: the ranges that they may take, and the checks of those."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from dsirl.arrays import PyTree, as_real, first_index, is_traced
from dsirl.mdp import MDP, Reward
from dsirl.mdp.rewards import as_reward, check_reward_shape, numbers_of


class Range(NamedTuple):
    """The values that a field may take."""

    contains: Callable[[Any], Any]
    mend: str
    single: bool = True  # one number, rather than an array


REWARD = Range(
    lambda x: abs(x) < np.inf, "Rewards must be finite; to rule an action out, use `allowed`.", False
)
ARRAY = Range(lambda x: abs(x) < np.inf, "Use finite numbers.", False)
FINITE = Range(lambda x: abs(x) < np.inf, "Use a finite number.")
DISCOUNT = Range(lambda x: (x >= 0) & (x <= 1), "Use a discount from 0 to 1, and 1 only where episodes end.")
NON_NEGATIVE = Range(lambda x: (x >= 0) & (x < np.inf), "Use a finite number that is 0 or more.")
SHARE = Range(lambda x: (x >= 0) & (x <= 1), "Use a number from 0 to 1.")
POSITIVE_SHARE = Range(lambda x: (x > 0) & (x <= 1), "Use a number above 0 and at most 1.")


def within(allowed: Range, **options: Any) -> Any:
    """Declare a field's range. The options are those of `dataclasses.field`."""
    return dataclasses.field(metadata={"range": allowed}, **options)


class Numbers(PyTree):
    """Fields that may be traced or batched. One that is declared without `within` is any finite array."""

    def __post_init__(self) -> None:
        for name, value, allowed in self._own_numbers():
            vars(self)[name] = as_reward(name, value) if allowed is REWARD else as_real(value)

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        changed.__post_init__()
        return changed

    def _own_numbers(self) -> Iterator[tuple[str, Any, Range]]:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value, allowed = getattr(self, field.name), field.metadata.get("range", ARRAY)
            left_out = value is None and field.default is None
            if not (allowed is None or left_out or field.metadata.get("static")):
                yield field.name, value, allowed

    def numbers(self) -> Iterator[tuple[str, Any, Range]]:
        """The name, the value and the range of every number, those of any parts included."""
        return self._own_numbers()

    def map_rewards(self, function: Callable[[Reward], Reward]) -> Self:
        rewards = {name: value for name, value, allowed in self._own_numbers() if allowed is REWARD}
        return self.replace(**{name: function(reward) for name, reward in rewards.items()})

    def check_shapes(self, mdp: MDP) -> None:
        """Raise a ValueError unless the fields are real numbers of shapes that suit the MDP."""
        for name, value, allowed in self.numbers():
            numbers = numbers_of(value)
            if np.dtype(getattr(numbers, "dtype", float)).kind in "OSUc":
                raise ValueError(f"{name} holds {numbers.dtype} values; pass real numbers.")
            if allowed is REWARD:
                check_reward_shape(name, value, mdp)
            elif allowed.single and np.shape(numbers) != ():
                raise ValueError(
                    f"{name} has shape {np.shape(numbers)}. Pass one number; "
                    "for many at once, use solve_batch or jax.vmap."
                )

    def check_ranges(self, mdp: MDP) -> None:
        """Raise a ValueError at the first known number that is out of range."""
        for name, value, allowed in self.numbers():
            numbers = numbers_of(value)
            if not is_traced(numbers) and (wrong := ~allowed.contains(np.asarray(numbers))).any():
                place = first_index(wrong)
                found = np.asarray(numbers)[place]
                raise ValueError(
                    f"{name}{list(place) or ''} is {'NaN' if np.isnan(found) else found}. {allowed.mend}"
                )

    def is_valid(self, mdp: MDP) -> Bool[Array, ""]:
        """`check_ranges` for traced numbers."""
        fine = [allowed.contains(numbers_of(value)).all() for _, value, allowed in self.numbers()]
        return jnp.stack(fine).all()
