"""A graded sweep equals a loop of `evaluate`, cell for cell."""

import functools
import itertools
import shutil
import signal

import jobs
import numpy as np
import pytest
import tiny
import xarray as xr
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import jaxinterp as ji
from jaxinterp.engine import generation

pytestmark = pytest.mark.filterwarnings("ignore:.*cut off at max_tokens")

PROMPTS, ANSWERS = ["12+34=", "8+61=", "50+27=", "1+2="], ["46", "69", "77", "3"]
SOURCES = ["41+52=", "3+19=", "25+80=", "6+3="]
HEADS = ji.zero(ji.at("z", layer=[0, 3], head=[0, 1]))
OVER = ("layer", "head")


@functools.cache
def embedded():
    return ji.load("embedded")


def require_as_evaluate(result, model, edit_of, prompts, answers, background=(), **options):
    tasks = list(map(ji.eval.Task, prompts, answers))
    axes = [axis for axis in result.dims if axis != "prompt"]
    for labels in itertools.product(*(result[axis].values.tolist() for axis in axes)):
        cell = dict(zip(axes, labels, strict=True))
        expected = ji.eval.evaluate(model, tasks, *background, edit_of(**cell), **options)
        ours = result.sel(cell)
        for name, theirs in (("replies", "output"), ("statuses", "status")):
            rows = expected[theirs].values.reshape(len(tasks), -1)
            assert ours[name].values.tolist() == list(map(tuple, rows)), cell
        shares = expected["correct"].values.reshape(len(tasks), -1).mean(1)
        np.testing.assert_allclose(ours, shares, atol=1e-6)
    unedited = ji.eval.evaluate(model, tasks, *background, **options)["correct"].values
    np.testing.assert_allclose(result.baseline, unedited.reshape(len(tasks), -1).mean(1), atol=1e-6)


def zero_head(**cell):
    return ji.zero(ji.at("z", **cell))


def test_heads_under_a_background_with_a_stop_string():
    options, fixed = {"max_tokens": 2, "stop": "9"}, [ji.scale(ji.at("mlp_out", layer=1), 0.9)]
    metric = ji.metrics.graded(ANSWERS, **options)
    result = ji.sweep(embedded(), PROMPTS, HEADS, over=OVER, metric=metric, background=fixed)
    require_as_evaluate(result, embedded(), zero_head, PROMPTS, ANSWERS, fixed, **options)
    assert 0 < result.mean() < result.baseline.mean()
    measured = ji.measure(embedded(), PROMPTS, *fixed, zero_head(layer=0, head=1), metric=metric)
    assert measured.replies.values.tolist() == result.sel(layer=0, head=1).replies.values.tolist()


def test_samples_share_their_draws_whatever_the_batches(monkeypatch, tmp_path):
    model, prompts = with_numbers_for_tokens("llama", tmp_path / "m"), ["5 9 22 7 31", "43 8 11"]
    options = {"max_tokens": 6, "stop": "7", "samples": 3, "temperature": 2.0, "seed": 5}
    options["grader"] = lambda text, _: len(text) % 2 == 0
    metric, edit = ji.metrics.graded("1", **options), ji.zero(ji.at("z", layer=1))
    call = functools.partial(ji.sweep, model, prompts, edit, over="head", metric=metric)
    with pytest.warns(UserWarning, match="of 24 replies were cut off"):
        result = call(chunk=1)
    edit_of = functools.partial(zero_head, layer=1)
    require_as_evaluate(result, model, edit_of, prompts, ["1", "1"], **options)
    assert any(len(set(samples)) > 1 for samples in result.replies.values.flat)
    assert result.cut_off.sum() == sum(result.statuses.values.flat, ()).count("cut_off")

    # Rows leave the batch as they finish.
    sizes, advance = [], generation._Decoder.advance
    monkeypatch.setattr(generation, "WORTH_SHRINKING", 0)
    monkeypatch.setattr(
        generation._Decoder,
        "advance",
        lambda *given: (sizes.append(len(given[1])), advance(*given)),
    )
    xr.testing.assert_equal(call(), result)
    assert min(sizes) <= max(sizes) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("site", "fixed", "over", "make"),
    [
        ("resid_pre", {"layer": 1}, {"position": [-1, -3]}, lambda at: ji.patch(at, SOURCES)),
        ("resid_pre", {"position": "generated"}, {"layer": [0, 2]}, ji.zero),
        ("embed", {}, {"position": [-2, -1]}, lambda at: ji.noise(at, 1.0, seed=3)),
        ("pattern", {"layer": 0}, {"key_position": [-2, -3]}, ji.zero),
        ("mlp_post", {"layer": 0}, {"neuron": [148, 3]}, lambda at: ji.add(at, 30.0)),
        ("attn_out", {}, {"layer": [0, 1]}, lambda at: ji.apply(at, lambda x: x * 0.2)),
    ],
)
def test_each_kind_of_edit(site, fixed, over, make):
    metric, edit = ji.metrics.graded(ANSWERS, max_tokens=4), make(ji.at(site, **fixed, **over))
    result = ji.sweep(embedded(), PROMPTS, edit, over=tuple(over), metric=metric, memory="2MB")

    def edit_of(**cell):
        return make(ji.at(site, **fixed, **cell))

    require_as_evaluate(result, embedded(), edit_of, PROMPTS, ANSWERS, max_tokens=4)
    assert (result != result.baseline).any()


