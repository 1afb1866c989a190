"""What each account says that the neurons do on held-out prompts. No model is run here."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.arithmetic.accounts import terms
from jaxinterp.arithmetic.accounts.fits import Chosen, Fitter, Flags, Maps
from jaxinterp.arithmetic.grid import Grid

ACCOUNTS = ("mean", "swapped", "labels", "without_labels", "indicators", "waves")
DICTIONARIES = ("indicators", "waves")
EQUAL_SIZE = {name: f"{name}_equal_size" for name in DICTIONARIES}
# For each account, the name of the neurons' activations less what it explains.
WITHOUT = {name: f"without_{name}" for name in ("labels", *DICTIONARIES)}

Fits = Mapping[Hashable, Maps]  # by account, or by dictionary and number of terms


@dataclass(frozen=True, eq=False)
class Rivals:
    """Some neurons over a grid, and all that the accounts need to fit them."""

    activation: Maps
    layer: Int[np.ndarray, " neuron"]
    grid: Grid
    held_out: Flags
    match: Bool[np.ndarray, "neuron label"]  # a label is a heuristic that some neuron matches
    holds: Bool[np.ndarray, "label prompt"]
    catalogue: Bool[np.ndarray, "heuristic prompt"]
    period: int

    @cached_property
    def fitters(self) -> dict[str, Fitter]:
        found = terms.indicators(self.grid, self.catalogue), terms.waves(self.grid, self.period)
        return {
            name: Fitter(dictionary, self.activation, self.held_out)
            for name, dictionary in zip(DICTIONARIES, found, strict=True)
        }

    @property
    def sizes(self) -> dict[str, int]:
        """The terms of each dictionary."""
        return {name: len(fitter.terms) for name, fitter in self.fitters.items()}

    def fits(
        self, prompts: np.ndarray, counts: Sequence[int], headline: int, rng: np.random.Generator
    ) -> Fits:
        """Fit every account, and each dictionary with each number of terms in `counts`."""
        fits, smallest = self._by_labels(prompts, rng), min(self.sizes.values())
        for name, fitter in self.fitters.items():
            order = fitter.ranked(max(counts))
            for count in counts:
                fits[name, count] = fitter.fit_ranked(order[:, :count], prompts)
            fits[name] = fits[EQUAL_SIZE[name]] = fits[name, headline]
            if self.sizes[name] > smallest:
                # Each neuron draws its own part of the larger dictionary, so that the outcome does
                # not rest on one lucky draw.
                kept = np.tile(np.arange(self.sizes[name]) < smallest, (len(self.activation), 1))
                order = fitter.ranked(headline, rng.permuted(kept, axis=1))
                fits[EQUAL_SIZE[name]] = fitter.fit_ranked(order, prompts)
        return fits

    def _by_labels(self, prompts: np.ndarray, rng: np.random.Generator) -> dict[Hashable, Maps]:
        """Fit the accounts that use each neuron's labels, and their controls."""
        fitter = Fitter(terms.indicators(self.grid, self.holds), self.activation, self.held_out)
        mean, fitted = fitter.mean[:, None], fitter.fit(self.match, prompts)
        return {
            "exact": self.activation[:, prompts],
            "mean": np.broadcast_to(mean, fitted.shape),
            "swapped": fitter.fit(swapped(self.match, self.layer, rng), prompts),
            "labels": fitted,
            "without_labels": self.activation[:, prompts] - (fitted - mean),
        }


def swapped(match: Chosen, layer: Int[np.ndarray, " neuron"], rng: np.random.Generator) -> Chosen:
    """Each classified neuron with the labels of another of its layer, or none if it is alone."""
    found = np.zeros_like(match)
    for own in np.unique(layer):
        ring = rng.permutation(np.flatnonzero((layer == own) & match.any(1)))
        if len(ring) > 1:
            found[ring] = match[np.roll(ring, 1)]
    return found
