import numpy as np
import pytest
import tiny
import xarray as xr
from plain import Plain

import jaxinterp as ji

PROMPTS = [[5, 9, 2, 77, 31, 8], [60, 3, 14]]
ANSWERS, DISTRACTORS = [7, 100], [0, 42]
# One of each wiring and norm; GPT-J's unembedding has a bias, and Gemma 2's a cap.
WIRINGS = ["llama", "gptj", "olmo2", "gemma2"]


def centre(logits):
    return logits - logits.mean(-1, keepdims=True)


def last_logits(model):
    return np.array([Plain(model).logits(prompt)[-1] for prompt in PROMPTS])


def last_values(model, site, layer):
    return np.array([Plain(model).cache(prompt)[site, layer][-1] for prompt in PROMPTS])


@pytest.mark.parametrize("family", WIRINGS)
def test_the_last_stream_gives_the_models_logits(family, monkeypatch):
    model = tiny.load(family)
    streams = np.float32([last_values(model, "resid_post", layer) for layer in range(3)])
    stream, logits = ji.named(streams, "layer", "prompt", "embed"), last_logits(model)
    raw = ji.lens.residual(model, stream, centred=False)
    np.testing.assert_allclose(raw.isel(layer=-1), logits, atol=1e-4)
    some = ji.lens.residual(model, stream, tokens=[9, 4]).isel(layer=-1)
    np.testing.assert_allclose(some, centre(logits)[:, [9, 4]], atol=1e-4)
    # Of 6 rows, so the second chunk is padded.
    monkeypatch.setattr("jaxinterp.engine.jobs.Job.chunk_size", lambda *_: 4)
    top = ji.lens.residual(model, stream, top=3).isel(layer=-1)
    np.testing.assert_array_equal(top.vocab, np.argsort(-logits)[:, :3])
    np.testing.assert_allclose(top, -np.sort(-centre(logits))[:, :3], atol=1e-4)


