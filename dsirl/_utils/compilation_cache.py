"""Configure JAX's persistent compilation cache: private to its user, and bounded in size."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import stat
import time
import warnings
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from dsirl._utils.cache_entries import evict_entries, remove_truncated_entries

DEFAULT_MAX_BYTES = 2**30
EVICTION_INTERVAL_SECONDS = 10
UNLIMITED = -1  # JAX's value of `jax_compilation_cache_max_size`


@dataclasses.dataclass
class _SizeLimit:
    """dsirl's own bound on a cache.

    JAX's eviction needs `filelock` and reads one file per entry at every write. In JAX 0.10, every write also
    fails once the directory holds an entry that was written without a limit.
    """

    directory: Path | None = None
    max_bytes: int = DEFAULT_MAX_BYTES
    eviction_time: float = 0.0

    def is_active(self) -> bool:
        return self.directory is not None and str(self.directory) == _get_setting("dir")

    def enforce(self) -> None:
        self.eviction_time = time.monotonic()
        if self.directory is not None:
            with contextlib.suppress(OSError):  # a read-only cache is still useful
                evict_entries(self.directory, self.max_bytes)


_size_limit = _SizeLimit()


def enable_compilation_cache(directory: str | os.PathLike | None = None) -> None:
    """Store compiled programs on disk, so that later processes load them instead of compiling.

    This changes JAX's global settings, so it applies to the caller's own programs too. It may be called at
    any time, and affects the programs that are compiled afterwards. The size limit is
    `jax_compilation_cache_max_size` if that is set, and otherwise 1 GiB.

    Args:
        directory: The cache's absolute path, which is given mode 0700. The default is JAX's
            `jax_compilation_cache_dir`, which keeps its mode and JAX's size limit; or else `dsirl` under
            `$XDG_CACHE_HOME` or `~/.cache`. A default that is a relative path is skipped.

    Raises:
        ValueError: If `directory` is a relative path.
        PermissionError: If another user could write to the cache, and so make this process run arbitrary
            code. The cache is then disabled, as it is after any other OSError.
    """
    if directory is not None and not os.path.isabs(os.path.expanduser(directory)):
        raise ValueError(
            f"directory is {os.fspath(directory)!r}, a relative path, so executable cache entries would be "
            "loaded from any working directory. Pass an absolute path."
        )
    location = None
    try:
        location = _prepare_cache(directory)
    finally:
        jax.config.update("jax_compilation_cache_dir", location)
        # JAX otherwise keeps the directory that it opened at an earlier compilation.
        compilation_cache.reset_cache()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", 0)
    # An entry that cannot be read or written costs only a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _prepare_cache(requested_directory: str | os.PathLike | None) -> str:
    """Create, check and clean up the cache's directory, and return its location."""
    configured_location = str(_get_setting("dir") or "").removeprefix("file://")
    if requested_directory is None and "://" in configured_location:
        return configured_location  # remote storage has its own access control
    is_configured = requested_directory is None and os.path.isabs(configured_location)
    is_default = requested_directory is None and not is_configured
    location = _get_default_directory() if is_default else requested_directory or configured_location
    directory = Path(location).expanduser().resolve()

    _create_directories(directory)
    if os.name == "posix":  # Windows has access control lists instead of mode bits
        if is_default and _is_writable_by_others(directory) and directory.stat().st_uid == os.geteuid():
            # Version 0.1.0 created it with the umask's mode. Its entries cannot be trusted.
            directory.chmod(0o700)
            evict_entries(directory, max_bytes=-1)
        _check_permissions(directory)
        if not is_configured and stat.S_IMODE(directory.stat().st_mode) & 0o077:
            directory.chmod(0o700)
    with contextlib.suppress(OSError):  # a read-only cache is still useful
        remove_truncated_entries(directory)
    _configure_size_limit(directory, is_shared_with_jax=is_configured and not _size_limit.is_active())
    return str(directory)


def _get_setting(name: str) -> Any:
    return jax.config.values[f"jax_compilation_cache_{name}"]


def _get_default_directory() -> Path:
    # The XDG Base Directory Specification says to ignore a relative path.
    for base in os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"):
        if os.path.isabs(base):
            return Path(base, "dsirl")
    raise FileNotFoundError("Neither XDG_CACHE_HOME nor HOME is an absolute path. Set one of them to one.")


def _create_directories(directory: Path) -> None:
    # With `parents=True`, the parents would get the umask's mode.
    for path in *reversed(directory.parents), directory:
        if not path.is_dir():
            path.mkdir(mode=0o700, exist_ok=True)


def _is_writable_by_others(path: Path) -> bool:
    import grp
    import pwd

    status = path.stat()
    if status.st_mode & stat.S_IWOTH or not status.st_mode & stat.S_IWGRP:
        return bool(status.st_mode & stat.S_IWOTH)
    # A umask of 002 is usual where each user has a group of the same name, with no other member.
    try:
        group, user_name = grp.getgrgid(status.st_gid), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return True
    return {group.gr_name, *group.gr_mem} != {user_name}


def _check_permissions(directory: Path) -> None:
    """Whoever can write to an ancestor can replace `directory`. As in OpenSSH, the check ends at `~`."""
    home = Path(os.path.expanduser("~")).resolve()
    # In a user namespace, the system's directories have an owner other than user 0.
    trusted_users = {os.geteuid(), 0, Path("/").stat().st_uid}
    for path in directory, *directory.parents:
        status = path.stat()
        if path == directory:
            is_unsafe = status.st_uid != os.geteuid() or _is_writable_by_others(path)
        else:
            is_replaceable = _is_writable_by_others(path) and not status.st_mode & stat.S_ISVTX
            is_unsafe = status.st_uid not in trusted_users or is_replaceable
        if is_unsafe:
            raise PermissionError(
                f"Other users can write to {path}, which would let them run code in this process through the "
                f"compilation cache {directory}. Use a directory that only you can write to or replace."
            )
        if path == home:
            return


def _configure_size_limit(directory: Path, *, is_shared_with_jax: bool) -> None:
    max_bytes = _get_setting("max_size")
    # Other programs' entries are not dsirl's to evict, unless JAX was asked to and lacks the means.
    if is_shared_with_jax and (max_bytes == UNLIMITED or importlib.util.find_spec("filelock")):
        return
    if max_bytes != UNLIMITED:
        _size_limit.max_bytes = max_bytes
        jax.config.update("jax_compilation_cache_max_size", UNLIMITED)
    _size_limit.directory = directory
    _size_limit.enforce()
    _register_eviction_listener()


@functools.cache
def _register_eviction_listener() -> None:
    def handle_event(event: str, **_: Any) -> None:
        # JAX records this event before it writes an entry.
        if event == "/jax/compilation_cache/cache_misses" and _size_limit.is_active():
            is_due = time.monotonic() - _size_limit.eviction_time >= EVICTION_INTERVAL_SECONDS
            if is_due:
                _size_limit.enforce()

    jax.monitoring.register_event_listener(handle_event)
