"""All of a region's cells as one op on the unedited run, and each cell's share of the result."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from jaxinterp.engine.ops import Op
from jaxinterp.engine.regions import Region
from jaxinterp.engine.slots import Slots
from jaxinterp.sweeps.base_run import BaseRun


class Places(NamedTuple):
    """Where the cells lie in a site's value. An axis that is not swept is None."""

    slots: Int[np.ndarray, "prompt position"] | None  # -1 where the run has no such token
    units: Int[np.ndarray, " unit"] | None

    def by_cell(
        self,
        values: Shaped[Array, "prompt slot *features"],
        counted: Bool[np.ndarray, "prompt slot"],
        reduce: Callable[..., Array],
    ) -> Shaped[Array, "position unit prompt"]:
        """`jnp.sum` or `jnp.any` of each cell's entries in the counted slots."""
        nothing = jnp.zeros((), values.dtype)
        units = 1 if self.units is None else values.shape[2]
        values = reduce(values.reshape(*values.shape[:2], units, -1), 3)
        if self.units is not None:
            values = values[:, :, self.units]
        values = jnp.where(counted[:, :, None], values, nothing)
        if self.slots is None:
            values = reduce(values, 1, keepdims=True)
        else:
            picked = values[jnp.arange(len(values))[:, None], self.slots]
            values = jnp.where(self.slots[:, :, None] >= 0, picked, nothing)
        return values.transpose(1, 2, 0)


def joint_ops(
    base: BaseRun, region: Region, site: str, stage: int, slots: Slots
) -> Iterator[tuple[Op, Places]]:
    """An op for each of `Cells.joint_masks`, with the cells that it serves. `slots` are one run."""
    cells = base.cells
    units = None if cells.unit_axis is None else np.asarray(cells.coords[cells.unit_axis])
    for mask, columns in cells.joint_masks(region, site, stage, slots):
        own = None if columns is None else np.maximum(columns - slots.columns[0], -1)
        yield base.edit.op(site, stage, slots, mask), Places(own, units)
