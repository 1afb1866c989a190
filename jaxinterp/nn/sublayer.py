"""Define what a block asks of its sublayers: the mixer, in which tokens read others, and the MLP.

A new kind of layer subclasses `Mixer` or `FeedForward`, declares its sites, and has a settings
class (`spec.SublayerSettings`) that gives its weights' shapes and builds it. Only the methods that
raise `NotImplementedError` are needed. The others let sweeps skip work and plan memory, and their
defaults skip nothing.
"""

import math
from collections.abc import Collection

from flax import nnx

from jaxinterp.nn.context import Context, LayerPast, Stream
from jaxinterp.nn.linear import Linear
from jaxinterp.nn.site import Tap, sites_in


class Sublayer(nnx.Module):
    # The sites where a path of path patching may start, in order of computation, and may end.
    SENDERS: tuple[str, ...] = ()
    RECEIVERS: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        """A few words on what it is, for the model's description."""
        return type(self).__name__

    @property
    def linears(self) -> list[Linear]:
        return [node for _, node in nnx.iter_modules(self) if isinstance(node, Linear)]

    def resume_points(self, site: str) -> tuple[str, ...]:
        """The points whose unedited values let a pass that edits only `site` begin there.

        For a sender, they must determine the sublayer's output.
        """
        return (site,) if site in self.SENDERS else ()

    def flops(self, known: Collection[str]) -> int:
        """One token's matrix FLOPs, when the values at some points need not be computed."""
        return sum(linear.flops for linear in self.linears if linear.point not in known)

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
