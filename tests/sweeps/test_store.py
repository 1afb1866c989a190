"""The store and its hashes, without a model. Killed sweeps are in test_resume.py."""

import dataclasses
import errno
import functools
import itertools
import json
import os
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxinterp as ji
from jaxinterp.nn.attention import AttentionSettings
from jaxinterp.nn.network import Network
from jaxinterp.nn.spec import Spec
from jaxinterp.storage import layout, store
from jaxinterp.storage.identity import digest, weights_digest
from jaxinterp.storage.store import Store

MANIFEST = {"weights": "abc", "metric": "logit_diff", "over": ("layer", "k"), "dtype": "float32"}
TEMPLATE = xr.DataArray(
    np.full((3, 2, 5), np.nan, np.float32),
    dims=("layer", "k", "prompt"),
    coords={"layer": [0, 4, 7], "k": ["small", "größer"], "prompt": np.arange(5)},
)
VALUES = np.arange(30, dtype=np.float32).reshape(6, 5) / 4
VALUES[1, 2] = np.nan
BASELINE = np.linspace(-1, 1, 5, dtype=np.float32)
ALL = slice(None)


@pytest.fixture
def small_steps(monkeypatch):
    """Several chunks, one of them padded, and a flush and a fold after every tile."""
    monkeypatch.setattr(layout, "CHUNK_ENTRIES", 20)
    monkeypatch.setattr(store, "FLUSH_SECONDS", 0)
    monkeypatch.setattr(store, "FOLD_SECONDS", 0)
    monkeypatch.setattr(store, "TIME_SHARE", np.inf)


def fill(path, shard=(0, 1)):
    """Store what is missing, as a sweep does, and say how many cells that took."""
    with Store(path, MANIFEST, TEMPLATE, shard=shard) as out:
        todo = np.flatnonzero(~out.read().done.all(axis=1))
        out.write_baseline(ALL, BASELINE, BASELINE**2)
        for cell in todo[todo % shard[1] == shard[0]]:
            out.write([cell], ALL, VALUES[[cell]])
        out.finish({"metric": "logit_diff", "noise": np.float32(0.5)})
    return len(todo)


def opened(path):
    return xr.load_dataarray(path, engine="zarr")


def assert_whole(path):
    result = opened(path)
    np.testing.assert_array_equal(result, VALUES.reshape(3, 2, 5))
    np.testing.assert_array_equal(result.baseline, BASELINE)
    assert result.k.values.tolist() == ["small", "größer"]
    assert result.layer.values.tolist() == [0, 4, 7]
    assert result.done.dtype == bool and result.done.all()
    assert result.attrs["complete"] is True and result.attrs["noise"] == 0.5


def snapshot(path):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in path.rglob("*") if p.is_file()}


@pytest.mark.filterwarnings("error")
def test_plain_xarray_opens_a_store(tmp_path):
    fill(tmp_path)
    assert_whole(tmp_path)
    for consolidated in (None, False):
        dataset = xr.open_zarr(tmp_path, consolidated=consolidated)
        assert list(dataset.data_vars) == ["result"]
        assert dataset.attrs["format_version"] == 1
        assert json.loads(dataset.attrs["manifest"])["weights"] == "abc"
        assert json.loads(dataset.attrs["versions"])[0]["jax"] == jax.__version__
    assert fill(tmp_path) == 0


def test_a_fold_reads_only_the_chunks_that_gain_entries(tmp_path, small_steps, monkeypatch):
    template = xr.DataArray(np.full((40, 3, 30), np.nan), dims=("layer", "k", "prompt"))
    values, reads = np.arange(3600.0).reshape(120, 30), []
    with Store(tmp_path, MANIFEST, template) as out:  # 240 chunks, two to a cell
        real = layout.read_sealed
        monkeypatch.setattr(layout, "read_sealed", lambda path: reads.append(path) or real(path))
        out.write([4, 119], slice(15, 25), values[[4, 119], 15:25])
        out.write([4], slice(0, 15), values[[4], :15])
    read = [path.name for path in reads if path.parent.name == "result"]
    assert read == ["1.1.0", "1.1.1", "39.2.0", "39.2.1", "1.1.0"]
    wanted = np.full_like(values, np.nan)
    wanted[4, :25], wanted[119, 15:25] = values[4, :25], values[119, 15:25]
    np.testing.assert_array_equal(opened(tmp_path).values.reshape(120, 30), wanted)


