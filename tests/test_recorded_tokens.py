"""A recording's own tokens are never taken for other ones."""

import numpy as np
import pytest

import jaxinterp as ji
from jaxinterp.plot.tokens import tokens_along

TEXTS = ["50+20=", "50+"]


def neuron(**position):
    return ji.at("mlp_post", layer=2, neuron=7, **position)


@pytest.fixture(scope="module")
def model():
    return ji.load("embedded")


@pytest.mark.parametrize("position", [{}, {"position": "generated"}])
def test_roles_refuse_a_recording_of_replies_and_plots_keep_its_tokens(model, position):
    _, recorded = model.generate(TEXTS, max_tokens=4, record=neuron(**position), labelled=True)
    with pytest.raises(ji.InputError, match="prompts that it was recorded on"):
        ji.by_role(model, TEXTS, recorded, [0])
    shown = tokens_along(recorded, "position", model, TEXTS)
    np.testing.assert_array_equal(shown, recorded.token)


def test_roles_take_the_prompts_own_recording_and_notice_another_bos(model):
    recorded = model.record(TEXTS, neuron(), labelled=True)
    last = model.record(TEXTS, neuron(position=-1)).unwrap("prompt")
    np.testing.assert_allclose(ji.by_role(model, TEXTS, recorded, [-1])[:, 0], last, atol=1e-6)
    unequal = model.record(["50+20=", "51+20="], neuron(), labelled=True)
    with pytest.raises(ji.InputError, match="same `bos`"):
        ji.by_role(model, ["50+20=", "51+20="], unequal, [0], bos=False)


def test_the_lens_names_no_token_at_padding(model):
    top = ji.lens.residual(model, model.record(TEXTS, ji.at("resid_post", layer=3)), top=1)
    padded = top.isnull().values
    assert padded.sum() == 2
    np.testing.assert_array_equal(top.vocab.values == -1, padded)
    np.testing.assert_array_equal(top.token.values == "", padded)


def test_a_labelled_recording_is_patched_in_as_its_prompts_are(model):
    sources = ["13+71=", "13+"]
    recorded = model.record(sources, neuron(), labelled=True)
    patched = model.record(TEXTS, neuron(), ji.patch(neuron(), recorded), labelled=True)
    np.testing.assert_array_equal(patched, recorded)
