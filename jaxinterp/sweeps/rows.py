"""Lay a sweep's cells along the batch, so that each row generates under its own cell's edit.

A tile lays cells along the positions, where they share one past. Generated tokens differ from cell
to cell, so here each row is one prompt under one cell, and has a cache of its own.
"""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int

from jaxinterp.engine.binding import BoundEdit, BoundEdits
from jaxinterp.engine.ops import Op
from jaxinterp.engine.slots import Slots
from jaxinterp.resolve.indices import Mask
from jaxinterp.sweeps.cells import Cells


@dataclass(frozen=True)
class RowEdits:
    """The background and each row's cell. They are the `forward.Edits` of a pass."""

    background: BoundEdits  # by row
    edit: BoundEdit  # by row
    cells: Cells  # by prompt
    prompt_of: Int[np.ndarray, " row"]
    cell_of: Int[np.ndarray, " row"]  # or -1 for the baseline
    first_column: int = 0  # since no two rows can be taken to share a start

    @property
    def needs_full_batch(self) -> bool:
        return bool(self.edit.functions) or self.background.needs_full_batch

    @property
    def sites(self) -> set[str]:
        return {*self.edit.sites, *self.background.sites}

    def n_bytes(self, length: int) -> int:
        return self.background.n_bytes(length) + self.edit.n_bytes(length)

    def take(self, rows: np.ndarray) -> "RowEdits":
        return replace(
            self,
            background=self.background.take(rows),
            edit=self.edit.take(rows),
            prompt_of=self.prompt_of[rows],
            cell_of=self.cell_of[rows],
        )

    def ops(self, stage: int, slots: Slots) -> tuple[Op, ...]:
        ops = list(self.background.ops(stage, slots))
        distinct, places = np.unique(self.cell_of, return_inverse=True)

        def by_row(mask: Mask) -> Mask:
            by_cell = mask.reshape(len(mask), len(distinct), len(slots), *mask.shape[2:])
            return by_cell[self.prompt_of % len(mask), places]

        for site in self.edit.sites:
            if self.cells.touched(distinct[distinct >= 0], site, stage).any():
                repeated = _Repeated.of_slots(slots, len(distinct))
                parts = self.cells.parts(np.repeat(distinct, len(slots)), site, stage, repeated)
                parts = {anchor: by_row(mask) for anchor, mask in parts.items()}
                ops.append(self.edit.op(site, stage, slots, parts))
        return tuple(ops)


@dataclass(frozen=True)
class _Repeated(Slots):
    """Some slots once for each cell, for writing out masks. Each copy has the same keys."""

    keys: Int[np.ndarray, " key"]

    @classmethod
    def of_slots(cls, slots: Slots, count: int) -> "_Repeated":
        copies = slots.take(np.tile(np.arange(len(slots)), count))
        return cls(copies.columns, copies.run, copies.start, slots.past, slots.key_columns)

    @property
    def key_columns(self) -> np.ndarray:
        return self.keys
