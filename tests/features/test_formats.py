"""Dictionaries as their own libraries save them, against what those libraries compute."""

import json
import shutil

import fake_hub
import numpy as np
import pytest
import tiny
from huggingface_hub import constants
from plain import Plain
from safetensors.numpy import load_file, save_file

import jaxinterp as ji

SAVED = tiny.REFERENCES / "dictionaries"
FOLDERS = sorted(path.parent.relative_to(SAVED).as_posix() for path in SAVED.rglob("reference.npz"))
GEMMA = "gemma-scope-2b-pt-res/layer_1/width_16k/average_l0_7"
GEMMA_2 = "gemma-scope-2-1b-pt/transcoder/layer_1_width_16k_l0_small_affine"


def copied(name, folder, file="cfg.json", **changes):
    """A saved dictionary in another folder, with some keys of its config changed."""
    shutil.copytree(SAVED / name, folder)
    if changes:
        config = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
        (folder / file).write_text(json.dumps(config | changes))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS)
def test_features_and_their_edits_are_the_librarys(name):
    expected, dictionary = np.load(SAVED / name / "reference.npz"), ji.features.load(SAVED, name)
    model, tokens = tiny.load(str(expected["family"])).attach(dictionary), expected["tokens"]
    # One pass checks both halves of the features: the first is zeroed, and shows in the logits.
    where = ji.at("features", layer=dictionary.layer)
    edit = ji.zero(where & ji.at("features", feature=range(6)))
    values = model.record(tokens.tolist(), where | ji.at("final_norm"), edit)
    features = values["features"].unwrap("prompt", "position", "feature")
    assert 0.1 < (expected["features"] > 0).mean() < 0.9
    np.testing.assert_allclose(features, expected["features"] * (np.arange(12) >= 6), atol=1e-4)
    last = np.asarray(values["final_norm"].unwrap("prompt", "position", "embed"))[:, -1]
    np.testing.assert_allclose(Plain(model).unembed(last), expected["logits"], atol=1e-4)


