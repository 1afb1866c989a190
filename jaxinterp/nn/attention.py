"""Compute attention: project queries, keys and values, mix the values, and sum the heads' outputs.

Queries are scored a block at a time unless `scores` or `pattern` is tapped. No mask is stored: who
sees whom follows from `context.view`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxinterp.nn.context import Context, Heads, Places, Stream, Streams
from jaxinterp.nn.frozen import FrozenHeads, slopes_from_origin
from jaxinterp.nn.heads import HeadCounts, MixerOfHeads
from jaxinterp.nn.linear import Linear
from jaxinterp.nn.norm import Norm
from jaxinterp.nn.products import capped, einsum, wide
from jaxinterp.nn.rope import rotate
from jaxinterp.nn.site import Site, Tap
from jaxinterp.nn.spec import Rope, Shapes, Spec, Weights, gain_name, with_biases

SCORES_AT_ONCE = 2**20  # for each head of each prompt, so that memory is linear in length
SHORT_PAST = 16  # up to so many keys, a GPU multiplies and sums quicker than it starts on matmuls

Scores = Float[Array, "prompt head slot key"]


@dataclass(frozen=True)
class AttentionSettings:
    """The parts of attention that may differ from layer to layer."""

    scale: float  # multiplies q . k
    rope: Rope | None = None
    window: int | None = None  # a query sees this many tokens, its own included
    cap: float | None = None  # a score s becomes cap * tanh(s / cap)
    clip: float | None = None  # queries, keys and values are held between -clip and clip
    gated: bool = False  # each head's output is multiplied by a sigmoid of the stream

    def shapes(self, spec: Spec) -> Shapes:
        """Heads are outermost in a matrix's axis."""
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        matrices: Shapes = {"q": (spec.width, queries), "k": (spec.width, keys)}
        matrices |= {"z_gate": matrices["q"]} if self.gated else {}
        shapes = with_biases(spec, matrices | {"v": (spec.width, keys), "o": (queries, spec.width)})
        if spec.qk_norm != "none":
            for name, size in (("q_norm", queries), ("k_norm", keys)):
                per_head = spec.qk_norm == "per_head"
                shapes[gain_name(spec, name)] = (spec.head_dim if per_head else size,)
        return shapes

    def build(self, spec: Spec, weights: Weights) -> "Attention":
        return Attention(spec, self, weights)


class KeysValues(NamedTuple):
    """One layer's rotated keys and its values: attention's `LayerPast`."""

    keys: Float[Array, "prompt kv_head key head_dim"]
    values: Float[Array, "prompt kv_head key head_dim"]


