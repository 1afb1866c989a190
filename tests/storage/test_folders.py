"""Claims on folders, for each kind of result, and what killed jobs leave in them."""

import os
import signal

import jobs
import numpy as np
import pytest
import xarray as xr

import jaxinterp as ji
from jaxinterp.arithmetic.stages import DynamicsFolder, StudyFolder
from jaxinterp.checkpoints.store import SeriesFolder
from jaxinterp.files.output import write_atomic
from jaxinterp.plot.view import View
from jaxinterp.storage.store import Store

PARTIAL = f".{'0a' * 16}.partial"


def store(path, settings, shard):
    return Store(path, settings, xr.DataArray(np.zeros((2, 2)), dims=("k", "prompt")), shard=shard)


# Each kind of folder, and a place where it writes files.
KINDS = [
    (store, "_journal"),
    (SeriesFolder, "."),
    (SeriesFolder, "steps"),
    (StudyFolder, "arrays/addition/units"),
    (DynamicsFolder, "figures"),
]


@pytest.mark.parametrize(("kind", "place"), KINDS)
def test_unfinished_files_are_removed_only_when_no_other_job_runs(tmp_path, kind, place):
    with kind(tmp_path, {"seed": 0}, (0, 2)):
        partial, mine = tmp_path / place / PARTIAL, tmp_path / place / ".mine.partial"
        (partial / "inner").mkdir(parents=True)
        mine.touch()
        with kind(tmp_path, {"seed": 0}, (1, 2)):
            pass
        assert partial.exists()
    assert not partial.exists() and mine.exists() and not list(tmp_path.rglob(".job-*"))
    partial.touch()
    with kind(tmp_path, {"seed": 0}, None):
        assert not partial.exists()


@pytest.mark.parametrize("kind", [SeriesFolder, StudyFolder])
@pytest.mark.parametrize(
    ("first", "second"), [(None, None), (None, (0, 2)), ((0, 2), (0, 2)), ((0, 2), (1, 3))]
)
def test_jobs_that_would_do_the_same_work_do_not_run_at_once(tmp_path, kind, first, second):
    with kind(tmp_path, {}, first), pytest.raises(ji.InputError, match="Another run is using"):
        kind(tmp_path, {}, second).claim()
    with kind(tmp_path, {}, second):
        assert len(list(tmp_path.glob(".job-*"))) == 1


def test_settings_may_change_until_there_is_a_result_or_another_job(tmp_path):
    with StudyFolder(tmp_path, {"seed": 0}, (0, 2)), pytest.raises(ji.InputError, match="seed was"):
        StudyFolder(tmp_path, {"seed": 1}, (1, 2)).claim()
    with StudyFolder(tmp_path, {"seed": 1, "later": 5}, None):
        (tmp_path / "summary.json").touch()
    with pytest.raises(ji.InputError, match="later was 5 and is now None"):
        StudyFolder(tmp_path, {"seed": 1}, None).claim()


@pytest.mark.slow
def test_a_killed_job_frees_its_folder_and_its_files_are_removed(tmp_path):
    assert jobs.wait(jobs.start(jobs.killed_while_writing, tmp_path)) == [-signal.SIGKILL]
    assert len(list(tmp_path.glob("steps/.*.partial"))) == 1
    with SeriesFolder(tmp_path, {}, None):
        assert not list(tmp_path.glob("steps/*"))
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == {"series.json", "steps"}


def test_a_view_replaces_only_a_view(tmp_path):
    path = tmp_path / "index.html"
    for title in ("first", "second"):
        View("frame.html", title).save(path)
    assert "second" in path.read_text()
    path.write_text(mine := "<!doctype html><body>My page")
    with pytest.raises(ji.InputError, match=r"View\.save did not write"):
        View("frame.html", None).save(path)
    assert path.read_text() == mine


def test_any_write_removes_unfinished_files_that_are_days_old(tmp_path):
    old, new = tmp_path / PARTIAL, tmp_path / PARTIAL.replace("0", "1")
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    write_atomic(tmp_path / "table.csv", "a\n")
    assert not old.exists() and new.exists()
