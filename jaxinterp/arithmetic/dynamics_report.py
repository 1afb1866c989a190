"""Figures 10a to 10c, and the verdict on each."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxinterp.arithmetic import figures, reporting
from jaxinterp.arithmetic.estimates import UNKNOWN, average, judge, of_means, share
from jaxinterp.arithmetic.settings import OPERATORS, StudySettings
from jaxinterp.arithmetic.summary import FAITHFUL, Claim
from jaxinterp.plot import plain
from jaxinterp.report import Picture, Section, Table, write_report

CLAIMS = {
    "growth": Claim(
        "The final heuristics appear steadily (Figure 10a)",
        "Kendall's tau between step and share present, before the last checkpoint",
        "0",
        "grows steadily",
    ),
    "shared": Claim(
        "They do most of the work at earlier checkpoints (Figure 10b)",
        "mean faithfulness of the shared heuristic neurons over that of all",
        "0.8",
        "0.79",
    ),
    "knockout": Claim(
        "Prompts rely on their heuristics throughout (Figure 10c)",
        "accuracy lost, at the checkpoint with the weakest case",
        "the loss from random or matched neurons",
        "holds throughout",
    ),
}
_WEAKEST_FIRST = ("not supported", "inconclusive", "supported")


def _share_present(task: xr.Dataset, name: str = "present") -> xr.DataArray:
    return task[name].sum("neuron", min_count=1) / task["pairs"].sum("neuron", min_count=1)


def _tau(*shares: np.ndarray) -> Any:
    return np.mean([np.sign(b - a) for a, b in itertools.combinations(shares, 2)], axis=0)


def _claims(task: xr.Dataset, headline: int, rng: np.random.Generator) -> dict[str, Any]:
    # The last checkpoint shares everything with itself, so it is no evidence for the first two.
    earlier = task.isel(step=slice(-1))
    present = earlier["present"].dropna("step", how="all").dropna("neuron").values
    growth = of_means(rng, *present, combine=_tau) if len(present) > 2 else UNKNOWN
    ratios, losses = [], []
    for step in (earlier.isel(step=i) for i in range(earlier.sizes["step"])):
        if step["faithfulness"].sel(kept="all") > 0:
            terms = *step["circuit"].sel(kept=["shared", "all"]).values, step["nothing"].values
            ratios.append(of_means(rng, *terms, combine=lambda a, b, none: (a - none) / (b - none)))
    for correct in task["knockout"].sel(n=headline).values:
        associated, *controls = correct[:, ~np.isnan(correct[0])]
        if len(associated):
            bar = 1 - min(control.mean() for control in controls)
            losses.append(judge(share(rng, associated).complement(), bar))
    weakest = min(
        losses,
        key=lambda loss: (_WEAKEST_FIRST.index(loss["verdict"]), loss["low"] - loss["bar"]),
        default=judge(UNKNOWN, math.nan),
    )
    shared = judge(average(ratios), FAITHFUL)
    return {"growth": judge(growth, 0.0), "shared": shared, "knockout": weakest}


def summarize(result: xr.Dataset, settings: StudySettings) -> dict[str, Any]:
    """For each task, a list per figure with one value per checkpoint, and the verdicts."""

    def by(values: xr.DataArray, axis: str) -> dict[str, list[float]]:
        return {str(key): values.sel({axis: key}).values.tolist() for key in values[axis].values}

    tasks, headline = {}, settings.knockout.headline
    for name in result["task"].values.tolist():
        task = result.sel(task=name)
        tasks[name] = {
            "accuracy": task["accuracy"].values.tolist(),
            "present": _share_present(task).values.tolist(),
            "present_shuffled": _share_present(task, "present_shuffled").values.tolist(),
            "faithfulness": by(task["faithfulness"], "kept"),
            "knockout": by(task["knockout"].sel(n=headline).mean("knockout_prompt"), "choice"),
            "claims": _claims(task, headline, np.random.default_rng(settings.seed)),
        }
    return tasks


Draw = Callable[[Axes, np.ndarray, xr.Dataset], None]


def _over_steps(result: xr.Dataset, draw: Draw, label: str) -> Figure:
    figure, axes = figures.panels(result.sizes["task"], height=3.6)
    steps = result["step"].values
    in_order = (np.diff(steps) > 0).all()  # the count may start again with each stage
    x = steps if in_order else np.arange(len(steps))
    for ax, name in zip(axes, result["task"].values, strict=True):
        draw(ax, x, result.sel(task=name))
        margin = 0.04 * (x[-1] - x[0])
        ax.set(title=name, ylabel=label, xlim=(x[0] - margin, x[-1] + margin))
        ax.set_xlabel("training step" if in_order else "checkpoint")
        low, high = ax.get_ylim()
        ax.set_ylim(min(low, -0.04), max(high, 1.04))
        if in_order:
            ax.locator_params(axis="x", nbins=4)
        else:
            every = math.ceil(len(x) / 8)
            names = [plain(text) for text in result["revision"].values[::every]]
            ax.set_xticks(x[::every], names, rotation=45, ha="right", fontsize="x-small")
    figures.legend(figure, axes)
    return figure


def _draw_present(ax: Axes, x: np.ndarray, task: xr.Dataset) -> None:
    ax.plot(x, _share_present(task), "o-", ms=4, label="final pairs present")
    ax.plot(
        x, _share_present(task, "present_shuffled"), ".--", c="C7", label="shuffled activations"
    )
    ax.plot(x, task["accuracy"], ".:", color="C2", label="accuracy")


def _draw_faithfulness(ax: Axes, x: np.ndarray, task: xr.Dataset) -> None:
    labels = ("all heuristic neurons", "shared with the last", "no late neuron")
    for values, label, style in zip(
        task["faithfulness"].T, labels, ("o-", "s--", ".:"), strict=True
    ):
        ax.plot(x, values, style, ms=4, label=label)


def _draw_knockout(ax: Axes, x: np.ndarray, task: xr.Dataset) -> None:
    accuracy = task["knockout"].mean("knockout_prompt")
    for i, n in enumerate(task["n"].values):
        for (choice, (_, line)), mark in zip(figures.CHOICE_STYLES.items(), "o.x", strict=True):
            values = accuracy.sel(n=n, choice=choice)
            ax.plot(x, values, mark + line, ms=4, color=f"C{i}", label=f"{choice}, {n} a layer")


def write(out: Path, summary: reporting.Json, result: xr.Dataset | None) -> None:
    opening: list[str | Table | Picture] = [
        f"Skipped {OPERATORS[sign]} at the last checkpoint. {why}"
        for sign, why in summary["skipped"].items()
    ]
    sections = [Section("Verdicts", opening)]
    if result is not None:
        columns = {name: task["claims"] for name, task in summary["tasks"].items()}
        opening += [reporting.verdict_table(CLAIMS, columns, "Paper, Pythia-6.9B"), reporting.RULE]
        sections += [_figures(result), _checkpoints(summary, result)]
    lead = f"Figure 10 of {reporting.PAPER}, with controls that the paper lacks."
    lead += reporting.TOY if summary["model"] == "embedded" else ""
    title = f"Arithmetic heuristics through the training of {summary['model']}"
    write_report(out, title, lead, [*sections, reporting.settings_section(summary)])


def _figures(result: xr.Dataset) -> Section:
    return Section(
        "Figures",
        [
            "Figures 10b and 10c have no point where a checkpoint solves too few prompts.",
            Picture(
                "figure-10a",
                _over_steps(result, _draw_present, "share"),
                "Figure 10a: the share of the last checkpoint's (neuron, heuristic) pairs that "
                "already match.",
            ),
            Picture(
                "figure-10b",
                _over_steps(result, _draw_faithfulness, "faithfulness"),
                "Figure 10b: faithfulness when the late layers keep only this checkpoint's "
                "heuristic neurons, or only those with a heuristic that they have at the end.",
            ),
            Picture(
                "figure-10c",
                _over_steps(result, _draw_knockout, "accuracy"),
                "Figure 10c: accuracy without each prompt's associated neurons, and without as "
                "many unassociated ones, random or matched in strength.",
            ),
        ],
    )


def _checkpoints(summary: reporting.Json, result: xr.Dataset) -> Section:
    rows = []
    for i, revision in enumerate(summary["checkpoints"]):
        notes = [str(result[flag].values[i]) for flag in ("broken", "duplicate")]
        notes.append("a stale file lies beside its shards" if result["stale"].values[i] else "")
        accuracies = [reporting.number(task["accuracy"][i]) for task in summary["tasks"].values()]
        rows.append([revision, *accuracies, "; ".join(filter(None, notes)) or "none"])
    text = "Accuracy is on the whole grid, or on a random sample where it is too low to go on."
    return Section("Checkpoints", [text, Table(["checkpoint", *summary["tasks"], "flags"], rows)])
