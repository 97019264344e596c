"""`PlanningTask`: a task whose policy is an agent's plan."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from dsirl._utils.float64 import float64_scope
from dsirl._utils.tracing import TracedFunction, cast_to_float64, copy_to_numpy
from dsirl.arrays import is_traced
from dsirl.mdp import MDP, Transitions
from dsirl.mdp.estimated import EstimatedMDP, Weights
from dsirl.models.prediction import Covariates, Params, SearchSettings, Task, TaskPolicy
from dsirl.planning import plan
from dsirl.planning.warm_start import SearchPlan, plan_for_search
from dsirl.solvers.search_storage import share_successors


class PlanningTask(Task):
    dynamics: Any  # an MDP, or a function of (params, x) that returns one
    make_agent: Any  # a function of (params, x)
    search_transitions: Transitions | None = None  # of a fixed MDP, if a search has a faster layout
    # If `dynamics` is a function that returns an `EstimatedMDP`: that at the start, and how to reweight it.
    start_mdp: EstimatedMDP | None = None
    transition_weights: Weights | None = None
    # Hints for `plan_for_search`. A wrong one costs time, not correctness.
    max_discount: float = dataclasses.field(default=1.0, metadata={"static": True})
    is_greedy: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def from_fixed_mdp(cls, mdp: MDP, make_agent: TracedFunction, **hints: Any) -> Self:
        """Return a prepared task, which has its own copy of `mdp`."""
        mdp = copy_to_numpy(mdp)
        shared = share_successors(mdp)
        return cls(mdp, make_agent, None if shared is mdp else shared.transitions, **hints)

    @property
    def has_estimated_transitions(self) -> bool:
        return isinstance(self.dynamics, EstimatedMDP) or self.start_mdp is not None

    def resample_transitions(self, seed: int, draw: int) -> Self:
        if self.start_mdp is not None:
            return self.replace(transition_weights=self.start_mdp.draw_weights(seed, draw))
        if not isinstance(self.dynamics, EstimatedMDP):
            return self
        with float64_scope():
            mdp = self.dynamics.reweight(self.dynamics.draw_weights(seed, draw))
        return self.from_fixed_mdp(
            mdp, self.make_agent, max_discount=self.max_discount, is_greedy=self.is_greedy
        )

    @property
    def is_prepared(self) -> bool:
        """Whether its functions were traced in float64 for host calls."""
        return isinstance(self.make_agent, TracedFunction)

    def build(self, params: Params, x: Covariates) -> tuple[MDP, Any]:
        mdp = self.dynamics if isinstance(self.dynamics, MDP) else self.dynamics((params, x))
        if self.transition_weights is not None:
            mdp = mdp.reweight(self.transition_weights)  # type: ignore[union-attr]
        agent = self.make_agent((params, x))
        return mdp, cast_to_float64(agent) if self.is_prepared else agent

    def compute_plan(self, mdp: MDP, agent: Any, search: SearchSettings | None) -> SearchPlan:
        if search is None:
            result = plan(mdp, agent)
            return SearchPlan(log_policy=result.log_policy, q=result.q, status=result.status, values=())
        return plan_for_search(
            mdp.replace(transitions=self.search_transitions or mdp.transitions),
            agent,
            search.guess,
            search.tolerance,
            max_discount=self.max_discount,
            is_greedy=self.is_greedy,
            rows=search.contexts,
        )

    def __call__(self, params: Params, x: Covariates, search: SearchSettings | None) -> TaskPolicy:
        mdp, agent = self.build(params, x)
        result = self.compute_plan(mdp, agent, search)
        allowed = jnp.broadcast_to(mdp.allowed, mdp.plan_shape).reshape(-1, mdp.n_actions)
        if search is not None and search.contexts is not None:
            allowed = allowed[search.contexts]
        return TaskPolicy(result.log_policy.reshape(-1, mdp.n_actions), allowed, result.status, result.values)

    def masks_depend_on_covariates(self, params: Params, x: Covariates) -> bool:
        """Whether the MDP's terminal states or allowed actions are functions of x."""
        if not x or isinstance(self.dynamics, MDP):
            return False

        def has_traced_masks(x: Covariates) -> bool:
            mdp = self.dynamics((params, x))
            return is_traced(mdp.terminal, mdp.actions)

        batch = {name: np.array([value]) for name, value in x.items()}
        return jax.vmap(has_traced_masks, out_axes=None)(batch)
