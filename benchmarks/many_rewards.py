"""Dual-system IRL with 64 reward parameters on a 20 by 20 grid: the default fit against evolution alone.

Each system has a weight for each of 32 kinds of terrain; plain floor pays nothing.
The clock stops when a fit first reports a log-likelihood as high as the truth's.
"""

import argparse
import time

import jax
import numpy as np
from timing import describe_machine, timed

import dsirl
from dsirl import agents

SIDE, TERRAINS = 20, 32


def build(kind, noise, seed):
    random = np.random.default_rng(seed)
    mdp = dsirl.envs.Gridworld(("." * SIDE + "\n") * SIDE, slip=0.2).mdp
    terrain = np.eye(TERRAINS + 1, TERRAINS)[random.integers(TERRAINS + 1, size=mdp.n_states)]

    def make_agent(params):
        rewards = {f"reward{it}": terrain @ params[f"w{it}"] for it in (1, 2)}
        return kind(
            **rewards, discount1=0.6, discount2=0.95, psi=1.0, temperature=1.0, anticipates_noise=noise
        )

    truth = {name: random.uniform(-1, 1, TERRAINS) for name in ("w1", "w2")}
    model = dsirl.Model(mdp, make_agent, dict.fromkeys(truth, dsirl.Param(-2, 2, shape=TERRAINS)))
    data = dsirl.simulate(mdp, make_agent(truth), episodes=5000, max_steps=20, seed=seed)
    return model, data, dsirl.solve(mdp, make_agent(truth)).log_policy[data.states, data.actions].sum()


def reach(target, model, data, patience, **options):
    """The seconds to reach the target, or inf if that takes longer than `patience`; and the best by then."""

    def listen(best):
        seconds = time.perf_counter() - start
        if best >= target or seconds > patience:
            raise TimeoutError(seconds if best >= target else np.inf, best)

    dsirl.fit(model, data, **options | {"generations": 1}, progress=False)  # compiles
    start = time.perf_counter()
    try:
        return np.inf, dsirl.fit(model, data, **options, progress=listen).log_likelihood
    except TimeoutError as stop:
        return stop.args


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agent", choices=["Naive", "Sophisticated"], default="Naive")
    parser.add_argument(
        "--greedy", action="store_true", help="the paper's agent, which does not anticipate noise"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    describe_machine()

    model, data, truth = build(getattr(agents, options.agent), not options.greedy, options.seed)
    print(f"{len(data):,} choices; the truth's log-likelihood is {truth:.1f}")
    for call in "first call", "warm":
        fit, seconds = timed(lambda: dsirl.fit(model, data, progress=False))
        print(
            f"Default fit, {call}: {seconds:.1f} s in all, {fit.log_likelihood - truth:.1f} above the truth"
        )
    print(f"{fit.message}\n\n{'':24}{'seconds to the truth':>21}{'above it by':>13}")
    contenders = {"default": {}}
    contenders |= {
        name: {"method": "evolution", "algorithm": name} for name in ("DifferentialEvolution", "CMA_ES")
    }
    for name, settings in contenders.items():
        spent, best = reach(truth, model, data, 10 * seconds, **settings)
        shown = f"over {10 * seconds:.0f}" if np.isinf(spent) else f"{spent:.1f}"
        print(f"{name:24}{shown:>21}{best - truth:13.1f}", flush=True)


if __name__ == "__main__":
    main()
