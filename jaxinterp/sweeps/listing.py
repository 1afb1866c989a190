"""Which cells `over=` asks for."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import and_, or_
from typing import Any, get_args

import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.arrays import named
from jaxinterp.engine.binding import Bound
from jaxinterp.engine.boxes import Counted, axis_sizes, listed_columns, readings, readings_of
from jaxinterp.engine.origins import position_labels
from jaxinterp.engine.regions import Region
from jaxinterp.errors import InputError, suggest
from jaxinterp.interventions import sites
from jaxinterp.interventions.prompts import Batch
from jaxinterp.interventions.selections import Position, Selection, as_selection, at
from jaxinterp.sweeps.cells import Cells

AXES = get_args(sites.SweptAxis)
RESERVED = ("step", "prompt", "baseline", "done", "exact", "result")

Columns = Int[np.ndarray, "prompt label"]  # -1 where a prompt has no such token


def list_cells(edit: Bound, over: Any, *, may_be_one: bool) -> Cells:
    """With `may_be_one`, no axes at all are allowed, and give one cell: the whole edit."""
    _refuse_traced(edit.region)
    axes = _axes(over, may_be_one)
    cells, coords = Cells({}, [edit.region]), dict[str, Any]()
    given: dict[str, list[Selection]] = {}
    keys = None
    for axis, selections in axes.items():
        if selections is not None:
            coords[axis] = list(selections)
            given[axis] = [as_selection(selection) for selection in selections.values()]
            continue
        for site in edit.sites:
            sites.require_axis(site, axis)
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


def _axes(over: Any, may_be_none: bool) -> dict[str, Mapping[Any, Any] | None]:
    """Each axis, with its selections by label if the user gave them."""
    listed = [over] if isinstance(over, str | Mapping) else over
    axes: dict[str, Mapping[Any, Any] | None] = {}
    for axis in listed if isinstance(listed, list | tuple) else ():
        if isinstance(axis, Mapping):
            name, items = labelled_axis(axis, "selections", 'over={"k": {10: small, 50: large}}')
            axes[name] = items
        elif axis in AXES:
            axes[axis] = None
        else:
            raise InputError(f"A sweep cannot run over {axis!r}. {suggest(axis, AXES)}")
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
    edit: Bound,
    axes: Mapping[str, Mapping[Any, Any] | None],
    given: Mapping[str, Sequence[Selection]],
    lists_positions: bool,
) -> list[Region]:
    """The part of the edit inside each combination of the given selections."""

    def inside(parts: Sequence[Selection]) -> Region:
        return Region(reduce(and_, parts, edit.edit.where), edit.network.spec, edit.batch)

    regions: list[Region] = []
    for axis, selections in given.items():
        owns = [Region(selection, edit.network.spec, edit.batch) for selection in selections]
        regions = [inside([own.selection]) for own in owns]
        for label, own, region in zip(axes[axis] or (), owns, regions, strict=False):
            _check_given(edit, label, own, region, lists_positions)
    if len(given) > 1:
        regions = [inside(parts) for parts in itertools.product(*given.values())]
    return regions


def _check_given(
    edit: Bound, label: Any, own: Region, region: Region, lists_positions: bool
) -> None:
    """`own` is a selection that the user gave, and `region` the part of the edit inside it."""
    _refuse_traced(own)
    for site in own.sites:
        if own.stages[site] and site not in edit.region.sites:
            raise InputError(
                f"The selection {label!r} is at {site!r}, which {edit.edit!r} does not edit. "
                "Widen the edit's selection to cover it."
            )
        if lists_positions and own.positions(site):
            raise InputError(
                f"The selection {label!r} lists positions, and so does the edit, whose positions "
                "are swept. List them in only one of the two."
            )
    is_outside = any(own.stages.values()) and not any(region.stages.values())
    if is_outside and not _inverted(own.selection):
        raise InputError(
            f"The selection {label!r} lies wholly outside {edit.edit!r}. Widen the edit's "
            "selection to cover it."
        )


def _inverted(selection: Any) -> bool:
    """Whether it is of the form "all but these", which may rightly leave nothing to edit."""
    return hasattr(selection, "part") or any(map(_inverted, getattr(selection, "parts", ())))


def _indices(edit: Bound, axis: str) -> np.ndarray:
    sizes = {axis_sizes(edit.network.spec, edit.batch, site)[axis] for site in edit.sites}
    if len(sizes) > 1:
        raise InputError(
            f"The sites {edit.sites} differ in their number of {axis}s. Sweep them apart."
        )
    found = [edit.region.indices(site, axis)[0] for site in edit.sites]
    if any(indices is None for indices in found):
        return np.arange(sizes.pop())
    if all(np.array_equal(indices, found[0]) for indices in found):
        return np.array(list(dict.fromkeys(found[0].tolist())))
    return np.unique(np.concatenate(found))


def _positions(edit: Bound) -> Cells:
    """The cells of the position axis alone."""
    batch, region = edit.batch, edit.region
    found = [region.indices(site, "position")[0] for site in edit.sites]
    if all(columns is not None and np.array_equal(columns, found[0]) for columns in found):
        given, *others = (part for site in edit.sites for part in region.positions(site))
        labels, first = _distinct_labels(given, batch)
        columns, codes, reading = found[0][:, first], _codes(given, batch), Counted.UNSTATED
        if all(np.array_equal(_codes(other, batch), codes) for other in others):
            coords = {"position": labels}
            return Cells(coords, [region], (), columns, codes[:, first], labels_are_listed=True)
    else:
        used = np.any([region.columns(site)[:, :-1].any(0) for site in edit.sites], 0)
        labels, columns = _counted(used, batch)
        # The user has not asked to count from the end, so it lines up no source of another length.
        reading = Counted.FROM_START if batch.valid.all() else Counted.UNSTATED
    codes = np.full(columns.shape, 1 + readings(batch).index(reading))
    return Cells({"position": labels}, [region], (), columns, codes)


def _keys(edit: Bound) -> tuple[list[Any], Columns]:
    """The keys that every part of the selection lists alike, or else all keys."""
    batch = edit.batch
    leaves = [leaf for site in edit.sites for leaf in edit.region.leaves(site)]
    lists = [None if negated else part.indices.get("key_position") for part, negated in leaves]
    if any(batch.is_generated(key) for keys in lists for key in keys or ()):
        raise _no_generated_cell("key_position")
    found: list[Any] = [None if keys is None else listed_columns(keys, batch) for keys in lists]
    if lists[0] is None or not all(np.array_equal(columns, found[0]) for columns in found):
        return _counted(np.ones(batch.width, bool), batch)
    labels, first = _distinct_labels(lists[0], batch)
    return labels, found[0][:, first]


def _at_key(edit: Bound, label: Any, columns: Int[np.ndarray, " prompt"]) -> Selection:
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


def _codes(positions: tuple[Position, ...], batch: Batch) -> Int[np.ndarray, "prompt label"]:
    """Each listed token's reading, numbered as in `Region.first_readings`."""
    every, codes = readings(batch), np.zeros((len(batch), len(positions)), int)
    for i, position in enumerate(positions):
        for reading, rows in readings_of(position, batch).items():
            codes[rows, i] = 1 + every.index(reading)
    return np.repeat(codes, [batch.columns_of(position).shape[1] for position in positions], 1)
