"""The study's figures. Each takes the finished tasks and gives one figure for all of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxinterp.arithmetic import knockout
from jaxinterp.arithmetic.claims import FAITHFUL
from jaxinterp.arithmetic.heuristics import KINDS
from jaxinterp.arithmetic.pipeline import TaskRun
from jaxinterp.arithmetic.summary import overlap
from jaxinterp.plot import plain

Runs = Sequence[TaskRun]

CHOICE_STYLES = dict(zip(knockout.CHOICES, (("C3", "-"), ("C7", "--"), ("C0", ":")), strict=True))
SIGNED = matplotlib.colormaps["RdBu_r"].with_extremes(bad="0.8")
# No grey, which is for controls.
_KIND_COLOURS = dict(zip(KINDS, ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C9"), strict=True))
SHARE_LIMITS = (-0.04, 1.04)


def panels(count: int, *, width: float = 2.7, height: float = 2.9) -> tuple[Figure, list[Axes]]:
    columns = min(count, 4)
    rows = math.ceil(count / columns)
    width = width if columns > 2 else max(width, 4.0)
    figure = Figure(figsize=(columns * width + 1.0, rows * height), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def with_legend(figure: Figure, axes: Sequence[Axes]) -> Figure:
    """Put one legend under the figure, with each label once."""
    entries = {
        label: handle
        for ax in axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    columns = max(2, int(figure.get_figwidth() // 2.3))
    figure.legend(
        entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False
    )
    return figure


def by_task(runs: Runs, draw: Callable[[Axes, TaskRun], None], height: float = 3.3) -> Figure:
    """Draw a panel for each task, titled by its name, over one legend."""
    figure, axes = panels(len(runs), height=height)
    for ax, run in zip(axes, runs, strict=True):
        ax.set_title(run.task.name)
        draw(ax, run)
    return with_legend(figure, axes)


def nothing_to_show(ax: Axes, why: str) -> None:
    ax.text(0.5, 0.5, why, ha="center", va="center", transform=ax.transAxes, color="0.4")
    ax.set(xticks=[], yticks=[])


def _maps(
    maps: Mapping[str, xr.DataArray], label: str, norm: Normalize, wide: bool = False
) -> Figure:
    """Draw one heat map a task, all on one scale."""
    figure, axes = panels(len(maps), height=3.3 if not wide else 2.9)
    colours = "viridis" if norm.vmin == 0 else SIGNED
    for ax, (name, values) in zip(axes, maps.items(), strict=True):
        image = ax.imshow(values, cmap=colours, norm=norm, aspect="auto")
        for axis, dim in zip((ax.yaxis, ax.xaxis), values.dims, strict=True):
            axis.set_label_text("" if dim == "role" else str(dim).replace("_", " "))
            if values[dim].dtype.kind in "iu":
                axis.set_major_locator(MaxNLocator(6, integer=True))
            else:
                labels = [plain(text) for text in values[dim].values]
                turned = axis is ax.xaxis and len(maps) > 2 and not wide
                size = "small" if len(labels) > 12 else "medium"
                axis.set_ticks(range(len(labels)), labels, rotation=45 * turned, fontsize=size)
        ax.set_title(name)
    bar = figure.colorbar(image, ax=axes, label=label)
    if isinstance(norm, SymLogNorm) and norm.vmax is not None:
        powers = np.arange(math.floor(math.log10(norm.vmax)), math.log10(norm.linthresh) - 0.5, -1)
        ticks = 10.0 ** powers[:: math.ceil(len(powers) / 3)]
        bar.set_ticks([*-ticks, 0, *ticks])
        bar.minorticks_off()
    return figure


def scores(runs: Runs, name: str, role: str | slice = slice(None)) -> Figure:
    """Draw one of each task's patching scores, on a scale that spans orders of magnitude."""
    maps = {run.task.name: run.patched.sel(role=role)[name] for run in runs}
    reach = max(float(np.abs(values).max()) for values in maps.values())
    reach = max(reach, 1e-2) if np.isfinite(reach) else 1e38
    linear = 10.0 ** min(math.floor(math.log10(reach)) - 1, 0)
    return _maps(maps, "score of the indirect effect", SymLogNorm(linear, vmin=-reach, vmax=reach))


def attention(runs: Runs) -> Figure:
    maps = {}
    for run in runs:
        texts = [text.replace(" ", "\u00b7") for text in run.patched["example"].values]
        pattern = run.patched["attention"].assign_coords(key_position=texts)
        maps[run.task.name] = pattern.rename(top_head="layer.head", key_position="token")
    return _maps(maps, "mean attention", Normalize(0, 1), wide=True)


