"""`Design`: the choice context of each row of a data set, and the conditions to plan for."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from dsirl.data import Grouping, Preferences, Rows
from dsirl.models.prediction import Conditions

MAX_COUNTS = 2**27  # contexts times alternatives: one gigabyte per array
# Up to this many conditions, padding costs less than compiling for another shape.
MAX_FREELY_PADDED_CONDITIONS = 64

Shapes = list[tuple[int, ...]]


class ChoiceCounts(NamedTuple):
    """The sufficient statistics of a data set."""

    counts: Float[Any, "*batch num_contexts num_alternatives"]
    conditions: Conditions


class DesignBlock(NamedTuple):
    """The choices of one task; or its pairs, each of which is a condition with one context."""

    rows: Int[np.ndarray, "num_block_rows"]
    inputs: dict[str, Any]  # of the block's source; the first value has one element per condition
    condition_indices: Int[np.ndarray, "num_block_rows"]
    context_indices: Int[np.ndarray, "num_block_rows"]  # within the row's condition
    contexts_per_condition: int
    num_actions: int

    @property
    def num_conditions(self) -> int:
        return next(map(len, self.inputs.values()), 1)

    @property
    def num_contexts(self) -> int:
        return self.num_conditions * self.contexts_per_condition


class Observations(NamedTuple):
    """The chosen alternatives: one per row with weight 1, or for a tied pair, two with weight 0.5."""

    rows: Int[np.ndarray, "num_observations"]
    flat_indices: Int[np.ndarray, "num_observations"]  # into the flattened (contexts, alternatives) table
    weights: Float[np.ndarray, "num_observations"]


@dataclasses.dataclass(frozen=True, eq=False)
class Design:
    """Maps the rows of `data` to the rows of a `Predictor`'s output."""

    data: Rows
    blocks: tuple[DesignBlock | None, ...]  # one per source of the predictor; None if it has no rows

    def __post_init__(self) -> None:
        if (size := math.prod(self.shape)) > MAX_COUNTS:
            raise ValueError(
                f"The data have {self.num_conditions:,} distinct tasks and "
                f"covariates, whose plans hold {size:,} probabilities; the limit is {MAX_COUNTS:,}. "
                "Round the covariates, so that rows share a plan."
            )

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        """The numbers of contexts and of alternatives."""
        return self.block_offsets[-1], max(block.num_actions for block in self.blocks if block)

    @property
    def num_conditions(self) -> int:
        return sum(block.num_conditions for block in self.blocks if block)

    @property
    def conditions(self) -> Conditions:
        return tuple(None if block is None else block.inputs for block in self.blocks)

    @functools.cached_property
    def block_offsets(self) -> list[int]:
        """The index of each block's first context, followed by the number of contexts."""
        return [0, *itertools.accumulate(block.num_contexts if block else 0 for block in self.blocks)]

    @functools.cached_property
    def contexts(self) -> Int[np.ndarray, "num_rows"]:
        """The index of each row's context."""
        contexts = np.empty(len(self.data), int)
        for block, offset in zip(self.blocks, self.block_offsets, strict=False):
            if block:
                condition_offsets = block.condition_indices * block.contexts_per_condition
                contexts[block.rows] = offset + condition_offsets + block.context_indices
        return contexts

    @functools.cached_property
    def observations(self) -> Observations:
        columns = []
        row_offset = 0
        for table in self.data.tables():
            if isinstance(table, Preferences):
                segment_weights = np.stack([1 - table.labels, table.labels], axis=1)
                rows, alternatives = np.nonzero(segment_weights)
                weights = segment_weights[rows, alternatives]
            else:
                rows, alternatives = np.arange(len(table)), table.actions  # type: ignore[attr-defined]
                weights = np.ones(len(table))
            columns.append((row_offset + rows, alternatives, weights))
            row_offset += len(table)
        rows, alternatives, weights = map(np.concatenate, zip(*columns, strict=True))
        return Observations(rows, self.contexts[rows] * self.shape[1] + alternatives, weights)

    def count_choices(self, row_weights: Float[np.ndarray, "num_rows"] | None = None) -> ChoiceCounts:
        """Count each row once, or `row_weights` times."""
        rows, flat_indices, weights = self.observations
        if row_weights is not None:
            weights = weights * row_weights[rows]
        counts = np.bincount(flat_indices, weights, math.prod(self.shape))
        return ChoiceCounts(counts.reshape(self.shape), self.conditions)

    def count_choices_by(self, by: Grouping | None) -> sparse.csr_array:
        """One row of flattened counts per group. A sparse product skips the -inf of unchosen alternatives."""
        rows, flat_indices, weights = self.observations
        groups = np.zeros_like(rows) if by is None else self.data.groups(by)[1][rows]
        shape = groups.max() + 1, math.prod(self.shape)
        return sparse.csr_array((weights, (groups, flat_indices)), shape=shape)

    def sum_by_row(
        self, log_probs: Float[np.ndarray, "num_contexts num_alternatives"]
    ) -> Float[np.ndarray, "num_rows"]:
        """The log-likelihood of each row."""
        rows, flat_indices, weights = self.observations
        return np.bincount(rows, weights * log_probs.ravel()[flat_indices])

    def pad_like(self, templates: Sequence[DesignBlock | None]) -> Self:
        """Pad the inputs of each block to the shapes of its template, which replaces a missing block."""
        blocks = tuple(map(_pad_block_like, self.blocks, templates))
        if all(new is old for new, old in zip(blocks, self.blocks, strict=True)):
            return self
        return dataclasses.replace(self, blocks=blocks)


