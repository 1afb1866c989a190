import numpy as np
import pytest
import scipy.stats

from jaxinterp import InputError
from jaxinterp.stats import bootstrap, wilson


@pytest.mark.parametrize(("k", "n"), [(0, 10), (3, 10), (10, 10), (1, 1), (480, 500)])
@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_wilson_matches_scipy(k, n, confidence):
    expected = scipy.stats.binomtest(k, n).proportion_ci(confidence, method="wilson")
    assert wilson(k, n, confidence=confidence) == pytest.approx((k / n, *expected))


def test_bootstrap_of_a_mean_matches_the_normal_interval():
    sample = np.random.default_rng(0).normal(size=400)
    half = 1.96 * sample.std() / 20
    # A 2.5% quantile of 2,000 draws has a standard error of 3% of the half-width.
    expected = sample.mean() + np.array([0, -half, half])
    assert bootstrap(sample) == pytest.approx(expected, abs=0.12 * half)
    assert bootstrap(sample) == bootstrap(sample)


def test_paired_samples_are_resampled_together():
    def gap(a, b):
        return a.mean() - b.mean()

    sample = np.arange(50.0)
    assert bootstrap(sample + 1, sample, statistic=gap) == pytest.approx((1, 1, 1))
    assert bootstrap(sample + 1, sample, statistic=gap, paired=False).low < 0
    with pytest.raises(InputError, match="equal lengths"):
        bootstrap(sample, sample[1:], statistic=gap)


def test_no_data_and_nan_give_nan():
    assert np.isnan([wilson(0, 0), bootstrap([]), bootstrap([1.0, np.nan])]).all()
