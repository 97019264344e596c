"""The container of a saved result: a NumPy `.npz` archive whose ZIP comment is a checksum of the file."""

import hashlib
import io
import math
import zipfile
from typing import Any

import numpy as np

ZIP_SIGNATURE = b"PK\x03\x04"
CHECKSUM_PREFIX = b"sha256:"
DIGEST_LENGTH = 64


def serialize_archive(arrays: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = CHECKSUM_PREFIX + bytes(DIGEST_LENGTH)
    content = buffer.getvalue()[:-DIGEST_LENGTH]
    return content + _compute_digest(content)


def has_valid_checksum(content: bytes) -> bool:
    return _compute_digest(content[:-DIGEST_LENGTH]) == content[-DIGEST_LENGTH:]


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read an array after verifying its CRC and its size.

    `np.load` allocates whatever an array's header declares, and never reaches the CRC if it declares less
    than is stored.
    """
    member = archive.getinfo(f"{name}.npy")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} has the compression method {member.compress_type}")
    data = archive.read(member)
    stream = io.BytesIO(data)
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
        raise ValueError(f"the size of {member.filename} does not match its shape {shape}")
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)


def _compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
