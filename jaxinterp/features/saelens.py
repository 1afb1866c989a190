"""Dictionaries that SAELens saved, in version 6 or before it."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxinterp.features.files import (
    Arrays,
    DictionaryFiles,
    DictionaryPlace,
    module_place,
    placed,
    unsupported,
)
from jaxinterp.interventions.sites import hook_name
from jaxinterp.loading.config import Config, read_json
from jaxinterp.nn.attaching import NEAREST_SITE
from jaxinterp.nn.dictionary import MLP_NORMALIZED, POINTS
from jaxinterp.nn.dictionary_saving import ALWAYS_CENTRED, NORMALIZATIONS
from jaxinterp.nn.provenance import Training

WEIGHTS = "sae_weights.safetensors"
_ARCHITECTURES = (
    *("standard", "gated", "jumprelu", "topk"),
    *("transcoder", "skip_transcoder", "jumprelu_transcoder", "jumprelu_skip_transcoder"),
    *("topk_transcoder", "topk_skip_transcoder"),
)
_NORMALIZATIONS = {theirs: ours for ours, theirs in NORMALIZATIONS.items()}
_EARLIER_KEYS = {
    "hook_point": "hook_name",
    "hook_point_head_index": "hook_head_index",
    "activation_fn_str": "activation_fn",
}
_FOLDING = {"fold_ln", "fold_value_biases"}
_STEPS = {*_FOLDING, "center_writing_weights"}
_UNPROCESSED_SINCE = [3, 19]  # earlier versions trained on TransformerLens's default model


def read(folder: Path, path: str) -> DictionaryFiles:
    config = _config(folder / "cfg.json")
    architecture, arrays = _architecture(config), Arrays(folder / WEIGHTS)
    transcodes = architecture.endswith("transcoder")
    normalize = _normalization(config)
    inputs, size = config.count("d_in"), config.count("d_sae")
    outputs = config.count("d_out", inputs) if transcodes else inputs
    found: dict[str, Any] = {
        "encoder": arrays.take("W_enc", inputs, size),
        "decoder": arrays.take("W_dec", size, outputs),
        "decoder_bias": arrays.take("b_dec", outputs),
        "subtract_bias": config.flag("apply_b_dec_to_input", True) and not transcodes,
        "normalize": normalize or "none",
    }
    if architecture == "gated":
        # The gate and the magnitude share a direction, so the gate is a threshold on the magnitude.
        gain, bias = np.exp(arrays.take("r_mag", size)), arrays.take("b_mag", size)
        threshold = bias - gain * arrays.take("b_gate", size)
        found |= {"encoder": found["encoder"] * gain, "encoder_bias": bias, "threshold": threshold}
    else:
        found["encoder_bias"] = arrays.take("b_enc", size)
    if architecture.startswith("jumprelu"):
        found["threshold"] = arrays.take("threshold", size)
    if architecture.endswith("skip_transcoder"):
        found["skip"] = arrays.take("W_skip", outputs, inputs).T
    if architecture.startswith("topk"):
        found["k"] = config.count("k")
        if config.flag("rescale_acts_by_decoder_norm", False):
            norms = np.linalg.norm(found["decoder"], axis=1)
            found["decoder"] = found["decoder"] / np.where(norms == 0, 1, norms)[:, None]
            found |= {name: found[name] * norms for name in ("encoder", "encoder_bias")}
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in arrays and not np.allclose(arrays.take(name, size), 1):
            raise unsupported(arrays.path, name, "not 1", "Fold it into W_dec, and remove it.")
    arrays.require_all_taken()
    if config.flag(ALWAYS_CENTRED, False):
        found["centre"] = True

    reads = _place(config, "hook_name")
    writes = [_place(config, "hook_name_out")] if transcodes else []
    contents = placed(found, config.values.get("hook_name"), reads, *writes)
    return replace(contents, training=_training(config, contents), lacks_scale=normalize is None)


def _training(config: Config, contents: DictionaryFiles) -> Training:
    """How the model was loaded. An option that is left out was off, unless the config is old."""
    options = Config(config.table("model_from_pretrained_kwargs"), config.label)
    if options.flag(key := "refactor_factored_attn_matrices", False) and contents.site == "z":
        raise unsupported(config.label, key, True, "Use a dictionary of the published weights.")
    is_hooked = config.text("model_class_name", "HookedTransformer") == "HookedTransformer"
    version = [int(n) for n in re.findall(r"\d{1,9}", config.text("sae_lens_training_version", ""))]
    is_recent = version >= _UNPROCESSED_SINCE if version else bool(options.values.keys() & _STEPS)
    is_complete = is_recent or not is_hooked
    says_centring = is_complete or "center_writing_weights" in options.values
    return Training(
        folded_norms=options.flag("fold_ln", False),
        folded_value_biases=options.flag("fold_value_biases", False),
        model=config.text("model_name", ""),
        centred=options.flag("center_writing_weights", False) if says_centring else None,
        is_folding_known=is_complete or options.values.keys() >= _FOLDING,
        is_norm_hook_known=not is_hooked,
    )


def _config(path: Path) -> Config:
    """With all keys at one level, as they were before version 6, and under their latest names."""
    nested = Config(read_json(path), str(path))
    flat = nested.table("metadata") | nested.values
    config = Config({_EARLIER_KEYS.get(key, key): flat[key] for key in flat}, str(path))
    for key in ("hook_head_index", "hook_head_index_out"):
        if key in config.values:
            raise unsupported(path, key, config.values[key], "Use a dictionary of all heads.")
    if (reshape := config.text("reshape_activations", "none")) not in ("none", "hook_z"):
        raise unsupported(path, "reshape_activations", reshape, "Use 'none' or 'hook_z'.")
    options = config.table("activation_fn_kwargs")
    if options.keys() - {"k"}:
        raise unsupported(path, "activation_fn_kwargs", options, "It may hold only k.")
    return config.with_defaults(**options)


def _architecture(config: Config) -> str:
    name, activation = config.text("architecture", "standard"), config.text("activation_fn", "relu")
    if name not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise unsupported(config.label, "architecture", name, f"Use one of {known}.")
    if activation == "topk" and name in ("standard", "topk"):
        return "topk"
    if not name.startswith("topk") and config.table("activation_fn_kwargs"):
        config.text("activation_fn")  # with a k, the default would be a guess
    if activation != "relu":
        advice = "Use 'relu', or 'topk' in the standard architecture."
        raise unsupported(config.label, "activation_fn", activation, advice)
    return name


def _normalization(config: Config) -> str | None:
    """None for a constant factor. SAELens writes "none" once it has folded that in."""
    key = "normalize_activations"
    name = config.values.get(key, False)
    if name is True or name == "expected_average_only_in":
        return None
    if name is False:
        return "none"
    if config.text(key) not in _NORMALIZATIONS:
        raise unsupported(config.label, key, name, "Fold it into the weights with SAELens.")
    return _NORMALIZATIONS[name]


def _place(config: Config, key: str) -> DictionaryPlace | None:
    """From a name of transformers, which says more where there is one, or of TransformerLens."""
    name = config.text(key, "")
    if found := module_place(config.text(f"hf_{key}", name)):
        return found
    if name == hook_name("embed", None):
        return DictionaryPlace("embed", 0)
    if in_block := re.match(r"blocks\.(\d{1,9})\.", name):
        layer = int(in_block[1])
        points = {hook_name(site, layer): site for site in POINTS if site not in NEAREST_SITE}
        points[f"blocks.{layer}.ln2.hook_normalized"] = MLP_NORMALIZED
        if name in points:
            return DictionaryPlace(points[name], layer)
    return None
