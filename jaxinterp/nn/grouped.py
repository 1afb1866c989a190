"""Multiply each row by the matrix of its own expert, and by no other.

The rows are sorted by expert and cut into blocks of one size, each of which has one expert. A loop
then multiplies each block by its expert's matrix. `jax.lax.ragged_dot` does this job on a TPU, but
on a CPU it multiplies every row by every matrix.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinterp.nn.products import product

LARGEST_BLOCK = 256  # rows
# An accelerator takes several blocks in one step, whose matrices may have so many entries in all.
ENTRIES_IN_A_STEP = 2**26


def block_shape(rows: int, experts: int) -> tuple[int, int]:
    """Choose the number of blocks and their size. They hold at most 1.5 times the rows."""
    size = min(rows // (2 * experts) + 1, LARGEST_BLOCK)
    return (rows + experts * (size - 1)) // size, size


class Groups(NamedTuple):
    """Where each row lies once the rows are sorted into blocks."""

    expert: Int[Array, " block"]
    rows: Int[Array, "block size"]  # a place that holds no row has row 0, and is never read back
    places: Int[Array, " row"]  # of each row, among all the blocks' places

    @classmethod
    def of(cls, expert_of_row: Int[Array, " row"], experts: int) -> "Groups":
        count = len(expert_of_row)
        blocks, size = block_shape(count, experts)
        rows_each = jnp.bincount(expert_of_row, length=experts)
        filler = -rows_each % size
        order = jnp.argsort(expert_of_row)
        places = jnp.arange(count) + (filler.cumsum() - filler)[expert_of_row[order]]
        rows = jnp.zeros(blocks * size, order.dtype).at[places].set(order).reshape(blocks, size)
        return cls(expert_of_row[rows[:, 0]], rows, jnp.zeros_like(order).at[order].set(places))

    def times(
        self, x: Float[Array, "token in"], matrices: Float[Array, "expert in out"]
    ) -> Float[Array, "row out"]:
        """Multiply the rows by their matrices. Consecutive rows may share one token of `x`."""
        rows_each = len(self.places) // len(x)

        # Without the checkpoint, a backward pass would keep a copy of each block's matrix.
        @jax.checkpoint
        def one_block(block: tuple[Array, Array]) -> Array:
            expert, inputs = block
            return product("ni,io->no", inputs, matrices[expert])

        every_block = partial(jax.lax.map, one_block)
        together = max(ENTRIES_IN_A_STEP * len(matrices) // matrices.size, 1)
        products = jax.lax.platform_dependent(
            (self.expert, x[self.rows // rows_each]),
            cpu=every_block,
            default=partial(every_block, batch_size=min(together, len(self.expert))),
        )
        return products.reshape(-1, matrices.shape[-1])[self.places]
