"""What each command takes."""

import argparse
from collections.abc import Callable
from typing import Any

from dsirl.inputs import expand_path
from dsirl.studies import STUDIES

EXAMPLES = ("donut", "table", "preferences")
EXIT_CODES = """To begin:  dsirl init study && dsirl report study

exit codes:
  0  done
  1  bad input: the message names the place and the mend
  2  a command or an option that is not understood
  3  no answer: a plan or a fit did not converge"""


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="dsirl",
        description="Plan for people who are not perfectly rational, and infer what they want.",
        epilog=EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show the version and exit"
    )
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, module: str, summary: str, *groups: Callable[..., None], **options: Any) -> Any:
        description = summary[0].upper() + summary[1:] + "."
        command = commands.add_parser(
            name, help=summary, description=description, allow_abbrev=False, **options
        )
        command.set_defaults(run=f"{module}:run_{name}")
        for group in groups:
            group(command.add_argument)
        return command.add_argument

    init = add("init", "init", "write an example problem file, with its data", _seed)
    init("folder", nargs="?", type=expand_path, default=".", metavar="FOLDER", help="where (default: here)")
    init(
        "--example", choices=EXAMPLES, default="donut", help="a map, a table of transitions, or judged pairs"
    )

    add("plan", "planning", "show what an agent does in each state", _problem, _one_agent, _table)
    simulate = add(
        "simulate",
        "planning",
        "write an agent's choices or preferences as CSV",
        _problem,
        _one_agent,
        _table,
        _seed,
    )
    simulate("--episodes", type=_count(1), metavar="N", help="how many episodes of choices (default: 1000)")
    simulate("--pairs", type=_count(1), metavar="N", help="how many judged pairs, in place of episodes")
    simulate(
        "--steps",
        type=_count(1),
        metavar="N",
        help="the most in an episode (default: until it ends, or 200 if it would not) or in a segment (3)",
    )

    fit = add(
        "fit", "fitting", "estimate each agent's free numbers, with intervals", _problem, _search, _by, _table
    )
    fit(
        "--errors", choices=("opg", "hessian", "robust", "clustered", "bootstrap"), help="add standard errors"
    )
    fit(
        "--save",
        type=expand_path,
        metavar="FILE.dsirl",
        help="keep one agent's fit, for --fit and for dsirl.load",
    )
    add(
        "compare",
        "fitting",
        "say which agent fits best, and whether that takes two systems",
        _problem,
        _search,
        _test,
        _by,
        _table,
    )
    report = add(
        "report", "fitting", "write the comparison, estimates and plots as one page", _problem, _search, _test
    )
    report(
        "--out", type=expand_path, metavar="FILE.html", help="default: report.html, beside the problem file"
    )

    demo = add("demo", "demo", "compare a rational and a dual-system model of a simulated dieter", _seed)
    demo(
        "--out",
        type=expand_path,
        default="donut.png",
        metavar="FILE",
        help="the figure (default: %(default)s)",
    )

    studies = add(
        "reproduce",
        "reproduce",
        "repeat an experiment of the sources",
        _seed,
        epilog="studies:\n" + "\n".join(f"  {name:17}{shows}" for name, (_, shows) in STUDIES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    studies("name", choices=[*STUDIES, "all"], metavar="NAME", help="one of the studies, or all")
    studies(
        "--out",
        type=expand_path,
        default="studies",
        metavar="DIR",
        help="for NAME.png and .csv (default: studies)",
    )
    studies("--quick", action="store_true", help="with fewer replicates and environments")
    return top


def _seed(add: Any) -> None:
    add("--seed", type=_count(0), default=0, metavar="N", help="for all random numbers (default: 0)")


def _problem(add: Any) -> None:
    add(
        "path",
        nargs="?",
        type=expand_path,
        default=".",
        metavar="PROBLEM",
        help="a TOML file, or a folder with a problem.toml (default: here)",
    )
    add("--json", action="store_true", dest="as_json", help="print JSON in place of text")


def _one_agent(add: Any) -> None:
    add("--agent", metavar="NAME", help="which, if the problem has several")
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        dest="settings",
        metavar="NAME=X",
        help="a value for one of its numbers; may be repeated",
    )
    add(
        "--fit",
        type=expand_path,
        dest="saved",
        metavar="FILE.dsirl",
        help="take its free numbers from a saved fit",
    )


def _search(add: Any) -> None:
    add(
        "--agent",
        action="append",
        default=[],
        dest="agents",
        metavar="NAME",
        help="only this; may be repeated",
    )
    add("--choices", type=expand_path, metavar="FILE", help="in place of the problem's file of choices")
    add("--preferences", type=expand_path, metavar="FILE", help="in place of its file of preferences")
    add(
        "--generations",
        type=_count(1),
        default=2000,
        metavar="N",
        help="the most in a search (default: 2000)",
    )
    _seed(add)


def _test(add: Any) -> None:
    add(
        "--folds",
        type=_count(0),
        default=5,
        metavar="N",
        help="for the held-out loss; 0 skips it (default: 5)",
    )
    add(
        "--draws",
        type=_count(0),
        default=99,
        metavar="N",
        help="for the test of two systems; 0 skips it (default: 99)",
    )


def _by(add: Any) -> None:
    add("--by", choices=["subject"], help="fit each subject alone")


def _table(add: Any) -> None:
    add("--out", type=expand_path, metavar="FILE.csv", help="write the whole table there")
    add("--force", action="store_true", help="replace a CSV that exists, unless it is an input")


def _count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**31:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {2**31 - 1:,}")
        return int(text)

    return parse


def _setting(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    try:
        return name.strip(), float(number if name else "")
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like discount=0.9") from None


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata  # which would double the time of --help

        print("dsirl", metadata.version("dsirl"))
        parser.exit()
