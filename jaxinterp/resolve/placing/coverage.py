"""Check that a recording of a masked or combined selection holds all that an edit takes from it.

Such a recording reads 0 outside its selection, and those zeros must never be patched in.
"""

import numpy as np
from jaxtyping import Bool

from jaxinterp.errors import InputError
from jaxinterp.resolve.anchors import all_anchors
from jaxinterp.resolve.indices import Indices
from jaxinterp.resolve.origins import Origin
from jaxinterp.resolve.placing.positions import Positions
from jaxinterp.resolve.placing.target import Target
from jaxinterp.resolve.regions import Region
from jaxinterp.resolve.requests import Request, over_features, row_blocks

Held = Bool[np.ndarray, "#prompt entry *features"]  # where a recording has real values


def require_recorded(
    origin: Origin, places: dict[str, Indices], positions: Positions, target: Target
) -> None:
    """`places` and `positions` say where the recording has each of the edit's layers and tokens."""
    site, layout = origin.site, origin.region.layout(origin.site)
    if target.region.is_traced or layout.features != target.layout.features:
        return
    layers = origin.indices("layer") if layout.has_layers else origin.region.stages[site]
    for stage in target.region.stages[target.site]:
        held = _held(origin, layers[places["layer"][stage] if "layer" in places else 0])
        if target.kind == "mean" and not origin.averaged:
            held = _held_by_all(held, positions.averaged)
        for axis, name in enumerate(layout.features, 2):
            if name in places and held.shape[axis] > 1:
                held = held.take(places[name], axis)
        if layout.has_keys and held.shape[-1] > 1:
            held = _at_keys(held, origin.batch.width, target.size("position"))
        held = target.layout.cut(held, stage)
        for region in target.applied:
            is_edited = stage in region.stages[target.site]
            if is_edited and _lacks(held, positions, region, stage, target):
                raise InputError(
                    f"{target.what} were recorded at {origin.region.selection!r:.200}, and hold "
                    "only zeros, or only some prompts' values, for part of what is edited. Record "
                    "all of the site, or give the prompts themselves."
                )


def _held(origin: Origin, layer: int) -> Held:
    site, region = origin.site, origin.region
    if not origin.averaged:
        return np.asarray(region.recorded_mask(site, layer, origin.columns))
    has_token = over_features(origin.columns >= 0, len(region.layout(site).features))
    counts = Request([layer], origin.columns, region).selected_counts(site, layer, has_token)
    # An average over only the prompts in which an entry was selected is not their mean.
    return counts >= has_token.sum(0, keepdims=True).clip(1)


def _at_keys(held: Held, recorded: int, width: int) -> Held:
    """`held` at the prompts' width + 1 keys. One that was not there to record is never edited."""
    keys = np.arange(width + 1) + recorded - width
    return held[..., keys.clip(0, recorded - 1)] | (keys < 0) | (keys >= recorded)


def _held_by_all(held: Held, positions: np.ndarray | None) -> Held:
    if positions is None:
        return held.min(0, keepdims=True)
    held = held[np.arange(len(held))[:, None], positions % held.shape[1]]
    return (held | over_features(positions < 0, held.ndim - 2)).min(0, keepdims=True)


def _lacks(held: Held, positions: Positions, region: Region, stage: int, target: Target) -> bool:
    """Whether a region takes a value from outside `held`."""
    batch, site = region.batch, target.site
    serves_following = positions.entries is None and target.is_followed
    if serves_following and (region.mask(site, stage, np.array([batch.width])) & ~held).any():
        return True
    entries = np.zeros((1, 1, 1), int) if positions.entries is None else positions.entries
    anchors = all_anchors(batch) if len(entries) > 1 else [None]
    for rows in row_blocks(len(batch), batch.width * max(held[0, 0].size, *region.shape(site))):
        real = over_features(batch.valid[rows, : batch.width], held.ndim - 2)
        for anchor, entry in zip(anchors, entries, strict=True):
            selected = region.take(rows).mask(site, stage, np.arange(batch.width), anchor)
            taken = held[rows[:, None] % len(held), entry[rows % len(entry)] % held.shape[1]]
            if (selected & real & ~taken).any():
                return True
    return False