def with_numbers_for_tokens(family, folder):
    shutil.copytree(tiny.folder(family), folder)
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(101)}, "0"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return ji.load(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "site", "axis"),
    [
        ("qwen3_5_moe_text", "z", "head"),
        ("olmoe", "expert_out", "expert"),
        ("mistral", "z", "head"),
    ],
)
def test_each_kind_of_layer(family, site, axis, tmp_path):
    model, prompts = with_numbers_for_tokens(family, tmp_path / "m"), ["5 9 22 7 31", "43 8 11"]
    options = {"max_tokens": 5, "stop": "7", "grader": lambda text, _: len(text) % 2 == 0}
    fixed, edit = [ji.scale(ji.at("mlp_out", layer=0), 0.5)], ji.zero(ji.at(site, **{axis: [0, 3]}))
    metric = ji.metrics.graded("1", **options)
    result = ji.sweep(
        model, prompts, edit, over=("layer", axis), metric=metric, background=fixed, chunk=2
    )

    def edit_of(**cell):
        return ji.zero(ji.at(site, **cell))

    require_as_evaluate(result, model, edit_of, prompts, ["1", "1"], fixed, **options)
    assert (result.replies != result.baseline_replies).any()


@pytest.fixture(scope="module")
def whole():
    return jobs.replies()


@pytest.mark.slow
def test_a_killed_sweep_resumes_to_the_same_result(tmp_path, whole):
    # The first edit and the baseline take five batches, and the second edit takes four.
    job = jobs.start(jobs.until_killed, tmp_path, 1, "_replies/*.json", 7, jobs.replies)
    assert jobs.wait(job) == [-signal.SIGKILL]
    assert len(list(tmp_path.glob("_replies/*.json"))) == 6
    xr.testing.assert_identical(jobs.replies(store=tmp_path), whole)
    assert len(list(tmp_path.glob("_replies/*.json"))) == 9  # no batch was generated twice


def test_shards_and_a_damaged_store_resume_to_the_same_result(tmp_path, whole):
    call = jobs.replies
    assert not call(store=tmp_path, shard=(0, 2)).attrs["complete"]
    xr.testing.assert_identical(call(store=tmp_path, shard=(1, 2)), whole)
    assert len(list(tmp_path.glob("_replies/*.json"))) == 9  # the shards share the baseline's batch
    np.testing.assert_array_equal(xr.open_zarr(tmp_path)["result"], whole)
    next((tmp_path / "_replies").glob("*.json")).write_text("[[0, ")
    with pytest.warns(UserWarning, match="damaged"):
        xr.testing.assert_identical(call(store=tmp_path), whole)
    with pytest.raises(ji.InputError, match="metric"):
        call(store=tmp_path, metric=ji.metrics.graded(ANSWERS, max_tokens=3))


def test_faithfulness_by_replies():
    metric = ji.metrics.graded(ANSWERS, max_tokens=2)
    heads = embedded().spec.heads
    every = ji.circuits.Circuit(heads=list(itertools.product(range(4), range(heads))))
    result = ji.circuits.faithfulness(embedded(), PROMPTS, every, metric=metric, ablation="zero")
    assert result["faithfulness"] == 1 and result["nothing"].sum() < result["model"].sum()
    assert result["replies"].values.tolist() == [(answer,) for answer in ANSWERS]
    with pytest.raises(ji.InputError, match="a mean with no position axis"):
        ji.circuits.faithfulness(embedded(), PROMPTS, every, metric=metric, reference=SOURCES)


@pytest.mark.slow
def test_a_mesh_gives_the_same_replies():
    assert jobs.wait(jobs.start(jobs.graded_on_a_mesh, devices=4)) == [0]


def test_what_cannot_be_graded_is_refused():
    metric, model = ji.metrics.graded(ANSWERS), embedded()
    options = {"over": OVER, "metric": metric}
    with pytest.raises(ji.InputError, match="no gradient"):
        ji.attribute(model, PROMPTS, HEADS, **options)
    with pytest.raises(ji.InputError, match="context"):
        ji.sweep(
            model, PROMPTS, HEADS, over=OVER, metric=ji.metrics.graded(ANSWERS, max_tokens=9999)
        )
    options["metric"] = ji.metrics.graded(ANSWERS, max_tokens=2)
    with pytest.raises(ji.InputError, match="position='prompt'"):
        ji.sweep(model, PROMPTS, ji.patch("z", SOURCES), **options)
    with pytest.raises(ji.InputError, match="per_prompt"):
        ji.sweep(model, PROMPTS, HEADS, **options, per_prompt=False)
    with pytest.raises(ji.InputError, match="samples would be the same"):
        ji.measure(model, PROMPTS, metric=ji.metrics.graded(ANSWERS, samples=2))
