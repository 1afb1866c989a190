"""Compute a gated delta layer, the mixer of three layers in four from Qwen3.5 on.

1. Project the stream to queries, keys and values, and convolve each over the last few tokens.
2. Norm the queries and keys, and compute each head's decay and write strength.
3. Apply the rule in `delta_rule.py`, in at least float32.
4. Norm each head's output, gate it, and project it back to the stream.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxinterp.nn import delta_rule
from jaxinterp.nn.attention import queries_at_once
from jaxinterp.nn.context import Context, Heads, Stream, Streams
from jaxinterp.nn.frozen import FrozenHeads, slopes_from_origin
from jaxinterp.nn.heads import HeadCounts, MixerOfHeads
from jaxinterp.nn.linear import Linear
from jaxinterp.nn.mlp import ACTIVATIONS
from jaxinterp.nn.products import einsum, wide
from jaxinterp.nn.site import Site, Tap
from jaxinterp.nn.spec import Shapes, Spec, Weights

LENGTH_EPSILON = 1e-6  # under the root, where queries and keys are normed

Channels = Float[Array, "prompt token channel"]  # the queries, then the keys, then the values
# Applies one of the layer's matrices to the stream that it reads.
Project = Callable[[Linear], Float[Array, "prompt slot out"]]


@dataclass(frozen=True)
class DeltaSettings:
    key_heads: int  # of the queries too
    key_dim: int
    heads: int  # of the values, and of the output
    head_dim: int
    taps: int  # the convolution reads so many tokens, the latest included

    @property
    def channels(self) -> dict[str, range]:
        """Where the queries, keys and values lie among the convolution's channels."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.head_dim
        end = 2 * keys + values
        return {"q": range(keys), "k": range(keys, 2 * keys), "v": range(2 * keys, end)}

    def shapes(self, spec: Spec) -> Shapes:
        values = self.channels["v"]
        return {
            **{name: (spec.width, len(part)) for name, part in self.channels.items()},
            "convolution": (self.taps, values.stop),
            "decay": (spec.width, self.heads),
            "decay_bias": (self.heads,),
            "log_decay_rate": (self.heads,),
            "write_strength": (spec.width, self.heads),
            "z_norm": (self.head_dim,),  # a plain gain, though the family's others are less 1
            "z_gate": (spec.width, len(values)),
            "o": (len(values), spec.width),
        }

    def build(self, spec: Spec, weights: Weights) -> "Delta":
        return Delta(spec, self, weights)


class DeltaPast(NamedTuple):
    """A delta layer's `LayerPast`."""

    unconvolved: Float[Array, "prompt 1 token channel"]
    writes: delta_rule.Writes


class DeltaCache(NamedTuple):
    """What generation keeps in its place, whose size does not depend on the context."""

    unconvolved: Float[Array, "prompt taps channel"]  # of the latest tokens
    state: delta_rule.State


