"""A metric under one set of edits: a plain pass, with no sweep."""

from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int

from jaxinterp.engine.jobs import Chunk, open_job
from jaxinterp.engine.measuring import Measurement
from jaxinterp.engine.readout import AnyHidden, Hidden, read_out
from jaxinterp.engine.scoring import Scorer
from jaxinterp.engine.steady import steady_shapes
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.model import Edits, Model, codec
from jaxinterp.nn.network import Network
from jaxinterp.nn.products import wide
from jaxinterp.nn.sharding import replicate, to_host
from jaxinterp.sweeps.problem import report_not_finite


def measure(
    model: Model, prompts: PromptsLike, *edits: Edits, metric: Any, bos: bool | None = None
) -> xr.DataArray:
    """The metric for each prompt, after the edits in order. `kl` compares with no edit at all."""
    coder, network = codec(model), model.network
    measurement = Measurement.of(network, coder, prompts, edits, metric, bos)
    scorer, need = measurement.scorer, measurement.need

    def hidden(chunk: Chunk, edited: bool = True) -> Hidden:
        found = measurement.hidden(chunk.rows, edited=edited)
        _refuse_traced(found)
        return found

    def scored(chunk: Chunk) -> np.ndarray:
        edited = hidden(chunk)
        unedited = hidden(chunk, edited=False) if measurement.compares else edited
        return _on_host(network, scorer.take(chunk.rows), edited, unedited)

    with open_job(network, "measure") as job:
        if scorer.whole:
            lengths = scorer.batch.lengths
            every = job.gather(lengths, need, lambda chunk: to_host(network.mesh, hidden(chunk)))
            values = _on_host(network, scorer, every, every)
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
    metric: Any,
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


def _on_host(
    network: Network, scorer: Scorer, edited: AnyHidden, unedited: AnyHidden
) -> np.ndarray:
    """The metric, finished in float64."""

    def numbers(hidden: AnyHidden) -> np.ndarray:
        return np.asarray(read_out(network.unembedding, scorer.readout, hidden, unedited))[:, 0]

    raw = numbers(edited)
    return scorer.finish(raw, raw if edited is unedited else numbers(unedited))
