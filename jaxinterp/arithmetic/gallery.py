"""Single neurons: a gallery of them, and one prompt explained by those that it triggers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxinterp.arithmetic import figures
from jaxinterp.arithmetic.accounts import fits, terms
from jaxinterp.arithmetic.accounts.stages import held_out
from jaxinterp.arithmetic.knockout import association
from jaxinterp.arithmetic.pipeline import TaskRun
from jaxinterp.plot import plain
from jaxinterp.report import Parts, Picture, Table

_HEURISTICS_SHOWN = 3
_NEURONS_EXPLAINING = 8
_CANDIDATES = 8  # neurons of highest rank that are looked at, for each one shown

# Heuristics, best first, with the share of a neuron's held-out variance that each explains.
Labels = dict[int, float]


def _name(run: TaskRun, neuron: int) -> str:
    return f"{run.mapped['layer'].values[neuron]}.{run.mapped['index'].values[neuron]}"


def labels(run: TaskRun, neurons: Sequence[int]) -> dict[int, Labels]:
    """Order each neuron's matching heuristics by how much of its variance they explain.

    The best score is no guide: a narrow heuristic that lies within a broad band scores 1.
    """
    match = run.classified["match"].values[list(neurons)]
    used = np.flatnonzero(match.any(0))
    if not len(used):
        return {neuron: {} for neuron in neurons}
    activation = run.mapped["activation"].values[list(neurons)]
    explained = fits.explained_by_each(_indicators(run, used), activation, held_out(run))
    return {
        neuron: {
            int(used[i]): float(shares[i]) for i in np.argsort(-shares, kind="stable") if matches[i]
        }
        for neuron, shares, matches in zip(neurons, explained, match[:, used], strict=True)
    }


def _indicators(run: TaskRun, heuristics: np.ndarray) -> terms.Terms:
    holds = run.classified["holds"].values[heuristics]
    return terms.indicators(run.task.grid[run.task.rows], holds)


def _heuristics(run: TaskRun, neuron: int, matched: Labels, among: np.ndarray | None = None) -> str:
    names, scores = run.classified["heuristic"].values, run.classified["score"].values[neuron]
    texts = [
        f"{names[i]} ({explained:.2f}, {scores[i]:.2f})"
        for i, explained in matched.items()
        if among is None or among[i]
    ]
    more = [f"{len(texts) - _HEURISTICS_SHOWN} more"] if len(texts) > _HEURISTICS_SHOWN else []
    return "; ".join(texts[:_HEURISTICS_SHOWN] + more) or "none"


def _promoted(run: TaskRun, neuron: int, prompt: int | None = None) -> str:
    """List the tokens that gain most on a prompt, by default where the neuron is strongest."""
    activation = run.mapped["activation"].values[neuron]
    negative = activation[np.abs(activation).argmax() if prompt is None else prompt] < 0
    tokens = run.mapped["suppressed" if negative else "promoted"].values[neuron]
    return " ".join(repr(str(token)) for token in tokens)


def _chosen(run: TaskRun) -> dict[int, Labels]:
    """Choose the neurons of highest rank, taking each type of heuristic, and none, in turn."""
    count = run.settings.report.gallery
    by_rank = np.lexsort((-run.mapped["layer"].values, run.mapped["rank"].values))
    turns: dict[str, int] = {}
    order: list[tuple[int, bool, int, int]] = []
    candidates = labels(run, by_rank[: _CANDIDATES * count].tolist())
    for neuron, matched in candidates.items():
        best = next(iter(matched), None)
        kind = "" if best is None else str(run.classified["kind"].values[best])
        turns[kind] = turns.get(kind, 0) + 1
        order.append((turns[kind], not kind, len(order), neuron))
    return {neuron: candidates[neuron] for *_, neuron in sorted(order)[:count]}


class Map(NamedTuple):
    title: str
    note: str  # the title's second line
    values: np.ndarray  # over the task's prompts


class Portrait(NamedTuple):
    """A neuron's activation, and its fits by its best heuristic and by waves."""

    actual: Map
    heuristic: Map
    waves: Map
    wave_names: list[str]


def portraits(run: TaskRun, neurons: dict[int, Labels]) -> list[Portrait]:
    activation, unseen = run.mapped["activation"].values[list(neurons)], held_out(run)
    how = run.settings.accounts
    fitter = fits.Fitter(terms.waves(run.task.grid[run.task.rows], how.period), activation, unseen)
    order, names = fitter.ranked(how.headline), terms.wave_names(how.period)
    drawn = []
    for neuron, actual, by_waves, waves in zip(
        neurons, activation, fitter.fit_ranked(order), order, strict=True
    ):
        best = np.array(list(neurons[neuron])[:1], int)
        by_rule = Map("no heuristic", "matches", np.full(len(actual), np.nan))
        if len(best):
            alone = fits.Fitter(_indicators(run, best), actual[None], unseen)
            (fitted,) = alone.fit_ranked(alone.ranked(1))
            name = str(run.classified["heuristic"].values[best[0]])
            by_rule = Map(name, _r_squared(actual, fitted, unseen), fitted)
        used = [names[term] for term in waves if term != fits.NO_TERM]
        drawn.append(
            Portrait(
                Map("neuron", _name(run, neuron), actual),
                by_rule,
                Map(f"{len(used)} waves", _r_squared(actual, by_waves, unseen), by_waves),
                list(dict.fromkeys(used)),
            )
        )
    return drawn


