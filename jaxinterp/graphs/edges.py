"""List a graph's nodes, and compute its edges by passes through the frozen model.

Each source's vector is sent through the later layers by itself, and every later node reads what
arrives. A source reaches no earlier position, so most passes compute only the last few tokens. One
more pass has the model's biases and no source, and gives each node's bias.

A long prompt has many errors, and a pass from each is slow. So if it takes less work, the edges
come from one backward pass for each target instead.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxinterp.engine.buckets import power_of_two
from jaxinterp.engine.jobs import Chunk, Job
from jaxinterp.graphs import vectors
from jaxinterp.graphs.batches import batch_need, gradients_of, placed
from jaxinterp.graphs.freezing import FrozenBlock, FrozenModel
from jaxinterp.graphs.vectors import UNITS_AT_ONCE, Chosen, NodeVectors, Targets
from jaxinterp.nn.frozen import Rows
from jaxinterp.nn.products import einsum

NO_INDEX = -1  # of an error, and in place of the expert of a node that is in none


class Sources(NamedTuple):
    """A graph's nodes, but for the logits, with what they add to the stream."""

    nodes: pd.DataFrame  # the tokens, and then each layer's units and errors
    # By layer: the number of the first node that writes there, and the vectors from that node on.
    written: dict[int, tuple[int, NodeVectors]]

    def vectors(self, layer: int, numbers: Int[np.ndarray, " row"]) -> NodeVectors:
        """Give what some nodes add to the stream in a layer, which is 0 for most."""
        first, table = self.written[layer]
        is_inside = (numbers >= first) & (numbers < first + len(table))
        return np.where(is_inside[:, None], table[(numbers - first).clip(0, len(table) - 1)], 0)


def list_sources(model: FrozenModel, ids: list[int], chosen: Chosen) -> Sources:
    """A token or an error has the length of its vector as its value."""
    everywhere, embedded = np.arange(len(ids)), model.to_host(model.embedded)
    frames = [node_rows("token", -1, everywhere, np.linalg.norm(embedded, axis=1), np.array(ids))]
    parts: dict[int, list[NodeVectors]] = {-1: [embedded]}
    ends = {-1: len(ids)}  # the number of nodes up to each layer's last
    for layer, error in enumerate(map(model.to_host, vectors.errors(model, chosen))):
        units, where = model.layers[layer].units, np.nonzero(chosen[layer])
        index = (each[where] for each in reversed(units.indices))
        frames.append(node_rows(units.kind, layer, where[0], units.values[where], *index))
        frames.append(node_rows("error", layer, everywhere, np.linalg.norm(error, axis=1)))
        ends[layer] = ends[layer - 1] + len(where[0]) + len(ids)
        by_layer = vectors.written(model, layer, chosen)
        for later in {*by_layer, *(each for each in parts if each > layer)}:
            of_units = by_layer.get(later, np.zeros_like(by_layer[layer]))
            parts.setdefault(later, []).extend([of_units, error * (later == layer)])
    tables = {layer: np.concatenate(each) for layer, each in parts.items()}
    written = {layer: (ends[layer] - len(table), table) for layer, table in tables.items()}
    return Sources(pd.concat(frames, ignore_index=True), written)


def node_rows(
    kind: str,
    layer: int,
    positions: np.ndarray,
    values: np.ndarray | Array,
    index: np.ndarray | Array | int = NO_INDEX,
    expert: np.ndarray | Array | int = NO_INDEX,
) -> pd.DataFrame:
    columns = {"kind": kind, "layer": layer, "position": positions, "index": index}
    frame = pd.DataFrame(columns | {"expert": expert, "value": values})
    return frame.astype({"position": int, "index": int, "expert": int, "value": float})


