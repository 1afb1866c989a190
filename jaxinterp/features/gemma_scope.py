"""Gemma Scope 1 and 2. All are JumpReLU, and their place is in their path."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxinterp.errors import InputError
from jaxinterp.features.files import Arrays, DictionaryFiles, module_place, placed, unsupported
from jaxinterp.loading.config import Config, read_json
from jaxinterp.nn.dictionary import MLP_NORMALIZED
from jaxinterp.nn.provenance import Training

WEIGHTS = "params.npz", "params.safetensors"  # of versions 1 and 2
# What is read and written: by how a repository's name ends in version 1, and by folder in version 2
_KINDS = {
    "res": ("resid_post", None),
    "att": ("z", None),
    "mlp": ("mlp_out", None),
    "transcoders": (MLP_NORMALIZED, "mlp_out"),
    "resid_post": ("resid_post", None),
    "attn_out": ("z", None),
    "mlp_out": ("mlp_out", None),
    "transcoder": ("mlp_in", "mlp_out"),
}
_KIND = re.compile(rf"(?:^|[-/])({'|'.join(_KINDS)})(?:_all)?(?=/|$)")


def read(folder: Path, path: str) -> DictionaryFiles:
    model = ""
    if release := re.search(r"gemma-scope-(2-)?(\d+[mb]-(?:pt|it))", path):
        model = f"gemma-{3 if release[1] else 2}-{release[2]}"
    elif (folder / "config.json").is_file():
        model = Config(read_json(folder / "config.json"), path).text("model_name", "")
    return replace(_contents(folder, path), training=Training(model=model))


def _contents(folder: Path, path: str) -> DictionaryFiles:
    if re.search(r"(^|/)(clt|crosscoder)/[^/]*$", path):
        raise InputError(f"{path} spans several layers. Only a dictionary of one can be attached.")
    is_first = (folder / WEIGHTS[0]).is_file()
    arrays, w = Arrays(folder / WEIGHTS[0 if is_first else 1]), "W" if is_first else "w"
    encoder = arrays.take(f"{w}_enc", None, None)
    inputs, size = encoder.shape
    decoder = arrays.take(f"{w}_dec", size, None)
    found: dict[str, Any] = {
        "encoder": encoder,
        "encoder_bias": arrays.take("b_enc", size),
        "threshold": arrays.take("threshold", size),
        "decoder": decoder,
        "decoder_bias": arrays.take("b_dec", decoder.shape[1]),
    }
    if "affine_skip_connection" in arrays:
        found["skip"] = arrays.take("affine_skip_connection", inputs, decoder.shape[1])
    arrays.require_all_taken()

    if not is_first and (folder / "config.json").is_file():
        config = Config(read_json(folder / "config.json"), str(folder / "config.json"))
        if (name := config.text("architecture", "jump_relu")) != "jump_relu":
            raise unsupported(config.label, "architecture", name, "Use 'jump_relu'.")
        if hook := config.text("hf_hook_point_in", ""):
            out = config.text("hf_hook_point_out", hook)
            writes = [] if out == hook else [module_place(out)]
            return placed(found, hook, module_place(hook), *writes)
    if is_first and re.search(r"(^|/)embedding/width_[^/]*/[^/]*$", path):
        # These were trained on the table's rows, which the model multiplies by this.
        scale = math.sqrt(inputs)
        found |= {name: found[name] * scale for name in ("decoder", "decoder_bias")}
        return DictionaryFiles(found | {"encoder": encoder / scale}, "embed", 0)
    kinds, layers = _KIND.findall(path), re.findall(r"(?:^|/)layer_(\d{1,9})", path)
    site, written = _KINDS[kinds[-1]] if kinds else (None, None)
    return DictionaryFiles(found, site, int(layers[-1]) if layers else None, bool(written), written)
