"""Filling a sweep's ledger: the baseline, every cell, and an estimate of the rounding error."""

import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float

from jaxinterp.engine.buckets import fine_bucket
from jaxinterp.engine.jobs import Chunk, Job
from jaxinterp.engine.scoring import Scorer
from jaxinterp.sweeps.evaluate import AllPrompts, Evaluator, Found, OneChunk
from jaxinterp.sweeps.ledger import Ledger
from jaxinterp.sweeps.plan import Planner
from jaxinterp.sweeps.tiles import JITTERED, NULL, Kind

# Of the difference form's cells, a tenth are run again at full precision, within these bounds.
FEWEST_CHECKED, MOST_CHECKED = 6, 24

# `Cells.live` for some prompts, less the entries that were found to change no feature.
Live = Bool[np.ndarray, "cell prompt"]


def run_cells(
    kind: Kind, todo: np.ndarray, ledger: Ledger, job: Job, most_cells: int | None, share: float = 1
) -> Live:
    """Fill the ledger for the cells numbered in `todo`, and for all that need no computing.

    Gives the ledger's entries that may differ from the baseline. Prompts that it had finished
    before are not searched for idle cells again.
    """
    planner = Planner(kind, todo, job, most_cells)
    if kind.problem.scorer.whole:
        return _fill(planner, AllPrompts(planner), todo, ledger)
    live = np.zeros(ledger.progress.done.shape, bool)

    def work(chunk: Chunk) -> None:
        live[:, chunk.own - ledger.first] = _fill(planner, OneChunk(planner, chunk), todo, ledger)

    job.run(planner.batch.lengths, planner.need, work, share, among=ledger.rows)
    return live


def _fill(planner: Planner, evaluate: Evaluator, todo: np.ndarray, ledger: Ledger) -> Live:
    problem, rows = planner.problem, evaluate.rows

    def done(cells: np.ndarray) -> bool:
        return bool(ledger.done(cells, rows).all())

    def write(cells: np.ndarray, values: np.ndarray) -> None:
        values = np.where(live[cells], values, ledger.baseline(rows))
        measured = problem.cells.measured[np.ix_(cells, rows)]
        ledger.write(cells, rows, np.where(measured, values, np.nan))

    is_finished = done(todo) and ledger.has_baseline(rows)
    lacks_noise = planner.keep.anchored and not ledger.has_noise(rows)
    idle, live = planner.idle, np.take(problem.cells.live, rows, 1)
    if planner.kind.skips_idle and (lacks_noise or not is_finished):
        live[todo] &= evaluate.changing()[todo]
        every, todo = todo, _without_idle(todo, live, len(problem.scorer.batch))
        idle = np.union1d(idle, np.setdiff1d(every, todo))
    if not (done(todo) and ledger.has_baseline(rows)):
        baseline, noise, results = _metrics(planner, evaluate(todo, done))
        ledger.write_baseline(rows, baseline, noise)
        for cells, values in results:
            write(cells, values)
    if lacks_noise:
        noise = _error_of_difference_form(planner, evaluate, todo, live, ledger)
        ledger.write_baseline(rows, ledger.baseline(rows), noise)
    write(idle[~ledger.done(idle, rows)], ledger.baseline(rows))
    return live


def _without_idle(todo: np.ndarray, live: Live, all_prompts: int) -> np.ndarray:
    """The cells that change a feature in one of `live`'s prompts."""
    is_live = live[todo].any(1)
    count = int(is_live.sum())
    if count and live.shape[1] < all_prompts:
        # Each chunk has its own count. Rounded up with idle cells, few shapes of tile are compiled.
        count = fine_bucket(count)
    return np.sort(todo[np.argsort(~is_live, kind="stable")[:count]])


def _metrics(
    planner: Planner, results: Iterator[Found]
) -> tuple[np.ndarray, np.ndarray, Iterator[Found]]:
    """The baseline and the jitter's noise, each by prompt, and then the cells' metrics."""
    scorer, first = planner.problem.scorer, list[Found]()
    while sum((found.cells < 0).sum() for found in first) < len(planner.controls):
        first.append(next(results))
    cells, raw = map(np.concatenate, zip(*first, strict=True))
    (unedited,) = raw[cells == NULL]
    baseline = scorer.finish(unedited, unedited)
    noise = np.full_like(baseline, np.nan)
    if JITTERED in cells:
        with np.errstate(invalid="ignore"):
            errors = scorer.finish(raw[cells == JITTERED], unedited) - baseline
        noise = np.sqrt(np.square(errors).mean(0))
    every = itertools.chain(first, results)
    return baseline, noise, (_finished(scorer, found, unedited) for found in every)


def _finished(scorer: Scorer, found: Found, unedited: np.ndarray) -> Found:
    own = found.cells >= 0
    return Found(found.cells[own], scorer.finish(found.values[own], unedited))


def _error_of_difference_form(
    planner: Planner, evaluate: Evaluator, todo: np.ndarray, live: Live, ledger: Ledger
) -> Float[np.ndarray, " prompt"]:
    """The root-mean-square error over the cells, from a few that are run again precisely."""
    rows = evaluate.rows
    if not len(todo):
        return np.zeros(len(rows))
    with np.errstate(invalid="ignore", over="ignore"):
        effects = ledger.values(todo, rows) - ledger.baseline(rows)
        sizes = np.where(np.isfinite(effects), np.square(effects, dtype=float), 0).mean(1)
    picks, weights = _sample(sizes)
    baseline, _, results = _metrics(planner, evaluate(todo[picks], lambda _: False, precise=True))
    cells, precise = map(np.concatenate, zip(*results, strict=True))
    with np.errstate(invalid="ignore"):
        errors = effects[picks] - (precise[np.argsort(cells)] - baseline)
    counts = np.isfinite(errors) & live[todo[picks]]
    return np.sqrt(weights @ np.square(np.where(counts, errors, 0)))


def _sample(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some indices, in increasing order, and weights that make their sum a mean over all.

    A cell's error grows with its effect, and a few cells hold most of it. So half the picks go by
    the squared effect and half go evenly, spread over the cells in order of size.
    """
    total = len(sizes)
    count = int(np.clip(total // 10, FEWEST_CHECKED, MOST_CHECKED))
    chances = np.full(total, 1 / total)
    if sizes.sum() > 0:
        chances = (chances + sizes / sizes.sum()) / 2
    order = np.argsort(sizes, kind="stable")
    drawn = order[np.searchsorted(np.cumsum(chances[order]), (np.arange(count) + 0.5) / count)]
    picks, times = np.unique(drawn, return_counts=True)
    return picks, times / (count * total * chances[picks])
