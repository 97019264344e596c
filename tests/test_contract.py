"""What every agent and bias promises. All worlds have one shape, so that a case compiles few programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from cases import CASES, ONES
from numpy.testing import assert_allclose, assert_array_equal

import dsirl
from dsirl import Status, agents, biases
from dsirl.planning.pure import sketch

HORIZON = 5
# Derivatives are slow to compile. Short of --full, these cases take them without a horizon, which covers each
# path through the solver, and the rest with one; and only the first two take second derivatives. Only these
# are then also tried in dense storage and in float32.
ENDLESS = ["Rational", "Myopic", "Naive", "Sophisticated", "Optimism", "IllusionOfControl"]
CANNOT_OVERFLOW = {"Prospect", "Extremal", "four biases"}


class Case:
    def __init__(self, name, horizon):
        self.name, self.build, self.horizon = name, CASES[name], horizon

    def world(self, seed):
        return oracles.random_world(seed)._replace(horizon=self.horizon)

    def rewards(self, seed):
        """One for each transition, which varies in time if it can; and one for each action."""
        random = np.random.default_rng(seed)
        return random.normal(size=(HORIZON,) * bool(self.horizon) + (12, 3, 12)), random.normal(size=(12, 3))

    def settling(self, count):
        """Problems that plain iteration solves, with its answers. test_equilibrium.py has the others."""
        problems = ((self.world(seed), self.build(*self.rewards(seed), ONES)) for seed in range(2 * count))
        solved = ((*problem, oracles.solve(*problem)) for problem in problems)
        found = [next(it for it in solved if it[2] is not None) for _ in range(count)]
        assert len(found) == count
        return found


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            (name, horizon), id=f"{name}-{horizon}", marks=pytest.mark.xdist_group(f"{name}-{horizon}")
        )
        for name in CASES
        for horizon in (None, HORIZON)
        if horizon or name != "Committed"
    ],
)
def case(request):
    return Case(*request.param)


def test_every_agent_and_bias_has_a_case():
    built = [build(np.zeros(1), np.zeros(1), ONES) for build in CASES.values()]
    covered = {type(it) for agent in built for it in (agent, *getattr(agent, "biases", ()))}
    offered = {getattr(module, name) for module in (agents, biases) for name in module.__all__}
    kinds = {it for it in offered if isinstance(it, type) and issubclass(it, agents.Agent | biases.Bias)}
    leaves = {kind for kind in kinds if not any(kind in other.__mro__[1:] for other in kinds)}
    assert leaves - covered == {agents.Following}  # which has a policy to fit the MDP; see test_policies.py


def test_it_matches_numpy_with_an_honest_error_whether_dense_or_sparse(case, full):
    for world, agent, fields in case.settling(4):
        for storage in (
            ["sparse", "dense"] if full or (case.name in ENDLESS and not case.horizon) else ["sparse"]
        ):
            plan = dsirl.solve(world.mdp(storage=storage), agent)
            oracles.assert_matches(plan, fields)
            assert abs(plan.value - fields["value"]).max() <= plan.error


def test_the_error_is_honest_in_float32(case, full):
    if not full and case.name not in ENDLESS[: 3 if case.horizon else None]:
        pytest.skip("needs --full")
    for world, agent, fields in case.settling(4):
        plan = (dsirl.plan if full else sketch)(world.mdp(), agent)
        assert plan.converged and plan.value.dtype == np.float32
        assert abs(np.asarray(plan.value) - fields["value"]).max() <= min(plan.error, 1e-3)


def test_renumbering_changes_nothing(case):
    random = np.random.default_rng(0)
    states, actions = random.permutation(12), random.permutation(3)
    pairs, triples = np.ix_(states, actions), np.ix_(states, actions, states)
    world, (reward, other) = case.world(0), case.rewards(0)
    moved = oracles.World(
        world.transitions[triples], world.terminal[states], world.allowed[pairs], case.horizon
    )
    plan = dsirl.solve(world.mdp(), case.build(reward, other, ONES))
    renumbered = dsirl.solve(moved.mdp(), case.build(reward[..., *triples], other[pairs], ONES))
    assert_allclose(renumbered.q, plan.q[..., *pairs], atol=1e-12)
    assert_allclose(renumbered.policy, plan.policy[..., *pairs], atol=1e-12)


def test_a_second_call_does_not_trace_again(case, monkeypatch):
    dsirl.solve(case.world(0).mdp(), agent := case.build(*case.rewards(0), ONES))
    monkeypatch.setattr(type(agent), "deliberate", lambda *_: pytest.fail("It was traced again."))
    assert dsirl.solve(case.world(0).mdp(), case.build(*case.rewards(0), 0.99 * ONES)).converged


class Population:
    """Eight members that share `x`: changes to the agent's numbers, its rewards and the odds."""

    def __init__(self, case):
        self.case, self.world = case, case.world(0)
        self.rewards = jax.tree.map(lambda *each: np.stack(each), *map(case.rewards, range(8)))
        self.next_states = np.argsort(-self.world.transitions, axis=2)[..., :3]

    def problem(self, x, reward, other):
        odds = np.take_along_axis(self.world.transitions, self.next_states, axis=2) ** x[6]
        masks = {"terminal": self.world.terminal, "allowed": self.world.allowed, "horizon": self.case.horizon}
        mdp = dsirl.MDP.from_successors(self.next_states, odds / odds.sum(axis=2, keepdims=True), **masks)
        return mdp, self.case.build(reward + (x[4] - 1) * self.rewards[0][0], x[5] * other, x[:4])

    def loss(self, plan):
        log_policy = jnp.where(self.world.allowed, plan.log_policy, 0)
        return (log_policy * self.rewards[1][0]).sum() + (plan.value**2).sum() / 10

    def slope(self, x, rewards):
        def total(x):
            plans = jax.vmap(lambda *own: dsirl.plan(*self.problem(x, *own)))(*rewards)
            losses = jnp.where(plans.converged, jax.vmap(self.loss)(plans), 0)
            return losses.sum(), (losses, plans.status)

        gradient, (losses, status) = jax.grad(total, has_aux=True)(x)
        return gradient, losses, status

    def alone(self, x):
        members = zip(*self.rewards, strict=True)
        return np.array([self.loss(dsirl.solve(*self.problem(x, *own))) for own in members])


