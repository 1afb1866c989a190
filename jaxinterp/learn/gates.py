"""An edit of many cells at once, in which each cell has a gate from 0 (off) to 1 (on)."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxinterp.engine.binding import Parts
from jaxinterp.engine.ops import Op
from jaxinterp.engine.slots import Slots
from jaxinterp.nn.context import AnyArray
from jaxinterp.nn.network import STATIC
from jaxinterp.nn.products import einsum, wide
from jaxinterp.resolve.requests import over_features
from jaxinterp.sweeps.base_run import BaseRun
from jaxinterp.sweeps.cells import Piece

Gates = Float[AnyArray, " cell"]
NO_CELL = -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Piece:
    """The cells that lie in one region at one site and stage."""

    op: Op  # the edit of all of them
    cells: Int[AnyArray, "position *features"]  # an axis that is not swept has size 1
    at_position: Bool[AnyArray, "prompt slot position"]

    def moved(self, start: Array, target: Array, gates: Gates) -> Array:
        by_cell = jnp.where(self.cells == NO_CELL, 0, gates[self.cells])
        share = einsum("bsp,p...->bs...", self.at_position.astype(by_cell.dtype), by_cell)
        # Two positions may be one token, which is then still edited once.
        share = jnp.minimum(share, 1)
        assert self.op.mask is not None
        return jnp.where(self.op.mask, (1 - share) * start + share * target, start)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gated(Op):
    """Each entry moves towards its edited value by its gate. Cells that overlap add no more.

    With `keep`, all cells are edited, and each entry moves back by its gate.
    """

    pieces: tuple[_Piece, ...]
    gates: Gates
    keep: bool = field(metadata=STATIC)

    def edited(self, x: Array) -> Array:
        new = x.astype(wide(x.dtype))
        editing = jnp.ones_like(self.gates) if self.keep else self.gates
        for piece in self.pieces:
            new = piece.moved(new, piece.op(x), editing)
        if self.keep:
            for piece in self.pieces:
                new = piece.moved(new, x, self.gates)
        return new.astype(x.dtype)


def gated_ops(
    gates: Gates, base: BaseRun, stage: int, slots: Slots, keep: bool = False
) -> tuple[Op, ...]:
    """With gates of 0 and 1, they are the edit within the union of the cells that are on."""
    pieces: dict[str, list[_Piece]] = defaultdict(list)
    for piece in base.cells.pieces():
        if piece.stage != stage:
            continue
        site, cells = piece.site, _over_features(piece)
        for parts, columns in base.cells.joint_parts(piece, slots):
            op = base.edit.op(site, stage, slots, from_first_change(base, slots, parts))
            if columns is None:
                at_position = np.ones((1, 1, 1), bool)
            else:
                at_position = columns[:, None] == slots.columns[:, None]
            pieces[site].append(_Piece(op, cells, at_position))
    return tuple(Gated(site, None, tuple(own), gates, keep) for site, own in pieces.items())


# The edit within all cells, outside the union of those that are on.
kept_ops = partial(gated_ops, keep=True)


def from_first_change(base: BaseRun, slots: Slots, parts: Parts) -> Parts:
    """Clear the columns before any cell's first, for which no source has been read."""
    reached = slots.columns[None] >= base.cells.start.min()
    return {anchor: mask & over_features(reached, mask.ndim - 2) for anchor, mask in parts.items()}


def _over_features(piece: Piece) -> Int[np.ndarray, "position *features"]:
    """Lay the cells' numbers over all units of the swept axes."""
    sizes = piece.region.layout(piece.site).sizes_at(piece.stage).values()
    shape = [
        1 if each is None else size or 1 for each, size in zip(piece.units, sizes, strict=True)
    ]
    places = [[0] if units is None else units for units in piece.units]
    cells = np.full((len(piece.numbers), *shape), NO_CELL)
    cells[:, *np.ix_(*places)] = piece.numbers.reshape(len(cells), *map(len, places))
    return cells
