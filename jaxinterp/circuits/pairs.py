"""Base and source prompts run side by side, from the first column in which they differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp.circuits import wiring
from jaxinterp.engine import costs
from jaxinterp.engine.buckets import padding_columns
from jaxinterp.engine.forward import INPUT, Pass, Past, run_past
from jaxinterp.engine.jobs import MemoryNeed
from jaxinterp.engine.kept import KeptPass
from jaxinterp.engine.readout import Hidden
from jaxinterp.engine.scoring import Scorer, bind_metric
from jaxinterp.engine.step import Taps
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import Batch, as_prompts
from jaxinterp.metrics import MetricLike, as_metric
from jaxinterp.model.api import Model, codec
from jaxinterp.nn.block import BlockParts
from jaxinterp.nn.context import AnyArray, Context, Heads, Stream, Streams
from jaxinterp.nn.ends import FinalNorm
from jaxinterp.nn.network import Network, Packed
from jaxinterp.nn.outline import outline
from jaxinterp.nn.products import wide
from jaxinterp.nn.sharding import on_mesh
from jaxinterp.nn.spec import Spec
from jaxinterp.resolve import pairing


@dataclass(frozen=True)
class Pairs:
    network: Network
    scorer: Scorer
    source: Batch
    start: int  # the first column that differs or is scored

    @classmethod
    def of(
        cls,
        model: Model,
        prompts: Any,
        source: Any,
        metric: MetricLike,
        bos: bool | None = None,
        mesh: Mapping[str, int] | None = None,
    ) -> "Pairs":
        coder, network = codec(model), on_mesh(model.network, mesh)
        prompts = as_prompts(prompts, bos)
        outline(network.spec).require_parts("An edge circuit", heads=True)
        scorer = bind_metric(network, coder, prompts, coder.batch(prompts), as_metric(metric))
        scorer.require_logits("An edge circuit")
        base = scorer.batch
        other = pairing.paired(base, coder.beside(base, source))
        if (base.lengths != other.lengths).any():
            row = int((base.lengths != other.lengths).argmax())
            raise InputError(
                f"Prompt {row} and its source differ in length, so their positions do not line up:"
                f"\n  prompt: {coder.show(base.ids(row))}\n  source: {coder.show(other.ids(row))}\n"
                "An edge spans all positions, so use prompts of equal length."
            )
        differing = np.flatnonzero((other.tokens != base.tokens[:, : base.width]).any(0))
        return cls(network, scorer, other, int(differing.min(initial=scorer.columns[0])))

    def need(self, length: int) -> MemoryNeed:
        network, spec, batch = self.network, self.network.spec, self.scorer.batch
        keys = length + batch.columns - batch.width
        slots = min(keys, batch.columns - self.start)
        # For each token: every sender's change twice over, copies for the receivers, three runs.
        inputs = max(counts.inputs for counts in wiring.head_counts(spec))
        streams = 2 * wiring.first_senders(spec)[-1] + 4 * inputs + 9 * spec.layers
        held = slots * 4 * spec.width * streams + (keys - slots) * costs.past_bytes(network)
        total = held + 3 * costs.stage_bytes(network, slots, keys)
        # A stage reads all of that, so even on a CPU chunks are best far larger than usual.
        return MemoryNeed(total - total // 8, total // 8)


class LayerRun(NamedTuple):
    """One layer's input, and what its senders give."""

    x: Stream
    z: Heads
    mlp_out: Stream


class UneditedRun(NamedTuple):
    layers: list[LayerRun]
    final: Stream  # the input of the final norm


class PairedRuns:
    """The base and source runs of some prompts."""

    def __init__(self, pairs: Pairs, rows: np.ndarray) -> None:
        self.network, self.scorer = pairs.network, pairs.scorer.take(rows)
        batch, skipped = self.scorer.batch, padding_columns(self.scorer.batch)
        start, past = max(pairs.start, skipped), Past()
        if start > skipped:
            past = run_past(self.network, batch.cut(start), self.network.spec.layers)
        # The same answer tokens follow the base and the source.
        source = np.concatenate([pairs.source.tokens[rows], batch.tokens[:, batch.width :]], 1)
        self.prefix = KeptPass(Pass(self.network, batch, None, start, past), {})
        self.slots = self.prefix.slots([start])
        self.view, self.scored = self.slots.view(batch), np.maximum(self.scorer.columns - start, 0)
        self.base, self.source = (self.run(ids[:, start:], -1) for ids in (batch.tokens, source))

    def context(self, stage: int) -> Context:
        return self.prefix.context(stage, self.slots, self.view, Taps())

    def run(self, x: AnyArray, first: int = 0) -> UneditedRun:
        """Run the stages from `first` on, given that one's input: an embedding, or token ids."""
        taps = Taps(record=("z", "mlp_out"))
        kept = self.prefix.resumed(first, jnp.asarray(x), self.slots, lambda _: taps)
        *blocks, last = (kept.values[stage] for stage in range(self.network.spec.layers + 1))
        layers = [LayerRun(block[INPUT], block["z"], block["mlp_out"]) for block in blocks]
        return UneditedRun(layers, last[INPUT])

    def hidden(self, stream: Stream) -> Hidden:
        """What the metric reads, from the input of the final norm."""
        return scored_hidden(self.network.final, stream, self.scored)


@jax.jit
def scored_hidden(final: Packed[FinalNorm], stream: Stream, scored: np.ndarray) -> Hidden:
    return final.unpack().norm(stream[:, None, scored])


@jax.jit(static_argnums=0)
def embedding_change(spec: Spec, new: Stream, old: Stream) -> Streams:
    """Room for every sender's change, in the graph's order, with the embedding's filled in."""
    changes = jnp.zeros((wiring.first_senders(spec)[-1], *new.shape), wide(new.dtype))
    return changes.at[0].set(new.astype(changes.dtype) - old)


def head_changes(block: BlockParts, new: Heads, old: Heads) -> Streams:
    """How each head's output changes, before any norm that follows their sum."""
    change = new.astype(wide(new.dtype)) - old
    return jnp.moveaxis(block.mixer.head_outputs(change), 2, 0)
