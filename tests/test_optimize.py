"""The optimizer's parts, against SciPy and against their own invariances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from dsirl import Param
from dsirl.models.parameters import ParameterSpace
from dsirl.optimize.evolution import reflect_at_bounds
from dsirl.optimize.initial_design import add_midpoints, build_design, is_nearly_concave, select_starts
from dsirl.optimize.subproblem import Subproblem, solve_simplex_qp, solve_subproblem

pytestmark = pytest.mark.usefixtures("float64")

SPACE = ParameterSpace.from_params({"a": Param(-1, 3), "b": Param(0), "c": Param(high=0), "d": Param()})
solve_step = jax.jit(lambda problem: solve_subproblem(problem, jnp.bool_(True)))


def make_subproblem(seed, bound=np.inf):
    rng = np.random.default_rng(seed)
    root, ones = rng.normal(size=(3, 6)), np.ones(3)
    slacks = np.array([0, *rng.random(3) / 5, np.inf])
    return Subproblem(
        root @ root.T, rng.normal(size=(5, 3)), slacks, ones, 1e3, 1e3 * ones, -bound * ones, bound * ones
    )


def test_simplex_qp_matches_slsqp():
    solve = jax.jit(solve_simplex_qp)
    for seed in range(30):
        rng = np.random.default_rng(seed)
        vectors, offsets = rng.normal(size=(8, 3)), rng.random(8) * 10.0 ** -(seed % 4)
        vectors[7] = vectors[seed % 7]  # affinely dependent

        def compute_loss(weights, vectors=vectors, offsets=offsets):
            return ((weights @ vectors) ** 2).sum() / 2 + weights @ offsets

        simplex = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
        expected = minimize(
            compute_loss, np.full(8, 1 / 8), bounds=[(0, 1)] * 8, constraints=simplex, tol=1e-14
        )
        weights = np.asarray(solve(vectors, offsets))
        assert weights.min() >= 0 and weights.sum() == pytest.approx(1)
        assert compute_loss(weights) <= expected.fun + 1e-10


def test_step_maximizes_the_lowest_bundle_element():
    for seed in range(10):
        problem = make_subproblem(seed)

        def compute_loss(x, problem=problem):
            return x[:3] @ problem.information @ x[:3] / 2 - x[3]

        def compute_gaps(x, problem=problem):
            return (problem.slacks + problem.gradients @ x[:3] - x[3])[:4]

        expected = minimize(
            compute_loss, np.zeros(4), constraints={"type": "ineq", "fun": compute_gaps}, tol=1e-14
        )
        step = solve_step(problem)
        assert_allclose(step.move, expected.x[:3], atol=1e-6)
        assert_allclose([step.predicted_improvement, step.remaining_improvement], -expected.fun, atol=1e-9)


def test_step_respects_bounds_and_is_invariant_to_units():
    units = np.array([1e-9, 1.0, 1e7])
    for seed in range(10):
        problem = make_subproblem(seed, bound=0.05)._replace(radius=0.5)
        rescaled = problem._replace(
            information=problem.information / np.outer(units, units),
            gradients=problem.gradients / units,
            metric=problem.metric / units,
            **{name: getattr(problem, name) * units for name in ("parameter_range", "lower", "upper")},
        )
        step = solve_step(problem)
        assert abs(step.move).max() <= 0.05 and step.predicted_improvement > 0
        assert_allclose(solve_step(rescaled).move / units, step.move, atol=1e-9)


def test_design_is_nested_feasible_and_dense_near_bounds():
    points = build_design(SPACE, 1024, seed=0)
    assert_allclose(points[:64], build_design(SPACE, 64, seed=0))
    assert ((SPACE.low <= points) & (points <= SPACE.high)).all()
    near_low, near_high = ((abs(points - bound) < 0.01).mean(axis=0) for bound in (SPACE.low, SPACE.high))
    assert min(*near_low[:2], near_high[0], near_high[2]) > 0.05


def test_concavity_screen_rejects_two_modes():
    points = add_midpoints(build_design(SPACE, 16, seed=0))
    values = np.stack([-100 * (points**2).sum(axis=1), -100 * (abs(points[:, 3]) - 0.4) ** 2])
    assert is_nearly_concave(values).tolist() == [True, False]


def test_starts_skip_neighbours_of_earlier_starts():
    points = SPACE.start + np.array([0, 0.001, 0.3, -0.3])[None, :, None] * np.eye(4)[3]
    values, visited = np.array([[4.0, 3, 2, 1]]), np.full((1, 1, 4), np.nan)
    assert_allclose(select_starts(SPACE, points, values, [0.2, 0.2], visited), points[:, [0, 2]])
    assert_allclose(select_starts(SPACE, points, values, [0.2], points[:, [0, 2]]), points[:, [3]])


def test_reflection_stays_within_bounds():
    points = reflect_at_bounds(SPACE, np.random.default_rng(0).normal(0, 3, (100, 4)))
    assert ((SPACE.low < points) & (points < SPACE.high)).all()
    assert_allclose(reflect_at_bounds(SPACE, points), points)
