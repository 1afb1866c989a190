"""`ji.score` and `Model.grad`, against central differences of the plain float64 pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import plain_metrics
import pytest
import tiny
from plain import Plain

import jaxinterp as ji
from jaxinterp.engine import costs, forward

BASE = [[5, 6, 7, 8, 9], [10, 11, 12], [13, 14, 15, 16]]
SOURCE = [[20, 21, 22, 23, 24], [25, 26, 27], [28, 29, 30, 31]]
ANSWERS, OTHERS = [[40, 41], [42], [43, 44]], [[45, 46], [47, 48], [49]]
METRICS = {
    "logit_diff": ji.metrics.logit_diff(ANSWERS, OTHERS),
    "indirect_effect": ji.metrics.indirect_effect(ANSWERS, OTHERS),
    "log_prob": ji.metrics.log_prob(ANSWERS),
    "normalized_logit": ji.metrics.normalized_logit(ANSWERS),
    "kl": ji.metrics.kl(),
    "loss": ji.metrics.loss(),
    "next_token": ji.metrics.next_token(lambda logits: logits.untag("vocab").max()),
}
RANDOM = np.random.default_rng(0)
VECTOR, TOWARD = RANDOM.normal(size=(2, 32)).astype(np.float32)
STREAM, LAST = ji.at("resid_pre", layer=1), ji.at("resid_pre", layer=1, position=-1)


@functools.cache
def plain_of(model_name):
    return Plain(tiny.load(model_name))


def plain_metric(plain, name, row, hook):
    def run(following, *hooks):
        return plain.logits([*BASE[row], *following], *hooks)

    edited = functools.partial(lambda following: run(following, hook))
    return plain_metrics.score(name, BASE[row], ANSWERS[row], OTHERS[row], edited, run)


def slope(function, step=1e-5):
    return (function(step) - function(-step)) / (2 * step)


def adding(vector):
    return lambda site, layer, x: x + vector if (site, layer) == ("resid_pre", 1) else x


@pytest.mark.slow
@pytest.mark.parametrize("name", METRICS)
def test_every_metric_is_a_loss_under_a_cap_with_unequal_lengths(name):
    model, plain, metric = tiny.load("gemma2"), plain_of("gemma2"), METRICS[name]

    def scored(vector):
        return ji.score(model, BASE, ji.add(STREAM, vector), metric=metric)

    values, pull = jax.vjp(scored, VECTOR)
    exact = [plain_metric(plain, name, row, adding(VECTOR)) for row in range(3)]
    assert isinstance(values, jax.Array) and values.dtype == jnp.float32
    np.testing.assert_allclose(values, exact, rtol=1e-4, atol=1e-5)
    for row, one in enumerate(np.eye(3, dtype=np.float32)):
        moved = functools.partial(plain_metric, plain, name, row)
        expected = slope(lambda t, moved=moved: moved(adding(VECTOR + t * TOWARD.astype(float))))
        assert abs(expected) > 1e-4
        assert float(pull(one)[0] @ TOWARD) == pytest.approx(expected, rel=2e-3)


def test_weights_subspaces_and_scales_are_traced_under_jit_in_mixed():
    model = ji.load(tiny.folder("llama"), dtype="mixed")
    model = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), model)
    plain = Plain(model)

    def total(values, model):
        edits = (
            ji.patch(LAST, SOURCE, subspace=values["direction"], weight=values["weight"]),
            ji.scale(ji.at("mlp_out", layer=1), values["factor"]),
        )
        return ji.score(model, BASE, edits, metric=METRICS["log_prob"]).sum()

    def plain_total(values):
        unit, result = values["direction"] / np.linalg.norm(values["direction"]), 0
        for row, source in enumerate(SOURCE):

            def hook(site, layer, x, source=source, row=row):
                if (site, layer) == ("resid_pre", 1):
                    last = len(BASE[row]) - 1
                    x, change = x.copy(), plain.remembered(tuple(source))[site, 1][-1] - x[last]
                    x[last] += values["weight"] * (change @ unit) * unit
                return x * values["factor"] if (site, layer) == ("mlp_out", 1) else x

            result += plain_metric(plain, "log_prob", row, hook)
        return result

    values = {"direction": VECTOR, "weight": np.float32(0.75), "factor": np.float32(1.5)}
    traced = jax.jit(jax.grad(total)).trace(values, model)
    assert max(np.size(constant) for constant in traced.jaxpr.consts) < 32 * 32  # no weight
    found = traced.lower().compile()(values, model)
    for name, toward in (("direction", TOWARD.astype(float)), ("weight", 1.0), ("factor", 1.0)):

        def moved(t, name=name, toward=toward):
            return plain_total(values | {name: values[name].astype(float) + t * toward})

        assert float(np.sum(found[name] * toward)) == pytest.approx(slope(moved), rel=2e-3)


def test_new_minibatches_and_values_compile_nothing(monkeypatch):
    monkeypatch.setattr(forward, "WORTH_SHARING_FLOPS", 0)  # as in a large model
    model = tiny.load("gemma2")

    def step(seed, lengths, shared):
        random = np.random.default_rng(seed)
        base, source = (
            [[3] * shared + random.integers(4, 99, n).tolist() for n in lengths] for _ in range(2)
        )

        def loss(weight):
            edit = ji.patch(STREAM, source, weight=weight)
            return ji.score(model, base, edit, metric=ji.metrics.loss()).sum()

        gradient = model.grad(base, LAST, metric=ji.metrics.log_prob(seed))
        return float(jax.grad(loss)(np.float32(random.random()))), gradient

    first, _ = step(0, (5, 3, 4), 0)
    with tiny.compiles() as seen:
        later = [step(1, (2, 2, 2), 4)[0], step(2, (9, 2, 12), 2)[0], step(3, (2, 3, 1), 1)[0]]
    assert seen == [] and len({first, *later}) == 4


def test_a_jitted_step_takes_its_minibatch_as_token_ids():
    model, traces = tiny.load("gemma2"), []

    @jax.jit
    def scored(model, base, source, answers):
        traces.append(1)
        edit = ji.patch(LAST, source, weight=0.5)
        return ji.score(model, base, edit, metric=ji.metrics.logit_diff(answers, 7))

    for _ in range(2):
        (base, source), answers = RANDOM.integers(4, 99, (2, 3, 5)), RANDOM.integers(8, 99, 3)
        metric = ji.metrics.logit_diff(answers, 7)
        expected = ji.measure(model, base, ji.patch(LAST, source, weight=0.5), metric=metric)
        np.testing.assert_allclose(scored(model, base, source, answers), expected, atol=1e-5)
    base[0, 1], source[1, 0], answers[2] = 101, -1, 500
    assert np.isnan(scored(model, base, source, answers)).all() and len(traces) == 1
    with pytest.raises(ji.InputError, match="one token id for each"):
        jax.jit(lambda ids: ji.score(model, ids, metric=METRICS["log_prob"]))(base)
    with pytest.raises(ji.InputError, match="4 traced tokens"):
        jax.jit(lambda ids: ji.score(model, base % 9, ji.patch(STREAM, ids), metric=METRICS["kl"]))(
            source[:, :4]
        )


@pytest.mark.parametrize("name", ["indirect_effect", "kl", "loss", "next_token"])
def test_the_gradient_at_sites_is_that_of_the_plain_pass(name):
    model, plain = tiny.load("gemma2"), plain_of("gemma2")
    points = [("embed", None), ("resid_pre", 1), ("scores", 1), ("v", 1), ("mlp_post", 1)]
    where = functools.reduce(lambda a, b: a | b, (ji.at(s, layer=n) for s, n in points))
    found = model.grad(BASE, where, ji.add(STREAM, VECTOR), metric=METRICS[name])
    recorded = model.record(BASE, where) if name == "kl" else found
    for site, layer in points:
        assert found[site].named_shape == recorded[site].named_shape
        gradient = np.asarray(found[site].unwrap(*found[site].named_shape))
        for row, tokens in enumerate(BASE):
            own = gradient[row, -len(tokens) :, ..., -len(tokens) if site == "scores" else 0 :]
            assert np.abs(own).sum() == pytest.approx(np.abs(gradient[row]).sum())  # 0 at padding
            toward = RANDOM.normal(size=own.shape)

            def moved(t, point=(site, layer), toward=toward, row=row):
                def hook(here, stage, x):
                    x = adding(VECTOR)(here, stage, x).copy()
                    if (here, stage) == point:
                        x[tuple(map(slice, toward.shape))] += t * toward
                    return x

                return plain_metric(plain, name, row, hook)

            assert (own * toward).sum() == pytest.approx(slope(moved), rel=2e-3, abs=2e-6)


@pytest.mark.slow
def test_chunks_change_nothing_and_a_gradient_is_labelled_like_a_recording(monkeypatch):
    model, where = tiny.load("gemma2"), ji.at("resid_pre", layer=1, position=[-1, 0])
    prompts = [BASE[1], list(range(4, 24)), BASE[1]]
    metric = ji.metrics.next_token(
        lambda x: x[{"vocab": 3}] * ji.named(np.arange(1.0, 4), "prompt")
    )

    def both():
        gradient = model.grad(prompts, where, metric=metric, labelled=True)
        return gradient, ji.score(model, prompts, metric=ji.metrics.log_prob([0, 1, 2]))

    whole, scores = both()
    monkeypatch.setattr(costs, "budget", lambda *_: 1)
    parts, part_scores = both()
    np.testing.assert_allclose(parts, whole, atol=1e-4)
    np.testing.assert_allclose(part_scores, scores, atol=1e-5)
    np.testing.assert_allclose(whole[2], 3 * whole[0], atol=1e-4)
    assert whole.dims == ("prompt", "position", "embed") and list(whole.position) == [-1, 0]


def test_what_has_no_gradient_is_refused():
    model, accuracy = tiny.load("gemma2"), ji.metrics.accuracy(ANSWERS)

    def scored(vector):
        return ji.score(model, BASE, ji.add(STREAM, vector), metric=accuracy).sum()

    assert scored(VECTOR) == ji.measure(model, BASE, ji.add(STREAM, VECTOR), metric=accuracy).sum()
    with pytest.raises(ji.InputError, match=r"accuracy .* has no gradient"):
        jax.grad(scored)(VECTOR)
    with pytest.raises(ji.InputError, match="has no gradient"):
        model.grad(BASE, LAST, metric=accuracy)
    with pytest.raises(ji.InputError, match="there is no edit"):
        model.grad(BASE, LAST, metric=ji.metrics.kl())
