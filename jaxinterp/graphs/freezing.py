"""Run one prompt, and make the linear model that equals the real one on it.

In that model the stream passes through the mixers alone. What an MLP writes is given: it is the
sum of its units' vectors, its bias and an error.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinterp.engine import costs
from jaxinterp.engine.step import Compiled, Taps, run_stage
from jaxinterp.errors import InputError
from jaxinterp.graphs.units import Units, transcoder_of, units_of
from jaxinterp.nn.block import Block, BlockParts
from jaxinterp.nn.context import Context, Stream, Visibility
from jaxinterp.nn.dictionary import ATTN_UNNORMED, MLP_NORMALIZED, MLP_UNNORMED
from jaxinterp.nn.ends import FinalNorm, Unembedding
from jaxinterp.nn.experts import Experts
from jaxinterp.nn.frozen import Biased, FrozenHeads, FrozenNorm, Matrix, Rows
from jaxinterp.nn.network import STATIC, Network, Packed
from jaxinterp.nn.outline import outline
from jaxinterp.nn.sharding import to_host
from jaxinterp.nn.site import Tap

Vectors = Float[Array, "position embed"]


class Held(NamedTuple):
    """What a block holds at its value on the prompt, in order of computation."""

    before_mixer: FrozenNorm
    heads: FrozenHeads
    after_mixer: FrozenNorm
    before_units: FrozenNorm  # from the stream to the input of the MLP or of its transcoder
    before_encoder: FrozenNorm  # a transcoder's own normalization
    before_skip: FrozenNorm  # and its centring alone
    after_units: FrozenNorm


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FrozenBlock:
    """One block as a linear map of the stream. The units' own output is no part of it."""

    held: Held
    to_values: Matrix
    to_output: Matrix
    skip: Float[Array, "embed embed"] | None  # a transcoder's linear path around its features
    output_bias: Float[Array, " embed"] | None  # of the MLP or of its transcoder
    is_parallel: bool = field(metadata=STATIC)

    def __call__(self, x: Rows, biased: Biased = 0) -> tuple[Rows, Rows]:
        """Give the stream that the units read, and the block's output."""
        values = self.to_values(self.held.before_mixer(x, biased), biased)
        mixed = x + self.held.after_mixer(self.to_output(self.held.heads(values), biased), biased)
        read = x if self.is_parallel else mixed
        return read, mixed + self.beside_units(read, biased)

    def beside_units(self, read: Rows, biased: Biased) -> Rows:
        """Give the part of the MLP's output that its biases and a skip connection account for."""
        bias = 0 if self.output_bias is None else self.output_bias
        output = jnp.zeros_like(read) + biased * bias
        if self.skip is not None:
            output += Matrix(self.skip)(self.held.before_skip(self.held.before_units(read, biased)))
        return self.held.after_units(output, biased)


class FrozenLayer(NamedTuple):
    block: FrozenBlock
    units: Units
    read: Vectors  # the stream that the units read
    to_explain: Vectors  # the MLP's output less `beside_units`: the units' vectors and the error


@dataclass(frozen=True)
class FrozenModel:
    """A model on one prompt."""

    network: Network
    embedded: Vectors  # the stream before the first layer
    layers: list[FrozenLayer]
    final: Vectors  # the stream after the last
    logits: Float[np.ndarray, " vocab"]  # at the last position, less their mean

    @property
    def positions(self) -> int:
        return len(self.embedded)

    def to_host(self, x: Array) -> np.ndarray:
        return to_host(self.network.mesh, x)


def frozen_bytes(network: Network, positions: int) -> int:
    """Estimate what a `FrozenModel` holds on a device. Most of a long prompt's is its patterns."""
    declared = outline(network.spec)
    heads = sum(declared.by_layer(lambda block: BlockParts(block).mixer.counts.z))
    vectors = 2 * costs.point_bytes(network, ["z"]) + 3 * costs.stream_bytes(network)
    return positions * (heads * positions * network.dtype.itemsize + network.spec.layers * vectors)


