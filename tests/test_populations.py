"""Partial pooling and mixtures."""

import logit
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logsumexp, softmax

import dsirl
from dsirl import Param

pytestmark = pytest.mark.xdist_group("intervals")  # whose programs these share


@pytest.mark.parametrize(
    ("param", "value"),
    [(Param(), lambda z: z), (Param(-4, 4), lambda z: 8 * expit(z) - 4)],
    ids=["free", "bounded"],
)
def test_pooling_matches_quadrature(param, value):
    data = logit.draw(0, a=np.random.default_rng(0).normal(1, 1, 64), b=0, subjects=64, each=10)
    wins = data.actions.reshape(64, 10).sum(axis=1)[:, None]
    assert (wins == 10).any()  # who alone would have no finite estimate
    nodes, weights = np.polynomial.hermite_e.hermegauss(100)

    def joint(mean, log_deviation):
        a = value(mean + np.exp(log_deviation) * nodes)
        return a, wins * log_expit(a) + (10 - wins) * log_expit(-a) + np.log(weights / weights.sum())

    best = minimize(lambda it: -logsumexp(joint(*it)[1], axis=1).sum() - it[1] + np.exp(it[1]) / 5, [0, 0])
    values, log_joint = joint(*best.x)
    found = dsirl.fit_population(logit.model(logit.flat, a=param), data)
    assert found.converged and found.subjects == list(range(64))
    assert found.log_likelihood == pytest.approx(logsumexp(log_joint, axis=1).sum(), abs=0.5)
    assert_allclose(
        found.spread[:, 0], value(best.x[0] + np.exp(best.x[1]) * np.array([-1.96, 1.96])), atol=0.05
    )
    assert_allclose(found.subject_params["a"], softmax(log_joint, axis=1) @ values, atol=0.05)
    error = np.sqrt(best.hess_inv[0, 0])
    assert np.ptp(found.median_interval) == pytest.approx(
        np.ptp(value(best.x[0] + error * np.array([-2, 2]))), rel=0.15
    )


@pytest.mark.slow
def test_pooling_beats_separate_fits_and_flags_what_has_no_effect():
    random = np.random.default_rng(1)
    truth = random.normal([0.3, 0.8], [0.5, 0.3], (64, 2))
    data = logit.draw(1, *truth.T, subjects=64, each=25)
    pooled = dsirl.fit_population(logit.model(), data)
    alone = np.array([logit.maximum(own) for own in data.split().values()])
    together = np.transpose(list(pooled.subject_params.values()))
    assert ((together - truth) ** 2).mean() < 0.7 * ((alone - truth) ** 2).mean()
    low, high = pooled.subject_intervals
    assert ((low < truth) & (truth < high)).mean() > 0.85

    idle = dsirl.fit_population(logit.model(logit.flat, a=Param(), b=Param(0, 1)), data)
    assert idle.ridges == (("b",),) and idle.median_interval[:, 1].tolist() == [0, 1]


def test_a_mixture_matches_direct_maximisation():
    steep = np.arange(30) < 10
    data = logit.draw(2, a=np.where(steep, 0, 0.5), b=np.where(steep, 1.0, 0), subjects=30, each=30)

    def joint(odds, flat, a, b):
        rows = np.array([logit.rows(data, flat, 0), logit.rows(data, a, b)])
        return rows.reshape(2, 30, 30).sum(axis=2).T + log_expit([-odds, odds])

    best = minimize(lambda it: -logsumexp(joint(*it), axis=1).sum(), [0, 0, 0, 1])
    found = dsirl.fit_mixture({"flat": logit.model(logit.flat, a=Param()), "line": logit.model()}, data)
    assert found.converged and found.log_likelihood == pytest.approx(-best.fun, abs=1e-3)
    assert found.shares["line"] == pytest.approx(expit(best.x[0]), abs=2e-3)
    assert_allclose(found.membership, softmax(joint(*best.x), axis=1), atol=0.01)
    assert np.mean([kind == "line" for kind in found.types.values()] == steep) > 0.9


def test_one_model_listed_twice_finds_two_groups():
    data = logit.draw(3, b=np.repeat([-1.0, 1.0], 6), subjects=12, each=40)
    found = dsirl.fit_mixture(dict.fromkeys("xy", logit.model()), data)
    assert_allclose(sorted(it["b"] for it in found.params.values()), [-1, 1], atol=0.3)
    assert_allclose(list(found.shares.values()), 0.5, atol=1e-3)


def test_too_few_subjects_are_refused():
    with pytest.raises(ValueError, match="needs 3 or more"):
        dsirl.fit_population(logit.model(), logit.draw(0, subjects=2))
