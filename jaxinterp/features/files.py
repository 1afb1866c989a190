"""What the formats of dictionaries share: their arrays, and the names of where they sit."""

import re
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.loading.tensors import FLOATS, Tensor, damaged, read_safetensors
from jaxinterp.nn.dictionary import ATTN_UNNORMED, MLP_UNNORMED
from jaxinterp.nn.provenance import Training

# A module of a block in transformers, in each family's spelling: the points of its input and output
_MODULES = {
    "": ("resid_pre", "resid_post"),
    "self_attn attention attn": ("attn_in", ATTN_UNNORMED),
    "self_attn.o_proj attention.dense attn.c_proj attn.out_proj": ("z", ATTN_UNNORMED),
    "pre_feedforward_layernorm": ("resid_mid", "mlp_in"),
    "mlp": ("mlp_in", MLP_UNNORMED),
    "mlp.down_proj mlp.dense_4h_to_h mlp.c_proj mlp.fc_out": ("mlp_post", MLP_UNNORMED),
    "post_feedforward_layernorm": (MLP_UNNORMED, "mlp_out"),
}
_MODULE_NAME = re.compile(r"(?:\w+\.)*(?:layers|h)\.(\d{1,9})(?:\.(.+))?")


class DictionaryPlace(NamedTuple):
    site: str
    layer: int


@dataclass(frozen=True)
class DictionaryFiles:
    """What a folder holds. Where its files do not say what it reads or writes, that is None."""

    arguments: dict[str, Any]  # of `Dictionary`, but for its place
    site: str | None
    layer: int | None
    transcodes: bool = False
    writes: str | None = None
    hook: str | None = None  # how the files name its place
    training: Training = field(default_factory=Training)
    lacks_scale: bool = False  # its input was multiplied by a factor that the files do not hold
    may_transcode: bool = False  # the files do not say whether it is an autoencoder


class Arrays:
    """A file's arrays, each taken once. One that is left over would have changed the arithmetic."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._readers: dict[str, Callable[[], np.ndarray]]
        try:
            if path.suffix == ".npz":
                with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                    self._readers = {name: partial(np.asarray, archive[name]) for name in archive}
            else:
                self._readers = {t.name: partial(_read, t) for t in read_safetensors(path)}
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise damaged(path, "it is not an archive of plain arrays") from None

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def take(self, name: str, *shape: int | None) -> np.ndarray:
        """As float32. A size of None may be any."""
        if name not in self._readers:
            raise InputError(f"{self.path} lacks the weight {name!r}. Get the file again.")
        array = self._readers.pop(name)()
        sizes = zip(shape, array.shape, strict=False)
        fits = array.ndim == len(shape) and all(want in (None, have) for want, have in sizes)
        if not fits or array.dtype.kind != "f":
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise InputError(
                f"The weight {name!r} in {self.path} is {array.dtype} of shape {array.shape}, but "
                f"needs floats of shape ({wanted}). Check that the folder's files belong together."
            )
        return array.astype(np.float32, copy=False)

    def require_all_taken(self) -> None:
        if self._readers:
            raise InputError(
                f"{self.path} has the weight {min(self._readers)!r:.80}, which its architecture "
                "does not use here. If you know its part, build a ji.features.Dictionary yourself."
            )


def _read(tensor: Tensor) -> np.ndarray:
    if tensor.kind not in FLOATS or not tensor.shape or 0 in tensor.shape:
        raise InputError(
            f"The weight {tensor.name!r} in {tensor.path} is {tensor.kind} of shape "
            f"{tensor.shape}. A dictionary needs vectors and matrices of floats."
        )
    return tensor.read(lambda whole: whole, np.dtype(np.float32))


def module_place(name: str, side: str = "output") -> DictionaryPlace | None:
    """The "input" or "output" of a module of transformers, such as "model.layers.3.mlp".

    The name may end with its side itself.
    """
    if name.endswith((".input", ".output")):
        name, _, side = name.rpartition(".")
    if name.rpartition(".")[2] in ("embed_tokens", "embed_in", "wte") and side == "output":
        return DictionaryPlace("embed", 0)
    if found := _MODULE_NAME.fullmatch(name):
        for spellings, (first, last) in _MODULES.items():
            if (found[2] or "") in spellings.split(" "):
                return DictionaryPlace(first if side == "input" else last, int(found[1]))
    return None


def placed(
    arguments: dict[str, Any],
    hook: str | None,
    reads: DictionaryPlace | None,
    *writes: DictionaryPlace | None,
) -> DictionaryFiles:
    """The contents of an autoencoder, or with what it `writes`, of a transcoder."""
    site, layer = reads or (None, None)
    written = writes[0] if writes else None
    if reads is not None and written is not None and written.layer != layer:
        raise InputError(
            f"The transcoder reads layer {layer} and writes layer {written.layer}. Only those "
            "within one layer can be attached."
        )
    return DictionaryFiles(arguments, site, layer, bool(writes), written and written.site, hook)


def unsupported(label: object, key: str, value: object, advice: str) -> InputError:
    return InputError(f"{label} has {key} = {value!r:.80}, which is not supported. {advice}")
