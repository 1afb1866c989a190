"""The forms that only a GPU is given, run on the CPU against the forms that a CPU is given."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import jaxinterp as ji
from jaxinterp.engine import devices, readout
from jaxinterp.engine.jobs import Job
from jaxinterp.engine.slots import Slots
from jaxinterp.loading.networks import abstract_network, card_spec
from jaxinterp.nn import products
from jaxinterp.nn.attention import Attention, KeysValues
from jaxinterp.nn.context import Context, LoneSlots
from jaxinterp.nn.ends import Unembedding
from jaxinterp.nn.site import Tap
from jaxinterp.sweeps.exact import ExactRunner
from jaxinterp.sweeps.plan import Planner
from jaxinterp.sweeps.problem import make_problem

H100 = devices.KNOWN["h100"]
BASE, SOURCE = [[1, 2, 3, 4, 5], [6, 7, 8]], [[9, 8, 7, 6, 5], [4, 3, 2]]


def test_only_gpus_are_taken_for_gpus():
    assert [name for name, device in devices.KNOWN.items() if device.is_gpu] == ["h100", "a100"]
    assert not devices.Device("cpu", None).is_gpu


def test_only_a_gpu_keeps_a_product_apart_from_what_is_added_to_it():
    operands = jnp.ones((2, 3)), jnp.ones((3, 4), "bfloat16")
    traced = jax.jit(products.one_pass, static_argnums=0).trace("ni,io->no", *operands)
    for platform in ("cpu", "tpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("optimization_barrier" in text) == (platform == "cuda")
        assert "-> tensor<2x4xf32>" in next(line for line in text.splitlines() if "dot_" in line)


@pytest.mark.parametrize(
    ("past", "changes"), [(5, {}), (4, {"window": 2, "cap": 0.5}), (0, {})], ids=str
)
def test_lone_slots_attend_as_any_others_do(past, changes):
    model, rng = tiny.load("llama"), np.random.default_rng(0)
    spec, weights = model.network.spec, model.network.blocks[0]
    attention = Attention(spec, dataclasses.replace(spec.mixers[0], **changes), weights)
    edit, metric = ji.zero(ji.at("z")), ji.metrics.kl()
    batch = make_problem(model, BASE, edit, ("head",), metric).scorer.batch
    view = Slots.of([4, 4, 4], 5, range(past)).view(batch)
    keys, values = rng.normal(size=(2, 2, spec.kv_heads, past, spec.head_dim)).astype("float32")
    keys[1, :, :2] = np.nan  # the second prompt's padding, which no slot sees
    x = rng.normal(size=(2, 3, spec.width)).astype("float32")
    x[0, 1] = np.nan  # which must spoil no other slot

    @jax.jit
    def attend(context):
        context = context._replace(tap=Tap())
        return attention(x, attention.past_of(x, context), context)

    context = Context(view, None, KeysValues(keys, values) if past else None)
    alone, plain = attend(context._replace(lone_slots=LoneSlots())), attend(context)
    assert np.isnan(alone).any(-1).tolist() == [[False, True, False], [False] * 3]
    np.testing.assert_allclose(alone, plain, atol=1e-5)


@pytest.mark.parametrize(("position", "is_alone"), [(-1, True), ([-2, -1], False)], ids=str)
def test_a_sweep_planned_for_a_gpu_gives_the_same_numbers(position, is_alone, monkeypatch):
    edit = ji.patch(ji.at("z", position=position), SOURCE)
    options = {"over": ("layer", "head", "position"), "metric": ji.metrics.log_prob(7)}
    model, attend_alone, calls = tiny.load("llama"), Attention._attend_alone, []
    plain = ji.sweep(model, BASE, edit, **options)
    monkeypatch.setattr(
        Attention, "_attend_alone", lambda *given: calls.append(1) or attend_alone(*given)
    )
    with devices.planning_for(H100):
        np.testing.assert_allclose(ji.sweep(model, BASE, edit, **options), plain, atol=1e-5)
    assert bool(calls) == is_alone


@pytest.mark.parametrize(
    ("kind", "dtype", "cap"),
    [
        ("log_prob", "bfloat16", None),
        ("log_prob", "bfloat16", 3.0),
        ("log_prob", "float16", None),
        ("kl", "bfloat16", None),
    ],
)
def test_a_gpus_readout_gives_a_cpus_numbers(kind, dtype, cap):
    rng = np.random.default_rng(0)
    table = jnp.asarray(rng.normal(size=(2100, 8)), dtype)
    unedited = rng.normal(size=(2, 1, 1, 8)).astype("float32")
    sizes = np.array([0, 1e-3, 1, 50])[:, None, None]
    hidden = unedited + (sizes * rng.normal(size=(2, 4, 1, 8))).astype("float32")
    targets = np.full((2, 1, 1), 2099)

    @jax.jit
    def numbers(metric):
        unembedding = Unembedding(cap, {"unembed": table})
        before = unembedding.unedited_logits(jnp.asarray(unedited), unembedding.typical_row())
        return metric(unembedding, hidden, unedited, before=before)

    gpu, cpu = (
        readout.Readout(kind, targets, targets > 0, on_gpu=is_gpu) for is_gpu in (True, False)
    )
    np.testing.assert_allclose(numbers(gpu), numbers(cpu), atol=5e-6, rtol=1e-6)
    has_loop = "stablehlo.while" in numbers.trace(gpu).lower().as_text()
    assert has_loop == ((kind, dtype) != ("log_prob", "bfloat16"))


def test_a_log_sum_in_one_read_takes_any_logits():
    rows = [[0, 1, 2], [-1e4, -1e4, -2e4], [1e4, 0, 1e4], [-np.inf, -np.inf, 3], [0, np.nan, 1]]
    logits = jnp.array(rows, "float32")
    expected = jax.nn.logsumexp(logits, -1)
    np.testing.assert_allclose(readout._log_sum_in_one_read(logits), expected, rtol=1e-6)


@pytest.mark.parametrize("budget", [10**9, 20 * 10**9])
def test_the_planner_leaves_a_gpu_room_for_all_logits(budget):
    network = abstract_network(card_spec("meta-llama/Meta-Llama-3-8B"), "mixed")
    edit = ji.zero(ji.at("mlp_post", layer=30, neuron=range(500), position=-1))
    with devices.planning_for(H100):
        prompts, metric = [[1, 2, token] for token in range(100)], ji.metrics.log_prob(7)
        problem = make_problem(ji.Model(network), prompts, edit, ("neuron",), metric)
        todo, job = np.arange(500), Job(budget)
        planner = Planner(ExactRunner(problem), todo, job, None)
        chunk = next(job.chunks(problem.scorer.batch.lengths, planner.need))
        plan = planner.plan(chunk, todo)
    logits = 4 * network.spec.vocab * plan.tiles[0].most_cells
    held = planner.keep.n_bytes(problem, chunk.length)
    assert len(chunk.rows) * (held + logits) < plan.n_bytes <= budget
