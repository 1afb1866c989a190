"""Sum over a graph's paths: for each node's influence, and for the effect of removing it."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

Weights = Float[np.ndarray, "target source"]
PerNode = Float[np.ndarray, " node"]

ROWS_AT_ONCE = 256  # so that no second array is as large as the weights


def total_inputs(weights: Weights) -> PerNode:
    """Sum the absolute values of each node's incoming edges."""
    return np.array([np.abs(row).sum(dtype=float) for row in weights])


def fewest_holding(amounts: np.ndarray, wanted: float) -> Bool[np.ndarray, "..."]:
    """Flag the fewest entries whose sum reaches `wanted`, or all that are not 0 if none do."""
    (places,) = np.nonzero(amounts.ravel())
    order = places[np.argsort(-amounts.ravel()[places], kind="stable")]
    sizes = amounts.ravel()[order].astype(float)
    flags = np.zeros(amounts.size, bool)
    flags[order[np.cumsum(sizes) - sizes < wanted]] = True
    return flags.reshape(amounts.shape)


def shares(amounts: PerNode, totals: PerNode) -> PerNode:
    return np.divide(amounts, totals, out=np.zeros(len(totals)), where=totals != 0)


def handed_down(
    nodes: pd.DataFrame,
    weights: Weights,
    start: PerNode,
    divisors: PerNode,
    edge: Callable[[np.ndarray], np.ndarray] = np.abs,
) -> PerNode:
    """Go from the top layer down. Each node hands what it has, over its divisor, to its edges.

    With `total_inputs` as the divisors, what each node receives is its influence.
    """
    received, layers = np.zeros(len(nodes)), nodes.layer.to_numpy()
    for layer in np.unique(layers)[::-1]:
        members = np.flatnonzero(layers == layer)
        for rows in np.split(members, range(ROWS_AT_ONCE, len(members), ROWS_AT_ONCE)):
            received += shares((start + received)[rows], divisors[rows]) @ edge(weights[rows])
    return received
