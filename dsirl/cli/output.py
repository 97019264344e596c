"""Where a command's results go: to the screen as text or JSON, and to files that are none of its inputs."""

import json
import math
import os
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from dsirl.writing import check_not_input, get_format_suffix, is_stream, printable


def check_target(path: Path | None, suffix: str, inputs: Iterable[Path], *, force: bool = True) -> None:
    """Before any work is done."""
    if path is None:
        return
    check_not_input(path, inputs)
    if is_stream(path):
        return
    actual_suffix = get_format_suffix(path) if suffix == ".csv" else path.suffix.lower()
    if actual_suffix != suffix or path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
        raise ValueError(f"Cannot write {path}. Name a {suffix} file in a folder that you can write to.")
    if path.exists() and not force:
        raise ValueError(f"{path} exists. Name another file, or replace it with --force.")


def say(*paragraphs: str, printed: object = None) -> None:
    """Each paragraph, and then a result."""
    for text in paragraphs:
        print(textwrap.fill(printable(text), 100, break_long_words=False, break_on_hyphens=False), flush=True)
    if printed is not None:
        print(printed, flush=True)


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(_strict(content), indent=1, allow_nan=False))


def _strict(thing: Any) -> Any:
    """JSON has no NaN and no infinity, so those become null."""
    match thing:
        case pd.DataFrame():
            return _strict(thing.to_dict("records"))
        case dict():
            return {key: _strict(value) for key, value in thing.items()}
        case list() | tuple():
            return list(map(_strict, thing))
        case float() if not math.isfinite(thing):
            return None
    return thing
