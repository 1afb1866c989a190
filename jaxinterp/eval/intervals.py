"""Confidence intervals."""

import math
from typing import NamedTuple

import scipy.stats

from jaxinterp.errors import InputError


class Interval(NamedTuple):
    """An estimate and the ends of its interval. All three are NaN when there are no data."""

    value: float
    low: float
    high: float


def wilson(successes: int, trials: int, *, confidence: float = 0.95) -> Interval:
    """A share with Wilson's score interval, which keeps a width at 0 and at 1."""
    if not 0 <= successes <= trials:
        raise InputError(f"successes must be from 0 to {trials}, not {successes}.")
    if not 0 < confidence < 1:
        raise InputError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence}.")
    if trials == 0:
        return Interval(math.nan, math.nan, math.nan)
    low, high = scipy.stats.binomtest(successes, trials).proportion_ci(confidence, "wilson")
    return Interval(float(successes / trials), float(low), float(high))


def difference(first: Interval, second: Interval) -> Interval:
    """Subtract two independent shares, with Newcombe's interval from their Wilson intervals."""
    value = first.value - second.value
    below = math.hypot(first.value - first.low, second.high - second.value)
    above = math.hypot(first.high - first.value, second.value - second.low)
    return Interval(value, value - below, value + above)
