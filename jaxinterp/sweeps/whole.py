"""Run a tile of a wrapped module's sweep: one whole pass for each cell, vmapped over the cells."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinterp.engine import whole_passes
from jaxinterp.engine.step import Taps
from jaxinterp.nn.context import AnyArray
from jaxinterp.nn.wrapped import OUTPUT
from jaxinterp.sweeps.base_run import BaseRun
from jaxinterp.sweeps.tiles import FinalStates, Tile, TileRunner


class WholePassRunner(TileRunner):
    def resumes_from(self, entries: set[int]) -> set[int]:
        return set()

    def run(self, base: BaseRun, tile: Tile) -> FinalStates:
        network, edit, slots = base.network, base.edit, base.slots([0])
        assert base.run.edits is not None
        stages = range(-1, network.spec.layers + 1)
        background = {stage: base.run.edits.ops(stage, slots) for stage in stages}

        def taps_of(cell: int, stage: int) -> Taps:
            cells = np.full(len(slots), cell)
            ops = tuple(
                edit.op(site, stage, slots, base.cells.parts(cells, site, stage, slots))
                for site in filter(base.cells.have_site, edit.sites)
                if stage in edit.region.stages[site]
            )
            return Taps(background[stage], ops=ops, record=(OUTPUT,) * (stage == stages[-1]))

        # Every cell has ops at the same places. Arrays that they share are not copied for each.
        cells = np.resize(tile.cells, tile.most_cells)
        by_cell = [{stage: taps_of(cell, stage) for stage in stages} for cell in cells]
        leaves = list(zip(*map(jax.tree.leaves, by_cell), strict=True))
        axes = [None if all(x is each[0] for x in each) else 0 for each in leaves]
        stacked = [x[0] if a is None else np.stack(x) for x, a in zip(leaves, axes, strict=True)]

        def scored_logits(arrays: list[AnyArray]) -> Array:
            taps = jax.tree.unflatten(jax.tree.structure(by_cell[0]), arrays)
            return whole_passes.run(network, base.batch, taps)[stages[-1], OUTPUT][
                :, base.scored_offsets
            ]

        logits = jax.vmap(scored_logits, (axes,), 1, axis_size=len(cells))(stacked)
        every = base.slots([0] * len(cells))
        flat = jnp.reshape(logits, (len(logits), -1, network.spec.vocab))
        return FinalStates(flat, every.take(base.scored_slots(every)))
