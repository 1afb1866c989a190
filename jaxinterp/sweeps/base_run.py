"""Run a chunk of prompts once unedited, and keep that run for a sweep's cells to resume from.

"Unedited" means with the background edits alone. `WhatToKeep` says what to keep of that run and how
much memory it takes. `BaseRun` runs it, and fetches the swept edit's values for the chunk.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Int

from jaxinterp.engine import costs
from jaxinterp.engine.forward import INPUT, Pass, Past
from jaxinterp.engine.kept import KeptPass, take_slots
from jaxinterp.engine.readout import Hidden, unedited_logits
from jaxinterp.engine.scoring import Scorer
from jaxinterp.engine.slots import Slots
from jaxinterp.engine.step import SUM, Taps
from jaxinterp.nn.context import FILLER, PAST_POINT
from jaxinterp.nn.ends import UneditedLogits
from jaxinterp.nn.outline import outline
from jaxinterp.sweeps.problem import Problem
from jaxinterp.sweeps.savings import first_column, shared_start

Points = tuple[str, ...]


@dataclass(frozen=True)
class WhatToKeep:
    """What to keep of the unedited run, beside its past and its last hidden states."""

    stages: Collection[int]  # where a cell may enter: their inputs are kept
    known: Sequence[Points] = ()  # and, by layer, their values at these points
    difference_form: bool = False  # whether to keep each matrix's input and product too

    def n_bytes(self, problem: Problem, length: int) -> int:
        """Count the bytes that the unedited runs hold for one prompt of so many tokens."""
        network, batch = problem.network, problem.scorer.batch
        columns = length + batch.columns - batch.width
        reached = min(columns, batch.columns - first_column(problem))
        at_entry, in_each_layer = 0, 0
        for known, matrices in set(self.points(problem).values()):
            at_entry = max(at_entry, costs.point_bytes(network, {*known} - {*matrices}))
            in_each_layer = max(in_each_layer, costs.point_bytes(network, matrices))
        per_column = (len(self.stages) + 1) * (at_entry + costs.stream_bytes(network))
        per_column += (network.spec.layers - max(min(self.stages, default=0), 0)) * in_each_layer
        total = columns * costs.past_bytes(network) + reached * per_column
        total += problem.edit.n_bytes(columns) + problem.background.n_bytes(columns)
        for scorer in problem.scorer.by_metric:
            if self.difference_form and scorer.needs_vocab:
                total += 4 * min(len(scorer.columns), columns) * network.spec.vocab
        return total + _temporaries(problem, length)

    def shares(self, problem: Problem, length: int, working: int) -> tuple[int, int]:
        """Give a `Need`'s held and working bytes, for work whose own temporaries are `working`.

        The unedited run's count as working too, or a chunk of short cells would be huge.
        """
        unedited = _temporaries(problem, length) // 2
        return self.n_bytes(problem, length) - unedited, working + unedited

    def points(self, problem: Problem) -> dict[int, tuple[Points, Points]]:
        """List each layer's `known` points, and those of its matrices if they are kept."""
        by_layer = enumerate(outline(problem.network.spec).difference_form_points)
        known = dict(enumerate(self.known))
        return {
            layer: (known.get(layer, ()), matrices if self.difference_form else ())
            for layer, matrices in by_layer
        }


def _temporaries(problem: Problem, length: int) -> int:
    columns = length + problem.scorer.batch.columns - problem.scorer.batch.width
    return costs.stage_bytes(problem.network, columns, columns, problem.tapped)


class BaseRun(KeptPass):
    """The unedited run of some `rows` of a problem, with the problem's parts narrowed to them."""

    def __init__(
        self, problem: Problem, rows: Int[np.ndarray, " prompt"], keep: WhatToKeep
    ) -> None:
        network, layers, start = problem.network, problem.network.spec.layers, first_column(problem)
        self.rows, self.scorer = rows, problem.scorer.take(rows)
        self.serve(problem, keep)
        self.runs_all_columns = problem.runs_all_columns
        self._output = outline(network.spec).output_site

        batch, background = self.scorer.batch, problem.background.take(rows)
        if self.runs_all_columns:
            run, past = Pass(network, batch, background, 0, Past()), []
        else:
            run, past = Pass.of(network, batch, background, start, layers), [PAST_POINT]
        points: dict[int, Points] = dict.fromkeys(range(-1, layers), (INPUT,))
        points[layers] = INPUT, self._output
        for layer, (known, matrices) in self._points.items():
            points[layer] = tuple(dict.fromkeys((INPUT, *past, *known, *matrices)))
        run = replace(run, coarse=False, sums=self.scorer.site_sums)
        super().__init__(run, points, max(run.start, start), self._is_kept)

        self.scored_offsets = self.offsets(self.scorer)
        self.final = self.values[layers][self._output]
        self.sums = {
            (stage, point): value
            for stage, by_point in self.values.items()
            for point, value in by_point.items()
            if point.startswith(SUM)
        }
        self.readouts = [jax.device_put(each.readout) for each in self.scorer.by_metric]
        self.logits = [self._unedited_logits(each) for each in self.scorer.by_metric]
        shared = shared_start(problem)
        self.edit = problem.edit.take(rows, (shared, self.past) if shared else None)

    def serve(self, problem: Problem, keep: WhatToKeep) -> None:
        """Take the cells that are to resume from this run, and say which of its values they use."""
        self.cells, self.keep = problem.cells.take(self.rows), keep
        self._points = keep.points(problem)

    def offsets(self, scorer: Scorer) -> Int[np.ndarray, " scored"]:
        """Find a metric's columns among the kept ones. Those that were skipped are padding."""
        return np.maximum(scorer.columns - self.start, 0)

    def hidden(self) -> Hidden:
        """The final norm's output where the metric reads it."""
        return take_slots(self.final, self.scored_offsets[None])

    def scored_slots(self, slots: Slots) -> Int[np.ndarray, " scored"]:
        return np.flatnonzero(np.isin(slots.columns, self.scorer.columns) & (slots.run != FILLER))

    def taps(self, stage: int, *, known: bool = False, difference_form: bool = False) -> Taps:
        """Give a resumed stage the unedited values that it is to use.

        With `known` the stage begins at the edited site. With `difference_form` its matrices
        multiply only the change in their input.
        """
        kept = self.values.get(stage, {})
        known_points, matrices = self._points.get(stage, ((), ()))
        return Taps(
            known={point: kept[point] for point in known_points if known and point in kept},
            unedited_values={p: kept[p] for p in matrices if difference_form and p in kept},
        )

    def _unedited_logits(self, scorer: Scorer) -> UneditedLogits | None:
        if not self.keep.difference_form or not scorer.needs_vocab or scorer.needs_full_batch:
            return None
        hidden = take_slots(self.final, self.offsets(scorer)[None])
        return unedited_logits(self.network.unembedding, hidden)

    def _is_kept(self, stage: int, point: str) -> bool:
        if point.startswith(SUM):
            return True
        is_reached = stage >= min(self.keep.stages, default=self.network.spec.layers)
        is_of_matrix = is_reached and stage in self._points and point in self._points[stage][1]
        return is_of_matrix or stage in self.keep.stages or point == self._output
