"""Selecting (layer, head) and (layer, neuron) pairs."""

import numpy as np
import pytest
import tiny
from plain import Plain, log_softmax

import jaxinterp as ji
from jaxinterp.storage.identity import digest

PROMPTS = [[5, 9, 33, 7], [8, 2]]
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "site", "axis"),
    [
        ("llama", "z", "head"),
        pytest.param("llama", "mlp_post", "neuron", marks=SLOW),
        pytest.param("qwen3_5_text", "z", "head", marks=SLOW),
    ],
)
def test_pairs_are_edited_recorded_and_swept_as_in_the_plain_pass(family, site, axis):
    model = tiny.load(family)
    plain, metric = Plain(model), ji.metrics.log_prob([4, 4])
    caches = [plain.cache(prompt) for prompt in PROMPTS]
    # Each layer's last unit, which a smaller layer of a hybrid lacks.
    pairs = [(layer, caches[0][site, layer].shape[1] - 1) for layer in (2, 1, 0)] + [(0, 0)]
    where = ji.at(site, position=-1, **{f"{axis}s": pairs})

    def zeroed(chosen):
        def hook(name, layer, value):
            value = value.copy()
            for _, unit in (pair for pair in chosen if (name, layer) == (site, pair[0])):
                value[-1, unit] = 0
            return value

        return [log_softmax(plain.logits(prompt, hook))[-1, 4] for prompt in PROMPTS]

    together = ji.measure(model, PROMPTS, ji.zero(where), metric=metric)
    np.testing.assert_allclose(together, zeroed(pairs), atol=1e-4)
    swept = ji.sweep(model, PROMPTS, ji.zero(where), over=("layer", axis), metric=metric)
    values = model.record(PROMPTS, where, labelled=True)
    for layer, unit in pairs:
        place, alone = {"layer": layer, axis: unit}, [c[site, layer][-1, unit] for c in caches]
        np.testing.assert_allclose(swept.sel(place), zeroed([(layer, unit)]), atol=1e-4)
        recorded = values.sel(place).values.reshape(2, -1)[:, : np.size(alone[0])]
        np.testing.assert_allclose(recorded, np.reshape(alone, (2, -1)), atol=1e-4)
    outside = {"layer": 1, axis: 0}
    assert swept.sel(outside).isnull().all() and values.sel(outside).isnull().all()


def test_order_and_repeats_do_not_change_the_selection():
    union = ji.at("z", layer=[0], head=[1, 3]) | ji.at("z", layer=[2], head=[0])
    pairs = [(2, 0), (0, 3), (0, 1), (2, 0)]
    for given in (pairs, np.array(pairs), iter(pairs)):
        assert digest(ji.at("z", heads=given)) == digest(union)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": (1, 2)}, "pairs, such as"),
        ({"heads": 3}, "pairs, such as"),
        ({"heads": []}, "selects nothing"),
        ({"heads": [(0, 1.5)]}, "1.5"),
        ({"heads": [(0, 1)], "layer": 0}, "Leave out layer="),
        ({"heads": [(0, 1)], "neurons": [(0, 1)]}, "both heads and neurons"),
        ({"heads": [(0, 1), (1, 4)]}, "head=4 is out of range"),
        ({"neurons": [(0, 1)]}, "no 'neuron' axis"),
    ],
)
def test_bad_pairs_are_refused(options, message):
    with pytest.raises(ji.InputError, match=message):
        tiny.load("llama").record(PROMPTS, ji.at("z", **options))
