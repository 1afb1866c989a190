"""No saving or cache changes a result, and a selection is never written out whole."""

import dataclasses
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from penzai import pz
from plain import Plain

import jaxinterp as ji
from jaxinterp.loading.networks import random_network
from jaxinterp.sweeps.problem import make_problem

PROMPTS = [[5, 9, 2, 44, 17], [30, 31, 8, 1, 60], [7, 7, 3, 90, 12]]
METRIC = ji.metrics.logit_diff(1, 2)
VECTORS = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)

pytestmark = pytest.mark.filterwarnings("ignore:.*rounding noise")


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda v: jax.jit(lambda x: x + v),
        lambda v: jax.jit(lambda x: jax.jit(lambda y: y + jnp.asarray(v))(x)),
        lambda v: lambda x: jax.lax.fori_loop(0, 1, lambda _, y: jax.jit(lambda z: z + v)(y), x),
    ],
)
def test_a_function_whose_helper_is_made_again_is_not_run_stale(make):
    model, helpers = tiny.load("llama"), []

    def shifted(x):
        return pz.nx.nmap(helpers[-1])(x.untag("embed")).tag("embed")

    where = ji.at("resid_pre", layer=1)
    for vector in VECTORS:
        helpers.append(make(vector))
        found = ji.measure(model, PROMPTS, ji.apply(where, shifted), metric=METRIC)
        close(found, ji.measure(model, PROMPTS, ji.add(where, vector), metric=METRIC))


def test_a_metric_whose_custom_derivative_is_made_again_is_not_run_stale():
    model, helpers = tiny.load("llama"), []
    metric = ji.metrics.next_token(lambda logits: pz.nx.nmap(helpers[-1])(logits[{"vocab": 1}]))

    def effects(slope):
        helpers.append(jax.custom_jvp(lambda x: x))
        helpers[-1].defjvps(lambda tangent, *_: slope * tangent)
        edit = ji.zero(ji.at("mlp_out", layer=2))
        found = ji.attribute(model, PROMPTS, edit, over="layer", metric=metric)
        return found - found.baseline

    close(effects(2.0), 2 * effects(1.0))


def test_a_function_may_carry_a_change_from_an_early_position_of_the_last_layer():
    model = tiny.load("llama")
    spread = ji.apply(ji.at("resid_post", layer=2), lambda x: x + x.untag("position").mean())
    edit = ji.zero(ji.at("mlp_out", layer=2))
    found = ji.sweep(model, PROMPTS, edit, over="position", metric=METRIC, background=spread)
    for position in range(5):

        def hook(site, layer, value, position=position):
            if (site, layer) == ("mlp_out", 2):
                value[position] = 0
            return value + value.mean(0) if (site, layer) == ("resid_post", 2) else value

        logits = np.array([Plain(model).logits(prompt, hook)[-1] for prompt in PROMPTS])
        close(found[position], logits[:, 1] - logits[:, 2])


@pytest.mark.parametrize("carrier", ["background", "metric"])
def test_a_function_may_carry_a_change_to_a_prompt_that_is_not_edited(carrier):
    def centred(x):
        return x - x.untag("prompt").mean()

    model, fixed, metric = tiny.load("llama"), [ji.apply(ji.at("final_norm"), centred)], METRIC
    if carrier == "metric":
        fixed, metric = [], ji.metrics.next_token(lambda logits: centred(logits[{"vocab": 1}]))
    edit = ji.patch(ji.at("z", layer=1), [PROMPTS[1], *PROMPTS[1:]])
    found = ji.sweep(model, PROMPTS, edit, over="layer", metric=metric, background=fixed)
    assert (abs(found - found.baseline) > 1e-3).all()
    close(found[0], ji.measure(model, PROMPTS, fixed, edit, metric=metric))


@pytest.mark.parametrize("site", ["z", "v", "pattern"])
def test_a_nan_stays_in_its_own_cell(site):
    model = tiny.load("gpt2")

    def heads(third):
        edit = ji.scale(ji.at(site, layer=0), ji.named([0.5, 0.5, third, 0.5], "head"))
        return ji.sweep(model, PROMPTS, edit, over="head", metric=METRIC)

    with pytest.warns(RuntimeWarning, match="NaN or infinite in 3 of 12"):
        found = heads(np.nan)
    close(found.baseline, heads(0.5).baseline)
    close(found, heads(0.5).where(found["head"] != 2))


def test_kl_compares_with_the_background_in_a_sweep_and_with_no_edit_in_measure():
    model, fixed = tiny.load("llama"), ji.zero(ji.at("attn_out", layer=0))
    edit = ji.scale(ji.at("z", layer=1), 1.0)
    close(ji.sweep(model, PROMPTS, edit, over="layer", metric=ji.metrics.kl(), background=fixed), 0)
    assert (ji.measure(model, PROMPTS, fixed, edit, metric=ji.metrics.kl()) > 1e-3).all()


def test_selections_stay_factored_on_the_host():
    prompts, tokens, neurons = 500, 32, 3072
    model = tiny.load("gpt2")
    spec = dataclasses.replace(model.spec, neurons=neurons)
    model = ji.Model(random_network(spec, seed=0, dtype=np.dtype("float32"), mesh=None))
    ids = np.random.default_rng(0).integers(0, 101, (prompts, tokens))
    few = ji.at("mlp_post", position=-1, neuron=range(4))
    for where, over in [
        (few, ("layer", "neuron")),
        (few | ji.at("mlp_post", layer=0, position=1, neuron=9), ("layer", "position")),
        (ji.at("mlp_post"), {"k": {"rest": ~few}}),
    ]:
        tracemalloc.start()
        problem = make_problem(model, ids, ji.patch(where, ids[::-1]), over, METRIC)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert problem.cells.live.any()
        assert peak < prompts * tokens * neurons / 8
