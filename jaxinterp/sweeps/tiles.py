"""Tiles, and what is common to every kind of them: their control and their readout."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxinterp.engine.readout import Hidden, Numbers, Readout
from jaxinterp.engine.slots import FILLER, Slots
from jaxinterp.nn.context import Stream
from jaxinterp.nn.ends import Anchor, FinalNorm, Unembedding
from jaxinterp.nn.network import Packed
from jaxinterp.nn.rank_one import RankOne
from jaxinterp.nn.sharding import replicate
from jaxinterp.sweeps.base_run import BaseRun
from jaxinterp.sweeps.problem import Problem

# The control edits nothing, and gives the baseline. It rides in the first tile, so that it passes
# through the same executables as the cells.
NULL = -1


@dataclass(frozen=True)
class Tile:
    """Cells that are computed together, one run of slots each."""

    entry: int  # the first stage that any of them changes
    cells: np.ndarray
    starts: np.ndarray  # [cell]: the first column of its run
    # Every tile of a plan has the same of these, and so the same compiled code.
    slots: int
    most_cells: int
    anchored: bool  # whether its matrices take the difference form

    def cell_of(self, slots: Slots) -> np.ndarray:
        return np.where(slots.run == FILLER, NULL, self.cells[slots.run])


class Finals(NamedTuple):
    """The final norm's output at some slots of a tile, which include the scored ones."""

    hidden: Stream
    slots: Slots
    rank_one: RankOne | None = None  # that norm's input again, if it is still of rank one


class Kind:
    """A way to compute cells from the unedited run. One planner and one loop serve all kinds."""

    name = "sweep"
    refuses_small_budgets = True  # or else runs one cell of one prompt at a time, over the budget
    skips_idle = False  # whether to look for cells that change no feature, and leave them out

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @property
    def known(self) -> tuple[str, ...]:
        """The points whose unedited values it needs, at the stages that it resumes from."""
        raise NotImplementedError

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

    def run(self, base: BaseRun, tile: Tile) -> Finals:
        """It returns before the tile is computed."""
        raise NotImplementedError


def hidden_states(base: BaseRun, tile: Tile, finals: Finals) -> Hidden:
    return _picked(base.network.final, base.final, finals.hidden, _picks(base, tile, finals.slots))


def score(base: BaseRun, tile: Tile, finals: Finals) -> Numbers:
    rank_one = finals.rank_one if base.readout.kind == "log_prob" else None
    picks = _picks(base, tile, finals.slots)
    states = _States(base.final, base.scored, finals.hidden, picks, rank_one)
    anchor = base.anchor if tile.anchored else None
    return compiled_score(
        base.network.final, base.network.unembedding, base.readout, states, anchor
    )


def _picks(base: BaseRun, tile: Tile, slots: Slots) -> np.ndarray:
    """[cell, scored]: an index into the unedited run's columns followed by the tile's slots.

    A scored column that lies before a cell's first is unchanged, so the unedited run has it.
    """
    own = base.scored_slots(slots)
    picks = np.tile(base.scored, (tile.most_cells, 1))
    which = np.searchsorted(base.scorer.columns, slots.columns[own])
    picks[slots.run[own], which] = base.final.shape[1] + own
    return picks


class _States(NamedTuple):
    unedited: Float[Array, "prompt column embed"]
    scored: Int[np.ndarray, " scored"]  # among those columns
    own: Stream
    picks: Int[np.ndarray, "cell scored"]
    rank_one: RankOne | None


@jax.jit
def compiled_score(
    final: Packed[FinalNorm],
    unembedding: Packed[Unembedding],
    readout: Readout,
    states: _States,
    anchor: Anchor | None,
) -> Numbers:
    unedited, picks, rank_one = states.unedited, states.picks, states.rank_one
    hidden = jnp.concatenate([unedited, states.own], 1)[:, picks]
    if rank_one is not None:
        before = (unedited.shape[1], 0)
        amounts = jnp.pad(rank_one.amounts, ((0, 0), before))[:, picks]
        vectors = jnp.pad(rank_one.vectors, (before, (0, 0)))[picks]
        columns = jnp.indices(picks.shape)[1]
        rank_one = RankOne(rank_one.base[:, states.scored], columns, amounts, vectors)
        rank_one = final.unpack().norm.of_rank_one(rank_one)
    unedited = unedited[:, None, states.scored]
    numbers = readout(unembedding.unpack(), hidden, unedited, anchor=anchor, rank_one=rank_one)
    return replicate(final.mesh, numbers)


@jax.jit
def _picked(final: Packed[FinalNorm], unedited: Array, own: Stream, picks: np.ndarray) -> Hidden:
    return replicate(final.mesh, jnp.concatenate([unedited, own], 1)[:, picks])
