"""Measure a metric after some edits by one plain pass, on the host or traceably."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinterp.engine import costs, steady, traced_ids
from jaxinterp.engine.binding import BoundEdits, bind_all
from jaxinterp.engine.forward import Pass
from jaxinterp.engine.jobs import Chunk, Job, MemoryNeed
from jaxinterp.engine.readout import VOCAB_BLOCK, Hidden
from jaxinterp.engine.recording import pass_need, requested
from jaxinterp.engine.scoring import Scorer, bind_metric, metric_of
from jaxinterp.engine.step import SUM
from jaxinterp.interventions.arrays import is_traced
from jaxinterp.interventions.edits import NestedEdits, as_edits
from jaxinterp.interventions.prompts import PromptsLike, as_prompts
from jaxinterp.loading.tokens import Codec
from jaxinterp.metrics import MetricLike, as_metric
from jaxinterp.nn.context import AnyArray
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.resolve.requests import Request


@dataclass(frozen=True)
class Measurement:
    """Prompts, edits and a metric, checked against a model."""

    network: Network
    scorer: Scorer
    edits: BoundEdits

    @classmethod
    def of(
        cls,
        network: Network,
        codec: Codec,
        given: PromptsLike | Int[Array, "prompt position"],
        edits: NestedEdits,
        metric: MetricLike,
        bos: bool | None = None,
    ) -> "Measurement":
        if isinstance(given, jax.core.Tracer) and steady.is_steady():
            prompts, batch = traced_ids.stand_in(given, bos), traced_ids.batch_of(codec, given, bos)
        else:
            prompts = as_prompts(given, bos)
            batch = codec.batch(prompts)
        scorer = bind_metric(network, codec, prompts, batch, as_metric(metric))
        return cls(network, scorer, bind_all(network, codec, scorer.batch, as_edits(edits)))

    @property
    def compares(self) -> bool:
        """Whether it takes a second pass, with no edits."""
        return bool(self.edits.edits) and self.scorer.compares

    def need(self, length: int) -> MemoryNeed:
        logits = 8 * len(self.scorer.columns) * VOCAB_BLOCK
        requests = self._requests(self.scorer)
        each = pass_need(self.network, self.scorer.batch, self.edits, requests, length)
        if sites := self.scorer.summed_sites:
            columns = length + self.scorer.batch.columns - self.scorer.batch.width
            tapped = costs.stage_bytes(self.network, columns, columns, sites | self.edits.sites)
            each = replace(each, held=each.held - each.working + tapped // 2, working=tapped // 2)
        return replace(each, working=max(each.working, logits))

    def hidden(self, rows: np.ndarray, *, edited: bool = True) -> Hidden:
        """Run some prompts, and give the final norm's output where the metric reads it."""
        (hidden,) = self.hidden_by_metric(rows, edited=edited)
        return hidden

    def hidden_by_metric(self, rows: np.ndarray, *, edited: bool = True) -> list[Hidden]:
        """Give `hidden` for each metric from one pass. An activation has its sums in that place."""
        scorer, edits = self.scorer.take(rows), self.edits.take(rows) if edited else None
        spec, site = self.network.spec, outline(self.network.spec).output_site
        first = scorer.columns[scorer.batch.valid[:, scorer.columns].any(0)]
        last = scorer.last_stage(spec.layers)
        run = Pass.of(
            self.network, scorer.batch, edits, first.min(initial=scorer.batch.width - 1), last
        )
        steps = list(
            replace(run, sums=scorer.site_sums).run({last: [site] * (last == spec.layers)})
        )
        sums = {(stage, point): value for stage, point, value in steps if point.startswith(SUM)}
        outputs = [(stage, point, value) for stage, point, value in steps if point == site]

        def read(metric: Scorer) -> Hidden:
            if metric.activation is not None:
                return metric.activation.at_slots(sums, np.maximum(metric.columns - run.start, 0))
            (hidden,) = requested(run, self._requests(metric), outputs).values()
            return hidden[:, None]

        return list(map(read, scorer.by_metric))

    def every_hidden(self, job: Job, share: float = 1.0) -> Hidden:
        """Collect `hidden` for all prompts, since a user's metric must see them together."""
        lengths = self.scorer.batch.lengths
        return _joined(list(job.map(lengths, self.need, lambda c: self.hidden(c.rows), share)))

    def values(self, job: Job) -> Float[Array, " prompt"]:
        """Compute the metric by steps that JAX can all trace."""
        if self.scorer.needs_full_batch:
            return metric_of(self.network, self.scorer, self.every_hidden(job), None)

        def scored(chunk: Chunk) -> Array:
            unedited = self.hidden(chunk.rows, edited=False) if self.compares else None
            part = self.scorer.take(chunk.rows)
            return metric_of(self.network, part, self.hidden(chunk.rows), unedited)

        return _joined(list(job.map(self.scorer.batch.lengths, self.need, scored)))

    def unless_out_of_range(self, values: Float[Array, " prompt"]) -> Float[Array, " prompt"]:
        """Traced token ids cannot be refused, so one that is out of range gives NaN."""
        others = [bound.other.tokens for bound in self.edits.edits if bound.other is not None]
        given = [self.scorer.batch.tokens, self.scorer.readout.targets, *others]
        if not (traced := [ids for ids in given if is_traced(ids)]):
            return values
        return jnp.where(traced_ids.in_range(self.network.spec.vocab, *traced), values, jnp.nan)

    def steadied(self) -> "Measurement":
        """Pad the scored columns to a bucket, where their number follows the width."""
        scorer, count = self.scorer, steady.filler(len(self.scorer.columns))
        follows_width = scorer.name in ("loss", "kl", "activation")
        if not follows_width or scorer.needs_full_batch or scorer.readout.weights is None:
            return self

        def padded(array: AnyArray) -> AnyArray:
            xp = np if isinstance(array, np.ndarray) else jnp
            return xp.pad(array, ((0, 0), (0, count), (0, 0)))

        columns = np.pad(scorer.columns, (0, count), "edge")
        readout = jax.tree.map(padded, scorer.readout)
        return replace(self, scorer=replace(scorer, columns=columns, readout=readout))

    def _requests(self, scorer: Scorer) -> dict[str, Request]:
        spec = self.network.spec
        columns = np.where(scorer.batch.valid[:, scorer.columns], scorer.columns, -1)
        return {outline(spec).output_site: Request([spec.layers], columns)}


def _joined(parts: list[tuple[Chunk, Array]]) -> Array:
    """Each chunk's array [prompt, ...] as one, in the prompts' order."""
    laid = np.concatenate([chunk.rows for chunk, _ in parts])
    _, places = np.unique(laid, return_index=True)
    whole = jnp.concatenate([part for _, part in parts])
    return whole if np.array_equal(laid, np.arange(len(laid))) else whole[places]
