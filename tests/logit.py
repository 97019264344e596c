"""Logistic regression: a model that compiles quickly, and whose statistics have closed forms."""

import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq, minimize, minimize_scalar
from scipy.special import expit, log_expit

import dsirl

LEVELS = np.linspace(-2, 2, 5)


def binary(log_odds):
    return jnp.stack([0.0, log_odds])


def line(params, x):
    return binary(params["a"] + params["b"] * x["dose"])


def flat(params, x):
    return binary(params["a"] + 0 * x["dose"])


def model(rule=line, **params):
    params = params or {"a": dsirl.Param(), "b": dsirl.Param()}
    return dsirl.Heuristic(rule, params, covariates=["dose"])


def draw(seed, a=0.3, b=0.8, *, subjects=1, each=400):
    """`a` and `b` may have an entry for each subject."""
    random, who = np.random.default_rng(seed), np.repeat(np.arange(subjects), each)
    dose = np.resize(LEVELS, len(who))
    log_odds = np.broadcast_to(a, subjects)[who] + np.broadcast_to(b, subjects)[who] * dose
    chosen = random.random(len(who)) < expit(log_odds)
    return dsirl.Demonstrations.from_arrays(0 * who, chosen, subjects=who, covariates={"dose": dose})


def rows(data, a, b):
    return log_expit((2 * data.actions - 1) * (a + b * data.covariates["dose"]))


def maximum(data):
    return minimize(lambda it: -rows(data, *it).sum(), [0, 0], method="Nelder-Mead", tol=1e-10).x


def profile_ends(score, best, cutoff=1.920729, reach=3.0):
    """The ends for the first argument of score(x, y), round its maximum at `best`, by SciPy."""

    def excess(x):
        inner = minimize_scalar(
            lambda y: -score(x, y), bounds=(best[1] - 5, best[1] + 5), options={"xatol": 1e-10}
        )
        return -inner.fun - score(*best) + cutoff

    return brentq(excess, best[0] - reach, best[0]), brentq(excess, best[0], best[0] + reach)
