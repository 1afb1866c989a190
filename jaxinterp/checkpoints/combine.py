"""Join what each checkpoint gave into one result, and flag the checkpoints not to be trusted."""

import numbers
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import xarray as xr

from jaxinterp.arrays import is_named, sizes
from jaxinterp.checkpoints.listing import Checkpoint
from jaxinterp.checkpoints.store import Outcome
from jaxinterp.errors import InputError

RESERVED = ("step", "stage", "revision", "broken", "duplicate", "stale")


def as_dataset(value: Any) -> tuple[xr.Dataset, bool]:
    """A function's result as host arrays, and whether it was a single array."""
    single = not isinstance(value, xr.Dataset | dict)
    if isinstance(value, dict):
        value = xr.Dataset({str(name): _as_array(part) for name, part in value.items()})
    elif single:
        array = _as_array(value)
        name = (
            array.name if isinstance(array.name, str) and array.name not in array.coords else None
        )
        value = array.to_dataset(name=name or "result")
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
        return xr.DataArray(np.asarray(value.unwrap(*axes)), dims=axes)
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        return xr.DataArray(np.asarray(value))
    raise InputError(
        f"The function returned a {type(value).__name__}. Return a number, a NamedArray, a "
        "DataArray, a dict of those, or a Dataset."
    )


def combine(checkpoints: list[Checkpoint], outcomes: dict[Checkpoint, Outcome | str]) -> xr.Dataset:
    """One dataset over `step`. A string in `outcomes` is why that checkpoint is broken."""
    good = {c: o for c in checkpoints if isinstance(o := outcomes[c], Outcome)}
    parts = [outcome.values for outcome in good.values()]
    first = parts[0]
    # A coordinate of floats, such as a sweep's baseline, is a measurement: it always gets the axis.
    varying = [
        name
        for name, coord in first.coords.items()
        if name not in first.dims
        and (coord.dtype.kind == "f" or not all(coord.equals(p.coords.get(name)) for p in parts))
    ]
    try:
        result = xr.concat(
            parts,
            "step",
            data_vars="all",
            coords=varying or "minimal",
            compat="override",
            join="outer",
            combine_attrs="drop_conflicts",
        )
    except ValueError as error:
        raise InputError(
            f"The checkpoints' results do not line up ({error}). Give their axes coordinates."
        ) from None
    noise = [next(iter(part.data_vars.values())).attrs.get("noise") for part in parts]
    if all(isinstance(value, numbers.Real) for value in noise):
        result = result.assign_coords(noise=("step", noise))
    rows = [row for row, checkpoint in enumerate(checkpoints) if checkpoint in good]
    result = result.assign_coords(step=rows).reindex(step=range(len(checkpoints)))
    duplicates = _duplicates(good)
    return result.assign_coords(
        step=[c.step for c in checkpoints],
        stage=("step", [c.stage for c in checkpoints]),
        revision=("step", [c.revision for c in checkpoints]),
        broken=("step", ["" if c in good else outcomes[c] for c in checkpoints]),
        duplicate=("step", [duplicates.get(c, "") for c in checkpoints]),
        stale=("step", [c in good and good[c].stale for c in checkpoints]),
    )


def _duplicates(outcomes: dict[Checkpoint, Outcome]) -> dict[Checkpoint, str]:
    """For each checkpoint that shares a matrix with others, what it shares with the closest.

    Gains and biases alone do not count: they may rightly stay as they were initialised.
    """
    holders = defaultdict(list)
    for checkpoint, outcome in outcomes.items():
        for matrix in outcome.matrices.items():
            holders[matrix].append(checkpoint)
    found = {}
    for this, outcome in outcomes.items():
        shared = Counter(
            other
            for matrix in outcome.matrices.items()
            for other in reversed(holders[matrix])
            # Warm-up starts at a learning rate of 0, so the first step changes nothing.
            if other != this and not (other.stage == this.stage and other.step + this.step == 1)
        )
        if shared:
            other, count = shared.most_common(1)[0]
            whole = count == len(outcome.matrices) and outcome.vectors == outcomes[other].vectors
            part = "all weights" if whole else f"{count} of {len(outcome.matrices)} matrices"
            more = f" (and some are in {len(shared) - 1} more)" if len(shared) > 1 else ""
            found[this] = f"{part} equal those of {other.revision}{more}"
    return found
