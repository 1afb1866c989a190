"""The block of every family: a mixer and an MLP around the residual stream, with their norms.

`Block.__call__` reads top to bottom, with each site visible where it occurs. What a sweep may skip
in a block is worked out in `shortcuts.py`.
"""

from collections.abc import Callable

from flax import nnx
from jaxtyping import Array, Float, Int

from jaxinterp.nn.context import PAST_POINT, AnyArray, Context, Heads, Stream, Streams
from jaxinterp.nn.dictionary import ATTN_UNNORMED, MLP_NORMALIZED, MLP_UNNORMED, Coder, WithCoders
from jaxinterp.nn.experts import Experts
from jaxinterp.nn.heads import MixerOfHeads
from jaxinterp.nn.mlp import MLP, DenseSettings
from jaxinterp.nn.norm import NoNorm, Norm, norms_around
from jaxinterp.nn.products import product
from jaxinterp.nn.site import Site, Tap
from jaxinterp.nn.spec import Shapes, Spec, SublayerSettings, Weights, norm_shapes
from jaxinterp.nn.sublayer import FeedForward, Mixer


class Block(nnx.Module):
    def __init__(
        self, spec: Spec, mixer: SublayerSettings, mlp: SublayerSettings, weights: Weights
    ) -> None:
        """Build one layer from `block_settings` and its weights."""
        self.resid_pre = Site.before_mixer("resid_pre", embed=spec.width)
        self.before_mixer, self.after_mixer = norms_around(spec, weights, "attn")
        self.attn_in = Site.before_mixer("attn_in", embed=spec.width)
        self.mixer: Mixer = mixer.build(spec, weights)
        self.attn_out = Site.own_token("attn_out", embed=spec.width)
        # Where the mixer and the MLP run in parallel, no stream lies between them.
        self.resid_mid = None if spec.parallel else Site.own_token("resid_mid", embed=spec.width)
        shares_norm = spec.wiring == "parallel_one_norm"
        mlp_norms = (None, NoNorm()) if shares_norm else norms_around(spec, weights, "mlp")
        self.mlp_norm: Norm | NoNorm | None = mlp_norms[0]
        self.after_mlp: Norm | NoNorm = mlp_norms[1]
        self.mlp_in = Site.own_token("mlp_in", embed=spec.width)
        self.mlp: FeedForward = mlp.build(spec, weights)
        self.mlp_out = Site.own_token("mlp_out", embed=spec.width)
        self.resid_post = Site.own_token("resid_post", embed=spec.width)
        self.coders = nnx.List([Coder(coding, weights) for coding in spec.dictionaries])

    def __call__(self, x: Stream, context: Context) -> Stream:
        context = context._replace(tap=WithCoders.around(context.tap, self.coders))
        x = self.resid_pre(x, context.tap)
        attn_in = self.attn_in(self.before_mixer(x), context.tap)
        own_past = context.tap(PAST_POINT, self.mixer.past_of(attn_in, context))

        # From here on no slot reads another, so those whose output is not needed can go.
        context, (x, attn_in) = context.narrowed(x, attn_in)
        tap = context.tap
        attn_out = tap(ATTN_UNNORMED, self.mixer(attn_in, own_past, context))
        attn_out = self.attn_out(self.after_mixer(attn_out), tap)

        if self.resid_mid is None:
            return self.resid_post(x + attn_out + self.mlp_output(x, tap), tap)
        x = self.resid_mid(x + attn_out, tap)
        return self.resid_post(x + self.mlp_output(x, tap), tap)

    def mlp_output(self, x: Stream, tap: Tap) -> Stream:
        """Compute what the MLP adds to the stream, when it reads `x`."""
        if isinstance(self.before_mlp, Norm) and tap.wants(MLP_NORMALIZED):
            tap(MLP_NORMALIZED, self.before_mlp.normalized(x).astype(x.dtype))
        mlp_in = self.mlp_in(self.before_mlp(x), tap)
        return self.mlp_out(self.after_mlp(tap(MLP_UNNORMED, self.mlp(mlp_in, tap))), tap)

    def coder(self, site: str) -> Coder | None:
        """Find the dictionary whose features are that site, if there is one."""
        return next((coder for coder in self.coders if coder.coding.name == site), None)

    @property
    def before_mlp(self) -> Norm | NoNorm:
        return self.before_mixer if self.mlp_norm is None else self.mlp_norm

    @property
    def mlp_reads_mixer(self) -> bool:
        return self.resid_mid is not None

    @property
    def has_neurons(self) -> bool:
        """Whether `BlockParts` can take its MLP apart."""
        return isinstance(self.mlp, MLP | Experts)

    @property
    def summary(self) -> str:
        mixer = self.mixer.summary
        if not self.mlp_reads_mixer:
            return f"{mixer} and MLP in parallel (no resid_mid)"
        if not isinstance(self.after_mixer, Norm):
            return f"{mixer}, then MLP"
        when = "before and after" if isinstance(self.before_mixer, Norm) else "after"
        return f"{mixer}, then MLP, each normed {when}"


