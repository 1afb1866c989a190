"""The folder of a recorded corpus: a file of rows for each site and each coordinate.

New rows are added to every file and reach the disk before `progress.json` is replaced to count
them. Rows that it does not count are never read, so a process may die at any point.
"""

from __future__ import annotations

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
    """Open a corpus of activations that `ji.Model.record` wrote to disk.

    No model is needed, and values are read only when you use them. `isel` reads just the rows that
    you ask for. `.values`, arithmetic and reductions read the whole array that they are called on,
    so select first.

    Args:
        store: The folder that was given to `ji.Model.record` as `store`.

    Returns:
        A lazy `xarray.DataArray` with one row for each `token`, followed by the axes of a labelled
        recording. If several sites were recorded, it is a dict of such arrays with the same rows.
        The `token` axis has these coordinates:

        - `prompt` is the number of the text, from 0. A text with no tokens keeps its number.
        - `position` is the token's index in its text, counting BOS.
        - `token_id` and `text` are the token's id and its text. With no tokenizer, the text is the
          id.

    Raises:
        InputError: The folder holds no recording or one of a newer format, or a file is cut short.
            A damaged row raises the error when it is read. The message names the file.

    Example:
        >>> model = ji.load("embedded")
        >>> prompts = ["12+34=", "50+27="]
        >>> _ = model.record(prompts, ji.at("resid_post", layer=2), store="runs/sums")
        >>> values = ji.open_recording("runs/sums")
        >>> dict(values.sizes)
        {'token': 10, 'embed': 96}
        >>> values.text.values[1:5].tolist()
        ['12', '+', '34', '=']

    Notes:
        - Rows are in the order of the texts, with no padding, and only selected tokens have a row.
          An entry outside the selection is NaN.
        - An unfinished store gives a warning and the texts so far, and `attrs["complete"]` is
          false.

        Version 1 of the format has these files.

        - `manifest.json` holds `format`, `format_version`, hashes of the settings, and `sites`.
          Each site has a `name`, `dtype`, `axes` and `coordinates`.
        - `site0.rows`, `site1.rows` and so on hold one site's values for each token, in C order.
          They are float32, or float64 from a float64 model.
        - `prompt.rows`, `position.rows` and `token_id.rows` hold an int64, an int32 and an int32
          for each token.
        - `labels.json` holds the text of each token id.
        - `progress.json` holds the numbers of stored `texts` and `tokens`, `texts_hash` and
          `complete`.

        Numbers are little-endian. Each row ends in a 4-byte CRC-32 of its bytes, started from the
        row's number. Rows reach the disk before `progress.json` is replaced to count them, and rows
        beyond that count are ignored.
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
