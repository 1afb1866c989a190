"""Confidence intervals."""

from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxinterp.errors import InputError


class Interval(NamedTuple):
    """An estimate and the ends of its interval. All three are NaN when there are no data."""

    value: float
    low: float
    high: float


_NO_DATA = Interval(np.nan, np.nan, np.nan)


def wilson(successes: int, trials: int, *, confidence: float = 0.95) -> Interval:
    """A share with Wilson's score interval, which keeps a width at 0 and at 1."""
    if not 0 <= successes <= trials:
        raise InputError(f"successes must be from 0 to {trials}, not {successes}.")
    z = NormalDist().inv_cdf(1 - _tail(confidence))
    if trials == 0:
        return _NO_DATA
    share = float(successes / trials)
    centre = (successes + z * z / 2) / (trials + z * z)
    half = z * (successes * (1 - share) + z * z / 4) ** 0.5 / (trials + z * z)
    low = 0.0 if successes == 0 else float(centre - half)
    high = 1.0 if successes == trials else float(centre + half)
    return Interval(share, low, high)


def bootstrap(
    *samples: ArrayLike,
    statistic: Callable[..., Any] = np.mean,
    paired: bool = True,
    resamples: int = 2000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Interval:
    """`statistic(*samples)` with its percentile interval, resampling along the first axis.

    Paired samples hold the same items and are resampled together. A NaN in any resample makes the
    interval NaN.
    """
    arrays = [np.asarray(sample) for sample in samples]
    sizes = [len(array) for array in arrays]
    tail = _tail(confidence)
    if paired and len(set(sizes)) > 1:
        raise InputError(f"Paired samples need equal lengths, not {sizes}. Pass paired=False.")
    if 0 in sizes:
        return _NO_DATA
    rng = np.random.default_rng(seed)

    def resample() -> list[np.ndarray]:
        if paired:
            rows = rng.integers(sizes[0], size=sizes[0])
            return [array[rows] for array in arrays]
        return [array[rng.integers(len(array), size=len(array))] for array in arrays]

    draws = [float(statistic(*resample())) for _ in range(resamples)]
    low, high = np.quantile(draws, [tail, 1 - tail])
    return Interval(float(statistic(*arrays)), float(low), float(high))


def _tail(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise InputError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence}.")
    return (1 - confidence) / 2