def test_a_chunk_damaged_during_a_sweep_is_noticed_by_the_next_fold(tmp_path, small_steps):
    with Store(tmp_path, MANIFEST, TEMPLATE) as out:
        out.write([0], ALL, VALUES[:1])
        (tmp_path / "result/0.0.0").unlink()
        with pytest.warns(UserWarning, match="1 damaged"):
            out.write([1], ALL, VALUES[1:2])
    assert fill(tmp_path) == 5
    assert_whole(tmp_path)


@pytest.mark.parametrize("shape", [{"head": 3}, {}])
def test_a_result_may_end_in_another_axis_and_have_no_baseline(tmp_path, small_steps, shape):
    values = np.arange(6.0).reshape(3, 2)[: shape.get("head", 1)]
    template = xr.DataArray(
        np.full((*shape.values(), 2), np.nan),
        dims=(*shape, "statistic"),
        coords={"statistic": ["mean", "standard_error"]},
    )
    for column in range(2):
        with Store(tmp_path, MANIFEST, template) as out:
            out.write(np.arange(len(values)), slice(column, column + 1), values[:, [column]])
            out.finish({})
        assert opened(tmp_path).attrs["complete"] is (column == 1)
    found = opened(tmp_path).sel(statistic="standard_error")
    np.testing.assert_array_equal(found.values.ravel(), values[:, 1])


def test_ctrl_c_keeps_buffered_tiles_and_the_result_reads_as_partial(tmp_path):
    with pytest.raises(KeyboardInterrupt), Store(tmp_path, MANIFEST, TEMPLATE) as out:
        out.write([5], slice(0, 2), VALUES[[5], :2])
        out.write([1, 3], slice(2, 8), VALUES[[1, 3], 2:])
        raise KeyboardInterrupt
    done = np.zeros((6, 5), bool)
    done[5, :2] = done[[1, 3], 2:] = True
    with Store(tmp_path, MANIFEST, TEMPLATE) as out:
        np.testing.assert_array_equal(out.finish({"complete": True}).done, done)
    result = opened(tmp_path)
    assert result.attrs["complete"] is False
    np.testing.assert_array_equal(result.done.values.reshape(6, 5), done)
    np.testing.assert_array_equal(result.values.reshape(6, 5), np.where(done, VALUES, np.nan))


def test_the_first_baseline_wins(tmp_path):
    with Store(tmp_path, MANIFEST, TEMPLATE) as out:
        out.write_baseline(slice(0, 2), np.ones(2), np.ones(2))
        out.write_baseline(slice(1, 3), np.zeros(2), np.zeros(2))
        progress = out.read()
    np.testing.assert_array_equal(progress.baseline, [1, 1, 0, np.nan, np.nan])
    assert progress.baseline_done.tolist() == [True, True, True, False, False]


def test_a_noise_that_was_unknown_is_filled_in_once(tmp_path):
    for baseline, noise in ((1, [np.nan, 2, np.nan]), (5, [3, 4, np.nan]), (6, [7, 8, np.nan])):
        with Store(tmp_path, MANIFEST, TEMPLATE) as out:
            out.write_baseline(slice(0, 3), np.full(3, baseline), np.array(noise))
    result = opened(tmp_path)
    np.testing.assert_array_equal(result.baseline[:3], [1, 1, 1])
    np.testing.assert_array_equal(result.baseline_noise[:3], [3, 2, np.nan])


