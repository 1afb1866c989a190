"""Several metrics at once, an activation as the metric, and KL over all positions."""

from functools import reduce
from operator import or_

import jax
import numpy as np
import pytest
import tiny
import xarray as xr

import jaxinterp as ji
from jaxinterp.cli.settings import ActivationConfig, EditConfig
from jaxinterp.cli.sweep import SweepConfig, _read
from jaxinterp.metrics import activation, kl, log_prob, logit_diff
from jaxinterp.sweeps.exact import ExactRunner

pytestmark = pytest.mark.filterwarnings("ignore:.*smaller than the rounding noise")
slow = pytest.mark.slow

PROMPTS = [[5, 9, 14, 3, 22], [7, 30, 2], [11, 4, 60, 8]]
SOURCE = [[6, 19, 14, 33, 21], [8, 31, 12], [12, 4, 61, 9]]
LONG, OTHER = [[1, 2, 3], [4], [5, 6]], [[9, 8], [7, 6], [5]]
NEURON = ji.at("mlp_post", layer=1, neuron=5, position=-1)
HEADS = ji.zero(ji.at("z", head=[0, 2]))


def rows(values):
    others = [axis for axis in values.named_shape if axis != "prompt"]
    return np.asarray(values.unwrap("prompt", *others), float).reshape(len(PROMPTS), -1)


def recorded_sum(model, wheres, *edits):
    """Sum recordings, in which padding reads 0."""
    total = 0
    for where in wheres:
        values = model.record(PROMPTS, where, *edits)
        total += rows(values).sum(1)
    return total


def close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def cells_of(result):
    axes = [axis for axis in result.dims if axis != "prompt"]
    for index in np.ndindex(*(result.sizes[axis] for axis in axes)):
        yield {axis: int(result[axis][i]) for axis, i in zip(axes, index, strict=True)}


def with_features(name):
    model = tiny.load(name)
    return model.attach(tiny.dictionary(model, "resid_post", layer=1))


def test_an_activation_is_its_recording_and_later_layers_have_the_baseline():
    model = tiny.load("llama")
    result = ji.sweep(model, PROMPTS, HEADS, over=("layer", "head"), metric=activation(NEURON))
    close(result.baseline, recorded_sum(model, [NEURON]))
    for cell in cells_of(result.sel(layer=[0, 1])):
        close(result.sel(cell), recorded_sum(model, [NEURON], ji.zero(ji.at("z", **cell))))
    assert (result.sel(layer=2) == result.baseline).all()
    assert 0 < result.attrs["noise"] < 1e-4


SPREAD = [ji.at("resid_pre", layer=[0, 2], position=[0, -1]), ji.at("mlp_post", neuron=[1, 2])]
CASES = {
    "before and after a cell": ("llama", "mlp_out", {}, ("layer", "position"), SPREAD),
    "the edited neurons": ("gpt_neox", "mlp_post", {"neuron": [1, 3]}, ("layer", "neuron"), SPREAD),
    "after rank one": (
        *("llama", "mlp_post", {"layer": [0, 1], "neuron": [1, 3]}, ("layer", "neuron")),
        [ji.at("k", layer=2, head=1), ji.at("final_norm", position=1)],
    ),
    "attention": (
        *("gemma2", "pattern", {"layer": [0, 1], "head": [0, 1]}, ("layer", "head")),
        [ji.at("pattern", layer=[1, 2], key_position=[0, -1])],
    ),
    "a hybrid's idle experts": (
        *("qwen3_5_moe_text", "expert_out", {"layer": [0, 1]}, ("layer", "expert")),
        [ji.at("z", layer=1), ji.at("router_weights", expert=1), ji.at("mlp_post", layer=1)],
    ),
    "features": (
        *("llama", "features", {"feature": [0, 1, 2]}, ("feature",)),
        [ji.at("features", feature=[1, 4]), ji.at("resid_post", layer=1)],
    ),
}


@slow
@pytest.mark.parametrize("case", CASES)
def test_an_activation_under_each_fast_path(case):
    family, site, indices, over, wheres = CASES[case]
    model = with_features(family) if site == "features" else tiny.load(family)
    background = ji.scale(ji.at("attn_out", layer=0), 0.5)
    metric = activation(reduce(or_, wheres))
    edit = ji.scale(ji.at(site, **indices), 3.0)
    result = ji.sweep(model, PROMPTS, edit, over=over, metric=metric, background=background)
    close(result.baseline, recorded_sum(model, wheres, background))
    for cell in cells_of(result):
        if result.sel(cell).notnull().all():
            one = ji.scale(ji.at(site, **indices | cell), 3.0)
            close(result.sel(cell), recorded_sum(model, wheres, background, one))
    close(ji.measure(model, PROMPTS, edit, metric=metric), recorded_sum(model, wheres, edit))


@slow
def test_what_an_edit_writes_at_unseen_keys_is_not_summed():
    model, where = tiny.load("llama"), ji.at("pattern", layer=1)
    result = ji.sweep(model, PROMPTS, ji.add(where, 1.0), over="head", metric=activation(where))
    close(result - result.baseline, np.tile([15, 6, 10], (4, 1)))


