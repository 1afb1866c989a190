"""Replacement: put an account's fits in the place of the late neurons, and score the answers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int

import jaxinterp as ji
from jaxinterp import metrics
from jaxinterp.arithmetic.accounts import terms
from jaxinterp.arithmetic.accounts.fits import NO_TERM, Maps, r_squared
from jaxinterp.arithmetic.accounts.rivals import ACCOUNTS, DICTIONARIES, EQUAL_SIZE, Rivals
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

    def with_values(self, fits: Sequence[Maps]) -> Bool[np.ndarray, "fit prompt"]:
        """A prompt's copies, one for each fit, run together, and so share its earlier tokens."""
        parts, count = [], max(1, PATCH_BYTES // (len(fits) * self.means.nbytes))
        for start in range(0, len(self.rows), count):
            block = slice(start, start + count)
            rows = np.repeat(self.rows[block], len(fits))
            fitted = np.stack([fit[:, block] for fit in fits], -1).reshape(-1, len(rows))
            values = np.repeat(self.means[..., None], len(rows), axis=-1)
            values[np.searchsorted(self.late, self.layer), self.index] = fitted
            named = ji.named(values.transpose(0, 2, 1), "layer", "prompt", "neuron")
            parts.append(self._correct(rows, ji.patch(self.where, named)))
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


def compare(
    rivals: Rivals,
    replacer: Replacer,
    prompts: Int[np.ndarray, " prompt"],
    counts: Sequence[int],
    headline: int,
    rng: np.random.Generator,
) -> xr.Dataset:
    """Whether each answer is right under each account, and the R² of each neuron's fit.

    `prompts` says where the replacer's rows are in the rivals' grid. Along `account`, a dictionary
    gives `headline` terms.
    """
    actual = rivals.activation[:, prompts]
    fits: dict[Hashable, Maps] = {"exact": actual}
    fits.update(rivals.by_labels(prompts, rng))
    for name in DICTIONARIES:
        fits.update({(name, n): fitted for n, fitted in rivals.by_terms(name, counts, prompts)})
        if rivals.sizes[name] > min(rivals.sizes.values()):
            fits[EQUAL_SIZE[name]] = rivals.at_equal_size(name, headline, prompts, rng)
    answers = replacer.with_values(list(fits.values()))
    found = {
        key: xr.Dataset(
            {"correct": ("prompt", correct), "explained": ("neuron", r_squared(actual, fitted))}
        )
        for (key, fitted), correct in zip(fits.items(), answers, strict=True)
    }
    for name in DICTIONARIES:
        found[name] = found[name, headline]
        found.setdefault(EQUAL_SIZE[name], found[name])
    curves = [[found[name, n]["correct"].values for n in counts] for name in DICTIONARIES]
    found["ceiling"] = xr.Dataset(
        {
            "correct": ("prompt", replacer.ceiling()),
            "explained": ("neuron", np.full(len(actual), np.nan)),
        }
    )
    first = rivals.fitters["waves"].ranked(1)[:, 0]
    names = np.array(terms.wave_names(rivals.period))
    result = xr.concat([found[name] for name in SCORED], "account").assign(
        correct_by_terms=(("dictionary", "terms", "prompt"), np.array(curves)),
        dictionary_size=("dictionary", [rivals.sizes[name] for name in DICTIONARIES]),
        label_count=("neuron", rivals.labels.match.sum(1)),
        best_wave=("neuron", np.where(first == NO_TERM, "", names[first])),
    )
    return result.assign_coords(
        account=list(SCORED),
        dictionary=list(DICTIONARIES),
        terms=list(counts),
        layer=("neuron", replacer.layer),
        index=("neuron", replacer.index),
    ).assign_coords(rivals.grid[prompts].coords())
