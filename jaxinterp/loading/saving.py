"""Write a model as a folder in Hugging Face format."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub as hf
import jax
import numpy as np
import safetensors.numpy

from jaxinterp.errors import InputError
from jaxinterp.files.output import replacing_folder
from jaxinterp.loading.config import Config, read_json
from jaxinterp.loading.weights import Outgoing, outgoing
from jaxinterp.nn.network import Network

FORMAT_VERSION = 1
RECORD = "jaxinterp-saved.json"  # the hash of each file, by which a later save knows its own
SHARD_BYTES = 5 * 10**9  # one shard at a time is laid out on the host
# Keys of a config that speak of the folder that it came from.
# FP8 weights are saved as they were read, in 16 bits or more.
_STALE = ("_name_or_path", "auto_map", "torch_dtype", "transformers_weights", "quantization_config")


def save(
    folder: str | os.PathLike[str],
    network: Network,
    config: Mapping[str, Any],
    tokenizer: Any,
    end_ids: Sequence[int],
) -> None:
    """Write the folder whole or not at all. All hosts must call, and the first one writes."""
    target, tensors = _own_folder(folder), outgoing(network)
    if jax.process_index() != 0:
        for tensor in tensors.values():
            tensor.gather()
        return
    with replacing_folder(target) as scratch:
        scratch.mkdir()
        _write_weights(scratch, tensors)
        _write_json(scratch / "config.json", _updated(config, network))
        if end_ids:
            _write_json(scratch / "generation_config.json", {"eos_token_id": list(end_ids)})
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)
        hashes = {name: _hash(scratch / name) for name in _files(scratch)}
        _write_json(scratch / RECORD, {"format_version": FORMAT_VERSION, "sha256": hashes})


def _own_folder(folder: str | os.PathLike[str]) -> Path:
    """Where to save, unless that would replace anything but an earlier save as it was written."""
    if not isinstance(folder, str | os.PathLike) or not str(folder):
        raise InputError(f"A model is saved to a folder, not to {folder!r:.80}. Give a path.")
    target = Path(folder).expanduser().resolve()
    if target == Path.cwd():
        raise InputError(f"{target} is the working folder. Save the model to a folder of its own.")
    if os.path.isfile(target):
        raise InputError(f"{target} is a file. Save the model to a folder of its own.")
    record = read_json(target / RECORD) if os.path.isfile(target / RECORD) else {}
    hashes = Config(record, str(target / RECORD)).table("sha256")
    for name in _files(target):
        is_ours = name in hashes and hashes[name] == _hash(target / name)
        if not is_ours and not (name == RECORD and hashes):
            raise InputError(
                f"Saving would replace {target}, which holds {name}. model.save did not write that "
                "file, or it has changed since. Move it, or choose another folder."
            )
    return target


def _updated(config: Mapping[str, Any], network: Network) -> dict[str, Any]:
    """The config that was loaded, with what an edit, an adapter or `dtype=` may have changed."""
    types = {weight.dtype.name for weight in jax.tree.leaves(network)}
    return {key: value for key, value in config.items() if key not in _STALE} | {
        "vocab_size": network.spec.vocab,
        "tie_word_embeddings": network.spec.tied,
        # transformers casts every weight to this type, so it must hold them all.
        "dtype": types.pop() if len(types) == 1 else "float32",
    }


def _write_weights(folder: Path, tensors: dict[str, Outgoing]) -> None:
    split = hf.split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.n_bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        _write_shard(folder / file, {name: tensors[name] for name in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_shard(path: Path, tensors: Mapping[str, Outgoing]) -> None:
    arrays = {name: tensor.gather() for name, tensor in tensors.items()}
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise InputError(f"The weight {name} holds NaN or infinity. Mend it before saving.")
    try:
        safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    except safetensors.SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from None


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
