"""Define tiles and the interface of what runs them, and score a tile's final hidden states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxinterp.engine.activations import Sums
from jaxinterp.engine.readout import Hidden, Numbers, Readout
from jaxinterp.engine.scoring import Scorer
from jaxinterp.engine.slots import Slots
from jaxinterp.nn.block import Block
from jaxinterp.nn.context import FILLER, Stream
from jaxinterp.nn.ends import FinalNorm, UneditedLogits, Unembedding
from jaxinterp.nn.network import Packed
from jaxinterp.nn.rank_one import RankOne
from jaxinterp.nn.sharding import replicate
from jaxinterp.sweeps.base_run import BaseRun, WhatToKeep
from jaxinterp.sweeps.problem import Problem

# The control edits nothing, and gives the baseline. It rides in the first tile, so that it passes
# through the same executables as the cells.
CONTROL = -1


@dataclass(frozen=True)
class Tile:
    """Cells that are computed together, one run of slots each."""

    entry: int  # the first stage that any of them changes
    cells: Int[np.ndarray, " cell"]  # their numbers
    starts: Int[np.ndarray, " cell"]  # the first column of each one's run
    # Every tile of a plan has the same of these, and so the same compiled code.
    n_slots: int
    most_cells: int
    difference_form: bool  # whether its matrices take the difference form

    def cell_of(self, slots: Slots) -> np.ndarray:
        return np.where(slots.run == FILLER, CONTROL, self.cells[slots.run])


class FinalStates(NamedTuple):
    """The final norm's output at some slots of a tile, which include the scored ones."""

    hidden: Stream
    slots: Slots
    rank_one: RankOne | None = None  # that norm's input again, if it is still of rank one
    sums: Sums | None = None  # at all of the tile's slots, for the metrics of activations


class TileRunner:
    """Computes a problem's cells from the unedited run. Sweeps and path patching each have one."""

    name = "sweep"
    refuses_small_budgets = True  # or else runs one cell of one prompt at a time, over the budget
    skips_idle = False  # whether to look for cells that change no feature, and leave them out

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        # Runs a chunk unedited. A search puts one here that uses such a run for several rounds.
        self.base_run: Callable[[Problem, np.ndarray, WhatToKeep], BaseRun] = BaseRun

    def known_points(self, block: Block) -> tuple[str, ...]:
        """List the points whose unedited values it needs, where it resumes from such a block."""
        return ()

    @property
    def tapped(self) -> set[str]:
        """The sites whose whole values a tile edits."""
        return self.problem.tapped

    @property
    def slot_bytes(self) -> int:
        """What a slot holds from one stage to another."""
        return 0

    def resumes_from(self, entries: set[int]) -> set[int]:
        """The stages whose unedited values it needs, when cells enter at these."""
        raise NotImplementedError

    def work(self, live: Bool[np.ndarray, " cell"]) -> dict[str, float]:
        """The attributes of a result that count what computing these cells took."""
        return {}

    def run(self, base: BaseRun, tile: Tile) -> FinalStates:
        """Start the tile on the device, and return its final hidden states without waiting."""
        raise NotImplementedError


def score(base: BaseRun, tile: Tile, finals: FinalStates, metric: int = 0) -> Numbers | Hidden:
    """Start computing one metric's raw numbers for each cell of a tile.

    A user's metric must see all prompts at once, so for that it gives the final hidden states.
    """
    scorer, readout = base.scorer.by_metric[metric], base.readouts[metric]
    if scorer.activation is not None:
        terms, edited = scorer.activation.terms(base.sums), finals.sums or {}
        slots = base.slots(tile.starts, tile.n_slots)
        # A stage before the tile's entry was not run, and has the unedited run's sums.
        pairs = [(unedited, edited.get(key)) for key, unedited in terms.items()]
        columns, picks = slots.columns - base.start, _picks(base, scorer, tile, slots)
        return _score_sums(base.network.unembedding, readout, pairs, columns, picks)
    picks = _picks(base, scorer, tile, finals.slots)
    if scorer.needs_full_batch:
        return _picked(base.network.mesh, base.final, finals.hidden, picks)
    rank_one = finals.rank_one if readout.kind == "log_prob" else None
    states = _States(base.final, base.offsets(scorer), finals.hidden, picks, rank_one)
    before = base.logits[metric] if tile.difference_form else None
    final = None if rank_one is None else base.network.final
    return compiled_score(final, base.network.unembedding, readout, states, before)


def _picks(base: BaseRun, scorer: Scorer, tile: Tile, slots: Slots) -> np.ndarray:
    """[cell, scored]: an index into the unedited run's columns followed by the tile's slots.

    A scored column that lies before a cell's first is unchanged, so the unedited run has it.
    """
    scored_slots = np.flatnonzero(np.isin(slots.columns, scorer.columns) & (slots.run != FILLER))
    picks = np.tile(base.offsets(scorer), (tile.most_cells, 1))
    which = np.searchsorted(scorer.columns, slots.columns[scored_slots])
    picks[slots.run[scored_slots], which] = base.final.shape[1] + scored_slots
    return picks


@jax.jit
def _score_sums(
    unembedding: Packed[Unembedding],
    readout: Readout,
    terms: list[tuple[Float[Array, "prompt column"], Float[Array, "prompt slot"] | None]],
    columns: Int[np.ndarray, " slot"],
    picks: Int[np.ndarray, "cell scored"],
) -> Numbers:
    joined = [jnp.hstack([old, old[:, columns] if new is None else new]) for old, new in terms]
    sums = jnp.stack(joined).sum(0)[:, picks, None]
    return replicate(unembedding.mesh, readout(unembedding.unpack(), sums, sums))


class _States(NamedTuple):
    unedited: Float[Array, "prompt column embed"]
    scored: Int[np.ndarray, " scored"]  # among those columns
    edited: Stream
    picks: Int[np.ndarray, "cell scored"]
    rank_one: RankOne | None


@jax.jit
def compiled_score(
    final: Packed[FinalNorm] | None,
    unembedding: Packed[Unembedding],
    readout: Readout,
    states: _States,
    before: UneditedLogits | None,
) -> Numbers:
    unedited, picks, rank_one = states.unedited, states.picks, states.rank_one
    hidden = jnp.concatenate([unedited, states.edited], 1)[:, picks]
    if rank_one is not None and final is not None:
        padding = (unedited.shape[1], 0)
        amounts = jnp.pad(rank_one.amounts, ((0, 0), padding))[:, picks]
        vectors = jnp.pad(rank_one.vectors, (padding, (0, 0)))[picks]
        columns = jnp.indices(picks.shape)[1]
        rank_one = RankOne(rank_one.base[:, states.scored], columns, amounts, vectors)
        rank_one = final.unpack().norm.of_rank_one(rank_one)
    unedited = unedited[:, None, states.scored]
    numbers = readout(unembedding.unpack(), hidden, unedited, before=before, rank_one=rank_one)
    return replicate(unembedding.mesh, numbers)


@jax.jit(static_argnums=0)
def _picked(mesh: Mesh | None, unedited: Array, edited: Stream, picks: np.ndarray) -> Hidden:
    return replicate(mesh, jnp.concatenate([unedited, edited], 1)[:, picks])
