"""The ways in which mixtures and hybrids are stored: fused, in FP8, multimodal and adapted."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import jaxinterp as ji

BLOCK = (5, 12)  # divides no matrix, and one block holds rows of both halves of `gate_up_proj`
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": list(BLOCK)}}
EXPERT = "model.layers.0.mlp.experts.3.up_proj.weight"
SCALES = f"{EXPERT}_scale_inv"


def stored(name):
    return load_file(tiny.folder(name) / "model.safetensors")


def write(folder, name, tensors, **changes):
    folder.mkdir(exist_ok=True)
    config = json.loads((tiny.folder(name) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def fused(tensors):
    """Stack each layer's experts, as transformers holds them."""
    result = {key: value for key, value in tensors.items() if ".experts." not in key}
    for layer in {key.partition(".experts.")[0] for key in tensors.keys() - result.keys()}:
        names = ("w1", "w3", "w2") if "sparse" in layer else ("gate_proj", "up_proj", "down_proj")
        gate, up, down = (
            np.stack([tensors[f"{layer}.experts.{i}.{name}.weight"] for i in range(6)])
            for name in names
        )
        result[f"{layer}.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
        result[f"{layer}.experts.down_proj"] = down
    return result


def quantized(tensors):
    """Give the projections in FP8, and what they stand for, worked out one block at a time."""
    small, plain = dict(tensors), dict(tensors)
    for key in (key for key in tensors if "proj" in key and "visual" not in key):
        whole = tensors[key].astype(np.float32)
        counts = [-(-size // each) for size, each in zip(whole.shape[-2:], BLOCK, strict=True)]
        scales = np.zeros((*whole.shape[:-2], *counts), np.float32)
        small[key], plain[key] = np.zeros(whole.shape, jnp.float8_e4m3fn), np.zeros_like(whole)
        for index in np.ndindex(scales.shape):
            spans = (slice(i * n, (i + 1) * n) for i, n in zip(index[-2:], BLOCK, strict=True))
            block = (*index[:-2], *spans)
            scales[index] = np.abs(whole[block]).max() / 448
            small[key][block] = whole[block] / scales[index]
            plain[key][block] = small[key][block].astype(np.float32) * scales[index]
        small[f"{key}_scale_inv"] = scales
    return small, plain


def assert_same(model, other):
    jax.tree.map(np.testing.assert_array_equal, model.network, other.network)


@pytest.mark.parametrize("name", [*tiny.MIXTURES, "qwen3_5_moe-multimodal"])
def test_fused_experts_are_those_stored_one_by_one(name, tmp_path):
    assert_same(ji.load(write(tmp_path, name, fused(stored(name)))), tiny.load(name))


def test_mixtral_is_read_in_its_newer_spelling(tmp_path):
    tensors = {k.replace("block_sparse_moe", "mlp"): v for k, v in fused(stored("mixtral")).items()}
    assert_same(ji.load(write(tmp_path, "mixtral", tensors)), tiny.load("mixtral"))


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe-multimodal"])
@pytest.mark.parametrize("layout", [dict, fused])
def test_fp8_is_each_block_times_its_scale_and_is_saved_so(name, layout, tmp_path):
    small, plain = quantized(layout(stored(name)))
    small["mtp.fc.weight"] = np.zeros((2, 2), jnp.float8_e4m3fn)  # not read, so it needs no scale
    folder = write(tmp_path / "fp8", name, small, **FP8)
    model = ji.load(write(tmp_path / "plain", name, plain))
    assert_same(ji.load(folder), model)
    mixed = ji.load(folder, dtype="mixed")
    for key in ("q", "gate", "up", "down"):
        expected = np.asarray(model.network.blocks[2][key]).astype(jnp.bfloat16)
        np.testing.assert_array_equal(mixed.network.blocks[2][key], expected, strict=True)
    mixed.save(tmp_path / "saved")
    assert_same(ji.load(tmp_path / "saved", dtype="mixed"), mixed)
    assert "quantization_config" not in (tmp_path / "saved/config.json").read_text()


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (SCALES, None, f"needs the scales {SCALES}"),
        (SCALES, lambda scales: scales.T.copy(), f"{SCALES} .* need floats of shape"),
        (SCALES, lambda scales: scales * np.nan, f"{SCALES} .* NaN or infinity"),
        (SCALES, lambda scales: scales * np.inf, f"{SCALES} .* NaN or infinity"),
        (SCALES, lambda scales: scales * 0, f"{SCALES} .* not all above 0"),
        (SCALES, lambda scales: -scales, f"{SCALES} .* not all above 0"),
        (EXPERT, None, f"lacks the weight {EXPERT}"),
        (EXPERT, lambda values: values.astype(np.float16), f"unexpected weight {SCALES}"),
        (EXPERT, lambda values: values.view(np.int8), "of type I8"),
    ],
)
def test_a_bad_expert_or_scale_is_refused_by_name(key, change, message, tmp_path):
    tensors = stored("olmoe")
    tensors |= quantized({EXPERT: tensors[EXPERT]})[0]
    value = tensors.pop(key)
    tensors |= {} if change is None else {key: change(value)}
    with pytest.raises(ji.InputError, match=message):
        ji.load(write(tmp_path, "olmoe", tensors, **FP8))


def test_fused_experts_that_are_too_few_or_also_apart_are_refused(tmp_path):
    tensors, key = fused(stored("olmoe")), "model.layers.1.mlp.experts.down_proj"
    with pytest.raises(ji.InputError, match=r"lacks the weight .*experts\.5\.down_proj"):
        ji.load(write(tmp_path, "olmoe", tensors | {key: tensors[key][:5]}))
    with pytest.raises(ji.InputError, match="twice"):
        ji.load(write(tmp_path, "olmoe", tensors | stored("olmoe")))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_5_text", {"layer_types": ["full_attention", "mamba", "mamba"]}, "1 has .* 'mamba'"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"num_experts": 6}, "a mixture of experts"),
        ("olmoe", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("olmoe", {"sliding_window": 4}, "sliding_window"),
        ("olmoe", {"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ("olmoe", {"quantization_config": {"quant_method": "fp8"}}, "weight_block_size"),
        ("qwen3_5_moe-multimodal", {"quantization_config": {"quant_method": "gptq"}}, "'gptq'"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(name, changes, message, tmp_path):
    with pytest.raises(ji.InputError, match=message):
        ji.load(write(tmp_path, name, stored(name), **changes))


def adapt(folder, shapes, **settings):
    """Write an adapter of rank 2 beside a model, and give its change to each matrix."""
    rng, factors, changes = np.random.default_rng(0), {}, {}
    for module, (outputs, inputs) in shapes.items():
        a, b = (rng.standard_normal(shape, np.float32) for shape in [(2, inputs), (outputs, 2)])
        factors[f"base_model.model.{module}.lora_A.weight"] = a
        factors[f"base_model.model.{module}.lora_B.weight"] = b
        changes[f"{module}.weight"] = 3 * b @ a
    save_file(factors, folder / "adapter_model.safetensors")
    settings |= {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "base_model_name_or_path": "./gone"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return changes


@pytest.mark.parametrize("name", ["qwen3_5_moe-multimodal", "mixtral"])
def test_an_adapter_is_merged_into_every_kind_of_matrix(name, tmp_path):
    tensors = {key: value.astype(np.float32) for key, value in stored(name).items()}
    matrices = (key for key in tensors if re.search(r"layers.*weight", key))
    shapes = {key[:-7]: tensors[key].shape for key in matrices if tensors[key].ndim == 2}
    changes = adapt(write(tmp_path / "adapted", name, fused(tensors)), shapes)
    merged = {key: value + changes.get(key, 0) for key, value in tensors.items()}
    jax.tree.map(
        lambda ours, expected: np.testing.assert_allclose(ours, expected, atol=1e-5),
        ji.load(tmp_path / "adapted").network,
        ji.load(write(tmp_path / "merged", name, merged)).network,
    )


@pytest.mark.parametrize(
    ("module", "settings", "message"),
    [
        ("mlp.experts", {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ("mlp.experts", {}, "not a matrix of the model"),
        ("linear_attn.conv1d", {}, "not a matrix of the model"),
    ],
)
def test_an_adapter_of_stacked_experts_or_a_convolution_is_refused(
    module, settings, message, tmp_path
):
    write(tmp_path, "qwen3_5_moe_text", fused(stored("qwen3_5_moe_text")))
    adapt(tmp_path, {f"model.layers.0.{module}": (32, 8)}, **settings)
    with pytest.raises(ji.InputError, match=message):
        ji.load(tmp_path)
