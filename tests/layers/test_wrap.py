"""`ji.wrap`, against editing the same modules by hand, one prompt at a time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from flax import nnx
from plain import log_softmax

import jaxinterp as ji

VOCAB, WIDTH, HEADS = 20, 8, 2
PROMPTS, SOURCES = [[5, 9, 2, 7], [3, 8], [6, 6, 2, 9]], [[5, 1, 8, 7], [2, 8], [7, 7, 7, 7]]
ANSWERS = [[11, 12], [13], [14, 15]]
METRIC = ji.metrics.log_prob(ANSWERS)


def through(site, value):
    return site(value)


class Recurrent(nnx.Module):
    """Padding on either side would change its state. `at` stands in for the sites, by hand."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.cells = nnx.List([nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs) for _ in range(2)])
        self.hidden = nnx.List([ji.Site("hidden", layer=n, neuron=WIDTH) for n in range(2)])
        self.dropout, self.out = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, token_ids, at=through):
        x = self.embed(token_ids)
        for cell, site in zip(self.cells, self.hidden, strict=True):

            def step(state, token, cell=cell):
                return 2 * [jnp.tanh(1 + cell(jnp.concatenate([state, token], -1)))]

            _, states = jax.lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))
            x = at(site, self.dropout(states.swapaxes(0, 1)))
        return 3 * self.out(x)


class Attending(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.places = nnx.Embed(VOCAB, WIDTH, rngs=rngs), nnx.Embed(9, WIDTH, rngs=rngs)
        self.start = ji.Site("start", embed=WIDTH)
        self.qkv = nnx.List([nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs) for _ in range(2)])
        sizes = {"head": HEADS, "key_position": None}
        self.pattern = nnx.List([ji.Site("pattern", layer=n, **sizes) for n in range(2)])
        self.z = nnx.List([ji.Site("z", layer=n, head=HEADS, head_dim=4) for n in range(2)])
        self.out = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, token_ids, at=through):
        length = token_ids.shape[1]
        x = at(self.start, self.embed(token_ids) + self.places(jnp.arange(length)))
        for qkv, pattern, z in zip(self.qkv, self.pattern, self.z, strict=True):
            q, k, v = jnp.split(3 * qkv(x).reshape(*token_ids.shape, HEADS, -1), 3, -1)
            scores = jnp.einsum("bqhd,bkhd->bqhk", q, k)
            weights = at(pattern, jax.nn.softmax(scores, where=np.tri(length, dtype=bool)[:, None]))
            x = x + at(z, jnp.einsum("bqhk,bkhd->bqhd", weights, v)).reshape(x.shape)
        return self.out(x)


@pytest.fixture(scope="module")
def modules():
    modules = {"hidden": Recurrent(nnx.Rngs(0)), "z": Attending(nnx.Rngs(0))}
    models = {site: ji.wrap(module, context=9) for site, module in modules.items()}
    modules["hidden"].eval()
    return {site: (modules[site], models[site]) for site in modules}


@nnx.jit(static_argnums=2)
def patched_by_hand(module, ids, site, source, shares):
    """The logits of [base] with `shares` [layer, unit] of the source's values, and the values."""
    values = {}

    def keep(at, value):
        return values.setdefault((at.name, at.layer or 0), value)

    def patch(at, value):
        if at.name != site:
            return value
        share = shares[at.layer].reshape(-1, *[1] * (value.ndim - 3))
        return value + share * (values[site, at.layer] - value)

    module(source, keep)
    return module(ids, patch)[0], values


def score_by_hand(module, site, row, shares):
    ids, source = (np.array([each[row] + ANSWERS[row][:-1]]) for each in (PROMPTS, SOURCES))
    logits, _ = patched_by_hand(module, ids, site, source, shares)
    scored = log_softmax(np.asarray(logits, float))[len(PROMPTS[row]) - 1 :]
    return scored[np.arange(len(scored)), ANSWERS[row]].sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("of", "site", "axis", "size"),
    [
        ("hidden", "hidden", "neuron", WIDTH),
        ("z", "z", "head", HEADS),
        ("z", "pattern", "head", HEADS),
    ],
)
def test_a_sweep_is_that_of_editing_by_hand(modules, of, site, axis, size):
    (module, model), edit = modules[of], ji.patch(ji.at(site), SOURCES)
    result = ji.sweep(model, PROMPTS, edit, over=("layer", axis), metric=METRIC)
    cells = np.eye(2 * size, dtype=np.float32).reshape(-1, 2, size)
    expected = [
        score_by_hand(module, site, row, c) for c, row in itertools.product(cells, range(3))
    ]
    np.testing.assert_allclose(result, np.reshape(expected, result.shape), atol=1e-4)
    assert abs(result - result.baseline).max() > 0.01 and result.attrs["noise"] < 1e-4


