import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import tiny
import xarray as xr

import jaxinterp as ji
from jaxinterp.probes import Settings, direction, fit, optimum, scan
from jaxinterp.probes.training import make_task

RNG = np.random.default_rng(0)
PLANTED = np.linalg.qr(RNG.normal(size=(32, 1)))[0][:, 0]
NOISE = RNG.normal(size=(2, 1000, 32))
SIGNS = RNG.choice([-1, 1], 1000)
NINE = np.arange(1000) % 9
ADAM = Settings(steps=100, control=False)


def planted(signal):
    """Layer 1 holds the signal, far from the origin; layer 0 is noise."""
    values = NOISE + 50
    values[1] += signal[:, None] * PLANTED
    return ji.named(values.astype(np.float32), "layer", "prompt", "embed")


def test_finds_a_planted_direction_and_is_at_chance_elsewhere():
    values, labels = planted(3 * SIGNS), np.where(SIGNS > 0, "yes", "no")
    probes = fit(values, labels)
    assert probes.score[1] > 0.98
    # Three standard errors of a fair coin on 200 held-out prompts.
    assert abs(probes.score[0] - 0.5) < 0.11 and (abs(probes.shuffled - 0.5) < 0.11).all()
    assert direction(probes.isel(layer=1), "yes").unwrap("embed") @ PLANTED > 0.9
    assert direction(probes, "no").unwrap("layer", "embed")[1] @ PLANTED < -0.9

    raw = np.asarray(values.unwrap("layer", "prompt", "embed"))[1, probes.prompt]
    by_hand = (raw @ probes.weights.values[1].T + probes.bias.values[1]).argmax(-1)
    assert (probes.label.values[by_hand] == probes.prediction.values[1]).all()
    assert (probes.target.values == labels[probes.prompt]).all()
    assert (probes.prediction == probes.target).mean("prompt").equals(probes.score)


def test_regression_reaches_least_squares():
    signal = 3 * np.random.default_rng(1).normal(size=1000)
    values, y = planted(signal), 1000 + 20 * signal
    probes = fit(values, y, kind="regression")
    x = np.c_[np.asarray(values.unwrap("layer", "prompt", "embed"))[1], np.ones(1000)]
    test = probes.prompt.values
    train = np.setdiff1d(np.arange(1000), test)
    best = x[test] @ np.linalg.lstsq(x[train], y[train])[0]
    assert abs(probes.score[1] - (1 - np.mean((best - y[test]) ** 2) / y[test].var())) < 0.01
    assert probes.score[0] < 0.05 and (probes.shuffled < 0.05).all()
    assert direction(probes.isel(layer=1)).unwrap("embed") @ PLANTED > 0.95
    by_hand = x[test, :-1] @ probes.weights.values[1] + probes.bias.values[1]
    np.testing.assert_allclose(by_hand, probes.prediction[1], atol=0.01)


def correlated():
    """Features that differ from one another by a hundredth, and a number that lies in that gap."""
    values = NOISE[0, :, :1] + 0.01 * NOISE[1]
    return values.astype(np.float32), NOISE[1, :, 0] - NOISE[1, :, 1] + 0.1 * SIGNS


def as_trained(values, probes):
    """The training prompts, their standardised features, and the probe's weights for those."""
    train = np.setdiff1d(np.arange(len(values)), probes.prompt)
    x = values[train].astype(float)
    scale = np.sqrt(x.var(0) + 0.01 * x.var(0).mean())
    return train, (x - x.mean(0)) / scale, probes.weights.values * scale


def test_a_large_offset_in_the_labels_changes_no_score():
    values, y = correlated()
    values = ji.named(values, "prompt", "embed")
    near, far = (fit(values, y.astype(float) + offset, kind="regression") for offset in (0, 1e9))
    np.testing.assert_allclose(far.score, near.score, atol=1e-4)


