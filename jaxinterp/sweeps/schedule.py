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
        make_evaluator = partial(OneChunk, chunk=chunk)
        live[:, chunk.real_rows - ledger.first] = _fill(planner, make_evaluator, todo, ledger)

    job.run(planner.batch.lengths, planner.need, work, share, among=ledger.rows)
    return live


def _fill(
    planner: Planner,
    make_evaluator: Callable[[Planner], Evaluator],
    cells: np.ndarray,
    ledger: Ledger,
) -> Live:
    """Compute what the ledger lacks of some cells, for one evaluator's prompts."""
    evaluator = make_evaluator(planner)
    problem, rows = planner.problem, evaluator.rows
    todo, idle, live = cells, planner.idle, np.take(problem.cells.live, rows, 1)

    def done(some: np.ndarray) -> bool:
        return bool(ledger.done(some, rows).all())

    def write(some: np.ndarray, values: np.ndarray) -> None:
        values = np.where(live[some], values, ledger.baseline(rows))
        measured = problem.cells.measured[np.ix_(some, rows)]
        ledger.write(some, rows, np.where(measured, values, np.nan))

    # At a sparse site, leave out the cells that change nothing on these prompts.
    is_finished = done(cells) and ledger.has_baseline(rows)
    if planner.runner.skips_idle and (not is_finished or noise.is_needed(ledger, cells, rows)):
        live[cells] &= evaluator.changing()[cells]
        todo = _without_idle(cells, live, len(problem.scorer.batch))
        idle = np.union1d(idle, np.setdiff1d(cells, todo))

    # Run the tiles. The cells that were left out get the baseline.
    if not (done(todo) and ledger.has_baseline(rows)):
        baseline, results = _metrics(problem.scorer, evaluator(todo, done))
        ledger.write_baseline(rows, baseline, np.full_like(baseline, np.nan))
        for some, values in results:
            write(some, values)
    write(idle[~ledger.done(idle, rows)], ledger.baseline(rows))

    # Run a few cells again, to see how large the rounding error is.
    if noise.is_needed(ledger, cells, rows):
        errors = np.zeros(len(rows))
        if len(todo):
            effects = noise.effects_of(ledger, todo, rows)
            rerun, picks = noise.plan_rerun(planner, todo, effects)
            if rerun is not planner:
                evaluator = make_evaluator(rerun)  # which frees the first unedited run
            errors = _noise(rerun, evaluator, todo, picks, effects, live[todo])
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
    evaluator: Evaluator,
    todo: np.ndarray,
    picks: np.ndarray,
    effects: noise.Entries,
    live: Live,
) -> np.ndarray:
    """Run `todo[picks]` again, and give each prompt's rounding error."""
    scorer, errors = rerun.problem.scorer, np.full(effects.shape, np.nan)
    baseline, results = _metrics(scorer, evaluator(todo[picks], lambda _: False, precise=True))
    for cells, values in results:
        places = np.searchsorted(todo, cells)
        with np.errstate(invalid="ignore"):
            errors[places] = effects[places] - (values - baseline)
    switched_off = np.zeros_like(live)
    if rerun.runner.skips_idle and not rerun.keep.difference_form:
        switched_off = ~evaluator.changing()[todo]
    return noise.by_prompt(rerun, effects, errors, live, switched_off)