def compute_edges(
    model: FrozenModel, sources: Sources, by_layer: list[Targets], job: Job, share: float
) -> tuple[Float[np.ndarray, "target source"], Float[np.ndarray, " target"]]:
    """Give the edges and the biases of the targets of each layer, and then of the logits."""
    targets = Targets(*map(np.concatenate, zip(*by_layer, strict=True)))
    # The biases go last, as a source that lies before the first layer and token.
    layers, positions = np.append(sources.nodes.layer, -1), np.append(sources.nodes.position, 0)
    reached = (model.positions - positions).tolist()
    spans = np.minimum(list(map(power_of_two, reached)), model.positions)
    edges = np.zeros((len(targets.layers), len(layers)), model.embedded.dtype)
    readers = [
        list(_blocks(np.flatnonzero(targets.layers == layer), each.positions, each.readers))
        for layer, each in enumerate(by_layer)
    ]

    def forward(group: np.ndarray, chunk: Chunk) -> None:
        numbers = group[chunk.rows]
        start = model.positions - int(spans[numbers[0]])
        results = [
            (block.numbers, _read(stream, block.vectors, block.positions - start))
            for layer, stream in _streams(model, sources, numbers, positions[numbers], start)
            for block in readers[layer]
            if block.positions.max() >= start
        ]
        for rows, values in results:
            edges[rows[:, None], numbers] = model.to_host(values)[: len(rows)]

    def backward(chunk: Chunk) -> None:
        found = np.zeros((len(layers), len(chunk.rows)), edges.dtype)
        for layer, gradient in gradients_of(model, targets.take(chunk.rows)):
            first, table = sources.written[layer]
            numbers = first + np.arange(len(table))
            for block in _blocks(numbers, positions[numbers], table):
                values = model.to_host(_read(gradient, block.vectors, block.positions))
                found[block.numbers] += values[: len(block.numbers)]
        edges[chunk.rows] = found.T

    costs, sent = spans * (len(by_layer) - layers), np.argsort(layers, kind="stable")
    if model.positions * (targets.layers + 2).sum() < costs.sum():
        need = batch_need(model, job, model.positions, nodes=len(edges))
        job.run(np.ones(len(edges), int), need, backward, share)
        sent, share = np.array([len(sources.nodes)]), 0  # only the biases are left

    # A batch holds sources that reach about as many tokens, and that lie in nearby layers.
    for span in np.unique(spans[sent]):
        group = sent[spans[sent] == span]
        part = share * costs[group].sum() / costs.sum()
        job.run(spans[group], batch_need(model, job, int(span)), partial(forward, group), part)
    return edges[:, :-1], edges[:, -1] + targets.constants


class _Block(NamedTuple):
    """Some nodes with a vector each. Positions and vectors are filled out to `UNITS_AT_ONCE`."""

    numbers: Int[np.ndarray, " node"]
    positions: Int[np.ndarray, " place"]
    vectors: Float[Array, "place embed"]


def _blocks(numbers: np.ndarray, positions: np.ndarray, table: NodeVectors) -> Iterator[_Block]:
    for start in range(0, len(numbers), UNITS_AT_ONCE):
        some = np.arange(start, min(start + UNITS_AT_ONCE, len(numbers)))
        padded = np.resize(some, UNITS_AT_ONCE)
        yield _Block(numbers[some], positions[padded], jnp.asarray(table[padded]))


def _streams(
    model: FrozenModel, sources: Sources, numbers: np.ndarray, positions: np.ndarray, start: int
) -> Iterator[tuple[int, Rows]]:
    """Yield each later layer with the stream that its units read, and then the final stream.

    Each source has a stream of its own, from the position `start` on. The first source lies lowest.
    """
    mesh, positions = model.network.mesh, positions - start
    first = int(sources.nodes.layer.get(numbers[0], -1))
    biased = (numbers == len(sources.nodes)).astype(model.embedded.dtype)[:, None, None]
    x = placed(mesh, sources.vectors(first, numbers), positions, model.positions - start)
    for layer in range(first + 1, len(model.layers)):
        added = sources.vectors(layer, numbers)
        read, x = _forward(mesh, model.layers[layer].block, x, biased, added, positions)
        yield layer, read
    yield len(model.layers), x


@jax.jit(static_argnums=0)
def _forward(
    mesh: Mesh | None, block: FrozenBlock, x: Rows, biased: Array, added: Array, positions: Array
) -> tuple[Rows, Rows]:
    read, x = block(x, biased)
    return read, x + placed(mesh, added, positions, x.shape[1])


@jax.jit
def _read(
    stream: Rows, readers: Float[Array, "place embed"], positions: Int[Array, " place"]
) -> Float[Array, "place row"]:
    """A target before the stream's first position reads 0."""
    products = einsum("rpe,ne->rpn", stream, readers)
    is_there = jnp.arange(stream.shape[1])[:, None] == positions
    return jnp.where(is_there, products, 0).sum(1).T
