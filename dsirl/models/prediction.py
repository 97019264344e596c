"""`Predictor`: a model as a pytree that maps parameters to log-probabilities inside a compiled program.

Its output has one row per choice context: for each task in turn, each condition (a distinct value of the
covariates), each previous action if a choice layer uses it, and each policy row (a state, at a time if there
is a horizon). Its columns are the actions of the task that has the most. These rows are followed by one row
per pair of segments, with a column for each segment.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dsirl.arrays import PyTree
from dsirl.data import Demonstrations
from dsirl.solvers.status import Status

Params = dict[str, Any]
Covariates = dict[str, Any]
# The inputs of each source, such as its conditions' covariates; `None` if the data have no rows for it.
Conditions = tuple[dict[str, Any] | None, ...]


class SearchSettings(NamedTuple):
    """Requests an optimizer's plans: warm-started, and finite but approximate where the status is CYCLES."""

    guess: Any  # None, or the `values` of an earlier prediction for conditions of the same shapes
    tolerance: Any
    contexts: Any = None  # the indices of the only rows to return; None for all


class Prediction(NamedTuple):
    # NaN if the status is a failure, except for CYCLES under `SearchSettings`.
    log_probs: Float[Array, "num_contexts num_alternatives"]
    status: Int[Array, ""]
    values: Any = ()  # a pytree of float arrays to pass as the next `guess`; () without `SearchSettings`


class TaskPolicy(NamedTuple):
    log_probs: Float[Array, "num_policy_rows num_actions"]
    allowed: Bool[Array, "num_policy_rows num_actions"]
    status: Int[Array, ""]
    values: Any


class Task(PyTree):
    """Computes the policy of one task, before any choice layer: with `search.contexts`, only those rows."""

    def __call__(self, params: Params, x: Covariates, search: SearchSettings | None) -> TaskPolicy:
        raise NotImplementedError

    @property
    def has_estimated_transitions(self) -> bool:
        return False

    def resample_transitions(self, seed: int, draw: int) -> Self:
        """Return the task under one draw from the sampling distribution of its transitions."""
        return self


class TaskSpec(NamedTuple):
    """The properties of a task that the host needs to build a design."""

    num_policy_rows: int
    num_actions: int
    # Returns the policy row of each choice, or raises a ValueError.
    index_rows: Callable[[Demonstrations], Int[np.ndarray, "num_rows"]]
    is_discontinuous: bool = False  # the likelihood, as a function of the parameters
    # With a preference model: maps (pairs, x, condition_indices) to the inputs of its predictor.
    encode_pairs: Callable[..., dict[str, Any]] | None = None
    is_iterative: bool = False  # whether a prediction needs a fixed point


class Source(PyTree):
    """Predicts one block of rows: the choices of one task, or its pairs."""

    task: Any

    def __call__(
        self, params: Params, inputs: dict[str, Any], search: SearchSettings | None = None
    ) -> Prediction:
        raise NotImplementedError


class ChoicePredictor(Source):
    layers: Any  # a function with the signature of `ChoiceLayers`, or None
    row_layers: Any = None  # the same for a table of one row, if the layers treat each row alone

    def __call__(
        self, params: Params, inputs: Covariates, search: SearchSettings | None = None
    ) -> Prediction:
        def predict_condition(x: Covariates, search: SearchSettings | None) -> Prediction:
            log_probs, allowed, status, values = self.task(params, x, search)
            if self.layers is not None and search is not None and search.contexts is not None:
                apply_to_rows = jax.vmap(lambda row, mask: self.row_layers((params, row[None], mask[None])))
                log_probs = apply_to_rows(log_probs, allowed)
            elif self.layers is not None:
                log_probs = self.layers((params, log_probs, allowed))
            return Prediction(log_probs, status, values)

        log_probs, statuses, values = map_conditions(predict_condition, inputs, search)
        return Prediction(log_probs.reshape(-1, log_probs.shape[-1]), combine_statuses(statuses), values)


