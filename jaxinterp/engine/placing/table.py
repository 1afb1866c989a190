"""Given values as a `Table`, with their layers, heads and neurons in the model's order."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp.arrays import NamedArray, former_origins, origin_of, sizes, spread
from jaxinterp.engine import sources
from jaxinterp.engine.boxes import Counted, is_traced, stages
from jaxinterp.engine.origins import Origin
from jaxinterp.engine.placing.coverage import require_recorded
from jaxinterp.engine.placing.positions import Positions, place_positions
from jaxinterp.engine.placing.target import (
    BY_ORDER_ALONE,
    HOW_TO_MOVE,
    Target,
    lost_indices,
    require_one_length,
    takes_mean,
)
from jaxinterp.engine.recording import HIDDEN_SCORE
from jaxinterp.engine.values import (
    Table,
    as_named,
    misfit,
    places_by_size,
)
from jaxinterp.errors import InputError
from jaxinterp.interventions import sites


def given_table(value: Any, target: Target) -> Table:
    """A table from a number, a plain array over the last axes, a NamedArray or a dict of them."""
    site, what = target.site, target.what
    if isinstance(value, dict):
        if site not in value:
            raise InputError(f"{what} have no entry for the site {site!r}, only {list(value)}.")
        value = value[site]
    value = as_named(value, sites.features(site), what)
    data = spread(value, sites.axes(site), what)
    data = data[None] if site in sites.OUTSIDE_LAYERS else data
    have, origin = sizes(value), origin_of(value)
    _check_sizes(have, origin, target)
    if (keyed := former_origins(value).get("key_position")) is not None:
        averaged = takes_mean(keyed, target)
        other = keyed.batch if averaged else sources.paired(target.region.batch, keyed.batch)
        sources.require_same_keys(target.region.batch, other, target.keys, averaged)
    elif "key_position" in have and "prompt" not in have:
        require_one_length("key_position", target)
    recording = origin or _computed_from(value)
    if recording is not None and target.kind in ("patch", "mean"):
        _require_same_site(recording, target)
    if target.whole_vectors:
        _require_whole_vectors(value, target)
    indexed = [axis for axis in have if axis in ("layer", *sites.UNIT_AXES)]
    places: dict[str, Any] = {axis: _places(value, axis, target) for axis in indexed}
    positions = place_positions(value, data, target) if "position" in have else Positions()
    if recording is not None and not recording.region.is_box and target.kind in ("patch", "mean"):
        require_recorded(recording, have, places, positions, target)
    if target.kind == "mean" and "prompt" in have:
        data = _average(data, positions.averaged, site)
    key_shift = have.get("key_position", target.size("position")) - target.size("position")
    return Table(_by_stage(data, places, target), positions.entries, key_shift)


def _computed_from(value: NamedArray) -> Origin | None:
    """The recording whose very axes some values have, as they do after arithmetic on it."""
    former = former_origins(value)
    origin: Origin | None = next(iter(former.values()), None)
    if origin is None or any(other is not origin for other in former.values()):
        return None
    return origin if set(former) == set(sizes(value)) == set(origin.axes) else None


def _require_same_site(origin: Origin, target: Target) -> None:
    """Refuse a recording of another site, unless it moves the stream to another layer."""
    if origin.site == target.site:
        return
    in_stream = origin.site.startswith("resid_") and target.site.startswith("resid_")
    same_layer = origin.region.stages[origin.site] == target.region.stages[target.site]
    if not in_stream or "layer" in origin.axes or same_layer:
        raise InputError(
            f"{target.what} were recorded at {origin.site!r}, not at {target.site!r}. Record the "
            f"site that is edited. {BY_ORDER_ALONE}"
        )


def _check_sizes(have: dict[str, int], origin: Origin | None, target: Target) -> None:
    """Of the axes that cannot be selected in part."""
    for axis, found in have.items():
        if axis == "prompt":
            fits = target.kind == "mean" or found in (1, target.size(axis))
        elif axis == "key_position":
            fits = origin is not None or found == target.size(axis)
        else:
            fits = axis not in ("embed", "head_dim") or found == target.size(axis)
        if not fits:
            raise misfit(target.what, axis, found, target.size(axis), None)
    if origin is not None and "key_position" in have and not takes_mean(origin, target):
        # Whichever query is taken, its keys must line up with the prompt's.
        base, unstated = target.region.batch, (Counted.UNSTATED, Counted.UNSTATED)
        source = sources.paired(base, origin.batch)
        sources.pair_with_source(target.codec, base, source, target.site, {unstated: target.tokens})


def _require_whole_vectors(value: NamedArray, target: Target) -> None:
    axis = sites.features(target.site)[-1]
    is_whole = sizes(value).get(axis, target.size(axis)) == target.size(axis)
    for origin in former_origins(value).values():
        # A recording reads 0 wherever its selection leaves out part of a vector.
        is_whole &= origin.region.is_box or origin.region.shape(origin.site)[-1] == 1
    if not is_whole:
        raise InputError(
            f"{target.what} hold only part of each vector along {axis!r}, but a subspace reads all "
            "of it. Record the whole axis, or give the source prompts."
        )


def _by_stage(data: jax.Array, places: dict[str, Any], target: Target) -> dict[int, jax.Array]:
    """Each edited stage's part of [layer, prompt, entry, *features], over all heads or neurons."""
    units = places.get(sites.features(target.site)[0])
    if units is not None and (is_traced(units) or not np.array_equal(units, range(data.shape[3]))):
        data = jnp.take(data, units, 3)
    edited = target.region.stages[target.site]
    if len(data) == 1:
        return dict.fromkeys(edited, data[0])
    first = stages(target.region.spec, target.site).start
    return {stage: data[places["layer"][stage - first]] for stage in edited}


