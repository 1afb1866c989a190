"""Estimates that keep their bootstrap draws, so that places can be averaged, and verdicts."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

DRAWS = 2000
_PERMUTATIONS = 10_000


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


def together(rng: np.random.Generator, samples: Mapping[str, ArrayLike]) -> dict[str, Estimate]:
    """The means of samples of the same cases, drawn alike so that their differences are paired."""
    seed = rng.integers(2**63)
    found = {}
    for name, sample in samples.items():
        mean = of_means(np.random.default_rng(seed), sample)
        is_share = np.isin(sample, (0, 1)).all() and mean is not UNKNOWN
        found[name] = _with_unseen_case(rng, mean) if is_share else mean
    return found


def share(rng: np.random.Generator, flags: ArrayLike) -> Estimate:
    """The share of true flags. Resampling them is a binomial draw."""
    count = np.size(flags)
    if not count:
        return UNKNOWN
    value = float(np.mean(np.asarray(flags, np.float64)))
    draws = rng.binomial(count, value, DRAWS) / count
    return _with_unseen_case(rng, Estimate(value, draws, count))


def _with_unseen_case(rng: np.random.Generator, share: Estimate) -> Estimate:
    """The share, resampled as if its flags had one more case, which is a coin's toss.

    Flags that all agree resample to themselves, so six right answers would prove an accuracy of 1.
    The extra case is Jeffreys' prior: half a right answer and half a wrong one.
    """
    count = int(share.cases)
    tossed = rng.binomial(count, 1 / (count + 1), DRAWS)
    true = share.draws * (count - tossed) + rng.binomial(tossed, 0.5)
    return Estimate(share.value, true / count, count)


def faithfulness(rng: np.random.Generator, terms: Any) -> Estimate:
    """From the per-prompt terms that `circuits.faithfulness` gives."""
    if not np.isfinite(terms["faithfulness"]):
        return UNKNOWN
    samples = (terms[name] for name in ("circuit", "model", "nothing"))
    return of_means(rng, *samples, combine=lambda kept, full, none: (kept - none) / (full - none))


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
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
