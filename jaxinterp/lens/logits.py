"""The logit lens: what a stream, a neuron or a feature says about each token."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int

from jaxinterp.engine import devices
from jaxinterp.engine.jobs import Chunk, MemoryNeed, open_job
from jaxinterp.errors import InputError, size_text, suggest
from jaxinterp.interventions.arrays import NamedArray, sizes
from jaxinterp.interventions.sites import FEATURES
from jaxinterp.lens.fitted import JacobianLens, require_fit
from jaxinterp.lens.transport import carried
from jaxinterp.lens.vocabulary import Tokens, checked_indices, token_ids
from jaxinterp.model.api import Model, codec
from jaxinterp.nn.block import Block, BlockParts
from jaxinterp.nn.context import AnyArray
from jaxinterp.nn.ends import FinalNorm, Rows, Unembedding
from jaxinterp.nn.network import Packed
from jaxinterp.nn.outline import outline
from jaxinterp.nn.sharding import replicate, split_work, to_host
from jaxinterp.resolve.labelled import as_recording, token_labels
from jaxinterp.resolve.origins import prompt_coordinates

_LARGEST_RESULT = 4e9  # bytes


def residual(
    model: Model,
    stream: NamedArray | xr.DataArray,
    *,
    tokens: Tokens | None = None,
    top: int | None = None,
    centred: bool = True,
    lens: JacobianLens | None = None,
) -> xr.DataArray:
    """Turn a recorded residual stream into logits, by the final norm and the unembedding.

    This is the logit lens. With `lens=`, each layer's stream is first multiplied by that layer's
    matrix, which makes it the Jacobian lens.

    Args:
        model: The model that the stream was recorded from.
        stream: An array with an `embed` axis, such as `model.record(prompts, ji.at("resid_post"))`.
            It may be a labelled recording, or any part of one.
        tokens: The only tokens whose logits are computed, as ids or as texts of one token each.
        top: Keeps the k largest logits for `top=k`, and the k smallest for `top=-k`. They are
            chosen among `tokens` if those are given.
        centred: Whether to subtract the logits' mean over the whole vocabulary. That mean changes
            no probability, and it can dwarf the rest.
        lens: A lens from `ji.lens.jacobian` or `ji.lens.load`.

    Returns:
        An `xarray.DataArray` with the stream's axes, in which `embed` has become `vocab`, or `rank`
        with `top=`. The coordinates `vocab` and `token` hold the tokens' ids and texts.

    Raises:
        InputError: If the result would take over 4 GB, or if the lens belongs to another model or
            has no matrix for a layer of the stream.

    Example:
        >>> model = ji.load("embedded")
        >>> stream = model.record(["12+34=", "50+27="], ji.at("resid_post", position=-1))
        >>> top = ji.lens.residual(model, stream, top=3)
        >>> top.dims
        ('layer', 'prompt', 'rank')
        >>> top.token.isel(layer=-1, rank=0).values.tolist()
        ['46', '77']

    Notes:
        - The recording's layers and positions become coordinates. The coordinate `token` of a
          labelled recording, which holds the prompts' own tokens, becomes `input_token`.
        - Padding is NaN. With `top=`, it has the token `""` and the id -1.
        - Where a model caps its logits, as Gemma 2 does, these logits are capped too.
        - A Jacobian lens reads `resid_post`. It also reads `resid_pre` from layer 1 on, as the
          `resid_post` of the layer before. Other sites are refused, and an array that you made
          yourself counts as `resid_post`.
        - A Jacobian lens must know each vector's layer. A recording knows its layers, and so does
          an `xarray.DataArray` with a `layer` coordinate. Any other array needs a `layer` axis
          with all of the model's layers.
    """
    recording = as_recording(stream, model.spec.layers)
    have = sizes(recording.values)
    outline(model.spec).require_parts("ji.lens.residual")
    if have.get("embed") != model.spec.width or recording.values.positional_shape:
        raise InputError(
            f"The stream has the named axes {have}. Give a recording with an `embed` axis of "
            f"{model.spec.width}, such as model.record(prompts, ji.at('resid_post'))."
        )
    axes = [axis for axis in have if axis != "embed"]
    if isinstance(stream, xr.DataArray) and not np.array_equal(
        stream["embed"], range(have["embed"])
    ):
        raise InputError("The stream's `embed` axis is out of order. Sort it: .sortby('embed').")
    vectors = recording.values.unwrap(*axes, "embed")
    if lens is not None:
        require_fit(lens, model)
        vectors = carried(lens, model, stream, vectors, axes)
    found = vocabulary_logits(model, vectors, axes, tokens, top, centred=centred, is_stream=True)
    if recording.padding is not None:
        is_token = xr.DataArray(~recording.padding, dims=("prompt", "position"))
        found = found.where(is_token)
        for name, blank in {"vocab": -1, "token": ""}.items():
            if top is not None and name in found.coords:
                found.coords[name] = found[name].variable.where(is_token.variable, blank)
    if not isinstance(stream, xr.DataArray):
        return found.assign_coords(recording.coordinates | prompt_coordinates(stream))
    kept = stream.isel(embed=0, drop=True).coords
    return found.assign_coords(
        {"input_token" if name == "token" else name: kept[name].variable for name in kept}
    )


def neurons(
    model: Model,
    layer: int,
    neuron: int | Sequence[int] | np.ndarray | None = None,
    *,
    expert: int | Sequence[int] | np.ndarray | None = None,
    tokens: Tokens | None = None,
    top: int | None = None,
) -> xr.DataArray:
    """Unembed neurons' output vectors, to show which tokens each neuron promotes.

    A value is what the neuron adds to a centred logit per unit of activation, up to a positive
    factor. A gated neuron can fire below 0, and it then promotes the tokens of `top=-k`.

    Args:
        model: A model from `ji.load`.
        layer: The neurons' layer, which counts from the end if it is negative.
        neuron: One neuron or a list of them. By default all are read.
        expert: In a layer with experts, one expert or a list of them. By default all are read.
        tokens: The only tokens whose logits are computed, as ids or as texts of one token each.
        top: Keeps the k largest logits for `top=k`, and the k smallest for `top=-k`.

    Returns:
        An `xarray.DataArray` over `neuron` and `vocab`, or `neuron` and `rank` with `top=`. In a
        layer with experts it begins with an `expert` axis. A single index drops its axis. The
        coordinates `vocab` and `token` hold the tokens' ids and texts.

    Example:
        >>> model = ji.load("embedded")
        >>> promoted = ji.lens.neurons(model, layer=3, neuron=[0, 1, 2], top=5)
        >>> dict(promoted.sizes)
        {'neuron': 3, 'rank': 5}

    Notes:
        - The final norm's gain is folded in, with LayerNorm's centring. So is the gain of the norm
          that follows each MLP in OLMo and Gemma.
        - The norms' division by the stream's size is left out, and so is the router's weight in a
          layer with experts. Both are positive factors that depend on the prompt.
        - Biases and Gemma 2's cap on the logits are left out, so a value is the contribution before
          any cap.
    """
    declared, network = outline(model.spec), model.network
    declared.require_parts("ji.lens.neurons", neurons=True)
    layer = int(checked_indices(layer, model.spec.layers, "layer", single=True))
    units, given = declared.site("mlp_post").sizes_at(layer), {"expert": expert, "neuron": neuron}
    if expert is not None and "expert" not in units:
        raise InputError(f"Layer {layer} has no experts. Leave out expert={expert!r:.80}.")
    chosen = {
        axis: checked_indices(range(size) if given[axis] is None else given[axis], size, axis)
        for axis, size in units.items()
        if size is not None
    }
    directions = _neuron_directions(network.block(layer), network.final, chosen.get("expert"))
    vectors = to_host(network.mesh, directions).take(chosen["neuron"], -2)
    axes = [axis for axis, indices in chosen.items() if indices.ndim]
    result = vocabulary_logits(model, vectors, axes, tokens, top, centred=True, is_stream=False)
    return result.assign_coords({**chosen, "layer": layer})


def features(
    model: Model,
    layer: int,
    feature: int | Sequence[int] | np.ndarray | None = None,
    *,
    site: str = FEATURES,
    tokens: Tokens | None = None,
    top: int | None = None,
) -> xr.DataArray:
    """Unembed the decoder vectors of a dictionary, to show which tokens each feature promotes.

    The norms are treated as in `ji.lens.neurons`.

    Args:
        model: A model with a dictionary attached by `ji.Model.attach`.
        layer: The dictionary's layer, which counts from the end if it is negative.
        feature: One feature or a list of them. By default all are read.
        site: The name under which the dictionary was attached.
        tokens: The only tokens whose logits are computed, as ids or as texts of one token each.
        top: Keeps the k largest logits for `top=k`, and the k smallest for `top=-k`.

    Returns:
        An `xarray.DataArray` of centred logits over `feature` and `vocab`, or `feature` and `rank`
        with `top=`. The coordinates `vocab` and `token` hold the tokens' ids and texts.

    Raises:
        InputError: If the dictionary rebuilds a sublayer's input or `mlp_pre`, since its features
            then have no direction in the stream.

    Example:
        >>> model = ji.load("embedded")
        >>> axes = np.eye(model.spec.width)
        >>> dictionary = ji.features.Dictionary(axes, axes, site="resid_post", layer=2)
        >>> promoted = ji.lens.features(model.attach(dictionary), 2, [0, 1, 2], top=5)
        >>> dict(promoted.sizes)
        {'feature': 3, 'rank': 5}
    """
    spec, network = codec(model).spec, model.network
    layer = int(checked_indices(layer, spec.layers, "layer", single=True))
    codings = {each.name: each for each in spec.dictionaries if each.layer == layer}
    if not isinstance(site, str) or site not in codings:
        hint = suggest(site, codings) if codings else "Attach one there with model.attach."
        raise InputError(f"Layer {layer} has no dictionary named {site!r:.80}. {hint}")
    size = codings[site].size
    chosen = checked_indices(np.arange(size) if feature is None else feature, size, "feature")
    directions = _feature_directions(network.block(layer), network.final, chosen.ravel(), site)
    if directions is None:
        raise InputError(
            f"{site!r} writes {codings[site].writes!r}, so its features have no direction in the "
            "stream. Measure their effects with ji.sweep."
        )
    vectors = to_host(network.mesh, directions).reshape(*chosen.shape, -1)
    axes = ["feature"] * chosen.ndim
    result = vocabulary_logits(model, vectors, axes, tokens, top, centred=True, is_stream=False)
    return result.assign_coords(feature=(axes, chosen), layer=layer)


def vocabulary_logits(
    model: Model,
    vectors: Float[AnyArray, "*row embed"],
    axes: list[str],
    tokens: Tokens | None,
    top: int | None,
    *,
    centred: bool,
    is_stream: bool,
) -> xr.DataArray:
    """Unembed `vectors`, a chunk of rows at a time.

    A stream takes the final norm and the unembedding's bias. Directions are past the norm already.
    """
    chosen = None if tokens is None else token_ids(model, tokens)
    ids = np.arange(model.spec.vocab) if chosen is None else chosen
    if top is not None and not (isinstance(top, int | np.integer) and 1 <= abs(top) <= len(ids)):
        raise InputError(f"top is {top!r}. Give an integer from 1 to {len(ids)}, or its negative.")
    rows, width = math.prod(vectors.shape[:-1]), vectors.shape[-1]
    count = len(ids) if top is None else abs(top)
    size = 4 * rows * count
    if size > _LARGEST_RESULT:
        raise InputError(f"These logits would take {size_text(size)}. Give tokens= or top=.")

    network = model.network
    mean_row = _mean_row(network.unembedding, is_stream) if centred else None
    formed = network.spec.vocab if centred and mean_row is None else len(ids)
    values = np.empty((rows, count), np.float32)
    places = None if top is None else np.empty(values.shape, np.int32)

    def work(chunk: Chunk) -> tuple[Array, Array | None]:
        if is_stream:
            x = _normed_rows(network.final, vectors, chunk.rows)
        else:
            x = vectors.reshape(rows, width)[chunk.rows]
        return _unembed(network.unembedding, x, chosen, mean_row, top, centred, is_stream)

    need = _need(formed, width)
    with open_job(network, "lens") as job:
        for chunk, (logits, ranked) in job.map(np.ones(rows, int), lambda _: need, work):
            values[chunk.real_rows] = np.asarray(logits)[: chunk.real]
            if places is not None:
                places[chunk.real_rows] = np.asarray(ranked)[: chunk.real]
    values = values.reshape(*vectors.shape[:-1], count)
    dims, id_dims = [*axes, "vocab"], ["vocab"]
    if places is not None:
        dims = id_dims = [*axes, "rank"]
        ids = ids[places].reshape(values.shape)
    coords: dict[str, Any] = {"vocab": (id_dims, ids)}
    if model.tokenizer is not None:
        coords["token"] = id_dims, token_labels(codec(model), ids)
    return xr.DataArray(values, dims=dims, coords=coords, name="logit")


def _need(logits: int, width: int) -> MemoryNeed:
    """For one row that forms so many logits.

    Each chunk reads the whole unembedding, so it may be larger than a stage's temporaries. But it
    gains nothing from more rows than make that reading a sixteenth of its time.
    """
    device = devices.current()
    enough_rows = 16 * device.weight_read_tokens
    working = max(2 * logits, device.working_bytes // enough_rows)
    return MemoryNeed(held=8 * (logits + width), working=working)


@jax.jit
def _normed_rows(
    final: Packed[FinalNorm], stream: Float[Array, "*all embed"], rows: Int[np.ndarray, " row"]
) -> Float[Array, "row embed"]:
    x = stream.reshape(-1, stream.shape[-1])[rows]
    return final.unpack().norm(x.astype(jnp.float32))


@jax.jit
def _neuron_directions(
    packed: Packed[Block], final: Packed[FinalNorm], experts: Int[np.ndarray, " *expert"] | None
) -> Float[Array, "*expert neuron embed"]:
    vectors = BlockParts(packed.unpack()).neuron_directions(experts)
    return final.unpack().norm.direction(vectors).astype(jnp.float32)


@jax.jit(static_argnames="site")
def _feature_directions(
    packed: Packed[Block], final: Packed[FinalNorm], chosen: Int[Array, " feature"], site: str
) -> Float[Array, "feature embed"] | None:
    vectors = BlockParts(packed.unpack()).feature_directions(site, chosen)
    return None if vectors is None else final.unpack().norm.direction(vectors).astype(jnp.float32)


@jax.jit(static_argnames="bias")
def _mean_row(packed: Packed[Unembedding], bias: bool) -> Rows | None:
    return _unpacked(packed, bias).mean_row()


def _unpacked(packed: Packed[Unembedding], bias: bool) -> Unembedding:
    return packed.unpack() if bias else packed.unpack().for_directions()


@jax.jit(static_argnames=("top", "centred", "bias"))
def _unembed(
    packed: Packed[Unembedding],
    x: Float[Array, "row embed"],
    ids: Int[Array, " token"] | None,
    mean_row: Rows | None,
    top: int | None,
    centred: bool,
    bias: bool,
) -> tuple[Array, Array | None]:
    """The logits, and with `top` where they are among the tokens."""
    x = split_work(packed.mesh, x[:, None])[:, 0]
    unembedding = _unpacked(packed, bias)
    logits = unembedding.centred(x, ids, mean_row) if centred else unembedding(x, ids)
    if top is None:
        return replicate(packed.mesh, logits), None
    sign = 1 if top > 0 else -1
    values, places = jax.lax.top_k(sign * logits, abs(top))
    return replicate(packed.mesh, sign * values), replicate(packed.mesh, places)