def probes(runs: Runs) -> Figure:
    maps = {run.task.name: run.probed["accuracy"] for run in runs}
    figure = _maps(maps, "held-out accuracy", Normalize(0, 1))
    for ax, run in zip(figure.axes, runs, strict=False):
        ax.axhline(run.first_late - 0.5, color="C3", linewidth=2.5, clip_on=False)
        alone = float(run.probed["inputs_correct"].mean())
        ax.set_title(f"{run.task.name}\ninputs alone: {alone:.2f}")
    return figure


def _count_axis(ax: Axes, top: int, label: str) -> None:
    base = 2 if top <= 32 else 4
    ticks = [0, *(base**i for i in range(12) if base**i <= top / base), top]
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.set_xticks(ticks, [str(tick) for tick in ticks])
    ax.minorticks_off()
    ax.set(xlabel=label, ylabel="faithfulness", xlim=(-0.2, top * 1.2))
    ax.axhline(FAITHFUL, color="0.5", linewidth=0.8, linestyle=":", label="the bar, 0.8")


def _colour(index: int) -> Any:
    return matplotlib.colormaps["tab20"]((2 * index + index // 10) % 20)


def head_counts(runs: Runs) -> Figure:
    figure, (ax,) = panels(1, width=6.5, height=4.0)
    for i, run in enumerate(runs):
        curve, size = run.circuit["faithfulness"], run.circuit.attrs["size"]
        ax.plot(curve["heads"], curve, color=_colour(i), label=run.task.name)
        ax.plot(size, curve.sel(heads=size), "o", color=_colour(i))
    _count_axis(ax, runs[0].circuit.sizes["rank"], "heads kept")
    few = runs[0].circuit.attrs["few"]
    ax.axvline(few, color="0.5", linewidth=0.8, label=f"a few heads: {few}")
    return with_legend(figure, [ax])


def neuron_counts(runs: Runs) -> Figure:
    figure, (effects, *curves) = panels(3, width=3.5, height=3.9)
    screened = any("estimate" in r.ranking and r.ranking["effect"].isnull().any() for r in runs)
    name = "estimate" if screened else "effect"
    for i, run in enumerate(runs):
        ranked = -np.sort(-run.ranking[name].values, axis=1)
        effects.plot(np.arange(ranked.shape[1]) + 1, np.median(ranked, axis=0), color=_colour(i))
        for ax, curve in zip(curves, run.thinned["faithfulness"], strict=True):
            ax.plot(curve["neurons"], curve, ".-", color=_colour(i), label=run.task.name)
            ax.set_title(f"ablated at {curve['scope'].item().replace('last', 'the last')}")
        random = run.thinned["random_faithfulness"]
        curves[0].plot(random["neurons"], random, "--", color=_colour(i), linewidth=1)
    curves[0].plot([], [], "--", color="0.3", linewidth=1, label="as many random neurons")
    effects.set(xscale="log", xlabel="rank in its layer", ylabel=f"{name} (mean + deviation)")
    effects.set_yscale("log", nonpositive="mask")
    effects.minorticks_off()
    effects.set_title("median late layer")
    curves[1].sharey(curves[0])
    for ax in curves:
        _count_axis(ax, runs[0].model.spec.neurons, "neurons kept a late layer")
    top = runs[0].ranking.attrs["top"]
    for ax in (effects, *curves):
        ax.axvline(top, color="0.5", linewidth=0.8, label="the top neurons")
    return with_legend(figure, curves)


def overlaps(runs: Runs) -> Figure:
    side = 2.6 + 0.45 * len(runs)
    figure, (ax,) = panels(1, width=side, height=side)
    values = np.array([[overlap(a, b)[0].value for b in runs] for a in runs])
    image = ax.imshow(values, cmap="Blues", vmin=0, vmax=1)
    for (row, column), value in np.ndenumerate(values):
        colour = "white" if value > 0.6 else "black"
        ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour)
    names = [run.task.name for run in runs]
    ax.set_xticks(range(len(runs)), names, rotation=30, ha="right")
    ax.set_yticks(range(len(runs)), names)
    ax.set_title(f"chance: {overlap(runs[0], runs[0])[1]:.3f}")
    figure.colorbar(image, ax=ax, label="intersection over union", shrink=0.8)
    return figure


def _grouped_bars(ax: Axes, runs: Runs, series: Mapping[str, tuple[str, list[float]]]) -> None:
    for i, (name, (colour, values)) in enumerate(series.items()):
        width = 0.8 / len(series)
        spots = np.arange(len(runs)) - 0.4 + (i + 0.5) * width
        bars = ax.bar(spots, values, width, label=name, color=colour)
        ax.bar_label(bars, fmt="%.2f", fontsize="x-small", rotation=90 * (len(runs) > 2), padding=2)
    turned: dict[str, Any] = {"rotation": 30, "ha": "right"} if len(runs) > 4 else {}
    ax.set_xticks(range(len(runs)), [run.task.name for run in runs], **turned)
    ax.set(ylim=(0, 1.15), ylabel="share of the top neurons")


def classification(runs: Runs, entries: Sequence[Mapping[str, Any]]) -> Figure:
    """Draw the shares that match a heuristic. `entries` are the tasks' parts of the summary."""
    sided = ("classified", "shuffled", "untrained")
    pooled = ("classified", "classified_shuffled", "classified_untrained")
    by_title = {
        "rules on the operands": [[one["operand_rules"][key] for one in entries] for key in sided],
        "rules on the result": [[one["result_rules"][key] for one in entries] for key in sided],
        "any rule": [[one[key] for one in entries] for key in pooled],
    }
    figure = Figure(figsize=(11.4, 7.7), layout="constrained")
    *rates, kinds = axes = list(figure.subplots(2, 2).flat)
    for ax, (title, shares) in zip(rates, by_title.items(), strict=True):
        names = ("the model", "shuffled activations", "untrained model")
        styled = zip(("0.15", "0.55", "0.8"), shares, strict=True)
        _grouped_bars(ax, runs, dict(zip(names, styled, strict=True)))
        ax.set_title(title)
    series = {}
    for kind, colour in _KIND_COLOURS.items():
        tables = (run.classified["match"] for run in runs)
        matches = [table.values[:, table["kind"].values == kind] for table in tables]
        if any(match.size for match in matches):
            series[kind] = colour, [float(match.any(1).mean()) for match in matches]
    _grouped_bars(kinds, runs, series)
    kinds.set_title("by type (a neuron may have several)")
    return with_legend(figure, axes)


def heuristic_knockout(ax: Axes, run: TaskRun) -> None:
    tested = knockout.by_heuristic(run)
    if not tested:
        nothing_to_show(ax, "too few heuristics")
        return
    sizes = tested["neurons"].values
    counts = f"{len(sizes)} heuristics of {sizes.min()} to {sizes.max()} neurons"
    ax.set_title(f"{run.task.name}\n{counts}", fontsize="medium")
    ax.plot([0, 1], [0, 1], color="0.6", linewidth=0.8, label="no difference")
    for kind, colour in _KIND_COLOURS.items():
        satisfying, other = tested["accuracy"].values[tested["kind"].values == kind].T
        if len(other):
            ax.plot(other, satisfying, "o", color=colour, alpha=0.6, ms=4, label=kind)
    ax.set(xlim=SHARE_LIMITS, ylim=SHARE_LIMITS)
    ax.set(xlabel="accuracy on other prompts", ylabel="accuracy where it holds")


def prompt_knockout(ax: Axes, run: TaskRun) -> None:
    if not knockout.by_prompt(run):
        nothing_to_show(ax, "too few prompts")
        return
    for choice, (colour, line) in CHOICE_STYLES.items():
        accuracy = knockout.by_prompt(run)["correct"].sel(choice=choice).mean("prompt")
        ax.plot([0, *accuracy["n"]], [1, *accuracy], f".{line}", color=colour, label=choice)
    ax.set(ylim=SHARE_LIMITS, xlabel="most neurons zeroed a layer", ylabel="accuracy")


def failures(runs: Runs, names: Mapping[str, str], label: str) -> Figure:
    """Draw right beside wrong answers for each variable in `names`, which maps it to its label."""
    figure, axes = panels(len(runs))
    for ax, run in zip(axes, runs, strict=True):
        values = np.vstack([knockout.failures(run)[name].values for name in names])
        ticks = ["right", "wrong"] * len(names)
        ax.boxplot(values.T, tick_labels=ticks, widths=0.5, showmeans=True)
        groups = ax.secondary_xaxis(-0.1)
        groups.set_xticks(1.5 + 2 * np.arange(len(names)), list(names.values()))
        groups.tick_params(length=0)
        groups.spines["bottom"].set_visible(False)
        ax.set(title=run.task.name, ylabel=label)
    return figure


def votes(explained: Mapping[str, xr.Dataset]) -> Figure:
    figure, axes = panels(len(explained), width=9 / min(len(explained), 4), height=3.3)
    for ax, (name, one) in zip(axes, explained.items(), strict=True):
        order = np.argsort(one["value"].values)
        value, right = one["value"].values[order], one.attrs["right"]
        ax.plot(value, one["all"].values[order], ".-", color="0.65", ms=3, label="all top neurons")
        ax.plot(value, one["associated"].values[order], ".-", ms=3, label="associated neurons")
        ax.axvline(right, color="C3", linewidth=1, zorder=0, label="the right answer")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(title=name, xlabel="answer", ylabel="summed activation x logit")
    return with_legend(figure, axes)
