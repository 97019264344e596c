"""Where plain iteration cycles, the plan is a traced and certified equilibrium."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import dsirl
from dsirl import agents
from dsirl.planning.pure import sketch

game = dsirl.MDP.from_successors([[1, 0], [0, 1]])
ODDS = [[1, 0], [14 / 17, 3 / 17]]


def player(prize=2.0, psi=1.0):
    reward2 = prize * np.array([[1.0, 0], [0, 0]]) + np.array([[0, 0], [0, -1.0]])
    return agents.Sophisticated(
        reward1=[[0, 0], [0, 2]], reward2=reward2, discount1=0.5, discount2=0.9, psi=psi
    )


def torn(rewards, **options):
    return agents.Sophisticated(
        reward1=rewards[0], reward2=rewards[1], discount1=0.6, discount2=0.95, psi=5, **options
    )


def test_the_game_without_a_deterministic_equilibrium():
    plan = dsirl.solve(game, player())
    assert_allclose(plan.policy, ODDS, atol=1e-12)
    assert_allclose(plan.q, [[9, 8], [8, 8]], atol=1e-11)
    assert plan.residual < 1e-12 and plan.error == np.inf
    noisy = dsirl.solve(game, player().replace(temperature=2.0))
    assert_allclose(noisy.policy, softmax(plan.q / 2, axis=1), atol=1e-12)


def test_its_derivatives_go_through_indifference(float64):
    def both(prize):
        plan = dsirl.plan(game, player(prize))
        return plan.q, plan.policy[1, 1]

    def slopes(prize):
        return jax.jvp(jax.jacrev(both), (prize,), (1.0,))

    (q_slope, odds_slope), (_, odds_curvature) = jax.jit(slopes)(2.0)
    assert_allclose(q_slope, [[19, 18], [18, 18]], rtol=1e-10)
    frozen = oracles.joint_q(game, player(3.0), np.array(ODDS)) - oracles.joint_q(
        game, player(), np.array(ODDS)
    )
    assert abs(frozen - q_slope).min() > 1
    below, here, above = (dsirl.solve(game, player(2 + it)).policy[1, 1] for it in (-1e-3, 0, 1e-3))
    assert_allclose(
        [odds_slope, odds_curvature], [(above - below) / 2e-3, (above - 2 * here + below) / 1e-6], rtol=1e-5
    )


def test_in_float32_under_a_users_vmap():
    plans = jax.vmap(lambda psi: dsirl.plan(game, player(psi=psi)))(jnp.array([0.0] * 6 + [jnp.nan, 1.0]))
    assert plans.converged.tolist() == [True] * 6 + [False, True]
    assert_allclose(plans.policy[7], ODDS, atol=1e-4)
    assert plans.steps[0] < plans.steps[7] < 400  # the cycle is noticed early


def test_past_the_limit_of_size_a_cycle_is_refused_quickly():
    copies = 2**13 + 1
    many = dsirl.MDP.from_successors((2 * np.arange(copies)[:, None, None] + [[1, 0], [0, 1]]).reshape(-1, 2))
    agent = player().map_rewards(lambda reward: np.tile(reward, (copies, 1)))
    plan = dsirl.plan(many, agent)
    assert plan.status == dsirl.Status.CYCLES and plan.steps < 1000 and np.isnan(plan.q).all()
    assert "16,384 states" in plan.explain()


@pytest.mark.slow
def test_algorithm_1_where_it_settles_and_an_equilibrium_where_it_does_not():
    mdp = dsirl.envs.random_mdp(36, 4)
    rewards = np.random.default_rng(0).normal(size=(24, 2, 36, 4))
    batch, cycled = dsirl.solve_batch(mdp, torn, rewards), 0
    assert batch.converged.all()
    for member, agent in enumerate(map(torn, rewards)):
        assert oracles.relative_gap(mdp, agent, batch.policy[member]) < 1e-12
        assert_allclose(batch.q[member], oracles.joint_q(mdp, agent, batch.policy[member]), atol=1e-10)
        if (fields := oracles.solve(oracles.World.of(mdp), agent, sweeps=1000)) is None:
            cycled += 1
        else:
            assert_allclose(batch.policy[member], fields["policy"])
    assert 3 < cycled < 21


@pytest.mark.slow
def test_a_traced_equilibrium_ignores_the_numbering_even_among_exact_ties():
    random = np.random.default_rng(0)
    transitions = oracles.World.of(dsirl.envs.Gridworld("......\n" * 6).mdp).transitions
    # Half of each step is lost, which gives the shape, and so the compiled program, of the test above.
    transitions = (transitions + np.eye(36)[:, None]) / 2
    states, actions = random.permutation(36), random.permutation(4)
    mdp, moved = dsirl.MDP(transitions), dsirl.MDP(transitions[np.ix_(states, actions, states)])
    mixed = 0
    for rewards in np.repeat(random.normal(size=(12, 2, 36, 1)), 4, axis=3):
        plan = dsirl.solve(mdp, torn(rewards))
        assert oracles.relative_gap(mdp, torn(rewards), plan.policy) < 1e-9
        assert_allclose(
            dsirl.solve(moved, torn(rewards[:, states])).policy,
            plan.policy[np.ix_(states, actions)],
            atol=1e-6,
        )
        mixed += not np.isin(plan.policy, [0, 1 / 4, 1 / 3, 1 / 2, 1]).all()
    assert mixed > 0


@pytest.mark.parametrize("kind", ["Sophisticated", "Boltzmann"])
@pytest.mark.slow
def test_a_logit_equilibrium_that_iteration_misses_and_its_gradient(kind, float64):
    def make(rewards, temperature):
        if kind == "Boltzmann":
            return agents.Boltzmann(rewards[1], 0.99, temperature=temperature)
        return torn(rewards, temperature=temperature, anticipates_noise=True)

    @jax.jit
    def both(mdp, rewards, temperature):
        def loss(temperature):
            plan = dsirl.plan(mdp, make(rewards, temperature))
            return plan.policy[:, 0].sum() + plan.value.sum(), plan

        return jax.value_and_grad(loss, has_aux=True)(temperature)

    cycled, temperature = 0, 0.5 if kind == "Boltzmann" else 0.02
    for seed in range(30):
        mdp = dsirl.envs.random_mdp(12, 3, successors=1, seed=seed)
        rewards = np.random.default_rng(seed).normal(size=(2, 12, 3))
        world, agent = oracles.World.of(mdp), make(rewards, temperature)
        (_, plan), slope = both(mdp, rewards, temperature)
        values = [0 * plan.value, plan.value] if kind == "Boltzmann" else [plan.value1, plan.value2]
        again, fields = oracles.step(world, agent, np.array(values), None)
        assert_allclose(again, values, atol=1e-8)
        assert_allclose(plan.q, fields["q"], atol=1e-10)

        above, below = (both(mdp, rewards, temperature + it)[0][0] for it in (1e-6, -1e-6))
        assert_allclose(slope, (above - below) / 2e-6, rtol=1e-4, atol=1e-4)
        cycled += sketch(mdp, agent).status == dsirl.Status.CYCLES
    assert cycled >= 3


@pytest.mark.slow
def test_a_fit_whose_truth_cycles_reports_certified_numbers():
    def make(params):
        return player(params["prize"]).replace(temperature=1.0)

    data = dsirl.simulate(game, make({"prize": 2.0}), episodes=200)
    model = dsirl.Model(game, make, {"prize": dsirl.Param(1.0, 2.3)})
    fit = dsirl.fit(model, data)
    plan = dsirl.solve(game, player(fit.params["prize"]))
    assert 0 < plan.policy[1, 1] < 1 and fit.converged and not fit.failed_plans
    assert fit.params["prize"] == pytest.approx(2, abs=0.05)
    q = oracles.joint_q(game, player(fit.params["prize"]), plan.policy)
    assert_allclose(
        fit.log_likelihood, np.log(softmax(q, axis=1))[data.states, data.actions].sum(), rtol=1e-10
    )
    assert_array_equal(fit.plan().q, plan.q)
