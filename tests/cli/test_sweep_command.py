import errno
import os
import re
import shutil
from pathlib import Path

import jobs
import numpy as np
import pandas as pd
import pytest
import tiny
import xarray as xr

import jaxinterp as ji
from jaxinterp.cli.sweep_output import cell_table
from jaxinterp.storage import store

OUT = Path("runs/sweep")


def stored():
    return xr.load_dataarray(OUT / "sweep.zarr", engine="zarr")


def test_a_sweep_gives_a_store_a_table_a_heat_map_and_its_top_cells(command, heads_config):
    status, said, err = command("sweep", heads_config(top=3))
    assert (status, err) == (0, "")
    expected = jobs.heads(tiny.load("llama"))
    np.testing.assert_allclose(stored(), expected, atol=1e-5)
    effect = expected.values - expected["baseline"].values
    table = pd.read_csv(OUT / "sweep.csv")
    assert table[["layer", "head"]].values.tolist() == [list(i) for i in np.ndindex(3, 4)]
    np.testing.assert_allclose(table["mean"], expected.values.mean(-1).ravel(), atol=1e-5)
    np.testing.assert_allclose(table["effect"], effect.mean(-1).ravel(), atol=1e-5)
    error = effect.std(-1, ddof=1).ravel() / np.sqrt(3)
    np.testing.assert_allclose(table["standard_error"], error, atol=1e-5)
    assert (OUT / "sweep.png").read_bytes().startswith(b"\x89PNG")
    printed = [4 * int(a) + int(b) for a, b in re.findall(r"(?m)^ +(\d) +(\d) ", said)]
    assert printed == np.argsort(-np.abs(effect.mean(-1)).ravel())[:3].tolist()


def test_the_bundled_offline_sweep_carries_the_source_sum_from_its_last_token(command):
    assert command("sweep", "embedded").status == 0
    result = stored()
    assert result["baseline"].min() > 0
    assert (result.sel(position=0) == result["baseline"]).all()
    assert result.isel(layer=-1, position=-1).mean() < 0


def test_ranges_named_positions_references_and_backgrounds_reach_the_sweep(command, heads_config):
    config = heads_config(
        over="'head'",
        metric="'log_prob'",
        edit="{kind = 'mean', site = 'z', layer = 1, head = {start = 1, stop = 3}, "
        "position = 'end', reference = 'r.jsonl'}",
        background="[{kind = 'scale', site = 'mlp_out', layer = 0, factor = 0.5}]",
    )
    Path("p.jsonl").write_text('{"prompt": [5, 6, 7], "answer": 30, "position_end": -1}\n')
    Path("r.jsonl").write_text('{"prompt": [8, 9, 10], "position_end": 2}\n')
    status, said, _ = command("sweep", config)
    assert status == 0 and said.startswith("llama: mean at z (layer=1), 2 cells")
    model, background = tiny.load("llama"), ji.scale(ji.at("mlp_out", layer=0), 0.5)
    expected = ji.sweep(
        model,
        [[5, 6, 7]],
        ji.mean(ji.at("z", layer=1, head=[1, 2], position=-1), reference=[[8, 9, 10]]),
        over="head",
        metric=ji.metrics.log_prob([30]),
        background=background,
    )
    assert stored()["head"].values.tolist() == [1, 2]
    np.testing.assert_allclose(stored(), expected, atol=1e-5)


def test_shards_fill_one_store_and_the_last_writes_the_table(command, heads_config):
    status, said, _ = command("sweep", heads_config(), "--shard", "1/2")
    assert status == 0 and "6 of 12 cells are left" in said
    assert stored().attrs["complete"] is False and not (OUT / "sweep.csv").exists()
    assert command("sweep", "c.toml", "--shard", "0/2").status == 0
    np.testing.assert_allclose(stored(), jobs.heads(tiny.load("llama")), atol=1e-5)
    assert len(pd.read_csv(OUT / "sweep.csv").dropna()) == 12


def test_attribution_marks_its_exact_cells_and_keeps_apart_from_a_sweep(
    command, refused, heads_config
):
    config = heads_config(method="'attribution'", exact=2, rule="'relevance'")
    status, said, _ = command("sweep", config)
    expected = jobs.heads(tiny.load("llama"), ji.attribute, exact=2, rule="relevance")
    assert status == 0 and f"error {expected.attrs['exact_error']:.0%}" in said
    np.testing.assert_allclose(stored(), expected, atol=1e-5)
    assert (
        pd.read_csv(OUT / "sweep.csv")["exact"].tolist() == expected.exact.values.ravel().tolist()
    )
    assert command("sweep", "c.toml").status == 0
    assert "holds other results" in refused("sweep", heads_config(method="'attribution'"))
    assert "cannot be sharded" in refused("sweep", "c.toml", "--shard", "0/2")
    assert "holds other files" in refused("sweep", heads_config())


def test_a_dry_run_reads_no_weight_and_writes_nothing(command, heads_config):
    folder = shutil.copytree(tiny.folder("llama"), "llama")
    Path(folder, "model.safetensors").write_bytes(b"not weights")
    flags = ["--model", folder, "--mesh", "data=8,model=2", "--dry-run"]
    status, said, _ = command("sweep", heads_config(), *flags)
    assert status == 0 and "12, each on 3 prompts" in said and "data=8,model=2" in said
    assert not Path("runs").exists()


def test_a_relative_model_folder_is_found_beside_the_config(command, heads_config, monkeypatch):
    shutil.copytree(tiny.folder("llama"), "llama")
    config = heads_config(model="'./llama'")
    monkeypatch.chdir("llama")
    assert command("sweep", config, "--dry-run").status == 0


