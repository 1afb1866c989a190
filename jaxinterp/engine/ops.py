"""Apply edits inside a jitted stage. An op is one edit at one site and stage.

An op's site and type are static and the rest is data, so new indices or values compile nothing. Its
arrays broadcast against the site's value, which is [prompt, slot, *features].
"""

from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxinterp.engine.functions import UserFunction
from jaxinterp.nn.context import AnyArray
from jaxinterp.nn.network import STATIC
from jaxinterp.nn.products import einsum, wide

Kept = Int[AnyArray, " kept"]


def _at_slots(array: AnyArray, slots: Kept) -> Array:
    """An array [prompt, slot or 1, ...] at some of the slots."""
    array = jnp.asarray(array)
    return array[:, slots] if array.shape[1] > 1 else array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operand:
    """The values that an op sets, adds or multiplies by, and where each slot finds its own."""

    table: Float[AnyArray, "prompt entry *features"]
    # Left out, the table has one entry for all slots or one for each.
    entries: Int[AnyArray, "prompt slot"] | None = None
    keys: Int[AnyArray, " key"] | None = None  # likewise along key_position

    def gathered(self) -> Array:
        table = jnp.asarray(self.table)
        if self.entries is not None:
            table = table[jnp.arange(len(table))[:, None], self.entries]
        return table if self.keys is None else table[..., self.keys]

    def at_neurons(self, neurons: Int[AnyArray, " slot"]) -> "Operand":
        """Each slot's value for one neuron of its own, as [prompt, slot]."""
        table = jnp.asarray(self.table)
        entries = 0 if self.entries is None else self.entries
        return Operand(table[jnp.arange(len(table))[:, None], entries, neurons % table.shape[2]])

    def at_slots(self, slots: Kept) -> "Operand":
        if self.entries is None:
            return replace(self, table=_at_slots(self.table, slots))
        return replace(self, entries=_at_slots(self.entries, slots))


@dataclass(frozen=True)
class Op:
    """Replaces a site's value by `edited(value)` inside a mask."""

    site: str = field(metadata=STATIC)
    mask: Bool[AnyArray, "prompt slot *features"] | None  # None for everywhere

    def __call__(self, x: Array) -> Array:
        new = self.edited(x)
        return new if self.mask is None else jnp.where(self.mask, new, x)

    def edited(self, x: Array) -> Array:
        """The value that it gives inside its mask."""
        raise NotImplementedError

    def at_slots(self, slots: Kept) -> Self:
        return self if self.mask is None else replace(self, mask=_at_slots(self.mask, slots))

    def at_neurons(self, neurons: Int[AnyArray, " slot"]) -> Self:
        """The op for a value [prompt, slot] that holds one neuron of its own in each slot."""
        raise NotImplementedError

    def with_fields(self, **fields: Array) -> Self:
        return replace(self, **fields)  # type: ignore[arg-type]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InParts(Op):
    """One edit whose tokens take their values in several ways. All parts read the same input."""

    parts: tuple[Op, ...]

    @classmethod
    def of(cls, parts: tuple[Op, ...]) -> "InParts":
        return cls(parts[0].site, reduce(or_, (part.mask for part in parts)), parts)

    def edited(self, x: Array) -> Array:
        new = x
        for part in self.parts:
            new = jnp.where(jnp.asarray(part.mask), part.edited(x), new)
        return new

    def at_slots(self, slots: Kept) -> "InParts":
        return InParts.of(tuple(part.at_slots(slots) for part in self.parts))

    def at_neurons(self, neurons: Int[AnyArray, " slot"]) -> "InParts":
        return InParts.of(tuple(part.at_neurons(neurons) for part in self.parts))

    def with_fields(self, **fields: Array) -> "InParts":
        return InParts.of(tuple(part.with_fields(**fields) for part in self.parts))


