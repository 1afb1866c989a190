"""Single neurons: a gallery of them, and one prompt explained by those that it triggers."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from jaxinterp.arithmetic import figures
from jaxinterp.arithmetic.knockout import association
from jaxinterp.arithmetic.pipeline import TaskRun
from jaxinterp.report import Picture, Section, Table

_HEURISTICS_SHOWN = 3
_NEURONS_EXPLAINING = 8


def _name(run: TaskRun, neuron: int) -> str:
    return f"{run.mapped['layer'].values[neuron]}.{run.mapped['index'].values[neuron]}"


def _matched(run: TaskRun, neuron: int, among: np.ndarray | bool = True) -> np.ndarray:
    """A neuron's heuristics, best first."""
    found = np.flatnonzero(run.classified["match"].values[neuron] & among)
    return found[np.argsort(-run.classified["score"].values[neuron, found], kind="stable")]


def _heuristics(run: TaskRun, neuron: int, among: np.ndarray | bool = True) -> str:
    found = _matched(run, neuron, among)
    names, scores = run.classified["heuristic"].values, run.classified["score"].values[neuron]
    shown = [f"{names[i]} ({scores[i]:.2f})" for i in found[:_HEURISTICS_SHOWN]]
    more = len(found) - len(shown)
    return "; ".join(shown + [f"{more} more"] * (more > 0)) or "none"


def _promoted(run: TaskRun, neuron: int, prompt: int | None = None) -> str:
    """The tokens that gain most on a prompt, by default the one where the neuron is strongest."""
    activation = run.mapped["activation"].values[neuron]
    negative = activation[np.abs(activation).argmax() if prompt is None else prompt] < 0
    tokens = run.mapped["suppressed" if negative else "promoted"].values[neuron]
    return " ".join(repr(str(token)) for token in tokens)


def _chosen(run: TaskRun) -> list[int]:
    """The neurons of highest rank, taking each type of heuristic, and none, in turn."""
    turns: dict[str, int] = {}
    order: list[tuple[int, bool, int, int]] = []
    for neuron in np.lexsort((-run.mapped["layer"].values, run.mapped["rank"].values)).tolist():
        best = _matched(run, neuron)[:1]
        kind = str(run.classified["kind"].values[best[0]]) if len(best) else ""
        turns[kind] = turns.get(kind, 0) + 1
        order.append((turns[kind], not kind, len(order), neuron))
    return [entry[-1] for entry in sorted(order)[: run.settings.report.gallery]]


def gallery(runs: Sequence[TaskRun]) -> Section:
    parts: list[str | Table | Picture] = [
        "Top neurons, named layer.index, chosen by rank from each type of heuristic in turn. The "
        "promoted tokens are those that gain most where the neuron is strongest, which may be "
        "below 0. The arrays hold the map, heuristics and tokens of every top neuron."
    ]
    for run in runs:
        neurons = _chosen(run)
        names = run.classified["heuristic"].values
        best = [next(iter(names[_matched(run, n)]), "unclassified") for n in neurons]
        titles = [
            f"neuron {_name(run, n)}: {text:.28}" for n, text in zip(neurons, best, strict=True)
        ]
        figure = figures.activation_maps(run, neurons, titles)
        caption = f"Figures 1 and 5, {run.task.name}: activations. Grey is off the grid."
        rows = [[_name(run, n), _heuristics(run, n), _promoted(run, n)] for n in neurons]
        parts.append(Picture(f"figure-5-{run.task.name}", figure, caption))
        parts.append(Table(["neuron", "heuristics (score)", "promoted tokens"], rows))
    return Section("Gallery", parts)


def explain(runs: Sequence[TaskRun], row: int) -> Section:
    """Explain a row of the grid that `runs` share."""
    runs = [run for run in runs if row in run.task.rows]
    if not runs:
        return Section("One prompt", ["The chosen prompt has no place that could be studied."])
    votes, rows = {}, []
    for run in runs:
        prompt = int(np.searchsorted(run.task.rows, row))
        activation, logit = run.mapped["activation"].values[:, prompt], run.mapped["logit"].values
        associated = association(run.classified, np.array([prompt]))[0] > 0
        sums = {"all": activation @ logit, "associated": (activation * associated) @ logit}
        votes[run.task.name] = xr.Dataset(
            {name: ("token", values) for name, values in sums.items()},
            {"value": run.mapped["value"]},
            {"right": run.task.values(np.array([row]))[0]},
        )
        added = activation * logit[:, run.mapped["answer"].values[prompt]]
        holds = run.classified["holds"].values[:, prompt]
        strongest = [n for n in np.argsort(-added).tolist() if associated[n]]
        rows += [
            [
                run.task.name,
                _name(run, n),
                f"{activation[n]:.3g}",
                f"{added[n]:.3g}",
                _heuristics(run, n, holds),
                _promoted(run, n, prompt),
            ]
            for n in strongest[:_NEURONS_EXPLAINING]
        ]
    problem = runs[0].task.grid.text(row)
    solved = "solves" if runs[0].parent.mapped["correct"].values[row] else "does not solve"
    caption = (
        f"Figure 1: what the top neurons add to each answer's logit on {problem}, before the final "
        "norm's scaling. A neuron is associated if one of its heuristics holds on this prompt."
    )
    header = ["task", "neuron", "activation", "adds", "heuristics that hold", "promoted tokens"]
    return Section(
        "One prompt",
        [
            f"The model {solved} {problem}. The table lists the associated neurons that add most "
            "to the right answer.",
            Picture("figure-1-prompt", figures.votes(votes), caption),
            Table(header, rows),
        ],
    )
