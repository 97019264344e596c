"""Likelihoods and fits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import dsirl
from dsirl import Demonstrations, Model, Param, agents
from dsirl.results import progress

world = oracles.random_world(5)
mdp = world.mdp()
FEATURES = np.random.default_rng(5).normal(size=(12, 3, 2))


def linear_agent(params):
    return agents.Soft(FEATURES @ params["w"], 0.9)


def linear_model(*bounds, **options):
    return Model(mdp, linear_agent, {"w": Param(*bounds, shape=2, **options)})


def draw(seed=0, w=(1.0, 0.5)):
    return dsirl.simulate(mdp, linear_agent({"w": np.array(w)}), episodes=200, seed=seed)


def oracle_rows(w, data):
    return np.log(oracles.solve(world, linear_agent({"w": np.array(w)}))["policy"][data.states, data.actions])


@pytest.fixture(scope="module")
def data():
    return draw()


@pytest.fixture(scope="module")
def best(data):
    """The maximum, by SciPy over the NumPy oracle."""
    return minimize(lambda w: -oracle_rows(w, data).sum(), [0, 0], method="Nelder-Mead", tol=1e-7)


def test_the_log_likelihood_and_its_parts(data, float64):
    model, params = linear_model(), {"w": [0.3, -0.2]}
    labelled = Demonstrations.from_arrays(
        data.states, data.actions, episodes=data.episodes, subjects=data.episodes // 70
    )
    rows = oracle_rows(params["w"], data)
    assert_allclose(dsirl.log_likelihood(model, params, data), rows.sum())
    for by, groups in (
        ("row", np.arange(len(data))),
        ("episode", data.episodes),
        ("subject", data.episodes // 70),
    ):
        assert_allclose(dsirl.log_likelihood(model, params, labelled, by=by), np.bincount(groups, rows))


def test_the_log_likelihood_is_flat_at_the_maximum_in_float32(data, best):
    gradient = jax.jit(jax.grad(lambda w: dsirl.log_likelihood(linear_model(), {"w": w}, data)))
    assert abs(gradient(best.x)).max() < 1e-4 * abs(gradient(best.x + 0.5)).max()


@pytest.mark.parametrize(
    ("options", "accuracy"),
    [
        ({}, 1e-6),
        ({"method": "gradient"}, 1e-6),
        ({"method": "evolution"}, 1e-3),
        ({"method": "evolution", "algorithm": "CMA_ES"}, 1e-3),
        ({"algorithm": "pso"}, 1e-6),
        ({"method": "gradient", "optimizer": optax.adam(0.01)}, 1e-3),
        ({"method": "gradient", "optimizer": optax.lbfgs()}, 1e-5),
    ],
    ids=["auto", "scoring", "evolution", "cma-es", "swarm", "adam", "l-bfgs"],
)
def test_every_method_finds_the_maximum(data, best, options, accuracy):
    fit = dsirl.fit(linear_model(), data, **options)
    assert fit.converged and fit.unidentified == () and fit.at_bounds == ()
    assert_allclose(fit.params["w"], best.x, atol=accuracy)
    assert_allclose(fit.log_likelihood, oracle_rows(fit.params["w"], data).sum(), rtol=1e-12)
    assert_allclose(np.log(fit.predict(data)[np.arange(len(data)), data.actions]).sum(), fit.log_likelihood)


@pytest.mark.parametrize(
    "model",
    [
        linear_model(-5, 5),
        linear_model(0),
        linear_model(high=3),
        linear_model(log=True),
        linear_model(start=-300),
    ],
    ids=["box", "above", "below", "log", "far"],
)
def test_the_form_of_a_parameter_does_not_move_the_estimate(data, best, model):
    assert_allclose(dsirl.fit(model, data).params["w"], best.x, atol=1e-6)


def test_an_estimate_on_a_bound_is_flagged(data):
    fit = dsirl.fit(linear_model(-1, [0.7, 2], names=["size", "taste"]), data)
    along_bound = minimize(lambda w: -oracle_rows([0.7, *w], data).sum(), [0], method="Nelder-Mead", tol=1e-7)
    assert_allclose(fit.params["w"], [0.7, *along_bound.x], atol=1e-6)
    assert fit.converged and fit.at_bounds == ("w[size]",) and "on a bound" in fit.summary()


def test_parameters_that_trade_off_are_not_presented_as_answers(data):
    def make(params):
        return agents.Soft(FEATURES @ jnp.array([params["a"] + params["b"], params["c"]]), 0.9)

    fit = dsirl.fit(
        Model(mdp, make, dict.fromkeys(["a", "b", "c", "unused"], Param(-3, 3))), data, method="gradient"
    )
    assert fit.unidentified == ("a", "b", "unused")
    assert fit.summary().count("not identified") == 3


def test_a_search_that_is_cut_short_says_so(data):
    fit = dsirl.fit(linear_model(), data, method="evolution", generations=2)
    assert not fit.converged and "NOT CONVERGED" in fit.summary()


def test_the_same_seed_gives_the_same_fit(data):
    first, second, other = (
        dsirl.fit(linear_model(), data, method="evolution", seed=s).params["w"] for s in (1, 1, 2)
    )
    assert first.tolist() == second.tolist() != other.tolist()


def test_many_fits_equal_single_ones_and_survive_a_bad_data_set(data):
    datasets = {"a": data, "bad": Demonstrations.from_arrays([99], [0]), "b": draw(1, (-1, 2))}
    fits = dsirl.fit_many(linear_model(), datasets)
    assert list(fits) == list(datasets)
    assert not fits["bad"].converged and np.isnan(fits["bad"].params["w"]).all()
    assert "state 99 is out of range" in fits["bad"].summary()
    for name in "ab":
        assert_allclose(
            fits[name].params["w"], dsirl.fit(linear_model(), datasets[name]).params["w"], atol=1e-6
        )


@pytest.mark.slow
def test_many_parameters_go_to_l_bfgs():
    wide = dsirl.envs.random_mdp(70, 2, seed=1)

    def make(params):
        return agents.Soft(params["bonus"][:, None] * np.array([0, 1.0]), 0.5)

    sample = dsirl.simulate(wide, make({"bonus": np.linspace(-1, 1, 70)}), episodes=20_000, max_steps=2)
    fit = dsirl.fit(Model(wide, make, {"bonus": Param(shape=70)}), sample, method="gradient")
    counts = sample.counts(wide)
    assert fit.converged
    # With a parameter for each state, the maximum reproduces each state's frequencies.
    assert_allclose(fit.plan().policy, counts / counts.sum(axis=1, keepdims=True), atol=1e-4)


@pytest.mark.slow
def test_starts_agree_among_many_parameters():
    def make(params):
        return agents.Soft(params["bonus"][:, None] * np.array([0, 1.0]), 0.5)

    small = dsirl.envs.random_mdp(9, 2, seed=1)
    sample = dsirl.simulate(small, make({"bonus": np.linspace(-1, 1, 9)}), episodes=2000, max_steps=2)
    fit, counts = dsirl.fit(Model(small, make, {"bonus": Param(shape=9)}), sample), sample.counts(small)
    assert fit.converged and "4 of 4 local optimizations" in fit.message
    assert_allclose(fit.plan().policy, counts / counts.sum(axis=1, keepdims=True), atol=1e-6)


@pytest.mark.slow
def test_dynamics_can_be_fitted_and_hypotheses_without_a_plan_are_counted():
    # Waiting costs 1 a step and reaches a prize of 3 with some chance; leaving pays nothing.
    def dynamics(params):
        chances = jnp.array([[[params["p"], 1 - params["p"]], [1, 0]], [[1, 0], [1, 0]]])
        return dsirl.MDP.from_successors([[[1, 0], [1, 1]], [[1, 1], [1, 1]]], chances, terminal=[0, 1])

    def make(params):
        return agents.Rational([[[-1, 2], [0, 0]], [[0, 0], [0, 0]]], 1, temperature=1)

    fit = dsirl.fit(
        Model(dynamics, make, {"p": Param(0, 1.5)}), Demonstrations.from_arrays([0] * 4, [0, 0, 0, 1])
    )
    assert fit.params["p"] == pytest.approx(1 / (3 - np.log(3)), abs=1e-5)  # logit(3/4) = 3 - 1/p
    assert fit.failed_plans[dsirl.Status.INVALID_INPUT] > 0


@pytest.mark.slow
def test_a_model_that_never_has_a_plan_is_an_error():
    model = Model(
        dsirl.MDP.from_successors([[0, 0]]), lambda p: agents.Soft(p["r"], 1), {"r": Param(1, 2, shape=1)}
    )
    with pytest.raises(ValueError, match=r"No parameters.*discount below 1"):
        dsirl.fit(model, Demonstrations.from_arrays([0], [0]))


def test_a_fit_sees_changes_to_what_make_agent_closes_over(data, best):
    features = FEATURES.copy()
    model = Model(mdp, lambda p: agents.Soft(features @ p["w"], 0.9), {"w": Param(shape=2)})
    assert_allclose(dsirl.fit(model, data, method="gradient").params["w"], best.x, atol=1e-6)
    features *= 1e-6
    assert_allclose(dsirl.fit(model, data, method="gradient").params["w"], 1e6 * best.x, rtol=1e-5)


def test_long_fits_show_progress(data, capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0)
    dsirl.fit(linear_model(), data)
    assert capsys.readouterr().err == ""
    dsirl.fit(linear_model(), data, progress=True)
    assert "Fitting" in capsys.readouterr().err
    heard = []
    fit = dsirl.fit(linear_model(), data, progress=heard.append)
    assert heard == sorted(heard) and heard[0] < heard[-1] == pytest.approx(fit.log_likelihood, abs=1e-6)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda d: dsirl.fit(
                Model(mdp, lambda p: agents.Rational(p["r"], 0.9), {"r": Param(shape=12)}), d
            ),
            "temperature is 0.*positive",
        ),
        (
            lambda d: dsirl.fit(Model(mdp, lambda p: agents.Soft(p["r"], 0.9), {"r": Param(shape=5)}), d),
            r"reward has shape \(5,\)",
        ),
        (lambda d: dsirl.fit(Model(mdp, linear_agent, {"v": Param()}), d), "asks for 'w'"),
        (lambda d: dsirl.fit(linear_model(), Demonstrations.from_arrays([12], [0])), "Row 0: state 12"),
        (lambda d: dsirl.fit(Model(mdp, lambda p: np.exp(p["r"]), {"r": Param()}), d), "jax.numpy"),
        (lambda d: dsirl.fit(linear_model(), d.to_frame()), "from_frame"),
        (lambda d: dsirl.fit(linear_model(), d, method="best"), "choose"),
        (lambda d: dsirl.fit(linear_model(), d, algorithm="best"), "CMA_ES"),
        (lambda d: dsirl.fit_many(linear_model(), d), "split"),
        (lambda d: dsirl.log_likelihood(linear_model(), {"w": 1.0}, d), r"w has shape \(\)"),
        (lambda d: Model(mdp, linear_agent, {"w": (0, 1)}), "Param"),
        (lambda d: Param(1, 0), "low=1.0 and high=0.0"),
        (lambda d: Param(0, 1, start=2), "start=2"),
        (lambda d: Param(-1, 1, log=True), "log=True"),
    ],
)
def test_bad_models(data, attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(data)
