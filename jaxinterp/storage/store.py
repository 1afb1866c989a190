"""A sweep's results on disk: resumable, shared by several jobs, and readable by plain xarray.

Each writer drops finished tiles into the journal folder as small checksummed files, which needs no
lock. Now and then one takes the lock, folds the journal into the Zarr arrays and deletes the files
that it folded. Folding twice changes nothing, so a process may die at any point.
"""

import contextlib
import functools
import json
import os
import platform
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr

from jaxinterp.errors import InputError
from jaxinterp.files.output import remove_partials
from jaxinterp.storage.folders import Manifest, ResultFolder, Shard
from jaxinterp.storage.identity import digest
from jaxinterp.storage.journal import BASELINE, CELLS, JournalEntry, read_tiles, write_tiles
from jaxinterp.storage.layout import StoredTable, Variable, put, to_json

FORMAT = "jaxinterp-sweep"
FORMAT_VERSION = 1
JOURNAL = "_journal"
FLUSH_SECONDS = 0.5
FOLD_SECONDS = 30.0
# On a slow disk both periods stretch, so that each job takes at most this share of the time.
TIME_SHARE = 0.015

_RESERVED = ("result", "done", "baseline", "baseline_noise", "baseline_done", JOURNAL)


@dataclass(frozen=True)
class Progress:
    """What a store holds. Entries that are not done are NaN, and a done one may be NaN too."""

    values: np.ndarray  # cell, prompt
    done: np.ndarray  # cell, prompt
    baseline: np.ndarray  # prompt
    noise: np.ndarray  # prompt
    baseline_done: np.ndarray  # prompt

    def enter(self, tile: JournalEntry) -> None:
        """Take a tile's values where nothing is done yet."""
        if tile.kind == BASELINE:
            self.enter_baseline(tile.span, *tile.values)
            return
        place = tile.rows, tile.span
        self.values[place] = np.where(self.done[place], self.values[place], tile.values)
        self.done[place] = True

    def enter_baseline(self, prompts: slice, baseline: np.ndarray, noise: np.ndarray) -> None:
        """Keep each prompt's first baseline, and its first noise that is not NaN."""
        new = ~self.baseline_done[prompts]
        np.copyto(self.baseline[prompts], baseline, where=new)
        np.copyto(self.noise[prompts], noise, where=np.isnan(self.noise[prompts]))
        self.baseline_done[prompts] = True


