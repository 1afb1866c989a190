import numpy as np
import pytest

from jaxinterp import InputError
from jaxinterp.eval.intervals import wilson


@pytest.mark.parametrize(("k", "n"), [(0, 10), (3, 10), (10, 10), (1, 1), (480, 500)])
@pytest.mark.parametrize(("confidence", "z"), [(0.8, 1.2815515655), (0.95, 1.9599639845)])
def test_the_ends_are_where_the_score_statistic_reaches_z(k, n, confidence, z):
    # The shares p with n (k/n - p)^2 = z^2 p (1 - p).
    ends = sorted(np.roots([n + z**2, -(2 * k + z**2), k**2 / n]))
    assert wilson(k, n, confidence=confidence) == pytest.approx((k / n, *ends))


def test_no_data_gives_nan():
    assert np.isnan(wilson(0, 0)).all()


def test_impossible_counts_and_confidences_are_refused():
    with pytest.raises(InputError, match="from 0 to 2, not 3"):
        wilson(3, 2)
    with pytest.raises(InputError, match="not 95"):
        wilson(1, 2, confidence=95)
