"""Heat maps of labelled arrays."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import cast

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import Colormap
from matplotlib.ticker import MaxNLocator

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.model.api import Model
from jaxinterp.plot.annotations import TEXT, cell_text, with_cell_text
from jaxinterp.plot.baseline import mean_baseline
from jaxinterp.plot.colours import ColourScale, ink, scale_for
from jaxinterp.plot.figure import Figure
from jaxinterp.plot.tokens import as_labelled, is_array, shared, tokens_along, visible

_MAX_PANELS = 48
# Below the pixels that a panel gets, so that no cell falls between two of them.
_MAX_DRAWN = 256
_MAX_TICKS = 16
_MAX_NAMES = 48


def plain(text: object) -> str:
    """Text that matplotlib draws as it is: no mathematics between `$`, no control characters."""
    return visible(text).replace("$", r"\$")


def heatmap(
    values: xr.DataArray | NamedArray,
    *,
    ax: Axes | None = None,
    title: str | None = None,
    model: Model | None = None,
    prompts: PromptsLike | None = None,
    center: float | None = None,
    cmap: str | Colormap | None = None,
    vmax: float | None = None,
    annotate: bool | str | None = None,
) -> Figure:
    """Draw a sweep, a recording, a logit lens or any other labelled array as a heat map.

    The values are averaged over `prompt`, unless that is their only axis. The first axis runs down
    and the last runs across. Any axes between them become panels. Grey cells are NaN or infinite.

    Args:
        values: An `xarray.DataArray` or a NamedArray.
        ax: The matplotlib axes to draw into. The default is a new figure.
        title: A title for the figure.
        model: The model that gave the result. With `prompts`, it labels each position by its token.
            A labelled recording has its tokens already.
        prompts: The prompts that gave the result. If you ran them with `bos=`, give
            `ji.Prompts(texts, bos=...)`.
        center: The value in the middle of the colour scale. The default is the mean of the result's
            `baseline`, or else 0.
        cmap: A matplotlib colour map, or its name. The default is "RdBu_r". It is "Reds", on a
            scale that starts at 0, if there is no `center`, no baseline and no negative value.
        vmax: The value at the top of the scale. The bottom lies equally far below the centre. By
            default the scale holds every cell.
        annotate: True writes each value in its cell, and the name of a coordinate writes that
            coordinate. By default only the tokens of a lens are written.

    Returns:
        A matplotlib Figure. A notebook shows it, and `.savefig(path)` writes it.

    Example:
        >>> model = ji.load("embedded")
        >>> stream = model.record(["12+34=", "50+27="], ji.at("resid_post", position=-1))
        >>> axes = ji.plot.heatmap(stream).axes[0]
        >>> axes.get_ylabel(), axes.get_xlabel()
        ('layer', 'embed')

    Notes:
        - A position is labelled by its token and then its index or name, as in `12 [1]`. The token
          is left out where the prompts differ.
        - The colour bar names the baseline. The baseline is ignored if arithmetic has moved the
          values away from it, as in `result - result.baseline`.
        - Text can be written in up to 2,000 cells, with at most 64 along an axis and 12 panels.
        - In a lens with `top=`, each cell shows its token, and each prompt is drawn separately. A
          lens that is too large for that is drawn as mean logits.
        - If an axis is too long to draw cell by cell, each stripe shows the cell of its range that
          is farthest from the centre of the scale.
    """
    if not is_array(values) or (values := as_labelled(values)).size == 0:
        raise InputError("heatmap needs an xarray.DataArray that holds values, such as a sweep's.")
    label = [str(values.attrs.get("metric") or values.name or "value")]
    baseline = mean_baseline(values)
    values = with_cell_text(values, annotate, one_panel=ax is not None)
    values = _as_drawn(values, model, prompts)
    if (texts := cell_text(values, annotate)) is not None:
        values = values.assign_coords({TEXT: texts})
    if baseline is not None:
        label.append(f"(baseline {baseline:.4g})")
    if missing := int((~np.isfinite(values.values)).sum()):
        label.append(f"grey: {missing:,} NaN or infinite")
    numbers = np.asarray(values, dtype=float)
    scale = scale_for(numbers, baseline if center is None else center, cmap, vmax)
    panels = _panels(values)
    if ax is None:
        axes = _grid(len(panels), panels[0][1].shape, texts)
    elif len(panels) == 1:
        axes = [ax]
    else:
        raise InputError(f"One ax cannot hold the axes {values.dims}. Select two, or leave ax out.")
    ticks, aspect = (_MAX_TICKS, 20) if len(panels) == 1 else (_MAX_TICKS // 2, 40)
    for axis, (name, panel) in zip(axes, panels, strict=True):
        cells = np.atleast_2d(np.asarray(panel, dtype=float))
        image = axis.imshow(
            _thin(_thin(cells, scale.centre).T, scale.centre).T,
            cmap=scale.colours,
            norm=scale.norm,
            aspect="auto",
            interpolation="nearest",
            extent=(-0.5, cells.shape[1] - 0.5, cells.shape[0] - 0.5, -0.5),
        )
        if texts is not None:
            _write(axis, cells, np.atleast_2d(panel[TEXT].values), scale)
        down, across = (None, None, *panel.dims)[-2:]
        _label(axis.xaxis, panel, across, ticks)
        _label(axis.yaxis, panel, down, ticks)
        if name:
            axis.set_title(plain(name), fontsize="medium")
    figure = cast(Figure, axes[0].get_figure(root=True))
    extend = "neither" if vmax is None else _overflow(numbers, scale)
    bar = axes[0].figure.colorbar(image, ax=axes, aspect=aspect, extend=extend)
    bar.set_label("\n".join(map(plain, label)))
    bar.ax.ticklabel_format(useOffset=False)
    if title is not None and ax is not None:
        ax.set_title(plain(title))
    elif title is not None:
        figure.suptitle(plain(title), wrap=True)
    return figure


def _as_drawn(
    values: xr.DataArray, model: Model | None, prompts: PromptsLike | None
) -> xr.DataArray:
    """The mean over prompts, unless they are drawn apart, with the tokens of each axis."""
    has_own_text = TEXT in values.coords and "prompt" in values[TEXT].dims
    average = "prompt" in values.dims and values.ndim > 1 and not has_own_text
    for axis in ("position", "key_position", "vocab"):
        if (tokens := tokens_along(values, axis, model, prompts)) is not None:
            values = values.assign_coords({f"{axis} tokens": shared(tokens) if average else tokens})
    return values.mean("prompt", skipna=False) if average else values


def _names(values: xr.DataArray, dim: Hashable) -> list[str]:
    """What each index of an axis is called: `Mary [2]` where its token is known."""
    labels = values[dim].values
    names = [f"{label:.4g}" if labels.dtype.kind == "f" else str(label) for label in labels]
    if f"{dim} tokens" not in values.coords:
        return names
    tokens = shared(values[f"{dim} tokens"]).values
    return [f"{token[:14]} [{name}]".lstrip() for token, name in zip(tokens, names, strict=True)]


def _write(ax: Axes, cells: np.ndarray, texts: np.ndarray, scale: ColourScale) -> None:
    backgrounds = scale.colour(cells)
    for (row, column), text in np.ndenumerate(texts):
        if not np.isnan(cells[row, column]):
            label = ax.text(column, row, plain(text), ha="center", va="center", fontsize=9)
            label.set(color=ink(backgrounds[row, column]), in_layout=False)


def _overflow(cells: np.ndarray, scale: ColourScale) -> str:
    """Which ends of the colour bar stand for values beyond them too."""
    below, above = (cells < scale.norm.vmin).any(), (cells > scale.norm.vmax).any()
    if below:
        return "both" if above else "min"
    return "max" if above else "neither"


def _panels(values: xr.DataArray) -> list[tuple[str, xr.DataArray]]:
    between = values.dims[1:-1]
    shape = values.shape[1:-1]
    if math.prod(shape) > _MAX_PANELS:
        # Too many to read, so they share the rows with the first axis.
        rows = values.dims[:-1]
        names = [
            ", ".join(str(values[dim].values[i]) for dim, i in zip(rows, index, strict=True))
            for index in np.ndindex(values.shape[:-1])
        ]
        down, across = ", ".join(map(str, rows)), values.dims[-1]
        coords = {down: names, across: values[across].values}
        merged = xr.DataArray(values.values.reshape(len(names), -1), coords, (down, across))
        if (tokens := f"{across} tokens") in values.coords:
            merged = merged.assign_coords({tokens: values[tokens].variable})
        return [("", merged)]
    panels = []
    for index in np.ndindex(shape):
        where = dict(zip(between, index, strict=True))
        name = ", ".join(f"{dim} {_names(values, dim)[i]}" for dim, i in where.items())
        panels.append((name, values.isel(where)))
    return panels


def _grid(count: int, shape: tuple[int, ...], texts: xr.DataArray | None) -> list[Axes]:
    columns = min(count, max(3, math.ceil(count**0.5)))
    rows = math.ceil(count / columns)
    wide = len(shape) > 0 and shape[-1] > 64
    if count == 1:
        size = (10.0 if wide else 7.0, 5.0 if len(shape) == 2 else 2.8)
    else:
        size = (columns * (4.0 if wide else 3.2) + 1.2, rows * 2.8 + 0.5)
    if texts is not None:
        down, across = (1, 1, *shape)[-2:]
        cell_width = 0.15 + 0.08 * max(map(len, texts.values.flat))
        width, height = columns * (across * cell_width + 1) + 1.2, rows * (down * 0.22 + 1.4)
        size = max(size[0], width), max(size[1], height)
    figure = Figure(figsize=size, layout="constrained")
    return [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _thin(cells: np.ndarray, centre: float) -> np.ndarray:
    """Merge neighbouring columns, keeping the strongest, so that a lone neuron stays visible."""
    if cells.shape[1] <= _MAX_DRAWN:
        return cells
    kept, starts = [], cells.shape[1] * np.arange(1, _MAX_DRAWN) // _MAX_DRAWN
    for block in np.split(cells, starts, axis=1):
        strength = np.where(np.isnan(block), -1, np.abs(block - centre))
        kept.append(block[np.arange(len(block)), strength.argmax(axis=1)])
    return np.stack(kept, axis=1)


def _label(axis: Axis, panel: xr.DataArray, dim: Hashable | None, most: int) -> None:
    if dim is None:
        axis.set_ticks([])
        return
    labels = panel[dim].values
    numeric = labels.dtype.kind in "iuf" and f"{dim} tokens" not in panel.coords
    across = axis is axis.axes.xaxis
    room = 64 if numeric else 64 * most // _MAX_TICKS  # for characters side by side
    if not numeric:
        most = _MAX_NAMES * most // _MAX_TICKS // (1 if across else 2)
    elif across and len(str(labels[-1])) > 2:
        most = most * 2 // 3
    ticks = list(range(len(labels)))
    if len(labels) > most:
        spots = MaxNLocator(most, integer=True, steps=[1, 2, 5, 10]).tick_values(0, len(labels) - 1)
        ticks = [int(spot) for spot in spots if 0 <= spot < len(labels)]
    names = _names(panel, dim)
    texts = [names[i] for i in ticks]
    texts = [text if len(text) <= 24 else text[:23] + "\u2026" for text in texts]
    crowded = across and max(map(len, texts)) * len(texts) > room
    axis.set_ticks(ticks, [plain(text) for text in texts], rotation=90 if crowded else 0)
    axis.set_label_text(plain(dim))
