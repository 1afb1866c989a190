"""Attribution graphs, against a frozen model in NumPy and against the plain real one."""

import functools
import json

import jobs
import numpy as np
import pandas as pd
import pytest
import tiny
from plain import Plain
from plain_frozen import PlainFrozen

import jaxinterp as ji
from jaxinterp.graphs import edges

IDS = [5, 17, 93, 42]
UNITS = ["neuron", "feature"]
slow = pytest.mark.slow


def often_slow(names, *quick):
    return [pytest.param(name, marks=() if name in quick else slow) for name in names]


@functools.cache
def drawn(name, max_nodes=24):
    return ji.circuits.graph(tiny.load(name), [IDS], max_nodes=max_nodes)


def assert_is_the_frozen_models(graph, model):
    nodes = graph.nodes
    np.testing.assert_allclose(graph.weights.sum(1) + nodes.bias, nodes.value, atol=1e-4)
    weights, biases, values, _ = PlainFrozen(model, IDS).graph(nodes)
    is_target = nodes.kind.isin([*UNITS, "logit"])
    np.testing.assert_allclose(graph.weights, weights, atol=1e-4)
    np.testing.assert_allclose(nodes.bias[is_target], biases[is_target], atol=1e-4)
    np.testing.assert_allclose(nodes.value[is_target], values[is_target], atol=1e-4)


def exact_effects(graph, model):
    """Zero each node in the plain model."""
    plain, frozen, token = Plain(model), PlainFrozen(model, IDS), graph.nodes["index"].iloc[-1]
    vectors = frozen.graph(graph.nodes)[3]

    def logit(hook):
        logits = plain.logits(IDS, hook)[-1]
        return logits[token] - logits.mean()

    def without(number, node):
        def hook(site, layer, value):
            if node["kind"] == "neuron" and (site, layer) == ("mlp_post", node["layer"]):
                value = value.copy()
                expert = [node["expert"]] if value.ndim == 3 else []
                value[node["position"], *expert, node["index"]] = 0
            elif node["kind"] != "neuron" and (
                site == "mlp_out" or (site, layer) == ("resid_pre", 0)
            ):
                value = value - vectors[number].get(layer if site == "mlp_out" else -1, 0)
            return value

        return logit(hook) - logit(lambda site, layer, value: value)

    sources = graph.nodes[graph.nodes.kind != "logit"].to_dict("records")
    return [without(*each) for each in enumerate(sources)]


@pytest.mark.parametrize("name", often_slow(tiny.FAMILIES, "gpt2"))
def test_every_family_gives_the_frozen_models_edges_and_biases(name):
    graph = drawn(name)
    assert (graph.nodes.kind == "neuron").sum() == 24
    assert_is_the_frozen_models(graph, tiny.load(name))


def with_transcoders(name, layers, site, writes, **options):
    model = tiny.load(name)
    for layer in layers:
        model = model.attach(tiny.dictionary(model, site, layer, writes=writes, **options))
    return model


def with_cross_layer(name):
    model, rng = tiny.load(name), np.random.default_rng(0)
    return model.attach(
        [
            ji.features.Dictionary(
                rng.normal(size=(32, 40)) / 6,
                rng.normal(size=(40, 3 - layer, 32)) / 6,
                encoder_bias=rng.normal(-0.3, 0.3, 40),
                decoder_bias=rng.normal(0, 0.1, 32),
                site="resid_mid",
                writes="mlp_out",
                layer=layer,
            )
            for layer in range(3)
        ]
    )


SKIP = np.random.default_rng(1).normal(size=(32, 32)) / 10
TRANSCODED = {
    "gpt2": lambda: with_transcoders(
        "gpt2",
        [0, 1, 2],
        "mlp_in",
        "mlp_out",
        skip=SKIP,
        normalize="layer_norm",
        subtract_bias=True,
    ),
    "gemma2": lambda: with_transcoders("gemma2", [0, 2], "mlp_in", "mlp_unnormed", k=4, skip=SKIP),
    "cross-layer": lambda: with_cross_layer("llama"),
}


@slow
@pytest.mark.parametrize("name", TRANSCODED)
def test_transcoders_give_the_frozen_models_edges_and_biases(name):
    model = TRANSCODED[name]()
    graph = ji.circuits.graph(model, [IDS], max_nodes=24)
    assert (graph.nodes.kind == "feature").any()
    assert_is_the_frozen_models(graph, model)


