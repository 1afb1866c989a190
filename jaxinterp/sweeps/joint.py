"""Apply all of a piece's cells as one op to the unedited run, and split the result by cell.

Attribution sums each cell's change times the gradient this way, and `idle` finds the cells that
change nothing.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from jaxinterp.engine.ops import Op
from jaxinterp.engine.slots import Slots
from jaxinterp.sweeps.base_run import BaseRun
from jaxinterp.sweeps.cells import Piece, Units, per_unit


class CellPlaces(NamedTuple):
    """Where the cells lie in a site's value."""

    # -1 where the run has no such token. None if `position` is not swept.
    slots: Int[np.ndarray, "prompt position"] | None
    units: Units

    def by_cell(
        self,
        values: Shaped[Array, "prompt slot *features"],
        counted: Bool[np.ndarray, "prompt slot"],
        combine: Callable[..., Array],
    ) -> Shaped[Array, "position unit prompt"]:
        """Take `jnp.sum` or `jnp.any` of each cell's entries in the counted slots."""
        nothing = jnp.zeros((), values.dtype)
        values = jnp.where(counted[:, :, None], per_unit(values, self.units, combine), nothing)
        if self.slots is None:
            values = combine(values, 1, keepdims=True)
        else:
            picked = values[jnp.arange(len(values))[:, None], self.slots]
            values = jnp.where(self.slots[:, :, None] >= 0, picked, nothing)
        return values.transpose(1, 2, 0)


def joint_ops(base: BaseRun, piece: Piece, slots: Slots) -> Iterator[tuple[Op, CellPlaces]]:
    """Yield the ops that stand for all of a piece's cells in one run of slots, with their cells."""
    for parts, columns in base.cells.joint_parts(piece, slots):
        cell_slots = None if columns is None else np.maximum(columns - slots.columns[0], -1)
        op = base.edit.op(piece.site, piece.stage, slots, parts)
        yield op, CellPlaces(cell_slots, piece.units)
