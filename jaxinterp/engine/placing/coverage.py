"""Whether a recording of a masked or combined selection holds all that an edit takes from it."""

from typing import Any

import numpy as np

from jaxinterp.engine.boxes import stages
from jaxinterp.engine.origins import Origin
from jaxinterp.engine.placing.positions import Positions
from jaxinterp.engine.placing.target import (
    Target,
)
from jaxinterp.engine.recording import Request, row_blocks, selected_counts
from jaxinterp.engine.regions import Region
from jaxinterp.errors import InputError
from jaxinterp.interventions import sites


def require_recorded(
    origin: Origin,
    have: dict[str, int],
    places: dict[str, Any],
    positions: Positions,
    target: Target,
) -> None:
    """Refuse the zeros that fill a recording of a masked or combined selection."""
    site, unit_axis = origin.site, sites.features(origin.site)[0]
    if target.region.is_traced or sites.features(site) != sites.features(target.site):
        return
    units = origin.indices(unit_axis) if unit_axis in sites.UNIT_AXES else None
    layers = origin.region.stages[site] if site in sites.OUTSIDE_LAYERS else origin.indices("layer")
    first = stages(target.region.spec, target.site).start
    for stage in target.region.stages[target.site]:
        layer = layers[places["layer"][stage - first] if "layer" in have else 0]
        if origin.averaged:
            counts = selected_counts(
                Request([layer], origin.columns, units, origin.region), site, layer
            )
            # An average over only the prompts in which an entry was selected is not their mean.
            present = (origin.columns >= 0).sum(0)
            held = counts >= np.expand_dims(present.clip(1), (0, *range(2, counts.ndim)))
        else:
            held = origin.region.mask(site, layer, origin.columns, units)
            if target.kind == "mean":
                held = _held_by_all(held, origin, positions.averaged)
        if unit_axis in places and held.shape[2] > 1:
            held = held[:, :, places[unit_axis]]
        if sites.has_keys(site) and held.shape[-1] > 1:
            held = _at_keys(held, origin.batch.width, target.size("position"))
        for region in target.applied:
            if stage in region.stages[target.site] and _lacks(
                held, positions, region, stage, target
            ):
                raise InputError(
                    f"{target.what} were recorded at {origin.region.selection!r:.200}, and hold "
                    "only zeros, or only some prompts' values, for part of what is edited. Record "
                    "all of the site, or give the prompts themselves."
                )


def _at_keys(held: np.ndarray, recorded: int, width: int) -> np.ndarray:
    """`held` at the prompts' width + 1 keys. One that was not there to record is never edited."""
    keys = np.arange(width + 1) + recorded - width
    return held[..., keys.clip(0, recorded - 1)] | (keys < 0) | (keys >= recorded)


def _held_by_all(held: np.ndarray, origin: Origin, positions: np.ndarray | None) -> np.ndarray:
    if positions is None:
        return held.min(0, keepdims=True)
    held = held[np.arange(len(held))[:, None], positions % held.shape[1]]
    return (held | np.expand_dims(positions < 0, tuple(range(2, held.ndim)))).min(0, keepdims=True)


def _lacks(
    held: np.ndarray, positions: Positions, region: Region, stage: int, target: Target
) -> bool:
    """Whether a region takes a value outside `held`, which is [prompt or 1, entry, *features]."""
    batch, site = region.batch, target.site
    if positions.entries is None and target.is_followed:
        following = region.first_readings(site, stage, np.array([batch.width]))
        if ((following > 0) & ~held).any():
            return True
    columns = np.arange(batch.width)
    entries = np.zeros((1, 1, 1), int) if positions.entries is None else positions.entries
    for rows in row_blocks(len(batch), batch.width * max(held[0, 0].size, *region.shape(site))):
        codes = region.take(rows).first_readings(site, stage, columns)
        real = np.expand_dims(batch.valid[rows, : batch.width], tuple(range(2, codes.ndim)))
        for number, entry in enumerate(entries):
            taken = held[rows[:, None] % len(held), entry[rows % len(entry)] % held.shape[1]]
            selected = codes > 0 if len(entries) == 1 else codes == number + 1
            if (selected & real & ~taken).any():
                return True
    return False