@pytest.mark.parametrize(
    ("manifest", "template", "named"),
    [
        ({**MANIFEST, "metric": "kl"}, TEMPLATE, r"metric \(logit_diff there, kl here\)"),
        (MANIFEST, TEMPLATE[:2], "layer=3.* there.*layer=2"),
        (MANIFEST, TEMPLATE.assign_coords(layer=[0, 4, 8]), "coordinates"),
        (MANIFEST, TEMPLATE.rename(k="../k"), "axis named"),
    ],
)
def test_other_settings_are_refused_and_change_nothing(tmp_path, manifest, template, named):
    fill(tmp_path, (0, 2))
    before = snapshot(tmp_path)
    with pytest.raises(ji.InputError, match=named):
        Store(tmp_path, manifest, template)
    assert snapshot(tmp_path) == before


def test_other_folders_and_newer_formats_are_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ji.InputError, match="not a sweep's store"):
        fill(tmp_path)
    with pytest.raises(ji.InputError, match="is a file"):
        fill(tmp_path / "notes.txt")
    with pytest.raises(ji.InputError, match="cannot be made"):
        fill(tmp_path / "notes.txt" / "store")
    assert os.listdir(tmp_path) == ["notes.txt"]
    fill(tmp_path / "store")
    attrs = tmp_path / "store" / ".zattrs"
    attrs.write_text(json.dumps({"format": store.FORMAT, "format_version": 2}))
    with pytest.raises(ji.InputError, match="format version 2"):
        fill(tmp_path / "store")


def test_another_library_version_is_recorded(tmp_path, monkeypatch):
    fill(tmp_path, (0, 2))
    monkeypatch.setattr(store, "_versions", lambda: {"jax": "99"})
    fill(tmp_path)
    versions = json.loads(opened(tmp_path).attrs["versions"])
    assert [entry["jax"] for entry in versions] == [jax.__version__, "99"]


DAMAGE = {
    "flipped": lambda p: p.write_bytes(p.read_bytes()[:-1] + bytes([p.read_bytes()[-1] ^ 1])),
    "zeroed": lambda p: p.write_bytes(bytes(p.stat().st_size)),
    "truncated": lambda p: p.write_bytes(p.read_bytes()[:6]),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("file", "cells"), [("result/1.0.0", 2), ("done/0.0.0", 4), ("baseline/0", 0)]
)
def test_only_a_damaged_chunk_is_done_again(tmp_path, small_steps, damage, file, cells):
    fill(tmp_path)
    DAMAGE[damage](tmp_path / file)
    with pytest.warns(UserWarning, match="1 damaged"):
        Store(tmp_path, MANIFEST, TEMPLATE)
    assert opened(tmp_path).attrs["complete"] is False
    assert fill(tmp_path) == cells
    assert_whole(tmp_path)


@pytest.mark.parametrize("file", [".zattrs", ".zmetadata", "result/.zarray", "k/0"])
def test_damaged_metadata_is_mended(tmp_path, file):
    fill(tmp_path)
    DAMAGE["truncated"](tmp_path / file)
    assert fill(tmp_path) == 0
    assert_whole(tmp_path)


