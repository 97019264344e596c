"""Fits of a Soft agent whose reward is linear in features of shape (states, actions, weights)."""

import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.special import logsumexp


def by_scipy(mdp, features, discount, data):
    """Fisher scoring, over Newton's method with a sparse LU. Each solve starts from the last one's values."""
    matrix, counts = mdp.to_sparse(), data.counts(mdp)
    states, actions = counts.shape
    columns, rows = np.arange(counts.size), np.arange(0, counts.size + 1, actions)

    def plan(weights, values):
        while True:
            q = features @ weights + discount * (matrix @ values).reshape(states, actions)
            swept = logsumexp(q, axis=1)
            log_policy = q - swept[:, None]
            policy = sparse.csr_array((np.exp(log_policy).ravel(), columns, rows))
            system = splu((sparse.eye_array(states) - discount * policy @ matrix).tocsc(), "MMD_AT_PLUS_A")
            if abs(swept - values).max() < 1e-8:
                return values, log_policy, policy, system
            values = values + system.solve(swept - values)

    def fit():
        weights, values, flat = (
            np.zeros(features.shape[2]),
            np.zeros(states),
            features.reshape(counts.size, -1),
        )
        while True:
            values, log_policy, policy, system = plan(weights, values)
            slopes = system.solve(policy @ flat)
            scores = flat + discount * matrix @ slopes - slopes.repeat(actions, axis=0)
            expected = (counts.sum(axis=1, keepdims=True) * np.exp(log_policy)).reshape(-1, 1)
            gradient = counts.ravel() @ scores
            step = np.linalg.solve(scores.T @ (expected * scores), gradient)
            if gradient @ step < 1e-6:
                return weights
            weights, values = weights + step, values + slopes @ step

    return {"SciPy, sparse LU": fit}


def by_econirl(mdp, features, discount, data):
    """Each of its likelihood estimators, without standard errors. It takes only dense transitions."""
    from econirl.core.types import DDCProblem, Panel
    from econirl.estimation.ccp import CCPEstimator
    from econirl.estimation.nfxp import NFXPEstimator
    from econirl.estimation.ufxp import UFXPEstimator
    from econirl.preferences.action_reward import ActionDependentReward

    states, actions, weights = features.shape
    # One trajectory is quickest to set up, and the likelihood of the choices reads no next state.
    panel = Panel.from_numpy(data.states, data.actions, np.roll(data.states, -1), np.zeros(len(data), int))
    utility = ActionDependentReward(jnp.asarray(features), [f"w{it}" for it in range(weights)])
    transitions = jnp.asarray(mdp.to_sparse().toarray().reshape(states, actions, states).swapaxes(0, 1))
    arguments = panel, utility, DDCProblem(states, actions, discount), transitions

    estimators = {
        **{
            f"NFXP, {optimizer}, {solver}": NFXPEstimator(
                optimizer=optimizer, inner_solver=solver, inner_tol=1e-9, compute_hessian=False
            )
            for optimizer in ("BHHH", "L-BFGS-B")
            for solver in ("polyalgorithm", "nk")
        },
        **{
            f"CCP, {it} rounds": CCPEstimator(num_policy_iterations=it, compute_hessian=False)
            for it in (1, 2, 3, 5)
        },
        "UFXP": UFXPEstimator(compute_hessian=False),
    }
    return {
        f"econirl, {name}": lambda it=it: np.asarray(it.estimate(*arguments).parameters, float)
        for name, it in estimators.items()
    }
