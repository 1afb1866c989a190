"""Lay out prompts with what was generated after them, so that a recording can select in both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from jaxinterp.interventions.prompts import GENERATED, Batch
from jaxinterp.resolve.origins import Origin


@dataclass(frozen=True, kw_only=True)
class Finished(Batch):
    """Whole texts, padded on the left, in which a position means what it does to an edit.

    So -1 is the prompt's last token, and "generated" is the reply. Edits are bound to the prompts'
    own layout, so the pass runs in that one:

        these columns     as they are run
        . p p p r         p p p | r . .
        p p r r r         . p p | r r r
    """

    prompts: Batch

    @classmethod
    def after(cls, prompts: Batch, replies: Sequence[list[int]]) -> "Finished":
        whole = Batch.of([prompts.ids(row) + reply for row, reply in enumerate(replies)])
        shift = whole.width - prompts.width - (whole.lengths - prompts.lengths)
        names = {name: columns + shift for name, columns in prompts.names.items()}
        spans = {name: ends + shift[:, None] for name, ends in prompts.spans.items()}
        if prompts.is_generated(GENERATED):
            last = np.full(len(whole), whole.width - 1)
            spans[GENERATED] = np.stack([prompts.width + shift, last], 1)
        layout = whole.tokens, whole.positions, whole.branch, whole.width
        return cls(*layout, names=names, bos=prompts.bos, spans=spans, prompts=prompts)

    @property
    def reply_lengths(self) -> Int[np.ndarray, " prompt"]:
        return self.lengths - self.prompts.lengths

    @property
    def run_columns(self) -> Int[np.ndarray, "prompt width"]:
        """Where `as_run` has each column, and -1 for padding."""
        return np.where(self.valid, np.arange(self.width) - self._shift[:, None], -1)

    def as_run(self) -> Batch:
        """The prompts, followed by their replies. What fills out a short reply is never read."""
        columns = self._reply_columns()
        return self.prompts.followed_by(np.take_along_axis(self.tokens, columns, 1))

    def take(self, rows: np.ndarray) -> Self:
        return replace(super().take(rows), prompts=self.prompts.take(rows))

    def columns_of(self, position: Any) -> Int[np.ndarray, "prompt token"]:
        if self.prompts.is_generated(position):
            return self._reply_columns()
        return super().columns_of(position)

    def locate(self, position: Any, what: str = "Position") -> np.ndarray:
        return self.prompts.locate(position, what) + self._shift

    @property
    def _shift(self) -> Int[np.ndarray, " prompt"]:
        """How far each prompt lies to the right of where it is run."""
        return self.width - self.prompts.width - self.reply_lengths

    def _reply_columns(self) -> Int[np.ndarray, "prompt step"]:
        """Replies line up at their start, unlike other spans, and have -1 after their end."""
        steps, lengths = np.arange(max(self.reply_lengths.max(), 1)), self.reply_lengths[:, None]
        return np.where(steps < lengths, self.width - lengths + steps, -1)


class FinishedOrigin(Origin):
    """That of a recording of `Finished` texts, where a reply alone is numbered from 0."""

    def labels(self, axis: str) -> list[Any] | None:
        assert isinstance(self.batch, Finished)
        is_reply = [self.batch.prompts.is_generated(position) for position in self.positions]
        if axis == "position" and is_reply == [True]:
            return list(range(self.columns.shape[1]))
        return super().labels(axis)
