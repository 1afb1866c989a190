"""Inputs that could be taken for other tokens or values are read as meant, or are refused."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxinterp as ji
from jaxinterp.engine import streaming
from jaxinterp.learn.settings import LearningSettings, Split
from jaxinterp.model.api import codec
from jaxinterp.sweeps.problem import make_problem

PROMPTS, SOURCES, ANSWERS = ["12+34=", "1+2+3="], ["41+34=", "7+2+3="], ["46", "6"]
METRIC = ji.metrics.log_prob(ANSWERS)
STREAM = ji.at("resid_pre", layer=0)


@pytest.fixture(scope="module")
def model():
    return ji.load("embedded")


@pytest.fixture(scope="module")
def measured(model):
    return lambda *edits: ji.measure(model, PROMPTS, edits, metric=METRIC).values


def zero_where(flags, *axes):
    return ji.zero(ji.at("resid_pre", layer=0, mask=ji.named(np.array(flags, bool), *axes)))


def test_a_mask_counts_each_prompts_own_tokens(measured):
    expected = measured(ji.zero(ji.at("resid_pre", layer=0, position=1)))
    assert expected[0] == pytest.approx(-23.21, abs=0.01)
    np.testing.assert_array_equal(measured(zero_where(np.arange(7) == 1, "position")), expected)
    padded = [np.arange(7) == 3, np.arange(7) == 1]
    np.testing.assert_array_equal(measured(zero_where(padded, "prompt", "position")), expected)


def test_a_mask_from_a_recording_keeps_its_padding(model, measured):
    norms = (model.record(PROMPTS, STREAM) ** 2).untag("embed").sum()
    np.testing.assert_array_equal(
        measured(ji.zero(ji.at("resid_pre", layer=0, mask=norms >= 0))),
        measured(ji.zero(STREAM)),
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (zero_where(np.arange(7) == 6, "position"), "prompt 0 lacks"),
        (zero_where([np.arange(7) < 3] * 2, "prompt", "position"), "prompt 0 lacks"),
        (ji.scale(STREAM, ji.named(np.arange(7.0), "position")), "from either end"),
        (ji.add(ji.at("scores"), ji.named(np.arange(7.0), "key_position")), "from either end"),
    ],
)
def test_what_could_count_from_either_end_is_refused(measured, edit, message):
    with pytest.raises(ji.InputError, match=message):
        measured(edit)


@pytest.mark.parametrize(
    ("recorded", "edited"),
    [
        (ji.at("resid_post"), ji.at("resid_pre", layer=1)),
        (ji.at("resid_post", layer=1), ji.at("resid_pre", layer=1)),
        (ji.at("mlp_out", layer=1), ji.at("attn_out", layer=2)),
        (ji.at("resid_pre", layer=[0, 1]), ji.at("resid_pre", layer=[2, 3])),
        (ji.at("resid_pre", position=[-1, -2]), ji.at("resid_pre", position=[-3, -4])),
    ],
)
def test_a_recording_of_another_place_is_refused(model, measured, recorded, edited):
    recording = model.record(SOURCES, recorded)
    for values in (recording, 1 * recording):
        with pytest.raises(ji.InputError, match="recorded at"):
            measured(ji.patch(edited, values))


def test_one_layer_of_the_stream_can_be_moved(model, measured):
    state = model.record(SOURCES, ji.at("resid_post", layer=1))
    where = ji.at("resid_pre", layer=2)
    expected = measured(ji.patch(where, SOURCES))
    np.testing.assert_allclose(measured(ji.patch(where, state)), expected, atol=1e-4)


def test_a_labelled_recording_is_a_source(model, measured):
    where = ji.at("resid_pre", layer=2, position=-1)
    expected = measured(ji.patch(where, SOURCES))
    whole = model.record(SOURCES, ji.at("resid_pre"), labelled=True)
    parts = whole.sel(layer=[2, 0]), whole.sel(layer=2, position=-1), 1 * whole.T
    for values in (whole, *parts, pickle.loads(pickle.dumps(whole))):
        np.testing.assert_allclose(measured(ji.patch(where, values)), expected, atol=1e-4)
    swapped = measured(ji.patch(where, whole.isel(prompt=[1, 0])))
    np.testing.assert_allclose(swapped, measured(ji.patch(where, SOURCES[::-1])), atol=1e-4)
    for values in (whole.sel(layer=[0, 1]), whole.where(whole > 0), whole.mean("layer")[:, :2]):
        with pytest.raises(ji.InputError):
            measured(ji.patch(where, values))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_ids_give_what_the_texts_do(model, measured, side):
    ids = model.tokenizer(PROMPTS, padding=True, padding_side=side)["input_ids"]
    np.testing.assert_array_equal(ji.measure(model, ids, metric=METRIC), measured())
    with pytest.raises(ji.InputError, match="padded"):
        model(np.array(ids))


def test_ids_that_may_be_padded_are_refused(model):
    for options in ({"padding": True}, {"padding": "max_length", "max_length": 9}):
        given = model.tokenizer(["12+34=", "-1+2="], **options)
        with pytest.raises(ji.InputError, match="attention_mask"):
            model.tokenize(given["input_ids"])
        assert model.tokenize(given) == model.tokenize(["12+34=", "-1+2="])


def test_text_outside_the_vocabulary_is_refused(model):
    with pytest.raises(ji.InputError, match="not in this model's vocabulary"):
        model.tokenize("twelve+34=")


def test_a_column_of_integers_is_no_answer(model):
    for dtype in ("int64", "Int64", object):
        metric = ji.metrics.log_prob(pd.Series([46, 6], dtype=dtype))
        with pytest.raises(ji.InputError, match=r"astype\(str\).*tolist\(\)"):
            ji.measure(model, PROMPTS, metric=metric)


def test_a_column_is_a_source(measured):
    column = pd.Series(SOURCES)
    for kind in (ji.patch, ji.mean):
        for given in (column, column.values, column.to_numpy(), column.astype("category")):
            np.testing.assert_array_equal(
                measured(kind(STREAM, given)), measured(kind(STREAM, SOURCES))
            )


@pytest.mark.parametrize(
    "index", [[1, 0], ["b", "a"], [7, 7], pd.MultiIndex.from_tuples([(1, "a"), (0, "b")])]
)
def test_results_keep_a_columns_index(model, measured, index, tmp_path):
    frame = pd.DataFrame({"prompt": PROMPTS, "answer": ANSWERS}, index)
    metric = ji.metrics.log_prob(frame.answer)
    result = ji.measure(model, frame.prompt, metric=metric)
    np.testing.assert_array_equal(frame.assign(e=result.to_series()).e, measured())
    options = {"over": "position", "metric": metric, "store": tmp_path / "store"}
    swept = ji.sweep(model, frame.prompt, ji.zero(STREAM), **options)
    recording = model.record(frame.prompt, STREAM, labelled=True)
    for other in (swept, recording):
        assert other.prompt.values.tolist() == list(frame.index)
    # The roles of a prompt are found by its row, whatever its label.
    first = ji.by_role(model, PROMPTS, swept, [0]).squeeze("role")
    assert first.values.tolist() == [swept.values[2, 0], swept.values[0, 1]]


def test_numpy_refuses_a_named_array(model):
    recording = model.record(PROMPTS, STREAM)
    with pytest.raises(TypeError, match=r"unwrap\('prompt', 'position', 'embed'\)"):
        np.asarray(recording)
    assert np.asarray(recording[{"prompt": 0, "position": 0, "embed": 0}]).dtype == np.float32
    assert (np.float32(2) * recording).named_shape == recording.named_shape


@pytest.mark.parametrize(
    "metric", [lambda x: x[:, -1, 46], lambda x: jax.nn.softmax(x), lambda x: x.shape[0]]
)
def test_a_metric_that_takes_a_plain_array_is_told_to_unwrap(model, metric):
    with pytest.raises(ji.InputError, match=r"x.unwrap\('prompt', 'position', 'vocab'\)"):
        ji.measure(model, PROMPTS, metric=metric)


def test_a_corpus_keeps_the_ids_that_its_mask_calls_real(model):
    end = model.tokenizer.eos_token_id
    texts = ji.Prompts([[1, 2, end], [1, 2, 3]], attention_mask=[[1] * 3] * 2)
    (part,) = streaming.parts(codec(model), texts, False, None)
    assert part.batch.tokens.tolist() == texts.items


def test_a_copy_of_a_held_out_prompt_is_not_trained_on(model):
    prompts, edit = [*PROMPTS, PROMPTS[0]], ji.zero(STREAM)
    problem = make_problem(
        model, prompts, edit, "layer", ji.metrics.log_prob([*ANSWERS, ANSWERS[0]])
    )
    split = Split.of(problem, [2], LearningSettings.checked(1, 1, None, 0))
    assert (split.training.tolist(), split.held_out.tolist()) == ([1], [2])


def test_a_store_and_probes_keep_the_index_and_a_reordered_column_is_refused(tmp_path):
    model = ji.load("embedded")
    rows = [(f"{a}+7=", str(a + 7), a >= 20) for a in range(10, 30)]
    table = pd.DataFrame(rows, columns=["text", "answer", "large"]).sample(frac=1, random_state=0)
    options = {"over": "layer", "store": tmp_path, "metric": ji.metrics.log_prob(table.answer)}
    ji.sweep(model, table.text.tolist(), ji.zero("mlp_out"), **options)  # which numbers them
    result = ji.sweep(model, table.text, ji.zero("mlp_out"), **options)
    stored = xr.load_dataarray(tmp_path, engine="zarr")
    assert list(stored.prompt) == list(table.index) and (stored == result).all()

    probes = ji.probes.scan(model, table.text, table.large, layer=0)
    assert list(probes.target) == list(table.large.loc[probes.prompt.values])

    in_order = table.sort_index()
    for call in (
        lambda: ji.measure(model, table.text, metric=ji.metrics.log_prob(in_order.answer)),
        lambda: ji.probes.scan(model, in_order.text, table.large, layer=0),
        lambda: ji.Prompts(table.text, positions={"last": in_order.text}),
    ):
        with pytest.raises(ji.InputError, match="index in another order"):
            call()
