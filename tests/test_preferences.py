"""Preference data, and the judges that score segments by rewards or by planning."""

import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit, log_expit, softmax

import dsirl
from dsirl import Model, Param, PartialReturn, Preferences, Regret, agents

pytestmark = pytest.mark.xdist_group("preferences")

STATES = [[[0, 1, 2], [3]], [[4, 5], [6, 7]]]
ACTIONS = [[[1, 0], [2]], [[0, 1], [1, 1]]]
CSV = """who,pair,segment,time,state,action,label
a,1,0,0,0,1,0.5
a,1,0,1,1,0,
a,1,0,2,2,,
a,1,1,0,3,2,0.5
b,1,1,1,7,1,1
b,1,0,0,4,0,1
b,1,1,0,6,1,1
b,1,0,1,5,1,1
"""


def read(tmp_path, text, **names):
    (tmp_path / "pairs.csv").write_text(text)
    return Preferences.from_csv(tmp_path / "pairs.csv", subject="who", time="time", **names)


def test_every_form_of_the_same_pairs_gives_the_same_data(tmp_path):
    states, actions = (
        [[[0, 1, 2], [3, -1, -1]], [[4, 5, -1], [6, 7, -1]]],
        [[[1, 0], [2, -1]], [[0, 1], [1, 1]]],
    )
    forms = [
        Preferences.from_arrays(STATES, ACTIONS, [0.5, 1]),
        Preferences.from_arrays(states, actions, [0.5, 1]),
        Preferences.from_arrays(states, np.abs(actions), [0.5, 1], lengths=[[2, 1], [2, 2]]),
        read(tmp_path, CSV.replace(",", ";").replace(".", ",")),
        read(tmp_path, CSV),
        Preferences.from_frame(pd.read_csv(tmp_path / "pairs.csv"), subject="who", time="time"),
    ]
    for pairs in forms:
        assert_array_equal(pairs.paths, states)
        assert_array_equal(np.where(pairs.mask, pairs.actions, -1), actions)
        assert pairs.labels.tolist() == [0.5, 1]
    assert forms[-1].subjects.tolist() == ["a", "b"]
    features = read(tmp_path, CSV, state=["state", "time"])
    assert features.states[1, 1].tolist() == [[6, 0], [7, 1]] and features.actions.shape == (2, 2, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a,1,1,0,3,2,0.5\n", "", "row 2: this pair has only one segment"),
        ("a,1,1,", "a,1,2,", "row 5: the segment is neither"),
        ("3,2,0.5", "3,2,1", "row 2: the label differs"),
        (",0.5", ",", "row 2: this pair has no label"),
        (",0.5", ",2", "row 2: the label is not from 0 to 1"),
        ("b,1,0,1,5", "b,1,0,2,5", "row 9: a segment's times skip"),
        ("0,0,0,1,0.5", "0,0,0,,0.5", "row 2: a step's action is missing"),
        ("1,7,1", "1,7.5,1", "row 6: the state is '7.5'"),
        ("1,7,1", "1,door,1", "row 6: the state is 'door'"),
    ],
)
def test_bad_files_name_the_line(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, CSV.replace(old, new))


world = oracles.random_world(3)
random = np.random.default_rng(3)


def walks(seed, count=40, steps=4):
    """Random segments, which run on in any terminal state. Half do not show their last state."""
    random, states, actions = np.random.default_rng(seed), [], []
    for number in range(2 * count):
        states.append([random.choice(np.flatnonzero(~world.terminal))])
        actions.append([])
        for _ in range(random.integers(1, steps + 1)):
            state = states[-1][-1]
            actions[-1].append(
                0 if world.terminal[state] else random.choice(np.flatnonzero(world.allowed[state]))
            )
            odds = np.eye(12)[state] if world.terminal[state] else world.transitions[state, actions[-1][-1]]
            states[-1].append(random.choice(12, p=odds))
        states[-1] = states[-1][: len(actions[-1]) + number % 2]
    return [list(zip(it[::2], it[1::2], strict=True)) for it in (states, actions)]


