"""Figure 7: the observer knows the kind of bias, but not its parameter."""

import pandas as pd

from dsirl.plot import with_legend
from dsirl.studies.findings import Findings, panels
from dsirl.studies.irrationality.approximate import STEPS_DRAWN, draw, measure
from dsirl.studies.irrationality.curves import mark_value
from dsirl.studies.irrationality.setup import KINDS


def run(quick: bool, seed: int) -> Findings:
    tables = [measure(name, name, quick, seed) for name in KINDS]
    title = f"The right bias with the wrong parameter, after {STEPS_DRAWN} steps (± standard error)"
    figure, every = panels(title, 2, 4, (3.2, 2.9))
    for axes, table, (name, kind) in zip(every, tables, KINDS.items(), strict=True):
        draw(axes, table, name, "the right kind")
        mark_value(axes, name, kind.typical, "the true value")
        axes.set_title(name)
    return Findings(pd.concat(tables, ignore_index=True), with_legend(figure))
