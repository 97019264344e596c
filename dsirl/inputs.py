"""Identify the files that were read, so that no output replaces one."""

import os
from pathlib import Path
from typing import NamedTuple


class InputFile(NamedTuple):
    """A file that was read.

    Attributes:
        path: Absolute, so that it identifies the file after an edit or a change of working directory.
        signature: Identifies the file after it is renamed.
    """

    path: Path
    signature: tuple[int, ...]

    def is_same_file(self, path: Path) -> bool:
        if not path.is_file():
            return False
        return _read_signature(path) == self.signature or (self.path.exists() and self.path.samefile(path))


_registered_inputs: set[InputFile] = set()


def register_input(path: Path) -> tuple[InputFile, ...]:
    """Record that `path` is an input. The result is empty if it is not a regular file."""
    if not path.is_file():
        return ()
    input_file = InputFile(path.resolve(), _read_signature(path))
    _registered_inputs.add(input_file)
    return (input_file,)


def is_registered_input(path: Path) -> bool:
    """Whether this process has read data or a problem from `path`."""
    return any(input_file.is_same_file(path) for input_file in list(_registered_inputs))


def expand_path(path: str | os.PathLike) -> Path:
    # `Path.expanduser` raises a RuntimeError for a file name such as "~draft.csv".
    return Path(os.path.expanduser(path))


def _read_signature(path: Path) -> tuple[int, ...]:
    # The size and modification time distinguish a new file that reuses a deleted file's inode.
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
