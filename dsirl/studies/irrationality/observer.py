"""An observer watches one episode, and infers the reward by Bayes' rule from an even prior."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import dsirl
from dsirl.studies.irrationality.setup import ASSUMED_BETA, KINDS, World

LENGTHS = (3, 15, 30)
BOOTSTRAPS = 1000
# A greedy model that is wrong rules the truth out, and the loss is infinite. So it allows for slips.
LAPSE = 0.05

LogPolicies = Float[np.ndarray, "mdps hypotheses states actions"]  # NaN where there is no plan
Losses = Float[np.ndarray, "environments lengths"]


def behaviours(world: World, kind: str, values: Sequence[float]) -> list[LogPolicies]:
    """How this kind of human chooses, at each of the values of its parameter."""

    def make_agent(member: tuple[Any, Any]) -> dsirl.agents.Agent:
        return KINDS[kind].make(dsirl.OnArrival(member[0]), world.discount, member[1])

    members = np.tile(world.rewards, (len(values), 1)), np.repeat(np.array(values, float), len(world.rewards))
    found = np.array([dsirl.solve_batch(mdp, make_agent, members).log_policy for mdp in world.mdps])
    return np.split(found, len(values), axis=1)


def rational(world: World) -> LogPolicies:
    return behaviours(world, "Myopic discount", [world.discount])[0]


def boltzmann(world: World) -> LogPolicies:
    return behaviours(world, "Boltzmann", [ASSUMED_BETA])[0]


def lapsing(model: LogPolicies) -> LogPolicies:
    return np.log((1 - LAPSE) * np.exp(model) + LAPSE / model.shape[-1])


def log_losses(world: World, human: LogPolicies, model: LogPolicies) -> Losses:
    """Minus the log posterior of the truth. In a world of one MDP, each episode's start is an environment."""
    keys = jax.random.split(jax.random.key(world.seed), (len(world.mdps), world.episodes))
    found = np.array(list(map(_log_losses, world.mdps, human, model, keys)))
    return found[0] if len(found) == 1 else found.mean(axis=1)


@jax.jit
def _log_losses(mdp: dsirl.MDP, human: Array, model: Array, keys: Array) -> Float[Array, "episodes lengths"]:
    def loss(truth: Array, key: Array) -> Float[Array, "lengths"]:
        walk = dsirl.rollout(mdp, jnp.exp(human[truth]), key, steps=max(LENGTHS))
        steps = model.transpose(1, 2, 0)[walk.states, walk.actions]
        log_likelihoods = jnp.stack([steps[:length].sum(axis=0) for length in LENGTHS])
        return jnp.where(walk.running.all(), -jax.nn.log_softmax(log_likelihoods)[:, truth], jnp.nan)

    return jax.vmap(jax.vmap(loss, (0, None)), (None, 0))(jnp.arange(len(human)), keys).mean(axis=1)


def summary(losses: Losses, baseline: Losses, **labels: Any) -> list[dict[str, Any]]:
    """A row for each length, over the environments in which every hypothesis has a plan.

    The excess is over the baseline in the same environments, so its standard error is that of the pairs.
    """
    kept = ~np.isnan(losses + baseline).any(axis=1)
    columns = {
        "steps": LENGTHS,
        "environments": [kept.sum()] * len(LENGTHS),
        **_mean_and_error("log_loss", losses[kept]),
        **_mean_and_error("excess", (losses - baseline)[kept]),
    }
    return [labels | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _mean_and_error(name: str, losses: Losses) -> dict[str, Any]:
    if not len(losses):
        return dict.fromkeys((name, f"{name}_error"), np.full(len(LENGTHS), np.nan))
    draws = np.random.default_rng(0).choice(losses, (BOOTSTRAPS, len(losses)))
    return {name: losses.mean(axis=0), f"{name}_error": draws.mean(axis=1).std(axis=0, ddof=1)}
