"""Draw how accuracy changes as each sentence of a reply is kept."""

from __future__ import annotations

import textwrap

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from jaxinterp.errors import InputError
from jaxinterp.plot.figure import Figure
from jaxinterp.plot.heat import plain

_MAX_SENTENCES = 150


def resampling(result: xr.Dataset, *, title: str | None = None) -> Figure:
    """Draw the accuracy and the importance of each sentence of a resampled reply.

    The left panel shows the accuracy when the reply is kept up to each sentence, and the share of
    replies that were neither correct nor wrong. The right panel shows each sentence's importance,
    in colour if its interval excludes 0.

    Args:
        result: The result of `ji.eval.resample`, with at most 150 sentences. To draw part of a long
            reply, give `result.sel(sentence=slice(10, 30))`.
        title: A title for the figure.

    Returns:
        A matplotlib Figure, with a row for each sentence.

    Example:
        >>> model = ji.load("embedded")
        >>> task = ji.eval.Task("12+34=", "46")
        >>> result = ji.eval.resample(model, task, "47", samples=1, temperature=0, max_tokens=16)
        >>> [row.get_text() for row in ji.plot.resampling(result).axes[0].get_yticklabels()]
        ['(before sentence 0)', '47 [0]']
    """
    if not isinstance(result, xr.Dataset) or "importance" not in result:
        raise InputError(f"Expected the result of ji.eval.resample, but got {result!r:.80}.")
    numbers = result["sentence"].values
    if numbers.ndim != 1 or not 0 < len(numbers) <= _MAX_SENTENCES:
        raise InputError(
            f"The picture holds a list of 1 to {_MAX_SENTENCES} sentences. Choose some with "
            "result.sel(sentence=slice(0, 50))."
        )
    shown, rows = result.sel(kept=[numbers[0], *(numbers + 1)]), np.arange(len(numbers) + 1)
    labels = [f"(before sentence {numbers[0]})"]
    labels += [_label(*each) for each in zip(numbers, result["text"].values, strict=True)]

    figure = Figure(figsize=(10, 1.4 + 0.38 * len(rows)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    ungraded = 1 - (shown["n_correct"] + shown["n_wrong"]) / shown["n"]
    left.barh(rows, ungraded, 0.6, color="0.87", label="share cut off or otherwise ungraded")
    _intervals(left, rows, shown[["accuracy", "low", "high"]], "C0")
    left.set(xlim=(-0.04, 1.04), ylim=(len(rows) - 0.5, -0.5), xlabel="accuracy, kept up to here")
    left.set_yticks(rows, labels, fontsize="small")

    changes = result[["importance", "importance_low", "importance_high"]]
    _, low, high = changes.to_dataarray().values
    right.axvline(0, color="0.8", linewidth=1)
    colours = np.select([low > 0, high < 0], ["C0", "C3"], "0.5").tolist()
    _intervals(right, rows[1:], changes, colours)
    right.set(xlim=(-1.04, 1.04), xlabel="importance: the change in accuracy")
    note = f"95% intervals, from {int(shown['n'][0])} samples a row"
    figure.legend(loc="outside lower right", frameon=False, title=note, alignment="right")
    if title is not None:
        figure.suptitle(plain(title), wrap=True)
    return figure


def _label(number: int, sentence: str) -> str:
    lines = textwrap.wrap(" ".join(sentence.split()), 56, max_lines=2, placeholder=" …")
    return "\n".join(map(plain, lines)) + f" [{number}]"


def _intervals(ax: Axes, rows: np.ndarray, values: xr.Dataset, colour: str | list[str]) -> None:
    value, low, high = values.to_dataarray().values
    ax.hlines(rows, low, high, colors=colour)
    ax.scatter(value, rows, c=colour, zorder=3)
