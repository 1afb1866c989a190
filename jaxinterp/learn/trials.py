"""One pass under an edit that is being learned: forward from an unedited run, and back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxinterp.engine.backward import backward, spread
from jaxinterp.engine.metric import ByPrompt, metric_on_host, metric_with_gradient
from jaxinterp.engine.ops import Op
from jaxinterp.engine.readout import AnyHidden, Hidden
from jaxinterp.engine.scoring import Scorer
from jaxinterp.engine.slots import Slots
from jaxinterp.engine.step import Taps, compiled, recorded
from jaxinterp.learn.settings import Rows
from jaxinterp.nn.context import Context, Stream
from jaxinterp.nn.sharding import to_host
from jaxinterp.nn.transformer import forward
from jaxinterp.sweeps.base_run import BaseRun, take_slots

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
        network, slots = base.network, base.slots([base.start])
        stages, self.view = compiled(network, entry, network.spec.layers), slots.view(base.batch)
        self.ops = {stage: trial.ops(trial.values, base, stage, slots) for stage in stages}
        self.inputs, self.unedited = {entry: base.input(entry, slots)}, {}

        def context_of(stage: int) -> Context:
            return self._context(stage, ops=self.ops[stage])

        for stage, output, context in forward(stages, self.inputs[entry], context_of):
            self.inputs[stage + 1], self.unedited[stage] = output, recorded(context)
        self.final = self.inputs[network.spec.layers + 1]

    def reversed(self, seeds: Hidden) -> Values:
        """From the gradient at the scored slots of `final`, the gradient in the trial's values."""

        def context_of(stage: int) -> Context:
            # As a background the ops precede the noting, so the slopes are at the edited values.
            return self._context(stage, background=self.ops[stage])

        network, total = self.base.network, None
        gradient = spread(seeds, self.base.scored, self.final.shape[1])
        for stage, slopes in backward(
            network, self.entry, gradient, self.inputs.__getitem__, context_of
        ):
            for op in self.ops[stage]:
                given = self.unedited[stage][op.site], slopes[op.site].gradient
                part = _through(self.trial.field, op, *given)
                total = part if total is None else total + part
        assert total is not None
        return to_host(network.mesh, total)

    def _context(self, stage: int, **ops: Any) -> Context:
        taps = Taps(note=tuple(op.site for op in self.ops[stage]), **ops)
        return Context(self.view, taps, self.base.past.layers.get(stage))


class Scoring:
    """The metric of a chunk's prompts, from the final norm's output at all slots."""

    def __init__(self, base: BaseRun, targets: Targets, final: Stream) -> None:
        self.network, self.order = base.network, np.arange(len(base.rows))
        self.edited = take_slots(final, base.scored[None])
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
def _through(field: str, op: Op, value: Array, gradient: Array) -> Array:
    """The gradient in one field of an op, from what it edits and the gradient at its result."""

    def edited(values: Array) -> Array:
        changed: dict[str, Any] = {field: values}
        return replace(op, **changed)(value)

    return jax.vjp(edited, getattr(op, field))[1](gradient)[0]
