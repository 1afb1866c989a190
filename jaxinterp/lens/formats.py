"""Find, read and write the files of Jacobian lenses: our safetensors, and published pickles."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from jaxtyping import Bool, Float

from jaxinterp.errors import InputError
from jaxinterp.files.owned import save_over_own
from jaxinterp.loading.hub import fetch_files
from jaxinterp.loading.pickles import read_saved_dict
from jaxinterp.loading.tensors import FLOATS, Tensor, damaged
from jaxinterp.storage.identity import digest

FORMAT, VERSION = "jaxinterp-lens", 1
_OPENING = r'.{8}\{"__metadata__":\{"' + FORMAT  # of a file that may be replaced
_TORCH_OPENINGS = (b"PK\x03\x04", b"\x80", b"version ")  # zip, pickle, or a Git LFS pointer to one
_DONE = "done"


class LensContents(NamedTuple):
    matrices: dict[int, Float[np.ndarray, "out in"]]
    facts: dict[str, Any]  # the other fields of a `JacobianLens`
    is_done: Bool[np.ndarray, " text"] | None = None  # in a store: the texts that are averaged


def find(name: object, revision: str | None) -> Path:
    """Give the local file for a path, or for a name on the hub such as "owner/repo/lens.pt"."""
    if not isinstance(name, str | os.PathLike) or not str(name):
        raise InputError(f"A lens is named by a path or a file on the hub, not by {name!r:.80}.")
    path, parts = Path(name).expanduser(), str(name).split("/", 2)
    if path.is_dir():
        raise InputError(f"{name} is a folder. Give the lens's file, such as lens.safetensors.")
    if path.is_file():
        if revision is not None:
            raise InputError(f"{name} is a file, which has no revisions. Leave out revision=.")
        return path
    if not isinstance(name, str) or len(parts) < 3 or Path(parts[0]).expanduser().exists():
        raise InputError(
            f"The file {name} was not found. Check the path, or name a file on the hub as "
            "'owner/repository/path/to/lens.pt'."
        )
    repo, file = "/".join(parts[:2]), parts[2]
    if (folder := fetch_files(repo, revision, [file])) is None:
        raise InputError(f"{repo} has no file {file}. Check its list of files on the hub.")
    return folder / file


def write(path: Path, contents: LensContents) -> None:
    """Write our format. Only an empty file or an earlier lens of ours is replaced."""
    arrays = {f"J.{layer}": np.ascontiguousarray(x) for layer, x in contents.matrices.items()}
    arrays |= {} if contents.is_done is None else {_DONE: contents.is_done}
    header = {"version": VERSION, "checksum": _checksum(arrays, contents.facts), **contents.facts}
    content = safetensors.numpy.save(arrays, {FORMAT: json.dumps(header)})
    save_over_own(path, content, _OPENING, "JacobianLens")


def read(path: Path) -> LensContents:
    """Read a file of either format, which is told by its first bytes."""
    try:
        with path.open("rb") as file:
            opening = file.read(9)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if opening[8:] == b"{":
        return _read_ours(path)
    if opening.startswith(_TORCH_OPENINGS):
        return _read_published(path)
    raise _not_a_lens(path)


def _read_ours(path: Path) -> LensContents:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if (header := (file.metadata() or {}).get(FORMAT)) is None:
                raise _not_a_lens(path)
            facts = dict(json.loads(header))
            if (version := facts.pop("version", None)) != VERSION:
                raise InputError(
                    f"{path} has format version {version!r}, and this jaxinterp reads version "
                    f"{VERSION}. Upgrade jaxinterp."
                )
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except InputError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise damaged(path, f"it is truncated, or its header is unreadable ({error})") from None
    if facts.pop("checksum", None) != _checksum(arrays, facts):
        raise damaged(path, "its contents do not match their checksum")
    is_done = arrays.pop(_DONE, None)
    matrices = {int(name.removeprefix("J.")): matrix for name, matrix in arrays.items()}
    return LensContents(dict(sorted(matrices.items())), facts, is_done)


def _checksum(arrays: dict[str, np.ndarray], facts: dict[str, Any]) -> str:
    return digest([sorted(arrays.items()), json.dumps(facts)])


def _read_published(path: Path) -> LensContents:
    """Read the format of the method's authors, to which TransformerLens adds `metadata`."""
    saved = read_saved_dict(path)
    if not isinstance(saved.get("J"), dict) or not saved["J"] or "d_model" not in saved:
        raise _not_a_lens(path)
    matrices, shape = {}, (saved["d_model"],) * 2
    for layer, tensor in saved["J"].items():
        is_matrix = isinstance(tensor, Tensor) and tensor.kind in FLOATS and tensor.shape == shape
        if not is_matrix or not str(layer).isdecimal():
            raise damaged(path, f"J[{layer!r:.80}] is not one layer's matrix of shape {shape}")
        matrices[int(layer)] = tensor.read(lambda whole: whole, np.dtype(np.float32))

    def stated(key: str, kind: type) -> Any:
        tables = saved, saved.get("metadata"), saved.get("provenance")
        values = (table.get(key) for table in tables if isinstance(table, dict))
        return next((value for value in values if type(value) is kind), None)

    target = stated("target_layer", int)
    facts = {
        "n_prompts": stated("n_prompts", int),
        "skip": stated("skip_first_positions", int),
        "model_layers": None if target is None else target + 1,
        "model_name": stated("model_name", str),
    }
    return LensContents(matrices, facts)


def _not_a_lens(path: Path) -> InputError:
    return InputError(
        f"{path} is not a Jacobian lens. Give a file that JacobianLens.save wrote, or a published "
        ".pt file with the keys 'J' and 'd_model'."
    )
