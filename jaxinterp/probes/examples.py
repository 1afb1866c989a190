"""Recorded values and their labels as examples: one for each prompt, or for each labelled token."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Int, Shaped

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray, former_origins, is_named, sizes
from jaxinterp.interventions.prompts import require_same_order
from jaxinterp.nn.layout import SiteLayout
from jaxinterp.resolve.labelled import as_recording
from jaxinterp.resolve.origins import prompt_coordinates

FEATURE_AXES = ("embed", "neuron", "feature", "head_dim")


@dataclass(frozen=True)
class Examples:
    # The axes that index probes, then `prompt` (or `example`, for tokens), then the features.
    values: xr.DataArray
    labels: Any
    prompts: int
    # For tokens, the row and the position of the recording that each is from.
    prompt_of: Int[np.ndarray, " example"] | None = None
    position_of: Int[np.ndarray, " example"] | None = None
    # For prompts, the positions at which some of them have no token.
    padded: Bool[np.ndarray, " position"] | None = None

    @property
    def axis(self) -> str:
        return str(self.values.dims[-2])


def are_per_token(labels: Any) -> bool:
    if is_named(labels):
        return "position" in sizes(labels)
    if isinstance(labels, list | tuple):
        return any(isinstance(row, list | tuple) or np.ndim(row) > 0 for row in labels)
    return np.ndim(labels) == 2


def as_examples(values: NamedArray | xr.DataArray, labels: Any) -> Examples:
    array, padded = _read(values)
    prompts = array.sizes["prompt"]
    if array["prompt"].values.tolist() != list(range(prompts)):
        require_same_order(array["prompt"].values, labels, "The labels")
    if not are_per_token(labels):
        return Examples(array, labels, prompts, padded=None if padded is None else padded.max(0))
    if "position" not in array.dims:
        raise InputError(
            "These labels are one for each token, but the values have no `position` axis. Record "
            "every position (in scan, position=None), or give one label for each prompt."
        )
    if padded is None:
        _refuse_lost_padding(values)
        padded = np.zeros((prompts, array.sizes["position"]), bool)
    grid = _label_grid(labels, array, padded)
    kept = ~padded & ~pd.isna(grid)
    given = grid[kept].tolist()
    if not given or not all(map(np.isscalar, given)):
        raise InputError("Give some tokens a label, which is one class or one number for each.")
    rows, columns = np.nonzero(kept)
    array = array.assign_coords(position=array["position"].values)
    tokens = array.isel(prompt=("example", rows), position=("example", columns))
    tokens = tokens.transpose(..., "example", array.dims[-1])
    return Examples(tokens, np.array(given), prompts, rows, columns)


def require_alike(layout: SiteLayout, layers: Iterable[int]) -> None:
    """Refuse layers that differ in a site's sizes, since a recording fills the gaps with zeros."""
    kinds: dict[str, list[int]] = {}
    for layer in layers:
        kinds.setdefault(str(layout.sizes_at(layer)), []).append(int(layer))
    if len(kinds) > 1:
        choices = " or ".join(f"layer={some} for {shape}" for shape, some in kinds.items())
        raise InputError(
            f"These layers differ in the axes of {layout.name!r}. Probe one kind at a time: "
            f"{choices}."
        )


def _read(
    values: NamedArray | xr.DataArray,
) -> tuple[xr.DataArray, Bool[np.ndarray, "prompt position"] | None]:
    """The values on the host, ending in `prompt` and the features, and where they are padding."""
    if isinstance(values, xr.DataArray):
        have = list(map(str, values.dims))
    else:
        have = list(sizes(values)) if is_named(values) and not values.positional_shape else []
    feature = [axis for axis in FEATURE_AXES if axis in have]
    if "prompt" not in have or len(feature) != 1:
        raise InputError(
            f"Cannot probe values with the named axes {have}. Give a NamedArray or DataArray with "
            f"`prompt` and one of {', '.join(FEATURE_AXES)}, as model.record returns."
        )
    if not isinstance(values, xr.DataArray):
        for origin in former_origins(values).values():
            require_alike(origin.region.layout(origin.site), origin.region.stages[origin.site])
    recording = as_recording(values)
    axes = [*(axis for axis in have if axis not in ("prompt", *feature)), "prompt", *feature]
    coords: dict[Any, Any] = dict(recording.coordinates)
    if isinstance(values, xr.DataArray):
        coords |= {axis: values[axis].values for axis in axes if axis in values.indexes}
    elif "prompt" in (labelled := prompt_coordinates(values)):
        coords["prompt"] = labelled["prompt"]
    # Transposed on the host, where that copies nothing.
    array = xr.DataArray(np.asarray(recording.values.unwrap(*have)), coords, have).transpose(*axes)
    return array.assign_coords(prompt=array["prompt"].values), recording.padding


def _refuse_lost_padding(values: NamedArray | xr.DataArray) -> None:
    if isinstance(values, xr.DataArray):
        return
    if any((origin.columns < 0).any() for origin in former_origins(values).values()):
        raise InputError(
            "These values were cut from a recording with padding, and no longer say where it is. "
            "Record with labelled=True, and select from that."
        )


def _label_grid(
    labels: Any, values: xr.DataArray, padded: Bool[np.ndarray, "prompt position"]
) -> Shaped[np.ndarray, "prompt position"]:
    """Each label beside its token, and None or NaN where a token has none."""
    if is_named(labels):
        axes = list(sizes(labels))
        labels = xr.DataArray(np.asarray(labels.unwrap(*axes)), dims=axes)
    if isinstance(labels, xr.DataArray):
        wanted = dict(zip(("prompt", "position"), padded.shape, strict=True))
        if dict(labels.sizes) != wanted:
            raise InputError(f"labels has the axes {dict(labels.sizes)}. Give {wanted}.")
        for axis in wanted:
            if axis in labels.indexes and not np.array_equal(labels[axis], values[axis]):
                raise InputError(
                    f"The labels are for {axis} {labels[axis].values!s:.80}, and the values for "
                    f"{values[axis].values!s:.80}. Select the same in both."
                )
        return labels.transpose(*wanted).values

    rows = labels if isinstance(labels, list | tuple) else np.asarray(labels)
    if len(rows) != len(padded):
        raise InputError(
            f"labels has {len(rows)} rows. Give one for each of {len(padded)} prompts."
        )
    grid = np.full(padded.shape, None, object)
    for prompt, (row, real) in enumerate(zip(rows, ~padded, strict=True)):
        given = row if isinstance(row, list | tuple) else np.atleast_1d(row).tolist()
        entries = np.fromiter(given, object)
        # Labels that were padded on the right would else be taken for other tokens'.
        if len(entries) == len(real) and pd.isna(entries[~real]).all():
            entries = entries[real]
        if len(entries) != real.sum():
            raise InputError(
                f"Prompt {prompt} has {real.sum()} recorded tokens, but {len(entries)} labels. "
                "Give one for each token, with BOS and without padding, and None to leave one out."
            )
        grid[prompt, real] = entries
    return grid
