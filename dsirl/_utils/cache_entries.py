"""Delete the truncated and the least recently used entries of a JAX compilation cache."""

import contextlib
import os
import re
import zlib
from pathlib import Path

# JAX's name for an entry. The directory may hold other files, which must never be deleted.
ENTRY_NAME_PATTERN = re.compile(r".+-[0-9a-f]{64}-cache")
# It lists the name, size and modification time of each validated entry, so that each is read only once.
MANIFEST_NAME = ".validated"


def remove_truncated_entries(directory: Path) -> None:
    """JAX writes entries non-atomically and never overwrites one, so a truncated entry would always miss.

    Deleting an entry that another process is still writing costs only a later compilation.
    """
    manifest = directory / MANIFEST_NAME
    previous_records = set(manifest.read_bytes().splitlines()) if manifest.exists() else set()
    records = set()
    for entry, status in _list_entries(directory).items():
        record = os.fsencode(f"{entry.name} {status.st_size} {status.st_mtime_ns}")
        with contextlib.suppress(FileNotFoundError):  # another process removed it
            if record in previous_records or not _is_truncated(entry.read_bytes()):
                records.add(record)
            else:
                entry.unlink()
    if records != previous_records:
        manifest.write_bytes(b"\n".join(records))


def evict_entries(directory: Path, max_bytes: int) -> None:
    """Keep the most recently read or written entries that fit in `max_bytes`."""
    entries = _list_entries(directory)
    total_bytes = 0
    for entry in sorted(entries, key=lambda path: -max(entries[path].st_atime, entries[path].st_mtime)):
        total_bytes += entries[entry].st_size
        if total_bytes > max_bytes:
            entry.unlink(missing_ok=True)


def _list_entries(directory: Path) -> dict[Path, os.stat_result]:
    entries = {}
    for path in directory.iterdir():
        if ENTRY_NAME_PATTERN.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # another process removed it
                entries[path] = path.stat()
    return entries


def _is_truncated(content: bytes) -> bool:
    """JAX compresses with Zstandard where that is installed, and otherwise with zlib."""
    if content.startswith(b"\x28\xb5\x2f\xfd"):
        return _is_truncated_zstandard_frame(content)
    try:
        zlib.decompress(content)
    except zlib.error:
        return True
    return False


def _is_truncated_zstandard_frame(content: bytes) -> bool:
    """Follow the block headers (RFC 8878, section 3.1.1), which needs no decompressor."""
    descriptor = int.from_bytes(content[4:5], "little")
    is_single_segment, has_checksum = descriptor >> 5 & 1, descriptor >> 2 & 1
    window_size, dictionary_id_size = 1 - is_single_segment, (0, 1, 2, 4)[descriptor & 3]
    offset = 5 + window_size + dictionary_id_size + (is_single_segment, 2, 4, 8)[descriptor >> 6]
    while offset + 3 <= len(content):
        header = int.from_bytes(content[offset : offset + 3], "little")
        is_last_block, is_run_length_block = header & 1, header >> 1 & 3 == 1
        offset += 3 + (1 if is_run_length_block else header >> 3)
        if is_last_block:
            return offset + 4 * has_checksum > len(content)
    return True
