"""How a selection names a token, which decides where that token is found in another prompt.

`position=-1` and `position=4` can be the same token of a prompt, but different tokens of a longer
source. So each selected token keeps its *anchor*: the end, the start, or a named position or span.
"""

import enum
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.interventions.prompts import Batch
from jaxinterp.interventions.selections import Position


class Counted(enum.Enum):
    GENERATED = "generated"
    FROM_END = "counted from the end"
    FROM_START = "counted from the start"
    UNSTATED = "selected with no position"


PositionAnchor: TypeAlias = Counted | str  # a string is the name of a position or span
# The key (a, a) has the tokens with an entry whose first anchor, in the order of `all_anchors`,
# is a. The key (a, b) has those of them where that same entry is also selected by the anchor b.
TokensByAnchor: TypeAlias = dict[
    tuple[PositionAnchor, PositionAnchor], Bool[np.ndarray, "prompt width"]
]


def all_anchors(batch: Batch) -> list[PositionAnchor]:
    """List every way to name a token of these prompts. Those that hold at any length come first."""
    last = Counted.FROM_START, Counted.UNSTATED
    return [Counted.GENERATED, Counted.FROM_END, *batch.defined, *last]


def anchors_of(
    position: Position, batch: Batch
) -> dict[PositionAnchor, Bool[np.ndarray, " prompt"]]:
    """Find the prompts in which a position has each anchor. Indices by prompt may mix signs."""
    if isinstance(position, str):
        anchor = Counted.GENERATED if batch.is_generated(position) else position
        return {anchor: np.ones(len(batch), bool)}
    negative = batch.indices(position) < 0
    both = {Counted.FROM_END: negative, Counted.FROM_START: ~negative}
    return {anchor: rows for anchor, rows in both.items() if rows.any()}


def listed_columns(
    positions: tuple[Position, ...], batch: Batch
) -> Int[np.ndarray, "prompt n"] | None:
    """Give the columns of some positions in order, with -1 where a span is short of its longest.

    The generated tokens cannot be listed, so a list that has them gives None.
    """
    if any(map(batch.is_generated, positions)):
        return None
    return np.concatenate([batch.columns_of(position) for position in positions], 1)


def named_tokens(
    positions: tuple[Position, ...], batch: Batch
) -> dict[PositionAnchor, Bool[np.ndarray, "prompt width+1"]]:
    """Flag the tokens that some positions name, by anchor. The last column is for generated."""
    flags: dict[PositionAnchor, np.ndarray] = {}
    for position in positions:
        if batch.is_generated(position):
            columns = np.full((len(batch), 1), batch.width)
        else:
            columns = batch.columns_of(position)
        for anchor, rows in anchors_of(position, batch).items():
            if anchor not in flags:
                flags[anchor] = np.zeros((len(batch), batch.width + 1), bool)
            prompts, tokens = np.nonzero(rows[:, None] & (columns >= 0))
            flags[anchor][prompts, columns[prompts, tokens]] = True
    return flags
