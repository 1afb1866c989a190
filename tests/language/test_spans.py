"""Spans, generated tokens, keys, noise and soft patches, where the drawn programs do not go."""

import jax
import numpy as np
import pytest
import tiny
from language import one_shape
from plain import Plain

import jaxinterp as ji

IDS = [[5, 6, 7, 8, 9], [11, 12, 13]]
PROMPTS = ji.Prompts(IDS, spans={"s": [range(1, 4), range(-3, -1)]})
METRIC = ji.metrics.log_prob([[20, 21, 22], [23, 24, 25]])


@pytest.fixture(scope="module", autouse=True)
def tiles_of_one_shape():
    with one_shape.tiles():
        yield


@pytest.fixture(scope="module")
def model():
    return tiny.load("llama")


def test_a_span_is_every_token_of_its_substring():
    model = ji.load("embedded")
    prompts = ji.Prompts(["12+34=", "5-8=", "7*7="], spans={"s": ["2+3", "8", "*7"]})[:2]
    found = model.record(prompts, ji.at("embed", position="s"), labelled=True)
    assert found.position.values.tolist() == ["s[-3]", "s[-2]", "s[-1]"]
    assert found.token.values.tolist() == [["12", "+", "34"], ["", "", "8"]]
    whole = model.record(prompts, "embed", labelled=True).values
    np.testing.assert_array_equal(found[0], whole[0, 1:4])
    np.testing.assert_array_equal(found[1, -1], whole[1, 3])
    assert found[1, :2].isnull().all()


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ({"s": (1, 3)}, "or a range"),
        ({"s": range(2, 2)}, "one or more"),
        ({"s": [range(1)]}, "1 given for 2"),
        ({"s": range(2, 4)}, "out of range for prompt 1"),
        ({"s": range(-1, 1)}, "one end only"),
        ({"s": "a"}, "are token ids"),
        ({"p": range(1)}, "both a position and a span"),
        (["s"], "maps names"),
    ],
)
def test_a_bad_span_is_refused(model, spans, message):
    with pytest.raises(ji.InputError, match=message):
        model.run(ji.Prompts(IDS, {"p": 0}, spans=spans))


def test_spans_and_keys_that_do_not_line_up_are_refused(model):
    other = ji.Prompts(IDS, spans={"s": [range(3), range(1, 2)]})
    where = ji.at("resid_pre", position="s")
    for edit, message in [
        (ji.patch(where, other), "2 tokens in prompt 1 and 1 in its source"),
        (ji.patch(where, model.record(other, where)), "2 tokens in prompt 1 and 1"),
        (ji.mean(where, PROMPTS), "3 tokens in prompt 0 and 2 in a reference"),
        (ji.patch(ji.at("pattern", key_position="s"), other), "not at the same place"),
        (ji.mean(ji.at("pattern", key_position=0), IDS), "not at the same place"),
    ]:
        with pytest.raises(ji.InputError, match=message):
            model.run(PROMPTS, edit)


def test_a_recording_of_some_keys_holds_those_alone(model):
    where = ji.at("pattern", layer=1, position=-1, key_position="s")
    found = model.record(PROMPTS, where, labelled=True)
    for row, keys in enumerate([slice(1, 4), slice(2)]):
        expected = Plain(model).cache(IDS[row])["pattern", 1][-1, :, keys]
        np.testing.assert_allclose(found[row].dropna("key_position"), expected, atol=1e-5)
    with pytest.raises(ji.InputError, match="only zeros"):
        every_key = ji.at("pattern", layer=1, position=-1)
        model.run(PROMPTS, ji.patch(every_key, model.record(PROMPTS, where)))


