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
LONGEST_RUN = 4  # of one expert's blocks, which a CPU takes in one step

Blocks = Float[Array, "block size features"]
Matrices = Float[Array, "expert in out"]


def block_shape(rows: int, experts: int) -> tuple[int, int]:
    """Choose the number of blocks and their size. They hold at most 1.5 times the rows."""
    size = min(rows // (2 * experts) + 1, LARGEST_BLOCK)
    return (rows + experts * (size - 1)) // size, size


class Groups(NamedTuple):
    """Where each row lies once the rows are sorted into blocks."""

    expert: Int[Array, " block"]
    rows: Int[Array, "block size"]  # a place that holds no row has row 0, and is never read back
    places: Int[Array, " row"]  # of each row, among all the blocks' places
    blocks_each: Int[Array, " expert"]  # how many blocks each expert has. The rest are filler.

    @classmethod
    def of(cls, expert_of_row: Int[Array, " row"], experts: int) -> "Groups":
        count = len(expert_of_row)
        blocks, size = block_shape(count, experts)
        rows_each = jnp.bincount(expert_of_row, length=experts)
        filler = -rows_each % size
        order = jnp.argsort(expert_of_row)
        places = jnp.arange(count) + (filler.cumsum() - filler)[expert_of_row[order]]
        rows = jnp.zeros(blocks * size, order.dtype).at[places].set(order).reshape(blocks, size)
        places = jnp.zeros_like(order).at[order].set(places)
        return cls(expert_of_row[rows[:, 0]], rows, places, (rows_each + filler) // size)

    def times(
        self, x: Float[Array, "token in"], matrices: Float[Array, "expert in out"]
    ) -> Float[Array, "row out"]:
        """Multiply the rows by their matrices. Consecutive rows may share one token of `x`."""
        blocks = x[self.rows // (len(self.places) // len(x))]
        products = jax.lax.platform_dependent(
            blocks, matrices, cpu=self._run_by_run, default=self._several_at_once
        )
        return products.reshape(-1, matrices.shape[-1])[self.places]

    def _several_at_once(self, blocks: Blocks, matrices: Matrices) -> Blocks:
        # Without the checkpoint, a backward pass would keep a copy of each block's matrix.
        @jax.checkpoint
        def one_block(block: tuple[Array, Array]) -> Array:
            expert, inputs = block
            return product("ni,io->no", inputs, matrices[expert])

        together = min(max(ENTRIES_IN_A_STEP * len(matrices) // matrices.size, 1), len(blocks))
        return jax.lax.map(one_block, (self.expert, blocks), batch_size=together)

    def _run_by_run(self, blocks: Blocks, matrices: Matrices) -> Blocks:
        """A CPU's time goes on reading matrices, so it takes one expert's blocks in one product."""
        count, longest = len(blocks), min(LONGEST_RUN, len(blocks))
        ends = self.blocks_each.cumsum()[self.expert]
        numbers = jnp.arange(count)
        is_first = (numbers - ends + self.blocks_each[self.expert]) % longest == 0
        most_runs = min(len(matrices) + count // longest, count)
        (firsts,) = jnp.nonzero(is_first & (numbers < ends), size=most_runs, fill_value=count)
        lengths = jnp.clip(ends[firsts.clip(max=count - 1)] - firsts, 0, longest)
        shape = jax.eval_shape(partial(product, "bni,io->bno"), blocks[:longest], matrices[0])

        def multiply(length: int, first: Array) -> Blocks:
            if not length:
                return jnp.zeros(shape.shape, shape.dtype)
            run = jax.lax.dynamic_slice_in_dim(blocks, first, length)
            result = product("bni,io->bno", run, matrices[self.expert[first]])
            return jnp.pad(result, ((0, longest - length), (0, 0), (0, 0)))

        # The next run overwrites this one's padding.
        @jax.checkpoint
        def one_run(products: Blocks, run: tuple[Array, Array]) -> tuple[Blocks, None]:
            first, length = run
            result = jax.lax.switch(
                length, [partial(multiply, n) for n in range(longest + 1)], first
            )
            return jax.lax.dynamic_update_slice_in_dim(products, result, first, 0), None

        empty = jnp.zeros((count + longest, *shape.shape[1:]), shape.dtype)
        return jax.lax.scan(one_run, empty, (firsts, lengths))[0][:count]
