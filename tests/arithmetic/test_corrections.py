"""The study's rules for late layers, heads and heuristics, on planted answers."""

import numpy as np
import pytest
import xarray as xr

from jaxinterp import probes
from jaxinterp.arithmetic import components, localization, paper
from jaxinterp.arithmetic.claims import CLAIMS


def test_the_late_layers_start_above_what_the_inputs_give():
    op1, op2 = np.divmod(np.arange(900), 30)
    prompts = np.column_stack([op1, op2]).tolist()
    # Half of the labels can be read off op1, and the others need both operands.
    labels = np.where(op1 < 15, op1 % 4, (op1 + op2) % 4)
    floor = localization.probe_inputs(prompts, labels, probes.Settings()).mean()
    assert 0.45 < floor < 0.7
    accuracy = np.array([0.3, 0.55, 0.6, 0.9, 1.0])
    assert localization.half_way(accuracy, floor) == 3
    assert localization.half_way(accuracy, 0.0) == 1
    assert localization.half_way(accuracy / 4, floor) == 4  # no layer beats the inputs


def test_one_prompt_or_an_estimate_does_not_rank_a_head():
    effects = np.zeros((1, 4, 100))
    effects[0, 0, 0], effects[0, 1] = 1e19, 2.0
    last = components.score(xr.DataArray(effects, dims=("layer", "head", "prompt")))
    estimate = np.array([[0, 0, 50.0, 0]])
    patched = xr.Dataset(
        {
            "head_score": (("layer", "head", "role"), np.dstack([estimate, last])),
            "earlier_score": (("layer", "head"), [[np.nan, np.nan, 0.01, 3.0]]),
        }
    )
    assert components.rank_heads(patched, np.ones((1, 4), bool))[:, 1].tolist() == [3, 1, 0, 2]


@pytest.mark.parametrize(
    ("model", "revision", "heading", "probe", "faithfulness"),
    [
        ("meta-llama/Meta-Llama-3-8B", None, "Paper, Llama3-8B", "16 of 32", "0.96"),
        ("/models/gpt-j-6B/", None, "Paper, GPT-J", "17 of 28", "Llama3-8B only: 0.96"),
        ("EleutherAI/pythia-6.9b", "step1000", "another model: Llama3-8B", "16 of 32", "0.96"),
        ("embedded", None, "another model: Llama3-8B", "16 of 32", "0.96"),
    ],
)
def test_the_papers_column_says_whose_it_is(model, revision, heading, probe, faithfulness):
    claims, found = paper.column(CLAIMS, model, revision)
    assert found.endswith(heading) and claims["probe"].paper.endswith(probe)
    assert claims["faithfulness"].paper == faithfulness
