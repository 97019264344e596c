"""Memory limits of cgroups and of devices, on mock file systems and mock devices."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

import dsirl
from dsirl import memory
from dsirl.solvers import fixed_point

V2_MOUNT = "30 23 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNT = "40 36 0:36 {} /cg/memory rw - cgroup cgroup rw,memory"
V1_UNLIMITED = 9223372036854771712

CGROUP_CASES = {
    "v2 namespace": ("0::/", V2_MOUNT, {"cg/memory.max": 5}, 5),
    "v2 leaf": ("0::/a/b", V2_MOUNT, {"cg/a/memory.max": 9, "cg/a/b/memory.max": 5}, 5),
    "v2 ancestor": (
        "0::/a/b:c",
        V2_MOUNT,
        {"cg/a/memory.max": 5, "cg/a/b:c/memory.max": "max", "cg/other/memory.max": 1},
        5,
    ),
    "v2 unlimited": ("0::/a", V2_MOUNT, {"cg/a/memory.max": "max"}, None),
    "v2 outside the namespace": ("0::/../a", V2_MOUNT, {"cg/memory.max": 1, "a/memory.max": 1}, None),
    "v2 escaped mount point": ("0::/", V2_MOUNT.replace("/cg", r"/c\040g"), {"c g/memory.max": 5}, 5),
    "v1 ancestor": (
        "5:cpu:/other\n4:memory:/job/step\n0::/",
        V2_MOUNT + "\n" + V1_MOUNT.format("/"),
        {
            "cg/memory/job/memory.limit_in_bytes": 5,
            "cg/memory/job/step/memory.limit_in_bytes": V1_UNLIMITED,
            "cg/memory/other/memory.limit_in_bytes": 1,
        },
        5,
    ),
    "v1 container": (
        "4:cpu,memory:/docker/id",
        V1_MOUNT.format("/docker/id"),
        {"cg/memory/memory.limit_in_bytes": 5},
        5,
    ),
    "v1 unmounted ancestor": (
        "4:memory:/pod/id",
        V1_MOUNT.format("/pod/id"),
        {
            "cg/memory/memory.limit_in_bytes": V1_UNLIMITED,
            "cg/memory/memory.stat": "cache 1\nhierarchical_memory_limit 5\nhierarchical_memsw_limit 7",
        },
        5,
    ),
    "v1 mount of another cgroup": (
        "4:memory:/a",
        V1_MOUNT.format("/b"),
        {"cg/memory/memory.limit_in_bytes": 1},
        None,
    ),
}


@pytest.mark.parametrize(("cgroups", "mounts", "files", "expected"), CGROUP_CASES.values(), ids=CGROUP_CASES)
def test_lowest_cgroup_limit_is_found(tmp_path, cgroups, mounts, files, expected):
    for name, content in {"proc/self/cgroup": cgroups, "proc/self/mountinfo": mounts, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert min(memory.read_cgroup_limits(tmp_path), default=None) == expected


def test_system_without_cgroups_has_no_cgroup_limit(tmp_path):
    assert list(memory.read_cgroup_limits(tmp_path)) == []


def test_cgroup_limit_applies_to_host_allocations_and_cpu_devices(monkeypatch):
    monkeypatch.setattr(memory, "read_cgroup_limits", lambda root: [V1_UNLIMITED, 10**8])
    monkeypatch.setattr(memory, "get_host_memory_limit", memory.get_host_memory_limit.__wrapped__)
    with pytest.raises(ValueError, match=r"0\.2 GB of memory, and the limit here is 0\.1 GB"):
        memory.check_memory(2e8, "This work", "")
    assert memory.get_device_memory_limit(jax.devices("cpu")[0], shard_count=4) == 10**8


@pytest.mark.parametrize(
    ("mode", "size", "limit"), [("unsharded", "56", "1"), ("sharded", "56", "4"), ("shard_map", "14", "1")]
)
def test_plan_is_limited_to_the_devices_that_it_is_sharded_over(monkeypatch, mode, size, limit):
    device = SimpleNamespace(process_index=0, memory_stats=lambda: {"bytes_limit": 10**9})
    monkeypatch.setattr(fixed_point, "devices", lambda: [device] * 4)
    mdp = dsirl.MDP.from_successors(np.zeros((1000, 2), int))
    compute_values = jax.vmap(lambda reward: dsirl.plan(mdp, dsirl.agents.Rational(reward, 0.5)).value)
    mesh, spec = AbstractMesh((4,), ("batch",), (AxisType.Auto,)), PartitionSpec("batch")
    if mode == "shard_map":
        compute_values = jax.shard_map(
            compute_values, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
    sharding = None if mode == "unsharded" else NamedSharding(mesh, spec)
    rewards = jax.ShapeDtypeStruct((2_000_000, 1000), np.float32, sharding=sharding)
    with pytest.raises(ValueError, match=rf"{size}\.0 GB of memory, and the limit here is {limit}\.0 GB"):
        jax.jit(compute_values).trace(rewards)
