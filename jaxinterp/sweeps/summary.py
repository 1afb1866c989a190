"""Run a sweep that keeps only each cell's mean and standard error, for `per_prompt=False`.

The prompts are swept a part at a time, and each part is reduced to a few sums for each cell.
"""

import math
from collections.abc import Sequence

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from jaxinterp.engine.jobs import Job
from jaxinterp.errors import InputError
from jaxinterp.sweeps.ledger import Ledger, pooled
from jaxinterp.sweeps.problem import Problem
from jaxinterp.sweeps.schedule import run_cells
from jaxinterp.sweeps.tiles import TileRunner

SUMS = ("count", "baseline", "effect", "squared_effect")
# How the prompts are parted is part of a store's format, so it cannot follow the memory budget.
ENTRIES_IN_A_PART, SMALLEST_PART = 2**22, 128


def parts(problems: Sequence[Problem]) -> list[range]:
    """Split the prompts into parts, alike for all problems along an axis of edits."""
    prompts = len(problems[0].scorer.batch)
    size = max(ENTRIES_IN_A_PART // len(problems[0].cells), SMALLEST_PART)
    # A user's function must see all prompts at once.
    whole = any(problem.scorer.needs_full_batch or problem.has_function for problem in problems)
    count = 1 if whole else math.ceil(prompts / size)
    return [range(i * prompts // count, (i + 1) * prompts // count) for i in range(count)]


def template(problem: Problem, every_part: list[range]) -> xr.DataArray:
    if taken := {"summed", "part", "standard_error"} & set(problem.cells.coords):
        raise InputError(f"per_prompt=False keeps the name {min(taken)!r}. Rename that axis.")
    coords = {**problem.cells.coords, "summed": list(SUMS), "part": range(len(every_part))}
    blank = np.broadcast_to(np.nan, [len(labels) for labels in coords.values()])
    return xr.DataArray(blank, coords, tuple(coords), problem.scorer.name)


def run_parts(
    every_part: list[range],
    runner: TileRunner,
    todo: np.ndarray,
    ledgers: Sequence[Ledger],
    job: Job,
    most_cells: int | None,
    share: float,
) -> Bool[np.ndarray, "cell part"]:
    """`run_cells` for ledgers of `template`'s shape. A part is live if any of its prompts is."""
    problem = runner.problem
    live = np.stack([problem.cells.live[:, p.start : p.stop].any(1) for p in every_part], 1)
    cells = np.union1d(todo, np.flatnonzero(~problem.cells.live.any(1)))
    entries = (cells[:, None] * len(SUMS) + np.arange(len(SUMS))).ravel()
    for index, part in enumerate(every_part):
        if all(ledger.progress.done[entries, index].all() for ledger in ledgers):
            continue
        blank, column = problem.template[..., part.start : part.stop], np.array([index])
        by_metric = [Ledger.empty(blank, first=part.start) for _ in ledgers]
        in_part = run_cells(runner, todo, by_metric, job, most_cells, share / len(every_part))
        live[:, index] = in_part.any(1)
        for ledger, by_prompt in zip(ledgers, by_metric, strict=True):
            noise = np.array([pooled(by_prompt.progress.noise)])
            ledger.write_baseline(column, by_prompt.progress.baseline.mean(keepdims=True), noise)
            ledger.write(entries, column, _sums(problem, by_prompt, cells, part).reshape(-1, 1))
    return live


def _sums(
    problem: Problem, by_prompt: Ledger, cells: np.ndarray, part: range
) -> Float[np.ndarray, "cell summed"]:
    """Over the prompts that have each cell. A NaN from the metric stays."""
    counted = problem.cells.measured[cells, part.start : part.stop]
    baseline = by_prompt.progress.baseline
    with np.errstate(invalid="ignore", over="ignore"):
        effects = by_prompt.progress.values[cells] - baseline
        terms = 1, baseline, effects, np.square(effects, dtype=float)
        sums = [np.broadcast_to(term, counted.shape).sum(1, float, where=counted) for term in terms]
    return np.stack(sums, 1)


def label(problem: Problem, values: Float[np.ndarray, "entry part"]) -> xr.DataArray:
    """Compute the means and standard errors from the parts' sums."""
    shape, dims = problem.cells.shape, tuple(problem.cells.coords)
    count, baseline, effect, squares = values.sum(1).reshape(-1, len(SUMS)).T
    with np.errstate(invalid="ignore", divide="ignore"):
        variance = np.maximum(squares - effect**2 / count, 0) / (count - 1)
        statistics = {
            "mean": (baseline + effect) / count,
            "baseline": baseline / count,
            "standard_error": np.where(count > 1, np.sqrt(variance / count), np.nan),
        }
    coords = {name: (dims, value.reshape(shape)) for name, value in statistics.items()}
    _, mean = coords.pop("mean")
    name = problem.scorer.name
    return xr.DataArray(mean, problem.cells.coords | coords, dims, name, {"metric": name})