class SourceStack(PyTree):
    """Sources of one structure and shape, which are traced and compiled once."""

    source: Source  # each leaf has a leading axis over `indices`, unless there is only one
    indices: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # into `Conditions`

    @classmethod
    def from_sources(cls, sources: Sequence[Source], indices: Sequence[int]) -> Self:
        members = [sources[index] for index in indices]
        if len(members) == 1:
            return cls(members[0], tuple(indices))
        return cls(jax.tree.map(lambda *leaves: np.stack(leaves), *members), tuple(indices))

    def select(self, indices: Sequence[int]) -> Self:
        """The stack of a subset of `self.indices`."""
        if tuple(indices) == self.indices:
            return self
        positions = np.array([self.indices.index(index) for index in indices])
        selector = positions if len(positions) > 1 else int(positions[0])
        return type(self)(jax.tree.map(lambda leaf: leaf[selector], self.source), tuple(indices))

    def __call__(self, params: Params, conditions: Conditions, search: SearchSettings | None) -> Prediction:
        """The concatenated rows of its sources, whose `conditions` must have equal shapes."""
        inputs: list[Any] = [conditions[index] for index in self.indices]
        if len(inputs) == 1:
            return self.source(params, inputs[0], search)

        def predict_source(_: None, element: tuple) -> tuple[None, Any]:
            source, source_inputs, guess = element
            return None, source(params, source_inputs, _replace_guess(search, guess))

        stacked_inputs = jax.tree.map(lambda *leaves: jnp.stack(leaves), *inputs)
        elements = self.source, stacked_inputs, _get_guess(search)
        # This is `lax.map`, which cannot infer the length if `elements` has no leaves.
        _, (log_probs, statuses, values) = jax.lax.scan(predict_source, None, elements, len(inputs))
        return Prediction(log_probs.reshape(-1, log_probs.shape[-1]), combine_statuses(statuses), values)


class Predictor(PyTree):
    """Its sources are a `ChoicePredictor` per task, followed by any `PreferencePredictor` per task."""

    stacks: tuple[SourceStack, ...]

    @classmethod
    def from_sources(cls, sources: Sequence[Source], *, stack: bool) -> Self:
        """`stack` requires that all leaves of `sources` are NumPy arrays."""
        indices = range(len(sources))
        groups = _group_by_shape(sources, indices) if stack else [[index] for index in indices]
        return cls(tuple(SourceStack.from_sources(sources, group) for group in groups))

    def get_task(self, index: int) -> Any:
        """The `Task` at this index in the model's list of tasks."""
        return self._get_source(index).task

    def map_tasks(self, function: Callable[[Task], Task]) -> Self:
        """Return the predictor of other tasks, each with the structure and shapes of the one it replaces."""
        sources = map(self._get_source, range(sum(len(stack.indices) for stack in self.stacks)))
        mapped = [source.replace(task=function(source.task)) for source in sources]
        return type(self)(tuple(SourceStack.from_sources(mapped, stack.indices) for stack in self.stacks))

    def _get_source(self, index: int) -> Source:
        return next(stack for stack in self.stacks if index in stack.indices).select([index]).source

    def __call__(
        self, params: Params, conditions: Conditions, search: SearchSettings | None = None
    ) -> Prediction:
        """Predict from certified plans; or with `search`, from an optimizer's plans."""
        stacks = [
            stack.select(group)
            for stack in self.stacks
            for group in _group_by_shape(conditions, stack.indices)
        ]
        if search is not None and search.contexts is not None and not _can_select_rows(stacks, conditions):
            prediction = self(params, conditions, search._replace(contexts=None))
            return prediction._replace(log_probs=prediction.log_probs[search.contexts])
        guesses = _get_guess(search) or [None] * len(stacks)
        predictions = [
            stack(params, conditions, _replace_guess(search, guess))
            for stack, guess in zip(stacks, guesses, strict=True)
        ]
        log_probs = _concatenate_in_source_order(stacks, [block.log_probs for block in predictions])
        status = combine_statuses(jnp.stack([block.status for block in predictions]))
        values = () if search is None else tuple(block.values for block in predictions)

        has_one_source = sum(len(stack.indices) for stack in stacks) == 1
        if has_one_source and not any(conditions) and getattr(stacks[0].source, "layers", None) is None:
            return Prediction(log_probs, status, values)
        # A NaN in any context, even an unobserved one, fails the whole parameter vector.
        has_nan = jnp.isnan(log_probs).any()
        expects_finite = (status == Status.CONVERGED) | ((status == Status.CYCLES) & (search is not None))
        status = jnp.where(has_nan & expects_finite, Status.INVALID_INPUT, status)
        return Prediction(jnp.where(has_nan, jnp.nan, log_probs), status, values)


