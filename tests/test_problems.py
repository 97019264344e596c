"""Problem files, against the same problems built by hand."""

import numpy as np
import oracles
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from test_files import habits, save, seeded

import dsirl
from dsirl import agents, biases

TRANSITIONS = """state,action,next_state,probability,effort
home,rest,home,1,0
home,walk,park,0.75,1
home,walk,home,0.25,2
park,rest,home,1,0
park,walk,shop,1,3
"""
CHOICES = """episode,state,action
1,home,rest
1,home,walk
1,park,walk
1,shop,
2,home,walk
2,home,walk
2,park,rest
"""
PROBLEM = """
[environment]
file = "transitions.csv"
terminal = ["shop"]

[features]
treat = { next_state = "shop", amount = 2 }

[choices]
file = "choices.csv"

[agents.walker]
kind = "Soft"
reward = { effort = -1, treat = { low = 0, high = 5, value = 3 } }
discount = 0.9
"""
MOVES = np.array([[[1, 0, 0], [0.25, 0.75, 0]], [[1, 0, 0], [0, 0, 1]], np.zeros((2, 3))])
EFFORT = np.array([[[0, 0, 0], [2, 1, 0]], [[0, 0, 0], [0, 0, 3]], np.zeros((2, 3))])
TABLE, FILE = 'file = "transitions.csv"\nterminal = ["shop"]', 'file = "choices.csv"'
LISTED = TABLE, TABLE + '\nstates = ["home", "park", "shop"]\nactions = ["rest", "walk"]'


@pytest.fixture
def read(tmp_path):
    """The problem above, with some of its text replaced, and with other files."""

    def read(*changes, **files):
        text = PROBLEM
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "problem.toml").write_text(text, encoding="utf-8")
        for name, content in ({"transitions": TRANSITIONS, "choices": CHOICES} | files).items():
            (tmp_path / f"{name}.csv").write_text(content, encoding="utf-8")
        return dsirl.read_problem(tmp_path)

    return read


def dense(mdp):
    return mdp.to_sparse().toarray().reshape(mdp.n_states, mdp.n_actions, -1)


def assert_is_the_walk(problem):
    assert_allclose(dense(problem.mdp), MOVES)
    by_hand = agents.Soft(-EFFORT + [0, 0, 6], 0.9)
    expected = oracles.solve(oracles.World.of(dsirl.MDP(MOVES, terminal=[0, 0, 1])), by_hand)
    assert_allclose(problem.plan().plan.q[:2], expected["q"][:2])


def test_a_table_of_transitions(read):
    problem = read()
    assert_is_the_walk(problem)
    assert (problem.state_names, problem.action_names) == (("home", "park", "shop"), ("rest", "walk"))
    assert problem.data.states.tolist() == [0, 0, 1, 0, 0, 1]
    assert problem.data.following().tolist() == [0, 1, 2, 0, 1, -1]
    assert "6 choices in 2 episodes" in problem.accounts[0] and "last state: 1." in problem.accounts[0]
    assert problem.plan().to_frame()["action"].tolist() == ["rest", "walk"] * 2
    counted = TRANSITIONS.replace("probability", "count").replace("0.75", "6").replace("0.25", "2")
    assert_is_the_walk(read(transitions=counted))
    renamed = TRANSITIONS.replace("next_state,probability", "to,p")
    assert_is_the_walk(read(TABLE, TABLE + '\nnext_state = "to"\nprobability = "p"', transitions=renamed))
    assert not read(transitions=TRANSITIONS.replace("park,rest,home,1,0\n", "")).mdp.allowed[1, 0]


@seeded
@given(habits, st.integers(0, 1000), st.integers(0, 1))
def test_any_table_gives_its_mdp_however_it_is_saved(read, tmp_path, habit, seed, first):
    random = np.random.default_rng(seed)
    moves = random.multinomial(100, np.ones(4) / 4, (4, 2)) / 100
    steps = random.permutation(np.argwhere(moves)).tolist()
    rows = [[s + first, a, following + first, float(moves[s, a, following])] for s, a, following in steps]
    path, _ = save(tmp_path, ["state", "action", "next_state", "probability"], rows, habit)
    problem = read(TABLE, f'file = "{path.name}"', '"shop"', str(3 + first), "effort = -1, ", "")
    assert_allclose(dense(problem.mdp), moves)
    assert_array_equal(problem.agent().reward.reward, [0, 0, 0, 6])


