"""Identification and intervals do not depend on the parameters' units or on the width of their bounds."""

import jax.numpy as jnp
import logit
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_expit

import dsirl
from dsirl import Demonstrations, Heuristic, Param

pytestmark = pytest.mark.xdist_group("intervals")

DATA = logit.draw(0)


def compute_delay_log_odds(params, x):
    return params["precision"] * (60 / (1 + params["k"] * x["delay"]) - x["sooner"])


def compute_delay_logits(params, x):
    return logit.binary(compute_delay_log_odds(params, x))


@pytest.mark.parametrize(("min_rate", "max_rate"), [(1e-5, 1), (1e-3, 0.05), (1e-20, 1e6)])
def test_consistent_choices_bracket_the_discount_rate(min_rate, max_rate):
    indifference_rates, delays = np.geomspace(1e-4, 0.25, 9).repeat(3), np.tile([20.0, 60.0, 150.0], 9)
    covariates = {"delay": delays, "sooner": 60 / (1 + indifference_rates * delays)}
    actions = (indifference_rates > 0.008).astype(int)
    params = {"k": Param(min_rate, max_rate, log=True), "precision": Param(0.01, 20, log=True)}
    fit = dsirl.fit(
        Heuristic(compute_delay_logits, params, covariates=list(covariates)),
        Demonstrations.from_arrays(0 * actions, actions, covariates=covariates),
    )

    rates, precisions = np.geomspace(1e-3, 0.05, 2000), np.geomspace(0.01, 20, 400)
    log_odds = compute_delay_log_odds(
        {"k": rates[:, None, None], "precision": precisions[:, None]}, covariates
    )
    table = log_expit((2 * actions - 1) * log_odds).sum(axis=2)
    is_accepted = table > table.max() - 1.9207
    assert fit.unidentified == ("precision",)
    assert_allclose(fit.intervals()["k"], rates[is_accepted.any(axis=1)][[0, -1]], rtol=0.02)
    assert_allclose(fit.intervals()["precision"], precisions[is_accepted.any(axis=0)][[0, -1]], rtol=0.03)


def compute_capped_logits(params, x):
    return logit.line(params | {"b": jnp.minimum(params["b"], logit.maximum(DATA)[1] + 0.05)}, x)


def compute_product_logits(params, x):
    return logit.line({"a": 0.3, "b": params["a"] * params["b"]}, x)


@pytest.mark.parametrize("bound", [2, 100, 1e6])
def test_identification_does_not_depend_on_the_width_of_the_bounds(bound):
    wide = Param(-bound, bound)
    assert dsirl.fit(logit.model(a=wide, b=wide), DATA).unidentified == ()
    assert dsirl.fit(logit.model(compute_capped_logits, a=wide, b=wide), DATA).unidentified == ("b",)
    # Only the bounds of b close the profile of a.
    product = dsirl.fit(logit.model(compute_product_logits, a=Param(0, bound), b=Param(0.8, 1.5)), DATA)
    assert product.unidentified == ("a", "b")


@pytest.mark.parametrize("seed", range(6))
def test_rescaling_and_shifting_a_feature_only_transforms_the_fit(seed):
    rng, data = np.random.default_rng(seed), logit.draw(seed, subjects=1 + 24 * (seed % 2), each=200)
    scale, shift = 10 ** rng.uniform(-6, 6), rng.normal() * 10 ** rng.uniform(0, 3)
    covariates = {"dose": scale * (data.covariates["dose"] + shift)}
    transformed = Demonstrations.from_arrays(
        data.states, data.actions, subjects=data.subjects, covariates=covariates
    )
    expected, actual = dsirl.fit(logit.model(), data), dsirl.fit(logit.model(), transformed)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-6)
    assert actual.unidentified == ()
    assert scale * actual.params["b"] == pytest.approx(expected.params["b"], rel=1e-4)
    assert scale * actual.standard_errors()["b"] == pytest.approx(expected.standard_errors()["b"], rel=1e-3)
    ends = expected.intervals()["b"]
    assert_allclose(scale * np.array(actual.intervals()["b"]), ends, atol=0.01 * np.ptp(ends))


def compute_group_logits(params, x):
    return logit.binary(params["w"] @ x["features"])


@pytest.mark.parametrize("bound", [30, 1e6, np.inf])
@pytest.mark.slow
def test_identification_of_many_parameters(bound):
    # Group 0 always chooses action 1. The last two weights have the same feature.
    rng, groups = np.random.default_rng(0), np.arange(18).repeat(40)
    actions = (rng.random(len(groups)) < 0.5) | (groups == 0)
    features = np.eye(18)[groups][:, [*range(18), 17]]
    model = Heuristic(compute_group_logits, {"w": Param(-bound, bound, shape=(19,))}, covariates=["features"])
    fit = dsirl.fit(model, Demonstrations.from_arrays(0 * groups, actions, covariates={"features": features}))
    assert fit.unidentified == ("w[0]", "w[17]", "w[18]")
