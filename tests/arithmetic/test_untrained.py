"""The untrained control is a second model, run by the public calls, planned for and then freed."""

import ast
import re
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from plain import Plain

import jaxinterp as ji
from jaxinterp.arithmetic import pipeline, plan, survey
from jaxinterp.arithmetic.settings import PromptSettings, StudySettings
from jaxinterp.arithmetic.stages import Stages

SETTINGS = StudySettings(seed=3, operators=("+",), prompts=PromptSettings(max_operand=12))


def test_it_maps_the_randomized_model_and_frees_it(monkeypatch):
    model, randomized, weights = ji.load("embedded"), ji.Model.randomized, []
    plain = Plain(model.randomized(3))

    def watched(self, seed):
        control = randomized(self, seed)
        weights.extend(map(weakref.ref, jax.tree.leaves(control.network)))
        return control

    monkeypatch.setattr(ji.Model, "randomized", watched)
    grids = pipeline.Grids(SETTINGS.prompts, model.tokenizer)
    run = pipeline.OperatorRun(model, grids, "+", SETTINGS, Stages(None, progress=False))
    run.table = survey.neuron_table(
        {"result": xr.DataArray([[5, 1]], {"layer": [2]}, ("layer", "rank"))}
    )
    activation = run.untrained["activation"].values[:, 40]
    assert weights and not any(weight() is not None for weight in weights)
    wanted = plain.cache(run.tokens.ids[40][:-1])["mlp_post", 2][-1, [5, 1]]
    np.testing.assert_allclose(activation, wanted, rtol=1e-3, atol=1e-6)


def test_the_plan_counts_the_second_model():
    model = ji.load("embedded")
    stages = plan.study_stages(model, SETTINGS)
    weights = sum(weight.nbytes for weight in jax.tree.leaves(model.network))
    added = stages["untrained"].activation_bytes - stages["maps"].activation_bytes
    assert added == pytest.approx(weights) and stages["phases"].activation_bytes > weights


def test_the_study_imports_nothing_from_the_engine():
    for path in Path(plan.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (start + alias.name for alias in node.names):
                    assert not re.match(r"jaxinterp\.(engine|nn|sweeps)\b", name), (path, name)
