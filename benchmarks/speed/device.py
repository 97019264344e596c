"""Large batches on this device: plans against a plain vmap and the measured bandwidth, and fits.

The plans' target is for a GPU, with 4,096 members. A CPU gets 256.
"""

import functools

import jax
import jax.numpy as jnp
from measure import Race, clock_of, in_turns
from problems import normal, slippery
from workloads import STUDENT_DIRECTORY, WORKLOADS

import dsirl

DISCOUNT, ERROR = 0.95, 1e-6


def dense_iteration(matrix, reward):
    def sweep(carry):
        _, values = carry
        return values, reward + DISCOUNT * jnp.matmul(matrix, values, precision="highest").max(axis=0)

    def unfinished(carry):
        return abs(carry[1] - carry[0]).max() * DISCOUNT / (1 - DISCOUNT) > ERROR

    return jax.lax.while_loop(unfinished, sweep, (0 * reward, reward))[1]


def bandwidth():
    """The bytes a second that an update in place reads and writes, on an array far larger than any cache."""
    array, passes = jnp.zeros(2**26), 16
    update = jax.jit(lambda array, passes: jax.lax.fori_loop(0, passes, lambda _, it: it + 1, array))
    update(array, 1)
    longer, shorter = in_turns(*(clock_of(lambda it=it: update(array, it)) for it in (1 + passes, 1)))
    return 2 * passes * array.nbytes / (longer - shorter)


def population():
    mdp = slippery(32)
    rewards = jnp.asarray(normal(256 if jax.default_backend() == "cpu" else 4096, mdp.n_states))
    matrix = jnp.asarray(mdp.to_sparse().toarray().reshape(1024, 4, 1024).swapaxes(0, 1))
    dense = jax.jit(jax.vmap(dense_iteration, (None, 0)))

    @jax.jit
    @jax.vmap
    def ours(reward):
        plan = dsirl.plan(mdp, dsirl.agents.Rational(reward, DISCOUNT), tol=ERROR)
        return plan.value, plan.steps

    result = Race()
    values, steps = result.first(lambda: ours(rewards))
    assert abs(values - dense(matrix, rewards)).max() <= 2 * ERROR
    result = result.against("dense vmap", clock_of(lambda: dense(matrix, rewards)), lambda: ours(rewards))
    # The least that a sweep must move: the rewards and the values in, and the values out.
    moved, most = 3 * rewards.nbytes * int(steps.max()) / result["warm (s)"], bandwidth()
    return result | {"sweeps (GB/s)": moved / 1e9, "bandwidth (GB/s)": most / 1e9}


def time_fits(name, dataset_count):
    workload = WORKLOADS[name]()
    datasets = [
        dsirl.Demonstrations.from_arrays(**columns) for columns in workload.make_datasets(dataset_count)
    ]
    fits = []
    row = Race().alone(lambda: fits.append(dsirl.fit_many(workload.model, datasets)))
    log_likelihood = sum(fit.log_likelihood for fit in fits[-1])
    return row | {
        "converged": sum(fit.converged for fit in fits[-1]),
        "log-likelihood": f"{log_likelihood:.2f}",
    }


FIT_COUNTS = {"small": 4096, "soft": 256, "naive": 256, "sophisticated": 32}
FIT_COUNTS |= {"students": 160} if STUDENT_DIRECTORY.exists() else {}
RACES = {"a population on a 32x32 grid": (10, population)} | {
    f"{count:,} fits, {name}": (None, functools.partial(time_fits, name, count))
    for name, count in FIT_COUNTS.items()
}
