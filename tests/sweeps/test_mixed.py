"""Each dtype says how far off it is, and mixed keeps the small effects that bfloat16 loses."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import tiny
import xarray as xr

import jaxinterp as ji
from jaxinterp.sweeps import noise
from jaxinterp.sweeps.exact import ExactRunner

pytestmark = pytest.mark.filterwarnings("ignore:.*rounding noise")
BASE, SOURCE = np.random.default_rng(0).integers(0, 101, (2, 4, 4)).tolist()
EFFECT = ji.metrics.indirect_effect(1, 2)
# So small a change that bfloat16's rounding is far larger.
NUDGE = ji.scale(ji.at("mlp_post", position=-1), 1.02)
PATCH = ji.patch(ji.at("z"), SOURCE)


@functools.cache
def in_dtype(family, dtype):
    """The same weights, each exact in bfloat16."""

    def cast(weight):
        narrow = np.asarray(weight).astype("bfloat16")
        return jax.device_put(narrow if dtype == "mixed" else narrow.astype(dtype))

    network = jax.tree.map(cast, tiny.load(family).network)
    return ji.Model(dataclasses.replace(network, mixed=dtype == "mixed"))


def rms(values):
    return float(np.sqrt(np.square(values).mean()))


def errors(tool, family, dtypes, against="float32", **options):
    """For each dtype its true and reported errors, and then the size of the effects."""

    def effects(dtype):
        result = tool(in_dtype(family, dtype), **options)
        return result.values.astype(float) - result.baseline.values, result.attrs["noise"]

    with jax.enable_x64(against == "float64"):
        exact, _ = effects(against)
    pairs, exists = [], ~np.isnan(exact)  # a layer may lack a head
    for values, reported in map(effects, dtypes):
        pairs.append((rms((values - exact)[exists & ((values != 0) | (exact != 0))]), reported))
    return *pairs, rms(exact[exists])


def neurons(model, **options):
    return ji.sweep(model, BASE, NUDGE, over=("layer", "neuron"), **{"metric": EFFECT} | options)


def heads(model, run=ji.sweep, edit=PATCH, **options):
    return run(model, BASE, edit, over=("layer", "head"), **{"metric": EFFECT} | options)


def test_small_effects_survive_where_bfloat16_loses_them():
    mixed, narrow, size = errors(neurons, "llama", ["mixed", "bfloat16"])
    assert mixed[0] < 0.02 * size < size < narrow[0]
    for true, reported in (mixed, narrow):
        assert 0.8 * true < reported < 3 * true


@pytest.mark.parametrize("weight", [1e-3, 1.0, 30.0])
@pytest.mark.parametrize(
    "metric", [ji.metrics.logit_diff(1, 2), ji.metrics.kl()], ids=["diff", "kl"]
)
def test_the_reported_error_follows_the_true_one_for_edits_of_any_size(weight, metric):
    options = {"edit": ji.scale(ji.at("z"), 1 + weight), "metric": metric}
    *pairs, _ = errors(heads, "llama", ["float32", "bfloat16"], "float64", **options)
    for true, reported in pairs:
        assert 0.8 * true < reported < 3 * true


@pytest.mark.parametrize(
    ("family", "edit", "axis"),
    [
        ("qwen3_5_text", "patch", "head"),
        ("qwen3_5_text", "nudge", "head"),
        *((family, "patch", "head") for family in ("qwen3_5_moe_text", "mixtral")),
        *((family, "reroute", "expert") for family in ("qwen3_5_moe_text", "mixtral")),
    ],
)
def test_hybrids_and_mixtures_err_little_and_say_how_much(family, edit, axis):
    base, source = np.random.default_rng(0).integers(0, 101, (2, 8, 6)).tolist()
    edits = {
        "patch": ji.patch(ji.at("z"), source),
        "nudge": ji.scale(ji.at("z"), ji.named(np.full(len(base), 1.02), "prompt")),
        "reroute": ji.add(ji.at("router_logits"), -1e4),
    }
    options = {"over": ("layer", axis), "metric": ji.metrics.logit_diff(1, 2)}

    def sweep(model):
        return ji.sweep(model, base, edits[edit], **options)

    mixed, wide, size = errors(sweep, family, ["mixed", "float32"], "float64")
    # With experts it never takes the difference form, and so is as accurate as float32.
    assert mixed[0] < (1e-4 if family in tiny.MIXTURES else 0.02) * size
    for true, reported in (mixed, wide):
        assert true / 3 < reported < 3 * true


def test_the_reported_error_counts_features_at_the_edge_of_a_top_k():
    prompts = np.random.default_rng(1).integers(0, 101, (16, 4)).tolist()

    def features(model):
        model = model.attach(tiny.dictionary(model, size=128, k=16))
        edit, metric = ji.zero(ji.at("features", position=-1)), ji.metrics.logit_diff(1, 2)
        return ji.sweep(model, prompts, edit, over="feature", metric=metric)

    (true, reported), _ = errors(features, "llama", ["bfloat16"])
    assert 0.8 * true < reported < 3 * true


def test_the_second_run_compiles_nothing_and_takes_few_tiles_and_prompts(monkeypatch):
    model, run, rerun = in_dtype("llama", "float32"), ExactRunner.run, []
    prompts = np.random.default_rng(1).integers(0, 101, (64, 4)).tolist()
    options = {"over": ("layer", "head"), "metric": ji.metrics.logit_diff(1, 2), "chunk": 1}
    sweep = functools.partial(ji.sweep, model, prompts, ji.zero(ji.at("z")), **options)

    def noting(kind, base, tile):
        rerun.append(base.network is not kind.problem.network)
        return run(kind, base, tile)

    with monkeypatch.context() as patched:
        patched.setattr(noise, "is_needed", lambda *_: False)
        sweep(memory="200kB")
    monkeypatch.setattr(ExactRunner, "run", noting)
    with tiny.compiles() as compiled:
        assert 0 < sweep(memory="200kB").attrs["noise"] < 1e-5
    assert compiled == [] and 0 < np.mean(rerun) < 0.15


@pytest.mark.parametrize(
    "options",
    [
        {"run": ji.circuits.path_patch, "to": ji.at("v", layer=2)},
        {"metric": ji.metrics.next_token(lambda logits: logits[{"vocab": 3}])},
    ],
    ids=["path patching", "a user's metric"],
)
def test_the_reported_error_is_that_of_one_bfloat16_pass(options):
    (mixed, reported), size = errors(heads, "gpt_neox", ["mixed"], **options)
    # Float32 would be a hundred times nearer, so the lower bound shows which form was taken.
    assert 1e-4 * size < mixed < 0.02 * size
    assert 0.8 * mixed < reported < 3 * mixed


@pytest.mark.parametrize(("family", "site"), [("olmo2", "mlp_post"), ("llama", "resid_pre")])
def test_a_norm_gets_no_rounding_to_blow_up_where_a_whole_vector_is_zeroed(family, site):
    def layers(model):
        return ji.sweep(model, BASE, ji.zero(ji.at(site)), over="layer", metric=ji.metrics.kl())

    (mixed, _), size = errors(layers, family, ["mixed"])
    assert mixed < 0.02 * size


@pytest.mark.parametrize("factor", [0.3, 3])
def test_a_scaling_that_a_norm_undoes_has_no_effect(factor):
    def layers(model):
        edit = ji.scale(ji.at("mlp_post"), factor)
        return ji.sweep(model, BASE, edit, over="layer", metric=ji.metrics.log_prob(7))

    mixed, wide = (layers(in_dtype("olmo2", dtype)) for dtype in ("mixed", "float32"))
    np.testing.assert_allclose(mixed, wide, atol=1e-4)


def test_single_passes_and_attribution_have_float32s_accuracy():
    mixed, wide = in_dtype("gptj", "mixed"), in_dtype("gptj", "float32")
    assert {weight.dtype.name for weight in jax.tree.leaves(mixed)} == {"bfloat16"}
    np.testing.assert_allclose(mixed(np.array(BASE)), wide(np.array(BASE)), atol=1e-5)
    assert mixed.generate(BASE, max_tokens=3) == wide.generate(BASE, max_tokens=3)
    np.testing.assert_allclose(heads(mixed, ji.attribute), heads(wide, ji.attribute), atol=1e-5)


def test_without_room_for_the_unedited_products_it_runs_precisely(monkeypatch):
    model, run, difference_form = in_dtype("llama", "mixed"), ExactRunner.run, set()

    def noting(kind, base, tile):
        difference_form.add(tile.difference_form)
        return run(kind, base, tile)

    monkeypatch.setattr(ExactRunner, "run", noting)
    found = heads(model, memory="30kB")
    assert difference_form == {False}
    np.testing.assert_allclose(found, heads(in_dtype("llama", "float32")), atol=1e-4)
    assert 0 < found.attrs["noise"] < 1e-4


def test_a_store_keeps_the_error_estimate_and_tells_mixed_from_float32(tmp_path, monkeypatch):
    model = in_dtype("llama", "mixed")
    first = neurons(model, store=tmp_path)
    monkeypatch.setattr(noise, "by_prompt", None)
    xr.testing.assert_identical(neurons(model, store=tmp_path), first)
    with pytest.raises(ji.InputError, match="dtype"):
        neurons(in_dtype("llama", "float32"), store=tmp_path)
