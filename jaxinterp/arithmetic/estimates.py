"""Estimates that keep their bootstrap draws, so that places can be averaged, and verdicts."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

DRAWS = 2000
_PERMUTATIONS = 10_000
_NORMAL_SCORES = scipy.special.ndtri(np.linspace(0, 1, DRAWS).clip(1e-4, 1 - 1e-4))
_BLUR = 1.25  # in cases. Two equal samples then differ by up to 3.5, about as by the exact test.


@dataclass(frozen=True, eq=False)
class Estimate:
    value: float
    draws: np.ndarray
    cases: float = math.inf  # that were resampled

    @property
    def interval(self) -> tuple[float, float]:
        """95%. Few cases give too narrow draws, so it is widened as Student's t is over z."""
        reach = scipy.special.stdtrit(max(self.cases - 1, 1), 0.025)
        tail = scipy.special.ndtr(reach * math.sqrt(1 + 1 / max(self.cases - 1, 1)))
        low, high = np.quantile(self.draws, [tail, 1 - tail])
        return float(low), float(high)

    def complement(self) -> "Estimate":
        return Estimate(1 - self.value, 1 - self.draws, self.cases)

    def __abs__(self) -> "Estimate":
        return Estimate(abs(self.value), np.abs(self.draws), self.cases)

    def __sub__(self, other: "Estimate") -> "Estimate":
        cases = min(self.cases, other.cases)
        return Estimate(self.value - other.value, self.draws - other.draws, cases)

    def figures(self) -> dict[str, float]:
        low, high = self.interval
        return {"value": self.value, "low": low, "high": high}


def exactly(value: float) -> Estimate:
    return Estimate(float(value), np.full(DRAWS, float(value)))


UNKNOWN = exactly(math.nan)


def of_means(
    rng: np.random.Generator, *samples: ArrayLike, combine: Callable[..., Any] = lambda mean: mean
) -> Estimate:
    """A function of the means of paired samples."""
    arrays = [np.asarray(sample, np.float64) for sample in samples]
    rows = rng.integers(len(arrays[0]), size=(DRAWS, len(arrays[0])))
    with np.errstate(divide="ignore", invalid="ignore"):
        value = combine(*(array.mean() for array in arrays))
        draws = combine(*(array[rows].mean(1) for array in arrays))
    return Estimate(float(value), draws, len(arrays[0])) if np.isfinite(value) else UNKNOWN


def together(
    rng: np.random.Generator, samples: Mapping[str, ArrayLike], *, bounded: bool = False
) -> dict[str, Estimate]:
    """The means of samples of the same cases, drawn alike so that their differences are paired.

    `bounded` says that each case is itself a share, such as an accuracy.
    """
    seed = rng.integers(2**63)
    means = {}
    for name, sample in samples.items():
        same_rng = np.random.default_rng(seed)
        mean = of_means(same_rng, sample)
        if mean is not UNKNOWN and np.isin(sample, (0, 1)).all():
            mean = _as_wilson(rng, mean)
        elif bounded:
            mean = _with_unseen_cases(same_rng, mean)
        means[name] = mean
    return means


def share(rng: np.random.Generator, flags: ArrayLike) -> Estimate:
    """The share of true flags. Resampling them is a binomial draw."""
    count = np.size(flags)
    if not count:
        return UNKNOWN
    value = float(np.mean(np.asarray(flags, np.float64)))
    return _as_wilson(rng, Estimate(value, rng.binomial(count, value, DRAWS) / count, count))


def _as_wilson(rng: np.random.Generator, resampled: Estimate) -> Estimate:
    """A share whose draws have the ends of Wilson's intervals as their quantiles.

    Resampled flags vary too little near 0 and 1, so only the order of their draws is kept, which
    pairs two shares. That order is blurred by a case or so: two samples that happen to agree on
    every case may still differ.
    """
    count = resampled.cases
    order = np.argsort(resampled.draws * count + rng.normal(0, _BLUR, DRAWS))
    z = _NORMAL_SCORES[np.argsort(order)]
    # The correction for continuity, which is half a case at the ends of the 95% interval.
    corrected = np.clip(resampled.value + z / 4 / count, 0, 1)
    return Estimate(resampled.value, _wilson_end(corrected, count, z), count)


