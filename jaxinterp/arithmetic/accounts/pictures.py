"""The figures of result gain and replacement."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxinterp.arithmetic import figures
from jaxinterp.arithmetic.accounts import gain, stages
from jaxinterp.arithmetic.accounts.measures import KEYS, STUDY_KEYS
from jaxinterp.arithmetic.accounts.replacement import BOUNDS
from jaxinterp.arithmetic.accounts.rivals import ACCOUNTS, DICTIONARIES, EQUAL_SIZE, WITHOUT
from jaxinterp.arithmetic.pipeline import TaskRun

Entry = Mapping[str, Any]  # an operator's or a place's part of the summary

COLOURS = {
    "mean": "0.7",
    "swapped": "0.5",
    "labels": "C3",
    "without_labels": "C4",
    "indicators": "C1",
    "waves": "C0",
}
_WIDEST = 10.8  # inches of panels that fit across the report


def descriptions(terms: int) -> dict[str, str]:
    """Say in a few words what takes each neuron's place in each account."""
    return {
        "mean": "its mean",
        "swapped": "another neuron's heuristics",
        "labels": "its own heuristics",
        "without_labels": "all but its own heuristics",
        "indicators": f"the best {terms} of all heuristics",
        "waves": f"the best {terms} of all waves",
    }


def value(entry: Entry, key: str) -> Any:
    """Look up the figure of a dotted name, or in a series its figures."""
    group, _, name = key.rpartition(".")
    return (entry[group] if group else entry)[name]


def _bars(
    ax: Axes, values: Sequence[float], intervals: Sequence[Sequence[float]], colours: Sequence[str]
) -> None:
    """Draw bars from the top down, each with its interval and its figure."""
    places = np.arange(len(values))
    low, high = np.transpose(intervals)
    ax.barh(places, values, color=colours, height=0.65)
    ax.hlines(places, low, high, color="black", lw=1.2)
    for place, figure in enumerate(values):
        ax.text(1.22, place, f"{figure:.2f}", va="center", ha="right")
    ax.set(xlim=(0, 1.25), xticks=[0, 0.5, 1], ylim=(len(values) - 0.4, -0.6))


def accuracy(operators: Mapping[str, Entry]) -> Figure:
    """Draw each operator's accuracy, for a model in which nothing was replaced."""
    figure, (ax,) = figures.panels(1, width=5.5, height=1.5 + 0.4 * len(operators))
    entries = list(operators.values())
    intervals = [entry["intervals"]["accuracy"] for entry in entries]
    _bars(ax, [entry["accuracy"] for entry in entries], intervals, ["C0"] * len(entries))
    commonest = [entry["commonest"] for entry in entries]
    ax.plot(commonest, range(len(entries)), "D", c="C3", label="always the commonest result")
    ax.set_yticks(range(len(entries)), list(operators))
    ax.set_xlabel("accuracy")
    return figures.with_legend(figure, [ax])


def replacement(tasks: Mapping[str, Entry], terms: int) -> Figure:
    figure, axes = figures.panels(len(tasks), width=2.5, height=3.1)
    keys = [KEYS[name] for name in ACCOUNTS]
    for ax, (name, entry) in zip(axes, tasks.items(), strict=True):
        intervals = [entry["intervals"][key] for key in keys]
        _bars(ax, [value(entry, key) for key in keys], intervals, list(COLOURS.values()))
        ceiling, exact = entry[KEYS["ceiling"]], entry[KEYS["exact"]]
        ax.axvline(ceiling, c="black", ls="--", lw=1, label="the neurons themselves")
        if exact != ceiling:
            ax.axvline(exact, c="black", ls=":", lw=1, label="their recorded values")
        ax.set(title=name, xlabel="accuracy", yticks=[])
        spec = ax.get_subplotspec()
        if spec is not None and spec.is_first_col():
            ax.set_yticks(range(len(keys)), list(descriptions(terms).values()))
            ax.set_ylabel("each neuron replaced by")
    return figures.with_legend(figure, axes)


