"""What the text of one cell means, however it was typed."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

TYPOGRAPHY = str.maketrans("\N{NO-BREAK SPACE}\N{MINUS SIGN}", " -")
DECIMAL = re.compile(r"\s*[+-]?(\d+([.]\d*)?|[.]\d+)([eE][+-]?\d+)?\s*")
TRUTHS = {"false": 0, "true": 1}
# What R, pandas and spreadsheets write for a cell that has no value.
BLANKS = {"", "na", "n/a", "#n/a", "nan"}


def whole_number(text: str) -> int | None:
    """3, 3.0, 3,00 and 3e+00 are all 3. But 3.000 and 3,000 might be three thousand, so they are None."""
    if re.fullmatch(r"[+-]?\d{1,18}([.,]0{0,2})?", text):
        return int(re.split("[.,]", text)[0])
    if re.fullmatch(r"-?\d([.]\d+)?[eE][+]0\d", text) and float(text).is_integer():
        return int(float(text))
    return None


def as_index(cell: object) -> int | None:
    """A whole number, or TRUE or FALSE."""
    text = str(cell).strip()
    return TRUTHS.get(text.casefold(), whole_number(text))


def as_label(cell: object) -> int | str:
    """The one spelling of a label. Leading zeros make text, so 007 is not 7."""
    text = unicodedata.normalize("NFC", str(cell)).translate(TYPOGRAPHY).strip()
    number = None if re.match(r"0\d", text) else whole_number(text)
    return text if number is None else number


def loosely(cell: object) -> str:
    """Without what a slip of the hand changes: letter case, width, spacing and a closing full stop."""
    text = unicodedata.normalize("NFKC", str(cell)).casefold()
    return re.sub(r"(?<=\w)[.]$", "", re.sub(r"[\s_]+", " ", text).strip())


def as_keyword(cell: object) -> str:
    """So that next_state, Next State and nextState are one."""
    return re.sub("[ -]", "", loosely(cell))


def choose_from(wrong: object, known: Iterable[str], most: int = 12) -> str:
    """Advice on a word that is not known."""
    words = list(known)
    by_spelling = {loosely(word): word for word in words[:5000]}
    if close := difflib.get_close_matches(loosely(wrong), by_spelling, 1, 0.8):
        return f"Did you mean {by_spelling[close[0]]!r}?"
    more = f" and {len(words) - most:,} more" * (len(words) > most)
    return f"Choose from {', '.join(map(repr, words[:most]))}{more}."
