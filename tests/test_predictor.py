"""`Predictor`: stacked tasks, warm starts, planner hints and certified predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dsirl
from dsirl import Demonstrations, Model, Param, Status, agents
from dsirl.models import certified, planning_task
from dsirl.models.prediction import Prediction, SearchSettings, combine_statuses
from dsirl.planning.warm_start import SearchPlan

pytestmark = [pytest.mark.xdist_group("predictor"), pytest.mark.usefixtures("float64")]

PARAMS = {"weight": np.array(0.7)}


def make_mdp(seed, num_states=4):
    return dsirl.MDP(np.random.default_rng(seed).dirichlet(np.ones(num_states), size=(num_states, 2)))


def make_model(state_counts, covariates=()):
    """Task i has `state_counts[i]` states, and its own transitions and features."""
    features = [np.random.default_rng(i).normal(size=(count, 2)) for i, count in enumerate(state_counts)]

    def make_agent(params, x):
        return agents.Soft(features[x["task"]] * (params["weight"] - x.get("price", 0.0)), 0.8)

    mdps = {task: make_mdp(task, count) for task, count in enumerate(state_counts)}
    return Model(mdps, make_agent, {"weight": Param(-3, 3)}, covariates=covariates)


def make_data(tasks):
    rows = np.arange(len(tasks))
    return Demonstrations.from_arrays(rows % 3, rows % 2, tasks=tasks, covariates={"price": rows / 10})


def prepare_predictor(model, data):
    objective, build_design = model.prepare([data])
    return objective.predictor, build_design(data)


def test_program_size_is_independent_of_task_count():
    def count_equations(num_tasks):
        predictor, design = prepare_predictor(make_model([4] * num_tasks), make_data(np.arange(num_tasks)))
        search = SearchSettings(None, 0.0)
        return len(jax.make_jaxpr(lambda tree: tree(PARAMS, design.conditions, search))(predictor).eqns)

    assert count_equations(2) == count_equations(12)


@pytest.mark.slow
def test_stacked_tasks_match_separate_tasks():
    # The two shapes alternate; task 4 has no rows, and task 5 has more conditions than tasks 0 and 2.
    model, data = make_model([4, 3, 4, 3, 4, 4], ["price"]), make_data([3, 0, 5, 1, 2, 5])
    predictor, design = prepare_predictor(model, data)
    assert [stack.indices for stack in predictor.stacks] == [(0, 2, 4, 5), (1, 3)]

    def compute_stacked(params):
        log_probs = predictor(params, design.conditions, SearchSettings(None, 0.0)).log_probs
        return log_probs[design.contexts, data.actions]

    def compute_separate(params):
        return dsirl.log_likelihood(model, params, data, by="row")

    actual, expected = (
        jax.jvp(function, (PARAMS,), ({"weight": np.array(1.0)},))
        for function in (compute_stacked, compute_separate)
    )
    assert_allclose(actual, expected, rtol=1e-9)


def test_task_labels_and_bounds_are_not_static():
    def get_structure(labels, high):
        mdps = {label: make_mdp(seed) for seed, label in enumerate(labels)}
        model = Model(mdps, lambda p: agents.Soft(p["w"] * np.arange(4.0), 0.8), {"w": Param(0, high)})
        return jax.tree.structure(model.prepare([make_data(labels)]).objective)

    assert get_structure(["a", "b"], 1) == get_structure(["c", "d"], 2)


def test_each_plan_receives_its_own_guess(monkeypatch):
    def add_guess_to_reward(mdp, agent, guess, tolerance, **hints):
        values = agent.reward if guess is None else agent.reward + guess
        return SearchPlan(jax.nn.log_softmax(values), values, jnp.int32(Status.CONVERGED), values)

    monkeypatch.setattr(planning_task, "plan_for_search", add_guess_to_reward)
    predictor, design = prepare_predictor(make_model([4, 3, 4], ["price"]), make_data([0, 1, 2, 0, 1, 2]))
    cold = predictor(PARAMS, design.conditions, SearchSettings(None, 0.0))
    warm = predictor(PARAMS, design.conditions, SearchSettings(cold.values, 0.0))
    assert [values.shape for values in cold.values] == [(2, 2, 4, 2), (2, 3, 2)]
    for warm_values, cold_values in zip(warm.values, cold.values, strict=True):
        assert_allclose(warm_values, 2 * cold_values)


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ([Status.CONVERGED, Status.CONVERGED], Status.CONVERGED),
        ([Status.CONVERGED, Status.CYCLES], Status.CYCLES),
        ([Status.OVERFLOW, Status.CYCLES], Status.OVERFLOW),
    ],
)
def test_failure_takes_precedence_over_cycles(statuses, expected):
    assert combine_statuses(jnp.array(statuses)) == expected


@pytest.mark.parametrize(
    ("get_discount", "param", "expected"),
    [
        (lambda p, x: 0.5, Param(), 0.9),
        (lambda p, x: 0.99, Param(), 0.99),
        (lambda p, x: p["a"], Param(0, 0.992), 0.995),
        (lambda p, x: 1 / (1 + p["a"]), Param(0.05), 0.99),
        (lambda p, x: jax.nn.sigmoid(p["a"]), Param(), 1.0),
        (lambda p, x: p["a"][0] * (1 - p["a"][1]), Param(0, 0.95, shape=2), 0.99),
        (lambda p, x: x["price"], Param(), 1.0),
    ],
)
def test_max_discount_follows_bounds(get_discount, param, expected):
    def make_agent(params, x):
        return agents.Soft(params["weight"] * np.arange(4.0), get_discount(params, x))

    model = Model(make_mdp(0), make_agent, {"weight": Param(), "a": param}, covariates=["price"])
    assert prepare_predictor(model, make_data([0]))[0].get_task(0).max_discount == expected


@pytest.mark.parametrize(
    ("get_temperature", "expected"),
    [(lambda p: 0.0, True), (lambda p: 1.0, False), (lambda p: p["a"], False)],
)
def test_is_greedy_requires_constant_zero_temperature(get_temperature, expected):
    def make_agent(params):
        return agents.Rational(params["a"] * np.arange(4.0), 0.9, temperature=get_temperature(params))

    model = Model(make_mdp(0), make_agent, {"a": Param(0, 1, start=0)}, choice=dsirl.Lapse(0.1))
    assert prepare_predictor(model, make_data([0]))[0].get_task(0).is_greedy == expected


def test_cycling_elements_are_certified_in_one_batch(monkeypatch):
    full_batch_sizes = []

    def predict_batch(predictor, params, conditions, use_full_plan):
        weights = params["weight"]
        if use_full_plan:
            full_batch_sizes.append(len(weights))
            return Prediction(-weights[:, None, None], np.zeros(len(weights), int))
        return Prediction(weights[:, None, None], (weights % 2).astype(int) * int(Status.CYCLES))

    monkeypatch.setattr(certified, "_predict_batch", predict_batch)
    ((_, predictions),) = certified.predict_all(None, {"weight": np.arange(6.0)}, (), 1)
    assert full_batch_sizes == [8]
    assert predictions.log_probs.ravel().tolist() == [0, -1, 2, -3, 4, -5]
    assert not predictions.status.any()
