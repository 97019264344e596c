"""A large table with few observed rows is computed only in those, with the whole table's result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dsirl
from dsirl import Demonstrations, Model, Param, agents
from dsirl.inference.estimates import build_batch
from dsirl.models.row_independence import is_row_independent
from dsirl.optimize.options import Options
from dsirl.results.fitting import pose

pytestmark = [pytest.mark.xdist_group("observed_rows"), pytest.mark.usefixtures("float64")]

STATE_COUNT, ACTION_COUNT, HORIZON = 120, 3, 12
MIXING = np.random.default_rng(0).dirichlet(np.ones(ACTION_COUNT), ACTION_COUNT)

ROW_INDEPENDENT_LAYERS = {
    "softmax": lambda weight, table: jax.nn.log_softmax(weight * table, axis=1),
    "mixing": lambda weight, table: jnp.log(jnp.exp(table) @ MIXING),
}
ROW_DEPENDENT_LAYERS = {
    "column mean": lambda weight, table: jax.nn.log_softmax(table - table.mean(axis=0)),
    "total": lambda weight, table: table / table.sum(),
    "shift": lambda weight, table: jnp.roll(table, 1, axis=0),
    "reversal": lambda weight, table: table[::-1],
    "cumulative sum": lambda weight, table: table.cumsum(axis=0),
    "row index": lambda weight, table: table * jnp.arange(table.shape[0])[:, None],
    "row count": lambda weight, table: table / table.shape[0],
    "weight per row": lambda weight, table: table * np.ones((7, 1)),
    "Gram matrix": lambda weight, table: (table @ table.T).sum(axis=1, keepdims=True) + table,
}


@pytest.mark.parametrize(("name", "layer"), (ROW_INDEPENDENT_LAYERS | ROW_DEPENDENT_LAYERS).items())
def test_row_independence_is_detected(name, layer):
    actual = is_row_independent(lambda inputs: layer(*inputs[:2]), np.array(0.5), ACTION_COUNT)
    assert actual == (name in ROW_INDEPENDENT_LAYERS)


@pytest.mark.parametrize("name", [None, "mixing", "column mean"])
def test_values_from_observed_rows_match_the_log_likelihood(name):
    rng = np.random.default_rng(1)
    mdp = dsirl.MDP.from_successors(
        rng.integers(STATE_COUNT, size=(STATE_COUNT, ACTION_COUNT)), horizon=HORIZON
    )
    reward = rng.normal(size=(STATE_COUNT, ACTION_COUNT))
    layer = (ROW_INDEPENDENT_LAYERS | ROW_DEPENDENT_LAYERS).get(name)
    model = Model(
        mdp,
        lambda params: agents.Soft(params["weight"] * reward, 0.9),
        {"weight": Param(0, 2)},
        choice=layer and (lambda params, table: layer(params["weight"], table)),
    )
    states, actions, times = rng.integers([STATE_COUNT, ACTION_COUNT, HORIZON], size=(20, 3)).T
    data = Demonstrations.from_arrays(states, actions, times=times)
    batch = build_batch([pose(model, data, Options())[0]], 1, print)
    assert batch.gather_data(np.zeros(1, int)).counts.shape[1] < STATE_COUNT * HORIZON / 10

    points = np.array([[0.2], [0.9]])
    expected = [dsirl.log_likelihood(model, batch.objective.space.decode(point), data) for point in points]
    assert_allclose(batch.evaluate(points, np.zeros(2, int)).values, expected, rtol=1e-10)
