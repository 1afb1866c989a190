"""Costs from shapes alone."""

import math
import pickle
import re

import jax
import jobs
import numpy as np
import pytest
import tiny

import jaxinterp as ji
from jaxinterp.engine import costs, devices
from jaxinterp.loading.networks import abstract_network, card_spec
from jaxinterp.planning import tools

H100 = devices.KNOWN["h100"]


def test_a_plan_foretells_the_sweep():
    model = tiny.load("llama")
    shapes = ji.Model(abstract_network(model.spec))
    planned = tools.sweep(
        shapes,
        jobs.BASE,
        ji.patch(ji.at("z"), source=jobs.SOURCE),
        over=("layer", "head"),
        metric=ji.metrics.logit_diff(jobs.ANSWERS, jobs.OTHERS),
    )
    result = jobs.heads(model)
    assert (planned.cells, planned.prompts) == (12, 3)
    assert (planned.flops, planned.plain_flops) == (result.flops, result.plain_flops)
    assert costs.weight_bytes(shapes.network) == sum(w.nbytes for w in jax.tree.leaves(model))


@pytest.mark.parametrize("dtype", ["bfloat16", "mixed"])
def test_llama_3_8b_on_an_h100_sweeps_a_long_prompt_and_generates_for_many(dtype):
    model = ji.Model(abstract_network(card_spec("meta-llama/Meta-Llama-3-8B"), dtype))
    rng = np.random.default_rng(0)
    base, source = rng.integers(1000, size=(2, 1, 4096)).tolist()
    edit, metric = ji.patch(ji.at("z"), source=source), ji.metrics.logit_diff([1], [2])
    with devices.planning_for(H100, 128 * 10**9):
        swept = tools.sweep(model, base, edit, over=("layer", "head"), metric=metric)
        prompts = rng.integers(1000, size=(2000, 32)).tolist()
        generated = tools.generate(model, prompts, max_tokens=1024)
    free = H100.memory - costs.weight_bytes(model.network)
    assert max(swept.activation_bytes, generated.activation_bytes) < free
    if dtype == "bfloat16":
        assert swept.activation_bytes < 8e9 and generated.at_once >= 100


@pytest.mark.slow
def test_a_sweep_of_llama_3_70b_lowers_on_eight_devices_and_fits(tmp_path):
    assert jobs.wait(jobs.start(jobs.lower_70b, tmp_path, devices=8)) == [0]
    found = pickle.loads((tmp_path / "found").read_bytes())
    assert found["partitioned"] and found["allocated"] < 10**8
    assert found["cost"].cells == 80 * 64
    assert 35e9 < found["weights"] + found["cost"].activation_bytes < 80e9
    assert found["short_weights"] == pytest.approx(found["short_arguments"], rel=1e-3)


@pytest.mark.slow
def test_an_expert_sweep_of_35b_lowers_on_two_devices_and_moves_no_expert(tmp_path):
    assert jobs.wait(jobs.start(jobs.lower_35b, tmp_path, devices=2)) == [0]
    found = pickle.loads((tmp_path / "found").read_bytes())
    assert found["partitioned"] and found["cost"].cells == 40 * 256
    assert 34e9 < found["weights"] + found["cost"].activation_bytes < H100.memory
    assert found["short_weights"] == pytest.approx(found["short_arguments"], rel=1e-3)
    assert found["short_temporaries"] <= found["short_cost"].activation_bytes
    # An expert's matrices are [2048, 512] and [512, 2048], and a device holds 256 of the 512.
    sent = re.findall(r"= (.*?) (?:all-\w+|all-to-all|collective-permute)\(", found["short_text"])
    shapes = [shape for result in sent for shape in re.findall(r"\[([\d,]+)\]", result)]
    assert shapes and not re.search(r"\[256,(2048,512|512,2048)\]", found["short_text"])
    assert not [shape for shape in shapes if re.search(r"2048,(512|256)$|,(512|256),2048$", shape)]
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) < 256 * 2048 * 256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "over", "cells"),
    [
        (ji.at("z", position=-1), ("layer", "head"), 32 * 32),
        (ji.at("mlp_post", layer=16, position=-1), ("neuron",), 12288),
    ],
)
def test_the_studys_sweeps_of_qwen3_5_lower_and_fit_one_h100(where, over, cells):
    base, source = np.random.default_rng(0).integers(1000, size=(2, 100, 20)).tolist()
    network = abstract_network(card_spec("Qwen/Qwen3.5-9B"), "mixed")
    edit, metric = ji.patch(where, source), ji.metrics.indirect_effect([1] * 100, [2] * 100)
    with devices.planning_for(H100, 128 * 10**9):
        _, cost, weights = jobs.lower_sweep(network, base, edit, over, metric, None)
    assert cost.cells == cells and 17e9 < weights + cost.activation_bytes < H100.memory
