"""Treat groups of a sweep's cells as cells themselves, so that a tile patches each group at once.

The cells of a group differ only along one axis, as the neurons of one layer at one position do. So
a group is one of its cells with an array of indices along that axis, and making its mask takes the
host no longer than making one cell's.
"""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxinterp.engine.binding import Parts
from jaxinterp.engine.slots import Slots
from jaxinterp.resolve.indices import Mask
from jaxinterp.sweeps.cells import CellNumbers, Cells

LARGEST_GROUP = 64
FEWEST_UNITS = 128  # Fewer are heads, each of which matters too much for a group to say anything.

Members = Int[np.ndarray, "group member"]  # numbers of cells. A short group repeats some.


def grouped_axis(cells: Cells) -> str | None:
    """Choose the axis along which cells are grouped. Experts never are, since they compete."""
    sizes = {axis: len(cells.coords[axis]) for axis in cells.unit_axes if axis != "expert"}
    axis = max(sizes, key=sizes.__getitem__, default=None)
    return axis if axis is not None and sizes[axis] >= FEWEST_UNITS else None


def deal(cells: Cells, chosen: CellNumbers) -> list[CellNumbers]:
    """Deal some cells into random groups, which are the same in every call."""
    axis = grouped_axis(cells)
    if axis is None or not len(chosen):
        return list(chosen[:, None])
    chosen = np.random.default_rng(0).permutation(chosen)
    stride = np.prod(cells.shape[list(cells.coords).index(axis) + 1 :], dtype=int)
    rows = chosen - stride * cells.index(chosen, axis)  # the first cell along the axis
    order = np.argsort(rows, kind="stable")
    alike = np.split(chosen[order], np.flatnonzero(np.diff(rows[order])) + 1)
    return [
        group for some in alike for group in np.array_split(some, -(-len(some) // LARGEST_GROUP))
    ]


@dataclass(frozen=True, kw_only=True)
class GroupedCells(Cells):
    """A cell here is a group. `coords` and `shape` are still those of the sweep's own cells."""

    axis: str
    first: CellNumbers  # one cell of each group
    units: Members  # the indices along `axis` that each group edits

    @classmethod
    def of(cls, cells: Cells, groups: list[CellNumbers]) -> Self:
        members: Members = np.stack([np.resize(group, LARGEST_GROUP) for group in groups])
        axis = grouped_axis(cells)
        assert axis is not None
        own_fields = {"axis": axis, "first": members[:, 0], "units": cells.along(members, axis)}
        reach = {name: getattr(cells, name)[members].min(1) for name in ("entry", "start")}
        flags = {name: getattr(cells, name)[members].any(1) for name in ("live", "measured")}
        fields: dict[str, Any] = vars(cells) | reach | flags | own_fields
        return cls(**fields)

    def __len__(self) -> int:
        return len(self.first)

    @property
    def unit_axes(self) -> list[str]:
        return [axis for axis in super().unit_axes if axis != self.axis]

    def index(self, cells: CellNumbers, axis: str) -> CellNumbers:
        return super().index(self.first[cells], axis)

    def parts(
        self, cells: CellNumbers, site: str, stage: int, slots: Slots, *, at_unit: bool = False
    ) -> Parts:
        sizes = self.regions[0].layout(site).sizes_at(stage)
        shape = tuple(size or 1 if axis == self.axis else 1 for axis, size in sizes.items())
        # A layer that lacks the axis has none of these cells, so no unit is in range there.
        units = self.units[np.maximum(cells, 0)] if self.axis in sizes else np.ones((1, 1), int)
        whole = super().parts(cells, site, stage, slots)
        return {anchor: _at_units(mask, units, shape) for anchor, mask in whole.items()}


@jax.jit(static_argnums=2)
def _at_units(mask: Mask, units: Int[np.ndarray, "slot member"], shape: tuple[int, ...]) -> Array:
    """Narrow a mask to each slot's units, on the device, since the result can be large."""
    flags = jnp.zeros((len(units), max(shape)), bool)
    flags = flags.at[jnp.arange(len(units))[:, None], units].set(True, mode="drop")
    return flags.reshape(1, len(units), *shape) & mask