@pytest.mark.parametrize("family", WIRINGS)
def test_a_dominant_neuron_moves_the_logits_along_its_lens(family):
    """With all else in the stream removed, opposite activations differ by the neuron alone."""
    model = tiny.load(family)

    def logits(activation):
        def only(site, layer, value):
            if (site, layer) == ("mlp_post", 2):
                return activation * (np.arange(48) == 11) * np.ones_like(value)
            return 0 * value if layer == 2 and site in ("resid_pre", "attn_out") else value

        found = Plain(model).logits(PROMPTS[0], only)[-1]
        cap = model.spec.logit_cap  # which a neuron's lens leaves out
        return found if cap is None else cap * np.arctanh(found / cap)

    moved = centre(logits(1e6) - logits(-1e6))
    lens = ji.lens.neurons(model, 2, [3, 11]).sel(neuron=11).values
    np.testing.assert_allclose(
        lens / np.linalg.norm(lens), moved / np.linalg.norm(moved), atol=1e-4
    )
    top = ji.lens.neurons(model, -1, 11, top=2)
    assert top.dims == ("rank",) and top.vocab.values.tolist() == np.argsort(-moved)[:2].tolist()
    bottom = ji.lens.neurons(model, -1, 11, top=-2)
    assert bottom.vocab.values.tolist() == np.argsort(moved)[:2].tolist()
    np.testing.assert_allclose(bottom, np.sort(lens)[:2], atol=1e-5)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_direct_attributions_sum_to_the_logit(family):
    model = tiny.load(family)
    logits = last_logits(model)
    for options, expected in [
        ({"centred": False}, logits[[0, 1], ANSWERS]),
        ({}, centre(logits)[[0, 1], ANSWERS]),
        ({"distractors": DISTRACTORS}, logits[[0, 1], ANSWERS] - logits[[0, 1], DISTRACTORS]),
    ]:
        parts = ji.lens.direct_attribution(model, PROMPTS, ANSWERS, by_neuron=True, **options)
        total = parts.heads.sum(["layer", "head"]) + parts.mlps.sum("layer")
        total = total + parts.embedding + parts.bias + parts.get("cap", 0)
        np.testing.assert_allclose(total, expected, atol=1e-4)
        np.testing.assert_allclose(parts.logit, expected, atol=1e-4)
        if "down" not in model.spec.biases:
            in_mlps = parts.neurons.sum({*parts.neurons.dims} - {"layer", "prompt"})
            if "shared_expert" in parts:
                in_mlps = in_mlps + parts.shared_expert
            np.testing.assert_allclose(in_mlps, parts.mlps, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_moe"])
def test_each_head_and_expert_gets_its_share_and_what_a_layer_lacks_is_nan(family):
    model = tiny.load(family)
    plain, final = Plain(model), last_values(model, "resid_post", 2)
    gain = plain.norm(plain.outer, "final_norm", np.full(32, 1e9))
    columns = plain.outer["unembed"][ANSWERS] - plain.outer["unembed"][DISTRACTORS]
    reader = gain * columns / np.sqrt((final**2).mean(-1, keepdims=True) + 1e-6)
    parts = ji.lens.direct_attribution(model, PROMPTS, ANSWERS, DISTRACTORS, by_neuron=True)

    def check(shares, outputs):
        expected, full = np.einsum("p...e,pe->...p", outputs, reader), np.full(shares.shape, np.nan)
        full[*map(slice, expected.shape)] = expected
        np.testing.assert_allclose(shares, full, atol=1e-5)

    for layer, weights in enumerate(plain.blocks):
        here = parts.sel(layer=layer)
        check(here.heads, last_values(model, "head_out", layer))
        neurons = last_values(model, "mlp_post", layer)[..., None] * weights["down"]
        if "router" not in weights:
            check(here.neurons, neurons[:, None])
            assert here.experts.isnull().all()
            continue
        check(here.experts, last_values(model, "expert_out", layer))
        check(here.neurons, last_values(model, "router_weights", layer)[..., None, None] * neurons)
        if "shared_up" in weights:
            check(here.shared_expert, last_values(model, "shared_out", layer))


def test_the_lens_reads_an_experts_neurons():
    model = tiny.load("qwen3_moe")
    plain = Plain(model)
    table = plain.outer["unembed"] * plain.outer["final_norm"]
    every = ji.lens.neurons(model, 2)
    assert every.dims == ("expert", "neuron", "vocab")
    np.testing.assert_allclose(every, centre(plain.blocks[2]["down"] @ table.T), atol=1e-5)
    for expert, neuron in [(4, [7, 1]), ([5, 0], 3)]:
        some = ji.lens.neurons(model, 2, neuron, expert=expert)
        xr.testing.assert_allclose(some, every.sel(expert=expert, neuron=neuron), atol=1e-5)
    for layer, options, message in [
        (1, {"expert": 0}, "Layer 1 has no experts"),
        (0, {"expert": 6}, "no expert 6"),
        (0, {"neuron": 8}, "no neuron 8"),
    ]:
        with pytest.raises(ji.InputError, match=message):
            ji.lens.neurons(model, layer, **options)


def test_head_scores_are_those_of_the_layers_with_attention():
    model = tiny.load("qwen3_5_text")
    scores = ji.lens.head_scores(model, n=2, length=3)
    assert scores.layer.values.tolist() == [1] and scores.sizes["head"] == 4
    prompts = model.tokenize(ji.tasks.induction(model, 2, length=3, seed=0).prompts)
    patterns = np.array([Plain(model).cache(prompt)["pattern", 1] for prompt in prompts])
    expected = patterns[:, [-2, -1], :, [-3, -2]].mean((0, 1))
    np.testing.assert_allclose(scores.previous_token.sel(layer=1), expected, atol=1e-5)


def test_under_a_cap_the_other_parts_sum_to_the_logit_before_it():
    model = tiny.load("gemma2")
    before = centre(8 * np.arctanh(last_logits(model) / 8))[[0, 1], [8, 14]]
    parts = ji.lens.direct_attribution(model, PROMPTS, [8, 14])
    np.testing.assert_allclose(parts.logit - parts.cap, before, atol=1e-4)
    assert abs(parts.cap).max() > 0.5


def test_each_head_and_neuron_gets_its_own_share():
    model = tiny.load("gpt2")
    outer, final = model.network.outer, last_values(model, "resid_post", 2)
    columns = np.asarray(outer["embed"])[ANSWERS] - np.asarray(outer["embed"])[DISTRACTORS]
    gain = np.asarray(outer["final_norm"]) / np.sqrt(final.var(-1, keepdims=True) + 1e-5)
    heads, post = last_values(model, "head_out", 1), last_values(model, "mlp_post", 1)
    neurons = post[..., None] * np.asarray(model.network.blocks[1]["down"])
    parts = ji.lens.direct_attribution(model, PROMPTS, ANSWERS, DISTRACTORS, by_neuron=True)
    for found, outputs in [(parts.heads, heads), (parts.neurons, neurons)]:
        expected = np.einsum("pie,pe->ip", centre(outputs), gain * columns)
        np.testing.assert_allclose(found.sel(layer=1), expected, atol=1e-5)


def test_tokens_are_read_and_shown_as_text():
    model = ji.load("embedded")
    stream = model.record("12+34=", ji.at("resid_post", layer=-1, position=-1))
    assert ji.lens.residual(model, stream, top=1).token.item() == "46"
    assert ji.lens.neurons(model, 0, tokens=["46", "7"]).token.values.tolist() == ["46", "7"]
    with pytest.raises(ji.InputError, match="3 tokens"):
        ji.lens.neurons(model, 0, tokens=["1+2"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: ji.lens.neurons(m, 3), "no layer 3"),
        (lambda m: ji.lens.neurons(m, 0, [48]), "no neuron 48"),
        (lambda m: ji.lens.neurons(m, 0, tokens=[101]), "no token id 101"),
        (lambda m: ji.lens.neurons(m, 0, tokens=["a"]), "no tokenizer"),
        (lambda m: ji.lens.neurons(m, 0, top=0), "from 1 to 101"),
        (lambda m: ji.lens.residual(m, ji.named(np.ones(48), "neuron")), "`embed` axis of 32"),
        (lambda m: ji.lens.direct_attribution(m, PROMPTS, [[1, 2], [3]]), "one token"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ji.InputError, match=message):
        call(tiny.load("llama"))
