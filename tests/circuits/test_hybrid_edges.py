"""Edge circuits where layers differ in their heads and have experts, against the NumPy model."""

import numpy as np
import pytest
import tiny
from circuits.test_edges import LATE, check_scores, resampled
from plain import Plain
from plain_edges import METRIC, TOKENS, circuit_logits, every_edge, logit_diff

import jaxinterp as ji
from jaxinterp.circuits import EdgeCircuit, attribute_edges, faithfulness_areas

HYBRID = "qwen3_5_moe_text"


@pytest.fixture(scope="module")
def scores():
    """The sources share a prefix with the prompts, so the delta layers read a past."""
    return attribute_edges(tiny.load(HYBRID), TOKENS, source=LATE, metric=METRIC)


def test_scores_are_finite_differences(scores):
    assert scores.shape == (1 + 7 + 5 + 7, 11 + 9 + 11 + 1)
    check_scores(tiny.load(HYBRID), scores, LATE, logit_diff, [1])


def test_circuits_give_the_plain_result_and_pruning_changes_nothing(scores):
    model = tiny.load(HYBRID)
    some, pruned = (EdgeCircuit.top(scores, 60, prune=prune) for prune in (False, True))
    circuits = {"all": EdgeCircuit(every_edge(model.spec)), "some": some, "pruned": pruned}
    plain, found = Plain(model), resampled(model, circuits, LATE)
    assert 0 < len(pruned) < len(some)
    for row, (tokens, source) in enumerate(zip(TOKENS, LATE, strict=True)):
        base, other = (logit_diff(row, plain.logits(each)) for each in (tokens, source))
        between = logit_diff(row, circuit_logits(plain, tokens, source, set(some.edges)))
        np.testing.assert_allclose(found["circuit"][:, row], [base, between, between], atol=5e-5)
        np.testing.assert_allclose(found["nothing"][:, row], other, atol=5e-5)
        assert min(abs(between - base), abs(between - other)) > 1e-3
    areas = faithfulness_areas(model, TOKENS, scores, source=LATE, metric=METRIC)
    half = EdgeCircuit.top(scores, int(scores.count()) // 2, prune=False)
    expected = resampled(model, half, LATE)["circuit"]
    np.testing.assert_allclose(
        areas["circuit"].sel(ranking="absolute", share=0.5), expected, atol=5e-5
    )


@pytest.mark.parametrize(
    ("receiver", "heads"),
    [("q0.1", [3, 4, 5]), ("k2.0", [0, 1, 2]), ("v0.4", [4]), ("q1.1", [1]), ("v1.1", [2, 3])],
)
def test_a_receiver_feeds_the_heads_that_share_it(scores, receiver, heads):
    layer = receiver[1]
    senders = [name for name in scores.sender.values.tolist() if name.startswith(f"head{layer}")]
    chosen = scores * 0
    chosen.loc["embed", receiver] = chosen.loc[senders, "logits"] = 1
    circuit = EdgeCircuit.top(chosen[:, ::-1], 1 + len(senders))
    nodes = {"embed", *(f"head{layer}.{head}" for head in heads)}
    assert {sender for sender, _ in circuit.edges} == nodes
    (ax,) = ji.plot.circuit(tiny.load(HYBRID), EdgeCircuit([("embed", receiver)])).axes
    assert {text.get_text() for text in ax.texts} == nodes


@pytest.mark.parametrize(
    ("edge", "message"),
    [
        (("embed", "q0.2"), "layer 0 .* 6 heads, with 2 queries, 2 keys and 6 values"),
        (("head1.4", "logits"), "layer 1 .* 4 heads, with 2 key/value heads"),
        (("mlp3", "logits"), "has 3 layers"),
    ],
)
def test_a_node_that_its_layer_lacks_is_refused(edge, message):
    with pytest.raises(ji.InputError, match=message):
        resampled(tiny.load(HYBRID), EdgeCircuit([edge]))
