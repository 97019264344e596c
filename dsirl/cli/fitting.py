"""`dsirl fit`, `dsirl compare` and `dsirl report`: the agents of a problem, on its data."""

import math
from pathlib import Path
from typing import Any

import pandas as pd

import dsirl
from dsirl.cli import DONE, NO_ANSWER
from dsirl.cli.output import check_target, print_json, say
from dsirl.writing import write_csv


def run_fit(
    path: Path,
    choices: Path | None,
    preferences: Path | None,
    agents: list[str],
    by: str | None,
    errors: str | None,
    out: Path | None,
    save: Path | None,
    force: bool,
    as_json: bool,
    **options: Any,
) -> int:
    problem = dsirl.read_problem(path, choices=choices, preferences=preferences)
    check_target(out, ".csv", problem.files, force=force)
    check_target(save, ".dsirl", problem.files)
    models = problem.models(agents)
    if save and len(models) > 1:
        raise ValueError(f"--save keeps one agent's fit. Name it with --agent: one of {list(models)}.")
    if by and errors:
        raise ValueError(
            "--errors is for pooled fits. With --by, each subject's intervals are in --out and --json."
        )
    accounts = _opened(problem, agents, as_json)

    results, tables = {}, {}
    for name, model in models.items():
        fit: Any
        if by:
            fit = dsirl.fit_many(model, problem.data.split(), **options)
        else:
            fit = dsirl.fit(model, problem.data, **options)
        if not as_json:
            say("", f"Agent {name}", printed=fit)
        if save:
            fit.save(save)
        if out or as_json or errors:
            tables[name] = fit.to_frame().rename(columns={"label": "subject"})
        if errors and fit.converged:
            tables[name]["standard_error"], note = _standard_errors(fit, errors, options["seed"])
            accounts.append(f"{name}: {note}")
            if not as_json:
                say(note)
        results[name] = fit

    if out:
        write_csv(pd.concat(tables, names=["agent"]).reset_index(level="agent"), out)
    if as_json:
        described = {
            name: {"estimates": tables[name]} | ({} if by else _outcome(it)) for name, it in results.items()
        }
        print_json({"notes": [*accounts, *problem.doubts], "agents": described})
    elif problem.doubts:
        say("", *problem.doubts)
    fits = [it for own in results.values() for it in (own.values() if by else [own])]
    return DONE if all(fit.converged for fit in fits) else NO_ANSWER


def run_compare(
    path: Path,
    choices: Path | None,
    preferences: Path | None,
    agents: list[str],
    by: str | None,
    folds: int,
    draws: int,
    out: Path | None,
    force: bool,
    as_json: bool,
    **options: Any,
) -> int:
    problem = dsirl.read_problem(path, choices=choices, preferences=preferences)
    check_target(out, ".csv", problem.files, force=force)
    accounts = _opened(problem, agents, as_json)
    found: Any
    if by:
        found = dsirl.compare(
            problem.models(agents), problem.data, by="subject", folds=folds or None, **options
        )
    else:
        found = dsirl.assess(problem, agents, folds=folds or None, draws=draws, **options)
    table = found.to_frame()
    if out:
        write_csv(table, out)
    if as_json:
        print_json({"notes": accounts} | ({"comparison": table} if by else _findings(found)))
    else:
        say("", printed=found)
    return DONE if table["converged"].all() else NO_ANSWER


def run_report(
    path: Path,
    choices: Path | None,
    preferences: Path | None,
    agents: list[str],
    folds: int,
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> int:
    problem = dsirl.read_problem(path, choices=choices, preferences=preferences)
    check_target(out := out or problem.path.with_name("report.html"), ".html", problem.files)
    accounts = _opened(problem, agents, as_json)
    found = dsirl.assess(problem, agents, folds=folds or None, **options)
    found.to_html(out)
    if as_json:
        print_json({"notes": accounts, "file": str(out)} | _findings(found))
    else:
        say(*found.verdict, f"Wrote {out}; open it in a browser.")
    return DONE if found.best else NO_ANSWER


def _opened(problem: dsirl.Problem, agents: list[str], as_json: bool) -> list[str]:
    """Check the agents and the data, and say what was read before the wait begins."""
    models, accounts = problem.models(agents), problem.accounts
    if not agents and (fixed := [name for name in problem.agents if name not in models]):
        accounts.append(f"Left out, as they have nothing to fit: {', '.join(fixed)}.")
    if not as_json:
        say(*accounts)
    return accounts


def _standard_errors(fit: dsirl.Fit, method: Any, seed: int) -> tuple[Any, str]:
    """And in words. That there are none, as on a kink, is no reason to lose the estimates."""
    try:
        found = fit.standard_errors(method, seed=seed)
    except ValueError as error:
        return math.nan, f"No standard errors ({method}). {error}"
    return list(found.values()), f"Standard errors ({method}): " + ", ".join(
        f"{key} {it:.4g}" for key, it in found.items()
    )


def _outcome(fit: dsirl.Fit) -> dict[str, Any]:
    return {
        name: getattr(fit, name) for name in ("log_likelihood", "choices", "converged", "message", "ridges")
    }


def _findings(found: dsirl.Assessment) -> dict[str, Any]:
    return {
        **{name: getattr(found, name) for name in ("best", "rivals", "two_systems", "verdict", "doubts")},
        "p_value": found.test.p_value if found.test else None,
        "comparison": found.to_frame(),
        "agents": {name: {"estimates": fit.to_frame()} | _outcome(fit) for name, fit in found.fits.items()},
    }
