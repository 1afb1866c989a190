"""The report of a series: Figures 10a to 10c, the rival accounts, and the verdicts."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxinterp.arithmetic import figures, paper, reporting
from jaxinterp.arithmetic.accounts import gain, pictures, training
from jaxinterp.arithmetic.accounts.measures import KEYS
from jaxinterp.arithmetic.claims import Claim
from jaxinterp.arithmetic.estimates import UNKNOWN, Estimate, average, judge, of_means, together
from jaxinterp.arithmetic.knockout import CHOICES
from jaxinterp.arithmetic.settings import OPERATORS, StudySettings
from jaxinterp.plot import plain
from jaxinterp.report import Part, Parts, Picture, Section, Table, write_report

MOST = 0.5  # of the work. The paper's own figure is 0.79, so a bar of 0.8 would fail it.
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
        f"{MOST}, and the same ratio with no late neuron",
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
    steps = (earlier.isel(step=i) for i in range(earlier.sizes["step"]))
    ratios = [_ratios(step, rng) for step in steps if step["faithfulness"].sel(kept="all") > 0]
    shared, none = (average(ratio[kept] for ratio in ratios) for kept in ("shared", "none"))
    losses = []
    for correct in task["knockout"].sel(n=headline).values:
        lost = 1 - correct[:, ~np.isnan(correct[0])]
        if lost.size:
            losses.append(judge(*together(rng, dict(zip(CHOICES, lost, strict=True))).values()))
    weakest = min(
        losses,
        key=lambda loss: (_WEAKEST_FIRST.index(loss["verdict"]), loss["difference"]["low"]),
        default=judge(UNKNOWN, math.nan),
    )
    return {"growth": judge(growth, 0.0), "shared": judge(shared, MOST, none), "knockout": weakest}


def _ratios(step: xr.Dataset, rng: np.random.Generator) -> dict[str, Estimate]:
    """Divide each choice of neurons' faithfulness by that of all heuristic neurons, paired."""
    above = (step["circuit"] - step["nothing"]).transpose("kept", ...)
    by_choice = together(rng, dict(zip(above["kept"].values.tolist(), above.values, strict=True)))
    every = by_choice["all"]
    return {
        kept: Estimate(one.value / every.value, one.draws / every.draws, one.cases)
        for kept, one in by_choice.items()
    }


def summarize(result: xr.Dataset, settings: StudySettings) -> dict[str, Any]:
    """Give each task's verdicts, and for each figure a list with a value per checkpoint."""
    tasks, headline = {}, settings.knockout.headline
    for name in result["task"].values.tolist():
        task, rng = result.sel(task=name), np.random.default_rng(settings.seed)
        correct = task["knockout"].sel(n=headline).mean("knockout_prompt")
        tasks[name] = {
            "accuracy": task["accuracy"].values.tolist(),
            "present": _share_present(task).values.tolist(),
            "present_shuffled": _share_present(task, "present_shuffled").values.tolist(),
            "faithfulness": task["faithfulness"].to_pandas().to_dict("list"),
            "knockout": correct.to_pandas().to_dict("list"),
            "claims": _claims(task, headline, rng),
        }
        accounts = training.summarize(task, rng)
        tasks[name] |= accounts | {"claims": tasks[name]["claims"] | accounts["claims"]}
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
    return figures.with_legend(figure, axes)


def _draw_present(ax: Axes, x: np.ndarray, task: xr.Dataset) -> None:
    ax.plot(x, _share_present(task), "o-", ms=4, label="final pairs present")
    shuffled = _share_present(task, "present_shuffled")
    ax.plot(x, shuffled, ".--", c="C7", label="shuffled activations")
    ax.plot(x, task["accuracy"], ".:", color="C2", label="accuracy")


def _draw_faithfulness(ax: Axes, x: np.ndarray, task: xr.Dataset) -> None:
    styles = {"all heuristic neurons": "o-", "shared with the last": "s--", "no late neuron": ".:"}
    for values, (label, style) in zip(task["faithfulness"].T, styles.items(), strict=True):
        ax.plot(x, values, style, ms=4, label=label)


def _draw_knockout(ax: Axes, x: np.ndarray, task: xr.Dataset) -> None:
    accuracy = task["knockout"].mean("knockout_prompt")
    for i, n in enumerate(task["n"].values):
        for (choice, (_, line)), mark in zip(figures.CHOICE_STYLES.items(), "o.x", strict=True):
            values = accuracy.sel(n=n, choice=choice)
            ax.plot(x, values, mark + line, ms=4, color=f"C{i}", label=f"{choice}, {n} a layer")


def _draw_band(
    ax: Axes, x: np.ndarray, entry: reporting.Json, key: str, style: str, **line: Any
) -> None:
    ax.plot(x, pictures.value(entry, key), style, ms=4, **line)
    ax.fill_between(x, *np.transpose(entry["intervals"][key]), color=line["c"], alpha=0.2, lw=0)


def _draw_replacement(summary: reporting.Json, ax: Axes, x: np.ndarray, task: xr.Dataset) -> None:
    entry = summary["tasks"][task["task"].item()]
    words = pictures.descriptions(summary["settings"]["accounts"]["headline"])
    _draw_band(ax, x, entry, KEYS["ceiling"], "--", c="black", label="the neuron itself")
    for name, colour in pictures.COLOURS.items():
        style = "o-" if name in training.TIMED else ":"
        key = KEYS[training.TIMED.get(name, name)]
        _draw_band(ax, x, entry, key, style, c=colour, label=words[name])


