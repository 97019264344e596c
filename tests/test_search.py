"""The search: global maxima, invariance to units, isolation between data sets, and what it compiles."""

import gc
from pathlib import Path

import jax
import jax.numpy as jnp
import logit
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from compilations import count_compilations, count_device_calls
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import comb, expit, log_expit

import dsirl
from dsirl import Demonstrations, Heuristic, Model, Param, agents
from dsirl._utils.programs import count_memory_maps
from dsirl.optimize import scheduler

pytestmark = pytest.mark.xdist_group("search")

ONE_STATE = dsirl.MDP.from_successors(np.zeros((1, 2), int))
BINOMIAL_DATA = Demonstrations.from_arrays([0] * 100, [1] * 80 + [0] * 20)
LOG_ODDS = np.log(4)


def make_log_odds_agent(params):
    return agents.Soft(jnp.array([[0.0, 1.0]]) * params["w"], 0.0)


def build_log_odds_model(*bounds):
    return Model(ONE_STATE, lambda params: make_log_odds_agent(params), {"w": Param(*bounds)})


def build_binary_data(successes, count):
    return Demonstrations.from_arrays([0] * count, [1] * successes + [0] * (count - successes))


def fit_logistic(features, design, coefficients):
    """Return a fit on `features`, and Newton's coefficients, errors and log-likelihood on `design`."""
    rng = np.random.default_rng(0)
    states = rng.integers(0, 60, 4000)
    rows = design[states]
    actions = (rng.random(4000) < expit(rows @ coefficients)).astype(int)
    estimate = np.zeros(3)
    for _ in range(25):
        probabilities = expit(rows @ estimate)
        information = rows.T * (probabilities * (1 - probabilities)) @ rows
        estimate += np.linalg.solve(information, rows.T @ (actions - probabilities))
    errors = np.sqrt(np.linalg.inv(information).diagonal())

    mdp, by_action = dsirl.MDP.from_successors(np.zeros((60, 2), int)), np.stack([0 * features, features], 1)
    model = Model(mdp, lambda params: agents.Soft(by_action @ params["w"], 0.0), {"w": Param(shape=3)})
    fit = dsirl.fit(model, Demonstrations.from_arrays(states, actions))
    return fit, estimate, errors, log_expit((2 * actions - 1) * (rows @ estimate)).sum()


@pytest.mark.parametrize("span_seconds", [1e4, 1e6, 1e8])
def test_unix_timestamp_feature_reaches_the_maximum(span_seconds):
    timestamps = 1.7e9 + np.linspace(0, span_seconds, 60)
    features = np.c_[np.ones(60), timestamps, np.random.default_rng(1).normal(size=60)]
    design = np.c_[features[:, 0], scipy.stats.zscore(timestamps), features[:, 2]]
    fit, estimate, errors, expected = fit_logistic(features, design, [-1, 0.8, 0.5])
    assert fit.converged and fit.log_likelihood == pytest.approx(expected, abs=1e-4)
    slope_interval = np.array(fit.intervals()["w"])[:, 1] * timestamps.std()
    assert_allclose(slope_interval, estimate[1] + 1.96 * errors[1] * np.array([-1, 1]), atol=0.1 * errors[1])


@pytest.mark.parametrize("units", [[1, 9e4, 8.1e9], [1e-9, 1, 1e9], [1e-6, 1e-6, 1e-6]], ids=str)
def test_estimates_and_errors_are_invariant_to_units(units):
    design = np.linspace(0, 1, 60)[:, None] ** np.arange(3)
    fit, estimate, errors, _ = fit_logistic(design * units, design, [-1, 3.6, -1.6])
    assert fit.converged
    assert_allclose(fit.params["w"] * units, estimate, atol=1e-4)
    assert_allclose(fit.standard_errors("hessian")["w"] * units, errors, rtol=1e-3)


@pytest.mark.parametrize("bounds", [(0, 1e7), (-1e15, 1e15), (-3, 1e12), (1, 2)], ids=str)
def test_result_is_invariant_to_the_width_of_the_bounds(bounds):
    fit = dsirl.fit(build_log_odds_model(*bounds), BINOMIAL_DATA)
    assert fit.converged and fit.at_bounds == () and fit.params["w"] == pytest.approx(LOG_ODDS, abs=1e-5)
    assert fit.standard_errors()["w"] == pytest.approx(0.25, rel=1e-4)


def compute_sensitivity_logit(params, x, xp=jnp):
    """Constant-sensitivity discounting. At sooner_delay 0, the derivative in rate is 0 * inf."""
    later, sooner = (
        xp.exp(-((params["rate"] * x[key]) ** params["exponent"])) for key in ("delay", "sooner_delay")
    )
    return 0.5 * (20 * later - 10 * sooner)


