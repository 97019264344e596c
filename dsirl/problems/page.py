"""An assessment as one page of HTML, which has no script and fetches nothing."""

import base64
import contextlib
import html
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator
from importlib import metadata, resources
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from dsirl import plot
from dsirl.data import Demonstrations
from dsirl.inference.identification import MAX_PROFILED_PARAMS
from dsirl.planning import Plan, PlanningError
from dsirl.problems.assessment import Assessment
from dsirl.writing import printable

MAX_DRAWN_CELLS, MAX_DRAWN_PLANS = 900, 3
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(found: Assessment) -> str:
    problem = found.problem
    title = _text(f"dsirl report: {problem.path.name}")
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    body = [
        f"<h1>{title}</h1>",
        _each("p", problem.accounts),
        f'<h2>Which agent fits best</h2><div class="verdict">{_each("p", found.verdict)}</div>',
        found.comparison._repr_html_(),
        f"<h2>What the data cannot tell</h2><ul>{_each('li', found.doubts)}</ul>",
        *_estimates(found),
        *(_checks(found, found.best) if found.best else []),
        f"<footer>Written by dsirl {metadata.version('dsirl')}.</footer>",
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{style}</style></head>\n<body>" + "\n".join(body) + "</body></html>\n"
    )


def _estimates(found: Assessment) -> Iterator[str]:
    yield "<h2>Estimates</h2>"
    for name, fit in found.fits.items():
        candidate = found.problem.candidates[name]
        fixed = ", ".join(
            f"{label} = {it:g}" for label, it in candidate.values.items() if label not in fit.params
        )
        yield f"<h3>{_text(name)}</h3>"
        yield _each("p", [f"Kind: {candidate.kind.__name__}." + f" Fixed: {fixed}." * bool(fixed)])
        yield fit._repr_html_()
        if name == found.best and len(fit.labels) <= MAX_PROFILED_PARAMS and fit.ridges is not None:
            yield _figure(
                plot.profile_figure(fit),
                "How much worse the fit gets as each parameter moves and the others follow. Values whose "
                "curve is above the dashed line fit about as well as the estimate; a flat curve means that "
                "the data cannot tell.",
            )


def _checks(found: Assessment, best: str) -> Iterator[str]:
    fit, grid = found.fits[best], found.problem.world.grid
    yield f"<h2>How well {_text(best)} fits</h2>"
    data: Any
    for data in found.problem.data.tables():
        yield _figure(
            plot.choices_figure(fit, data),
            "Predicted against observed. A good fit lies along the dashed line.",
        )
        if isinstance(data, Demonstrations):
            yield _figure(
                plot.states_figure(fit, data), "How often each action was chosen in the states met most."
            )
    if grid is not None and grid.cells.size <= MAX_DRAWN_CELLS and not found.problem.mdp.horizon:
        plans = dict(itertools.islice(_plans(found), MAX_DRAWN_PLANS))
        if plans:
            yield "<h2>What the fitted agents do</h2>"
            yield _figure(plot.policy_figure(grid, plans), "Longer arrows are likelier moves.")


def _plans(found: Assessment) -> Iterator[tuple[str, Plan]]:
    for name, fit in found.fits.items():
        # An agent that judges by partial return was fitted without a plan, and may have none.
        with contextlib.suppress(PlanningError):
            yield name, fit.plan()


def _text(text: str) -> str:
    return html.escape(printable(text))


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{_text(text)}</{tag}>" for text in texts)


def _figure(figure: Figure, caption: str) -> str:
    """Its labels stay text, which the browser sets in its own fonts, so any script can be read."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dsirl"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt="{caption}"><figcaption>{caption}</figcaption></figure>'
