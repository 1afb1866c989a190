"""List the cells that `over=` asks for: the labels of each swept axis, and what they select."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import and_, or_
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.engine.binding import BoundEdit
from jaxinterp.errors import InputError, suggest
from jaxinterp.interventions import sites
from jaxinterp.interventions.arrays import named
from jaxinterp.interventions.prompts import Batch
from jaxinterp.interventions.selections import Position, Selection, as_selection, at
from jaxinterp.resolve.anchors import Counted, PositionAnchor, anchors_of, listed_columns
from jaxinterp.resolve.origins import position_labels
from jaxinterp.resolve.regions import Region
from jaxinterp.sweeps.cells import Cells, Columns

RESERVED = ("step", "prompt", "baseline", "done", "exact", "result")

LabelAnchors = dict[PositionAnchor, Bool[np.ndarray, "prompt label"]]


def list_cells(edit: BoundEdit, over: Any, *, may_be_one: bool) -> Cells:
    """List an edit's cells. With `may_be_one`, `over=()` is allowed and gives the whole edit."""
    _refuse_traced(edit.region)
    axes = _axes(over, may_be_one, edit)
    cells, coords = Cells({}, [edit.region]), dict[str, Any]()
    given: dict[str, list[Selection]] = {}
    keys = None
    for axis, selections in axes.items():
        if selections is not None:
            coords[axis] = list(selections)
            given[axis] = [as_selection(selection) for selection in selections.values()]
            continue
        for site in edit.sites:
            edit.region.layout(site).require_axis(axis)
        if axis == "position":
            cells = _positions(edit)
            coords[axis] = cells.coords[axis]
        elif axis == "key_position":
            coords[axis], keys = _keys(edit)
            given[axis] = [_at_key(edit, *key) for key in zip(coords[axis], keys.T, strict=True)]
        else:
            coords[axis] = _indices(edit, axis)
    cells = replace(cells, coords=coords, given=tuple(given), keys=keys)
    if given:
        cells = replace(cells, regions=_regions(edit, axes, given, cells.labels_are_listed))
    _refuse_generated(cells)
    return cells


def labelled_axis(given: Mapping[Any, Any], what: str, like: str) -> tuple[str, Mapping[Any, Any]]:
    """The name and the items of `{name: {label: item}}`."""
    axis, items = next(iter(given.items()), ("", None))
    if len(given) != 1 or not isinstance(axis, str) or not isinstance(items, Mapping):
        raise InputError(f"Give one axis of {what} in a dict: {like}.")
    if axis in RESERVED:
        raise InputError(f"The axis name {axis!r} is kept for another use. Choose another.")
    labels = list(items)
    if not any(all(isinstance(x, kind) for x in labels) for kind in (str, int | float | np.number)):
        raise InputError(
            f"The labels of {axis!r} must be all numbers or all strings: {labels!r:.80}"
        )
    if not labels:
        raise InputError(f"There are no {what} on {axis!r}. Give at least one.")
    return axis, items


def _axes(over: Any, may_be_none: bool, edit: BoundEdit) -> dict[str, Mapping[Any, Any] | None]:
    """Each axis, with its selections by label if the user gave them."""
    known = [a for site in edit.sites for a in edit.region.layout(site).axes if a != "prompt"]
    listed = [over] if isinstance(over, str | Mapping) else over
    axes: dict[str, Mapping[Any, Any] | None] = {}
    for axis in listed if isinstance(listed, list | tuple) else ():
        if isinstance(axis, Mapping):
            name, items = labelled_axis(axis, "selections", 'over={"k": {10: small, 50: large}}')
            axes[name] = items
        elif axis in (*known, *sites.AXES):  # a site that lacks it is refused by name later
            axes[axis] = None
        else:
            raise InputError(
                f"A sweep cannot run over {axis!r}. {suggest(axis, dict.fromkeys(known))}"
            )
    if (
        not isinstance(listed, list | tuple)
        or len(axes) != len(listed)
        or not (axes or may_be_none)
    ):
        raise InputError(f'over={over!r:.200} must name distinct axes, such as ("layer", "head").')
    return axes


def _refuse_traced(region: Region) -> None:
    if region.is_traced:
        raise InputError("A sweep is jitted already and gives xarray. Call it outside jax.jit.")


def _refuse_generated(cells: Cells) -> None:
    named_there = (r.names_generated(site) for r in cells.regions for site in r.sites)
    if cells.columns is not None and any(named_there):
        raise _no_generated_cell("position")


def _no_generated_cell(axis: str) -> InputError:
    return InputError(
        f"A sweep over {axis!r} has no cell for the generated tokens. Give them as a selection: "
        f'over={{"tokens": {{"reply": at(..., {axis}="generated")}}}}.'
    )


def _regions(
    edit: BoundEdit,
    axes: Mapping[str, Mapping[Any, Any] | None],
    given: Mapping[str, Sequence[Selection]],
    lists_positions: bool,
) -> list[Region]:
    """The part of the edit inside each combination of the given selections."""

    def inside(parts: Sequence[Selection]) -> Region:
        return Region(reduce(and_, parts, edit.edit.where), edit.network.spec, edit.batch)

    regions: list[Region] = []
    for axis, selections in given.items():
        unnarrowed = [Region(selection, edit.network.spec, edit.batch) for selection in selections]
        regions = [inside([given_region.selection]) for given_region in unnarrowed]
        for label, given_region, region in zip(axes[axis] or (), unnarrowed, regions, strict=False):
            _check_given(edit, label, given_region, region, lists_positions)
    if len(given) > 1:
        regions = [inside(parts) for parts in itertools.product(*given.values())]
    return regions


