"""Model comparison, and the calibrated likelihood ratio."""

import logit
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import log_expit

import dsirl
from dsirl import Param

pytestmark = pytest.mark.xdist_group("intervals")  # whose programs these share

MODELS = {"flat": logit.model(logit.flat, a=Param()), "line": logit.model()}


def flat_rows(training, data):
    share = training.actions.mean()
    return log_expit((2 * data.actions - 1) * np.log(share / (1 - share)))


@pytest.mark.slow
def test_the_table_matches_leaving_out_each_subject_by_hand():
    data = logit.draw(0, subjects=4, each=50)
    comparison = dsirl.compare(MODELS, data)
    losses = []
    for subject, own in data.split().items():
        rest = data.select(np.flatnonzero(data.subjects != subject))
        losses.append([-flat_rows(rest, own).mean(), -logit.rows(own, *logit.maximum(rest)).mean()])
    log_likelihood = np.array([flat_rows(data, data).sum(), logit.rows(data, *logit.maximum(data)).sum()])

    table = comparison.to_frame().set_index("model")
    assert_allclose(table["log_likelihood"], log_likelihood)
    assert_allclose(table["aic"], [2, 4] - 2 * log_likelihood)
    assert_allclose(table["bic"], np.log(200) * np.array([1, 2]) - 2 * log_likelihood)
    assert_allclose(table["held_out_loss"], np.mean(losses, axis=0), rtol=1e-6)
    assert_allclose(table["held_out_error"], [stats.sem(np.subtract(*np.transpose(losses))), 0], atol=1e-6)
    assert comparison.best() == comparison.best("held_out_loss") == "line"


def test_each_subject_can_have_its_own_winner():
    data = logit.draw(0, b=[0, 0, 1.5], subjects=3, each=200)
    comparison = dsirl.compare(MODELS, data, by="subject")
    table = comparison.to_frame()
    assert table.loc[table.groupby("subject")["bic"].idxmin(), "model"].tolist() == ["flat", "flat", "line"]
    assert (table["held_out_loss"] > -table["log_likelihood"] / table["choices"]).all()
    assert comparison.fits["line"][2].params["b"] == pytest.approx(
        logit.maximum(data.split()[2])[1], abs=1e-5
    )


def test_a_search_that_did_not_finish_gives_no_winner_and_no_p_value():
    hasty = {"method": "evolution", "generations": 1}
    comparison = dsirl.compare(MODELS, logit.draw(0), folds=None, **hasty)
    assert "NOT CONVERGED: line" in comparison.summary()
    with pytest.raises(ValueError, match="none is best"):
        comparison.best()
    with pytest.raises(ValueError, match="not converged"):
        dsirl.dual_system_test(*MODELS.values(), logit.draw(0), **hasty)


@pytest.mark.slow
def test_where_the_ratio_is_chi_squared_the_bootstrap_finds_so():
    data = logit.draw(1, b=0.1)
    test = dsirl.dual_system_test(*MODELS.values(), data)
    gain = logit.rows(data, *logit.maximum(data)).sum() - flat_rows(data, data).sum()
    assert test.statistic == pytest.approx(2 * gain) and len(test.null_statistics) == 199
    assert stats.kstest(test.null_statistics, stats.chi2(1).cdf).pvalue > 0.001
    assert test.p_value == pytest.approx(stats.chi2(1).sf(2 * gain), abs=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"by": "episode"}, "by=None"), ({"folds": 1}, "2 or more"), ({"split": "task"}, "no tasks")],
)
def test_bad_comparisons(options, message):
    with pytest.raises(ValueError, match=message):
        dsirl.compare(MODELS, logit.draw(0), **options)