def test_a_damaged_journal_file_is_done_again(tmp_path):
    Store(tmp_path, MANIFEST, TEMPLATE).write([0], ALL, VALUES[:1])
    DAMAGE["flipped"](next(tmp_path.rglob("*.tiles")))
    with pytest.warns(UserWarning, match="1 damaged"):
        assert fill(tmp_path) == 6
    assert_whole(tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("error", "ignore:.*damaged")
@pytest.mark.parametrize("start", ["new", "damaged"])
def test_the_disk_may_fill_before_any_one_write(tmp_path, small_steps, monkeypatch, start):
    """No file changes after the failure, so these are also all the states that a kill leaves."""
    allowed = np.inf

    def fsync(_):
        nonlocal allowed
        allowed -= 1
        if allowed < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    for writes in itertools.count():
        path = tmp_path / str(writes)
        if start == "damaged":
            fill(path)
            DAMAGE["deleted"](path / "result/0.0.0")
        allowed = writes
        try:
            fill(path)
            break
        except OSError as error:
            assert f"store {path}: No space left" in str(error)
        allowed = np.inf
        if start == "new" and (path / ".zgroup").exists():
            result = opened(path)
            done = result.done.values.reshape(6, 5)
            np.testing.assert_array_equal(result.values.reshape(6, 5)[done], VALUES[done])
            assert done.all() or not result.attrs["complete"]
        fill(path)
        assert_whole(path)
    assert writes > 15


def test_writers_that_start_at_once_lose_nothing(tmp_path, small_steps):
    for attempt in range(4):
        path = tmp_path / str(attempt)
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(fill, [path] * 6, [(i, 6) for i in range(6)]))
        assert_whole(path)


USER_CODE = """
import dataclasses, functools, jax, numpy as np, jax.numpy as jnp, jaxinterp as ji
THRESHOLD = 0.5
VECTOR = ji.named(np.arange(3.0), "embed")
@dataclasses.dataclass
class Shift:
    by: float
    def __call__(self, x):
        return x + self.by * 11
@jax.jit
def helper(x, power=2):
    return jax.nn.relu(x) ** power if x.ndim in {1, "a", "b"} else helper(x[0])
def make(gain):
    inner = jax.vmap(lambda x: x - 12)
    def metric(x, *, floor=13):
        return [jnp.sum(helper(inner(y))) * gain > THRESHOLD for y in (x, VECTOR, floor)]
    return metric
value = (functools.partial(make(14), floor=15), Shift(16), {"x", "y", "z"}, jax.random.key(17))
"""


def user_digest(code):
    scope = {"__name__": "__main__"}
    exec(code, scope)
    return digest(scope["value"])


def test_a_digest_is_the_same_in_another_process_and_on_other_lines():
    script = f"\n\n{USER_CODE}\nfrom jaxinterp.storage.identity import digest\nprint(digest(value))"
    env = {**os.environ, "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert printed.strip() == user_digest(USER_CODE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "99") for number in range(11, 18)),
        *[("0.5", "0.6"), ("arange(3.0)", "ones(3)"), ('"embed"', '"neuron"')],
        *[("power=2", "power=3"), ("relu", "gelu"), ("jnp.sum", "jnp.max"), (" > ", " < ")],
    ],
)
def test_any_change_to_a_function_changes_its_digest(old, new):
    assert user_digest(USER_CODE.replace(old, new)) != user_digest(USER_CODE)


def test_a_digest_follows_a_users_module_and_ignores_use():
    settings = types.ModuleType("settings")
    settings.level, settings.unused = 1, 1

    @jax.jit
    @functools.wraps(jnp.sum)
    def metric(x):
        return x * settings.level

    before = digest(metric)
    metric(1.0)
    settings.unused = 2
    assert digest(metric) == before
    settings.level = 2
    assert digest(metric) != before


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_weights_digest_sees_values_signs_and_places(dtype):
    spec = Spec("llama", 6, 8, 4, 1, 1, 4, 4, (AttentionSettings(0.5),))
    weights = np.arange(1.0, 25).reshape(6, 4)

    def of(embed, spec=spec):
        return weights_digest(Network({"embed": jnp.asarray(embed, dtype)}, (), spec))

    variants = [weights, -weights, weights[::-1], weights[:, ::-1]]
    variants += [weights + one.reshape(6, 4) for one in np.eye(24)]
    digests = [*map(of, variants), of(weights, dataclasses.replace(spec, norm_eps=1e-6))]
    assert len(set(digests)) == len(digests)
    assert of(weights.copy()) == digests[0]
