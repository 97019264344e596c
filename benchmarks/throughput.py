"""Training Preference Transformer at its published size, as a share of this machine's matrix-product rate.

That is width 256, one layer, four heads and dropout 0.1, on batches of 256 pairs of 100 steps. The operations
counted are those of the matrix products that the network makes, three times over for the gradient.
"""

import statistics
import time

import jax
import numpy as np
from timing import describe_machine, race

import dsirl
from dsirl import networks

WIDTH, STEPS, PAIRS, FEATURES = 256, 100, 256, (29, 8)
BATCHES, HELD_OUT = 2, 4


def operations_a_segment():
    tokens = 2 * STEPS
    embed = STEPS * sum(FEATURES) * WIDTH
    # The one layer is the last, which needs keys and values for all tokens, but answers only the actions'.
    attend = (2 * tokens + 2 * STEPS) * WIDTH**2 + 2 * STEPS * tokens * WIDTH
    widen, weigh = 8 * STEPS * WIDTH**2, 2 * STEPS * WIDTH**2 + STEPS**2 * WIDTH
    return 2 * (embed + attend + widen + weigh)


def product_rate():
    """The best of JAX and NumPy, on square float32 matrices."""
    rates, product = {}, jax.jit(jax.numpy.matmul)
    for size in 1024, 2048:
        matrix = np.random.default_rng(0).normal(size=(size, size)).astype(np.float32)
        other, placed = matrix.copy(), jax.device_put(matrix)
        contenders = {"JAX": lambda it=placed: product(it, it), "NumPy": lambda a=matrix, b=other: a @ b}
        for name, function in contenders.items():
            rates[f"{name} at {size}"] = 2 * size**3 / race({name: function}, rounds=9)[name][2]
    return max(rates.items(), key=lambda item: item[1])


def main():
    describe_machine()
    random, count = np.random.default_rng(0), BATCHES * PAIRS + HELD_OUT
    states, actions = (random.normal(size=(count, 2, STEPS, size)).astype(np.float32) for size in FEATURES)
    pairs = dsirl.Preferences.from_arrays(states, actions, random.integers(2, size=count))
    stamps = [time.perf_counter()]
    settings = {"batch_size": PAIRS, "validation": HELD_OUT / count, "epochs": 4}
    network = networks.PreferenceTransformer()
    dsirl.learn_reward(network, pairs, **settings, progress=lambda _: stamps.append(time.perf_counter()))
    first, *later = np.diff(stamps)
    seconds = statistics.median(later) / BATCHES
    rate, (name, best) = 3 * 2 * PAIRS * operations_a_segment() / seconds, product_rate()
    print(f"First epoch {first:.1f} s; then {seconds:.2f} s a batch, or {PAIRS / seconds:.0f} pairs a second")
    print(f"{rate / 1e9:.0f} GFLOP/s: {rate / best:.0%} of {best / 1e9:.0f} ({name})")


if __name__ == "__main__":
    main()
