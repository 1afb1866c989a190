"""Define what a stage is given beside its input: where its tokens stand, the past, and the tap."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxinterp.nn.site import Tap

# What the host prepares for jitted code is often NumPy's.
AnyArray = Array | np.ndarray

Stream = Float[Array, "prompt slot embed"]
Streams = Float[Array, "node prompt slot embed"]  # one for each head or other part that reads one
Heads = Float[Array, "prompt slot head head_dim"]

FILLER = -1  # the run of a slot that only fills out a shape
PAST = -2  # the run of a key that an earlier pass computed

# What one layer's mixer keeps of each token for later ones, such as its key and its value: any
# pytree of arrays [prompt, head, token, size]. The engine only ever cuts and joins them by token.
LayerPast: TypeAlias = PyTree[Float[Array, "prompt head token size"]]
PAST_POINT = "past"  # the point at which a tap sees the `LayerPast` of the slots themselves


class Places(NamedTuple):
    """Where some tokens stand. Who attends to whom follows from it, so no mask is ever stored."""

    position: Int[AnyArray, "prompt token"]  # within its own prompt; negative at padding
    column: Int[AnyArray, " token"]  # within the padded batch
    branch: Int[AnyArray, " token"]  # 0 in the prompt; each teacher-forced answer has its own
    run: Int[AnyArray, " token"]  # slots attend only to slots of their own run
    start: Int[AnyArray, " token"]  # and to the past's columns before this one

    def take(self, tokens: Int[AnyArray, " kept"]) -> "Places":
        return jax.tree.map(lambda field: field[..., tokens], self)

    def sees(self, keys: "Places", window: int | None) -> Bool[Array, "prompt token key"]:
        query = jax.tree.map(lambda field: field[..., None], self)
        same_run = keys.run == query.run
        in_past = (keys.run == PAST) & (keys.column < query.start)
        earlier = in_past | (same_run & (keys.column < query.column))
        on_path = (keys.branch == 0) | (keys.branch == query.branch)
        seen = earlier & on_path & (keys.position[:, None] >= 0)
        if window is not None:
            seen &= query.position - keys.position[:, None] < window
        # Every token sees itself, which keeps padding finite too.
        return seen | (same_run & (keys.column == query.column))


class Visibility(NamedTuple):
    """The places of the tokens being computed (the slots), and of all that they may attend to."""

    slots: Places
    keys: Places  # the past's, if there is one, and then the slots' own

    @classmethod
    def causal(cls, prompts: int, length: int) -> "Visibility":
        """Prompts of one length, with no past."""
        columns, zeros = jnp.arange(length), jnp.zeros(length, int)
        places = Places(jnp.broadcast_to(columns, (prompts, length)), columns, zeros, zeros, zeros)
        return cls(places, places)


@jax.tree_util.register_static
@dataclass(frozen=True)
class LoneSlots:
    """A promise that each slot sees only itself and the past. It is known while tracing."""


class Context(NamedTuple):
    view: Visibility
    tap: Tap
    past: LayerPast | None = None
    keep: Int[AnyArray, " kept"] | None = None  # the only slots whose output is needed
    lone_slots: LoneSlots | None = None  # narrowing drops it, since slots and keys then differ

    def narrowed(self, *streams: Stream) -> tuple["Context", list[Stream]]:
        """Narrow this context and some streams to the slots in `keep`."""
        if self.keep is None:
            return self, list(streams)
        view = Visibility(self.view.slots.take(self.keep), self.view.keys)
        context = Context(view, self.tap.at_slots(self.keep), self.past)
        return context, [stream[:, self.keep] for stream in streams]
