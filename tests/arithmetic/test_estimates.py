import itertools

import numpy as np
import pytest
import scipy.stats

from jaxinterp.arithmetic import estimates
from jaxinterp.arithmetic.knockout import choose_neurons, nearest_free


@pytest.mark.parametrize(
    ("bar", "verdict"), [(0.6, "supported"), (0.7, "inconclusive"), (0.8, "not supported")]
)
def test_a_verdict_places_the_interval_against_the_bar(bar, verdict):
    found = estimates.judge(estimates.share(np.random.default_rng(0), np.arange(400) < 280), bar)
    half = 1.96 * (0.7 * 0.3 / 400) ** 0.5
    assert found["verdict"] == verdict
    assert (found["low"], found["high"]) == pytest.approx((0.7 - half, 0.7 + half), abs=0.006)


def test_what_could_not_be_measured_is_inconclusive_and_null():
    found = estimates.jsonable(estimates.judge(estimates.UNKNOWN, 0.8))
    assert (found["verdict"], found["value"]) == ("inconclusive", None)


@pytest.mark.parametrize(("cases", "controls"), [(100, 1), (100, 2), (8, 1)])
def test_with_no_true_difference_one_verdict_in_twenty_is_decisive(monkeypatch, cases, controls):
    monkeypatch.setattr(estimates, "DRAWS", 400)
    rng, decisive = np.random.default_rng(0), []
    for _ in range(600):
        # Accuracies on cases that differ in how hard they are: of one prompt, or of 20 in a group.
        trials, ease = (1 if cases == 100 else 20), rng.uniform(0.2, 0.9, cases)
        samples = {str(i): rng.binomial(trials, ease) / trials for i in range(1 + controls)}
        verdict = estimates.judge(*estimates.together(rng, samples).values())["verdict"]
        decisive.append(verdict != "inconclusive")
    assert np.mean(decisive) == pytest.approx(0.05, abs=0.025)


@pytest.mark.parametrize("cases", [6, 20, 100])
def test_flags_that_all_agree_keep_an_interval(cases):
    rng, right = np.random.default_rng(0), np.ones(cases, bool)
    jeffreys = scipy.stats.beta.ppf(0.025, cases + 0.5, 0.5)
    for found in (estimates.share(rng, right), estimates.together(rng, {"own": right})["own"]):
        low, high = found.interval
        assert found.value == high == 1
        assert 0.7 < (1 - low) / (1 - jeffreys) < 2


@pytest.mark.parametrize(("cases", "verdict"), [(6, "inconclusive"), (60, "supported")])
def test_a_few_right_answers_do_not_prove_an_accuracy(cases, verdict):
    found = estimates.share(np.random.default_rng(0), np.ones(cases, bool))
    assert estimates.judge(found, 0.8)["verdict"] == verdict


def test_pairing_finds_a_small_difference_that_every_case_shares():
    rng = np.random.default_rng(0)
    control = rng.normal(size=50)
    own = control + rng.normal(0.1, 0.05, 50)
    found = estimates.judge(*estimates.together(rng, {"own": own, "control": control}).values())
    assert found["verdict"] == "supported" and found["low"] < found["bar"]
    assert found["difference"]["value"] == pytest.approx(0.1, abs=0.02)


def test_the_permutation_test_agrees_with_counting():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 10)) + np.array([[0.7], [0]])
    sums = [abs(np.dot(signs, a - b)) for signs in itertools.product([1, -1], repeat=10)]
    found = estimates.paired_test(rng, a, b)
    assert found["p"] == pytest.approx(np.mean(np.array(sums) >= sums[0]), abs=0.015)
    pooled = np.sqrt((a.var(ddof=1) + b.var(ddof=1)) / 2)
    assert found["effect_size"] == pytest.approx((a.mean() - b.mean()) / pooled)


def test_the_controls_are_as_many_unassociated_neurons():
    top, scores = np.array([0, 1, 2, 3, 4, 5]), np.array([0.7, 0, 0.9, 0.6, 0, 0])
    strength = np.array([5.0, 9.0, 2.0, 2.1, 9.0, 9.0, 2.2, 4.0])
    associated, random, matched = choose_neurons(scores, top, strength, 2, np.random.default_rng(0))
    assert associated.tolist() == [2, 0]
    assert len(set(random)) == 2 and set(random) <= {1, 4, 5}
    assert matched.tolist() == [6, 7]  # 3 is nearer to 2, but it is associated too


def test_each_wrong_answer_takes_a_right_one_of_like_size():
    found = nearest_free(np.array([50, 52, 7]), np.array([3, 90, 51, 60]), np.ones(4, bool))
    assert found.tolist() == [2, 3, 0]
