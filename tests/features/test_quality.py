"""The losses of `quality` over several layers, chunks and blocks, and the work that they take."""

import numpy as np
import pytest
import tiny
from plain import Plain, log_softmax

import jaxinterp as ji
from jaxinterp.features import reconstruction

PROMPTS = [np.random.default_rng(n).integers(3, 100, n).tolist() for n in (5, 20, 2, 9, 3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "site", "writes"), [("llama", "z", "z"), ("qwen3_5_text", "mlp_in", "mlp_out")]
)
def test_losses_are_the_plain_ones_and_no_padding_is_unembedded(family, site, writes, monkeypatch):
    model = tiny.load(family)
    plain = Plain(model)
    by_layer = {n: tiny.dictionary(model, site, n, writes=writes) for n in (2, 0)}
    for dictionary in by_layer.values():
        model = model.attach(dictionary)

    def loss(layer, gain):
        weights, terms = by_layer[layer].weights, []
        for prompt in PROMPTS:
            inputs = plain.cache(prompt)[site, layer].reshape(len(prompt), -1)
            features = np.maximum(inputs @ weights["encoder"] + weights["encoder_bias"], 0)
            new = gain * (features @ weights["decoder"] + weights["decoder_bias"])

            def hook(name, n, x, new=new):
                is_there = (name, n) == (writes, layer)
                return np.concatenate([x[:1], new.reshape(x.shape)[1:]]) if is_there else x

            log_probs = log_softmax(plain.logits(prompt, hook))
            terms += [-log_probs[i, token] for i, token in enumerate(prompt[1:])]
        return np.mean(terms)

    blocks, read_out = [], reconstruction.read_out
    monkeypatch.setattr(reconstruction, "LOSS_BLOCK", 8)
    monkeypatch.setattr(reconstruction, "read_out", lambda *a: blocks.append(1) or read_out(*a))
    monkeypatch.setattr("jaxinterp.engine.costs.budget", lambda *_: 1)
    fit = ji.features.quality(model, PROMPTS)
    for name, gain in (("loss_rebuilt", 1), ("loss_zeroed", 0)):
        np.testing.assert_allclose(fit[name], [loss(0, gain), loss(2, gain)], atol=1e-4)
    assert len(blocks) == sum(-(-5 * (len(prompt) - 1) // 8) for prompt in PROMPTS)
