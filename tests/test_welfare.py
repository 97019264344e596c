"""Welfare, changes, and their ranking."""

import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose

import dsirl
from dsirl import Model, Param, agents, biases, changes

pytestmark = pytest.mark.usefixtures("float64")

world = oracles.random_world(1)
REWARDS = np.random.default_rng(1).normal(size=(2, 12, 3))


def worth(world, policy, by_state, discount):
    """By rolling the distribution of states forward."""
    flow, total = ~world.terminal / (~world.terminal).sum(), 0.0
    for time in range(world.horizon or 400):
        odds, amounts = (policy[time], by_state[time]) if world.horizon else (policy, by_state)
        flow = flow * ~world.terminal
        total += discount**time * flow @ amounts
        flow = np.einsum("s,sa,san->n", flow, odds, world.transitions)
    return total


@pytest.mark.parametrize("horizon", [None, 4])
def test_welfare_is_system_2s_value_of_the_actual_behaviour(horizon):
    own = world._replace(horizon=horizon)
    numbers = {"discount1": 0.5, "discount2": 0.9, "psi": 2.0, "temperature": 0.5}
    agent = agents.Naive(reward1=REWARDS[0], reward2=REWARDS[1], **numbers)
    fields, found = oracles.solve(own, agent), dsirl.welfare(own.mdp(), agent)
    policy = fields["policy"]
    gross = worth(own, policy, (policy * REWARDS[1]).sum(axis=-1), 0.9)
    assert_allclose(
        [found.gross, found.net], [gross, gross - worth(own, policy, fields["control_cost"], 0.9)]
    )
    assert found.expected > found.net  # it does not foresee its noise


def test_a_biased_agents_welfare_is_unbiased():
    agent = agents.Rational(REWARDS[0], 0.9, biases=[biases.Myopic(1)])
    policy, found = oracles.solve(world, agent)["policy"], dsirl.welfare(world.mdp(), agent)
    assert_allclose([found.gross, found.net], worth(world, policy, (policy * REWARDS[0]).sum(axis=1), 0.9))


def test_taking_the_donut_away_raises_welfare_as_known():
    grid = dsirl.envs.DonutGrid()
    for agent, before in (grid.naive(), 0.50), (grid.sophisticated(), 0.76):
        assert dsirl.welfare(grid.mdp, agent).gross == pytest.approx(before, abs=0.005)
        after = dsirl.welfare(*changes.WallOff(grid.where("D"))(grid.mdp, agent))
        assert after.gross == pytest.approx(0.92, abs=0.005)


@pytest.mark.parametrize("storage", ["sparse", "dense"])
def test_the_changes_do_what_they_say(storage):
    mdp, agent = world.mdp(storage=storage), agents.Soft(REWARDS[0], 0.9)
    before = mdp.to_sparse().toarray().reshape(12, 3, 12)
    expected = (
        before * ~np.isin(np.arange(12), [2, 5])
        + before[..., [2, 5]].sum(axis=2)[..., None] * np.eye(12)[:, None]
    )
    walled, _ = changes.WallOff([2, 5])(mdp, agent)
    assert_allclose(walled.to_sparse().toarray().reshape(12, 3, 12), expected)

    forms = [REWARDS[0], np.broadcast_to(REWARDS[0][..., None], (12, 3, 12))]
    by_action, by_move = (changes.Tax([2], 3.0)(mdp, agents.Soft(it, 0.9))[1].reward for it in forms)
    assert_allclose(by_action, REWARDS[0] - 3 * before[..., 2])
    assert_allclose(by_move[..., 2], REWARDS[0] - 3)


@pytest.mark.slow
def test_a_commitment_helps_the_naive_who_would_not_pay_for_it():
    # In state 1, working now costs 1 and pays 1.6 a step later. State 0 only leads there.
    mdp = dsirl.MDP.from_successors(
        [[1, 1], [3, 2], [3, 3], [3, 3]], terminal=[0, 0, 0, 1], initial=[1, 0, 0, 0]
    )

    def worker(params, believed=1.0):
        reward = params["pay"] * np.outer([0, 0, 1, 0], [1, 1]) - np.outer([0, 1, 0, 0], [0, 1])
        return agents.QuasiHyperbolic(reward, 0.99, 0.5, believed_bias=believed, temperature=0.1)

    data = dsirl.simulate(mdp, worker({"pay": 1.6}), episodes=2000)
    fit = dsirl.fit(Model(mdp, worker, {"pay": Param(0, 4)}), data, method="gradient")
    options = {"ban work": changes.Forbid([1], [1]), "deadline": changes.Forbid([0], [1])}
    found = dsirl.interventions(fit, options, watch={"works": [2]})
    assert found.names == ["deadline", "no change", "ban work"]

    def gain(pay):
        return 0.99 * (0.99 * pay - 1) * (1 - 1 / (1 + np.exp(-(0.495 * pay - 1) / 0.1)))

    deadline, column = found["deadline"], found.measures.index("gain")
    assert deadline["gain"] == pytest.approx(gain(fit.params["pay"])) and deadline["works"] == pytest.approx(
        1
    )
    assert deadline["would_pay"] == pytest.approx(0, abs=1e-12)
    assert_allclose(
        [found.low[0, column], found.high[0, column]], gain(np.array(fit.intervals()["pay"])), rtol=1e-3
    )
    assert found.policies["deadline"][1].tolist() == [0, 1] and "deadline" in found.summary()

    knowing = worker({"pay": 1.6}, believed=0.5)
    would_pay = (
        dsirl.welfare(*options["deadline"](mdp, knowing)).expected - dsirl.welfare(mdp, knowing).expected
    )
    assert would_pay == pytest.approx(0.99 * (0.99 * 1.6 - 1))

    for change, message in (
        (changes.Forbid([0, 1]), "no action"),
        (lambda mdp, _: mdp, "pair"),
        (changes.Tax([9], 1), "0 to 3"),
    ):
        with pytest.raises(ValueError, match=f"The change 'bad' does not work.*{message}"):
            dsirl.interventions(fit, {"bad": change})