def test_a_default_regression_probe_is_the_ridge_solution():
    values, y = correlated()
    probes = fit(ji.named(values, "prompt", "embed"), y, kind="regression")
    train, x, weights = as_trained(values, probes)
    ridge = np.linalg.solve(x.T @ x + np.eye(32), x.T @ y[train])
    np.testing.assert_allclose(weights, ridge, atol=1e-3 * abs(ridge).max())
    stopped = fit(ji.named(values, "prompt", "embed"), y, kind="regression", settings=ADAM)
    assert stopped.train_score < probes.train_score - 0.02


def classes_far_apart():
    """Few examples for each class, of unequal numbers. The first step already separates them."""
    labels = np.sqrt(np.arange(100)).astype(int)
    return NOISE[0].reshape(100, 320)[:, :100] + np.eye(100)[labels], labels


def classes_with_outliers():
    values, labels = classes_far_apart()
    return values * np.where(np.arange(100) % 40, 1, 1000)[:, None], labels


def classes_in_a_gap():
    values, y = correlated()
    return values, (y > 0).astype(int)


@pytest.mark.parametrize("arrays", [np, pytest.param(jnp, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", [classes_in_a_gap, classes_far_apart, classes_with_outliers])
def test_a_default_classifier_has_the_least_loss_that_scipy_finds(make, arrays, monkeypatch):
    monkeypatch.setattr(optimum, "_array_module", lambda _: arrays)  # an accelerator takes `jnp`
    values, labels = make()
    probes = fit(ji.named(values.astype(np.float32), "prompt", "embed"), labels)
    train, x, weights = as_trained(values, probes)
    targets = labels[train, None] == np.unique(labels)

    def loss(weights, logits):
        return np.square(weights).sum() / 2 - scipy.special.log_softmax(logits, 1)[targets].sum()

    def objective(flat):
        bias, weights = np.split(flat.reshape(-1, targets.shape[1]), [1])
        logits = x @ weights + bias
        errors = scipy.special.softmax(logits, 1) - targets
        return loss(weights, logits), np.vstack([errors.sum(0), x.T @ errors + weights]).ravel()

    start = np.zeros(weights.size + len(weights))
    least = scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", tol=1e-12).fun
    reached = loss(weights, values[train] @ probes.weights.values.T + probes.bias.values)
    assert reached == pytest.approx(least, rel=1e-4)


def test_explicit_steps_of_adam_find_a_planted_direction():
    probes = fit(planted(3 * SIGNS)[{"layer": 1}], SIGNS, kind="regression", settings=ADAM)
    assert probes.score > 0.85 and direction(probes).unwrap("embed") @ PLANTED > 0.95


@pytest.mark.parametrize(
    ("dtype", "rounding"), [("float32", 0), ("float32", 1e-6), ("bfloat16", 3e-3)]
)
def test_copies_of_a_prompt_stay_on_one_side(dtype, rounding):
    original = np.arange(1000) % 25
    values = NOISE[0, original] * (1 + rounding * NOISE[1])
    values = ji.named(jnp.asarray(values, dtype), "prompt", "embed")
    probes = fit(values, SIGNS[original])
    assert np.bincount(original[probes.prompt]).tolist().count(40) == 5 == len(probes.prompt) / 40
    assert fit(values, SIGNS[original], groups=range(1000)).score == probes.train_score == 1


def test_groups_say_which_prompts_stay_together():
    subjects = np.array(list("abcdefghij"))[np.arange(1000) % 10]
    probes = fit(planted(SIGNS), SIGNS, groups=subjects)
    assert len(set(subjects[probes.prompt])) == 2 and len(probes.prompt) == 200


@pytest.mark.parametrize("position", [1, [1, -1], None])
def test_prompts_that_are_the_same_up_to_the_probed_token_stay_on_one_side(position):
    # Each of 20 subjects, with a label of its own, is followed by 8 endings.
    subject, ending = np.divmod(np.arange(160), 8)
    prompts = np.column_stack([0 * subject, subject, ending, ending]).tolist()
    model, options = tiny.load("llama"), {"layer": [2, 0], "position": position}
    recorded = model.record(prompts, ji.at("resid_post", **options))
    for probes in (scan(model, prompts, subject % 2, **options), fit(recorded, subject % 2)):
        assert len(set(subject[probes.prompt])) == 4 and len(probes.prompt) == 32


def test_many_classes_and_a_memorising_probe_gains_nothing_held_out():
    rng = np.random.default_rng(2)
    labels = rng.integers(0, 70, 1000)
    values = NOISE.copy()
    values[1] += 2 * rng.normal(size=(70, 32))[labels]
    probes = fit(ji.named(values, "layer", "prompt", "neuron"), 7 * labels)
    assert probes.score[1] > 0.98 and probes.weights.sizes["label"] == 70
    assert probes.train_score[0] > 0.3 and probes.score[0] < 0.05 and probes.shuffled.max() < 0.05


def test_rounding_noise_that_follows_the_labels_is_not_read():
    values = np.full((2, 1000, 32), 3, np.float32)
    values[:, SIGNS > 0] = np.nextafter(np.float32(3), np.float32(4))
    labels = (SIGNS > 0) & (np.arange(1000) % 4 > 0)
    probes = fit(ji.named(values, "layer", "prompt", "embed"), labels)
    assert (probes.score == probes.chance).all()


def test_scan_equals_fit_whether_streamed_or_not():
    model = tiny.load("llama")
    tokens = np.random.default_rng(0).integers(0, 4, (160, 4))
    prompts = ji.Prompts(tokens.tolist(), positions={"first": 0, "third": 2})
    options = {"layer": [2, 0], "position": ["first", "third"]}
    whole = scan(model, prompts, tokens[:, 2], **options)
    assert whole.score.sel(layer=0, position="third") == 1
    assert whole.score.sel(position="first").max() < 0.5  # the third token is yet to come
    one_layer = Settings(memory=4 * 160 * 2 * 40)
    streamed = scan(model, prompts, tokens[:, 2], settings=one_layer, **options)
    recorded = fit(model.record(prompts, ji.at("resid_post", **options)), tokens[:, 2])
    xr.testing.assert_equal(streamed.prediction, whole.prediction)
    np.testing.assert_array_equal(recorded.prediction, whole.prediction)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: fit(NOISE, SIGNS), "NamedArray"),
        (lambda v: fit(v, SIGNS[:5]), "each of 1000 prompts"),
        (lambda v: fit(v, SIGNS / 3), "regression"),
        (lambda v: fit(v, SIGNS * 0), "1 distinct"),
        (lambda v: fit(v, SIGNS * np.nan), "not finite"),
        (lambda v: fit(v * np.nan, SIGNS), "NaN"),
        (lambda v: fit(v, SIGNS.astype(str), kind="regression"), "needs numbers"),
        (lambda v: fit(v, SIGNS, kind="class"), "Did you mean 'classes'"),
        (lambda v: fit(v, SIGNS, groups=[1, 2]), "one key for each of 1000"),
        (lambda v: fit(ji.named(NOISE[0, NINE], "prompt", "embed"), NINE), "groups=range"),
        (lambda v: Settings(held_out=20), "held_out is 20. Give less than 1"),
        (lambda v: direction(fit(v, SIGNS), 0), "no class 0"),
        (
            lambda v: scan(tiny.load("llama"), [[1], [1, 2]] * 9, [0, 1] * 9, position=None),
            "common",
        ),
        (
            lambda v: scan(tiny.load("llama"), [[1]] * 18, [0, 1] * 9, settings=Settings(memory=9)),
            "One layer",
        ),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ji.InputError, match=message):
        call(planted(SIGNS))


@pytest.mark.parametrize("counts", [(24, 24), (40, 5, 15), (7, 30, 1, 12)])
def test_the_split_is_stratified_by_class(counts):
    labels = np.repeat(np.arange(len(counts)), counts)
    for seed in range(8):
        test = make_task(labels, len(labels), "classes", Settings(seed=seed)).test
        held_out = np.bincount(labels[test], minlength=len(counts))
        assert held_out.sum() == round(0.2 * len(labels))
        assert (abs(held_out - held_out.sum() * np.array(counts) / len(labels)) < 1).all()
