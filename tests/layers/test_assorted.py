"""Every tool on a model whose layers differ, against a plain loop."""

import itertools

import numpy as np
import pytest
from layers import assorted
from plain import log_softmax

import jaxinterp as ji

PROMPTS, SOURCES = [[5, 9, 2, 7, 1], [3, 8, 4], [6, 6, 2, 9]], [[5, 1, 8, 7, 3], [2, 8, 9], [7] * 4]
ANSWERS = [[11, 12], [13], [14, 15]]
METRIC = ji.metrics.log_prob(ANSWERS)
AXES = {"z": ("head", "head_dim"), "expert_out": ("expert", "embed"), "signal": ("channel",)}


@pytest.fixture(scope="module")
def model():
    return assorted.model()


@pytest.fixture(scope="module")
def plain(model):
    return assorted.AssortedPlain(model)


def index_of(site, layer, value, cell):
    """Where a cell lies in one layer's value [position, ...], or None if the layer lacks it."""
    axes = AXES.get(site) or (("expert", "neuron") if value.ndim == 3 else ("neuron",))
    sizes = dict(zip(axes, value.shape[1:], strict=True))
    units = {axis: index for axis, index in cell.items() if axis != "layer"}
    if cell.get("layer", layer) != layer or any(i >= sizes.get(a, 0) for a, i in units.items()):
        return None
    return (slice(None), *(units.get(axis, slice(None)) for axis in axes))


def scored(plain, row, hook):
    prompt, answer = PROMPTS[row], ANSWERS[row]
    logits = plain.logits(prompt + answer[:-1], hook)[len(prompt) - 1 :]
    return log_softmax(logits)[np.arange(len(answer)), answer].sum()


def patching(plain, row, site, cell, strength=1.0):
    """A hook that patches one cell, and a list that gains an entry if the model has that cell."""
    source, reached = plain.cache(SOURCES[row] + ANSWERS[row][:-1]), []

    def hook(name, layer, value):
        if name == site and (index := index_of(site, layer, value, cell)) is not None:
            value = value.copy()
            value[index] += strength * (source[site, layer] - value)[index]
            reached.append(layer)
        return value

    return hook, reached


def by_hand(result, score):
    """`score(row, cell)` at each of a result's entries."""
    axes = result.dims[:-1]
    cells = itertools.product(*(result[axis].values.tolist() for axis in axes))
    values = [[score(row, dict(zip(axes, c, strict=True))) for row in range(3)] for c in cells]
    return np.reshape(values, result.shape)


SWEEPS = [
    ("z", {}, ("layer", "head"), (3, 6)),
    ("mlp_post", {"neuron": [0, 9, 47]}, ("layer", "neuron"), (3, 3)),
    ("mlp_post", {"layer": [0, 1], "neuron": [0, 9, 47]}, ("layer", "neuron"), (2, 3)),
    ("mlp_post", {"neuron": [9, 0]}, ("neuron", "layer", "expert"), (2, 3, 2)),
    ("expert_out", {}, ("layer", "expert"), (1, 2)),
    ("signal", {"channel": [0, 17]}, ("channel",), (2,)),
]


@pytest.mark.parametrize(("site", "indices", "over", "shape"), SWEEPS)
def test_sweep(model, plain, site, indices, over, shape):
    def score(row, cell):
        hook, reached = patching(plain, row, site, cell)
        value = scored(plain, row, hook)
        return value if reached else np.nan

    edit = ji.patch(ji.at(site, **indices), SOURCES)
    result = ji.sweep(model, PROMPTS, edit, over=over, metric=METRIC)
    assert result.shape == (*shape, 3)
    np.testing.assert_allclose(result, by_hand(result, score), atol=1e-4)


