"""How often the default 95% intervals cover the truth, over simulated data sets.

Soft is Rust's bus problem at his estimates: 37 buses for 116 months. Naive and Sophisticated are on the
donut grid, at temperature 0.01 with 50 episodes from each start.
"""

import argparse

import numpy as np
from timing import describe_machine, timed

import dsirl


def problem(agent):
    if agent == "Soft":
        bus = dsirl.envs.BusEngine()
        truth = {"RC": 10.075, "theta11": 2.293}
        return bus.mdp, bus.agent, truth, dsirl.Param(), {"episodes": 37, "max_steps": 116}
    grid = dsirl.envs.DonutGrid(temperature=0.01)
    starts = np.repeat(np.flatnonzero(~grid.mdp.terminal), 50)
    return grid.mdp, getattr(grid, agent.lower()), dict(grid.truth), dsirl.Param(-2, 2), {"starts": starts}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=["Soft", "Naive", "Sophisticated"])
    parser.add_argument("--sets", type=int, default=200)
    options = parser.parse_args()
    describe_machine()

    for agent in options.agents:
        mdp, make_agent, truth, param, design = problem(agent)
        model = dsirl.Model(mdp, make_agent, dict.fromkeys(truth, param))
        sets = [dsirl.simulate(mdp, make_agent(truth), seed=seed, **design) for seed in range(options.sets)]
        fits, fitting = timed(lambda model=model, sets=sets: dsirl.fit_many(model, sets))
        table, profiling = timed(fits.to_frame)
        true = table["parameter"].map(truth)
        table["covered"] = (table["low"] <= true) & (true <= table["high"])
        table["unidentified"] = table["identified"].eq(False)
        table["width"] = table["high"] - table["low"]
        print(f"{agent}: {sum(fit.converged for fit in fits)} of {len(fits)} fits converged", end=" ")
        print(f"in {fitting:.0f} s; their intervals took {profiling:.0f} s")
        columns = {"covered": "mean", "unidentified": "mean", "width": "median"}
        print(table.groupby("parameter", sort=False).agg(columns).to_string(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
