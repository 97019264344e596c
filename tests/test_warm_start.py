"""`plan_for_search` against `plan` and its forward derivatives."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsirl import MDP, agents, biases, envs, plan
from dsirl.agents.single import SingleSystem
from dsirl.planning.pure import sketch
from dsirl.planning.warm_start import plan_for_search
from dsirl.solvers.equation import Backup
from dsirl.solvers.search_storage import SharedSuccessors, share_successors
from dsirl.solvers.status import Status

pytestmark = pytest.mark.usefixtures("float64")

GRID = envs.Gridworld("G...\n.#..\n....", terminal="G", slip=0.2).mdp
CYCLIC = envs.random_mdp(12, 2, seed=1)
DENSE = envs.random_mdp(12, 2, successors=12, terminals=1, seed=2)
FEATURES = np.random.default_rng(0).normal(size=(2, 12, 2))
POINT = np.array([0.7, -0.4, 0.9])  # two reward weights, and a discount or 3 psi
DONUT = envs.DonutGrid(temperature=0.01)
# Value iteration cycles at about half of these rewards.
DONUT_POINTS = np.array([1.0, 0.0, -1.0, 1.0]) + 0.1 * np.random.default_rng(0).normal(size=(128, 4))


class MeanOfMaxAndMean(Backup):
    def __call__(self, actions, q):
        return ((actions.max(q[0]) + actions.mean(q[0])) / 2,)


class CautiousAgent(SingleSystem):
    def backup(self):
        return MeanOfMaxAndMean()


def build_single(agent_type, mdp, **options):
    return lambda point: (
        mdp,
        agent_type(FEATURES[0] @ point[:2], point[2], **{"temperature": 0.5} | options),
    )


def build_dual(agent_type, mdp, **options):
    def build(point):
        reward1, reward2 = FEATURES @ point[:2]
        numbers = {"discount1": 0.5, "discount2": 0.9, "psi": point[2] / 3, "temperature": 0.5}
        return mdp, agent_type(reward1=reward1, reward2=reward2, **numbers, **options)

    return build


def build_with_traced_transitions(point):
    probs = jax.nn.softmax(point[0] * np.random.default_rng(1).normal(size=(12, 9, 12)))
    mdp = MDP(probs, allowed=np.arange(9) <= np.arange(12)[:, None], horizon=4)
    return mdp, agents.Rational(FEATURES[0] @ point[:2], point[2], temperature=-point[1])


def build_episodic(point):
    return GRID, agents.Rational(point[0] * (np.arange(12) == 0) + point[1], point[2], temperature=0.5)


def build_donut_agent(point):
    return DONUT.sophisticated(dict(zip(DONUT.truth, point, strict=True)))


class Case(NamedTuple):
    build: Any
    max_discount: float = 0.95
    is_greedy: bool = False


CASES = {
    "soft": Case(build_single(agents.Soft, CYCLIC)),
    "soft_grid": Case(build_single(agents.Soft, GRID), 0.9999),
    "user_backup": Case(build_single(CautiousAgent, DENSE)),
    "naive": Case(build_dual(agents.Naive, CYCLIC)),
    "sophisticated": Case(build_dual(agents.Sophisticated, CYCLIC)),
    "horizon": Case(build_with_traced_transitions, 1.0),
    "undiscounted": Case(build_episodic, 1.0),
    "boltzmann": Case(build_single(agents.Boltzmann, DENSE)),
    "greedy": Case(build_single(agents.Rational, CYCLIC, temperature=0.0), is_greedy=True),
    "noisy_sophisticated": Case(build_dual(agents.Sophisticated, CYCLIC, anticipates_noise=True)),
    "noisy_naive": Case(build_dual(agents.Naive, GRID, anticipates_noise=True)),
    "quasi_hyperbolic": Case(build_single(agents.QuasiHyperbolic, GRID, present_bias=0.8)),
    "committed": Case(build_dual(agents.Committed, GRID.with_horizon(3))),
    "naive_horizon": Case(build_dual(agents.Naive, CYCLIC.with_horizon(3))),
    "optimism": Case(build_single(agents.Soft, GRID, biases=[biases.Optimism(0.3)])),
    "extremal": Case(build_single(agents.Rational, GRID, biases=[biases.Extremal(0.6)])),
    "illusion": Case(build_single(agents.Soft, GRID, biases=[biases.IllusionOfControl(2.0)])),
    "myopic": Case(build_single(agents.Soft, CYCLIC, biases=[biases.Myopic(3)])),
}
FAST_CASES = ["soft_grid", "naive", "sophisticated", "horizon"]


def call_planner(name, point, guess, tolerance):
    build, max_discount, is_greedy = CASES[name]
    return plan_for_search(*build(point), guess, tolerance, max_discount=max_discount, is_greedy=is_greedy)


@functools.cache
def compile_search(name):
    """Return a batched function of a point, each stage's guess with its Jacobian, and a tolerance."""

    def differentiate(point, guesses, tolerance):
        def predict(moved):
            guess = tuple(values + jacobian @ (moved - point) for values, jacobian in guesses)
            result = call_planner(name, moved, guess, tolerance)
            return (result.log_policy, result.q, result.values), result

        return jax.jacfwd(predict, has_aux=True)(point)

    return jax.jit(jax.vmap(differentiate))


