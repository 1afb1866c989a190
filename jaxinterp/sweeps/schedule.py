"""Fill a sweep's ledger, chunk by chunk: the baseline, every cell, and then the rounding error."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from jaxtyping import Bool

from jaxinterp.engine.buckets import fine_bucket
from jaxinterp.engine.jobs import Chunk, Job
from jaxinterp.engine.scoring import Scorer
from jaxinterp.sweeps import noise
from jaxinterp.sweeps.evaluate import AllPrompts, CellResults, Evaluator, OneChunk
from jaxinterp.sweeps.ledger import Ledger
from jaxinterp.sweeps.plan import Planner
from jaxinterp.sweeps.tiles import CONTROL, TileRunner

# `Cells.live` for some prompts, less the entries that were found to change no feature.
Live = Bool[np.ndarray, "cell prompt"]


def run_cells(
    runner: TileRunner,
    todo: np.ndarray,
    ledger: Ledger,
    job: Job,
    most_cells: int | None,
    share: float = 1,
) -> Live:
    """Fill the ledger for the cells numbered in `todo`, and for all that need no computing.

    Gives the ledger's entries that may differ from the baseline. Prompts that it had finished
    before are not searched for idle cells again.
    """
    planner = Planner(runner, todo, job, most_cells)
    if runner.problem.scorer.needs_full_batch:
        return _fill(planner, AllPrompts, todo, ledger)
    live = np.zeros(ledger.progress.done.shape, bool)

    def work(chunk: Chunk) -> None:
        evaluator = partial(OneChunk, chunk=chunk)
        live[:, chunk.real_rows - ledger.first] = _fill(planner, evaluator, todo, ledger)

    job.run(planner.batch.lengths, planner.need, work, share, among=ledger.rows)
    return live


def _fill(
    planner: Planner, evaluator: Callable[[Planner], Evaluator], todo: np.ndarray, ledger: Ledger
) -> Live:
    """Compute what the ledger lacks for one evaluator's prompts."""
    evaluate = evaluator(planner)
    problem, rows, every = planner.problem, evaluate.rows, todo

    def done(cells: np.ndarray) -> bool:
        return bool(ledger.done(cells, rows).all())

    def write(cells: np.ndarray, values: np.ndarray) -> None:
        values = np.where(live[cells], values, ledger.baseline(rows))
        measured = problem.cells.measured[np.ix_(cells, rows)]
        ledger.write(cells, rows, np.where(measured, values, np.nan))

    is_finished = done(todo) and ledger.has_baseline(rows)
    idle, live = planner.idle, np.take(problem.cells.live, rows, 1)
    if planner.runner.skips_idle and (not is_finished or noise.is_needed(ledger, every, rows)):
        live[todo] &= evaluate.changing()[todo]
        todo = _without_idle(todo, live, len(problem.scorer.batch))
        idle = np.union1d(idle, np.setdiff1d(every, todo))
    if not (done(todo) and ledger.has_baseline(rows)):
        baseline, results = _metrics(problem.scorer, evaluate(todo, done))
        ledger.write_baseline(rows, baseline, np.full_like(baseline, np.nan))
        for cells, values in results:
            write(cells, values)
    write(idle[~ledger.done(idle, rows)], ledger.baseline(rows))
    if noise.is_needed(ledger, every, rows):
        errors = np.zeros(len(rows))
        if len(todo):
            effects = noise.effects_of(ledger, todo, rows)
            rerun, picks = noise.plan_rerun(planner, todo, effects)
            if rerun is not planner:
                evaluate = evaluator(rerun)  # which frees the first unedited run
            errors = _noise(rerun, evaluate, todo, picks, effects, live[todo])
        ledger.write_baseline(rows, ledger.baseline(rows), errors)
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
    scorer: Scorer, results: Iterator[CellResults]
) -> tuple[np.ndarray, Iterator[CellResults]]:
    """Finish the readout's numbers into each prompt's baseline, and the cells' metrics."""
    first = next(results)
    (unedited,) = first.values[first.cells == CONTROL]
    every = itertools.chain([first], results)
    return scorer.finish(unedited, unedited), (_finished(scorer, part, unedited) for part in every)


def _finished(scorer: Scorer, results: CellResults, unedited: np.ndarray) -> CellResults:
    is_cell = results.cells >= 0
    return CellResults(results.cells[is_cell], scorer.finish(results.values[is_cell], unedited))


def _noise(
    rerun: Planner,
    evaluate: Evaluator,
    todo: np.ndarray,
    picks: np.ndarray,
    effects: noise.Entries,
    live: Live,
) -> np.ndarray:
    """Run `todo[picks]` again, and give each prompt's rounding error."""
    scorer, errors = rerun.problem.scorer, np.full(effects.shape, np.nan)
    baseline, results = _metrics(scorer, evaluate(todo[picks], lambda _: False, precise=True))
    for cells, values in results:
        places = np.searchsorted(todo, cells)
        with np.errstate(invalid="ignore"):
            errors[places] = effects[places] - (values - baseline)
    switched_off = np.zeros_like(live)
    if rerun.runner.skips_idle and not rerun.keep.difference_form:
        switched_off = ~evaluate.changing()[todo]
    return noise.by_prompt(rerun, effects, errors, live, switched_off)
