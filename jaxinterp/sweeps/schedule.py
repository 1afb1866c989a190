"""Fill a sweep's ledger, chunk by chunk: the baseline, every cell, and then the rounding error."""

import itertools
from collections.abc import Callable, Iterator, Sequence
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
    ledgers: Sequence[Ledger],
    job: Job,
    most_cells: int | None,
    share: float = 1,
) -> Live:
    """Fill each metric's ledger for the cells in `todo`, and for all that need no computing.

    Gives the ledger's entries that may differ from the baseline. Prompts that it had finished
    before are not searched for idle cells again.
    """
    planner, ledger = Planner(runner, todo, job, most_cells), ledgers[0]
    if runner.problem.scorer.needs_full_batch:
        return _fill(planner, AllPrompts, todo, ledgers)
    live = np.zeros(ledger.progress.done.shape, bool)

    def work(chunk: Chunk) -> None:
        make_evaluator = partial(OneChunk, chunk=chunk)
        live[:, chunk.real_rows - ledger.first] = _fill(planner, make_evaluator, todo, ledgers)

    job.run(planner.batch.lengths, planner.need, work, share, among=ledger.rows)
    return live


def _fill(
    planner: Planner,
    make_evaluator: Callable[[Planner], Evaluator],
    cells: np.ndarray,
    ledgers: Sequence[Ledger],
) -> Live:
    """Compute what the ledgers lack of some cells, for one evaluator's prompts."""
    evaluator = make_evaluator(planner)
    problem, rows = planner.problem, evaluator.rows
    todo, idle, live = cells, planner.idle, np.take(problem.cells.live, rows, 1)

    def done(some: np.ndarray) -> bool:
        return all(ledger.done(some, rows).all() for ledger in ledgers)

    def live_for(metric: int, some: np.ndarray) -> Live:
        return live[some] & problem.by_metric[metric].cells.live[np.ix_(some, rows)]

    def write(metric: int, some: np.ndarray, values: np.ndarray) -> None:
        values = np.where(live_for(metric, some), values, ledgers[metric].baseline(rows))
        measured = problem.cells.measured[np.ix_(some, rows)]
        ledgers[metric].write(some, rows, np.where(measured, values, np.nan))

    # At a sparse site, leave out the cells that change nothing on these prompts.
    has_baselines = all(ledger.has_baseline(rows) for ledger in ledgers)
    needs_noise = (noise.is_needed(ledger, cells, rows) for ledger in ledgers)
    if planner.runner.skips_idle and (not (done(cells) and has_baselines) or any(needs_noise)):
        live[cells] &= evaluator.changing()[cells]
        todo = _without_idle(cells, live, len(problem.scorer.batch))
        idle = np.union1d(idle, np.setdiff1d(cells, todo))

    # Run the tiles. The cells that were left out get the baseline.
    if not (done(todo) and has_baselines):
        baselines, results = _metrics(problem.scorer, evaluator(todo, done))
        for ledger, baseline in zip(ledgers, baselines, strict=True):
            ledger.write_baseline(rows, baseline, np.full_like(baseline, np.nan))
        for some, by_metric in results:
            for metric, values in enumerate(by_metric):
                write(metric, some, values)
    for metric, ledger in enumerate(ledgers):
        write(metric, idle[~ledger.done(idle, rows)], ledger.baseline(rows))

    # Run a few cells again, to see how large the rounding error is. Each metric picks its own.
    for metric, ledger in enumerate(ledgers):
        if not noise.is_needed(ledger, cells, rows):
            continue
        errors, own = np.zeros(len(rows)), todo[problem.by_metric[metric].cells.live[todo].any(1)]
        if len(own):
            effects = noise.effects_of(ledger, own, rows)
            rerun, picks = noise.plan_rerun(planner, own, effects)
            if rerun is not planner:
                evaluator = make_evaluator(rerun)  # which frees the first unedited run
            errors = _noise(rerun, evaluator, metric, own, picks, effects, live_for(metric, own))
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
) -> tuple[list[np.ndarray], Iterator[CellResults]]:
    """Finish the readouts' numbers into each metric's baseline, and its values for the cells."""
    first = next(results)
    unedited = [values[first.cells == CONTROL][0] for values in first.values]

    def finished(results: CellResults) -> CellResults:
        is_cell, parts = (
            results.cells >= 0,
            zip(scorer.by_metric, results.values, unedited, strict=True),
        )
        values = [part.finish(raw[is_cell], control) for part, raw, control in parts]
        return CellResults(results.cells[is_cell], values)

    baselines = [
        part.finish(raw, raw) for part, raw in zip(scorer.by_metric, unedited, strict=True)
    ]
    return baselines, map(finished, itertools.chain([first], results))


def _noise(
    rerun: Planner,
    evaluator: Evaluator,
    metric: int,
    todo: np.ndarray,
    picks: np.ndarray,
    effects: noise.Entries,
    live: Live,
) -> np.ndarray:
    """Run `todo[picks]` again, and give each prompt's rounding error in one metric."""
    scorer, errors = rerun.problem.scorer, np.full(effects.shape, np.nan)
    baselines, results = _metrics(scorer, evaluator(todo[picks], lambda _: False, precise=True))
    for cells, values in results:
        places = np.searchsorted(todo, cells)
        with np.errstate(invalid="ignore"):
            errors[places] = effects[places] - (values[metric] - baselines[metric])
    switched_off = np.zeros_like(live)
    if rerun.runner.skips_idle and not rerun.keep.difference_form:
        switched_off = ~evaluator.changing()[todo]
    return noise.by_prompt(
        rerun, rerun.problem.by_metric[metric], effects, errors, live, switched_off
    )
