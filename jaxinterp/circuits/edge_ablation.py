"""Running a model with only some edges: each of the others carries its value on the source.

A receiver reads the source run's stream, plus the changes of the senders that it keeps.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Bool

from jaxinterp.circuits import wiring
from jaxinterp.circuits.edge_circuit import EdgeCircuit
from jaxinterp.circuits.pairs import LayerRun, PairedRuns, Pairs, embedding_change, head_changes
from jaxinterp.engine.jobs import Chunk, open_job
from jaxinterp.engine.scoring import Scorer, numbers_on_host
from jaxinterp.errors import InputError
from jaxinterp.metrics import MetricLike
from jaxinterp.model.api import Model
from jaxinterp.nn.block import Block, BlockParts
from jaxinterp.nn.context import Context, Heads, Stream, Streams
from jaxinterp.nn.network import Packed
from jaxinterp.nn.norm import Norm
from jaxinterp.nn.outline import outline
from jaxinterp.nn.products import einsum, wide
from jaxinterp.nn.sharding import split_work, to_host
from jaxinterp.nn.transformer import forward, output_of
from jaxinterp.sweeps.problem import report_not_finite

Kept = Bool[Array, "receiver sender"]


class _Norms(NamedTuple):
    """Of a model that norms the sum of its heads. Each field is stacked over the layers."""

    totals: Streams  # that sum, on the source
    norm: Norm


def run_circuits(
    model: Model,
    prompts: Any,
    source: Any,
    circuits: Sequence[EdgeCircuit],
    metric: MetricLike,
    progress: bool | None,
) -> xr.DataArray:
    """The metric [k, prompt] of each circuit, with the whole model's as `baseline`."""
    pairs = Pairs.of(model, prompts, source, metric)
    network, scorer = pairs.network, pairs.scorer
    masks = [wiring.as_mask(network.spec, circuit.edges).T for circuit in circuits]

    def hidden_states(chunk: Chunk) -> np.ndarray:
        """[prompt, the whole model and then each circuit, scored, embed]"""
        runs = PairedRuns(pairs, chunk.rows)
        found = [to_host(network.mesh, runs.hidden(runs.base.final))]
        for mask in masks:
            found.append(to_host(network.mesh, runs.hidden(_run(runs, mask))))
            chunk.report((len(found) - 1) / len(masks))
        return np.concatenate(found, 1)

    def measured(scorer: Scorer, hidden: np.ndarray) -> np.ndarray:
        """[prompt, the whole model and then each circuit]"""
        cells = np.split(hidden, hidden.shape[1], axis=1)
        raw = [numbers_on_host(network, scorer, cell, cells[0]) for cell in cells]
        return scorer.finish(np.stack(raw), raw[0]).T

    def scored(chunk: Chunk) -> np.ndarray:
        return measured(scorer.take(chunk.rows), hidden_states(chunk))

    with open_job(network, "faithfulness", progress=progress) as job:
        if scorer.needs_full_batch:
            found = measured(scorer, job.gather(scorer.batch.lengths, pairs.need, hidden_states))
        else:
            found = job.gather(scorer.batch.lengths, pairs.need, scored)
    baseline, values = np.split(found.T.astype(wide(network.dtype)), [1])
    report_not_finite(values, True, scorer.name)
    coords = {**scorer.batch.coordinates, "baseline": ("prompt", baseline[0])}
    return xr.DataArray(values, coords, ("k", "prompt"), scorer.name, {"metric": scorer.name})


def _run(runs: PairedRuns, kept: np.ndarray) -> Stream:
    """The input of the final norm, given the edges [receiver, sender] to keep."""
    network, source, spec = runs.network, runs.source, runs.network.spec
    blocks, norms = [network.block(layer) for layer in range(spec.layers)], None
    counts, firsts = wiring.head_counts(spec), wiring.first_senders(spec)
    if BlockParts(outline(spec).blocks[0]).heads_norm is not None:
        if len({each.z for each in counts}) > 1:
            raise InputError(
                "An EdgeCircuit cannot run where layers norm their heads' sum and differ in their "
                "numbers of heads. Use a Circuit of heads, or path_patch."
            )
        norms = _norms(blocks, [layer.z for layer in source.layers])
    by_layer = np.split(kept, np.cumsum([each.inputs + 1 for each in counts]))
    stages = {
        layer: partial(_layer, block, by_layer[layer], norms, source.layers[layer], firsts[layer])
        for layer, block in enumerate(blocks)
    }
    # What passes from stage to stage is every sender's change from the source run.
    changes = embedding_change(spec, runs.base.layers[0].x, source.layers[0].x)
    changes = output_of(forward(stages, changes, runs.context))
    return _final(source.final, changes, kept[-1:], norms)


@jax.jit
def _norms(packed: list[Packed[Block]], z: list[Heads]) -> _Norms:
    each = []
    for block, own in zip((BlockParts(layer.unpack()) for layer in packed), z, strict=True):
        assert block.heads_norm is not None
        each.append(_Norms(block.heads_sum(own), block.heads_norm))
    return jax.tree.map(lambda *layers: jnp.stack(layers), *each)


def _read(x: Stream, changes: Streams, kept: Kept, norms: _Norms | None) -> Streams:
    """What some receivers read, from the source's stream and their edges."""

    def mix(kept: Kept, changes: Streams) -> Streams:
        return einsum("rs,sbte->rbte", kept.astype(changes.dtype), changes)

    if norms is None:
        return (x + mix(kept, changes)).astype(x.dtype)
    layers = len(norms.totals)
    heads = (len(changes) - 1) // layers - 1

    # Heads are normed together, so each receiver norms its own mixture of a layer's heads.
    def add_heads(layer: Array, reads: Streams) -> Streams:
        take = partial(jax.lax.dynamic_slice_in_dim, slice_size=heads)
        first = 1 + layer * (heads + 1)
        total, norm = jax.tree.map(lambda stacked: stacked[layer], norms)
        total = total.astype(changes.dtype)
        mixed = total + mix(take(kept, first, axis=1), take(changes, first))
        return reads + (norm(mixed) - norm(total))

    not_heads = np.arange(len(changes)) % (heads + 1) == 0
    reads = x + mix(kept & not_heads, changes)
    return jax.lax.fori_loop(0, layers, add_heads, reads).astype(x.dtype)


@jax.jit(donate_argnames="changes")
def _layer(
    packed: Packed[Block],
    kept: Kept,
    norms: _Norms | None,
    source: LayerRun,
    first: int,
    changes: Streams,
    context: Context,
) -> Streams:
    """Fill in the changes of one layer's heads and MLP, which are the senders from `first` on."""
    block, x = BlockParts(packed.unpack()), split_work(packed.mesh, source.x)
    z = block.heads_reading(_read(x, changes, kept[:-1], norms), context)
    heads = head_changes(block, z, source.z)
    changes = jax.lax.dynamic_update_slice_in_dim(changes, heads, first, 0)
    _, mlp_out = block.outputs(x, source.z, lambda read: _read(read, changes, kept[-1:], norms)[0])
    return changes.at[first + len(heads)].set(mlp_out.astype(changes.dtype) - source.mlp_out)


@jax.jit
def _final(x: Stream, changes: Streams, kept: Kept, norms: _Norms | None) -> Stream:
    return _read(x, changes, kept, norms)[0]
