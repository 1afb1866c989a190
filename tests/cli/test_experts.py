"""The commands on models whose layers differ, or have experts."""

import dataclasses

import jobs
import numpy as np
import pandas as pd
import pytest
import tiny

import jaxinterp as ji
from jaxinterp.arithmetic import run_study
from jaxinterp.cli.settings import EditConfig
from jaxinterp.cli.sweep import SweepConfig, _inputs_digest
from jaxinterp.files.config import read_config
from jaxinterp.storage.covered import covered


@pytest.mark.slow
def test_an_expert_sweep_gives_a_table_and_a_heat_map(command, heads_config, tmp_path):
    config = heads_config(
        model=f"'{tiny.folder('olmoe')}'",
        over="['layer', 'expert']",
        edit="{kind = 'zero', site = 'expert_out', expert = [1, 3]}",
    )
    status, said, err = command("sweep", config, "--out", "out")
    assert status == 0 and "expert" in said, err
    edit = ji.zero(ji.at("expert_out", expert=[1, 3]))
    metric = ji.metrics.logit_diff(jobs.ANSWERS, jobs.OTHERS)
    wanted = ji.sweep(tiny.load("olmoe"), jobs.BASE, edit, over=("layer", "expert"), metric=metric)
    table = pd.read_csv(tmp_path / "out" / "sweep.csv")
    assert table["expert"].tolist() == [1, 3] * 3 and (tmp_path / "out" / "sweep.png").exists()
    np.testing.assert_allclose(table["mean"], wanted.mean("prompt").values.ravel(), atol=1e-5)


@pytest.mark.slow
def test_heads_that_a_layer_lacks_are_nan_and_hide_no_others(command, heads_config, tmp_path):
    config = heads_config(model=f"'{tiny.folder('qwen3_5_text')}'")
    status, said, err = command("sweep", config, "--out", "out")
    assert status == 0 and "2 of 18 cells, from layer 1, head 4" in said, err
    table = pd.read_csv(tmp_path / "out" / "sweep.csv")
    assert table.loc[table["mean"].isna(), ["layer", "head"]].values.tolist() == [[1, 4], [1, 5]]

    (tmp_path / "series").mkdir()
    (tmp_path / "series" / "step1").symlink_to(tiny.folder("qwen3_5_text"))
    config.write_text("model = './series'\n[sweep]\n" + config.read_text().partition("\n")[2])
    status, said, err = command("checkpoints", config, "--out", "steps")
    assert status == 0 and f"{table['mean'].max():.4g}" in said and "nan" not in said, err


def test_expert_counts_in_a_configs_hashes_only_when_it_is_given(heads_config):
    config, model = read_config(heads_config(), SweepConfig), tiny.load("llama")
    assert "expert" not in covered(config.edit) and "expert" not in repr(config.edit)
    edits = [EditConfig("zero", "expert_out", expert=expert) for expert in (None, 0, 1)]
    digests = {_inputs_digest(model, dataclasses.replace(config, edit=e)) for e in edits}
    assert len(digests) == 3 and covered(edits[1])["expert"] == 0


@pytest.mark.parametrize("family", tiny.MIXTURES)
def test_a_study_refuses_experts_before_it_reads_a_weight(refused, monkeypatch, tmp_path, family):
    monkeypatch.setattr("jaxinterp.loading.sources.fetch", None)
    assert "model has experts" in refused("study", "--model", tiny.folder(family))
    with pytest.raises(ji.InputError, match="model has experts"):
        run_study(model=str(tiny.folder(family)), out=tmp_path / "out")
