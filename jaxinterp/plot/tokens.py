"""Which token stands at each position of a result, and how text is made fit to show."""

from typing import Any

import numpy as np
import xarray as xr

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray, is_named, sizes
from jaxinterp.interventions.prompts import PROMPT_ROW, PromptsLike
from jaxinterp.model.api import Model, codec
from jaxinterp.resolve.labelled import NO_TOKEN, as_recording, token_labels

# axis: the coordinate of a labelled recording that holds its tokens
_RECORDED = {"position": "token", "key_position": "key_token"}


def visible(text: object) -> str:
    """Text with each control character spelt out, as `\\n` is."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def as_labelled(values: NamedArray | xr.DataArray) -> xr.DataArray:
    """A NamedArray gets its recording's indices as coordinates, and NaN at its padding."""
    if isinstance(values, xr.DataArray):
        return values
    if values.positional_shape:
        raise InputError(f"The array has unnamed axes {values.positional_shape}. Tag all its axes.")
    recording, axes = as_recording(values), list(sizes(values))
    array = xr.DataArray(np.asarray(values.unwrap(*axes), float), recording.coordinates, axes)
    if recording.padding is None:
        return array
    return array.where(xr.DataArray(~recording.padding, dims=("prompt", "position")))


def is_array(values: object) -> bool:
    return isinstance(values, xr.DataArray) or is_named(values)


def is_ranking(values: xr.DataArray) -> bool:
    """Whether each cell is the logit of a token of its own, as the lens gives with `top=`."""
    if "vocab" in values.dims or not {"vocab", "token"} <= set(values.coords):
        return False
    return values["vocab"].ndim == values.ndim


def tokens_along(
    values: xr.DataArray, axis: str, model: Model | None, prompts: PromptsLike | None
) -> xr.DataArray | None:
    """The tokens along an axis, and along `prompt` if the values have it. "" is no known token."""
    if (model is None) != (prompts is None):
        raise InputError("model= and prompts= go together. Give both, or neither.")
    if axis not in values.dims:
        return None
    name = _RECORDED.get(axis, "token")
    if axis == "position" and "vocab" in values.coords:
        name = "input_token"  # in a lens, `token` is what is read out
    # A recording's own tokens come first: it may hold generated ones, which the prompts lack.
    if name in values.coords and {axis} <= set(values[name].dims) <= {axis, "prompt"}:
        return xr.DataArray(values[name].variable)
    if model is not None and axis in _RECORDED:
        return _from_prompts(values, axis, model, prompts)
    return None


def shared(tokens: xr.DataArray) -> xr.DataArray:
    """Without `prompt`: the token of all the prompts that have one there, or "" if they differ."""
    if "prompt" not in tokens.dims:
        return tokens
    found = [set(column) - {""} for column in tokens.transpose(..., "prompt").values]
    common = [texts.pop() if len(texts) == 1 else "" for texts in found]
    return xr.DataArray(np.array(common, object), dims=[d for d in tokens.dims if d != "prompt"])


def _from_prompts(values: xr.DataArray, axis: str, model: Model, prompts: Any) -> xr.DataArray:
    coder = codec(model)
    rows = _rows_of(values, model.tokenize(prompts))
    longest = max(map(len, rows))
    if axis in values.indexes:
        # Named positions make every label text, "-1" included.
        texts = map(str, values[axis].values.tolist())
        positions = [int(text) if text.removeprefix("-").isdecimal() else None for text in texts]
    elif values.sizes[axis] == longest:
        positions = list(range(-longest, 0))  # a batch is padded on the left
    else:
        raise InputError(
            f"The values have {values.sizes[axis]} entries along `{axis}`, and the prompts "
            f"{longest} tokens. Give the prompts that were run, or give the axis a coordinate."
        )
    ids = np.full((len(rows), len(positions)), NO_TOKEN)
    for column, position in enumerate(positions):
        if position is None:
            continue
        if not -longest <= position < longest:
            raise InputError(
                f"The values have {axis} {position}, but the prompts have at most {longest} "
                "tokens. Give the prompts that were run, with the same `bos`."
            )
        for row, tokens in enumerate(rows):
            if -len(tokens) <= position < len(tokens):
                ids[row, column] = tokens[position]
    found = xr.DataArray(token_labels(coder, ids), dims=("prompt", axis))
    return found if "prompt" in values.dims else shared(found)


def _rows_of(values: xr.DataArray, rows: list[list[int]]) -> list[list[int]]:
    """The prompts that are left in a result, of which some may have been selected."""
    if "prompt" in values.coords:
        indices = np.atleast_1d(values.coords.get(PROMPT_ROW, values["prompt"]).values)
        if indices.dtype.kind in "iu" and indices.min() >= 0 and indices.max() < len(rows):
            return [rows[index] for index in indices]
    if values.sizes.get("prompt", len(rows)) != len(rows):
        raise InputError(
            f"The values are for {values.sizes['prompt']} prompts, but {len(rows)} were given. "
            "Give the prompts that were run."
        )
    return rows
