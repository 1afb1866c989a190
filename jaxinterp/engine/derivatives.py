"""Compute `Model.grad`: keep a forward pass, reverse it, and read the gradients as a recording."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.engine import costs, recording
from jaxinterp.engine.forward import INPUT, Pass
from jaxinterp.engine.jobs import MemoryNeed, open_job
from jaxinterp.engine.kept import KeptPass
from jaxinterp.engine.measurement import Measurement
from jaxinterp.engine.readout import VOCAB_BLOCK, Hidden
from jaxinterp.engine.recording import Activations
from jaxinterp.engine.scoring import Scorer, metric_of, refuse_gradient
from jaxinterp.engine.steady import steady_shapes
from jaxinterp.engine.step import Taps
from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray
from jaxinterp.interventions.edits import NestedEdits
from jaxinterp.interventions.prompts import Prompts
from jaxinterp.interventions.selections import Selection
from jaxinterp.loading.tokens import Codec
from jaxinterp.metrics import MetricLike
from jaxinterp.nn.context import Stream
from jaxinterp.nn.dictionary import AFTER_AUTOENCODERS
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.resolve.regions import Region
from jaxinterp.resolve.requests import Request


def site_gradients(
    network: Network,
    codec: Codec,
    prompts: Prompts,
    where: Selection,
    edits: NestedEdits,
    metric: MetricLike,
) -> dict[str, NamedArray]:
    """Compute a metric's gradient at a selection, by site and with a recording's axes."""
    with steady_shapes():
        measurement = Measurement.of(network, codec, prompts, edits, metric).steadied()
        scorer = measurement.scorer
        if not scorer.has_gradient:
            refuse_gradient(scorer.name)
        if scorer.compares and not measurement.compares:
            raise InputError(
                f"{scorer.name} compares with the unedited run, and there is no edit. Give an "
                "edit, or use logit_diff or log_prob."
            )
        region = Region(where, network.spec, scorer.batch.cut(scorer.batch.width)).require_any()
        seeds = None
        if scorer.needs_full_batch:
            # A user's metric sees all prompts, so a first pass collects their last hidden states.
            with open_job(network, "grad") as job:
                seeds = _seeds(network, scorer, measurement.every_hidden(job), None)
        reader = _Gradients(measurement, seeds)
        return recording.record(network, scorer.batch, None, region, average=False, reader=reader)


@dataclass(frozen=True)
class _Gradients:
    """A `recording.Reader` that gives each site's gradient in place of its value."""

    measurement: Measurement
    seeds: Hidden | None  # the gradient at every prompt's last hidden states, if it is known

    def need(self, requests: Mapping[str, Request], length: int) -> MemoryNeed:
        network, scorer = self.measurement.network, self.measurement.scorer
        each = recording.pass_need(network, scorer.batch, self.measurement.edits, requests, length)
        columns = length + scorer.batch.columns - scorer.batch.width
        inputs = columns * (network.spec.layers + 1) * costs.stream_bytes(network)
        # Reversing a stage keeps its forward values beside their gradients.
        working = max(2 * each.working, 12 * len(scorer.columns) * VOCAB_BLOCK)
        return replace(each, held=each.held + inputs, working=working)

    def read(self, rows: np.ndarray, requests: Mapping[str, Request]) -> Activations:
        network, scorer = self.measurement.network, self.measurement.scorer.take(rows)
        edits, last = self.measurement.edits.take(rows), network.spec.layers
        first = min(min(request.stages) for request in requests.values())
        output = outline(network.spec).output_site
        points = dict.fromkeys(range(first, last), (INPUT,)) | {last: (INPUT, output)}
        run = Pass.of(network, scorer.batch, edits, 0, last)
        kept = KeptPass(replace(run, sums=scorer.site_sums), points)
        scored = np.maximum(scorer.columns - kept.start, 0)
        real = scorer.batch.valid[:, scorer.columns]
        if self.seeds is not None:
            seeds = self.seeds[rows]
        elif scorer.activation is not None:  # whose gradient joins at the stages that it reads
            seeds = jnp.zeros_like(_at_scored(kept.values[last][output], scored, real))
        else:
            compares = self.measurement.compares
            unedited = self.measurement.hidden(rows, edited=False) if compares else None
            edited = _at_scored(kept.values[last][output], scored, real)
            seeds = _seeds(network, scorer, edited, unedited)

        def taps_of(stage: int) -> Taps:
            wanted = [site for site, request in requests.items() if stage in request.stages]
            return Taps(note=(*wanted, *(site + AFTER_AUTOENCODERS for site in wanted)))

        seeds = jnp.where(real[:, None, :, None], seeds, 0)
        gradients = (
            (stage, site, slopes.get(site + AFTER_AUTOENCODERS, slope).gradient)
            for stage, slopes in kept.reversed(first, seeds, scored, kept.run.slots, taps_of)
            for site, slope in slopes.items()
            if site in requests
        )
        return recording.requested(kept.run, requests, gradients)


def _seeds(network: Network, scorer: Scorer, edited: Hidden, unedited: Hidden | None) -> Hidden:
    return jax.grad(lambda hidden: metric_of(network, scorer, hidden, unedited).sum())(edited)


@jax.jit
def _at_scored(
    final: Stream, scored: Int[np.ndarray, " scored"], real: Bool[np.ndarray, "prompt scored"]
) -> Hidden:
    return jnp.where(real[..., None], final[:, scored], 0)[:, None]
