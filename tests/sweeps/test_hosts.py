"""Two real processes on loopback. Cluster detection is never run: it asks other machines."""

import pickle
import socket

import jax
import jobs
import numpy as np
import pytest
import tiny
import xarray as xr

import jaxinterp as ji
from jaxinterp.cli import hosts
from jaxinterp.cli.hosts import join
from jaxinterp.compile_cache import uses_own_cache
from jaxinterp.storage.store import Store

ALONE = {"distributed": False, "coordinator": None, "processes": None, "process_id": None}
EXPLICIT = ALONE | {"coordinator": "127.0.0.1:29500", "processes": 2, "process_id": 0}


@pytest.mark.slow
def test_two_hosts_give_the_same_results_and_resume_one_store(tmp_path, monkeypatch):
    jobs.half_done(tmp_path / "store")
    write = Store.write
    monkeypatch.setattr(Store, "write", lambda *tile: write(*tile[:-1], tile[-1] + 1))
    jobs.half_done(tmp_path / "stale")  # which both hosts must refuse
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    started = [jobs.start(jobs.on_host, tmp_path, port, i, devices=2) for i in range(2)]
    assert jobs.wait(*started) == [0, 0]
    for host in range(2):
        found = pickle.loads((tmp_path / str(host)).read_bytes())
        assert found["gpu"] == str(host)  # they share a node
        assert found["writes"] == (host == 0)
        for name, expected in jobs.on_one_device().items():
            for mesh in ("4x1", "1x4"):
                np.testing.assert_allclose(found[mesh][name], expected, atol=1e-5, err_msg=name)
        for name, expected in jobs.fetching_tools(tiny.load("llama")).items():
            np.testing.assert_allclose(found["fetched"][name], expected, atol=1e-4, err_msg=name)
        np.testing.assert_allclose(found["resumed"], found["1x4"]["heads"], atol=1e-5)
    stored = xr.load_dataarray(tmp_path / "store", engine="zarr")
    assert stored.attrs["complete"] is True
    np.testing.assert_array_equal(stored, found["resumed"])


@pytest.fixture
def calls(monkeypatch):
    """Stands in for JAX's initialize, so that nothing is contacted."""
    seen = []

    def initialize(*arguments, **options):
        seen.append(options)
        if not arguments:
            raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(hosts, "_share_gpus", lambda *_: None)
    return seen


def test_a_cluster_is_looked_for_only_on_request(calls):
    assert join(**ALONE) and not calls
    join(**EXPLICIT | {"distributed": True})
    assert calls[0]["cluster_detection_method"] == "deactivate"
    with pytest.raises(ji.InputError, match="found no TPU pod"):
        join(**ALONE | {"distributed": True})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"processes": None}, "Give --processes too"),
        ({"coordinator": None, "distributed": True}, "Give --coordinator too"),
        ({"coordinator": "127.0.0.1"}, "Cannot read --coordinator"),
        ({"coordinator": "127.0.0.1:70000"}, "Cannot read --coordinator"),
        ({"process_id": 2}, "Count them from 0"),
    ],
)
def test_bad_flags_are_refused_before_connecting(calls, change, named):
    with pytest.raises(ji.InputError, match=named):
        join(**EXPLICIT | change)
    assert not calls


@pytest.mark.parametrize(("folder", "changes"), [("jaxinterp/compiled", 1), ("shared", 0)])
def test_gpu_nodes_keep_compiled_code_only_in_a_folder_that_the_user_chose(
    calls, monkeypatch, tmp_path, folder, changes
):
    updates = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / folder))
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.config, "update", lambda *update: updates.append(update))
    join(**EXPLICIT)
    assert uses_own_cache() == bool(changes)
    assert updates == [("jax_enable_compilation_cache", False)] * changes
