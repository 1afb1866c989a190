"""Work out where a family's files hold each of our weights, and how its entries are laid out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxinterp.loading.families import FAMILIES
from jaxinterp.nn.attention import AttentionSettings
from jaxinterp.nn.block import block_settings, block_shapes
from jaxinterp.nn.delta import DeltaSettings
from jaxinterp.nn.experts import ExpertSettings
from jaxinterp.nn.spec import LESS_ONE, Shapes, Spec, outer_shapes

Index = tuple[slice, ...]


class Columns(NamedTuple):
    """Our part of a tensor that holds several weights: the same columns of each of some groups."""

    groups: int
    start: int
    stop: int


@dataclass(frozen=True)
class StoredWeight:
    """Where one of our weights is stored, or one expert's part of it."""

    key: str  # without the family's prefix
    shape: tuple[int, ...]  # as stored
    transposed: bool = False
    columns: Columns | None = None
    expert: int | None = None

    def select(self, index: Index, stored: np.ndarray) -> np.ndarray:
        """Take part of our weight out of the stored tensor."""
        stored = stored[:, 0] if stored.ndim == 3 else stored  # a convolution's one input channel
        return self._our_columns(stored.T if self.transposed else stored)[index]

    def select_factors(
        self, index: Index, left: np.ndarray, right: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give factors whose product is `select(index, left @ right)`."""
        if self.transposed:
            left, right = right.T, left.T
        rows, columns = (*index, slice(None), slice(None))[:2]
        return left[rows], self._our_columns(right)[:, columns]

    def as_stored(self, weights: list[np.ndarray]) -> np.ndarray:
        """Put together the stored tensor, from all of our weights that it holds."""
        whole = weights[0]
        if self.columns is not None:
            lead = whole.shape[:-1]
            grouped = [weight.reshape(*lead, self.columns.groups, -1) for weight in weights]
            whole = np.concatenate(grouped, -1).reshape(*lead, -1)
        return np.ascontiguousarray(whole.T if self.transposed else whole).reshape(self.shape)

    def _our_columns(self, matrix: np.ndarray) -> np.ndarray:
        if self.columns is None:
            return matrix
        (groups, start, stop), lead = self.columns, matrix.shape[:-1]
        return matrix.reshape(*lead, groups, -1)[..., start:stop].reshape(*lead, -1)


def entries(spec: Spec) -> dict[tuple[int | None, str], list[StoredWeight]]:
    """List every weight by layer (None outside the blocks) and name. Each expert has an entry."""
    outer = FAMILIES[spec.family].outer
    places: dict[tuple[int | None, str], list[StoredWeight]] = {
        (None, name): [StoredWeight(_key(outer, name), shape)]
        for name, shape in outer_shapes(spec).items()
    }
    for layer in range(spec.layers):
        places |= {(layer, name): each for name, each in _in_block(spec, layer).items()}
    return places


def _in_block(spec: Spec, layer: int) -> dict[str, list[StoredWeight]]:
    family, shapes = FAMILIES[spec.family], block_shapes(spec, layer)
    _, mixer, mlp = block_settings(spec, layer)
    modules = {**family.block, **(family.delta if isinstance(mixer, DeltaSettings) else {})}
    modules |= family.experts if isinstance(mlp, ExpertSettings) else {}
    keys = {name: f"{family.layers}.{layer}.{_key(modules, name)}" for name in shapes}
    by_head = family.fused == "head, part, dim" or (
        isinstance(mixer, AttentionSettings) and mixer.gated
    )
    places = {}
    for name, key in keys.items():
        together = {other: shapes[other] for other in keys if keys[other] == key}
        columns, shape = _columns(name, together, spec.heads if by_head else 1)
        if len(shape) == 3:
            entry = StoredWeight(key, shape[:0:-1], transposed=True)
            places[name] = [replace(entry, key=key.format(i), expert=i) for i in range(shape[0])]
            continue
        stored = shape[::-1] if family.transposed else shape
        stored = (stored[0], 1, stored[1]) if name == "convolution" else stored
        places[name] = [StoredWeight(key, stored, family.transposed, columns)]
    return places


def _columns(name: str, together: Shapes, groups: int) -> tuple[Columns | None, tuple[int, ...]]:
    """Find a weight among those that share a tensor, and give that tensor's shape [in, out]."""
    if len(together) == 1:
        return None, together[name]
    widths = [shape[-1] // groups for shape in together.values()]
    start = sum(widths[: list(together).index(name)])
    columns = Columns(groups, start, start + together[name][-1] // groups)
    return columns, (*together[name][:-1], groups * sum(widths))


def _key(modules: Mapping[str, str], name: str) -> str:
    if modules.get(name, "").endswith("="):
        return modules[name].removesuffix("=")
    if name.endswith("_bias"):
        return f"{modules[name.removesuffix('_bias')]}.bias"
    return f"{modules[name.removesuffix(LESS_ONE)]}.weight"