@pytest.mark.parametrize(
    "name", ["saelens/jumprelu", "saelens/z", "sparsify/skip/layers.1.mlp", GEMMA_2]
)
def test_the_variance_explained_is_that_of_the_librarys_reconstruction(name):
    expected = np.load(SAVED / name / "reference.npz")
    model = tiny.load(str(expected["family"])).attach(ji.features.load(SAVED / name))
    found = ji.features.quality(model, expected["tokens"].tolist()).sel(layer=1)
    np.testing.assert_allclose(found.variance_explained, expected["explained"], rtol=1e-4)
    is_on = expected["features"][:, 1:] > 0
    np.testing.assert_allclose(found.frequency, is_on.mean((0, 1)))
    assert found.active == is_on.sum(-1).mean()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("saelens/standard", {"architecture": "matching_pursuit"}, "'matching_pursuit'"),
        ("saelens/standard", {"normalize_activations": "covariance_whitening"}, "whitening"),
        ("saelens/standard", {"metadata": {"hook_head_index": 0}}, "hook_head_index = 0"),
        ("saelens/standard", {"metadata": {"hook_name": "blocks.1.hook_mlp_in"}}, "Give site="),
        ("saelens/standard", {"metadata": {}}, "does not say which site"),
        ("saelens/standard", {"d_sae": 13}, r"'W_enc'.*\(32, 13\)"),
        ("saelens/standard", {"apply_b_dec_to_input": "no"}, "true or false"),
        ("saelens/standard", {"architecture": "jumprelu"}, "lacks the weight 'threshold'"),
        ("saelens/jumprelu", {"architecture": "standard"}, "has the weight 'threshold'"),
        ("saelens/before-6", {"activation_fn_str": "tanh-relu"}, "'tanh-relu'"),
        ("saelens/before-6", {"activation_fn_kwargs": {"k": 2, "postact_fn": "id"}}, "postact_fn"),
        ("saelens/before-6", {"activation_fn_str": None}, "lacks 'activation_fn'"),
        ("saelens/topk", {"k": 13}, "k=13"),
        ("sparsify/topk/layers.1", {"activation": "batchtopk"}, "'batchtopk'"),
        ("sparsify/topk/layers.1", {"signed": True}, "signed"),
        ("sparsify/topk/layers.1", {}, "names its place 'copy'"),
        (GEMMA_2, {"file": "config.json", "architecture": "top_k"}, "'top_k'"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(ji.InputError, match=message):
        ji.features.load(copied(name, tmp_path / "copy", **changes))


def test_a_place_comes_from_the_user_then_the_config_then_the_path(tmp_path):
    hook = "model.layers.2.self_attn.o_proj.input"
    folder = copied(GEMMA_2, tmp_path / "mlp_out/layer_0", "config.json", hf_hook_point_in=hook)
    found = ji.features.load(folder)
    assert (found.site, found.layer) == ("z", 2)
    found = ji.features.load(folder, site="resid_mid", layer=0)
    assert (found.site, found.layer) == ("resid_mid", 0)
    assert ji.features.load(copied("sparsify/topk/layers.1", tmp_path / "h.2/seed1")).layer == 2


def early_transcoder(folder):
    """As sparsify saved one in late 2024, but for the run's config."""
    copied("sparsify/skip/layers.1.mlp", folder)
    config = json.loads((folder / "cfg.json").read_text())
    del config["transcode"]
    (folder / "cfg.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("inner", ["layers.1.mlp", "layers.1.mlp/seed0"])
def test_an_early_transcoder_is_known_by_its_runs_config(tmp_path, inner):
    folder = early_transcoder(tmp_path / inner)
    with pytest.raises(ji.InputError, match="autoencoder or a transcoder"):
        ji.features.load(folder)
    by_hand = ji.features.load(folder, site="mlp_in", writes="mlp_out")
    (tmp_path / "config.json").write_text('{"sae": {}, "transcode": true}')
    weights = load_file(folder / "sae.safetensors")
    for dictionary in (by_hand, ji.features.load(folder)):
        cache = Plain(tiny.load("llama").attach(dictionary)).cache([5, 9, 2])
        inputs = cache["mlp_in", 1] - weights["b_dec"]
        before = inputs @ weights["encoder.weight"].T + weights["encoder.bias"]
        expected = np.maximum(before, 0) * (before >= np.sort(before)[:, [-3]])
        np.testing.assert_allclose(cache["features", 1], expected, atol=1e-5)
    (tmp_path / "config.json").write_text('{"sae": {}, "transcode": false}')
    assert ji.features.load(folder).site == "mlp_unnormed"


def test_damaged_files_and_wrong_folders_are_refused(tmp_path):
    for name, file in ((GEMMA, "params.npz"), ("saelens/gated", "sae_weights.safetensors")):
        path = copied(name, tmp_path / file) / file
        path.write_bytes(path.read_bytes()[:-200])
        with pytest.raises(ji.InputError, match="damaged"):
            ji.features.load(path.parent)
    path = copied("saelens/before-6", tmp_path / "a") / "sae_weights.safetensors"
    weights = load_file(path)
    for name, factor, message in (("scaling_factor", 2, "not 1"), ("W_dec", np.nan, "NaN")):
        save_file(weights | {name: weights[name] * factor}, path)
        with pytest.raises(ji.InputError, match=message):
            ji.features.load(path.parent)
    with pytest.raises(ji.InputError, match=r"such as 'layers\.1'"):
        ji.features.load(SAVED / "sparsify/topk")
    with pytest.raises(ji.InputError, match="was not found"):
        ji.features.load(tmp_path / "none")


def test_only_the_subfolder_is_fetched_from_the_hub(monkeypatch, tmp_path):
    files = ("cfg.json", "sae.safetensors")
    with fake_hub.serve(monkeypatch, tmp_path) as hub:
        hub.revisions["main"] = {
            f"layers.{layer}/{file}": (SAVED / "sparsify/topk/layers.1" / file).read_bytes()
            for layer in (0, 2)
            for file in files
        }
        found = ji.features.load(fake_hub.REPO, "layers.2")
        assert (found.site, found.layer) == ("resid_post", 2)
        assert sorted(hub.downloads) == [("main", f"layers.2/{file}") for file in files]
        with pytest.raises(ji.InputError, match="holds no dictionary"):
            ji.features.load(fake_hub.REPO, "layers.1")


def test_all_files_of_a_dictionary_come_from_one_commit(monkeypatch, tmp_path):
    folder = early_transcoder(tmp_path / "saved")
    files = {f"layers.1.mlp/{path.name}": path.read_bytes() for path in folder.iterdir()}
    with fake_hub.serve(monkeypatch, tmp_path / "cache") as hub:
        hub.revisions["main"] = files | {"config.json": b'{"transcode": true}'}
        hub.pushes["layers.1.mlp/cfg.json"] = dict.fromkeys(hub.revisions["main"], b"{}")
        assert ji.features.load(fake_hub.REPO, "layers.1.mlp").site == "mlp_in"
        assert not hub.pushes
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert ji.features.load(fake_hub.REPO, "layers.1.mlp").site == "mlp_in"
