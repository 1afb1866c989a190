"""Whatever stops a stored sweep, the resumed result is an unbroken run's."""

import errno
import os
import signal

import jobs
import numpy as np
import pytest
import tiny
import xarray as xr

import jaxinterp as ji
from jaxinterp.storage import store


@pytest.fixture(scope="module")
def model():
    return tiny.load("llama")


@pytest.fixture(scope="module")
def unbroken(model):
    return jobs.heads(model)


@pytest.fixture
def written(monkeypatch):
    """How many entries sweeps hand to their stores, tile by tile."""
    sizes, write = [], store.Store.write

    def counting(self, cells, prompts, values):
        sizes.append(np.size(values))
        write(self, cells, prompts, values)

    monkeypatch.setattr(store.Store, "write", counting)
    return sizes


def opened(path):
    return xr.load_dataarray(path, engine="zarr")


def assert_resumes(path, model, unbroken, **options):
    for result in (jobs.heads(model, store=path, **options), opened(path)):
        np.testing.assert_allclose(result, unbroken, atol=1e-5)
        np.testing.assert_allclose(result.baseline, unbroken.baseline, atol=1e-5)
    assert opened(path).attrs["complete"] is True


@pytest.mark.slow
def test_a_sweep_is_killed_again_and_again(tmp_path, model, unbroken, written):
    def kill(*point):
        assert jobs.wait(jobs.start(jobs.until_killed, tmp_path, *point)) == [-signal.SIGKILL]

    kill(2, "result/*", 1)  # while the store is being made
    assert not (tmp_path / ".zgroup").exists()
    done = [0]
    # With a tile in flight, then between a chunk's values and its flags.
    for point in ((2, "*.tiles", 3), (2, "done/*", 2)):
        kill(*point)
        partial = opened(tmp_path)
        assert partial.attrs["complete"] is False
        flags = partial.done.values
        np.testing.assert_allclose(partial.values[flags], unbroken.values[flags], atol=1e-5)
        done.append(flags.sum())
    assert done[0] < done[1] < done[2] < unbroken.size
    assert_resumes(tmp_path, model, unbroken)  # under another chunk size
    assert 0 < sum(written) < unbroken.size


def test_a_finished_sweep_writes_nothing_and_a_damaged_one_runs_again(
    tmp_path, model, unbroken, written
):
    first = jobs.heads(model, store=tmp_path)
    written.clear()
    xr.testing.assert_identical(jobs.heads(model, store=tmp_path), first)
    assert sum(written) == 0
    chunk = tmp_path / "result" / "0.0.0"
    chunk.write_bytes(chunk.read_bytes()[:-4] + bytes(4))
    with pytest.warns(UserWarning, match="damaged"):
        assert_resumes(tmp_path, model, unbroken)
    assert sum(written) == unbroken.size


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_ctrl_c_or_a_full_disk(tmp_path, model, unbroken, monkeypatch, written, fault):
    def fsync(_):
        if len(written) == 3:
            if isinstance(fault, KeyboardInterrupt):  # it comes once, but a disk stays full
                written.append(0)
            raise fault

    with monkeypatch.context() as patched:
        patched.setattr(store, "FLUSH_SECONDS", 0)
        patched.setattr(store, "TIME_SHARE", np.inf)
        patched.setattr(os, "fsync", fsync)
        with pytest.raises(type(fault)):
            jobs.heads(model, store=tmp_path, chunk=2)
    assert opened(tmp_path).attrs["complete"] is False
    kept = sum(written if isinstance(fault, KeyboardInterrupt) else written[:2])
    written.clear()
    assert_resumes(tmp_path, model, unbroken, chunk=2)
    assert 0 < kept < unbroken.size
    assert sum(written) == unbroken.size - kept


def test_two_shards_at_once_fill_one_store(tmp_path, model, unbroken, written):
    assert jobs.wait(*(jobs.start(jobs.shard, tmp_path, i) for i in range(2))) == [0, 0]
    assert opened(tmp_path).attrs["complete"] is True
    assert_resumes(tmp_path, model, unbroken)
    assert sum(written) == 0


def test_shards_share_out_the_cells_whatever_their_chunk_and_order(
    tmp_path, model, unbroken, written
):
    for index, chunk in ((2, 2), (0, None), (1, 2)):
        result = jobs.heads(model, store=tmp_path, shard=(index, 3), chunk=chunk)
        assert opened(tmp_path).attrs["complete"] is (index == 1)
        assert result.isnull().any() == (index != 1)
    assert sum(written) == unbroken.size
    np.testing.assert_allclose(result, unbroken, atol=1e-5)


def test_each_changed_setting_is_named(tmp_path, model):
    def scaled(by):
        return ji.metrics.next_token(lambda logits: logits[{"vocab": 3}] * by)

    settings = {
        "model": model,
        "prompts": jobs.BASE,
        "edit": ji.patch(ji.at("z"), source=jobs.SOURCE),
        "over": ("layer", "head"),
        "metric": scaled(2),
    }
    ji.sweep(**settings, store=tmp_path)
    ji.sweep(**settings | {"metric": scaled(2)}, store=tmp_path)
    changes = [
        ("weights", {"model": model.randomized()}),
        ("dtype", {"model": ji.load(tiny.folder("llama"), dtype="bfloat16")}),
        ("tokens", {"prompts": jobs.SOURCE}),
        ("edit", {"edit": ji.patch(ji.at("z"), source=jobs.SOURCE[::-1])}),
        ("edit", {"edit": ji.patch(ji.at("z", position=-1), source=jobs.SOURCE)}),
        ("edit", {"edit": ji.patch(ji.at("q"), source=jobs.SOURCE)}),
        ("background", {"background": ji.zero(ji.at("mlp_out", layer=0))}),
        ("over", {"over": ("head", "layer")}),
        ("metric", {"metric": scaled(3)}),
    ]
    for name, change in changes:
        with pytest.raises(ji.InputError, match=rf"other settings: .*\b{name} \("):
            ji.sweep(**settings | change, store=tmp_path)
