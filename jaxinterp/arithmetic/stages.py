"""Finished stages on disk, as Zarr groups, so that a rerun goes on where the last one stopped."""

import dataclasses
import json
import sys
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import xarray as xr
import zarr

from jaxinterp.arithmetic import first_release
from jaxinterp.arithmetic.estimates import jsonable
from jaxinterp.arithmetic.heuristics import Heuristic
from jaxinterp.arithmetic.settings import StudySettings
from jaxinterp.errors import InputError
from jaxinterp.files.output import replacing_folder, write_atomic
from jaxinterp.storage.covered import covered
from jaxinterp.storage.folders import JsonFolder
from jaxinterp.storage.identity import digest

FORMAT_VERSION = 1
# These may change between runs into one folder. The model is known by its weights or its series.
_FREE = ("model", "revision", "report", "dynamics")


class StudyFolder(JsonFolder):
    """The output of a study. Claiming it sets aside any results of the first release."""

    FORMAT = "jaxinterp.study"
    VERSION = FORMAT_VERSION
    OUTPUTS = ("report.html", "summary.json", "figures", "arrays", "checkpoints")
    RESULTS = ("summary.json", "arrays/*/*.zarr", "checkpoints/*/steps/*.npz")

    def is_outdated(self) -> bool:
        """Say whether the folder was made by the first release's method, and this run is not."""
        stored = self.read_manifest()
        if stored is None or stored.version != 1:
            return False
        return stored.settings.get("edition", 1) == 1 != self.settings.get("edition", 1)

    def check(self, *, unknown: Collection[str] = (), in_use: bool = False) -> None:
        if not self.is_outdated():
            super().check(unknown=unknown, in_use=in_use)
        elif in_use:
            raise InputError(f"An earlier release is using {self.path}. Wait until it has ended.")

    def write_manifest(self) -> None:
        outdated = self.is_outdated()
        if outdated:
            first_release.set_aside(self.path / self.MANIFEST)
        super().write_manifest()
        if outdated:
            warnings.warn(
                f"{self.path} held results of the first release's method. They are now in "
                f"{self.path / first_release.ASIDE}, unchanged, and the study runs afresh.",
                stacklevel=2,
            )


class DynamicsFolder(StudyFolder):
    FORMAT = "jaxinterp.dynamics"


def describe(settings: StudySettings, custom: Sequence[Heuristic]) -> dict[str, Any]:
    """List the settings that decide the numbers, by dotted key, as a manifest holds them."""
    by_key: dict[str, Any] = {
        "heuristics=": f"{[h.name for h in custom]} {digest(custom)}" if custom else None
    }
    for name, value in covered(settings).items():
        if name not in _FREE:
            inner = covered(value) if dataclasses.is_dataclass(value) else {"": value}
            by_key |= {f"{name}.{key}".rstrip("."): item for key, item in inner.items()}
    return json.loads(json.dumps(by_key))


def as_summary(settings: StudySettings, results: dict[str, Any]) -> dict[str, Any]:
    """Put a study's or a series' results between the keys that every summary has."""
    opening = {"format_version": FORMAT_VERSION, "model": settings.model}
    return jsonable(opening | results | {"settings": dataclasses.asdict(settings)})


def write_summary(out: Path, summary: dict[str, Any]) -> None:
    write_atomic(out / "summary.json", json.dumps(summary, indent=2) + "\n")


class Stages:
    """A folder of stages. Each carries a key: a hash of all that its values depend on."""

    def __init__(self, folder: Path | None, *, progress: bool) -> None:
        self.folder, self.progress = folder, progress
        self.seconds: dict[str, float] = {}  # what each stage took when it was computed
        self.start = time.perf_counter()

    def log(self, text: str) -> None:
        if self.progress:
            minutes, seconds = divmod(round(time.perf_counter() - self.start), 60)
            print(f"[{minutes:2}:{seconds:02}] {text}", file=sys.stderr, flush=True)

    def get(self, name: str, key: str, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
        """Read the stage if it is stored under this key, or else compute and store it."""
        path = None if self.folder is None else self.folder / f"{name}.zarr"
        result = None if path is None else _read(path, key)
        if result is None:
            start = time.perf_counter()
            result = compute()
            seconds = round(time.perf_counter() - start, 2)
            result = result.assign_attrs(key=key, format_version=FORMAT_VERSION, seconds=seconds)
            if path is not None:
                write_arrays(result, path)
            self.log(f"{name}: {seconds:.1f} s")
        else:
            self.log(f"{name}: kept")
        self.seconds[name] = result.attrs["seconds"]
        return result


def _read(path: Path, key: str) -> xr.Dataset | None:
    if not path.is_dir():
        return None
    try:
        with xr.open_dataset(path, engine="zarr", consolidated=True) as stored:
            arrays = stored.load() if stored.attrs.get("key") == key else None
    except (OSError, ValueError, KeyError, RuntimeError):
        return None  # damaged, so it is computed again
    # Zarr reads a lost chunk as its fill value, without a word.
    is_whole = arrays is not None and arrays.attrs.pop("chunk_bytes", None) == _size(path)
    return arrays if is_whole else None


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in path.glob("*/[0-9]*"))


def write_arrays(data: xr.Dataset, path: Path) -> None:
    """Write a Zarr group that appears whole or not at all."""
    with replacing_folder(path) as scratch:
        # Version 3 of the format has no settled type for text.
        data.drop_encoding().to_zarr(scratch, zarr_format=2, consolidated=False)
        zarr.open_group(scratch, mode="r+").attrs["chunk_bytes"] = _size(scratch)
        zarr.consolidate_metadata(scratch)