@pytest.mark.parametrize(("site", "indices", "over", "shape"), [SWEEPS[0], SWEEPS[3]])
def test_attribute(model, plain, site, indices, over, shape):
    def score(row, cell):
        hooks = [patching(plain, row, site, cell, step) for step in (0, 1e-5, -1e-5)]
        baseline, up, down = (scored(plain, row, hook) for hook, _ in hooks)
        return baseline + (up - down) / 2e-5 if hooks[0][1] else np.nan

    edit = ji.patch(ji.at(site, **indices), SOURCES)
    result = ji.attribute(model, PROMPTS, edit, over=over, metric=METRIC)
    np.testing.assert_allclose(result, by_hand(result, score), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("site", "axis", "receiver"),
    [("z", "head", "signal"), ("z", "head", "mlp_post"), ("expert_out", "expert", "final_norm")],
)
def test_path_patch(model, plain, site, axis, receiver):
    def score(row, cell):
        unedited, noted = plain.cache(PROMPTS[row] + ANSWERS[row][:-1]), {}
        send, reached = patching(plain, row, site, cell)

        def first(name, layer, value):
            noted[name, layer] = value
            is_held = name in ("z", "expert_out") or (name == "mlp_post" and layer < 2)
            return send(name, layer, unedited[name, layer] if is_held else value)

        scored(plain, row, first)
        value = scored(plain, row, lambda name, at, x: noted[name, at] if name == receiver else x)
        return value if reached else np.nan

    edit, options = ji.patch(ji.at(site), SOURCES), {"over": ("layer", axis), "metric": METRIC}
    result = ji.circuits.path_patch(model, PROMPTS, edit, to=receiver, **options)
    assert abs(result - result.baseline).max() > 1e-2
    np.testing.assert_allclose(result, by_hand(result, score), atol=1e-4)


def test_record(model, plain):
    where = ji.at("z") | ji.at("mlp_post") | ji.at("signal")
    values, cache = model.record(PROMPTS, where, labelled=True), plain.cache(PROMPTS[0])
    z, post, signal = (values[site].isel(prompt=0) for site in ("z", "mlp_post", "signal"))
    assert z.shape == (3, 5, 6, 8) and post.shape == (3, 5, 2, 48)
    assert signal.layer.values.tolist() == [1]
    for recorded, site, layer in [
        (z, "z", 0),
        (z, "z", 1),
        (post, "mlp_post", 0),
        (post, "mlp_post", 2),
    ]:
        held = recorded.sel(layer=layer).values
        np.testing.assert_allclose(held[~np.isnan(held)], cache[site, layer].ravel(), atol=1e-4)
    # A recording of one layer has that layer's own axes.
    shapes = [model.record(PROMPTS, ji.at("mlp_post", layer=n)).named_shape for n in (0, 2)]
    assert [list(shape.items())[2:] for shape in shapes] == [
        [("neuron", 48)],
        [("expert", 2), ("neuron", 10)],
    ]


@pytest.mark.parametrize("site", ["z", "mlp_post"])
def test_a_recording_patches_as_its_prompts_do(model, site):
    recording, metric = model.record(SOURCES, site), ji.metrics.log_prob(11)
    for where in (ji.at(site), ji.at(site, layer=1)):
        expected, recorded = (
            ji.measure(model, PROMPTS, ji.patch(where, source), metric=metric)
            for source in (SOURCES, recording)
        )
        np.testing.assert_allclose(recorded, expected, atol=1e-4)


def test_generate(model, plain):
    def hook(site, layer, value):
        if site == "signal":
            value[:, :9] *= -2
        return value * [[0], [1]] if site == "expert_out" else value

    edits = ji.scale(ji.at("signal", channel=range(9)), -2), ji.zero(ji.at("expert_out", expert=0))
    replies = model.generate(PROMPTS, edits, max_tokens=6)
    assert replies != model.generate(PROMPTS, max_tokens=6)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert (
            plain.logits(prompt + reply[:-1], hook)[len(prompt) - 1 :].argmax(1).tolist() == reply
        )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (ji.zero(ji.at("pattern", layer=1)), r"Layer 1 has no 'pattern'.*\[0, 2\]"),
        (ji.zero(ji.at("mlp_post", layer=0, expert=0)), r"Layer 0 has no 'mlp_post' with expert"),
        (ji.zero(ji.at("z", layer=0, head=5)), "has 4 heads"),
        (ji.zero(ji.at("z", head=-1)), "differ in their number of heads"),
        (ji.add(ji.at("z"), np.ones(8)), "layers differ in size"),
        (ji.project_out(ji.at("z"), np.ones(8)), "no subspace in common"),
        (ji.zero(ji.at("sgnl")), "Did you mean 'signal'"),
    ],
)
def test_what_a_layer_lacks_is_refused(model, edit, message):
    with pytest.raises(ji.InputError, match=message):
        model.run(PROMPTS, edit)


def test_a_tool_that_needs_attention_names_the_layer(model):
    with pytest.raises(ji.InputError, match="layer 1 apart, which has Convolution"):
        ji.circuits.attribute_edges(model, PROMPTS, source=SOURCES, metric=METRIC)
