import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"


def check_reward_network(names):
    losses, rewards = names["losses"], names["rewards"]
    assert losses["untrained network"] > losses["one cost everywhere"] > losses["true reward"]
    gap = losses["one cost everywhere"] - losses["true reward"]
    assert losses["trained network"] == pytest.approx(losses["true reward"], abs=0.05 * gap)

    # A quarter of the smallest difference between true rewards.
    errors = np.asarray(rewards["trained network"] - rewards["true reward"])
    assert abs(errors[~names["held_out"]["mdp"].terminal]).mean() < 0.25

    seen = {maze.cells.tobytes() for maze in names["training_mazes"]}
    assert seen.isdisjoint(maze.cells.tobytes() for maze in names["held_out_mazes"])


def check_intertemporal_choice(names):
    assert (names["losses"] < names["reference"] + 0.002).all()
    assert names["comparison"].best("held_out_loss") == "heuristic"
    assert len(names["people"]) == 939 and all(fit.converged for fit in names["people"].values())
    assert names["always_alike"].sum() == 76 and names["is_flagged"][names["always_alike"]].all()
    assert names["population"].converged


def check_tour(names):
    for name, (low, high) in names["fit"].intervals(0.999).items():
        assert low < names["truth"][name] < high
    assert names["comparison"].best("held_out_loss") == "two systems"
    # A stronger craving only adds to the costs of control.
    assert names["slopes"][0] < -0.1 and names["slopes"].max() < 1e-5


def check_dual_system(names):
    assert names["rational"].params["donut"] > 0 > names["dual"].params["d2"]
    assert names["gains"]["rational"] <= 0 < names["gains"]["dual"]
    assert names["cycling"].table["cycling"].max() > 0


def check_irrationality(names):
    assert names["losses"]["myopic"] < np.log(64) < names["losses"]["boltzmann"]


def check_preference_transformer(names):
    assert names["accuracy"]["PreferenceTransformer"] > names["accuracy"]["MarkovMLP"] + 0.1


def check_bus(names):
    assert names["fits"][0.9999].params == pytest.approx({"RC": 10.0750, "theta11": 2.2930}, abs=1e-3)


CHECKS = {
    name.removeprefix("check_"): it for name, it in list(globals().items()) if name.startswith("check_")
}
DATA = {"intertemporal_choice": "intertemporal_choice/choices.csv", "bus": "rust_bus/bus.csv"}


@pytest.mark.optimised
@pytest.mark.parametrize("name", sorted({path.stem for path in NOTEBOOKS.glob("*.ipynb")} | CHECKS.keys()))
@pytest.mark.slow
def test_a_notebook_runs_and_shows_what_it_claims(name, shared, monkeypatch):
    if name in DATA:
        shared(DATA[name])
    monkeypatch.chdir(NOTEBOOKS)
    cells = json.loads((NOTEBOOKS / f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]
    names = {"__name__": "__main__"}
    plt.switch_backend("agg")
    try:
        for number, cell in enumerate(cells):
            if cell["cell_type"] == "code":
                assert cell["execution_count"], f"cell {number} was saved without being run"
                exec(compile("".join(cell["source"]), f"{name}, cell {number}", "exec"), names)
    finally:
        plt.close("all")
    CHECKS[name](names)
