"""Label and store the results of several metrics, which one sweep or measurement computes."""

import re
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path

import xarray as xr

from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import PROMPT_ROW

# A Dataset's variables share its coordinates, so each metric has these under its own name.
OWN_COORDINATES = ("baseline", "standard_error")


def check_names(names: Collection[str], axes: Collection[str] = ()) -> None:
    """Refuse names that cannot be both a Dataset's variables and a store's folders."""
    own = {f"{name}_{coordinate}" for name in names for coordinate in OWN_COORDINATES}
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
            raise InputError(f"Name a metric with letters, digits and underscores, not {name!r}.")
    reserved = {*axes, "prompt", PROMPT_ROW, *OWN_COORDINATES}
    if taken := {*names} & (reserved | own) or own & reserved:
        raise InputError(
            f"{min(taken)!r} would name two things in the result. Rename the metric or the axis."
        )


def as_dataset(results: Mapping[str, xr.DataArray]) -> xr.Dataset:
    """Join the results. None keeps a plain `baseline`, which would pass for every metric's."""
    variables = {
        name: result.rename({c: f"{name}_{c}" for c in OWN_COORDINATES if c in result.coords})
        for name, result in results.items()
    }
    return xr.Dataset(variables)


def stores(store: str | PathLike[str] | None, names: Collection[str]) -> list[Path | None]:
    """Give each metric a folder inside `store`, which is an ordinary store of that metric."""
    if store is None:
        return [None] * len(names)
    if not isinstance(store, str | PathLike) or not str(store):
        raise InputError(f"store={store!r} must be the path of a folder.")
    folder = Path(store).expanduser()
    if (folder / ".zattrs").exists():
        raise InputError(f"{folder} is the store of a single metric. Choose another folder.")
    return [folder / name for name in names]