MISTAKES = [
    ({"metrik": "'kl'"}, [], "Unknown key 'metrik'. Did you mean 'metric'"),
    ({"edit": "{kind = 'patch', site = 'mlp_pots'}"}, [], "Did you mean 'mlp_post'"),
    ({"edit": "{kind = 'patch', site = 'z', layer = 3}"}, [], "3"),
    ({"edit": "{kind = 'scale', site = 'z'}"}, [], "needs `factor`"),
    ({"background": "[{kind = 'zero', site = 'z', head = 7}]"}, ["--dry-run"], "7"),
    ({"over": "'neuron'"}, [], "neuron"),
    ({"top": "-1"}, [], "top is -1. Give 0 or more."),
    (
        {"edit": "{kind = 'zero', site = 'z', head = {stop = 2, step = 0}}"},
        [],
        "edit.head.step is 0. Give more than 0.",
    ),
    ({"metric": "'indirect_effect'"}, [], "p.jsonl, line 1: There is no column 'source_answer'"),
    ({"prompts": "'none.csv'"}, [], "There is no file"),
    ({"model": None}, [], "No model is named"),
    ({"metric": "'log_prob'"}, [], "other settings: metric"),
    ({"method": "'attribution'"}, [], "holds other results"),
    ({"rule": "'relevance'"}, [], 'needs method = "attribution"'),
    ({}, ["--model", tiny.folder("qwen2")], "other settings: weights"),
    ({}, ["--model", "./nowhere"], "was not found"),
    ({}, ["--dtype", "int8"], "dtype cannot be 'int8'"),
    ({}, ["--shard", "2/2"], "I from 0 to N-1"),
    ({}, ["--mesh", "2x2"], "like data=2,model=2"),
    ({}, ["--mesh", "data=64"], "takes 64 devices"),
    ({}, ["--memory", "lots"], "'lots' is not a size"),
    ({}, ["--out", "p.jsonl"], "it is a file"),
]


def test_each_mistake_is_one_message_and_leaves_earlier_results(command, refused, heads_config):
    assert command("sweep", heads_config()).status == 0
    for changes, flags, message in MISTAKES:
        assert message in refused("sweep", heads_config(**changes), *flags)
    assert "Did you mean 'gpt2-heads'" in refused("sweep", "gpt2-head")


@pytest.mark.parametrize(
    ("fault", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space left"), 2)]
)
def test_ctrl_c_and_a_full_disk_end_without_a_traceback(
    command, heads_config, monkeypatch, fault, status
):
    def fail(_):
        raise fault

    def write_and_fail(self, *tile):
        monkeypatch.setattr(os, "fsync", fail)
        write(self, *tile)

    write = store.Store.write
    monkeypatch.setattr(store.Store, "write", write_and_fail)
    ended = command("sweep", heads_config())
    assert ended.status == status and "Traceback" not in ended.err
    assert ("run the same sweep again" in ended.err) == (status == 2)
    assert stored().attrs["complete"] is False and not (OUT / "sweep.csv").exists()


def test_a_heat_map_that_fails_leaves_the_earlier_table(command, heads_config, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left")

    assert command("sweep", heads_config()).status == 0
    table = (OUT / "sweep.csv").read_bytes() + b"0,0,0,0,0,0\n"
    (OUT / "sweep.csv").write_bytes(table)
    monkeypatch.setattr("jaxinterp.cli.sweep_output.write_figure", fail)
    assert command("sweep", "c.toml").status == 2
    assert (OUT / "sweep.csv").read_bytes() == table


def test_a_nan_in_one_prompt_shows_in_its_cell():
    coords = {"head": [0, 1], "baseline": ("prompt", [1.0, 1.0])}
    table = cell_table(xr.DataArray([[2, np.nan], [2, 4]], coords, ("head", "prompt")))
    np.testing.assert_array_equal(table["effect"], [np.nan, 2])
    assert table["nan_prompts"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"over": "'heads'"}, ["'heads'", "Did you mean 'head'"]),
        ({"over": "'banana'"}, ["banana", "head"]),
        ({"over": "'expert'"}, ["expert", "head"]),
        ({"over": "'mask'"}, ["mask", "head"]),
        ({"edit": "{kind = 'patch', site = 'banana'}"}, ["banana", "resid_post"]),
    ],
)
def test_a_wrong_axis_or_site_is_refused_before_a_weight_is_read(
    refused, heads_config, monkeypatch, changes, words
):
    monkeypatch.setattr("jaxinterp.loading.tensors.Tensor.read", lambda *_: pytest.fail("read"))
    message = refused("sweep", heads_config(**changes))
    assert all(word in message for word in words), message


def test_a_graded_sweep_writes_its_replies_and_plans_its_run(command, refused, tmp_path):
    (tmp_path / "sums.csv").write_text("prompt,answer\n12+34=,46\n8+61=,69\n50+27=,77\n1+2=,3\n")
    (tmp_path / "graded.toml").write_text(
        "model = 'embedded'\nprompts = 'sums.csv'\nover = 'head'\nmetric = 'graded'\n"
        "graded = {max_tokens = 2}\nedit = {kind = 'zero', site = 'z', layer = 0}"
    )
    assert command("sweep", tmp_path / "graded.toml", "--dry-run").status == 0
    assert command("sweep", tmp_path / "graded.toml").status == 0
    replies, cells = (pd.read_csv(OUT / name) for name in ("replies.csv", "sweep.csv"))
    shares = (replies["statuses"] == "correct").groupby(replies["head"]).mean()
    assert shares.tolist() == cells["mean"].tolist() and "n_cut_off" in cells
    assert 0 < shares.mean() < 1

    assert command("sweep", tmp_path / "graded.toml").status == 0
    (OUT / "replies.csv").write_text("name,reply\nsurvey,yes\n")
    assert "did not write it" in refused("sweep", tmp_path / "graded.toml")
