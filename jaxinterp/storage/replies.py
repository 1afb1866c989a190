"""Keep a graded sweep's replies beside its store, as one JSON file for each batch of them."""

import json
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxinterp.storage.layout import put
from jaxinterp.storage.store import JOURNAL

FOLDER = "_replies"

Entry = tuple[int, int]  # the number of a cell, or -1 for the baseline, and that of a prompt


class Graded(NamedTuple):
    text: str
    status: str


class Replies:
    """Each entry's graded samples. With no `store`, they are kept in memory alone."""

    def __init__(self, store: Path | None) -> None:
        self.by_entry: dict[Entry, list[Graded]] = {}
        self._store, self._seen = store, set[Path]()

    def write(self, new: Mapping[Entry, list[Graded]]) -> None:
        self.by_entry.update(new)
        if self._store is not None and new:
            path = self._store / FOLDER / f"{uuid.uuid4().hex}.json"
            # As a group, the folder is passed over without a warning by readers of Zarr.
            put(path.with_name(".zgroup"), b'{"zarr_format": 2}', self._store / JOURNAL)
            records = [[*entry, samples] for entry, samples in new.items()]
            put(path, json.dumps(records).encode(), self._store / JOURNAL)
            self._seen.add(path)

    def read(self) -> None:
        """Take in what any job has written since the last call."""
        paths = set() if self._store is None else set((self._store / FOLDER).glob("*.json"))
        for path in sorted(paths - self._seen):
            try:
                records = json.loads(path.read_bytes())
                new = {(c, p): [Graded(*one) for one in samples] for c, p, samples in records}
            except (ValueError, TypeError):
                warnings.warn(f"{path} is damaged. Its replies are generated again.", stacklevel=2)
            else:
                self.by_entry = new | self.by_entry
        self._seen |= paths
