"""An axis of edits and crossed selections: with stores, shards, means, chunks and attribution."""

from unittest import mock

import jobs
import noise_job
import numpy as np
import pytest
import tiny
import xarray as xr
from language import one_shape

import jaxinterp as ji
from jaxinterp.engine.jobs import Job
from jaxinterp.sweeps.ledger import Ledger

IDS = [[5, 6, 7, 8], [11, 12, 13], [14, 15, 16, 17]]
PROMPTS = ji.Prompts(IDS, spans={"s": [range(2), range(1), range(1, 3)]})
METRIC = ji.metrics.logit_diff(20, 21)
WHERE = ji.at("mlp_out", position="s")
WINDOWS = {"early": ji.at("mlp_out", layer=[0, 1]), "late": ji.at("mlp_out", layer=[1, 2])}
OVER = {"window": WINDOWS}, "position"


def noises(seed=0, scale=1.0):
    return {"std": {std: ji.noise(WHERE, scale * std, seed) for std in (0.0, 0.5, 2.0)}}


def sweep(edit=None, prompts=PROMPTS, tool=ji.sweep, **options):
    options = {"over": OVER, "metric": METRIC} | options
    return tool(tiny.load("llama"), prompts, edit or noises(), **options)


@pytest.fixture(scope="module", autouse=True)
def tiles_of_one_shape():
    with one_shape.tiles():
        yield


@pytest.fixture(scope="module")
def whole():
    return sweep()


def test_each_edit_of_an_axis_gives_what_it_gives_alone(whole):
    assert whole.dims == ("std", "window", "position", "prompt")
    assert whole.sel(position="s[-2]", prompt=1).isnull().all()
    bare = sweep(over=())
    for std, edit in noises()["std"].items():
        np.testing.assert_allclose(whole.sel(std=std), sweep(edit, chunk=1), atol=1e-5)
        alone = ji.measure(tiny.load("llama"), PROMPTS, edit, metric=METRIC)
        np.testing.assert_allclose(bare.sel(std=std), alone, atol=1e-5)


def test_shards_share_a_store_which_then_only_checks_some_cells(whole, tmp_path):
    assert not sweep(store=tmp_path, shard=(0, 2)).attrs["complete"]
    assert sweep(store=tmp_path, shard=(1, 2)).attrs["complete"]
    with mock.patch.object(Ledger, "write", autospec=True, side_effect=Ledger.write) as writes:
        again = sweep(store=tmp_path)
    assert not any(call.args[0]._store and len(call.args[1]) for call in writes.call_args_list)
    assert 0 < again.attrs["noise"] < 1e-4
    for found in (again, xr.load_dataarray(tmp_path, engine="zarr")):
        assert found.dims == whole.dims
        np.testing.assert_allclose(found, whole, atol=1e-5)
    moved = ji.Prompts(IDS, spans={"s": [range(2), range(1), range(2)]})
    for other in ({"edit": noises(seed=1)}, {"edit": noises(scale=2)}, {"prompts": moved}):
        with pytest.raises(ji.InputError, match="other settings"):
            sweep(store=tmp_path, **other)


def test_a_store_tells_weights_and_keys_apart(tmp_path):
    def patch(weight, key):
        edit = ji.patch(ji.at("pattern", key_position=key), IDS, weight=weight)
        return sweep(edit, over="layer", store=tmp_path)

    patch(0.5, 0)
    for other in [(0.25, 0), (None, 0), (0.5, 1)]:
        with pytest.raises(ji.InputError, match="other settings"):
            patch(*other)


def test_means_alone_are_the_means(whole, tmp_path):
    means = sweep(per_prompt=False, store=tmp_path)
    np.testing.assert_allclose(means, whole.mean("prompt"), atol=1e-5)


def test_noise_does_not_depend_on_how_prompts_are_chunked(whole):
    many = ji.Prompts(IDS * 2, spans={"s": PROMPTS.spans["s"] * 2})
    with mock.patch.object(Job, "chunk_size", return_value=3):
        found = sweep(prompts=many)
    np.testing.assert_allclose(found, sweep(prompts=many), atol=1e-5)
    np.testing.assert_allclose(found[..., :3], whole, atol=1e-5)


@pytest.mark.slow
def test_noise_is_the_same_on_a_mesh(tmp_path):
    assert jobs.wait(jobs.start(noise_job.on_mesh, tmp_path / "found.npy", devices=4)) == [0]
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), noise_job.noised(), atol=1e-5)


def test_attribution_estimates_small_edits_and_patches_the_largest(whole):
    exact, estimate = (sweep(noises(scale=0.002), tool=tool) for tool in (ji.sweep, ji.attribute))
    largest = float(abs(exact - exact.baseline).max())
    np.testing.assert_allclose(estimate, exact, atol=0.03 * largest)
    checked = sweep(tool=ji.attribute, exact=5)
    assert checked.exact.sum() >= 5
    np.testing.assert_allclose(checked.where(checked.exact), whole.where(checked.exact), atol=1e-5)


def test_attribution_over_keys_estimates_a_soft_patch():
    source = [[token + 30 for token in ids] for ids in IDS]
    edit = ji.patch(ji.at("pattern", position=-1), source, weight=0.01)
    exact, estimate = (
        sweep(edit, tool=tool, over=("key_position", "head")) for tool in (ji.sweep, ji.attribute)
    )
    largest = float(abs(exact - exact.baseline).max())
    np.testing.assert_allclose(estimate, exact, atol=0.03 * largest)


def test_selections_crossed_with_single_neurons():
    source = [[token + 30 for token in ids] for ids in IDS]
    weight = ji.named(np.linspace(0, 1, 48), "neuron")

    def edit(**narrow):
        where = ji.at("mlp_post", **{"layer": 1, "neuron": [7, 40]} | narrow)
        return ji.patch(where, source, weight=weight)

    tokens = {str(p): ji.at("mlp_post", position=p) for p in ("s", -1)}
    found = sweep(edit(), over=("neuron", {"tokens": tokens}))
    for neuron, position in [(7, "s"), (40, "s"), (40, -1)]:
        one = edit(neuron=neuron, position=position)
        alone = ji.measure(tiny.load("llama"), PROMPTS, one, metric=METRIC)
        np.testing.assert_allclose(found.sel(neuron=neuron, tokens=str(position)), alone, atol=1e-5)


@pytest.mark.parametrize(
    ("edit", "over", "message"),
    [
        ({"e": {1: ji.zero(WHERE), 2: ji.zero("mlp_out")}}, "position", "different cells along"),
        ({"layer": {1: ji.zero(WHERE)}}, "layer", "Rename one"),
        ({"e": {1: [ji.zero(WHERE)]}}, (), "takes one edit"),
        ({"e": {}}, (), "no edits on 'e'"),
        ({1: ji.zero(WHERE)}, (), "one axis of edits"),
        (ji.zero(WHERE), (), "distinct axes"),
        (ji.zero(WHERE), ({"layer": WINDOWS}, "layer"), "distinct axes"),
        (ji.zero(WHERE), ({"k": {1: WHERE}}, "position"), "only one of the two"),
    ],
)
def test_axes_that_do_not_fit_are_refused(edit, over, message):
    with pytest.raises(ji.InputError, match=message):
        sweep(edit, over=over)
