"""Environments whose names come from a table: of transitions, or of the choices themselves."""

from collections.abc import Collection

import numpy as np
import pandas as pd
from jaxtyping import Bool
from scipy import sparse

from dsirl.data.columns import for_each_cell
from dsirl.data.files import Kind, check_apart, read_sheet
from dsirl.data.sheets import Sheet
from dsirl.data.spelling import find_similar_names
from dsirl.data.vocabulary import Vocabulary, are_blank, quoted
from dsirl.envs import from_choices
from dsirl.envs.estimated import check_cells
from dsirl.mdp import MDP
from dsirl.mdp.checks import ROW_TOLERANCE
from dsirl.problems import features, misspellings
from dsirl.problems.records import Choices
from dsirl.problems.sections import Section
from dsirl.problems.world import ROLES, Steps, World, marked, read_names

NAMING = ("states", "actions", "terminal")
WEIGHTS = ("probability", "count")


class _Met(Vocabulary):
    """Names in an order that nobody chose, so that a place in it means nothing."""

    takes_places = False


def read_transitions(section: Section, wanted: Collection[str]) -> World:
    """An action that has no row in a state is not allowed there."""
    columns = {role: section.get(role, str, default=role) for role in (*ROLES, *WEIGHTS)}
    kinds: dict[str, Kind] = dict.fromkeys(wanted, "amount")
    kinds |= {name: "name" if role in ROLES else "amount" for role, name in columns.items()}
    required = {name for role, name in columns.items() if role in ROLES or role in section}
    path, tab = section.path("file"), section.get("sheet", str, default=None)
    sheet = read_sheet(path, kinds, optional=kinds.keys() - required, sheet=tab)

    states, actions, terminal = _names(section, sheet, columns)
    steps = features.read_steps(sheet, {role: columns[role] for role in ROLES}, states, actions)
    pairs = steps["state"] * len(actions) + steps["action"]
    allowed = np.isin(np.arange(len(states) * len(actions)), pairs).reshape(len(states), -1)
    _check_endings(section, sheet, steps, states, terminal)
    is_partial = _find_partial_rows(sheet, columns)
    if "states" not in section:
        is_declared = _find_declared_states(section, states, terminal)
        misspellings.check_state_spelling(sheet, steps, states, allowed, is_partial, is_declared)
    if "actions" not in section:
        misspellings.check_action_spelling(sheet, steps, actions, is_partial)
    chances = _chances(sheet, columns, pairs)
    matrix = sparse.csr_array((chances, (pairs, steps["next_state"])), shape=(allowed.size, len(states)))
    mdp = MDP(matrix, terminal=terminal, allowed=None if allowed[~terminal].all() else allowed)
    names = [name for name in wanted if name in sheet.columns and name not in columns.values()]
    return World(
        mdp, states, actions, features.in_columns(sheet, steps, names), spare=features.spare_columns(sheet)
    )


def estimate(section: Section, choices: Choices) -> World:
    states, actions, terminal = _names(section, choices.sheet, choices.columns)
    unseen = section.word("unseen", ("forbid", "stay"), default=None)
    _check_observed_names(section, choices, states, actions, terminal)
    choices.check_together()
    mdp = choices.read(states, actions, lambda data: from_choices(data, terminal=terminal, unseen=unseen))
    doubts = ["The transitions are estimated from the choices. The intervals include their sampling error."]
    if unseen:
        doubts.append(f"Where the data do not show where an action leads, unseen = {unseen!r} decides.")
    return World(mdp, states, actions, doubts=doubts)


def _find_partial_rows(sheet: Sheet, columns: dict[str, str]) -> Bool[np.ndarray, "rows"]:
    """Return whether each row may be one of several outcomes of its state and action."""
    if columns["probability"] in sheet.columns:
        return sheet.numbers(columns["probability"]) < 1 - ROW_TOLERANCE
    return np.full(len(sheet), columns["count"] in sheet.columns)


def _find_declared_states(
    section: Section, states: Vocabulary, terminal: Bool[np.ndarray, "states"]
) -> Bool[np.ndarray, "states"]:
    """Return which states the problem file names too, which confirms their spelling."""
    return terminal | marked(section, "start", "state", states) if "start" in section else terminal


