"""Series of checkpoints, in folders and on a hub on loopback."""

import gc
import json
import os
import shutil
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fake_hub
import jax
import numpy as np
import pytest
import tiny
import tokenizers
import xarray as xr
from fake_hub import REPO
from huggingface_hub import file_download
from jobs import round_rotation_otherwise
from marked_checkpoints import BASE, EMBED, PROMPTS, heads, marked, weights, write
from transformers import PreTrainedTokenizerFast

import jaxinterp as ji

FIXTURE = Path(__file__).parents[1] / "fixtures" / "series-v1.zip"
BY_HEAD = xr.DataArray(np.ones((2, 3)), dims=("head", "prompt"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with fake_hub.serve(monkeypatch, tmp_path / "cache") as hub:
        for name, mark in {"step1000": 2, "main": 2, "step512": 1, "step0": 0}.items():
            hub.add(name, write(tmp_path / "upload", weights(mark)))
        yield hub


def test_ten_checkpoints_compile_once_and_hold_one_model_at_a_time(tmp_path):
    for step in range(10):
        write(tmp_path / f"step{100 * step}", weights(step))
    compiled, live = [], []
    total = jax.jit(lambda model: model.network.outer["embed"].sum())

    def watch(model):
        live.append(sum(array.nbytes for array in jax.live_arrays()))
        total(model)
        cycle = [model]
        cycle.append(cycle)
        result = heads(model)
        compiled.append(len(compiles))
        return result

    gc.collect()
    with tiny.compiles() as compiles:
        result = ji.checkpoints.run(tmp_path, watch)
    assert compiled[0] > 0 and compiled == [compiled[0]] * 10
    assert max(live) - live[0] < 2 * sum(value.size for value in BASE.values())  # half a model
    assert result.dims == ("step", "layer", "head", "prompt")
    alone = heads(ji.checkpoints.find(tmp_path, steps=700)[0].load())
    np.testing.assert_array_equal(result.sel(step=700), alone)
    np.testing.assert_array_equal(result["baseline"].sel(step=700), alone["baseline"])
    assert len(ji.checkpoints.plot(result).axes[0].lines) == 11  # ten heads and the baseline


def test_stages_are_kept_apart_and_an_ambiguous_step_is_refused(tmp_path):
    names = ["stage1-step500-tokens2B", "stage1-step1000-tokens4B", "stage2-step500"]
    for mark, name in enumerate(names):
        write(tmp_path / name, weights(mark))
    result = ji.checkpoints.run(tmp_path, marked)
    assert result.values.tolist() == [0, 1, 2] and result["stage"].values.tolist() == [1, 1, 2]
    labels = ji.checkpoints.plot(result).axes[0].get_xticklabels()
    assert [label.get_text() for label in labels] == names
    assert [c.revision for c in ji.checkpoints.find(tmp_path, steps=[names[2], 1000])] == names[1:]
    with pytest.raises(ji.InputError, match="several checkpoints at step 500"):
        ji.checkpoints.find(tmp_path, steps=[500])


def test_equal_values_are_flagged_in_whole_or_in_part_whatever_the_file(tmp_path):
    wide = {key: value.astype(np.float32) for key, value in weights(0).items()}
    wide[EMBED][0, 0] = -0.0
    steps = {
        0: weights(1),
        1: weights(1),  # as in every Pythia, and no fault
        2: weights(0),
        3: wide,
        4: weights(4) | {EMBED: weights(5)[EMBED]},
        5: weights(5),
    }
    for step, tensors in steps.items():
        write(tmp_path / f"step{step}", tensors)
    with pytest.warns(UserWarning, match="Duplicated"):
        result = ji.checkpoints.run(tmp_path, marked)
    assert result["duplicate"].values.tolist() == [
        "",
        "",
        "all weights equal those of step3",
        "all weights equal those of step2",
        "1 of 23 matrices equal those of step5",
        "1 of 23 matrices equal those of step4",
    ]


def test_a_broken_checkpoint_costs_only_itself_and_is_tried_again(series, tmp_path):
    (series / "checkpoint-512/model.safetensors").write_bytes(b"\0" * 99)
    with pytest.warns(UserWarning, match=r"checkpoint-512: .* is damaged"):
        result = ji.checkpoints.run(series, marked, store=tmp_path / "store")
    np.testing.assert_array_equal(result, [0, np.nan, 2])
    assert [bool(text) for text in result["broken"].values] == [False, True, False]
    write(series / "checkpoint-512", weights(1))
    assert ji.checkpoints.run(series, marked, store=tmp_path / "store").values.tolist() == [0, 1, 2]


def test_a_series_of_only_broken_checkpoints_is_refused(tmp_path):
    (tmp_path / "step5").mkdir()
    with pytest.raises(ji.InputError, match=r"No checkpoint.*no config\.json"):
        ji.checkpoints.run(tmp_path, marked)


def test_a_resumed_series_equals_an_unbroken_one_and_repeats_only_what_it_must(series, tmp_path):
    store, calls, stop_at = tmp_path / "store", [], [2]

    def analyse(model):
        calls.append(mark := marked(model))
        if mark in stop_at:
            raise KeyboardInterrupt
        groups = np.array(["+", "007"], object)
        scores = xr.DataArray([mark, np.nan], {"group": groups}, attrs={"metric": "m"})
        return {"mark": mark, "scores": scores, "named": ji.named(np.ones(2), "head")}

    def resume():
        calls.clear()
        return ji.checkpoints.run(series, analyse, store=store, key="analysis")

    with pytest.raises(KeyboardInterrupt):
        resume()
    assert not (store / "result.zarr").exists()
    stop_at.clear()
    unbroken = ji.checkpoints.run(series, analyse)
    xr.testing.assert_identical(resume(), unbroken)
    assert calls == [2]
    xr.testing.assert_identical(xr.open_zarr(store / "result.zarr").load(), unbroken)

    path = store / "steps/checkpoint-512.npz"
    path.write_bytes(path.read_bytes().replace(np.float64(1).tobytes(), np.float64(7).tobytes()))
    xr.testing.assert_identical(resume(), unbroken)
    assert calls == [1]
    write(series / "checkpoint-0", weights(5))
    assert resume()["mark"].values.tolist() == [5, 1, 2] and calls == [5]


def test_a_store_made_with_other_settings_is_refused_and_untouched(series, tmp_path):
    store = tmp_path / "store"
    ji.checkpoints.run(series, marked, store=store)
    before = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    with pytest.raises(ji.InputError, match="another analysis"):
        ji.checkpoints.run(series, lambda model: 1, store=store)
    with pytest.raises(ji.InputError, match=r"another dtype \(float32, now bfloat16\)"):
        ji.checkpoints.run(series, marked, store=store, dtype="bfloat16")
    assert before == {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    (store / "series.json").write_text('{"format_version": 2}')
    with pytest.raises(ji.InputError, match="format version 2"):
        ji.checkpoints.run(series, marked, store=store)


def counting(calls):
    def analyse(model):
        calls.append(marked(model))
        return calls[-1]

    return analyse


@pytest.mark.filterwarnings("error")
def test_a_copy_of_the_checkpoints_keeps_what_is_stored(series, tmp_path):
    calls = []

    def resume(folder):
        calls.clear()
        return ji.checkpoints.run(folder, counting(calls), store=tmp_path / "store", key="k")

    first = resume(series)
    moved = shutil.copytree(series, tmp_path / "moved", copy_function=shutil.copyfile)
    xr.testing.assert_identical(resume(moved), first)
    assert calls == []
    shutil.copytree(moved, series, copy_function=shutil.copyfile, dirs_exist_ok=True)
    xr.testing.assert_identical(resume(series), first)
    assert calls == []

    config = series / "checkpoint-512/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))
    resume(series)
    assert calls == [1]


def test_other_weights_with_the_same_sizes_and_times_are_no_copy(series, tmp_path):
    ji.checkpoints.run(series, marked, store=tmp_path / "store")
    other = shutil.copytree(series, tmp_path / "other")

    def change(step):
        write(other / step, weights(9))
        for path in (series / step).iterdir():
            os.utime(other / step / path.name, ns=(0, path.stat().st_mtime_ns))

    change("checkpoint-0")
    assert ji.checkpoints.run(other, marked, store=tmp_path / "store").values.tolist() == [9, 1, 2]
    other = shutil.copytree(series, tmp_path / "third")
    change("checkpoint-1000")
    with pytest.raises(ji.InputError, match="another model"):
        ji.checkpoints.run(other, marked, store=tmp_path / "store")


@pytest.mark.parametrize("key", [None, "k"])
def test_a_step_is_computed_again_when_its_adapters_base_changes(tmp_path, key):
    base, step = write(tmp_path / "base", weights(1)), tmp_path / "run" / "checkpoint-500"
    shutil.copytree(tiny.REFERENCES / "adapters" / "patterns", step)
    config = step / "adapter_config.json"
    named = json.loads(config.read_text()) | {"base_model_name_or_path": str(base)}
    config.write_text(json.dumps(named))
    assert ji.checkpoints.run(step.parent, marked, store=tmp_path / "store", key=key) == 1
    write(base, weights(2))
    assert ji.checkpoints.run(step.parent, marked, store=tmp_path / "store", key=key) == 2


def test_steps_are_computed_again_when_the_runs_tokenizer_changes(series, tmp_path):
    calls = []

    def token(model):
        calls.append(None)
        return model.tokenize("a")[0][-1]

    for number in (5, 5, 7):
        words = tokenizers.models.WordLevel({"<unk>": 0, "a": number}, "<unk>")
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
        tokenizer.save_pretrained(series)
        result = ji.checkpoints.run(series, token, store=tmp_path / "store", key="k")
        assert result.values.tolist() == [number] * 3
    assert len(calls) == 6


def test_a_store_is_refused_once_a_file_that_the_function_reads_changes(series, tmp_path):
    file, store = tmp_path / "factor.txt", tmp_path / "store"

    def scaled(model):
        return {"scaled": marked(model) * float(file.read_text()), "mark": marked(model)}

    file.write_text("2")
    ji.checkpoints.run(series, scaled, store=store, steps=[0, 512])
    file.write_text("3")
    with pytest.raises(ji.InputError, match="'scaled' differs beyond rounding, by up to 1"):
        ji.checkpoints.run(series, scaled, store=store, steps=[1000])
    assert xr.open_zarr(store / "result.zarr")["scaled"].values.tolist() == [0, 2]
    file.write_text("2")
    assert ji.checkpoints.run(series, scaled, store=store)["scaled"].values.tolist() == [0, 2, 4]


def test_a_store_is_kept_if_nudged_weights_move_its_result_as_much(series, tmp_path):
    file = tmp_path / "rounding.txt"

    def sensitive(model):
        gains = np.asarray(model.network.outer["final_norm"], float)
        return (gains - BASE["model.norm.weight"]).sum() + float(file.read_text())

    for rounding in ("0", "1e-6"):
        file.write_text(rounding)
        assert (ji.checkpoints.run(series, sensitive, store=tmp_path / "store") == 0).all()


def test_a_folder_that_is_moved_to_another_processor_keeps_what_is_stored(series, tmp_path):
    ji.checkpoints.run(series, marked, store=tmp_path / "store", key="k")
    moved, calls = shutil.copytree(series, tmp_path / "moved"), []
    for step in moved.iterdir():
        round_rotation_otherwise(step)
    result = ji.checkpoints.run(moved, counting(calls), store=tmp_path / "store", key="k")
    assert result.values.tolist() == [0, 1, 2] and not calls


def test_shards_share_the_steps_and_the_last_has_the_whole_result(series, tmp_path):
    calls, store = [], tmp_path / "store"

    def job(shard):
        calls.clear()
        return ji.checkpoints.run(series, counting(calls), store=store, key="k", shard=shard)

    assert job((4, 5)).isnull().all() and calls == []
    first = job((0, 2))
    assert calls == [0, 2] and not first.attrs["complete"] and not any(first["broken"].values)
    np.testing.assert_array_equal(first, [0, np.nan, 2])
    last = job((1, 2))
    assert calls == [1] and last.attrs["complete"]
    xr.testing.assert_identical(last, ji.checkpoints.run(series, marked))
    assert xr.open_zarr(store / "result.zarr")["result"].values.tolist() == [0, 1, 2]
    for bad, message in (
        ({"shard": (2, 2), "store": store}, "must be"),
        ({"shard": (0, 2)}, "needs"),
    ):
        with pytest.raises(ji.InputError, match=message):
            ji.checkpoints.run(series, marked, **bad)


def test_shards_run_at_once_and_do_not_wait_for_a_broken_checkpoint(series, tmp_path):
    write(series / "checkpoint-2000", weights(3))
    (series / "checkpoint-512/model.safetensors").unlink()
    together = threading.Barrier(2)

    def analyse(model):
        if marked(model) in (0, 3):
            together.wait(60)
        return marked(model)

    def job(index):
        return ji.checkpoints.run(series, analyse, store=tmp_path / "s", key="k", shard=(index, 2))

    with pytest.warns(UserWarning, match="Broken"), ThreadPoolExecutor(2) as pool:
        assert any(result.attrs["complete"] for result in list(pool.map(job, range(2))))
    stored = xr.open_zarr(tmp_path / "s/result.zarr")
    np.testing.assert_array_equal(stored["result"], [0, np.nan, 2, 3])
    assert "no weights" in stored["broken"].values[1] and stored.attrs["complete"]


def test_a_series_runs_in_mixed(series, tmp_path):
    def is_mixed(model):
        return float(model.network.outer["embed"].dtype == np.float16)  # as published

    assert ji.checkpoints.run(series, is_mixed, store=tmp_path / "store", dtype="mixed").all()
    with pytest.raises(ji.InputError, match=r"another dtype \(mixed, now float32\)"):
        ji.checkpoints.run(series, is_mixed, store=tmp_path / "store")


def test_sweeps_of_two_metrics_keep_their_own_baselines(series, tmp_path):
    def both(model):
        edit, metric = ji.zero(ji.at("z")), ji.metrics.log_prob([9])
        other = ji.sweep(model, PROMPTS[:1], edit, over=("layer", "head"), metric=metric)
        return {"difference": heads(model), "probability": other}

    result = ji.checkpoints.run(series, both, store=tmp_path / "store")
    panels = ji.checkpoints.plot(result).axes
    assert [ax.get_ylabel() for ax in panels] == ["difference", "probability"]
    for ax, (key, alone) in zip(panels, both(ji.load(series)).items(), strict=True):
        np.testing.assert_array_equal(result[key][-1], alone)
        np.testing.assert_array_equal(result[f"{key}_baseline"][-1], alone["baseline"])
        assert result[f"{key}_noise"][-1] == alone.attrs["noise"]
        assert ax.lines[0].get_ydata()[-1] == pytest.approx(alone["baseline"].mean().item())
        assert all(np.isfinite(line.get_ydata()).all() for line in ax.lines)


def test_results_that_disagree_on_a_name_are_kept_apart(series):
    def analyse(model):
        mark, ones = marked(model), xr.DataArray(np.ones(2), {"layer": [0, 1]})
        return {
            "a": ones.assign_coords(baseline=0.0),
            "b": ones.assign_coords(baseline=mark),  # equal to a's at the first step only
            "picked": ones.sel(layer=1),
            "short": ji.named(np.ones(2), "head"),
            "long": ji.named(np.ones(3), "head"),
            "noise": 7,
        }

    result = ji.checkpoints.run(series, analyse)
    assert result["a_baseline"].values.tolist() == [0, 0, 0] and "baseline" not in result.coords
    assert result["b_baseline"].values.tolist() == [0, 1, 2]
    assert (result["picked_layer"] == 1).all() and result["a"].dims == ("step", "layer")
    assert (result.sizes["short_head"], result.sizes["long_head"]) == (2, 3)
    assert result["noise"].values.tolist() == [7, 7, 7]


def test_a_panel_draws_no_other_results_baseline(series):
    swept = xr.DataArray(np.ones(2), dims="layer").assign_coords(baseline=5.0)
    result = ji.checkpoints.run(series, lambda model: {"swept": swept, "mark": marked(model)})
    labels = [[line.get_label() for line in ax.lines] for ax in ji.checkpoints.plot(result).axes]
    assert ["baseline" in panel for panel in labels] == [True, False]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "returned a NoneType"),
        ({"step": 1}, "the name 'step'"),
        ({"head": BY_HEAD, "n": 1.0}, "'head' has the name of an axis"),
        ({"head": BY_HEAD.isel(prompt=0)}, "'head' has the name of an axis"),
        (xr.Dataset({"head": BY_HEAD, "n": 1.0}), "'head' has the name of an axis"),
    ],
)
def test_a_result_that_cannot_be_joined_is_refused_at_once(series, value, message):
    with pytest.raises(ji.InputError, match=message):
        ji.checkpoints.run(series, lambda model: value)


