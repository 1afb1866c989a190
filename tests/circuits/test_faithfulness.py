import dataclasses
from functools import partial

import numpy as np
import pytest
import tiny
from language import one_shape
from plain import Plain

import jaxinterp as ji
from jaxinterp.circuits import Circuit, faithfulness

TOKENS, OTHERS = np.random.default_rng(0).integers(0, 101, (2, 2, 6)).tolist()
PROMPTS = ji.Prompts(TOKENS, positions={"subject": 3})
SOURCES = ji.Prompts(OTHERS, positions={"subject": 3})
EVERY_HEAD = [(layer, head) for layer in range(3) for head in range(4)]
CIRCUITS = {
    "whole": Circuit(heads=EVERY_HEAD, mlps=range(3)),
    "nothing": Circuit(heads=[], mlps=[]),
    "mixed": Circuit(
        heads=[(2, 0, "subject"), (0, 1), (1, 2, -1)],
        mlps=[0, 2, (1, -1)],
        neurons={(2, -1): [40, 3, 7], (1, 2): [5]},
    ),
    "heads only": Circuit(heads=[(0, 1), (2, 3)]),
    "neurons only": Circuit(neurons={(1, -1): [1, 2], 2: range(20)}),
}


@pytest.fixture(scope="module", autouse=True)
def tiles_of_one_shape():
    with one_shape.tiles():
        yield


def kept_by_hand(name):
    """Masks [layer, position, head] and [layer, position, neuron] of what runs as usual."""
    heads, neurons = np.zeros((3, 6, 4), bool), np.zeros((3, 6, 48), bool)
    if name == "whole":
        heads[:] = neurons[:] = True
    elif name == "mixed":
        heads[2, 3, 0] = heads[0, :, 1] = heads[1, -1, 2] = True
        neurons[0] = neurons[2, :-1] = neurons[1, -1] = True
        neurons[2, -1, [3, 7, 40]] = neurons[1, 2, 5] = True
    elif name == "no heads":
        neurons[:] = True
    elif name == "heads only":
        heads[0, :, 1] = heads[2, :, 3] = neurons[:] = True
    elif name == "neurons only":
        heads[:] = neurons[0] = neurons[1, :-1] = neurons[1, -1, 1:3] = neurons[2, :, :20] = True
    return heads, neurons


def top_tokens(model):
    return [int(Plain(model).logits(tokens)[-1].argmax()) for tokens in TOKENS]


def plain(model, name, ablation, answers):
    reference, (heads, neurons) = Plain(model), kept_by_hand(name)
    caches, kept = (
        [reference.cache(other) for other in OTHERS],
        {"z": heads[..., None], "mlp_post": neurons},
    )

    def ablate(row, site, layer, value):
        if site not in kept:
            return value
        others = np.array([cache[site, layer] for cache in caches])
        fill = {"mean": others.mean(0), "zero": 0, "resample": others[row]}[ablation]
        return np.where(kept[site][layer], value, fill)

    logits = np.array([reference.logits(TOKENS[row], partial(ablate, row))[-1] for row in range(2)])
    logits = logits - logits.mean(-1, keepdims=True)
    return logits[range(2), answers] / logits.max(-1)


@pytest.mark.parametrize("ablation", ["mean", "zero", "resample"])
def test_circuits_equal_masks_applied_by_hand(ablation):
    model = tiny.load("llama")
    answers = top_tokens(model)
    reference = None if ablation == "zero" else SOURCES
    result = faithfulness(
        model, PROMPTS, CIRCUITS, answers=answers, ablation=ablation, reference=reference
    )
    expected = {name: plain(model, name, ablation, answers) for name in CIRCUITS}
    for name, values in expected.items():
        np.testing.assert_allclose(result.circuit.sel(k=name), values, atol=1e-4)
    floor = expected["nothing"].mean()
    ratio = (expected["mixed"].mean() - floor) / (expected["whole"].mean() - floor)
    found = result.faithfulness.sel(k=["whole", "nothing", "mixed"])
    np.testing.assert_allclose(found, [1, 0, ratio], atol=1e-4)


def test_one_circuit_with_recorded_means_and_its_own_floor():
    model = tiny.load("llama")
    means = model.record_mean(OTHERS, ji.at("z") | ji.at("mlp_post"))
    answers = top_tokens(model)
    result = faithfulness(model, PROMPTS, CIRCUITS["heads only"], answers=answers, reference=means)
    assert result.faithfulness.shape == ()
    expected = plain(model, "heads only", "mean", answers)
    np.testing.assert_allclose(result.circuit, expected, atol=1e-4)
    np.testing.assert_allclose(result.nothing, plain(model, "no heads", "mean", answers), atol=1e-4)


def test_a_constant_added_to_all_logits_changes_nothing():
    model = tiny.load("llama")
    outer = model.network.outer | {"unembed_bias": np.full(101, 100, np.float32)}
    spec = dataclasses.replace(model.spec, biases=model.spec.biases | {"unembed"})
    shifted = ji.Model(dataclasses.replace(model.network, outer=outer, spec=spec))
    options = {"answers": top_tokens(model), "ablation": "zero"}
    before, after = (
        faithfulness(m, PROMPTS, CIRCUITS["mixed"], **options) for m in (model, shifted)
    )
    assert 0.01 < abs(float(before.faithfulness)) < 0.99
    np.testing.assert_allclose(after.faithfulness, before.faithfulness, atol=1e-4)


def test_an_ablation_that_changes_nothing_gives_nan_and_says_why():
    model = tiny.load("llama")
    options = {"answers": top_tokens(model), "ablation": "resample", "reference": PROMPTS}
    with pytest.warns(UserWarning, match="faithfulness is NaN"):
        result = faithfulness(model, PROMPTS, CIRCUITS["mixed"], **options)
    assert np.isnan(result.faithfulness)


@pytest.mark.parametrize(
    ("circuit", "options", "message"),
    [
        (CIRCUITS["mixed"], {}, "reference="),
        (CIRCUITS["mixed"], {"answers": None}, "answers= or metric="),
        (CIRCUITS["mixed"], {"ablation": "zeros"}, "Did you mean 'zero'"),
        (CIRCUITS["mixed"], {"ablation": "zero", "reference": OTHERS}, "no reference"),
        ([CIRCUITS["mixed"]], {"ablation": "zero"}, "a dict of them"),
        (Circuit(heads=[(0, 4)]), {"ablation": "zero"}, "head=4"),
        (Circuit(mlps=[3]), {"ablation": "zero"}, "layer=3"),
    ],
)
def test_bad_input_is_refused(circuit, options, message):
    with pytest.raises(ji.InputError, match=message):
        faithfulness(tiny.load("llama"), PROMPTS, circuit, **{"answers": [1, 2]} | options)
