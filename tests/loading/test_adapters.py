"""LoRA adapters, against the logits that peft gives with each attached."""

import json
import shutil

import fake_hub
import jax
import numpy as np
import pytest
import tiny
from huggingface_hub import constants
from plain import Plain
from safetensors.numpy import load_file, save_file

import jaxinterp as ji
from jaxinterp.loading import sources
from jaxinterp.loading.networks import describe, load_model
from jaxinterp.loading.weights import WeightFiles

ADAPTERS = tiny.REFERENCES / "adapters"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def copy(name, folder, *, with_base=False, **changes):
    config = json.loads((ADAPTERS / name / "adapter_config.json").read_text())
    base = tiny.folder(config["base_model_name_or_path"])
    if with_base:
        shutil.copytree(base, folder, dirs_exist_ok=True)
    shutil.copytree(ADAPTERS / name, folder, dirs_exist_ok=True)
    config |= {"base_model_name_or_path": "./gone" if with_base else str(base), **changes}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def assert_as_peft(model, name):
    reference = np.load(ADAPTERS / name / "reference.npz")
    ours = Plain(model).logits(reference["tokens"][0].tolist())
    np.testing.assert_allclose(ours, reference["logits"][0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", sorted(path.name for path in ADAPTERS.iterdir()))
def test_an_adapter_alone_is_merged_into_its_base_as_peft_applies_it(tmp_path, name):
    model = ji.load(copy(name, tmp_path))
    assert_as_peft(model, name)
    assert describe(tmp_path).spec == model.spec


def test_an_adapter_beside_full_weights_is_merged_into_those(tmp_path):
    assert_as_peft(ji.load(copy("patterns", tmp_path, with_base=True)), "patterns")


def test_an_adapter_on_the_hub_loads_and_then_works_offline(tmp_path, monkeypatch):
    folder = copy(
        "patterns", tmp_path / "adapter", base_model_name_or_path=fake_hub.REPO, revision="base"
    )
    with fake_hub.serve(monkeypatch, tmp_path / "cache") as hub:
        hub.add("main", folder)
        hub.add("base", tiny.folder("llama"))
        files = (
            hub.revisions["main"]["adapter_model.safetensors"],
            hub.revisions["base"]["model.safetensors"],
        )
        assert describe(fake_hub.REPO).download_bytes == sum(map(len, files))
        assert_as_peft(ji.load(fake_hub.REPO), "patterns")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert_as_peft(ji.load(fake_hub.REPO), "patterns")


def test_a_merged_weight_is_not_rounded_in_mixed_and_is_with_a_warning_in_bfloat16(tmp_path):
    wide, mixed = (load_model(copy("patterns", tmp_path), dtype=d)[0] for d in ("float32", "mixed"))
    assert (mixed.blocks[0]["q"].dtype, mixed.blocks[0]["k"].dtype) == (np.float32, np.float16)
    for ours, expected in zip(jax.tree.leaves(mixed), jax.tree.leaves(wide), strict=True):
        np.testing.assert_array_equal(ours, expected)
    with pytest.warns(UserWarning, match="rounds its smaller changes away"):
        load_model(tmp_path, dtype="bfloat16")


@pytest.mark.parametrize("name", ["fused-by-head", "fan-in-fan-out", "patterns"])
def test_a_shard_of_a_merged_weight_is_that_part_of_the_whole(tmp_path, name):
    files = sources.fetch(sources.open_source(copy(name, tmp_path), None))
    stored = WeightFiles(files.spec, files.weights, files.label)
    for index in [np.s_[:, 8:16], np.s_[16:32, :]]:
        whole, part = (stored.read(1, "v", i, np.dtype("float32")) for i in ((), index))
        np.testing.assert_allclose(part, whole[index], atol=1e-6, rtol=0)


def test_a_series_tells_apart_adapters_of_one_base(tmp_path):
    for step, alpha in ((1, 3), (2, 6)):
        copy("patterns", tmp_path / f"checkpoint-{step}", lora_alpha=alpha)
    with pytest.warns(UserWarning, match="Duplicated"):  # the matrices that no adapter changes
        found = ji.checkpoints.run(tmp_path, lambda m: float(m.network.blocks[0]["q"][0, 0]))
    base = float(tiny.load("llama").network.blocks[0]["q"][0, 0])
    np.testing.assert_allclose(found[1] - base, 2 * (found[0] - base), rtol=1e-4)
    assert found[0] != base and "all" not in str(found["duplicate"].values[1]).split()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3"}, "kind IA3"),
        ({"peft_type": "PREFIX_TUNING"}, "kind PREFIX_TUNING"),
        ({"use_dora": True}, "use_dora"),
        ({"use_something_new": True}, "use_something_new"),
        ({"arrow_config": {"top_k": 2}}, "arrow_config"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"r": 4}, "rank of 4"),
        ({"lora_alpha": "16"}, "adapter_config.json.*lora_alpha = '16'"),
        ({"rank_pattern": {"(": 2}}, "regular expressions"),
        ({"base_model_name_or_path": None}, "lacks 'base_model_name_or_path'"),
        ({"base_model_name_or_path": "/gone/base"}, "adapter for /gone/base.*not found"),
        ({"base_model_name_or_path": str(ADAPTERS / "patterns")}, "holds an adapter itself"),
        ({"base_model_name_or_path": str(tiny.folder("gpt2"))}, "not a matrix of the model"),
    ],
)
def test_an_adapter_that_we_would_merge_wrongly_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(ji.InputError, match=named):
        ji.load(copy("patterns", tmp_path, **changes))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda w: w.clear(), "has no weights"),
        (lambda w: w.pop(f"{Q}.lora_B.weight"), "only one of lora_A and lora_B"),
        (lambda w: w[f"{Q}.lora_A.weight"].put(3, np.nan), "lora_A.*NaN"),
        (lambda w: w.update({f"{Q}.lora_magnitude_vector": np.ones(32)}), "lora_magnitude_vector"),
        (lambda w: w.update({"base_model.model.score.weight": np.ones((2, 32))}), "score.weight"),
        (lambda w: w.update({"base_model.model.model.norm.weight": np.ones(3)}), r"shape \(3,\)"),
    ],
)
def test_a_bad_weight_of_an_adapter_is_refused_by_name(tmp_path, change, named):
    file = copy("patterns", tmp_path) / "adapter_model.safetensors"
    change(weights := load_file(file))
    save_file(weights, file)
    with pytest.raises(ji.InputError, match=named):
        ji.load(tmp_path)