def _with_unseen_cases(rng: np.random.Generator, mean: Estimate) -> Estimate:
    """A mean of values from 0 to 1, allowing for cases at either end that the sample missed.

    Twelve prompts that all score 1 resample to themselves, and would prove a mean of 1.
    """
    if mean is UNKNOWN:
        return UNKNOWN
    z = rng.permutation(_NORMAL_SCORES)
    unseen = _wilson_end(np.zeros(DRAWS), mean.cases, np.abs(z))
    return Estimate(mean.value, (1 - unseen) * mean.draws + unseen * (z > 0), mean.cases)


def _wilson_end(observed: np.ndarray, count: float, z: np.ndarray) -> np.ndarray:
    """The true share that lies `z` of its standard errors above the observed one."""
    reach = z * np.sqrt(4 * count * observed * (1 - observed) + z**2)
    return np.clip((2 * count * observed + z**2 + reach) / (2 * (count + z**2)), 0, 1)


def faithfulness(rng: np.random.Generator, terms: Any) -> Estimate:
    """From the per-prompt terms that `circuits.faithfulness` gives."""
    if not np.isfinite(terms["faithfulness"]):
        return UNKNOWN
    samples = (terms[name] for name in ("circuit", "model", "nothing"))
    ratio = of_means(rng, *samples, combine=lambda kept, full, none: (kept - none) / (full - none))
    return _with_unseen_cases(rng, ratio)


def average(estimates: Iterable[Estimate]) -> Estimate:
    """The mean of those that could be measured."""
    known = [estimate for estimate in estimates if not math.isnan(estimate.value)]
    if not known:
        return UNKNOWN
    value, draws = np.mean([e.value for e in known]), np.mean([e.draws for e in known], 0)
    return Estimate(float(value), draws, sum(e.cases for e in known))


def judge(estimate: Estimate, *bars: Estimate | float) -> dict[str, Any]:
    """Supported if above every bar, not supported if below any, and else inconclusive.

    Each comparison is by the 95% interval of the difference, so a control's own error counts. It
    is paired where the two were drawn `together`. The figures are those of the highest bar.
    """
    controls = [bar if isinstance(bar, Estimate) else exactly(bar) for bar in bars]
    lows, highs = np.array([(estimate - control).interval for control in controls]).T
    verdict = "inconclusive"
    if (lows > 0).all():
        verdict = "supported"
    elif (highs < 0).any():
        verdict = "not supported"
    strongest = controls[int(np.argmax([control.value for control in controls]))]
    return {
        "verdict": verdict,
        **estimate.figures(),
        "bar": strongest.value,
        "difference": (estimate - strongest).figures(),
    }


def paired_test(rng: np.random.Generator, a: np.ndarray, b: np.ndarray) -> dict[str, float]:
    """Cohen's d of a over b, and the two-sided p of swapping labels within pairs."""
    difference = np.asarray(a, np.float64) - b
    signs = rng.choice([-1, 1], (_PERMUTATIONS, len(difference)))
    as_large = np.abs(signs @ difference) >= abs(difference.sum()) * (1 - 1e-9)
    spread = math.sqrt((a.var(ddof=1) + b.var(ddof=1)) / 2)
    return {
        "effect_size": float(difference.mean() / spread) if spread else math.nan,
        "p": float((as_large.sum() + 1) / (_PERMUTATIONS + 1)),
    }


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values as a summary holds them: each dot in a name opens a table."""
    entry: dict[str, Any] = {}
    for name, value in values.items():
        *groups, last = name.split(".")
        inner = entry
        for group in groups:
            inner = inner.setdefault(group, {})
        inner[last] = value
    return entry


def jsonable(value: Any) -> Any:
    """With null for what could not be measured, since JSON has no NaN."""
    return json.loads(json.dumps(value, default=np.generic.item), parse_constant=lambda _: None)
