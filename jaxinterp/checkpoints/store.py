"""Keep a series on disk: a manifest, one file per finished checkpoint, and the result."""

import contextlib
import dataclasses
import io
import json
import shutil
import urllib.parse
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxinterp.checkpoints.fetching import CheckpointDigests, borrowed_version, fetch_contents
from jaxinterp.checkpoints.listing import Checkpoint, find
from jaxinterp.errors import InputError
from jaxinterp.files.output import replacing_folder, write_atomic
from jaxinterp.loading import sources
from jaxinterp.storage.folders import JsonFolder
from jaxinterp.storage.identity import digest

# Any of these means that a step's file is absent or damaged.
_UNREADABLE = (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Outcome:
    """What one checkpoint gave."""

    values: xr.Dataset
    single: bool  # the function returned one array, which is the only variable
    contents: CheckpointDigests
    stale: bool
    version: str  # of the files that it was computed from
    copy: str | None = None  # the version of the last files that were found to equal those

    def is_of(self, checkpoint: Checkpoint) -> bool:
        """Say whether the checkpoint's files, and those that it borrows, are untouched since."""
        if checkpoint.version not in (self.version, self.copy):
            return False
        if not self.contents.borrowed and sources.local_folder(checkpoint.model) is None:
            return True
        try:
            source = sources.open_source(checkpoint.model, checkpoint.revision)
            return borrowed_version(source) == self.contents.borrowed
        except (InputError, OSError):
            return False


class SeriesFolder(JsonFolder):
    MANIFEST = "series.json"
    OUTPUTS = ("steps", "result.zarr", ".downloads", ".sweeps")
    RESULTS = ("steps/*.npz",)
    LEAD = ""
    DIFFERENCE = "another {key} ({old}, now {new})"

    @property
    def downloads(self) -> Path:
        return self.path / ".downloads"

    def sweeps(self, checkpoint: Checkpoint) -> Path:
        """Give the folder that keeps the sweeps of an unfinished checkpoint."""
        return self.path / ".sweeps" / _file_name(checkpoint)

    def release(self) -> None:
        super().release()
        # Downloads outlive a kill, so that the next run takes them up, but nothing else.
        with contextlib.suppress(OSError), self.locked():
            if not self.other_jobs():
                shutil.rmtree(self.downloads, ignore_errors=True)
                (self.path / ".sweeps").rmdir()

    def read(self, checkpoint: Checkpoint) -> Outcome | None:
        """Read the outcome stored under the checkpoint's name, which may be from other files."""
        try:
            with np.load(self.step_file(checkpoint)) as saved:
                header = json.loads(saved["header"].tobytes())
                layout = header["layout"]
                for i, entry in enumerate([*layout["coords"], *layout["data_vars"]]):
                    entry["data"] = saved[f"arr_{i}"]
        except _UNREADABLE:
            return None
        variables, coords = (
            {e["name"]: (e["dims"], e["data"], e["attrs"]) for e in layout[group]}
            for group in ("data_vars", "coords")
        )
        values = xr.Dataset(variables, coords, layout["attrs"])
        contents = CheckpointDigests(**_fields_in(header, CheckpointDigests))
        return Outcome(values, contents=contents, **_fields_in(header, Outcome))

    def write(self, checkpoint: Checkpoint, outcome: Outcome | str) -> None:
        """Keep the outcome, or else why the checkpoint is broken, so that no shard waits for it."""
        broken = self.step_file(checkpoint, "broken")
        if isinstance(outcome, str):
            write_atomic(broken, json.dumps({checkpoint.version: outcome}))
            return
        values = outcome.values
        groups = {"coords": values.coords, "data_vars": values.data_vars}
        layout: dict[str, Any] = {
            group: [{"name": name, "dims": x.dims, "attrs": x.attrs} for name, x in arrays.items()]
            for group, arrays in groups.items()
        }
        header = {
            **dataclasses.asdict(outcome.contents),
            "single": outcome.single,
            "stale": outcome.stale,
            "version": outcome.version,
            "copy": outcome.copy,
            "layout": layout | {"attrs": values.attrs},
        }
        text = json.dumps(header, default=_jsonable)
        arrays = [array.values for group in groups.values() for array in group.values()]
        buffer = io.BytesIO()
        np.savez(buffer, *arrays, header=np.frombuffer(text.encode(), np.uint8))
        write_atomic(self.step_file(checkpoint), buffer.getvalue())
        broken.unlink(missing_ok=True)
        shutil.rmtree(self.sweeps(checkpoint), ignore_errors=True)

    def from_other_shard(self, checkpoint: Checkpoint) -> Outcome | str | None:
        """Give the checkpoint's outcome, or why it is broken, or None if it is still to come."""
        if (outcome := self.read(checkpoint)) is not None and outcome.is_of(checkpoint):
            return outcome
        try:
            reasons = json.loads(self.step_file(checkpoint, "broken").read_bytes())
            return str(reasons[checkpoint.version])
        except _UNREADABLE:
            return None

    def write_result(self, result: xr.Dataset) -> None:
        result = result.copy()
        holders: list[xr.Dataset | xr.Variable] = [result, *result.variables.values()]
        for holder in holders:
            holder.attrs = json.loads(json.dumps(holder.attrs, default=_jsonable))
        with replacing_folder(self.path / "result.zarr") as scratch:
            # Version 3 of Zarr has no settled type for text.
            result.to_zarr(scratch, zarr_format=2)

    def step_file(self, checkpoint: Checkpoint, suffix: str = "npz") -> Path:
        return self.path / "steps" / f"{_file_name(checkpoint)}.{suffix}"


def stored_name(store: Path, model: str) -> str:
    """Give the name that `store` has for `model`, which for a moved folder is its first path.

    A folder counts as the same run if the latest checkpoint that the store has of it is the same.
    """
    folder = SeriesFolder(store, {}, None)
    manifest = folder.read_manifest()
    first = model if manifest is None else str(manifest.settings.get("model"))
    if first == model or not (Path(first).is_absolute() and Path(model).is_absolute()):
        return model
    for checkpoint in reversed(find(model)):
        if (outcome := folder.read(checkpoint)) is None:
            continue
        if outcome.is_of(elsewhere(checkpoint)):
            return first
        try:
            _, contents = fetch_contents(sources.open_source(model, checkpoint.revision))
            return first if outcome.contents.agree(contents) else model
        except (InputError, OSError):  # a broken checkpoint tells nothing
            continue
    return model


def elsewhere(checkpoint: Checkpoint) -> Checkpoint:
    """Give a moved folder's checkpoint a new version, so that its files are compared by value."""
    return dataclasses.replace(checkpoint, version=digest([checkpoint.model, checkpoint.version]))


def _fields_in(header: dict[str, Any], cls: type) -> dict[str, Any]:
    """Pick a dataclass's fields from a header. One that an earlier release lacked is left out."""
    return {f.name: header[f.name] for f in dataclasses.fields(cls) if f.name in header}


def _file_name(checkpoint: Checkpoint) -> str:
    return urllib.parse.quote(checkpoint.revision, safe="")


def _jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
