"""Validation of what users pass to `MDP`.

Known numbers that are wrong raise a ValueError. Traced ones cannot be looked at, so a wrong row of
them becomes NaN, which `plan` reports as invalid input.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from dsirl.arrays import as_array, first_index, is_traced

# Admits the rounding of a long float32 row, but not three times 0.3333.
ROW_TOLERANCE = 2e-5


def as_probabilities(name: str, numbers: Any) -> Any:
    """The numbers as a float array, dense or sparse; float32 stays float32."""
    try:
        array = numbers if sparse.issparse(numbers) else as_array(numbers)
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal length; pad them with zeros.") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be one array of real numbers, but it holds {array.dtype} values.")
    return array if array.dtype == np.float32 else array.astype(float)


def as_mask(name: str, mask: Any, shape: tuple[int, ...], axes: str) -> Any:
    """The mask as a boolean array of the given shape."""
    mask = as_array(mask)
    if mask.shape != shape or not (is_traced(mask) or np.isin(mask, (0, 1)).all()):
        raise ValueError(
            f"{name} must be a boolean array of shape {axes} = {shape}, but it is {mask.dtype} of shape "
            f"{mask.shape}. To mark some indices, start from np.zeros({shape}, bool) and set those."
        )
    return mask.astype(bool)


def check_dense_shape(shape: tuple[int, ...]) -> None:
    if len(shape) == 3 and shape[0] == shape[2] and 0 not in shape:
        return
    mend = "Pass (states, actions, states), or a SciPy sparse matrix of shape (states * actions, states)."
    if len(shape) == 3 and shape[1] == shape[2] and 0 not in shape:
        mend = "That looks like (actions, states, states): pass transitions.transpose(1, 0, 2)."
    raise ValueError(f"transitions has shape {shape}, not (states, actions, states). {mend}")


def check_sparse_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or 0 in shape or shape[0] % shape[1]:
        raise ValueError(
            f"Sparse transitions has shape {shape}. Pass (states * actions, states), "
            "with the row state * actions + action for each pair."
        )


def check_some_action(allowed: Bool[np.ndarray, "states actions"]) -> None:
    if (stuck := ~allowed.any(axis=1)).any():
        raise ValueError(
            f"State {first_index(stuck)[0]} has no allowed action. Allow one, or mark the state as terminal."
        )


def check_next_states(next_states: Int[np.ndarray, "states actions successors"], possible: Any) -> None:
    states = len(next_states)
    if (outside := possible & ((next_states < 0) | (next_states >= states))).any():
        place = first_index(outside)
        raise ValueError(
            f"next_states sends state {place[0]}, action {place[1]} to state {next_states[place]}, "
            f"which is out of range. Number the states from 0 to {states - 1}."
        )


def normalise_dense(probs: Float[Any, "states actions outcomes"], used: Any) -> Any:
    """Check the used rows and scale away their rounding; zero the others."""
    if is_traced(probs, used):
        probs = jnp.where(used[..., None], probs, 0)
        sums = probs.sum(axis=-1, keepdims=True)
        valid = (abs(sums - 1) <= ROW_TOLERANCE) & (probs >= 0).all(axis=-1, keepdims=True)
        return jnp.where(used[..., None] & ~valid, jnp.nan, probs / jnp.where(valid, sums, 1))
    probs = np.where(used[..., None], probs, 0)
    _check_entries(probs.ravel(), lambda entry: divmod(entry // probs.shape[2], probs.shape[1]))
    probs /= _checked_sums(probs.sum(axis=-1, dtype=float), used)[..., None]
    return probs


def normalise_sparse(matrix: Any, used: Bool[np.ndarray, "states actions"]) -> sparse.csr_array:
    """As `normalise_dense`, for a matrix with the row `state * actions + action`."""
    matrix = sparse.csr_array(matrix, copy=True)
    matrix.sum_duplicates()
    row = np.repeat(np.arange(used.size), np.diff(matrix.indptr))
    matrix.data[~used.ravel()[row]] = 0
    _check_entries(matrix.data, lambda entry: divmod(row[entry], used.shape[1]))
    sums = np.bincount(row, matrix.data, used.size).reshape(used.shape)
    matrix.data /= _checked_sums(sums, used).ravel()[row]
    matrix.eliminate_zeros()
    return matrix


def _check_entries(probs: Float[np.ndarray, "entries"], locate: Callable[[int], tuple]) -> None:
    if (wrong := ~np.isfinite(probs) | (probs < 0)).any():
        (entry,) = first_index(wrong)
        state, action = locate(entry)
        kind = "NaN" if np.isnan(probs[entry]) else "negative" if probs[entry] < 0 else "infinite"
        raise ValueError(
            f"A transition probability of state {state}, action {action} is {kind} ({probs[entry]:g}). "
            "Use numbers from 0 to 1, or forbid that action with `allowed`."
        )


def _checked_sums(sums: Float[np.ndarray, "states actions"], used: Any) -> np.ndarray:
    if (wrong := used & (abs(sums - 1) > ROW_TOLERANCE)).any():
        state, action = first_index(wrong)
        raise ValueError(
            f"The transition probabilities of state {state}, action {action} sum to "
            f"{sums[state, action]:.6g}, not 1 (rows like this: {wrong.sum()}). Divide each row by its sum; "
            "if nothing follows, mark the state as `terminal` or forbid the action with `allowed`."
        )
    return np.where(used, sums, 1)


def as_initial(initial: Any, terminal: Any) -> Any:
    """The distribution of first states: by default, uniform over those that are not terminal."""
    if initial is None:
        open_states = (~terminal | terminal.all()).astype(float)
        return open_states / open_states.sum()
    initial = as_probabilities("initial", initial)
    if initial.shape != terminal.shape:
        raise ValueError(
            f"initial has shape {initial.shape}; pass one probability a state, {terminal.shape}."
        )
    if not is_traced(initial):
        if (wrong := ~(initial >= 0)).any():
            (state,) = first_index(wrong)
            raise ValueError(f"initial[{state}] is {initial[state]:g}; use probabilities from 0 to 1.")
        if abs(initial.sum() - 1) > ROW_TOLERANCE:
            raise ValueError(f"initial sums to {initial.sum():.6g}, not 1; divide it by its sum.")
    return initial
