"""A model with dictionaries, against the plain reference and against the model without them."""

import functools

import jax
import numpy as np
import pytest
import tiny
from jobs import ANSWERS, BASE, OTHERS, SOURCE
from penzai import pz
from plain import Plain, log_softmax

import jaxinterp as ji
from jaxinterp.sweeps.exact import ExactRunner

METRIC = ji.metrics.logit_diff(ANSWERS, OTHERS)
LAST = ji.at("features", layer=1, position=-1)
TRANSCODER = {"site": "mlp_in", "writes": "mlp_out"}

pytestmark = pytest.mark.filterwarnings("error:.*rounding noise")


@functools.cache
def attached(dtype="float32", layers=(1,), **options):
    model = ji.load(tiny.folder("llama"), dtype=dtype)
    for layer in layers:
        model = model.attach(tiny.dictionary(model, layer=layer, **({"k": 4} | options)))
    return model


def plain_metric(model, hook):
    plain = Plain(model)
    logits = [plain.logits(prompt, hook)[-1] for prompt in BASE]
    return np.array([row[a] - row[b] for row, a, b in zip(logits, ANSWERS, OTHERS, strict=True)])


def zeroing(layer, features, position=-1):
    def hook(site, at, value):
        if (site, at) == ("features", layer):
            value = value.copy()
            value[position, features] = 0
        return value

    return hook


def numbers(x):
    return np.asarray(x.unwrap(*x.named_shape))


def test_attaching_changes_no_bit():
    plain, model = tiny.load("llama"), attached()
    expected = numbers(plain.run(BASE))
    np.testing.assert_array_equal(numbers(model.run(BASE)), expected)
    np.testing.assert_array_equal(
        jax.jit(lambda m, x: m(x))(model, ids := np.array(BASE[:1])), jax.jit(plain)(ids)
    )
    assert model.generate(BASE, max_tokens=2) == plain.generate(BASE, max_tokens=2)
    names = [
        {s.name for s in pz.select(m).at_instances_of(ji.Site).get_sequence()}
        for m in (plain, model)
    ]
    assert names[1] - names[0] == {"features"}
    assert "'features': 40 features, top 4, at resid_post of layer 1" in repr(model)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("float32", {"normalize": "layer_norm"}), ("float32", TRANSCODER), ("mixed", {})],
)
def test_a_sweep_is_one_pass_a_cell_and_runs_only_the_features_that_are_on(
    monkeypatch, dtype, options
):
    model, ran, run = attached(dtype, **options), set(), ExactRunner.run

    def counted(kind, base, tile):
        ran.update(tile.cells[tile.cells >= 0].tolist())
        return run(kind, base, tile)

    monkeypatch.setattr(ExactRunner, "run", counted)
    found = ji.sweep(model, BASE, ji.zero(LAST), over="feature", metric=METRIC)
    expected = np.array([plain_metric(model, zeroing(1, feature)) for feature in range(40)])
    effect = np.abs(expected - found.baseline.values).max()
    np.testing.assert_allclose(found, expected, atol=0.01 * effect if dtype == "mixed" else 1e-5)
    is_on = np.array([Plain(model).cache(prompt)["features", 1][-1] > 0 for prompt in BASE]).T
    assert ran == set(np.flatnonzero(is_on.any(1))) and 4 <= len(ran) <= 12
    assert (found.values == found.baseline.values)[~is_on].all()


def test_each_chunk_of_prompts_finds_its_own_idle_cells():
    given = attached(), BASE, ji.zero(LAST)
    whole = ji.sweep(*given, over="feature", metric=METRIC)
    means = ji.sweep(*given, over="feature", metric=METRIC, memory="20kB", per_prompt=False)
    np.testing.assert_allclose(means, whole.mean("prompt"), atol=1e-5)


def test_layers_share_a_name_and_keep_their_indices():
    model = attached(layers=(2, 0))
    found = model.record(BASE, ji.at("features", feature=[7, 3]), labelled=True)
    assert (found.layer.values.tolist(), found.feature.values.tolist()) == ([0, 2], [7, 3])
    expected = Plain(model).cache(BASE[0])["features", 2][:, [7, 3]]
    np.testing.assert_allclose(found.sel(layer=2, prompt=0), expected, atol=1e-5)

    where = ji.at("features", position=-1)
    given = {"over": ("layer", "feature"), "metric": METRIC}
    swept = ji.sweep(model, BASE, ji.patch(where, SOURCE), **given)
    assert swept.layer.values.tolist() == [0, 2]
    again = ji.sweep(model, BASE, ji.patch(where, model.record(SOURCE, where)), **given)
    np.testing.assert_allclose(again, swept, atol=1e-5)

    flags = np.zeros((2, 40), bool)
    flags[1] = True
    masked = ji.zero(where & ji.at("features", mask=ji.named(flags, "layer", "feature")))
    expected = plain_metric(model, zeroing(2, slice(None)))
    np.testing.assert_allclose(ji.measure(model, BASE, masked, metric=METRIC), expected, atol=1e-5)
    with pytest.raises(ji.InputError, match=r"Layer 1 has no 'features'.*\[0, 2\]"):
        model.record(BASE, ji.at("features", layer=1))


