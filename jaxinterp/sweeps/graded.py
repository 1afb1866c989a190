"""Sweep by `ji.metrics.graded`: score each cell by what the model says under its edit."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxinterp.engine.continuations import GenerationOptions, new_tokens, require_values_for_replies
from jaxinterp.engine.jobs import Chunk, Job, open_job
from jaxinterp.engine.readout import Readout
from jaxinterp.engine.scoring import Scorer
from jaxinterp.errors import InputError
from jaxinterp.eval.judging import LOOKAHEAD, Judge
from jaxinterp.interventions.edits import NestedEdits, as_edits
from jaxinterp.interventions.prompts import Prompts, per_prompt, require_same_order
from jaxinterp.metrics import GradedMetric
from jaxinterp.model.api import Model, codec, endings_of
from jaxinterp.nn.network import Network
from jaxinterp.nn.products import wide
from jaxinterp.storage.identity import digest
from jaxinterp.storage.replies import Entry, Graded, Replies
from jaxinterp.storage.store import Progress
from jaxinterp.sweeps import generating
from jaxinterp.sweeps.cells import CellNumbers
from jaxinterp.sweeps.generating import ChunkReplies, Grading
from jaxinterp.sweeps.ledger import Ledger, SweepOptions, cells_to_check, open_ledger
from jaxinterp.sweeps.manifest import manifest
from jaxinterp.sweeps.problem import EditAxis, Problem, Swept, by_edit, joined, make_problems
from jaxinterp.sweeps.tiles import CONTROL

UNGRADED = ("cut_off", "unparseable", "timeout", "not_finite")  # neither correct nor wrong


def bind_graded(model: Model, prompts: Prompts, metric: GradedMetric) -> tuple[Grading, Scorer]:
    """Check the metric against the prompts. The scorer has empty columns for the replies."""
    options = GenerationOptions(metric.max_tokens, metric.temperature, metric.seed, metric.stop)
    options.check_samples(metric.samples)
    endings = endings_of(model, prompts, options)
    batch, (answers,) = endings.batch, metric.answers
    require_same_order(prompts._index, answers, "The answers")
    decoded = partial(codec(model).continuation_text, [])
    texts = [item if isinstance(item, str) else decoded(item) for item in prompts.items]
    expected = per_prompt(answers, len(prompts), "The answer")
    judge = Judge(texts, expected, prompts._templated, metric.pick, metric.tolerance, metric.grader)
    following = options.max_tokens - 1
    codec(model).check_context(int(batch.lengths.argmax()), batch.width, following)
    has_room = batch.width + following + LOOKAHEAD <= model.spec.context
    lookahead = LOOKAHEAD if has_room and not judge.is_chat else 0
    batch = batch.followed_by(np.zeros((len(batch), following + lookahead), np.int32))
    scorer = Scorer("graded", batch, np.arange(batch.width - 1, batch.columns), Readout("graded"))
    return Grading(options, metric.samples, endings, judge, lookahead), scorer


def graded_problems(
    model: Model,
    prompts: Prompts,
    edit: Swept,
    over: Any,
    metric: GradedMetric,
    background: NestedEdits,
    mesh: Mapping[str, int] | None = None,
) -> tuple[Grading, EditAxis, list[Problem]]:
    grading, scorer = bind_graded(model, prompts, metric)
    axis, problems = make_problems(model, prompts, edit, over, scorer, background, None, mesh)
    for problem in problems:
        require_values_for_replies([problem.edit, *problem.background.edits])
    return grading, axis, problems


def sweep_graded(
    grading: Grading, axis: EditAxis, problems: Sequence[Problem], options: SweepOptions
) -> xr.DataArray:
    """Generate what the store lacks, and label the shares of correct replies."""
    problem, (index, count) = joined(axis, problems), options.shard or (0, 1)
    if not options.per_prompt:
        raise InputError("A graded sweep keeps each prompt's replies. Leave out per_prompt=False.")
    if options.store is not None and problem.network.mesh is not None and jax.process_count() > 1:
        raise InputError(
            "A graded sweep cannot keep a store from a mesh that spans hosts. Start a job on each "
            "host, with its own shard=."
        )
    judge = grading.judge
    how = [grading.options.max_tokens, grading.options.stops, grading.options.temperature]
    how += [grading.options.seed, grading.samples, judge.picked, judge.tolerance, judge.grader]

    def described() -> dict[str, Any]:
        content = digest([*how, list(map(str, judge.answers)), judge.is_chat])
        return manifest(problems, "sweep") | {"metric": f"graded {content}"}

    def recompute(network: Network, stored: Progress, empty: Ledger) -> None:
        others = [replace(each, network=network) for each in problems]
        cells = cells_to_check(problem.cells, stored)
        _fill(others, grading, cells, empty, Replies(None), job, options.chunk, 0)

    with (
        open_job(problem.network, "sweep", options.memory, options.progress) as job,
        open_ledger(
            problem.template, described, problem.network, recompute, options.store, options.shard
        ) as ledger,
    ):
        replies = Replies(ledger.folder)
        replies.read()
        todo = np.flatnonzero(problem.cells.live.any(1))[index::count]
        _fill(problems, grading, todo, ledger, replies, job, options.chunk, 1)
        results = ledger.finish({"metric": "graded"})
        replies.read()

    # An entry that its cell cannot change has the baseline's replies.
    cell_of = np.where(problem.cells.live, np.arange(len(problem.cells))[:, None], CONTROL)
    samples = np.empty(cell_of.shape, object)
    for (cell, prompt), source in np.ndenumerate(cell_of):
        is_known = results.done[cell, prompt] and problem.cells.measured[cell, prompt]
        samples[cell, prompt] = replies.by_entry.get((source, prompt), []) if is_known else []
    result = problem.label(results.values, results.baseline)
    unedited = [replies.by_entry[CONTROL, prompt] for prompt in range(cell_of.shape[1])]
    result = with_replies(result, samples.ravel().tolist(), grading)
    result.coords["baseline_replies"] = "prompt", _tuples(unedited, "text")
    return result.assign_attrs(complete=bool(results.done.all()))


def _fill(
    problems: Sequence[Problem],
    grading: Grading,
    todo: CellNumbers,
    ledger: Ledger,
    replies: Replies,
    job: Job,
    most_cells: int | None,
    share: float,
) -> None:
    """Generate the replies that are missing, and enter the shares of `todo` and of idle cells."""

    def work(problem: Problem, cells: CellNumbers, first: int, chunk: Chunk) -> None:
        def key(cell: int, place: int) -> Entry:
            return CONTROL if cell == CONTROL else first + cell, int(chunk.rows[place])

        picks, places = np.nonzero(problem.cells.live[np.ix_(cells, chunk.real_rows)])
        entries = [(CONTROL, place) for place in range(chunk.real)]
        entries += zip(cells[picks].tolist(), places.tolist(), strict=True)
        if missing := [entry for entry in entries if key(*entry) not in replies.by_entry]:
            for some in ChunkReplies(problem, grading, chunk, job)(missing, most_cells):
                replies.write({key(*entry): samples for entry, samples in some.items()})

    for number, cells in enumerate(by_edit(todo, problems)):
        problem, rows = problems[number], ledger.rows
        first = number * len(problem.cells)  # of this problem's cells, among those of all edits
        need, lengths = partial(generating.need, problem, grading), problem.scorer.batch.lengths
        job.run(lengths, need, partial(work, problem, cells, first), share / len(problems))

        live, measured = problem.cells.live, problem.cells.measured
        cells = np.union1d(cells, np.flatnonzero(~live.any(1)))
        baseline = np.array([share_correct(replies.by_entry[CONTROL, row]) for row in rows])
        values = np.where(measured[cells], baseline, np.nan)
        for place, row in np.argwhere(live[cells] & measured[cells]):
            values[place, row] = share_correct(replies.by_entry[first + cells[place], row])
        ledger.write_baseline(rows, baseline, np.zeros(len(rows)))
        ledger.write(first + cells, rows, values)


def share_correct(samples: Sequence[Graded]) -> float:
    return float(np.mean([sample.status == "correct" for sample in samples]))


def with_replies(
    result: xr.DataArray, samples: list[list[Graded]], grading: Grading
) -> xr.DataArray:
    """Give each entry, in C order, its replies and statuses and the counts of ungraded ones."""
    columns = {"replies": _tuples(samples, "text"), "statuses": _tuples(samples, "status")}
    for status in UNGRADED:
        columns[status] = np.array([each.count(status) for each in columns["statuses"]])
    if cut := int(columns["cut_off"].sum()):
        warnings.warn(
            f"{cut:,} of {sum(map(len, samples)):,} replies were cut off at max_tokens="
            f"{grading.options.max_tokens}, and do not count as correct. The coordinate `cut_off` "
            "counts them. Raise max_tokens, or end each reply with a `stop` string.",
            stacklevel=4,
        )
    coords = {name: (result.dims, each.reshape(result.shape)) for name, each in columns.items()}
    return result.assign_coords(coords)


def _tuples(samples: list[list[Graded]], field: str) -> np.ndarray:
    tuples = (tuple(getattr(sample, field) for sample in each) for each in samples)
    return np.fromiter(tuples, object, len(samples))


def measure_graded(
    model: Model, prompts: Prompts, edits: NestedEdits, metric: GradedMetric
) -> xr.DataArray:
    """Give each prompt's share of correct replies under some edits."""
    grading, scorer = bind_graded(model, prompts, metric)
    samples: list[list[Graded]] = [[] for _ in range(len(prompts))]
    for number in range(grading.samples):
        options, given = replace(grading.longest, sample=number), as_edits(edits)
        _, replies = new_tokens(model.network, grading.endings, given, options, grading.is_finished)
        for row, tokens in enumerate(replies):
            samples[row].append(grading.graded(row, tokens))
    shares = np.array(list(map(share_correct, samples)), wide(model.network.dtype))
    result = xr.DataArray(
        shares, scorer.batch.coordinates, ("prompt",), "graded", {"metric": "graded"}
    )
    return with_replies(result, samples, grading)
