"""Run a wrapped module, which cannot be resumed at a layer and is never given padding.

The module runs once for each length of prompt and each teacher-forced answer. At a site, its value
is laid out as in the padded batch, so that the ordinary taps can edit and record it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinterp.engine.step import Slope, Taps, recorded, with_probes
from jaxinterp.interventions.prompts import Batch
from jaxinterp.nn.context import Context, Stream
from jaxinterp.nn.network import Network
from jaxinterp.nn.site import Site
from jaxinterp.nn.wrapped import OUTPUT

Recorded = dict[tuple[int, str], Float[Array, "prompt column *features"]]  # by stage and site


def run(network: Network, batch: Batch, taps: dict[int, Taps]) -> Recorded:
    """Run every prompt under each stage's taps, and give what they record. JAX can trace it."""
    results: Recorded = {}
    for length in np.unique(batch.lengths):
        rows = np.flatnonzero(batch.lengths == length)
        for branch in np.unique(batch.branch[batch.width :]).tolist() or [0]:
            columns = np.flatnonzero(batch.valid[rows[0]] & np.isin(batch.branch, (0, branch)))
            results = _run_alike(network, batch.tokens, rows, columns, taps, results)
    return results


def forward(
    network: Network, batch: Batch, context_of: Callable[[int], Context]
) -> Iterator[tuple[int, Array, Context]]:
    """Stand in for `transformer.forward`. Every stage's input and output are the token ids."""
    contexts = {stage: context_of(stage) for stage in range(-1, network.spec.layers + 1)}
    for (stage, site), value in run(network, batch, _taps(contexts)).items():
        recorded(contexts[stage])[site] = value
    return ((stage, jnp.asarray(batch.tokens), context) for stage, context in contexts.items())


def backward(
    network: Network, batch: Batch, gradient: Stream, context_of: Callable[[int], Context]
) -> Iterator[tuple[int, dict[str, Slope]]]:
    """Stand in for `backward.backward`, from the gradient at the logits."""
    last = network.spec.layers
    taps = _taps({stage: context_of(stage) for stage in range(-1, last + 1)})
    taps[last] = replace(taps[last], record=(OUTPUT,))

    def probed(zeros: Recorded) -> tuple[Array, Recorded]:
        by_stage = {s: {site: z for (at, site), z in zeros.items() if at == s} for s in taps}
        values = run(network, batch, {s: with_probes(taps[s], by_stage[s]) for s in taps})
        return values.pop((last, OUTPUT)), values

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(probed, {})[1])
    _, pull, values = jax.vjp(probed, zeros, has_aux=True)
    (gradients,) = pull(gradient)
    for (stage, site), value in values.items():
        yield stage, {site: Slope(value, gradients[stage, site])}


def _taps(contexts: dict[int, Context]) -> dict[int, Taps]:
    return {stage: each.tap for stage, each in contexts.items() if isinstance(each.tap, Taps)}


@jax.jit
def _run_alike(
    network: Network,
    tokens: Int[Array, "prompt column"],
    rows: Int[Array, " row"],
    columns: Int[Array, " token"],
    taps: dict[int, Taps],
    results: Recorded,
) -> Recorded:
    """Run some prompts of one length, and add what is recorded of them to the `results`."""
    results = dict(results)

    def tapped(stage: int, name: str, has_keys: bool, value: Array) -> Array:
        stage_taps = replace(taps[stage], recorded={})
        if not stage_taps.wants(name):
            return value
        features = [jnp.arange(size) for size in value.shape[2:]]
        index = (
            jnp.ix_(rows, columns, *features[:-1], columns) if has_keys else jnp.ix_(rows, columns)
        )
        shape = (
            *tokens.shape,
            *value.shape[2 : -1 if has_keys else None],
            *tokens.shape[1:] * has_keys,
        )
        edited = stage_taps(name, jnp.zeros(shape, value.dtype).at[index].set(value))
        if name in stage_taps.recorded:
            earlier = results.get((stage, name), jnp.zeros(shape, value.dtype))
            results[stage, name] = earlier.at[index].set(stage_taps.recorded[name][index])
        return edited[index]

    def visit(site: Site, value: Array) -> Array:
        stage = -1 if site.layer is None else site.layer
        return tapped(stage, site.name, "key_position" in site.axes, value)

    logits = network.spec.wrapped.logits(network.outer, tokens[jnp.ix_(rows, columns)], visit)
    tapped(network.spec.layers, OUTPUT, False, logits)
    return results
