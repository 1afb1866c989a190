"""Work out what units read from the frozen model's stream, what they write, and the errors."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxinterp.graphs.freezing import FrozenModel, Held, Vectors
from jaxinterp.graphs.units import Writes
from jaxinterp.nn.ends import FinalNorm, Unembedding
from jaxinterp.nn.frozen import FrozenNorm, Matrix, slopes_from_origin
from jaxinterp.nn.mlp import activated, gated
from jaxinterp.nn.network import Packed
from jaxinterp.nn.products import capped, product

UNITS_AT_ONCE = 128  # so that any number of units takes the same compiled code
TOKENS_AT_ONCE = 512  # of the unembedding, which is too large to copy whole

Flags = Bool[np.ndarray, "position place"]
Chosen = list[Flags]  # for each layer, whether each of its units is a node
NodeVectors = Float[np.ndarray, "node embed"]


class Targets(NamedTuple):
    """Nodes that read the stream. A node's value is `stream . reader + constant`."""

    layers: Int[np.ndarray, " node"]  # the logits lie above the last layer
    positions: Int[np.ndarray, " node"]
    readers: NodeVectors
    constants: Float[np.ndarray, " node"]

    def take(self, rows: np.ndarray) -> "Targets":
        return Targets(*(field[rows] for field in self))


def logit_targets(model: FrozenModel, tokens: Int[np.ndarray, " logit"]) -> Targets:
    readers = partial(_logit_readers, model.network.final, model.network.unembedding, model.final)
    places = np.full_like(tokens, len(model.layers)), np.full_like(tokens, model.positions - 1)
    return Targets(*places, *_in_blocks(model, readers, tokens))


def unit_targets(model: FrozenModel, layer: int, flags: Flags) -> Targets:
    (block, units, read, _), where = model.layers[layer], np.nonzero(flags)
    readers = partial(_readers, units.activation, block.held, units.inputs, read)
    index = [np.asarray(each[where]) for each in units.indices]
    places = np.full_like(where[0], layer), where[0]
    return Targets(*places, *_in_blocks(model, readers, where[0], *index))


def written(model: FrozenModel, layer: int, chosen: Chosen) -> dict[int, NodeVectors]:
    """Give what a layer's chosen units add to the stream, by the layer in which they add it."""
    units, where = model.layers[layer].units, np.nonzero(chosen[layer])
    by_layer = {}
    for later, writes in enumerate(units.writes, layer):
        vectors = partial(_written, model.layers[later].block.held.after_units, writes)
        by_layer[later] = _in_blocks(model, vectors, *where, np.asarray(units.amounts[where]))
    return by_layer


def errors(model: FrozenModel, chosen: Chosen) -> list[Vectors]:
    """Give the part of each layer's MLP output that the chosen units do not write."""
    left = [frozen.to_explain for frozen in model.layers]
    for layer, frozen in enumerate(model.layers):
        amounts = np.where(chosen[layer], frozen.units.amounts, 0)
        for later, writes in enumerate(frozen.units.writes, layer):
            norm = model.layers[later].block.held.after_units
            left[later] = _less_written(left[later], norm, writes, amounts)
    return left


def _in_blocks(model: FrozenModel, function: Callable[..., Any], *by_unit: np.ndarray) -> Any:
    """Call a jitted function on `UNITS_AT_ONCE` units at a time, and join its results."""
    count = len(by_unit[0])
    padded = [np.pad(each, (0, UNITS_AT_ONCE)) for each in by_unit]
    parts = [
        function(*(each[first : first + UNITS_AT_ONCE] for each in padded))
        for first in range(0, max(count, 1), UNITS_AT_ONCE)
    ]
    return jax.tree.map(lambda *x: np.concatenate(list(map(model.to_host, x)))[:count], *parts)


@jax.jit(static_argnums=0)
def _readers(
    activation: str | None,
    held: Held,
    matrices: tuple[Matrix, ...],
    stream: Vectors,
    positions: Array,
    *index: Array,
) -> tuple[Float[Array, "node embed"], Float[Array, " node"]]:
    """A feature's value is its pre-activation. A neuron's follows the relevance rules."""
    *expert, unit = index
    norms = held.before_units.at(positions), held.before_encoder.at(positions)
    x = norms[1](norms[0](stream[positions], 1), 1)
    rows = [m.kernel[expert[0], :, unit] if expert else m.kernel[:, unit].T for m in matrices]
    biases = [0 if m.bias is None else m.bias[unit] for m in matrices]
    products = [(x * row).sum(-1) + bias for row, bias in zip(rows, biases, strict=True)]

    def total(products: list[Array]) -> Array:
        if activation is None:
            return products[0].sum()
        neurons: Callable[..., Array] = gated if len(products) == 2 else activated
        return neurons(activation, *products, by_relevance=True).sum()

    readers, constants = jnp.zeros_like(x), jnp.zeros_like(products[0])
    for slope, row, bias in zip(jax.grad(total)(products), rows, biases, strict=True):
        readers, constants = readers + slope[:, None] * row, constants + slope * bias
    for norm in reversed(norms):
        readers, shifts = norm.read_back(readers)
        constants += shifts
    return readers, constants


@jax.jit
def _logit_readers(
    final: Packed[FinalNorm], packed: Packed[Unembedding], stream: Vectors, tokens: Array
) -> tuple[Float[Array, "node embed"], Float[Array, " node"]]:
    """A logit's value is centred over the vocabulary."""
    norm, unembedding = final.unpack().norm.frozen(stream[-1:]), packed.unpack()
    # A cap on the logits is frozen as an activation is: as the line from the origin.
    uncapped, cap = unembedding.without_cap(), partial(capped, cap=unembedding.cap)
    slopes = slopes_from_origin(cap, uncapped(norm(stream[-1:], 1))[0])
    rows, vocab = partial(uncapped.rows, less=unembedding.typical_row()), len(slopes)

    # The mean is summed by itself, since its small terms would be lost beside a token's row.
    weights = jnp.pad(slopes / vocab, (0, -vocab % TOKENS_AT_ONCE)).reshape(-1, TOKENS_AT_ONCE)
    blocks = jnp.arange(weights.size).reshape(weights.shape) % vocab
    parts = jax.lax.map(lambda x: product("v,ve->e", x[0], rows(x[1]).vectors), (weights, blocks))
    readers, shifts = norm.read_back(slopes[tokens, None] * rows(tokens).vectors - parts.sum(0))
    biases = slopes * rows(None).bias
    return readers, shifts + biases[tokens] - biases.mean()


@jax.jit
def _written(
    norm: FrozenNorm, writes: Writes, positions: Array, places: Array, amounts: Array
) -> Float[Array, "node embed"]:
    return norm.at(positions)(amounts[:, None] * writes.at(positions, places))


@jax.jit
def _less_written(output: Vectors, norm: FrozenNorm, writes: Writes, amounts: Array) -> Vectors:
    return output - norm(writes.total(amounts))
