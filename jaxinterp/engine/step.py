"""Run one stage as one jitted call, with the `Taps` that edit and record inside it.

The stage's module passes each site's value to the taps. They apply their ops, note what is to be
recorded, and may swap in a value of the unedited run so that the work before it is skipped.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxinterp.engine.ops import Add, Kept, OneNeuron, Op, Operand, Set
from jaxinterp.nn import shortcuts
from jaxinterp.nn.block import Block
from jaxinterp.nn.context import AnyArray, Context
from jaxinterp.nn.dictionary import AFTER_AUTOENCODERS
from jaxinterp.nn.network import STATIC, Network, Packed
from jaxinterp.nn.products import wide
from jaxinterp.nn.rank_one import RankOne
from jaxinterp.nn.sharding import split_work
from jaxinterp.nn.site import Tap

# Recorded where a `OneNeuron` is applied: each slot's amount, and its unit's output vector.
NEURON_CHANGE = "neuron_change"
SUM = "sum:"  # starts the name under which a `SiteSum` is recorded

ByPoint = dict[str, Float[Array, "prompt column *features"]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SiteSum:
    """Sums a site's value inside a mask, for each slot. Its stage must not narrow its slots."""

    site: str = field(metadata=STATIC)
    point: str = field(metadata=STATIC)  # where the result is recorded
    mask: Bool[AnyArray, "prompt slot *features"]

    def __call__(self, value: Array) -> Float[Array, "prompt slot"]:
        return jnp.where(self.mask, value, 0).sum(range(2, value.ndim), wide(value.dtype))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Taps(Tap):
    """All that happens at the points of one stage. At each point it happens in this order."""

    background: tuple[Op, ...] = ()
    note: tuple[str, ...] = field(default=(), metadata=STATIC)  # points to record before `ops`
    # Values of the unedited run, which stand in for the computed ones. XLA then drops the work
    # that led to them, so a stage in effect starts at the edited site.
    known: ByPoint = field(default_factory=dict)
    ops: tuple[Op, ...] = ()
    record: tuple[str, ...] = field(default=(), metadata=STATIC)  # and those to record after
    sums: tuple[SiteSum, ...] = ()

    unedited_values: ByPoint = field(default_factory=dict)  # for the difference form
    columns: Int[AnyArray, " slot"] | None = None  # of each slot, in those and in `known`
    one_neuron: OneNeuron | None = None  # needs `known` to hold the block's points for it
    rank_one: RankOne | None = None  # the stage's input again, in a form that is cheaper to project
    recorded: dict[str, Any] = field(default_factory=dict)  # filled in as the stage runs

    def wants(self, point: str) -> bool:
        summed = (each.site for each in self.sums)
        return point in (*self.note, *self.record, *summed) or self.edits(point)

    def edits(self, point: str) -> bool:
        return any(op.site == point for op in (*self.background, *self.ops))

    def __call__(self, point: str, value: Any) -> Any:
        value = _applied(self.background, point, value)
        if point in self.note:
            self.recorded[point] = value
        if point in self.known:
            value = self.known[point][:, self.columns]
        value = _applied(self.ops, point, value)
        if (site := point.removesuffix(AFTER_AUTOENCODERS)) in self.record:
            self.recorded[site] = value
        self.recorded.update({each.point: each(value) for each in self.sums if each.site == site})
        return value

    def unedited(self, point: str) -> Array | None:
        if point not in self.unedited_values:
            return None
        kept = self.unedited_values[point]
        # A single column is broadcast over the slots, which costs a device nothing.
        return kept if kept.shape[1] == 1 else kept[:, self.columns]

    def at_slots(self, slots: Kept) -> "Taps":
        return replace(
            self,
            background=tuple(op.at_slots(slots) for op in self.background),
            ops=tuple(op.at_slots(slots) for op in self.ops),
            columns=None if self.columns is None else self.columns[slots],
        )


class Slope(NamedTuple):
    """A site's value after the background, and the gradient with respect to it."""

    value: Float[Array, "prompt slot *features"]
    gradient: Float[Array, "prompt slot *features"]


def with_probes(taps: Taps, zeros: Mapping[str, Array]) -> Taps:
    """Add a zero at each of some sites. The gradient with respect to that zero is the site's."""
    probes = tuple(Add(site, None, Operand(zero)) for site, zero in zeros.items())
    return replace(taps, ops=probes + taps.ops)


def _applied(ops: tuple[Op, ...], point: str, value: Any) -> Any:
    for op in ops:
        if op.site == point:
            value = op(value)
    return value


@dataclass(frozen=True)
class Compiled:
    """A stage that runs as one jitted call. Its context's tap must be a `Taps`."""

    packed: Packed[Any]

    def __call__(self, x: Array, context: Context) -> Array:
        x, values = compiled_stage(self.packed, x, context)
        recorded(context).update(values)
        return x


def compiled(network: Network, first: int, last: int) -> dict[int, Compiled]:
    """Give the jitted stages from `first` to `last`, for `nn.transformer.forward`."""
    return {number: Compiled(network.stage(number)) for number in range(first, last + 1)}


def recorded(context: Context) -> dict[str, Any]:
    """Give what a stage's taps have recorded, by point."""
    assert isinstance(context.tap, Taps)
    return context.tap.recorded


def run_stage(packed: Packed[Any], x: Array, context: Context) -> tuple[Array, dict[str, Any]]:
    """Build a stage's module and call it. Gives its output, and what its taps recorded."""
    module, taps = packed.unpack(), context.tap
    assert isinstance(taps, Taps)
    taps = replace(taps, recorded={})
    if taps.rank_one is not None:
        products = shortcuts.products_of_rank_one(module, taps.rank_one)
        given = tuple(Set(point, None, Operand(value)) for point, value in products.items())
        taps = replace(taps, ops=given + taps.ops)
    if taps.one_neuron is not None:
        taps = _with_neuron_added(module, taps, taps.one_neuron, context.keep)
    x = module(split_work(packed.mesh, x), context._replace(tap=taps))
    return split_work(packed.mesh, x), taps.recorded


compiled_stage = jax.jit(run_stage)


def _with_neuron_added(block: Block, taps: Taps, edit: OneNeuron, keep: Kept | None) -> Taps:
    """Add each slot's one changed neuron or feature, as one row of its output matrix."""
    amounts = edit.amounts(taps.known[edit.op.site][:, taps.columns, edit.neurons])
    point = shortcuts.unit_output_point(block, edit.op.site)
    assert point is not None
    if (coder := block.coder(edit.op.site)) is not None:
        amounts = amounts * taps.known[coder.coding.scale_point][:, taps.columns, 0]
    vectors = shortcuts.unit_output_vectors(block, edit.op.site, edit.neurons).astype(amounts.dtype)
    kept = slice(None) if keep is None else keep
    taps.recorded[NEURON_CHANGE] = amounts[:, kept], vectors[kept]
    change = amounts[:, :, None] * vectors
    if point in taps.known:  # which may have heads
        change = change.reshape(*amounts.shape, *taps.known[point].shape[2:])
    return replace(taps, ops=(*taps.ops, Add(point, None, Operand(change))))