def test_attribution_and_gradients_are_the_derivative(modules):
    (module, model), where = modules["hidden"], ji.at("hidden")
    options = {"over": ("layer", "neuron"), "metric": METRIC}
    result = ji.attribute(model, PROMPTS, ji.patch(where, SOURCES), **options)
    steps = 1e-2 * np.eye(2 * WIDTH, dtype=np.float32).reshape(-1, 2, WIDTH)
    slopes = [
        (score_by_hand(module, "hidden", row, s) - score_by_hand(module, "hidden", row, -s)) / 2e-2
        for s, row in itertools.product(steps, range(3))
    ]
    np.testing.assert_allclose(
        result - result.baseline, np.reshape(slopes, result.shape), atol=1e-3
    )
    # The second prompt's answer is one token, so its effects lie within the prompt.
    gradient = model.grad(PROMPTS, where, metric=METRIC, labelled=True)
    base, source = (model.record(each, where, labelled=True) for each in (PROMPTS, SOURCES))
    effects = (gradient * (source - base)).sum("position").isel(prompt=1)
    np.testing.assert_allclose(effects, (result - result.baseline).isel(prompt=1), atol=1e-5)


def test_run_record_and_generate(modules):
    module, model = modules["z"]
    logits = model.run(PROMPTS).unwrap("prompt", "position", "vocab")
    recorded = model.record(PROMPTS, ji.at("pattern") | ji.at("start"), labelled=True)
    replies = model.generate(PROMPTS, max_tokens=2)
    for row, prompt in enumerate(PROMPTS):
        ids, count = np.array([prompt + replies[row][:1]]), len(prompt)
        expected, values = patched_by_hand(module, ids, "z", ids, np.zeros((2, HEADS), np.float32))
        np.testing.assert_allclose(logits[row, -count:], expected[:count], atol=1e-5)
        assert expected[count - 1 :].argmax(1).tolist() == replies[row]
        start, pattern = recorded["start"][row, -count:], recorded["pattern"][1, row, -count:]
        np.testing.assert_allclose(start, values["start", 0][0, :count], atol=1e-5)
        by_hand = values["pattern", 1][0, :count, :, :count]
        np.testing.assert_allclose(pattern[..., -count:], by_hand, atol=1e-5)


def test_a_store_resumes_and_the_memory_budget_holds(modules, tmp_path):
    (_, model), edit = modules["hidden"], ji.patch(ji.at("hidden"), SOURCES)
    options = {"over": ("layer", "neuron"), "metric": METRIC}
    expected = ji.sweep(model, PROMPTS, edit, **options)
    with tiny.compiles() as compiled:
        ji.sweep(model, PROMPTS[::-1], ji.patch(ji.at("hidden"), SOURCES[::-1]), **options)
    assert "jit(_run_alike)" not in compiled
    ji.sweep(model, PROMPTS, edit, **options, store=tmp_path, shard=(0, 2))
    again = ji.wrap(Recurrent(nnx.Rngs(0)), context=9)
    stored = ji.sweep(again, PROMPTS, edit, **options, store=tmp_path, shard=(1, 2))
    np.testing.assert_allclose(stored, expected, atol=1e-5)
    with pytest.raises(ji.InputError, match="weights"):
        ji.sweep(
            ji.wrap(Recurrent(nnx.Rngs(1)), context=9), PROMPTS, edit, **options, store=tmp_path
        )
    with pytest.raises(ji.InputError, match="over the memory budget"):
        ji.sweep(model, PROMPTS, edit, **options, memory=1000)


