"""Generate and grade the replies of a sweep's cells, many in one batch.

1. Read a chunk of prompts once under the background alone, and keep that run.
2. Take a batch of rows, each of which is one sample of one prompt under one cell. Read their
   prompts again only from the first layer and token that some cell changes.
3. Decode all rows together, and grade each reply.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from jaxinterp.engine import costs, devices, generation
from jaxinterp.engine.buckets import count_bucket
from jaxinterp.engine.continuations import Endings, GenerationOptions
from jaxinterp.engine.forward import INPUT, Pass, Past, take_rows
from jaxinterp.engine.jobs import Chunk, Job, MemoryNeed
from jaxinterp.engine.kept import KeptPass
from jaxinterp.eval.judging import Judge
from jaxinterp.interventions.prompts import Batch
from jaxinterp.nn.context import PAST_POINT
from jaxinterp.storage.replies import Entry, Graded
from jaxinterp.sweeps.problem import Problem
from jaxinterp.sweeps.rows import RowEdits
from jaxinterp.sweeps.savings import first_column
from jaxinterp.sweeps.tiles import CONTROL

# Here an `Entry` is a cell, or CONTROL, and the place of a prompt in its chunk.
Row = tuple[int, int, int]  # an entry and the number of a sample


@dataclass(frozen=True)
class Grading:
    """How replies are generated and graded."""

    options: GenerationOptions
    samples: int
    endings: Endings
    judge: Judge
    lookahead: int  # the tokens past `max_tokens` that may be generated to settle a verdict

    @property
    def longest(self) -> GenerationOptions:
        return replace(self.options, max_tokens=self.options.max_tokens + self.lookahead)

    def is_finished(self, prompt: int, tokens: list[int]) -> bool:
        if self.endings.finished(prompt, tokens):
            return True
        if len(tokens) != self.options.max_tokens or not self.lookahead:
            return False
        reply = self.endings.reply(prompt, tokens)
        return not self.judge.needs_lookahead(self.judge.verdict(prompt, *reply))

    def graded(self, prompt: int, tokens: list[int]) -> Graded:
        text, *ending = self.endings.reply(prompt, tokens[: self.options.max_tokens])
        verdict = self.judge.verdict(prompt, text, *ending)
        if len(tokens) > self.options.max_tokens:
            verdict = self.judge.settled(prompt, text, verdict, self.endings.reply(prompt, tokens))
        return Graded(text, verdict.status)


def need(problem: Problem, grading: Grading, length: int) -> MemoryNeed:
    """Estimate the memory of one prompt's unedited run, and of one row for it."""
    network, row = problem.network, row_need(problem, grading, length)
    inputs = (network.spec.layers + 2) * costs.stream_bytes(network)
    kept = length * (inputs + costs.past_bytes(network)) + problem.edit.n_bytes(length)
    return MemoryNeed(kept + row.held, row.working, together=problem.has_function)


def row_need(problem: Problem, grading: Grading, length: int) -> MemoryNeed:
    network, tokens = problem.network, grading.longest.max_tokens
    row = generation.need(network, length, new_tokens=tokens, edits=problem.background)
    resuming = length * costs.past_bytes(network) + problem.edit.n_bytes(length)
    masks = costs.point_bytes(network, problem.edit.sites, length) * length
    return replace(row, held=row.held + resuming + masks)


def most_rows() -> int:
    """On each device. A step then spends little of its time on reading the weights."""
    return 2 * devices.current().weight_read_tokens


