"""Intervals, standard errors and identification."""

import jax.numpy as jnp
import logit
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import dsirl
from dsirl import Demonstrations, Model, Param, agents

pytestmark = pytest.mark.xdist_group("intervals")

data = logit.draw(0)
a, b = logit.maximum(data)


def score(a, b):
    return logit.rows(data, a, b).sum()


def assert_ends(found, expected):
    assert_allclose(found, expected, atol=0.005 * np.ptp(expected))


@pytest.fixture(scope="module")
def fit():
    return dsirl.fit(logit.model(), data)


@pytest.fixture(scope="module")
def varied():
    """Subjects who differ in a, and hardly in b."""
    return logit.draw(1, a=np.random.default_rng(1).normal(size=40), subjects=40, each=50)


def test_the_default_is_the_profile_interval(fit):
    assert_ends(fit.intervals()["a"], logit.profile_ends(score, (a, b)))
    assert_ends(fit.intervals(0.5)["b"], logit.profile_ends(lambda b, a: score(a, b), (b, a), 0.227468))
    curve = fit.profile().query("parameter == 'b'")
    assert curve["value"].is_monotonic_increasing
    assert_allclose(np.interp(fit.intervals()["b"], curve["value"], curve["drop"]), 1.92, atol=0.05)


def test_an_interval_for_a_function_is_that_of_the_model_written_in_it(fit):
    found = fit.intervals(
        of=lambda p: {"midpoint": -p["a"] / p["b"], "both": jnp.exp(jnp.stack([p["a"], p["b"]]))}
    )
    assert_ends(found["midpoint"], logit.profile_ends(lambda mid, b: score(-mid * b, b), (-a / b, b)))
    assert_allclose(np.transpose(found["both"]), np.exp(list(fit.intervals().values())), rtol=3e-3)
    delta = fit.standard_errors(of=lambda p: jnp.exp(p["a"]))
    assert delta == pytest.approx(np.exp(a) * fit.standard_errors()["a"])


def test_the_scale_of_the_search_changes_no_interval_and_a_bound_cuts_one(fit):
    logged = dsirl.fit(logit.model(a=Param(-3, 3), b=Param(log=True)), data)
    assert_ends(logged.intervals()["b"], fit.intervals()["b"])
    assert logged.standard_errors() == pytest.approx(fit.standard_errors(), rel=1e-5)

    pinned = dsirl.fit(logit.model(a=Param(-3, a - 0.1), b=Param()), data)
    low, high = pinned.intervals()["a"]
    best = a - 0.1, pinned.params["b"]
    assert high == a - 0.1 and low == pytest.approx(logit.profile_ends(score, best)[0], abs=2e-3)
    assert np.isnan(pinned.standard_errors()["a"]) and pinned.standard_errors()["b"] > 0

    # The profile within a bound that the data reject is tight, and says only where the bound is.
    pressed = dsirl.fit(logit.model(a=Param(-3, a - 1), b=Param()), data)
    assert pressed.at_bounds == ("a",) and pressed.intervals()["a"] == (-3, a - 1)


def test_standard_errors_match_their_formulas(varied):
    fit = dsirl.fit(logit.model(), varied)
    design = np.stack([np.ones(len(varied)), varied.covariates["dose"]], axis=1)
    chances = expit(design @ logit.maximum(varied))
    scores = design * (varied.actions - chances)[:, None]
    bread = np.linalg.inv(design.T * chances * (1 - chances) @ design)
    sums = scores.reshape(40, 50, 2).sum(axis=1)
    expected = {
        "opg": np.linalg.inv(scores.T @ scores),
        "hessian": bread,
        "robust": bread @ scores.T @ scores @ bread * 2000 / 1999,
        "clustered": bread @ sums.T @ sums @ bread * 40 / 39,
    }
    for method, covariance in expected.items():
        assert_allclose(list(fit.standard_errors(method).values()), np.sqrt(covariance.diagonal()), rtol=1e-5)
    clustered = np.sqrt(expected["clustered"][0, 0])
    assert np.ptp(fit.intervals(method="clustered")["a"]) == pytest.approx(2 * 2.022691 * clustered, rel=1e-5)

    assert fit.standard_errors() == fit.standard_errors("clustered")
    assert fit.standard_errors(by="row") == fit.standard_errors("opg")

    # Subjects who differ widen the default interval, as they do the bootstrap's.
    assert np.ptp(fit.intervals()["a"]) == pytest.approx(2 * 2.02 * clustered, rel=0.03)
    assert np.ptp(fit.intervals()["a"]) > 2 * np.ptp(fit.intervals(by="row")["a"])
    assert np.ptp(fit.intervals(method="bootstrap")["a"]) == pytest.approx(2 * 2.02 * clustered, rel=0.2)
    by_row = fit.standard_errors("bootstrap", by="row", draws=100)["a"]
    assert by_row == pytest.approx(np.sqrt(expected["robust"][0, 0]), rel=0.2)


def test_default_standard_errors_of_two_identical_subjects_do_not_vanish():
    twice = Demonstrations.from_arrays(
        np.zeros(800, int),
        np.tile(data.actions, 2),
        subjects=np.repeat([0, 1], 400),
        covariates={"dose": np.tile(data.covariates["dose"], 2)},
    )
    fit = dsirl.fit(logit.model(), twice)
    assert fit.standard_errors("clustered")["a"] < 1e-6
    assert fit.standard_errors() == fit.standard_errors("opg")


def test_intervals_cover_the_truth():
    table = dsirl.fit_many(logit.model(), [logit.draw(seed) for seed in range(200)]).to_frame()
    truth = table["parameter"].map({"a": 0.3, "b": 0.8})
    covered = ((table["low"] <= truth) & (truth <= table["high"])).groupby(table["parameter"]).mean()
    assert covered.between(0.9, 0.99).all()


