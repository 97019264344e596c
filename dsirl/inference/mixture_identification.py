"""What a mixture leaves unidentified because its subjects' types are unknown.

A type's weighted fit treats the memberships as known, so it cannot see a ridge along which they change. This
compares the outer product of the subjects' scores with the one that known types would give.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from dsirl.inference.estimates import Estimate
from dsirl.inference.mixture import MixtureState
from dsirl.planning import PlanningError

MAX_VARIANCE_INFLATION = 100  # of an identified quantity, over its variance with known types
MAX_SHARE_ERROR = 0.5  # a standard error that known types never give
MIN_TYPE_SIZE = 0.01  # in subjects; a smaller type is absent, and its share is on the bound 0
RELATIVE_STEP = 1e-4  # of the finite differences


class MixtureIdentification(NamedTuple):
    shares_identified: bool
    is_unidentified: list[Bool[np.ndarray, "_num_params"]]  # for each type


def identify_mixture(
    state: MixtureState, subject_of_row: Int[np.ndarray, "num_rows"]
) -> MixtureIdentification:
    num_subjects, num_types = state.membership.shape
    is_present = state.membership.sum(axis=0) > MIN_TYPE_SIZE
    membership = state.membership * is_present
    # The coordinates are the logarithms of the unnormalized shares, and then each type's parameters.
    stops = num_types + np.cumsum([len(estimate.point) for estimate in state.estimates])
    scores = np.zeros((num_subjects, num_types, stops[-1]))
    scores[..., :num_types] = (np.eye(num_types) - state.shares) * is_present
    for index in np.flatnonzero(is_present).tolist():
        type_scores = _compute_scores(state.estimates[index], subject_of_row)
        scores[:, index, stops[index] - type_scores.shape[1] : stops[index]] = type_scores

    weighted = (np.sqrt(membership)[..., None] * scores).reshape(-1, stops[-1])
    norms = np.linalg.norm(weighted, axis=0)
    scales = np.where(norms > 0, norms, 1)
    _, singular_values, directions = np.linalg.svd(weighted / scales, full_matrices=False)
    # What known types would not identify either is left to the types' own fits.
    is_regular = singular_values > 1e-6
    whitening = directions[is_regular].T / singular_values[is_regular] / scales[:, None]
    observed = np.einsum("st,stc->sc", membership, scores) @ whitening
    retained_fractions, axes = np.linalg.eigh(observed.T @ observed)

    gradients = np.eye(stops[-1])
    gradients[:num_types, :num_types] = np.diag(state.shares) - np.outer(state.shares, state.shares)
    components = (gradients @ whitening @ axes) ** 2
    variances = components @ (1 / retained_fractions.clip(min=1e-12))
    is_inflated = (norms > 0) & (variances > MAX_VARIANCE_INFLATION * components.sum(axis=1))
    shares_inflated, *by_type = np.split(is_inflated, [num_types, *stops[:-1]])
    is_imprecise = variances[:num_types].max() > MAX_SHARE_ERROR**2
    return MixtureIdentification(
        bool(is_present.sum() == 1 or not (shares_inflated.any() or is_imprecise)), by_type
    )


def _compute_scores(
    estimate: Estimate, subject_of_row: Int[np.ndarray, "num_rows"]
) -> Float[np.ndarray, "num_subjects num_params"]:
    """Finite differences, which need no program beyond the one that the E-step compiled."""
    space, design = estimate.objective.space, estimate.task.design

    def compute_log_likelihoods(point: np.ndarray) -> Float[np.ndarray, "num_subjects"]:
        try:
            log_probs = estimate.objective.predict(point, design.conditions)
        except PlanningError:
            return np.full(subject_of_row.max() + 1, np.nan)
        return np.bincount(subject_of_row, design.sum_by_row(log_probs))

    columns, magnitudes = [], space.compute_magnitude(jnp.asarray(estimate.point))
    for step in RELATIVE_STEP * np.diag(np.asarray(magnitudes, np.float64)):
        low, high = np.clip([estimate.point - step, estimate.point + step], space.low, space.high)
        with np.errstate(invalid="ignore"):
            columns.append(
                (compute_log_likelihoods(high) - compute_log_likelihoods(low)) / (high - low).sum()
            )
    # A subject whose data are impossible under this type has membership 0, so its score is unused.
    # A parameter with no plan next to its estimate is treated as fixed.
    return np.nan_to_num(np.transpose(columns), posinf=0, neginf=0)
