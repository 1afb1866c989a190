"""Tensors as places in files, read a slab at a time.

The safetensors package maps a whole file, whose pages then count as the process's memory, and
cannot read .bin files. So both formats are reduced to offsets here, and share one reader.
"""

import hashlib
import json
import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxinterp.errors import InputError

FLOATS: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
}
FP8 = "F8_E4M3"  # which `fp8.Scaled` reads
_READABLE = FLOATS | {FP8: jnp.float8_e4m3fn}
SLAB = 2**18  # entries; small enough that a transposing copy stays in cache
MAX_HEADER = 10**8  # bytes; the format's own limit


@dataclass(frozen=True)
class Tensor:
    name: str
    path: Path
    offset: int  # in bytes
    kind: str  # the dtype, as safetensors spells it
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in entries

    def check(self, end: int) -> None:
        """Refuse a tensor of floats that does not lie wholly before the byte `end`."""
        if any(type(n) is not int or n < 0 for n in (self.offset, *self.shape, *self.strides)):
            raise damaged(self.path, f"{self.name} has an impossible shape or offset")
        if self.kind in _READABLE and 0 not in self.shape:
            last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
            if self.offset + (last + 1) * np.dtype(_READABLE[self.kind]).itemsize > end:
                raise damaged(self.path, f"{self.name} is truncated")

    def part(self, index: int, rows: range) -> Self:
        """Take some rows of one matrix, out of a stack of matrices."""
        first = index * self.strides[0] + rows.start * self.strides[1]
        offset = self.offset + first * np.dtype(_READABLE[self.kind]).itemsize
        shape = len(rows), *self.shape[2:]
        return replace(self, offset=offset, shape=shape, strides=self.strides[1:])

    def read(self, select: Callable[[np.ndarray], np.ndarray], dtype: np.dtype) -> np.ndarray:
        """A copy of the view that `select` takes of this tensor. Refuses values not finite."""
        mapped, whole = self._map()
        view = select(whole)
        result = aligned(view.shape, dtype)
        outermost = int(np.argmax(view.strides))
        target = np.moveaxis(result, outermost, 0)
        for rows, slab in self._slabs(mapped, np.moveaxis(view, outermost, 0), dtype):
            target[rows] = slab
        return result

    def digest(self) -> str:
        """A hash of the values, whatever the file's format, dtype and layout."""
        mapped, whole = self._map()
        hasher = hashlib.sha1(usedforsecurity=False)
        for _, slab in self._slabs(mapped, np.atleast_1d(whole), np.dtype(np.float32)):
            hasher.update(np.add(slab, 0, order="C").data)  # adding 0 makes -0.0 into 0.0
        return hasher.hexdigest()

    def _map(self) -> tuple[mmap.mmap, np.ndarray]:
        stored = np.dtype(_READABLE[self.kind])
        with self.path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        strides = [step * stored.itemsize for step in self.strides]
        return mapped, np.ndarray(self.shape, stored, mapped, self.offset, strides)

    def _slabs(
        self, mapped: mmap.mmap, view: np.ndarray, dtype: np.dtype
    ) -> Iterator[tuple[slice, np.ndarray]]:
        count = max(1, SLAB * len(view) // max(1, view.size))
        for start in range(0, len(view), count):
            rows = slice(start, start + count)
            with np.errstate(over="ignore", invalid="ignore"):
                slab = view[rows].astype(dtype, copy=False)
            if not np.isfinite(slab).all():
                raise InputError(
                    f"The weight {self.name} in {self.path} holds NaN or infinity as {dtype}. "
                    "Get the file again, or use another checkpoint."
                )
            yield rows, slab
            if hasattr(mmap, "MADV_DONTNEED"):
                mapped.madvise(mmap.MADV_DONTNEED)


def read_safetensors(path: Path) -> list[Tensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, MAX_HEADER):
            raise damaged(path, "its header is cut short")
        header = file.read(length)
    tensors = []
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                shape = tuple(entry["shape"])
                start, end = (8 + length + offset for offset in entry["data_offsets"])
                strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
                tensors.append(Tensor(name, path, start, entry["dtype"], shape, strides))
                tensors[-1].check(min(end, size))
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged(path, "its header is not a table of tensors") from None
    return tensors


def damaged(path: Path, cause: str) -> InputError:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return InputError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
    return InputError(f"{path} is damaged: {cause}. Delete it and get it again.")


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array on a 64-byte boundary, which the CPU backend adopts without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
