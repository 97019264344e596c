"""Certified predictions for the host.

The full planner is slow to compile. So a batch is first predicted with an optimizer's plans, and only its
elements with status CYCLES are predicted again with the full planner.
"""

import operator
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from dsirl._utils.float64 import float64_scope
from dsirl._utils.programs import bounded_jit
from dsirl.arrays import MAX_CELLS, PyTree
from dsirl.models.prediction import Conditions, Params, Prediction, Predictor, SearchSettings
from dsirl.solvers.devices import in_chunks
from dsirl.solvers.status import Status

FULL_PLAN_BATCH_SIZES = 1, 8, 64  # each is one compilation of the full planner


def predict_all(
    predictor: Predictor, params: Params, conditions: Conditions, table_size: int
) -> Iterator[tuple[slice, Prediction]]:
    """Yield each chunk's slice of the batch `params`, and its predictions, of `table_size` elements each."""
    batch_predictor = _BatchPredictor(predictor, conditions)
    for chunk, predictions in in_chunks(batch_predictor, params, table_size):
        chunk_params = {name: values[chunk] for name, values in params.items()}
        yield chunk, batch_predictor.certify(chunk_params, predictions)


def predict_one(predictor: Predictor, params: Params, conditions: Conditions) -> Prediction:
    """Predict for one parameter vector, in this process alone."""
    batch_predictor = _BatchPredictor(predictor, conditions)
    batch = {name: np.array([value]) for name, value in params.items()}
    with float64_scope():
        predictions = jax.tree.map(np.array, batch_predictor(batch))
    return jax.tree.map(operator.itemgetter(0), batch_predictor.certify(batch, predictions))


class _BatchPredictor(PyTree):
    predictor: Predictor
    conditions: Conditions

    def __call__(self, params: Params) -> Prediction:
        return _predict_batch(self.predictor, params, self.conditions, False)

    def certify(self, params: Params, predictions: Any) -> Any:
        """Replace the approximate elements of `predictions` by those of the full planner."""
        pending = np.flatnonzero(predictions.status == Status.CYCLES)
        if not len(pending):
            return predictions
        log_probs, status = np.array(predictions.log_probs), np.array(predictions.status)
        sizes = [size for size in FULL_PLAN_BATCH_SIZES if size == 1 or size * log_probs[0].size <= MAX_CELLS]
        batch_size = next((size for size in sizes if size >= len(pending)), sizes[-1])
        for start in range(0, len(pending), batch_size):
            indices = pending[start : start + batch_size]
            batch = {name: _pad_with_nan(values[indices], batch_size) for name, values in params.items()}
            with float64_scope():
                certified = jax.device_get(_predict_batch(self.predictor, batch, self.conditions, True))
            log_probs[indices] = certified.log_probs[: len(indices)]
            status[indices] = certified.status[: len(indices)]
        return predictions._replace(log_probs=log_probs, status=status)


def _pad_with_nan(values: np.ndarray, length: int) -> np.ndarray:
    # The planner rejects NaN at once, whereas a repeated element would cost another continuation.
    return np.concatenate([values, np.full((length - len(values), *values.shape[1:]), np.nan)])


def _vmap_predictor(
    predictor: Predictor, params: Params, conditions: Conditions, use_full_plan: bool
) -> Prediction:
    search = None if use_full_plan else SearchSettings(None, 0.0)
    return jax.vmap(lambda element: predictor(element, conditions, search)._replace(values=()))(params)


_predict_batch = bounded_jit(_vmap_predictor, static_argnums=3)
