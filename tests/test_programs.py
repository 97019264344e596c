"""Traced functions, and the bound on live programs."""

import collections
import functools
import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilations import count_compilations, count_device_calls
from numpy.testing import assert_allclose

import dsirl
from dsirl._utils import programs
from dsirl._utils.programs import bounded_jit, count_memory_maps
from dsirl._utils.tracing import TracedFunction

EXAMPLE = np.ones(3)
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="requires /proc")


def trace(function):
    with jax.enable_x64(True):
        return TracedFunction.of(function, EXAMPLE)


def evaluate(traced):
    with jax.enable_x64(True):
        return np.asarray(traced(EXAMPLE))


def make_custom_jvp(scale):
    function = jax.custom_jvp(lambda x: x + 1)
    function.defjvp(lambda primals, tangents: (function(*primals), scale * tangents[0]))
    return function


def make_custom_vjp(scale):
    function = jax.custom_vjp(lambda x: x + 1)
    function.defvjp(lambda x: (function(x), None), lambda _, cotangent: (scale * cotangent,))
    return function


def make_second_order_rule(scale):
    function = jax.custom_jvp(lambda x: x + 1)
    function.defjvps(lambda tangent, _, x: make_custom_jvp(scale)(x) * tangent)
    return function


def make_nested_jit(scale):
    array = np.full(3, scale)
    return jax.jit(lambda x: x * array)


FUNCTION_FACTORIES = {
    "literal": lambda scale: lambda x: scale * x,
    "output literal": lambda scale: lambda x: (x, scale),
    "nested jit": make_nested_jit,
    "jit in scan": lambda scale: lambda x: jax.lax.fori_loop(0, 2, lambda _, y: make_nested_jit(scale)(y), x),
    "jit in cond": lambda scale: lambda x: jax.lax.cond(x[0] > 0, make_nested_jit(scale), jnp.sin, x),
    "custom_jvp": make_custom_jvp,
    "array in custom_jvp": lambda scale: make_custom_jvp(np.full(3, scale)),
    "second derivative": make_second_order_rule,
    "custom_vjp": make_custom_vjp,
    "library functions": lambda scale: (
        lambda x: jax.nn.relu(x).at[0].set(scale) + jax.random.normal(jax.random.key(0)) + jnp.sort(x)
    ),
}


@pytest.mark.parametrize("make_function", FUNCTION_FACTORIES.values(), ids=FUNCTION_FACTORIES)
def test_traced_functions_are_equal_only_for_equal_computations(make_function):
    first, second, different = (trace(make_function(scale)) for scale in (2.0, 2.0, 2.0 + 2**-51))
    assert jax.tree.structure(first) == jax.tree.structure(second) != jax.tree.structure(different)


def test_function_names_do_not_affect_equality():
    def double(x):
        return 2 * x

    assert jax.tree.structure(trace(jax.jit(double))) == jax.tree.structure(trace(jax.jit(lambda x: 2 * x)))


def test_operand_order_and_output_structure_affect_equality():
    functions = lambda x: x - x**2, lambda x: x**2 - x, lambda x: {"a": x}, lambda x: {"b": x}
    assert len({jax.tree.structure(trace(function)) for function in functions}) == len(functions)


def test_closed_over_arrays_affect_the_result_but_not_the_structure():
    array = np.ones(3)
    first = trace(lambda x: x * array)
    array[:] = 2
    second = trace(lambda x: x * array)
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert (evaluate(first)[0], evaluate(second)[0]) == (1, 2)


def test_nested_constants_are_copied():
    array = np.ones(3)
    function = jax.jit(lambda x: x * array)
    first = trace(function)
    array[:] = 2
    second = trace(function)
    assert jax.tree.structure(first) != jax.tree.structure(second)
    assert (evaluate(first)[0], evaluate(second)[0]) == (1, 2)


def test_callbacks_are_compared_by_identity():
    def trace_callback(callback):
        return trace(lambda x: jax.pure_callback(callback, x, x))

    callbacks = [lambda x, scale=scale: scale * x for scale in (1, 2)]
    first, second, different = map(trace_callback, [callbacks[0], *callbacks])
    assert jax.tree.structure(first) == jax.tree.structure(second) != jax.tree.structure(different)


def test_undefined_derivative_rule_does_not_prevent_tracing():
    function = jax.custom_jvp(lambda x: x + 1)
    function.defjvp(lambda *_: 1 / 0)
    assert evaluate(trace(function))[0] == 2


def test_32_bit_constants_and_type_errors_do_not_clear_caches(monkeypatch):
    weights, indices, unrelated = np.ones(3, np.float32), np.arange(3, dtype=np.int32), np.ones(3)
    user_function = jax.jit(lambda x: (x * weights * unrelated)[indices])
    user_function(EXAMPLE)
    monkeypatch.setattr(jax, "clear_caches", lambda: pytest.fail("The caller's caches were cleared."))
    device_array, float64_array = jnp.ones(3), np.ones(3)
    trace(lambda x: (x * weights * weights[::-1])[indices] * device_array * np.float32(2))
    trace(lambda x: x * jnp.asarray(float64_array, jnp.float32) * float64_array.astype(np.float32))
    with pytest.raises(TypeError, match="incompatible shapes"):
        trace(lambda x: x * np.ones(4))