def leads(segments, step_score, on_ending=lambda time, state: 0):
    def score(states, actions):
        total = 0
        for time, state in enumerate(states):
            if world.terminal[state]:
                return total + on_ending(time, state)
            if time < len(actions):
                odds = (
                    np.eye(12)[states[time + 1]]
                    if time + 1 < len(states)
                    else world.transitions[state, actions[time]]
                )
                total += step_score(time, state, actions[time], odds)
                if time + 1 == len(states):
                    total += sum(
                        odds[end] * on_ending(time + 1, end) for end in np.flatnonzero(world.terminal)
                    )
        return total

    return np.array([score(s[1], a[1]) - score(s[0], a[0]) for s, a in zip(*segments, strict=True)])


def rows(lead, labels):
    return labels * log_expit(lead) + (1 - labels) * log_expit(-lead)


SEGMENTS, LABELS = walks(0), random.choice([0, 0.5, 1], 40)
PAIRS = Preferences.from_arrays(*SEGMENTS, LABELS)
TABLE = random.normal(size=(5, 12, 3, 12))


@pytest.mark.parametrize(
    ("reward", "horizon", "paid"),
    [
        (TABLE[0, :, 0, 0], None, lambda t, s, a, odds: TABLE[0, s, 0, 0]),
        (TABLE[0, :, :, 0], None, lambda t, s, a, odds: TABLE[0, s, a, 0]),
        (TABLE[0], None, lambda t, s, a, odds: TABLE[0, s, a] @ odds),
        (sparse.csr_array(TABLE[0].reshape(36, 12)), None, lambda t, s, a, odds: TABLE[0, s, a] @ odds),
        (dsirl.OnArrival(TABLE[:, 0, 0]), 5, lambda t, s, a, odds: TABLE[t, 0, 0] @ odds),
    ],
    ids=["states", "actions", "moves", "sparse", "arrivals in time"],
)
def test_partial_return_sums_what_was_paid(reward, horizon, paid, float64):
    model = Model(
        world.mdp().with_horizon(horizon),
        lambda _: agents.Rational(reward, 0.9),
        {"s": Param()},
        judge=PartialReturn("s"),
    )
    lead = leads(SEGMENTS, paid, lambda _, state: reward[state] if np.shape(reward) == (12,) else 0)
    assert_allclose(dsirl.log_likelihood(model, {"s": 0.7}, PAIRS, by="row"), rows(0.7 * lead, LABELS))


@pytest.mark.parametrize(("horizon", "expected_lead"), [(None, 5.0), (2, 5.0), (1, 0.0)])
def test_partial_return_counts_a_terminal_reward_without_the_final_state(horizon, expected_lead, float64):
    grid = dsirl.envs.Gridworld("..G", terminal="G")
    agent = agents.Rational(grid.reward({"G": 5.0}), 0.9)
    model = Model(grid.mdp.with_horizon(horizon), lambda _: agent, {"s": Param()}, judge=PartialReturn("s"))
    for states in [[[1], [1]]], [[[1, 0], [1, 2]]]:
        left_or_right = Preferences.from_arrays(states, [[[2], [3]]], [1])
        assert_allclose(dsirl.log_likelihood(model, {"s": 1.0}, left_or_right), log_expit(expected_lead))


def test_regret_is_by_any_agents_own_plan(float64):
    numbers = {"discount1": 0.5, "discount2": 0.9, "psi": 2.0}
    agent = agents.Committed(reward1=TABLE[0], reward2=TABLE[1], **numbers)
    q = oracles.solve(world._replace(horizon=5), agent)["q"]
    model = Model(world.mdp().with_horizon(5), lambda _: agent, {"s": Param()}, judge=Regret("s"))
    lead = leads(SEGMENTS, lambda t, s, a, _: q[t, s, a] - q[t, s].max())
    assert_allclose(dsirl.log_likelihood(model, {"s": 0.7}, PAIRS), rows(0.7 * lead, LABELS).sum())


