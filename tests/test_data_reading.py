"""Default columns, times, covariates, masked entries and dates are read as what they are, or rejected."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_expit

import dsirl
from dsirl import Demonstrations, Heuristic, Param, Preferences, agents

ONE_STATE = dsirl.MDP.from_successors(np.zeros((1, 2), int))
HORIZON = 4
LOG_ODDS_BY_TIME = np.array([-1.0, 0.5, 2.0, -0.3])
CHOICES = pd.DataFrame(
    {"Subject": ["a", "a", "b"], "episode": [1, 2, 1], "state": 0, "action": 1, "Next State": [3, 4, 5]}
)
PAIRS = pd.DataFrame(
    {"subject": list("aabb"), "pair": 1, "segment": [0, 1] * 2, "state": 0, "action": [0, 1] * 2, "label": 1}
)


def build_binary_model(compute_logit, covariates=(), **options):
    return Heuristic(
        lambda params, x: jnp.array([0.0, 1.0]) * compute_logit(params, x),
        {"weight": Param()},
        covariates=covariates,
        **options,
    )


def make_timed_agent(params):
    return agents.Soft(params["weight"] * LOG_ODDS_BY_TIME[:, None, None] * np.array([[0.0, 1.0]]), 0.0)


HABIT_MODEL = build_binary_model(lambda params, x: 0.0, choice=dsirl.Habit("weight"))
TIMED_MODEL = dsirl.Model(
    ONE_STATE.with_horizon(HORIZON), make_timed_agent, {"weight": Param()}, judge=dsirl.PartialReturn()
)


def compute_log_likelihood(model, data):
    return float(dsirl.log_likelihood(model, {"weight": 1.0}, data))


def sum_log_likelihood(logits, actions):
    return log_expit((2 * np.asarray(actions) - 1) * logits).sum()


@pytest.fixture(params=["frame", "csv"])
def read_table(request, tmp_path):
    def read_table(data_class, frame, **names):
        if request.param == "frame":
            return data_class.from_frame(frame, **names)
        frame.to_csv(tmp_path / "table.csv", index=False)
        return data_class.from_csv(tmp_path / "table.csv", **names)

    return read_table


@pytest.fixture
def read_problem(tmp_path):
    def read_problem(frame, settings="", horizon=HORIZON):
        (tmp_path / "moves.csv").write_text("state,action,next_state\n0,0,0\n0,1,0\n")
        frame.to_csv(tmp_path / "data.csv", index=False)
        horizon_setting = f"horizon = {horizon}" if horizon else ""
        (tmp_path / "problem.toml").write_text(
            f'[environment]\nfile = "moves.csv"\n{horizon_setting}\n[features]\nstep = {{}}\n'
            '[agents.only]\nkind = "Soft"\nreward = { step = "free" }\ndiscount = 0.9\n'
            f'[{"preferences" if "pair" in frame else "choices"}]\nfile = "data.csv"\n{settings}'
        )
        return dsirl.read_problem(tmp_path)

    return read_problem


def test_subject_episode_and_next_state_are_read_by_default(read_table):
    data = read_table(Demonstrations, CHOICES)
    assert data.groups("episode")[0] == [("a", 1), ("a", 2), ("b", 1)]
    assert data.next_states.tolist() == [3, 4, 5]
    assert read_table(Preferences, PAIRS).subjects.tolist() == ["a", "b"]


def test_none_ignores_a_default_column(read_table):
    data = read_table(Demonstrations, CHOICES, subject=None, episode=None, next_state=None)
    assert (data.subjects, data.episodes, data.next_states) == (None, None, None)
    assert read_table(Preferences, PAIRS, subject=None).lengths.tolist() == [[2, 2]]
    with pytest.raises(ValueError, match=r"(?s)the subject is missing.*pass subject=None"):
        read_table(Demonstrations, CHOICES[["state", "action"]].assign(subject=[1, None, 2]))


def test_named_column_is_required_and_gets_no_second_role(read_table):
    data = read_table(Demonstrations, CHOICES, task="subject", covariates="Next State")
    assert (data.subjects, data.next_states, data.tasks.tolist()) == (None, None, ["a", "a", "b"])
    with pytest.raises(ValueError, match="no column 'subject'"):
        read_table(Demonstrations, CHOICES[["state", "action"]], subject="subject")


def test_false_ignores_a_default_column_in_a_problem_file(read_problem):
    frame = pd.DataFrame({"subject": [1, 2], "state": 0, "action": 0})
    assert read_problem(frame, "subject = false\nwhere = { subject = 1 }", horizon=None).data.subjects is None


@pytest.mark.parametrize("labels", [[], ["subject"], ["episode"], ["subject", "episode"]])
def test_shuffling_timed_choices_preserves_the_habit_likelihood(labels, float64):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame({"state": 0, "action": rng.integers(2, size=30)})
        frame = frame.assign(**{name: rng.choice(list("abc"), 30) for name in labels})
        runs = frame.groupby(labels or "state")
        frame["trial"] = runs.cumcount() + rng.integers(3)
        previous = runs["action"].shift()
        expected = sum_log_likelihood(np.nan_to_num(2 * previous - 1), frame["action"])
        data = Demonstrations.from_frame(frame.sample(frac=1, random_state=rng), time="trial")
        assert compute_log_likelihood(HABIT_MODEL, data) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("first_time", [0, 1])
def test_shuffling_timed_rows_preserves_the_likelihood_under_a_horizon(first_time, float64):
    pair, segment, step = np.indices((6, 2, 2)).reshape(3, -1)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        times, actions = (2 * pair + segment) % 3 + step, rng.integers(2, size=24)
        labels = rng.integers(2, size=6)
        frame = pd.DataFrame({"pair": pair, "segment": segment, "state": 0, "action": actions})
        frame = frame.assign(time=times + first_time, label=labels[pair], episode=2 * pair + segment)
        choices, pairs = (
            data_class.from_frame(frame.sample(frac=1, random_state=rng), time="time", first_time=first_time)
            for data_class in (Demonstrations, Preferences)
        )
        returns = (LOG_ODDS_BY_TIME[times] * actions).reshape(6, 2, 2).sum(axis=2)
        expected = sum_log_likelihood(LOG_ODDS_BY_TIME[times], actions)
        expected += sum_log_likelihood(returns[:, 1] - returns[:, 0], labels)
        assert compute_log_likelihood(TIMED_MODEL, choices + pairs) == pytest.approx(expected, rel=1e-12)


def test_final_state_follows_the_latest_time_without_episodes():
    data = Demonstrations.from_arrays([7, 5, 6], [None, 0, 1], times=[2, 0, 1])
    assert (data.states.tolist(), data.following().tolist()) == ([5, 6], [-1, 7])


@pytest.mark.parametrize("last_action", [0, None])
def test_duplicate_time_in_an_episode_is_rejected(last_action):
    with pytest.raises(ValueError, match="Row 3: the time is the same as in row 1"):
        Demonstrations.from_arrays([0] * 4, [0, 0, 0, last_action], episodes=list("aaba"), times=[0, 1, 1, 1])


def test_duplicate_time_without_episodes_is_rejected_only_where_order_matters():
    data = Demonstrations.from_arrays([0] * 3, [0, 1, 1], subjects=[7] * 3, times=[0, 1, 0])
    assert data.counts(TIMED_MODEL.mdp)[:2, 0].tolist() == [[1, 1], [0, 1]]
    with pytest.raises(ValueError, match=r"Row 2: the time is the same as in row 0.*`episode`"):
        compute_log_likelihood(HABIT_MODEL, data)


@pytest.mark.parametrize(
    "build_data",
    [
        lambda **options: Demonstrations.from_arrays([0, 0], [0, 1], times=[2, 1], **options),
        lambda **options: Preferences.from_arrays([[[0]] * 2], [[[0], [1]]], [1], times=[[2, 1]], **options),
    ],
)
def test_times_from_one_need_first_time_under_a_horizon(build_data):
    with pytest.raises(ValueError, match=r"(Row 1|Pair 0): the times in the data start at 1.*first_time = 1"):
        compute_log_likelihood(TIMED_MODEL, build_data())
    assert build_data(first_time=1).times.ravel().tolist() == [1, 0]
    assert build_data(first_time=0).times.ravel().tolist() == [2, 1]
    assert not build_data(first_time=0).has_ambiguous_times


def test_subset_that_starts_at_time_one_is_accepted():
    data = Demonstrations.from_arrays([0, 0], [0, 1], subjects=["a", "b"], times=[0, 1])
    assert data.split()["b"].counts(TIMED_MODEL.mdp)[1, 0, 1] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [1, 0], "first_time": 1}, "Row 1: the time is 0, but first_time is 1"),
        ({"times": [2, 3], "first_time": 2}, "first_time is 2; pass 0 or 1"),
        ({"first_time": 1}, "the data have no times"),
    ],
)
def test_invalid_first_time_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        Demonstrations.from_arrays([0, 0], [0, 0], **options)


@pytest.mark.parametrize("frame", [CHOICES[["state"]].assign(action=0), PAIRS], ids=["choices", "pairs"])
@pytest.mark.parametrize("last_round", [2, HORIZON])
def test_problem_file_needs_first_time_for_times_from_one(read_problem, frame, last_round):
    rounds = np.resize([1, last_round], len(frame))
    frame = frame.assign(round=rounds)
    with pytest.raises(ValueError, match=r"data\.csv, row 2: .*first_time = 1"):
        read_problem(frame, 'time = "round"').data  # noqa: B018
    assert_array_equal(read_problem(frame, 'time = "round"\nfirst_time = 1').data.times.ravel(), rounds - 1)
    assert_array_equal(read_problem(frame, 'time = "round"', horizon=None).data.times.ravel(), rounds)


def test_rows_that_where_excludes_determine_the_first_time(read_problem):
    frame = pd.DataFrame({"state": 0, "action": 0, "round": [0, 1, 2]})
    settings = 'time = "round"\nwhere = {{ round = {{ from = {} }} }}'
    assert read_problem(frame, settings.format(1)).data.times.tolist() == [1, 2]
    with pytest.raises(ValueError, match="first_time = 1"):
        read_problem(frame[1:], settings.format(2)).data  # noqa: B018


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("first_time = 1", r"choices\.first_time is set, but `time` is not"),
        ('time = "round"\nfirst_time = 2', r"choices\.first_time is 2, but must be 0 or 1"),
        ('time = "round"', "row 3: the time is the same as in row 2"),
    ],
)
def test_problem_file_rejects_invalid_times(read_problem, settings, message):
    frame = pd.DataFrame({"episode": 1, "state": 0, "action": 0, "round": [0, 0]})
    with pytest.raises(ValueError, match=message):
        read_problem(frame, settings).data  # noqa: B018


def test_integer_covariates_use_float_arithmetic(read_table):
    incomes, delays, actions = np.array([30_000, 52_000, 90_000]), np.array([1, 2, 3]), [0, 1, 1]
    frame = pd.DataFrame({"state": 0, "action": actions, "income": incomes, "delay": delays})
    names = ["income", "delay"]
    model = build_binary_model(lambda params, x: x["income"] ** 2 / 1e10 + 2 ** -x["delay"], names)
    actual = compute_log_likelihood(model, read_table(Demonstrations, frame, covariates=names))
    assert actual == pytest.approx(sum_log_likelihood(incomes**2 / 1e10 + 0.5**delays, actions))
    pairs = read_table(Preferences, PAIRS.assign(wage=3), covariates="wage")
    assert pairs.covariates["wage"].dtype == np.float64


@pytest.mark.parametrize("values", [[3], [True], np.array([2**63], np.uint64), [2**70], [[1, 2]]])
def test_covariates_from_arrays_are_floats(values):
    choices = Demonstrations.from_arrays([0], [0], covariates={"x": values})
    pairs = Preferences.from_arrays([[[0], [0]]], [[[0], [1]]], [1], covariates={"x": values})
    for data in choices, pairs:
        assert_array_equal(data.covariates["x"], np.array(values, float), strict=True)


def test_predict_and_build_take_float_covariates_after_integer_data():
    def make_agent(params, x):
        return agents.Soft(jnp.array([[0.0, 1.0]]) * params["weight"] * 2 ** -x["delay"], 0.0)

    def build_data(delays):
        return Demonstrations.from_arrays([0] * 4, [1, 1, 1, 0], covariates={"delay": delays})

    model = dsirl.Model(ONE_STATE, make_agent, {"weight": Param()}, covariates=["delay"])
    prepared = model.prepare([build_data([1] * 4)])
    assert prepared.build_design(build_data([1.5] * 4)).conditions[0]["delay"].tolist() == [1.5]
    assert prepared.build_design.cast_covariates({"delay": 0.5}) == {"delay": 0.5}
    for delay in 2, np.int64(2), jnp.array(2):
        assert_allclose(model.build({"weight": 1.0}, {"delay": delay})[1].reward, [[0, 0.25]])


@pytest.mark.parametrize(
    "look_up",
    [
        lambda index: jnp.arange(3.0)[index],
        lambda index: np.arange(3.0)[index],
        lambda index: [0.0, 1.0, 2.0][index],
        lambda index: jnp.take(jnp.arange(3.0), index),
        lambda index: jax.lax.switch(index, [lambda: 0.0, lambda: 1.0]),
    ],
)
def test_indexing_with_a_covariate_asks_for_astype_int(look_up):
    def make_agent(params, x):
        return agents.Soft(jnp.array([[0.0, 1.0]]) * look_up(x["arm"]) * x["dose"], 0.0)

    names = ["dose", "arm"]
    data = Demonstrations.from_arrays([0], [1], covariates={"dose": [1], "arm": [1]})
    heuristic = build_binary_model(lambda params, x: look_up(x["arm"]) * x["dose"], names)
    for model in heuristic, dsirl.Model(ONE_STATE, make_agent, {"weight": Param()}, covariates=names):
        for evaluate in dsirl.fit, compute_log_likelihood:
            with pytest.raises(ValueError, match=r"covariates \['arm'\].*x\['arm'\]\.astype\(int\)"):
                evaluate(model, data)


def test_state_and_cast_covariates_can_index_and_other_errors_propagate():
    data = Demonstrations.from_arrays([1], [1], covariates={"arm": [2]})
    table = jnp.arange(6.0).reshape(2, 3)
    model = build_binary_model(lambda params, x: table[x["state"], x["arm"].astype(int)] - 4, ["arm"])
    assert compute_log_likelihood(model, data) == pytest.approx(log_expit(1))
    with pytest.raises(TypeError, match="broadcast"):
        compute_log_likelihood(build_binary_model(lambda params, x: x["arm"] * table + table.T, "arm"), data)


@pytest.mark.parametrize("convert", [np.ma.array, list], ids=["array", "list"])
@pytest.mark.parametrize(
    ("argument", "values"),
    [(name, [0, 1, 2]) for name in ("states", "actions", "times", "episodes", "tasks", "covariates")]
    + [("subjects", ["a", "b", "c"])],
)
def test_masked_entry_is_missing(argument, values, convert):
    column = convert(np.ma.array(values, mask=[0, 1, 0]))
    arguments = {"states": [0] * 3, "actions": [0] * 3}
    arguments[argument] = {"price": column} if argument == "covariates" else column
    role = "price" if argument == "covariates" else argument.removesuffix("s")
    with pytest.raises(ValueError, match=f"Row 1: the {role} is missing"):
        Demonstrations.from_arrays(**arguments)


def test_masked_next_state_is_unknown_and_unmasked_array_is_unchanged():
    next_states, subjects = np.ma.array([1, 2], mask=[0, 1]), np.ma.array([2**60, 2**60 + 1], mask=False)
    data = Demonstrations.from_arrays([0, 0], [0, 0], next_states=next_states, subjects=subjects)
    assert (data.next_states.tolist(), data.subjects.tolist()) == ([1, -1], [2**60, 2**60 + 1])


def test_masked_steps_of_a_segment_are_padding():
    steps = np.ma.array([[[1, 2, 3], [4, 5, 6]]], mask=[[[0, 0, 1], [0, 1, 1]]])
    for segments in steps, [[steps[0, 0], steps[0, 1, :2]]]:
        pairs = Preferences.from_arrays(segments, segments, [1])
        assert pairs.paths.tolist() == [[[1, 2, -1], [4, -1, -1]]]


def test_other_masked_entries_of_pairs_are_rejected():
    steps, per_segment = np.zeros((1, 2, 1), int), np.ma.array([[1, 1]], mask=[[0, 1]])
    with pytest.raises(ValueError, match="Pair 0: the label is missing"):
        Preferences.from_arrays(steps, steps, np.ma.array([1], mask=True))
    for name in "lengths", "times":
        with pytest.raises(ValueError, match=f"{name} must be .* none missing"):
            Preferences.from_arrays(steps, steps, [1], **{name: per_segment})
    with pytest.raises(ValueError, match="Pair 0: a step's state is missing"):
        Preferences.from_starts(ONE_STATE, 0 * per_segment, steps, [1])


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
def test_dates_and_durations_stay_labels(unit):
    days = pd.to_datetime(["2026-03-02", "2026-03-01"]).as_unit(unit)
    frame = pd.DataFrame({"state": 0, "action": 1, "subject": days, "task": days - days[1], "episode": days})
    expected = [datetime.datetime(2026, 3, 1), datetime.datetime(2026, 3, 2)]
    choices = Demonstrations.from_frame(frame, task="task")
    pairs = Preferences.from_frame(PAIRS.assign(subject=days.repeat(2)))
    for data in choices, pairs, choices + pairs:
        assert list(data.split(by="subject")) == expected
    assert list(choices.split(by="task")) == [datetime.timedelta(0), datetime.timedelta(1)]
    assert [label[2] for label in choices.split(by="episode")] == expected


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "timedelta64[ns]", "timedelta64[s]"])
@pytest.mark.parametrize("role", ["state", "time", "covariates"])
def test_dates_and_durations_are_not_numbers(dtype, role):
    frame = pd.DataFrame({"state": 0, "action": 0, "when": np.array([1, 2], dtype)})
    with pytest.raises(ValueError, match=r"row 0: the \w+ is \S*[Tt]ime.*not a plain"):
        Demonstrations.from_frame(frame, **{role: "when"})


def test_unnamed_time_column_that_contradicts_the_row_order_is_refused(tmp_path):
    frame = pd.DataFrame({"episode": [1, 1, 1, 2, 2], "time": [2, 0, 1, 0, 1], "state": 0, "action": 1})
    frame.to_csv(path := tmp_path / "choices.csv", index=False)
    with pytest.raises(ValueError, match=r'order of the column "time".*time=None'):
        Demonstrations.from_csv(path)
    assert Demonstrations.from_csv(path, time=None).times is None
    assert Demonstrations.from_csv(path, time="time").times.tolist() == [2, 0, 1, 0, 1]
    for response_times in [512, 430, 611, 498, 340], [0.5, 0.4, 0.6, 0.5, 0.3], list("edcba"):
        frame.assign(time=response_times).to_csv(path, index=False)
        assert len(Demonstrations.from_csv(path)) == 5


def test_problem_file_checks_an_unnamed_time_column(tmp_path):
    (tmp_path / "choices.csv").write_text("episode,time,state,action\n1,1,r0c1,up\n1,0,r0c1,up\n")
    text = (
        '[environment]\nmap = "K.."\nterminal = "K"\n[agents.a]\nkind = "Soft"\nreward.K = "free"\n'
        'discount = 0.9\n[choices]\nfile = "choices.csv"\n'
    )
    (tmp_path / "problem.toml").write_text(text)
    with pytest.raises(ValueError, match="time = false"):
        len(dsirl.read_problem(tmp_path).data)
    (tmp_path / "problem.toml").write_text(text + "time = false\n")
    assert len(dsirl.read_problem(tmp_path).data) == 2
