"""Path patching and circuits of nodes, on delta layers and experts, against the NumPy model."""

import functools
import operator

import numpy as np
import pytest
import tiny
from language import one_shape
from plain import Plain
from plain_edges import METRIC, OTHERS, TOKENS, logit_diff

import jaxinterp as ji
from jaxinterp.circuits import Circuit, faithfulness, path_patch

HYBRID = "qwen3_5_moe_text"
ALL = np.s_[:]


@pytest.fixture(scope="module", autouse=True)
def tiles_of_one_shape():
    with one_shape.tiles():
        yield


def two_passes(plain, row, sender, receivers, position, through_mlps):
    """The sender's change alone is added to the stream, with whole sublayers held around it."""
    site, layer, index = sender
    base, other = (plain.remembered(tuple(each[row])) for each in (TOKENS, OTHERS))
    output, noted = "attn_out" if site == "z" else "mlp_out", {}

    def patched(at, stage, value):
        if (at, stage) == (site, layer):
            value = value.copy()
            value[:, index] = other[at, stage][:, index]
        return value

    def send(at, stage, value):
        return noted.setdefault(("sent", at, stage), patched(at, stage, value))

    def first(at, stage, value):
        noted[at, stage] = value
        if (at, stage) == (output, layer):
            return noted["sent", at, stage]
        is_held = at == "attn_out" or (at == "mlp_out" and not through_mlps)
        return base[at, stage] if is_held else patched(at, stage, value)

    def second(at, stage, value):
        if stage in receivers.get(at, ()):
            value = value.copy()
            value[position] = noted[at, stage][position]
        return value

    plain.logits(TOKENS[row], send)
    plain.logits(TOKENS[row], first)
    return logit_diff(row, plain.logits(TOKENS[row], second))


def union(parts):
    return functools.reduce(operator.or_, parts)


def path(family, senders, receivers, position=None, through_mlps=False, slow=False):
    name = f"{family}: {senders} to {' '.join(receivers)}{' through MLPs' * through_mlps}"
    marks = [pytest.mark.slow] * slow
    return pytest.param(family, senders, receivers, position, through_mlps, id=name, marks=marks)


EVERY_INPUT = {"q": [1, 2], "k": [1, 2], "v": [1, 2], "decay": [2], "write_strength": [2]}


@pytest.mark.parametrize(
    ("family", "site", "receivers", "position", "through_mlps"),
    [
        path(HYBRID, "z", {"q": [2], "k": [2], "v": [2]}, -1),
        path(
            HYBRID,
            "mlp_post",
            {"decay": [2], "write_strength": [2], "router_logits": [1]},
            slow=True,
        ),
        path(HYBRID, "expert_out", {"expert_out": [1], "shared_out": [2]}, slow=True),
        path(HYBRID, "shared_out", EVERY_INPUT, through_mlps=True, slow=True),
        path(HYBRID, "z", {"q": [2]}, -1, slow=True),
        path(HYBRID, "z", {"decay": [2], "router_logits": [1]}, -1, slow=True),
        path("qwen3_moe", "mlp_post", {"mlp_post": [1], "router_logits": [2]}, slow=True),
        path("qwen3_moe", "mlp_post", {"expert_out": [2]}, through_mlps=True, slow=True),
        path("qwen3_moe", "expert_out", {"v": [1], "expert_out": [2]}, slow=True),
    ],
)
def test_paths_match_two_plain_passes(family, site, receivers, position, through_mlps):
    model = tiny.load(family)
    axis = {"z": "head", "expert_out": "expert", "mlp_post": "expert"}.get(site)
    axis = None if (family, site) == ("qwen3_moe", "mlp_post") else axis  # layer 1 has no experts
    to = union(ji.at(name, layer=layers, position=position) for name, layers in receivers.items())
    options = {"over": ("layer", axis) if axis else "layer", "through_mlps": through_mlps}
    found = path_patch(
        model, TOKENS, ji.patch(ji.at(site), OTHERS), to=to, metric=METRIC, **options
    )
    plain, expected = Plain(model), np.full(found.shape, np.nan)
    for cell in np.ndindex(found.shape):
        layer, index = int(found.layer[cell[0]]), cell[1] if axis else ALL
        if not axis or index < plain.remembered(tuple(TOKENS[0]))[site, layer].shape[1]:
            sender = site, layer, index
            expected[cell] = two_passes(
                plain, cell[-1], sender, receivers, position or ALL, through_mlps
            )
    np.testing.assert_allclose(found, expected, atol=5e-5)
    assert np.nanmax(np.abs(expected - found.baseline.values)) > 5e-3


