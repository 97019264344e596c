"""Population intervals against quadrature, and the identification of populations and mixtures."""

from pathlib import Path

import jax.numpy as jnp
import logit
import numpy as np
import pytest
from numpy.testing import assert_allclose
from population_oracle import BinomialPopulation, compute_cutoffs, find_endpoint
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logsumexp

import dsirl
from dsirl import Param
from dsirl.inference import pooling, population_profile

pytestmark = pytest.mark.xdist_group("intervals")  # shares programs with test_populations.py


def build_data(successes, num_choices):
    """Binary choices for `logit.flat`, with this many of action 1 for each subject."""
    actions = (np.arange(num_choices) < np.array(successes)[:, None]).ravel().astype(int)
    subjects = np.arange(len(successes)).repeat(num_choices)
    doses = np.resize(logit.LEVELS, len(actions))
    return dsirl.Demonstrations.from_arrays(
        0 * actions, actions, subjects=subjects, covariates={"dose": doses}
    )


def fit_counts(successes, num_choices, **param_options):
    model = logit.model(logit.flat, a=Param(**param_options))
    return dsirl.fit_population(model, build_data(successes, num_choices))


def assert_endpoints_match(actual, expected, fraction):
    """Each endpoint is within `fraction` of its interval's width."""
    assert_allclose((actual - np.array(expected)) / np.ptp(expected, axis=0), 0, atol=fraction)


# The options of `Param`, the map from a normal variable to its value, and the inverse map.
SCALES = {
    "unbounded": ({}, lambda z: z, lambda value: value),
    "two bounds": (
        {"low": -4, "high": 4},
        lambda z: 4 * np.tanh(z / 2),
        lambda value: 2 * np.arctanh(value / 4),
    ),
    "one bound": ({"low": -1}, np.expm1, np.log1p),
    "log": ({"log": True}, np.exp, np.log),
}


@pytest.mark.parametrize(
    ("scale", "num_subjects", "num_choices", "deviation"),
    [
        ("unbounded", 64, 10, 0.0),
        ("unbounded", 64, 10, 3.0),  # many subjects always choose alike
        ("two bounds", 64, 10, 0.5),
        pytest.param("one bound", 64, 10, 0.5, marks=pytest.mark.slow),
        pytest.param("unbounded", 10, 10, 1.0, marks=pytest.mark.slow),
        pytest.param("log", 64, 10, 0.5, marks=pytest.mark.slow),
        pytest.param("unbounded", 3, 100, 1.0, marks=pytest.mark.slow),
    ],
)
def test_intervals_match_quadrature(scale, num_subjects, num_choices, deviation):
    param_options, to_log_odds, to_position = SCALES[scale]
    rng = np.random.default_rng(0)
    successes = rng.binomial(num_choices, expit(to_log_odds(rng.normal(0.5, deviation, num_subjects))))
    oracle = BinomialPopulation(successes, num_choices, to_log_odds)
    expected_median, expected_deviation = oracle.compute_intervals()

    population = fit_counts(successes, num_choices, **param_options)
    assert population.converged and population.median_identified[0] and population.deviation_identified[0]
    assert_endpoints_match(to_position(population.median_interval[:, 0]), expected_median, 0.02)
    assert_endpoints_match(population.deviation_interval[:, 0], expected_deviation, 0.02)
    assert (population.deviation_interval[0, 0] == 0) == (expected_deviation[0] == 0)
    assert_endpoints_match(
        to_position(population.subject_intervals[..., 0]), oracle.compute_subject_intervals(), 0.05
    )


def test_one_choice_per_subject_identifies_neither_median_nor_deviation():
    successes = (np.random.default_rng(0).random(200) < 0.7).astype(int)
    population = fit_counts(successes, 1)
    assert population.converged and population.ridges == ()
    assert not population.median_identified[0] and not population.deviation_identified[0]
    (expected_low, _), _ = BinomialPopulation(successes, 1).compute_intervals(tail=0.001)
    assert population.median_interval[:, 0] == pytest.approx([expected_low, np.inf], abs=0.01)
    assert population.median_interval[0, 0] < np.log(0.7 / 0.3)
    assert population.deviation_interval[:, 0].tolist() == [0, np.inf]
    assert np.isinf(population.subject_intervals).all() and np.isinf(population.spread).all()
    assert not population.to_frame()["identified"].any()
    row = population.summary().splitlines()[2]
    assert row.count("not identified") == 2 and f"{population.params['a']:.6g}" not in row