class Delta(MixerOfHeads):
    RECEIVERS = ("q", "k", "v", "decay", "write_strength")
    summary = "gated delta rule"

    def __init__(self, spec: Spec, settings: DeltaSettings, weights: Weights) -> None:
        key_heads, heads = settings.key_heads, settings.heads
        counts = HeadCounts(key_heads, key_heads, heads, heads)
        super().__init__(counts, settings.head_dim, spec.width, weights)
        self.settings = nnx.static(settings)
        self.projections = nnx.List([Linear(weights, name, reads="attn_in") for name in "qkv"])
        self.convolution = nnx.Param(weights["convolution"])
        self.activation, self.epsilon = spec.activation, spec.norm_eps
        self.q = Site.own_token("q", head=key_heads, head_dim=settings.key_dim)
        self.k = Site("k", head=key_heads, head_dim=settings.key_dim)
        self.v = Site("v", head=heads, head_dim=settings.head_dim)
        # These two matrices are small, and their rounding would add up along the prompt. So they
        # never take the difference form.
        self.to_decay = Linear(weights, "decay")
        self.to_strength = Linear(weights, "write_strength")
        self.log_decay_rate = nnx.Param(weights["log_decay_rate"])
        self.decay = Site.before_mixer("decay", head=heads)
        self.write_strength = Site.before_mixer("write_strength", head=heads)
        self.gain = nnx.Param(weights["z_norm"])
        self.gate = Linear(weights, "z_gate", reads="attn_in")

    def past_of(self, x: Stream, context: Context) -> DeltaPast | DeltaCache:
        return self._written(self._projector(x, context.tap), context)

    def __call__(self, x: Stream, own_past: DeltaPast | DeltaCache, context: Context) -> Stream:
        z = self._read(self._projector(x, context.tap), own_past, context)
        return self.output(z, context.tap)

    def separately(self, streams: Streams, context: Context) -> Heads:
        """A value head's stream also feeds its decay, its write strength and its gate."""
        for_q, for_k, for_v = self.split_streams(streams)
        by_point = {self.projections[0].point: for_q, self.projections[1].point: for_k}

        def project(linear: Linear) -> Array:
            by_head = linear.by_head(self._precise(linear, by_point.get(linear.point, for_v)))
            return by_head.reshape(*by_head.shape[:2], -1)

        return self._read(project, self._written(project, context), context)

    def frozen(self, x: Stream, context: Context) -> FrozenHeads:
        project, count = self._projector(x, context.tap), x.shape[1]
        channels, inputs = self._inputs(project, context)
        # With one value for each token, each head's output says how much it takes of that token.
        each_token = jnp.broadcast_to(
            jnp.eye(count, dtype=x.dtype), (1, self.counts.z, count, count)
        )
        writes = delta_rule.write(inputs._replace(values=each_token), None, context.view)
        (weights,) = delta_rule.read(self._queries(channels, context), writes, context.view)
        weights = weights.swapaxes(0, 1)
        z = einsum("hqk,hkd->qhd", weights, inputs.values[0])
        gate = (
            self._norm_scale(z) * self.gain[...] * jax.nn.silu(project(self.gate)).reshape(z.shape)
        )
        (convolved,) = self._convolution("v", channels, context)
        slopes = slopes_from_origin(ACTIVATIONS[self.activation], convolved)
        kernel = self.convolution[...][:, self.settings.channels["v"].start :]
        return FrozenHeads(kernel, slopes, weights[:, None], gate.reshape(count, -1))

    @property
    def to_values(self) -> Linear:
        return self.projections[2]

    def _projector(self, x: Stream, tap: Tap) -> Project:
        return lambda linear: linear(self._precise(linear, x), tap)

    def _precise(self, linear: Linear, x: Array) -> Array:
        """In 16 bits, a decay near 1 would be rounded to 1."""
        return x.astype(wide(x.dtype)) if linear.reads is None else x

    def _written(self, project: Project, context: Context) -> DeltaPast | DeltaCache:
        """Write the slots' keys and values, and give what later tokens read of that."""
        past, (channels, inputs) = context.past, self._inputs(project, context)
        if isinstance(past, DeltaCache):
            return DeltaCache(channels, delta_rule.next_state(past.state, inputs))
        writes = delta_rule.write(inputs, None if past is None else past.writes, context.view)
        return DeltaPast(channels[:, None], writes)

    def _inputs(self, project: Project, context: Context) -> tuple[Channels, delta_rule.Inputs]:
        """Compute the convolution's input, and from it what the slots give the rule."""
        tap, past = context.tap, context.past
        is_real = (context.view.slots.position >= 0)[..., None]
        channels = jnp.concatenate([project(linear) for linear in self.projections], -1)
        channels = jnp.where(is_real, channels, 0)
        if isinstance(past, DeltaCache):
            channels = jnp.concatenate([past.unconvolved[:, 1:], channels], 1)
        k = self.k(_unit_length(self._convolved("k", channels, context)), tap)
        v = self.v(self._convolved("v", channels, context), tap)
        rate = jnp.exp(self.log_decay_rate[...].astype(wide(v.dtype)))
        decay = self.decay(jnp.exp(-rate * jax.nn.softplus(project(self.to_decay))), tap)
        strength = self.write_strength(jax.nn.sigmoid(project(self.to_strength)), tap)

        # Whatever an edit does at padding, that writes nothing.
        parts = (k, v, decay[..., None], strength[..., None])
        parts_by_head = (jnp.where(is_real[..., None], x, 0).swapaxes(1, 2) for x in parts)
        return channels, delta_rule.Inputs(*(x.astype(wide(x.dtype)) for x in parts_by_head))

    def _read(self, project: Project, own_past: DeltaPast | DeltaCache, context: Context) -> Heads:
        """Read the state with the slots' queries, then norm and gate each head."""
        is_cache = isinstance(own_past, DeltaCache)
        channels = own_past.unconvolved if is_cache else own_past.unconvolved[:, 0]
        q = self._queries(channels, context)
        if isinstance(own_past, DeltaCache):
            z = delta_rule.read_state(q, own_past.state)
        else:
            earlier = None if context.past is None else context.past.writes
            z = delta_rule.read(q, delta_rule.joined(earlier, own_past.writes), context.view)
        z = z * self._norm_scale(z) * self.gain[...]
        gate = project(self.gate).reshape(z.shape)
        return (z * jax.nn.silu(gate.astype(z.dtype))).astype(gate.dtype)

    def _queries(self, channels: Channels, context: Context) -> Heads:
        q = self.q(_unit_length(self._convolved("q", channels, context)), context.tap)
        return q.astype(wide(q.dtype)) * self.settings.key_dim**-0.5

    def _norm_scale(self, z: Heads) -> Heads:
        return jax.lax.rsqrt(jnp.square(z).mean(-1, keepdims=True) + self.epsilon)

    def _convolved(self, name: str, channels: Channels, context: Context) -> Heads:
        """Convolve and activate the queries, keys or values, and split them by head."""
        y = ACTIVATIONS[self.activation](self._convolution(name, channels, context))
        return y.astype(channels.dtype).reshape(*y.shape[:2], getattr(self.counts, name), -1)

    def _convolution(self, name: str, channels: Channels, context: Context) -> Channels:
        """Convolve the queries, keys or values at the slots. A cache has only those tokens."""
        part, past = self.settings.channels[name], context.past
        columns = slice(part.start, part.stop)
        kernel, x = self.convolution[...][:, columns], channels[..., columns]
        if isinstance(past, DeltaCache):
            window = x[:, None]
        else:
            x = x if past is None else jnp.concatenate([past.unconvolved[:, 0, :, columns], x], 1)
            tokens = self._latest_tokens(context)
            window = jnp.where(tokens[..., None] >= 0, x[:, tokens], 0)
        y = sum(window[:, :, i].astype(wide(x.dtype)) * kernel[i] for i in range(len(kernel)))
        return jnp.asarray(y)

    def _latest_tokens(self, context: Context) -> Int[Array, "slot taps"]:
        """Find each slot's latest tokens among the keys, oldest first, or -1 before the first."""
        slots, keys = context.view
        back = slots.position[0, :, None] - keys.position[0]
        is_tap = back[:, None] == jnp.arange(self.settings.taps)[::-1, None]
        is_tap &= delta_rule.seen(slots, keys)[:, None]
        return jnp.where(is_tap.any(-1), is_tap.argmax(-1), -1)

    def start_cache(self, past: DeltaPast, count: Int[Array, ""], capacity: int) -> DeltaCache:
        tokens = count + jnp.arange(-self.settings.taps, 0)
        latest = jnp.where(tokens[:, None] >= 0, past.unconvolved[:, 0, tokens], 0)
        return DeltaCache(latest, delta_rule.state_after(past.writes, count))

    def extend_cache(self, cache: DeltaCache, new: DeltaCache, key: int) -> DeltaCache:
        return new

    def cache_entries(self, capacity: int) -> int:
        settings = self.settings
        state = settings.heads * settings.key_dim * settings.head_dim
        return 4 * state + settings.taps * settings.channels["v"].stop

    @property
    def past_flops(self) -> int:
        return self.flops(()) - self.gate.flops - self.o.flops

    @property
    def past_entries(self) -> int:
        """The writes count twice, since they are float32 in a 16-bit model too."""
        channels = self.settings.channels
        return channels["v"].stop + 2 * (len(channels["k"]) + len(channels["v"]) + self.counts.z)

    @property
    def pair_flops(self) -> int:
        """Two products to write and two to read, and the decays, which take about 256 entries."""
        channels = self.settings.channels
        return 4 * (len(channels["k"]) + len(channels["v"]) + 256 * self.counts.z)

    def temporaries(self, tapped: Collection[str]) -> int:
        return super().temporaries(tapped) + 3 * self.past_entries

    def pair_bytes(self, slots: int, keys: int, tapped: Collection[str]) -> int:
        """Four float32 arrays of weights, and a copy of the past that is joined to the slots."""
        weights = 16 * self.counts.z * queries_at_once(slots, keys)
        return keys * (weights + 4 * self.past_entries)


def _unit_length(x: Heads) -> Heads:
    precise = x.astype(wide(x.dtype))
    squares = jnp.square(precise).sum(-1, keepdims=True)
    return (precise * jax.lax.rsqrt(squares + LENGTH_EPSILON)).astype(x.dtype)
