"""Stores for the sweeps inside a longer job, so that a kill loses only their last cells."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

import xarray as xr

from jaxinterp.errors import InputError
from jaxinterp.storage.identity import PORTABLE_WEIGHTS, digest
from jaxinterp.storage.store import describe_axes

_current: ContextVar[tuple[Path, Iterator[int]] | None] = ContextVar("nested", default=None)


@contextlib.contextmanager
def keeping_sweeps(folder: Path) -> Iterator[None]:
    """Within this, each sweep that has no store of its own gets one in `folder`."""
    token = _current.set((folder, itertools.count()))
    try:
        yield
    finally:
        _current.reset(token)


def nested_store(
    manifest: Callable[[], Mapping[str, object]], template: xr.DataArray
) -> Path | None:
    """The store for a sweep that was given none, or None if it is not to be kept."""
    if (current := _current.get()) is None:
        return None
    folder, calls = current
    try:
        axes = describe_axes(template)
    except InputError:  # no store can hold these axes, and the user asked for none
        return None
    settings = {key: value for key, value in manifest().items() if key != PORTABLE_WEIGHTS}
    # The number keeps two sweeps apart even if they differ only in what a hash cannot see.
    return folder / f"{next(calls)}-{digest([settings, axes])}"
