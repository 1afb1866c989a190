"""A file with one row for each token, which grows at its end and is read lazily by xarray.

Each row is followed by a CRC-32 of its bytes and its number, so whatever is read is checked, and
reading a few rows never reads the others.
"""

import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int
from xarray.backends import BackendArray
from xarray.core import indexing

from jaxinterp.errors import InputError

BLOCK_BYTES = 2**22  # so much is written or read at once


class TokenFile:
    """The file at `path`, whose rows are arrays of one type and shape."""

    def __init__(self, path: Path, dtype: str, shape: tuple[int, ...]) -> None:
        self.path = path
        self.row = np.dtype([("value", dtype, shape), ("checksum", "<u4")])
        self.block_rows = max(BLOCK_BYTES // self.row.itemsize, 1)

    def require_rows(self, count: int) -> None:
        size = self.path.stat().st_size if self.path.exists() else 0
        if size < count * self.row.itemsize:
            raise damaged(self.path, f"it has fewer than the {count:,} tokens that were written")

    def write(self, first: int, values: np.ndarray) -> None:
        """Put rows on the disk from row `first` on, in place of what a failed write left there."""
        with self.path.open("ab") as file:
            file.truncate(first * self.row.itemsize)
            for start in range(0, len(values), self.block_rows):
                block = values[start : start + self.block_rows]
                rows = np.empty(len(block), self.row)
                rows["value"] = block
                rows["checksum"] = _checksums(rows, first + start + np.arange(len(rows)))
                file.write(rows.tobytes())
            file.flush()
            os.fsync(file.fileno())

    def read(self, numbers: Int[np.ndarray, " token"]) -> np.ndarray:
        """Read some rows, in the order given."""
        if not len(numbers):
            return np.empty(0, self.row)["value"]
        count = int(numbers.max()) + 1
        self.require_rows(count)
        rows = np.asarray(np.memmap(self.path, self.row, "r", shape=count)[numbers])
        if (is_wrong := rows["checksum"] != _checksums(rows, numbers)).any():
            raise damaged(self.path, f"token {numbers[is_wrong][0]} fails its checksum")
        return rows["value"]


class LazyRows(BackendArray):
    """A file's first `count` rows, for xarray. With `labels`, each row is an index into those."""

    def __init__(self, file: TokenFile, count: int, labels: np.ndarray | None = None) -> None:
        self.file, self.labels = file, labels
        self.shape = (count, *file.row["value"].shape)
        self.dtype = file.row["value"].base if labels is None else labels.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        """Narrow each block as it is read, so that one neuron of all tokens takes little memory."""
        tokens, *within = (
            np.arange(*index.indices(size)) if isinstance(index, slice) else np.atleast_1d(index)
            for index, size in zip(key, self.shape, strict=True)
        )
        values = np.empty((len(tokens), *map(len, within)), self.dtype)
        for start in range(0, len(tokens), self.file.block_rows):
            span = slice(start, start + self.file.block_rows)
            block = self.file.read(tokens[span])
            for axis, indices in enumerate(within, 1):
                block = block.take(indices, axis)
            values[span] = block if self.labels is None else self.labels[block]
        single = [axis for axis, index in enumerate(key) if isinstance(index, int | np.integer)]
        return values.squeeze(tuple(single))


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Restore it, or record to a new folder.")


def _checksums(rows: np.ndarray, numbers: Int[np.ndarray, " token"]) -> list[int]:
    contents = rows.view(np.uint8).reshape(len(rows), -1)[:, :-4]
    return list(map(zlib.crc32, contents, numbers.tolist()))
