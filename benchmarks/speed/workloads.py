"""Models and data for the batched fits. The models use only the public interface of release 0.1.0."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import comb

import dsirl
from dsirl import Model, Param, agents

DATA_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data"
BUS_PATH = DATA_DIRECTORY / "rust_bus" / "bus.csv"
STUDENT_DIRECTORY = DATA_DIRECTORY / "procrastination"

SNACK_REWARDS = {"d1": 1.0, "k1": 0.0, "d2": -1.0, "k2": 1.0}
SNACK_PARAMS = dict.fromkeys(SNACK_REWARDS, Param(-2, 2))


def simulate_columns(mdp, agent, seed, **options):
    data = dsirl.simulate(mdp, agent, seed=seed, **options)
    return {"states": data.states, "actions": data.actions}


def make_snack_agent(agent_class, grid, params, temperature):
    reward1, reward2 = (
        dsirl.OnArrival(grid.reward({"D": params[f"d{system}"], "K": params[f"k{system}"]}))
        for system in (1, 2)
    )
    return agent_class(
        reward1=reward1, reward2=reward2, discount1=0.6, discount2=0.99, psi=5.0, temperature=temperature
    )


# Each workload has a `model`, and `make_datasets(count)`, which returns arguments for
# `Demonstrations.from_arrays`. Plain arrays can be passed to the processes of both versions.


class LinearSoft:
    """A Soft agent on a slippery grid, with a reward that is linear in random features."""

    def __init__(self, height, width, weight_count, discount, episode_count):
        self.mdp = dsirl.envs.Gridworld(("." * width + "\n") * height, slip=0.2).mdp
        self.features = np.random.default_rng(0).normal(size=(height * width, 4, weight_count))
        self.weights = np.linspace(-0.5, 0.5, weight_count)
        self.discount, self.episode_count = discount, episode_count
        self.model = Model(self.mdp, self.make_agent, {"w": Param(shape=weight_count)})

    def make_agent(self, params):
        return agents.Soft(self.features @ params["w"], self.discount)

    def make_datasets(self, count):
        agent = self.make_agent({"w": self.weights})
        data = simulate_columns(self.mdp, agent, 0, episodes=count * self.episode_count, max_steps=40)
        # No state is terminal, so all episodes have one length.
        return [
            {"states": states, "actions": actions}
            for states, actions in zip(*(np.split(column, count) for column in data.values()), strict=True)
        ]


class Buses:
    """Bootstrap resamples of the buses of Rust's group 4."""

    def __init__(self):
        self.months = pd.read_csv(BUS_PATH).query("group == 4 and month > 0")
        engine = dsirl.envs.BusEngine(np.bincount(self.months["increment"].astype(int)), discount=0.9999)
        self.model = Model(engine.mdp, engine.agent, {"RC": Param(), "theta11": Param()})

    def make_datasets(self, count):
        buses = [frame for _, frame in self.months.groupby("bus")]
        resamples = np.random.default_rng(0).integers(len(buses), size=(count, len(buses)))
        frames = [pd.concat([buses[index] for index in indices]) for indices in resamples]
        return [
            {"states": frame["state"].to_numpy(), "actions": frame["replace"].to_numpy()} for frame in frames
        ]


class Donut:
    """An 8 by 12 grid, with the snacks in other cells than those of `DonutGrid`."""

    def __init__(self, agent_class):
        cells = np.full((8, 12), ".")
        cells[1, 10], cells[3, 6] = "K", "D"
        self.grid = dsirl.envs.Gridworld("\n".join(map("".join, cells)), terminal="DK")
        self.agent_class = agent_class
        self.model = Model(self.grid.mdp, self.make_agent, SNACK_PARAMS)

    def make_agent(self, params):
        return make_snack_agent(self.agent_class, self.grid, params, temperature=0.01)

    def make_datasets(self, count):
        mdp, agent = self.grid.mdp, self.make_agent(SNACK_REWARDS)
        starts = np.repeat(np.flatnonzero(~mdp.terminal), 10)
        return [simulate_columns(mdp, agent, seed, starts=starts) for seed in range(count)]


class Mazes:
    """A Naive agent in several tasks: 8 by 8 mazes with random walls and snacks."""

    def __init__(self, maze_count):
        rng, self.mazes = np.random.default_rng(0), {}
        for index in range(maze_count):
            cells = rng.permutation(list("DK" + "#" * 10 + "." * 52)).reshape(8, 8)
            self.mazes[f"maze{index}"] = dsirl.envs.Gridworld("\n".join(map("".join, cells)), terminal="DK")
        mdps = {name: maze.mdp for name, maze in self.mazes.items()}
        self.model = Model(mdps, self.make_agent, SNACK_PARAMS)

    def make_agent(self, params, x):
        return make_snack_agent(agents.Naive, self.mazes[x["task"]], params, temperature=0.05)

    def make_datasets(self, count):
        def simulate_task(name, seed):
            agent = self.make_agent(SNACK_REWARDS, {"task": name})
            columns = simulate_columns(self.mazes[name].mdp, agent, seed, episodes=100, max_steps=30)
            return pd.DataFrame(columns).assign(tasks=name)

        frames = [pd.concat([simulate_task(name, seed) for name in self.mazes]) for seed in range(count)]
        return [{name: column.to_numpy() for name, column in frame.items()} for frame in frames]


class Students:
    """Weekly progress on a course's 22 units. The observed action is the number of units completed."""

    def __init__(self):
        units = np.arange(23)
        successors = (np.minimum(units[:, None] + units, 22)[..., None] == units).astype(float)
        payoff, effort = np.zeros((2, 17, 23, 23))
        payoff[16], effort[:16] = np.where(units >= 14, 56 + (units - 14) / 2, 0)[:, None], units

        def compute_completion_probabilities(params):
            efficacy, failures = params["efficacy"], np.maximum(units[:, None] - units, 0)
            return comb(units[:, None], units) * efficacy**units * (1 - efficacy) ** failures

        def make_mdp(params):
            transitions = jnp.einsum("ak,skt->sat", compute_completion_probabilities(params), successors)
            return dsirl.MDP(transitions, allowed=units[:, None] + units <= 22, horizon=17)

        def make_agent(params):
            return agents.Rational(payoff + params["effort"] * effort, params["discount"], temperature=0.2)

        def marginalize_actions(params, log_policy):
            return jnp.log(jnp.exp(log_policy) @ compute_completion_probabilities(params) + 1e-300)

        params = {"discount": Param(0, 1), "efficacy": Param(0, 1), "effort": Param(high=0)}
        self.model = Model(make_mdp, make_agent, params, choice=marginalize_actions)

    def make_datasets(self, count):
        frame = pd.read_csv(STUDENT_DIRECTORY / "progress.csv")
        frame["completed"] = frame.groupby("student").units.shift(-1) - frame.units
        columns = {"states": "units", "actions": "completed", "times": "week"}
        return [
            {name: weeks[column].to_numpy() for name, column in columns.items()}
            for _, weeks in frame.dropna().astype(int).groupby("student")
        ][:count]


WORKLOADS = {
    "soft": lambda: LinearSoft(21, 29, weight_count=6, discount=0.97, episode_count=100),
    "small": lambda: LinearSoft(4, 4, weight_count=3, discount=0.9, episode_count=5),
    "buses": Buses,
    "naive": lambda: Donut(agents.Naive),
    "sophisticated": lambda: Donut(agents.Sophisticated),
    "mazes": lambda: Mazes(12),
    "students": Students,
}