def queries_at_once(slots: int, keys: int) -> int:
    """How many queries are scored together, unless the scores or the pattern are wanted."""
    return min(slots, max(SCORES_AT_ONCE // keys, 16))


class Projection(nnx.Module):
    """Makes the queries, the keys or the values. Some families norm the first two."""

    def __init__(
        self, spec: Spec, weights: Weights, name: str, heads: int, clip: float | None
    ) -> None:
        def site(site_name: str) -> Site:
            if name == "q":
                return Site.own_token(
                    site_name, is_before_mixing=True, head=heads, head_dim=spec.head_dim
                )
            return Site.before_mixer(site_name, head=heads, head_dim=spec.head_dim)

        normed = name != "v" and spec.qk_norm != "none"
        self.linear = Linear(weights, name, reads="attn_in")
        self.unnormed = site(f"{name}_unnormed") if normed else None
        self.norm = Norm(spec, weights, f"{name}_norm") if normed else None
        self.norm_spans_heads = normed and spec.qk_norm == "all_heads"
        self.site = site(name)
        self.heads, self.clip = heads, clip

    def __call__(self, x: Stream, tap: Tap) -> Heads:
        return self._finish(self.linear(x, tap).reshape(*x.shape[:2], self.heads, -1), tap)

    def separately(self, streams: Streams) -> Heads:
        """As if each head read a stream of its own."""
        if self.norm_spans_heads:
            # Each head then needs the whole projection of its own stream.
            def one_head(head: Array, stream: Stream) -> Array:
                return self(stream, Tap())[:, :, head]

            return jax.vmap(one_head, out_axes=2)(jnp.arange(self.heads), streams)
        return self._finish(self.linear.by_head(streams), Tap())

    def _finish(self, y: Heads, tap: Tap) -> Heads:
        if self.norm is not None and self.unnormed is not None:
            y = self.unnormed(y, tap)
            normed = y.reshape(*y.shape[:2], -1) if self.norm_spans_heads else y
            y = self.norm(normed).reshape(y.shape)
        return self.site(y if self.clip is None else y.clip(-self.clip, self.clip), tap)


class Attention(MixerOfHeads):
    RECEIVERS = ("q", "k", "v", "q_unnormed", "k_unnormed")

    def __init__(self, spec: Spec, settings: AttentionSettings, weights: Weights) -> None:
        counts = HeadCounts(spec.heads, spec.kv_heads, spec.kv_heads, spec.heads)
        super().__init__(counts, spec.head_dim, spec.width, weights)
        self.settings = nnx.static(settings)
        self.q = Projection(spec, weights, "q", counts.q, settings.clip)
        self.k = Projection(spec, weights, "k", counts.k, settings.clip)
        self.v = Projection(spec, weights, "v", counts.v, settings.clip)
        self.scores = Site.own_token("scores", head=spec.heads, key_position=None)
        self.pattern = Site.own_token("pattern", head=spec.heads, key_position=None)
        self.gate = Linear(weights, "z_gate", reads="attn_in") if settings.gated else None

    def past_of(self, x: Stream, context: Context) -> KeysValues:
        k, v = self.k(x, context.tap), self.v(x, context.tap)
        return self._prepared(k, v, context.view.slots)

    def __call__(self, x: Stream, own_past: KeysValues, context: Context) -> Stream:
        z = self._attend(self.q(x, context.tap), own_past, context)
        if self.gate is not None:
            z = z * jax.nn.sigmoid(self.gate(x, context.tap)).reshape(z.shape)
        return self.output(z, context.tap)

    def separately(self, streams: Streams, context: Context) -> Heads:
        """A query's stream also feeds its head's gate."""
        for_q, for_k, for_v = self.split_streams(streams)
        k, v = self.k.separately(for_k), self.v.separately(for_v)
        slot_past = self._prepared(k, v, context.view.slots)
        z = self._attend(self.q.separately(for_q), slot_past, context)
        return z if self.gate is None else z * jax.nn.sigmoid(self.gate.by_head(for_q))

    def frozen(self, x: Stream, context: Context) -> FrozenHeads:
        (places, _), tap, clip = context.view, context.tap, self.settings.clip
        q = rotate(self.settings.rope, self.q(x, tap), places.position)
        (pattern,) = self._pattern(q, places, [self.past_of(x, context)], context)
        slopes = None
        if clip is not None:
            slopes = slopes_from_origin(lambda v: v.clip(-clip, clip), self.to_values(x, tap)[0])
        gate = None if self.gate is None else jax.nn.sigmoid(self.gate(x, tap))[0]
        return FrozenHeads(
            None, slopes, pattern.reshape(self.k.heads, -1, *pattern.shape[1:]), gate
        )

    @property
    def to_values(self) -> Linear:
        return self.v.linear

    @property
    def summary(self) -> str:
        return "attention" if self.gate is None else "gated attention"

    @property
    def past_flops(self) -> int:
        return self.k.linear.flops + self.v.linear.flops

    @property
    def past_entries(self) -> int:
        return 2 * self.k.linear.kernel.shape[1]

    @property
    def pair_flops(self) -> int:
        """The two products, and the softmax, which takes as long as 64 more entries would."""
        return 4 * (self.o.kernel.shape[0] + 64 * self.q.heads)

    def pair_bytes(self, slots: int, keys: int, tapped: Collection[str]) -> int:
        """Three arrays of float32 scores: raw, masked and after the softmax."""
        is_whole = "scores" in tapped or "pattern" in tapped
        return 12 * self.q.heads * keys * (slots if is_whole else queries_at_once(slots, keys))

    def _prepared(self, k: Heads, v: Heads, places: Places) -> KeysValues:
        k = rotate(self.settings.rope, k, places.position)
        if (bias := self._idle_bias()) is not None:
            k = k - bias
        # A weight of 0 times NaN is NaN, which would reach every slot and so every cell of a tile.
        # A NaN in a key reaches only the queries that see it, so it is moved there.
        finite = jnp.isfinite(v)
        k = jnp.where(finite.all(-1, keepdims=True), k, jnp.nan)
        return KeysValues(k.swapaxes(1, 2), jnp.where(finite, v, 0).swapaxes(1, 2))

    def _idle_bias(self) -> Float[Array, "kv_head head_dim"] | None:
        """The unrotated part of the keys' bias, which adds the same to all of a query's scores.

        The softmax ignores it, but in small Pythias it adds 1e5 and would cost most of the digits.
        A cap or a norm does not ignore it.
        """
        is_bent = self.settings.cap is not None or self.k.norm is not None
        if self.k.linear.bias is None or is_bent:
            return None
        bias = self.k.linear.bias[...].reshape(self.k.heads, -1)
        rotated = 0 if self.settings.rope is None else 2 * len(self.settings.rope.frequencies)
        return None if rotated == bias.shape[1] else bias.at[:, :rotated].set(0)

    def _attend(self, q: Heads, slot_past: KeysValues, context: Context) -> Heads:
        view, tap = context.view, context.tap
        q = rotate(self.settings.rope, q, view.slots.position)
        # The past is never joined to the slots' own keys, since that would copy it.
        sources = [slot_past] if context.past is None else [context.past, slot_past]

        def attend(q: Heads, places: Places) -> Heads:
            return _weighted_values(self._pattern(q, places, sources, context), sources)

        if tap.wants(self.scores.name) or tap.wants(self.pattern.name):
            return attend(q, view.slots)
        if context.lone_slots is not None and len(view.keys.run) - q.shape[1] <= SHORT_PAST:
            return self._attend_alone(q, slot_past, context)
        return in_blocks(attend, q, view.slots, queries_at_once(q.shape[1], len(view.keys.run)))

    def _attend_alone(self, q: Heads, slot_past: KeysValues, context: Context) -> Heads:
        """Attend from slots that see only themselves and the past, by products and sums.

        This scores no slot against another, and a GPU fuses it with the steps on either side.
        """
        view = context.view
        # The axes are [prompt, slot, kv_head, head of that group, key, head_dim].
        queries = q.reshape(*q.shape[:2], self.k.heads, -1, 1, q.shape[-1]).astype(wide(q.dtype))
        own = jax.tree.map(lambda part: part.swapaxes(1, 2)[:, :, :, None, None], slot_past)
        past = jax.tree.map(lambda part: part[:, None, :, None], context.past)
        sources = [own] if past is None else [past, own]
        scores = jnp.concatenate([(queries * part.keys).sum(-1) for part in sources], -1)
        scores = capped(scores * self.settings.scale, self.settings.cap)
        in_past = scores.shape[-1] - 1
        seen = view.slots.sees(view.keys, self.settings.window)[:, :, None, None, :in_past]
        seen = jnp.pad(seen, [(0, 0)] * 4 + [(0, 1)], constant_values=True)
        pattern = jax.nn.softmax(jnp.where(seen, scores, jnp.finfo(scores.dtype).min))[..., None]
        z = (pattern[..., in_past:, :] * own.values).sum(-2)
        if past is not None:
            z += (pattern[..., :in_past, :] * past.values).sum(-2)
        return z.reshape(q.shape).astype(slot_past.values.dtype)

    def _pattern(
        self, q: Heads, places: Places, sources: list[KeysValues], context: Context
    ) -> Scores:
        tap, seen = context.tap, places.sees(context.view.keys, self.settings.window)[:, None]
        scores = capped(_scores(q, sources) * self.settings.scale, self.settings.cap)

        def at(site: Site, value: Scores) -> Scores:
            return site(jnp.where(seen, value, 0).swapaxes(1, 2), tap).swapaxes(1, 2)

        if tap.wants(self.scores.name):
            whole = scores + self._idle_scores(q)
            scores = at(self.scores, whole) - whole + scores
        # Masked by selection, never by adding a constant: real scores go below -1e5.
        pattern = jax.nn.softmax(jnp.where(seen, scores, jnp.finfo(scores.dtype).min))
        if tap.wants(self.pattern.name):
            # An edit here must not wipe out the NaN that stands for one in the values.
            broken = jnp.concatenate([jnp.isnan(part.keys[..., 0]) for part in sources], -1)
            broken = broken.repeat(self.q.heads // self.k.heads, 1)[:, :, None]
            pattern = jnp.where(seen, jnp.where(broken, jnp.nan, at(self.pattern, pattern)), 0)
        return pattern

    def _idle_scores(self, q: Heads) -> Float[Array, "prompt head slot 1"] | int:
        if (bias := self._idle_bias()) is None:
            return 0
        bias = bias.repeat(self.q.heads // self.k.heads, 0).astype(wide(q.dtype))
        return einsum("bshd,hd->bhs", q, bias)[..., None] * self.settings.scale


def _scores(q: Heads, sources: list[KeysValues]) -> Scores:
    prompts, slots, heads, head_dim = q.shape
    # Query heads that share a key/value head are folded into one axis with the slots.
    folded = q.swapaxes(1, 2).reshape(prompts, sources[0].keys.shape[1], -1, head_dim)
    parts = [
        einsum("bgsd,bgtd->bgst", folded, part.keys, preferred_element_type=wide(q.dtype))
        for part in sources
    ]
    return jnp.concatenate(parts, -1).reshape(prompts, heads, slots, -1)


def _weighted_values(pattern: Scores, sources: list[KeysValues]) -> Heads:
    prompts, heads, slots, keys = pattern.shape
    slot_values = sources[-1].values
    folded = pattern.astype(slot_values.dtype).reshape(prompts, slot_values.shape[1], -1, keys)
    in_past = keys - slot_values.shape[2]
    z = einsum("bgst,bgtd->bgsd", folded[..., in_past:], slot_values)
    if in_past:
        z = z + einsum("bgst,bgtd->bgsd", folded[..., :in_past], sources[0].values)
    return z.reshape(prompts, heads, slots, -1).swapaxes(1, 2)


def in_blocks(
    attend: Callable[[Heads, Places], Heads], q: Heads, places: Places, size: int
) -> Heads:
    """`attend`, on `size` queries at a time. The last block repeats the last query."""
    slots = q.shape[1]
    if size == slots:
        return attend(q, places)
    count = -(-slots // size)
    blocks = jnp.minimum(jnp.arange(count * size), slots - 1).reshape(count, size)
    # Without the checkpoint, a backward pass would keep every block's scores.
    z = jax.lax.map(jax.checkpoint(lambda some: attend(q[:, some], places.take(some))), blocks)
    return z.swapaxes(0, 1).reshape(len(q), count * size, *z.shape[3:])[:, :slots]