def test_half_of_an_adapter_is_never_passed_over_in_silence(tmp_path):
    (copy("patterns", tmp_path, with_base=True) / "adapter_config.json").unlink()
    with pytest.raises(ji.InputError, match=r"no adapter_config\.json"):
        ji.load(tmp_path)
    (copy("patterns", tmp_path, with_base=True) / "adapter_model.safetensors").unlink()
    with pytest.raises(ji.InputError, match=r"no adapter_model\.safetensors"):
        ji.load(tmp_path)


@pytest.mark.parametrize(
    ("text", "prefix"), [("model.language_model", "model."), ("language_model.model", "")]
)
def test_an_adapters_changes_to_a_vision_tower_are_passed_over(tmp_path, text, prefix):
    before = np.asarray(tiny.load("gemma3-multimodal").network.blocks[0]["q"])
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((2, 32), (before.shape[1], 2)))
    modules = f"{text}.layers.0.self_attn.q_proj", f"{prefix}vision_tower.encoder.layers.0.q_proj"
    weights = {f"{prefix}multi_modal_projector.mm_input_projection_weight": a}
    for module in modules:
        weights |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    weights = {f"base_model.model.{name}": weight for name, weight in weights.items()}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    base = str(tiny.folder("gemma3-multimodal"))
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "base_model_name_or_path": base}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    merged = ji.load(tmp_path).network.blocks[0]["q"]
    np.testing.assert_allclose(merged, before + 3 * (b @ a).T, atol=1e-5)
