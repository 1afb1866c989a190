"""Chosen cases of what the drawn examples seldom meet, where layers differ or routing is tied."""

import plain_edits as ref
import pytest
from language import checks, examples
from plain_selections import At

pytestmark = pytest.mark.filterwarnings("ignore:.*rounding noise")


def test_a_head_that_its_layer_lacks_is_nan_beside_an_axis_of_selections():
    edit, given = ref.Zero(At("z", {"head": [3, 5]})), [At("z", {"layer": [1, 2]})]
    over = (given, "layer", "head")
    example = examples.sweep_of("qwen3_5_text", lambda _: edit, "logit_diff", over)
    assert not example.cells.exists({"layer": 1, "head": 5})
    assert checks.check(example) == "compared"


@pytest.mark.parametrize("site", ["router_logits", "mlp_in", "resid_mid"])
def test_the_reference_notices_a_tie_between_experts(site):
    example = examples.sweep_of("mixtral", lambda _: ref.Zero(At(site)), "logit_diff", ("layer",))
    prompt = example.world.prompts[0]
    checks.runner(example, prompt, [])(())
    with pytest.raises(checks.Tied):
        checks.runner(example, prompt, example.edits)(())
