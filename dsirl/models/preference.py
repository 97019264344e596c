"""Preference models: P(segment 1 is preferred) = sigmoid(scale (score 1 - score 0)).

A segment's score is a sum over its steps, and each distinct step is scored once.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dsirl.data import Preferences
from dsirl.data.columns import distinct
from dsirl.mdp import MDP
from dsirl.mdp.rewards import realised
from dsirl.models.choice import resolve_scalar
from dsirl.models.planning_task import PlanningTask
from dsirl.models.prediction import (
    Covariates,
    Params,
    Prediction,
    SearchSettings,
    Source,
    combine_statuses,
    map_conditions,
)
from dsirl.planning.pure import cast, precision
from dsirl.solvers.status import Status


class Steps(NamedTuple):
    """The distinct steps of the segments. Reaching a terminal state adds one more step, in that state."""

    time: Int[Array, "num_steps"]
    state: Int[Array, "num_steps"]
    action: Int[Array, "num_steps"]
    next_state: Int[Array, "num_steps"]  # -1 if unknown


class StepScores(NamedTuple):
    scores: Float[Array, "num_steps"]
    status: Int[Array, ""]
    values: Any = ()


@dataclasses.dataclass(frozen=True)
class PreferenceModel:
    """`scale` is a number or a parameter's name."""

    scale: str | float = 1.0
    requires_plan: ClassVar[bool]

    def score_steps(
        self, task: PlanningTask, mdp: MDP, agent: Any, steps: Steps, search: SearchSettings | None
    ) -> StepScores:
        raise NotImplementedError


class PartialReturn(PreferenceModel):
    """The score is the sum of the rewards, undiscounted: for a dual-system agent, of system 2's."""

    requires_plan = False

    def score_steps(
        self, task: PlanningTask, mdp: MDP, agent: Any, steps: Steps, search: SearchSettings | None
    ) -> StepScores:
        agent.check_shapes(mdp)
        mdp, agent = cast(mdp, agent, precision(mdp, agent))
        is_valid = mdp.is_valid() & agent.is_valid(mdp)
        rewards = realised(agent.reward2 if hasattr(agent, "reward2") else agent.reward, mdp, *steps)
        status = jnp.where(is_valid, Status.CONVERGED, Status.INVALID_INPUT)
        return StepScores(jnp.where(is_valid, rewards, jnp.nan), status)


class Regret(PreferenceModel):
    """The score is the sum of q - max q, by the agent's own plan (Knox et al., arXiv:2206.02231)."""

    requires_plan = True

    def score_steps(
        self, task: PlanningTask, mdp: MDP, agent: Any, steps: Steps, search: SearchSettings | None
    ) -> StepScores:
        plan = task.compute_plan(mdp, agent, search)
        q = plan.q[steps.time, steps.state] if mdp.horizon else plan.q[steps.state]
        return StepScores(q[np.arange(len(q)), steps.action] - q.max(axis=1), plan.status, plan.values)


class PreferencePredictor(Source):
    """The log-probability that each segment is preferred, for each pair of one task."""

    preference_model: PreferenceModel = dataclasses.field(metadata={"static": True})

    def __call__(
        self, params: Params, inputs: dict[str, Any], search: SearchSettings | None = None
    ) -> Prediction:
        def score_condition(x: Covariates, search: SearchSettings | None) -> StepScores:
            mdp, agent = self.task.build(params, x)
            return self.preference_model.score_steps(self.task, mdp, agent, Steps(*inputs["steps"].T), search)

        scores, statuses, values = map_conditions(score_condition, inputs["x"], search)
        scores = jnp.pad(jnp.atleast_2d(scores), [(0, 0), (1, 0)])  # step index 0 is padding
        totals = scores[inputs["condition_indices"][:, None, None], inputs["step_indices"]].sum(axis=2)
        logits = resolve_scalar(self.preference_model.scale, params) * (totals[:, 1] - totals[:, 0])
        log_probs = jax.nn.log_sigmoid(jnp.stack([-logits, logits], axis=1))
        return Prediction(log_probs, combine_statuses(statuses), values)


def encode_pairs(
    pairs: Preferences, mdp: MDP, x: Covariates, condition_indices: Int[np.ndarray, "num_pairs"]
) -> dict[str, Any]:
    """The inputs of a `PreferencePredictor`, from `pairs.within(mdp)`. Each array allows edge padding."""
    paths = pairs.paths
    times = pairs.times[..., None] + np.arange(paths.shape[2])
    zeros = np.zeros_like(paths[..., :1])
    is_scored = np.dstack([pairs.mask, zeros > 0]) | ((paths >= 0) & np.asarray(mdp.terminal)[paths])
    if mdp.horizon:
        is_scored &= times < mdp.horizon
    columns = (
        times if mdp.horizon else np.zeros_like(times),
        paths,
        np.dstack([pairs.actions, zeros]),
        np.dstack([paths[..., 1:], zeros - 1]),
    )
    steps = np.stack([column[is_scored] for column in columns], axis=1)
    unique_rows, inverse_indices = distinct([steps])
    step_indices = np.zeros(paths.shape, int)
    step_indices[is_scored] = inverse_indices + 1
    return {
        "condition_indices": condition_indices,
        "step_indices": np.dstack([step_indices, zeros]),
        "steps": steps[unique_rows],
        "x": x,
    }
