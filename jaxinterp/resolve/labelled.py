"""Turn a recording into labelled xarray and back, so that a tool can take either kind."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Bool, Int

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray, is_named, named, origin_of, recorded
from jaxinterp.interventions.prompts import PROMPT_ROW
from jaxinterp.interventions.selections import at
from jaxinterp.loading.tokens import Codec
from jaxinterp.resolve.origins import Origin, coordinates, padding
from jaxinterp.resolve.regions import Region
from jaxinterp.resolve.requests import Request, over_features

NO_TOKEN = -1  # the id of padding, whose label is ""
_UNLABELLED_AXES = ("prompt", "key_position", "embed", "head_dim")


@dataclass(frozen=True)
class Recording:
    """What a tool needs of recorded values."""

    values: NamedArray  # 0 at `padding`
    coordinates: dict[str, list[Any]]  # of its layer, position, head and neuron axes
    padding: Bool[np.ndarray, "prompt position"] | None  # None if there is none


def as_recording(values: NamedArray | xr.DataArray, layers: int | None = None) -> Recording:
    """Take what `Model.record` gives, labelled or not, or what was computed from that.

    A NaN that is not padding stays NaN. For `layers`, see `origins.coordinates`.
    """
    if not isinstance(values, xr.DataArray):
        if not is_named(values):
            raise InputError(
                "Expected a NamedArray or an xarray.DataArray, as model.record gives for one "
                f"site, but got {values!r:.80}."
            )
        return Recording(values, coordinates(values, layers), padding(values))
    padded = None
    if {"prompt", "position"} <= set(values.dims):
        blank = values.isnull().all(set(values.dims) - {"prompt", "position"})
        if "token" in values.coords:
            blank = blank & (values["token"] == "")
        if blank.any():
            values, padded = values.where(~blank, 0), blank.transpose("prompt", "position").values
    labelled = (axis for axis in values.indexes if axis not in _UNLABELLED_AXES)
    labels = {str(axis): values[axis].values.tolist() for axis in labelled}
    return Recording(named(values.values, *map(str, values.dims)), labels, padded)


def with_labels(values: NamedArray, codec: Codec) -> xr.DataArray:
    """A recording with the model's indices and its tokens, and NaN where nothing was recorded."""
    origin: Origin | None = origin_of(values)
    if origin is None:
        raise InputError("A labelled recording cannot be traced by JAX. Leave out labelled=True.")
    site, layout = origin.site, origin.region.layout(origin.site)
    axes = layout.full_axes
    dropped = [axis for axis in axes if axis not in origin.axes]
    data = np.asarray(values.unwrap(*origin.axes))
    data = np.expand_dims(data, [axes.index(axis) for axis in dropped])
    data = data.astype(np.float64 if data.dtype == np.float64 else np.float32)
    np.copyto(data, np.nan, where=~_recorded(origin))

    # A coordinate's encoding outlasts indexing and arithmetic, so `without_labels` finds it there.
    tokens = xr.Variable(("prompt", "position"), _tokens(origin, codec), None, {"origin": origin})
    coords: dict[str, Any] = {"token": tokens}
    for axis, size in zip(axes, data.shape, strict=True):
        if axis == "position":
            coords[axis] = origin.labels(axis) or np.arange(size)
        elif axis == "key_position":
            coords[axis], keys = _keys(origin)
            coords["key_token"] = ("prompt", axis), _tokens(origin, codec, keys)
        elif axis == "prompt":
            coords |= {} if origin.averaged else origin.batch.coordinates
        elif layout.has_layers if axis == "layer" else axis in origin.region.features(site):
            coords[axis] = origin.indices(axis)
    return xr.DataArray(data, coords, axes, name=site).squeeze(dropped)


