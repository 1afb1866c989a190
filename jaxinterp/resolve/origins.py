"""Remember which layers, heads, neurons and tokens a recording holds, and label its axes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray, former_origins, origin_of, sizes
from jaxinterp.interventions.prompts import GENERATED, Batch
from jaxinterp.interventions.selections import Position
from jaxinterp.resolve.regions import Region

# The axes that a result labels with the model's indices, even if they come from no recording.
INDEXED_AXES = ("layer", "position", "head", "neuron", "feature", "expert")


@dataclass(frozen=True, eq=False)
class Origin:
    """Where the values of one site's recording came from."""

    site: str
    region: Region  # what was asked for. The recording reads 0 outside it.
    averaged: bool  # over the prompts

    def __post_init__(self) -> None:
        if self.region.names_generated(self.site):
            raise InputError(
                f"{self.region.selection!r:.200} selects generated tokens, and there are none in a "
                "recording of prompts. Use model.generate(prompts, record=...)."
            )

    @property
    def batch(self) -> Batch:
        return self.region.batch

    @property
    def axes(self) -> tuple[str, ...]:
        """The recording's axes. One that was selected by a single index is dropped."""
        region, layout = self.region, self.region.layout(self.site)
        lacking = {*layout.features} - {*region.features(self.site)}
        lacking |= {"prompt"} if self.averaged else set()
        return tuple(
            a for a in layout.axes if a not in lacking and not region.is_single(self.site, a)
        )

    @property
    def columns(self) -> Int[np.ndarray, "prompt n"]:
        """The column that each recorded position was read from, and -1 for padding."""
        listed = self.region.indices(self.site, "position")
        if listed is None:
            return np.where(self.batch.valid, np.arange(self.batch.width), -1)
        return np.asarray(listed)

    @property
    def positions(self) -> tuple[Position, ...]:
        """The recorded positions as they were given, or none if all were recorded."""
        listed = self.region.indices(self.site, "position")
        return () if listed is None else self.region.positions(self.site)[0]

    def indices(self, axis: str) -> Int[np.ndarray, " n"]:
        """The model's index of each recorded layer, head or neuron."""
        listed = self.region.indices(self.site, axis)
        return np.arange(self._size(axis)) if listed is None else np.asarray(listed)

    def holds(self, axis: str, indices: Int[np.ndarray, " n"]) -> bool:
        """Whether it has all of those layers, heads or neurons, in any order."""
        return bool(np.isin(indices, self.indices(axis)).all())

    def is_whole(self, axis: str) -> bool:
        """Whether it has all of an axis, in order."""
        if axis == "position":
            return not self.positions
        return np.array_equal(self.indices(axis), np.arange(self._size(axis)))

    def labels(self, axis: str) -> list[Any] | None:
        """A coordinate for an axis, or None if counting from 0 is right."""
        if axis != "position":
            return None if self.is_whole(axis) else self.indices(axis).tolist()
        if self.positions:
            return position_labels(self.positions, self.batch)
        # Prompts of unequal length share their last token, so they are counted from there.
        return None if self.batch.valid.all() else list(range(-self.batch.width, 0))

    def _size(self, axis: str) -> int:
        return self.region.sizes(self.site)[axis]


def position_labels(positions: tuple[Position, ...], batch: Batch) -> list[Any]:
    """Integers if all are, and else text, with "#n" for the nth if it differs by prompt.

    A span has a label for each of its tokens, counted from its end: "subject[-2]", "subject[-1]".
    Recorded replies line up at their start, and are counted from there.
    """
    if all(isinstance(position, int) for position in positions):
        return list(positions)
    labels = []
    for n, position in enumerate(positions):
        if batch.is_span(position):
            held = batch.columns_of(position) >= 0
            from_start = position == GENERATED and (held[:, :-1] >= held[:, 1:]).all()
            indices = range(held.shape[1]) if from_start else range(-held.shape[1], 0)
            labels += [f"{position}[{index}]" for index in indices]
        else:
            labels.append(str(position) if isinstance(position, int | str) else f"#{n}")
    return labels


def coordinates(values: NamedArray, layers: int | None = None) -> dict[str, list[Any]]:
    """Coordinates for a result that keeps the axes of some values, so that `.sel` is never wrong.

    An axis whose indices have been lost is labelled "#0", "#1" and so on, unless it is whole.
    `layers` is the model's number of layers, if the caller knows it.
    """
    origin, former = origin_of(values), former_origins(values)
    labels_by_axis = {}
    for axis, size in sizes(values).items():
        if axis in ("prompt", "key_position") or axis not in (*INDEXED_AXES, *former):
            continue
        if axis in former:
            known = origin is not None or former[axis].is_whole(axis)
        elif axis == "layer" and layers is not None:
            known = size == layers and not former
        else:
            known = not former  # an array that the user made is numbered as they made it
        if not known:
            labels_by_axis[axis] = [f"#{n}" for n in range(size)]
        elif axis in former and (labels := former[axis].labels(axis)) is not None:
            labels_by_axis[axis] = labels
    return labels_by_axis


def prompt_coordinates(values: NamedArray) -> dict[str, Any]:
    """The labels of a recording's prompts, if they came with an index."""
    origin: Origin | None = former_origins(values).get("prompt")
    return {} if origin is None or origin.batch.labels is None else origin.batch.coordinates


def padding(values: NamedArray) -> Bool[np.ndarray, "prompt position"] | None:
    """Where recorded values stand for no token, if anywhere."""
    former = former_origins(values)
    origin: Origin | None = former.get("position")
    if origin is None or origin != former.get("prompt"):
        return None
    padded = origin.columns < 0
    return padded if padded.any() else None