@functools.cache
def get_value_shapes(name):
    return [
        stage.shape
        for stage in jax.eval_shape(functools.partial(call_planner, name), POINT, None, 0.0).values
    ]


def run_search(
    name, points=(POINT, POINT), guesses=(0.0, 0.0), tolerances=(0.0, 0.0), compiler=compile_search
):
    """Run two batch elements. Each of `guesses` fills an element's values and their Jacobian."""

    def fill(*shape):
        return np.stack([np.full(shape, guess) for guess in guesses])

    stages = [(fill(*shape), fill(*shape, len(POINT))) for shape in get_value_shapes(name)]
    return jax.tree.map(np.asarray, compiler(name)(np.array(points), stages, np.array(tolerances)))


@functools.cache
def compile_reference(name):
    def predict(point):
        result = sketch(*CASES[name].build(point))
        return (result.log_policy, result.q), result

    return jax.jit(jax.jacfwd(predict, has_aux=True))


def assert_matches_plan(name, point, output, index, tolerance=1e-11, tangent_tolerance=1e-10):
    expected_jacobians, expected = compile_reference(name)(np.asarray(point))
    jacobians, result = output
    assert result.status[index] == expected.status == Status.CONVERGED
    np.testing.assert_allclose(result.log_policy[index], expected.log_policy, atol=tolerance, rtol=0)
    np.testing.assert_allclose(result.q[index], expected.q, atol=tolerance, rtol=1e-11)
    for actual, jacobian in zip(jacobians[:2], expected_jacobians, strict=True):
        np.testing.assert_allclose(
            actual[index], jacobian, atol=tangent_tolerance * abs(jacobian).max(), rtol=0
        )