def test_a_function_may_not_mix_prompts_that_run_apart(modules):
    (_, model), where = modules["hidden"], ji.at("hidden", layer=0)
    halved, scaled = (
        ji.measure(model, PROMPTS, edit, metric=METRIC)
        for edit in (ji.apply(where, lambda x: x / 2), ji.scale(where, 0.5))
    )
    np.testing.assert_allclose(halved, scaled, atol=1e-6)
    with pytest.raises(ji.InputError, match="mixes the prompts"):
        model.run(PROMPTS, ji.apply(where, lambda x: x - x.untag("prompt").mean()))


class Faulty(nnx.Module):
    def __init__(self, use, *sites):
        self.use, self.sites = use, nnx.List(sites or [ji.Site("hidden", layer=0, neuron=4)])

    def __call__(self, token_ids):
        return self.use(self.sites[0], jax.nn.one_hot(token_ids, 4))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Faulty(lambda site, x: x), "'hidden' of layer 0 is never reached"),
        (Faulty(lambda site, x: site(site(x))), "reached twice"),
        (
            Faulty(lambda site, x: site(x[..., :3])),
            r"\(2, 3, 3\) for token ids .* declares \[prompt, position, neuron\]",
        ),
        (Faulty(lambda site, x: jax.checkpoint(site)(x)), "inside a JAX transform"),
        (Faulty(lambda site, x: site(x)[:, -1]), r"logits \[prompt, position, vocab\]"),
        (
            Faulty(through, ji.Site("h", neuron=4), ji.Site("h", neuron=4)),
            "Several sites are named",
        ),
        (through, "flax.nnx.Module"),
    ],
)
def test_a_faulty_module_is_refused(module, message):
    with pytest.raises(ji.InputError, match=message):
        ji.wrap(module)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        (
            "path_patch",
            lambda m: ji.circuits.path_patch(m, PROMPTS, None, to="z", over=(), metric=METRIC),
        ),
        ("edge", lambda m: ji.circuits.attribute_edges(m, PROMPTS, source=SOURCES, metric=METRIC)),
        ("direct_attribution", lambda m: ji.lens.direct_attribution(m, PROMPTS, 1)),
        ("lens.neurons", lambda m: ji.lens.neurons(m, 0)),
        ("model.weight", lambda m: m.weight("W_E")),
        ("model.save", lambda m: m.save("nowhere")),
        ("model.randomized", lambda m: m.randomized()),
        ("run_with_cache", lambda m: m.run_with_cache(PROMPTS)),
    ],
)
def test_a_tool_that_needs_the_wiring_is_refused_by_name(modules, name, call):
    with pytest.raises(ji.InputError, match=f"{name}.* needs to know how a model is wired"):
        call(modules["z"][1])


class Pooling(nnx.Module):
    gain = 1.0

    def __init__(self, axes):
        self.axes, self.site = axes, ji.Site("hidden", channel=WIDTH)
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=nnx.Rngs(0))

    def __call__(self, token_ids):
        x = self.embed(token_ids)
        return self.embed.attend(self.site(x + x.mean(self.axes, keepdims=True)) * self.gain)


def test_changed_code_is_never_run_stale(monkeypatch):
    module = Pooling((2,))
    model = ji.wrap(module)
    for gain in (1.0, 5.0):
        monkeypatch.setattr(Pooling, "gain", gain)
        for each in (model, ji.wrap(module)):
            logits = each.run([[3, 4]]).unwrap("prompt", "position", "vocab")
            np.testing.assert_allclose(logits, module(jnp.array([[3, 4]])), atol=1e-5)


def test_a_module_is_never_shown_its_answer_or_other_prompts():
    with pytest.raises(ji.InputError, match="others in its batch"):
        ji.wrap(Pooling((0, 1)))
    model = ji.wrap(Pooling((1,)))
    assert np.isfinite(ji.measure(model, PROMPTS[:1], metric=ji.metrics.log_prob(3))).all()
    for call in (
        lambda: ji.measure(model, PROMPTS, metric=METRIC),
        lambda: ji.measure(model, PROMPTS, metric=ji.metrics.loss()),
        lambda: model.generate(PROMPTS, record="hidden"),
    ):
        with pytest.raises(ji.InputError, match="read later ones"):
            call()
