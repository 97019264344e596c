"""The welfare of one agent under several changes, as a function of its parameters."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from dsirl.arrays import is_traced
from dsirl.inference.welfare import assess, visits
from dsirl.mdp import MDP, Actions, PerAction
from dsirl.planning.checked import check_agent

Scenario = tuple[MDP, Any]

MEASURES = ["welfare", "gross_welfare", "gain", "gross_gain", "would_pay"]


def changed(change: Any, mdp: MDP, agent: Any) -> Scenario:
    for step in change if isinstance(change, list | tuple) else [change]:
        after = (step, agent) if isinstance(step, MDP) else step(mdp, agent) if callable(step) else None
        if not (isinstance(after, tuple) and len(after) == 2):
            raise ValueError("It must be an MDP, or a function that returns the pair (mdp, agent).")
        mdp, agent = after
    check_agent(mdp, agent)
    # With a mask in all of them, the scenarios share one compiled planner.
    return mdp.replace(actions=Actions(PerAction.of(jnp.asarray(mdp.allowed).T))), agent


def measure_all(
    scenarios: Sequence[Scenario], watched: Bool[np.ndarray, "sets states"], *, ends: bool
) -> Float[Array, "scenarios measures+sets"]:
    """The `MEASURES`, with gains over the first scenario, and then the `visits`."""

    def measure(scenario: Scenario) -> Array:
        found, policy = assess(*scenario)
        counts = list(visits(scenario[0], policy, watched, ends=ends)) if len(watched) else []
        return jnp.stack([found.net, found.gross, found.expected, *counts])

    found = _map_alike(measure, scenarios)
    return jnp.hstack([found[:, :2], found[:, :3] - found[0, :3], found[:, 3:]])


def _map_alike(function: Callable[[Any], Array], trees: Sequence[Any]) -> Array:
    """Trees of one shape go through one loop, so that the function is compiled once for them."""
    groups = defaultdict(list)
    for number, tree in enumerate(trees):
        groups[jax.tree.structure(tree), *map(_kind, jax.tree.leaves(tree))].append(number)

    def loop(alike: list[Any]) -> Array:
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *alike)

        # A known number stays one, so that the planner can choose its route by the discount.
        def known(first: Any, own: Array) -> Any:
            return first if isinstance(_kind(first), float) else own

        return jax.lax.map(lambda tree: function(jax.tree.map(known, alike[0], tree)), stacked)

    found = jnp.concatenate([loop([trees[it] for it in numbers]) for numbers in groups.values()])
    return found[np.argsort(np.concatenate(list(groups.values())))]


def _kind(leaf: Any) -> Hashable:
    if np.ndim(leaf) == 0 and not is_traced(leaf):
        return float(leaf)
    return jnp.shape(leaf), jnp.result_type(leaf)
