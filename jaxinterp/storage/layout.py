"""The files of a store's Zarr group (Zarr format 2, with xarray's conventions).

They are written here and not through the zarr package, because what a crash leaves behind depends
on the order in which files are replaced, and on each being on the disk before the next.
"""

import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxinterp.files.output import replacing

Shape = tuple[int, ...]
Region = tuple[slice, ...]

CHUNK_ENTRIES = 1 << 18  # part of the format: a reader finds the chunks by it


def seal(data: bytes) -> bytes:
    """Put a checksum in front, as Zarr's `crc32` codec does."""
    return zlib.crc32(data).to_bytes(4, "little") + data


def read_sealed(path: Path) -> bytes | None:
    """A sealed file's content, or None if it is missing or damaged."""
    try:
        sealed = path.read_bytes()
    except FileNotFoundError:
        return None
    data = sealed[4:]
    return data if data and zlib.crc32(data) == int.from_bytes(sealed[:4], "little") else None


def put(path: Path, data: bytes, journal: Path) -> None:
    """Write a file whole or not at all. Until then it lies in `journal`, where no reader looks."""
    path.parent.mkdir(exist_ok=True)
    with replacing(path, journal) as scratch:
        scratch.write_bytes(data)


def to_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=lambda array: np.asarray(array).tolist())


@dataclass(frozen=True)
class Variable:
    """One Zarr array: where its chunks lie and how they are encoded."""

    name: str
    dims: tuple[str, ...]
    shape: Shape
    dtype: np.dtype

    @property
    def chunk_shape(self) -> Shape:
        """Whole trailing axes, then as much of the next as fits."""
        sizes: list[int] = []
        for size in reversed(self.shape):
            sizes.insert(0, max(1, min(size, CHUNK_ENTRIES // math.prod(sizes))))
        return tuple(sizes)

    @property
    def blank(self) -> Any:
        return np.nan if self.dtype.kind == "f" else np.zeros((), self.dtype)

    def chunks(self) -> Iterator[tuple[str, Region]]:
        """Each chunk's file name, and the part of the array that it holds."""
        steps = self.chunk_shape
        grid = [math.ceil(size / step) for size, step in zip(self.shape, steps, strict=True)]
        for index in np.ndindex(*grid):
            region = tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, steps, strict=True))
            yield ".".join(map(str, index)) or "0", region

    def chunks_of(self, rows: np.ndarray, span: slice) -> set[str]:
        """The chunks that hold a span of the last axis in some rows, numbered over the others."""
        *steps, last = self.chunk_shape
        places = np.unravel_index(rows, self.shape[:-1]) if steps else ()
        leading = zip(*((p // n).tolist() for p, n in zip(places, steps, strict=True)), strict=True)
        return {
            ".".join(map(str, (*index, column)))
            for index in (set(leading) if steps else [()])
            for column in range(span.start // last, -(-span.stop // last))
        }

    def encode(self, part: np.ndarray) -> bytes:
        chunk = np.full(self.chunk_shape, self.blank, self.dtype)
        chunk[tuple(map(slice, part.shape))] = part
        return seal(chunk.tobytes())

    def load(self, path: Path, part: np.ndarray) -> bool:
        """Fill `part` from a chunk's file. False if the file is missing or damaged."""
        data = read_sealed(path)
        if data is None or len(data) != math.prod(self.chunk_shape) * self.dtype.itemsize:
            return False
        chunk = np.frombuffer(data, self.dtype).reshape(self.chunk_shape)
        part[...] = chunk[tuple(map(slice, part.shape))]
        return True

    def metadata(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        array = {
            "zarr_format": 2,
            "shape": self.shape,
            "chunks": self.chunk_shape,
            "dtype": self.dtype.str,
            "order": "C",
            # xarray reads a fill value as "missing", so only floats may have one.
            "fill_value": "NaN" if self.dtype.kind == "f" else None,
            "filters": None,
            "compressor": {"id": "crc32"},
        }
        return {
            f"{self.name}/.zarray": array,
            f"{self.name}/.zattrs": {**attrs, "_ARRAY_DIMENSIONS": self.dims},
        }


class StoredTable:
    """Arrays of one shape, and a flag that says which of their entries are done.

    A chunk's flags are raised after its values are written and lowered before they are cleared, so
    a raised flag never stands beside a wrong value. Given `keys`, it reads only those chunks, and
    the rest of its arrays holds nothing of meaning.
    """

    def __init__(
        self,
        root: Path,
        journal: Path,
        columns: list[Variable],
        flag: Variable,
        keys: Iterable[str] | None = None,
    ) -> None:
        self._root, self._journal = root, journal
        # The system gives no memory to the parts of an empty array that are never touched.
        self._parts = [(v, np.empty(v.shape, v.dtype)) for v in (*columns, flag)]
        *self.columns, self.done = (array for _, array in self._parts)
        every = dict(flag.chunks())
        self._chunks = every if keys is None else {key: every[key] for key in sorted(keys)}
        self.damaged = [key for key in self._chunks if not self._load(key)]
        self._saved = {key: self._count(key) for key in self._chunks}

    def _load(self, key: str) -> bool:
        region = self._chunks[key]
        if all(v.load(self._root / v.name / key, array[region]) for v, array in self._parts):
            return True
        for variable, array in self._parts:
            array[region] = variable.blank
        return False

    def clear_damaged(self) -> None:
        for key in self.damaged:
            self._write(key, self._parts[::-1])

    def save(self) -> None:
        """Write the chunks that gained entries."""
        for key in self._chunks:
            if self._count(key) != self._saved[key]:
                self._write(key, self._parts)

    def _count(self, key: str) -> int:
        """Raised flags and known values. Neither is ever taken back, so any change adds to it."""
        region = self._chunks[key]
        known = sum(np.count_nonzero(~np.isnan(column[region])) for column in self.columns)
        return int(known + self.done[region].sum())

    def _write(self, key: str, parts: list[tuple[Variable, np.ndarray]]) -> None:
        for variable, array in parts:
            data = variable.encode(array[self._chunks[key]])
            put(self._root / variable.name / key, data, self._journal)
