"""Finding the examples that a probe cannot tell apart, so that it is not scored on what it saw."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.spatial
import xarray as xr
from jaxtyping import Int

from jaxinterp.errors import InputError
from jaxinterp.probes.training import checked_values
from jaxinterp.resolve.origins import Origin

# Examples have the same number at a position where they are copies of each other.
Copies = Int[np.ndarray, "example position"]

_DIRECTIONS = 8  # values are compared along so many random ones


def by_keys(groups: Any, prompts: int) -> Int[np.ndarray, " prompt"]:
    """Number the keys that a user gave."""
    numbers, keys = pd.factorize(np.asarray(groups).ravel(), use_na_sentinel=False)
    if np.shape(groups) != (prompts,) or len(keys) < 2:
        raise InputError(
            f"groups has shape {np.shape(groups)} and {len(keys)} distinct keys. Give one key for "
            f"each of {prompts} prompts, and several distinct ones."
        )
    return numbers


def by_tokens(recording: Origin) -> Copies:
    """A copy has the same tokens, up to and including the recorded one. Examples are prompts."""
    batch, numbers = recording.batch, dict[tuple[int, int], int]()

    def extended(prefix: int, token: int) -> int:
        return numbers.setdefault((prefix, token), len(numbers))

    prefixes = np.zeros((len(batch), batch.width), int)
    for row in range(len(batch)):
        _, *numbered = itertools.accumulate(batch.ids(row), extended, initial=-1)
        prefixes[row, -len(numbered) :] = numbered
    return np.where(recording.columns < 0, -1, np.take_along_axis(prefixes, recording.columns, 1))


def by_values(values: xr.DataArray) -> Copies:
    """A copy has the same values, but for rounding, in every layer and head.

    `values` ends in the examples' axis and the features'.
    """
    if "position" in values.dims:
        positions = range(values.sizes["position"])
        return np.hstack([by_values(values.isel(position=index)) for index in positions])
    x, rng = values.values, np.random.default_rng(0)
    points = np.zeros((x.shape[-2], _DIRECTIONS))
    for probe in np.ndindex(x.shape[:-2]):
        directions = rng.standard_normal((x.shape[-1], _DIRECTIONS), np.float32)
        points += checked_values(x[probe]) @ directions
    points, distinct = np.unique(points, axis=0, return_inverse=True)
    eps = float(jnp.finfo(x.dtype).eps) if jnp.issubdtype(x.dtype, jnp.floating) else 0
    radii = max(3e-5, 2 * eps) * np.linalg.norm(points, axis=1)
    tree, numbers = scipy.spatial.KDTree(points), np.arange(len(points))
    has_copy = tree.query(points, k=2)[0][:, 1] <= radii
    for point in np.flatnonzero(has_copy):
        if numbers[point] == point:
            numbers[tree.query_ball_point(points[point], radii[point])] = point
    return numbers[distinct, None]
