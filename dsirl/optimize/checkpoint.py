"""Keep a search's progress in a directory, so that the same call resumes after it has been killed.

A search is deterministic. So each costly stage's result is stored under a digest of all that it depends on,
and the search is simply run again. What belongs to another model, data set or seed is never found.
"""

import dataclasses
import hashlib
import importlib.metadata
import io
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from dsirl.inputs import expand_path
from dsirl.writing import replacing

LIBRARIES = "dsirl", "evosax", "jax", "scipy"  # another version may search differently
CHECKSUM_BYTES = 32


def serialize(arrays: Sequence[np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, *arrays)
    return buffer.getvalue()


def deserialize(payload: bytes) -> list[np.ndarray]:
    with np.load(io.BytesIO(payload), allow_pickle=False) as archive:
        return list(archive.values())


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The file of one stage's result, and the directory of the stages within it."""

    path: Path | None  # None stores nothing

    @classmethod
    def open(cls, directory: str | os.PathLike) -> Self:
        if (path := expand_path(directory)).exists() and not path.is_dir():
            raise ValueError(f"checkpoint is {directory}, which is a file; name a directory.")
        return cls(path.resolve()).derive(*map(importlib.metadata.version, LIBRARIES))

    def derive(self, *inputs: Any) -> Self:
        """The checkpoint of a stage within this one, with these inputs."""
        if self.path is None:
            return self
        digest = hashlib.sha256()
        for leaf in map(np.asarray, jax.tree.leaves(inputs)):
            digest.update(f"{leaf.dtype}{leaf.shape}".encode() + leaf.tobytes())
        return type(self)(self.path / digest.hexdigest()[:32])

    def load_or_compute(self, compute: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
        """The stored arrays; or, if they are missing or fail their checksum, newly computed ones."""
        if self.path is None:
            return compute()
        file = self.path.with_suffix(".checkpoint")
        content = file.read_bytes() if file.exists() else b""
        if content[:CHECKSUM_BYTES] == self._compute_checksum(content[CHECKSUM_BYTES:]):
            return deserialize(content[CHECKSUM_BYTES:])
        file.parent.mkdir(parents=True, exist_ok=True)
        arrays = compute()
        payload = serialize(arrays)
        with replacing(file) as stream:
            stream.write(self._compute_checksum(payload) + payload)
        shutil.rmtree(self.path, ignore_errors=True)
        return arrays

    def _compute_checksum(self, payload: bytes) -> bytes:
        """It covers the key too, so that a file under another stage's name is not trusted."""
        assert self.path is not None
        return hashlib.sha256(self.path.name.encode() + payload).digest()
