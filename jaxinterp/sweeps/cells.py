"""The cells of a sweep, and what each of them edits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxinterp.engine.binding import slot_mask
from jaxinterp.engine.boxes import Counted, axis_sizes, readings
from jaxinterp.engine.regions import Region, Uses
from jaxinterp.engine.slots import Slots
from jaxinterp.interventions import sites


@dataclass(frozen=True)
class Cells:
    """Cells are numbered in C order over `coords`."""

    coords: dict[str, Any]
    regions: list[Region]  # the edit's one region, or one for each place on the `given` axes
    # The axes whose cells are selections: those that the user gives, and `key_position`.
    given: tuple[str, ...] = ()
    columns: np.ndarray | None = None  # [prompt, position]; -1 where a prompt is too short
    # [prompt, position]: how each position's label names its token, as in `Region.first_readings`.
    # If the labels are the selection's own list of positions, that is every entry's reading.
    # Otherwise it is that of the entries that were selected with no position.
    label_readings: Int[np.ndarray, "prompt position"] | None = None
    labels_are_listed: bool = False
    keys: np.ndarray | None = None  # as `columns`, for `key_position`
    # Filled in by `find_changes`:
    with_readings: frozenset[str] = frozenset()  # the sites where the edit `needs_readings`
    entry: np.ndarray = field(default_factory=lambda: np.empty(0))  # [cell]: first changed stage
    start: np.ndarray = field(default_factory=lambda: np.empty(0))  # [cell]: first changed column
    live: np.ndarray = field(default_factory=lambda: np.empty(0))  # [cell, prompt]: may change
    measured: np.ndarray = field(default_factory=lambda: np.empty(0))  # [cell, prompt]: not NaN

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(values) for values in self.coords.values())

    def __len__(self) -> int:
        return math.prod(self.shape)

    @property
    def unit_axis(self) -> str | None:
        return next(filter(self.sweeps, sites.UNIT_AXES), None)

    @property
    def has_selections(self) -> bool:
        """Whether the user gave selections of their own."""
        return len(self.given) > (self.keys is not None)

    def index(self, cells: np.ndarray, axis: str) -> np.ndarray:
        """Where each cell lies along an axis."""
        return np.unravel_index(cells, self.shape)[list(self.coords).index(axis)]

    def region_of(self, cells: np.ndarray) -> np.ndarray:
        """Where each cell's region is in `regions`."""
        found = np.zeros_like(cells)
        for axis in self.given:
            found = found * len(self.coords[axis]) + self.index(cells, axis)
        return found

    def along(self, cells: np.ndarray, axis: str) -> np.ndarray:
        return np.asarray(self.coords[axis])[self.index(cells, axis)]

    def units(self, cells: np.ndarray) -> np.ndarray:
        """Each cell's head, neuron or feature."""
        assert self.unit_axis is not None
        return self.along(cells, self.unit_axis)

    def sweeps(self, axis: str) -> bool:
        return axis in self.coords and axis not in self.given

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
        """For building masks of those prompts only."""
        part = replace(self, regions=[region.take(rows) for region in self.regions])
        if self.columns is None or self.label_readings is None:
            return part
        return replace(part, columns=self.columns[rows], label_readings=self.label_readings[rows])

    def uses(self, site: str) -> Uses:
        """How the cells name the prompts' tokens. Two cells may name one token in two ways."""
        every, found = readings(self.regions[0].batch), Uses()
        if self.labels_are_listed:
            assert self.columns is not None and self.label_readings is not None
            selected = np.zeros((len(self.columns), self.regions[0].batch.width), bool)
            for region in self.regions:
                selected |= region.columns(site)[:, :-1] if site in region.sites else False
            for code in np.unique(self.label_readings):
                rows, labels = np.nonzero((self.label_readings == code) & (self.columns >= 0))
                tokens = np.zeros_like(selected)
                tokens[rows, self.columns[rows, labels]] = True
                found[every[code - 1], every[code - 1]] = tokens & selected
            return found
        unstated = Counted.UNSTATED
        if self.label_readings is not None:
            unstated = every[self.label_readings[0, 0] - 1]
        for region in self.regions:
            for pair, tokens in (region.uses(site) if site in region.sites else {}).items():
                first, second = (unstated if r is Counted.UNSTATED else r for r in pair)
                found[first, second] = found.get((first, second), False) | tokens
        return found

    def touched(self, cells: np.ndarray, site: str, stage: int) -> np.ndarray:
        """Whether each cell edits a site at a stage."""
        has = np.array([stage in region.stages.get(site, ()) for region in self.regions])
        found = has[self.region_of(cells)]
        return found & (self.along(cells, "layer") == stage) if self.sweeps("layer") else found

    def mask(
        self, cells: np.ndarray, site: str, stage: int, slots: Slots, *, at_unit: bool = False
    ) -> np.ndarray:
        """[prompt, slot, *features]: what is edited, given each slot's cell (-1 for none).

        It holds readings if the edit needs them, as `slot_mask` does. With `at_unit` it is
        [prompt, slot], and holds the entry at each slot's own neuron or feature.
        """
        known = np.maximum(cells, 0)
        active = ((cells >= 0) & self.touched(known, site, stage))[None]
        if self.columns is not None:
            active = active & (self.columns[:, self.index(known, "position")] == slots.columns)
        regions = np.where(active.any(0), self.region_of(known), -1)
        if at_unit:
            mask = self._mask_at_neurons(regions, self.units(known), site, stage, slots)
        elif self.given:
            mask = self._given_mask(regions, site, stage, slots)
        else:
            mask = slot_mask(self.regions[0], site, stage, slots, site in self.with_readings)
        features = tuple(range(2, mask.ndim))
        if site in self.with_readings and self.label_readings is not None:
            labels = np.expand_dims(self.label_readings[:, self.index(known, "position")], features)
            mask = self._read_as_labelled(mask, labels)
        if self.unit_axis is not None and not at_unit:
            size = axis_sizes(self.regions[0].spec, self.regions[0].batch, site)[self.unit_axis]
            own = self.units(known)[:, None] == np.arange(size)
            mask = mask * np.expand_dims(own, (0, *features[1:]))
        return mask * np.expand_dims(active, features)

    def joint_masks(
        self, region: Region, site: str, stage: int, slots: Slots
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Masks that hold all of a region's cells at once, each with the `columns` that it serves.

        There are several if two listed positions are one token and take different values.
        """
        mask = slot_mask(region, site, stage, slots, site in self.with_readings)
        if site not in self.with_readings or self.columns is None or self.label_readings is None:
            yield mask, self.columns
            return
        for code in np.unique(self.label_readings):
            columns = np.where(self.label_readings == code, self.columns, -1)
            yield self._read_as_labelled(mask, code), columns

    def _read_as_labelled(self, mask: np.ndarray, labels: np.ndarray) -> np.ndarray:
        unstated = len(readings(self.regions[0].batch))
        return np.where(mask > 0 if self.labels_are_listed else mask == unstated, labels, mask)

    def _given_mask(self, regions: np.ndarray, site: str, stage: int, slots: Slots) -> np.ndarray:
        """`regions` has the number of each slot's region, or -1."""
        # One shape for every tile, whichever selections it holds. It may be that none has the site.
        shapes = {region.shape(site) for region in self.regions if site in region.sites}
        shape = np.broadcast_shapes((1,) * (2 + len(sites.features(site))), *shapes)
        last = len(slots.key_columns) if sites.has_keys(site) and shape[-1] > 1 else shape[-1]
        with_readings = site in self.with_readings
        mask = np.zeros((shape[0], len(slots), *shape[2:-1], last), int if with_readings else bool)
        for number in np.unique(regions[regions >= 0]):
            own = slot_mask(self.regions[number], site, stage, slots, with_readings)
            mask[:, regions == number] = own[:, regions == number] if own.shape[1] > 1 else own
        return mask

    def _mask_at_neurons(
        self, regions: np.ndarray, neurons: np.ndarray, site: str, stage: int, slots: Slots
    ) -> np.ndarray:
        with_readings = site in self.with_readings
        mask = np.zeros((self.regions[0].prompts, len(slots)), np.int16 if with_readings else bool)
        for number in np.unique(regions[regions >= 0]):
            by_group, groups = self.regions[number].factored(site, stage, with_readings)
            groups = groups[:, np.minimum(slots.columns, groups.shape[1] - 1)]
            own = by_group[np.arange(len(by_group))[:, None], groups, neurons % by_group.shape[2]]
            np.copyto(mask, own, where=regions == number)
        return mask

    def pieces(self) -> Iterator[tuple[str, int, Region, np.ndarray]]:
        """Each edited site, stage and region, with the numbers [position, unit] of its cells."""
        numbers = np.arange(len(self)).reshape(self.shape)
        ordinary = ["layer", "position", self.unit_axis or "head"]
        order = [*self.given, *filter(self.sweeps, ordinary)]
        numbers = numbers.transpose([list(self.coords).index(axis) for axis in order])
        sizes = [len(self.coords[axis]) if self.sweeps(axis) else 1 for axis in ordinary]
        numbers = numbers.reshape(len(self.regions), *sizes)
        for region, by_layer in zip(self.regions, numbers, strict=True):
            for site in region.sites:
                for stage in region.stages[site]:
                    layers = (
                        np.equal(self.coords["layer"], stage) if self.sweeps("layer") else [True]
                    )
                    for chosen in by_layer[layers]:
                        yield site, stage, region, chosen
