"""Sites, the named points where activations can be read and edited, and the tap that does so.

A module declares a `Site` for each such point, and passes its value through it. The site hands the
value to the current `Tap`, and the module goes on with whatever the tap returns.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Self, TypeVar

import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from jaxinterp.interventions import sites

Value = TypeVar("Value")
AxisSizes = tuple[tuple[str, int | None], ...]  # each axis after prompt and position, with its size


class Tap:
    """Sees the value at each named point of a stage. This one lets everything pass.

    A point is a site, or one of the few values that are not for users, such as a matrix's product.
    """

    def __call__(self, point: str, value: Value) -> Value:
        """Return the value to go on with."""
        return value

    def wants(self, point: str) -> bool:
        """Whether to compute a value that the model can do without."""
        return False

    def edits(self, point: str) -> bool:
        """Whether the tap may return another value than it is given."""
        return self.wants(point)

    def unedited(self, point: str) -> Array | None:
        """The point's value at the same tokens of the unedited run, if that was kept."""
        return None

    def at_slots(self, slots: Int[Array | np.ndarray, " kept"]) -> Self:
        """The tap for the rest of a stage that goes on with those slots only."""
        return self


class Site(nnx.Module):
    """An intervention point of a model, which `ji.at(name)` selects.

    Put one in a module of your own, and pass the activation through it, for use with `ji.wrap`:

        self.hidden = ji.Site("hidden", layer=0, neuron=32)    # in __init__
        x = self.hidden(x)                                     # x is [prompt, position, neuron]

    Args:
        name: Sites of different layers share a name, and then have a `layer` axis.
        layer: Left out, the site has no `layer` axis.
        sizes: The name and size of each axis after prompt and position, in order. An attention
            pattern ends in `key_position=None`, which is as long as the prompt.
    """

    def __init__(self, name: str, *, layer: int | None = None, **sizes: int | None) -> None:
        sites.check_declared(name, layer, sizes)
        self.name, self.layer = name, None if layer is None else int(layer)
        self.sizes: AxisSizes = tuple((axis, size and int(size)) for axis, size in sizes.items())
        # What a sweep may skip depends on these. The defaults let it skip nothing.
        self.is_before_mixing = False  # whether no other token has reached it within its stage
        self.is_read_by_later_tokens = True  # within its stage
        self.is_sparse = False  # whether most of it is 0, so that many cells will change nothing

    @classmethod
    def before_mixer(cls, name: str, **sizes: int | None) -> Self:
        """Declare a site of a block that later tokens read, such as the keys."""
        site = cls(name, **sizes)
        site.is_before_mixing = True
        return site

    @classmethod
    def own_token(cls, name: str, *, is_before_mixing: bool = False, **sizes: int | None) -> Self:
        """Declare a site of a block whose value reaches only its own token there."""
        site = cls(name, **sizes)
        site.is_before_mixing, site.is_read_by_later_tokens = is_before_mixing, False
        return site

    @classmethod
    def sparse(cls, name: str, **sizes: int | None) -> Self:
        """Declare a site that reaches only its own token, and is 0 for most of its units."""
        site = cls.own_token(name, is_before_mixing=False, **sizes)
        site.is_sparse = True
        return site

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes of its value, within one layer."""
        return ("prompt", "position", *dict(self.sizes))

    def __call__(self, value: Array, tap: Tap | None = None) -> Array:
        """Return `value`, or what an edit makes of it. A module of your own gives no `tap`."""
        if tap is not None:
            return tap(self.name, value)
        visit = _visitor.get()
        return value if visit is None else visit(self, value)


Visitor = Callable[[Site, Array], Array]
_visitor = contextvars.ContextVar[Visitor | None]("visitor", default=None)


@contextlib.contextmanager
def visiting_sites(visit: Visitor) -> Iterator[None]:
    """Have `visit` see every site that is called without a tap, as those of a user's module are."""
    token = _visitor.set(visit)
    try:
        yield
    finally:
        _visitor.reset(token)


def sites_in(module: nnx.Module) -> list[Site]:
    """List the sites that a module and its submodules declare."""
    return [node for _, node in nnx.iter_modules(module) if isinstance(node, Site)]
