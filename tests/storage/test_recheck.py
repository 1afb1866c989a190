"""A store is refused if its results have gone stale, and never for rounding."""

import os
import shutil

import jobs
import numpy as np
import pytest
import tiny
import xarray as xr

import jaxinterp as ji
from jaxinterp.circuits import edge_attribution
from jaxinterp.storage.identity import weights_digest
from jaxinterp.storage.recheck import NUDGED_RUNS, require_unchanged
from jaxinterp.storage.store import Store
from jaxinterp.sweeps import attribution

STALE = "differs beyond rounding"


def stored(path):
    return xr.load_dataarray(path, engine="zarr")


def weighted_logit(logits):
    """No hash sees the environment."""
    weights = np.array(os.environ["PROMPT_WEIGHTS"].split(), np.float32)
    return logits[{"vocab": 3}] * ji.named(weights, "prompt")


def run_tool(name, metric, **options):
    model, edit = tiny.load("llama"), ji.patch(ji.at("z"), source=jobs.SOURCE)
    if name == "edges":
        return ji.circuits.attribute_edges(
            model, jobs.BASE, source=jobs.SOURCE, metric=metric, **options
        )
    tool, settings = {
        "shard": (ji.sweep, {"shard": (0, 2)}),
        "means": (ji.sweep, {"per_prompt": False}),
        "attribute": (ji.attribute, {}),
        "paths": (ji.circuits.path_patch, {"to": "logits"}),
    }[name]
    return tool(model, jobs.BASE, edit, over=("layer", "head"), metric=metric, **settings | options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shard", "means", "attribute", "paths", "edges"])
def test_a_metric_that_changes_for_one_prompt_is_refused(name, tmp_path, monkeypatch):
    # Then the changed prompt is not among those whose estimates are computed again.
    monkeypatch.setattr(attribution, "CHECKED_PROMPTS", 1)
    monkeypatch.setattr(edge_attribution, "SMALLEST_PART", 1)

    def run(weights):
        monkeypatch.setenv("PROMPT_WEIGHTS", weights)
        return run_tool(name, ji.metrics.next_token(weighted_logit), store=tmp_path)

    first, before = run("1 1 1"), stored(tmp_path)
    with pytest.raises(ji.InputError, match=STALE):
        run("1 1 2")
    xr.testing.assert_identical(stored(tmp_path), before)
    np.testing.assert_array_equal(run("1 1 1"), first)


def store_with_error(monkeypatch, error, run):
    """Run with `error(cells)` added to the cells on their way to the disk, but not the baseline."""
    write = Store.write

    def write_wrongly(store, cells, prompts, values):
        write(store, cells, prompts, values + error(cells)[:, None])

    with monkeypatch.context() as patched:
        patched.setattr(Store, "write", write_wrongly)
        run()


@pytest.mark.slow
@pytest.mark.parametrize("tool", [ji.sweep, ji.attribute])
@pytest.mark.parametrize("cells", [*np.arange(12).reshape(3, 4), *np.arange(12).reshape(3, 4).T])
def test_an_error_in_any_one_layer_or_head_is_found(tool, cells, tmp_path, monkeypatch):
    def run():
        return jobs.heads(tiny.load("llama"), tool, store=tmp_path)

    store_with_error(monkeypatch, lambda numbers: 0.01 * np.isin(numbers, cells), run)
    with pytest.raises(ji.InputError, match=f"'result' {STALE}, by up to 0.01"):
        run()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "mixed"])
def test_rounding_in_16_bits_is_no_change(dtype, tmp_path, monkeypatch):
    """Float32 gives the results of a device that rounds as differently as any can."""
    model, exact = ji.load(tiny.folder("llama"), dtype=dtype), jobs.heads(tiny.load("llama"))
    rounded = jobs.heads(model)
    error = (exact - rounded).values.reshape(12, -1)
    assert abs(error).max() > 1e-4
    write = Store.write

    def write_exact(store, cells, prompts, values):
        write(store, cells, prompts, values + error[cells, prompts])

    with monkeypatch.context() as patched:
        patched.setattr(Store, "write", write_exact)
        jobs.heads(model, store=tmp_path / "rounded")
    np.testing.assert_allclose(jobs.heads(model, store=tmp_path / "rounded"), exact, atol=1e-5)

    store_with_error(monkeypatch, np.ones_like, lambda: jobs.heads(model, store=tmp_path / "stale"))
    with pytest.raises(ji.InputError, match=STALE):
        jobs.heads(model, store=tmp_path / "stale")


def test_a_store_resumes_where_rotary_frequencies_round_otherwise(tmp_path):
    folder = shutil.copytree(tiny.folder("llama"), tmp_path / "model")
    jobs.round_rotation_otherwise(folder)
    here, there = tiny.load("llama"), ji.load(folder)
    assert weights_digest(here.network) != weights_digest(there.network)
    for index, model in enumerate([here, there]):
        result = jobs.heads(model, store=tmp_path / "store", shard=(index, 2))
    np.testing.assert_allclose(result, jobs.heads(here), atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "nudged", "is_kept"),
    [
        ([1, np.nan, np.inf], [1, np.nan, np.inf], None, True),
        ([1, np.nan], [1, 2], [1, 2], False),
        ([1, 2], [1, np.nan], [1, np.nan], False),
        ([np.inf], [-np.inf], [-np.inf], False),
        ([1, 2], [1, 2 + 1e-6], None, True),
        ([1, 0], [1, 1], [1, 0], True),  # accuracy at a tie
        ([1, 0], [1, 1], [1, 1], False),
        ([0] * 9, [0.1] * 9, [1] + [0.1] * 8, True),
        ([0] * 90, [0.1] * 90, [1] + [0.1] * 89, False),  # a small shift of every entry
        ([1, 2], [1, 2, 3], [1, 2, 3], False),
        (["a"], ["b"], ["b"], False),
    ],
)
def test_what_counts_as_rounding(old, new, nudged, is_kept):
    """Where `nudged` is None, no nudged run may be needed."""
    runs = [new] if nudged is None else [new, *[nudged] * NUDGED_RUNS]
    arguments = "store", {"x": np.array(old)}, ({"x": np.array(run)} for run in runs)
    if is_kept:
        assert require_unchanged(*arguments) is None
    else:
        with pytest.raises(ji.InputError, match=f"'x' {STALE}"):
            require_unchanged(*arguments)