def test_on_a_kink_the_profile_holds_and_curvature_is_refused():
    def bent(b):
        return 0.5 - abs(b - 1) * (1 + 2 * (b > 1))

    fit = dsirl.fit(
        logit.model(lambda p, x: logit.line(p | {"b": bent(p["b"])}, x), a=Param(), b=Param(-3, 3)), data
    )
    assert fit.params["b"] == pytest.approx(1, abs=1e-4)
    assert_ends(
        fit.intervals()["b"], logit.profile_ends(lambda b, a: score(a, bent(b)), (1, fit.params["a"]))
    )
    with pytest.raises(ValueError, match=r"kink.*intervals"):
        fit.standard_errors("hessian")


def test_a_ridge_that_begins_at_a_kink_is_found():
    def capped(params, x):
        return logit.line(params | {"b": jnp.minimum(params["b"], b + 0.05)}, x)

    fit = dsirl.fit(logit.model(capped, a=Param(), b=Param(-3, 3)), data)
    assert fit.params["b"] == pytest.approx(b, abs=1e-5)  # where the curvature is as usual
    assert fit.unidentified == ("b",) and fit.intervals()["b"][1] == 3


def test_an_interval_spans_two_equal_maxima():
    fit = dsirl.fit(
        logit.model(lambda p, x: logit.line(p | {"b": p["b"] ** 2}, x), a=Param(), b=Param(-3, 3)), data
    )
    high = np.sqrt(logit.profile_ends(lambda b, a: score(a, b), (b, a))[1])
    assert_ends(fit.intervals()["b"], (-high, high))
    assert fit.unidentified == ("b",)


def test_someone_who_always_chooses_alike_has_an_open_interval():
    same = Demonstrations.from_arrays([0] * 25, [1] * 25, covariates={"dose": np.resize(logit.LEVELS, 25)})
    fit = dsirl.fit(logit.model(logit.flat, a=Param()), same)
    low, high = fit.intervals()["a"]
    assert fit.unidentified == ("a",) and high == np.inf and fit.standard_errors() == {"a": np.inf}
    assert 25 * np.log(expit(low)) == pytest.approx(-1.9207, abs=0.03)


@pytest.mark.slow
def test_between_two_jumps_the_interval_is_all_that_gives_the_same_policy():
    # From the middle a greedy walker goes to A if a > 1, and from beside B if a > 1 / 0.8².
    grid = dsirl.envs.Gridworld("A...B", terminal="AB")

    def walker(params):
        return agents.Rational(dsirl.OnArrival(grid.reward({"A": params["a"], "B": 1})), 0.8)

    model = Model(grid.mdp, walker, {"a": Param(0, 3)}, choice=dsirl.Lapse(0.1))
    fit = dsirl.fit(model, dsirl.simulate(grid.mdp, walker({"a": 1.3}), episodes=60))
    assert_ends(fit.intervals()["a"], (1, 1 / 0.8**2))
    assert fit.unidentified == ()


@pytest.mark.slow
def test_psi_and_the_scale_of_temptation_are_known_only_as_a_product():
    grid = dsirl.envs.Gridworld("K....\n.#...\nD..#.\n....S", terminal="DK", slip=0.1)

    def dieter(params):
        return agents.Naive(
            reward1=dsirl.OnArrival(grid.reward({"D": params["craving"]})),
            reward2=dsirl.OnArrival(grid.reward({"D": -0.5, "K": 1.0})),
            discount1=params["discount1"],
            discount2=0.95,
            psi=params["psi"],
            temperature=params["temperature"],
        )

    truth = {"craving": 2.0, "psi": 1.0, "discount1": 0.6, "temperature": 0.1}
    params = {"craving": Param(0.1, 5), "psi": Param(0.1, 5), "discount1": Param(0, 0.9)}
    model = Model(grid.mdp, dieter, params | {"temperature": Param(0.01, 1, log=True)})
    fit = dsirl.fit(model, dsirl.simulate(grid.mdp, dieter(truth), episodes=1000))
    assert fit.ridges == (("craving", "psi"),) and "cannot tell apart craving, psi" in fit.summary()

    found = fit.intervals(0.999) | fit.intervals(0.999, of=lambda p: {"product": p["psi"] * p["craving"]})
    for name, value in (truth | {"product": 2.0}).items():
        low, high = found[name]
        assert low < value < high and (high - low > 4 if name in fit.unidentified else high - low < value)
    assert fit.intervals(method="opg")["psi"] == (0.1, 5)
    assert fit.standard_errors(of=lambda p: p["psi"] + p["craving"]) == np.inf


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda fit: fit.intervals(95), "such as 0.95"),
        (lambda fit: fit.intervals(method="wald"), "choose from"),
        (lambda fit: fit.standard_errors("profile"), "choose from"),
        (lambda fit: fit.intervals(of="a"), "function"),
        (lambda fit: fit.intervals(method="bootstrap", draws=20), "39 or more"),
        (lambda fit: fit.standard_errors("clustered", by="subject"), "only one subject"),
        (lambda fit: fit.standard_errors(by="subject"), "only one subject"),
        (lambda fit: fit.standard_errors(by="person"), "by is 'person'"),
        (lambda fit: fit.standard_errors("robust", by="subject"), "every row as independent"),
        (lambda fit: fit.intervals(method="opg", by="subject"), "every row as independent"),
        (
            lambda _: dsirl.fit(logit.model(), data, method="evolution", generations=1).intervals(),
            "not converged",
        ),
    ],
)
def test_bad_requests(fit, attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(fit)