def freeze(network: Network, ids: list[int]) -> FrozenModel:
    context = Context(Visibility.causal(1, len(ids)), Taps())
    x = Compiled(network.stage(-1))(np.array([ids], np.int32), context)  # type: ignore[arg-type]
    embedded, layers = x[0], []
    for layer in range(network.spec.layers):
        packed = network.block(layer)
        x, held, read, output, activations = _run_block(packed, x)
        block = packed.unpack()
        frozen = _with_weights(block, held)
        units = units_of(block, jax.tree.map(partial(to_host, network.mesh), activations))
        layers.append(FrozenLayer(frozen, units, read, _to_explain(frozen, read, output)))
    logits = to_host(network.mesh, _centred_logits(network.final, network.unembedding, x[0]))
    if not np.isfinite(logits).all():
        raise InputError("The model's logits for this prompt are not finite, so it has no graph.")
    return FrozenModel(network, embedded, layers, x[0], logits)


@jax.jit
def _run_block(
    packed: Packed[Block], x: Stream
) -> tuple[Stream, Held, Vectors, Vectors, dict[str, Array]]:
    """Give a block's output, what it holds, what its MLP reads and writes, and its activations."""
    block, view = packed.unpack(), Visibility.causal(*x.shape[:2])
    coder, routing = transcoder_of(block), ["router_weights"] * isinstance(block.mlp, Experts)
    sites = ["mlp_post", *routing] if coder is None else [coder.coding.name]
    streams = ("attn_in", ATTN_UNNORMED, "resid_mid", MLP_UNNORMED, "mlp_out")
    output, recorded = run_stage(packed, x, Context(view, Taps(record=(*streams, *sites))))
    values = {point: value[0] for point, value in recorded.items()}
    read = values.get("resid_mid", x[0])

    same = before_encoder = before_skip = FrozenNorm.identity(read)
    before_units = block.before_mlp.frozen(read)
    after_units = block.after_mlp.frozen(values[MLP_UNNORMED])
    if coder is not None:
        without_gain = before_units._replace(gain=same.gain, shift=same.shift)
        by_point = {"mlp_in": before_units, MLP_NORMALIZED: without_gain}
        before_units = by_point.get(coder.coding.reads, same)
        before_encoder = coder.frozen(before_units(read, 1))
        before_skip = same._replace(centres=same.centres + coder.coding.centre)
        after_units = after_units if coder.coding.writes == MLP_UNNORMED else same
    held = Held(
        block.before_mixer.frozen(x[0]),
        BlockParts(block).mixer.frozen(recorded["attn_in"], Context(view, Tap())),
        block.after_mixer.frozen(values[ATTN_UNNORMED]),
        *(before_units, before_encoder, before_skip, after_units),
    )
    return output, held, read, values["mlp_out"], {site: values[site] for site in sites}


def _with_weights(block: Block, held: Held) -> FrozenBlock:
    """Join a block's weights to what it holds. Returning them from jitted code would copy them."""
    parts, coder, skip, bias = BlockParts(block), transcoder_of(block), None, None
    if coder is not None:
        skip = None if coder.skip is None else coder.skip.get_value()
        bias = coder.decoder_bias.get_value()
    elif not isinstance(block.mlp, Experts):
        bias = parts.mlp.down.matrix.bias
    matrices = parts.mixer.to_values.matrix, parts.mixer.o.matrix
    return FrozenBlock(held, *matrices, skip, bias, is_parallel=not block.mlp_reads_mixer)


@jax.jit
def _to_explain(block: FrozenBlock, read: Vectors, output: Vectors) -> Vectors:
    return output - block.beside_units(read, 1)


@jax.jit
def _centred_logits(
    final: Packed[FinalNorm], packed: Packed[Unembedding], stream: Vectors
) -> Float[Array, " vocab"]:
    unembedding = packed.unpack()
    logits = unembedding(final.unpack().norm(stream[-1]), less=unembedding.typical_row())
    return logits - logits.mean()
