"""Series that earlier releases wrote are upgraded once, when they are opened."""

import json
import os
import shutil
import warnings

import numpy as np
import pytest
import xarray as xr
from fixtures import released

from jaxinterp.files import bundled

STEPS = [0, 1000]


def unpacked(archive, tmp_path):
    """Give a released series, and a copy of its checkpoints that the series is pointed at."""
    shutil.unpack_archive(released.HERE / archive, tmp_path)
    store, run = tmp_path / "series", tmp_path / "run"
    for step in STEPS:
        source = bundled.folder("models") / "embedded" / f"step{step}"
        shutil.copytree(source, run / source.name, copy_function=shutil.copyfile)
    manifest = store / "series.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"model": str(run)}))
    for file in (store / "steps").iterdir():
        os.utime(file, (1000, 1000))
    return store, run


@pytest.mark.parametrize(("archive", "warned"), [("results-v1.zip", 1), ("results-d5211ed.zip", 0)])
def test_a_released_series_is_kept_and_then_knows_its_configs(archive, warned, tmp_path):
    store, run = unpacked(archive, tmp_path)
    (before,) = xr.load_dataset(store / "result.zarr", engine="zarr").data_vars.values()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            result, computed = released.series(store, STEPS, run)
            assert computed == 0
            np.testing.assert_array_equal(result, before)
    assert sum("no record of their config" in str(each.message) for each in caught) == warned

    config = run / "step0" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))
    assert released.series(store, STEPS, run)[1] == 1


@pytest.mark.filterwarnings("ignore:.*were copied or touched")
def test_a_first_release_step_is_computed_again_if_only_its_config_is_newer(tmp_path):
    store, run = unpacked("results-v1.zip", tmp_path)
    os.utime(run / "step0" / "model.safetensors", (500, 500))
    assert released.series(store, STEPS, run)[1] == 1


@pytest.mark.filterwarnings("ignore:.*were copied or touched", "ignore:Broken")
def test_a_first_release_step_outlasts_a_run_in_which_its_checkpoint_is_broken(tmp_path):
    store, run = unpacked("results-v1.zip", tmp_path)
    weights = run / "step0" / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:100])
    assert released.series(store, STEPS, run)[0]["broken"].values[0]
    weights.write_bytes(whole)
    result, computed = released.series(store, STEPS, run)
    assert computed == 0 and np.isfinite(result).all()
