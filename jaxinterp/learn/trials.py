"""One pass under an edit that is being learned: forward from an unedited run, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxinterp.engine.forward import INPUT
from jaxinterp.engine.kept import take_slots
from jaxinterp.engine.ops import Op
from jaxinterp.engine.readout import AnyHidden, Hidden
from jaxinterp.engine.scoring import ByPrompt, Scorer, metric_on_host, metric_with_gradient
from jaxinterp.engine.slots import Slots
from jaxinterp.engine.step import Taps
from jaxinterp.learn.settings import Rows
from jaxinterp.nn.context import Stream
from jaxinterp.nn.sharding import to_host
from jaxinterp.sweeps.base_run import BaseRun

Values = Float[np.ndarray, "..."]


class Trial(NamedTuple):
    """An edit with its values of the moment."""

    # Its ops at a stage, one for each site, for some slots of an unedited run.
    ops: Callable[[Any, BaseRun, int, Slots], tuple[Op, ...]]
    field: str  # of those ops, which holds the values
    values: Values | None


@dataclass(frozen=True)
class Targets:
    """What the prompts are scored against."""

    scorer: Scorer
    moved: Rows | None = None  # for a user's metric: the prompt that takes each one's place
    unedited: Float[np.ndarray, "prompt 1 scored embed"] | None = None  # for `kl`, if not their own


class TrialRun:
    """The stages from `entry` on, run as it is made."""

    def __init__(self, base: BaseRun, entry: int, trial: Trial) -> None:
        self.base, self.entry, self.trial = base, entry, trial
        self.slots, layers = base.slots([base.start]), base.network.spec.layers
        self.ops = {
            s: trial.ops(trial.values, base, s, self.slots) for s in range(entry, layers + 1)
        }
        x = base.input(entry, self.slots)
        self.kept = base.resumed(entry, x, self.slots, lambda s: self._taps(s, ops=self.ops[s]))
        self.final = self.kept.values[layers + 1][INPUT]

    def reversed(self, seeds: Hidden) -> Values:
        """From the gradient at the scored slots of `final`, the gradient in the trial's values."""

        def taps_of(stage: int) -> Taps:
            # As a background the ops precede the noting, so the slopes are at the edited values.
            return self._taps(stage, background=self.ops[stage])

        field, values, parts = self.trial.field, self.trial.values, []
        scored = self.base.scored_offsets
        steps = self.kept.reversed(self.entry, seeds, scored, self.slots, taps_of)
        for stage, slopes in steps:
            for op in self.ops[stage]:
                unedited = self.kept.values[stage][op.site]
                parts.append(_through(field, op, values, unedited, slopes[op.site].gradient))
        return to_host(self.base.network.mesh, sum(parts[1:], parts[0]))

    def _taps(self, stage: int, **ops: Any) -> Taps:
        return Taps(note=tuple(op.site for op in self.ops[stage]), **ops)


class Scoring:
    """The metric of a chunk's prompts, from the final norm's output at all slots."""

    def __init__(self, base: BaseRun, targets: Targets, final: Stream) -> None:
        self.network, self.order = base.network, np.arange(len(base.rows))
        self.edited = take_slots(final, base.scored_offsets[None])
        if targets.moved is not None:  # the chunk then has all prompts in order, and perhaps filler
            self.order[: len(targets.moved)] = targets.moved
            self.edited = self.edited[self.order]
        self.scorer = targets.scorer.take(base.rows[self.order])
        self.unedited: AnyHidden | None = None
        if targets.unedited is not None:
            self.unedited = targets.unedited[base.rows]
        elif self.scorer.compares:
            self.unedited = base.hidden()

    def values(self) -> ByPrompt:
        values = metric_on_host(self.network, self.scorer, self.edited, self.unedited)
        return values[np.argsort(self.order)]

    def with_gradient(self, weights: ByPrompt) -> tuple[ByPrompt, Hidden]:
        """The values, and the gradient of their weighted sum at the scored slots."""
        values, seeds = metric_with_gradient(
            self.network, self.scorer, self.edited, self.unedited, weights[self.order]
        )
        if (np.diff(self.order) > 0).all():
            return values, seeds
        back = np.argsort(self.order)
        return values[back], seeds[back]


@jax.jit(static_argnums=0)
def _through(field: str, op: Op, values: Values, x: Array, gradient: Array) -> Array:
    """The gradient in one field of an op, from what it edits and the gradient at its result."""
    return jax.vjp(lambda each: op.with_fields(**{field: each})(x), values)[1](gradient)[0]
