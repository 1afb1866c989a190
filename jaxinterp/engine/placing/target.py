"""What an edit needs values for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from jaxinterp.engine.boxes import axis_sizes
from jaxinterp.engine.origins import Origin
from jaxinterp.engine.regions import Region, Uses
from jaxinterp.errors import InputError
from jaxinterp.interventions.selections import Position
from jaxinterp.loading.tokens import Codec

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
    uses: Uses
    codec: Codec
    what: str  # the values, in a message
    whole_vectors: bool  # a subspace reads all of the last axis, however little of it is edited
    is_followed: bool  # whether it holds tokens that follow the prompt

    @property
    def tokens(self) -> np.ndarray:
        """[prompt, width]: the tokens that take values."""
        batch = self.region.batch
        return reduce(or_, self.uses.values(), np.zeros((len(batch), batch.width), bool))

    @property
    def keys(self) -> list[Position]:
        """Every `key_position` that says where the values go."""
        leaves = (at for region in self.applied for at, _ in region.leaves(self.site))
        return [key for at in dict.fromkeys(leaves) for key in at.indices.get("key_position", ())]

    def size(self, axis: str) -> int:
        return axis_sizes(self.region.spec, self.region.batch, self.site)[axis]

    def needs(self, axis: str) -> np.ndarray:
        """The layers, heads or neurons that take values."""
        needed = np.zeros(self.size(axis), bool)
        for region in self.applied:
            if axis == "layer":
                needed[region.stages[self.site]] = True
            else:
                needed |= region.units(self.site)
        return np.flatnonzero(needed)


def takes_mean(origin: Origin, target: Target) -> bool:
    return origin.averaged or target.kind == "mean"


def lost_indices(where: str, target: Target) -> InputError:
    return InputError(
        f"{target.what} were computed from a recording that has {where}, and no longer know which "
        f"is which. Record just what is edited, in the selection's order. {BY_ORDER_ALONE}"
    )


def require_one_length(axis: str, target: Target) -> None:
    """Refuse hand-made values along a whole axis of tokens, if they could count from either end."""
    batch, listed = target.region.batch, target.region.indices(target.site, axis)[0]
    if not batch.is_of_one_length and (listed is None or listed.shape[1] != batch.width):
        raise InputError(
            f"{target.what} have one entry for each {axis}, but the prompts differ in length, so "
            "they could count from either end. List the positions in the selection, with a value "
            "for each. Or give the values a `prompt` axis, and pad each row on the left."
        )
