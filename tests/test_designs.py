"""Tasks, covariates, choice layers and priors; and new data in the same design."""

import jax
import jax.numpy as jnp
import logit
import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.optimize import minimize
from scipy.special import softmax

import dsirl
from dsirl import Demonstrations, Habit, Lapse, Model, Param, agents

pytestmark = pytest.mark.xdist_group("designs")


def small_world():
    transitions = np.random.default_rng(1).dirichlet(np.ones(4), size=(4, 2))
    return oracles.World(transitions, np.zeros(4, bool), np.ones((4, 2), bool), 3)


WORLDS = {"large": oracles.random_world(2), "timed": small_world()}
FEATURES = {name: np.random.default_rng(3).normal(size=it.allowed.shape) for name, it in WORLDS.items()}
TRUTH = {"taste": 0.8, "habit": 0.7, "lapse": 0.15}


def make_agent(params, x):
    return agents.Soft(FEATURES[x["task"]] * (params["taste"] - x["price"]), 0.7)


model = Model(
    {name: world.mdp() for name, world in WORLDS.items()},
    make_agent,
    {"taste": Param(-3, 3), "habit": Param(-3, 3), "lapse": Param(0, 1)},
    covariates=["price"],
    choice=[Habit("habit"), Lapse("lapse")],
)


class Oracle:
    def __init__(self, params):
        self.params = params
        self.policies = {
            (task, price): oracles.solve(world, make_agent(params, {"task": task, "price": price}))["policy"]
            for task, world in WORLDS.items()
            for price in (0, 0.5, 2)
        }

    def chances(self, task, price, time, state, previous):
        policy, allowed = self.policies[task, price], WORLDS[task].allowed[state]
        odds = (policy[time] if policy.ndim == 3 else policy)[state]
        odds = odds * np.exp(self.params["habit"] * (np.arange(len(odds)) == previous))
        return (1 - self.params["lapse"]) * odds / odds.sum() + self.params["lapse"] * allowed / allowed.sum()

    def rows(self, frame):
        previous = frame.groupby(["subject", "task", "episode"])["action"].shift(fill_value=-1)
        situations = zip(frame["task"], frame["price"], frame["time"], frame["state"], previous, strict=True)
        return np.log(
            [self.chances(*it)[action] for it, action in zip(situations, frame["action"], strict=True)]
        )

    def play(self, random, episodes):
        for episode in range(episodes):
            task, price = list(WORLDS)[episode % 2], random.choice([0, 0.5, 2])
            world, action = WORLDS[task], -1
            state = random.choice(np.flatnonzero(~world.terminal))
            for time in range(world.horizon or 6):
                chances = self.chances(task, price, time, state, action)
                action = random.choice(len(chances), p=chances)
                yield "abc"[episode % 3], task, episode // 6, time, state, action, price
                state = random.choice(len(world.terminal), p=world.transitions[state, action])
                if world.terminal[state]:
                    break


def as_data(frame):
    return Demonstrations.from_frame(
        frame, subject="subject", task="task", episode="episode", time="time", covariates=["price"]
    )


@pytest.fixture(scope="module")
def frame():
    rows = Oracle(TRUTH).play(np.random.default_rng(0), 1200)
    return pd.DataFrame(rows, columns=["subject", "task", "episode", "time", "state", "action", "price"])


@pytest.fixture(scope="module")
def fit(frame):
    return dsirl.fit(model, as_data(frame), method="gradient")


def test_tasks_covariates_and_layers_give_the_oracles_likelihood_in_any_order(frame, float64):
    order = np.random.default_rng(0).permutation(len(frame))
    found = jax.jit(lambda it: dsirl.log_likelihood(model, it, as_data(frame.iloc[order]), by="row"))(TRUTH)
    assert_allclose(found, Oracle(TRUTH).rows(frame)[order], rtol=1e-9)


def test_they_share_one_set_of_parameters(frame, fit):
    assert fit.converged and fit.log_likelihood == pytest.approx(Oracle(fit.params).rows(frame).sum())
    assert all(low < TRUTH[name] < high for name, (low, high) in fit.intervals(0.999).items())
    timed = frame.query("task == 'timed' and price == 2")
    predicted = fit.predict(as_data(timed))[np.arange(len(timed)), timed["action"]]
    assert_allclose(np.log(predicted), Oracle(fit.params).rows(timed))
    assert_allclose(fit.plan({"price": 2}, task="timed").policy, Oracle(fit.params).policies["timed", 2])


def test_a_replica_keeps_the_design_and_follows_the_fit(frame, fit):
    replica = fit.simulate(seed=1).to_frame()
    starts = [it.query("time == 0").drop(columns="action").reset_index(drop=True) for it in (frame, replica)]
    pd.testing.assert_frame_equal(*starts, check_like=True, check_dtype=False)
    assert replica.groupby("task")["time"].max().to_dict() == {"large": 5, "timed": 2}

    following = replica.groupby(["subject", "task", "episode"])["state"].shift(-1).dropna().astype(int)
    moves = replica.loc[following.index].assign(following=following)
    assert all(
        WORLDS[it.task].transitions[it.state, it.action, it.following] > 0 for it in moves.itertuples()
    )
    again = dsirl.fit(model, as_data(replica), method="gradient")
    assert all(low < fit.params[name] < high for name, (low, high) in again.intervals(0.999).items())


