"""The location, permissions, size limit and validation of the persistent compilation cache."""

import os
import stat
import zlib

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache as jax_cache

import dsirl
from dsirl._utils import compilation_cache

requires_mode_bits = pytest.mark.skipif(os.name != "posix", reason="requires mode bits")
CONTENT = zlib.compress(b"code")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """The default cache directory, which does not exist yet. JAX's settings are restored afterwards."""
    settings = {name: value for name, value in jax.config.values.items() if "_cache_" in name}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compilation_cache, "_size_limit", compilation_cache._SizeLimit())
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "xdg" / "dsirl"
    for name, value in settings.items():
        jax.config.update(name, value)
    jax_cache.reset_cache()


def compile_new_function():
    return jax.jit(lambda x: 3 * x)(np.ones(3, np.float32))


def write_entry(directory, label, content=CONTENT, timestamp=None):
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = directory / f"{label}-{'0' * 64}-cache"
    path.write_bytes(content)
    os.utime(path, None if timestamp is None else (timestamp, timestamp))
    return path


def list_labels(directory):
    return {path.name.split("-")[0] for path in directory.glob("*-cache")}


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_cache_works_after_an_earlier_compilation(cache_directory, tmp_path):
    dsirl.enable_compilation_cache(tmp_path / "earlier")
    compile_new_function()
    dsirl.enable_compilation_cache(cache_directory)
    compile_new_function()
    assert len(list_labels(cache_directory)) == 1


@requires_mode_bits
def test_cache_and_its_new_parents_are_private_under_any_umask(cache_directory):
    previous_umask = os.umask(0)
    try:
        dsirl.enable_compilation_cache()
    finally:
        os.umask(previous_umask)
    assert get_mode(cache_directory) == get_mode(cache_directory.parent) == 0o700


@requires_mode_bits
@pytest.mark.parametrize(("mode", "expected"), [(0o755, {"old"}), (0o777, set())])
def test_default_directory_becomes_private_without_untrusted_entries(cache_directory, mode, expected):
    write_entry(cache_directory, "old")
    cache_directory.chmod(mode)
    dsirl.enable_compilation_cache()
    assert (get_mode(cache_directory), list_labels(cache_directory)) == (0o700, expected)


@requires_mode_bits
@pytest.mark.parametrize("is_configured", [False, True])
@pytest.mark.parametrize("writable", ["parent", "parent/cache"])
def test_directory_that_others_can_write_to_or_replace_is_rejected(tmp_path, writable, is_configured):
    (directory := tmp_path / "parent" / "cache").mkdir(parents=True)
    (tmp_path / writable).chmod(0o777)
    jax.config.update("jax_compilation_cache_dir", str(directory) if is_configured else None)
    with pytest.raises(PermissionError, match=f"Other users can write to .*{writable},"):
        dsirl.enable_compilation_cache(None if is_configured else directory)
    assert jax.config.values["jax_compilation_cache_dir"] is None


@requires_mode_bits
def test_directory_of_another_user_is_rejected(monkeypatch):
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    with pytest.raises(PermissionError, match="Other users can write"):
        dsirl.enable_compilation_cache()


@requires_mode_bits
def test_parent_with_the_sticky_bit_is_accepted(cache_directory):
    cache_directory.parent.mkdir()
    cache_directory.parent.chmod(0o1777)
    dsirl.enable_compilation_cache()
    assert jax.config.values["jax_compilation_cache_dir"] == str(cache_directory)


@requires_mode_bits
def test_relative_locations_are_never_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    jax.config.update("jax_compilation_cache_dir", "relative")
    dsirl.enable_compilation_cache()
    assert jax.config.values["jax_compilation_cache_dir"] == str(tmp_path / "home" / ".cache" / "dsirl")
    with pytest.raises(ValueError, match=r"'relative', a relative path.*Pass an absolute"):
        dsirl.enable_compilation_cache("relative")
    monkeypatch.setenv("HOME", "relative")
    jax.config.update("jax_compilation_cache_dir", "relative")
    with pytest.raises(OSError, match="Neither XDG_CACHE_HOME nor HOME"):
        dsirl.enable_compilation_cache()
    assert jax.config.values["jax_compilation_cache_dir"] is None and not (tmp_path / "relative").exists()


def test_truncated_entry_is_replaced_even_after_it_was_validated(cache_directory):
    dsirl.enable_compilation_cache()
    compile_new_function()
    dsirl.enable_compilation_cache()
    (entry,) = cache_directory.glob("*-cache")
    status = entry.stat()
    os.truncate(entry, 100)
    os.utime(entry, ns=(status.st_atime_ns, status.st_mtime_ns))
    dsirl.enable_compilation_cache()
    compile_new_function()
    assert entry.stat().st_size > 100


def test_only_truncated_entries_are_removed(cache_directory):
    # A Zstandard frame with one uncompressed block, since JAX's format depends on what is installed.
    for index, content in enumerate([CONTENT, b"\x28\xb5\x2f\xfd\x20\x04\x21\x00\x00code"]):
        for label, length in ("complete", None), ("truncated", -1), ("header", 5), ("empty", 0):
            write_entry(cache_directory, f"{label}{index}", content[:length])
    (cache_directory / "unrelated-cache").write_text("another program's file")
    dsirl.enable_compilation_cache()
    assert list_labels(cache_directory) == {"complete0", "complete1", "unrelated"}


def test_least_recently_used_entries_are_evicted_at_one_gibibyte(cache_directory, monkeypatch):
    monkeypatch.setattr(compilation_cache, "remove_truncated_entries", lambda directory: None)
    for label, access_time, write_time in ("old", 2, 2), ("read", 4, 1), ("new", 3, 3):
        os.truncate(entry := write_entry(cache_directory, label), 2**29)  # a sparse file
        os.utime(entry, (access_time, write_time))
    dsirl.enable_compilation_cache()
    assert list_labels(cache_directory) == {"read", "new"}


def test_configured_size_limit_is_enforced_while_the_process_runs(cache_directory, monkeypatch):
    jax.config.update("jax_compilation_cache_max_size", len(CONTENT))
    dsirl.enable_compilation_cache()
    dsirl.enable_compilation_cache()
    old_entry, new_entry = (write_entry(cache_directory, f"entry{time}", timestamp=time) for time in (1, 2))
    monkeypatch.setattr(compilation_cache, "EVICTION_INTERVAL_SECONDS", 0)
    compile_new_function()
    assert (old_entry.exists(), new_entry.exists(), len(list_labels(cache_directory))) == (False, True, 2)


def test_configured_directory_is_the_default_and_keeps_other_entries(cache_directory, tmp_path):
    compilation_cache._size_limit.max_bytes = 1
    entry = write_entry(tmp_path / "configured", "other")
    jax.config.update("jax_compilation_cache_dir", str(entry.parent))
    dsirl.enable_compilation_cache()
    compile_new_function()
    assert entry.exists() and len(list_labels(entry.parent)) == 2 and not cache_directory.exists()
