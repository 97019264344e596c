"""`where`: which rows of a file to keep."""

import numpy as np
import pandas as pd
from jaxtyping import Bool

from dsirl.data.cells import as_label, choose_from
from dsirl.data.columns import for_each_cell
from dsirl.data.files import Kind
from dsirl.data.sheets import Sheet
from dsirl.data.vocabulary import UNKNOWN, Vocabulary
from dsirl.problems.sections import Section

Mask = Bool[np.ndarray, "rows"]


def columns_of(where: Section) -> dict[str, Kind]:
    return {name: "amount" if isinstance(it, dict) else "name" for name, it in where.entries.items()}


def passing(where: Section, sheet: Sheet) -> Mask:
    """Each condition sees only the rows that those before it have kept."""
    kept = np.ones(len(sheet), bool)
    for name, kind in columns_of(where).items():
        kept[kept] = (_in_range if kind == "amount" else _listed)(where, name, sheet.select(kept))
        if not kept.any():
            where.fail(name, "leaves no rows. Check its values.")
    return kept


def _in_range(where: Section, name: str, sheet: Sheet) -> Mask:
    ends, numbers = where.section(name).allow("from", "to"), sheet.numbers(name)
    low, high = ends.get("from", float, default=-np.inf), ends.get("to", float, default=np.inf)
    return (low <= numbers) & (numbers <= high)


def _listed(where: Section, name: str, sheet: Sheet) -> Mask:
    values = Vocabulary(dict.fromkeys(str(as_label(it)) for it in where.cells(name)))
    found = for_each_cell(values.find, sheet[name], int)
    for absent in np.setdiff1d(np.arange(len(values)), found)[:1]:
        advice = choose_from(values[absent], map(str, pd.unique(sheet[name])))
        where.fail(name, f"has {values[absent]!r}, which no row has. {advice}")
    return found != UNKNOWN
