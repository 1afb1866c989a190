"""Prompts in several chunks, grouped by length, give what they give one at a time."""

import numpy as np
import plain_edges
import pytest
import tiny
import xarray as xr
from language import one_shape
from plain import Plain

import jaxinterp as ji
from jaxinterp.circuits import edge_attribution
from jaxinterp.engine import step
from jaxinterp.engine.jobs import Job
from jaxinterp.sweeps import summary

LENGTHS = [3, 40, 5, 33, 2, 9]
RNG = np.random.default_rng(0)
BASE, SOURCE = ([RNG.integers(101, size=n).tolist() for n in LENGTHS] for _ in range(2))
PATCH, METRIC = ji.patch(ji.at("z", layer=[0, 2]), SOURCE), ji.metrics.log_prob([[1, 2]] * 6)
PROMPT_PATCH = ji.patch(ji.at("z", layer=[0, 2], position="prompt"), SOURCE)
HEADS = {"over": ("layer", "head"), "metric": METRIC}
CENTRED = ji.metrics.next_token(
    lambda logits: logits[{"vocab": 3}] - logits[{"vocab": 3}].untag("prompt").mean()
)

TOOLS = {
    "pattern": lambda m: m.record(BASE, ji.at("pattern", layer=1), PATCH).unwrap(
        "prompt", "position", "head", "key_position"
    ),
    "generate": lambda m: m.generate(BASE, PROMPT_PATCH, max_tokens=3),
    "loss": lambda m: ji.sweep(m, BASE, PATCH, over="head", metric=ji.metrics.loss()),
    "positions": lambda m: ji.sweep(m, BASE, PATCH, over="position", metric=METRIC),
    "mixing metric": lambda m: ji.sweep(m, BASE, PATCH, over="head", metric=CENTRED),
    "attribute": lambda m: ji.attribute(m, BASE, PATCH, over="position", metric=METRIC),
    "path_patch": lambda m: ji.circuits.path_patch(m, BASE, PATCH, to=ji.at("k", layer=2), **HEADS),
    "edges": lambda m: ji.circuits.attribute_edges(m, BASE, source=SOURCE, metric=METRIC),
}


@pytest.fixture(scope="module", autouse=True)
def tiles_of_one_shape():
    with one_shape.tiles():
        yield


@pytest.fixture
def in_pairs(monkeypatch):
    """Call it to have prompts run two at a time. It gives the slots of each stage that runs."""

    def begin():
        slots, run = [], step.compiled_stage

        def counting(packed, x, context):
            slots.append(len(context.view.keys.run))
            return run(packed, x, context)

        monkeypatch.setattr(Job, "chunk_size", lambda *_: 2)
        monkeypatch.setattr(step, "compiled_stage", counting)
        return slots

    return begin


@pytest.mark.slow
@pytest.mark.parametrize("tool", TOOLS)
def test_chunks_by_length_change_nothing(tool, in_pairs):
    # Mistral has a window, which would hide a long prompt's early tokens from a last-token metric.
    model = tiny.load("mistral" if tool in ("pattern", "generate", "loss") else "llama")
    expected = TOOLS[tool](model)
    in_pairs()
    np.testing.assert_allclose(TOOLS[tool](model), expected, atol=1e-4, rtol=1e-4)


def test_short_prompts_do_not_pay_for_long_ones(in_pairs):
    model, keys = tiny.load("llama"), in_pairs()
    found = ji.measure(model, BASE, metric=ji.metrics.logit_diff(1, 2))
    expected = [-np.diff(Plain(model).logits(prompt)[-1, 1:3])[0] for prompt in BASE]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    # Five stages for the one pair of long prompts, and then for the two pairs of short ones.
    assert min(keys[:5]) >= 40 and keys[5:] == [16] * 10


def test_prompts_that_ran_out_of_order_are_stored_in_order(tmp_path, in_pairs):
    in_pairs()
    found = ji.sweep(tiny.load("llama"), BASE, PATCH, **HEADS, store=tmp_path)
    stored = xr.open_dataarray(tmp_path, engine="zarr")
    np.testing.assert_array_equal(stored, found)
    np.testing.assert_array_equal(stored.baseline, found.baseline)


