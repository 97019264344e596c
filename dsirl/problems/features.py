"""The features that a problem file defines: by rules in [features], and in the columns of a table."""

import functools
from collections.abc import Collection

import numpy as np
import pandas as pd

from dsirl.data.cells import as_keyword
from dsirl.data.columns import check_present
from dsirl.data.files import Kind, read_sheet
from dsirl.data.sheets import Sheet
from dsirl.data.vocabulary import Vocabulary
from dsirl.problems.sections import Section
from dsirl.problems.world import ROLES, Feature, Steps, World


def by_rule(section: Section, world: World) -> Feature:
    """`amount` for each step that has the states and actions listed, and 0 for the others."""
    amount = section.allow(*ROLES, "amount").get("amount", float, default=1.0)
    masks = {role: world.marked(section, role, role.replace("_", " ")) for role in ROLES if role in section}
    if not np.isfinite(amount):
        section.fail("amount", "must be finite.")

    def of(steps: Steps) -> np.ndarray:
        return functools.reduce(
            np.multiply, (mask[steps[role]] for role, mask in masks.items()), np.array(amount)
        )

    return Feature(list(masks) or ["action"], of)


def read_table(
    section: Section, world: World, wanted: Collection[str]
) -> tuple[dict[str, Feature], list[str]]:
    """The wanted features that the table has, and its other columns."""
    kinds: dict[str, Kind] = dict.fromkeys(wanted, "amount") | dict.fromkeys(ROLES, "name")  # type: ignore[assignment]
    sheet = read_sheet(
        section.path("features"),
        kinds,
        optional=kinds,
        sheet=section.get("features_sheet", str, default=None),
    )
    if not (roles := [role for role in ROLES if role in sheet.columns]):
        section.fail(
            "features", f"has the columns {sheet.header}. It needs a state, an action or a next_state."
        )
    steps = read_steps(sheet, {role: role for role in roles}, world.states, world.actions)
    names = [name for name in wanted if name in sheet.columns and name not in ROLES]
    return in_columns(sheet, steps, names), spare_columns(sheet)


def read_steps(sheet: Sheet, columns: dict[str, str], states: Vocabulary, actions: Vocabulary) -> Steps:
    """The numbers of each row's state, action and next state, where the table has those. No two are alike."""
    steps = {}
    for role, column in columns.items():
        called, names = role.replace("_", " "), actions if role == "action" else states
        check_present(called, sheet[column], sheet.place)
        steps[role] = names.numbers(called, sheet[column], sheet.place)
    sheet.refuse(
        pd.DataFrame(steps).duplicated().to_numpy(),
        f"an earlier row has the same {', '.join(columns.values())}. Keep one of the two.",
    )
    return steps


def in_columns(sheet: Sheet, listed: Steps, names: Collection[str]) -> dict[str, Feature]:
    """A step that has no row gets 0."""
    rows = pd.MultiIndex.from_arrays(list(listed.values()))

    def feature(name: str) -> Feature:
        amounts = np.append(sheet.numbers(name), 0.0)

        def of(steps: Steps) -> np.ndarray:
            keys = np.broadcast_arrays(*(steps[role] for role in listed))
            found = rows.get_indexer(pd.MultiIndex.from_arrays([key.ravel() for key in keys]))
            return amounts[found].reshape(keys[0].shape)

        return Feature(list(listed), of)

    return {name: feature(name) for name in names}


def spare_columns(sheet: Sheet) -> list[str]:
    return [name for name in sheet.header if name and as_keyword(name) not in map(as_keyword, sheet.columns)]
