"""`dsirl init`: an example to run, and then to change."""

import shlex
import tempfile
from importlib import resources
from pathlib import Path

import dsirl
from dsirl.writing import replacing

# For each example: the agent that makes its data, how many episodes or pairs, and its other files.
EXAMPLES = {
    "donut": ("naive", 1000, []),
    "table": ("present-biased", 2000, ["transitions.csv"]),
    "preferences": ("regretting", 1000, []),
}


def run_init(folder: Path, example: str, seed: int) -> None:
    agent, count, others = EXAMPLES[example]
    sources = {"problem.toml": f"{example}.toml"} | {name: name for name in others}
    data_file = "preferences.csv" if example == "preferences" else "choices.csv"
    names = [*sources, data_file]
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Name a folder: dsirl init FOLDER")
    if taken := [folder / name for name in names if (folder / name).exists()]:
        raise ValueError(f"{taken[0]} exists, and is never overwritten. Name a new folder: dsirl init FOLDER")

    # All is made before any is put in place, so that a run that is stopped can be repeated.
    with tempfile.TemporaryDirectory() as drafts:
        for name, source in sources.items():
            Path(drafts, name).write_bytes(
                resources.files("dsirl.problems").joinpath("examples", source).read_bytes()
            )
        problem = dsirl.read_problem(drafts)
        if problem.has_only_preferences:
            problem.simulate_preferences(agent, pairs=count, seed=seed).to_csv(Path(drafts, data_file))
        else:
            problem.simulate(agent, episodes=count, seed=seed).to_csv(Path(drafts, data_file))
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            with replacing(folder / name) as file:
                file.write(Path(drafts, name).read_bytes())
    print(
        f"Wrote {', '.join(str(folder / name) for name in names)}. The data are simulated from the agent "
        f"{agent}."
    )
    print(f"Next: dsirl report {shlex.quote(str(folder))}".removesuffix(" ."))
