"""Replacement: put an account's fits in the place of the late neurons, and score the answers."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int

import jaxinterp as ji
from jaxinterp import metrics
from jaxinterp.arithmetic.accounts import terms
from jaxinterp.arithmetic.accounts.fits import NO_TERM, Maps, r_squared
from jaxinterp.arithmetic.accounts.rivals import (
    ACCOUNTS,
    DICTIONARIES,
    EQUAL_SIZE,
    WITHOUT,
    Fits,
    Rivals,
)
from jaxinterp.arithmetic.grid import PlaceTask
from jaxinterp.model.api import Model

# The fitted neurons left to run, and set to their recorded values as a perfect account would.
BOUNDS = ("ceiling", "exact")
SCORED = (*ACCOUNTS, *EQUAL_SIZE.values(), *BOUNDS)
PATCH_BYTES = 2**27  # of the values that are patched in at once. An 8B model's take 1 MB a prompt.

Correct = Bool[np.ndarray, " prompt"]


@dataclass(frozen=True, eq=False)
class Replacer:
    """Scores some rows of a task with the late neurons replaced, at the last position.

    The neurons at `layer` and `index` are fitted. Every other neuron of their layers is set to its
    mean over the rows `reference`.
    """

    model: Model
    task: PlaceTask
    layer: Int[np.ndarray, " neuron"]
    index: Int[np.ndarray, " neuron"]
    rows: Int[np.ndarray, " prompt"]
    reference: Int[np.ndarray, " other_prompt"]

    @cached_property
    def late(self) -> list[int]:
        return np.unique(self.layer).tolist()

    @cached_property
    def where(self) -> ji.Selection:
        return ji.at("mlp_post", layer=self.late, position=-1)

    @property
    def covers_all(self) -> bool:
        return len(self.layer) == len(self.late) * self.model.spec.neurons

    @cached_property
    def means(self) -> Float[np.ndarray, "layer neuron"]:
        if self.covers_all:  # none of them will be left
            return np.zeros((len(self.late), self.model.spec.neurons), np.float32)
        means = self.model.record_mean(self.task.prompts(self.reference), self.where)
        return np.asarray(means.unwrap("layer", "neuron"), np.float32)

    def with_values(
        self, fits: Sequence[Maps], layers: Sequence[int] | None = None
    ) -> Bool[np.ndarray, "fit prompt"]:
        """Patch each fit into `layers`, all late ones by default. The other layers run on.

        A prompt's copies, one for each fit, run together, and so share its earlier tokens.
        """
        layers = self.late if layers is None else list(layers)
        where = ji.at("mlp_post", layer=layers, position=-1)
        means, chosen = self.means[np.searchsorted(self.late, layers)], np.isin(self.layer, layers)
        parts, count = [], max(1, PATCH_BYTES // (len(fits) * means.nbytes))
        for start in range(0, len(self.rows), count):
            block = slice(start, start + count)
            rows = np.repeat(self.rows[block], len(fits))
            fitted = np.stack([fit[chosen, block] for fit in fits], -1).reshape(-1, len(rows))
            values = np.repeat(means[..., None], len(rows), axis=-1)
            values[np.searchsorted(layers, self.layer[chosen]), self.index[chosen]] = fitted
            named = ji.named(values.transpose(0, 2, 1), "layer", "prompt", "neuron")
            parts.append(self._correct(rows, ji.patch(where, named)))
        return np.concatenate(parts).reshape(-1, len(fits)).T

    def ceiling(self) -> Correct:
        """With the fitted neurons left to run."""
        if self.covers_all:
            return self._correct(self.rows)
        others = np.ones((self.model.spec.layers, self.model.spec.neurons), bool)
        others[self.layer, self.index] = False
        where = self.where & ji.at("mlp_post", mask=ji.named(others, "layer", "neuron"))
        means = np.zeros(others.shape, np.float32)
        means[self.late] = self.means
        return self._correct(self.rows, ji.patch(where, ji.named(means, "layer", "neuron")))

    def _correct(self, rows: np.ndarray, *edits: ji.Edit) -> Correct:
        metric = metrics.accuracy(self.task.answers(rows))
        found = ji.measure(self.model, self.task.prompts(rows), *edits, metric=metric).values
        if np.isnan(found).any():
            raise ji.InputError(f"{self.model.name} gives logits that are not finite. Try float32.")
        return found > 0


@dataclass(frozen=True, eq=False)
class Comparison:
    """The accounts' fits of some neurons, and the model to patch them into.

    `prompts` says where the replacer's rows are in the rivals' grid.
    """

    rivals: Rivals
    replacer: Replacer
    prompts: Int[np.ndarray, " prompt"]
    fits: Fits

    def at_once(self, counts: Sequence[int]) -> xr.Dataset:
        """Say whether each answer is right with every layer replaced, and give each fit's R²."""
        rivals, actual = self.rivals, self.fits["exact"]
        correct = self._score(self.fits) | {"ceiling": self.replacer.ceiling()}
        unknown = np.full(len(actual), np.nan)  # the ceiling is no fit
        explained = [r_squared(actual, self.fits[n]) if n in self.fits else unknown for n in SCORED]
        curves = [[correct[name, n] for n in counts] for name in DICTIONARIES]
        first = rivals.fitters["waves"].ranked(1)[:, 0]
        names = np.array(terms.wave_names(rivals.period))
        return xr.Dataset(
            {
                "correct": (("account", "prompt"), np.array([correct[name] for name in SCORED])),
                "explained": (("account", "neuron"), np.array(explained)),
                "correct_by_terms": (("dictionary", "terms", "prompt"), np.array(curves)),
                "dictionary_size": ("dictionary", [rivals.sizes[name] for name in DICTIONARIES]),
                "label_count": ("neuron", rivals.match.sum(1)),
                "best_wave": ("neuron", np.where(first == NO_TERM, "", names[first])),
            },
            coords={
                "account": list(SCORED),
                "dictionary": list(DICTIONARIES),
                "terms": list(counts),
                "layer": ("neuron", self.replacer.layer),
                "index": ("neuron", self.replacer.index),
                **rivals.grid[self.prompts].coords(),
            },
        )

    def by_layer(self) -> xr.Dataset:
        """Say whether each answer is right with one layer replaced, and the later ones running on.

        `correct_at_once` adds what `at_once` lacks, and so do its stored results: every layer
        without its best indicators, and without its best waves.
        """
        actual, mean = self.fits["exact"], self.fits["mean"]
        removed = {WITHOUT[name]: actual - (self.fits[name] - mean) for name in DICTIONARIES}
        fits = {name: self.fits[name] for name in SCORED if name in self.fits} | removed
        correct = [list(self._score(fits, [layer]).values()) for layer in self.replacer.late]
        at_once = list(self._score(removed).values())
        return xr.Dataset(
            {
                "correct": (("layer", "account", "prompt"), np.array(correct)),
                "correct_at_once": (("removed", "prompt"), np.array(at_once)),
            },
            coords={
                "layer": self.replacer.late,
                "account": list(fits),
                "removed": list(removed),
                **self.rivals.grid[self.prompts].coords(),
            },
        )

    def _score(
        self, fits: Mapping[Any, Maps], layers: Sequence[int] | None = None
    ) -> dict[Hashable, Correct]:
        """Score each of the fits. One that stands under several names is run once."""
        distinct = {id(fit): fit for fit in fits.values()}
        answers = self.replacer.with_values(list(distinct.values()), layers)
        by_id = dict(zip(distinct, answers, strict=True))
        return {name: by_id[id(fit)] for name, fit in fits.items()}
