"""Every agent and bias in plain NumPy, written from their equations and sharing no code with dsirl."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.special import logsumexp, softmax

import dsirl
from dsirl import agents

KINDS = ["Rational", "Soft", "Naive", "Sophisticated"]


class World(NamedTuple):
    transitions: np.ndarray
    terminal: np.ndarray
    allowed: np.ndarray
    horizon: int | None = None

    @classmethod
    def of(cls, mdp):
        transitions = mdp.to_sparse().toarray().reshape(mdp.n_states, mdp.n_actions, -1)
        return cls(transitions, mdp.terminal, mdp.allowed, mdp.horizon)

    def mdp(self, **options):
        return dsirl.MDP(
            self.transitions, terminal=self.terminal, allowed=self.allowed, horizon=self.horizon, **options
        )


def random_world(seed, states=12, actions=3, successors=3):
    """It has two terminal states and some forbidden actions."""
    random = np.random.default_rng(seed)
    transitions = np.zeros((states, actions, states))
    for pair in np.ndindex(states, actions):
        transitions[pair][random.choice(states, successors, replace=False)] = random.dirichlet(
            [1] * successors
        )
    terminal = np.isin(np.arange(states), random.choice(states, 2, replace=False))
    allowed = random.random((states, actions)) < 0.8
    allowed[np.arange(states), random.integers(actions, size=states)] = True
    return World(transitions, terminal, allowed | terminal[:, None])


def make_agent(kind, reward, other_reward, *, discount=0.9, temperature=0.5, psi=0.7):
    if kind in ("Rational", "Soft"):
        return getattr(agents, kind)(reward, discount, temperature=temperature)
    return getattr(agents, kind)(
        reward1=other_reward,
        reward2=reward,
        discount1=0.6,
        discount2=discount,
        psi=psi,
        temperature=temperature,
    )


def choose(world, q, temperature=0):
    q = np.where(world.allowed, q, -np.inf)
    if temperature:
        return softmax(q / temperature, axis=-1)
    best = np.isclose(q, q.max(axis=-1, keepdims=True), rtol=1e-14, atol=0)
    return best / best.sum(axis=-1, keepdims=True)


def mean(world, q, temperature=0, by=None):
    return (choose(world, q if by is None else by, temperature) * q).sum(axis=-1)


def paid(world, reward, time):
    """r(s, a, s') at that time, and the worth of a terminal state. A reward that varies has a time axis."""
    states = len(world.terminal)
    if isinstance(reward, dsirl.OnArrival):
        return reward.reward if reward.reward.ndim == 1 else reward.reward[time], 0
    if reward.shape[0] != states:
        reward = reward[time]
    return reward.reshape(reward.shape + (1,) * (3 - reward.ndim)), reward[:, None] if reward.ndim == 1 else 0


def q_of(world, reward, discount, value, time, biases=()):
    bias = {type(it).__name__: it for it in biases}
    r, payoff = paid(world, reward, time)
    belief = world.transitions
    if "IllusionOfControl" in bias:
        belief = np.where(belief > 0, belief ** bias["IllusionOfControl"].n, 0)
    if "Prospect" in bias:
        r, payoff = (np.where(x > 0, 1, -bias["Prospect"].c) * np.log(1 + abs(x)) for x in (r, payoff))
    if "Extremal" in bias:
        outcome = np.maximum(r, (1 - bias["Extremal"].alpha) * r + bias["Extremal"].alpha * value)
    elif "Hyperbolic" in bias:
        outcome = (r + value) / (1 + bias["Hyperbolic"].k * value)
    else:
        outcome = r + discount * value
    if "Optimism" in bias:
        belief = belief * softmax(np.where(belief > 0, bias["Optimism"].omega * outcome, -np.inf), axis=2)
    q = (belief * outcome).sum(axis=2) / np.maximum(belief.sum(axis=2), 1e-300)
    return np.where(world.terminal[:, None], payoff, q)


def step(world, agent, values, time):
    """One backup of the agent's two value functions, and the fields of its plan."""
    tau = agent.temperature
    if isinstance(agent, agents.Following):
        q = q_of(world, agent.reward, agent.discount, values[1], time)
        policy = np.where(world.terminal[:, None], 1 / q.shape[1], agent.policy)
        return [0 * values[0], (value := (policy * q).sum(axis=1))], {
            "q": q,
            "value": value,
            "policy": policy,
        }
    if isinstance(agent, agents.SingleSystem):
        q = q_of(world, agent.reward, agent.discount, values[1], time, agent.biases)
        value = mean(world, q, tau if isinstance(agent, agents.Boltzmann) else 0)
        if isinstance(agent, agents.Soft) and tau:
            soft = tau * logsumexp(np.where(world.allowed, q / tau, -np.inf), axis=1)
            value = np.where(world.terminal, value, soft)
        return [0 * value, value], {"q": q, "value": value}
    if isinstance(agent, agents.QuasiHyperbolic):
        believed = agent.present_bias if agent.believed_bias is None else agent.believed_bias
        q, expected, full = (
            q_of(world, agent.reward, b * agent.discount, values[1], time)
            for b in (agent.present_bias, believed, 1)
        )
        value = mean(world, full, by=expected)
        return [0 * value, value], {"q": q, "value": value}

    q1 = q_of(world, agent.reward1, agent.discount1, values[0], time)
    q2 = q_of(world, agent.reward2, agent.discount2, values[1], time)
    if isinstance(agent, agents.Committed):
        now = q_of(world, agent.reward1, 0, values[0], time)
        q = q2 + agent.psi * (agent.discount1 / agent.discount2) ** time * now
        return [0 * values[0], mean(world, q)], {"q": q, "value": mean(world, q)}
    noise = tau if agent.anticipates_noise else 0
    if isinstance(agent, agents.Naive):
        value1 = mean(world, q1, noise, by=agent.psi * q1 if noise else q1)
        cost = agent.psi * (value1[:, None] - q1)
        q = q2 = q2 - cost
        value = value2 = mean(world, q, noise)
    else:
        q = agent.psi * q1 + q2
        value1, value2 = mean(world, q1, noise, by=q), mean(world, q2, noise, by=q)
        value, cost = agent.psi * value1 + value2, agent.psi * (mean(world, q1)[:, None] - q1)
    both = {"q1": q1, "q2": q2, "value1": value1, "value2": value2}
    return [value1, value2], both | {"q": q, "value": value, "control_cost": mean(world, cost, tau, by=q)}


def solve(world, agent, sweeps=6000):
    """The fields of the agent's plan, by plain iteration; None if that does not settle."""
    bias = {type(it).__name__: it for it in getattr(agent, "biases", ())}
    foresight = int(bias["Myopic"].steps) if "Myopic" in bias else None

    def induct(first, stop):
        values = np.zeros((2, len(world.terminal)))
        for time in reversed(range(first, stop)):
            values, fields = step(world, agent, values, time)
        return fields

    def settle():
        values = np.zeros((2, len(world.terminal)))
        quiet = 0
        for _ in range(sweeps):
            new, fields = step(world, agent, values, None)
            quiet += abs(new - values).max() <= 2e-15 * np.abs(new).max()
            if quiet == 100:  # by when what is left to settle is rounding
                return fields
            values = (values + new) / 2 if "Optimism" in bias else np.array(new)
        return None

    if world.horizon:
        times = [induct(t, min(t + (foresight or np.inf), world.horizon)) for t in range(world.horizon)]
        fields = {name: np.array([time[name] for time in times]) for name in times[0]}
    elif (fields := induct(0, foresight) if foresight else settle()) is None:
        return None
    fields.setdefault("policy", choose(world, fields["q"], agent.temperature))
    return {
        name: np.where(world.allowed, it, -np.inf) if name[0] == "q" else it for name, it in fields.items()
    }


def joint_q(mdp, agent, policy):
    """ψ Q1 + Q2 under the policy, by sparse LU, for rewards on actions."""
    states, actions = policy.shape
    policy, matrix = policy.astype(float) / policy.sum(axis=1, keepdims=True, dtype=float), mdp.to_sparse()
    chain = sparse.kron(sparse.eye_array(states), np.ones((1, actions))) * policy.ravel() @ matrix

    def q(reward, discount):
        reward = np.where(mdp.terminal[:, None], 0, reward)
        value = spsolve((sparse.eye_array(states) - discount * chain).tocsc(), (policy * reward).sum(axis=1))
        return reward + discount * (matrix @ value).reshape(states, actions)

    return agent.psi * q(agent.reward1, agent.discount1) + q(agent.reward2, agent.discount2)


def relative_gap(mdp, agent, policy):
    q = joint_q(mdp, agent, policy)
    return (np.where(mdp.allowed, q, -np.inf).max(axis=1) - (policy * q).sum(axis=1)).max() / abs(q).max()


def assert_matches(plan, fields, atol=1e-10):
    for name, expected in fields.items():
        np.testing.assert_allclose(getattr(plan, name), expected, atol=atol, rtol=1e-11, err_msg=name)
    np.testing.assert_allclose(np.exp(plan.log_policy), fields["policy"], atol=atol)
