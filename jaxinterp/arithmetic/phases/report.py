"""The phase test in the report."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxinterp.arithmetic import figures
from jaxinterp.arithmetic.phases.stage import phases
from jaxinterp.arithmetic.pipeline import TaskRun
from jaxinterp.arithmetic.reporting import Json, place_entry, with_interval
from jaxinterp.report import Parts, Picture, Table

_FITS = {"waves": ("C0", "a line and waves"), "components": ("0.45", "principal components")}


def section(summary: Json, runs: Sequence[TaskRun]) -> Parts:
    reasons = dict.fromkeys(phases(run).attrs["skipped"] for run in runs)
    for reason in filter(None, reasons):
        names = [run.task.name for run in runs if phases(run).attrs["skipped"] == reason]
        yield f"Skipped for {', '.join(names)}. {reason}"
    tested = [run for run in runs if not phases(run).attrs["skipped"]]
    if not tested:
        return
    yield (
        "One algorithm holds each number as waves, and adds their phases. This test gives the "
        f"model no result. The stream of op1 that enters layer {tested[0].settings.phases.layer} "
        "is fitted by a line and its strongest waves. Then one wave is turned by a quarter, each "
        "way, in the real stream. If phases add, the same wave in the logits of the results turns "
        "as far (1), and the others stay (0). Only + and - are sums of phases. A model that "
        "reads the turned stream as some other number follows too, but moves the other waves."
    )
    caption = (
        "Accuracy on held-out prompts that the model solves, with op1 replaced by a fit. No fit of "
        "as many dimensions is closer to the stream than its principal components."
    )
    yield Picture("figure-phases-fit", figures.by_task(tested, _draw_fits, 3.2), caption)
    turned = [run for run in tested if phases(run).sizes["turned"]]
    if turned:
        caption = (
            "How far each wave of the result follows a turned wave of op1, averaged over the "
            "prompts. Adding phases gives 1 on the diagonal and 0 off it. A wave of period 2 has "
            "no phase to turn. One that fits only once or twice into the results is read less "
            "surely than its interval says."
        )
        yield Picture("figure-phases-turns", turns(turned), caption)
        rows = []
        for run in turned:
            for wave in place_entry(summary, run)["phases_by_period"]:
                shares = (with_interval(wave[key]) for key in ("follows", "elsewhere", "untrained"))
                rows.append([run.task.name, f"{wave['period']:.3g}", *shares])
        header = ["task", "period", "the same wave follows", "other waves move", "untrained model"]
        yield Table(header, rows)


def _draw_fits(ax: Axes, run: TaskRun) -> None:
    for fit, (colour, label) in _FITS.items():
        accuracy = phases(run)["correct"].sel(fit=fit).mean("prompt")
        ax.plot(accuracy["dimensions"], accuracy, ".-", color=colour, label=label)
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    ax.set(xlabel="dimensions", ylabel="accuracy", ylim=figures.SHARE_LIMITS)


def turns(runs: Sequence[TaskRun]) -> Figure:
    """Draw a column a task, with the untrained model under the trained one."""
    figure = Figure(figsize=(max(2.7 * len(runs), 3.6) + 1.0, 5.6), layout="constrained")
    axes = figure.subplots(2, len(runs), squeeze=False)
    for column, run in zip(axes.T, runs, strict=True):
        follows = phases(run)["follows"].mean("prompt").sortby(["turned", "read"])
        periods = [f"{period:.3g}" for period in follows["turned"].values]
        titles = (run.task.name, f"{run.task.name}, untrained")
        for ax, values, title in zip(column, follows.values, titles, strict=True):
            image = ax.imshow(values, cmap="RdBu_r", vmin=-1, vmax=1)
            for (row, read), value in np.ndenumerate(values) if len(periods) <= 6 else ():
                colour = "white" if abs(value) > 0.6 else "black"
                text = f"{round(value, 2) + 0:.2f}"  # never "-0.00"
                ax.text(read, row, text, ha="center", va="center", color=colour, size="small")
            ax.set_xticks(range(len(periods)), periods, rotation=90 if len(periods) > 6 else 0)
            ax.set_yticks(range(len(periods)), periods)
            ax.set(title=title, xlabel="period read in the result")
    for ax in axes[:, 0]:
        ax.set_ylabel("period turned in op1")
    figure.colorbar(image, ax=axes, label="share of the turn that is followed", aspect=30)
    return figure
