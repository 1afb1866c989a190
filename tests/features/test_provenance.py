"""Dictionaries that were trained on a processed, scaled or other model than the one that we run."""

import json
import shutil

import numpy as np
import pytest
import tiny
from plain import Plain
from safetensors.numpy import save_file

import jaxinterp as ji
from jaxinterp.nn.attaching import attached
from jaxinterp.storage.identity import digest, weights_digest

TOKENS, WIDTH, SIZE = [5, 9, 2, 77, 31, 8], 32, 12
HOOKS = {
    "resid_post": "blocks.1.hook_resid_post",
    "attn_in": "blocks.1.attn.hook_in",
    "z": "blocks.1.attn.hook_z",
    "mlp_in": "blocks.1.mlp.hook_in",
    "mlp_out": "blocks.1.hook_mlp_out",
    "normalized": "blocks.1.ln2.hook_normalized",
}
STEPS = ("fold_ln", "center_writing_weights", "fold_value_biases")
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    name: (0.3 * RANDOM.standard_normal(shape)).astype(np.float32)
    for name, shape in {
        "W_enc": (WIDTH, SIZE),
        "b_enc": SIZE,
        "W_dec": (SIZE, WIDTH),
        "b_dec": WIDTH,
    }.items()
}


def saved(folder, reads, writes=None, steps=None, version=None, skip=None, **config):
    """A folder as SAELens writes it, for a model that was loaded with these `steps` on."""
    config |= {"d_in": WIDTH, "d_sae": SIZE, "hook_name": HOOKS[reads]}
    config["sae_lens_training_version"] = version
    if writes is not None:
        config = {"architecture": "transcoder", "hook_name_out": HOOKS[writes], **config}
    if steps is not None:
        config["model_from_pretrained_kwargs"] = dict.fromkeys(steps, True)
    (folder / "cfg.json").write_text(json.dumps(config))
    weights = WEIGHTS if skip is None else WEIGHTS | {"W_skip": skip}
    save_file(weights, folder / "sae_weights.safetensors")
    return folder


def processed(family, steps):
    """The plain model, with its weights rewritten as TransformerLens rewrites them."""
    plain = Plain(tiny.load(family))
    spec = plain.spec
    mlp_norm = "attn_norm" if spec.wiring == "parallel_one_norm" else "mlp_norm"
    readers = dict.fromkeys("qkv", "attn_norm") | dict.fromkeys(("gate", "up"), mlp_norm)
    suffix, unit = ("_less_one", 0) if spec.gains_less_one else ("", 1)
    for w in plain.blocks if "fold_ln" in steps else ():
        for name in readers.keys() & w.keys():
            shift = w.get(f"{readers[name]}_bias", np.zeros(WIDTH)) @ w[name]
            w[f"{name}_bias"] = w.get(f"{name}_bias", 0) + shift
            w[name] = (w[readers[name] + suffix] + 1 - unit)[:, None] * w[name]
        for norm in ("attn_norm", mlp_norm):
            w[norm + suffix], w[f"{norm}_bias"] = np.full(WIDTH, unit), 0
    for w in plain.blocks if "fold_value_biases" in steps else ():
        by_head = w.pop("v_bias").reshape(spec.kv_heads, -1).repeat(spec.heads // spec.kv_heads, 0)
        w["o_bias"] = w.get("o_bias", 0) + by_head.ravel() @ w["o"]
    if "center_writing_weights" in steps and spec.norm == "layer":
        for w in (plain.outer, *plain.blocks):
            for name in w.keys() & {"embed", "positions", "o", "o_bias", "down", "down_bias"}:
                w[name] = w[name] - w[name].mean(-1, keepdims=True)
    return plain


def assert_as_in_training(family, dictionary, steps, reads, writes=None, scale=1, k=SIZE):
    """Its features, and the last stream once they are zeroed, are those of the processed model."""
    trained = processed(family, steps)
    inputs = scale * trained.cache(TOKENS)[reads, 1].reshape(len(TOKENS), -1)
    before = (inputs - (0 if writes else WEIGHTS["b_dec"])) @ WEIGHTS["W_enc"] + WEIGHTS["b_enc"]
    features = np.maximum(before, 0) * (before >= np.sort(before)[:, [-k]])
    assert 0.1 < (features > 0).mean() < 0.9

    def last_stream(plain, site, edit):
        seen = {}

        def hook(name, layer, value):
            seen[name] = edit(value) if (name, layer) == (site, 1) else value
            return seen[name]

        plain.logits(TOKENS, hook)
        return seen["final_norm"]

    change = features @ WEIGHTS["W_dec"] / scale
    expected = last_stream(trained, writes or reads, lambda x: x - change.reshape(x.shape))
    ours = Plain(tiny.load(family).attach(dictionary))
    np.testing.assert_allclose(ours.cache(TOKENS)["features", 1], features, atol=1e-4)
    np.testing.assert_allclose(last_stream(ours, "features", np.zeros_like), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "steps", "reads", "writes"),
    [
        ("gpt2", STEPS[2:], "z", None),
        ("gpt2", STEPS[:1], "z", None),
        ("gpt2", STEPS, "z", None),
        ("gptj", STEPS, "z", None),
        ("qwen2", STEPS, "z", None),
        ("gpt2", STEPS, "resid_post", None),
        ("gpt_neox", STEPS, "mlp_out", None),
        ("llama", STEPS[1:2], "resid_post", None),
        ("gpt2", STEPS, "attn_in", None),
        ("gpt2", STEPS, "attn_in", "z"),
        ("gpt2", STEPS, "mlp_in", "mlp_out"),
        ("gptj", STEPS, "mlp_in", None),
        ("gemma2", STEPS[:1], "mlp_in", "mlp_out"),
    ],
)
def test_a_dictionary_reads_what_the_processed_model_gave_it(
    tmp_path, family, steps, reads, writes
):
    dictionary = ji.features.load(saved(tmp_path, reads, writes, steps))
    assert_as_in_training(family, dictionary, steps, reads, writes)


