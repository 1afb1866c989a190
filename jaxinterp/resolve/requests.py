"""What to read of a site during a pass, and which of those entries a selection holds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.resolve.indices import Mask
from jaxinterp.resolve.regions import Region

# What a recorded score reads where the query may not look: finite, and zero after a softmax.
HIDDEN_SCORE = -1e30
_MASK_ENTRIES = 2**22  # written out at once on the host


@dataclass(frozen=True)
class Request:
    """What to read of one site."""

    stages: list[int]
    columns: Int[np.ndarray, "prompt n"]  # -1 where a prompt has nothing to give, which reads 0
    # If given, its heads and neurons are kept, and what lies outside it reads 0. If not, each
    # stage's value is kept whole, in that layer's own axes.
    region: Region | None = None
    # Where the pass has each column, if it is laid out otherwise than the region. These columns are
    # also the keys that are kept.
    run_columns: Int[np.ndarray, "prompt width"] | None = None

    @property
    def columns_to_run(self) -> Int[np.ndarray, "prompt n"]:
        if self.run_columns is None:
            return self.columns
        moved = np.take_along_axis(self.run_columns, self.columns, 1)
        return np.where(self.columns >= 0, moved, -1)

    def take(self, rows: Int[np.ndarray, " prompt"]) -> "Request":
        return replace(
            self,
            columns=self.columns[rows],
            region=None if self.region is None else self.region.take(rows),
            run_columns=None if self.run_columns is None else self.run_columns[rows],
        )

    def selected_entries(self, site: str, stage: int) -> Mask:
        """Flag what the region holds among the entries that are read."""
        assert self.region is not None
        mask = self.region.recorded_mask(site, stage, self.columns)
        return mask[..., : self.region.batch.width] if self.region.layout(site).has_keys else mask

    def selected_counts(
        self, site: str, stage: int, counted: Bool[np.ndarray, "prompt n *features"]
    ) -> Int[np.ndarray, "1 n *features"]:
        """Count, for each entry, the `counted` prompts in which the region holds it."""
        assert self.region is not None
        each, total = self.columns.shape[1] * math.prod(self.region.shape(site)[2:]), np.array(0)
        for rows in row_blocks(len(counted), each):
            selected = counted[rows] & self.take(rows).selected_entries(site, stage)
            total = total + selected.sum(0, keepdims=True)
        return total


def row_blocks(count: int, entries_each: int) -> Iterator[Int[np.ndarray, " prompt"]]:
    """Split `count` prompts into as many at a time as the host may hold a mask of."""
    step = max(_MASK_ENTRIES // entries_each, 1)
    return (np.arange(first, min(first + step, count)) for first in range(0, count, step))


def over_features(flags: Bool[np.ndarray, "prompt n"], count: int) -> np.ndarray:
    """Add so many axes of size 1 at the end, to go with a site's axes within a token."""
    return flags.reshape(*flags.shape, *[1] * count)
