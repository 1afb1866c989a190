"""The model's own methods, and the tools that read activations, on hybrids and mixtures."""

import numpy as np
import pytest
import tiny
from plain import Plain

import jaxinterp as ji
from jaxinterp.nn.grouped import Groups

PROMPTS = [[5, 9, 2, 77, 31, 8], [60, 3, 14]]
BOTH = "qwen3_5_moe_text"


def test_the_summary_says_which_layers_have_what():
    hybrid, mixture = repr(tiny.load(BOTH)), repr(tiny.load("qwen3_moe"))
    assert "4 of head_dim 16, sharing 2 for keys and values in layer 1; 6 of head_dim 4" in hybrid
    assert "48 (gated silu) in layer 1; 8 per expert (2 of 6 experts) in the others" in mixture


def test_the_cache_holds_every_site_and_runs_only_the_chosen_experts(monkeypatch):
    model, rows, group = tiny.load(BOTH), [], Groups.of
    monkeypatch.setattr(Groups, "of", lambda ids, n: rows.append(ids.size) or group(ids, n))
    _, cache = model.run_with_cache(PROMPTS)
    assert rows == [2 * 6 * 2] * 3
    expected = Plain(model).cache(PROMPTS[1])
    for site in ("k", "decay", "z", "router_weights", "mlp_post", "shared_out", "resid_post"):
        np.testing.assert_allclose(cache[site, 2][1, 3:], expected[site, 2], atol=1e-4)
    with pytest.raises(ji.InputError, match="no hook"):
        model.run_with_cache(PROMPTS, "blocks.0.attn.hook_pattern")


def test_a_randomized_model_is_finite_and_has_the_same_layers():
    model = tiny.load(BOTH).randomized()
    assert model.spec == tiny.load(BOTH).spec
    assert Plain(model).logits(PROMPTS[0]).std() > 0.01


@pytest.mark.parametrize(
    ("site", "layers"), [("router_weights", [0, 2]), ("mlp_post", [0, 1]), ("mlp_post", [1])]
)
def test_top_examples_of_experts_and_their_neurons(site, layers):
    model = tiny.load("qwen3_moe")
    top = ji.top_examples(model, PROMPTS, ji.at(site, layer=layers), k=2, context=0)
    assert ("expert" in top.coords) == (layers != [1])
    for layer in layers:
        values = np.concatenate([Plain(model).cache(prompt)[site, layer] for prompt in PROMPTS])
        expected = np.moveaxis(-np.sort(-values, 0)[:2], 0, -1)
        ranked = top.value.sel(layer=layer).values
        np.testing.assert_allclose(ranked[~np.isnan(ranked)], expected.ravel(), atol=1e-4)


def test_probes_take_one_kind_of_layer_at_a_time():
    model, labels = tiny.load(BOTH), [0, 1] * 4
    prompts = [[token, 9, 2, 77, 31, 8 + token % 2] for token in range(8)]
    with pytest.raises(ji.InputError, match=r"layer=\[0, 2\] for .* or layer=\[1\]"):
        ji.probes.scan(model, prompts, labels, site="z", position=-1)
    with pytest.raises(ji.InputError, match="one kind at a time"):
        ji.probes.fit(model.record(prompts, ji.at("z", position=-1)), labels)
    with pytest.raises(ji.InputError, match=r"NaN|finite"):
        ji.probes.fit(model.record(prompts, ji.at("z", position=-1), labelled=True), labels)
    probes = ji.probes.scan(model, prompts, labels, site="z", layer=[0, 2], position=-1)
    assert dict(probes.score.sizes) == {"layer": 2, "head": 6} and probes.score.notnull().all()


@pytest.mark.parametrize(
    ("site", "writes", "width"),
    [("z", "z", 24), ("mlp_in", "mlp_out", 32), ("resid_mid", None, 32)],
)
def test_a_dictionary_edits_a_delta_layer_or_one_with_experts(site, writes, width):
    rng = np.random.default_rng(0)
    encoder, decoder = rng.normal(size=(width, 10)), rng.normal(size=(10, width)) / 10
    dictionary = ji.features.Dictionary(encoder, decoder, site=site, writes=writes, layer=2)
    model = tiny.load(BOTH).attach(dictionary)
    logits = model.run(PROMPTS, ji.zero(ji.at("features"))).unwrap("prompt", "position", "vocab")
    expected = Plain(model).logits(PROMPTS[0], lambda name, _, value: value * (name != "features"))
    np.testing.assert_allclose(logits[0], expected, atol=1e-4)
    assert np.abs(expected - Plain(model).logits(PROMPTS[0])).max() > 0.01
    assert ji.lens.features(model, 2, top=1).shape == (10, 1)


def test_a_dictionary_of_the_experts_neurons_is_refused():
    model = tiny.load(BOTH)
    with pytest.raises(ji.InputError, match="Layer 1 has experts"):
        model.attach(tiny.dictionary(model, "mlp_post"))


def test_a_series_runs_over_checkpoints_of_a_mixture(tmp_path):
    first = tiny.load("olmoe")
    models = [first, first.with_weight("W_router", -1 * first.weight("W_router", 0), 0)]
    for step, model in enumerate(models):
        model.save(tmp_path / f"step{step}")
    where = ji.at("router_weights", position=-1)
    series = ji.checkpoints.run(tmp_path, lambda model: model.record(PROMPTS, where, labelled=True))
    for step, model in enumerate(models):
        expected = Plain(model).cache(PROMPTS[1])["router_weights", 2][-1]
        np.testing.assert_allclose(series.sel(step=step, layer=2, prompt=1), expected, atol=1e-5)
