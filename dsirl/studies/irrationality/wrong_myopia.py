"""Figure 8: the observer takes a short horizon for a low discount, or the reverse."""

import pandas as pd

from dsirl.plot import with_legend
from dsirl.studies.findings import Findings, panels
from dsirl.studies.irrationality.approximate import STEPS_DRAWN, draw, measure
from dsirl.studies.irrationality.setup import KINDS

MISTAKES = {"Myopic horizon": "Myopic discount", "Myopic discount": "Myopic horizon"}


def run(quick: bool, seed: int) -> Findings:
    tables = [measure(name, assumed, quick, seed) for name, assumed in MISTAKES.items()]
    title = f"The wrong kind of myopia, after {STEPS_DRAWN} steps (± standard error)"
    figure, every = panels(title, 1, 2, (4.8, 3.4))
    for axes, table, (name, assumed) in zip(every, tables, MISTAKES.items(), strict=True):
        draw(axes, table, assumed, "the other myopia")
        axes.set_title(f"The human: {name.lower()}, {KINDS[name].symbol} = {KINDS[name].typical:g}")
    return Findings(pd.concat(tables, ignore_index=True), with_legend(figure, 3))
