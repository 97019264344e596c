"""Problems held as dense or sparse arrays, in the layouts of QuantEcon and pymdptoolbox."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import ArrayLike, Float, Int
from scipy import sparse

from dsirl.arrays import first_index
from dsirl.mdp import MDP, OnTransition

Sparse: TypeAlias = sparse.sparray | sparse.spmatrix


def from_quantecon(
    R: Any,
    Q: Float[ArrayLike, "*pairs states"] | Sparse | None = None,
    *,
    s_indices: Int[ArrayLike, "pairs"] | None = None,
    a_indices: Int[ArrayLike, "pairs"] | None = None,
) -> tuple[MDP, Float[np.ndarray, "states actions"]]:
    """The MDP and reward of a QuantEcon `DiscreteDP`, or of its arrays. Its `beta` is the agent's discount.

    An action that pays -inf or is not listed is not allowed, and its reward becomes 0.

    Args:
        R: A `DiscreteDP`, alone. Or the rewards: (states, actions), or one for each listed pair.
        Q: The transitions: (states, actions, states), or a dense or sparse row for each listed pair.
        s_indices: The state of each listed pair, in any order.
        a_indices: The action of each listed pair.
    """
    is_model = hasattr(R, "Q")
    if is_model and Q is None and s_indices is None and a_indices is None:
        return from_quantecon(R.R, R.Q, s_indices=R.s_indices, a_indices=R.a_indices)
    if is_model or Q is None:
        raise ValueError("Pass either a DiscreteDP alone, or its arrays R and Q.")
    reward, probs = _dense(_as_numbers("R", R)), _as_numbers("Q", Q)
    if reward.ndim == 1 and probs.ndim == 2 and len(reward) == probs.shape[0] > 0:
        reward, probs = _spread_pairs(reward, probs, s_indices, a_indices)
    elif reward.ndim != 2 or probs.shape != (*reward.shape, len(reward)):
        raise ValueError(
            f"R has shape {reward.shape} and Q has shape {probs.shape}. Pass (states, actions) and "
            "(states, actions, states), or (pairs,) and (pairs, states) with s_indices and a_indices."
        )
    elif s_indices is not None or a_indices is not None:
        raise ValueError("R and Q already cover every state and action; leave out s_indices and a_indices.")
    return _forbid_infeasible("R", probs, reward)


def from_mdptoolbox(
    transitions: Float[ArrayLike, "actions states states"] | Sequence[Any],
    reward: Float[ArrayLike, "*axes"] | Sparse | Sequence[Any],
) -> tuple[MDP, Float[np.ndarray, "states *axes"] | OnTransition]:
    """The MDP and reward of a problem in pymdptoolbox's layout, in which the action comes first.

    Args:
        transitions: A dense or sparse (states, states) matrix for each action.
        reward: (states,); or (states, actions), where -inf forbids the action; or a matrix for each action,
            as `transitions` is. Sparse matrices give an `OnTransition`.
    """
    probs = _by_state("transitions", transitions)
    states, actions = _sizes(probs)
    if not _holds_matrices(reward):
        table = _dense(_as_numbers("reward", reward))
        if table.shape == (states, actions):
            return _forbid_infeasible("reward", probs, table)
        if table.shape != (states,):
            raise ValueError(
                f"reward has shape {table.shape}. Pass {(states,)}, {(states, actions)} or "
                f"{(actions, states, states)}, as there are {states} states and {actions} actions."
            )
        return MDP(probs), _checked_finite("reward", table)

    amounts = _by_state("reward", reward)
    if (sizes := _sizes(amounts)) != (states, actions):
        raise ValueError(
            f"reward holds {sizes[1]} matrices for {sizes[0]} states. "
            f"Pass {actions} for {states} states, as in transitions."
        )
    mdp = MDP(probs)
    if not sparse.issparse(amounts):
        return mdp, _checked_finite("reward", amounts)
    state, action, following = edges = mdp.edges()
    paid = amounts[state * actions + action, following]
    return mdp, OnTransition(*edges, _checked_finite("reward", paid, edges))


def _spread_pairs(
    reward: Float[np.ndarray, "pairs"], probs: Any, s_indices: Any, a_indices: Any
) -> tuple[Float[np.ndarray, "states actions"], sparse.csr_array]:
    """A reward and a row of probabilities for every state and action: -inf and empty where not listed."""
    pairs, states = probs.shape
    state, action = _as_indices("s_indices", s_indices, pairs), _as_indices("a_indices", a_indices, pairs)
    if state.max() >= states:
        raise ValueError(
            f"s_indices[{state.argmax()}] is {state.max()}, but Q has {states} columns. "
            f"Number the states from 0 to {states - 1}."
        )
    table = np.full((states, action.max() + 1), -np.inf)
    rows = np.ravel_multi_index((state, action), table.shape)
    if (repeated := np.bincount(rows)[rows] > 1).any():
        (pair,) = first_index(repeated)
        raise ValueError(f"State {state[pair]}, action {action[pair]} is listed twice. List each pair once.")
    table[state, action] = reward
    return table, _place_rows(probs, rows, table.size)


def _as_indices(name: str, indices: Any, pairs: int) -> Int[np.ndarray, "pairs"]:
    array = np.asarray(indices)
    if array.shape != (pairs,) or array.dtype.kind not in "iu":
        found = "missing" if indices is None else f"{array.dtype} of shape {array.shape}"
        raise ValueError(f"{name} is {found}. Pass an integer for each of the {pairs} rows of Q.")
    if array.min() < 0:
        raise ValueError(f"{name}[{array.argmin()}] is {array.min()}. Number states and actions from 0.")
    return array.astype(int)


def _by_state(name: str, per_action: Any) -> Float[np.ndarray, "states actions states"] | sparse.csr_array:
    """One matrix for each action, rearranged as `MDP` takes them. They stay sparse if any is."""
    if not _holds_matrices(per_action):
        raise ValueError(
            f"{name} must hold a (states, states) matrix for each action. Pass an array of shape "
            "(actions, states, states), or a list of dense or sparse matrices."
        )
    matrices = [_as_numbers(f"{name}[{action}]", matrix) for action, matrix in enumerate(per_action)]
    states, actions = matrices[0].shape[-1], len(matrices)
    for action, matrix in enumerate(matrices):
        if matrix.shape != (states, states):
            raise ValueError(
                f"{name}[{action}] has shape {matrix.shape}, not {(states, states)}. Pass a square matrix "
                "for each action; from (states, actions, states), use transpose(1, 0, 2)."
            )
    if not any(map(sparse.issparse, matrices)):
        return np.stack(matrices, axis=1)
    rows = np.arange(states * actions).reshape(states, actions).T.ravel()
    return _place_rows(sparse.vstack([sparse.coo_array(matrix) for matrix in matrices]), rows, len(rows))


def _sizes(by_state: Any) -> tuple[int, int]:
    """The numbers of states and of actions."""
    states = by_state.shape[-1]
    return states, math.prod(by_state.shape) // states**2


def _holds_matrices(nest: Any) -> bool:
    """Whether there are three axes, judged by the first items since sparse ones make no array."""
    first = nest
    for depth in range(3):
        if sparse.issparse(first):
            return depth == 1
        if not np.iterable(first):
            return False
        # The rows of an np.matrix are matrices again.
        first = next(iter(np.asarray(first) if isinstance(first, np.matrix) else first), None)
    return True


def _place_rows(matrix: Any, rows: Int[np.ndarray, "rows"], height: int) -> sparse.csr_array:
    entries = sparse.coo_array(matrix)
    return sparse.csr_array((entries.data, (rows[entries.row], entries.col)), (height, entries.shape[1]))


def _forbid_infeasible(
    name: str, probs: Any, reward: Float[np.ndarray, "states actions"]
) -> tuple[MDP, Float[np.ndarray, "states actions"]]:
    allowed = reward != -np.inf
    if (stuck := ~allowed.any(axis=1)).any():
        raise ValueError(
            f"State {first_index(stuck)[0]} has no feasible action. Give one a finite reward in {name}."
        )
    finite = _checked_finite(name, np.where(allowed, reward, 0))
    return MDP(probs, allowed=None if allowed.all() else allowed), finite


def _checked_finite(name: str, amounts: np.ndarray, edges: tuple[np.ndarray, ...] = ()) -> np.ndarray:
    """The amounts, which are laid out by state, action and next state, or else listed for the edges."""
    if (wrong := ~np.isfinite(amounts)).any():
        index = first_index(wrong)
        numbers = [column[index] for column in edges] or index
        roles = zip(("state", "action", "next state"), numbers, strict=False)
        place = ", ".join(f"{role} {number}" for role, number in roles)
        raise ValueError(f"{name} is {amounts[index]} for {place}. Use a finite number.")
    return amounts


def _as_numbers(name: str, numbers: Any) -> Any:
    try:
        return numbers.astype(float) if sparse.issparse(numbers) else np.array(numbers, float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} is not an array of numbers. Pass one, with rows of equal length."
        ) from error


def _dense(array: Any) -> np.ndarray:
    return array.toarray() if sparse.issparse(array) else array