@pytest.mark.parametrize("name", often_slow(["plain", *TRANSCODED], "plain"))
def test_few_targets_get_the_same_edges_from_backward_passes(name, monkeypatch):
    model = TRANSCODED[name]() if name in TRANSCODED else tiny.load("gpt2")
    sent, streams = set(), edges._streams

    def watched(model, sources, numbers, *rest):
        sent.update(numbers)
        return streams(model, sources, numbers, *rest)

    monkeypatch.setattr(edges, "_streams", watched)
    assert_is_the_frozen_models(ji.circuits.graph(model, [IDS], answers=7, max_nodes=3), model)
    assert len(sent) == 1  # only the biases go forward


@pytest.mark.parametrize("name", often_slow(["gpt2", "olmoe", "cross-layer"]))
def test_the_check_zeroes_each_node_in_the_real_model(name):
    model = TRANSCODED[name]() if name == "cross-layer" else tiny.load(name)
    graph = ji.circuits.graph(model, [IDS], answers=[7, 9], max_nodes=24)
    checked = graph.check(model, answer=9)
    np.testing.assert_allclose(checked.exact[:-2], exact_effects(graph, model), atol=1e-4)
    assert checked[["predicted", "exact"]][-2:].isna().all(axis=None)

    # Along the graph's paths, each node is a linear function of its sources' values.
    slopes = graph.weights / graph.nodes.value.to_numpy()
    total = np.linalg.inv(np.eye(len(slopes)) - slopes)[-1]
    np.testing.assert_allclose(checked.predicted[:-2], -(total * graph.nodes.value)[:-2], atol=1e-5)


def influence_and_shares(graph):
    sizes = np.abs(graph.weights.astype(float))
    shares = sizes / np.maximum(sizes.sum(1, keepdims=True), 1e-300)
    start = np.zeros(len(shares))
    start[-len(graph.answers) :] = graph.probabilities
    return start @ shares @ np.linalg.inv(np.eye(len(shares)) - shares), shares, start


def test_influence_scores_and_default_answers_follow_their_definitions():
    graph = drawn("gpt2")
    kinds, (influence, shares, start) = graph.nodes.kind, influence_and_shares(graph)
    np.testing.assert_allclose(graph.nodes.influence, influence, atol=1e-7)
    tokens, errors = influence[kinds == "token"].sum(), influence[kinds == "error"].sum()
    complete = np.average(1 - shares[:, kinds == "error"].sum(1), weights=influence + start)
    expected = {"replacement": tokens / (tokens + errors), "completeness": complete}
    assert graph.scores == pytest.approx(expected)

    probabilities = np.exp(Plain(tiny.load("gpt2")).logits(IDS)[-1])
    order = np.argsort(-probabilities)
    before = np.cumsum([0, *probabilities[order[:9]]]) / probabilities.sum()
    assert list(graph.nodes["index"][kinds == "logit"]) == list(order[:10][before < 0.95])


def test_a_small_graph_has_the_most_influential_neurons_of_the_whole_one():
    whole, keys = drawn("gpt2", 10**6), ["layer", "position", "index"]
    assert whole.scores == pytest.approx({"replacement": 1, "completeness": 1}, abs=1e-4)
    neurons = whole.nodes[whole.nodes.kind == "neuron"]
    assert len(neurons) == 3 * 48 * len(IDS)
    chosen = drawn("gpt2").nodes.query("kind == 'neuron'")[keys].merge(neurons)
    assert chosen.influence.sum() > 0.95 * neurons.influence.nlargest(24).sum()


def test_a_planted_chain_of_neurons_is_recovered():
    """Token 17 wakes one neuron in each layer in turn, and the last of them promotes token 9."""
    model, basis = tiny.load("gpt2"), np.eye(32) - np.roll(np.eye(32), 16, 1)

    def edited(model, name, layer, axes, change):
        weight = np.array(model.weight(name, layer).unwrap(*axes))
        return model.with_weight(name, ji.named(change(weight), *axes), layer)

    def with_row(row, vector, rest):
        return lambda weight: np.where(
            np.arange(len(weight))[:, None] == row, vector, rest * weight
        )

    model = edited(model, "W_U", None, ("vocab", "embed"), with_row(9, basis[3], 0.1))
    model = edited(model, "W_E", None, ("vocab", "embed"), with_row(17, 20 * basis[0], 1))
    for layer in range(3):
        axes = "neuron", "embed"
        model = edited(model, "W_in", layer, axes, with_row(layer + 1, basis[layer], 1))
        model = edited(model, "W_out", layer, axes, with_row(layer + 1, 4 * basis[layer + 1], 0.1))
    graph = ji.circuits.graph(model, [[5, 93, 42, 17]], answers=9, max_nodes=3)

    path = [len(graph.nodes) - 1]
    while graph.weights[path[-1]].any():
        path.append(graph.weights[path[-1]].argmax())
    found = graph.nodes.loc[path, ["kind", "layer", "index"]].values.tolist()
    chain = [["neuron", layer, layer + 1] for layer in (2, 1, 0)]
    assert found == [["logit", 3, 9], *chain, ["token", -1, 17]]


