"""The folder of a recorded corpus: a file of rows for each site and each coordinate.

New rows are added to every file and reach the disk before `progress.json` is replaced to count
them. Rows that it does not count are never read, so a process may die at any point.
"""

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xarray.core.indexing import LazilyIndexedArray

from jaxinterp.errors import InputError
from jaxinterp.storage.folders import JsonFolder, Manifest
from jaxinterp.storage.layout import put
from jaxinterp.storage.token_files import LazyRows, TokenFile, damaged

COORDINATES = {"prompt": "<i8", "position": "<i4", "token_id": "<i4"}
PROGRESS, LABELS = "progress.json", "labels.json"

StoredRecording = xr.DataArray | dict[str, xr.DataArray]


@dataclass(frozen=True)
class CorpusProgress:
    texts: int = 0  # every text with a lower number is stored
    tokens: int = 0
    texts_hash: str = ""  # of the stored texts' tokens
    complete: bool = False


class CorpusFolder(JsonFolder):
    """Its settings have `sites`: each one's `name`, `dtype`, `axes` and `coordinates`."""

    FORMAT = "jaxinterp-corpus"
    RESULTS = ("*.rows",)
    settings: Mapping[str, Any]

    def __init__(self, path: str | os.PathLike[str], settings: Mapping[str, Any]) -> None:
        if not isinstance(path, str | os.PathLike) or not str(path):
            raise InputError(f"A store is the path of a folder, not {path!r:.80}.")
        super().__init__(Path(path).expanduser().absolute(), settings, None)

    def read_manifest(self) -> Manifest | None:
        manifest = super().read_manifest()
        if manifest is None and any(self.path.glob("[!.]*")):
            raise InputError(
                f"{self.path} holds other files and is not a recording's store. Give a folder "
                "that is new or empty."
            )
        return manifest

    def begin(self, labels: list[str]) -> CorpusProgress:
        """Prepare a claimed folder for rows, given each token id's text, and say what it holds."""
        if not self.has_results():
            self._put(LABELS, labels)
        if not self.has_results() and not (self.path / PROGRESS).exists():
            self._put(PROGRESS, asdict(CorpusProgress()))
        return self.progress()

    def progress(self) -> CorpusProgress:
        progress = CorpusProgress(**self._json(PROGRESS))
        for file in self._files().values():
            file.require_rows(progress.tokens)
        return progress

    def append(self, rows: Mapping[str, np.ndarray], progress: CorpusProgress) -> None:
        """Store the rows that bring the folder to `progress`, by site or coordinate."""
        files = self._files()
        try:
            for name, values in rows.items():
                files[name].write(progress.tokens - len(values), values)
            self._put(PROGRESS, asdict(progress))
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not write to the store {self.path}: {error.strerror or error}. What it "
                "held is safe. Remove the cause and make the same call again to resume.",
            ) from error

    def read(self, site: str, count: int) -> np.ndarray:
        """Read a site's first rows."""
        return self._files()[site].read(np.arange(count))

    def lazy_values(self) -> StoredRecording:
        progress, files = self.progress(), self._files()

        def lazy(name: str, *axes: str, labels: np.ndarray | None = None) -> xr.Variable:
            rows = LazyRows(files[name], progress.tokens, labels)
            return xr.Variable(("token", *axes), LazilyIndexedArray(rows))

        coordinates = {name: lazy(name) for name in COORDINATES}
        coordinates["text"] = lazy("token_id", labels=np.array(self._json(LABELS), object))
        by_site = {}
        for site in self.settings["sites"]:
            values = lazy(site["name"], *site["axes"])
            values.attrs = {"complete": progress.complete}
            # The variable is named afterwards, since the site "embed" has an axis of its name.
            dataset = xr.Dataset({"site": values}, coordinates | site["coordinates"])
            by_site[site["name"]] = dataset["site"].rename(site["name"])
        return by_site if len(by_site) > 1 else next(iter(by_site.values()))

    def _files(self) -> dict[str, TokenFile]:
        files = {
            name: TokenFile(self.path / f"{name}.rows", dtype, ())
            for name, dtype in COORDINATES.items()
        }
        # Sites are numbered, since two names may differ only in case.
        for number, site in enumerate(self.settings["sites"]):
            shape = tuple(len(site["coordinates"][axis]) for axis in site["axes"])
            files[site["name"]] = TokenFile(self.path / f"site{number}.rows", site["dtype"], shape)
        return files

    def _put(self, name: str, value: object) -> None:
        put(self.path / name, json.dumps(value).encode(), self.path)

    def _json(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, ValueError):
            raise damaged(self.path / name, "it is missing or is not JSON") from None


def open_recording(store: str | os.PathLike[str]) -> StoredRecording:
    """Open what `Model.record(..., store=)` wrote, as the same lazy xarray, without the model.

    A recording that is unfinished gives a warning, and the texts that it holds so far.
    """
    manifest = CorpusFolder(store, {}).read_manifest()
    if manifest is None:
        raise InputError(f"{store} holds no recording. Make one with model.record(..., store=).")
    folder = CorpusFolder(store, manifest.settings)
    folder.check()  # refuses a later format
    if not (progress := folder.progress()).complete:
        warnings.warn(
            f"The recording in {store} is unfinished, and holds the first {progress.texts:,} "
            "texts. Make the same call of model.record again to resume it.",
            stacklevel=2,
        )
    return folder.lazy_values()
