"""Compute the metric `activation`: the sum of a selection's values, taken inside each stage.

A stage's taps sum what is selected at each slot, so no site's whole value leaves the stage. These
sums stand where other metrics have the last hidden states, as if those had a width of 1.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxinterp.engine.binding import slot_mask
from jaxinterp.engine.slots import Slots
from jaxinterp.engine.step import SUM, SiteSum
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import Batch
from jaxinterp.interventions.selections import Selection
from jaxinterp.nn.attention import AttentionSettings
from jaxinterp.nn.context import FILLER, Places
from jaxinterp.nn.network import Network
from jaxinterp.resolve.regions import Region
from jaxinterp.resolve.requests import over_features

Sums = Mapping[tuple[int, str], Float[Array, "prompt slot"]]  # by stage and recorded point

_sees = jax.jit(Places.sees, static_argnums=2)


@dataclass(frozen=True)
class Activation:
    """The selection of an `activation` metric, checked against a model and a batch."""

    region: Region
    number: int = 0  # keeps its sums apart from those of other metrics in the same pass

    @classmethod
    def of(cls, network: Network, batch: Batch, where: Selection) -> "Activation":
        if network.spec.wrapped is not None:
            raise InputError(
                "ji.metrics.activation cannot read a wrapped module. Use Model.record for that."
            )
        activation = cls(Region(where, network.spec, batch).require_any())
        region = activation.region
        if any(map(region.names_generated, region.sites)) or not activation.tokens.any():
            raise InputError(
                f"ji.metrics.activation reads only the prompt's own tokens, but got {where!r:.200}."
            )
        return activation

    @property
    def stages(self) -> set[int]:
        return set().union(*self.region.stages.values())

    @property
    def tokens(self) -> Bool[np.ndarray, "prompt width"]:
        """Flag the tokens at which anything is summed."""
        return np.any([self.region.columns(site)[:, :-1] for site in self.region.sites], 0)

    def take(self, rows: np.ndarray) -> "Activation":
        return replace(self, region=self.region.take(rows))

    def site_sums(self, batch: Batch, stage: int, slots: Slots) -> list[SiteSum]:
        """Make what a stage's taps sum, for the slots that it computes."""
        sums = []
        for site in (site for site, stages in self.region.stages.items() if stage in stages):
            in_prompt = (slots.columns < batch.width) & (slots.run != FILLER)
            mask = slot_mask(self.region, site, stage, slots, None)
            mask = mask & over_features(batch.valid[:, slots.columns] & in_prompt, mask.ndim - 2)
            if self.region.layout(site).has_keys:
                # An edit may write at keys that the query cannot see, such as another cell's.
                view, settings = slots.view(batch), self.region.spec.mixers[stage]
                assert isinstance(settings, AttentionSettings)
                mask = _sees(view.slots, view.keys, settings.window)[:, :, None] & mask
            sums.append(SiteSum(site, self._point(site), mask))
        return sums

    def terms(self, sums: Sums) -> dict[tuple[int, str], Float[Array, "prompt slot"]]:
        """Pick this metric's sums out of all that a pass has recorded."""
        points = {self._point(site) for site in self.region.sites}
        return {(stage, point): sums[stage, point] for stage, point in sums if point in points}

    def at_slots(self, sums: Sums, slots: np.ndarray) -> Float[Array, "prompt 1 scored 1"]:
        """Add up this metric's sites and stages at some slots, in the shape of hidden states."""
        return _added(list(self.terms(sums).values()), slots)

    def _point(self, site: str) -> str:
        return f"{SUM}{self.number} {site}"


@jax.jit
def _added(terms: list[Array], slots: np.ndarray) -> Array:
    return sum(terms[1:], terms[0])[:, None, slots, None]
