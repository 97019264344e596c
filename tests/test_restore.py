"""`restore` gives a loaded fit only the model and data that it was fitted to, and no stale interval."""

import logit
import numpy as np
import pytest
from scipy import stats

import dsirl
from dsirl import Demonstrations, Param

pytestmark = pytest.mark.xdist_group("intervals")

DATA = logit.draw(1, a=np.random.default_rng(1).normal(size=40), subjects=40, each=50)


@pytest.fixture
def save_and_load(tmp_path):
    def round_trip(fit):
        fit.save(tmp_path / "fit.dsirl")
        return dsirl.load(tmp_path / "fit.dsirl")

    return round_trip


def test_intervals_are_computed_again_for_data_with_subjects(save_and_load):
    unlabelled = Demonstrations.from_arrays(DATA.states, DATA.actions, covariates=DATA.covariates)
    restored = dsirl.restore(save_and_load(dsirl.fit(logit.model(), unlabelled)), logit.model(), DATA)
    expected = dsirl.fit(logit.model(), DATA).intervals()["a"]
    assert restored.intervals()["a"] == pytest.approx(expected, abs=0.01 * np.ptp(expected))


def test_another_prior_is_refused(save_and_load):
    with_prior = logit.model(a=Param(prior=stats.norm(0, 0.05)), b=Param())
    saved = save_and_load(dsirl.fit(with_prior, DATA))
    assert dsirl.restore(saved, with_prior, DATA).params == saved.params
    with pytest.raises(ValueError, match="log prior density"):
        dsirl.restore(saved, logit.model(), DATA)

    # Format 1 does not have the prior's density.
    vars(saved).update(_log_prior=None, _local_maxima=None)
    assert dsirl.restore(saved, with_prior, DATA).params == saved.params
    with pytest.raises(ValueError, match="below a maximum"):
        dsirl.restore(saved, logit.model(), DATA)


def test_wider_bounds_are_refused_if_the_estimate_was_on_one(save_and_load):
    saved = save_and_load(dsirl.fit(logit.model(a=Param(), b=Param(0, 0.3)), DATA))
    with pytest.raises(ValueError, match="below a maximum"):
        dsirl.restore(saved, logit.model(), DATA)


def test_second_maximum_survives_saving(save_and_load):
    model = logit.model(lambda p, x: logit.line(p | {"b": p["b"] ** 2}, x), a=Param(), b=Param(-3, 3))
    fit = dsirl.fit(model, DATA)
    restored = dsirl.restore(save_and_load(save_and_load(fit)), model, DATA)
    assert restored.unidentified == ("b",)
    assert restored.intervals()["b"] == pytest.approx(fit.intervals()["b"], abs=1e-3)