def _check_given(
    edit: BoundEdit, label: Any, given: Region, region: Region, lists_positions: bool
) -> None:
    """Check a selection that the user gave. `region` is the part of the edit inside it."""
    _refuse_traced(given)
    for site in given.sites:
        if given.stages[site] and site not in edit.region.sites:
            raise InputError(
                f"The selection {label!r} is at {site!r}, which {edit.edit!r} does not edit. "
                "Widen the edit's selection to cover it."
            )
        if lists_positions and given.positions(site):
            raise InputError(
                f"The selection {label!r} lists positions, and so does the edit, whose positions "
                "are swept. List them in only one of the two."
            )
    is_outside = any(given.stages.values()) and not any(region.stages.values())
    if is_outside and not _inverted(given.selection):
        raise InputError(
            f"The selection {label!r} lies wholly outside {edit.edit!r}. Widen the edit's "
            "selection to cover it."
        )


def _inverted(selection: Any) -> bool:
    """Whether it is of the form "all but these", which may rightly leave nothing to edit."""
    return hasattr(selection, "part") or any(map(_inverted, getattr(selection, "parts", ())))


def _indices(edit: BoundEdit, axis: str) -> Int[np.ndarray, " label"]:
    """List the layers, heads or other units that the edit selects along an axis."""
    sizes = {edit.region.sizes(site)[axis] for site in edit.sites}
    if len(sizes) > 1:
        raise InputError(
            f"The sites {edit.sites} differ in their number of {axis}s. Sweep them apart."
        )
    selected = [edit.region.indices(site, axis) for site in edit.sites]
    listed = [np.asarray(indices) for indices in selected if indices is not None]
    if len(listed) < len(selected):
        return np.arange(sizes.pop())
    if all(np.array_equal(indices, listed[0]) for indices in listed):
        return np.array(list(dict.fromkeys(listed[0].tolist())))
    return np.unique(np.concatenate(listed))


def _positions(edit: BoundEdit) -> Cells:
    """List the cells of the position axis alone."""
    batch, region = edit.batch, edit.region
    listed = [region.indices(site, "position") for site in edit.sites]
    if all(
        columns is not None and np.array_equal(columns, np.asarray(listed[0])) for columns in listed
    ):
        given, *others = (part for site in edit.sites for part in region.positions(site))
        labels, first = _distinct_labels(given, batch)
        columns, anchors = np.asarray(listed[0])[:, first], _label_anchors(given, batch)
        if all(_same_anchors(_label_anchors(other, batch), anchors) for other in others):
            anchors = {anchor: flags[:, first] for anchor, flags in anchors.items()}
            return Cells({"position": labels}, [region], (), columns, anchors, True)
        anchor = Counted.UNSTATED
    else:
        used = np.any([region.columns(site)[:, :-1].any(0) for site in edit.sites], 0)
        labels, columns = _counted(used, batch)
        # The user has not asked to count from the end, so it lines up no source of another length.
        anchor = Counted.FROM_START if batch.valid.all() else Counted.UNSTATED
    anchors = {anchor: np.ones(columns.shape, bool)}
    return Cells({"position": labels}, [region], (), columns, anchors)


def _keys(edit: BoundEdit) -> tuple[list[Any], Columns]:
    """The keys that every part of the selection lists alike, or else all keys."""
    batch = edit.batch
    leaves = [leaf for site in edit.sites for leaf in edit.region.leaves(site)]
    lists = [None if negated else part.indices.get("key_position") for part, negated in leaves]
    if any(batch.is_generated(key) for keys in lists for key in keys or ()):
        raise _no_generated_cell("key_position")
    listed: list[Any] = [None if keys is None else listed_columns(keys, batch) for keys in lists]
    if lists[0] is None or not all(np.array_equal(columns, listed[0]) for columns in listed):
        return _counted(np.ones(batch.width, bool), batch)
    labels, first = _distinct_labels(lists[0], batch)
    return labels, listed[0][:, first]


def _at_key(edit: BoundEdit, label: Any, columns: Int[np.ndarray, " prompt"]) -> Selection:
    if isinstance(label, int) and (columns >= 0).all():
        where: dict[str, Any] = {"key_position": label}
    else:
        flags = columns[:, None] == np.arange(edit.batch.width)
        where = {"mask": named(flags, "prompt", "key_position")}
    return reduce(or_, (at(site, **where) for site in edit.sites))


def _distinct_labels(positions: tuple[Position, ...], batch: Batch) -> tuple[list[Any], list[int]]:
    """The labels of listed positions, once each, and where each first comes."""
    labels = position_labels(positions, batch)
    distinct = list(dict.fromkeys(labels))
    return distinct, [labels.index(label) for label in distinct]


def _counted(used: Bool[np.ndarray, " width"], batch: Batch) -> tuple[list[Any], Columns]:
    """Labels for some columns. Prompts of unequal length are counted from their last token."""
    columns = np.flatnonzero(used)
    labels = columns if batch.valid.all() else columns - batch.width
    return labels.tolist(), np.where(batch.valid[:, columns], columns, -1)


def _label_anchors(positions: tuple[Position, ...], batch: Batch) -> LabelAnchors:
    """Flag, for each anchor, the listed tokens that have it."""
    flags: LabelAnchors = defaultdict(lambda: np.zeros((len(batch), len(positions)), bool))
    for number, position in enumerate(positions):
        for anchor, rows in anchors_of(position, batch).items():
            flags[anchor][rows, number] = True
    counts = [batch.columns_of(position).shape[1] for position in positions]
    return {anchor: np.repeat(each, counts, 1) for anchor, each in flags.items()}


def _same_anchors(ours: LabelAnchors, theirs: LabelAnchors) -> bool:
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[a], theirs[a]) for a in ours)