def test_a_mean_with_no_position_axis_reaches_the_generated_tokens(model):
    last = model.record(PROMPTS, ji.at("mlp_out", position=-1))
    values, plain = np.asarray(last.unwrap("layer", "prompt", "embed")).mean(1), Plain(model)
    where = ji.at("mlp_out", layer=0) | ji.at("mlp_out", layer=1, position="generated")
    expected = []
    for ids in IDS:

        def hook(site, layer, value, ids=ids):
            if site == "mlp_out" and layer < 2:
                value = value.copy()
                value[len(ids) if layer else 0 :] = values[layer]
            return value

        tokens = list(ids)
        for _ in range(4):
            tokens.append(int(plain.logits(tokens, hook)[-1].argmax()))
        expected.append(tokens[len(ids) :])
    assert model.generate(PROMPTS, ji.mean(where, last), max_tokens=4) == expected
    prompt_only = ji.at("mlp_out", layer=0, position="prompt")
    assert model.generate(PROMPTS, ji.mean(prompt_only, last), max_tokens=4) != expected
    swept = ji.sweep(model, PROMPTS, ji.mean(where, last), over="layer", metric=METRIC)
    later = ji.mean(ji.at("mlp_out", layer=1, position="generated"), last)
    alone = ji.measure(model, PROMPTS, later, metric=METRIC)
    np.testing.assert_allclose(swept.sel(layer=1), alone, atol=1e-4)
    assert (abs(alone - swept.baseline) > 1e-2).all()


def test_generated_says_where_it_cannot_work(model):
    where = ji.at("mlp_out", position="generated")
    with pytest.warns(UserWarning, match="no generated token"):
        model.run(IDS, ji.zero(where))
    with pytest.raises(ji.InputError, match="none in a recording"):
        model.record(IDS, where)
    with pytest.raises(ji.InputError, match="tokens that follow the prompt"):
        model.generate(IDS, ji.patch(where, IDS))
    with pytest.raises(ji.InputError, match="no cell for the generated"):
        ji.sweep(model, IDS, ji.zero(where), over="position", metric=METRIC)


def test_a_position_of_the_users_named_generated_is_theirs(model):
    prompts = ji.Prompts(IDS, {"generated": 1})
    found, expected = (
        ji.measure(model, prompts, ji.zero(ji.at("mlp_out", position=p)), metric=METRIC)
        for p in ("generated", 1)
    )
    np.testing.assert_array_equal(found, expected)


def test_noise_is_normal_and_differs_by_seed_layer_prompt_and_token(model):
    ids, where = [list(range(16))] * 8, ji.at("mlp_out")

    def draws(seed):
        edits = ji.zero(where), ji.noise(where, 2.0, seed)
        return model.record(ids, where, edits, labelled=True).values

    found = np.stack([draws(0), draws(1)])
    np.testing.assert_array_equal(found[0], draws(0))
    assert abs(found.mean()) < 0.05 and abs(found.std() - 2) < 0.05
    assert len(np.unique(found.reshape(-1, 32), axis=0)) == found.size // 32
    for std, seed in [(-1.0, 0), (np.nan, 0), (1.0, -1), (1.0, 0.5)]:
        with pytest.raises(ji.InputError, match="must be"):
            ji.noise(where, std, seed)


def test_generation_meets_the_noise_that_a_whole_pass_does(model):
    noise = ji.noise(ji.at("resid_pre", layer=1) | ji.at("scores", layer=0), 2.0)
    replies = model.generate(IDS, noise, max_tokens=4)
    assert replies != model.generate(IDS, max_tokens=4)
    assert ji.measure(model, IDS, noise, metric=ji.metrics.accuracy(replies)).all()


def test_a_patchs_weight_can_be_traced(model):
    def logit(weight):
        edit = ji.patch(ji.at("z", position=-1), IDS[::-1], weight=weight)
        return model.run(IDS, edit)[{"prompt": 0, "position": -1, "vocab": 3}].unwrap()

    slope = float(logit(0.51) - logit(0.49)) / 0.02
    assert abs(slope) > 0.01
    assert float(jax.jit(jax.grad(logit))(0.5)) == pytest.approx(slope, rel=1e-2)
