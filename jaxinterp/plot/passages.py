"""Text coloured by a value for each token: whole prompts, and top examples in their context."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.colors import Colormap, to_hex

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.model.api import Model
from jaxinterp.plot.baseline import mean_baseline
from jaxinterp.plot.colours import ColourScale, ink, scale_for
from jaxinterp.plot.tokens import as_labelled, is_array, tokens_along
from jaxinterp.plot.view import View

_MAX_TOKENS = 50_000
_LEGEND_STOPS = 11


@dataclass(frozen=True)
class ShownToken:
    text: str
    hint: str  # shown on hovering
    background: str
    ink: str
    marked: bool = False
    after_gap: bool = False  # tokens before it were left out


@dataclass(frozen=True)
class Line:
    label: str
    tokens: list[ShownToken]


@dataclass(frozen=True)
class Passage:
    """Lines that share a scale."""

    heading: str
    lines: list[Line]
    scale: ColourScale

    @property
    def gradient(self) -> str:
        return ", ".join(map(to_hex, self.scale.colours(np.linspace(0, 1, _LEGEND_STOPS))))


def text(
    values: xr.DataArray | NamedArray | Sequence[Any] | np.ndarray,
    *,
    model: Model | None = None,
    prompts: PromptsLike | None = None,
    center: float | None = None,
    cmap: str | Colormap | None = None,
    vmax: float | None = None,
    title: str | None = None,
) -> View:
    """Colour each token by its value, which hovering shows. The colours are as in `heatmap`.

    `values` has a `position` axis, and gets a line for each index of its other axes. A labelled
    recording brings its tokens. A sweep, a NamedArray, or a list of numbers for each prompt needs
    the `model` and the `prompts` that it came from.
    """
    given: Any = values
    array = as_labelled(given) if is_array(given) else _from_lists(given, model, prompts)
    if "position" not in array.dims or array.dtype.kind not in "biuf" or array.size == 0:
        raise InputError(
            f"Cannot colour text by {array.dtype} values with the axes {dict(array.sizes)}. Give "
            "numbers with a `position` axis."
        )
    _check_size(array.size, dict(array.sizes))
    tokens = tokens_along(array, "position", model, prompts)
    if tokens is None:
        raise InputError(
            "These values do not say what their tokens are. Give model= and prompts=, or record "
            "with labelled=True."
        )
    center = mean_baseline(array) if center is None else center
    if "prompt" in array.dims:
        array = array.transpose("prompt", ...)
        if "position" not in array.indexes:
            array = array.where(tokens != "")
    array = array.transpose(..., "position").astype(float)
    scale = scale_for(array.values, center, cmap, vmax)
    texts = tokens.variable.set_dims(dict(array.sizes)).values
    positions = array["position"].values.tolist()
    gaps = [False, *(not (isinstance(a, int) and b == a + 1) for a, b in pairwise(positions))]

    lines = []
    for index in np.ndindex(array.shape[:-1]):
        row = array.values[index]
        shown = [
            _token(token or f"[{at}]", f"position {at}: {value:.4g}", colour, after_gap=gap)
            for token, at, value, colour, gap in zip(
                texts[index], positions, row, scale.colour(row), gaps, strict=True
            )
            if token or not np.isnan(value)  # padding has neither
        ]
        lines.append(Line(_named(array, array.dims[:-1], index), shown))
    heading = str(array.attrs.get("metric") or array.name or "")
    return View("passages.html", title, passages=[Passage(heading, lines, scale)])


def examples(
    top: xr.Dataset,
    *,
    center: float | None = None,
    cmap: str | Colormap | None = None,
    vmax: float | None = None,
    title: str | None = None,
) -> View:
    """Show the result of `ji.top_examples`: each example boxed, among the tokens around it.

    Each unit has its own scale, unless `vmax` is given.
    """
    needed = ("value", "prompt", "position", "context", "context_value")
    if not isinstance(top, xr.Dataset) or not all(name in top.variables for name in needed):
        raise InputError(f"Cannot show {top!r:.80}. Give the Dataset that ji.top_examples returns.")
    if "offset" not in top.dims:
        raise InputError("These examples have lost their context. Keep the axis `offset`.")
    _check_size(top["context"].size, dict(top["context"].sizes))
    if "rank" not in top.dims:
        top = top.reset_coords([name for name in needed if name in top.coords]).expand_dims("rank")
    units = [axis for axis in top["value"].dims if axis != "rank"]
    offsets = top["offset"].values
    # A unit that was chosen by one index is still named.
    chosen = [f"{name} {c.item()}" for name, c in top.coords.items() if c.ndim == 0]

    passages = []
    for index in np.ndindex(*(top.sizes[axis] for axis in units)):
        unit = top.isel(dict(zip(units, index, strict=True))).transpose("rank", "offset")
        scale = scale_for(unit["context_value"].values, center, cmap, vmax)
        lines = []
        for value, prompt, position, texts, row in zip(
            *(unit[name].values for name in needed), strict=True
        ):
            shown = [
                _token(token, f"position {position + at}: {near:.4g}", colour, marked=at == 0)
                for token, at, near, colour in zip(
                    texts, offsets, row, scale.colour(row), strict=True
                )
                if token
            ]
            if shown:
                lines.append(Line(f"{value:.4g} in prompt {prompt}", shown))
        heading = ", ".join(filter(None, [*chosen, _named(top["value"], units, index)]))
        passages.append(Passage(heading, lines, scale))
    return View("passages.html", title, passages=passages)


def _token(
    text: str, hint: str, colour: np.ndarray, *, marked: bool = False, after_gap: bool = False
) -> ShownToken:
    return ShownToken(str(text), hint, to_hex(tuple(colour)), ink(colour), marked, after_gap)


def _named(array: xr.DataArray, axes: Sequence[Any], index: tuple[int, ...]) -> str:
    return ", ".join(f"{axis} {array[axis].values[i]}" for axis, i in zip(axes, index, strict=True))


def _check_size(count: int, sizes: dict[Any, int]) -> None:
    if count > _MAX_TOKENS:
        raise InputError(
            f"The axes {sizes} make {count:,} tokens, and a view holds {_MAX_TOKENS:,}. Select "
            "fewer, as with .sel(neuron=[0, 1])."
        )


def _from_lists(values: Any, model: Model | None, prompts: PromptsLike | None) -> xr.DataArray:
    """A list of numbers for each prompt, or one list for one prompt, laid out as a batch is."""
    if model is None or prompts is None:
        raise InputError(f"Cannot colour text by {values!r:.80} alone. Give model= and prompts=.")
    lengths = [len(tokens) for tokens in model.tokenize(prompts)]
    try:
        rows = [np.asarray(row, float) for row in values]
    except (TypeError, ValueError):
        raise InputError(f"values is {values!r:.80}. Give numbers, one for each token.") from None
    if all(row.ndim == 0 for row in rows):
        rows = [np.array(rows)]
    if [row.shape for row in rows] != [(length,) for length in lengths]:
        raise InputError(
            f"The prompts have {lengths!s:.80} tokens, but there are "
            f"{[row.size for row in rows]!s:.80} values. Give one for each token, with BOS and "
            "without padding."
        )
    padded = [np.pad(row, (max(lengths) - len(row), 0), constant_values=np.nan) for row in rows]
    return xr.DataArray(np.array(padded), dims=("prompt", "position"))
