"""Find the tensors in a file of torch.save without torch, and without running anything it names."""

import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxinterp.errors import InputError
from jaxinterp.loading.tensors import Tensor, damaged, read_safetensors

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


class _Kind(NamedTuple):
    name: str
    itemsize: int


class _View(NamedTuple):
    storage: str  # its key
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _StateDict(dict):
    """Stands in for OrderedDict, on which torch sets an attribute."""


KINDS = {
    "DoubleStorage": _Kind("F64", 8),
    "FloatStorage": _Kind("F32", 4),
    "HalfStorage": _Kind("F16", 2),
    "BFloat16Storage": _Kind("BF16", 2),
    "LongStorage": _Kind("I64", 8),
    "IntStorage": _Kind("I32", 4),
    "ShortStorage": _Kind("I16", 2),
    "CharStorage": _Kind("I8", 1),
    "ByteStorage": _Kind("U8", 1),
    "BoolStorage": _Kind("BOOL", 1),
}
Extents = dict[str, tuple[_Kind, int, int]]  # each storage's type, start and end in the file


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self.path = path
        self.kinds: dict[str, _Kind] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Fresh lambdas, since a pickle can set attributes on whatever it is given.
        match module, name:
            case "collections", "OrderedDict":
                return lambda *items: _StateDict(*items)
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *fields: _View(*fields[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name in KINDS:
                return KINDS[name]
        raise InputError(
            f"{self.path} names {module}.{name}, which is not a plain tensor, so it was not run. "
            "Use a copy of the model in safetensors format."
        )

    def persistent_load(self, pid: Any) -> str:
        _, kind, key, _, _, *view_of_storage = pid
        if any(view_of_storage):
            raise pickle.UnpicklingError("a storage is a view of another")
        self.kinds[key] = kind
        return key


def read_tensors(path: Path) -> list[Tensor]:
    """The tensors in a file of either format."""
    if path.suffix != ".bin":
        return read_safetensors(path)
    state = read_saved_dict(path)
    for name, value in state.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise InputError(
                f"{path} holds {name!r}, which is not a tensor. Save the state dict alone."
            )
    return list(state.values())


def read_saved_dict(path: Path) -> dict[Any, Any]:
    """Read a dict that torch.save wrote. A tensor in it, or in a dict in it, becomes a `Tensor`."""
    size = path.stat().st_size

    def located(name: str, value: Any) -> Any:
        if not isinstance(value, _View):
            return value
        kind, start, end = extents[value.storage]
        offset = start + value.start * kind.itemsize
        tensor = Tensor(name, path, offset, kind.name, tuple(value.shape), tuple(value.strides))
        tensor.check(min(end, size))
        return tensor

    def entry(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: located(f"{name}[{key}]", inner) for key, inner in value.items()}
        return located(name, value)

    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        try:
            state, extents = _read_zip(file, path) if zipped else _read_legacy(file, path)
            return {name: entry(name, value) for name, value in state.items()}
        except InputError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise damaged(path, f"it is truncated or not from torch.save ({error})") from None


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, Extents]:
    archive = zipfile.ZipFile(file)
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if any(info.compress_type != zipfile.ZIP_STORED for info in members.values()):
        raise ValueError("it is compressed")
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise ValueError("it is big-endian")
    with archive.open(members["data.pkl"]) as data:
        unpickler = _Unpickler(data, path)
        state = unpickler.load()
    extents = {}
    for key, kind in unpickler.kinds.items():
        info = members[f"data/{key}"]
        # The local header has padding of its own, which the central directory does not give.
        file.seek(info.header_offset + 26)
        start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        extents[key] = kind, start, start + info.file_size
    return state, extents


def _read_legacy(file: IO[bytes], path: Path) -> tuple[Any, Extents]:
    """Five pickles in a row, and then each storage after its length."""
    if _Unpickler(file, path).load() != LEGACY_MAGIC:
        raise ValueError("its first bytes are wrong")
    _version, _system = _Unpickler(file, path).load(), _Unpickler(file, path).load()
    unpickler = _Unpickler(file, path)
    state = unpickler.load()
    extents = {}
    for key in _Unpickler(file, path).load():
        length = int.from_bytes(file.read(8), "little") * unpickler.kinds[key].itemsize
        extents[key] = unpickler.kinds[key], file.tell(), file.tell() + length
        file.seek(length, 1)
    return state, extents
