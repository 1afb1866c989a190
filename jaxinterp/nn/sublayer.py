"""Define what a block asks of its sublayers: the mixer, in which tokens read others, and the MLP.

A new kind of layer subclasses `Mixer` or `FeedForward`, declares its sites, and has a settings
class (`spec.SublayerSettings`) that gives its weights' shapes and builds it. Only the methods that
raise `NotImplementedError` are needed. The others let sweeps skip work and plan memory, and their
defaults skip nothing.
"""

import math
from collections.abc import Collection
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from jaxinterp.nn.context import Context, LayerPast, Stream
from jaxinterp.nn.linear import Linear
from jaxinterp.nn.site import Tap, sites_in


class Sublayer(nnx.Module):
    # The sites where a path of path patching may start, in order of computation, and may end.
    SENDERS: tuple[str, ...] = ()
    RECEIVERS: tuple[str, ...] = ()
    # If its output can jump, a small rounding error before it can become a large one. A model with
    # such a sublayer never takes the difference form.
    IS_CONTINUOUS = True

    @property
    def summary(self) -> str:
        """A few words on what it is, for the model's description."""
        return type(self).__name__

    @property
    def linears(self) -> list[Linear]:
        return [node for _, node in nnx.iter_modules(self) if isinstance(node, Linear)]

    def resume_points(self, site: str) -> tuple[str, ...]:
        """The points whose unedited values let a pass that edits only `site` begin there."""
        return (site,) if site in self.SENDERS else ()

    def held_points(self, sender: str) -> tuple[str, ...]:
        """For path patching: points up to the sender that determine the sublayer's output."""
        return self.resume_points(sender)

    def flops(self, known: Collection[str]) -> int:
        """One token's matrix FLOPs, when the values at some points need not be computed."""
        return sum(linear.flops for linear in self.linears if linear.point not in known)

    @property
    def unused_flops(self) -> int:
        """The FLOPs of the matrices that one token leaves out, but that many tokens must read."""
        return 0

    def temporaries(self, tapped: Collection[str]) -> int:
        """How many numbers it holds for one token while it runs, when some sites are tapped."""
        return 3 * sum(math.prod(size or 1 for _, size in site.sizes) for site in sites_in(self))


class Mixer(Sublayer):
    """Moves information between tokens, as attention does."""

    def past_of(self, x: Stream, context: Context) -> LayerPast:
        """Compute what later tokens read of these ones, such as their keys and values."""
        raise NotImplementedError

    def __call__(self, x: Stream, own_past: LayerPast, context: Context) -> Stream:
        """Compute the output at the slots of `x`.

        A slot reads `context.past`, if there is one, and then `own_past`. `context.view` says
        which of those tokens it sees. `x` may have fewer slots than `own_past` has.
        """
        raise NotImplementedError

    def start_cache(self, past: LayerPast, count: Int[Array, ""], capacity: int) -> LayerPast:
        """Make what generation keeps of the first `count` tokens, with room for `capacity`."""
        spare = max(capacity - jax.tree.leaves(past)[0].shape[2], 0)
        padding = (0, 0), (0, 0), (0, spare), (0, 0)
        return jax.tree.map(lambda x: jnp.pad(x[:, :, :capacity], padding), past)

    def extend_cache(self, cache: LayerPast, new: LayerPast, key: int) -> LayerPast:
        """Put what `past_of` gave for one more token into the cache, as its token `key`."""
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=key, axis=2)
        return jax.tree.map(write, cache, new)

    def cache_entries(self, capacity: int) -> int:
        """How many numbers such a cache holds for one prompt."""
        return capacity * self.past_entries

    @property
    def past_entries(self) -> int:
        """How many numbers `past_of` gives for one token."""
        raise NotImplementedError

    @property
    def past_flops(self) -> int:
        """The part of one token's `flops` that goes into `past_of`."""
        return self.flops(())

    @property
    def pair_flops(self) -> int:
        """About what it costs that one token may read another."""
        return 2 * self.past_entries

    def pair_bytes(self, slots: int, keys: int, tapped: Collection[str]) -> int:
        """The temporaries of one prompt that grow with both its slots and the tokens they read."""
        return 12 * slots * keys


class FeedForward(Sublayer):
    """Works on each token by itself, as an MLP does."""

    def __call__(self, x: Stream, tap: Tap) -> Stream:
        raise NotImplementedError
