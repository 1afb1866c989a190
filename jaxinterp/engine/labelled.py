"""Recordings as xarray, and the one way in which a tool takes either kind of recording."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Bool, Int

from jaxinterp.arrays import NamedArray, is_named, named, origin_of, recorded
from jaxinterp.engine.boxes import full_axes
from jaxinterp.engine.origins import INDEXED_AXES, Origin, coordinates, padding
from jaxinterp.engine.recording import Request, selected_counts, selected_entries
from jaxinterp.engine.regions import Region
from jaxinterp.errors import InputError
from jaxinterp.interventions import sites
from jaxinterp.interventions.prompts import PROMPT_ROW
from jaxinterp.interventions.selections import at
from jaxinterp.loading.tokens import Codec

NO_TOKEN = -1  # the id of padding, whose label is ""


@dataclass(frozen=True)
class Recording:
    """What a tool needs of recorded values."""

    values: NamedArray  # 0 at `padding`
    coordinates: dict[str, list[Any]]  # of its layer, position, head and neuron axes
    padding: Bool[np.ndarray, "prompt position"] | None  # None if there is none


def as_recording(values: NamedArray | xr.DataArray, layers: int | None = None) -> Recording:
    """Takes what `Model.record` gives, labelled or not, and whatever was computed from that.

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
    labels = {axis: values[axis].values.tolist() for axis in INDEXED_AXES if axis in values.indexes}
    return Recording(named(values.values, *map(str, values.dims)), labels, padded)


def with_labels(values: NamedArray, codec: Codec) -> xr.DataArray:
    """A recording with the model's indices and its tokens, and NaN where nothing was recorded."""
    origin: Origin | None = origin_of(values)
    if origin is None:
        raise InputError("A labelled recording cannot be traced by JAX. Leave out labelled=True.")
    site, axes = origin.site, full_axes(origin.site)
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
        elif axis in sites.axes(site):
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
    indices = {axis: part[axis].values.tolist() for axis in INDEXED_AXES if axis in part.coords}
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
    features = sites.features(site)
    held = np.expand_dims(origin.columns >= 0, tuple(range(2, 2 + len(features))))
    if sites.has_keys(site):
        held = held & (_keys(origin)[1] >= 0)[:, None, None]
    if region.is_box:
        return (held.max(0, keepdims=True) if origin.averaged else held)[None]
    stages = region.stages[site] if site in sites.OUTSIDE_LAYERS else origin.indices("layer")
    request = Request(list(stages), origin.columns, region.indices(site, features[0])[0], region)
    if origin.averaged:
        return np.stack([selected_counts(request, site, stage, held) > 0 for stage in stages])
    return np.stack([held & selected_entries(request, site, stage) for stage in stages])
