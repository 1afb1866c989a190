"""Chosen cases of what the drawn examples seldom meet, where layers differ or routing is tied."""

import numpy as np
import plain_edits as ref
import pytest
import tiny
from language import checks, examples
from plain_selections import At

import jaxinterp as ji

pytestmark = pytest.mark.filterwarnings("ignore:.*rounding noise")


def test_a_head_that_its_layer_lacks_is_nan_beside_an_axis_of_selections():
    edit, given = ref.Zero(At("z", {"head": [3, 5]})), [At("z", {"layer": [1, 2]})]
    over = (given, "layer", "head")
    example = examples.sweep_of("qwen3_5_text", lambda _: edit, "logit_diff", over)
    assert not example.cells.exists({"layer": 1, "head": 5})
    assert checks.check(example) == "compared"


def test_a_subspace_patch_takes_a_recording_that_also_has_a_larger_layer():
    model, base, source = tiny.load("qwen3_moe"), [[5, 9, 2]], [[3, 8, 1]]
    recording = model.record(source, ji.at("mlp_pre", neuron=np.roll(range(48), 1)))
    where, direction = ji.at("mlp_pre", layer=0, neuron=[0, 3]), np.linspace(1, 2, 8)
    metric = ji.metrics.logit_diff(1, 2)
    expected, recorded = (
        ji.measure(model, base, ji.patch(where, given, subspace=direction), metric=metric)
        for given in (source, recording)
    )
    np.testing.assert_allclose(recorded, expected, atol=1e-5)


@pytest.mark.parametrize("site", ["router_logits", "mlp_in", "resid_mid"])
def test_the_reference_notices_a_tie_between_experts(site):
    example = examples.sweep_of("mixtral", lambda _: ref.Zero(At(site)), "logit_diff", ("layer",))
    prompt = example.world.prompts[0]
    checks.runner(example, prompt, [])(())
    with pytest.raises(checks.Tied):
        checks.runner(example, prompt, example.edits)(())


@pytest.mark.parametrize("tool", ["sweep", "path_patch"])
def test_selections_may_leave_out_a_site_where_the_baseline_enters(tool):
    model, prompts = tiny.load("llama"), [[5, 9, 2], [3, 8, 1]]
    part, options = ji.at("mlp_out", layer=0), {"metric": ji.metrics.logit_diff(1, 2)}
    options |= {"over": {"k": {0: part}}} | (
        {"to": ji.at("q")} if tool == "path_patch" else {"chunk": 1}
    )
    call = ji.sweep if tool == "sweep" else ji.circuits.path_patch
    wider = call(model, prompts, ji.zero(part | ji.at("attn_out")), **options)
    np.testing.assert_allclose(wider, call(model, prompts, ji.zero(part), **options), atol=1e-5)
