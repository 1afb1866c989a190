"""Choose the units with the most influence on the logits, by backward passes in the frozen model.

A backward pass from one node gives its edges from every unit, and the node hands its influence to
those in proportion to the size of the edges. The logits do so first. Then each layer's strongest
units do, from the top layer down, so each has all its influence by its turn. No edge is kept, so
memory does not grow with the number of nodes.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxinterp.engine.jobs import Chunk, Job
from jaxinterp.graphs import vectors
from jaxinterp.graphs.batches import batch_need, gradients_of
from jaxinterp.graphs.freezing import FrozenModel, Vectors
from jaxinterp.graphs.influence import PerNode, shares
from jaxinterp.graphs.units import ByPlace, Writes
from jaxinterp.graphs.vectors import Chosen, Targets
from jaxinterp.nn.frozen import FrozenNorm, Rows
from jaxinterp.nn.products import einsum

# Backward passes start from this share of as many units as are chosen, but from at least so many.
FOLLOWED_SHARE, FEWEST_FOLLOWED = 0.25, 128

Edges = Float[Array, "row position place"]


def choose_units(
    model: FrozenModel, logits: Targets, probabilities: PerNode, count: int, job: Job, share: float
) -> Chosen:
    """Choose at most `count` units. `share` is this step's part of the progress bar."""
    every = [np.asarray(layer.units.values != 0) for layer in model.layers]
    if sum(each.sum() for each in every) <= count:
        return every
    errors = vectors.errors(model, every)  # what no unit writes, such as a reconstruction error
    influence = [np.zeros_like(layer.units.values) for layer in model.layers]

    def hand_down(targets: Targets, amounts: PerNode, chunk: Chunk) -> None:
        edges, totals = _edges(model, errors, targets.take(chunk.rows))
        handed = shares(amounts[chunk.rows], totals).astype(totals.dtype)
        handed[chunk.real :] = 0
        # Nothing is added until all is computed, since a chunk that runs out of memory runs again.
        gains = [model.to_host(_weighted(handed, edges.pop(n))) for n in range(len(edges))]
        for layer, gain in enumerate(gains):
            influence[layer] += gain

    # The first layer's units read no other unit, so they have nothing to hand down.
    top = len(model.layers)
    followed = max(count * FOLLOWED_SHARE, FEWEST_FOLLOWED)
    per_layer = min(math.ceil(followed / max(top - 1, 1)), count)
    kept = sum(each[0].size + 2 * model.network.spec.width for each in influence)
    need = batch_need(model, job, model.positions, kept, per_layer)
    targets, amounts = logits, probabilities
    for layer in range(top, 0, -1):
        if layer < top:
            (flags,) = _strongest([influence[layer]], per_layer)
            targets, amounts = vectors.unit_targets(model, layer, flags), influence[layer][flags]
        part = share * layer / sum(range(top + 1))
        job.run(np.ones(len(amounts), int), need, partial(hand_down, targets, amounts), part)
    return _strongest(influence, count)


def _strongest(influence: list[np.ndarray], count: int) -> Chosen:
    """Flag the `count` units with the most influence, but none that has none."""
    # Each layer's best come first, so that no copy is as large as all the layers.
    by_layer = {n: pd.Series(each.ravel()).nlargest(count) for n, each in enumerate(influence)}
    best, chosen = pd.concat(by_layer).nlargest(count), [np.zeros(x.shape, bool) for x in influence]
    for layer, unit in best.index[best > 0]:
        chosen[layer].flat[unit] = True
    return chosen


def _edges(
    model: FrozenModel, errors: list[Vectors], batch: Targets
) -> tuple[dict[int, Edges], Float[np.ndarray, " row"]]:
    """Go back from some nodes of one layer, and give the absolute values of their edges.

    Returns:
        The edges from each lower layer's units, and each node's total, in which tokens and errors
        count too.
    """
    edges, totals, above = {}, [], list[Rows]()
    for layer, gradient in gradients_of(model, batch):
        totals.append(_total_edges(gradient, errors[layer] if layer >= 0 else model.embedded))
        if layer >= 0:
            (block, units, _, _), crossing = model.layers[layer], None
            for writes, later in zip(units.writes[1:], reversed(above), strict=False):
                crossing = _crossing(writes, later, crossing)
            edges[layer], total = _unit_edges(
                block.held.after_units, units.writes[0], units.amounts, gradient, crossing
            )
            totals.append(total)
            above.append(gradient)
    return edges, np.sum(list(map(model.to_host, totals)), 0)


@jax.jit
def _crossing(writes: Writes, gradient: Rows, so_far: Edges | None) -> Edges:
    """Add the slopes along what a cross-layer transcoder writes to one later layer."""
    return writes.read_by(gradient) + (0 if so_far is None else so_far)


@jax.jit
def _unit_edges(
    norm: FrozenNorm, writes: Writes, amounts: ByPlace, gradient: Rows, crossing: Edges | None
) -> tuple[Edges, Float[Array, " row"]]:
    slopes = writes.read_by(norm.read_back(gradient)[0]) + (0 if crossing is None else crossing)
    edges = jnp.abs(slopes * amounts)
    return edges, edges.sum((1, 2))


@jax.jit
def _total_edges(gradient: Rows, sources: Vectors) -> Float[Array, " row"]:
    return jnp.abs((gradient * sources).sum(-1)).sum(-1)


@jax.jit
def _weighted(weights: Float[np.ndarray, " row"], edges: Edges) -> Float[Array, "position place"]:
    return einsum("r,rpu->pu", weights, edges)