def _places(value: NamedArray, axis: str, target: Target) -> Any:
    """For each of the model's layers, heads or neurons, where the values hold it."""
    origin = former_origins(value).get(axis)
    traced = is_traced(target.region.indices(target.site, axis)[0])
    if origin_of(value) is not None and not traced:
        return _places_by_origin(origin_of(value), axis, target)
    by_size = places_by_size(axis, sizes(value)[axis], target.region, target.site, target.what)
    if origin is not None and not traced:
        needed = target.needs(axis)
        if (by_size != _places_by_origin(origin, axis, target))[needed].any():
            raise lost_indices(f"the {axis}s {origin.indices(axis).tolist()}", target)
    return by_size


def _places_by_origin(origin: Origin, axis: str, target: Target) -> np.ndarray:
    held, needed, full = origin.indices(axis), target.needs(axis), target.size(axis)
    if len(lacking := np.setdiff1d(needed, held)):
        raise InputError(
            f"{target.what} were recorded at the {axis}s {held.tolist()!s:.80}, and lack "
            f"{axis} {lacking[0]}. Record the {axis}s that are edited. {HOW_TO_MOVE}"
        )
    places = np.zeros(max(full, held.max() + 1), int)
    places[held] = np.arange(len(held))
    return places[:full]


def _average(data: jax.Array, positions: np.ndarray | None, site: str) -> jax.Array:
    """The mean of [layer, prompt, position, *features] over prompts, at `positions` of each."""
    counted: Any = np.ones((1, data.shape[1], 1) + (1,) * (data.ndim - 3), bool)
    if positions is not None:
        data = data[:, np.arange(len(positions))[:, None], positions]
        counted = np.expand_dims(positions >= 0, (0, *range(3, data.ndim)))
    if site == "scores":
        counted = counted & (data > HIDDEN_SCORE / 2)
    dtype = jnp.promote_types(data.dtype, jnp.float32)
    total = jnp.where(counted, data, 0).sum(1, dtype, keepdims=True)
    counts = counted.sum(1, keepdims=True)
    return jnp.where(counts > 0, total / counts.clip(1).astype(dtype), HIDDEN_SCORE)
