"""`World`: an MDP with the names of its states and actions, and the features that rewards are made of."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from dsirl.arrays import as_array
from dsirl.data.vocabulary import Vocabulary, quoted
from dsirl.envs import Gridworld
from dsirl.mdp import MDP, OnArrival, OnTransition, Reward
from dsirl.memory import check_memory
from dsirl.problems.sections import Section

ROLES = ("state", "action", "next_state")
MAX_NAMES = 2**22

Steps = Mapping[str, Int[np.ndarray, "*steps"]]  # by role


class Feature(NamedTuple):
    """A number for each step, which depends on some of its state, its action and its next state."""

    roles: Sequence[str]
    of: Callable[[Steps], Any]

    @classmethod
    def listed(cls, amounts: np.ndarray, *roles: str) -> "Feature":
        return cls(roles, lambda steps: amounts[tuple(steps[role] for role in roles)])


@dataclasses.dataclass(frozen=True, eq=False)
class World:
    mdp: MDP
    states: Vocabulary
    actions: Vocabulary
    features: dict[str, Feature] = dataclasses.field(default_factory=dict)
    grid: Gridworld | None = None
    spare: Sequence[str] = ()  # other columns or arrays that could have been features
    doubts: Sequence[str] = ()

    def marked(
        self, section: Section, key: str, role: str = "state"
    ) -> Bool[np.ndarray, "states_or_actions"]:
        """As `marked`, where a character of a map stands for all its cells."""
        if role == "action" or self.grid is None:
            return marked(section, key, role, self.actions if role == "action" else self.states)
        cells = section.cells(key)
        symbols = [it for it in cells if isinstance(it, str) and len(it) == 1]
        with section.blamed(key):
            mask = self.grid.where("".join(symbols))
        return mask | marked(section, key, role, self.states, [it for it in cells if it not in symbols])

    def weighing(self, names: Sequence[str]) -> Callable[[Sequence[Any]], Reward]:
        """From a weight for each of these features to a reward, in the smallest form that holds them all."""
        roles = {role for name in names for role in self.features[name].roles}
        states, actions = np.arange(self.mdp.n_states), np.arange(self.mdp.n_actions)
        form: Callable[[Any], Any] = lambda amounts: amounts  # noqa: E731
        if roles == {"state"}:
            steps: Any = {"state": states}
        elif roles == {"next_state"}:
            steps, form = {"next_state": states}, OnArrival
        elif "next_state" not in roles:
            steps = {"state": states[:, None], "action": actions}
        else:
            edges = self.mdp.edges()
            steps, form = dict(zip(ROLES, edges, strict=True)), functools.partial(OnTransition, *edges)
        if roles != {"state"}:
            self._check_unpaid_at_the_end(names)
        shape = np.broadcast_shapes(*(it.shape for it in steps.values()))
        check_memory(24 * len(names) * np.prod(shape, dtype=float), "These features", "Use fewer.")
        table: Float[np.ndarray, "*steps features"] = np.zeros((*shape, len(names)))
        for number, name in enumerate(names):
            table[..., number] = self.features[name].of(steps)
        return lambda weights: form(table @ as_array(list(weights)))

    def _check_unpaid_at_the_end(self, names: Sequence[str]) -> None:
        """Only a reward that is all of states is paid in a terminal one."""
        ends = np.flatnonzero(self.mdp.terminal)
        for name in names:
            roles, of = self.features[name]
            if tuple(roles) == ("state",) and (paid := np.flatnonzero(of({"state": ends}))).size:
                raise ValueError(
                    f"the feature {name!r} pays in the terminal state {quoted(ends[paid[0]], self.states)}, "
                    "where no step is taken, so it cannot be added to features of steps. Pay it on "
                    "`next_state`."
                )


def marked(
    section: Section, key: str, role: str, names: Vocabulary, cells: list | None = None
) -> Bool[np.ndarray, "names"]:
    """Which states or actions a key lists, by name or by number."""
    mask = np.zeros(len(names), bool)
    for cell in section.cells(key) if cells is None else cells:
        mask[names.number(role, cell, section.where(key))] = True
    return mask


def read_names(section: Section, key: str) -> Vocabulary | None:
    """`states` or `actions`: a list of names, or how many to number from 0."""
    names = section.get(key, int, list, default=None)
    if isinstance(names, int) and not 0 < names <= MAX_NAMES:
        section.fail(key, f"is {names:,}; give a number from 1 to {MAX_NAMES:,}, or a list of names.")
    if not isinstance(names, list):
        return names and Vocabulary.counting(names)
    cells = section.cells(key)
    with section.blamed(key):
        return Vocabulary.of(key.removesuffix("s"), cells)