@pytest.mark.parametrize(
    "multiply",
    [jnp.multiply, jax.lax.mul, lambda x, array: jax.jit(lambda y: y * array)(x)],
    ids=["rounding", "dtype error", "nested"],
)
def test_array_shared_with_a_32_bit_jit_keeps_its_precision(multiply):
    array = np.full(3, 1 / 3)
    user_function = jax.jit(lambda x: x * array)
    user_function(EXAMPLE)
    traced = trace(lambda x: multiply(x, array))
    assert evaluate(traced)[0] == 1 / 3
    assert jax.jit(lambda x: multiply(x, array))(EXAMPLE).dtype == np.float32


def test_solve_batch_compiles_nothing_for_an_identical_new_lambda():
    mdp = dsirl.MDP(np.ones((1, 2, 1)), horizon=1)

    def solve_with_reward(reward):
        return dsirl.solve_batch(mdp, lambda scale: dsirl.agents.Soft(scale * reward, 0.5), [1.0, 2.0])

    solve_with_reward(np.array([[0.0, 1.0]]))
    with count_compilations() as compilations, count_device_calls() as calls:
        plans = solve_with_reward(np.array([[0.0, 3.0]]))
    assert compilations == [] and len(calls) == 1
    assert_allclose(plans.q[..., 1].ravel(), [3, 6])


@pytest.fixture
def empty_program_cache(monkeypatch):
    monkeypatch.setattr(programs, "_programs", collections.OrderedDict())


@functools.partial(bounded_jit, static_argnums=1)
def compute_power(x, exponent, *, offset=0.0):
    return jnp.sin(x).cumsum() ** exponent + offset


def test_bounded_jit_matches_the_function_on_the_host_and_under_transformations():
    expected = np.sin(EXAMPLE).cumsum() ** 2
    assert_allclose(compute_power(EXAMPLE, 2, offset=1.0), expected + 1, rtol=1e-6)
    assert_allclose(jax.jit(lambda x: compute_power(x, 2))(EXAMPLE), expected, rtol=1e-6)
    assert_allclose(jax.jit(lambda: compute_power(EXAMPLE, 2))(), expected, rtol=1e-6)
    assert_allclose(jax.grad(lambda x: compute_power(x, 1)[0])(EXAMPLE), [np.cos(1), 0, 0], rtol=1e-6)
    with jax.enable_x64(True):
        assert compute_power(EXAMPLE, 2).dtype == np.float64


def test_least_recently_used_program_is_evicted(empty_program_cache, monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 2)
    user_function = jax.jit(lambda x: x + 1)
    user_function(EXAMPLE)
    counts = []
    for exponent in 1, 2, 1, 3, 1, 2:
        with count_compilations() as compilations:
            compute_power(EXAMPLE, exponent)
            user_function(EXAMPLE)
        counts.append(len(compilations))
    assert counts == [1, 1, 0, 1, 0, 1]


@requires_linux
@pytest.mark.parametrize("limit", [{"MAX_PROGRAMS": 2}, {"MAX_MEMORY_MAP_FRACTION": 0, "MIN_PROGRAMS": 1}])
@pytest.mark.slow
def test_evicted_programs_release_their_memory_maps(empty_program_cache, monkeypatch, limit):
    def measure_growth(exponents):
        gc.collect()
        initial_count = count_memory_maps()
        for exponent in exponents:
            compute_power(EXAMPLE, exponent).block_until_ready()
        return count_memory_maps() - initial_count

    measure_growth(range(2, 4))
    unbounded_growth = measure_growth(range(4, 14))
    for name, value in limit.items():
        monkeypatch.setattr(programs, name, value)
    assert measure_growth(range(14, 24)) < -unbounded_growth / 2 < 0


def test_threads_that_need_one_program_compile_it_once():
    barrier, traces = threading.Barrier(4, timeout=60), []

    @bounded_jit
    def trace_slowly(x):
        traces.append(None)
        time.sleep(0.1)
        return jnp.sin(x)

    def call_together(_):
        barrier.wait()
        return trace_slowly(EXAMPLE)

    with count_compilations() as compilations, ThreadPoolExecutor(4) as pool:
        list(pool.map(call_together, range(4)))
    assert len(traces) == len(compilations) == 1


def test_different_programs_are_built_concurrently():
    barrier = threading.Barrier(2, timeout=60)

    @bounded_jit
    def wait_for_other_thread(x):
        barrier.wait()
        return x + 1

    with ThreadPoolExecutor(2) as pool:
        assert list(map(len, pool.map(wait_for_other_thread, [np.ones(1), np.ones(2)]))) == [1, 2]