@pytest.mark.parametrize(
    ("family", "sender", "to", "message"),
    [
        (HYBRID, "decay", "logits", "head_out, mlp_post, expert_out, shared_out, attn_out"),
        ("qwen3_moe", "router_weights", "logits", "mlp_post, expert_out, attn_out"),
        (HYBRID, "z", "router_weights", "decay, write_strength, router_logits, expert_out"),
        ("llama", "z", "mlp_pre", "one of q, k, v, mlp_post, final_norm"),
        ("qwen3_moe", "z", "mlp_post", r"Layer 0 has 2 of 6 .* router_logits, expert_out\."),
        (HYBRID, "mlp_post", "expert_out", "Start the path at 'expert_out'"),
    ],
)
def test_a_refusal_lists_the_sites_of_the_model(family, sender, to, message):
    with pytest.raises(ji.InputError, match=message):
        edit = ji.zero(ji.at(sender))
        path_patch(tiny.load(family), TOKENS, edit, to=to, over="layer", metric=METRIC)


HEADS = Circuit(heads=[(0, 5), (0, 1), (1, 3), (2, 4)]), "z", {0: [1, 5], 1: [3], 2: [4]}
NEURONS = Circuit(neurons={1: [3, 40]}), "mlp_post", {1: [3, 40]}


@pytest.mark.parametrize(
    ("family", "circuit", "site", "kept"),
    [(HYBRID, *HEADS), pytest.param("qwen3_moe", *NEURONS, marks=pytest.mark.slow)],
)
def test_heads_and_dense_neurons_are_mean_ablated(family, circuit, site, kept):
    model = tiny.load(family)
    prompts, reference = np.random.default_rng(0).integers(0, 101, (2, 3, 6)).tolist()
    plain = Plain(model)
    found = faithfulness(model, prompts, circuit, metric=METRIC, reference=reference)
    for term, units in (("circuit", kept), ("nothing", {layer: [] for layer in kept})):

        def ablate(at, layer, value, units=units):
            if at != site or layer not in units:
                return value
            mean = np.mean([plain.remembered(tuple(each))[at, layer] for each in reference], 0)
            mean[:, units[layer]] = value[:, units[layer]]
            return mean

        expected = [logit_diff(row, plain.logits(x, ablate)) for row, x in enumerate(prompts)]
        np.testing.assert_allclose(found[term], expected, atol=5e-5)


@pytest.mark.parametrize(
    ("family", "circuit", "message"),
    [
        (HYBRID, Circuit(heads=[], mlps=[]), "MLP of layer 0, which has 2 of 6 experts"),
        ("qwen3_moe", Circuit(mlps=[1]), "MLP of layer 0.*EdgeCircuit"),
        ("qwen3_moe", Circuit(neurons={1: [0], (2, -1): [3]}), "neurons of layer 2.*'expert_out'"),
    ],
)
def test_a_circuit_cannot_range_over_experts(family, circuit, message):
    with pytest.raises(ji.InputError, match=message):
        circuits = {"heads": Circuit(heads=[]), "other": circuit}
        faithfulness(tiny.load(family), TOKENS, circuits, metric=METRIC, ablation="zero")
