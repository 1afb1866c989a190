"""Send batches of nodes through the frozen model: size them, lay them out and take them back."""

import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxinterp.engine import devices
from jaxinterp.engine.jobs import Job, MemoryNeed
from jaxinterp.errors import InputError, size_text
from jaxinterp.graphs.freezing import FrozenBlock, FrozenModel
from jaxinterp.graphs.vectors import Targets
from jaxinterp.nn.frozen import Rows
from jaxinterp.nn.sharding import split_work

STREAM_COPIES = 8  # what a frozen block holds of one token while it runs, in units of the stream
WEIGHT_READS = 4  # a batch has this many times the tokens that take as long as reading the weights


def batch_need(
    model: FrozenModel, job: Job, positions: int, kept: int = 0, nodes: int | None = None
) -> Callable[[int], MemoryNeed]:
    """Give the need of one node whose stream has so many positions, with `kept` numbers at each.

    If the number of `nodes` is given, they are split evenly, so that little work goes on filler.
    """
    token_bytes = model.embedded.dtype.itemsize
    working = positions * token_bytes * STREAM_COPIES * model.network.spec.width
    size = max(WEIGHT_READS * devices.current().weight_read_tokens // positions, 1)
    size = size if nodes is None else math.ceil(nodes / math.ceil(nodes / size))
    need = MemoryNeed(positions * token_bytes * kept, working, size=size)
    if need.total > job.budget:
        raise too_little_memory(need.total - job.budget)
    return lambda _: need


def too_little_memory(lacking: int) -> InputError:
    return InputError(
        f"This prompt's graph needs at least {size_text(lacking)} more than the memory budget. "
        "Raise memory=, or use a shorter prompt."
    )


@jax.jit(static_argnums=(0, 3))
def placed(
    mesh: Mesh | None, vectors: Float[Array, "row embed"], at: Int[Array, " row"], positions: int
) -> Rows:
    """Make for each row a stream that has its vector at one position, and 0 elsewhere."""
    is_there = jax.nn.one_hot(at, positions, dtype=bool)
    return split_work(mesh, jnp.where(is_there[..., None], vectors[:, None], 0))


def gradients_of(model: FrozenModel, batch: Targets) -> Iterator[tuple[int, Rows]]:
    """Yield each lower layer, down to the embedding at -1, with the gradients at its output."""
    mesh, top, count = model.network.mesh, int(batch.layers.max()), len(model.layers)

    def readers_in(layer: int) -> np.ndarray:
        return np.where(batch.layers[:, None] == layer, batch.readers, 0)

    gradient = placed(mesh, readers_in(count), batch.positions, model.positions)
    for layer in reversed(range(min(top + 1, count))):
        if layer < top:
            yield layer, gradient
        block = model.layers[layer].block
        gradient = _back(mesh, block, gradient, readers_in(layer), batch.positions)
    yield -1, gradient


@jax.jit(static_argnums=0)
def _back(
    mesh: Mesh | None, block: FrozenBlock, gradient: Rows, readers: Array, positions: Array
) -> Rows:
    """Take gradients back through a block, and start those of the nodes that lie in it."""
    _, pull = jax.vjp(block, jnp.zeros_like(gradient))
    return pull((placed(mesh, readers, positions, gradient.shape[1]), gradient))[0]
