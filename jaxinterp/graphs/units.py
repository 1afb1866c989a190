"""List a layer's units, which may become nodes: its transcoder's features, or else its neurons.

A unit is one neuron or feature at one position. Where most are off, as with features and experts,
each position lists only those that are on, so a unit has a *place* in that list beside its index.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinterp.engine.buckets import power_of_two
from jaxinterp.errors import InputError
from jaxinterp.nn.block import Block, BlockParts
from jaxinterp.nn.context import AnyArray
from jaxinterp.nn.dictionary import MLP_NORMALIZED, MLP_UNNORMED, Coder
from jaxinterp.nn.experts import Experts
from jaxinterp.nn.frozen import Matrix, Rows
from jaxinterp.nn.products import product

ByPlace = Float[AnyArray, "position place"]
Index = tuple[Int[np.ndarray, "position place"], ...]


class Writes(NamedTuple):
    """The vectors that a layer's units add to one layer's MLP output."""

    table: Float[Array, "*unit embed"]
    indices: Index | None  # of each unit's vector. None if every position has all rows, in order.

    def read_by(self, gradients: Rows) -> Float[Array, "row position place"]:
        """Multiply each unit's vector by the gradients at its position."""
        if self.indices is None:
            return product("rpe,ue->rpu", gradients, self.table)
        by_position = jax.lax.map(
            lambda one: product("re,ue->ru", one[0], self.table[one[1]]),
            (gradients.swapaxes(0, 1), self.indices),
        )
        return by_position.swapaxes(0, 1)

    def total(self, amounts: Float[Array, "position place"]) -> Float[Array, "position embed"]:
        """Sum each position's vectors, in the given amounts."""
        if self.indices is None:
            return product("pu,ue->pe", amounts, self.table)
        return jax.lax.map(
            lambda one: product("u,ue->e", one[0], self.table[one[1]]), (amounts, self.indices)
        )

    def at(self, positions: Array, places: Array) -> Float[Array, "chosen embed"]:
        if self.indices is None:
            return self.table[places]
        return self.table[tuple(index[positions, places] for index in self.indices)]


class Units(NamedTuple):
    """One layer's units. The arrays by place are on the host."""

    site: str  # where the real model has their values
    values: ByPlace  # 0 at a place that holds no unit
    amounts: ByPlace  # of their vectors: the value, times the router's weight in an expert
    indices: Index  # the neuron or feature at each place, after its expert if it has one
    inputs: tuple[Matrix, ...]  # an encoder, or the matrices before a neuron's activation
    activation: str | None  # of a neuron
    writes: list[Writes]  # to its own layer, and for a cross-layer transcoder to each later one

    @property
    def kind(self) -> str:
        return "neuron" if self.site == "mlp_post" else "feature"


def transcoder_of(block: Block) -> Coder | None:
    """Find the transcoder that stands in for a block's MLP. Autoencoders play no part."""
    coders = [coder for coder in block.coders if coder.coding.transcodes]
    inputs = "resid_mid" if block.mlp_reads_mixer else "resid_pre", MLP_NORMALIZED, "mlp_in"
    for coding in (coder.coding for coder in coders):
        if coding.reads not in inputs or coding.writes not in (MLP_UNNORMED, "mlp_out"):
            raise InputError(
                f"The transcoder {coding.name!r} goes from {coding.reads!r} to {coding.writes!r}. "
                "A graph needs one that stands in for the MLP, such as from 'mlp_in' to "
                "'mlp_out'. Use the model without this one."
            )
    if len(coders) > 1:
        raise InputError(
            f"The transcoders {[coder.coding.name for coder in coders]} stand in for the same MLP. "
            "Attach only one of them for a graph."
        )
    return coders[0] if coders else None


def units_of(block: Block, activations: dict[str, np.ndarray]) -> Units:
    """List a block's units, given its recorded activations [position, ...]."""
    if (coder := transcoder_of(block)) is not None:
        values, index = _those_on(activations[coder.coding.name])
        encoder = Matrix(coder.encoder.get_value(), coder.encoder_bias.get_value())
        writes = [Writes(coder.decoder.get_value(), index)]
        if coder.later_decoder is not None:
            table, offsets = coder.later_decoder.get_value(), range(coder.coding.later_layers)
            writes += [Writes(table, (*index, np.full_like(index[0], i))) for i in offsets]
        return Units(coder.coding.name, values, values, index, (encoder,), None, writes)
    if isinstance(experts := block.mlp, Experts):
        values, index = _those_on(activations["mlp_post"])
        amounts = values * np.take_along_axis(activations["router_weights"], index[0], 1)
        matrices = Matrix(experts.gate.get_value()), Matrix(experts.up.get_value())
        writes = [Writes(experts.down.get_value(), index)]
        return Units("mlp_post", values, amounts, index, matrices, experts.activation, writes)
    mlp, values = BlockParts(block).mlp, activations["mlp_post"]
    inputs = tuple(linear.matrix for linear in (mlp.gate, mlp.up) if linear is not None)
    neurons = np.broadcast_to(np.arange(values.shape[1], dtype=np.int32), values.shape)
    writes = [Writes(mlp.down.matrix.kernel, None)]
    return Units("mlp_post", values, values, (neurons,), inputs, mlp.activation, writes)


def _those_on(values: Float[np.ndarray, "position *unit"]) -> tuple[np.ndarray, Index]:
    """List each position's values that are not 0, with their indices. Zeros fill out the lists."""
    flat = values.reshape(len(values), -1)
    places = power_of_two(max(int(np.count_nonzero(flat, 1).max()), 1))
    order = np.argsort(flat == 0, 1, kind="stable")[:, :places]
    index = np.unravel_index(order, values.shape[1:])
    return np.take_along_axis(flat, order, 1), tuple(each.astype(np.int32) for each in index)
