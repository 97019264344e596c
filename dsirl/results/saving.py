"""The file of a result: an archive of arrays, and of JSON that says how they fit together.

In the JSON, a list, a string, a number, a boolean and null stand for themselves. All else is an object with
one key, which names its kind.
"""

import contextlib
import dataclasses
import io
import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dsirl.inputs import expand_path
from dsirl.results.archive import ZIP_SIGNATURE, has_valid_checksum, read_array, serialize_archive
from dsirl.results.scalar_codecs import CODECS
from dsirl.solvers.status import Status
from dsirl.writing import replacing

VERSION = 2
KINDS: dict[str, Any] = {}  # the classes of results, by name
# The dtype kinds that an `.npy` file restores without a pickle or an extension type.
PLAIN_DTYPE_KINDS = "biufcmMSU"
JSON_CONSTANTS = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}


def save(result: Any, path: str | os.PathLike) -> None:
    encoder = _Encoder()
    header = json.dumps({"format": "dsirl", "version": VERSION, "result": encoder.encode(result)})
    content = serialize_archive({"header": np.frombuffer(header.encode(), np.uint8), **encoder.arrays})
    with replacing(path) as file:
        file.write(content)


def load(path: str | os.PathLike) -> Any:
    """A result that was saved with its `save`. Nothing in the file is run, and no pickle is read.

    Raises:
        ValueError: If the file is damaged, is not a result, or has a later format.
    """
    with expand_path(path).open("rb") as file:
        content = file.read(len(ZIP_SIGNATURE))
        if content == ZIP_SIGNATURE:  # another kind of file may be too large to read
            content += file.read()
    with _report_damage(path), zipfile.ZipFile(io.BytesIO(content)) as archive:
        header = json.loads(read_array(archive, "header").tobytes(), parse_constant=JSON_CONSTANTS.get)
        if (version := header["version"]) <= VERSION:
            # Format 1 has only each member's CRC.
            if version > 1 and not has_valid_checksum(content):
                raise ValueError("its checksum does not match")
            return _Decoder(archive).decode(header["result"])
    raise ValueError(f"{path} has format {version}, and this dsirl reads up to {VERSION}. Upgrade dsirl.")


@contextlib.contextmanager
def _report_damage(path: str | os.PathLike) -> Iterator[None]:
    """Convert every error of parsing: the type that zipfile or NumPy raises depends on the damaged byte."""
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(
            f"{path} is damaged, or is not a whole dsirl result ({error}). Restore it from a copy, or name a "
            "file that a result's save() wrote."
        ) from error


@dataclasses.dataclass
class _Encoder:
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    # By `id`: an index, and the object, so that its `id` is not reused.
    nans: dict[int, tuple[int, Any]] = dataclasses.field(default_factory=dict)

    def encode(self, value: Any) -> Any:
        match value:
            case _ if type(value) in KINDS.values():
                return {"result": [type(value).__name__, self.encode(value._state())]}
            case Status():
                return {"status": value.name}
            case np.ndarray() if value.dtype == object:
                return {"objects": [list(value.shape), self._encode_items(value.flat)]}
            case np.ndarray() | np.generic() if value.dtype.kind not in PLAIN_DTYPE_KINDS:
                raise ValueError(f"The dtype {value.dtype} cannot be saved. Convert it with astype().")
            case np.ndarray():
                self.arrays[name := f"array{len(self.arrays)}"] = value
                return {"array": name}
            case dict():
                return {"dict": [self._encode_items(item) for item in value.items()]}
            case tuple():
                return {"tuple": self._encode_items(value)}
            case list():
                return self._encode_items(value)
            case float() | np.generic() if value != value and value is not np.nan:
                # NaN is unequal to itself, so a dict or a list finds such a label only by its identity.
                index, _ = self.nans.setdefault(id(value), (len(self.nans), value))
                return {"nan": [index, self._encode_scalar(value)]}
        return self._encode_scalar(value)

    def _encode_items(self, values: Iterable[Any]) -> list[Any]:
        return [self.encode(value) for value in values]

    def _encode_scalar(self, value: Any) -> Any:
        if value is None or (isinstance(value, str | int | float) and not isinstance(value, np.generic)):
            return value
        for key, codec in CODECS.items():
            if codec.accepts(value):
                return {key: self.encode(codec.encode(value))}
        raise ValueError(
            f"The label {value!r} has the type {type(value).__name__}, which cannot be saved. Use text, "
            "numbers, dates or tuples of those."
        )


@dataclasses.dataclass
class _Decoder:
    archive: zipfile.ZipFile
    nans: dict[int, Any] = dataclasses.field(default_factory=dict)

    def decode(self, node: Any) -> Any:
        match node:
            case list():
                return [self.decode(item) for item in node]
            case {"result": [kind, state]}:
                return KINDS[kind]._from_state(self.decode(state))
            case {"status": name}:
                return Status[name]
            case {"array": name}:
                return read_array(self.archive, name)
            case {"objects": [shape, items]}:
                return np.fromiter(self.decode(items), object).reshape(shape)
            case {"dict": items}:
                return dict(self.decode(items))
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"nan": [index, scalar]}:
                nan = self.decode(scalar) if isinstance(scalar, dict) else float("nan")
                return self.nans.setdefault(index, nan)
            case dict():
                ((key, fields),) = node.items()
                if key not in CODECS:
                    raise ValueError(f"it holds a value of the unknown kind {key!r}")
                return CODECS[key].decode(self.decode(fields))
        return node