def test_a_replica_of_independent_rows_keeps_them_and_redraws_habits():
    random = np.random.default_rng(0)
    actions = np.cumsum(random.random(2000) < 0.1) % 2
    data = Demonstrations.from_arrays(random.integers(3, size=2000), actions, subjects=np.arange(2000) // 500)
    coin = dsirl.Heuristic(lambda *_: jnp.zeros(2), {"habit": Param()}, choice=Habit("habit"))
    fit = dsirl.fit(coin, data, method="gradient")
    repeats = (np.diff(actions.reshape(4, -1)) == 0).mean()
    assert fit.params["habit"] == pytest.approx(np.log(repeats / (1 - repeats)))
    replica = fit.simulate()
    assert_array_equal(replica.states, data.states)
    assert (np.diff(replica.actions) == 0).mean() == pytest.approx(repeats, abs=0.025)


def test_ragged_subjects_are_fitted_as_they_are_alone():
    random = np.random.default_rng(0)
    sizes = {"long": 300, ("a", 2): 20, "short": 12, "middle": 40}
    datasets = {
        label: Demonstrations.from_arrays(
            [0] * size, random.integers(2, size=size), covariates={"dose": random.normal(size=size)}
        )
        for label, size in sizes.items()
    }
    fits = dsirl.fit_many(
        logit.model(), datasets | {"bare": Demonstrations.from_arrays([0], [0])}, method="gradient"
    )
    assert list(fits) == [*sizes, "bare"] and "needs the covariate 'dose'" in fits["bare"].message
    for label, data in datasets.items():
        assert_allclose(list(fits[label].params.values()), logit.maximum(data), atol=1e-5)
    assert fits.intervals()["bare"] is None and fits.intervals()["short"] == fits["short"].intervals()


def test_a_prior_moves_the_estimate_and_stays_out_of_the_log_likelihood():
    data = logit.draw(0, each=30)
    priors = logit.model(a=Param(prior=stats.norm(1, 0.2)), b=Param(log=True, prior=lambda b: -3 * b))
    fit = dsirl.fit(priors, data)

    def score(a, b):
        return logit.rows(data, a, b).sum() + stats.norm(1, 0.2).logpdf(a) - 3 * b

    mode = minimize(lambda it: -score(*it), [0, 1], method="Nelder-Mead", tol=1e-10).x
    assert_allclose(list(fit.params.values()), mode, atol=1e-5)
    assert fit.log_likelihood == pytest.approx(logit.rows(data, *mode).sum(), abs=1e-4)
    assert_allclose(fit.intervals()["a"], logit.profile_ends(score, mode), atol=0.005)


def test_a_lapse_rate_can_be_zero_and_a_function_can_be_a_layer(float64):
    data = Demonstrations.from_arrays([0, 0], [0, 1])

    def likelihood(rate, choice=Lapse("rate")):  # noqa: B008
        rule = dsirl.Heuristic(lambda *_: jnp.array([0, 1, -jnp.inf]), {"rate": Param(0, 1)}, choice=choice)
        return dsirl.log_likelihood(rule, {"rate": rate}, data)

    assert jax.grad(likelihood)(0.0) == pytest.approx((0.5 / softmax([0, 1]) - 1).sum())
    assert likelihood(0.5, lambda p, log_policy: p["rate"] * log_policy) == pytest.approx(
        np.log(softmax([0, 0.5])).sum()
    )


def test_a_delayed_payment_is_discounted_once_a_step():
    task = dsirl.envs.DelayedChoice(3)
    plan = dsirl.solve(task.mdp, agents.Rational(task.reward(2.0, 0, 4.0, 3), 0.5))
    assert_allclose(plan.q[0], [2, 0.5])
    with pytest.raises(ValueError, match="NaN"):
        dsirl.solve(task.mdp, agents.Rational(task.reward(2.0, 0, 4.0, 4), 0.5))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda it: dsirl.fit(model, as_data(it.replace({"timed": "other"}))), "row 6: the task is 'other'"),
        (
            lambda it: dsirl.fit(model, Demonstrations.from_frame(it, task="task")),
            "needs the covariate 'price'",
        ),
        (lambda it: dsirl.fit(model, Demonstrations.from_frame(it, covariates="price")), "no tasks"),
        (lambda it: Demonstrations.from_frame(it, covariates=["subject"]), "Rename it"),
        (lambda it: Demonstrations.from_arrays([0], [0], covariates={"price": [1, 2]}), "lengths differ"),
        (lambda it: Model(model.mdp, {"large": make_agent}, model.params), "list the same"),
        (lambda it: Model(model.mdp, make_agent, model.params, choice=Lapse("slip")), "add it"),
        (lambda it: dsirl.fit(Model(model.mdp, make_agent, model.params), as_data(it)), "asks for 'price'"),
        (
            lambda it: dsirl.fit(dsirl.Heuristic(lambda p, x: p["a"], {"a": Param()}), as_data(it)),
            "each action",
        ),
        (lambda it: Param(prior=stats.johnsonsu(1, 1)), "cannot evaluate"),
        (lambda it: Lapse(2), "probability"),
    ],
)
def test_bad_designs(frame, attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(frame)
