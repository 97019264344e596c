"""What a gradient costs beside its value, and what each backup costs beside Soft's. Lower is better."""

import functools

import jax
from measure import Race, clock_of, in_turns
from problems import normal, slippery

import dsirl
from dsirl import agents, biases


def single(kind, *biased):
    return lambda rewards: kind(abs(rewards[0]), 0.95, temperature=1.0, biases=biased)


def dual(kind, **options):
    numbers = {"discount1": 0.6, "discount2": 0.95, "psi": 1.0, "temperature": 1.0}
    return lambda rewards: kind(reward1=rewards[1], reward2=rewards[0], **numbers, **options)


AGENTS = {
    "Soft": single(agents.Soft),
    "Rational": single(agents.Rational),
    "Boltzmann": single(agents.Boltzmann),
    "Naive": dual(agents.Naive),
    "Naive with noise": dual(agents.Naive, anticipates_noise=True),
    "Sophisticated": dual(agents.Sophisticated),
    "Sophisticated with noise": dual(agents.Sophisticated, anticipates_noise=True),
    "QuasiHyperbolic": lambda rewards: agents.QuasiHyperbolic(rewards[0], 0.95, 0.7, temperature=1.0),
    "IllusionOfControl": single(agents.Rational, biases.IllusionOfControl(2)),
    "Optimism": single(agents.Rational, biases.Optimism(0.5)),
    "Prospect": single(agents.Rational, biases.Prospect(2)),
    "Extremal": single(agents.Rational, biases.Extremal(0.95)),
    "Hyperbolic": single(agents.Rational, biases.Hyperbolic(0.01)),
    "Myopic": single(agents.Rational, biases.Myopic(100)),
}


def gradient(name, members):
    mdp, rewards = slippery(32), normal(members, 2, 1024)
    data = dsirl.simulate(mdp, AGENTS[name](rewards[0]), episodes=500, max_steps=40)
    model = dsirl.Model(mdp, lambda params: AGENTS[name](params["r"]), {"r": dsirl.Param(shape=(2, 1024))})

    def log_likelihood(reward):
        return dsirl.log_likelihood(model, {"r": reward}, data)

    value, both = (
        functools.partial(jax.jit(jax.vmap(it)), rewards)
        for it in (log_likelihood, jax.value_and_grad(log_likelihood))
    )
    result = Race()
    result.first(both)
    value()
    result["warm (s)"], seconds = in_turns(clock_of(both), clock_of(value))
    return result | {"cost": result["warm (s)"] / seconds}


def backup(name):
    """Each stage gets 51 sweeps, which is too few to converge or to be found cycling."""
    mdp, rewards = slippery(32), normal(64, 2, 1024)

    def swept(make_agent):
        def plan(reward):
            found = dsirl.plan(mdp, make_agent(reward), max_steps=51)
            return found.value, found.steps

        return functools.partial(jax.jit(jax.vmap(plan)), rewards)

    own, soft, result = swept(AGENTS[name]), swept(AGENTS["Soft"]), Race()
    sweeps = result.first(own)[1].max() / soft()[1].max()
    result["warm (s)"], seconds = in_turns(clock_of(own), clock_of(soft))
    return result | {"cost": float(result["warm (s)"] / seconds / sweeps)}


RACES = {
    f"value and gradient, {name}, {members} x 1,024 states": (
        target,
        functools.partial(gradient, name, members),
    )
    for name, target in (("Soft", 3), ("Rational", 6), ("Naive", 6))
    for members in (1, 256)
} | {f"backup, {name}": (3, functools.partial(backup, name)) for name in list(AGENTS)[2:]}