def _check_observed_names(
    section: Section,
    choices: Choices,
    states: Vocabulary,
    actions: Vocabulary,
    terminal: Bool[np.ndarray, "states"],
) -> None:
    """Check the spelling of the names that come from `choices` rather than from a list or from codes."""
    for role, names, is_declared in (
        ("state", states, _find_declared_states(section, states, terminal)),
        ("action", actions, np.zeros(len(actions), bool)),
    ):
        if f"{role}s" in section or f"{role}_codes" in choices.section:
            continue
        columns = [choices.sheet[name] for name in choices.holding(role)]
        if any(column.dtype.kind == "O" for column in columns):
            indices = np.stack([for_each_cell(names.find, column, np.int32) for column in columns])
            misspellings.check_observed_spelling(choices.sheet, role, names, indices, is_declared)


def _names(
    section: Section, sheet: Sheet, columns: dict[str, str]
) -> tuple[Vocabulary, Vocabulary, np.ndarray]:
    """The states, the actions and which states are terminal."""
    reached = [columns[role] for role in ("state", "next_state") if role in columns]
    states = read_names(section, "states") or _met(sheet, reached)
    actions = read_names(section, "actions") or _met(sheet, [columns["action"]])
    check_cells(len(states), len(actions))
    ends = (
        marked(section, "terminal", "state", states) if "terminal" in section else np.zeros(len(states), bool)
    )
    return states, actions, ends


def _met(sheet: Sheet, columns: list[str]) -> Vocabulary:
    """The names in these columns: numbers in their order, and words as they first appear."""
    filled = [sheet.select(~are_blank(sheet[column])) for column in columns]
    codes, names = pd.factorize(
        np.concatenate([own[it].astype(object) for own, it in zip(filled, columns, strict=True)])
    )
    rows = Sheet({}, sheet.origin, np.concatenate([own.positions for own in filled]))
    check_apart(names, codes, columns[0], rows)
    if not len(names):
        sheet.refuse(np.ones(len(sheet), bool), f"the {columns[0]} is missing. Fill it in.")
    texts = list(dict.fromkeys(map(str, names)))
    is_counted = all(text.removeprefix("-").isdecimal() for text in texts)
    return _Met(sorted(texts, key=int) if is_counted else texts)


def _check_endings(
    section: Section,
    sheet: Sheet,
    steps: Steps,
    states: Vocabulary,
    terminal: np.ndarray,
) -> None:
    """A state with no way out may be a misspelling, so it has to be called terminal."""
    if (stuck := ~terminal & ~np.isin(np.arange(len(states)), steps["state"])).any():
        state = int(stuck.argmax())
        problem = f"no row leads on from state {quoted(state, states)}. Add one, or list it as `terminal`."
        if similar := next(find_similar_names(states, [state]), None):
            problem += f" Did you mean {states[similar[1]]!r}?"
        sheet.refuse(steps["next_state"] == state, problem)
        raise ValueError(f"{section.where('states')}: {problem}")
    sheet.refuse(
        terminal[steps["state"]] & (steps["state"] != steps["next_state"]),
        "the state is listed as `terminal`, but this row leads out of it. Remove the row, or unlist the "
        "state.",
    )


def _chances(sheet: Sheet, columns: dict[str, str], pairs: np.ndarray) -> np.ndarray:
    """From probabilities, or else from counts; with neither, each action has one outcome."""
    if (role := next((it for it in WEIGHTS if columns[it] in sheet.columns), None)) is None:
        sheet.refuse(
            pd.Series(pairs).duplicated().to_numpy(),
            "this state and action have several next states. Add a `probability` or a `count` column, "
            'or say which it is, as in probability = "p".',
        )
        return np.ones(len(pairs))
    weights = sheet.numbers(columns[role]).astype(float)
    sheet.refuse(weights < 0, f"the {role} is negative. Make it 0 or more.")
    sums = np.bincount(pairs, weights)[pairs]
    wrong = abs(sums - 1) > ROW_TOLERANCE if role == "probability" else sums == 0
    state, action = (str(sheet[columns[it]][wrong.argmax()]) for it in ("state", "action"))
    sheet.refuse(
        wrong,
        f"the {role} sums to {sums[wrong.argmax()]:.6g} over the rows of state {state!r} and action "
        f"{action!r}. Make it sum to 1, or call the column `count`, which is divided by its sum.",
    )
    return weights / sums