def pad_to_buckets(designs: Sequence[Design]) -> list[Design]:
    """Pad designs of similar size to one shape, so that they share a compiled program."""
    padded = list(designs)
    sizes = [design.num_conditions for design in designs]
    remaining = sorted(range(len(designs)), key=sizes.__getitem__, reverse=True)
    while remaining:
        max_size = sizes[remaining[0]]
        bucket = [
            index for index in remaining if max_size <= max(4 * sizes[index], MAX_FREELY_PADDED_CONDITIONS)
        ]
        blocks_by_source = zip(*(designs[index].blocks for index in bucket), strict=True)
        templates = list(map(_make_template, blocks_by_source))
        for index in bucket:
            padded[index] = designs[index].pad_like(templates)
        remaining = remaining[len(bucket) :]
    return padded


def _make_template(blocks: Sequence[DesignBlock | None]) -> DesignBlock | None:
    """A block without rows, whose inputs are at least as large as those of all `blocks`."""
    present = list(filter(None, blocks))
    if not present:
        return None
    max_shapes = [
        map(max, zip(*shapes, strict=True)) for shapes in zip(*map(_get_input_shapes, present), strict=True)
    ]
    template = _pad_inputs(present[0], [(_round_up_length(length), *rest) for length, *rest in max_shapes])
    empty = np.zeros(0, int)
    return template._replace(rows=empty, condition_indices=empty, context_indices=empty)


def _round_up_length(length: int) -> int:
    """Keep three significant bits: similar lengths then coincide, and padding adds at most a quarter."""
    step = 2 ** max(length.bit_length() - 3, 0)
    return -(-length // step) * step


def _pad_block_like(block: DesignBlock | None, template: DesignBlock | None) -> DesignBlock | None:
    if block is None or template is None:
        return template
    return _pad_inputs(block, _get_input_shapes(template))


def _get_input_shapes(block: DesignBlock) -> Shapes:
    return [array.shape for array in jax.tree.leaves(list(block.inputs.values()))]


def _pad_inputs(block: DesignBlock, shapes: Shapes) -> DesignBlock:
    if _get_input_shapes(block) == shapes:
        return block
    # Flattening the dict itself would sort its keys, and `num_conditions` depends on their order.
    arrays, structure = jax.tree.flatten(list(block.inputs.values()))
    values = jax.tree.unflatten(structure, map(_repeat_edges, arrays, shapes))
    return block._replace(inputs=dict(zip(block.inputs, values, strict=True)))


def _repeat_edges(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`np.pad(mode="edge")` up to `shape`, without its overhead on small arrays."""
    for axis, length in enumerate(shape):
        if length != array.shape[axis]:
            array = array.take(np.arange(length), axis, mode="clip")
    return array
