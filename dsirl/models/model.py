"""`Model`: a parameterized agent that chooses by planning."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int

from dsirl._utils.tracing import TracedFunction
from dsirl.agents import Agent
from dsirl.arrays import is_traced
from dsirl.data import Demonstrations, Preferences
from dsirl.mdp import MDP
from dsirl.models.base import BaseModel, BindFunction, InspectedTask, PrepareContext
from dsirl.models.choice import Choice
from dsirl.models.covariates import cast_covariates_to_float
from dsirl.models.parameters import Param
from dsirl.models.planning_task import PlanningTask
from dsirl.models.prediction import Covariates, Params, TaskSpec
from dsirl.models.preference import PreferenceModel, PreferencePredictor, encode_pairs
from dsirl.models.probing import probe_task
from dsirl.planning.checked import check_agent
from dsirl.planning.pure import check_types

Dynamics = MDP | Callable[..., MDP]


@dataclasses.dataclass(frozen=True, eq=False)
class Model(BaseModel):
    """A parameterized agent to fit.

    Args:
        mdp: The dynamics; or a function like `make_agent` that returns them; or a dict of either, by task.
        make_agent: Builds the agent from a dict of the parameters, with `jax.numpy` operations. A second
            argument, x, gets a dict of a row's covariates and its "task". Or a dict of functions, by task.
        params: The free parameters, by name.
        covariates: The names of the data's covariates to put in x. There is a plan for each distinct x.
        choice: What comes between the plan and the choice, such as `Lapse` or `Habit`; or a list of those.
        judge: How the agent scores segments, for `Preferences`: `Regret` or `PartialReturn`.
    """

    mdp: Dynamics | Mapping[Any, Dynamics]
    make_agent: Callable[..., Agent] | Mapping[Any, Callable[..., Agent]]
    params: Mapping[str, Param]
    _: dataclasses.KW_ONLY
    covariates: Sequence[str] = ()
    choice: Choice = None
    judge: PreferenceModel | None = None

    def __post_init__(self) -> None:
        for mdp in self.mdp.values() if isinstance(self.mdp, Mapping) else [self.mdp]:
            if not (isinstance(mdp, MDP) or callable(mdp)):
                raise ValueError(f"mdp is a {type(mdp).__name__}; pass a dsirl.MDP, such as a grid's .mdp.")
        agent_factories = (
            self.make_agent.values() if isinstance(self.make_agent, Mapping) else [self.make_agent]
        )
        if not all(map(callable, agent_factories)):
            raise ValueError("make_agent must be a function from the parameters to an agent.")
        if not isinstance(self.judge, PreferenceModel | None):
            raise ValueError(f"judge is {self.judge!r}; pass dsirl.Regret() or dsirl.PartialReturn().")
        self._check_fields()

    def build(
        self, params: Mapping[str, ArrayLike], x: Covariates | None = None, *, task: Hashable = None
    ) -> tuple[MDP, Agent]:
        """The MDP and the agent at these parameters, for these covariates and in this task."""
        if "task" not in self.covariates:
            task = resolve_task_label(self._list_task_labels([]), task)
        planning_task = self._build_task(task, lambda function: function)
        return planning_task.build(self.validate_params(params), cast_covariates_to_float(x or {}))

    def _get_per_task_arguments(self) -> list[Any]:
        return [self.mdp, self.make_agent]

    def _get_components(self) -> list[Any]:
        return super()._get_components() + ([] if self.judge is None else [self.judge])

    def _build_task(self, label: Hashable, bind: BindFunction) -> PlanningTask:
        mdp = self.mdp[label] if isinstance(self.mdp, Mapping) else self.mdp
        make_agent = bind(self._wrap_function(self.make_agent, label))
        if not isinstance(mdp, MDP):
            return PlanningTask(bind(self._wrap_function(mdp, label)), make_agent)
        if not isinstance(make_agent, TracedFunction):
            return PlanningTask(mdp, make_agent)
        return PlanningTask.from_fixed_mdp(mdp, make_agent)

    def _inspect_task(
        self, task: PlanningTask, params: Params, x: Covariates, context: PrepareContext | None
    ) -> InspectedTask:
        if context is None:
            mdp, agent = task.build(params, x)
            check_types(mdp, agent)
        else:
            task, mdp, agent = probe_task(task, params, x, context.limits)
            check_types(mdp, agent)
            _check_start(mdp, agent, params | x, context.requires_noise and self.choice is None)
        if task.masks_depend_on_covariates(params, x):
            # The data are validated against one MDP, which must allow what any covariates allow.
            mdp = mdp.replace(
                terminal=np.zeros(mdp.n_states, bool), actions=mdp.actions.replace(allowed=None)
            )
        has_fixed_dynamics = isinstance(task.dynamics, MDP)
        get_transitions = functools.cache(mdp.to_sparse)  # shared by all data sets
        policy_shape = mdp.plan_shape[:-1]

        def index_rows(data: Demonstrations) -> Int[np.ndarray, "num_rows"]:
            indices = data.places(mdp)
            # The likelihood is of the choices alone, so only a host call validates their transitions.
            if has_fixed_dynamics and context is not None:
                data.check_moves(mdp, get_transitions)
            return np.ravel_multi_index(indices[:-1], policy_shape)

        def encode_task_pairs(pairs: Preferences, *conditions: Any) -> dict[str, Any]:
            pairs = pairs.within(mdp)
            if has_fixed_dynamics and not is_traced(mdp):
                pairs.check_moves(mdp, get_transitions)
            return encode_pairs(pairs, mdp, *conditions)

        spec = TaskSpec(math.prod(policy_shape), mdp.n_actions, index_rows, is_iterative=mdp.horizon is None)
        if context is not None:
            spec = spec._replace(is_discontinuous=self._is_discontinuous(agent, context.has_choices))
        if self.judge is None:
            return InspectedTask(task, spec)
        spec = spec._replace(encode_pairs=encode_task_pairs)
        return InspectedTask(task, spec, PreferencePredictor(task, self.judge))

    def _is_discontinuous(self, start_agent: Any, has_choices: bool) -> bool:
        if self.judge is not None and not has_choices:
            return self.judge.requires_plan and start_agent.jumps
        return start_agent.jumps or bool(np.all(start_agent.temperature == 0))


def _check_start(mdp: MDP, agent: Any, inputs: dict[str, np.ndarray], requires_temperature: bool) -> None:
    try:
        check_agent(mdp, agent)
    except ValueError as error:
        summary = {name: value.round(6).tolist() for name, value in inputs.items() if value.size <= 8}
        raise ValueError(f"{error} (This is the model's agent at its start, {summary}.)") from error
    if requires_temperature and agent.temperature == 0:
        raise ValueError(
            "The agent's temperature is 0, so any suboptimal choice has probability 0 "
            "and there is no likelihood to maximise. In make_agent, pass a positive temperature; "
            "or give the model choice=dsirl.Lapse(0.05)."
        )


def resolve_task_label(labels: Sequence[Hashable], task: Hashable) -> Hashable:
    """The requested `task`; or if that is None, the only one of `labels`."""
    if task in labels or (task is None and len(labels) == 1):
        return labels[0] if task is None else task
    hint = "no tasks; leave it out" if labels[0] is None else f"{list(labels)}; pass one of those"
    raise ValueError(f"task is {task!r}, but the model has {hint}.")