@pytest.mark.parametrize("successes", [[10] * 10, [10] * 6 + [0] * 4], ids=["all 1", "all 1 or all 0"])
def test_subjects_who_always_choose_alike_leave_the_population_unidentified(successes):
    population = fit_counts(successes, 10)
    assert population.converged
    assert not population.median_identified[0] and not population.deviation_identified[0]
    assert population.median_interval[1, 0] == population.deviation_interval[1, 0] == np.inf


@pytest.mark.slow
def test_median_on_a_bound_keeps_its_other_endpoint():
    successes = np.random.default_rng(0).binomial(10, 0.4, 64)  # below the rate at the bound
    population = fit_counts(successes, 10, low=0, high=4)
    (_, expected_high), _ = BinomialPopulation(successes, 10, lambda z: 4 * expit(z)).compute_intervals(0.001)
    assert population.converged and not population.median_identified[0]
    assert population.median_interval[:, 0] == pytest.approx([0, 4 * expit(expected_high)], rel=0.05)


@pytest.mark.parametrize("module", [pooling, population_profile], ids=["estimate", "profile"])
def test_unconverged_population_has_no_intervals(module, monkeypatch):
    monkeypatch.setattr(module, "MAX_ROUNDS", 0)
    population = fit_counts(range(10), 10)
    assert not population.converged and "NOT CONVERGED" in population.summary()
    for ends in population.median_interval, population.deviation_interval, population.subject_intervals:
        assert np.isnan(ends).all()
    assert not population.to_frame()[["identified", "converged"]].any(axis=None)


@pytest.mark.slow
def test_rescaling_a_covariate_rescales_the_intervals():
    rng = np.random.default_rng(0)
    data = logit.draw(0, a=rng.normal(0.3, 0.5, 10), b=rng.normal(0.8, 0.5, 10), subjects=10, each=50)
    rescaled_data = dsirl.Demonstrations.from_arrays(
        data.states, data.actions, subjects=data.subjects, covariates={"dose": 1000 * data.covariates["dose"]}
    )
    original, rescaled = (dsirl.fit_population(logit.model(), own) for own in (data, rescaled_data))
    for name in "median_interval", "deviation_interval", "subject_intervals":
        assert_endpoints_match(getattr(rescaled, name) * [1, 1000], getattr(original, name), 0.01)


