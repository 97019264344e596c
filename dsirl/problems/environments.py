"""[environment]: a map, a table, an archive, a built-in problem or an estimate; and [features]."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from dsirl.data.columns import as_indices
from dsirl.data.files import read_text
from dsirl.data.vocabulary import Vocabulary
from dsirl.envs import BusEngine, DonutGrid, Gridworld, MergingCar
from dsirl.envs.estimated import check_cells
from dsirl.envs.grid import MOVES, WALL
from dsirl.envs.merging import CONTROLS
from dsirl.mdp.estimated import EstimatedMDP
from dsirl.problems import archives, features, tables
from dsirl.problems.records import Choices
from dsirl.problems.sections import MAX_BYTES, Section
from dsirl.problems.world import MAX_NAMES, ROLES, Feature, World, read_names

SOURCES = ("map", "map_file", "file", "built_in", "estimate")
SHARED = (*SOURCES, "horizon", "start", "features", "features_sheet")
MAX_INCREMENT = 1000


def read_world(top: Section, choices: Choices | None, wanted: Collection[str]) -> World:
    """`wanted` are the features that the agents name, so that no other column has to be a number."""
    section, rules = top.section("environment"), top.section("features", default={})
    world = _dynamics(section, choices, wanted)
    check_cells(len(world.states), len(world.actions))

    mdp = world.mdp
    if "start" in section:
        if ((starts := world.marked(section, "start")) & mdp.terminal).any():
            section.fail("start", "lists a terminal state. Start where there is a choice.")
        mdp = mdp.replace(initial=starts / starts.sum())
    horizon = section.get("horizon", int, default=None)
    with section.blamed():
        world = dataclasses.replace(world, mdp=mdp.with_horizon(horizon))

    listed, spare = features.read_table(section, world, wanted) if "features" in section else ({}, [])
    defined = dict(world.features)
    for name, feature in [
        *listed.items(),
        *((it, features.by_rule(rules.section(it), world)) for it in rules),
    ]:
        if defined.setdefault(name, feature) is not feature:
            raise ValueError(
                f"{top.where()} has the feature {name!r} from two places. Rename one, or remove it."
            )
    return dataclasses.replace(world, features=defined, spare=[*world.spare, *spare])


def _dynamics(section: Section, choices: Choices | None, wanted: Collection[str]) -> World:
    if len(sources := [key for key in SOURCES if key in section]) != 1:
        section.fail("", f"must have exactly one of the keys {', '.join(SOURCES)}; it has {list(section)}.")
    match sources[0], section.path("file").suffix.lower() if "file" in section else "":
        case "map" | "map_file", _:
            return _map(section.allow(*SHARED, "terminal", "slip"))
        case "file", ".npz":
            return archives.read_archive(section.allow(*SHARED, *tables.NAMING), wanted)
        case "file", _:
            section.allow(*SHARED, *tables.NAMING, *ROLES, *tables.WEIGHTS, "sheet")
            return tables.read_transitions(section, wanted)
        case "estimate", _:
            if not section.allow(*SHARED, *tables.NAMING, "unseen").get("estimate", bool) or choices is None:
                section.fail(
                    "estimate", "must be true, and needs [choices] to estimate the transitions from."
                )
            return tables.estimate(section, choices)
    name = section.word("built_in", ("donut", "bus", "merging"))
    if name == "bus":
        return _bus(section.allow(*SHARED, "increments", "states"), choices)
    if name == "merging":
        return _merging(section.allow(*SHARED, "slip"))
    section.allow(*SHARED)
    return _on_grid(DonutGrid())


def _map(section: Section) -> World:
    text = section.get("map", str) if "map" in section else read_text(section.path("map_file"), MAX_BYTES)
    if sum(map(len, text.split())) > MAX_NAMES:
        section.fail("", f"has a map of over {MAX_NAMES:,} cells, which is the limit.")
    terminal = "".join(map(str, section.cells("terminal"))) if "terminal" in section else ""
    slip = section.get("slip", float, default=0.0)
    with section.blamed():
        return _on_grid(Gridworld(text, terminal=terminal, slip=slip))


def _on_grid(grid: Gridworld) -> World:
    """Each character is a feature: arriving on it."""
    height, width = grid.cells.shape
    states = Vocabulary(f"r{row}c{column}" for row in range(height) for column in range(width))

    def arriving(symbol: str) -> Feature:
        return Feature(["next_state"], lambda steps: grid.where(symbol)[steps["next_state"]])

    symbols = [it for it in np.unique(grid.cells).tolist() if it != WALL]
    return World(grid.mdp, states, Vocabulary(MOVES), {it: arriving(it) for it in symbols}, grid)


def _bus(section: Section, choices: Choices | None) -> World:
    states, doubts = read_names(section, "states") or Vocabulary.counting(90), []
    counts: Any = section.cells("increments")
    if isinstance(column := section.get("increments", list, str), str):
        if choices is None:
            section.fail(
                "increments", "names a column, but there are no [choices]. Add them, or list counts."
            )
        sheet = choices.sheet
        bins = as_indices(column, sheet.numbers(column), sheet.place)
        sheet.refuse(
            bins > MAX_INCREMENT, f"the {column} is above {MAX_INCREMENT:,}. Count it in bins of mileage."
        )
        counts = np.bincount(bins)
        doubts = [
            "The increments are estimated from the same rows. The intervals include their sampling error."
        ]
    check_cells(len(states), 2 * len(counts))
    with section.blamed():
        bus = BusEngine(counts, states=len(states))

    def cost(name: str) -> Feature:
        unit: Any = bus.agent({"RC": 0.0, "theta11": 0.0} | {name: 1.0}).reward
        return Feature.listed(unit, "state", "action")

    costs = {"replacing": cost("RC"), "running": cost("theta11")}
    mdp = EstimatedMDP.from_mdp(bus.mdp, counts[:, None, None] * 1.0) if isinstance(column, str) else bus.mdp
    return World(mdp, states, Vocabulary(["keep", "replace"]), costs, doubts=doubts)


def _merging(section: Section) -> World:
    slip = section.get("slip", float, default=0.1)
    with section.blamed():
        road = MergingCar(slip=slip)
    costs = {name: Feature.listed(-amounts, "next_state") for name, amounts in road.features.items()}
    return World(road.mdp, Vocabulary.counting(road.mdp.n_states), Vocabulary(CONTROLS), costs)
