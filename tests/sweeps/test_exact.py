"""The fast sweep against one plain float64 pass per cell. JAXINTERP_CASES=500 draws more cases."""

import itertools
import os

import numpy as np
import pytest
import tiny
from plain import Plain
from sweeps.cases import Case, draw

import jaxinterp as ji
from jaxinterp.engine import forward, readout
from jaxinterp.sweeps.problem import pose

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
        (4, "qwen3", "scale", "logit_diff"),
        (5, "gptj", "patch", "log_prob"),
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


def test_a_mean_skips_the_tokens_that_all_references_share():
    case = Case(0, "llama", "z", "mean", "log_prob", over=("layer", "head"))
    case.lengths, case.chosen, case.fixed = [6, 6, 6], {}, None
    case.prompts = [[5, 6, 7, *case.tokens(3)] for _ in range(3)]
    case.sources = [[5, 6, third, *case.tokens(3)] for third in (7, 8, 7)]
    case.caches = [case.plain.cache(source) for source in case.sources]
    check(case)
    arguments, options = case.arguments()
    assert set(pose(*arguments, case.over, options["metric"]).cells.start) == {2, 5}


def test_given_selections_and_a_mask_per_prompt():
    model, prompts = tiny.load("llama"), [[1, 2, 3, 4], [5, 6]]
    flags = np.random.default_rng(0).random((3, 2, 48)) < 0.3
    given = {
        "masked": ji.at("mlp_post", mask=ji.named(flags, "layer", "prompt", "neuron")),
        "both": ji.at("z", layer=2, head=1) | ji.at("mlp_post", layer=1, position=0),
        "none": ~ji.at("z"),
    }
    edit, metric = ji.zero(ji.at("z") | ji.at("mlp_post")), ji.metrics.logit_diff(1, 2)
    found = ji.sweep(model, prompts, edit, over={"k": given}, metric=metric)
    for label, row in itertools.product(given, range(2)):

        def hook(site, layer, value, label=label, row=row):
            if (label, site) == ("masked", "mlp_post"):
                value[:, flags[layer, row]] = 0
            elif (label, site, layer) == ("both", "z", 2):
                value[:, 1] = 0
            elif (label, site, layer) == ("both", "mlp_post", 1):
                value[0] = 0
            return value

        logits = Plain(model).logits(prompts[row], hook)[-1]
        np.testing.assert_allclose(found.sel(k=label)[row], logits[1] - logits[2], atol=1e-4)


def test_attribution_patches_its_top_cells_exactly():
    case = Case(1, "llama", "z", "patch", "logit_diff", over=("layer", "head"))
    arguments, options = case.arguments()
    estimate, found = (ji.attribute(*arguments, **options, exact=n) for n in (0, 3))
    effects = abs((estimate - estimate.baseline).mean("prompt")).values
    chosen = found.exact.values
    assert chosen.sum() == 3
    assert effects[chosen].min() >= effects[~chosen].max()
    np.testing.assert_allclose(found.values[chosen], case.expected()[0][chosen], atol=1e-4)
    np.testing.assert_array_equal(found.values[~chosen], estimate.values[~chosen])


@pytest.mark.parametrize("over", [("layer", "position"), ("position",)])
def test_the_first_layer_skips_tokens_that_the_source_shares(over):
    case = Case(0, "gpt2", "resid_pre", "patch", "logit_diff", over=over)
    case.chosen, case.fixed = {}, None
    case.sources = [[(prompt[0] + 1) % 101, *prompt[1:]] for prompt in case.prompts]
    case.caches = [case.plain.cache(source) for source in case.sources]
    check(case)