def _r_squared(actual: np.ndarray, fitted: np.ndarray, unseen: np.ndarray) -> str:
    return f"R² {fits.r_squared(actual[None, unseen], fitted[None, unseen])[0]:.2f}"


def _draw(run: TaskRun, shown: Sequence[Portrait]) -> Figure:
    """Draw two neurons a row. A neuron's three maps share a colour scale.

    Lengths are in inches. Laying so many panels out automatically would take seconds.
    """
    side, gap, left, above, below, bar = 1.6, 0.08, 0.45, 0.5, 0.3, 1.0
    across, wide, tall = min(len(shown), 2), left + 3 * (side + gap), above + side + below
    size = np.array([across * wide + bar, math.ceil(len(shown) / across) * tall])
    figure = Figure(figsize=tuple(size))

    def panel(*inches: float) -> Axes:
        return figure.add_axes(tuple(inches / np.tile(size, 2)))

    low, high = run.settings.prompts.min_operand, run.settings.prompts.max_operand
    where = run.mapped["op1"].values - low, run.mapped["op2"].values - low
    # Smoothing would wash out short periods, but a grid finer than the pixels needs it.
    style: dict[str, Any] = {"interpolation": "nearest" if high - low < 175 else "auto"}
    style |= {"cmap": figures.SIGNED, "origin": "lower", "extent": (low - 0.5, high + 0.5) * 2}
    for i, portrait in enumerate(shown):
        sizes = np.abs(portrait.actual.values)
        reach = np.quantile(sizes, 0.995) or sizes.max() or 1.0
        x, y = i % across * wide + left, size[1] - (i // across + 1) * tall + below
        for j, one in enumerate((portrait.actual, portrait.heuristic, portrait.waves)):
            ax = panel(x + j * (side + gap), y, side, side)
            grid = np.full((high - low + 1,) * 2, np.nan)
            grid[where] = one.values / reach
            image = ax.imshow(grid, vmin=-1, vmax=1, **style)
            name = one.title if len(one.title) <= 28 else f"{one.title[:27]}…"
            font = {"size": 9.5 if len(name) <= 22 else 7.5, "weight": "normal" if j else "bold"}
            ax.set_title(f"{plain(name)}\n{one.note}", font, y=1)
            ax.set(xticks=[] if j else [low, high], yticks=[] if j else [low, high])
            if not j:
                ax.set_xlabel("op2", labelpad=-10)
                ax.set_ylabel("op1", labelpad=-12)
    scale = panel(across * wide + 0.1, size[1] - above - side, 0.12, side)
    figure.colorbar(image, scale, label="scaled activation", ticks=[-1, 0, 1])
    return figure


def gallery(runs: Sequence[TaskRun]) -> Parts:
    yield (
        "Top neurons, named layer.index, chosen by rank from each type of heuristic in turn. Each "
        "map stands beside two fits: by the one matching heuristic that explains most of it, and "
        "by waves. R² is the share of its variance that a fit explains on held-out prompts. The "
        "waves have more terms, so this is no fair contest between the two."
    )
    yield (
        "The promoted tokens are those that gain most where the neuron is strongest, which may be "
        "below 0. The arrays hold the map, heuristics and tokens of every top neuron."
    )
    for run in runs:
        neurons = _chosen(run)
        shown = portraits(run, neurons)
        caption = (
            f"Figures 1 and 5, {run.task.name}: each neuron's activation, its heuristic's fit and "
            "its wave fit. Grey is off the grid."
        )
        yield Picture(f"figure-5-{run.task.name}", _draw(run, shown), caption)
        rows = []
        for (n, matched), portrait in zip(neurons.items(), shown, strict=True):
            waves = "; ".join(portrait.wave_names)
            rows.append([_name(run, n), _heuristics(run, n, matched), waves, _promoted(run, n)])
        yield Table(["neuron", "heuristics (R², score)", "waves", "promoted tokens"], rows)


def explain(runs: Sequence[TaskRun], row: int) -> Parts:
    """Explain a row of the grid that `runs` share."""
    runs = [run for run in runs if row in run.task.rows]
    if not runs:
        yield "The chosen prompt has no place that could be studied."
        return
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
        for n, matched in labels(run, strongest[:_NEURONS_EXPLAINING]).items():
            sizes = f"{activation[n]:.3g}", f"{added[n]:.3g}"
            meaning = _heuristics(run, n, matched, holds), _promoted(run, n, prompt)
            rows.append([run.task.name, _name(run, n), *sizes, *meaning])
    problem = runs[0].task.grid.text(row)
    solved = "solves" if runs[0].parent.mapped["correct"].values[row] else "does not solve"
    yield (
        f"The model {solved} {problem}. The table lists the associated neurons that add most to "
        "the right answer."
    )
    caption = (
        f"Figure 1: what the top neurons add to each answer's logit on {problem}, before the final "
        "norm's scaling. A neuron is associated if one of its heuristics holds on this prompt."
    )
    yield Picture("figure-1-prompt", figures.votes(votes), caption)
    header = ["task", "neuron", "activation", "adds", "heuristics that hold (R², score)"]
    yield Table([*header, "promoted tokens"], rows)
