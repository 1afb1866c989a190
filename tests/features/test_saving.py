"""Saved dictionaries, against the folders that SAELens itself wrote."""

import json

import numpy as np
import pytest
import safetensors.numpy
import tiny

import jaxinterp as ji
from jaxinterp.nn.provenance import Training

SAELENS = tiny.REFERENCES / "dictionaries" / "saelens"
TRANSCODER = {"site": "mlp_in", "writes": "mlp_out"}


def made(**options):
    return tiny.dictionary(tiny.load("llama"), **options)


@pytest.mark.parametrize("name", ["standard", "jumprelu", "rms", "z", "transcoder"])
def test_the_files_are_those_of_saelens(name, tmp_path):
    ji.features.load(SAELENS / name).save(tmp_path)
    folders = tmp_path, SAELENS / name
    ours, theirs = (safetensors.numpy.load_file(f / "sae_weights.safetensors") for f in folders)
    np.testing.assert_equal(ours, theirs)
    ours, theirs = (json.loads((folder / "cfg.json").read_text()) for folder in folders)
    hooks = {key: hook for key, hook in theirs.pop("metadata").items() if "hook" in key}
    assert hooks.items() <= ours.pop("metadata").items() and ours == theirs


@pytest.mark.parametrize(
    "options",
    [
        {"k": 3, "centre": True},
        {"site": "embed", "layer": 0},
        {"site": "mlp_normalized", "writes": "mlp_out", "k": 2},
        {"site": "mlp_post", "writes": "mlp_out", "skip": np.arange(48 * 32.0).reshape(48, 32)},
        {"site": "attn_in", "training": Training(True, True, model="gpt2", centred=True)},
        {"training": Training(centred=None, is_folding_known=False)},
    ],
)
def test_every_setting_comes_back(options, tmp_path):
    dictionary = made(**options)
    dictionary.save(tmp_path)
    loaded = ji.features.load(tmp_path)
    assert loaded.coding == dictionary.coding
    np.testing.assert_equal(loaded.weights, dictionary.weights)
    ignored = {} if dictionary.site == "mlp_normalized" else {"is_norm_hook_known": None}
    assert vars(loaded.training) | ignored == vars(dictionary.training) | ignored


@pytest.mark.parametrize("options", [{}, TRANSCODER | {"skip": np.eye(32)}])
def test_a_scale_and_a_subtracted_bias_are_folded_in(options, tmp_path):
    def computed(dictionary):
        weights, scale = dictionary.weights, dictionary.training.input_scale
        x = scale * np.random.default_rng(0).normal(size=(5, 32))
        inputs = x - weights["decoder_bias"] * dictionary.coding.subtracts_bias
        features = np.maximum(inputs @ weights["encoder"] + weights["encoder_bias"], 0)
        rebuilt = features @ weights["decoder"] + weights["decoder_bias"]
        return np.hstack([features, rebuilt + x @ weights["skip"] if options else rebuilt / scale])

    dictionary = made(subtract_bias=True, training=Training(input_scale=3.0), **options)
    dictionary.save(tmp_path)
    np.testing.assert_allclose(
        computed(ji.features.load(tmp_path)), computed(dictionary), atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 4, "grouped": True}, "grouped=True"),
        ({"k": 4, "threshold": 0.1}, "k and a threshold"),
        ({"skip": np.eye(32)}, "skip= on an autoencoder"),
        ({"site": "z", "centre": True}, "centre=True at 'z'"),
        ({"site": "mlp_unnormed"}, "'mlp_unnormed'"),
    ],
)
def test_what_the_format_lacks_is_refused(options, message, tmp_path):
    with pytest.raises(ji.InputError, match=message):
        made(**options).save(tmp_path / "sae")
    assert not list(tmp_path.iterdir())


def test_only_an_unchanged_save_is_replaced_and_a_full_disk_keeps_it(tmp_path, monkeypatch):
    def full(*_):
        raise safetensors.SafetensorError("No space left on device")

    folder = tmp_path / "sae"
    made().save(folder)
    made(k=2).save(folder)
    with monkeypatch.context() as patch, pytest.raises(ji.InputError, match="No space"):
        patch.setattr(safetensors.numpy, "save_file", full)
        made().save(folder)
    with (folder / "cfg.json").open("a") as file:
        file.write("\n")
    for target in (folder, tmp_path, folder / "cfg.json"):
        with pytest.raises(ji.InputError, match=r"did not write|is a file"):
            made().save(target)
    assert ji.features.load(folder).coding.k == 2