class BlockParts:
    """A block taken apart by head, by expert and by neuron.

    Edge circuits, direct logit attribution and the lens use it, and so need not know the wiring.
    """

    def __init__(self, block: Block) -> None:
        self.block = block

    @property
    def mixer(self) -> MixerOfHeads:
        assert isinstance(self.block.mixer, MixerOfHeads)
        return self.block.mixer

    @property
    def mlp(self) -> MLP:
        assert isinstance(self.block.mlp, MLP)
        return self.block.mlp

    @property
    def experts(self) -> Experts:
        assert isinstance(self.block.mlp, Experts)
        return self.block.mlp

    @property
    def heads_norm(self) -> Norm | None:
        """The norm that the sum of the heads passes through on its way to the stream, if any."""
        return self.block.after_mixer if isinstance(self.block.after_mixer, Norm) else None

    def heads_reading(self, streams: Streams, context: Context) -> Heads:
        """Compute `z`, when each query, then each key, then each value reads its own stream."""
        return self.mixer.separately(self.block.before_mixer(streams), context)

    def heads_sum(self, z: Heads) -> Stream:
        """Sum the heads' outputs, before any `heads_norm`."""
        return self.mixer.merge(z, Tap())

    def outputs(
        self, x: Stream, z: Heads, revise: Callable[[Stream], Stream] = lambda stream: stream
    ) -> tuple[Stream, Stream]:
        """Compute `attn_out` from `z`, and `mlp_out` from the stream that the MLP reads.

        That stream is `x`, plus `attn_out` unless the block is parallel, after `revise`.
        """
        attn_out = self.block.after_mixer(self.heads_sum(z))
        mlp_stream = x + attn_out if self.block.mlp_reads_mixer else x
        return attn_out, self.block.mlp_output(revise(mlp_stream), Tap())

    def head_shares(
        self, z: Heads, reader: Stream
    ) -> tuple[Float[Array, "prompt slot head"], Float[Array, "prompt slot"]]:
        """Split `attn_out . reader` among the heads, and give what is left for the biases."""
        o = self.mixer.o
        reader, biases = self.block.after_mixer.read_back(self.heads_sum(z), reader)
        by_head = (z * o.transposed(reader).reshape(z.shape)).sum(-1)
        return by_head, biases + (reader * o.offset).sum(-1)

    def neuron_shares(self, post: Array, reader: Stream) -> Float[Array, "prompt slot neuron"]:
        """Split `mlp_out . reader` among the neurons, but for the biases."""
        reader, _ = self.block.after_mlp.read_back(self.mlp.down(post, Tap()), reader)
        return post * self.mlp.down.transposed(reader)

    def expert_shares(
        self,
        post: Float[Array, "prompt slot expert neuron"],
        router_weights: Float[Array, "prompt slot expert"],
        reader: Stream,
    ) -> Float[Array, "prompt slot expert neuron"]:
        """Split `mlp_out . reader` among the experts' neurons, but for a shared expert's part."""
        assert isinstance(self.block.after_mlp, NoNorm)  # as in every family that has experts
        per_unit = product("bse,xne->bsxn", reader, self.experts.down[...])
        return router_weights[..., None] * post * per_unit

    def neuron_directions(
        self, experts: Int[AnyArray, " *expert"] | None
    ) -> Float[Array, "*expert neuron embed"]:
        """Give what each neuron of a dense MLP or of some experts adds, up to a positive factor."""
        down = self.mlp.down.kernel[...] if experts is None else self.experts.down[...][experts]
        return self.block.after_mlp.direction(down)

    def feature_directions(
        self, site: str, features: Int[Array, " chosen"]
    ) -> Float[Array, "chosen embed"] | None:
        """The same for a dictionary's features. None if their way to the stream is not linear."""
        coder = self.block.coder(site)
        assert coder is not None
        vectors, writes = coder.vectors(features), coder.coding.writes
        if writes in ("z", "mlp_post"):
            matrix = self.mixer.o if writes == "z" else self.mlp.down
            vectors = product("ni,io->no", vectors, matrix.kernel[...])
        if writes in ("z", ATTN_UNNORMED):
            return self.block.after_mixer.direction(vectors)
        if writes in ("mlp_post", MLP_UNNORMED):
            return self.block.after_mlp.direction(vectors)
        return None if writes in ("attn_in", "mlp_in", "mlp_pre") else vectors


def block_settings(spec: Spec, layer: int) -> tuple[Spec, SublayerSettings, SublayerSettings]:
    """List what a layer is built from beside its weights. Equal layers share compiled code."""
    mlp = spec.mlps[layer] if spec.mlps else DenseSettings()
    return spec.for_layer(layer), spec.mixers[layer], mlp


def block_shapes(spec: Spec, layer: int) -> Shapes:
    """List one layer's weights, without its dictionaries. Matrices are [in, out]."""
    _, mixer, mlp = block_settings(spec, layer)
    shapes = mixer.shapes(spec) | mlp.shapes(spec) | norm_shapes(spec, "attn_norm")
    if spec.wiring != "parallel_one_norm":
        shapes |= norm_shapes(spec, "mlp_norm")
    if spec.wiring == "sandwich":
        shapes |= norm_shapes(spec, "attn_out_norm") | norm_shapes(spec, "mlp_out_norm")
    return shapes
