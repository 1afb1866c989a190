"""Reading configs and weights from a folder, sound or not."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import zipfile
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import jaxinterp as ji
from jaxinterp.loading import networks, tensors
from jaxinterp.loading.families import make_spec
from jaxinterp.loading.networks import (
    abstract_network,
    card_spec,
    describe,
    load_model,
    random_network,
)
from jaxinterp.loading.steps import order_steps
from jaxinterp.loading.weights import export

PICKLES = tiny.REFERENCES / "pickles"
UP = "model.layers.1.mlp.up_proj.weight"
LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
BY_KIND = {"full_attention": LINEAR | {"rope_theta": 7.0}, "sliding_attention": {"rope_theta": 9.0}}


def config_of(name):
    return json.loads((tiny.folder(name) / "config.json").read_text())


def weights_of(name):
    return load_file(tiny.folder(name) / "model.safetensors")


def write(folder, name, weights=None, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(name) | changes))
    if weights is not None:
        save_file(weights, folder / "model.safetensors")
    return folder


def write_shards(folder, weights):
    places = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(weights)}
    for file in set(places.values()):
        save_file({key: weights[key] for key in weights if places[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def assert_loads_as(folder, name):
    ours, expected = load_model(folder)[0], load_model(tiny.folder(name))[0]
    jax.tree.map(np.testing.assert_array_equal, ours, expected)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("gpt_neox", {"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ("llama", {"rope_scaling": LINEAR, "rope_parameters": {"rope_theta": 7.0}}, "drops"),
        ("gpt_neox", {"rope_scaling": LINEAR, "rope_parameters": {"rope_theta": 7.0}}, "drops"),
        ("gemma3_text", {"rope_scaling": {"type": "yarn"}, "rope_parameters": BY_KIND}, "both"),
        ("gpt_neox", {"rope_theta": 7.0}, "rope_theta = 7.0.*uses 500"),
        ("gpt_neox", {"partial_rotary_factor": 1.0}, "partial_rotary_factor = 1.0.*uses 0.5"),
        ("gpt_neox", {"head_dim": 4}, "head_dim = 4"),
        ("olmo3", {"rope_theta": 7.0}, "rope_theta = 7.0.*uses 500000"),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ("llama", {"model_type": "mamba"}, "'mamba'"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ("qwen3", {"num_experts": 8}, "mixture of experts"),
        ("olmo2", {"clip_qkv": 8.0}, "clip_qkv"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("llama", {"hidden_act": "relu2"}, "'relu2'"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"num_key_value_heads": 3}, "3 heads do not divide"),
        ("llama", {"hidden_size": "32"}, "hidden_size = '32'"),
        ("llama", {"hidden_size": None}, "lacks 'hidden_size'"),
        ("llama", {"tie_word_embeddings": "false"}, "true or false"),
        ("olmo3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("gptj", {"rotary_dim": 64}, "rotary_dim"),
        ("llama", {"final_logit_softcapping": 30.0}, "capped logits"),
        ("gemma2", {"attn_logit_softcapping": 0}, "above 0"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "capped attention scores"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "later tokens"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "keyed by"),
        ("gemma3-multimodal", {"quantization_config": {"bits": 4}}, "quantized"),
        ("gemma3-multimodal", {"text_config": {"final_logit_softcapping": 30}}, "ignores it"),
    ],
)
def test_a_config_that_we_would_compute_wrongly_is_refused_by_name(name, changes, named):
    with pytest.raises(ji.InputError, match=named):
        make_spec(config_of(name) | changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {"num_attention_heads": 2}),
        ("gptj", {"num_hidden_layers": 2, "max_position_embeddings": 9, "hidden_size": 64}),
        ("llama", {"rope_theta": 7.0, "rope_parameters": {"rope_theta": 9.0}}),
        ("llama", {"rope_scaling": YARN, "rope_parameters": LINEAR}),
        ("gpt_neox", {"rope_theta": 500, "rope_scaling": LINEAR}),
        ("olmo3", {"rope_theta": 3.0, "rope_scaling": YARN, "rope_parameters": BY_KIND}),
        ("gemma3_text", {"rope_scaling": YARN, "rope_parameters": BY_KIND}),
        *(
            (name, {"rope_scaling": YARN, "original_max_position_embeddings": 64})
            for name in ("llama", "gpt_neox", "olmo3", "gemma3_text")
        ),
    ],
)
def test_of_two_keys_for_one_setting_the_one_that_transformers_reads_wins(name, changes):
    from transformers import AutoConfig

    config = config_of(name) | changes
    theirs = AutoConfig.for_model(**copy.deepcopy(config))
    if hasattr(theirs, "rope_parameters"):
        theirs.standardize_rope_params()  # as its models do before they read them
    overridden = ("rope_theta", "original_max_position_embeddings")
    resolved = {key: value for key, value in theirs.to_dict().items() if key not in overridden}
    assert make_spec(config) == make_spec(resolved) != make_spec(config_of(name))


def test_olmo3_scales_only_its_full_layers_when_rope_parameters_is_flat():
    config = config_of("olmo3")
    flat = config | {"rope_scaling": None, "rope_parameters": config["rope_scaling"]}
    assert make_spec(flat) == make_spec(config)


def test_harmless_keys_buffers_and_a_missing_prefix_are_ignored(tmp_path):
    weights = {k.removeprefix("transformer."): v for k, v in weights_of("gpt2").items()}
    weights |= {
        "h.0.attn.bias": np.ones((1, 1, 8, 8), bool),
        "h.0.attn.masked_bias": np.array(-np.inf, np.float32),
        "h.0.attn.rotary_emb.inv_freq": np.ones(2, np.float32),
        "lm_head.weight": weights["wte.weight"].astype(np.float32),
    }
    assert_loads_as(write(tmp_path, "gpt2", weights, task_specific_params={"a": 1}), "gpt2")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(tmp_path, encoding):
    write(tmp_path, "llama", weights_of("llama"))
    text = json.dumps(config_of("llama"), indent=1)
    (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    assert_loads_as(tmp_path, "llama")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop(UP), f"lacks the weight {UP}"),
        (lambda w: w.pop("lm_head.weight"), "lacks the weight lm_head.weight.*tie_word"),
        (lambda w: w.update({"score.weight": w[UP]}), "unexpected weight score.weight"),
        (lambda w: w.update({UP: w[UP].T.copy()}), rf"{UP}.*\(32, 48\).*\(48, 32\)"),
        (lambda w: w.update({UP: w[UP].astype(np.int8)}), f"{UP}.*I8.*Quantized"),
        (lambda w: w[UP].put(700, np.nan), f"{UP}.*NaN"),
        (lambda w: w["model.norm.weight"].put(31, np.inf), "model.norm.weight.*infinity"),
    ],
)
def test_a_bad_weight_is_refused_by_name(tmp_path, change, message):
    change(weights := weights_of("llama"))
    with pytest.raises(ji.InputError, match=message):
        load_model(write(tmp_path, "llama", weights))


def test_a_tied_config_with_another_unembedding_is_refused(tmp_path):
    with pytest.raises(ji.InputError, match=r"lm_head\.weight differs"):
        load_model(write(tmp_path, "llama", weights_of("llama"), tie_word_embeddings=True))


@pytest.mark.parametrize(
    ("name", "original", "file"),
    [
        ("llama", tiny.folder("llama") / "model.safetensors", "model.safetensors"),
        ("gpt2", PICKLES / "gpt2-legacy.bin", "pytorch_model.bin"),
        ("gpt_neox", PICKLES / "gpt_neox-1.bin", "pytorch_model.bin"),
    ],
)
def test_a_file_cut_anywhere_is_refused(tmp_path, name, original, file):
    data = original.read_bytes()
    write(tmp_path, name)
    for length in [0, 5, *np.random.default_rng(0).integers(len(data) - 200, size=20)]:
        (tmp_path / file).write_bytes(data[:length])
        with pytest.raises(ji.InputError, match=f"{file} is damaged"):
            load_model(tmp_path)


def test_a_truncated_weight_and_an_lfs_pointer_are_named(tmp_path):
    path = write(tmp_path, "llama", weights_of("llama")) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ji.InputError, match=r"model\.norm\.weight is truncated"):
        load_model(tmp_path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ji.InputError, match="git lfs pull"):
        load_model(tmp_path)


def test_shards_load_unless_a_single_file_beside_them_differs(tmp_path):
    weights = weights_of("llama")
    write_shards(write(tmp_path, "llama"), weights)
    assert_loads_as(tmp_path, "llama")
    assert_loads_as(write(tmp_path, "llama", weights), "llama")
    with pytest.raises(ji.InputError, match=r"both model\.safetensors and the shards"):
        load_model(write(tmp_path, "llama", weights | {UP: 2 * weights[UP]}))
    (tmp_path / "model-1.safetensors").unlink()
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ji.InputError, match=r"lacks model-1\.safetensors"):
        load_model(tmp_path)


def test_pickled_shards_beside_a_different_safetensors_file_are_refused(tmp_path):
    shutil.copytree(PICKLES, tmp_path, dirs_exist_ok=True)
    weights = weights_of("gpt_neox")
    assert_loads_as(write(tmp_path, "gpt_neox", weights), "gpt_neox")
    with pytest.raises(ji.InputError, match="different weights"):
        load_model(write(tmp_path, "gpt_neox", {key: 2 * w for key, w in weights.items()}))


@pytest.mark.parametrize("name", ["llama", "gemma3-multimodal"])
@pytest.mark.parametrize("file", ["trained.safetensors", "trained.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_the_ones_read(tmp_path, name, file):
    weights = weights_of(name)
    write(tmp_path, name, {key: 2 * w for key, w in weights.items()}, transformers_weights=file)
    with pytest.raises(ji.InputError, match=f"lacks {file}, which transformers_weights"):
        load_model(tmp_path)
    save_file(weights, tmp_path / "trained.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "trained.safetensors")}
    (tmp_path / "trained.safetensors.index.json").write_text(json.dumps(index))
    assert_loads_as(tmp_path, name)


@pytest.mark.parametrize("deleted", ["model-*.safetensors", "model-1.safetensors"])
def test_a_single_file_stands_in_for_deleted_shards_with_a_warning(tmp_path, deleted):
    weights = weights_of("llama")
    write_shards(write(tmp_path, "llama", weights), {key: 2 * w for key, w in weights.items()})
    for path in tmp_path.glob(deleted):
        path.unlink()
    with pytest.warns(UserWarning, match=r"lacks model-.*Using model\.safetensors"):
        assert_loads_as(tmp_path, "llama")


def test_weights_are_read_in_parallel_and_only_a_few_ahead(monkeypatch):
    expected, read, put = load_model(tiny.folder("llama"))[0], tensors.Tensor.read, jax.device_put
    both, started, ahead = threading.Barrier(2, timeout=30), [], []

    def reading(tensor, *arguments):
        started.append(tensor.name)
        if tensor.name in ("model.embed_tokens.weight", "model.norm.weight"):
            both.wait()  # passes only if the two are read at once
        return read(tensor, *arguments)

    def putting(value):
        ahead.append(len(started) - len(ahead))
        return put(value)

    monkeypatch.setattr(networks, "THREADS", 2)
    monkeypatch.setattr(tensors.Tensor, "read", reading)
    monkeypatch.setattr(jax, "device_put", putting)
    jax.tree.map(np.testing.assert_array_equal, load_model(tiny.folder("llama"))[0], expected)
    assert len(ahead) == 30 and max(ahead) <= 5


def test_float64_holds_when_only_the_callers_thread_has_it_on():
    with jax.enable_x64():
        assert load_model(tiny.folder("llama"), dtype="float64")[0].dtype == np.float64


def test_a_legacy_pickle_with_shared_storage_loads(tmp_path):
    shutil.copy(PICKLES / "gpt2-legacy.bin", tmp_path / "pytorch_model.bin")
    assert_loads_as(write(tmp_path, "gpt2"), "gpt2")


def test_zipped_pickle_shards_with_strided_tensors_load(tmp_path):
    shutil.copytree(PICKLES, tmp_path, dirs_exist_ok=True)
    assert_loads_as(write(tmp_path, "gpt_neox"), "gpt_neox")


@pytest.mark.parametrize("zipped", [False, True])
def test_a_pickle_that_names_a_function_is_refused_and_never_run(tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path, data = write(tmp_path, "llama") / "pytorch_model.bin", pickle.dumps(MakesFolder())
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", data)
    else:
        path.write_bytes(data)
    with pytest.raises(ji.InputError, match="mkdir, which is not a plain tensor"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["gpt_neox", "gpt2", "llama"])
def test_slabs_of_any_size_give_the_same_weights(monkeypatch, name):
    expected = load_model(tiny.folder(name))[0]
    monkeypatch.setattr(tensors, "SLAB", 100)
    jax.tree.map(np.testing.assert_array_equal, load_model(tiny.folder(name))[0], expected)


def test_bfloat16_is_read_and_given_on_request(tmp_path):
    rounded = load_model(tiny.folder("llama"), dtype="bfloat16")[0]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(rounded)} == {"bfloat16"}
    stored = {key: value.astype(jnp.bfloat16) for key, value in weights_of("llama").items()}
    widened = load_model(write(tmp_path, "llama", stored))[0]
    assert widened.dtype == np.float32
    np.testing.assert_array_equal(widened.blocks[1]["up"], stored[UP].T.astype(np.float32))
    np.testing.assert_array_equal(rounded.blocks[1]["up"], stored[UP].T)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (tiny.folder("llama"), {"dtype": "int8"}, "float32, bfloat16"),
        (tiny.folder("llama"), {"dtype": "float64"}, "JAX_ENABLE_X64"),
        (tiny.folder("llama"), {"revision": 1000}, "such as 'step1000'"),
        (tiny.folder("llama") / "config.json", {}, "is a file"),
        (tiny.REFERENCES, {}, r"no config\.json"),
        ("./nowhere", {}, "not found"),
        (None, {}, "hub id or a folder"),
        ("embedded", {"revision": "step1001"}, "Did you mean 'step1000'"),
    ],
)
def test_bad_arguments_are_refused(name, options, message):
    with pytest.raises(ji.InputError, match=message):
        load_model(name, **options)


def test_a_folder_is_described_without_a_download():
    assert describe(tiny.folder("llama"))[:3] == (make_spec(config_of("llama")), None, 0)


def test_mixed_keeps_each_weight_in_its_published_type(tmp_path):
    stored = {key: value.astype(jnp.bfloat16) for key, value in weights_of("llama").items()}
    stored[UP] = weights_of("llama")[UP].astype(np.float16)
    stored["model.norm.weight"] = stored["model.norm.weight"].astype(np.float64)
    mixed = load_model(write(tmp_path, "llama", stored), dtype="mixed")[0]
    assert mixed.dtype_name == "mixed" and mixed.dtype == np.float32
    kinds = (
        mixed.blocks[0]["up"].dtype,
        mixed.blocks[1]["up"].dtype,
        mixed.outer["final_norm"].dtype,
    )
    assert kinds == (jnp.bfloat16, np.float16, np.float32)
    wide = load_model(tmp_path)[0]
    for ours, expected in zip(jax.tree.leaves(mixed), jax.tree.leaves(wide), strict=True):
        np.testing.assert_array_equal(np.asarray(ours, np.float32), expected)


def test_mixed_without_weights_is_bfloat16_unless_the_config_says_otherwise(tmp_path):
    write(tmp_path, "llama", weights_of("llama"), dtype=None, torch_dtype="float16")
    spec, _, _, published = describe(tmp_path)
    for network, kind in [
        (random_network(spec, dtype="mixed"), "bfloat16"),
        (abstract_network(spec, "mixed"), "bfloat16"),
        (abstract_network(spec, "mixed", published=published), "float16"),
    ]:
        assert network.mixed and {leaf.dtype.name for leaf in jax.tree.leaves(network)} == {kind}


@pytest.mark.parametrize(
    ("hub_id", "published"),
    [
        ("openai-community/gpt2", 124_439_808),
        ("EleutherAI/pythia-160m", 162_322_944),
        ("EleutherAI/pythia-6.9b", 6_857_302_016),
        ("EleutherAI/gpt-j-6b", 6_050_882_784),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008),
        ("HuggingFaceTB/SmolLM2-360M", 361_821_120),
        ("meta-llama/Meta-Llama-3-8B", 8_030_261_248),
        ("meta-llama/Meta-Llama-3-70B", 70_553_706_496),
        ("Qwen/Qwen2.5-7B", 7_615_616_512),
        ("allenai/Olmo-3-1025-7B", 7_298_011_136),
        ("mistralai/Mistral-7B-v0.1", 7_241_732_096),
        ("google/gemma-2-2b", 2_614_341_888),
        ("google/gemma-3-1b-it", 999_885_952),
        ("google/gemma-3-4b-it", 3_880_263_168),  # the text model alone
    ],
)
def test_each_card_gives_the_published_parameter_count(hub_id, published):
    leaves = jax.tree.leaves(abstract_network(card_spec(hub_id), "bfloat16"))
    assert sum(leaf.size for leaf in leaves) == published


def test_a_random_network_follows_its_seed():
    spec = make_spec(config_of("gpt2"))
    a, again, b = (random_network(spec, seed=seed) for seed in (0, 0, 1))
    jax.tree.map(np.testing.assert_array_equal, a, again)
    matrices = [a.blocks[0]["q"], a.blocks[0]["k"], a.blocks[1]["q"], b.blocks[0]["q"]]
    assert len({np.asarray(matrix).tobytes() for matrix in matrices}) == 4
    assert np.all(np.asarray(a.outer["final_norm"]) == 1)
    assert not np.any(np.asarray(a.outer["final_norm_bias"]))


def test_steps_are_ordered_by_stage_and_then_by_number():
    names = ["step512", "step1000", "stage1-step101000-tokens424B", "stage2-ingredient1-step50"]
    assert [step.name for step in order_steps(["main", *names[::-1], "steps"])] == names
    assert [s.step for s in order_steps(["checkpoint-1000", "checkpoint-500"])] == [500, 1000]


PEAK = """
import sys, jax
from jaxinterp.loading.networks import load_model
def read(key):
    return 1024 * int(open("/proc/self/status").read().split(key)[1].split()[0])
jax.device_put(1.0)
before = read("VmRSS:")
network = load_model(sys.argv[1], dtype="bfloat16").network
assert not {"torch", "transformers"} & sys.modules.keys()
print((read("VmHWM:") - before) / sum(leaf.nbytes for leaf in jax.tree.leaves(network)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_loading_peaks_below_one_and_a_half_times_the_weights(tmp_path):
    # The hardest case: nearly all in one tensor, which is twice as large in its file.
    spec = replace(make_spec(config_of("llama")), vocab=1_000_000, tied=True)
    weights = export(random_network(spec), np.dtype(np.float32))
    write(tmp_path, "llama", weights, vocab_size=spec.vocab, tie_word_embeddings=True)
    command = [sys.executable, "-c", PEAK, tmp_path]
    cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    assert float(subprocess.check_output(command, env=cpu)) < 1.5
