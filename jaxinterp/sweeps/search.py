"""Find the cells of a sweep with the largest true effects, given an estimate of every cell.

An effect is a cell's mean difference from the baseline, and the threshold is the size of the nth
largest that is known exactly.

1. Patch cells in order of their estimates, until those left are under half the threshold.
2. Patch all the others in groups. A cell that belongs among the n would be wrong by over half the
   threshold, so flag each group whose effect is that far from the sum of its estimates.
3. Split the flagged groups and patch the parts, down to single cells.

It is evidence and no bound, since errors can cancel within a group. So where many groups are
flagged, the others are not trusted either, and the search becomes the whole sweep.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from jaxinterp.engine.jobs import Job
from jaxinterp.sweeps import grouping
from jaxinterp.sweeps.api import exact_runner
from jaxinterp.sweeps.base_run import BaseRun, WhatToKeep
from jaxinterp.sweeps.cells import CellNumbers
from jaxinterp.sweeps.ledger import Ledger
from jaxinterp.sweeps.plan import Planner
from jaxinterp.sweeps.problem import Problem, by_edit
from jaxinterp.sweeps.savings import flops, unedited_flops
from jaxinterp.sweeps.schedule import run_cells

TOLERATED = 0.5  # of the threshold: the largest estimate or error that is left unpatched
MOST_FLAGGED = 0.25  # of the groups. With more, a group may have passed by chance.
PARTS = 8  # into which a flagged group is split
FIRST_BATCH = 3  # times n. Usually about so many estimates exceed half the threshold.

Entries = Float[np.ndarray, "cell prompt"]


class Search:
    """The cells are numbered over all problems, as in `problem.joined`.

    Attributes:
        effects: Each entry less the baseline: exact where `is_exact`, and elsewhere estimated.
        largest_residual: The most by which a group that passed differed from its estimates.
            It is NaN if none passed.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        estimates: Entries,
        count: int,
        job: Job,
        chunk: int | None,
    ) -> None:
        self.problems, self.count, self.effects = problems, count, estimates.astype(float)
        latest: dict[tuple[int, bytes], BaseRun] = {}
        self.patchers = [_Patcher(problem, job, chunk, latest) for problem in problems]
        self.live = np.concatenate([problem.cells.live for problem in problems])
        self.prompts = np.concatenate([problem.cells.measured.sum(1) for problem in problems])
        self.estimated = self._means(self.effects, np.arange(len(estimates)))
        self.is_exact: Bool[np.ndarray, " cell"] = np.zeros(len(estimates), bool)
        self.largest_residual, self.groups = np.nan, 0
        self._true = np.full(len(estimates), np.nan)

    def run(self) -> None:
        sizes = np.nan_to_num(abs(self.estimated), nan=np.inf)
        left = np.argsort(-sizes, kind="stable")
        left = left[np.asarray(self.live.any(1))[left]]
        can_group = grouping.grouped_axis(self.problems[0].cells) is not None
        batch = FIRST_BATCH * self.count if can_group else len(left)
        while batch and len(left):
            self._patch(left[:batch])
            left = left[batch:]
            # The threshold can only rise, so the batches at most double.
            doubtful = np.count_nonzero(sizes[left] >= TOLERATED * self.threshold)
            batch = min(int(doubtful), int(self.is_exact.sum()))
        groups = [
            group + number * len(problem.cells)
            for number, (problem, some) in enumerate(self._by_problem(left))
            for group in grouping.deal(problem.cells, some)
        ]
        is_first = True
        while groups:
            groups, is_first = self._check(groups, is_first), False
        # A cell that can change nothing is exact without being patched, if the list reaches it.
        if not self.threshold:
            self.is_exact |= self.prompts > 0

    @property
    def threshold(self) -> float:
        sizes = np.sort(abs(self._true[~np.isnan(self._true)]))
        return float(sizes[-self.count]) if len(sizes) >= self.count else 0.0

    @property
    def flops(self) -> float:
        return sum(patcher.flops for patcher in self.patchers)

    @property
    def top(self) -> CellNumbers:
        """The n cells of largest effect, or as many as the sweep has."""
        known = np.flatnonzero(self.is_exact)
        sizes = abs(self._means(self.effects[known], known))
        return known[np.argsort(-sizes, kind="stable")[: self.count]]

    def agreement(self) -> dict[str, float]:
        """Compare the estimates of the n largest effects with those effects."""
        top = self.top[~np.isnan(self._true[self.top])]
        estimated, exact = self.estimated[top], self._true[top]
        # Effects that are all alike have no correlation, and two cells would always have 1 or -1.
        with np.errstate(divide="ignore", invalid="ignore"):
            correlation = np.corrcoef(estimated, exact)[0, 1] if len(top) > 2 else np.nan
            error = np.linalg.norm(estimated - exact) / np.linalg.norm(exact)
        return {"exact_correlation": float(correlation), "exact_error": float(error)}

    def _patch(self, cells: CellNumbers) -> None:
        cells = np.sort(cells)
        parts = zip(self.patchers, by_edit(cells, self.problems), strict=True)
        self.effects[cells] = np.concatenate([patcher.singly(some) for patcher, some in parts])
        self._true[cells], self.is_exact[cells] = self._means(self.effects[cells], cells), True

    def _check(self, groups: list[CellNumbers], is_first: bool) -> list[CellNumbers]:
        """Patch some groups, which are in the problems' order, and give the parts to patch next."""
        if singles := [group for group in groups if len(group) == 1]:
            self._patch(np.concatenate(singles))
        if not (groups := [group for group in groups if len(group) > 1]):
            return []
        size, effects = len(self.problems[0].cells), []
        for number, patcher in enumerate(self.patchers):
            if of_problem := [group % size for group in groups if group[0] // size == number]:
                effects.append(patcher.together(of_problem))
        exact = self._means(np.concatenate(effects), np.array([group[0] for group in groups]))
        residuals = abs(exact - [self.estimated[group].sum() for group in groups])
        is_flagged = ~(residuals < TOLERATED * self.threshold)
        self.groups += len(groups)
        # The parts of flagged groups are bound to be flagged often, so they get more leeway.
        if is_flagged.mean() > MOST_FLAGGED * (1 if is_first else 2):
            return list(np.concatenate(groups)[:, None])
        self.largest_residual = np.fmax(self.largest_residual, residuals[~is_flagged].max())
        flagged = (group for group, flag in zip(groups, is_flagged, strict=True) if flag)
        return [part for group in flagged for part in np.array_split(group, min(PARTS, len(group)))]

    def _means(self, effects: Entries, cells: CellNumbers) -> Float[np.ndarray, " cell"]:
        """Average over the prompts that have each cell, as `.mean("prompt")` of the result does."""
        with np.errstate(invalid="ignore"):
            return np.where(self.live[cells], effects, 0).sum(1) / self.prompts[cells].clip(1)

    def _by_problem(self, cells: CellNumbers) -> list[tuple[Problem, CellNumbers]]:
        return list(zip(self.problems, by_edit(np.sort(cells), self.problems), strict=True))


class _Patcher:
    """Patches one problem's cells in several rounds, which share the latest unedited run."""

    def __init__(
        self,
        problem: Problem,
        job: Job,
        chunk: int | None,
        latest: dict[tuple[int, bytes], BaseRun],
    ) -> None:
        self.problem, self.job, self.chunk, self.flops = problem, job, chunk, 0.0
        every = np.flatnonzero(problem.cells.live.any(1))
        self.keep = Planner(exact_runner(problem), every, job, chunk).keep
        self.latest = latest  # shared by the patchers, so that only one run is held at a time

    def singly(self, cells: CellNumbers) -> Entries:
        return self._effects(self.problem, cells)

    def together(self, groups: list[CellNumbers]) -> Entries:
        cells = grouping.GroupedCells.of(self.problem.cells, groups)
        return self._effects(replace(self.problem, cells=cells), np.arange(len(groups)))

    def _effects(self, problem: Problem, cells: CellNumbers) -> Entries:
        blank = np.broadcast_to(np.nan, problem.cells.live.shape)
        if not len(cells):
            return blank[:0]
        ledger = Ledger.empty(xr.DataArray(blank))
        ledger.progress.noise[:] = 0  # which spares the runs that estimate it
        runner = exact_runner(problem)
        runner.skips_idle &= problem is self.problem
        runner.base_run = self._base_run
        # The bar cannot know how many rounds there will be, so each takes a part of what is left.
        live = run_cells(runner, cells, [ledger], self.job, self.chunk, self.job.share_left / 2)
        is_run = np.isin(np.arange(len(live)), cells) & live.any(1)
        self.flops += flops(problem, is_run)[0] - unedited_flops(problem)
        return ledger.progress.values[cells] - ledger.progress.baseline

    def _base_run(self, problem: Problem, rows: np.ndarray, keep: WhatToKeep) -> BaseRun:
        if (key := (id(self), rows.tobytes())) not in self.latest:
            self.latest.clear()
            self.latest[key] = BaseRun(self.problem, rows, self.keep)
            self.flops += unedited_flops(problem) * len(rows) / len(problem.scorer.batch)
        base = copy.copy(self.latest[key])
        base.serve(problem, replace(keep, difference_form=self.keep.difference_form))
        return base