def by_layer(tasks: Mapping[str, Entry], terms: int) -> Figure:
    """Draw two panels a task: each account alone, and under it each account removed."""
    most_layers = max(len(entry["replacement_by_layer"]) for entry in tasks.values())
    panel = min(_WIDEST, max(2.7, 0.35 * (most_layers + 1)))  # in inches
    columns = min(len(tasks), int(_WIDEST // panel))
    bands, width = math.ceil(len(tasks) / columns), min(_WIDEST, columns * max(panel, 5.4))
    figure = Figure(figsize=(1 + width, 0.6 + 4.4 * bands), layout="constrained")
    rows = {
        "accuracy with the\naccount alone": {name: name for name in ("swapped", *WITHOUT)},
        "accuracy without\nthe account": WITHOUT,
    }
    axes = []
    for i, (name, entry) in enumerate(tasks.items()):
        band, column = divmod(i, columns)
        for row, (label, accounts) in enumerate(rows.items()):
            ax = figure.add_subplot(2 * bands, columns, (2 * band + row) * columns + column + 1)
            _draw_layers(ax, entry, {"mean": "mean", **accounts}, terms)
            ax.set(title="" if row else name, xlabel="layer replaced" if row else "")
            ax.set_ylabel("" if column else label)
            axes.append(ax)
    return figures.with_legend(figure, axes)


def _draw_layers(ax: Axes, entry: Entry, accounts: Mapping[str, str], terms: int) -> None:
    """Draw a group of bars for each layer, and one for all at once.

    `accounts` maps the account that gives a bar its colour to the one that gives its height.
    """
    layers = entry["replacement_by_layer"]
    groups, width = [*layers, entry], 0.8 / len(accounts)
    x = np.arange(len(groups), dtype=float)
    x[-1] += 0.3
    for place, layer in enumerate(layers):
        if not layer["judged"]:
            ax.axvspan(place - 0.5, place + 0.5, color="white", alpha=0.8, lw=0, zorder=2.2)
            ax.text(place, 0.5, "not judged", rotation=90, ha="center", va="center", zorder=4)
    for i, (name, scored) in enumerate(accounts.items()):
        key, places = STUDY_KEYS[scored], x - 0.4 + (i + 0.5) * width
        heights = [value(group, key) for group in groups]
        ax.bar(places, heights, width, color=COLOURS[name], label=descriptions(terms)[name])
        low, high = np.transpose([group["intervals"][key] for group in groups])
        ax.vlines(places, low, high, color="black", lw=0.8)
    ceilings = [max(group[KEYS[bound]] for bound in BOUNDS) for group in groups]
    ax.hlines(ceilings, x - 0.45, x + 0.45, "black", "--", lw=1, label="the neuron itself")
    ax.set_xticks(x, [*(str(layer["layer"]) for layer in layers), "all"])
    ax.set(xlim=(-0.55, x[-1] + 0.55), ylim=(0, 1.05))


def by_terms(ax: Axes, run: TaskRun) -> None:
    replaced, headline = stages.replacement(run), run.settings.accounts.headline
    counts, shares = replaced["terms"].values, replaced["correct"].mean("prompt")
    for name in DICTIONARIES:
        curve = replaced["correct_by_terms"].sel(dictionary=name).mean("prompt")
        ax.plot(counts, curve, "o-", ms=4, c=COLOURS[name], label=name)
        if replaced["dictionary_size"].sel(dictionary=name) > replaced["dictionary_size"].min():
            cut, label = shares.sel(account=EQUAL_SIZE[name]), f"{name}, at equal size"
            ax.plot(headline, cut, "s", ms=8, mfc="none", c=COLOURS[name], label=label)
    ax.axhline(shares.sel(account="labels").item(), c="C3", lw=1, label="own heuristics")
    ax.axhline(shares.sel(account="mean").item(), c="0.6", lw=1, label="means")
    ceiling = shares.sel(account=list(BOUNDS)).max().item()
    ax.axhline(ceiling, c="black", ls="--", lw=1, label="ceiling")
    ax.set_xscale("log")
    ax.set_xticks(counts, [str(count) for count in counts])
    ax.minorticks_off()
    ax.set(xlabel="terms a neuron", ylabel="accuracy", ylim=figures.SHARE_LIMITS)


def result_gain(ax: Axes, run: TaskRun) -> None:
    explained = stages.result_gain(run)[["inputs", "with_result"]].clip(0, 1).to_dataarray()
    for model, colour in (("untrained", "0.6"), ("trained", "C0")):
        inputs, with_result = explained.sel(model=model)
        ax.plot(inputs, with_result, ".", ms=4, alpha=0.7, c=colour, label=model)
    edge = f"a gain of {gain.THRESHOLD}"
    ax.plot([0, 1 - gain.THRESHOLD], [gain.THRESHOLD, 1], "k--", lw=1, label=edge)
    ax.set(xlim=figures.SHARE_LIMITS, ylim=figures.SHARE_LIMITS)
    ax.set(xlabel="R² of the inputs", ylabel="R² with the result")