@pytest.mark.slow
def test_nan_gradient_falls_back_to_finite_differences_for_its_own_data_set():
    params = {"rate": Param(0, 1, start=0.02), "exponent": Param(0.1, 3, start=0.7)}
    model = Heuristic(
        lambda p, x: logit.binary(compute_sensitivity_logit(p, x)),
        params,
        covariates=["delay", "sooner_delay"],
    )
    datasets = []
    for sooner_delay in 0.0, 1.0:
        x = {"delay": np.tile([2.0, 10, 30, 60, 120], 40), "sooner_delay": np.full(200, sooner_delay)}
        logits = compute_sensitivity_logit({"rate": 0.02, "exponent": 0.7}, x, np)
        actions = (np.random.default_rng(0).random(200) < expit(logits)).astype(int)
        datasets.append(Demonstrations.from_arrays([0] * 200, actions, covariates=x))

    for data, fit in zip(datasets, dsirl.fit_many(model, datasets), strict=True):

        def compute_loss(values, data=data):
            logits = compute_sensitivity_logit(dict(zip(params, values, strict=True)), data.covariates, np)
            return -log_expit((2 * data.actions - 1) * logits).sum()

        best = minimize(compute_loss, [0.02, 0.7], method="Nelder-Mead", tol=1e-12).x
        assert fit.converged
        assert_allclose(list(fit.params.values()), best, rtol=1e-5)
        steps = np.diag(1e-4 * best)
        hessian = [
            [sum(i * j * compute_loss(best + i * a + j * b) for i in (1, -1) for j in (1, -1)) for a in steps]
            for b in steps
        ] / (4 * np.outer(steps.diagonal(), steps.diagonal()))
        expected = np.sqrt(np.linalg.inv(hessian).diagonal())
        assert_allclose(list(fit.standard_errors("hessian").values()), expected, rtol=0.02)
        assert np.isfinite(list(fit.standard_errors("opg").values())).all()


def compute_two_basin_logit(params, x):
    """Most of the box slopes towards a plateau at 0. Only a narrow bump rises above it."""
    return logit.binary(
        2 * jnp.exp(-(((params["w"] - 0.31) / 0.008) ** 2)) - jnp.maximum(0.8 - params["w"], 0)
    )


def test_agreement_on_a_plateau_does_not_end_the_search():
    model = Heuristic(compute_two_basin_logit, {"w": Param(0, 1)})
    for seed in range(3):
        fit = dsirl.fit(model, BINOMIAL_DATA, seed=seed)
        assert fit.converged and fit.log_likelihood == pytest.approx(80 * np.log(0.8) + 20 * np.log(0.2))


def test_narrow_maximum_on_a_bound_is_found():
    def compute_logits(params, x):
        broad = 0.5 * params["b"] - (params["a"] - 0.3) ** 2
        narrow = jnp.exp(-(((params["a"] - 0.8) / 0.01) ** 2)) * params["b"] ** 1e8
        return jnp.array([0, broad + narrow])

    model = Heuristic(compute_logits, {"a": Param(0, 1), "b": Param(0, 1)})
    for seed in range(3):
        fit = dsirl.fit(model, build_binary_data(8, 10), seed=seed)
        assert fit.params == pytest.approx({"a": 0.8, "b": 1}, abs=1e-3)


@pytest.mark.slow
def test_result_does_not_depend_on_the_batch():
    datasets = [logit.draw(seed, b=seed / 10, each=20) for seed in range(20)]
    # One that has no finite maximum, and one that overflows.
    datasets[3] = Demonstrations.from_arrays([0] * 5, [1] * 5, covariates={"dose": logit.LEVELS})
    datasets[5] = Demonstrations.from_arrays(
        [0] * 5, [0, 1, 0, 1, 1], covariates={"dose": 1e300 * logit.LEVELS}
    )
    fits = dsirl.fit_many(logit.model(), datasets)
    for index in 0, 3, 7, 19:
        alone = dsirl.fit(logit.model(), datasets[index])
        assert fits[index].converged
        assert fits[index].log_likelihood == pytest.approx(alone.log_likelihood, abs=1e-8)
    assert not fits[5].converged


def test_identical_new_function_and_same_bucket_compile_nothing():
    datasets = [build_binary_data(successes, 100) for successes in range(20, 80)]
    dsirl.fit(build_log_odds_model(-9, 9), BINOMIAL_DATA).intervals()
    dsirl.fit_many(build_log_odds_model(-9, 9), datasets[:20])
    with count_compilations() as compiled:
        fit = dsirl.fit(build_log_odds_model(-5, 7), datasets[0])
        fit.intervals()
        fit.intervals(method="bootstrap", by="row", draws=39)
        dsirl.fit_many(build_log_odds_model(-9, 9), datasets[:3])
        dsirl.fit_many(build_log_odds_model(-9, 9), datasets)
    assert compiled == []