@pytest.mark.parametrize(
    "name", [name if name in FAST_CASES else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_results_match_plan_within_each_elements_tolerance(name):
    output = run_search(name, tolerances=(0.0, 1e-4))
    assert_matches_plan(name, POINT, output, 0)
    assert_matches_plan(name, POINT, output, 1, tolerance=5e-4, tangent_tolerance=1e-2)


@pytest.mark.parametrize("name", ["soft_grid", "naive", "sophisticated"])
@pytest.mark.parametrize("guess", [np.nan, np.inf, -1e300, 50.0])
def test_bad_guess_does_not_change_the_result(name, guess):
    assert_matches_plan(name, POINT, run_search(name, guesses=(guess, 0.0)), 0)


@pytest.mark.parametrize("name", FAST_CASES)
@pytest.mark.parametrize("point", [[np.nan, -0.4, 0.9], [0.7, -0.4, -0.5]])
def test_invalid_element_is_nan_and_does_not_affect_the_batch(name, point):
    output = run_search(name, points=(point, POINT))
    assert output[1].status[0] == Status.INVALID_INPUT
    assert np.isnan(output[1].log_policy[0]).all() and np.isnan(output[1].q[0]).all()
    assert_matches_plan(name, POINT, output, 1)


def test_overflow_is_reported():
    _, result = run_search("naive", points=([5e307, 0.0, 0.95], POINT))
    assert result.status.tolist() == [Status.OVERFLOW, Status.CONVERGED]


def test_zero_reward_converges_from_a_nonzero_guess():
    jacobians, result = run_search("naive", points=([0.0, 0.0, 0.9], POINT), guesses=(3.0, 0.0))
    assert result.status[0] == Status.CONVERGED
    assert not result.q[0].any() and not jacobians[1][0, ..., 2].any()


def test_discount_1_above_max_discount_is_approximate():
    jacobians, result = run_search("soft_grid", points=([0.7, -0.4, 1.0], POINT))
    assert result.status.tolist() == [Status.CYCLES, Status.CONVERGED]
    assert np.isfinite(result.log_policy).all() and np.isfinite(jacobians[0]).all()


def test_temperature_0_on_a_bound_gives_an_approximate_greedy_policy():
    point = np.array([0.7, 0.0, 0.9])
    jacobians, result = run_search("horizon", points=(point, POINT))
    assert result.status[0] == Status.CYCLES
    np.testing.assert_allclose(result.log_policy[0], compile_reference("horizon")(point)[1].log_policy)
    assert np.isfinite(jacobians[0]).all()


def test_factorization_matches_plan_near_discount_1():
    points = np.array([[0.7, -0.4, 0.9999], POINT])
    output = run_search("soft_grid", points=points, guesses=(1e9, 0.0))
    # Rounding alone limits both solvers to plan's error bound, here 1e4 times that of one sweep.
    error_bound = compile_reference("soft_grid")(points[0])[1].error
    assert_matches_plan("soft_grid", points[0], output, 0, tolerance=error_bound, tangent_tolerance=1e-10)
    assert_matches_plan("soft_grid", points[1], output, 1)


@pytest.mark.slow
def test_plans_at_discount_1_succeed_and_fail_as_plan_does():
    points = np.array([[1.0, -0.1, 1.0], [1.0, 0.1, 1.0], [1.0, 0.1, 0.9]])
    result = jax.jit(jax.vmap(lambda point: call_planner("undiscounted", point, None, 0.0)))(points)
    expected = jax.jit(jax.vmap(lambda point: plan(*build_episodic(point))))(points)
    assert result.status.tolist() == [Status.CONVERGED, Status.UNBOUNDED, Status.CONVERGED]
    np.testing.assert_allclose(result.log_policy, expected.log_policy, atol=1e-12)


def test_accurate_guess_and_its_tangent_are_returned_unchanged():
    (_, _, value_jacobians), exact = run_search("soft_grid")
    guess = exact.values[0] * (1 + 1e-6), value_jacobians[0] * (1 + 1e-6)
    jacobians, result = compile_search("soft_grid")(np.stack([POINT] * 2), [guess], np.full(2, 1e-2))
    np.testing.assert_allclose(result.values[0], guess[0], rtol=1e-13)
    np.testing.assert_allclose(jacobians[2][0], guess[1], rtol=1e-13)


@pytest.mark.parametrize(
    ("next_states", "discount"), [((np.arange(12) + 1) % 12, 0.995), (np.arange(12) ^ 1, 0.99)]
)
def test_periodic_chain_is_certified_by_sweeps(next_states, discount):
    """A slow rotation defeats extrapolation, and one of period 2 accumulates rounding errors."""
    result = solve_chain(MDP.from_successors(next_states[:, None]), discount)
    expected = np.linalg.solve(np.eye(12) - discount * np.eye(12)[next_states], FEATURES[0, :, 0])
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose(result.q[:, 0], expected, atol=1e-10)


@jax.jit
def solve_chain(mdp, discount):
    agent = agents.Rational(FEATURES[0, :, 0], discount, temperature=1.0)
    return plan_for_search(mdp, agent, None, 0.0, max_discount=0.995, is_greedy=False)


@pytest.mark.slow
def test_nested_vmaps_match_single_elements():
    """The vmap inside `jacfwd` stands for covariates; the outer batch is large enough to run in chunks."""

    def predict(point):
        def predict_condition(scale):
            return call_planner("soft_grid", point * jnp.array([scale, 1, 1]), None, 0.0).log_policy

        return jax.vmap(predict_condition)(jnp.array([1.0, 2.0]))

    points = np.c_[np.linspace(-1, 1, 120), np.full(120, -0.4), np.resize([0.9, 0.999], 120)]
    jacobians = jax.jit(jax.vmap(jax.jacfwd(predict)))(points)
    for index in 0, 119:
        expected = compile_reference("soft_grid")(points[index] * [2, 1, 1])[0][0] * np.array([2, 1, 1])
        np.testing.assert_allclose(jacobians[index, 1], expected, atol=1e-9 * abs(expected).max())


@pytest.mark.slow
def test_cycling_elements_are_approximate_and_finite():
    points = DONUT_POINTS

    def predict(point):
        result = plan_for_search(
            DONUT.mdp, build_donut_agent(point), None, 0.0, max_discount=0.99, is_greedy=False
        )
        return result.log_policy, result

    tangents, result = jax.jit(jax.vmap(lambda x: jax.jvp(predict, (x,), (x,), has_aux=True)[1:]))(points)
    expected = jax.jit(jax.vmap(lambda point: sketch(DONUT.mdp, build_donut_agent(point))))(points)
    assert set(result.status.tolist()) == {Status.CONVERGED, Status.CYCLES}
    assert np.isfinite(result.log_policy).all() and np.isfinite(tangents).all()
    is_converged = np.asarray(result.status == Status.CONVERGED)
    assert expected.converged[is_converged].all() and is_converged.sum() >= 0.95 * expected.converged.sum()
    np.testing.assert_allclose(result.log_policy[is_converged], expected.log_policy[is_converged], atol=1e-11)


def test_shared_successors_hold_the_same_probabilities():
    shared = share_successors(GRID)
    assert isinstance(shared.transitions, SharedSuccessors) and len(shared.transitions.probs) == 4
    np.testing.assert_allclose(shared.to_sparse().toarray(), GRID.to_sparse().toarray(), atol=1e-15)
    assert share_successors(CYCLIC) is CYCLIC


@pytest.fixture
def use_accelerator_settings(monkeypatch):
    """Return a function that switches to them. Traces depend on the backend, so caches are cleared."""

    def switch_backend():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        jax.clear_caches()

    yield switch_backend
    jax.clear_caches()


@pytest.mark.slow
def test_accelerator_settings_give_the_same_plans_without_callbacks(use_accelerator_settings):
    points = np.array([[0.7, -0.4, 0.9999], POINT])
    expected = run_search("soft_grid", points=points)
    use_accelerator_settings()
    actual = run_search("soft_grid", points=points, compiler=compile_search.__wrapped__)
    np.testing.assert_allclose(actual[1].log_policy, expected[1].log_policy, atol=1e-10)
    np.testing.assert_allclose(actual[0][0], expected[0][0], rtol=1e-7, atol=1e-7)
    program = jax.jit(jax.vmap(jax.jacfwd(lambda point: call_planner("soft_grid", point, None, 0.0).q)))
    assert "callback" not in program.trace(points).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
def test_accelerator_settings_find_the_same_equilibria_in_a_batch(use_accelerator_settings):
    def plan_batch():
        return jax.jit(jax.vmap(lambda point: plan(DONUT.mdp, build_donut_agent(point))))(DONUT_POINTS[:7])

    expected = plan_batch()
    use_accelerator_settings()
    actual = plan_batch()
    assert actual.converged.all()
    np.testing.assert_allclose(actual.q, expected.q, atol=1e-9)