@pytest.mark.usefixtures("float64")
def test_batches_and_derivatives(case, full):
    """All in one test, as they need one program, which is slow to compile."""
    if not full and (case.name in ENDLESS) == bool(case.horizon):
        pytest.skip("needs --full")
    population, x, step = Population(case), np.ones(7), 1e-6
    move = np.random.default_rng(0).normal(size=7)
    twice = full or case.name in ENDLESS[:2]

    @jax.jit
    def run(x, rewards):
        slope = functools.partial(population.slope, rewards=rewards)
        return jax.jvp(slope, (x,), (move,)) if twice else (slope(x), None)

    (gradient, losses, status), tangents = run(x, population.rewards)
    assert_array_equal(status, Status.CONVERGED)
    assert_allclose(losses, population.alone(x), rtol=1e-11)
    slopes = np.array([population.alone(x + it) - population.alone(x - it) for it in step * np.eye(7)]) / (
        2 * step
    )
    assert_allclose(gradient, slopes.sum(axis=1), rtol=1e-6, atol=1e-5)
    if twice:
        assert_allclose(tangents[1], move @ slopes, rtol=1e-6, atol=1e-5)
        above, below = (run(x + it, population.rewards)[0][0] for it in (step * move, -step * move))
        assert_allclose(tangents[0], (above - below) / (2 * step), rtol=1e-5, atol=1e-4)

    spoilt = population.rewards[0].copy(), population.rewards[1]
    spoilt[0][2] = np.nan
    spoilt[0][5] = np.inf if case.name in CANNOT_OVERFLOW else 1.7e308
    (rest, left, status), tangents = run(x, spoilt)
    assert np.flatnonzero(status).tolist() == [2, 5] and status[2] == Status.INVALID_INPUT
    assert_allclose(np.delete(left, [2, 5]), np.delete(losses, [2, 5]), rtol=1e-13)
    assert_allclose(rest, np.delete(slopes, [2, 5], axis=1).sum(axis=1), rtol=1e-6, atol=1e-5)
    assert not twice or np.isfinite(tangents[0]).all()
