"""Rust's (1987) published figures."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dsirl
from dsirl import Demonstrations, Model, Param


@pytest.mark.parametrize(
    ("discount", "estimates", "errors", "log_likelihood"),
    [
        (0.9999, [10.0750, 2.2930], [1.582, 0.639], -163.584),
        (0, [7.6358, 71.5133], [0.7197, 13.778], -165.458),
    ],
)
def test_rusts_published_estimates(shared, discount, estimates, errors, log_likelihood):
    months = pd.read_csv(shared("rust_bus/bus.csv")).query("group == 4 and month > 0")
    bus = dsirl.envs.BusEngine(np.bincount(months["increment"].astype(int)), discount=discount)
    model = Model(bus.mdp, bus.agent, {"RC": Param(), "theta11": Param()})
    fit = dsirl.fit(model, Demonstrations.from_frame(months, action="replace", episode="bus"))
    assert fit.converged and fit.choices == 4292 and fit.unidentified == ()
    assert_allclose(list(fit.params.values()), estimates, atol=1e-3, rtol=0)
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-3)
    assert_allclose(list(fit.standard_errors(method="opg").values()), errors, rtol=0.02)
    if discount:
        assert_allclose(list(fit.standard_errors("hessian").values()), 0.86 * np.array(errors), rtol=0.02)
