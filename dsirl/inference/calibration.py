"""The distribution of a likelihood ratio if the simpler model is true, by parametric bootstrap."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from dsirl._utils.progress import ProgressCallback
from dsirl.arrays import own_stream
from dsirl.inference.estimates import Estimate, estimate_all
from dsirl.inference.replicas import Replicator
from dsirl.models.design import pad_to_buckets
from dsirl.models.design_builder import DesignBuilder
from dsirl.optimize.result import SAME_VALUE
from dsirl.solvers.devices import even_chunk

ROWS_AT_ONCE = 2**23


def ratio(null: Estimate, rival: Estimate) -> float:
    """Twice the rival's gain in log-likelihood; NaN unless both searches finished."""
    return 2 * (rival.log_likelihood - null.log_likelihood) if null.converged and rival.converged else np.nan


def null_ratios(
    estimates: Sequence[Estimate],
    design_builders: Sequence[DesignBuilder],
    draws: int,
    seed: int,
    watch: ProgressCallback,
) -> Float[np.ndarray, "draws"]:
    """The ratio on data that are drawn from the first estimate, and searched as the real data were."""
    replicator = Replicator(estimates[0], design_builders[0])
    chunk = even_chunk(draws, max(ROWS_AT_ONCE // len(estimates[0].task.design.data), 1))
    ratios: list[float] = []
    for first in range(0, draws, chunk):
        numbers = range(first, min(first + chunk, draws))
        replicas = [replicator.draw(own_stream(seed, "replica", number)) for number in numbers]
        refits = []
        for estimate, build_design in zip(estimates, design_builders, strict=True):
            _, *designs = pad_to_buckets([estimate.task.design, *map(build_design, replicas)])
            # The real data were fitted under transitions with a sampling error, and so is each draw.
            objectives = [estimate.objective.resample_transitions(seed, number) for number in numbers]
            tasks = [
                dataclasses.replace(estimate.task, objective=objective, design=design)
                for objective, design in zip(objectives, designs, strict=True)
            ]
            refits.append(estimate_all(tasks, watch))
        ratios += map(ratio, *refits)
    return np.array(ratios)


def p_value(observed: float, drawn: Float[np.ndarray, "draws"]) -> float:
    """A draw that ties, as far as a search can tell, or whose search failed, counts against rejection."""
    return float(1 + np.sum(~(drawn < observed - 2 * SAME_VALUE))) / (1 + len(drawn))
