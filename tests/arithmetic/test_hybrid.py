"""A whole study of a small hybrid, whose delta layer has 6 heads and whose attention has 4."""

import json
from pathlib import Path

import numpy as np
import pytest
from small_study import CONFIG, command

import jaxinterp as ji
from jaxinterp.arithmetic import pipeline
from jaxinterp.arithmetic.settings import StudySettings
from jaxinterp.arithmetic.stages import Stages
from jaxinterp.files.config import read_config

MODEL = Path(__file__).parent / "hybrid_digits" / "step300"  # from make_digits.py


@pytest.mark.slow
def test_a_study_of_a_hybrid(tmp_path):
    config, out = tmp_path / "small.toml", tmp_path / "out"
    config.write_text(CONFIG.replace('"+", "-"', '"+"').replace('"tens", ', ""))
    command("study", config, "--model", MODEL, "--out", out)

    model, settings = ji.load(MODEL), read_config(config, StudySettings)
    grids = pipeline.Grids(settings.prompts, model.tokenizer)
    stages = Stages(out / "arrays", progress=False)
    (run,) = pipeline.OperatorRun(model, grids, "+", settings, stages).studied
    heads = [(0, head) for head in range(6)] + [(1, head) for head in range(4)]
    for name in ("head_effect", "head_score", "earlier_score"):
        lacking = run.patched[name].isnull().values.reshape(2, 6, -1).any(-1)
        assert np.argwhere(lacking).tolist() == [[1, 4], [1, 5]]
    assert sorted(map(tuple, run.circuit["ranked"].values.tolist())) == heads
    assert run.circuit["faithfulness"].sel(heads=10) == pytest.approx(1, abs=1e-4)

    prompts = run.task.prompts(run.experiment.rows(discovery=True))
    sources, others = run.experiment.sources(discovery=True)
    answers = run.task.answers(run.experiment.rows(discovery=True))
    edit = ji.patch(ji.at("z", layer=0, head=5, position=-1), sources)
    effect = ji.measure(model, prompts, edit, metric=ji.metrics.indirect_effect(answers, others))
    patched = run.patched["head_effect"].sel(role="last").values
    assert patched[0, 5] == pytest.approx(float(effect.mean()), rel=1e-3, abs=1e-4)
    recorded = model.record(prompts, ji.at("pattern", layer=1, position=-1))
    patterns = np.mean(recorded.unwrap("prompt", "head", "key_position"), 0)
    drawn = run.patched["attention"].sel(top_head=["1.0", "1.1", "1.2", "1.3"])
    np.testing.assert_allclose(drawn, patterns, atol=1e-5)

    added = json.loads((out / "summary.json").read_text())["operators"]["+"]
    assert set(added["attention_knockout"].values()) == {None}
    assert added["neuron_faithfulness"] is not None and added["classified_untrained"] is not None
    assert not list(out.rglob("*attention?knockout*"))
    page = (out / "report.html").read_text()
    assert "attention knockout is left out" in page and "The layers with attention are 1." in page
