"""How often the 95% intervals of `fit_population` cover the truth, over simulated data sets.

Each subject makes binary choices with its own log-odds, which are normal across subjects. A design is written
as subjects x choices, such as 10x5. An unconverged fit has no intervals, and counts as a miss.
"""

import argparse
import time

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import expit
from timing import describe_machine

import dsirl

MODEL = dsirl.Heuristic(lambda params, x: jnp.array([0.0, 1.0]) * params["w"], {"w": dsirl.Param()})


def measure_coverage(num_subjects, num_choices, median, deviation, seed):
    rng = np.random.default_rng([num_subjects, num_choices, seed])
    log_odds = rng.normal(median, deviation, num_subjects)
    subjects = np.arange(num_subjects).repeat(num_choices)
    actions = (rng.random(len(subjects)) < expit(log_odds[subjects])).astype(int)
    data = dsirl.Demonstrations.from_arrays(0 * actions, actions, subjects=subjects)
    population = dsirl.fit_population(MODEL, data, seed=seed, progress=False)

    def compute_covered_fraction(intervals, truth):
        return np.mean((intervals[0, ..., 0] <= truth) & (truth <= intervals[1, ..., 0]))

    is_identified = population.median_identified[0] and population.deviation_identified[0]
    return {
        "median": compute_covered_fraction(population.median_interval, median),
        "deviation": compute_covered_fraction(population.deviation_interval, deviation),
        "subjects": compute_covered_fraction(population.subject_intervals, log_odds),
        "unidentified": population.converged and not is_identified,
        "unconverged": not population.converged,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=["10x5", "10x100", "100x5", "100x100"])
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--median", type=float, default=0.85)
    parser.add_argument("--deviation", type=float, default=1.0)
    options = parser.parse_args()
    describe_machine()

    for design in options.designs:
        arguments = *map(int, design.split("x")), options.median, options.deviation
        start = time.process_time()
        table = pd.DataFrame([measure_coverage(*arguments, seed) for seed in range(options.sets)])
        print(f"{design}: {options.sets} fits in {time.process_time() - start:.0f} s of CPU time")
        for name, rows in [("all", table), ("reported as unidentified", table[table["unidentified"]])]:
            if len(rows):
                fractions = ", ".join(f"{column} {value:.1%}" for column, value in rows.mean().items())
                print(f"  {name} ({len(rows)}): {fractions}", flush=True)


if __name__ == "__main__":
    main()
