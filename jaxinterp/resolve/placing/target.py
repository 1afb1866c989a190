"""Describe the part of a site that an edit needs values for, and word the refusals of a misfit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.interventions.selections import Position
from jaxinterp.loading.tokens import Codec
from jaxinterp.nn.layout import SiteLayout
from jaxinterp.resolve.anchors import TokensByAnchor
from jaxinterp.resolve.origins import Origin
from jaxinterp.resolve.regions import Region

BY_ORDER_ALONE = (
    "To place the values by their order alone, unwrap them and name them with ji.named."
)
HOW_TO_MOVE = (
    "To move a value on purpose, record one index and not a list, as in layer=3, position=-1. "
    + BY_ORDER_ALONE
)


@dataclass(frozen=True)
class Target:
    """The part of one site that an edit puts values into."""

    kind: str  # of the edit
    site: str
    region: Region  # the edit's selection
    applied: Sequence[Region]  # what of it is ever edited: all of it, or a sweep's given cells
    by_anchor: TokensByAnchor
    codec: Codec
    what: str  # the values, in a message
    whole_vectors: bool  # a subspace reads all of the last axis, however little of it is edited
    is_followed: bool  # whether it holds tokens that follow the prompt

    @property
    def layout(self) -> SiteLayout:
        return self.region.layout(self.site)

    @property
    def tokens(self) -> np.ndarray:
        """[prompt, width]: the tokens that take values."""
        batch = self.region.batch
        return reduce(or_, self.by_anchor.values(), np.zeros((len(batch), batch.width), bool))

    @property
    def keys(self) -> list[Position]:
        """Every `key_position` that says where the values go."""
        leaves = (at for region in self.applied for at, _ in region.leaves(self.site))
        return [key for at in dict.fromkeys(leaves) for key in at.indices.get("key_position", ())]

    def size(self, axis: str) -> int:
        return self.region.sizes(self.site)[axis]

    def needs(self, axis: str) -> np.ndarray:
        """The layers, heads or neurons whose values are read."""
        is_read_whole = self.whole_vectors and axis == self.region.features(self.site)[-1]
        needed = np.full(self.size(axis), is_read_whole)
        for region in self.applied:
            if axis == "layer":
                needed[region.stages[self.site]] = True
            else:
                needed |= region.touched(self.site, axis)[: len(needed)]
        return np.flatnonzero(needed)

    def takes_mean(self, origin: Origin) -> bool:
        return origin.averaged or self.kind == "mean"

    def lost_indices(self, where: str) -> InputError:
        return InputError(
            f"{self.what} were computed from a recording that has {where}, and no longer know "
            "which is which. Record just what is edited, in the selection's order. "
            + BY_ORDER_ALONE
        )

    def require_one_length(self, axis: str) -> None:
        """Refuse hand-made values along a whole axis of tokens that could count from either end."""
        batch, listed = self.region.batch, self.region.indices(self.site, axis)
        if not batch.is_of_one_length and (listed is None or listed.shape[1] != batch.width):
            raise InputError(
                f"{self.what} have one entry for each {axis}, but the prompts differ in length, so "
                "they could count from either end. List the positions in the selection, with a "
                "value for each. Or give the values a `prompt` axis, and pad each row on the left."
            )