def test_archives(read, tmp_path):
    names = {"states": ["home", "park", "shop"], "actions": ["rest", "walk"]}
    source = 'file = "walk.npz"\nterminal = ["shop"]'
    np.savez(tmp_path / "walk.npz", transitions=MOVES, effort=EFFORT, unused=np.array([{}]), **names)
    assert_is_the_walk(read(TABLE, source))
    following = np.broadcast_to([0, 1, 2], MOVES.shape)
    np.savez(
        tmp_path / "walk.npz", next_states=following, probs=MOVES, effort=EFFORT, terminal=[0, 0, 1], **names
    )
    assert_is_the_walk(read(TABLE, 'file = "walk.npz"'))

    sparse.save_npz(tmp_path / "walk.npz", sparse.csr_array(MOVES.reshape(6, 3)))
    listed = "\n".join(f"{key} = {it}" for key, it in names.items())
    assert_is_the_walk(read(TABLE, f'{source}\n{listed}\nfeatures = "transitions.csv"'))

    for arrays, message in [
        ({"transitions": np.array([{}])}, "no pickle"),
        ({"transitions": np.ones(3)}, "has moves of shape"),
        ({"P": MOVES}, r"has the arrays \['P'\]"),
        ({"transitions": MOVES.swapaxes(0, 1)}, "looks like"),
        ({"transitions": MOVES, "effort": np.ones(2), **names}, "'effort' is float64 of shape"),
        ({"transitions": MOVES, **names, "states": ["shop"]}, "3 states, but 1 are named"),
    ]:
        np.savez(tmp_path / "walk.npz", **arrays)
        with pytest.raises(ValueError, match=message):
            read(TABLE, source if "states" in arrays else 'file = "walk.npz"')
    (tmp_path / "walk.npz").write_text("not an archive")
    with pytest.raises(ValueError, match="cannot be read"):
        read(TABLE, source)


def test_each_form_of_reward_pays_what_its_features_say(read):
    rules = """
        home = { state = "home" }
        ending = { state = "shop" }
        rest = { action = "Rest", amount = 3 }
        step = {}
        treat = { next_state = "shop" }
    """

    def reward(weights):
        text = "{ effort = -1, treat = { low = 0, high = 5, value = 3 } }"
        return read('treat = { next_state = "shop", amount = 2 }', rules, text, weights).agent().reward

    assert_array_equal(reward("{ home = 2, ending = 5 }"), [2, 0, 5])
    assert_array_equal(reward("{ treat = 4 }").reward, [0, 0, 4])
    assert_array_equal(reward("{ home = 2, rest = 1, step = -1 }")[:2], [[4, 1], [2, -1]])
    assert_array_equal(reward("{ home = 2, treat = 4 }").reward, [2, 2, 2, 0, 4])
    assert not np.any(reward("{}"))
    with pytest.raises(ValueError, match="'ending' pays in the terminal state 'shop'"):
        reward("{ ending = 1, step = -1 }")


def test_maps_and_built_ins(read, tmp_path):
    grid = dsirl.envs.Gridworld("S.M\n.#G", terminal="G", slip=0.2)
    (tmp_path / "map.txt").write_bytes(b"\xef\xbb\xbfS . M\r\n. # G\r\n\r\n")
    for source in 'map = "S.M\\n.#G"', 'map_file = "map.txt"':
        problem = read(
            TABLE, f'{source}\nterminal = "G"\nslip = 0.2\nhorizon = 4', '"shop"', '"r1c2"', "effort", "M"
        )
        assert_allclose(dense(problem.mdp), dense(grid.mdp))
        assert_array_equal(problem.agent().reward.reward, grid.reward({"M": -1, "G": 6}))
        assert problem.mdp.horizon == 4

    donut = read(TABLE, 'built_in = "Donut"\nstart = "r9c0"', '"shop"', '"K"', "effort", "D")
    assert_array_equal(donut.agent().reward.reward, dsirl.envs.DonutGrid().snacks(-1, 6).reward)
    assert donut.mdp.initial[90] == 1
    weights = "effort = -1, treat", "running = 2, replacing"
    bus = read(TABLE, 'built_in = "bus"\nincrements = [1, 3]\nstates = 9', '"shop"', "0", *weights)
    engine = dsirl.envs.BusEngine([1, 3], states=9)
    assert_allclose(dense(bus.mdp), dense(engine.mdp))
    assert_allclose(bus.agent().reward, engine.agent({"RC": 3, "theta11": 2}).reward)
    road = read(TABLE, 'built_in = "merging"', '"shop"', "0", "effort = -1, treat", "speed = 2, right")
    assert_allclose(
        road.agent().reward.reward, dsirl.envs.MergingCar().reward({"speed": 2, "right": 3}).reward
    )


