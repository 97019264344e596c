"""Dynamics estimated from the moves in the data."""

from typing import Any, Literal

import numpy as np
from jaxtyping import ArrayLike, Bool
from scipy import sparse

from dsirl.arrays import MAX_CELLS, first_index
from dsirl.data import Demonstrations
from dsirl.data.vocabulary import quoted
from dsirl.mdp import MDP
from dsirl.mdp.checks import as_mask
from dsirl.mdp.estimated import EstimatedMDP


def from_choices(
    data: Demonstrations,
    *,
    terminal: Bool[ArrayLike, "states"] | None = None,
    unseen: Literal["forbid", "stay"] | None = None,
) -> MDP:
    """The MDP in which each action leads where it did in the data, as often as it did.

    A fit's intervals and standard errors include the sampling error of these frequencies.

    Args:
        data: Choices with episodes or next states. Their names, or else their largest numbers, tell how many
            states and actions there are.
        terminal: The states that nothing follows.
        unseen: For an action whose outcome in some state was never seen: "forbid" it there, or let it "stay".
            Either changes what a fit finds, so by default such data are refused.
    """
    if unseen not in (None, "forbid", "stay"):
        raise ValueError(f'unseen is {unseen!r}; choose "forbid" or "stay".')
    following = data.following()
    if not (is_known := following >= 0).any():
        raise ValueError(
            "The data show no moves, so transitions cannot be estimated. Name an `episode` or a `next_state` "
            "column. Any `time` must count in steps of 1."
        )
    largest = max(data.states.max(), following.max()) + 1 if terminal is None else np.size(terminal)
    states, actions = (
        len(data.state_names or ()) or largest,
        len(data.action_names or ()) or data.actions.max() + 1,
    )
    check_cells(int(states), int(actions))
    data.check_range("state", states)
    data.refuse(
        following >= states, f"the next state is out of range. Number the states from 0 to {states - 1}."
    )
    ends = as_mask("terminal", np.zeros(states) if terminal is None else terminal, (states,), "(states,)")

    pairs = data.states * actions + data.actions
    visits = np.bincount(pairs[is_known], minlength=states * actions)
    is_unseen = (visits == 0).reshape(states, actions) & ~ends[:, None]
    _check_seen(data, ends, following, is_unseen, unseen)
    staying = np.flatnonzero(is_unseen & (unseen == "stay"))
    rows = np.concatenate([pairs[is_known], staying])
    reached = np.concatenate([following[is_known], staying // actions])
    shares = sparse.csr_array((1 / np.maximum(visits, 1)[rows], (rows, reached)), shape=(len(visits), states))

    order, begins = data.runs()
    starts = np.bincount(data.states[order[begins] if data.has("episode") else order], minlength=states)
    allowed = ~is_unseen if unseen == "forbid" and is_unseen.any() else None
    mdp = MDP(shares, terminal=ends, allowed=allowed, initial=starts / starts.sum())
    # With n - 1 in place of n, a Dirichlet distribution has the multinomial's variance p (1 - p) / n.
    state, action, _ = mdp.transitions.indices()
    sample_sizes = np.maximum(visits.reshape(states, actions)[state, action] - 1, 1)
    return EstimatedMDP.from_mdp(mdp, mdp.transitions.probs * sample_sizes)


def check_cells(states: int, actions: int) -> None:
    if states * actions > MAX_CELLS:
        raise ValueError(
            f"There are {states:,} states and {actions:,} actions, and the limit on their product is "
            f"{MAX_CELLS:,}. Group the states into fewer."
        )


def _check_seen(
    data: Demonstrations, ends: np.ndarray, following: np.ndarray, is_unseen: np.ndarray, unseen: str | None
) -> None:
    def state(mask: Any) -> str:
        return quoted(first_index(mask)[0], data.state_names)

    if (unreached := ends & ~np.isin(np.arange(len(ends)), following)).any():
        raise ValueError(
            f"No row reaches the terminal state {state(unreached)}, so the chance of ending there is "
            "unknown. End each episode with a row that has its last state and no action, or name a "
            "`next_state` column."
        )
    if unseen != "stay" and (stuck := is_unseen.all(axis=1)).any():
        raise ValueError(
            f"The data show no move out of state {state(stuck)} (states like this: {stuck.sum()}). List it "
            'as `terminal` if nothing follows it; or to keep the agent there, set unseen = "stay".'
        )
    if unseen is None and is_unseen.any():
        action = quoted(first_index(is_unseen)[1], data.action_names)
        raise ValueError(
            f"The data do not show where action {action} leads from state {state(is_unseen)} (pairs like "
            f'this: {is_unseen.sum()}). If it cannot be chosen there, set unseen = "forbid"; if it changes '
            'nothing, unseen = "stay". Otherwise give the transitions.'
        )
    data.refuse(
        is_unseen[data.states, data.actions] & (unseen == "forbid"),
        "action {action} is chosen in state {state}, but no row shows where it leads. Add the state after "
        "it.",
    )
