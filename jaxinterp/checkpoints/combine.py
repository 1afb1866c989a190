"""Join what each checkpoint gave into one result, and flag the checkpoints not to be trusted."""

import numbers
from collections import Counter, defaultdict

import numpy as np
import xarray as xr

from jaxinterp.checkpoints.fetching import CheckpointDigests
from jaxinterp.checkpoints.listing import Checkpoint
from jaxinterp.checkpoints.store import Outcome
from jaxinterp.errors import InputError


def combine(checkpoints: list[Checkpoint], outcomes: dict[Checkpoint, Outcome | str]) -> xr.Dataset:
    """One dataset over `step`, with NaN for each checkpoint that is broken or not in `outcomes`.

    A string in `outcomes` is why that checkpoint is broken.
    """
    good = {c: o for c in checkpoints if isinstance(o := outcomes.get(c), Outcome)}
    broken = {c: reason for c, reason in outcomes.items() if isinstance(reason, str)}
    result = xr.Dataset({"result": ("step", np.zeros(0))})
    if good:
        result = _stack(_named_alike([outcome.values for outcome in good.values()]))
    rows = [row for row, checkpoint in enumerate(checkpoints) if checkpoint in good]
    result = result.assign_coords(step=rows).reindex(step=range(len(checkpoints)))
    duplicates = _duplicates({checkpoint: o.contents for checkpoint, o in good.items()})
    return result.assign_coords(
        step=[c.step for c in checkpoints],
        stage=("step", [c.stage for c in checkpoints]),
        revision=("step", [c.revision for c in checkpoints]),
        broken=("step", [broken.get(c, "") for c in checkpoints]),
        duplicate=("step", [duplicates.get(c, "") for c in checkpoints]),
        stale=("step", [c in good and good[c].stale for c in checkpoints]),
    )


def _named_alike(parts: list[xr.Dataset]) -> list[xr.Dataset]:
    """Two arrays' baselines may agree at some steps only. Then they are kept apart at all steps."""
    names = {name for part in parts for name in part.coords}
    alike = []
    for part in parts:
        shared = {
            f"{key}_{name}": name
            for key in part.data_vars
            for name in part.coords
            if f"{key}_{name}" in names and f"{key}_{name}" not in part.coords
        }
        copies = {own: part[name].variable for own, name in shared.items()}
        alike.append(part.assign_coords(copies).drop_vars(set(shared.values())))
    return alike


def _stack(parts: list[xr.Dataset]) -> xr.Dataset:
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
    noises = {}
    for key in first.data_vars:
        noise = [part[key].attrs.get("noise") for part in parts]
        if all(isinstance(value, numbers.Real) for value in noise):
            noises[f"{key}_noise"] = ("step", noise)
    # `noise` is the first array's, unless the arrays have baselines of their own.
    key = next(iter(first.data_vars))
    coords = dict(noises) if len(noises) > 1 else {}
    if f"{key}_noise" in noises and f"{key}_baseline" not in first.coords:
        coords["noise"] = noises[f"{key}_noise"]
    return result.assign_coords({k: v for k, v in coords.items() if k not in result.data_vars})


def _duplicates(series: dict[Checkpoint, CheckpointDigests]) -> dict[Checkpoint, str]:
    """For each checkpoint that shares a matrix with others, what it shares with the closest.

    Gains and biases alone do not count: they may rightly stay as they were initialised.
    """
    holders = defaultdict(list)
    for checkpoint, contents in series.items():
        for matrix in contents.matrices.items():
            holders[matrix].append(checkpoint)
    found = {}
    for this, contents in series.items():
        shared = Counter(
            other
            for matrix in contents.matrices.items()
            for other in reversed(holders[matrix])
            # Warm-up starts at a learning rate of 0, so the first step changes nothing.
            if other != this and not (other.stage == this.stage and other.step + this.step == 1)
        )
        if shared:
            other, count = shared.most_common(1)[0]
            whole = count == len(contents.matrices) and contents.vectors == series[other].vectors
            part = "all weights" if whole else f"{count} of {len(contents.matrices)} matrices"
            more = f" (and some are in {len(shared) - 1} more)" if len(shared) > 1 else ""
            found[this] = f"{part} equal those of {other.revision}{more}"
    return found
