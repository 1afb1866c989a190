"""A folder of the first release is finished by that release's method and settings."""

import contextlib
import json
import shutil
import zipfile
from pathlib import Path

import pytest
import xarray as xr
from fixtures import released

import jaxinterp as ji
from jaxinterp.arithmetic import run_study, study
from jaxinterp.arithmetic.study import study_settings

MODEL = str(released.DIGITS / "step300")


@pytest.fixture(autouse=True)
def results(tmp_path):
    with zipfile.ZipFile(released.HERE / "results-v1.zip") as archive:
        archive.extractall(tmp_path, [n for n in archive.namelist() if n.startswith("study")])
    with contextlib.chdir(tmp_path):
        yield


def keys(value, path=()):
    inner = value.items() if isinstance(value, dict) else ()
    return {path, *(key for name, item in inner for key in keys(item, (*path, name)))}


def test_its_missing_stages_come_out_as_the_release_computed_them(monkeypatch, capsys):
    monkeypatch.setattr(study, "_sections", lambda *_: [])
    stored = json.loads(Path("study/summary.json").read_text())
    manifest = json.loads(Path("study/manifest.json").read_text())
    before = Path(shutil.move("study/arrays/addition/units", "before"))
    # Probes are split by class since that release, so theirs is the one stage that would differ.
    shutil.copytree(before / "probes.zarr", "study/arrays/addition/units/probes.zarr")
    summary = run_study("study.toml", model=MODEL, out="study")
    assert "its recorded settings are used" in capsys.readouterr().err
    assert keys(stored) <= keys(summary) and summary["seconds"].keys() == stored["seconds"].keys()
    assert manifest.items() <= json.loads(Path("study/manifest.json").read_text()).items()
    for path in before.iterdir():
        again = Path("study/arrays/addition/units", path.name)
        old, new = (xr.load_dataset(one, engine="zarr") for one in (path, again))
        assert new.attrs["key"] == old.attrs["key"] and new.keys() == old.keys()
        xr.testing.assert_allclose(new, old, rtol=2e-3, atol=1e-4)


def test_it_outlasts_a_change_of_the_bundled_configs():
    settings = study_settings("pythia-6.9b", None, None, out="study")
    assert (settings.edition, settings.dtype, settings.neurons.first_late) == (1, "float32", None)
    assert (settings.prompts.sample, settings.prompts.bos) == (2000, False)
    assert study_settings("pythia-6.9b", None, None, out="new").neurons.first_late == 14


@pytest.mark.parametrize(
    ("line", "overrides", "message"),
    [
        ("seed = 1", {}, "seed was 0 and is now 1"),
        ("", {"heuristics.threshold": 0.7}, "threshold was 0.6 and is now 0.7"),
        ("", {"neurons.first_late": 0}, "first_late was None and is now 0"),
        ("edition = 2", {}, "edition was None and is now 2"),
    ],
)
def test_what_the_user_states_against_it_is_refused(line, overrides, message):
    Path("mine.toml").write_text(line + Path("study.toml").read_text())
    with pytest.raises(ji.InputError, match=message):
        run_study("mine.toml", model=MODEL, out="study", overrides=overrides)
