"""Estimate every cell to first order, as its change times the metric's gradient there."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from jaxinterp.engine import costs
from jaxinterp.engine.jobs import Chunk, Job, MemoryNeed
from jaxinterp.engine.ops import Op
from jaxinterp.engine.readout import VOCAB_BLOCK, AnyHidden
from jaxinterp.engine.scoring import Scorer, metric_on_host, metric_with_gradient
from jaxinterp.engine.step import Slope, Taps
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.nn.products import wide
from jaxinterp.nn.relevance import Rule
from jaxinterp.nn.sharding import replicate, to_host
from jaxinterp.sweeps.base_run import BaseRun, WhatToKeep
from jaxinterp.sweeps.changes import Tokens, changing_tokens
from jaxinterp.sweeps.joint import CellPlaces, joint_ops
from jaxinterp.sweeps.ledger import Ledger
from jaxinterp.sweeps.problem import Problem
from jaxinterp.sweeps.savings import extent, unedited_flops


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
        site: changing_tokens(problem.edit, problem.background, site) for site in problem.edit.sites
    }

    def done(rows: np.ndarray | slice) -> bool:
        return bool(now.done[:, rows].all() and now.baseline_done[rows].all())

    def hidden(chunk: Chunk) -> np.ndarray:
        return to_host(network.mesh, BaseRun(problem, chunk.rows, WhatToKeep(())).hidden())

    if problem.scorer.needs_full_batch and not done(slice(None)):
        # A user's metric sees all prompts, so a first pass collects their last hidden states.
        every = job.gather(lengths, lambda n: need(problem, n), hidden, share / 3)
        seed, share = _seed(network, problem.scorer, every), 2 * share / 3
        seed = seed._replace(gradient=to_host(network.mesh, seed.gradient))
        ledger.write_baseline(ledger.rows, seed.baseline, np.full(len(lengths), np.nan))

    def work(chunk: Chunk) -> None:
        if done(chunk.real_rows):
            return
        base = BaseRun(problem, chunk.rows, _keep(problem))
        if seed is not None:
            seeds = [_Seed(seed.baseline[chunk.rows], seed.gradient[chunk.rows])]
        elif base.scorer.activation is not None:  # whose gradient joins at the stages that it reads
            sums = base.scorer.activation.at_slots(base.sums, base.scored_offsets)
            baseline = metric_on_host(network, base.scorer, sums, None)
            seeds = [_Seed(baseline, jnp.zeros_like(base.hidden()))]
        else:
            seeds = [_seed(network, part, base.hidden()) for part in _linear_parts(base.scorer)]
        changes = [_effects(base, changing, each.gradient, rule)[:, : chunk.real] for each in seeds]
        rows, baseline, effects = chunk.real_rows, seeds[0].baseline[: chunk.real], changes[0]
        if base.scorer.is_relative:
            baseline = np.zeros_like(baseline)
            effects = base.scorer.finish(np.stack(changes, -1), np.zeros(len(changes)))
        ledger.write_baseline(rows, baseline, np.full(chunk.real, np.nan))
        values = np.where(cells.live[:, rows], effects, 0) + baseline
        ledger.write(np.arange(len(cells)), rows, np.where(cells.measured[:, rows], values, np.nan))

    job.run(lengths, lambda length: need(problem, length), work, share, among)


def _linear_parts(scorer: Scorer) -> list[Scorer]:
    """List what is estimated: the metric, or for `indirect_effect` each answer's log-probability.

    Those change far more nearly in a straight line than their exponentials do.
    """
    if not scorer.is_relative:
        return [scorer]
    return [replace(scorer, name="log_prob", slope=slope) for slope in ((1.0, 0.0), (0.0, 1.0))]


def estimate_flops(problem: Problem) -> float:
    """Count the matrix FLOPs. On each way back, a layer is run again and then reversed."""
    spec, batch = problem.network.spec, problem.scorer.batch
    layers = outline(spec).layer_flops[max(min(_keep(problem).stages), 0) :].sum()
    tokens = len(batch) * extent(problem, batch.width)[1]
    return unedited_flops(problem) + float(2 * len(_linear_parts(problem.scorer)) * tokens * layers)


def need(problem: Problem, length: int) -> MemoryNeed:
    """Estimate the memory that one prompt of so many tokens takes."""
    network = problem.network
    keys, slots = extent(problem, length)
    # Reversing a stage keeps its forward values beside their gradients.
    working = costs.stage_bytes(network, slots, keys + slots, problem.tapped)
    logits = 12 * len(problem.scorer.columns) * VOCAB_BLOCK * problem.scorer.needs_vocab
    held, fast = _keep(problem).shares(problem, length, working)
    held += max(working, logits) + 12 * len(problem.cells) * (1 + problem.scorer.is_relative)
    flops = 3 * costs.pass_flops(network, keys + slots)
    return MemoryNeed(held, fast, together=problem.has_function, flops=flops)


def _keep(problem: Problem) -> WhatToKeep:
    layers = problem.network.spec.layers
    return WhatToKeep(range(int(problem.cells.entry.min(initial=layers)), layers + 1))


def _seed(network: Network, scorer: Scorer, hidden: AnyHidden) -> _Seed:
    return _Seed(*metric_with_gradient(network, scorer, hidden, None))


def _effects(
    base: BaseRun, changing: dict[str, Tokens], seed: AnyHidden, rule: Rule
) -> Float[np.ndarray, "cell prompt"]:
    """Each cell's effect is summed on the device, and nothing is fetched until the end."""
    network, cells, rows, slots = base.network, base.cells, base.rows, base.slots([base.start])
    pieces = defaultdict(list)
    for piece in cells.pieces():
        pieces[piece.site, piece.stage].append(piece)
    columns = np.minimum(slots.columns, base.batch.width)
    by_slot = {site: flags[rows][:, columns] for site, flags in changing.items()}

    def taps_of(stage: int) -> Taps:
        return Taps(note=tuple(site for site in changing if (site, stage) in pieces))

    first, sums = min(base.keep.stages), []
    for stage, slopes in base.reversed(first, seed, base.scored_offsets, slots, taps_of, rule):
        for site, slope in slopes.items():
            for piece in pieces[site, stage]:
                for op, places in joint_ops(base, piece, slots):
                    summed = _summed(network.mesh, op, slope, by_slot[site], places)
                    sums.append((piece.numbers, summed))
    effects = np.zeros((len(cells), len(rows)), wide(network.dtype))
    for numbers, summed in sums:
        effects[numbers] += np.asarray(summed)
    return effects


@jax.jit(static_argnums=0)
def _summed(
    mesh: Mesh | None,
    op: Op,
    slope: Slope,
    changing: Bool[np.ndarray, "prompt slot"],
    places: CellPlaces,
) -> Float[Array, "position unit prompt"]:
    """An op's change times the gradient, summed within each cell of the swept axes."""
    change = (op(slope.value) - slope.value).astype(wide(slope.value.dtype))
    assert op.mask is not None
    effect = jnp.where(op.mask, change * slope.gradient, 0)
    return replicate(mesh, places.by_cell(effect, changing, jnp.sum))
