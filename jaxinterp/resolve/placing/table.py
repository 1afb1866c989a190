"""Turn given values into a `ValueTable`, with layers, heads and neurons in the model's order."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import (
    NamedArray,
    former_origins,
    is_traced,
    origin_of,
    sizes,
    spread,
)
from jaxinterp.resolve import pairing
from jaxinterp.resolve.anchors import Counted, TokensByAnchor
from jaxinterp.resolve.indices import Indices
from jaxinterp.resolve.origins import Origin
from jaxinterp.resolve.placing.coverage import require_recorded
from jaxinterp.resolve.placing.positions import Positions, place_positions
from jaxinterp.resolve.placing.target import BY_ORDER_ALONE, HOW_TO_MOVE, Target
from jaxinterp.resolve.requests import HIDDEN_SCORE
from jaxinterp.resolve.values import ValueTable, as_named, misfit, places_by_size


def given_table(value: Any, target: Target) -> ValueTable:
    """A table from a number, a plain array over the last axes, a NamedArray or a dict of them."""
    site, what = target.site, target.what
    if isinstance(value, dict):
        if site not in value:
            raise InputError(f"{what} have no entry for the site {site!r}, only {list(value)}.")
        value = value[site]
    value = as_named(value, target.region.features(site), what)
    data = spread(value, target.layout.axes, what)
    data = data if target.layout.has_layers else data[None]
    have, prompts = sizes(value), target.size("prompt")
    if target.kind != "mean" and have.get("prompt", 1) not in (1, prompts):
        raise misfit(what, "prompt", have["prompt"], prompts, None)
    indexed = [axis for axis in have if axis not in ("prompt", "position", "key_position")]
    if "layer" not in have:
        _require_layers_alike(indexed, target)
    if "key_position" in have:
        _require_keys_line_up(value, target)
    recording = origin_of(value) or _computed_from(value)
    if recording is not None and target.kind in ("patch", "mean"):
        _require_same_site(recording, target)
    if target.whole_vectors:
        _require_whole_vectors(value, target)
    places = {axis: _places(value, axis, target) for axis in indexed}
    positions = place_positions(value, data, target) if "position" in have else Positions()
    if recording is not None and not recording.region.is_box and target.kind in ("patch", "mean"):
        require_recorded(recording, places, positions, target)
    if target.kind == "mean" and "prompt" in have:
        data = _average(data, positions.averaged, site)
    key_shift = have.get("key_position", target.size("position")) - target.size("position")
    return ValueTable(_by_stage(data, places, target), positions.entries, key_shift)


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


def _require_keys_line_up(value: NamedArray, target: Target) -> None:
    """Keys cannot be selected in part, so whichever query is taken brings all of its own."""
    have, base, is_recording = sizes(value), target.region.batch, origin_of(value) is not None
    if not is_recording and have["key_position"] != base.width:
        raise misfit(target.what, "key_position", have["key_position"], base.width, None)
    if (origin := former_origins(value).get("key_position")) is not None:
        averaged = target.takes_mean(origin)
        other = origin.batch if averaged else pairing.paired(base, origin.batch)
        if is_recording and not averaged:
            by_anchor: TokensByAnchor = {(Counted.UNSTATED, Counted.UNSTATED): target.tokens}
            pairing.pair_with_source(target.codec, base, other, target.layout, by_anchor)
        pairing.require_same_keys(base, other, target.keys, averaged)
    elif "prompt" not in have:
        target.require_one_length("key_position")


def _require_layers_alike(axes: list[str], target: Target) -> None:
    """Refuse one array for several layers, along an axis on which they differ."""
    by_layer = [target.layout.sizes_at(stage) for stage in target.region.stages[target.site]]
    for axis in axes:
        if len({declared.get(axis) for declared in by_layer}) > 1:
            raise InputError(
                f"{target.what} have an axis {axis!r}, along which the selected layers differ in "
                "size. Select layers that are alike, or give the values a `layer` axis."
            )


def _require_whole_vectors(value: NamedArray, target: Target) -> None:
    axis, former = target.region.features(target.site)[-1], former_origins(value)
    size = target.size(axis)
    if axis in former:  # it may have more, for the sake of a larger layer
        is_whole = former[axis].holds(axis, np.arange(size))
    else:
        is_whole = sizes(value).get(axis, size) == size
    for origin in former.values():
        # A recording reads 0 wherever its selection leaves out part of a vector.
        is_whole &= origin.region.is_plain or origin.region.shape(origin.site)[-1] == 1
    if not is_whole:
        raise InputError(
            f"{target.what} hold only part of each vector along {axis!r}, but a subspace reads all "
            "of it. Record the whole axis, or give the source prompts."
        )


def _by_stage(data: jax.Array, places: dict[str, Indices], target: Target) -> dict[int, jax.Array]:
    """Split [layer, prompt, entry, *features] by edited stage, each over all heads or neurons."""
    layout = target.layout
    for axis, name in enumerate(layout.features, 3):
        order = places.get(name, np.arange(data.shape[axis]))
        if is_traced(order) or not np.array_equal(order, range(data.shape[axis])):
            data = jnp.take(data, order, axis)
    edited = target.region.stages[target.site]
    if len(data) == 1 and layout.is_uniform:
        return dict.fromkeys(edited, data[0])
    rows = {stage: places["layer"][stage] if len(data) > 1 else 0 for stage in edited}
    return {stage: layout.cut(data[row], stage) for stage, row in rows.items()}


def _places(value: NamedArray, axis: str, target: Target) -> Indices:
    """For each of the model's layers, heads or neurons, where the values hold it."""
    origin = former_origins(value).get(axis)
    is_unknown = is_traced(target.region.indices(target.site, axis))
    if origin is not None and is_unknown and not origin.holds(axis, target.needs(axis)):
        raise InputError(
            f"{target.what} were recorded at the {axis}s {origin.indices(axis).tolist()!s:.80}, "
            f"but a traced {axis}= may be any {axis}. Record them all. {BY_ORDER_ALONE}"
        )
    if origin is not None and origin_of(value) is not None:
        return _places_by_origin(origin, axis, target)
    by_size = places_by_size(axis, sizes(value)[axis], target.region, target.site, target.what)
    if origin is not None and not is_traced(by_size):
        needed = target.needs(axis)
        if (by_size != _places_by_origin(origin, axis, target))[needed].any():
            raise target.lost_indices(f"the {axis}s {origin.indices(axis).tolist()}")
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
