"""What a sweep promises beside its values: compiles, memory, noise and progress."""

import jax
import numpy as np
import pytest
import tiny
from plain import Plain

import jaxinterp as ji
from jaxinterp.sweeps.exact import ExactRunner

BASE, SOURCE = np.random.default_rng(0).integers(0, 101, (2, 8, 4)).tolist()


def neurons(model, chosen=range(48), source=SOURCE, answer=1, **options):
    edit = ji.patch(ji.at("mlp_post", neuron=list(chosen), position=-1), source=source)
    metric = ji.metrics.logit_diff(answer, 2)
    return ji.sweep(model, BASE, edit, over=("layer", "neuron"), metric=metric, **options)


def plain_effects(model):
    plain, effects = Plain(model), np.zeros((3, 48, len(BASE)))
    for row, (base, source) in enumerate(zip(BASE, SOURCE, strict=True)):
        values, unedited = plain.cache(source), plain.logits(base)[-1]
        for cell in np.ndindex(3, 48):

            def hook(site, layer, value, cell=cell, values=values):
                if (site, layer) == ("mlp_post", cell[0]):
                    value[-1, cell[1]] = values[site, layer][-1, cell[1]]
                return value

            change = plain.logits(base, hook)[-1] - unedited
            effects[(*cell, row)] = change[1] - change[2]
    return effects


def test_new_indices_values_and_weights_compile_nothing():
    def work(model, head, chosen, source, answer, factor):
        edit = ji.scale(ji.at("z", layer=1, head=head), factor)
        model.run(BASE, edit)
        model.record(BASE, ji.at("mlp_post", layer=1, neuron=chosen))
        metric = ji.metrics.logit_diff(answer, 2)
        return [
            ji.sweep(model, BASE, edit, over="head", metric=metric),
            neurons(model, chosen, source, answer),
        ]

    model = tiny.load("llama")
    other = model.randomized(1)
    before = work(model, [0, 1], [3, 4, 5], SOURCE, 1, 2)
    with tiny.compiles() as seen:
        after = work(other, [3, 1], [40, 7, 9], SOURCE[::-1], 9, -0.5)
    assert seen == []
    assert not any(np.allclose(a, b) for a, b in zip(before, after, strict=True))


@pytest.mark.filterwarnings("ignore:.*rounding noise")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_noise_estimate_is_near_the_error_against_float64(dtype):
    model = ji.load(tiny.folder("llama"), dtype=dtype)
    found = neurons(model)
    error = np.sqrt(np.square(found - found.baseline - plain_effects(model)).mean())
    assert error / 3 < found.attrs["noise"] < 3 * error


@pytest.mark.hub
def test_pythias_huge_attention_scores_cost_single_neurons_no_digits():
    model, prompts = ji.load("EleutherAI/pythia-160m"), ["12+34=", "50+27=", "18+61="]
    edit = ji.zero(ji.at("mlp_post", layer=6, neuron=range(16), position=-1))

    def effects(model):
        found = ji.sweep(model, prompts, edit, over="neuron", metric=ji.metrics.logit_diff(20, 21))
        return (found - found.baseline).values

    with jax.enable_x64():
        exact = effects(jax.tree.map(lambda weight: weight.astype("float64"), model))
    np.testing.assert_allclose(effects(model), exact, atol=3e-5, rtol=0)


def test_effects_below_the_noise_get_a_warning(recwarn):
    def run(factor):
        edit = ji.scale(ji.at("z", layer=1, head=[0, 1]), factor)
        ji.sweep(tiny.load("llama"), BASE, edit, over="head", metric=ji.metrics.logit_diff(1, 2))

    run(2.0)
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="smaller than the rounding noise"):
        run(1 + 1e-9)


def test_running_out_of_memory_halves_the_budget_and_goes_on(monkeypatch):
    model, run, sizes = tiny.load("llama"), ExactRunner.run, []
    expected = neurons(model)

    def failing_once(kind, base, tile):
        sizes.append(tile.n_slots * len(base.rows))
        if len(sizes) == 3:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return run(kind, base, tile)

    monkeypatch.setattr(ExactRunner, "run", failing_once)
    with pytest.warns(UserWarning, match="Out of memory"):
        found = neurons(model)
    assert sizes[-1] <= sizes[0] / 2
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_progress_bar_shows_the_time_left(capsys):
    neurons(tiny.load("llama"), progress=True)
    assert "100% 0:00:00 left" in capsys.readouterr().err


def test_one_prompt_or_a_few_cells_fewer_compile_nothing():
    model, prompts = tiny.load("llama"), np.arange(40).reshape(8, 5).tolist()

    def sweep(count, neurons):
        edit = ji.zero(ji.at("mlp_post", layer=1, neuron=range(neurons), position=-1))
        metric = ji.metrics.logit_diff(1, 2)
        return ji.sweep(model, prompts[:count], edit, over="neuron", metric=metric)

    whole = sweep(8, 30)
    with tiny.compiles() as compiled:
        fewer = sweep(7, 27)
    assert not compiled
    np.testing.assert_allclose(fewer, whole[:27, :7], atol=1e-5)
