"""The manual's own agent and bias get everything that the built-in ones do."""

import re
from pathlib import Path

import jax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import dsirl
from dsirl import agents

PAGE = Path(__file__).resolve().parents[1] / "docs" / "extending.md"


@pytest.fixture(scope="module")
def page():
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)), names)
    return names


def test_the_bias_is_a_change_of_transitions(page):
    world = oracles.World.of(page["grid"].mdp)
    odds = np.exp(-np.sqrt(-np.log(np.maximum(world.transitions, 1e-300)))) * (world.transitions > 0)
    believed = world._replace(transitions=odds / np.maximum(odds.sum(axis=2, keepdims=True), 1e-300))
    oracles.assert_matches(
        page["worried"], oracles.solve(believed, agents.Soft(page["reward"], 0.9, temperature=0.1)), atol=1e-6
    )


def test_the_agent_is_rational_in_a_world_that_slips(page):
    world = oracles.World.of(page["grid"].mdp)
    for value, epsilon in zip(page["careful"].value, [0.0, 0.1, 0.5], strict=True):
        slipping = (1 - epsilon) * world.transitions + epsilon * world.transitions.mean(axis=1, keepdims=True)
        assert_allclose(
            value,
            oracles.solve(world._replace(transitions=slipping), agents.Rational(page["reward"], 0.9))[
                "value"
            ],
        )
    with pytest.raises(ValueError, match=r"epsilon is 2.*from 0 to 1"):
        dsirl.solve(page["grid"].mdp, page["Careful"](page["reward"], 0.9, 2))


@pytest.mark.slow
def test_both_together_with_a_horizon_and_in_a_fit(page):
    def make(params):
        biases = [page["Weighting"](params["curvature"])]
        return page["Careful"](page["reward"], 0.9, params["epsilon"], temperature=0.1, biases=biases)

    truth, mdp = {"epsilon": 0.3, "curvature": 0.5}, page["grid"].mdp.with_horizon(6)
    data = dsirl.simulate(mdp, make(truth), episodes=20_000)
    fit = dsirl.fit(
        dsirl.Model(mdp, make, dict.fromkeys(truth, dsirl.Param(0.01, 1, start=0.8))), data, method="gradient"
    )
    assert fit.converged and fit.params == pytest.approx(truth, abs=0.05)


def test_their_gradient(page, float64):
    def value(x):
        agent = page["Careful"](page["reward"], 0.9, x, biases=[page["Weighting"](x)])
        return dsirl.plan(page["grid"].mdp, agent).value[0]

    both = jax.jit(jax.value_and_grad(value))
    assert_allclose(both(0.4)[1], (both(0.4 + 1e-6)[0] - both(0.4 - 1e-6)[0]) / 2e-6, rtol=1e-6)


def test_a_backup_that_never_settles_has_no_plan():
    class Contrary(agents.Backup):
        def __call__(self, actions, q):
            return (-2 * actions.max(q[0]),)

    class Fickle(agents.SingleSystem):
        def backup(self):
            return Contrary()

    batch = dsirl.solve_batch(dsirl.MDP([[[1]]]), lambda discount: Fickle([1], discount), [0.25, 0.5])
    assert batch.status.tolist() == [dsirl.Status.CONVERGED, dsirl.Status.CYCLES]
    assert_allclose(batch.value, [[-4 / 3], [np.nan]])
