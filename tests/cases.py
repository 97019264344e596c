"""One case for each agent and bias, for the contract suite.

A case builds its agent from two rewards and from `x`: factors near 1 on the discount, the temperature, ψ or
the first bias, and anything else.
"""

import numpy as np

from dsirl import agents, biases


def single(kind, make_biases=lambda x: (), gains=False):
    def build(reward, _, x):
        return kind(
            abs(reward) if gains else reward, 0.9 * x[0], temperature=0.5 * x[1], biases=make_biases(x)
        )

    return build


def dual(kind, **options):
    def build(reward, other, x):
        discounts = {"discount1": 0.6 * x[3], "discount2": 0.9 * x[0]}
        return kind(
            reward1=other, reward2=reward, **discounts, psi=2 * x[2], temperature=0.5 * x[1], **options
        )

    return build


def quasi_hyperbolic(reward, _, x):
    return agents.QuasiHyperbolic(
        reward, 0.9 * x[0], 0.5 * x[2], believed_bias=0.7 * x[3], temperature=0.5 * x[1]
    )


def four_biases(x):
    return [
        biases.Optimism(-0.3 * x[2]),
        biases.Extremal(0.8 * x[0]),
        biases.Prospect(2 * x[3]),
        biases.IllusionOfControl(1.5),
    ]


CASES = {
    "Rational": single(agents.Rational),
    "Soft": single(agents.Soft),
    "Boltzmann": single(agents.Boltzmann),
    "Naive": dual(agents.Naive),
    "Naive with noise": dual(agents.Naive, anticipates_noise=True),
    "Sophisticated": dual(agents.Sophisticated),
    "Sophisticated with noise": dual(agents.Sophisticated, anticipates_noise=True),
    "Committed": dual(agents.Committed),
    "QuasiHyperbolic": quasi_hyperbolic,
    "IllusionOfControl": single(agents.Rational, lambda x: [biases.IllusionOfControl(2.5 * x[2])]),
    "Optimism": single(agents.Rational, lambda x: [biases.Optimism(0.7 * x[2])]),
    "Prospect": single(agents.Soft, lambda x: [biases.Prospect(2 * x[2])]),
    "Extremal": single(agents.Rational, lambda x: [biases.Extremal(0.8 * x[2])]),
    "Hyperbolic": single(agents.Soft, lambda x: [biases.Hyperbolic(0.3 * x[2])], gains=True),
    "Myopic": single(agents.Rational, lambda x: [biases.Myopic(3)]),
    "four biases": single(agents.Boltzmann, four_biases),
}
ONES = np.ones(4)