def without_labels(values: Any, codec: Codec) -> Any:
    """Turn labelled recordings, or parts of them, back into ones that an edit can place."""
    if isinstance(values, dict):
        return {site: without_labels(each, codec) for site, each in values.items()}
    if not isinstance(values, xr.DataArray) or "token" not in values.coords:
        return values
    whole: Origin | None = values["token"].encoding.get("origin")
    if whole is None or set(values.dims) <= {"embed", "head_dim"}:
        return values
    origin = _origin_of_part(whole, values)
    if "prompt" in values.coords and "prompt" not in values.dims:
        values = values.expand_dims("prompt")
    fits = set(values.dims) == set(origin.axes)
    if fits:
        values = values.transpose(*origin.axes)
        data = values.values
        expected = with_labels(recorded(jnp.zeros(data.shape), origin.axes, origin), codec)
        fits = bool((expected["token"].values == values["token"].values).all())
    if not fits or (np.isnan(data) & expected.notnull().values).any():
        raise InputError(
            "This labelled recording has NaN in it, or was averaged, joined or reshaped, so its "
            "values cannot be placed. Record just what is edited, or use Model.record_mean."
        )
    return recorded(jnp.where(np.isnan(data), 0, data), origin.axes, origin)


def _origin_of_part(whole: Origin, part: xr.DataArray) -> Origin:
    """What would have to be recorded to give the part of a recording that `.sel` has left."""
    axes = {*whole.region.layout(whole.site).axes} - {"prompt", "key_position"}
    indices = {axis: part[axis].values.tolist() for axis in sorted(axes) if axis in part.coords}
    every_position = whole.labels("position") or list(range(whole.batch.width))
    if indices["position"] == every_position:
        indices["position"] = list(whole.positions) or None
    elif [indices["position"]] == every_position and whole.positions:
        (indices["position"],) = whole.positions
    batch = whole.batch
    if "prompt" in part.coords:
        batch = batch.take(np.ravel(part.coords.get(PROMPT_ROW, part["prompt"])))
    region = Region(at(whole.site, **indices), whole.region.spec, batch)
    return Origin(whole.site, region, whole.averaged)


def token_labels(codec: Codec, ids: Int[np.ndarray, "*shape"]) -> np.ndarray:
    """Each token's text, or its id as text if there is no tokenizer."""
    distinct = np.unique(ids[ids != NO_TOKEN]).tolist()
    by_id = np.full(max(distinct, default=0) + 2, "", object)  # NO_TOKEN finds the spare last entry
    by_id[distinct] = (
        list(map(str, distinct)) if codec.tokenizer is None else codec.labels(distinct)
    )
    return by_id[ids]


def _tokens(origin: Origin, codec: Codec, columns: np.ndarray | None = None) -> np.ndarray:
    """[prompt, n]: the labels at some columns. An average has those that its prompts share."""
    columns = origin.columns if columns is None else columns
    ids = np.where(columns >= 0, np.take_along_axis(origin.batch.tokens, columns, 1), NO_TOKEN)
    if origin.averaged:
        one = ids.max(0, keepdims=True)
        ids = np.where(((ids == one) | (ids == NO_TOKEN)).all(0), one, NO_TOKEN)
    return token_labels(codec, ids)


def _keys(origin: Origin) -> tuple[np.ndarray, Int[np.ndarray, "prompt key"]]:
    """The keys' coordinate, which counts as that of all positions does, and their columns."""
    batch = origin.batch
    columns = np.arange(batch.width)
    labels = columns if batch.valid.all() else columns - batch.width
    return labels, np.where(batch.valid, columns, -1)


def _recorded(origin: Origin) -> Bool[np.ndarray, "layer prompt position *features"]:
    """Where a recording holds a value. An axis along which that does not vary has size 1."""
    site, region = origin.site, origin.region
    layout = region.layout(site)
    held = over_features(origin.columns >= 0, len(layout.features))
    if layout.has_keys:
        held = held & np.expand_dims(_keys(origin)[1] >= 0, tuple(range(1, held.ndim - 1)))
    if region.is_box:
        return (held.max(0, keepdims=True) if origin.averaged else held)[None]
    stages = origin.indices("layer") if layout.has_layers else region.stages[site]
    request = Request(list(stages), origin.columns, region)
    if origin.averaged:
        masks = [request.selected_counts(site, stage, held) > 0 for stage in stages]
    else:
        masks = [held & request.selected_entries(site, stage) for stage in stages]
    return np.stack(np.broadcast_arrays(*masks))
