"""Study and dynamics folders that the first release wrote are set aside, and run afresh."""

import contextlib
import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fixtures import released
from matplotlib.figure import Figure

import jaxinterp as ji
from jaxinterp import cli
from jaxinterp.arithmetic import dynamics_report, run_dynamics, run_study, study
from jaxinterp.arithmetic.stages import DynamicsFolder, StudyFolder
from jaxinterp.storage.folders import hold

MODEL = str(released.DIGITS / "step300")
NEW = {"edition": 2}
MOVED = "now in .*edition-1, unchanged"


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "_sections", lambda *_: [])
    monkeypatch.setattr(dynamics_report, "write", lambda *_: None)
    with zipfile.ZipFile(released.HERE / "results-v1.zip") as archive:
        wanted = [name for name in archive.namelist() if name.startswith(("study", "dynamics"))]
        archive.extractall(tmp_path, wanted)
    with contextlib.chdir(tmp_path):
        yield


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def run(name, **overrides):
    if name == "study":
        return run_study("study.toml", model=MODEL, out=name, overrides=overrides, progress=False)
    return run_dynamics("dynamics.toml", out=name, overrides=overrides, progress=False)


@pytest.mark.parametrize("name", ["study", "dynamics"])
def test_its_results_move_whole_and_the_users_files_stay(name):
    picture = io.BytesIO()
    Figure(figsize=(1, 1)).savefig(picture)
    Path(name, "figures/figure-3.png").write_bytes(picture.getvalue())
    before = contents(name)
    users = ["notes.txt", "figures/mine.png", "arrays/addition/mine.zarr/0", "checkpoints/mine/0"]
    for path in (Path(name, user) for user in users):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    # Too few problems are solved for these settings, so the new run ends at its first stage.
    brief = {"prompts.discovery": 900, "prompts.evaluation": 900}
    with pytest.warns(UserWarning, match=MOVED):
        summary = run(name, **brief)
    assert contents(f"{name}/edition-1") == before
    assert all(Path(name, user).read_text() == "mine" for user in users)
    assert json.loads(Path(name, "summary.json").read_text()) == summary
    assert summary["settings"]["prompts"]["discovery"] == 900
    run(name, **brief)  # resumes, and moves nothing more
    assert contents(f"{name}/edition-1") == before


@pytest.mark.parametrize("name", ["study", "dynamics"])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"edition": 1}, "Delete the key"),
        ({"heuristics.threshold": 7}, "heuristics.threshold"),
        ({"neurons.first_late": 50}, "has layers 0 to"),
        ({"prompts.template": "{op1}{operator}{op2}\u2603="}, "prompts.template"),
    ],
)
def test_a_refused_run_moves_nothing(name, overrides, message):
    before = contents(name)
    with pytest.raises(ji.InputError, match=message):
        run(name, **overrides)
    assert contents(name) == before


def test_a_dry_run_moves_nothing():
    before = contents(".")
    for command in (["study", "study.toml", "--model", MODEL], ["checkpoints", "dynamics.toml"]):
        cli.app([*command, "--out", Path(command[1]).stem, "--dry-run"], standalone_mode=False)
    assert contents(".") == before


@pytest.mark.parametrize("count", [0, 1, 7, 14])
def test_a_move_that_was_killed_is_finished(count, monkeypatch):
    before, rename, left = contents("study"), Path.rename, iter(range(count))

    def dying(path, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return rename(path, target)

    def die(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", dying)
        patch.setattr(StudyFolder.__base__, "write_manifest", die)  # after the last rename
        StudyFolder(Path("study"), NEW, None).claim()
    with pytest.warns(UserWarning, match=MOVED), StudyFolder(Path("study"), NEW, None):
        assert contents("study/edition-1") == before


def test_two_shards_move_it_once():
    before = contents("dynamics")
    shards = [DynamicsFolder(Path("dynamics"), NEW, (i, 2)) for i in range(2)]
    with pytest.warns(UserWarning, match=MOVED) as told, ThreadPoolExecutor(2) as pool:
        list(pool.map(DynamicsFolder.claim, shards))
    for shard in shards:
        shard.release()
    assert len(told) == 1 and contents("dynamics/edition-1") == before


def test_it_is_not_moved_under_a_running_job():
    running = hold(Path("dynamics/.job-0of2-0"))
    with pytest.raises(ji.InputError, match="An earlier release is using"):
        DynamicsFolder(Path("dynamics"), NEW, (1, 2)).claim()
    running.release()
    assert not Path("dynamics/edition-1").exists()


@pytest.mark.parametrize("name", ["edition-1", "edition-1/summary.json"])
def test_nothing_of_the_users_is_moved_into_or_replaced(name):
    Path("study", name).parent.mkdir(exist_ok=True)
    Path("study", name).write_text("mine")
    before = contents("study")
    with pytest.raises(ji.InputError, match="holds other files"):
        StudyFolder(Path("study"), NEW, None).claim()
    assert contents("study") == before
