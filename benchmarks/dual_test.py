"""The size and the power of `dual_system_test` on the donut grid: Rational against Naive.

The temperature is 0.01. The rational dieter is the one that best imitates the naive one. The dual-system
data sets are half naive and half sophisticated. With 19 draws, a test at level 0.05 is exact.
"""

import argparse

import numpy as np
from timing import describe_machine, timed

import dsirl


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=200, help="of each kind")
    parser.add_argument("--draws", type=int, default=19)
    parser.add_argument("--episodes", type=int, default=50, help="from each start")
    options = parser.parse_args()
    describe_machine()

    grid, reward = dsirl.envs.DonutGrid(temperature=0.01), dsirl.Param(-2, 2)
    rational = dsirl.Model(grid.mdp, grid.rational, {"donut": reward, "kale": reward})
    dual = dsirl.Model(grid.mdp, grid.naive, dict.fromkeys(grid.truth, reward))
    starts = np.repeat(np.flatnonzero(~grid.mdp.terminal), options.episodes)

    def test(agent, seed, **settings):
        data = dsirl.simulate(grid.mdp, agent, starts=starts, seed=seed)
        return timed(lambda: dsirl.dual_system_test(rational, dual, data, seed=seed, **settings))

    first, seconds = test(grid.naive(), 0, draws=options.draws)
    print(f"First call, {options.draws} draws: {seconds:.1f} s")
    print(f"Warm, the default 199 draws: {test(grid.naive(), 0)[1]:.1f} s")
    print(f"The rational dieter: {first.rational.params}", flush=True)
    kinds = {
        "rational": [grid.rational(first.rational.params)],
        "dual-system": [grid.naive(), grid.sophisticated()],
    }
    for kind, agents in kinds.items():
        tests, times = zip(
            *(
                test(agents[seed % len(agents)], seed, draws=options.draws)
                for seed in range(1, options.sets + 1)
            ),
            strict=True,
        )
        p_values = np.array([it.p_value for it in tests])
        failed = sum(np.isnan(it.null_statistics).sum() for it in tests)
        print(
            f"{kind}: {(p_values <= 0.05).sum()} of {len(tests)} rejected at 0.05; "
            f"mean p {p_values.mean():.2f}; {failed} draws failed; median {np.median(times):.1f} s a test",
            flush=True,
        )


if __name__ == "__main__":
    main()
