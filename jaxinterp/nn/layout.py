"""A site's axes and sizes over all the layers that have it.

Layers may differ: one has 16 heads and the next 32, or only some have experts. Selections are
worked out in a layout that holds every layer's axes at their largest sizes, and `SiteLayout.cut`
then fits an array to one layer. A layer that lacks an axis lies at index 0 of it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.nn.site import Site

Shaped = TypeVar("Shaped", np.ndarray, jax.Array)
Sizes = dict[str, int | None]  # by axis, after prompt and position. None is as long as the prompt.


@dataclass(frozen=True)
class SiteLayout:
    name: str
    by_stage: dict[int, Site]  # as each stage that has the site declares it
    has_layers: bool  # if not, it lies in one stage outside the layers

    def __post_init__(self) -> None:
        for stage in self.stages:
            axes = list(self.sizes_at(stage))
            if axes != [axis for axis in self.features if axis in axes]:
                raise InputError(
                    f"The site {self.name!r} has the axes {axes} in layer {stage}, and "
                    f"{list(self.features)} in another. Give the two sites different names."
                )

    @cached_property
    def stages(self) -> list[int]:
        return sorted(self.by_stage)

    @cached_property
    def features(self) -> tuple[str, ...]:
        """The axes within a token, in the layer that has the most."""
        return max((site.axes[2:] for site in self.by_stage.values()), key=len)

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes that a user sees."""
        return self.full_axes if self.has_layers else self.full_axes[1:]

    @property
    def full_axes(self) -> tuple[str, ...]:
        """The axes that masks and values are spread over. Every site has `layer` among them."""
        return ("layer", "prompt", "position", *self.features)

    @property
    def has_keys(self) -> bool:
        return "key_position" in self.features

    @cached_property
    def is_uniform(self) -> bool:
        return self.is_alike_in(self.stages)

    def is_alike_in(self, stages: Iterable[int]) -> bool:
        return len({self.by_stage[stage].sizes for stage in stages}) <= 1

    def sizes_at(self, stage: int) -> Sizes:
        return dict(self.by_stage[stage].sizes)

    def sizes_in(self, stages: Iterable[int]) -> Sizes:
        """The axes that any of some stages has, each at its largest size there."""
        if self.is_uniform:
            return self.sizes_at(self.stages[0])
        declared = [self.sizes_at(stage) for stage in stages]
        sizes = {a: [each[a] or 0 for each in declared if a in each] for a in self.features}
        return {axis: max(sizes[axis]) or None for axis in self.features if sizes[axis]}

    def require_axis(self, axis: str) -> None:
        if axis not in self.axes:
            raise InputError(
                f"The site {self.name!r} has no {axis!r} axis. Its axes are {', '.join(self.axes)}."
            )

    def cut(self, array: Shaped, stage: int) -> Shaped:
        """Fit an array that ends in all the `features` to one stage's axes and sizes."""
        if self.is_uniform:
            return array
        sizes: Sizes = self.sizes_at(stage)
        index: Any = [slice(sizes[axis]) if axis in sizes else 0 for axis in self.features]
        return array[..., *index]

    def widened(self, array: Shaped, stage: int, sizes: Sizes) -> Shaped:
        """Undo `cut` for an array at a stage's full sizes: fill it with zeros up to `sizes`."""
        if self.is_uniform:
            return array
        declared = self.sizes_at(stage)
        xp = np if isinstance(array, np.ndarray) else jnp
        lacking = [i - len(self.features) for i, a in enumerate(self.features) if a not in declared]
        growth = [(0, (sizes.get(a) or 1) - (declared.get(a) or 1)) for a in self.features]
        leading = [(0, 0)] * (array.ndim - len(declared))
        return xp.pad(xp.expand_dims(array, lacking), leading + growth)