def test_features_see_their_sites_edits_and_its_recording_sees_theirs():
    model, stream = attached(), ji.at("resid_post", layer=1, position=-1)
    patched = model.record(BASE, LAST, ji.patch(stream, SOURCE))
    np.testing.assert_allclose(numbers(patched), numbers(model.record(SOURCE, LAST)), atol=1e-5)
    steered = model.record(BASE, stream, ji.add(LAST & ji.at("features", feature=5), 3.0))
    row = tiny.dictionary(model).weights["decoder"][5]
    change = numbers(steered) - numbers(model.record(BASE, stream))
    np.testing.assert_allclose(change, np.tile(3 * row, (3, 1)), atol=1e-5)
    by_feature = model.generate(BASE, ji.add(ji.at("features", feature=5), 30.0), max_tokens=2)
    by_stream = model.generate(BASE, ji.add(ji.at("resid_post", layer=1), 30 * row), max_tokens=2)
    assert by_feature == by_stream != model.generate(BASE, max_tokens=2)


def test_gradients_are_the_slopes_of_the_plain_pass():
    model, step = attached(), 1e-6
    unedited = plain_metric(model, lambda *given: given[-1])

    def slope(feature):
        def hook(site, layer, value):
            if site == "features":
                value = value.copy()
                value[-1, feature] += step
            return value

        return (plain_metric(model, hook) - unedited) / step

    slopes = np.array([slope(feature) for feature in range(40)])
    found = model.grad(BASE, LAST, metric=METRIC).unwrap("feature", "prompt")
    np.testing.assert_allclose(found, slopes, atol=1e-4)
    estimate = ji.attribute(model, BASE, ji.zero(LAST), over="feature", metric=METRIC)
    values = model.record(BASE, LAST).unwrap("feature", "prompt")
    np.testing.assert_allclose(estimate - estimate.baseline, -values * slopes, atol=1e-4)


def test_a_circuit_of_features(tmp_path):
    model, kept = attached(), list(range(0, 40, 2))
    circuit = ji.circuits.Circuit(features={(1, -1): kept})
    found = ji.circuits.faithfulness(model, BASE, circuit, metric=METRIC, ablation="zero")
    for name, zeroed in (("circuit", slice(1, None, 2)), ("nothing", slice(None))):
        np.testing.assert_allclose(found[name], plain_metric(model, zeroing(1, zeroed)), atol=1e-5)
    named = ji.circuits.Circuit(heads=[(0, 1)], features={("other", 2): [3], 1: [4]})
    named.save(tmp_path / "c.json")
    assert ji.circuits.Circuit.load(tmp_path / "c.json") == named != circuit
    assert repr(named).endswith("features={1: [4], ('other', 2): [3]})")


def test_top_examples_and_the_lens():
    model = attached()
    plain, found = Plain(model), ji.top_examples(model, BASE, ji.at("features", layer=1), k=1)
    every = np.concatenate([plain.cache(prompt)["features", 1] for prompt in BASE])
    np.testing.assert_allclose(
        found.value.transpose("feature", "rank")[:, 0], every.max(0), atol=1e-5
    )
    for site, matrix in (("resid_post", np.eye(32)), ("z", plain.blocks[1]["o"])):
        vectors = tiny.dictionary(model, site).weights["decoder"][[5, 2]] @ matrix
        logits = plain.unembed(vectors * plain.outer["final_norm"])
        found = ji.lens.features(attached(site=site), 1, [5, 2])
        np.testing.assert_allclose(found, logits - logits.mean(1, keepdims=True), atol=1e-5)


def test_loss_recovered_puts_the_reconstruction_in_place():
    model = attached(centre=True)
    plain, weights = Plain(model), tiny.dictionary(model).weights

    def loss(change):
        terms = []
        for prompt in BASE:

            def hook(site, layer, x, prompt=prompt):
                if (site, layer) != ("resid_post", 1):
                    return x
                features = plain.cache(prompt)["features", 1]
                rebuilt = features @ weights["decoder"] + weights["decoder_bias"]
                return np.vstack([x[:1], change(x, rebuilt + x.mean(1, keepdims=True))[1:]])

            log_probs = log_softmax(plain.logits(prompt, hook))
            terms += [-log_probs[i, token] for i, token in enumerate(prompt[1:])]
        return np.mean(terms)

    own, rebuilt, zeroed = map(loss, (lambda x, y: x, lambda x, y: y, lambda x, y: 0 * x))
    found = ji.features.quality(model, BASE).sel(layer=1)
    for name, expected in (("loss", own), ("loss_rebuilt", rebuilt), ("loss_zeroed", zeroed)):
        np.testing.assert_allclose(found[name], expected, atol=1e-5)
    np.testing.assert_allclose(found.loss_recovered, (zeroed - rebuilt) / (zeroed - own), rtol=1e-3)


