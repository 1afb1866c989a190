"""A metric after some edits, from a plain pass: on the host, or as an array that JAX can trace."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinterp.engine import steady, traced_ids
from jaxinterp.engine.binding import BoundEdits, bind_all
from jaxinterp.engine.boxes import is_traced
from jaxinterp.engine.jobs import Chunk, Job, Need
from jaxinterp.engine.metric import metric_of
from jaxinterp.engine.readout import VOCAB_BLOCK, Hidden
from jaxinterp.engine.recording import Request, pass_need, read
from jaxinterp.engine.scoring import Scorer, bind_metric
from jaxinterp.interventions.edits import as_edits
from jaxinterp.interventions.prompts import as_prompts
from jaxinterp.loading.tokens import Codec
from jaxinterp.metrics import as_metric
from jaxinterp.nn.network import Network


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
        given: Any,
        edits: Any,
        metric: Any,
        bos: bool | None = None,
    ) -> "Measurement":
        if is_traced(given) and steady.is_steady():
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

    def need(self, length: int) -> Need:
        logits = 8 * len(self.scorer.columns) * VOCAB_BLOCK
        requests = self._requests(self.scorer)
        each = pass_need(self.network, self.scorer.batch, self.edits, requests, length)
        return Need(each.held, max(each.working, logits), each.together)

    def hidden(self, rows: np.ndarray, *, edited: bool = True) -> Hidden:
        """The final norm's output where the metric reads it."""
        part, edits = self.scorer.take(rows), self.edits.take(rows) if edited else None
        (found,) = read(self.network, part.batch, edits, self._requests(part)).values()
        return found[:, None]

    def every_hidden(self, job: Job, share: float = 1.0) -> Hidden:
        """`hidden` of all prompts, which is what a user's metric must be given."""
        lengths = self.scorer.batch.lengths
        return _joined(list(job.map(lengths, self.need, lambda c: self.hidden(c.rows), share)))

    def values(self, job: Job) -> Float[Array, " prompt"]:
        """The metric, by steps that JAX can all trace."""
        if self.scorer.whole:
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
        """With filler among the scored columns of `loss`, whose number follows the width."""
        scorer, count = self.scorer, steady.filler(len(self.scorer.columns))
        if scorer.name != "loss" or scorer.whole:
            return self

        def padded(array: Any) -> Any:
            return (np if isinstance(array, np.ndarray) else jnp).pad(
                array, ((0, 0), (0, count), (0, 0))
            )

        columns = np.pad(scorer.columns, (0, count), "edge")
        readout = jax.tree.map(padded, scorer.readout)
        return replace(self, scorer=replace(scorer, columns=columns, readout=readout))

    def _requests(self, scorer: Scorer) -> dict[str, Request]:
        columns = np.where(scorer.batch.valid[:, scorer.columns], scorer.columns, -1)
        return {"final_norm": Request([self.network.spec.layers], columns)}


def _joined(parts: list[tuple[Chunk, Array]]) -> Array:
    """Each chunk's array [prompt, ...] as one, in the prompts' order."""
    laid = np.concatenate([chunk.rows for chunk, _ in parts])
    _, places = np.unique(laid, return_index=True)
    whole = jnp.concatenate([part for _, part in parts])
    return whole if np.array_equal(laid, np.arange(len(laid))) else whole[places]
