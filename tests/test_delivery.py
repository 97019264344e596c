"""Real people's preferences in the delivery task (Hatgis-Kessell et al., arXiv:2501.06416)."""

import json

import numpy as np
import pandas as pd
import pytest

import dsirl
from dsirl import Model, Param, agents


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("judge", "true_loss", "learned_loss"),
    [(dsirl.PartialReturn, 0.6195, 0.589), (dsirl.Regret, 0.5727, 0.564)],
)
@pytest.mark.slow
def test_the_reference_losses(shared, judge, true_loss, learned_loss):
    task = json.loads(shared("delivery_preferences/mdp.json").read_text())
    ends = np.isin(np.arange(100), task["terminal_states"] + task["blocked_states"])
    mdp, features = (
        dsirl.MDP.from_successors(task["next_state"], terminal=ends),
        np.array(task["features"], float),
    )
    table = pd.read_csv(shared("delivery_preferences/preferences.csv"))
    table = table.query("experiment == 'privileged' and arm == 'control'")
    actions = np.stack([table[[f"a{step}_{side}" for step in range(3)]] for side in (0, 1)], axis=1)
    pairs = dsirl.Preferences.from_starts(mdp, table[["start_0", "start_1"]], actions, table["label"])

    model = Model(mdp, lambda p: agents.Rational(features @ p["w"], 1), {"w": Param(shape=6)}, judge=judge())
    scaled = dsirl.posterior(
        model, pairs, {"w": np.outer(np.linspace(0.01, 0.5, 200), task["reward_weights"])}
    )
    assert -scaled.log_likelihood.max() / len(pairs) == pytest.approx(true_loss, abs=5e-5)
    fit = dsirl.fit(model, pairs)
    assert fit.converged and -fit.log_likelihood / len(pairs) == pytest.approx(learned_loss, abs=5e-4)
    assert "w[2]" in fit.unidentified  # nobody prefers hitting a sheep, however little that costs
