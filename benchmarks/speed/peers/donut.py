"""Fits on the donut grid by SciPy's differential evolution. Each gives the log-likelihood that it reaches."""

import numba
import numpy as np
from scipy.optimize import differential_evolution

import dsirl

ACCURACY = 0.01  # in log-likelihood
GRID = dsirl.envs.DonutGrid(temperature=0.01)
DISCOUNT1, DISCOUNT2, PSI, TEMPERATURE = GRID.discount1, GRID.discount2, GRID.psi, GRID.temperature
MATRIX = GRID.mdp.to_sparse().toarray().reshape(100, 4, 100).swapaxes(0, 1).reshape(400, 100)
FOLLOWING = np.where(GRID.mdp.terminal, np.arange(100), MATRIX.argmax(axis=1).reshape(4, 100))
DONUT, KALE = (1.0 * GRID.where(snack)[FOLLOWING] * ~GRID.mdp.terminal for snack in "DK")
MOST_SWEEPS = 1000  # Algorithm 1 may cycle


def evolve(loss, **options):
    return -differential_evolution(
        loss, [(-2, 2)] * 4, tol=0, atol=ACCURACY, polish=False, rng=0, **options
    ).fun


def residual_for(counts):
    """This residual moves the log-likelihood by about ACCURACY at the very most."""
    return ACCURACY * TEMPERATURE * (1 - DISCOUNT2) / counts.sum()


def papers_method(counts, *, by_matrix=False):
    """Over NumPy value iteration. The paper does not say how it took expectations: by default, by lookup."""

    def advantage(reward, discount):
        value = np.zeros(100)
        while True:
            q = reward + discount * ((MATRIX @ value).reshape(4, 100) if by_matrix else value[FOLLOWING])
            value, before = q.max(axis=0), value
            if abs(value - before).max() < residual:
                return q - value

    def loss(params):
        d1, k1, d2, k2 = params
        cost = -PSI * advantage(d1 * DONUT + k1 * KALE, DISCOUNT1)
        logits = advantage(d2 * DONUT + k2 * KALE - cost, DISCOUNT2) / TEMPERATURE
        return -(counts * (logits - np.log(np.exp(logits).sum(axis=0)))).sum()

    residual = residual_for(counts)
    return evolve(loss)


def with_numba(counts, *, sophisticated):
    """Over a compiled planner, with a generation's members spread over the threads."""
    return evolve(
        lambda members: _losses(members.T.copy(), counts, residual_for(counts), sophisticated),
        vectorized=True,
        updating="deferred",
    )


@numba.njit(parallel=True, fastmath=True)
def _losses(members, counts, residual, sophisticated):
    losses = np.zeros(len(members))
    for member in numba.prange(len(members)):
        d1, k1, d2, k2 = members[member]
        reward1, reward2 = d1 * DONUT + k1 * KALE, d2 * DONUT + k2 * KALE
        if sophisticated:
            q = _algorithm_1(reward1, reward2, residual)
        else:
            q = _advantage(reward2 + PSI * _advantage(reward1, DISCOUNT1, residual), DISCOUNT2, residual)
        for state in range(100):
            top, odds = q[:, state].max(), 0.0
            for action in range(4):
                odds += np.exp((q[action, state] - top) / TEMPERATURE)
            for action in range(4):
                losses[member] -= counts[action, state] * (
                    (q[action, state] - top) / TEMPERATURE - np.log(odds)
                )
    return losses


@numba.njit(fastmath=True)
def _advantage(reward, discount, residual):
    """By Gauss-Seidel sweeps."""
    value, change = np.zeros(100), 1.0
    while change >= residual:
        change = 0.0
        for state in range(100):
            best = -1e300
            for action in range(4):
                best = max(best, reward[action, state] + discount * value[FOLLOWING[action, state]])
            change, value[state] = max(change, abs(best - value[state])), best
    advantage = np.empty((4, 100))
    for action in range(4):
        for state in range(100):
            advantage[action, state] = (
                reward[action, state] + discount * value[FOLLOWING[action, state]] - value[state]
            )
    return advantage


@numba.njit(fastmath=True)
def _algorithm_1(reward1, reward2, residual):
    """All states at once, since the order of the updates could change the equilibrium."""
    old, new, q = np.zeros((100, 2)), np.zeros((100, 2)), np.empty((4, 100))
    for _ in range(MOST_SWEEPS):
        change = 0.0
        for state in range(100):
            best = -1e300
            for action in range(4):
                q1 = reward1[action, state] + DISCOUNT1 * old[FOLLOWING[action, state], 0]
                q2 = reward2[action, state] + DISCOUNT2 * old[FOLLOWING[action, state], 1]
                q[action, state] = PSI * q1 + q2
                if q[action, state] > best:
                    best, new[state, 0], new[state, 1] = q[action, state], q1, q2
            change = max(change, abs(new[state, 0] - old[state, 0]), abs(new[state, 1] - old[state, 1]))
        old, new = new, old
        if change < residual:
            break
    return q
