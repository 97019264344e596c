from types import SimpleNamespace

import gymnasium
import mdptoolbox.mdp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv, TaxiEnv
from quantecon.markov import DiscreteDP
from scipy import sparse

import dsirl
from dsirl.agents import Rational
from dsirl.envs import from_gymnasium, from_mdptoolbox, from_quantecon

DISCOUNT = 0.9


def table_env(table, initial):
    return SimpleNamespace(P=table, initial_state_distrib=initial)


def lake(**options):
    return gymnasium.make("FrozenLake-v1", **options)


ENVS = {
    "lake": lambda: lake(is_slippery=False),
    "slippery lake": lambda: lake(map_name="8x8", reward_schedule=(5, -3, -0.1)),
    "lake with impossible slips": lambda: lake(success_rate=1.0),
    "lake with two starts and an island": lambda: lake(desc=["SFHF", "SGFH"]),
    "cliff": lambda: gymnasium.make("CliffWalking-v1"),
    "slippery cliff": lambda: gymnasium.make("CliffWalkingSlippery-v1"),
    "taxi": TaxiEnv,
    "rainy taxi": lambda: TaxiEnv(is_rainy=True),
}


def expected_rewards(mdp, reward):
    """E[reward | state, action] in NumPy, from any form."""
    probs, shape = mdp.to_sparse(), (mdp.n_states, mdp.n_actions)
    if isinstance(reward, dsirl.OnTransition):
        state, action, following = reward.edges.astype(int)
        cells = state * shape[1] + action, following
        weights = np.ones(len(state)) if reward.probs is None else reward.probs
        weights = weights / sparse.csr_array((weights, cells), probs.shape)[cells]
        reward = sparse.csr_array((weights * reward.reward, cells), probs.shape)
    elif reward.ndim < 3:
        return np.broadcast_to(reward.reshape(shape[0], -1), shape)
    return probs.multiply(reward.reshape(probs.shape)).sum(axis=1).reshape(shape)


def imported_q(mdp, reward):
    probs, paid = mdp.to_sparse(), expected_rewards(mdp, reward)
    q = np.zeros(paid.shape)
    for _ in range(400):
        q = paid + DISCOUNT * (probs @ q.max(axis=1)).reshape(paid.shape)
    return q


def table_q(table):
    """Value iteration on Gymnasium's own terms, in which transitions end episodes."""
    rows = [(s, a, *it) for s in range(len(table)) for a in range(len(table[s])) for it in table[s][a]]
    state, action, prob, following, reward, ends = map(np.array, zip(*rows, strict=True))
    q = np.zeros((len(table), len(table[0])))
    for _ in range(400):
        value, q = q.max(axis=1), np.zeros(q.shape)
        np.add.at(q, (state, action), prob * (reward + DISCOUNT * ~ends * value[following]))
    return q


def states_in_play(env):
    found = set(np.flatnonzero(env.initial_state_distrib))
    waiting = list(found)
    while waiting:
        for outcomes in env.P[waiting.pop()].values():
            new = {following for prob, following, _, ends in outcomes if prob and not ends} - found
            found |= new
            waiting += new
    return sorted(found)


@pytest.mark.parametrize("name", ENVS)
def test_toy_text_keeps_its_states_starts_and_values(name):
    env = ENVS[name]()
    mdp, reward = from_gymnasium(env)
    assert (mdp.n_states, mdp.n_actions, mdp.horizon) == (env.observation_space.n, env.action_space.n, None)
    np.testing.assert_array_equal(mdp.initial, env.unwrapped.initial_state_distrib)
    np.testing.assert_array_equal(np.unique(reward.edges, axis=1), mdp.edges())
    in_play = states_in_play(env.unwrapped)
    np.testing.assert_allclose(
        imported_q(mdp, reward)[in_play], table_q(env.unwrapped.P)[in_play], atol=1e-10
    )


@pytest.mark.parametrize("name", ENVS)
def test_real_steps_are_possible_and_end_in_terminal_states(name):
    env = ENVS[name]().unwrapped
    mdp, reward = from_gymnasium(env)
    possible, best = set(zip(*mdp.edges(), strict=True)), imported_q(mdp, reward).argmax(axis=1)
    random, endings = np.random.default_rng(0), 0
    state, _ = env.reset(seed=0)
    for _ in range(1500):
        action = best[state] if random.random() < 0.8 else random.integers(mdp.n_actions)
        following, _, ends, *_ = env.step(action)
        assert (state, action, following) in possible and mdp.terminal[following] == ends
        state = env.reset()[0] if ends else following
        endings += ends
    assert endings


