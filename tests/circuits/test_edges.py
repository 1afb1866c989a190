"""Edge circuits and edge attribution, against a NumPy model in which every edge is explicit."""

import numpy as np
import pytest
import tiny
from plain import Plain, log_softmax
from plain_edges import (
    ANSWERS,
    METRIC,
    OTHERS,
    TOKENS,
    circuit_logits,
    every_edge,
    logit_diff,
    run_edges,
)

import jaxinterp as ji
from jaxinterp.circuits import EdgeCircuit, attribute_edges, faithfulness, path_patch

LATE = [[5, 17, 42, 8, 11, 23], [61, 2, 77, 31], [4, 4, 90, 56, 1]]  # share a prefix with TOKENS
# One of each wiring and each norm of queries and keys; gemma2 has windows, and qwen2 biases.
FAMILIES = ("gpt2", "qwen2", "qwen3", "gpt_neox", "gptj", "olmo2", "gemma2")


def check_scores(model, scores, sources, score, shares, following=((), (), ())):
    """A random sum of all the scores must be the finite difference along that sum of edges."""
    plain, rng, slopes = Plain(model), np.random.default_rng(0), []
    weights = {edge: rng.normal() for edge in every_edge(model.spec)}
    for row, after in enumerate(following):
        tokens = [*TOKENS[row], *after]
        (unedited, base), (_, other) = (
            run_edges(plain, t) for t in (tokens, [*sources[row], *after])
        )
        change = {name: other[name] - base[name] for name in base}
        for share in shares:
            embedding = other["embed"] - share * change["embed"]

            def moved(size, change=change):
                return lambda s, r, value: value + size * weights[s, r] * change[s]

            up, down = (run_edges(plain, tokens, moved(x), embedding)[0] for x in (1e-6, -1e-6))
            slopes.append((score(row, up, unedited) - score(row, down, unedited)) / 2e-6)
    found = scores.to_series().dropna().to_dict()
    assert found.keys() == weights.keys()
    total = sum(weight * found[edge] for edge, weight in weights.items())
    scale = np.linalg.norm(list(found.values()))
    assert scale > 0.01 and total == pytest.approx(np.mean(slopes), abs=1e-4 * scale)