def test_device_calls_do_not_grow_with_the_batch_within_a_chunk(monkeypatch):
    monkeypatch.setattr(scheduler, "MANY_DATASETS", 1)

    def count_calls(dataset_count):
        with count_device_calls() as calls:
            dsirl.fit_many(build_log_odds_model(-9, 9), [BINOMIAL_DATA] * dataset_count)
        return len(calls)

    monkeypatch.setattr(scheduler, "ACCELERATOR_SLOTS", (64,))
    assert count_calls(1) == count_calls(16) <= 10


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="requires Linux")
def test_refitting_an_identical_new_function_does_not_leak_memory_maps():
    def count_maps_after_fit():
        dsirl.fit(build_log_odds_model(-9, 9), BINOMIAL_DATA)
        gc.collect()
        return count_memory_maps()

    first, _, third = (count_maps_after_fit() for _ in range(3))
    assert third - first < 100


def test_refit_uses_updated_array_inside_nested_jit():
    prizes = {}

    def make_agent(params):
        return agents.Soft(jax.jit(lambda w: w * prizes["now"])(params["w"]), 0.0)

    model = Model(ONE_STATE, make_agent, {"w": Param(-9, 9)})
    for size in 1.0, 4.0:
        prizes["now"] = jnp.array([[0.0, size]])
        fit = dsirl.fit(model, BINOMIAL_DATA, method="gradient")
        assert fit.params["w"] == pytest.approx(LOG_ODDS / size, abs=1e-6)


def test_population_that_the_algorithm_rejects_is_a_value_error():
    with pytest.raises(ValueError, match=r"Open_ES.*population=25"):
        dsirl.fit(build_log_odds_model(-9, 9), BINOMIAL_DATA, algorithm="Open_ES", population=25)


def test_fit_under_strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        fit = dsirl.fit(build_log_odds_model(-9, 9), BINOMIAL_DATA)
        assert fit.converged and "Converged" in fit.summary()


def build_procrastination_model(has_present_bias):
    """Chebolu and Dayan's model, with the units completed as the observed action."""
    units = np.arange(23)
    successors = np.eye(23)[np.minimum(units[:, None] + units, 22)]
    payoff, effort = np.zeros((2, 17, 23, 23))
    payoff[16], effort[:16] = np.where(units >= 14, 56 + (units - 14) / 2, 0)[:, None], units

    def compute_binomial(efficacy):
        failures = np.maximum(units[:, None] - units, 0)
        return comb(units[:, None], units) * efficacy**units * (1 - efficacy) ** failures

    def make_mdp(params):
        transitions = jnp.einsum("ak,skt->sat", compute_binomial(params["efficacy"]), successors)
        return dsirl.MDP(transitions, allowed=units[:, None] + units <= 22, horizon=17)

    def make_agent(params):
        reward, discount = payoff + params["effort"] * effort, params["discount"]
        if has_present_bias:
            return agents.QuasiHyperbolic(
                reward, discount, params["beta"], believed_bias=1.0, temperature=0.2
            )
        return agents.Rational(reward, discount, temperature=0.2)

    def marginalize_actions(params, log_policy):
        return jnp.log(jnp.exp(log_policy) @ compute_binomial(params["efficacy"]) + 1e-300)

    params = {"discount": Param(0, 1), "efficacy": Param(0, 1), "effort": Param(high=0)}
    if has_present_bias:
        params |= {"efficacy": Param(1e-4, 1 - 1e-4), "beta": Param(0.01, 1)}
    return Model(make_mdp, make_agent, params, choice=marginalize_actions)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(("has_present_bias", "student_count"), [(False, 8), (True, 20)])
def test_students_reach_their_best_known_maxima(shared, has_present_bias, student_count):
    """At beta = 1 the present-biased agent is the rational one, so it must fit at least as well."""
    frame = pd.read_csv(shared("procrastination/progress.csv")).query("student <= @student_count")
    frame["completed"] = frame.groupby("student").units.shift(-1) - frame.units
    columns = {"state": "units", "action": "completed", "subject": "student", "time": "week"}
    students = Demonstrations.from_frame(frame.dropna().astype(int), **columns).split(by="subject")
    fits = dsirl.fit_many(build_procrastination_model(has_present_bias), students).values()
    best_known = pd.read_csv(shared("procrastination/best_known.csv")).negative_log_likelihood[:student_count]
    assert all(fit.converged for fit in fits)
    assert (np.array([fit.log_likelihood for fit in fits]) > -best_known - 0.05).all()