def test_a_taxi_plan_earns_its_undiscounted_value_in_gymnasium():
    env = TaxiEnv()
    mdp, reward = from_gymnasium(env)
    plan = dsirl.solve(mdp, Rational(reward, 1.0))
    for seed in range(50):
        state, _ = env.reset(seed=seed)
        owed, ends = plan.value[state], False
        while not ends and owed <= 20:
            state, paid, ends, *_ = env.step(plan.policy[state].argmax())
            owed -= paid
        assert ends and owed == pytest.approx(0, abs=1e-9)


def test_fall_and_bump_into_the_start_state_keep_their_rewards():
    _, reward = from_gymnasium(ENVS["slippery cliff"]())
    start, up = 36, 0
    is_selected = (start == reward.edges[[0, 2]]).all(axis=0) & (reward.edges[1] == up)
    assert reward.reward[is_selected].tolist() == [-100, -1]
    assert reward.probs[is_selected] == pytest.approx([1 / 3, 1 / 3])


def test_endings_in_non_terminal_states_add_one_terminal_state_per_next_state():
    table = [
        [[(0.5, 1, 1.0, False), (0.25, 1, 8.0, True), (0.25, 0, 2.0, True)], [(1.0, 2, 3.0, True)]],
        [[(1.0, 0, 1.0, False)], [(1.0, 1, -1.0, False)]],
        [[(1.0, 0, 9.0, False)], [(1.0, 0, 9.0, False)]],
    ]
    mdp, reward = from_gymnasium(table_env(table, [1, 0, 0]))
    assert mdp.terminal.tolist() == [False, False, True, True, True]
    assert mdp.initial.tolist() == [1, 0, 0, 0, 0]
    np.testing.assert_allclose(imported_q(mdp, reward)[:2], table_q(table)[:2], atol=1e-10)


@pytest.mark.parametrize(
    "table",
    [
        [[[(1.0, 1, 1.0, True), (0.0, 1, 0.0, False), (0.0, 0, 0.0, True)]], [[(1.0, 1, 5.0, False)]]],
        [[[(1.0, 1, 1.0, True)]], [[(1.0, 0, 5.0, True)]]],
    ],
    ids=["impossible outcomes", "an ending out of reach"],
)
def test_what_cannot_happen_adds_no_end_state(table):
    mdp, reward = from_gymnasium(table_env(table, [1, 0]))
    assert mdp.terminal.tolist() == [False, True] and reward.reward.tolist() == [1]


def test_wrappers_that_only_watch_are_accepted():
    env = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(gymnasium.Wrapper(lake())))
    np.testing.assert_array_equal(imported_q(*from_gymnasium(env)), imported_q(*from_gymnasium(lake())))


class WindyLake(FrozenLakeEnv):
    def step(self, action):
        return super().step((action + 1) % 4)


STAY = [(1.0, 0, 0.0, False)]


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: TaxiEnv(fickle_passenger=True), "fickle_passenger=False"),
        (lambda: gymnasium.make("Blackjack-v1"), "BlackjackEnv has no `P`"),
        (lambda: "FrozenLake-v1", "gymnasium.make"),
        (lambda: wrappers.TimeLimit(wrappers.ClipReward(lake(), 0, 0.5), 9), "ClipReward.*env.unwrapped"),
        (lambda: wrappers.StickyAction(lake(), 0.5), "StickyAction"),
        (WindyLake, "WindyLake overrides"),
        (lambda: lake(success_rate=1.5), r"P\[0\]\[0\].*-0.25"),
        (lambda: SimpleNamespace(P=[[STAY]]), "no `initial_state_distrib`"),
        (lambda: table_env([[STAY]], [0.5, 0.5]), "each of the 1 states"),
        (lambda: table_env([[STAY, [(1.0, 1, 0.0, False)]]], [1]), r"P\[0\]\[1\].*0 to 0"),
        (lambda: table_env([[[(1.0, 0.5, 0.0, False)]]], [1]), r"P\[0\]\[0\].*0.5"),
        (lambda: table_env([[[(1.0, 0, np.nan, False)]]], [1]), r"P\[0\]\[0\].*nan"),
        (lambda: table_env([[[(1.0, 0, 0.0)]]], [1]), r"P\[0\]\[0\].*terminated"),
        (lambda: table_env([[STAY, STAY], [STAY]], [1, 0]), r"P\[1\]\[1\].*same actions"),
        (lambda: table_env([[STAY], [STAY, STAY]], [1, 0]), r"P\[1\]\[1\].*same actions"),
        (lambda: table_env([[[(0.5, 0, 0.0, False)]]], [1]), "state 0, action 0 sum to 0.5"),
    ],
)
def test_environments_that_the_table_does_not_describe_are_refused(make_env, message):
    with pytest.raises(ValueError, match=message):
        from_gymnasium(make_env())


