"""What a user's function returns at one checkpoint, as a Dataset of host arrays."""

import numbers
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import is_named, sizes
from jaxinterp.resolve.origins import coordinates

RESERVED = ("step", "stage", "revision", "broken", "duplicate", "stale")


def as_dataset(value: Any) -> tuple[xr.Dataset, bool]:
    """A function's result as host arrays, and whether it was a single array."""
    single = not isinstance(value, xr.Dataset | dict)
    keys = list(map(str, value)) if isinstance(value, dict) else []
    if isinstance(value, dict):
        value = _merge({str(name): _as_array(part) for name, part in value.items()})
    elif single:
        array = _as_array(value)
        has_name = isinstance(array.name, str) and array.name not in (*array.coords, *array.dims)
        value = array.to_dataset(name=(has_name and array.name) or "result")
    # xarray takes a variable that is named after an axis or a coordinate for mere labels.
    lost = [key for key in keys if key not in value.data_vars]
    lost += [axis for axis in value.dims if value[axis].dims != (axis,)]
    if lost:
        raise InputError(
            f"The function's result {lost[0]!r} has the name of an axis or a coordinate. Give it "
            f"another key, such as 'by_{lost[0]}'."
        )
    if not value.data_vars:
        raise InputError("The function returned no values. Return at least one array or number.")
    if taken := [name for name in RESERVED if name in value.variables or name in value.dims]:
        raise InputError(f"The function's result uses the name {taken[0]!r}, which a series adds.")
    # A copy, since a view of a weight would keep that model's memory alive.
    value = value.as_numpy().copy(deep=True)
    for name, variable in list(value.variables.items()):
        if variable.dtype.kind in "OT":
            if not all(isinstance(item, str) for item in variable.values.flat):
                raise InputError(f"The result's {name!r} holds objects. Use numbers or text.")
            value[name] = variable.dims, np.array(variable.values.tolist(), str), variable.attrs
        elif variable.dtype.name == "bfloat16":
            value[name] = variable.astype(np.float32)
    return value, single


def _as_array(value: Any) -> xr.DataArray:
    if isinstance(value, xr.DataArray):
        return value
    if is_named(value) and not value.positional_shape:
        axes = list(sizes(value))
        return xr.DataArray(np.asarray(value.unwrap(*axes)), coordinates(value), axes)
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        return xr.DataArray(np.asarray(value))
    raise InputError(
        f"The function returned a {type(value).__name__}. Return a number, a NamedArray, a "
        "DataArray, a dict of those, or a Dataset."
    )


def _merge(arrays: dict[str, xr.DataArray]) -> xr.Dataset:
    """One Dataset. A coordinate or axis on which the arrays disagree becomes `KEY_NAME`."""
    names = {name for array in arrays.values() for name in (*array.coords, *array.dims)}
    clashes = [name for name in names if _clashes(name, arrays)]
    apart = {}
    for key, array in arrays.items():
        # An axis with labels keeps its name, and the labels of all are joined. But sweeps of
        # different numbers of prompts share none.
        joined = set(array.indexes) - ({"prompt"} if "baseline" in clashes else set())
        own = {*array.coords, *array.dims}.intersection(clashes) - joined
        apart[key] = array.rename({name: f"{key}_{name}" for name in own})
        if "baseline" in names and "baseline" not in array.coords:
            # In a Dataset it is given the other arrays' baseline, which a plot must not draw.
            apart[key] = apart[key].assign_attrs(has_baseline=0)
    try:
        aligned = xr.align(*apart.values(), join="outer")
        return xr.Dataset(dict(zip(apart, aligned, strict=True)))
    except ValueError as error:
        raise InputError(
            f"The function's results {', '.join(arrays)} do not fit in one Dataset ({error}). "
            "Give each axis distinct labels, and use keys that are not the names of axes."
        ) from None


def _clashes(name: Hashable, arrays: dict[str, xr.DataArray]) -> bool:
    with_axis = [array for array in arrays.values() if name in array.dims]
    with_coordinate = [a[name] for a in arrays.values() if name in a.coords and name not in a.dims]
    if not with_coordinate:
        return len({array.sizes[name] for array in with_axis}) > 1
    if with_axis or name in arrays:
        return True
    first, *others = (coordinate.reset_coords(drop=True) for coordinate in with_coordinate)
    return not all(first.equals(other) for other in others)
