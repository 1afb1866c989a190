"""Generate and grade the replies of a sweep's cells, many in one batch.

1. Read a chunk of prompts once under the background alone, and keep that run.
2. Take a batch of rows, each of which is one sample of one prompt under one cell. Read their
   prompts again only from the first layer and token that some cell changes.
3. Decode all rows together, and grade each reply.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int

from jaxinterp.engine import costs, devices, generation
from jaxinterp.engine.buckets import count_bucket
from jaxinterp.engine.continuations import Endings, GenerationOptions
from jaxinterp.engine.forward import INPUT, Pass, Past, take_rows
from jaxinterp.engine.jobs import Chunk, Job, MemoryNeed
from jaxinterp.engine.kept import KeptPass
from jaxinterp.eval.judging import Judge
from jaxinterp.interventions.prompts import Batch
from jaxinterp.nn.context import PAST_POINT
from jaxinterp.storage.replies import Graded
from jaxinterp.sweeps.cells import CellNumbers
from jaxinterp.sweeps.problem import Problem
from jaxinterp.sweeps.rows import RowEdits
from jaxinterp.sweeps.savings import first_column
from jaxinterp.sweeps.tiles import CONTROL

Entries = Int[np.ndarray, "entry 2"]  # a cell, or CONTROL, and the place of a prompt in its chunk
Rows = Int[np.ndarray, "row 3"]  # an entry and the number of a sample


@dataclass(frozen=True)
class Grading:
    """How replies are generated and graded."""

    options: GenerationOptions
    samples: int
    endings: Endings
    judge: Judge
    lookahead: int  # the tokens past `max_tokens` that may be generated to settle a verdict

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
    network, tokens = problem.network, grading.options.max_tokens + grading.lookahead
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
        self.batch, self.cells = (
            problem.scorer.batch.take(chunk.rows),
            problem.cells.take(chunk.rows),
        )
        self.edit, self.background = (
            problem.edit.take(chunk.rows),
            problem.background.take(chunk.rows),
        )
        self.kept = None if problem.runs_all_columns else self._unedited_run()

    def _unedited_run(self) -> KeptPass:
        network, start = self.problem.network, first_column(self.problem)
        prompts, last = self.batch.cut(self.batch.width), network.spec.layers
        run = Pass.of(network, prompts, self.background, start, last)
        in_layers = dict.fromkeys(range(last), (INPUT, PAST_POINT))
        return KeptPass(run, {-1: (INPUT,), **in_layers, last: (INPUT,)}, max(run.start, start))

    def __call__(
        self, entries: Entries, most_cells: int | None
    ) -> Iterator[tuple[Entries, list[list[Graded]]]]:
        """Yield some entries at a time, with the graded samples of each."""
        if self.problem.has_function:
            yield from self._with_all_prompts(entries)
            return
        samples = self.grading.samples
        entries = entries[np.argsort(self._entry_stages(entries[:, 0]), kind="stable")]
        rows = np.column_stack(
            [entries.repeat(samples, 0), np.tile(np.arange(samples), len(entries))]
        )
        size, pending, finished = self._batch_size(len(rows), most_cells), [], 0
        for first in range(0, len(rows), size):
            pending += self._generated(rows[first : first + size], size)
            count = len(pending) // samples  # an entry's samples may lie in two batches
            whole = [pending[i * samples : (i + 1) * samples] for i in range(count)]
            yield entries[finished : finished + count], whole
            pending, finished = pending[count * samples :], finished + count
            self.chunk.report(finished / len(entries))

    def _with_all_prompts(self, entries: Entries) -> Iterator[tuple[Entries, list[list[Graded]]]]:
        """A user's function must see every prompt, under one cell at a time."""
        places, cells = np.arange(len(self.chunk.rows)), np.unique(entries[:, 0])
        for number, cell in enumerate(cells):
            by_sample = [
                self._generated(np.stack(np.broadcast_arrays(cell, places, sample), 1), len(places))
                for sample in range(self.grading.samples)
            ]
            wanted = entries[entries[:, 0] == cell]
            yield wanted, [[replies[place] for replies in by_sample] for place in wanted[:, 1]]
            self.chunk.report((number + 1) / len(cells))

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

    def _entry_stages(self, cells: CellNumbers) -> Int[np.ndarray, " cell"]:
        """Find the first stage that each cell changes. The baseline can start at the last."""
        return np.where(cells == CONTROL, self.problem.network.spec.layers, self.cells.entry[cells])

    def _generated(self, rows: Rows, size: int) -> list[Graded]:
        cells, places, samples = np.pad(rows, ((0, size - len(rows)), (0, 0)), "edge").T
        prompts, grading = self.chunk.rows[places].tolist(), self.grading
        edits = RowEdits(
            self.background.take(places), self.edit.take(places), self.cells, places, cells
        )
        batch = self.batch.take(places)
        reading = None if self.kept is None else self._resumed(self.kept, batch, edits)
        how = grading.options.decoding(
            self.problem.network, lambda row, tokens: grading.is_finished(prompts[row], tokens)
        )
        how = replace(how, max_tokens=how.max_tokens + grading.lookahead)
        draws = samples * len(self.problem.scorer.batch) + prompts
        decoder = generation.start(self.problem.network, batch, edits, reading)
        replies = generation.decode(decoder, np.arange(len(rows)), draws, how)
        return [grading.graded(prompts[row], tokens) for row, tokens in enumerate(replies)]

    def _resumed(self, kept: KeptPass, batch: Batch, edits: RowEdits) -> Pass:
        """Plan to read the rows' prompts from the first stage and token that a cell changes."""
        places, entry = edits.prompt_of, int(self._entry_stages(edits.cell_of).min())
        layers = {stage: take_rows(past, places) for stage, past in kept.past.layers.items()}
        past = Past(kept.past.columns, layers)
        reading = Pass(kept.network, batch.cut(batch.width), edits, kept.start, past)
        return replace(reading, entry=(entry, take_rows(kept.input(entry, reading.slots), places)))
