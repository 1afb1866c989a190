"""`ji.measure` and `ji.score`: a metric under one set of edits, from one plain pass."""

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int

from jaxinterp.engine.jobs import Chunk, open_job
from jaxinterp.engine.measurement import Measurement
from jaxinterp.engine.readout import Hidden
from jaxinterp.engine.scoring import metric_on_host
from jaxinterp.engine.steady import steady_shapes
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import PromptsLike, as_prompts
from jaxinterp.metrics import GradedMetric, MetricLike
from jaxinterp.model.api import Edits, Model, codec
from jaxinterp.nn.products import wide
from jaxinterp.nn.sharding import replicate, to_host
from jaxinterp.sweeps.graded import measure_graded
from jaxinterp.sweeps.problem import report_not_finite


def measure(
    model: Model, prompts: PromptsLike, *edits: Edits, metric: MetricLike, bos: bool | None = None
) -> xr.DataArray:
    """The metric for each prompt, after the edits in order. `kl` compares with no edit at all."""
    if isinstance(metric, GradedMetric):
        return measure_graded(model, as_prompts(prompts, bos), edits, metric)
    coder, network = codec(model), model.network
    measurement = Measurement.of(network, coder, prompts, edits, metric, bos)
    scorer, need = measurement.scorer, measurement.need

    def hidden(chunk: Chunk, edited: bool = True) -> Hidden:
        states = measurement.hidden(chunk.rows, edited=edited)
        _refuse_traced(states)
        return states

    def scored(chunk: Chunk) -> np.ndarray:
        unedited = hidden(chunk, edited=False) if measurement.compares else None
        return metric_on_host(network, scorer.take(chunk.rows), hidden(chunk), unedited)

    with open_job(network, "measure") as job:
        if scorer.needs_full_batch:
            lengths = scorer.batch.lengths
            every = job.gather(lengths, need, lambda chunk: to_host(network.mesh, hidden(chunk)))
            values = metric_on_host(network, scorer, every, None)
        else:
            values = job.gather(scorer.batch.lengths, need, scored)
    values = values.astype(wide(network.dtype))
    report_not_finite(values, True, scorer.name)
    coords = scorer.batch.coordinates
    return xr.DataArray(values, coords, ("prompt",), scorer.name, {"metric": scorer.name})


def score(
    model: Model,
    prompts: PromptsLike | Int[Array, "prompt position"],
    *edits: Edits,
    metric: MetricLike,
    bos: bool | None = None,
) -> Float[Array, " prompt"]:
    """`measure` as a JAX array, for use as a loss under `jax.grad`, `jax.jit` and `jax.vmap`.

    An edit's values may be traced. So may token ids [prompt, position], as the prompts or as a
    patch's source, and answers of one token each. An id that is out of range then gives NaN.

    Make the model an argument of a jitted function. JAX copies one that is closed over into the
    compiled program.
    """
    coder, network = codec(model), model.network
    with steady_shapes(), open_job(network, "score", progress=False) as job:
        measurement = Measurement.of(network, coder, prompts, edits, metric, bos).steadied()
        values = measurement.unless_out_of_range(measurement.values(job))
    return replicate(network.mesh, values)


def _refuse_traced(hidden: jax.Array) -> None:
    if isinstance(hidden, jax.core.Tracer):
        raise InputError(
            "ji.measure gives xarray, so it cannot run under jax.grad, jit or vmap. Use ji.score, "
            "or the logits of Model.run, which can."
        )