def random_arrays(states=5, actions=3):
    """Transitions with some zeros, and a reward for each, as (states, actions, states)."""
    random = np.random.default_rng(0)
    probs = random.random((states, actions, states))
    probs[probs < np.median(probs, axis=-1, keepdims=True)] = 0
    return probs / probs.sum(axis=-1, keepdims=True), random.normal(size=probs.shape)


Q, AMOUNTS = random_arrays()
FEASIBLE = np.arange(3) <= np.arange(5)[:, None]
R = np.where(FEASIBLE, AMOUNTS[..., 0], -np.inf)
PAIRS = tuple(np.random.default_rng(0).permutation(np.argwhere(FEASIBLE)).T)
INDICES = {"s_indices": PAIRS[0], "a_indices": PAIRS[1]}
EVERY_PAIR = dict(zip(INDICES, np.indices(R.shape, np.uint8).reshape(2, -1), strict=True))


@pytest.mark.parametrize(
    "load",
    [
        lambda: from_quantecon(R, Q),
        lambda: from_quantecon(R.tolist(), np.where(FEASIBLE[..., None], Q, np.nan).tolist()),
        lambda: from_quantecon(R[PAIRS], Q[PAIRS], **INDICES),
        lambda: from_quantecon(R[PAIRS], sparse.lil_matrix(Q[PAIRS]), **INDICES),
        lambda: from_quantecon(R.ravel(), sparse.csc_array(Q.reshape(-1, 5)), **EVERY_PAIR),
        lambda: from_quantecon(DiscreteDP(R[PAIRS], sparse.csr_matrix(Q[PAIRS]), DISCOUNT, *PAIRS)),
        lambda: from_mdptoolbox(Q.swapaxes(0, 1), R),
    ],
    ids=["product", "lists", "dense pairs", "sparse pairs", "pairs at -inf", "DiscreteDP", "mdptoolbox"],
)
def test_every_form_with_infeasible_actions_gives_one_problem(load):
    mdp, reward = load()
    np.testing.assert_array_equal(mdp.allowed, FEASIBLE)
    np.testing.assert_array_equal(reward, np.where(FEASIBLE, R, 0))
    np.testing.assert_allclose(mdp.to_sparse().toarray().reshape(Q.shape), Q * FEASIBLE[..., None])


def test_a_discrete_dp_is_solved_as_quantecon_solves_it():
    model = DiscreteDP(R, Q, DISCOUNT)
    mdp, reward = from_quantecon(model)
    plan, theirs = dsirl.solve(mdp, Rational(reward, model.beta)), model.solve("policy_iteration")
    np.testing.assert_allclose(plan.value, theirs.v, atol=1e-10)
    np.testing.assert_array_equal(plan.policy.argmax(axis=1), theirs.sigma)


def changed(array, index, number):
    array = np.array(array)
    array[index] = number
    return array


