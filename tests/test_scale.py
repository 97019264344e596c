"""Several devices and machines, checkpoints, and work that is too large."""

import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import spread
from compilations import count_device_calls
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import dsirl
from dsirl import agents

pytestmark = pytest.mark.xdist_group("scale")


def in_processes(*argument_lists):
    settings = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "NO_PROXY": "127.0.0.1",
    }
    running = [
        subprocess.Popen([sys.executable, spread.__file__, *map(str, it)], env=settings)
        for it in argument_lists
    ]
    try:
        return [it.wait(300) for it in running]
    finally:
        for it in running:
            it.kill()


def assert_as_here(path):
    with np.load(path) as found:
        for name, expected in spread.everything().items():
            assert_allclose(found[name], expected, rtol=1e-6 if name == "fits" else 1e-12, err_msg=name)
        assert np.flatnonzero(found["status"]).tolist() == [5]
        return found["devices"], found["used"], found["datasets"]


@pytest.mark.slow
def test_three_devices_agree_with_one(tmp_path):
    assert in_processes(["all", tmp_path / "found.npz"]) == [0]
    assert assert_as_here(tmp_path / "found.npz") == (3, 3, 5)


@pytest.mark.slow
def test_two_machines_share_the_work_and_each_gets_all_the_answers(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    assert in_processes(*(["all", tmp_path / f"{it}.npz", address, it] for it in range(2))) == [0, 0]
    found = [assert_as_here(tmp_path / f"{it}.npz") for it in range(2)]
    assert found == [(4, 2, 3), (4, 2, 2)]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the killed process runs on a CPU")
@pytest.mark.slow
def test_a_killed_run_goes_on_to_the_same_result(tmp_path, monkeypatch):
    assert in_processes(["be killed", tmp_path]) == [-signal.SIGKILL]

    def counted(**options):
        with count_device_calls() as calls:
            return spread.estimates(**options), calls.count("_advance_slots")

    (whole, all_calls), (resumed, some), (again, none) = (
        counted(),
        *(counted(checkpoint=tmp_path) for _ in range(2)),
    )
    assert_array_equal(resumed, whole)
    assert_array_equal(again, whole)
    assert 0 == none < some < all_calls * 4 / 5
    assert len(list(tmp_path.rglob("*.checkpoint"))) == 1

    assert counted(checkpoint=tmp_path, seed=1)[1] > 0
    monkeypatch.setattr(spread, "FEATURES", 2 * spread.FEATURES)
    assert_array_equal(spread.estimates(checkpoint=tmp_path), spread.estimates())


@pytest.mark.parametrize("damage", ["truncate", "empty", "flip"])
def test_damaged_checkpoint_is_recomputed(tmp_path, damage):
    data = spread.datasets()[0]
    expected = dsirl.fit(spread.MODEL, data, checkpoint=tmp_path).params["w"]
    (file,) = tmp_path.rglob("*.checkpoint")
    original = file.read_bytes()
    index = original.index(np.float64(expected[0] / 6).tobytes()[3:]) + 3
    flipped = original[:index] + bytes([original[index] ^ 1]) + original[index + 1 :]
    file.write_bytes({"truncate": original[:50], "empty": b"", "flip": flipped}[damage])
    assert_array_equal(dsirl.fit(spread.MODEL, data, checkpoint=tmp_path).params["w"], expected)
    with count_device_calls() as calls:
        dsirl.fit(spread.MODEL, data, checkpoint=tmp_path)
    assert "_advance_slots" not in calls


def test_unusable_checkpoint_option_names_the_cause(tmp_path):
    data, file = spread.datasets()[0], tmp_path / "file"
    file.touch()
    with pytest.raises(ValueError, match="name a directory"):
        dsirl.fit(spread.MODEL, data, checkpoint=file)
    with pytest.raises(ValueError, match="Name the algorithm"):
        dsirl.fit(spread.MODEL, data, checkpoint=tmp_path, algorithm=dict)


def test_work_that_cannot_fit_is_refused_with_its_size():
    states = 10**6
    mdp, ones = dsirl.MDP(sparse.eye_array(states)), np.ones(states)

    def make_agent(discount):
        return agents.Rational(ones, discount)

    with pytest.raises(ValueError, match=r"32,000\.0 GB.*slices"):
        dsirl.solve_batch(mdp, make_agent, ones / 2)
    with pytest.raises(ValueError, match=r"GB.*solve_batch"):
        jax.vmap(lambda discount: dsirl.plan(mdp, make_agent(discount)))(ones / 2)
    with pytest.raises(ValueError, match=r"GB.*auto"):
        dsirl.MDP(sparse.eye_array(states), storage="dense")
    with pytest.raises(ValueError, match=r"GB.*fewer"):
        dsirl.simulate(mdp, make_agent(0.5), episodes=10**10)
