"""Data from an agent of a problem file, with its lapses, its habit and its judge."""

import dataclasses
from typing import Any

import jax
import numpy as np

from dsirl._utils.tracing import cast_to_float64, copy_to_numpy
from dsirl.arrays import check_count, own_stream
from dsirl.data import Demonstrations, Preferences
from dsirl.mdp import MDP
from dsirl.memory import check_memory
from dsirl.models.choice import ChoiceLayers
from dsirl.models.planning_task import PlanningTask
from dsirl.models.preference import PreferenceModel, PreferencePredictor, encode_pairs
from dsirl.planning import Plan, PlanningError
from dsirl.planning.simulation import FEWER, play
from dsirl.solvers.status import Status


def choices(
    mdp: MDP, plan: Plan, layers: list, episodes: int, max_steps: int | None, seed: int
) -> Demonstrations:
    chances = np.asarray(plan.policy)[None]
    if layers:
        tables = (
            np.reshape(it, (-1, mdp.n_actions)) for it in np.broadcast_arrays(plan.log_policy, mdp.allowed)
        )
        with jax.enable_x64(True):
            chances = np.exp(ChoiceLayers.from_choice(layers)(({}, *tables)))  # type: ignore[arg-type]
    return play(mdp, chances, episodes, None, max_steps, seed)


def preferences(
    mdp: MDP, agent: Any, judge: PreferenceModel, pairs: int, steps: int, seed: int
) -> Preferences:
    """Both segments of a pair are random walks from one state, which is drawn from all that have a choice."""
    allowed = np.asarray(mdp.allowed)
    at_random = np.broadcast_to(allowed / allowed.sum(axis=1, keepdims=True), (1, *mdp.plan_shape))
    random = own_stream(seed, "pairs")
    check_memory(64.0 * check_count("pairs", pairs) * check_count("steps", steps), "These pairs", FEWER)
    starts = random.choice(np.flatnonzero(~mdp.terminal), pairs).repeat(2)
    walks: Any = play(mdp, at_random, None, starts, steps, seed)

    step = walks._times()
    states, actions = np.full((2, 2 * pairs, step.max() + 2), -1)
    states[walks.episodes, step + 1] = walks.next_states
    states[:, 0], actions[walks.episodes, step] = starts, walks.actions
    unjudged = Preferences.from_arrays(
        states.reshape(pairs, 2, -1), actions.reshape(pairs, 2, -1), np.zeros(pairs)
    )

    with jax.enable_x64(True):
        predictor = PreferencePredictor(
            PlanningTask(copy_to_numpy(mdp), lambda _: cast_to_float64(agent)), judge
        )
        log_probs, code, _ = predictor({}, encode_pairs(unjudged, mdp, {}, np.zeros(pairs, int)))
    if (status := Status(int(code))) != Status.CONVERGED:
        raise PlanningError(status.advice, status)
    return dataclasses.replace(unjudged, labels=1.0 * (random.random(pairs) < np.exp(log_probs)[:, 1]))
