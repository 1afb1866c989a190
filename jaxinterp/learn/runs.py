"""Passes under an edit that changes at every step. They resume from a sweep's unedited run.

What lies before the first edited stage and column never changes, and neither do a source's values.
So each minibatch's unedited run is kept, as far as memory allows.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Float

from jaxinterp.engine import costs
from jaxinterp.engine.jobs import Chunk, Job, MemoryNeed
from jaxinterp.engine.measurement import Measurement
from jaxinterp.engine.readout import VOCAB_BLOCK
from jaxinterp.errors import InputError
from jaxinterp.learn.settings import Rows
from jaxinterp.learn.trials import Scoring, Targets, Trial, TrialRun, Values
from jaxinterp.nn.outline import outline
from jaxinterp.nn.sharding import to_host
from jaxinterp.sweeps.base_run import BaseRun, WhatToKeep
from jaxinterp.sweeps.problem import Problem
from jaxinterp.sweeps.savings import extent

Result = TypeVar("Result")


class LearningRuns:
    def __init__(self, problem: Problem, job: Job) -> None:
        outline(problem.network.spec).require_parts("ji.learn")
        if not problem.cells.live.any():
            raise InputError(
                f"{problem.edit.edit!r:.200} cannot change the metric, so there is nothing to "
                "learn. Check its positions, and that its sources differ from the prompts."
            )
        self.problem, self.job = problem, job
        self.entry = int(problem.cells.entry.min())
        # A user's function sees all prompts at once, and so there are no minibatches.
        self.together = problem.has_function or problem.scorer.needs_full_batch
        self._keep = WhatToKeep((self.entry,))
        # Half of the budget is for the work, and half is room for the runs that are kept.
        job.budget = self._budget = self._room = job.budget // 2
        self._kept: dict[tuple[bytes, bytes], BaseRun] = {}

    def gradient(
        self, rows: Rows, trial: Trial, targets: Targets, share: float
    ) -> tuple[float, Values]:
        """The metric's mean over some prompts, and its gradient in the trial's values."""

        def work(chunk: Chunk) -> tuple[float, Values]:
            counted = np.isin(chunk.rows, rows) & (np.arange(len(chunk.rows)) < chunk.real)
            run = TrialRun(self._base(chunk, targets), self.entry, trial)
            values, seeds = Scoring(run.base, targets, run.final).with_gradient(counted / len(rows))
            return values[counted].sum() / len(rows), run.reversed(seeds)

        means, gradients = zip(*(found for _, found in self._map(rows, work, share)), strict=True)
        return sum(means), np.sum(gradients, 0)

    def scores(
        self, groups: list[Rows], edits: list[Trial | None], targets: Targets, share: float
    ) -> Float[np.ndarray, "edit prompt"]:
        """The metric under each trial, or under none, for the groups' prompts in order."""
        wanted = np.unique(np.concatenate(groups))
        found = np.zeros((len(edits), len(targets.scorer.batch)), np.float32)

        def work(chunk: Chunk) -> np.ndarray:
            base = self._base(chunk, targets)
            finals = (
                base.final if t is None else TrialRun(base, self.entry, t).final for t in edits
            )
            return np.stack([Scoring(base, targets, final).values() for final in finals])

        groups = [wanted] if self.together else groups
        for rows in groups:
            for chunk, values in self._map(rows, work, share / len(groups)):
                found[:, chunk.real_rows] = values[:, : chunk.real]
        return found[:, wanted]

    def shuffled(self, order: Rows) -> Targets:
        """Each prompt with the targets of the prompt at its place in `order`."""
        problem, scorer = self.problem, self.problem.scorer
        if scorer.needs_full_batch:
            # A function holds its own targets, so the prompts are moved to meet them.
            return Targets(scorer, moved=np.argsort(order))
        if scorer.readout.kind == "kl":
            measurement = Measurement(problem.network, scorer, problem.background)
            hidden = to_host(problem.network.mesh, measurement.every_hidden(self.job, 0))
            if scorer.readout.weights is not None:  # the other prompt's padding is no target
                weights = scorer.readout.weights * scorer.batch.valid[order, :, None]
                scorer = replace(scorer, readout=replace(scorer.readout, weights=weights))
            return Targets(scorer, unedited=hidden[order])
        batch, readout = scorer.batch, scorer.take(order).readout
        # The answers' teacher-forced tokens move with them. Padding has nothing to predict.
        tokens = np.hstack([batch.tokens[:, : batch.width], batch.tokens[order, batch.width :]])
        readout = replace(readout, weights=readout.weights * batch.valid[:, scorer.columns, None])
        return Targets(replace(scorer, batch=replace(batch, tokens=tokens), readout=readout))

    def _map(
        self, rows: Rows, work: Callable[[Chunk], Result], share: float
    ) -> Iterator[tuple[Chunk, Result]]:
        """`Job.map` over some prompts. If they run `together`, the chunk holds all others too."""
        lengths = self.problem.scorer.batch.lengths
        return self.job.map(lengths, self._need, work, share, None if self.together else rows)

    def _base(self, chunk: Chunk, targets: Targets) -> BaseRun:
        """The unedited run of a chunk."""
        if chunk.budget < self._budget:  # memory has run out
            self._room = 0
            self._kept.clear()
        key = chunk.rows.tobytes(), targets.scorer.batch.tokens[chunk.rows].tobytes()
        if key in self._kept:
            return self._kept[key]
        problem = self.problem
        if targets.scorer.batch is not problem.scorer.batch:  # other answers follow the prompts
            problem = replace(problem, edit=replace(problem.edit, batch=targets.scorer.batch))
        base = BaseRun(replace(problem, scorer=targets.scorer), chunk.rows, self._keep)
        for stage in [stage for stage in base.past.layers if stage < self.entry]:
            del base.past.layers[stage]
        tables = [table.values for table in base.edit.tables.values()]
        arrays = jax.tree.leaves((base.values, base.past.layers, tables))
        n_bytes = sum(array.nbytes for array in arrays)
        if n_bytes <= self._room:
            self._kept[key], self._room = base, self._room - n_bytes
        return base

    def _need(self, length: int) -> MemoryNeed:
        problem, network = self.problem, self.problem.network
        keys, slots = extent(problem, length)
        # Reversing a stage keeps its forward values beside their gradients.
        working = 2 * costs.stage_bytes(network, slots, keys + slots, problem.tapped)
        kept = costs.point_bytes(network, ["resid_pre", *problem.edit.sites], keys + slots)
        for_backward = (network.spec.layers + 1 - self.entry) * slots * kept
        tokens = network.spec.vocab if problem.scorer.needs_full_batch else VOCAB_BLOCK
        logits = 12 * len(problem.scorer.columns) * tokens * problem.scorer.needs_vocab
        held, fast = self._keep.shares(problem, length, working)
        return MemoryNeed(held + for_backward + logits, fast, together=self.together)