def test_hub_steps_come_from_its_refs(hub):
    assert [c.revision for c in ji.checkpoints.find(REPO)] == ["step0", "step512", "step1000"]
    with pytest.raises(ji.InputError, match=r"no step 600.*step512 and step1000"):
        ji.checkpoints.run(REPO, marked, steps=[0, 600])
    assert hub.downloads == []
    result = ji.checkpoints.run(REPO, marked)
    assert result.values.tolist() == [0, 1, 2] and not any(result["duplicate"].values)
    hub.failure = 503, ""
    with pytest.warns(UserWarning, match="cached"):
        xr.testing.assert_identical(ji.checkpoints.run(REPO, marked), result)


def test_the_next_checkpoint_is_fetched_during_the_work_on_this_one(hub):
    class Downloads(list):
        def append(self, key):
            if key == ("step512", "model.safetensors"):
                fetched.set()

    fetched, hub.downloads = threading.Event(), Downloads()
    assert ji.checkpoints.run(REPO, lambda model: fetched.wait(60), steps=[0, 512]).all()


def test_a_dropped_download_is_taken_up_or_reported(hub, monkeypatch):
    monkeypatch.setattr(file_download, "time", types.SimpleNamespace(sleep=lambda seconds: None))
    hub.drops = {("step0", "model.safetensors"): 1, ("step512", "model.safetensors"): 99}
    with pytest.warns(UserWarning, match="step512: .*dropped the download"):
        np.testing.assert_array_equal(ji.checkpoints.run(REPO, marked), [0, np.nan, 2])
    hub.drops = {}
    assert ji.checkpoints.run(REPO, marked).values.tolist() == [0, 1, 2]