def test_numbers_are_fixed_free_or_shared(read):
    text = """
        biases = { optimism = "hope", Myopic = 3 }
        lapse = "free"
        temperature = { low = 0.1, high = 10, log = true, start = 2 }
        [parameters]
        hope = { value = 0.5 }
        patience = 0.8
    """
    problem = read("discount = 0.9", 'discount = "patience"' + text)
    params = problem.model().params
    bounds = {name: (it.low, it.high) for name, it in params.items()}
    assert bounds == {
        "reward.treat": (0, 5),
        "temperature": (0.1, 10),
        "hope": (-np.inf, np.inf),
        "lapse": (0, 1),
    }
    assert params["temperature"].log and problem.model().choice == [dsirl.Lapse("lapse")]
    agent = problem.agent(values={"temperature": 2, "lapse": 0, "patience": 0.7})
    assert (agent.discount, agent.temperature, agent.biases[0].omega) == (0.7, 2, 0.5)
    assert [type(it) for it in agent.biases] == [biases.Optimism, biases.Myopic]
    for values, message in ({}, "no value for the free temperature, lapse"), ({"laps": 1}, "mean 'lapse'"):
        with pytest.raises(ValueError, match=message):
            problem.agent(values=values)


def test_simulation_has_the_agents_lapses_and_habit(read):
    problem = read("discount = 0.9", "discount = 0.9\nlapse = 0.2\nhabit = 1.5")
    data, policy = problem.simulate(episodes=8000), problem.plan().plan.policy
    for state, previous in np.ndindex(2, 3):
        odds = policy[state] * np.exp(1.5 * (np.arange(2) == previous - 1))
        chance = 0.8 * odds[1] / odds.sum() + 0.1
        taken = data.actions[(data.states == state) & (data.previous_actions() == previous - 1)]
        assert len(taken) > 500 or (state, previous) == (1, 1)  # resting never leads to the park
        assert abs(taken.sum() - chance * len(taken)) <= 4 * np.sqrt(chance * (1 - chance) * len(taken))


def test_simulated_preferences_follow_the_judge(read):
    problem = read("discount = 0.9", 'discount = 0.9\njudge = "partial return"\nscale = 0.5')
    pairs = problem.simulate_preferences(pairs=6000, steps=2)
    paid = (-EFFORT + [0, 0, 6])[pairs.states, pairs.actions, pairs.paths[..., 1:]] * pairs.mask
    leads = np.diff(paid.sum(axis=2), axis=1)[:, 0]
    for lead in np.unique(leads):
        chance, labels = 1 / (1 + np.exp(-0.5 * lead)), pairs.labels[leads == lead]
        assert abs(labels.mean() - chance) < 4 * np.sqrt(chance * (1 - chance) / len(labels))


