"""`attribute(exact=n)` finds the largest effects of the exact sweep, whatever the estimate says."""

import functools

import numpy as np
import pytest
import tiny

import jaxinterp as ji
from jaxinterp.engine.jobs import Job
from jaxinterp.sweeps import grouping
from jaxinterp.sweeps.problem import make_problem
from jaxinterp.sweeps.search import Search, _Patcher

PROMPTS, ANSWERS = ["12+34=", "50+27=", "18+61=", "1+2+70="], ["46", "77", "79", "73"]
SOURCES, OTHERS = ["41+52=", "13+9=", "25+80=", "6+3+20="], ["93", "22", "105", "29"]
METRIC, OVER = ji.metrics.logit_diff(ANSWERS, OTHERS), ("layer", "neuron")
# A whole patch is far from linear in so small a model, and its search ends as the whole sweep.
NEURONS = ji.scale(ji.at("mlp_post", position=-1), 0.9)


@functools.cache
def model():
    return ji.load("embedded")


def effect(result):
    return (result - result.baseline).mean("prompt").values.ravel()


def largest(effects, count):
    return set(np.argsort(-abs(np.nan_to_num(effects)))[:count])


@functools.cache
def true_neurons():
    return ji.sweep(model(), PROMPTS, NEURONS, over=OVER, metric=METRIC)


def test_the_largest_neurons_are_found_for_less_than_the_sweep():
    true = true_neurons()
    result = ji.attribute(model(), PROMPTS, NEURONS, over=OVER, metric=METRIC, exact=5)
    assert largest(effect(result), 5) == largest(effect(true), 5)
    assert set(np.flatnonzero(result["top"])) == largest(effect(true), 5)
    np.testing.assert_allclose(result.where(result.exact), true.where(result.exact), atol=1e-4)
    assert result.attrs["threshold"] == pytest.approx(np.sort(abs(effect(true)))[-5], abs=1e-4)
    assert 0 < result.attrs["largest_residual"] < result.attrs["threshold"] / 2
    assert result.attrs["flops"] < true.attrs["flops"]


def test_heads_whose_estimates_are_far_off_are_all_patched():
    call = functools.partial(ji.attribute, model(), PROMPTS, ji.patch("z", SOURCES), metric=METRIC)
    result = call(over=("layer", "head"), exact=3)
    true = ji.sweep(*call.args, over=("layer", "head"), metric=METRIC)
    assert result.exact.all() and result.attrs["groups"] == 0
    np.testing.assert_allclose(result, true, atol=1e-4)


@pytest.mark.parametrize("damage", ["hides the largest", "is useless", "is not finite"])
def test_the_list_is_right_if_the_estimate(damage):
    true = true_neurons()
    estimates, top = (true - true.baseline).values.reshape(-1, 4), largest(effect(true), 5)
    if damage == "is useless":
        estimates = np.random.default_rng(0).permutation(estimates)
    else:
        estimates[sorted(top)[:2]] = 0 if damage == "hides the largest" else np.nan
    problem = make_problem(model(), PROMPTS, NEURONS, OVER, METRIC)
    search = Search([problem], estimates, 5, Job(10**9), None)
    search.run()
    assert search.is_exact.all() == (damage == "is useless")
    assert search.is_exact[sorted(top)].all() and largest(search.effects.mean(1), 5) == top


def test_a_group_is_its_cells_edited_together():
    where = ji.at("mlp_post", layer=[1, 2], position=[-3, -1], neuron=range(255, 50, -1))
    over, fixed = ("neuron", "position", "layer"), ji.scale(ji.at("z", layer=2, head=0), 0.5)
    problem = make_problem(model(), PROMPTS, ji.patch(where, SOURCES), over, METRIC, fixed)
    cells = problem.cells
    groups = grouping.deal(cells, np.arange(len(cells)))
    assert sorted(np.concatenate(groups)) == list(range(len(cells)))
    effects = _Patcher(problem, Job(10**9), None, {}).together(groups)
    baseline = ji.measure(model(), PROMPTS, fixed, metric=METRIC)
    for group, result in list(zip(groups, effects, strict=True))[::5]:
        indices = {axis: np.unique(cells.along(group, axis)) for axis in over}
        edit = ji.patch(ji.at("mlp_post", **indices), SOURCES)
        expected = ji.measure(model(), PROMPTS, fixed, edit, metric=METRIC) - baseline
        np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.slow
def test_an_axis_of_edits_is_searched_as_one_sweep_in_chunks_and_with_a_store(tmp_path):
    where = ji.at("mlp_post", layer=3, position=-1)
    edits = {"factor": {factor: ji.scale(where, factor) for factor in (0.0, 2.0)}}
    options = {"over": "neuron", "metric": ji.metrics.log_prob(OTHERS), "memory": 150_000}
    true = ji.sweep(model(), PROMPTS, edits, **options)
    for _ in range(2):
        result = ji.attribute(model(), PROMPTS, edits, exact=4, store=tmp_path, **options)
        assert largest(effect(result), 4) == largest(effect(true), 4)
        np.testing.assert_allclose(result.where(result.exact), true.where(result.exact), atol=1e-4)


def test_indirect_effect_is_its_formula_of_the_estimated_log_probabilities():
    def estimate(metric):
        result = ji.attribute(model(), PROMPTS, NEURONS, over=OVER, metric=metric)
        return (result - result.baseline).values

    ours, theirs = (estimate(ji.metrics.log_prob(answers)) for answers in (ANSWERS, OTHERS))
    expected = (np.expm1(theirs) + np.expm1(-ours)) / 2
    result = estimate(ji.metrics.indirect_effect(ANSWERS, OTHERS))
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_change_of_routing_is_patched_exactly_or_refused():
    mixture, prompts = tiny.load("mixtral"), [[5, 9, 2, 7], [3, 8, 1]]
    edit = ji.add(ji.at("router_logits", layer=1), -1e4)
    options = {"over": "expert", "metric": ji.metrics.logit_diff([11, 12], [13, 14])}
    with pytest.raises(ji.InputError, match="which experts are chosen"):
        ji.attribute(mixture, prompts, edit, **options)
    result = ji.attribute(mixture, prompts, edit, **options, exact=2)
    np.testing.assert_allclose(result, ji.sweep(mixture, prompts, edit, **options), atol=1e-4)