class ChunkReplies:
    """Generates for one chunk of prompts, whose unedited run it keeps."""

    def __init__(self, problem: Problem, grading: Grading, chunk: Chunk, job: Job) -> None:
        self.problem, self.grading, self.chunk, self.job = problem, grading, chunk, job
        self.batch = problem.scorer.batch.take(chunk.rows)
        self.cells = problem.cells.take(chunk.rows)
        self.edit = problem.edit.take(chunk.rows)
        self.background = problem.background.take(chunk.rows)
        self.kept = None if problem.runs_all_columns else self._unedited_run()

    def _unedited_run(self) -> KeptPass:
        network, start = self.problem.network, first_column(self.problem)
        prompts, last = self.batch.cut(self.batch.width), network.spec.layers
        run = Pass.of(network, prompts, self.background, start, last)
        in_layers = dict.fromkeys(range(last), (INPUT, PAST_POINT))
        return KeptPass(run, {-1: (INPUT,), **in_layers, last: (INPUT,)}, max(run.start, start))

    def __call__(
        self, entries: list[Entry], most_cells: int | None
    ) -> Iterator[dict[Entry, list[Graded]]]:
        """Yield the graded samples of some entries at a time."""
        rows, size = self._rows(entries, most_cells)
        pending: dict[Entry, list[Graded]] = defaultdict(list)
        wanted = set(entries)
        for first in range(0, len(rows), size):
            some = rows[first : first + size]
            for (cell, place, _), graded in zip(some, self._generated(some, size), strict=True):
                if (cell, place) in wanted:
                    pending[cell, place].append(graded)
            # An entry's samples may lie in several batches.
            whole = [entry for entry in pending if len(pending[entry]) == self.grading.samples]
            yield {entry: pending.pop(entry) for entry in whole}
            self.chunk.report((first + len(some)) / len(rows))

    def _rows(self, entries: list[Entry], most_cells: int | None) -> tuple[list[Row], int]:
        """List the rows in the order in which to run them, and say how many make a batch."""
        samples, places = range(self.grading.samples), range(len(self.chunk.rows))
        if self.problem.has_function:  # it must see every prompt, under one cell at a time
            cells = sorted({cell for cell, _ in entries})
            return [(c, p, s) for c, s, p in product(cells, samples, places)], len(places)
        by_stage = sorted(entries, key=lambda entry: self._entry_stage(entry[0]))
        rows = [(cell, place, sample) for cell, place in by_stage for sample in samples]
        return rows, self._batch_size(len(rows), most_cells)

    def _batch_size(self, rows: int, most_cells: int | None) -> int:
        """Choose one size for all batches, so that they share compiled code."""
        job, given = self.job, (self.problem, self.grading, self.chunk.length)
        row_bytes = row_need(*given).total
        kept = job.local(len(self.chunk.rows)) * (need(*given).total - row_bytes)
        most = min(max((self.chunk.budget - kept) // row_bytes, 1), most_rows()) * job.data_devices
        most = min(most, (most_cells or rows) * self.chunk.real * self.grading.samples)
        size = math.ceil(rows / math.ceil(rows / most))
        size = job.local(min(count_bucket(size), most) if rows <= most else size)
        self.chunk.n_bytes = kept + size * row_bytes
        return size * job.data_devices

    def _entry_stage(self, cell: int) -> int:
        """Find the first stage that a cell changes. The baseline can start at the last."""
        return self.problem.network.spec.layers if cell == CONTROL else int(self.cells.entry[cell])

    def _generated(self, rows: list[Row], size: int) -> list[Graded]:
        cells, places, samples = np.pad(rows, ((0, size - len(rows)), (0, 0)), "edge").T
        prompts, grading, network = self.chunk.rows[places], self.grading, self.problem.network
        edits = RowEdits(
            self.background.take(places), self.edit.take(places), self.cells, places, cells
        )
        batch = self.batch.take(places)
        reading = None if self.kept is None else self._resumed(self.kept, batch, edits)
        how = grading.longest.decoding(network.spec.vocab, grading.is_finished)
        draws = samples * len(self.problem.scorer.batch) + prompts
        decoder = generation.start(network, batch, edits, reading)
        replies = generation.decode(decoder, prompts[: len(rows)], draws, how)
        return list(map(grading.graded, prompts.tolist(), replies))

    def _resumed(self, kept: KeptPass, batch: Batch, edits: RowEdits) -> Pass:
        """Plan to read the rows' prompts from the first stage and token that a cell changes."""
        places, entry = edits.prompt_of, min(map(self._entry_stage, edits.cell_of))
        layers = {stage: take_rows(past, places) for stage, past in kept.past.layers.items()}
        past = Past(kept.past.columns, layers)
        reading = Pass(kept.network, batch.cut(batch.width), edits, kept.start, past)
        return replace(reading, entry=(entry, take_rows(kept.input(entry, reading.slots), places)))