def test_pruning_keeps_the_fewest_nodes_and_edges_and_never_raises_a_score():
    graph = drawn("gpt2")
    small, total = graph.prune(0.8, 1), graph.nodes.influence.sum()
    removable = small.nodes.influence[~small.nodes.kind.isin(["token", "logit"])]
    assert (
        small.nodes.influence.sum() >= 0.8 * total > small.nodes.influence.sum() - removable.min()
    )
    assert (small.nodes.kind == "token").sum() == len(IDS)

    influence, shares, start = influence_and_shares(graph)
    flows, sparse = (influence + start)[:, None] * shares, graph.prune(1, 0.9)
    assert sparse.nodes.influence.sum() == pytest.approx(total)
    is_kept = graph.nodes.influence.gt(0) | graph.nodes.kind.isin(["token", "logit"])
    kept = flows[np.ix_(is_kept, is_kept)][sparse.weights != 0]
    assert kept.sum() >= 0.9 * flows.sum() > kept.sum() - kept.min()
    for pruned in (small, sparse):
        assert all(pruned.scores[name] < graph.scores[name] for name in graph.scores)


def test_a_saved_graph_has_neuronpedias_keys_and_loads_whole(tmp_path):
    small, path = drawn("gpt2").prune(), tmp_path / "My graph.json"
    small.save(path)
    small.save(path)
    content = json.loads(path.read_text())
    assert content["metadata"].keys() >= {"slug", "scan", "prompt_tokens", "prompt"}
    keys = {"node_id", "feature", "layer", "ctx_idx", "feature_type", "jsNodeId", "clerp"}
    assert all(node.keys() >= keys for node in content["nodes"])
    ids = {node["node_id"] for node in content["nodes"]}
    assert len(ids) == len(small.nodes) and content["qParams"] == {}
    assert all({link["source"], link["target"]} <= ids for link in content["links"])

    loaded = ji.circuits.Graph.load(path)
    pd.testing.assert_frame_equal(loaded.nodes, small.nodes)
    np.testing.assert_array_equal(loaded.weights, small.weights)
    assert (loaded.scores, loaded.answers) == (small.scores, small.answers)

    path.write_text(json.dumps(content | {"nodes": 3}))
    with pytest.raises(ji.InputError, match="damaged"):
        ji.circuits.Graph.load(path)
    path.write_text("notes")
    with pytest.raises(ji.InputError, match="did not write"):
        small.save(path)
    model = tiny.load("gpt2")
    for name, layer in (("W_U", None), ("W_out", 0)):
        with pytest.raises(ji.InputError, match="not those in the graph"):
            loaded.check(model.with_weight(name, model.weight(name, layer) * 1.05, layer))


@slow
def test_sixteen_bit_weights_and_a_small_budget_give_the_same_graph():
    model = ji.load(tiny.folder("llama"), dtype="bfloat16")
    graph = ji.circuits.graph(model, [IDS], max_nodes=24, memory="60kB")
    assert_is_the_frozen_models(graph, model)
    with pytest.raises(ji.InputError, match="memory budget"):
        ji.circuits.graph(model, [IDS], memory="10kB")


@slow
def test_a_mesh_gives_the_same_graph(tmp_path):
    assert jobs.wait(
        jobs.start(jobs.draw_graph_on_a_mesh, IDS, tmp_path / "graph.json", devices=4)
    ) == [0]
    graph = ji.circuits.Graph.load(tmp_path / "graph.json")
    pd.testing.assert_frame_equal(graph.nodes, drawn("gpt2").nodes, atol=1e-5)
    np.testing.assert_allclose(graph.weights, drawn("gpt2").weights, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": ["1+2=", "3+4="]}, "one prompt, not 2"),
        ({"max_nodes": 0}, "max_nodes=0"),
        ({"answers": "46+1"}, "one token"),
        ({"answers": ["46", "46"]}, "each once"),
        ({"answers": []}, "at least one"),
        ({"answers": 10**6}, "1000000"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ji.InputError, match=message):
        ji.circuits.graph(ji.load("embedded"), **{"prompt": "12+34=", **arguments})


def test_a_transcoder_that_is_not_the_mlps_is_refused_by_name():
    model = with_transcoders("gpt2", [0], "attn_in", "attn_out")
    with pytest.raises(ji.InputError, match="from 'attn_in' to 'attn_out'"):
        ji.circuits.graph(model, [IDS])