def resampled(model, circuits, sources=OTHERS, metric=METRIC):
    return faithfulness(
        model, TOKENS, circuits, metric=metric, ablation="resample", reference=sources
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_all_edges_give_the_base_none_the_source_and_some_the_plain_result(family):
    model = tiny.load(family)
    plain, edges, rng = Plain(model), every_edge(model.spec), np.random.default_rng(0)
    some = {edge for edge in edges if rng.random() < 0.6}
    found = resampled(model, {"all": EdgeCircuit(edges), "some": EdgeCircuit(some)})
    for row, (tokens, source) in enumerate(zip(TOKENS, OTHERS, strict=True)):
        own = found.isel(prompt=row)
        base, other = (logit_diff(row, plain.logits(t)) for t in (tokens, source))
        between = logit_diff(row, circuit_logits(plain, tokens, source, some))
        np.testing.assert_allclose(own["circuit"], [base, between], atol=5e-5)
        np.testing.assert_allclose(own["nothing"], other, atol=5e-5)
        np.testing.assert_allclose(own["model"], base, atol=5e-5)
        assert min(abs(between - base), abs(between - other)) > 1e-3
    assert float(found.faithfulness.sel(k="all")) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_are_finite_differences(family):
    model, steps = tiny.load(family), 2 if family == "olmo2" else None
    scores = attribute_edges(model, TOKENS, source=OTHERS, metric=METRIC, steps=steps)
    check_scores(model, scores, OTHERS, logit_diff, [0, 0.5] if steps else [1])
    base = [logit_diff(row, Plain(model).logits(tokens)) for row, tokens in enumerate(TOKENS)]
    assert scores.attrs["baseline"] == pytest.approx(np.mean(base), abs=5e-5)


def test_integrated_scores_of_the_embedding_add_up_to_the_whole_change():
    model = tiny.load("qwen2")
    scores = attribute_edges(model, TOKENS, source=OTHERS, metric=METRIC, steps=200)
    found = resampled(model, EdgeCircuit([]))
    change = float((found["nothing"] - found["model"]).mean())
    assert float(scores.sel(sender="embed").sum()) == pytest.approx(change, rel=0.05)


def test_a_shared_prefix_and_answers_of_several_tokens():
    model, answers = tiny.load("qwen2"), [[7, 8], [70, 71], [20, 21]]
    others = [[first, second + 1] for first, second in answers]
    metric, following = ji.metrics.indirect_effect(answers, others), [a[:1] for a in answers]

    def effect(row, logits, unedited):
        change = log_softmax(logits[-2:]) - log_softmax(unedited[-2:])
        own, other = (change[[0, 1], given[row]].sum() for given in (answers, others))
        return (np.expm1(other) + np.expm1(-own)) / 2

    scores = attribute_edges(model, TOKENS, source=LATE, metric=metric, steps=2)
    check_scores(model, scores, LATE, effect, [0, 0.5], following)
    circuit, plain = EdgeCircuit.top(scores, 25, prune=False), Plain(model)
    pruned = EdgeCircuit.top(scores, 25)
    found = resampled(model, {"whole": circuit, "pruned": pruned}, LATE, metric)["circuit"]
    assert 0 < len(pruned) < len(circuit) == 25
    for row, after in enumerate(following):
        tokens = TOKENS[row] + after
        logits = circuit_logits(plain, tokens, LATE[row] + after, set(circuit.edges))
        expected = effect(row, logits, plain.logits(tokens))
        np.testing.assert_allclose(found[:, row], expected, rtol=1e-4, atol=5e-5)


def test_a_users_metric_sees_all_prompts_though_they_run_in_chunks(monkeypatch):
    model, signs = tiny.load("qwen2"), ji.named(np.array([1.0, -2.0, 3.0]), "prompt")
    metric = ji.metrics.next_token(lambda logits: logits[{"vocab": 3}] * signs)
    # Two chunks of two, the second of which repeats a prompt.
    monkeypatch.setattr("jaxinterp.engine.jobs.Job.chunk_size", lambda *_: 2)
    scores = attribute_edges(model, TOKENS, source=OTHERS, metric=metric)
    check_scores(model, scores, OTHERS, lambda row, x, _: x[-1, 3] * (1, -2, 3)[row], [1])
    scores = attribute_edges(model, TOKENS, source=OTHERS, metric=METRIC)
    check_scores(model, scores, OTHERS, logit_diff, [1])


def test_leaving_out_one_edge_is_patching_that_path():
    model = tiny.load("olmo2")
    edges = set(every_edge(model.spec))
    circuits = {head: EdgeCircuit(edges - {(f"head0.{head}", "k2.0")}) for head in range(4)}
    edit, to = ji.patch(ji.at("z", layer=0), source=OTHERS), ji.at("k", layer=2, head=0)
    patched = path_patch(model, TOKENS, edit, to=to, over="head", metric=METRIC)
    np.testing.assert_allclose(resampled(model, circuits)["circuit"], patched, atol=2e-5)
    assert abs(patched - patched.baseline).max() > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps=0"),
        ({"steps": 2.5}, "steps=2.5"),
        ({"source": [[1, 2]]}, "differ in length"),
        ({"source": OTHERS[:2]}, "2 source prompts for 3"),
        ({"metric": ji.metrics.kl()}, "no gradient.*steps="),
        ({"metric": ji.metrics.accuracy(ANSWERS), "steps": 2}, "no gradient"),
        ({"memory": "lots"}, "not a size"),
    ],
)
def test_bad_attribution_is_refused(options, message):
    with pytest.raises(ji.InputError, match=message):
        attribute_edges(
            tiny.load("qwen2"), TOKENS, **{"source": OTHERS, "metric": METRIC} | options
        )


def test_a_circuit_must_fit_the_model_and_be_resampled():
    model = tiny.load("qwen2")
    with pytest.raises(ji.InputError, match=r"'k1\.3'.*2 key/value heads"):
        resampled(model, EdgeCircuit([("embed", "k1.3")]))
    with pytest.raises(ji.InputError, match="in parallel"):
        resampled(tiny.load("gptj"), EdgeCircuit([("head1.0", "mlp1")]))
    with pytest.raises(ji.InputError, match="ablation='resample'"):
        faithfulness(model, TOKENS, EdgeCircuit([]), metric=METRIC, reference=OTHERS)
    with pytest.raises(ji.InputError, match="or an EdgeCircuit"):
        resampled(model, {0: EdgeCircuit([]), 1: ji.circuits.Circuit(heads=[])})
