"""`dsirl plan` and `dsirl simulate`: one agent, with a value for each of its numbers."""

import sys
from pathlib import Path
from typing import Any

import dsirl
from dsirl.cli.output import check_target, print_json
from dsirl.writing import write_csv

Settings = list[tuple[str, float]]


def run_plan(
    path: Path,
    agent: str | None,
    settings: Settings,
    saved: Path | None,
    out: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    problem = dsirl.read_problem(path)
    check_target(out, ".csv", [*problem.files, saved] if saved else problem.files, force=force)
    plan = problem.plan(agent, _values(problem, agent, settings, saved))
    if out:
        write_csv(plan.to_frame(), out)
    if as_json:
        print_json({"agent": plan.agent, "values": plan.values, "plan": plan.to_frame()})
    else:
        print(plan)


def run_simulate(
    path: Path,
    agent: str | None,
    settings: Settings,
    saved: Path | None,
    episodes: int | None,
    pairs: int | None,
    steps: int | None,
    seed: int,
    out: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    if episodes and pairs:
        raise ValueError("--episodes is for choices and --pairs for preferences. Give one of the two.")
    problem = dsirl.read_problem(path)
    check_target(out, ".csv", [*problem.files, saved] if saved else problem.files, force=force)
    values = _values(problem, agent, settings, saved)
    data: Any
    if pairs or (problem.has_only_preferences and not episodes):
        data = problem.simulate_preferences(agent, values, pairs=pairs or 1000, steps=steps or 3, seed=seed)
    else:
        data = problem.simulate(agent, values, episodes=episodes or 1000, max_steps=steps, seed=seed)

    kind = "pairs" if isinstance(data, dsirl.Preferences) else "choices"
    if out:
        data.to_csv(out)
    if as_json:
        print_json({kind: len(data)} | ({"file": str(out)} if out else {"rows": data.to_frame()}))
    elif out:
        print(f"Wrote {len(data):,} {kind} to {out}.")
    else:
        data.to_csv(sys.stdout.buffer)


def _values(
    problem: dsirl.Problem, agent: str | None, settings: Settings, saved: Path | None
) -> dict[str, float]:
    if saved is None:
        return dict(settings)
    fit, free = dsirl.load(saved), list(problem.model(agent).params)
    if not isinstance(fit, dsirl.Fit) or not fit.converged or set(fit.params) != set(free):
        raise ValueError(
            f"{saved} is not one converged fit of {free}. Make one with `dsirl fit --agent NAME --save`."
        )
    if fit.unidentified:
        loose = ", ".join(fit.unidentified)
        print(
            f"dsirl: the data did not identify {loose}; other values would have fitted as well.",
            file=sys.stderr,
        )
    return fit.params | dict(settings)