class Store(ResultFolder):
    """The folder at `path`, made if need be, for the sweep that `manifest` describes.

    `template` gives the result's axes, coordinates and dtype. Cells are numbered in C order over
    all axes but the last, which is `prompt` for a sweep. A result with another last axis may do
    without a baseline. The first value stored for an entry is the one kept.
    """

    VERSION = FORMAT_VERSION
    DIFFERENCE = "{key} ({old} there, {new} here)"

    def __init__(
        self,
        path: str | os.PathLike[str],
        manifest: Mapping[str, Any],
        template: xr.DataArray,
        *,
        shard: Shard | None = None,
    ) -> None:
        settings = json.loads(to_json({**manifest, **describe_axes(template)}))
        super().__init__(Path(path).expanduser(), settings, shard)
        self._journal = self.path / JOURNAL
        self._coords = _coordinates(template)
        dims, shape, dtype = tuple(map(str, template.dims)), template.shape, template.dtype
        flag = np.dtype(bool)
        self._result = Variable("result", dims, shape, dtype)
        self._done = Variable("done", dims, shape, flag)
        self._baseline = [
            Variable("baseline", dims[-1:], shape[-1:], dtype),
            Variable("baseline_noise", dims[-1:], shape[-1:], dtype),
            Variable("baseline_done", dims[-1:], shape[-1:], flag),
        ]
        self._tiles: list[JournalEntry] = []
        self._unfolded = False
        self._flush_at = 0.0
        self._fold_at = time.monotonic() + FOLD_SECONDS
        self.check()  # refuses before anything is written
        with self._explained():
            try:
                self._journal.mkdir(parents=True, exist_ok=True)
            except (PermissionError, NotADirectoryError, FileExistsError) as error:
                raise InputError(
                    f"The store {self.path} cannot be made: {error.strerror}. Choose another path."
                ) from error
            self.claim()

    def __enter__(self) -> Self:
        return self  # it is claimed already

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A failure to tidy up must not hide the error that ended the sweep.
        with contextlib.nullcontext() if error is None else contextlib.suppress(OSError):
            try:
                self._flush()
                if self._unfolded:
                    self._fold(whole=False)
            finally:
                self.release()

    def read(self) -> Progress:
        """Everything stored so far, by any writer."""
        self._flush()
        return self._fold()

    def write(self, cells: np.ndarray, prompts: slice, values: np.ndarray) -> None:
        """Keep one tile, `values[cell, prompt]`. It reaches the disk with the next flush."""
        self._buffer(CELLS, cells, prompts, values)
        if (start := time.monotonic()) < self._flush_at:
            return
        self._flush()
        flushed = time.monotonic()
        self._flush_at = flushed + max(FLUSH_SECONDS, (flushed - start) / TIME_SHARE)
        if flushed >= self._fold_at:
            self._fold(whole=False)
            folded = time.monotonic()
            self._fold_at = folded + max(FOLD_SECONDS, (folded - flushed) / TIME_SHARE)

    def write_baseline(self, prompts: slice, baseline: np.ndarray, noise: np.ndarray) -> None:
        """A noise that is not known yet is NaN, and a later call may fill it in."""
        self._buffer(BASELINE, np.arange(2), prompts, np.stack([baseline, noise]))

    def finish(self, attrs: Mapping[str, Any]) -> Progress:
        """Merge all writers' work and record `attrs`. Complete only if nothing is left to do."""
        self._flush()
        return self._fold(attrs)

    def _buffer(self, kind: int, rows: np.ndarray, prompts: slice, values: np.ndarray) -> None:
        span = range(self._result.shape[-1])[prompts]
        rows, values = np.array(rows, np.int64), np.array(values, self._result.dtype)
        if values.shape != (len(rows), len(span)) or span.step != 1:
            raise ValueError(f"A tile of shape {values.shape} is not {len(rows)} cells by {span}.")
        self._tiles.append(
            JournalEntry(kind, slice(span.start, span.start + len(span)), rows, values)
        )

    def _flush(self) -> None:
        if not self._tiles:
            return
        with self._explained():
            write_tiles(self._journal, self.job, self._tiles)
        self._unfolded = True
        self._tiles.clear()

    def _fold(self, final: Mapping[str, Any] | None = None, *, whole: bool = True) -> Progress:
        with self._explained(), self.locked():
            self.check()
            progress = self._fold_locked(final, whole)
        self._unfolded = False
        return progress

    def _fold_locked(self, final: Mapping[str, Any] | None, whole: bool) -> Progress:
        """Unless `whole`, only the chunks that the journal adds to are read, and are returned."""
        attrs = next(_copies_of_attrs(self.path), {"complete": False})
        attrs |= self._identity(attrs)
        made = (self.path / ".zgroup").exists()  # the last file of a new store
        files = {file: read_tiles(file) for file in sorted(self._journal.glob("*.tiles"))}
        tiles = [tile for file_tiles in files.values() for tile in file_tiles or ()]
        keys = None
        if made and not whole:
            touched = (self._done.chunks_of(t.rows, t.span) for t in tiles if t.kind == CELLS)
            keys = set().union(*touched)
        cells = StoredTable(self.path, self._journal, [self._result], self._done, keys)
        prompts = StoredTable(self.path, self._journal, self._baseline[:-1], self._baseline[-1])
        damaged = len(cells.damaged) + len(prompts.damaged)
        if damaged:
            attrs["complete"] = False
            self._put(".zattrs", to_json(attrs).encode())  # claims a new folder for this sweep
            if made:
                self._describe(attrs)
            cells.clear_damaged()
            prompts.clear_damaged()
        values, done = (a.reshape(-1, a.shape[-1]) for a in (cells.columns[0], cells.done))
        progress = Progress(values, done, prompts.columns[0], prompts.columns[1], prompts.done)
        for tile in tiles:
            progress.enter(tile)
        lost = damaged * made + sum(file_tiles is None for file_tiles in files.values())
        prompts.save()
        cells.save()
        if final is not None:
            needs_baseline = self._result.dims[-1] == "prompt" or prompts.done.any()
            complete = bool(done.all() and (prompts.done.all() or not needs_baseline))
            attrs = {**attrs, **final, **self._identity(attrs), "complete": complete}
        if keys is None:
            self._describe(attrs)
        for file in files:
            file.unlink()
        if lost:
            warnings.warn(
                f"The store {self.path} had {lost} damaged or missing file(s). "
                "The cells in them count as not done, and are computed again.",
                stacklevel=2,
            )
        return progress

    def _describe(self, attrs: Mapping[str, Any]) -> None:
        """Bring the coordinates and the metadata up to date, which also mends them."""
        others = [self._done, *self._baseline, *(variable for variable, _ in self._coords.values())]
        for variable, data in self._coords.values():
            for key, region in variable.chunks():
                self._put(f"{variable.name}/{key}", variable.encode(data[region]))
        documents: dict[str, Any] = {".zattrs": attrs}
        for variable in others:
            documents |= variable.metadata({})
        coordinates = " ".join(v.name for v in others if v.name not in self._result.dims)
        documents |= self._result.metadata({**attrs, "coordinates": coordinates})
        group = {"zarr_format": 2}
        index = {"zarr_consolidated_format": 1, "metadata": {**documents, ".zgroup": group}}
        # As a group, the journal is passed over without a warning by readers that list the folder.
        documents |= {f"{JOURNAL}/.zgroup": group, ".zmetadata": index, ".zgroup": group}
        for name, document in documents.items():
            self._put(name, to_json(document).encode())

    def _put(self, name: str, data: bytes) -> None:
        path = self.path / name
        if not path.exists() or path.read_bytes() != data:
            put(path, data, self._journal)

    def _identity(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        # JSON text, since netCDF cannot hold nested attributes.
        versions = json.loads(attrs.get("versions", "[]"))
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "manifest": to_json(self.settings),
            "versions": to_json(versions if _versions() in versions else [*versions, _versions()]),
        }

    @property
    def lock_file(self) -> Path:
        return self._journal / "lock"

    def may_join(self, other: str) -> bool:
        return True  # work that is done twice does no harm

    def tidy(self) -> None:
        remove_partials(self._journal)
        # The first release gave its unfinished files these names.
        for file in (*self._journal.glob("*.part"), self._journal / "scratch"):
            file.unlink(missing_ok=True)

    def write_manifest(self) -> None:
        self._fold_locked(None, whole=True)  # which makes a new store, and mends an old one

    def read_manifest(self) -> Manifest | None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(
                f"The store {self.path} is a file. Give a folder that is new or empty."
            )
        # Listed before the attributes are read: a job that is making the store writes those first.
        used = self.path.exists() and any(p.name != JOURNAL for p in self.path.iterdir())
        attrs = next(_copies_of_attrs(self.path), None)
        if attrs is None and used:
            raise InputError(
                f"{self.path} holds other files and is not a sweep's store. "
                "Give a folder that is new or empty."
            )
        if attrs is None:
            return None
        return Manifest(attrs["format_version"], json.loads(attrs.get("manifest", "{}")))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not write to the store {self.path}: {error.strerror or error}. What it "
                "held is safe. Remove the cause and run the same sweep again to resume.",
            ) from error


