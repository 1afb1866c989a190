"""Numbers and arrays that a user gives an edit, lined up with the batch that they go into.

They are kept as a table [prompt, entry, *features] per stage, with the entry that each column of
each prompt takes. A patch at one position therefore holds one position.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray, is_named, is_traced, named, spread
from jaxinterp.resolve.indices import Indices
from jaxinterp.resolve.pairing import SourceColumns
from jaxinterp.resolve.regions import Region


@dataclass(frozen=True)
class ValueTable:
    """The values of one edit at one site, and which entry of them each token takes."""

    values: dict[int, Float[jax.Array, "#prompt entry *features"]]  # by stage
    entries: SourceColumns | None = None  # its prompt axis may have size 1. None if one serves all.
    key_shift: int = 0  # a key's column in the table, less its column in the batch

    def take(self, rows: np.ndarray) -> "ValueTable":
        def own_rows(x: jax.Array) -> jax.Array:
            is_all = len(x) == 1 or np.array_equal(rows, np.arange(len(x)))
            return x if is_all else x[rows]

        entries = self.entries
        if entries is not None and entries.shape[1] > 1:
            entries = entries[:, rows]
        values = {stage: own_rows(value) for stage, value in self.values.items()}
        return replace(self, values=values, entries=entries)


def as_named(value: Any, features: tuple[str, ...], what: str) -> NamedArray:
    if is_named(value):
        return value
    if "token" in getattr(value, "coords", ()) and not set(value.dims) <= set(features):
        raise InputError(f"{what} are a labelled recording. Record them without labelled=True.")
    try:
        array = jnp.asarray(float(value) if isinstance(value, int) else value)
    except (TypeError, ValueError):
        raise InputError(
            f"{what} must be numbers, an array or a NamedArray: {value!r:.80}"
        ) from None
    if array.ndim > len(features):
        raise InputError(
            f"{what} are a plain array of shape {array.shape}, which may only cover the axes "
            f"{features}. Name its axes with ji.named."
        )
    # Through float, so that 2 and 2.5 are the same type to jit.
    array = array.astype(jnp.result_type(array, float))
    return named(array, *features[len(features) - array.ndim :])


def orthonormal(directions: Any, region: Region, site: str) -> jax.Array:
    """An orthonormal basis [direction, last feature] for the span of some directions."""
    axis, layout = region.features(site)[-1], region.layout(site)
    if len({layout.by_stage[stage].sizes[-1] for stage in region.stages[site]}) > 1:
        raise InputError(
            f"The selected layers of {site!r} differ in their last axis, so they have no subspace "
            "in common. Select layers that are alike."
        )
    if axis == "key_position":
        raise InputError(f"The site {site!r} has no subspaces. Use a site such as 'z'.")
    what = "The directions"
    with jax.ensure_compile_time_eval():
        rows = spread(as_named(directions, ("direction", axis), what), ("direction", axis), what)
        size = region.sizes(site)[axis]
        if rows.shape[1] != size:
            raise misfit(what, axis, rows.shape[1], size, None)
    xp = jnp if is_traced(rows) else np  # NumPy compiles nothing
    rows = xp.asarray(rows, jnp.promote_types(rows.dtype, jnp.float32))
    with np.errstate(invalid="ignore"):
        basis, triangle = xp.linalg.qr((rows / xp.linalg.norm(rows, axis=1, keepdims=True)).T)
    if xp is np and not (len(rows) <= size and (abs(np.diag(triangle)) > 1e-5).all()):
        raise InputError("The directions must be finite, non-zero and linearly independent.")
    return basis.T


def places_by_size(axis: str, count: int, region: Region, site: str, what: str) -> Indices:
    """For each of the model's layers, heads or neurons, where values of `count` of them hold it.

    Values that carry no indices have the whole axis, or what recording this selection gives.
    """
    full = region.sizes(site)[axis]
    selected = region.indices(site, axis)
    if selected is not None and len(selected) == count:
        if count == full and not is_traced(selected) and (selected != np.arange(full)).any():
            raise InputError(
                f"{what} may list {axis}s in the model's order or in the selection's, "
                f"{selected.tolist()}. Select them in increasing order."
            )
        return (selected[:, None] == np.arange(full)).argmax(0)
    if count != full:
        raise misfit(what, axis, count, full, selected)
    return np.arange(full)


def entries_by_size(count: int, region: Region, site: str, what: str) -> SourceColumns:
    """Likewise along `position`, where the whole axis has the prompts' padding."""
    width = region.batch.width
    selected = region.indices(site, "position")
    if selected is not None and selected.shape[1] == count:
        if count == width and ((selected != np.arange(width)) & (selected >= 0)).any():
            raise InputError(
                f"{what} may list positions in the prompts' order or in the selection's. "
                "Select them in increasing order."
            )
        return entries_in_order(np.asarray(selected), width)
    given = [position for part in region.positions(site) for position in part]
    from_end = selected is not None and all(type(i) is int and -count <= i < 0 for i in given)
    if count != width and not from_end:
        raise misfit(what, "position", count, width, None if selected is None else selected[0])
    return np.maximum(np.arange(width) + count - width, -1)[None, None]


def entries_in_order(selected: np.ndarray, width: int) -> SourceColumns:
    """A prompt's nth `selected` column takes the nth entry. One that recurs takes its first."""
    entries, rows = np.full((len(selected), width + 1), -1), np.arange(len(selected))
    for entry in reversed(range(selected.shape[1])):
        entries[rows, selected[:, entry]] = entry  # -1 falls in the spare last column
    return entries[None, :, :-1]


def misfit(what: str, axis: str, count: int, full: int, selected: Indices | None) -> InputError:
    either = "" if selected is None else f", or {len(selected)} for just the selected ones"
    return InputError(f"{what} have {count} along {axis!r}, but need {full}{either}.")
