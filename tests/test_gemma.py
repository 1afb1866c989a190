"""What Gemma adds: caps that no shortcut may miss, gains stored less 1, and a multimodal file."""

import json
import shutil

import jax
import numpy as np
import plain_edits
import plain_selections
import pytest
import tiny
from language import checks, examples, grammar
from plain import Plain, log_softmax
from safetensors.numpy import load_file, save_file

import jaxinterp as ji
from jaxinterp.loading.families import make_spec

pytestmark = pytest.mark.filterwarnings("ignore:.*rounding noise")
PROMPTS = [[5, 9, 2, 77, 31, 8], [60, 3, 14, 1, 1, 90]]


@pytest.mark.parametrize("metric", grammar.METRICS)
def test_every_metric_of_a_neuron_sweep_sees_the_cap(metric):
    edit = plain_edits.Zero(plain_selections.At("mlp_post", {"neuron": [40, 3, 7]}))
    example = examples.sweep_of("gemma2", lambda _: edit, metric, ("layer", "neuron"))
    assert checks.check(example, most_cells=9) == "compared"


@pytest.mark.slow
def test_the_difference_form_adds_its_change_before_the_cap():
    model = ji.load(tiny.folder("gemma2"), dtype="mixed")
    edit, metric = ji.scale(ji.at("z", head=0, position=-1), 1.02), ji.metrics.log_prob([8, 90])
    found = ji.sweep(model, PROMPTS, edit, over="layer", metric=metric)

    def scored(tokens, chosen):
        def hook(site, layer, value):
            if (site, layer) == ("z", chosen):
                value[-1, 0] *= 1.02
            return value

        return log_softmax(Plain(model).logits(tokens, hook))[-1, tokens[-1]]

    baseline = np.array([scored(tokens, None) for tokens in PROMPTS])
    effects = [[scored(tokens, layer) for tokens in PROMPTS] for layer in range(3)] - baseline
    np.testing.assert_allclose(found.baseline, baseline, atol=1e-4)
    assert np.linalg.norm((found - found.baseline).values - effects) < 0.02 * np.linalg.norm(
        effects
    )


def test_scores_are_recorded_and_edited_after_their_cap():
    model, where = tiny.load("gemma2"), ji.at("scores", layer=1)
    scores = model.record(PROMPTS, where).unwrap("prompt", "head", "position", "key_position")
    assert 1.9 < np.abs(scores[:, :, -1]).max() < model.spec.mixers[1].cap == 2
    pattern = model.record(PROMPTS, ji.at("pattern", layer=1), ji.scale(where, 10))
    pattern = pattern.unwrap("prompt", "head", "position", "key_position")
    np.testing.assert_allclose(pattern, jax.nn.softmax(10 * scores), atol=1e-4)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gemma3_text"])
def test_generation_past_the_window_follows_a_plain_loop(family):
    model, tokens = tiny.load(family), list(PROMPTS[0])
    # A tied model repeats its last token unless that token's embedding is turned down.
    edit = ji.scale(ji.at("embed"), 0.1)

    def hook(site, layer, value):
        return value * 0.1 if site == "embed" else value

    for _ in range(5):
        tokens.append(int(Plain(model).logits(tokens, hook)[-1].argmax()))
    assert model.generate(PROMPTS[:1], edit, max_tokens=5) == [tokens[6:]]


def test_samples_follow_the_capped_probabilities():
    model, count = tiny.load("gemma2"), 2000
    drawn = model.generate([PROMPTS[0]] * count, max_tokens=1, temperature=1.0)
    expected = np.exp(log_softmax(Plain(model).logits(PROMPTS[0])[-1]))
    shares = np.bincount(np.ravel(drawn), minlength=101) / count
    np.testing.assert_allclose(shares, expected, atol=4 * np.sqrt(0.25 / count))


def test_an_untrained_gemma_has_gains_of_one():
    model = tiny.load("gemma3_text").randomized()
    normed = model.record(PROMPTS, ji.at("final_norm")).unwrap("prompt", "position", "embed")
    np.testing.assert_allclose(np.square(normed).mean(-1), 1, atol=1e-3)


def test_a_null_cap_is_no_cap_and_an_absent_one_is_the_default():
    config = json.loads((tiny.folder("gemma2") / "config.json").read_text())
    del config["attn_logit_softcapping"]
    spec = make_spec(config | {"final_logit_softcapping": None})
    assert (spec.mixers[0].cap, spec.logit_cap) == (50, None)


def test_the_text_model_loads_under_either_name_and_is_saved_alone(tmp_path):
    folder = tiny.folder("gemma3-multimodal")
    renamed = {
        "model." + name.replace("language_model.model.", "language_model."): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    shutil.copy(folder / "config.json", tmp_path)
    ji.load(tmp_path).save(tmp_path / "text")
    expected = tiny.load("gemma3-multimodal").network
    jax.tree.map(np.testing.assert_array_equal, ji.load(tmp_path / "text").network, expected)
    config = json.loads((tmp_path / "text/config.json").read_text())
    assert (config["model_type"], config["eos_token_id"]) == ("gemma3_text", [1, 6])
