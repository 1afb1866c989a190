"""Whether stored results are still what the code gives, which no hash can tell.

1. The caller computes some of the stored results again.
2. If they differ, rounding may be the cause: another processor, mesh or chunk rounds otherwise.
3. How much rounding moves these very results is measured, by computing them with the model's gains
   and biases nudged. That holds for any metric, even one that jumps, as accuracy does.
4. A larger difference is refused.
"""

from collections.abc import Iterator, Mapping
from os import PathLike
from typing import TypeVar

import jax
import numpy as np

from jaxinterp.errors import InputError

# The share by which a nudge moves a weight. It moves a result further than rounding does.
NUDGES = {"float64": 2**-16, "float32": 2**-16, "mixed": 2**-11, "bfloat16": 2**-7}
NUDGED_RUNS = 8
MARGIN = 2  # how many times the largest effect of a nudge still counts as rounding
NEGLIGIBLE = 1e-5  # a relative difference that needs no nudged run

Arrays = Mapping[str, np.ndarray]
Weights = TypeVar("Weights")  # a Model or a Network


def with_nudged_copies(model: Weights, dtype: str) -> Iterator[Weights]:
    """The model, and then nudged copies that share its matrices. Every host makes the same."""
    rng, share = np.random.default_rng(0), NUDGES[dtype]
    factors = np.array([1 - share, 1 + share], "float32" if dtype == "mixed" else dtype)

    def nudge(weight: jax.Array) -> jax.Array:
        return weight if weight.ndim > 1 else weight * rng.choice(factors, weight.shape)

    yield model
    for _ in range(NUDGED_RUNS):
        yield jax.tree.map(nudge, model)


def require_unchanged(store: str | PathLike[str], stored: Arrays, runs: Iterator[Arrays]) -> None:
    """Refuse the store unless the first of `runs` has the stored arrays, but for rounding.

    `runs` has a run for each model of `with_nudged_copies`, and is read only as far as needed.
    """
    fresh = next(runs)
    errors = {name: _distances(stored[name], fresh.get(name)) for name in stored}
    allowed = {name: NEGLIGIBLE * _distances(x, np.zeros_like(x)) for name, x in stored.items()}
    while changed := [name for name in stored if (errors[name] > allowed[name]).any()]:
        if (run := next(runs, None)) is None:
            largest, _, others = errors[changed[0]]
            amount = "" if others else f", by up to {largest:.3g}"
            raise InputError(
                f"{store} holds results that this call no longer gives: {changed[0]!r} differs "
                f"beyond rounding{amount}. A file or a global that your code reads has changed, "
                "or an upgrade corrected the result. Undo the change to resume, or choose another "
                "folder. The stored results are kept, and xarray still opens them."
            )
        for name in fresh.keys() & set(changed):
            moved = _distances(fresh[name], run.get(name))
            allowed[name] = np.maximum(allowed[name], MARGIN * moved)


def _distances(old: np.ndarray, new: np.ndarray | None) -> np.ndarray:
    """The largest and the total difference of finite numbers, and how many others differ."""
    if new is None or new.shape != old.shape:
        return np.full(3, np.inf)
    if not {old.dtype.kind, new.dtype.kind} <= set("biuf"):
        return np.array([0, 0, np.count_nonzero(old != new)])
    finite = np.isfinite(old) & np.isfinite(new)
    differences = np.abs(old[finite].astype(float) - new[finite])
    unequal = ~np.isclose(old[~finite], new[~finite], equal_nan=True)
    return np.array([differences.max(initial=0), differences.sum(), unequal.sum()])
