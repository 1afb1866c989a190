import errno
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from jaxinterp.cli.checkpoints import SeriesConfig
from jaxinterp.cli.eval import EvalConfig
from jaxinterp.cli.sweep import SweepConfig
from jaxinterp.files import bundled
from jaxinterp.files.config import read_config, read_toml

OUT = Path("runs/eval")
TASKS = "prompt,answer,group\n12+34=,46,[red]\x1b[2J\n20+20=,41,[red]\x1b[2J\n-5+3=,-2,=1+1\n"


def write_config(extra=""):
    Path("t.csv").write_text(TASKS)
    Path("c.toml").write_text(f"model = 'embedded'\nmax_tokens = 2\ntasks = 't.csv'\n{extra}")
    return "c.toml"


def summary():
    return json.loads((OUT / "summary.json").read_text())["groups"]


def test_a_task_file_is_graded_and_its_text_stays_text(command):
    status, said, _ = command("eval", write_config())
    assert status == 0
    rows = [json.loads(line) for line in (OUT / "prompts.jsonl").read_text().splitlines()]
    assert [row["prompt"] for row in rows] == ["12+34=", "20+20=", "-5+3="]
    assert [(row["output"], row["status"]) for row in rows[:2]] == [
        ("46", "correct"),
        ("40", "wrong"),
    ]
    assert [group["accuracy"] for group in summary().values()] == [1 / 2, 0, 1 / 3]
    assert pd.read_csv(OUT / "prompts.csv")["prompt"][2] == "'-5+3="
    assert pd.read_csv(OUT / "groups.csv")["group"][1] == "'=1+1"
    assert r"[red]\x1b[2J" in said and "\x1b" not in said


@pytest.mark.parametrize(
    ("extra", "flags"),
    [("edits = [{kind = 'zero', site = 'attn_out'}]", []), ("", ["--revision", "step0"])],
)
def test_edits_and_revisions_reach_the_model(command, extra, flags):
    assert command("eval", write_config(extra), *flags).status == 0
    assert summary()["all"]["n_correct"] == 0


def test_each_mistake_is_one_message_and_leaves_earlier_results(command, refused):
    assert command("eval", write_config()).status == 0
    mistakes = {
        "[arithmetic]": "either tasks",
        "pick = 'middle'": "pick cannot be 'middle'",
        "template = 'Q:'": "needs the field {prompt}",
        "edits = [{kind = 'patch', site = 'z'}]": "no source prompts",
        "edits = [{kind = 'zero', site = 'z', head = 9}]": "9",
        "revision = 'step1001'": "Did you mean 'step1000'",
    }
    for extra, message in mistakes.items():
        assert message in refused("eval", write_config(extra), "--out", "other")
    write_config()
    Path("t.csv").write_text(TASKS + "1+1=,two,\n")
    assert "t.csv, line 5" in refused("eval", "c.toml")


@pytest.mark.parametrize(
    ("kind", "cls"), [("sweep", SweepConfig), ("eval", EvalConfig), ("checkpoints", SeriesConfig)]
)
def test_every_bundled_config_reads(kind, cls):
    paths = (bundled.folder("configs") / kind).glob("*.toml")
    configs = [read_config(path, cls) for path in paths if "dynamics" not in read_toml(path)]
    assert len(configs) >= 2 and all(config.model for config in configs)


def test_outputs_cut_off_at_max_tokens_are_reported(command):
    # An untrained model never ends its output.
    status, said, warned = command("eval", write_config("pick = 'last'"), "--revision", "step0")
    assert status == 0 and "cut off" in said and "3 of 3 outputs were cut off" in warned
    assert pd.read_csv(OUT / "prompts.csv")["cut_off"].all()
    assert (summary()["all"]["n_cut_off"], summary()["all"]["n_wrong"]) == (3, 0)


def test_only_the_same_run_replaces_earlier_results(command, refused):
    embedded = bundled.folder("models") / "embedded"
    shutil.copytree(embedded / "step6000", "model")
    run = ("eval", write_config(), "--model", "./model")
    assert command(*run).status == 0
    write_config("pick = 'first'")  # the default, written out
    assert command(*run).status == 0
    assert "model was './model' and is now 'embedded'" in refused("eval", "c.toml")
    write_config("tolerance = 0.5")
    assert "tolerance was 0.0 and is now 0.5" in refused(*run)
    write_config()
    Path("t.csv").write_text(TASKS.replace("41", "40"))
    assert "input_files was" in refused(*run)
    write_config()
    shutil.copy(embedded / "step0" / "model.safetensors", "model")
    assert "weights was" in refused(*run)


@pytest.mark.parametrize("failing", [3, 6, 11])
def test_a_failed_write_leaves_all_the_earlier_files(command, refused, monkeypatch, failing):
    assert command("eval", write_config()).status == 0
    for path in OUT.iterdir():
        path.write_bytes(path.read_bytes() + b"\n")  # so that a new file differs
    # Four files are written, four old ones leave, and the four new ones take their places.
    replace, calls = Path.replace, iter(range(100))

    def replace_or_fail(source, target):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    assert "No space left" in refused("eval", "c.toml")
    assert len(list(OUT.iterdir())) == 4


def test_a_task_files_own_headers_are_mapped(command, refused):
    Path("t.csv").write_text("question,label\n12+34=,46\n")
    config = "model = 'embedded'\nmax_tokens = 2\ntasks = 't.csv'\n"
    Path("e.toml").write_text(config)
    assert "Found: 'question', 'label'" in refused("eval", "e.toml")
    Path("e.toml").write_text(config + "columns = {prompt = 'question', answer = 'label'}")
    assert command("eval", "e.toml").status == 0
    row = json.loads(Path("runs/eval/prompts.jsonl").read_text())
    assert (row["prompt"], row["expected"], row["correct"]) == ("12+34=", "46", True)