@pytest.mark.slow
def test_demonstrations_and_preferences_share_a_fit_and_all_that_follows():
    def make_agent(params, x):
        return agents.Soft(params["w"] * TABLE[0, :, :, 0] + x["wage"] * TABLE[1, :, :, 0], 0.8)

    def oracle(w):
        """The log-probabilities of the choices at wage 0, and each pair's lead at its own wage."""
        plans = [oracles.solve(world, make_agent({"w": w}, {"wage": wage})) for wage in (0, 1)]
        lead = [leads(segments, lambda t, s, a, _, q=it["q"]: q[s, a] - q[s].max()) for it in plans]
        return np.log(plans[0]["policy"][shown.states, shown.actions]), np.choose(wages, lead)

    segments, wages, who = walks(1, 200), np.arange(200) % 2, np.arange(200) % 5
    shown = dsirl.simulate(world.mdp(), make_agent({"w": 1.0}, {"wage": 0}), episodes=20, max_steps=5)
    labels = np.random.default_rng(2).random(200) < expit(2 * oracle(1.0)[1])
    pairs = Preferences.from_arrays(*segments, labels, subjects=who, covariates={"wage": wages})
    choices = dsirl.Demonstrations.from_arrays(
        shown.states,
        shown.actions,
        episodes=shown.episodes,
        subjects=shown.episodes % 5,
        covariates={"wage": 0 * shown.states},
    )
    data = choices + pairs
    params = {"w": Param(0, 3), "scale": Param(0, 5)}
    model = Model(world.mdp(), make_agent, params, covariates=["wage"], judge=Regret("scale"))

    def by_subject(w, scale):
        chosen, lead = oracle(w)
        return np.bincount(choices.subjects, chosen) + np.bincount(who, rows(scale * lead, labels))

    comparison = dsirl.compare({"joint": model}, data, method="gradient")
    fit = comparison.fits["joint"]
    assert fit.converged and fit.log_likelihood == pytest.approx(by_subject(**fit.params).sum())
    assert comparison.held_out_loss[0, 0] > -fit.log_likelihood / len(data)
    found = fit.intervals(0.999)
    assert found["w"][0] < 1 < found["w"][1] and found["scale"][0] < 2 < found["scale"][1]
    assert_allclose(fit.predict(data)[-200:, 1], expit(fit.params["scale"] * oracle(fit.params["w"])[1]))

    belief = dsirl.posterior(model, data, grid={"w": [0.5, 1, 2], "scale": [2]}, by="subject")
    assert_allclose(
        belief.probabilities, softmax([by_subject(w, 2) for w in (0.5, 1, 2)], axis=0).T, atol=1e-9
    )
    _, again = fit.simulate().tables()
    assert_array_equal(again.states, pairs.states)
    assert 0.05 < (again.labels != pairs.labels).mean() < 0.4
    assert [len(it) for it in data.split()[3].tables()] == [(choices.subjects == 3).sum(), 40]


@pytest.mark.parametrize(
    ("pairs", "judge", "message"),
    [
        (PAIRS, None, "give a Model a judge"),
        (
            Preferences.from_arrays([[[0], [12]]], [[[0], [0]]], [1]),
            Regret(),
            "Pair 0: a state is out of range",
        ),
        (Preferences.from_arrays(np.zeros((1, 2, 1, 3)), [[[0], [0]]], [1]), Regret(), "learn_reward"),
        (
            Preferences.from_arrays(PAIRS.paths[:, ::-1, :4].clip(0), PAIRS.actions, LABELS),
            Regret(),
            "not allowed|probability 0",
        ),
        (PAIRS, Regret("size"), "names a parameter"),
    ],
)
def test_bad_pairs(pairs, judge, message):
    with pytest.raises(ValueError, match=message):
        dsirl.fit(
            Model(world.mdp(), lambda p: agents.Rational(p["r"], 0.9), {"r": Param(shape=12)}, judge=judge),
            pairs,
        )
