"""The fast sweep against one plain float64 pass per cell. JAXINTERP_CASES=500 draws more cases."""

import os

import numpy as np
import pytest
from sweeps.cases import Case, draw

import jaxinterp as ji
from jaxinterp.engine import forward, readout

COUNT = int(os.environ.get("JAXINTERP_CASES", "32"))
pytestmark = pytest.mark.filterwarnings("ignore:.*rounding noise")


def check(case, **more):
    arguments, options = case.arguments()
    found = ji.sweep(*arguments, **options | more)
    values, baseline = case.expected()
    assert found.dims == (*case.over, "prompt")
    assert {axis: found[axis].values.tolist() for axis in case.over} == case.coords()
    np.testing.assert_allclose(found.baseline, baseline, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(found, values, atol=1e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def small_vocabulary_blocks(monkeypatch):
    monkeypatch.setattr(readout, "VOCAB_BLOCK", 40)


@pytest.mark.parametrize("drawn", list(draw(COUNT)), ids=lambda d: "-".join(map(str, d)))
def test_sweep_equals_one_pass_per_cell(drawn):
    check(Case(*drawn))


@pytest.mark.parametrize(
    ("seed", "family", "edit", "metric"),
    [
        (0, "gpt_neox", "patch", "indirect_effect"),
        (1, "olmo2", "mean", "logit_diff"),
        (2, "llama", "zero", "log_prob"),
        (3, "gpt2", "add", "loss"),
    ],
)
def test_single_neurons(seed, family, edit, metric):
    check(Case(seed, family, "mlp_post", edit, metric, over=("layer", "position", "neuron")))


def test_prompts_are_split_to_fit_the_budget():
    check(Case(1, "llama", "z", "patch", "logit_diff", over=("layer", "head")), memory="90kB")


def test_a_prefix_that_the_prompts_share_is_run_once(monkeypatch):
    monkeypatch.setattr(forward, "WORTH_SHARING_FLOPS", 0)
    case = Case(0, "llama", "z", "mean", "log_prob", over=("layer", "head"))
    case.prompts = [[5, 6, *prompt[2:]] for prompt in case.prompts[:1]] * 2 + case.prompts[2:]
    case.lengths, case.chosen["position"], case.fixed = list(map(len, case.prompts)), [-1], None
    check(case)


@pytest.mark.parametrize(
    "drawn",
    list(draw(COUNT // 2, ("logit_diff", "indirect_effect", "log_prob", "loss", "function"))),
    ids=lambda d: "-".join(map(str, d)),
)
def test_attribution_is_the_derivative_of_the_sweep(drawn):
    case = Case(*drawn)
    arguments, options = case.arguments()
    (up, baseline), (down, _) = case.expected(1e-5), case.expected(-1e-5)
    found = ji.attribute(*arguments, **options)
    np.testing.assert_allclose(found, baseline + (up - down) / 2e-5, atol=2e-4, rtol=2e-4)