@pytest.mark.parametrize(
    ("arrays", "indices", "message"),
    [
        ((R,), {}, "DiscreteDP alone, or its arrays"),
        ((SimpleNamespace(R=R, Q=Q), Q), {}, "DiscreteDP alone"),
        ((R.T, Q), {}, r"R has shape \(3, 5\) and Q has shape \(5, 3, 5\)"),
        (([[1], [1, 2]], Q), {}, "R is not an array"),
        ((R[:0, 0], Q[:0, 0]), {}, r"R has shape \(0,\)"),
        ((R, Q), INDICES, "leave out s_indices"),
        ((changed(R, 2, -np.inf), Q), {}, "State 2 has no feasible action"),
        ((changed(R, (3, 1), np.nan), Q), {}, "R is nan for state 3, action 1"),
        ((R, changed(Q, (3, 1), 0)), {}, "state 3, action 1 sum to 0"),
        ((R[PAIRS], Q[PAIRS]), {}, "s_indices is missing"),
        ((R[PAIRS], Q[PAIRS]), INDICES | {"a_indices": PAIRS[1] / 1}, "a_indices is float64"),
        ((R[PAIRS], Q[PAIRS]), INDICES | {"a_indices": changed(PAIRS[1], 4, -1)}, r"a_indices\[4\] is -1"),
        ((R[PAIRS], Q[PAIRS]), INDICES | {"s_indices": changed(PAIRS[0], 4, 5)}, r"s_indices\[4\] is 5"),
        (([0, 0], [[1], [1]]), {"s_indices": [0, 0], "a_indices": [1, 1]}, "action 1 is listed twice"),
    ],
)
def test_bad_quantecon_arrays_are_refused(arrays, indices, message):
    with pytest.raises(ValueError, match=message):
        from_quantecon(*arrays, **indices)


def object_array(matrices):
    array = np.empty(len(matrices), object)
    array[:] = [sparse.csr_matrix(matrix) for matrix in matrices]
    return array


LAYOUTS = {
    "array": np.asarray,
    "lists": np.ndarray.tolist,
    "tuple": tuple,
    "sparse": lambda matrices: [sparse.coo_array(matrix) for matrix in matrices],
    "mixed": lambda matrices: [matrices[0], *map(sparse.dok_matrix, matrices[1:])],
    "objects": object_array,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("states", [5, 3], ids=["more states than actions", "as many"])
def test_every_toolbox_layout_has_the_values_of_its_policy_iteration(layout, states):
    probs, amounts = (array.swapaxes(0, 1) for array in random_arrays(states))
    for plain, forms in [
        (amounts[0, 0], [np.asarray, list]),
        (amounts[..., 0].T, [np.asarray, np.ndarray.tolist, sparse.csr_matrix]),
        (amounts, LAYOUTS.values()),
    ]:
        # pymdptoolbox mistakes a vector with as many entries as there are actions for a list of matrices.
        unmistakable = np.tile(plain, (3, 1)).T if plain.shape == (3,) else plain
        theirs = mdptoolbox.mdp.PolicyIteration(probs, unmistakable, DISCOUNT)
        theirs.run()
        for form in forms:
            ours = imported_q(*from_mdptoolbox(LAYOUTS[layout](probs), form(plain)))
            np.testing.assert_allclose(ours.max(axis=1), theirs.V, atol=1e-10)


def test_a_problem_too_large_to_be_dense_stays_sparse():
    states = 100_000
    stay, advance = (
        sparse.eye_array(states),
        sparse.eye_array(states, k=1) + sparse.eye_array(states, k=1 - states),
    )
    mdp, reward = from_mdptoolbox([stay, advance], [2 * stay, 3 * advance])
    np.testing.assert_array_equal(expected_rewards(mdp, reward), np.tile([2, 3], (states, 1)))
    mdp, _ = from_quantecon(np.ones(states), advance, s_indices=range(states), a_indices=[0] * states)
    assert (mdp.to_sparse() != advance).nnz == 0


P = Q.swapaxes(0, 1)
BROKEN = changed(P, (1, 4), np.inf)


@pytest.mark.parametrize(
    ("transitions", "reward", "message"),
    [
        (Q, R, r"transitions\[0\] has shape \(3, 5\).*transpose"),
        (P[0], R, "a .states, states. matrix for each action"),
        (sparse.csr_array(P[0]), R, "matrix for each action"),
        ([], R, "matrix for each action"),
        ([P[0], np.eye(4)], R, r"transitions\[1\] has shape \(4, 4\)"),
        (changed(P, (1, 4), 0), AMOUNTS[..., 0], "state 4, action 1 sum to 0"),
        (P, R.T, r"reward has shape \(3, 5\). Pass \(5,\), \(5, 3\)"),
        (P, P[:2], "reward holds 2 matrices for 5 states"),
        (P, [0, 0, np.nan, 0, 0], "reward is nan for state 2"),
        (P, BROKEN, "reward is inf for state 4, action 1, next state 0"),
        (P, object_array(BROKEN), "reward is inf for state 4, action 1, next state"),
    ],
)
def test_bad_toolbox_arrays_are_refused(transitions, reward, message):
    with pytest.raises(ValueError, match=message):
        from_mdptoolbox(transitions, reward)
