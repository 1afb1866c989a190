"""Reading a config for a folder, so that what the first release began is finished by its method.

That method is edition 1. It has none of the later stages, and each later setting has the value
that `storage/covered.py` lists for it.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from jaxinterp import bundled
from jaxinterp.arithmetic.settings import StudySettings
from jaxinterp.arithmetic.stages import StudyFolder
from jaxinterp.files.config import find_config, read_config, read_toml
from jaxinterp.storage.covered import attributes, coverage

NOTICE = (
    "This folder is of edition 1, the first release's method, so its recorded settings are used "
    "and the later stages and corrections are left out. Choose a new folder to get them."
)
_NO_SETTINGS = ("weights", "portable_weights", "model", "heuristics=")  # a manifest's other keys

Settings = TypeVar("Settings", bound=StudySettings)


def read_settings(
    config: str | Path,
    cls: type[Settings],
    overrides: Mapping[str, Any],
    kind: str,
    folder: StudyFolder | None,
) -> Settings:
    """The config with `overrides`. A folder of edition 1 decides all that the user does not state.

    A bundled config states nothing, since it changes between releases. What the user states
    against the folder is kept, and the folder's check then refuses it.
    """
    path = find_config(config, kind)
    given = {key: value for key, value in overrides.items() if value is not None}
    stated = _keys(given) | (set() if _is_bundled(path, kind) else _keys(read_toml(path)))
    recorded = {key: value for key, value in _recorded(folder).items() if key not in stated}
    settings = read_config(path, cls, recorded | given)
    return _without_later_settings(settings, stated) if settings.edition == 1 else settings


def _recorded(folder: StudyFolder | None) -> dict[str, Any]:
    """The settings of a folder of edition 1 by dotted key, and nothing for any other."""
    if folder is None or not (folder.path / folder.MANIFEST).exists():
        return {}
    manifest = folder.read_manifest()
    if manifest is None or not folder.has_results():
        return {}
    if manifest.version != 1 or "edition" in manifest.settings:
        return {}
    return {"edition": 1} | {k: v for k, v in manifest.settings.items() if k not in _NO_SETTINGS}


def _is_bundled(path: Path, kind: str) -> bool:
    ours = bundled.folder("configs") / kind / path.name
    return ours.is_file() and read_toml(ours) == read_toml(path)


def _keys(table: Mapping[str, Any]) -> set[str]:
    """A config's keys, with those of its tables dotted."""
    inner = {name: value for name, value in table.items() if isinstance(value, Mapping)}
    return {*table, *(f"{name}.{key}" for name, value in inner.items() for key in value)}


def _without_later_settings(settings: Settings, stated: set[str]) -> Settings:
    tables: dict[str, Any] = {}
    for name, table in attributes(settings).items():
        if dataclasses.is_dataclass(table) and not isinstance(table, type):
            entry = coverage(type(table), attributes(table))
            later = {} if entry is None else entry.added
            first = {key: value for key, value in later.items() if f"{name}.{key}" not in stated}
            tables[name] = dataclasses.replace(table, **first)
    return dataclasses.replace(settings, **tables)
