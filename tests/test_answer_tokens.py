"""A patch or a mean reaches the later tokens of an answer, as it would were they in the prompt."""

import numpy as np
import pytest

import jaxinterp as ji
from jaxinterp.circuits import Circuit, faithfulness

PROMPTS, SOURCES = ["12+34", "50+27", "8+61"], ["41+34", "13+27", "25+61"]
# The first tokens differ, so each prompt has a mean of its own at the token that follows it.
FIRST, SECOND = ["=", "+", "="], ["46", "77", "69"]
ANSWERS = [first + second for first, second in zip(FIRST, SECOND, strict=True)]


@pytest.fixture(scope="module")
def model():
    return ji.load("embedded")


def log_prob(model, prompts, edit, answers):
    return ji.measure(model, prompts, edit, metric=ji.metrics.log_prob(answers)).values


@pytest.mark.parametrize("site", ["mlp_out", "scores"])
@pytest.mark.parametrize("kind", [ji.patch, ji.mean])
def test_an_answer_scores_as_its_tokens_do_one_at_a_time(model, kind, site):
    where = ji.at(site, layer=[0, 1, 2, 3])
    expected = log_prob(model, PROMPTS, kind(where, SOURCES), FIRST)
    for row, first in enumerate(FIRST):
        longer = [[text + first for text in texts] for texts in (PROMPTS, SOURCES)]
        expected[row] += log_prob(model, longer[0], kind(where, longer[1]), SECOND)[row]
    whole = log_prob(model, PROMPTS, kind(where, SOURCES), ANSWERS)
    np.testing.assert_allclose(whole, expected, atol=2e-3)


def test_the_prompt_alone_can_be_selected(model):
    edit = ji.mean(ji.at("mlp_out", position="prompt"), SOURCES)
    longer = [prompt + first for prompt, first in zip(PROMPTS, FIRST, strict=True)]
    listed = ji.mean(ji.at("mlp_out", position=[0, 1, 2, 3]), SOURCES)
    expected = log_prob(model, PROMPTS, edit, FIRST) + log_prob(model, longer, listed, SECOND)
    np.testing.assert_allclose(log_prob(model, PROMPTS, edit, ANSWERS), expected, atol=2e-3)
    assert len(model.generate(PROMPTS, edit, max_tokens=2)) == 3


def test_a_gutted_circuit_does_not_know_the_sum(model):
    metric = ji.metrics.log_prob(["=46", "=77", "=69"])
    equals = ji.metrics.log_prob("=")
    gutted = Circuit(heads=[], mlps=[])
    both, first = (
        faithfulness(model, PROMPTS, gutted, metric=m, reference=SOURCES) for m in (metric, equals)
    )
    assert ((both.model - first.model) > -0.1).all()
    assert ((both.circuit - first.circuit) < -4).all()


@pytest.mark.parametrize("kind", [ji.patch, ji.mean])
def test_tokens_that_have_no_value_are_refused(model, kind):
    where = ji.at("mlp_out", layer=[0, 1, 2, 3])
    recorded = kind(where, model.record(SOURCES, where))
    with pytest.raises(ji.InputError, match="position='prompt'"):
        log_prob(model, PROMPTS, recorded, ANSWERS)
    for edit in (recorded, kind(where, SOURCES)):
        with pytest.raises(ji.InputError, match="position='prompt'"):
            model.generate(PROMPTS, edit)


def test_one_value_for_all_positions_reaches_them_too(model):
    where = ji.at("mlp_out", layer=[0, 1, 2, 3])
    zeroed = log_prob(model, PROMPTS, ji.zero(where), ANSWERS)
    np.testing.assert_array_equal(log_prob(model, PROMPTS, ji.patch(where, 0), ANSWERS), zeroed)


def test_a_source_must_leave_room_for_the_answer(model):
    full = [[1] + [5] * (model.spec.context - 1)]
    edit = ji.mean(ji.at("mlp_out"), full)
    with pytest.raises(ji.InputError, match="1 more to follow"):
        log_prob(model, PROMPTS, edit, ANSWERS)