@slow
@pytest.mark.parametrize("site", ["mlp_post", "features"])
def test_gradients_of_an_activation_match_finite_differences(site):
    model, step = with_features("llama"), 1e-2
    wheres = [ji.at(site, layer=1, position=-1), ji.at("z", layer=0, head=1)]
    metric = activation(wheres[0] | wheres[1])
    estimates = ji.attribute(model, PROMPTS, HEADS, over=("layer", "head"), metric=metric)
    close(estimates.baseline, recorded_sum(model, wheres))
    z = ji.at("z", layer=0, head=1)
    up, down = (recorded_sum(model, wheres, ji.scale(z, 1 + h)) for h in (step, -step))
    slope = (up - down) / (2 * step)
    gradient = model.grad(PROMPTS, z, metric=metric)
    close((rows(gradient) * rows(model.record(PROMPTS, z))).sum(1), slope, 1e-2)
    traced = jax.jacfwd(lambda f: ji.score(model, PROMPTS, ji.scale(z, f), metric=metric))(1.0)
    close(traced, slope, 1e-2)
    estimate = ji.attribute(model, PROMPTS, ji.zero(z), over="layer", metric=metric)
    close((estimate.baseline - estimate).squeeze(), traced)
    assert (estimates.sel(layer=2) == estimates.baseline).all()
    found = ji.attribute(model, PROMPTS, HEADS, over=("layer", "head"), metric=metric, exact=2)
    for cell in (cell for cell in cells_of(found) if found.exact.sel(cell)):
        close(found.sel(cell), recorded_sum(model, wheres, ji.zero(ji.at("z", **cell))))


def kl_by_hand(model, edit):
    runs = (
        model.run(PROMPTS, *edits).unwrap("prompt", "position", "vocab") for edits in ([], [edit])
    )
    before, after = (np.asarray(jax.nn.log_softmax(logits), float) for logits in runs)
    by_token = (np.exp(before) * (before - after)).sum(-1)
    return [row[-len(prompt) :].mean() for row, prompt in zip(by_token, PROMPTS, strict=True)]


def test_kl_over_all_positions_leaves_out_padding():
    model = tiny.load("llama")
    close(ji.measure(model, PROMPTS, HEADS, metric=kl("all")), kl_by_hand(model, HEADS))


def several():
    return {
        "other": log_prob(OTHER),
        "diff": logit_diff(LONG, OTHER),
        "kl": kl("all"),
        "neuron": activation(NEURON),
        "effect": ji.metrics.indirect_effect([1, 2, 3], [4, 5, 6]),
        "early": activation(ji.at("mlp_post", layer=[0, 1], position=1)),
    }


@slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_several_metrics_are_each_what_it_is_alone(family):
    model, metrics = tiny.load(family), several()
    metrics["own"] = ji.metrics.next_token(
        lambda logits: logits.unwrap("prompt", "vocab")[:, 3] * np.arange(1, 4)
    )
    edit = ji.patch(ji.at("mlp_out"), SOURCE)
    result = ji.sweep(model, PROMPTS, edit, over="layer", metric=metrics, chunk=2)
    one = ji.patch(ji.at("mlp_out", layer=1), SOURCE)
    together = ji.measure(model, PROMPTS, one, metric=metrics)
    close(result["kl"].sel(layer=1), kl_by_hand(model, one))
    for name, metric in metrics.items():
        alone = ji.measure(model, PROMPTS, one, metric=metric)
        close(result[name].sel(layer=1), alone)
        close(together[name], alone)
        close(result[f"{name}_baseline"], ji.measure(model, PROMPTS, metric=metric))
    assert "baseline" not in result.coords


def test_several_metrics_share_each_tile_and_have_a_store_each(tmp_path, monkeypatch):
    model, tiles, run = tiny.load("llama"), [], ExactRunner.run
    metrics = {"neuron": activation(NEURON), "diff": logit_diff(1, 2)}

    def counted(runner, base, tile):
        if base.network is runner.problem.network:  # and not a copy for the noise
            tiles.extend(tile.cells[tile.cells >= 0])
        return run(runner, base, tile)

    monkeypatch.setattr(ExactRunner, "run", counted)
    arguments = {"over": ("layer", "head"), "metric": metrics, "store": tmp_path}
    result = ji.sweep(model, PROMPTS, HEADS, **arguments)
    assert sorted(tiles) == list(range(6))
    one = ji.zero(ji.at("z", layer=1, head=2))
    close(result["neuron"].sel(layer=1, head=2), recorded_sum(model, [NEURON], one))
    logits = model.run(PROMPTS, one).unwrap("prompt", "position", "vocab")[:, -1]
    close(result["diff"].sel(layer=1, head=2), logits[:, 1] - logits[:, 2])
    assert (result["neuron"].sel(layer=2) == result["neuron_baseline"]).all()
    assert result["neuron"].attrs["noise"] != result["diff"].attrs["noise"]
    close(xr.open_zarr(tmp_path / "diff")["result"], result["diff"])
    metrics["neuron"] = activation(ji.at("mlp_post", layer=1, neuron=6, position=-1))
    with pytest.raises(ji.InputError, match="metric"):
        ji.sweep(model, PROMPTS, HEADS, **arguments)
    with pytest.raises(ji.InputError, match="single metric"):
        ji.sweep(model, PROMPTS, HEADS, **arguments | {"store": tmp_path / "diff"})


