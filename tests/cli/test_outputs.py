import io
import shutil
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxinterp as ji
from jaxinterp.checkpoints.training import TrainConfig, train
from jaxinterp.cli.checkpoints import _key
from jaxinterp.cli.sweep import SweepConfig
from jaxinterp.files import bundled, owned
from jaxinterp.files.config import read_config
from jaxinterp.report import write_report

WRITTEN = {
    "sweep embedded": ["sweep.csv", "sweep.png"],
    "eval embedded": ["prompts.csv", "prompts.jsonl", "groups.csv", "summary.json"],
    "checkpoints accuracy": ["series.csv", "series.png"],
    "checkpoints embedded": ["summary.json", "report.html"],
    "study embedded": ["summary.json", "report.html"],
    "train embedded": ["training.json"],
}
EVAL = "model = 'embedded'\nmax_tokens = 2\ntasks = '{}'\n"
SWEEP = "model = 'embedded'\nprompts = 'p.csv'\nover = 'layer'\nmetric = 'log_prob'\n"
SWEEP += "edit = {kind = 'patch', site = 'mlp_out'}\n"


def users_file(name):
    """A likely namesake: the same kind of file, with other content."""
    if name.endswith(".png"):
        Figure(figsize=(1, 1)).savefig(buffer := io.BytesIO())
        return buffer.getvalue()
    return {
        ".csv": b"prompt,group,answer,mean,step\r\n1+1=,a,2,0,0\r\n",
        ".jsonl": b'{"prompt": "1+1=", "answer": "2"}\n',
        ".json": b'{\n  "format_version": 1,\n  "model": "mine",\n  "config": {}\n}\n',
        ".html": b"<!doctype html>\n<title>My report</title>",
    }[Path(name).suffix]


@pytest.mark.parametrize(("words", "name"), [(w, n) for w in WRITTEN for n in WRITTEN[w]])
def test_a_users_file_is_refused_before_the_model_loads(refused, words, name):
    Path(name).write_bytes(users_file(name))
    message = refused(*words.split(), "--out", ".", "--model", "./absent")
    assert f"would replace {name}, and this command did not write it" in message


def test_eval_replaces_its_own_files_but_never_its_tasks(command, refused):
    Path("prompts.csv").write_text("prompt,answer\n12+34=,46\n")
    Path("e.toml").write_text(EVAL.format("prompts.csv"))
    assert "this run reads it" in refused("eval", "e.toml", "--out", ".")
    assert command("eval", "e.toml", "--out", "out").status == 0
    assert command("eval", "e.toml", "--out", "out").status == 0
    Path("again.toml").write_text(EVAL.format("out/prompts.csv"))
    assert "this run reads it" in refused("eval", "again.toml", "--out", "out")
    Path("out/summary.json").write_bytes(users_file("summary.json"))
    assert "did not write it" in refused("eval", "e.toml", "--out", "out")


def test_a_study_and_a_training_record_of_version_1_are_our_own(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "results-v1.zip", tmp_path)
    write_report(tmp_path / "study", "Arithmetic heuristics in embedded", "", [])
    assert all(output.is_ours(tmp_path / "study") for output in owned.REPORT)
    assert not any(output.is_ours(tmp_path / "study") for output in owned.EVAL)
    assert all(output.is_ours(bundled.folder("models") / "embedded") for output in owned.TRAIN)


def test_a_series_replaces_its_own_files(command):
    Path("t.csv").write_text("prompt,answer\n12+34=,46\n")
    Path("c.toml").write_text("model = 'embedded'\nsteps = [0]\n[eval]\ntasks = 't.csv'\n")
    assert [command("checkpoints", "c.toml").status for _ in range(2)] == [0, 0]


def test_a_sweep_with_mapped_columns_is_the_same_sweep(command, refused):
    rows = "\n12+34=,41+34=,46\n"
    Path("p.csv").write_text("prompt,source,answer" + rows)
    Path("c.toml").write_text(SWEEP)
    assert command("sweep", "c.toml").status == 0
    expected = pd.read_csv("runs/sweep/sweep.csv")

    Path("p.csv").write_text("clean,corrupted,label" + rows)
    message = refused("sweep", "c.toml")
    assert "Found: 'clean', 'corrupted', 'label'. Wanted: 'prompt', 'answer', 'source'" in message
    mapping = "columns = {prompt = 'clean', source = 'corrupted', answer = 'label'}"
    Path("c.toml").write_text(SWEEP + mapping)
    # The store would refuse other prompts, sources or answers.
    assert command("sweep", "c.toml").status == 0
    pd.testing.assert_frame_equal(pd.read_csv("runs/sweep/sweep.csv"), expected)


def test_a_series_that_maps_no_columns_has_the_key_that_its_store_holds(tmp_path):
    (tmp_path / "p.csv").touch()
    (tmp_path / "c.toml").write_text(SWEEP)
    key = _key(read_config(tmp_path / "c.toml", SweepConfig))
    assert " ".join(key) == (
        "model revision dtype prompts edit over metric method exact background bos"
    )
    assert " ".join(key["edit"]) == "kind site layer head neuron position factor reference"


@pytest.mark.parametrize("name", ["summary.json", "report.html", "figures/figure-5-addition.png"])
def test_a_study_called_from_python_keeps_a_users_file(tmp_path, name):
    manifest = '{"format": "jaxinterp.study", "format_version": 1}'
    (tmp_path / "manifest.json").write_text(manifest)
    (tmp_path / "figures").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(ji.InputError, match=r"did not write it|other settings"):
        ji.arithmetic.run_study(out=tmp_path, model="./absent")
    assert (tmp_path / name).read_text() == "mine"


def test_other_runs_called_from_python_keep_a_users_file(tmp_path):
    def dynamics(out):
        (out / "manifest.json").write_text('{"format": "jaxinterp.dynamics", "format_version": 1}')
        ji.arithmetic.run_dynamics(out=out)

    runs = {
        "report.html": dynamics,
        "series.json": lambda out: ji.checkpoints.run("embedded", lambda _: 1, store=out),
        "training.json": lambda out: train(TrainConfig(), out),
    }
    for name, run in runs.items():
        (out := tmp_path / Path(name).stem).mkdir()
        (out / name).write_bytes(users_file(name))
        with pytest.raises(ji.InputError, match="did not write it"):
            run(out)
        assert (out / name).read_bytes() == users_file(name)