def test_transitions_are_estimated_from_the_choices(read):
    walks = read().simulate(values={"reward.treat": 1}, episodes=4000).to_frame()
    estimated = (
        TABLE,
        'estimate = true\nterminal = ["shop"]\nstates = ["home", "park", "shop"]',
        "effort = -1, ",
        "",
    )
    problem = read(*estimated, choices=walks.to_csv(index=False))
    shares = pd.crosstab([walks["state"], walks["action"]], walks["next_state"], normalize="index")
    found = dense(problem.mdp)[:2, np.argsort(problem.action_names)].reshape(4, 3)
    assert_allclose(found, shares)
    assert_allclose(found, MOVES[:2].reshape(4, 3), atol=0.03)

    with pytest.raises(ValueError, match="where action 'rest' leads from state 'park'"):
        read(*estimated)
    unrested = CHOICES.replace("2,park,rest", "2,park,")
    forbidding, staying = (
        read(*estimated, "estimate = true", f'estimate = true\nunseen = "{it}"', choices=unrested).mdp
        for it in ("forbid", "stay")
    )
    assert not forbidding.allowed[1, 0] and dense(staying)[1, 0, 1] == 1
    assert_allclose(dense(staying)[0, 1], [1 / 3, 2 / 3, 0])
    for choices, message in [
        (CHOICES.replace("1,shop,\n", ""), "No row reaches the terminal state 'shop'"),
        (CHOICES + "1,home,rest\n", "row 9: this episode's label was used further up"),
        ("state,action\nhome,rest\nhome,walk", "no moves"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(*estimated, choices=choices)


def test_columns_codes_and_filters(read):
    clean = read().data
    table = pd.DataFrame(
        {"Trial": clean.episodes, "place": clean.states + 1, "key": np.where(clean.actions, "W", "R")}
    )
    others = table.assign(Trial=9, place=99, group="pilot")
    options = """
        episode = "trial"
        state = "place"
        action = "key"
        first_state = 1
        action_codes = { R = "rest", W = "walk" }
        where = { group = ["Main"] }
    """
    problem = read(
        *LISTED, FILE, FILE + options, choices=pd.concat([others, table.assign(group="main")]).to_csv()
    )
    assert_array_equal([problem.data.states, problem.data.actions], [clean.states, clean.actions])
    assert "left out: 6" in problem.accounts[0]

    gapped = "episode,state,action,rt\n1,home,rest,0.4\n1,home,walk,9\n1,park,rest,0.5\n1,home,rest,0.3\n"
    data = read(FILE, FILE + "\nwhere = { rt = { to = 2 } }", choices=gapped).data
    assert data.times.tolist() == [0, 2, 3] and data.following().tolist() == [-1, 0, -1]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (
            CHOICES.replace("1,home,walk", "1,home,rest"),
            "row 3: action 'rest' in state 'home' is followed by state 'park'",
        ),
        (CHOICES.replace("1,shop,", "1,shop,rest"), "row 5: state 'shop' is terminal"),
        (CHOICES.replace("1,park,walk", "1,park,"), "row 4: the action is missing"),
        (
            "episode,state,action,next_state\n1,home,walk,park\n1,home,walk,park",
            "row 2: the next state is 'park', but",
        ),
        ("episode,state,action\n1,1,1\n1,2,1\n1,3,", "row 4: the state is 3.*states seem to count from 1"),
        (
            "episode,state,action\n1,1,0\n1,1,0",
            "row 2: action 'rest' in state 'park'.*states seem to count from 1",
        ),
        ("state,action\n1,1\n2,2", "The states and the actions seem to count from 1"),
        ("state,action\n1,0\n1,1", "row 2: no state is below this row's 1, so the states may count from 1"),
    ],
)
def test_impossible_or_ambiguous_choices(read, choices, message):
    with pytest.raises(ValueError, match=message):
        read(*LISTED, choices=choices).data  # noqa: B018


def test_a_file_that_says_how_it_counts_is_believed(read):
    for first in 0, 1:
        data = read(*LISTED, FILE, f"{FILE}\nfirst_state = {first}", choices="state,action\n1,0\n1,1").data
        assert data.states.tolist() == [1 - first] * 2
    with pytest.raises(ValueError, match="the state is 0, which is not a known state"):
        read(choices="state,action\n0,0").data  # noqa: B018 (nobody has put the names in an order)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("park,walk\n1,1,shop,rest", "action in a terminal state"),
        ("home,rest\n1,1,park,", "from state 'home' by action 'rest' to state 'park'"),
        ("home,rest\n1,1,home,\n1,1,home,", "action is missing"),
    ],
)
def test_impossible_preferences(read, steps, message):
    pairs = f"pair,segment,state,action,label\n1,0,home,rest,1\n1,1,{steps}\n"
    with pytest.raises(ValueError, match=f"row 2: .*{message}"):
        read("[choices]", "[preferences]", choices=pairs).data  # noqa: B018


