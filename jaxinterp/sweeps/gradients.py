"""First-order estimates of every cell: its change times the metric's gradient there."""

from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from jaxinterp.engine import costs
from jaxinterp.engine.backward import Slope, backward, spread
from jaxinterp.engine.jobs import Chunk, Job, Need
from jaxinterp.engine.metric import metric_with_gradient
from jaxinterp.engine.ops import Op
from jaxinterp.engine.readout import VOCAB_BLOCK, AnyHidden
from jaxinterp.engine.scoring import Scorer
from jaxinterp.nn.context import Context
from jaxinterp.nn.network import Network
from jaxinterp.nn.products import wide
from jaxinterp.nn.relevance import Rule
from jaxinterp.nn.sharding import replicate, to_host
from jaxinterp.sweeps.base_run import BaseRun, Keep
from jaxinterp.sweeps.changes import Columns, changing_columns
from jaxinterp.sweeps.joint import Places, joint_ops
from jaxinterp.sweeps.ledger import Ledger
from jaxinterp.sweeps.problem import Problem
from jaxinterp.sweeps.savings import extent


class _Seed(NamedTuple):
    """Where the backward pass begins."""

    baseline: Float[np.ndarray, " prompt"]
    gradient: AnyHidden


def estimate_cells(
    problem: Problem,
    ledger: Ledger,
    job: Job,
    share: float,
    rule: Rule,
    among: np.ndarray | None = None,
) -> None:
    """Fill the ledger for all prompts, or for those `among`."""
    network, cells, now = problem.network, problem.cells, ledger.progress
    lengths, seed = problem.scorer.batch.lengths, None
    changing = {
        site: changing_columns(problem.edit, problem.background, site)
        for site in problem.edit.sites
    }

    def done(rows: np.ndarray | slice) -> bool:
        return bool(now.done[:, rows].all() and now.baseline_done[rows].all())

    def hidden(chunk: Chunk) -> np.ndarray:
        return to_host(network.mesh, BaseRun(problem, chunk.rows, Keep(())).hidden())

    if problem.scorer.whole and not done(slice(None)):
        # A user's metric sees all prompts, so a first pass collects their last hidden states.
        every = job.gather(lengths, lambda n: need(problem, n), hidden, share / 3)
        seed, share = _seed(network, problem.scorer, every), 2 * share / 3
        seed = seed._replace(gradient=to_host(network.mesh, seed.gradient))
        ledger.write_baseline(ledger.rows, seed.baseline, np.full(len(lengths), np.nan))

    def work(chunk: Chunk) -> None:
        if done(chunk.own):
            return
        base = BaseRun(problem, chunk.rows, _keep(problem))
        if seed is None:
            own = _seed(network, base.scorer, base.hidden())
        else:
            own = _Seed(seed.baseline[chunk.rows], seed.gradient[chunk.rows])
        effects = _effects(base, changing, own.gradient, rule)[:, : chunk.real]
        rows, baseline = chunk.own, own.baseline[: chunk.real]
        ledger.write_baseline(rows, baseline, np.full(chunk.real, np.nan))
        values = np.where(cells.live[:, rows], effects, 0) + baseline
        ledger.write(np.arange(len(cells)), rows, np.where(cells.measured[:, rows], values, np.nan))

    job.run(lengths, lambda length: need(problem, length), work, share, among)


def need(problem: Problem, length: int) -> Need:
    network = problem.network
    keys, slots = extent(problem, length)
    # Reversing a stage keeps its forward values beside their gradients.
    working = costs.stage_bytes(network, slots, keys + slots, problem.tapped)
    logits = 12 * len(problem.scorer.columns) * VOCAB_BLOCK * problem.scorer.needs_vocab
    held, fast = _keep(problem).shares(problem, length, working)
    held += max(working, logits) + 12 * len(problem.cells)
    return Need(held, fast, together=problem.has_function)


def _keep(problem: Problem) -> Keep:
    layers = problem.network.spec.layers
    return Keep(range(int(problem.cells.entry.min(initial=layers)), layers + 1))


def _seed(network: Network, scorer: Scorer, hidden: AnyHidden) -> _Seed:
    return _Seed(*metric_with_gradient(network, scorer, hidden, None))


def _effects(
    base: BaseRun, changing: dict[str, Columns], seed: AnyHidden, rule: Rule
) -> Float[np.ndarray, "cell prompt"]:
    """Each cell's effect is summed on the device, and nothing is fetched until the end."""
    network, cells, rows, slots = base.network, base.cells, base.rows, base.slots([base.start])
    view, pieces = slots.view(base.batch), defaultdict(list)
    for site, stage, region, numbers in cells.pieces():
        pieces[site, stage].append((region, numbers))
    columns = np.minimum(slots.columns, base.batch.width)
    by_slot = {site: flags[rows][:, columns] for site, flags in changing.items()}

    def context_of(stage: int) -> Context:
        edited = tuple(site for site in changing if (site, stage) in pieces)
        return base.context(stage, slots, view, note=edited)

    gradient = spread(seed, base.scored, len(slots))
    first, found = min(base.keep.stages), []
    for stage, slopes in backward(
        network, first, gradient, lambda stage: base.input(stage, slots), context_of, rule
    ):
        for site, slope in slopes.items():
            for region, numbers in pieces[site, stage]:
                for op, places in joint_ops(base, region, site, stage, slots):
                    summed = _summed(network.mesh, op, slope, by_slot[site], places)
                    found.append((numbers, summed))
    effects = np.zeros((len(cells), len(rows)), wide(network.dtype))
    for numbers, summed in found:
        effects[numbers] += np.asarray(summed)
    return effects


@jax.jit(static_argnums=0)
def _summed(
    mesh: Mesh | None,
    op: Op,
    slope: Slope,
    changing: Bool[np.ndarray, "prompt slot"],
    places: Places,
) -> Float[Array, "position unit prompt"]:
    """An op's change times the gradient, summed within each cell of the swept axes."""
    change = (op(slope.value) - slope.value).astype(wide(slope.value.dtype))
    assert op.mask is not None
    effect = jnp.where(op.mask, change * slope.gradient, 0)
    return replicate(mesh, places.by_cell(effect, changing, jnp.sum))