@slow
def test_several_metrics_with_shards_an_axis_of_edits_and_means(tmp_path):
    model = tiny.load("llama")
    metrics = {name: several()[name] for name in ("diff", "kl", "neuron")}
    edits = {"factor": {f: ji.scale(ji.at("mlp_out"), f) for f in (0.0, 2.0)}}
    arguments = {"over": "layer", "metric": metrics, "background": HEADS}
    half = ji.sweep(model, PROMPTS, edits, **arguments, store=tmp_path, shard=(0, 2))
    assert not half["diff"].attrs["complete"]
    whole = ji.sweep(model, PROMPTS, edits, **arguments, store=tmp_path, shard=(1, 2))
    means = ji.sweep(model, PROMPTS, edits, **arguments, per_prompt=False, memory="1MB")
    one = ji.scale(ji.at("mlp_out", layer=1), 2.0)
    close(whole["neuron"].sel(factor=2, layer=1), recorded_sum(model, [NEURON], HEADS, one))
    for name in metrics:
        assert whole[name].attrs["complete"]
        close(means[name], whole[name].mean("prompt"))
        close(means[f"{name}_baseline"], whole[f"{name}_baseline"].mean().item())
    with pytest.raises(ji.InputError, match="metric"):
        ji.sweep(model, PROMPTS, edits, **arguments | {"metric": {"kl": kl()}}, store=tmp_path)


@slow
def test_several_metrics_in_mixed_precision_on_a_mesh():
    model = ji.load(tiny.folder("llama"), dtype="mixed")
    metrics = {name: several()[name] for name in ("other", "kl", "neuron")}
    mesh = {"data": min(jax.device_count(), 2)}
    edit = ji.zero(ji.at("mlp_post", layer=0, neuron=[1, 2]))
    metrics["firing"] = metrics.pop("neuron")
    result = ji.sweep(model, PROMPTS, edit, over="neuron", metric=metrics, mesh=mesh)
    one = ji.zero(ji.at("mlp_post", layer=0, neuron=2))
    expected = ji.measure(model, PROMPTS, one, metric=metrics)
    for name in metrics:
        close(result[name].sel(neuron=2), expected[name], 1e-2)


@slow
def test_other_tools_take_kl_over_all_positions():
    model, edit = tiny.load("llama"), ji.zero(ji.at("mlp_out", layer=2))
    paths = ji.circuits.path_patch(
        model, PROMPTS, edit, to="logits", over="layer", metric=kl("all")
    )
    close(paths.squeeze(), kl_by_hand(model, edit))
    close(ji.score(model, PROMPTS, edit, metric=kl("all")), kl_by_hand(model, edit))


def test_a_config_sums_an_activation(tmp_path):
    model = ji.load("embedded")
    (tmp_path / "prompts.csv").write_text("prompt\n1+2=\n")
    config = SweepConfig(
        prompts=tmp_path / "prompts.csv",
        edit=EditConfig("zero", "z"),
        over="layer",
        metric="activation",
        activation=ActivationConfig("mlp_post", layer=1, neuron=5, position=-1),
    )
    assert repr(_read(config)(model)["metric"].where) == repr(NEURON)


def test_refusals_name_their_cause():
    model, neuron = tiny.load("llama"), activation(NEURON)
    calls = {
        "dict of metrics": lambda: ji.attribute(
            model, PROMPTS, HEADS, over="head", metric={"a": kl}
        ),
        "Only ji.sweep": lambda: ji.score(model, PROMPTS, metric={"a": kl}),
        "is empty": lambda: ji.measure(model, PROMPTS, metric={}),
        "two things": lambda: ji.sweep(model, PROMPTS, HEADS, over="head", metric={"head": kl}),
        "letters": lambda: ji.measure(model, PROMPTS, metric={"../a": kl}),
        "position=-1": lambda: kl(position=2),
        "own tokens": lambda: ji.measure(
            model, PROMPTS, metric=activation(ji.at("z", position="generated"))
        ),
        "path_patch cannot": lambda: ji.circuits.path_patch(
            model, PROMPTS, HEADS, to="logits", over="head", metric=neuron
        ),
        "edge circuit cannot": lambda: ji.circuits.attribute_edges(
            model, PROMPTS, source=SOURCE, metric=neuron
        ),
        "mask cannot": lambda: ji.learn.mask(model, PROMPTS, HEADS, over="head", metric=neuron),
    }
    for message, call in calls.items():
        with pytest.raises(ji.InputError, match=message):
            call()
