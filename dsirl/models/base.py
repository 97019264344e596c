"""`BaseModel`: the parameters, tasks, covariates and choice layers that all models share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from dsirl._utils.counts import sum_log_probs
from dsirl._utils.float64 import float64_scope
from dsirl._utils.tracing import TracedFunction, copy_to_numpy
from dsirl.data import Demonstrations, Grouping, Rows
from dsirl.data.rows import Table
from dsirl.models.choice import Choice, ChoiceLayers
from dsirl.models.covariates import find_index_covariates
from dsirl.models.design_builder import DesignBuilder, check_covariates, get_available_covariates
from dsirl.models.likelihood import ITERATION_COST, Likelihood
from dsirl.models.parameters import Param, ParameterSpace
from dsirl.models.prediction import ChoicePredictor, Covariates, Params, Predictor, Source, Task, TaskSpec
from dsirl.models.row_independence import is_row_independent

# Converts a `UserFunction` to the callable that a task stores: traced, or unchanged.
BindFunction = Callable[["UserFunction"], Any]


@dataclasses.dataclass(frozen=True)
class UserFunction:
    """Adapts a user's function of (params) or of (params, x) to one argument, the tuple (params, x)."""

    function: Callable[..., Any]
    takes_x: bool
    task_label: Hashable  # None unless `takes_x`

    @classmethod
    def wrap(cls, function: Callable[..., Any], task_label: Hashable, has_covariates: bool) -> Self:
        signature = inspect.signature(function)
        takes_x = _accepts_arguments(signature, 2) and (
            has_covariates or not _accepts_arguments(signature, 1)
        )
        return cls(function, takes_x, task_label if takes_x else None)

    def __call__(self, inputs: tuple[Params, Covariates]) -> Any:
        params, x = inputs
        x = x if self.task_label is None else x | {"task": self.task_label}
        try:
            return self.function(params, x) if self.takes_x else self.function(params)
        except KeyError as error:
            raise ValueError(
                f"{self.__name__} asks for {error}, but params has {list(params)} and x has {list(x)}. "
                "Add it to the model's params or covariates."
            ) from error
        except (TypeError, IndexError, ValueError) as error:
            if self.takes_x and (names := find_index_covariates(functools.partial(self.function, params), x)):
                raise ValueError(
                    f"{self.__name__} needs integers for the covariates {names}, but covariates are floats. "
                    f"Write x[{names[0]!r}].astype(int), as in "
                    f"jnp.asarray(table)[x[{names[0]!r}].astype(int)]."
                ) from error
            raise

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", "The function")


