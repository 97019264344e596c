"""The likelihood of every one of a set of hypotheses, a chunk at a time."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from dsirl._utils.progress import ProgressCallback
from dsirl.arrays import check_count
from dsirl.data import Grouping
from dsirl.models.base import BaseModel
from dsirl.models.certified import predict_all
from dsirl.models.design import Design
from dsirl.models.likelihood import Likelihood
from dsirl.models.parameters import Param
from dsirl.solvers.status import Status

MAX_NUMBERS = 2**28  # hypotheses times entries, and hypotheses times groups: 2 GB each

Hypotheses = dict[str, Float[np.ndarray, "hypotheses *shape"]]


def listed(model: BaseModel, hypotheses: Any) -> Hypotheses:
    """Check a set that the user gave."""
    if not isinstance(hypotheses, Mapping) or hypotheses.keys() != model.params.keys():
        raise ValueError(f"hypotheses must be a dict with an array for each of {list(model.params)}.")
    found = {name: _values(name, hypotheses[name], param) for name, param in model.params.items()}
    if len({len(values) for values in found.values()}) > 1:
        lengths = {name: len(values) for name, values in found.items()}
        raise ValueError(
            f"The lengths differ: {lengths}. For every combination of values, pass them as `grid`."
        )
    return found


def gridded(model: BaseModel, grid: Any) -> Hypotheses:
    """Every combination of each parameter's values, or of so many values of each entry, bound to bound."""
    grid = grid if isinstance(grid, Mapping) else dict.fromkeys(model.params, grid)
    if grid.keys() != model.params.keys():
        raise ValueError(f"grid has {list(grid)}; give it exactly {list(model.params)}, or pass one number.")
    counts = {name: check_count("grid", it) for name, it in grid.items() if np.ndim(it) == 0}
    entries = {name: len(param.make_labels(name)) for name, param in model.params.items()}
    sizes = [counts[name] ** entries[name] if name in counts else len(grid[name]) for name in entries]
    if math.prod(sizes) > (most := MAX_NUMBERS // len(model.labels)):
        raise ValueError(
            f"The grid has {math.prod(sizes):,} hypotheses; the limit is {most:,}. "
            "Use fewer values, or sample from dsirl.log_density."
        )
    axes = {
        name: _spaced(name, param, counts[name]) if name in counts else _values(name, grid[name], param)
        for name, param in model.params.items()
    }
    picks = np.unravel_index(np.arange(math.prod(sizes)), sizes)
    return {name: values[pick] for (name, values), pick in zip(axes.items(), picks, strict=True)}


def _spaced(name: str, param: Param, count: int) -> Float[np.ndarray, "values *shape"]:
    ends = np.array([np.broadcast_to(it, param.shape).ravel() for it in (param.low, param.high)], float)
    if not np.isfinite(ends).all() or (param.log and np.min(ends) <= 0):
        raise ValueError(
            f"{name} has no bounds to lay a grid between. Give it some, or list its values in `grid`."
        )
    spaced: Any = np.geomspace if param.log else np.linspace
    axes = spaced(*ends, count).T
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, *param.shape)  # type: ignore[misc]


def _values(name: str, values: Any, param: Param) -> Float[np.ndarray, "values *shape"]:
    values = np.array(values, float)
    if values.shape[1:] != param.shape or not values.ndim or not len(values) or not np.isfinite(values).all():
        raise ValueError(
            f"The values of {name} have shape {values.shape}. Pass finite numbers, at least one value of "
            f"shape {param.shape} along the first axis."
        )
    return values


class Weighed(NamedTuple):
    log_likelihoods: Float[np.ndarray, "groups hypotheses"]  # -inf where there is no plan
    statuses: Int[np.ndarray, "hypotheses"]
    is_possible: Any  # for each row, whether any hypothesis allows it


def weigh_all(
    objective: Likelihood,
    design: Design,
    hypotheses: Hypotheses,
    by: Grouping | None,
    watch: ProgressCallback,
) -> Weighed:
    """Each hypothesis is planned for once, however many groups there are."""
    size = len(next(iter(hypotheses.values())))
    counts = design.count_choices_by(by)
    if (numbers := size * counts.shape[0]) > MAX_NUMBERS:
        raise ValueError(
            f"A posterior for each {by} would hold {numbers:,} numbers; the limit is {MAX_NUMBERS:,}. "
            "Use fewer hypotheses, or split the data."
        )
    made, places = np.unique(design.observations.flat_indices, return_inverse=True)
    counts = counts[:, made]
    found, statuses = np.empty((counts.shape[0], size)), np.empty(size, np.int8)
    is_possible = np.zeros(len(made), bool)

    watch(begun=size)
    chunks = predict_all(objective.predictor, hypotheses, design.conditions, math.prod(design.shape))
    for own, (log_probs, status, _) in chunks:
        statuses[own] = status
        chosen = np.asarray(log_probs).reshape(len(log_probs), -1).T[made]
        chosen[:, statuses[own] != Status.CONVERGED] = -np.inf
        found[:, own] = counts @ chosen
        is_possible |= (chosen > -np.inf).any(axis=1)
        watch(finished=len(log_probs))
    return Weighed(found, statuses, np.bincount(design.observations.rows, ~is_possible[places]) == 0)


def log_priors(
    objective: Likelihood, hypotheses: Hypotheses, weights: Any
) -> Float[np.ndarray, "hypotheses"]:
    """Up to a constant: from weights, or else from the parameters' prior densities."""
    size = len(next(iter(hypotheses.values())))
    if weights is not None:
        weights = np.asarray(weights, float)
        if weights.shape != (size,) or not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
            raise ValueError(
                f"prior must be {size:,} weights, one a hypothesis, none negative and not all 0."
            )
        with np.errstate(divide="ignore"):
            return np.log(weights)
    if objective.prior is None:
        return np.zeros(size)
    with jax.enable_x64(True):
        densities = np.array(jax.vmap(objective.prior)(jax.tree.map(np.array, hypotheses)))
    if not np.isfinite(densities.max()):
        raise ValueError(
            "The priors' density is infinite or NaN at a hypothesis, or 0 at all. Move the grid."
        )
    return densities
