"""`Likelihood`: a model as an objective, in normalized coordinates, for `dsirl.optimize` to maximize."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dsirl._utils.tracing import TracedFunction
from dsirl.arrays import PyTree
from dsirl.models.certified import predict_one
from dsirl.models.parameters import ParameterSpace, Vector
from dsirl.models.prediction import Conditions, Prediction, Predictor, SearchSettings
from dsirl.planning import PlanningError
from dsirl.solvers.status import Status

Point = Float[Array, "num_params"]

ITERATION_COST = 32  # of a fixed point, in passes over its table: a sweep is far cheaper than a softmax


class Likelihood(PyTree):
    space: ParameterSpace
    predictor: Predictor
    prior: TracedFunction | None
    is_discontinuous: bool = dataclasses.field(metadata={"static": True})
    relative_cost: int = dataclasses.field(metadata={"static": True})  # 1, or `ITERATION_COST`
    # Whether to use the full planner, which traces an equilibrium where iteration cycles.
    certified: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def has_prior(self) -> bool:
        return self.prior is not None

    @property
    def has_estimated_transitions(self) -> bool:
        return any(stack.source.task.has_estimated_transitions for stack in self.predictor.stacks)

    def resample_transitions(self, seed: int, draw: int) -> Self:
        """Return the likelihood under one draw of any estimated transitions. It compiles nothing new."""
        if not self.has_estimated_transitions:
            return self
        return self.replace(
            predictor=self.predictor.map_tasks(lambda task: task.resample_transitions(seed, draw))
        )

    def compute_log_probs(
        self, point: Point, conditions: Conditions, contexts: Any, guess: Any, tolerance: Any
    ) -> Prediction:
        params = self.space.decode(point)
        if not self.certified:
            return self.predictor(params, conditions, SearchSettings(guess, tolerance, contexts))
        prediction = self.predictor(params, conditions)
        return (
            prediction if contexts is None else prediction._replace(log_probs=prediction.log_probs[contexts])
        )

    def compute_log_prior(self, point: Point) -> Float[Array, ""]:
        return jnp.zeros(()) if self.prior is None else self.prior(self.space.decode(point))

    def predict(
        self, point: Vector, conditions: Conditions
    ) -> Float[np.ndarray, "num_contexts num_alternatives"]:
        """The certified log-probabilities at one point, for the host."""
        prediction = predict_one(self.predictor, self.space.decode(np.array(point)), conditions)
        if (status := Status(int(prediction.status))) != Status.CONVERGED:
            raise PlanningError(status.advice, status)
        return np.asarray(prediction.log_probs)