@pytest.mark.slow
def test_coupled_parameters_match_two_dimensional_quadrature():
    """The intercept varies and the slope does not. Positive doses make their estimates correlated."""
    rng, doses, num_subjects, num_repeats = np.random.default_rng(0), logit.LEVELS + 2, 20, 6
    successes = rng.binomial(num_repeats, expit(rng.normal(-1, 1, (num_subjects, 1)) + 0.6 * doses))
    actions = (np.arange(num_repeats) < successes[..., None]).ravel().astype(int)
    data = dsirl.Demonstrations.from_arrays(
        0 * actions,
        actions,
        subjects=np.arange(num_subjects).repeat(len(doses) * num_repeats),
        covariates={"dose": np.tile(doses.repeat(num_repeats), num_subjects)},
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    log_weights = np.log(np.outer(weights, weights).ravel())

    def compute_loss(values):
        intercepts, slopes = np.meshgrid(*(values[:2, None] + values[2:, None] * nodes))
        log_odds = intercepts.ravel() + doses[:, None] * slopes.ravel()
        conditional = successes @ log_expit(log_odds) + (num_repeats - successes) @ log_expit(-log_odds)
        return -logsumexp(conditional + log_weights, axis=1).sum()

    best = minimize(compute_loss, [-1, 0.6, 1, 0.2]).x
    best[2:] = abs(best[2:])

    def find_expected_endpoint(index, limit, cutoff):
        def compute_profile(value):
            start = np.delete(best + np.array([0, 0, 0.1, 0.1]), index)
            return -minimize(
                lambda others: compute_loss(np.insert(others, index, value)), start, tol=1e-3
            ).fun

        return find_endpoint(compute_profile, best[index], limit, cutoff)

    for_mean, for_low, for_high = compute_cutoffs(num_subjects)
    population = dsirl.fit_population(logit.model(), data)
    for index in range(2):
        medians = [find_expected_endpoint(index, best[index] + step, for_mean) for step in (-1.5, 1.5)]
        deviations = [find_expected_endpoint(2 + index, *pair) for pair in [(0, for_low), (2.5, for_high)]]
        assert_endpoints_match(population.median_interval[:, index], medians, 0.02)
        assert_endpoints_match(population.deviation_interval[:, index], deviations, 0.02)


@pytest.mark.slow
def test_six_parameters_with_zero_deviations_match_quadrature():
    """Each state has its own log-odds, so the marginal likelihood is a product of one-dimensional ones."""
    rng, num_subjects, num_choices = np.random.default_rng(0), 100, 10
    successes = rng.binomial(num_choices, expit(rng.normal(0.5, [0, 0.5, 1] * 2, (num_subjects, 6))))
    data = dsirl.Demonstrations.from_arrays(
        np.tile(np.arange(6).repeat(num_choices), num_subjects),
        (np.arange(num_choices) < successes[..., None]).ravel().astype(int),
        subjects=np.arange(num_subjects).repeat(6 * num_choices),
    )
    model = dsirl.Heuristic(lambda params, x: jnp.arange(2) * params["w"][x["state"]], {"w": Param(shape=6)})
    population = dsirl.fit_population(model, data)
    for index, column in enumerate(successes.T):
        expected_median, expected_deviation = BinomialPopulation(column, num_choices).compute_intervals()
        assert_endpoints_match(population.median_interval[:, index], expected_median, 0.05)
        assert_endpoints_match(population.deviation_interval[:, index], expected_deviation, 0.05)


@pytest.mark.slow
def test_parameters_that_trade_off_have_unbounded_intervals():
    model = logit.model(lambda params, x: logit.flat({"a": params["a"] + params["b"]}, x))
    population = dsirl.fit_population(model, build_data([2, 3, 5, 6, 7, 7, 8, 8, 9, 10], 10))
    assert population.converged and population.ridges == (("a", "b"),)
    assert np.isinf(population.median_interval).all() and np.isinf(population.subject_intervals).all()
    assert not population.deviation_identified.any()


def test_population_saved_by_first_release_says_that_its_intervals_omit_the_deviation():
    population = dsirl.load(Path(__file__).parent / "saved" / "format1" / "population.dsirl")
    assert population.deviation is None and "treat the deviations as known" in population.summary()


def fit_two_types(successes, num_choices):
    models = dict.fromkeys("xy", logit.model(logit.flat, a=Param()))
    return dsirl.fit_mixture(models, build_data(successes, num_choices))


@pytest.mark.parametrize(
    ("successes", "num_choices"),
    [([1] * 42 + [0] * 18, 1), ([6, 7, 8] * 10, 10)],
    ids=["one choice per subject", "one group"],
)
def test_mixture_flags_what_unknown_types_leave_unidentified(successes, num_choices):
    mixture = fit_two_types(successes, num_choices)
    assert mixture.shares_identified is False and mixture.ridges == dict.fromkeys("xy", (("a",),))
    assert mixture.summary().count("not identified") == 4 and not mixture.to_frame()["identified"].any()


def test_mixture_of_distinct_groups_is_identified():
    mixture = fit_two_types([1, 2, 3, 4, 6, 7, 8, 9] * 4, 10)
    assert mixture.shares_identified is True and mixture.ridges == dict.fromkeys("xy", ())