@dataclass(frozen=True)
class Arithmetic(Op):
    """An op that has values of its own to set, add or multiply by."""

    operand: Operand

    def at_slots(self, slots: Kept) -> Self:
        return replace(super().at_slots(slots), operand=self.operand.at_slots(slots))

    def at_neurons(self, neurons: Int[AnyArray, " slot"]) -> Self:
        return replace(self, operand=self.operand.at_neurons(neurons))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Set(Arithmetic):
    """The op of `patch`, `mean`, `zero` and `project_out`."""

    # Orthonormal directions. Only the part of the value within their span is replaced.
    basis: Float[Array, "direction feature"] | None = None
    weight: Operand | None = None  # the new value's share. Left out, it is all.

    def edited(self, x: Array) -> Array:
        new = jnp.broadcast_to(self.operand.gathered().astype(x.dtype), x.shape)
        if self.basis is not None:
            along = einsum("...e,de->...d", new - x, self.basis)
            new = x + einsum("...d,de->...e", along, self.basis)
        if self.weight is not None:
            weight = self.weight.gathered().astype(wide(x.dtype))
            new = (1 - weight) * x + weight * new
        return new.astype(x.dtype)

    def at_slots(self, slots: Kept) -> Self:
        weight = None if self.weight is None else self.weight.at_slots(slots)
        return replace(super().at_slots(slots), weight=weight)

    def at_neurons(self, neurons: Int[AnyArray, " slot"]) -> Self:
        weight = None if self.weight is None else self.weight.at_neurons(neurons)
        return replace(super().at_neurons(neurons), weight=weight)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Add(Arithmetic):
    def edited(self, x: Array) -> Array:
        return x + self.operand.gathered().astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scale(Arithmetic):
    def edited(self, x: Array) -> Array:
        return x * self.operand.gathered().astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Noise(Arithmetic):
    """Adds its operand times a normal draw. Stored results rest on the draws: never change them.

    Each token has a random key of its own, so a draw does not depend on which slot computes it.
    """

    stream: UInt32[AnyArray, " 3"]  # the seed, and numbers for the site and the stage
    rows: Int[AnyArray, " prompt"]  # each prompt's index among all prompts
    positions: Int[AnyArray, "prompt slot"]
    key_positions: Int[AnyArray, "prompt key"] | None  # at a site that has keys

    def edited(self, x: Array) -> Array:
        root = reduce(jax.random.fold_in, self.stream, jax.random.key(0, impl="threefry2x32"))

        def draw(indices: tuple[AnyArray, ...], shape: tuple[int, ...]) -> Array:
            return jax.random.normal(reduce(jax.random.fold_in, indices, root), shape, jnp.float32)

        def token(row: AnyArray, position: AnyArray, keys: AnyArray | None) -> Array:
            if keys is None:
                return draw((row, position), x.shape[2:])
            by_key = jax.vmap(lambda key: draw((row, position, key), x.shape[2:-1]), out_axes=-1)
            return by_key(keys)

        prompt = jax.vmap(token, (None, 0, None))
        draws = jax.vmap(prompt)(self.rows, self.positions, self.key_positions)
        return (x + self.operand.gathered() * draws).astype(x.dtype)

    def at_slots(self, slots: Kept) -> Self:
        return replace(super().at_slots(slots), positions=jnp.asarray(self.positions)[:, slots])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Apply(Op):
    """A user's function. It sees the prompt's slots together, and each later one alone."""

    fn: UserFunction = field(metadata=STATIC)
    prompt_slots: int = field(metadata=STATIC)  # how many slots come first as the prompt
    reaches_following: bool = field(metadata=STATIC)
    valid: Bool[AnyArray, "prompt slot"]  # false at padding

    def edited(self, x: Array) -> Array:
        width = self.prompt_slots
        x = jnp.where(jnp.expand_dims(self.valid, range(2, x.ndim)), x, 0)
        new = x
        if width:
            keys = slice(width if "key_position" in self.fn.takes else None)
            new = new.at[:, :width, ..., keys].set(self.fn(x[:, :width, ..., keys]))
        if self.reaches_following and x.shape[1] > width:
            each = jax.vmap(self.fn, 1, 1)(x[:, width:, None])
            new = new.at[:, width:].set(each[:, :, 0])
        return new


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneNeuron:
    """An op on `mlp_post` that changes one neuron in each slot. Its mask is [prompt, slot]."""

    op: Op
    neurons: Int[AnyArray, " slot"]

    def amounts(self, old: Float[Array, "prompt slot"]) -> Float[Array, "prompt slot"]:
        """How far each slot's neuron moves from its old value."""
        return self.op.at_neurons(self.neurons)(old) - old