def test_a_skip_connection_and_the_bias_rebuild_the_same_output_after_folding(tmp_path):
    skip = WEIGHTS["W_enc"] @ WEIGHTS["W_dec"]
    saved(tmp_path, "mlp_in", "mlp_out", STEPS[:1], skip=skip, architecture="skip_transcoder")
    ours = Plain(tiny.load("gpt2").attach(ji.features.load(tmp_path)))
    block, inputs = ours.blocks[1], processed("gpt2", STEPS[:1]).cache(TOKENS)["mlp_in", 1]
    rebuilt = ours.cache(TOKENS)["mlp_in", 1] @ block["features/skip"]
    expected = inputs @ skip.T + WEIGHTS["b_dec"]
    np.testing.assert_allclose(rebuilt + block["features/decoder_bias"], expected, atol=1e-4)


@pytest.mark.parametrize("version", [None, "3.18.2"])
@pytest.mark.parametrize(("reads", "option"), [("resid_post", "centre"), ("z", "folded")])
def test_an_old_config_that_is_silent_needs_an_answer_where_it_matters(
    tmp_path, version, reads, option
):
    saved(tmp_path, reads, steps=(), version=version)
    with pytest.raises(ji.InputError, match=f"does not say.*{option}=True"):
        tiny.load("gpt2").attach(ji.features.load(tmp_path))
    for answer, steps in ((True, STEPS), (False, ())):
        assert_as_in_training("gpt2", ji.features.load(tmp_path, **{option: answer}), steps, reads)
    assert_as_in_training("llama", ji.features.load(tmp_path), (), reads)


@pytest.mark.parametrize("said", [{"version": "5.3.0"}, {"model_class_name": "TransformerBridge"}])
def test_a_recent_config_that_is_silent_means_the_published_weights(tmp_path, said):
    for reads in ("resid_post", "z"):
        assert_as_in_training("gpt2", ji.features.load(saved(tmp_path, reads, **said)), (), reads)


def test_the_users_centre_overrides_the_config_but_only_at_the_stream(tmp_path):
    dictionary = ji.features.load(saved(tmp_path, "resid_post", steps=STEPS), centre=False)
    assert_as_in_training("gpt2", dictionary, (), "resid_post")
    with pytest.raises(ji.InputError, match="'z', which is never centred"):
        ji.features.load(saved(tmp_path, "z"), centre=True)


def test_a_layer_norms_hook_is_ambiguous_unless_it_was_folded(tmp_path):
    model = tiny.load("gpt2")
    saved(tmp_path, "normalized", "mlp_out", version="5.3.0")
    with pytest.raises(ji.InputError, match="site='mlp_in'"):
        model.attach(ji.features.load(tmp_path))
    dictionary = ji.features.load(tmp_path, site="mlp_in")
    assert_as_in_training("gpt2", dictionary, (), "mlp_in", "mlp_out")
    folded = ji.features.load(saved(tmp_path, "normalized", "mlp_out", STEPS))
    assert model.attach(folded).spec.dictionaries[0].reads == "mlp_normalized"


