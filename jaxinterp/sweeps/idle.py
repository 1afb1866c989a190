"""Find the cells that leave a sparse site as it is, such as zeroing an expert that was not chosen.

The same goes for a dictionary's feature that is off. Which cells those are depends on the prompts,
so they are found from each chunk's unedited run.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool

from jaxinterp.engine.ops import Op
from jaxinterp.engine.step import Compiled, Taps, recorded
from jaxinterp.nn.dictionary import Features
from jaxinterp.nn.sharding import replicate
from jaxinterp.sweeps.base_run import BaseRun
from jaxinterp.sweeps.joint import CellPlaces, joint_ops


def changing_cells(base: BaseRun) -> Bool[np.ndarray, "cell prompt"]:
    """Flag where a cell's edit gives the site another value than it has in the unedited run.

    A cell that edits several layers is judged by that run in all of them: if the first of its edits
    changes nothing, the next sees the unedited values.
    """
    cells, slots = base.cells, base.slots([base.start])
    view, valid = slots.view(base.batch), base.batch.valid[:, slots.columns]
    changes = np.zeros((len(cells), len(base.rows)), bool)
    features: dict[tuple[str, int], Features] = {}
    for piece in sorted(cells.pieces(), key=lambda piece: (piece.site, piece.stage)):
        site, stage = piece.site, piece.stage
        if (site, stage) not in features:
            context = base.context(stage, slots, view, Taps(record=(site,)))
            Compiled(base.network.stage(stage))(base.input(stage, slots), context)
            features = {(site, stage): recorded(context)[site]}  # one layer's at a time
        for op, places in joint_ops(base, piece, slots):
            flags = _changes(base.network.mesh, op, features[site, stage], valid, places)
            changes[piece.numbers] |= np.asarray(flags)
    return changes


@jax.jit(static_argnums=0)
def _changes(
    mesh: Mesh | None,
    op: Op,
    features: Features,
    valid: Bool[np.ndarray, "prompt slot"],
    places: CellPlaces,
) -> Bool[Array, "position unit prompt"]:
    return replicate(mesh, places.by_cell(op(features) != features, valid, jnp.any))
