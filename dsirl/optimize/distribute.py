"""Split any number of data sets into batches of bounded memory, and share them out among the processes."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from dsirl.optimize.checkpoint import deserialize, serialize
from dsirl.optimize.result import OptimizeResult
from dsirl.solvers.devices import backend, even_chunk, exchanged

# Data sets times the size of a table, or of a design's values if that is larger.
BATCH_ELEMENTS = {"cpu": 2**22, "accelerator": 2**25}
MIN_ELEMENTS_PER_DATASET = 2**12


def split_into_batches(indices: Sequence[int], table_size: int) -> list[Sequence[int]]:
    most = max(BATCH_ELEMENTS[backend()] // max(table_size, MIN_ELEMENTS_PER_DATASET), 1)
    size = even_chunk(len(indices), most)
    return [indices[first : first + size] for first in range(0, len(indices), size)]


def share_among_processes(
    search: Callable[[Sequence[int]], list[OptimizeResult]], indices: Sequence[int]
) -> OptimizeResult:
    """Call `search` on this process's share of `indices`. Every process gets the results for all of them."""
    if not 1 < jax.process_count() <= len(indices):
        return _concatenate(search(indices))
    share = np.array_split(np.array(indices), jax.process_count())[jax.process_index()]
    return _concatenate(list(map(deserialize, exchanged(serialize(_concatenate(search(share.tolist())))))))


def _concatenate(parts: Sequence[Sequence[np.ndarray]]) -> OptimizeResult:
    return OptimizeResult(*map(np.concatenate, zip(*parts, strict=True)))
