"""Write a file so that it appears whole or not at all, and users' text so that it stays text."""

import contextlib
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from dsirl.inputs import expand_path

if TYPE_CHECKING:
    import pandas as pd

COMPRESSION_SUFFIX = re.compile(r"[.](gz|bz2|xz|zst|zip|tar([.](gz|bz2|xz))?)$")


@contextlib.contextmanager
def replacing(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """Open a temporary file, whose content goes to `path` if no exception is raised."""
    path = expand_path(path)
    if is_stream(path):
        with tempfile.TemporaryFile() as buffer:
            yield buffer
            buffer.seek(0)
            with path.open("wb") as stream:
                shutil.copyfileobj(buffer, stream)
        return
    path = path.resolve()
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise ValueError(f"Cannot save to {path}. Name a file in a folder that exists.")
    # A rename needs no permission on the file that it replaces.
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"{path} is read-only. Name another file, or make it writable.")
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    """Whether `path` is a named pipe or a device such as /dev/null, which a rename would destroy."""
    return path.is_fifo() or path.is_char_device()


def get_format_suffix(path: Path) -> str:
    """The suffix in lower case, before any suffix of compression: ".csv" for choices.csv.gz."""
    return Path(COMPRESSION_SUFFIX.sub("", path.name.lower())).suffix


def check_not_input(path: str | os.PathLike, inputs: Iterable[Path]) -> None:
    """Under any name: a link to an input is one too."""
    path = expand_path(path)
    if path.exists() and any(source.exists() and source.samefile(path) for source in inputs):
        raise ValueError(f"{path} is an input, so it is never overwritten. Name another file.")


def printable(cell: object) -> str:
    """With control codes spelt out, so that they cannot steer a terminal or spoil a figure."""
    return "".join(it if it.isprintable() else repr(it)[1:-1] for it in str(cell))


def defused(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    is_formula = isinstance(cell, str) and re.match(r"[\t\r]|\s*[-+=@]", cell)
    return f"'{cell}" if is_formula and not re.fullmatch(r"[+-]\d+([.]\d+)?", str(cell)) else cell


def unescape_formula(cell: str) -> str:
    """The inverse of `defused`."""
    return cell[1:] if cell.startswith("'") and defused(cell[1:]) == cell else cell


def write_csv(
    table: "pd.DataFrame",
    target: str | os.PathLike | BinaryIO,
    check_draft: Callable[[Path], None] | None = None,
) -> None:
    """Write UTF-8 to an open file, or to a path, with the compression that pandas infers from its suffix.

    `check_draft` is called with the uncompressed file, and may raise before `target` is opened.
    """
    with tempfile.TemporaryDirectory() as directory:
        draft = Path(directory, "draft.csv")
        with draft.open("wb") as file:
            _write_escaped(table, file)
        if check_draft is not None:
            check_draft(draft)
        if isinstance(target, str | os.PathLike):
            with replacing(target) as file:
                _copy_file(_compress_draft(draft, target), file)
        else:
            _copy_file(draft, target)


def _compress_draft(draft: Path, target: str | os.PathLike) -> Path:
    from pandas.io.common import get_handle, infer_compression

    if infer_compression(os.fspath(target), "infer") is None:
        return draft
    # An archive's member is named after the archive.
    compressed = draft.with_name(Path(target).name)
    try:
        with get_handle(compressed, "wb", compression="infer", is_text=False) as handles:
            _copy_file(draft, handles.handle)
    except ImportError as error:
        raise ValueError(f"Cannot write {target}: {error} Or name a .csv or a .csv.gz file.") from error
    return compressed


def _copy_file(source: Path, destination: BinaryIO) -> None:
    with source.open("rb") as file:
        shutil.copyfileobj(file, destination)


def _write_escaped(table: "pd.DataFrame", target: BinaryIO) -> None:
    safe = table.rename(columns=defused)
    for place, (_, cells) in enumerate(table.items()):
        if cells.dtype.kind == "O" and (
            risky := {it: defused(it) for it in _texts(cells) if it != defused(it)}
        ):
            safe.isetitem(place, cells.map(lambda it, risky=risky: risky.get(it, it)))
    # With this line ending, a cell that holds either of its characters is put in quotes.
    safe.to_csv(target, index=False, lineterminator="\r\n")


def _texts(cells: "pd.Series") -> set[str]:
    return {cell for cell in cells.to_numpy() if isinstance(cell, str)}