def _accepts_arguments(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


class PreparedModel(NamedTuple):
    """A model that is validated and traced for host calls."""

    objective: Likelihood
    build_design: DesignBuilder


class PrepareContext(NamedTuple):
    """What `prepare` passes to the inspection of each task."""

    limits: dict[str, Float[np.ndarray, "2 *shape"]]  # each parameter's bounds
    has_choices: bool  # whether any data set has `Demonstrations`
    requires_noise: bool  # whether every allowed action needs a positive probability


class InspectedTask(NamedTuple):
    task: Task
    spec: TaskSpec
    preference_predictor: Source | None = None


class BaseModel:
    """Choice probabilities that depend on parameters. `Model` and `Heuristic` implement it."""

    params: Mapping[str, Param]
    covariates: Sequence[str]
    choice: Choice

    def _get_per_task_arguments(self) -> list[Any]:
        """The arguments that may be dicts keyed by task label."""
        raise NotImplementedError

    def _build_task(self, label: Hashable, bind: BindFunction) -> Task:
        raise NotImplementedError

    def _inspect_task(
        self, task: Any, params: Params, x: Covariates, context: PrepareContext | None
    ) -> InspectedTask:
        """Validate `task` at `params` and `x`. `context` is None if the model's functions are untraced."""
        raise NotImplementedError

    def _get_components(self) -> list[Any]:
        """The components whose string fields are names of parameters."""
        return list(ChoiceLayers.from_choice(self.choice).layers)

    def _list_covariate_columns(self) -> list[str]:
        """The names of the numeric values in x."""
        return [name for name in self.covariates if name != "task"]

    def _check_fields(self) -> None:
        if not isinstance(self.params, Mapping) or not self.params:
            raise ValueError("params must be a dict of at least one parameter, like {'cost': Param(0, 10)}.")
        for name, param in self.params.items():
            if not isinstance(param, Param):
                raise ValueError(f"params[{name!r}] is {param!r}; pass a dsirl.Param(low, high).")
        covariates = (self.covariates,) if isinstance(self.covariates, str) else tuple(self.covariates)
        vars(self).update(params=dict(self.params), covariates=covariates)
        for component in self._get_components():
            for name in vars(component).values():
                if isinstance(name, str) and name not in self.params:
                    raise ValueError(
                        f"{component} names a parameter, but params has {list(self.params)}; add it."
                    )
        label_lists = [list(value) for value in self._get_per_task_arguments() if isinstance(value, Mapping)]
        if any(not labels or set(labels) != set(label_lists[0]) for labels in label_lists):
            raise ValueError(
                f"The model's tasks are {' and '.join(map(str, label_lists))}; list the same in each."
            )

    def _wrap_function(self, function: Any, label: Hashable) -> UserFunction:
        function = function[label] if isinstance(function, Mapping) else function
        return UserFunction.wrap(function, label, bool(self._list_covariate_columns()))

    def _list_task_labels(self, datasets: Sequence[Rows]) -> list[Hashable]:
        for argument in self._get_per_task_arguments():
            if isinstance(argument, Mapping):
                return list(argument)
        if "task" not in self.covariates:
            return [None]
        return list(dict.fromkeys(label for data in datasets for label in data.groups("task")[0]))

    @property
    def labels(self) -> list[str]:
        """The display label of each scalar parameter."""
        return list(self._labels)

    @functools.cached_property
    def _labels(self) -> tuple[str, ...]:
        return tuple(label for name, param in self.params.items() for label in param.make_labels(name))

    def validate_params(self, params: Mapping[str, ArrayLike]) -> Params:
        if params.keys() != self.params.keys():
            raise ValueError(f"The parameters given are {list(params)}; pass exactly {list(self.params)}.")
        values = {name: jnp.asarray(params[name]) * 1.0 for name in self.params}
        for name, value in values.items():
            if value.shape != (shape := self.params[name].shape):
                raise ValueError(f"{name} has shape {value.shape}; the model needs {shape}.")
        return values

    def log_prior(self, params: Mapping[str, ArrayLike]) -> Float[Array, ""]:
        """The sum of the parameters' log prior densities. One that has no prior adds nothing."""
        return _LogPrior(tuple(self.params.items()))(self.validate_params(params))

    def prepare(self, datasets: Sequence[Rows], *, noisy: bool = True) -> PreparedModel:
        """Validate the model, and trace its functions in float64.

        Args:
            datasets: The data sets that determine the covariates' shapes and, if need be, the task labels.
            noisy: Reject an agent that gives probability 0 to suboptimal choices.
        """
        tables = self._select_tables(datasets)
        space = ParameterSpace.from_params(self.params)
        start = space.decode(space.start)
        has_choices = any(isinstance(table, Demonstrations) for table in tables)
        context = PrepareContext(space.split_by_name(space.limits), has_choices, noisy and has_choices)
        with float64_scope():
            predictor, build_design = self._assemble_predictor(start, tables, context)
            has_prior = any(param.prior is not None for param in self.params.values())
            prior = TracedFunction.of(_LogPrior(tuple(self.params.items())), start) if has_prior else None
        is_discontinuous = any(spec.is_discontinuous for spec in build_design.task_specs.values())
        cost = ITERATION_COST if any(spec.is_iterative for spec in build_design.task_specs.values()) else 1
        return PreparedModel(Likelihood(space, predictor, prior, is_discontinuous, cost), build_design)

    def _select_tables(self, datasets: Sequence[Rows]) -> list[Table]:
        """The tables that have all of the model's covariates. Raises a ValueError if there are none."""
        for data in datasets:
            check_data(data)
        names = self._list_covariate_columns()
        tables = [table for data in datasets for table in data.tables()]
        # A data set that lacks a covariate fails when its design is built, and must not fail the others.
        complete = [table for table in tables if get_available_covariates(table).keys() >= {*names}]
        if not complete:
            check_covariates(names, get_available_covariates(tables[0]))
        return complete

    def _assemble_predictor(
        self, params: Params, tables: Sequence[Table], context: PrepareContext | None
    ) -> tuple[Predictor, DesignBuilder]:
        """With a `context`, the model's functions are traced and tasks of one shape are stacked."""
        dtypes: dict[str, np.dtype] = {
            name: np.dtype(np.int64 if name == "state" else np.float64)
            for name in self._list_covariate_columns()
        }
        layers = ChoiceLayers.from_choice(self.choice)
        labels = self._list_task_labels(tables)
        traces: dict[Hashable, TracedFunction] = {}

        def bind(function: UserFunction, x: Covariates) -> Any:
            if context is None:
                return function
            # Tasks share the trace of a function that does not receive their labels.
            if (key := (id(function.function), function.task_label)) not in traces:
                traces[key] = TracedFunction.of(function, (params, x))
            return traces[key]

        @functools.cache
        def bind_layers(*shape: int) -> Any:
            if not layers.layers:
                return None
            if context is None:
                return layers
            return TracedFunction.of(layers, (params, np.zeros(shape), np.ones(shape, bool)))

        def bind_row_layers(spec: TaskSpec) -> Any:
            # Only a plain horizon is cheap enough that its unobserved rows are a large share of the work.
            if (
                context is None
                or spec.is_iterative
                or dtypes
                or len(labels) > 1
                or layers.uses_previous_action
            ):
                return None
            is_usable = layers.layers and is_row_independent(layers, params, spec.num_actions)
            return bind_layers(1, spec.num_actions) if is_usable else None

        choice_predictors, preference_predictors, specs = [], [], {}
        for label, x in _find_example_covariates(tables, labels, dtypes).items():
            task = self._build_task(label, functools.partial(bind, x=x))
            task, spec, preference_predictor = self._inspect_task(task, params, x, context)
            specs[label] = spec
            choice_predictors.append(
                ChoicePredictor(
                    task, bind_layers(spec.num_policy_rows, spec.num_actions), bind_row_layers(spec)
                )
            )
            if preference_predictor is not None:
                preference_predictors.append(preference_predictor)
        sources = [*choice_predictors, *preference_predictors]
        predictor = Predictor.from_sources(sources, stack=context is not None)
        return predictor, DesignBuilder(specs, dtypes, layers.uses_previous_action)


def _find_example_covariates(
    tables: Sequence[Table], labels: Sequence[Hashable], dtypes: dict[str, np.dtype]
) -> dict[Hashable, Covariates]:
    """For each label, the covariates of the task's first row; or if it has none, of the first row of all."""
    first_rows: dict[Hashable, tuple[Table, int]] = {}
    for table in tables if dtypes and labels[0] is not None else ():
        if first_rows.keys() >= {*labels}:
            break
        if table.tasks is not None:
            for label, rows in table.rows_by("task").items():
                first_rows.setdefault(label, (table, rows[0]))

    def read_row(table: Table, row: int) -> Covariates:
        columns = get_available_covariates(table)
        return {name: np.array(columns[name][row], dtype) for name, dtype in dtypes.items()}

    return {label: read_row(*first_rows.get(label, (tables[0], 0))) for label in labels}


@dataclasses.dataclass(frozen=True)
class _LogPrior:
    params: tuple[tuple[str, Param], ...]
    __name__ = "A prior"

    def __call__(self, values: Params) -> Float[Array, ""]:
        return jnp.stack([param.log_prior(values[name]) for name, param in self.params]).sum()


def log_likelihood(
    model: BaseModel, params: Mapping[str, ArrayLike], data: Rows, *, by: Grouping | None = None
) -> Float[Array, "*num_groups"]:
    """The log-probability of the choices, given their states. Pure JAX in `params`; NaN if a plan fails.

    Args:
        model: A `Model` or a `Heuristic`.
        params: A value for each of its parameters.
        data: The choices.
        by: `None` for the sum; "row", "episode", "subject" or "task" for one number each, sorted by label.
    """
    check_model(model)
    values = model.validate_params(params)
    predictor, build_design = model._assemble_predictor(values, model._select_tables([data]), None)
    design = build_design(data)
    log_probs = predictor(values, design.conditions).log_probs
    if by is None:
        return sum_log_probs(jnp.asarray(design.count_choices().counts, log_probs.dtype), log_probs)
    labels, group_indices = data.groups(by)
    # Copies, so that JAX does not tie the design's arrays to one precision.
    rows, flat_indices, weights = copy_to_numpy(design.observations)
    return jax.ops.segment_sum(weights * log_probs.ravel()[flat_indices], group_indices[rows], len(labels))


def check_model(model: Any) -> None:
    if not isinstance(model, BaseModel):
        raise ValueError(
            f"Expected a model but got {type(model).__name__}; build one with dsirl.Model(...), "
            "or for a function that gives log-probabilities, dsirl.Heuristic(...)."
        )


def check_data(data: Any) -> None:
    if not isinstance(data, Rows):
        raise ValueError(
            f"Expected Demonstrations or Preferences but got {type(data).__name__}; "
            "build them with dsirl.Demonstrations.from_arrays, from_frame or from_csv."
        )
