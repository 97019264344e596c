"""Neural reward models."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import dsirl
from dsirl import Preferences, agents, networks, plot

KINDS = [networks.MarkovMLP(16), networks.LSTM(8), networks.PreferenceTransformer(8, layers=2, heads=2)]

random = np.random.default_rng(0)
STATES, ACTIONS = random.normal(50, 10, size=(60, 2, 6, 3)), random.integers(4, size=(60, 2, 6))
LENGTHS, LABELS = random.integers(1, 7, size=(60, 2)), random.choice([0, 0.5, 1], 60)
PAIRS = Preferences.from_arrays(STATES, ACTIONS, LABELS, lengths=LENGTHS)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(it, id=type(it).__name__, marks=pytest.mark.xdist_group(type(it).__name__))
        for it in KINDS
    ],
)
def learned(request):
    """Trained just enough that no weight is still at its start."""
    return dsirl.learn_reward(request.param, PAIRS, epochs=2, batch_size=8, learning_rate=0.03)


def test_a_steps_reward_ignores_later_steps(learned):
    later = (np.arange(6) >= 3)[:, None]
    changed = Preferences.from_arrays(STATES + 9 * later, (ACTIONS + later.T) % 4, LABELS, lengths=LENGTHS)
    (before, _), (after, _) = learned.steps(PAIRS), learned.steps(changed)
    assert_allclose(after[..., :3], before[..., :3], atol=1e-6)
    assert abs(after - before)[..., 3:].max() > 1e-3

    earlier = dataclasses.replace(PAIRS, states=PAIRS.states + 9 * ~later)
    assert (abs(learned.steps(earlier)[0] - before)[..., 3:].max() < 1e-6) == learned.network.is_markov


def test_the_weights_sum_to_1_and_give_the_prediction(learned):
    rewards, weights = learned.steps(PAIRS)
    is_transformer = isinstance(learned.network, networks.PreferenceTransformer)
    assert_allclose(weights.sum(axis=2), 1 if is_transformer else LENGTHS, rtol=1e-5)
    assert_allclose(learned.predict(PAIRS), expit(np.diff((rewards * weights).sum(axis=2))[:, 0]))
    if is_transformer:  # whose weights see the whole segment
        later = dataclasses.replace(PAIRS, states=PAIRS.states + 9 * (np.arange(6) == 5)[:, None])
        ratios = [
            it[LENGTHS == 6][:, 0] / it[LENGTHS == 6][:, 1] for it in (weights, learned.steps(later)[1])
        ]
        assert abs(np.subtract(*ratios)).max() > 1e-5


def test_padding_changes_nothing(learned):
    rewards, weights = learned.steps(PAIRS)
    assert not rewards[~PAIRS.mask].any() and not weights[~PAIRS.mask].any()
    filled = dataclasses.replace(PAIRS, states=STATES.astype(np.float32), actions=ACTIONS)
    assert_allclose(learned.steps(filled), [rewards, weights], atol=1e-6)
    short = LENGTHS.max(axis=1) <= 3
    alone = Preferences.from_arrays(
        STATES[short, :, :3], ACTIONS[short, :, :3], LABELS[short], lengths=LENGTHS[short]
    )
    assert_allclose(learned.predict(alone), learned.predict(PAIRS)[short], atol=1e-6)


def test_relabelling_slides_a_window_over_each_episode(learned):
    states, actions = STATES[:2].reshape(-1, 3), ACTIONS[:2].ravel()
    found = learned.relabel(states, actions, episodes=np.arange(24) % 2)
    for row in 0, 5, 23:
        seen = np.arange(row % 2, row + 1, 2)[-6:]
        window = Preferences.from_arrays([[states[seen]] * 2], [[actions[seen]] * 2], [1])
        assert found[row] == pytest.approx(learned.steps(window)[0][0, 0, -1], abs=1e-5)


def test_it_comes_back_from_its_file_and_can_be_drawn(learned, tmp_path):
    learned.save(tmp_path / "reward")
    loaded = dsirl.load(tmp_path / "reward")
    assert_array_equal(loaded.predict(PAIRS), learned.predict(PAIRS))
    assert "NOT CONVERGED" in loaded.summary() and len(loaded.to_frame()) == 2
    bars = plot.steps_figure(learned, PAIRS, 7).axes[0].patches
    assert [bar.get_height() for bar in bars] == pytest.approx(
        learned.steps(PAIRS)[0][7, 0, : LENGTHS[7, 0]], abs=1e-6
    )


def test_a_markov_reward_goes_to_the_planner():
    grid = dsirl.envs.Gridworld("G..\n...", terminal="G")
    truth = np.where(grid.mdp.to_sparse()[:, [0]].toarray().reshape(6, 4) > 0, 2.0, -1.0)
    walks = Preferences.from_starts(
        grid.mdp, random.integers(1, 6, (1500, 2)), random.integers(4, size=(1500, 2, 3)), np.zeros(1500)
    )
    lead = np.diff((truth[walks.states, walks.actions] * walks.mask).sum(axis=2))[:, 0]
    pairs, heard = dataclasses.replace(walks, labels=expit(lead)), []
    learned = dsirl.learn_reward(
        networks.MarkovMLP(32), pairs, mdp=grid.mdp, learning_rate=0.01, progress=heard.append
    )
    assert learned.converged and heard == learned.losses[:, 1].tolist()
    assert_allclose(learned.markov_reward()[1:], truth[1:], atol=0.2)
    assert_allclose(
        dsirl.solve(grid.mdp, agents.Rational(learned.markov_reward(), 1)).value, [0, 2, 1, 2, 1, 0], atol=0.3
    )


@pytest.mark.optimised
@pytest.mark.slow
def test_the_transformer_weighs_the_door_and_beats_the_markov_model():
    task = dsirl.envs.KeyDoor()
    training, test = task.preferences(3000, steps=10, seed=0), task.preferences(500, steps=10, seed=1)
    transformer, markov = (
        dsirl.learn_reward(it, training, patience=3)
        for it in (networks.PreferenceTransformer(32), networks.MarkovMLP(32))
    )
    assert transformer.loss(test) < markov.loss(test) - 0.1
    opens = test.actions == task.open
    weights = transformer.steps(test)[1][opens.any(axis=2)]
    assert opens[opens.any(axis=2)][np.arange(len(weights)), weights.argmax(axis=1)].mean() > 0.8
    with pytest.raises(ValueError, match="Pair 0: a segment is longer"):
        transformer.predict(task.preferences(1, steps=11))
    with pytest.raises(ValueError, match="Train a MarkovMLP"):
        transformer.markov_reward()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: dsirl.learn_reward(networks.LSTM, PAIRS), "pass one such as"),
        (lambda: dsirl.learn_reward(networks.LSTM(), PAIRS, validation=0.001), "each side"),
        (lambda: dsirl.learn_reward(networks.LSTM(), PAIRS, learning_rate=0), "above 0"),
        (lambda: networks.PreferenceTransformer(width=10), "multiple of heads"),
    ],
)
def test_bad_settings(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