def test_a_filter_keeps_or_leaves_whole_pairs(read):
    pairs = "pair,segment,state,action,label\n1,0,home,rest,1\n1,0,home,walk,1\n1,1,home,rest,1\n"
    with pytest.raises(ValueError, match="row 3: `where` leaves this row out"):
        read("[choices]", '[preferences]\nwhere = { action = "rest" }', choices=pairs).data  # noqa: B018


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.25", "0.2", "row 3: the probability sums to 0.95"),
        ("0.25", "-0.25", "row 4: the probability is negative"),
        ("0.25", "25%", "row 4: the probability is '25%'"),
        ("probability", "p", "row 4: this state and action have several next states"),
        ("walk,home,0.25", "walk,park,0.25", "row 4: an earlier row has the same"),
        ("walk,park", "walk,prak", "row 3: no row leads on from state 'prak'"),
        ("park,rest", "Park,rest", "row 6: the state is 'park', and in an earlier row 'Park'"),
        ("park,rest,home", "shop,rest,home", "row 5: the state is listed as `terminal`"),
        ("park,rest,home", "park,,home", "row 5: the action is missing"),
        ("shop,1,3", "shop,1,", "row 6: the effort is missing"),
        ("effort", "efort", "reward.effort is not a feature. Did you mean 'efort'"),
    ],
)
def test_bad_transitions(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(transitions=TRANSITIONS.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("discount = 0.9", "discount = 0,9", r"not valid TOML.*line 15"),
        ("discount = 0.9", "discuont = 0.9", "agents.walker.discuont is not a key.*Did you mean 'discount'"),
        ("discount = 0.9", "", "agents.walker.discount is missing"),
        ("discount = 0.9", 'discount = "0.9"', "discount is '0.9'. Give a number with no quotes"),
        ("discount = 0.9", "discount = true", "discount is True, but must be"),
        ("discount = 0.9", "discount = 1.5", "discount is 1.5. Use a discount from 0 to 1"),
        ("discount = 0.9", "discount = { high = 2 }", "discount.high is 2"),
        ("discount = 0.9", "discount = 0.9\ntemperature = 0", "temperature is 0"),
        ("discount = 0.9", 'discount = 0.9\nbiases = { Myopic = "free" }', "cannot be fitted"),
        ("discount = 0.9", "discount = 0.9\nbiases = { Extremal = 0.5, Hyperbolic = 1 }", "agents.walker: "),
        ("discount = 0.9", "discount = 0.9\n[parameters]\ndiscount = 0.5", "has the name of"),
        ("discount = 0.9", 'discount = 0.9\n[parameters]\nlapse = "free"', "lapse is used by no agent"),
        (TABLE, 'built_in = "bus"\nincrements = [{}]', "increments must list"),
        ("low = 0, high = 5", "low = 5, high = 0", "reward.treat: .*smaller"),
        ("{ low = 0, high = 5, value = 3 }", "3", "nothing to fit"),
        ('"Soft"', '"__import__(1)"', "kind is .*not known"),
        ('"shop", amount', '"shpo", amount', "features.treat.next_state: 'shpo' is not a known state"),
        ("treat = { next", "effort = { next", "from two places"),
        ("[environment]", "[enviroment]", "Did you mean 'environment'"),
        (TABLE, TABLE + '\nbuilt_in = "bus"', "exactly one of"),
        (TABLE, TABLE + "\nslip = 0.1", "slip is not a key that belongs here"),
        (TABLE, TABLE + '\nstart = "shop"', "start lists a terminal state"),
        (TABLE, TABLE + "\nhorizon = 0", "horizon is 0"),
        (TABLE, TABLE + "\nstates = 100000000", "give a number from 1 to"),
        (TABLE, "estimate = true\nstates = 10000\nactions = 10000", "limit on their product"),
        (TABLE, 'file = "nowhere.csv"', "no file .*nowhere.csv"),
        (TABLE, 'map = "..\\n."', "environment: Row 1 of the map"),
        (FILE, FILE + '\naction = "move"', "no column 'move'"),
        (FILE, FILE + '\nsubject = "who"', "no column 'who'"),
        (FILE, FILE + "\nwhere = { episode = [1, 3] }", "where.episode has '3', which no row has"),
        (FILE, FILE + "\nfirst_state = 1", "first_state is 1, but"),
        (FILE, FILE + '\naction_codes = { rest = "rest" }', "row 3: the action is 'walk'.*codes"),
        ("[choices]", "[preferences]", "judge is missing"),
    ],
)
def test_bad_problem_files_name_the_key_and_the_mend(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        problem = read(old, new)
        assert problem.model() and problem.data


values = st.recursive(
    st.sampled_from(
        ["0", "-1", "2", "0.5", "1e400", "nan", "true", '""', '"free"', '"home"', "2027-01-04", "9" * 400]
    ),
    lambda inner: st.one_of(inner.map("[{}]".format), inner.map("{{ low = {} }}".format), st.just("[]")),
    max_leaves=2,
)
KEYS = {
    "[environment]": "states actions terminal start horizon features sheet probability state",
    "[features]": "other other.state other.amount other.action",
    "[choices]": "where where.episode time episode first_action state_codes state_codes.home sheet",
    "[agents.walker]": "temperature lapse habit biases biases.Myopic biases.Prospect judge scale",
}


@seeded
@given(st.sampled_from([(table, key) for table, keys in KEYS.items() for key in keys.split()]), values)
def test_any_value_under_any_key_works_or_is_refused(read, place, value):
    try:
        problem = read(
            'terminal = ["shop"]' * (place[1] == "terminal"),
            "",
            place[0],
            f"{place[0]}\n{place[1]} = {value}",
        )
        assert len(problem.data) and problem.model().params
    except ValueError as error:
        assert ".toml" in str(error) or ".csv" in str(error) or "no file" in str(error)


def test_a_fit_refuses_moves_that_cannot_happen(read):
    data = dsirl.Demonstrations.from_arrays([0, 1], [0, 0], episodes=[0, 0])
    with pytest.raises(ValueError, match="Row 0: action 0 in state 0 is followed by state 1"):
        dsirl.fit(read().model(), data)
