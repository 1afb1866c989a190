"""Folders that the first release wrote (see fixtures/make_released.py) open and resume."""

import contextlib
import dataclasses
import json
import os
import shutil
import zipfile

import numpy as np
import pytest
import tiny
import xarray as xr
from fixtures import released

import jaxinterp as ji
from jaxinterp import cli
from jaxinterp.checkpoints.store import SeriesFolder
from jaxinterp.files import bundled
from jaxinterp.storage.store import Store

# The files of the embedded model are younger here than where the fixtures were made.
pytestmark = pytest.mark.filterwarnings("ignore:.*were copied or touched")


@pytest.fixture(autouse=True)
def results(tmp_path):
    with zipfile.ZipFile(released.HERE / "results-v1.zip") as archive:
        archive.extractall(tmp_path)
    with contextlib.chdir(tmp_path):
        yield


@pytest.fixture
def written(monkeypatch):
    """The cells that are written to any store."""
    cells, write = set(), Store.write

    def watch(store, rows, *rest):
        cells.update(np.asarray(rows).tolist())
        write(store, rows, *rest)

    monkeypatch.setattr(Store, "write", watch)
    return cells


def opened(path):
    return xr.load_dataarray(path, engine="zarr")


def test_a_half_filled_sweep(written):
    before = opened("half")
    assert before["done"].all("prompt").sum() == 4  # four more cells are in the journal
    for index in range(2):
        half = released.neuron_sweep(ji.sweep, store="half", shard=(index, 4))
    assert not written and np.isfinite(half).all("prompt").sum() == 8
    result = released.neuron_sweep(ji.sweep, store="half")
    assert result.attrs["complete"]
    np.testing.assert_array_equal(result.values[before["done"]], before.values[before["done"]])
    np.testing.assert_allclose(result, released.neuron_sweep(ji.sweep), atol=1e-3)


def test_an_attribution(written):
    before = opened("estimate")
    np.testing.assert_array_equal(released.neuron_sweep(ji.attribute, store="estimate"), before)
    assert not written and np.isfinite(before).all()


def test_a_series():
    before = xr.load_dataset("series/result.zarr", engine="zarr")
    with pytest.warns(UserWarning, match="no record of their config"):
        result, computed = released.series("series", [0, 1000, 6000])
    assert computed == 1
    np.testing.assert_array_equal(result[:2], *before.data_vars.values())


def test_a_series_whose_config_alone_is_newer_is_computed_again(tmp_path):
    folder = tmp_path / "run" / "step0"
    shutil.copytree(bundled.folder("models") / "embedded" / "step0", folder)
    manifest = tmp_path / "series" / "series.json"
    manifest.write_text(
        json.dumps(json.loads(manifest.read_text()) | {"model": str(folder.parent)})
    )
    stored = os.path.getmtime("series/steps/step0.npz")
    os.utime(folder / "config.json", (stored + 60, stored + 60))
    assert released.series("series", [0], folder.parent)[1] == 1


def test_a_step_whose_adapter_was_passed_over_is_computed_again(tmp_path):
    folder = shutil.copytree(tiny.folder("llama"), tmp_path / "run" / "step0")

    def total():
        def up(model):
            return sum(np.abs(w).sum() for w in model.network.blocks[0].values())

        return ji.checkpoints.run(folder.parent, up, store="store", key="k").item()

    plain = total()
    shutil.copytree(tiny.REFERENCES / "adapters" / "patterns", folder, dirs_exist_ok=True)
    # What the first release stored for these files: the result of the weights alone.
    (checkpoint,) = ji.checkpoints.find(folder.parent)
    store = SeriesFolder(tmp_path / "store", {}, None)
    kept = store.read(checkpoint)
    contents = dataclasses.replace(kept.contents, description=None)
    store.write(
        checkpoint, dataclasses.replace(kept, contents=contents, version=checkpoint.version)
    )
    assert total() != plain


@pytest.mark.parametrize("name", ["sweep", "eval"])
def test_a_series_of_the_command_line(name, capsys):
    before = xr.load_dataset(f"{name}/result.zarr", engine="zarr")
    cli.app(["checkpoints", f"{name}.toml", "--out", name], standalone_mode=False)
    assert "Checkpoint" not in capsys.readouterr().err
    xr.testing.assert_equal(xr.load_dataset(f"{name}/result.zarr", engine="zarr"), before)
