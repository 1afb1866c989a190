from functools import partial

import numpy as np
import pytest
import tiny
from plain import Plain

import jaxinterp as ji

PROMPTS = [[5, 9, 2, 77, 31, 8], [60, 3, 14]]


def logits_of(model, *edits):
    return model.run(PROMPTS, *edits).unwrap("prompt", "position", "vocab")


def test_the_cache_has_transformer_lens_names_and_shapes():
    model = tiny.load("gpt2")
    logits, cache = model.run_with_cache(PROMPTS)
    np.testing.assert_allclose(logits, logits_of(model), atol=1e-5)
    shapes = {
        "hook_embed": (2, 6, 32),
        "blocks.0.hook_resid_mid": (2, 6, 32),
        "blocks.1.attn.hook_q": (2, 6, 4, 8),
        "blocks.1.attn.hook_attn_scores": (2, 4, 6, 6),
        "blocks.2.mlp.hook_post": (2, 6, 48),
        "ln_final.hook_normalized": (2, 6, 32),
    }
    assert {name: cache[name].shape for name in shapes} == shapes
    assert "blocks.0.attn.hook_result" not in cache
    assert cache["post", -1] is cache["post", 2, "mlp"] is cache["blocks.2.mlp.hook_post"]
    assert cache["embed"] is cache["hook_embed"]

    outer = model.network.outer
    np.testing.assert_allclose(cache["normalized"][0].std(-1), 1, atol=1e-3)
    scaled = cache["normalized"][0] * outer["final_norm"] + outer["final_norm_bias"]
    np.testing.assert_allclose(cache["ln_final.hook_out"][0], scaled, atol=1e-5)

    pattern = model.record(PROMPTS, ji.at("pattern", layer=1))
    expected = pattern.unwrap("prompt", "head", "position", "key_position")
    np.testing.assert_allclose(cache["pattern", 1], expected, atol=1e-5)
    weights = np.exp(cache["attn_scores", 1][1, :, 3:])
    np.testing.assert_allclose(
        weights / weights.sum(-1, keepdims=True), expected[1, :, 3:], atol=1e-5
    )


@pytest.mark.parametrize(
    "names",
    ["blocks.1.attn.hook_z", ["blocks.1.attn.hook_z"], lambda n: n.endswith("1.attn.hook_z")],
)
def test_names_filter(names):
    _, cache = tiny.load("gpt2").run_with_cache(PROMPTS, names_filter=names)
    assert list(cache) == ["blocks.1.attn.hook_z"]
    with pytest.raises(KeyError, match="holds no"):
        cache["z", 0]


def test_hooks_in_every_style_equal_the_edits():
    model, seen = tiny.load("gpt2"), []

    def in_place(z, head, hook):
        z[:, :, head] = 0

    def silence(pattern, hook):
        pattern[:, 3] = 0
        return pattern

    hooks = [
        ("blocks.0.attn.hook_z", partial(in_place, head=2)),
        ("blocks.1.attn.hook_pattern", silence),
        ("blocks.1.hook_mlp_out", lambda value, _: value + 1),
        ("blocks.1.hook_mlp_out", lambda value, _: value * np.arange(32)),
        (lambda name: name.endswith("scores"), lambda _, hook: seen.append(hook.layer())),
    ]
    expected = logits_of(
        model,
        ji.zero(ji.at("z", layer=0, head=2)),
        ji.zero(ji.at("pattern", layer=1, head=3)),
        ji.add(ji.at("mlp_out", layer=1), 1.0),
        ji.scale(ji.at("mlp_out", layer=1), np.arange(32.0)),
    )
    np.testing.assert_allclose(model.run_with_hooks(PROMPTS, fwd_hooks=hooks), expected, atol=1e-5)
    assert seen == [0, 1, 2]
    np.testing.assert_allclose(model.run_with_hooks(PROMPTS), logits_of(model), atol=1e-5)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ([("blocks.0.attn.hook_zz", print)], "Did you mean 'blocks.0.attn.hook_z'"),
        ([("blocks.3.attn.hook_z", print)], "3 layers"),
        ([("blocks.0.hook_resid_mid", print)], "gptj model"),
        ([(lambda name: False, print)], "matches no hook"),
        (("hook_embed", print), "pairs"),
        ([("hook_embed", lambda value, hook: value[0])], r"shape \(2, 6, 32\)"),
        ([("hook_embed", lambda value, hook: hook.layer())], "outside the layers"),
    ],
)
def test_bad_hooks_are_refused(hooks, message):
    with pytest.raises(ji.InputError, match=message):
        tiny.load("gptj").run_with_hooks(PROMPTS, fwd_hooks=hooks)


@pytest.mark.parametrize("family", ["qwen3", "olmo2"])
def test_normed_queries_and_keys_have_the_layout_in_which_they_are_normed(family):
    model, tokens = tiny.load(family), PROMPTS[0]
    plain, size = Plain(model), model.spec.head_dim
    # Qwen3 norms [head, position, head_dim], and OLMo [position, all heads' entries].
    layout, second_head = {
        "qwen3": (lambda x: x.swapaxes(0, 1), np.s_[:, 1]),
        "olmo2": (lambda x: x.reshape(len(x), -1), np.s_[:, :, size : 2 * size]),
    }[family]
    (_, cache), expected = model.run_with_cache(PROMPTS), plain.cache(tokens)
    for name in "qk":
        np.testing.assert_allclose(cache[name, 1][0], expected[f"{name}_unnormed", 1], atol=1e-4)
        normed = cache[f"{name}_normed", 1][0]
        np.testing.assert_allclose(normed, layout(expected[name, 1]), atol=1e-4)

    def silence(value, hook):
        value[second_head] = 0

    def plain_silence(site, layer, value):
        return value * (np.arange(4) != 1)[:, None] if (site, layer) == ("q", 1) else value

    logits = model.run_with_hooks(PROMPTS, [("blocks.1.attn.hook_q_normed", silence)])
    np.testing.assert_allclose(logits[0], plain.logits(tokens, plain_silence), atol=1e-4)


def test_queries_before_and_after_their_norm_are_two_sites():
    where = ji.at("blocks.1.attn.hook_q") | ji.at("q", layer=1)
    model = tiny.load("qwen3")
    _, generated = model.generate(PROMPTS, max_tokens=1, record=where)
    assert set(generated) == set(model.record(PROMPTS, where)) == {"q", "q_unnormed"}