def test_a_store_tells_dictionaries_apart_and_shards_fill_it(tmp_path):
    def swept(model, **options):
        return ji.sweep(model, BASE, ji.zero(LAST), over="feature", metric=METRIC, **options)

    for index in range(2):
        found = swept(attached(), store=tmp_path, shard=(index, 2))
    assert found.attrs["complete"]
    np.testing.assert_allclose(found, swept(attached()), atol=1e-5)
    np.testing.assert_array_equal(swept(attached(), store=tmp_path), found)
    for other in (attached(seed=1), attached(k=5), attached(centre=True)):
        with pytest.raises(ji.InputError, match="weights"):
            swept(other, store=tmp_path)


def test_new_weights_keep_the_dictionary_and_saving_leaves_it_out(tmp_path):
    model = attached()
    edited = model.with_weight("W_out", 2 * model.weight("W_out", layer=0), layer=0)
    for each in (edited, model.randomized()):
        found = each.record(BASE, LAST).unwrap("prompt", "feature")[0]
        np.testing.assert_allclose(found, Plain(each).cache(BASE[0])["features", 1][-1], atol=1e-5)
        assert not np.allclose(found, numbers(model.record(BASE, LAST))[0])
    edited.save(tmp_path)
    loaded = ji.load(tmp_path)
    assert loaded.spec == tiny.load("llama").spec
    np.testing.assert_array_equal(numbers(loaded.run(BASE)), numbers(edited.run(BASE)))


def test_refusals():
    model, ones = attached(), np.ones
    make = functools.partial(ji.features.Dictionary, site="resid_post", layer=0)
    at_z = attached(site="z")
    paths = {"to": "logits", "over": "layer", "metric": METRIC, "background": ji.zero(LAST)}
    for message, call in {
        "width 16.*width 32": lambda: model.attach(make(ones((16, 4)), ones((4, 16)))),
        "layer 3": lambda: model.attach(tiny.dictionary(model, layer=3)),
        "already": lambda: model.attach(tiny.dictionary(model)),
        "sizes agree": lambda: model.attach(tiny.dictionary(model, layer=0, size=8)),
        "model's own sites": lambda: model.attach(tiny.dictionary(model), "z"),
        "cannot be named": lambda: model.attach(tiny.dictionary(model), "a/b"),
        "Expected a dictionary": lambda: model.attach("folder"),
        "no 'resid_mid'": lambda: tiny.load("gptj").attach(tiny.dictionary(model, "resid_mid")),
        r"\[embed, feature\]": lambda: make(ones((4, 32)), ones((4, 32))),
        "NaN": lambda: make(ones((32, 4)), np.full((4, 32), np.nan)),
        "cannot write": lambda: make(ones((32, 4)), ones((4, 32)), writes="mlp_in"),
        "cannot be at 'q'": lambda: make(ones((32, 4)), ones((4, 32)), site="q"),
        "model.attach returns": lambda: tiny.load("llama").record(BASE, LAST),
        "feature=40 is out of range": lambda: model.record(BASE, ji.at("features", feature=40)),
        "no 'feature' axis": lambda: model.record(BASE, ji.at("mlp_post", feature=0)),
        "is no dictionary": lambda: ji.features.quality(model, BASE, "z"),
        "Layer 0 has no dictionary": lambda: ji.lens.features(model, 0),
        "holds 'z' fixed": lambda: ji.circuits.path_patch(at_z, BASE, ji.zero("z"), **paths),
    }.items():
        with pytest.raises(ji.InputError, match=message):
            call()


def test_a_gradient_is_in_the_recorded_value_after_the_features_edits():
    model, edit = attached(site="resid_post"), ji.zero(ji.at("features", layer=1))
    # These are one value, and the autoencoder sits at the first.
    sites = ji.at("resid_post", layer=1, position=-1), ji.at("resid_pre", layer=2, position=-1)
    written, read = (
        model.grad(BASE, where, edit, metric=METRIC).unwrap("prompt", "embed") for where in sites
    )
    assert abs(read).max() > 1e-3
    np.testing.assert_allclose(written, read, atol=1e-6)