def test_path_patching_resumes_from_shards_and_refuses_other_receivers(tmp_path):
    def run(to, **options):
        return ji.circuits.path_patch(tiny.load("llama"), BASE, PATCH, to=to, **HEADS, **options)

    keys = ji.at("k", layer=2)
    assert not run(keys, store=tmp_path, shard=(0, 2)).attrs["complete"]
    whole = run(keys, store=tmp_path, shard=(1, 2))
    assert whole.attrs["complete"]
    np.testing.assert_allclose(whole, run(keys), atol=1e-5)
    with pytest.raises(ji.InputError, match="other settings: to"):
        run(ji.at("v", layer=2), store=tmp_path)


def test_edge_attribution_resumes_by_part_of_the_prompts(tmp_path, monkeypatch):
    first, second = plain_edges.TOKENS, plain_edges.OTHERS

    def run(base=first + second + first, source=second + first + second, **options):
        model, metric = tiny.load("qwen2"), ji.metrics.logit_diff(1, 2)
        return ji.circuits.attribute_edges(model, base, source=source, metric=metric, **options)

    alone = run(first, second), run(second, first)
    summed, parts = edge_attribution._Scoring.summed, []

    def interrupted(scoring, rows, share):
        parts.append(rows.tolist())
        if len(parts) == 3:
            raise KeyboardInterrupt
        return summed(scoring, rows, share)

    monkeypatch.setattr(edge_attribution, "SMALLEST_PART", 3)
    monkeypatch.setattr(edge_attribution._Scoring, "summed", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(store=tmp_path)
    found = run(store=tmp_path)
    # On opening the store, its first part is computed again as a check.
    assert parts == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 1, 2], [6, 7, 8]]
    np.testing.assert_allclose(found, (2 * alone[0] + alone[1]) / 3, atol=1e-5)
    baseline = np.average([part.attrs["baseline"] for part in alone], weights=[2, 1])
    assert found.attrs["baseline"] == pytest.approx(baseline, abs=1e-5)
    with pytest.raises(ji.InputError, match="steps"):
        run(store=tmp_path, steps=2)


def test_calls_at_many_lengths_share_their_compiled_code():
    model = tiny.load("qwen2")
    with tiny.compiles() as seen:
        for length in range(33, 63, 2):
            model.run([[1] * length])
            model.record([[1] * length], ji.at("z", layer=1))
            ji.measure(model, [[1] * length], metric=ji.metrics.log_prob(1))
    assert len(seen) <= 20, seen


def test_a_summary_has_the_means_and_errors_of_the_whole_result(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "ENTRIES_IN_A_PART", 1)
    monkeypatch.setattr(summary, "SMALLEST_PART", 3)
    whole = TOOLS["positions"](tiny.load("llama")).astype(float)
    effects = whole - whole.baseline
    options = {"over": "position", "metric": METRIC, "per_prompt": False, "store": tmp_path}
    half, found = (
        ji.sweep(tiny.load("llama"), BASE, PATCH, **options, shard=(i, 2)) for i in (0, 1)
    )
    assert half.isnull().any() and not half.attrs["complete"] and found.attrs["complete"]
    assert found.dims == ("position",) and 0 < found.attrs["noise"] < 1e-4
    # Early positions exist only in the longer prompts, and the first few in one alone.
    np.testing.assert_allclose(found, whole.mean("prompt"), atol=1e-5)
    np.testing.assert_allclose(found - found.baseline, effects.mean("prompt"), atol=1e-5)
    error = effects.to_pandas().sem(axis=1)
    assert error.isna().sum() == 7
    np.testing.assert_allclose(found.standard_error, error, atol=1e-5)
    with pytest.raises(ji.InputError, match="other settings"):
        ji.sweep(tiny.load("llama"), BASE, PATCH, **options | {"per_prompt": True})
