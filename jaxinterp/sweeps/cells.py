"""The cells of a sweep, and what each of them edits.

A cell is the edit narrowed to one label of each swept axis. `Cells.parts` writes that out as masks
for the slots of a tile, and `Cells.pieces` goes through all cells at once, site by site.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.engine.binding import Parts, slot_mask
from jaxinterp.engine.slots import Slots
from jaxinterp.nn.layout import Shaped
from jaxinterp.resolve.anchors import Counted, PositionAnchor, TokensByAnchor
from jaxinterp.resolve.indices import Mask
from jaxinterp.resolve.regions import Region
from jaxinterp.resolve.requests import over_features

CellNumbers: TypeAlias = Int[np.ndarray, " cell"]
Columns: TypeAlias = Int[np.ndarray, "prompt label"]  # -1 where a prompt has no such token
# For each of a layer's axes within a token, the indices that are swept, or None if it is not swept.
Units: TypeAlias = tuple[Int[np.ndarray, " unit"] | None, ...]


class Piece(NamedTuple):
    """The cells that edit one region at one site and stage."""

    site: str
    stage: int
    region: Region
    # An axis that is not swept has size 1. `unit` runs over all combinations of `units`.
    numbers: Int[np.ndarray, "position unit"]
    units: Units


def per_unit(values: Shaped, units: Units, combine: Callable[..., Shaped]) -> Shaped:
    """Reduce [prompt, token, *features] to [prompt, token, unit or 1], by a sum or an `any`."""
    values = combine(values, tuple(i for i, each in enumerate(units, 2) if each is None))
    if math.prod(values.shape[2:]) > 1:
        for axis, indices in enumerate((each for each in units if each is not None), 2):
            values = values.take(indices % values.shape[axis], axis)
    return values.reshape(*values.shape[:2], -1)


@dataclass(frozen=True)
class Cells:
    """All cells of a sweep. They are numbered as the entries of an array over `coords` are."""

    coords: dict[str, np.ndarray | list]  # the labels of each swept axis
    regions: list[Region]  # the edit's one region, or one for each place on the `given` axes
    # The axes whose cells are selections: those that the user gives, and `key_position`.
    given: tuple[str, ...] = ()
    columns: Columns | None = None  # of each label of `position`
    # Where the labels of `position` have each anchor. If the labels are the selection's own list of
    # positions, that is every entry's anchor. If not, it is that of the entries with no position.
    label_anchors: dict[PositionAnchor, Bool[np.ndarray, "prompt label"]] = field(
        default_factory=dict
    )
    labels_are_listed: bool = False
    keys: Columns | None = None  # of each label of `key_position`
    # Filled in by `find_changes`:
    split_by_anchor: frozenset[str] = frozenset()  # the sites where the edit `depends_on_anchor`
    # The first stage, and the first column, that each cell changes.
    entry: Int[np.ndarray, " cell"] = field(default_factory=lambda: np.empty(0))
    start: Int[np.ndarray, " cell"] = field(default_factory=lambda: np.empty(0))
    # Where the metric may differ from the baseline, and where it is not NaN.
    live: Bool[np.ndarray, "cell prompt"] = field(default_factory=lambda: np.empty(0))
    measured: Bool[np.ndarray, "cell prompt"] = field(default_factory=lambda: np.empty(0))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(labels) for labels in self.coords.values())

    def __len__(self) -> int:
        return math.prod(self.shape)

    @property
    def unit_axes(self) -> list[str]:
        """The swept axes that lie within a token, such as `head`, or `expert` and `neuron`."""
        return [a for a in self.coords if self.sweeps(a) and a not in ("layer", "position")]

    @property
    def has_selections(self) -> bool:
        """Whether the user gave selections of their own."""
        return len(self.given) > (self.keys is not None)

    def sweeps(self, axis: str) -> bool:
        return axis in self.coords and axis not in self.given

    def index(self, cells: CellNumbers, axis: str) -> CellNumbers:
        """Find where each cell lies along an axis."""
        return np.unravel_index(cells, self.shape)[list(self.coords).index(axis)]

    def along(self, cells: CellNumbers, axis: str) -> CellNumbers:
        """Give each cell's label on an axis."""
        return np.asarray(self.coords[axis])[self.index(cells, axis)]

    def region_of(self, cells: CellNumbers) -> CellNumbers:
        """Find where each cell's region is in `regions`."""
        places = np.zeros_like(cells)
        for axis in self.given:
            places = places * len(self.coords[axis]) + self.index(cells, axis)
        return places

    def same_along(self, other: "Cells", axis: str) -> bool:
        """Whether both have the same labels on an axis, and mean the same tokens by them."""
        tokens = {
            "position": (self.columns, other.columns),
            "key_position": (self.keys, other.keys),
        }
        same_labels = list(self.coords[axis]) == list(other.coords[axis])
        ours, theirs = map(np.asarray, tokens.get(axis, (None, None)))
        return same_labels and np.array_equal(ours, theirs)

    def take(self, rows: np.ndarray) -> "Cells":
        """Narrow the masks to some prompts."""
        return replace(
            self,
            regions=[region.take(rows) for region in self.regions],
            columns=None if self.columns is None else self.columns[rows],
            label_anchors={anchor: flags[rows] for anchor, flags in self.label_anchors.items()},
        )

    def tokens_by_anchor(self, site: str) -> TokensByAnchor:
        """Say how the cells name the prompts' tokens. Two cells may name one token in two ways."""
        by_anchor: TokensByAnchor = {}
        regions = [region for region in self.regions if site in region.sites]
        if self.labels_are_listed:
            assert self.columns is not None
            nothing = np.zeros((len(self.columns), self.regions[0].batch.width), bool)
            selected = reduce(or_, (region.columns(site)[:, :-1] for region in regions), nothing)
            for anchor, flags in self.label_anchors.items():
                rows, labels = np.nonzero(flags & (self.columns >= 0))
                tokens = nothing.copy()
                tokens[rows, self.columns[rows, labels]] = True
                by_anchor[anchor, anchor] = tokens & selected
            return by_anchor
        unstated = next(iter(self.label_anchors), Counted.UNSTATED)
        for region in regions:
            for pair, tokens in region.tokens_by_anchor(site).items():
                first, second = (unstated if each is Counted.UNSTATED else each for each in pair)
                by_anchor[first, second] = by_anchor.get((first, second), False) | tokens
        return by_anchor

    def have_site(self, site: str) -> bool:
        """Whether any cell has this site of the edit. The user's selections may leave one out."""
        return any(site in region.sites for region in self.regions)

    def touched(self, cells: CellNumbers, site: str, stage: int) -> Bool[np.ndarray, " cell"]:
        """Flag the cells that edit a site at a stage."""
        has_stage = np.array([stage in region.stages.get(site, ()) for region in self.regions])
        flags = has_stage[self.region_of(cells)]
        return flags & (self.along(cells, "layer") == stage) if self.sweeps("layer") else flags

    def parts(
        self, cells: CellNumbers, site: str, stage: int, slots: Slots, *, at_unit: bool = False
    ) -> Parts:
        """Write out what is edited, given each slot's cell (-1 for none).

        With `at_unit`, a mask is [prompt, slot], and holds the entry at each slot's own neuron or
        feature.
        """
        real_cells = np.maximum(cells, 0)
        active = ((cells >= 0) & self.touched(real_cells, site, stage))[None]
        labels = self.index(real_cells, "position") if self.columns is not None else None
        if self.columns is not None:
            active = active & (self.columns[:, labels] == slots.columns)
        regions = np.where(active.any(0), self.region_of(real_cells), -1)

        def mask_of(anchor: PositionAnchor | None) -> Mask:
            if at_unit:
                units = self.along(real_cells, self.unit_axes[0])
                return self._mask_at_units(regions, units, site, stage, slots, anchor) & active
            mask = self._mask_of_regions(regions, site, stage, slots, anchor)
            return (
                mask
                & self._own_units(real_cells, site, stage)
                & over_features(active, mask.ndim - 2)
            )

        by_label = {anchor: flags[:, labels] for anchor, flags in self.label_anchors.items()}
        return self._by_anchor(site, mask_of, by_label)

    def joint_parts(self, piece: Piece, slots: Slots) -> Iterator[tuple[Parts, Columns | None]]:
        """Write out all of a piece's cells at once, with the `columns` that the masks serve.

        There are several such if two listed positions are one token and take different values.
        """

        def mask_of(anchor: PositionAnchor | None) -> Mask:
            return slot_mask(piece.region, piece.site, piece.stage, slots, anchor)

        if piece.site not in self.split_by_anchor or self.columns is None:
            yield self._by_anchor(piece.site, mask_of, {}), self.columns
            return
        for anchor, flags in self.label_anchors.items():
            parts = self._by_anchor(piece.site, mask_of, {anchor: np.ones((1, 1), bool)})
            yield parts, np.where(flags, self.columns, -1)

    def pieces(self) -> Iterator[Piece]:
        """Go through each edited region, site and stage. Cells that a layer lacks are left out."""
        axes = [*self.given, "layer", "position", *self.unit_axes]
        order = [list(self.coords).index(a) for a in axes if a in self.given or self.sweeps(a)]
        sizes = [len(self.coords[a]) if self.sweeps(a) else 1 for a in axes[len(self.given) :]]
        numbers = np.arange(len(self)).reshape(self.shape).transpose(order)
        for region, by_layer in zip(self.regions, numbers.reshape(-1, *sizes), strict=True):
            for site in region.sites:
                for stage in region.stages[site]:
                    layers = self.coords["layer"] if self.sweeps("layer") else [stage]
                    for of_layer in by_layer[np.equal(layers, stage)]:
                        yield from self._piece(region, site, stage, of_layer)

    def _piece(
        self, region: Region, site: str, stage: int, numbers: Int[np.ndarray, "position *units"]
    ) -> Iterator[Piece]:
        sizes, swept, indices = region.layout(site).sizes_at(stage), self.unit_axes, {}
        for place, axis in enumerate(swept, 1):
            exists = np.less(self.coords[axis], sizes.get(axis) or 0)
            indices[axis] = np.asarray(self.coords[axis])[exists]
            numbers = numbers if exists.all() else numbers.compress(exists, place)
        if numbers.size:
            numbers = numbers.transpose(0, *(1 + swept.index(a) for a in sizes if a in swept))
            units = tuple(indices.get(axis) for axis in sizes)
            yield Piece(site, stage, region, numbers.reshape(len(numbers), -1), units)

    def _by_anchor(
        self,
        site: str,
        mask_of: Callable[[PositionAnchor | None], Mask],
        by_label: dict[PositionAnchor, Bool[np.ndarray, "#prompt #slot"]],
    ) -> Parts:
        """Split a mask by anchor, given the anchor that each slot's label of `position` has."""
        if site not in self.split_by_anchor:
            return {None: mask_of(None)}
        parts: dict[PositionAnchor | None, Mask] = {}
        if not self.labels_are_listed:
            anchors = (a for r in self.regions if site in r.sites for a in r.anchors(site))
            parts = {anchor: mask_of(anchor) for anchor in dict.fromkeys(anchors)}
        if by_label and (self.labels_are_listed or Counted.UNSTATED in parts):
            relabelled = mask_of(None) if self.labels_are_listed else parts.pop(Counted.UNSTATED)
            for anchor, flags in by_label.items():
                part = relabelled & over_features(flags, relabelled.ndim - 2)
                parts[anchor] = parts[anchor] | part if anchor in parts else part
        return parts

    def _own_units(self, cells: CellNumbers, site: str, stage: int) -> Mask:
        """Flag each slot's own head or neuron, as [1, slot, *features]."""
        region = next(region for region in self.regions if site in region.sites)
        sizes, flags = region.layout(site).sizes_at(stage), np.array(True)
        for axis in self.unit_axes:
            if axis not in sizes:
                return np.array(False)
            is_own = self.along(cells, axis)[:, None] == np.arange(sizes[axis] or 0)
            flags = flags & is_own.reshape(1, len(cells), *(-1 if a == axis else 1 for a in sizes))
        return flags

    def _mask_of_regions(
        self,
        regions: np.ndarray,
        site: str,
        stage: int,
        slots: Slots,
        anchor: PositionAnchor | None,
    ) -> Mask:
        """`regions` has the number of each slot's region, or -1."""
        if not self.given:
            return slot_mask(self.regions[0], site, stage, slots, anchor)
        # One shape for every tile, whichever selections it holds.
        having = [region for region in self.regions if site in region.sites]
        layout = having[0].layout(site)
        shape = np.broadcast_shapes(*{region.shape(site) for region in having})
        prompts, _, *features = layout.cut(np.broadcast_to(False, shape), stage).shape
        if layout.has_keys and features[-1] > 1:
            features[-1] = len(slots.key_columns)
        mask = np.zeros((prompts, len(slots), *features), bool)
        for number in np.unique(regions[regions >= 0]):
            part = slot_mask(self.regions[number], site, stage, slots, anchor)
            chosen = regions == number
            mask[:, chosen] = part[:, chosen] if part.shape[1] > 1 else part
        return mask

    def _mask_at_units(
        self,
        regions: np.ndarray,
        units: np.ndarray,
        site: str,
        stage: int,
        slots: Slots,
        anchor: PositionAnchor | None,
    ) -> Bool[np.ndarray, "prompt slot"]:
        mask = np.zeros((self.regions[0].prompts, len(slots)), bool)
        for number in np.unique(regions[regions >= 0]):
            by_group, groups = self.regions[number].grouped_mask(site, stage, anchor)
            groups = groups[:, np.minimum(slots.columns, groups.shape[1] - 1)]
            part = by_group[np.arange(len(by_group))[:, None], groups, units % by_group.shape[2]]
            np.copyto(mask, part, where=regions == number)
        return mask
