"""`Heuristic`: a model that does not plan."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from dsirl.data import Demonstrations
from dsirl.models.base import BaseModel, BindFunction, InspectedTask, PrepareContext
from dsirl.models.choice import Choice
from dsirl.models.parameters import Param
from dsirl.models.prediction import Covariates, Params, SearchSettings, Task, TaskPolicy, TaskSpec
from dsirl.solvers.status import Status


@dataclasses.dataclass(frozen=True, eq=False)
class Heuristic(BaseModel):
    """A model that is a plain function. It is accepted wherever a `Model` is.

    Args:
        log_probs: From the parameters and one row's x to the log-probability of each action, up to a
            constant, with `jax.numpy` operations. x holds the "state" and the covariates.
        params: The free parameters, by name.
        covariates: As for `Model`.
        choice: As for `Model`.
    """

    log_probs: Callable[..., Any] | Mapping[Any, Callable[..., Any]]
    params: Mapping[str, Param]
    _: dataclasses.KW_ONLY
    covariates: Sequence[str] = ()
    choice: Choice = None

    def __post_init__(self) -> None:
        functions = self.log_probs.values() if isinstance(self.log_probs, Mapping) else [self.log_probs]
        if not all(map(callable, functions)):
            raise ValueError(
                "log_probs must be a function from (params, x) to each action's log-probability."
            )
        self._check_fields()

    def _get_per_task_arguments(self) -> list[Any]:
        return [self.log_probs]

    def _list_covariate_columns(self) -> list[str]:
        return list(dict.fromkeys(["state", *super()._list_covariate_columns()]))

    def _build_task(self, label: Hashable, bind: BindFunction) -> "HeuristicTask":
        return HeuristicTask(bind(self._wrap_function(self.log_probs, label)))

    def _inspect_task(
        self, task: "HeuristicTask", params: Params, x: Covariates, context: PrepareContext | None
    ) -> InspectedTask:
        # Only the shape is checked, since a search skips parameters that give NaN.
        shape = jax.eval_shape(lambda inputs: jnp.asarray(task.compute_logits(inputs)), (params, x)).shape
        if len(shape) != 1 or shape[0] < 2:
            raise ValueError(
                f"log_probs returns shape {shape}; return one number for each action of one row. "
                "For two actions, that is [0, log-odds of action 1]."
            )

        def index_rows(data: Demonstrations) -> Int[np.ndarray, "num_rows"]:
            data.check_range("action", shape[0])
            return np.zeros(len(data), int)

        return InspectedTask(task, TaskSpec(1, shape[0], index_rows))


class HeuristicTask(Task):
    """Its policy has one row, since the state is one of its covariates."""

    compute_logits: Any  # a function of (params, x)

    def __call__(self, params: Params, x: Covariates, search: SearchSettings | None) -> TaskPolicy:
        logits = jnp.asarray(self.compute_logits((params, x)), float)[None]
        return TaskPolicy(jax.nn.log_softmax(logits), logits != -jnp.inf, jnp.int32(Status.CONVERGED), ())
