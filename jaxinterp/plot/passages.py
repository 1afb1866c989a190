"""Text coloured by a value for each token: whole prompts, and top examples in their context."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.colors import Colormap, to_hex

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.model.api import Model
from jaxinterp.plot.baseline import mean_baseline
from jaxinterp.plot.colours import ColourScale, scale_for
from jaxinterp.plot.tokens import as_labelled, is_array, tokens_along
from jaxinterp.plot.view import View

_MAX_TOKENS = 50_000
_LEGEND_STOPS = 11


class ShownToken(NamedTuple):
    text: str
    hint: str  # shown on hovering
    colour: np.ndarray
    marked: bool = False
    after_gap: bool = False  # tokens before it were left out


class Passage(NamedTuple):
    """Lines that share a scale."""

    heading: str
    lines: list[tuple[str, list[ShownToken]]]  # each with its label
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
    """Show prompts as HTML, with each token coloured by a value.

    Hovering over a token shows its value.

    Args:
        values: An array with a `position` axis, which gets a line for each index of its other axes.
            It may also be a list of numbers for each prompt, with one number for each token,
            including BOS and without padding.
        model: The model that gave the values. It is needed, with `prompts`, unless the values are a
            labelled recording, which has its tokens already.
        prompts: The prompts that gave the values.
        center: The value in the middle of the colour scale, as in `ji.plot.heatmap`.
        cmap: A matplotlib colour map, or its name.
        vmax: The value at the top of the scale.
        title: A title for the view.

    Returns:
        An HTML view, which a notebook shows. Its `.save(path)` writes one file that needs no
        network, and overwrites only a saved view.

    Raises:
        InputError: If the view would hold more than 50,000 tokens.

    Example:
        >>> from pathlib import Path
        >>> model = ji.load("embedded")
        >>> ji.plot.text([0, 0.9, 0.1, 0.4, 0], model=model, prompts="12+34=").save("text.html")
        >>> "position 1: 0.9" in Path("text.html").read_text(encoding="utf-8")
        True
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
            ShownToken(token or f"[{at}]", f"position {at}: {value:.4g}", colour, after_gap=gap)
            for token, at, value, colour, gap in zip(
                texts[index], positions, row, scale.colour(row), gaps, strict=True
            )
            if token or not np.isnan(value)  # padding has neither
        ]
        lines.append((_named(array, array.dims[:-1], index), shown))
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
    """Show a neuron's top examples as HTML, each in a box among the tokens around it.

    Args:
        top: The result of `ji.top_examples`, or a selection from it.
        center: The value in the middle of the colour scale, as in `ji.plot.heatmap`.
        cmap: A matplotlib colour map, or its name.
        vmax: The value at the top of the scale. By default each neuron has a separate scale.
        title: A title for the view.

    Returns:
        An HTML view, which a notebook shows. Its `.save(path)` writes one file that needs no
        network, and overwrites only a saved view.

    Raises:
        InputError: If the view would hold more than 50,000 tokens.

    Example:
        >>> from pathlib import Path
        >>> model = ji.load("embedded")
        >>> neuron = ji.at("mlp_post", layer=0, neuron=148)
        >>> top = ji.top_examples(model, ["12+34=", "50+27="], neuron, k=2)
        >>> ji.plot.examples(top).save("examples.html")
        >>> "layer 0, neuron 148" in Path("examples.html").read_text(encoding="utf-8")
        True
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
                ShownToken(token, f"position {position + at}: {near:.4g}", colour, marked=at == 0)
                for token, at, near, colour in zip(
                    texts, offsets, row, scale.colour(row), strict=True
                )
                if token
            ]
            if shown:
                lines.append((f"{value:.4g} in prompt {prompt}", shown))
        heading = ", ".join(filter(None, [*chosen, _named(top["value"], units, index)]))
        passages.append(Passage(heading, lines, scale))
    return View("passages.html", title, passages=passages)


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
