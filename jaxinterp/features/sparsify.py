"""Dictionaries that sparsify saved. A folder is named after the module that it reads."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxinterp.features.files import Arrays, DictionaryFiles, module_place, placed, unsupported
from jaxinterp.loading.config import Config, read_json
from jaxinterp.nn.provenance import Training

WEIGHTS = "sae.safetensors"


def run_folder(folder: Path) -> Path:
    """The training run's folder. A run with several seeds has one more folder for each."""
    return folder.parent.parent if folder.name.startswith("seed") else folder.parent


def read(folder: Path, path: str) -> DictionaryFiles:
    config = Config(read_json(folder / "cfg.json"), str(folder / "cfg.json"))
    if (activation := config.text("activation", "topk")) not in ("topk", "groupmax"):
        raise unsupported(config.label, "activation", activation, "Use 'topk' or 'groupmax'.")
    if config.flag("signed", False):
        raise unsupported(config.label, "signed", True, "Use a dictionary of positive features.")
    run_file = run_folder(Path(os.path.abspath(folder))) / "config.json"
    run = Config(read_json(run_file) if run_file.is_file() else {}, str(run_file))
    # Until February 2025 only the run's config said this, and transcoders subtracted the bias too.
    subtracts_bias = not config.flag("transcode", False)
    width, transcodes = config.count("d_in"), run.flag("transcode", False) or not subtracts_bias
    size = config.count("num_latents", 0, least=0) or width * config.count("expansion_factor", 32)
    arrays = Arrays(folder / WEIGHTS)
    found: dict[str, Any] = {
        "encoder": arrays.take("encoder.weight", size, width).T,
        "encoder_bias": arrays.take("encoder.bias", size),
        "decoder": arrays.take("W_dec", size, width),
        "decoder_bias": arrays.take("b_dec", width),
        "k": config.count("k"),
        "grouped": activation == "groupmax",
        "subtract_bias": subtracts_bias,
    }
    if config.flag("skip_connection", False):
        found["skip"] = arrays.take("W_skip", width, width).T
    arrays.require_all_taken()

    *_, parent, last = ["", *path.split("/")]
    module = parent if last.startswith("seed") else last
    sides = ("input", "output") if transcodes else ("output",)
    contents = placed(found, module, *(module_place(module, side) for side in sides))
    # `multi_topk` is a little older than transcoders, which stand in for a sublayer.
    is_early = "multi_topk" in config.values and "transcode" not in config.values
    is_doubtful = is_early and not transcodes and "sae" not in run.values
    return replace(
        contents,
        training=Training(model=run.text("model", "")),
        may_transcode=is_doubtful and (contents.site != "resid_post" or "skip" in found),
    )
