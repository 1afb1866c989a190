"""The files of a store's journal: finished tiles that are not yet in its arrays."""

import io
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxinterp.storage.layout import put, read_sealed, seal

CELLS, BASELINE = 0, 1


class JournalEntry(NamedTuple):
    kind: int  # CELLS, or BASELINE, whose two rows are the baseline and its noise
    span: slice  # of the result's last axis
    rows: np.ndarray  # the cells' numbers
    values: np.ndarray  # row, span


def write_tiles(journal: Path, job: str, tiles: list[JournalEntry]) -> None:
    heads = np.array([(t.kind, t.span.start, t.span.stop, len(t.rows)) for t in tiles])
    rows = np.concatenate([tile.rows for tile in tiles])
    values = np.concatenate([tile.values for tile in tiles], axis=None)
    data = io.BytesIO()
    for array in (heads, rows, values):
        np.save(data, array)
    # Names sort by time, so that the first value written is the first folded.
    path = journal / f"{time.time_ns():020d}-{job}-{uuid.uuid4().hex}.tiles"
    put(path, seal(data.getvalue()), journal)


def read_tiles(file: Path) -> list[JournalEntry] | None:
    """None if the file is damaged."""
    if (data := read_sealed(file)) is None:
        return None
    stream = io.BytesIO(data)
    heads, rows, values = (np.load(stream) for _ in range(3))
    tiles = []
    for kind, start, stop, count in heads.tolist():
        size = count * (stop - start)
        own = values[:size].reshape(count, stop - start)
        tiles.append(JournalEntry(kind, slice(start, stop), rows[:count], own))
        rows, values = rows[count:], values[size:]
    return tiles
