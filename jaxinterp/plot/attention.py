"""Attention patterns, labelled by token."""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.interventions.selections import at
from jaxinterp.model.api import Model, codec
from jaxinterp.nn.outline import outline
from jaxinterp.plot.figure import Figure
from jaxinterp.plot.heat import plain
from jaxinterp.plot.view import View
from jaxinterp.resolve.labelled import token_labels

_MAX_PANELS = 48
_MAX_LABELS = 32
_MAX_WEIGHTS = 4_000_000  # which make a page of 11 MB
_WHOLE = 65_000  # a weight of 1, as a page stores it


def attention(
    model: Model,
    prompts: PromptsLike,
    heads: Sequence[tuple[int, int]],
    *,
    title: str | None = None,
) -> Figure:
    """Draw the attention patterns of some heads, with a panel for each head.

    Args:
        model: The model to run.
        prompts: One prompt, or prompts of one length, whose patterns are averaged. A position is
            labelled by its token, or by its index where the prompts differ.
        heads: A list of 1 to 48 `(layer, head)` pairs.
        title: A title for the figure.

    Returns:
        A matplotlib Figure, in which each row of a panel is a query and each column is a key.

    Example:
        >>> model = ji.load("embedded")
        >>> figure = ji.plot.attention(model, "12+34=", [(0, 0), (0, 1), (1, 2)])
        >>> [axes.get_title() for axes in figure.axes[:3]]
        ['head 0.0', 'head 0.1', 'head 1.2']
    """
    pairs = _pairs(heads, _MAX_PANELS)
    labels = [plain(label[:16]) for label in _labels(model, prompts)]
    patterns = _patterns(model, prompts, pairs)

    columns = min(len(pairs), max(3, math.ceil(len(pairs) ** 0.5)))
    rows = math.ceil(len(pairs) / columns)
    side = 2.4 + 0.11 * min(len(labels), _MAX_LABELS)
    figure = Figure(figsize=(columns * side + 1, rows * side + 0.4), layout="constrained")
    ticks = range(0, len(labels), math.ceil(len(labels) / _MAX_LABELS))
    shown = [labels[tick] for tick in ticks]
    for index, (layer, head) in enumerate(pairs):
        ax = figure.add_subplot(rows, columns, index + 1)
        image = ax.imshow(patterns[index], cmap="Blues", vmin=0, vmax=1)
        ax.set_xticks(ticks, shown, rotation=90, fontsize="small")
        ax.set_yticks(ticks, shown, fontsize="small")
        ax.set_title(f"head {layer}.{head}", fontsize="medium")
    figure.supxlabel("key (attended to)", fontsize="medium")
    figure.supylabel("query", fontsize="medium")
    figure.colorbar(image, ax=figure.axes, label="attention", shrink=0.8)
    if title is not None:
        figure.suptitle(plain(title), wrap=True)
    return figure


def explore_attention(
    model: Model,
    prompts: PromptsLike,
    heads: Sequence[tuple[int, int]] | None = None,
    *,
    title: str | None = None,
) -> View:
    """Show attention patterns as an interactive HTML view.

    Hover over a token to colour the tokens that it attends to, over a head to switch to that head,
    or over the pattern to read one weight. A click keeps a token or a head selected.

    Args:
        model: The model to run.
        prompts: One prompt, or prompts of one length, whose patterns are averaged.
        heads: A list of `(layer, head)` pairs. The default is every head of every layer that has
            attention.
        title: A title for the view.

    Returns:
        An HTML view, which a notebook shows. Its `.save(path)` writes one file that needs no
        network, and overwrites only a saved view.

    Example:
        >>> from pathlib import Path
        >>> model = ji.load("embedded")
        >>> ji.plot.explore_attention(model, "12+34=", title="All heads").save("attention.html")
        >>> "All heads" in Path("attention.html").read_text(encoding="utf-8")
        True

    Notes:
        - A view holds up to 4 million weights, which is all of GPT-2's heads on 166 tokens.
        - The view runs a script, so Jupyter must trust the notebook.
    """
    spec = codec(model).spec
    layout = outline(spec).site("pattern")
    every = [(i, head) for i in layout.stages for head in range(layout.sizes_at(i)["head"] or 0)]
    pairs = _pairs(every if heads is None else heads, len(every))
    labels = _labels(model, prompts)
    if (count := len(pairs) * len(labels) ** 2) > _MAX_WEIGHTS:
        raise InputError(
            f"{len(pairs)} heads on {len(labels)} tokens have {count:,} weights, and a view holds "
            f"{_MAX_WEIGHTS:,}. Give fewer heads, as heads=[(0, 1)], or a shorter prompt."
        )
    patterns = _patterns(model, prompts, pairs)
    stored = np.where(np.isfinite(patterns), np.round(patterns.clip(0, 1) * _WHOLE), _WHOLE + 1)
    return View(
        "attention.html",
        title,
        tokens=labels,
        heads=pairs.tolist(),
        by_layer=heads is None,
        weights=base64.b64encode(stored.astype("<u2").tobytes()).decode(),
        whole=_WHOLE,
    )


def _pairs(heads: Sequence[tuple[int, int]], most: int) -> np.ndarray:
    pairs = np.asarray(heads, object)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not 0 < len(pairs) <= most:
        raise InputError(f"heads is {heads!r:.80}. Give 1 to {most} (layer, head) pairs.")
    return pairs


def _patterns(
    model: Model, prompts: PromptsLike, pairs: np.ndarray
) -> Float[np.ndarray, "pair query key"]:
    patterns: dict[tuple[int, int], np.ndarray] = {}
    for layer in dict.fromkeys(pairs[:, 0]):
        chosen = list(dict.fromkeys(pairs[pairs[:, 0] == layer, 1]))
        mean = model.record_mean(prompts, at("pattern", layer=layer, head=chosen))
        values = np.asarray(mean.unwrap("head", "position", "key_position"), np.float32)
        patterns |= {(layer, head): value for head, value in zip(chosen, values, strict=True)}
    return np.stack([patterns[layer, head] for layer, head in pairs])


def _labels(model: Model, prompts: PromptsLike) -> list[str]:
    tokens = model.tokenize(prompts)
    lengths = sorted({len(row) for row in tokens})
    if len(lengths) > 1:
        raise InputError(
            f"Patterns on {lengths[0]} to {lengths[-1]} tokens cannot be averaged. Give one "
            "prompt, or prompts of one length."
        )
    ids = np.array(tokens)
    is_shared, texts = (ids == ids[0]).all(0), token_labels(codec(model), ids[0])
    return [text if is_shared[position] else f"[{position}]" for position, text in enumerate(texts)]
