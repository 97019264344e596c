"""Detect an iteration that only seems converged because some states have hugely negative values.

The stopping rules are relative to the largest value. That is enough for a contraction, whose sweeps go on
while any state still settles. Any other backup may cycle, and a cycle can be smaller than the rounding of a
state that nobody enters, such as lava. All arrays here end in the batch axis.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from dsirl.arrays import PerSystem, Scalar
from dsirl.mdp import PerAction
from dsirl.solvers.equation import Equation, System
from dsirl.solvers.equilibrium import Held

# Below this ratio of the largest value to a state's own scale, the stopping rules are tight enough for it.
MIN_OUTLIER_RATIO = 64


def has_unresolved_state(
    equation: Equation, values: PerSystem, expected: tuple[PerAction, ...], tol: Scalar
) -> Bool[Array, "batch"]:
    """Return whether a state's residual or equilibrium gap exceeds `tol` and half the digits of its scale."""
    min_rewards = jnp.stack(jnp.broadcast_arrays(*map(_find_min_reward, equation.systems)))
    # Terms cancel only against positive ones, and values far below every reward are fading to 0.
    floor = jnp.maximum(values.max(axis=1), min_rewards) + equation.backup.scale()
    scales = abs(values) + floor[:, None]
    has_outlier = abs(values).max(axis=(0, 1)) > MIN_OUTLIER_RATIO * scales
    allowed = jnp.maximum(jnp.finfo(values.dtype).eps ** 0.5 * scales, tol)
    is_unresolved = abs(jnp.stack(equation.back_up(expected, tuple(values))) - values) > allowed
    if isinstance(backup := equation.backup, Held):
        gaps = backup.compute_gaps(equation.actions, equation.q(expected))
        is_unresolved |= gaps > backup.joint(tuple(allowed))
    return (is_unresolved & has_outlier).any(axis=(0, 1))


def _find_min_reward(system: System) -> Scalar:
    """Return the smallest magnitude of a reward that is not 0, or inf if there is none."""
    reward = system.reward
    magnitudes = abs(reward.stacked() if isinstance(reward, PerAction) else reward[None])
    return jnp.where(magnitudes > 0, magnitudes, jnp.inf).min(axis=(0, 1))