def test_a_stale_file_beside_shards_is_flagged_and_not_downloaded(hub):
    files = hub.revisions["step512"]
    files["shard.safetensors"] = files["model.safetensors"]
    files["model.safetensors"] = hub.revisions["main"]["model.safetensors"]
    index = {"weight_map": dict.fromkeys(BASE, "shard.safetensors")}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    with pytest.warns(UserWarning, match="step512 has both shards"):
        result = ji.checkpoints.run(REPO, marked)
    assert result.values.tolist() == [0, 1, 2]
    assert result["stale"].values.tolist() == [False, True, False]
    assert ("step512", "model.safetensors") not in hub.downloads


def test_only_its_own_downloads_are_deleted(hub, tmp_path):
    ji.load(REPO, revision="step512")
    ji.load(REPO)  # its weights are one cached file with step1000's
    cache, held = tmp_path / "cache", []
    before = set(cache.rglob("*"))
    (cache / ".jaxinterp-killed").mkdir()
    (cache / ".jaxinterp-killed/.job").touch()

    def count(model):
        held.append(len(set(cache.rglob("model.safetensors")) - before))
        return marked(model)

    assert ji.checkpoints.run(REPO, count, delete_downloads=True).values.tolist() == [0, 1, 2]
    assert set(cache.rglob("*")) == before and max(held) <= 1
    assert hub.downloads.count(("step512", "model.safetensors")) == 1


def test_the_committed_series_of_version_1_opens_and_resumes(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "commit", lambda revision: revision.encode().hex().ljust(40, "0"))
    store, calls = tmp_path / "store", []

    def analyse(model):
        calls.append(mark := marked(model))
        return {"mark": mark, "scores": xr.DataArray([mark, 7], {"group": ["+", "007"]})}

    shutil.unpack_archive(FIXTURE, store)
    assert xr.open_zarr(store / "result.zarr").mark.values.tolist() == [0, 1]
    resumed = ji.checkpoints.run(REPO, analyse, store=store, key="fixture")
    assert calls == [2]
    xr.testing.assert_identical(resumed, ji.checkpoints.run(REPO, analyse))