def map_conditions(
    function: Callable[[Covariates, SearchSettings | None], Any], x: Covariates, search: SearchSettings | None
) -> Any:
    """Vectorize `function` over the leading axis of `x` and of the guess. If `x` is empty, call it once."""
    if not x:
        return function({}, search)
    return jax.vmap(lambda row, guess: function(row, _replace_guess(search, guess)))(x, _get_guess(search))


def combine_statuses(statuses: Int[Array, "*shape"]) -> Int[Array, ""]:
    """One status for all. CYCLES marks a usable approximation, so any other failure takes precedence."""
    if jnp.size(statuses) == 1:
        return jnp.reshape(statuses, ())
    failure = jnp.where(statuses == Status.CYCLES, int(Status.CONVERGED), statuses).max()
    return jnp.where(failure == Status.CONVERGED, statuses.max(), failure)


def _can_select_rows(stacks: Sequence[SourceStack], conditions: Conditions) -> bool:
    """Whether contexts are the rows of one plan's policy, and the others need not be computed."""
    if len(stacks) > 1 or len(stacks[0].indices) > 1 or any(conditions):
        return False
    source = stacks[0].source
    return isinstance(source, ChoicePredictor) and (source.layers is None or source.row_layers is not None)


def _get_guess(search: SearchSettings | None) -> Any:
    return None if search is None else search.guess


def _replace_guess(search: SearchSettings | None, guess: Any) -> SearchSettings | None:
    return None if search is None else search._replace(guess=guess)


def _group_by_shape(trees: Sequence[Any], indices: Iterable[int]) -> list[list[int]]:
    """Partition `indices` by the structure, shapes and dtypes of their `trees`, skipping any that is None."""
    groups: dict[Hashable, list[int]] = {}
    for index in indices:
        if trees[index] is not None:
            leaves, structure = jax.tree.flatten(trees[index])
            key = structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
            groups.setdefault(key, []).append(index)
    return list(groups.values())


def _concatenate_in_source_order(
    stacks: Sequence[SourceStack], tables: Sequence[Float[Array, "_ _"]]
) -> Float[Array, "num_contexts num_alternatives"]:
    width = max(table.shape[1] for table in tables)
    tables = [
        jnp.pad(table, [(0, 0), (0, width - table.shape[1])], constant_values=-jnp.inf) for table in tables
    ]
    locations = sorted(
        (source_index, stack_index, position)
        for stack_index, stack in enumerate(stacks)
        for position, source_index in enumerate(stack.indices)
    )
    # One slice per run of consecutive sources from the same stack, so that the program stays small.
    slices = []
    for stack_index, run in itertools.groupby(locations, key=lambda location: location[1]):
        positions = [position for _, _, position in run]
        table = tables[stack_index]
        rows_per_source = len(table) // len(stacks[stack_index].indices)
        slices.append(table[positions[0] * rows_per_source : (positions[-1] + 1) * rows_per_source])
    return jnp.concatenate(slices)
