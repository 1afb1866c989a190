"""Lay out the tokens that a pass computes, and say which earlier tokens each of them may read."""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Int

from jaxinterp.interventions.prompts import Batch
from jaxinterp.nn.context import FILLER, PAST, Places, Visibility


@dataclass(frozen=True)
class Slots:
    """Runs of columns, laid end to end.

    A run sees itself, and the past up to its own first column. So the cells of a sweep, whatever
    their lengths, fold into the position axis of one ordinary pass and share one past.
    """

    columns: Int[np.ndarray, " slot"]  # the column of the batch that each slot computes
    run: Int[np.ndarray, " slot"]  # the number of the slot's run, or FILLER
    start: Int[np.ndarray, " slot"]  # the first column of the slot's run
    past: range  # the column of each key that comes from an earlier pass

    @classmethod
    def of(cls, starts: np.ndarray | list[int], stop: int, past: range, size: int = 0) -> "Slots":
        """Make one run from each start up to `stop`, and add filler up to `size` slots."""
        starts = np.asarray(starts)
        run = np.repeat(np.arange(len(starts)), stop - starts)
        columns = np.concatenate([np.arange(start, stop) for start in starts])
        filler = (0, max(size - len(run), 0))
        return cls(
            np.pad(columns, filler, constant_values=stop - 1).astype(np.int32),
            np.pad(run, filler, constant_values=FILLER),
            np.pad(starts[run], filler),
            past,
        )

    def __len__(self) -> int:
        return len(self.columns)

    def take(self, slots: np.ndarray) -> "Slots":
        return Slots(self.columns[slots], self.run[slots], self.start[slots], self.past)

    @property
    def key_columns(self) -> np.ndarray:
        return np.concatenate([np.array(self.past, np.int32), self.columns])

    def view(self, batch: Batch) -> Visibility:
        """Work out where the slots and their keys stand, from which a mixer knows who sees whom."""
        columns, in_past = self.key_columns, (len(self.past), 0)
        # A past may reach beyond this batch. What lies there is never seen.
        inside = np.minimum(columns, batch.columns - 1)
        run, start = np.pad(self.run, in_past, constant_values=PAST), np.pad(self.start, in_past)
        fields = batch.positions[:, inside], columns, batch.branch[inside], run, start
        keys = Places(*(field.astype(np.int32) for field in fields))
        queries = Places(*(field[..., len(self.past) :] for field in keys))
        return jax.device_put(Visibility(queries, keys))
