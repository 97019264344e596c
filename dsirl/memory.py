"""Reject work that cannot fit in memory, before any of it is done."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import psutil


@functools.cache
def get_host_memory_limit() -> int:
    """The machine's memory or the lowest limit of this process's cgroups, in bytes."""
    return min([psutil.virtual_memory().total, *read_cgroup_limits(Path("/"))])


def get_device_memory_limit(device: Any, shard_count: int = 1) -> int:
    """The bytes available to an array that is split over `shard_count` devices like `device`."""
    limit = (device.memory_stats() or {}).get("bytes_limit")
    # CPU devices report no limit, and all share the host's memory.
    return limit * shard_count if limit else get_host_memory_limit()


def check_memory(size: float, work: str, hint: str, *, available: int | None = None) -> None:
    """Raise a ValueError if `size`, a lower bound in bytes, exceeds `available` or the host's limit."""
    if size > (available := available or get_host_memory_limit()):
        raise ValueError(
            f"{work} would take at least {size / 1e9:,.1f} GB of memory, and the limit here is "
            f"{available / 1e9:,.1f} GB. {hint}"
        )


def read_cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's cgroups and their ancestors, on the file system at `root`."""
    for mount_point, cgroup in _find_memory_cgroups(root):
        # Version 1 also reports the lowest limit of all ancestors, including those that are not mounted.
        statistics = _read_text(mount_point / cgroup / "memory.stat")
        yield from map(int, re.findall(r"^hierarchical_memory_limit (\d+)$", statistics, re.MULTILINE))
        for ancestor in cgroup, *cgroup.parents:
            for name in "memory.max", "memory.limit_in_bytes":
                if (limit := _read_text(mount_point / ancestor / name).strip()).isdecimal():
                    yield int(limit)


def _find_memory_cgroups(root: Path) -> Iterator[tuple[Path, PurePosixPath]]:
    """Yield each mount point of a memory hierarchy, and this process's cgroup relative to it."""
    # See cgroups(7). The version 2 hierarchy lists no controllers.
    memberships = re.findall(r"^\d+:([^:]*):(.*)$", _read_text(root / "proc/self/cgroup"), re.MULTILINE)
    cgroups = {name: PurePosixPath(path) for names, path in memberships for name in names.split(",")}
    # See proc_pid_mountinfo(5). The groups are the mount's root and location, its type and its options.
    mount_pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    mounts = re.findall(mount_pattern, _read_text(root / "proc/self/mountinfo"), re.MULTILINE)
    for mount_root, mount_point, file_system, options in mounts:
        if file_system == "cgroup" and "memory" not in options.split(","):
            continue
        cgroup = cgroups.get("memory" if file_system == "cgroup" else "")
        if cgroup is not None and cgroup.is_relative_to(_unescape_path(mount_root)):
            relative_cgroup = cgroup.relative_to(_unescape_path(mount_root))
            if ".." not in relative_cgroup.parts:  # otherwise it is outside the cgroup namespace
                yield root / _unescape_path(mount_point).lstrip("/"), relative_cgroup


def _unescape_path(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read_text(path: Path) -> str:
    """The content, or "" if the file is missing or unreadable, as on systems without cgroups."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
