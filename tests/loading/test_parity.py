"""Our arithmetic against transformers', which made the references."""

import json

import jax
import numpy as np
import pytest
import tiny

import jaxinterp as ji
from jaxinterp.loading.families import make_spec
from jaxinterp.loading.networks import card_spec, load_model
from jaxinterp.nn import transformer
from jaxinterp.nn.context import Context, Visibility
from jaxinterp.nn.site import Tap

HUB = ("openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct")


class Recorder(Tap):
    def __init__(self):
        self.seen = {}

    def __call__(self, site, value):
        self.seen.setdefault(site, []).append(value)
        return value

    def wants(self, site):
        return site == "scores"


@jax.jit
def forward(network, tokens):
    model, context = network.unpack(), Context(Visibility.causal(*tokens.shape), Recorder())
    hidden = transformer.output_of(transformer.forward(model.stages, tokens, lambda _: context))
    return model.unembedding(hidden), context.tap.seen["resid_post"], context.tap.seen["scores"]


@pytest.mark.parametrize("name", tiny.FAMILIES + tiny.VARIANTS)
def test_every_layer_and_the_logits_match_transformers(name):
    reference = np.load(tiny.folder(name) / "reference.npz")
    logits, streams, _ = forward(load_model(tiny.folder(name))[0], reference["tokens"])
    for layer, (ours, theirs) in enumerate(zip(streams, reference["streams"], strict=True)):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0, err_msg=f"after layer {layer}")
    print(
        f"{name}: largest logit error {np.abs(np.asarray(logits) - reference['logits']).max():.1e}"
    )
    np.testing.assert_allclose(logits, reference["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", tiny.FAMILIES + tiny.VARIANTS)
def test_older_and_newer_spellings_give_the_same_spec(name):
    older, newer = (
        json.loads((tiny.folder(name) / file).read_text())
        for file in ("config.json", "respelt.json")
    )
    assert "rope_theta" not in newer and "rope_parameters" not in older
    assert make_spec(older) == make_spec(newer)


def test_huge_scores_never_let_a_token_see_later_ones():
    folder = tiny.folder("gpt_neox-huge-scores")
    network, tokens = load_model(folder)[0], np.load(folder / "reference.npz")["tokens"]
    logits, _, scores = forward(network, tokens)
    assert np.min(np.array(scores)[:, :, 0]) < -1e5 and np.max(scores) > 65504
    changed = np.concatenate([tokens[:, :1], (tokens[:, 1:] + 1) % 101], 1)
    np.testing.assert_array_equal(forward(network, changed)[0][:, 0], logits[:, 0])


@pytest.mark.hub
@pytest.mark.parametrize("name", HUB)
def test_real_models_match_transformers(name):
    reference = np.load(tiny.REFERENCES / "hub" / f"{name.split('/')[1]}.npz")
    model, text = ji.load(name), str(reference["text"])
    assert model.spec == card_spec(name)
    assert model.tokenize(text) == [reference["tokens"].tolist()]
    log_probs = jax.nn.log_softmax(model.run(text).unwrap("prompt", "position", "vocab")[0])
    chosen = np.take_along_axis(np.asarray(log_probs), reference["columns"], 1)
    print(
        f"{name}: largest log-probability error {np.abs(chosen - reference['log_probs']).max():.1e}"
    )
    np.testing.assert_allclose(chosen, reference["log_probs"], atol=3e-3, rtol=0)