def _draw_gain(summary: reporting.Json, ax: Axes, x: np.ndarray, task: xr.Dataset) -> None:
    entry = summary["tasks"][task["task"].item()]
    _draw_band(ax, x, entry, "result_gain", "o-", c="C0", label="with a result gain")
    ax.axhline(entry["result_gain_untrained"], ls="--", c="C7", label="in an untrained model")
    ax.plot(x, task["accuracy"], ".:", color="C2", label="accuracy")


def write(out: Path, summary: reporting.Json, result: xr.Dataset | None) -> None:
    outline: dict[str, Iterable[Part]] = {"Verdicts": _verdicts(summary)}
    if result is not None:
        outline = {
            "Which account comes first?": _in_short(summary, result),
            **outline,
            "Result gain": _result_gain(summary, result),
            "Figure 10": _figures(result),
            "Checkpoints": _checkpoints(summary, result),
        }
    outline["Settings"] = [reporting.settings_table(summary)]
    lead = f"Figure 10 of {paper.CITATION}, with controls that the paper lacks."
    lead += reporting.TOY if summary["model"] == "embedded" else ""
    title = f"Arithmetic heuristics through the training of {summary['model']}"
    write_report(out, title, lead, [Section(name, list(parts)) for name, parts in outline.items()])


def _verdicts(summary: reporting.Json) -> Parts:
    for sign, why in summary["skipped"].items():
        yield f"Skipped {OPERATORS[sign]} at the last checkpoint. {why}"
    if summary["tasks"]:
        columns = {name: task["claims"] for name, task in summary["tasks"].items()}
        same = PurePath(summary["model"]).name.lower() == "pythia-6.9b"
        heading = "Paper, Pythia-6.9B" if same else "Paper, on another model: Pythia-6.9B"
        yield reporting.verdict_table(CLAIMS | training.CLAIMS, columns, heading)
        yield reporting.RULE


def _in_short(summary: reporting.Json, result: xr.Dataset) -> Parts:
    yield _arrivals(summary)
    figure = _over_steps(result, partial(_draw_replacement, summary), "accuracy")
    caption = (
        "Accuracy on held-out prompts with each late neuron replaced by a fit, made anew at each "
        "checkpoint, with 95% intervals. The best heuristics and waves come from dictionaries of "
        "equal size. Both read the true result, so a fit can do better than its neuron."
    )
    yield Picture("replacement", figure, caption)


def _arrivals(summary: reporting.Json) -> Table:
    def cell(arrival: reporting.Json | None) -> str:
        if arrival is None:
            return "never"
        if arrival["low"] == arrival["high"]:
            return str(arrival["value"])
        return f"{arrival['value']} ({arrival['low']} to {arrival['high']})"

    words = pictures.descriptions(summary["settings"]["accounts"]["headline"])
    headings = {"result_gain": "result gain", "neurons": "the neurons themselves"}
    headings |= {name: f"replaced by {words[name]}" for name in (*training.RIVALS, "waves")}
    rows = [
        [heading, *(cell(task["arrival"][name]) for task in summary["tasks"].values())]
        for name, heading in headings.items()
    ]
    key = (
        "The checkpoint from which on each has half of its last value, with a 95% interval where "
        "that spans several. A replacement counts by the accuracy that it adds to the neurons' "
        "means, and one that does not end clearly above them never arrives. The verdicts say which "
        "orders are sure. This is one run of training, and nothing is known between checkpoints."
    )
    return Table(["Arrival of", *summary["tasks"]], rows, key)


def _result_gain(summary: reporting.Json, result: xr.Dataset) -> Parts:
    figure = _over_steps(result, partial(_draw_gain, summary), "share")
    caption = (
        "The share of the last checkpoint's top neurons for which the result adds over "
        f"{gain.THRESHOLD} to the R² of the inputs, with its 95% interval. A neuron may gain by "
        "following the rough size of the result, before any answer is right."
    )
    yield Picture("result-gain", figure, caption)


def _figures(result: xr.Dataset) -> Parts:
    yield "Figures 10b and 10c have no point where a checkpoint solves too few prompts."
    caption = (
        "Figure 10a: the share of the last checkpoint's (neuron, heuristic) pairs that already "
        "match."
    )
    yield Picture("figure-10a", _over_steps(result, _draw_present, "share"), caption)
    caption = (
        "Figure 10b: faithfulness when the late layers keep only this checkpoint's heuristic "
        "neurons, or only those with a heuristic that they have at the end."
    )
    yield Picture("figure-10b", _over_steps(result, _draw_faithfulness, "faithfulness"), caption)
    caption = (
        "Figure 10c: accuracy without each prompt's associated neurons, and without as many "
        "others, random or matched in strength."
    )
    yield Picture("figure-10c", _over_steps(result, _draw_knockout, "accuracy"), caption)


def _checkpoints(summary: reporting.Json, result: xr.Dataset) -> Parts:
    yield "Accuracy is on the whole grid, or on a random sample where it is too low to go on."
    rows = []
    for i, revision in enumerate(summary["checkpoints"]):
        notes = [str(result[flag].values[i]) for flag in ("broken", "duplicate")]
        notes.append("a stale file lies beside its shards" if result["stale"].values[i] else "")
        accuracies = [reporting.number(task["accuracy"][i]) for task in summary["tasks"].values()]
        rows.append([revision, *accuracies, "; ".join(filter(None, notes)) or "none"])
    yield Table(["checkpoint", *summary["tasks"], "flags"], rows)
