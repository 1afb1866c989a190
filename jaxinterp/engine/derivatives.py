"""A metric's gradient at the sites of a selection, read as a recording is."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.arrays import NamedArray
from jaxinterp.engine import costs, recording
from jaxinterp.engine.backward import backward, spread
from jaxinterp.engine.forward import INPUT, Pass
from jaxinterp.engine.jobs import Need, open_job
from jaxinterp.engine.measuring import Measurement
from jaxinterp.engine.metric import metric_of, refuse_gradient
from jaxinterp.engine.readout import VOCAB_BLOCK, Hidden
from jaxinterp.engine.recording import Found, Request
from jaxinterp.engine.regions import Region
from jaxinterp.engine.scoring import Scorer
from jaxinterp.engine.steady import steady_shapes
from jaxinterp.engine.step import Taps
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import Prompts
from jaxinterp.interventions.selections import Selection
from jaxinterp.loading.tokens import Codec
from jaxinterp.nn.context import Context, Stream
from jaxinterp.nn.dictionary import after_autoencoders
from jaxinterp.nn.network import Network


def site_gradients(
    network: Network, codec: Codec, prompts: Prompts, where: Selection, edits: Any, metric: Any
) -> dict[str, NamedArray]:
    """By site, with the axes of a recording."""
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
        if scorer.whole:
            # A user's metric sees all prompts, so a first pass collects their last hidden states.
            with open_job(network, "grad") as job:
                seeds = _seeds(network, scorer, measurement.every_hidden(job), None)
        reader = _Gradients(measurement, seeds)
        return recording.record(network, scorer.batch, None, region, average=False, reader=reader)


@dataclass(frozen=True)
class _Gradients:
    """A `recording.Reader`."""

    measurement: Measurement
    seeds: Hidden | None  # the gradient at every prompt's last hidden states, if it is known

    def need(self, requests: Mapping[str, Request], length: int) -> Need:
        network, scorer = self.measurement.network, self.measurement.scorer
        each = recording.pass_need(network, scorer.batch, self.measurement.edits, requests, length)
        columns = length + scorer.batch.columns - scorer.batch.width
        inputs = columns * (network.spec.layers + 1) * costs.point_bytes(network, ["resid_pre"])
        # Reversing a stage keeps its forward values beside their gradients.
        working = max(2 * each.working, 12 * len(scorer.columns) * VOCAB_BLOCK)
        return replace(each, held=each.held + inputs, working=working)

    def read(self, rows: np.ndarray, requests: Mapping[str, Request]) -> Found:
        network, scorer = self.measurement.network, self.measurement.scorer.take(rows)
        edits, last = self.measurement.edits.take(rows), network.spec.layers
        first = min(min(request.stages) for request in requests.values())
        run = Pass.of(network, scorer.batch, edits, 0, last)
        wanted = dict.fromkeys(range(first, last), (INPUT,)) | {last: (INPUT, "final_norm")}
        kept = {(stage, point): value for stage, point, value in run.run(wanted)}
        slots, final = run.slots, kept[last, "final_norm"]
        view = slots.view(scorer.batch)
        scored = np.maximum(scorer.columns - run.start, 0)
        real = scorer.batch.valid[:, scorer.columns]
        if self.seeds is not None:
            seeds = self.seeds[rows]
        else:
            compares = self.measurement.compares
            unedited = self.measurement.hidden(rows, edited=False) if compares else None
            seeds = _seeds(network, scorer, _at_scored(final, scored, real), unedited)

        def context_of(stage: int) -> Context:
            own = [site for site, request in requests.items() if stage in request.stages]
            noted = (*own, *map(after_autoencoders, own))
            return Context(view, Taps(background=edits.ops(stage, slots), note=noted))

        gradient = spread(jnp.where(real[:, None, :, None], seeds, 0), scored, final.shape[1])
        steps = backward(network, first, gradient, lambda stage: kept[stage, INPUT], context_of)
        found = (
            (stage, site, slopes.get(after_autoencoders(site), slope).gradient)
            for stage, slopes in steps
            for site, slope in slopes.items()
            if site in requests
        )
        return recording.requested(run, requests, found)


def _seeds(network: Network, scorer: Scorer, edited: Hidden, unedited: Hidden | None) -> Hidden:
    return jax.grad(lambda hidden: metric_of(network, scorer, hidden, unedited).sum())(edited)


@jax.jit
def _at_scored(
    final: Stream, scored: Int[np.ndarray, " scored"], real: Bool[np.ndarray, "prompt scored"]
) -> Hidden:
    return jnp.where(real[..., None], final[:, scored], 0)[:, None]
