"""Patching and ablating on a task's chosen prompts."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr

import jaxinterp as ji
from jaxinterp import circuits, metrics
from jaxinterp.arithmetic.grid import PlaceTask
from jaxinterp.model.layers import attention_layers

_ROUNDING = 1e-4  # of a normalized logit


def correct(normalized_logits: Mapping[str, xr.DataArray]) -> xr.DataArray:
    """Say whether each circuit gives the answer the largest logit, as [kept, prompt]."""
    values = np.array([one.values for one in normalized_logits.values()])
    flags = np.where(np.isnan(values), np.nan, values >= 1 - _ROUNDING)
    return xr.DataArray(flags, {"kept": list(normalized_logits)}, ("kept", "prompt"))


@dataclass(frozen=True, eq=False)
class Experiment:
    """A model, a task, and the prompts on which to patch and ablate."""

    model: ji.Model
    task: PlaceTask
    chosen: xr.Dataset  # from `choose_prompts`
    reference: list[list[int]]
    siblings: Mapping[str, PlaceTask]  # this place's task by operator, for the source prompts

    def rows(self, *, discovery: bool) -> np.ndarray:
        return self.chosen["row"].values[self.chosen["discovery"].values == discovery]

    def sources(self, *, discovery: bool) -> tuple[list[list[int]], list[int]]:
        """Give the source prompt of each of `rows`, and its answer."""
        chosen = self.chosen.isel(prompt=self.chosen["discovery"].values == discovery)
        rows = chosen["source_row"].values
        same = [self.task.grid.operator] * len(rows)  # none is stored if prompts.sources is "same"
        operators = chosen["source_operator"].values if "source_operator" in chosen else same
        pairs = [(self.siblings[str(op)], row) for op, row in zip(operators, rows, strict=True)]
        return (
            [task.prompts(row[None])[0] for task, row in pairs],
            [task.answers(row[None])[0] for task, row in pairs],
        )

    def effects(
        self, where: Any, over: Any, *, exact: bool, n: int | None = None, largest: int = 0
    ) -> xr.DataArray:
        """Measure the indirect effect of patching each cell, on the first `n` discovery prompts.

        Unless `exact`, they are estimates, but for those that a search for the `largest` patches.
        """
        base = self.rows(discovery=True)[:n]
        sources, their_answers = self.sources(discovery=True)
        run: Any = ji.sweep if exact else partial(ji.attribute, exact=largest)
        effects = run(
            self.model,
            self.task.prompts(base),
            ji.patch(where, source=sources[:n]),
            over=over,
            metric=metrics.indirect_effect(self.task.answers(base), their_answers[:n]),
        )
        axes = [name for axis in over for name in ([axis] if isinstance(axis, str) else axis)]
        return effects.transpose(*axes, "prompt")

    @cached_property
    def means(self) -> Any:
        """Record the mean activations that replace a circuit's complement."""
        return self.model.record_mean(self.reference, self.circuit([]).scope)

    @cached_property
    def attention(self) -> np.ndarray:
        """Average the last token's pattern over the discovery prompts: [layer, head, key].

        A layer that has no pattern is NaN.
        """
        prompts = self.task.prompts(self.rows(discovery=True))
        patterns = self.model.record_mean(prompts, ji.at("pattern", position=-1))
        recorded, spec = patterns.unwrap("layer", "head", "key_position"), self.model.spec
        by_layer = np.full((spec.layers, *recorded.shape[1:]), np.nan, np.float32)
        by_layer[attention_layers(spec)] = recorded
        return by_layer

    def faithfulness(self, kept: Mapping[Any, circuits.Circuit], *, discovery: bool) -> xr.Dataset:
        rows = self.rows(discovery=discovery)
        with warnings.catch_warnings():
            # A circuit that keeps an answer scores exactly as the model does, which is no fault.
            warnings.filterwarnings("ignore", ".*smaller than the rounding noise")
            return circuits.faithfulness(
                self.model,
                self.task.prompts(rows),
                kept,
                answers=self.task.answers(rows),
                reference=self.means,
            )

    def circuit(self, heads: Any, neurons: Mapping[Any, Any] | None = None) -> circuits.Circuit:
        mlps = range(self.model.spec.layers)
        return circuits.Circuit(heads=heads, mlps=mlps, neurons=neurons or {})