def test_processing_that_cannot_be_undone_is_refused(tmp_path):
    with pytest.raises(ji.InputError, match="refactor_factored_attn_matrices"):
        ji.features.load(saved(tmp_path, "z", steps=["refactor_factored_attn_matrices"]))
    saved(tmp_path, "z", steps=STEPS, normalize_activations="layer_norm")
    with pytest.raises(ji.InputError, match="normalizes each token"):
        tiny.load("gpt2").attach(ji.features.load(tmp_path))


@pytest.mark.parametrize("spelling", [True, "expected_average_only_in"])
def test_a_factor_that_the_files_lack_must_be_given(tmp_path, spelling):
    saved(tmp_path, "resid_post", normalize_activations=spelling)
    for scale in (None, 0, "2", np.nan):
        with pytest.raises(ji.InputError, match="input_scale="):
            ji.features.load(tmp_path, input_scale=scale)
    dictionary = ji.features.load(tmp_path, input_scale=0.4)
    assert_as_in_training("llama", dictionary, (), "resid_post", scale=0.4)


def test_a_top_k_transcoder_keeps_its_largest_features(tmp_path):
    saved(tmp_path, "mlp_in", "mlp_out", version="6.61.5", architecture="topk_transcoder", k=3)
    assert_as_in_training("llama", ji.features.load(tmp_path), (), "mlp_in", "mlp_out", k=3)


def test_what_changes_no_feature_changes_no_hash(tmp_path):
    model, loaded = tiny.load("llama"), ji.features.load(saved(tmp_path, "z", model_name="llama"))
    biases = {"encoder_bias": WEIGHTS["b_enc"], "decoder_bias": WEIGHTS["b_dec"]}
    by_hand = ji.features.Dictionary(
        WEIGHTS["W_enc"], WEIGHTS["W_dec"], site="z", layer=1, subtract_bias=True, **biases
    )
    assert digest(loaded) == digest(by_hand) != digest(ji.features.load(tmp_path, input_scale=2))
    assert len({weights_digest(model.attach(each).network) for each in (loaded, by_hand)}) == 1


@pytest.mark.parametrize(
    ("trained_on", "name", "is_same"),
    [
        ("gpt2-small", "openai-community/gpt2", True),
        ("pythia-70m-deduped", "EleutherAI/pythia-70m-deduped@step1000 (edited)", True),
        ("Llama-3-8B", "meta-llama/Meta-Llama-3-8B", True),
        ("gemma-v3-1b-pt", "google/gemma-3-1b-pt", True),
        ("pythia-70m-deduped", "EleutherAI/pythia-70m", False),
        ("gemma-2-2b", "google/gemma-2-2b-it", False),
        ("gpt2-small", "embedded", False),
        ("meta-llama/Llama-3.2-1B", "./final", True),
        ("meta-llama/Llama-3.2-1B", "./Llama-3.2-1B-Instruct", False),
        ("gpt2-small", "./final", False),
        ("./start", "./final", False),
    ],
)
def test_a_dictionary_of_another_model_is_refused_unless_the_user_insists(
    tmp_path, monkeypatch, trained_on, name, is_same
):
    monkeypatch.chdir(tmp_path)
    for folder in ("start", "final", "Llama-3.2-1B-Instruct"):
        (tmp_path / folder).mkdir()
    network = tiny.load("llama").network
    saved(tmp_path, "resid_post", model_name=trained_on)
    if not is_same:
        with pytest.raises(ji.InputError, match=f"trained on '{trained_on}'.*any_model=True"):
            attached(network, ji.features.load(tmp_path), "features", name)
    dictionary = ji.features.load(tmp_path, any_model=not is_same)
    assert attached(network, dictionary, "features", name).spec.dictionaries


def test_sparsify_and_gemma_scope_name_their_model_too(tmp_path):
    references = tiny.REFERENCES / "dictionaries"
    shutil.copytree(references / "sparsify/topk", tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text('{"model": "google/gemma-2-2b"}')
    scope = references / "gemma-scope-2b-pt-res/layer_1/width_16k/average_l0_7"
    network = tiny.load("gemma2").network
    for dictionary in map(ji.features.load, (tmp_path / "layers.1", scope)):
        attached(network, dictionary, "features", "google/gemma-2-2b")
        with pytest.raises(ji.InputError, match="trained on"):
            attached(network, dictionary, "features", "google/gemma-2-2b-it")


def test_attach_compares_the_models_name(tmp_path):
    saved(tmp_path, "resid_post", model_name="gpt2-small")
    with pytest.raises(ji.InputError, match="trained on 'gpt2-small'"):
        tiny.load("llama").attach(ji.features.load(tmp_path))
