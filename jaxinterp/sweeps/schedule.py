"""Driving a sweep: chunks of prompts, their tiles, a progress bar, and running out of memory."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import jax
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from jaxinterp.engine import costs
from jaxinterp.errors import size_text
from jaxinterp.sweeps.execute import TileRunner
from jaxinterp.sweeps.ledger import Ledger
from jaxinterp.sweeps.plan import JITTERED, NULL, Plan, Tile, make_plan
from jaxinterp.sweeps.problem import Problem


def run_cells(
    problem: Problem,
    todo: np.ndarray,
    ledger: Ledger,
    budget: int,
    chunk: int | None,
    progress: bool | None,
) -> None:
    """Fill the ledger for the cells numbered in `todo`, and for all that need no computing."""
    while True:
        # Finished cells are planned too, so that a resumed sweep runs the very same tiles.
        plan = make_plan(problem, todo, budget, chunk)
        try:
            return _run_plan(problem, plan, ledger, progress)
        except jax.errors.JaxRuntimeError as error:
            # One host cannot change plan alone: the others would wait for it for ever.
            if "RESOURCE_EXHAUSTED" not in str(error) or jax.process_count() > 1:
                raise
        budget = min(budget, plan.n_bytes) // 2
        warnings.warn(
            f"Out of memory. Going on with a budget of {size_text(budget)}.", stacklevel=3
        )


def _run_plan(problem: Problem, plan: Plan, ledger: Ledger, progress: bool | None) -> None:
    now, work = ledger.progress, []
    idle = np.flatnonzero(~problem.cells.live.any(1))
    for rows, real in costs.row_chunks(len(problem.scorer.batch), plan.rows):
        span = slice(int(rows[0]), int(rows[0]) + real)
        tiles = [t for t in plan.tiles if not now.done[t.cells[t.cells >= 0], span].all()]
        if tiles or not now.baseline_done[span].all():
            controls = [tile for tile in plan.tiles if (tile.cells < 0).any()]
            tiles = controls + [tile for tile in tiles if (tile.cells >= 0).all()]
        work.append((rows, span, tiles))

    def weight(tile: Tile) -> int:
        return problem.network.spec.layers + 1 - tile.entry

    with bar(sum(weight(t) for _, _, tiles in work for t in tiles), progress) as advance:
        for rows, span, tiles in work:
            if tiles:
                for tile in _run_tiles(
                    problem, TileRunner(problem, plan, rows), tiles, span, ledger
                ):
                    advance(weight(tile))
            left = idle[~now.done[idle, span].all(1)]
            _write(problem, ledger, left, span, now.baseline[span])


def _run_tiles(
    problem: Problem, runner: TileRunner, tiles: list[Tile], span: slice, ledger: Ledger
) -> Iterator[Tile]:
    """Run the tiles, of which the first hold the controls, and yield each once it is written."""
    scorer, real = problem.scorer, span.stop - span.start
    controls = sum(1 for tile in tiles if (tile.cells < 0).any())
    results = (
        (t, np.asarray(raw)[:real, : len(t.cells)].swapaxes(0, 1))
        for t, raw in _ahead(runner, tiles)
    )
    first = [next(results) for _ in range(controls)]
    cells, raw = np.concatenate([t.cells for t, _ in first]), np.concatenate([r for _, r in first])
    (unedited,) = raw[cells == NULL]
    baseline = scorer.finish(unedited, unedited)
    with np.errstate(invalid="ignore"):
        errors = scorer.finish(raw[cells == JITTERED], unedited) - baseline
    ledger.write_baseline(span, baseline, np.sqrt(np.square(errors).mean(0)))
    for group in (first, results):
        for tile, raw in group:
            own = tile.cells >= 0
            _write(problem, ledger, tile.cells[own], span, scorer.finish(raw[own], unedited))
            yield tile


def _ahead(runner: TileRunner, tiles: list[Tile]) -> Iterator[tuple[Tile, jax.Array]]:
    """Each tile with its result, the next being under way so that the device never waits."""
    pending = None
    for tile in tiles:
        started = tile, runner(tile)
        if pending is not None:
            yield pending
        pending = started
    if pending is not None:
        yield pending


def _write(
    problem: Problem, ledger: Ledger, cells: np.ndarray, span: slice, values: np.ndarray
) -> None:
    values = np.where(problem.cells.live[cells, span], values, ledger.progress.baseline[span])
    ledger.write(cells, span, np.where(problem.cells.measured[cells, span], values, np.nan))


@contextlib.contextmanager
def bar(total: float, shown: bool | None) -> Iterator[Callable[[float], None]]:
    """A progress bar with the time left. By default it shows in terminals and notebooks."""
    console = Console(stderr=True)
    if shown is None:
        shown = (console.is_terminal or console.is_jupyter) and jax.process_index() == 0
    if not shown or not total:
        yield lambda _: None
        return
    columns = "sweep", BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left"
    with Progress(*columns, console=console, transient=console.is_terminal) as progress:
        task = progress.add_task("sweep", total=total)
        yield lambda amount: progress.advance(task, amount)