def describe_axes(template: xr.DataArray) -> dict[str, object]:
    """What a manifest says of the result's shape. Refuses axes that a store cannot hold."""
    if "prompt" in template.indexes:  # the prompts are known by their tokens, whatever their labels
        template = template.assign_coords(prompt=np.arange(template.sizes["prompt"]))
    coords, dims = _coordinates(template), list(map(str, template.dims))
    return {
        "shape": [f"{dim}={size}" for dim, size in zip(dims, template.shape, strict=True)],
        "coordinates": digest([coords[dim][1].tolist() for dim in dims if dim in coords]),
        "result_dtype": template.dtype.str,
    }


def _copies_of_attrs(path: Path) -> Iterator[dict[str, Any]]:
    """The root's attributes, then their copy in the consolidated metadata, if they are sound."""
    for name in (".zattrs", ".zmetadata"):
        try:
            attrs = json.loads((path / name).read_bytes())
            attrs = attrs if name == ".zattrs" else attrs["metadata"][".zattrs"]
            sound = attrs["format"] == FORMAT and isinstance(attrs["format_version"], int)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            continue
        if sound:
            yield attrs


def _coordinates(template: xr.DataArray) -> dict[str, tuple[Variable, np.ndarray]]:
    for name in map(str, (*template.dims, *template.coords)):
        if name in _RESERVED or not re.fullmatch(r"\w[\w .-]*", name):
            raise InputError(
                f"A stored sweep cannot have an axis named {name!r}. Use letters, digits and "
                f"underscores, and none of {', '.join(_RESERVED)}."
            )
    coords = {}
    for key, coord in template.coords.items():
        name, data = str(key), coord.values
        if data.dtype.kind not in "biuf":
            data = np.array([str(label) for label in data.flat]).reshape(data.shape)
        coords[name] = Variable(name, tuple(map(str, coord.dims)), data.shape, data.dtype), data
    return coords


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("jaxinterp", "jax", "jaxlib", "numpy", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
