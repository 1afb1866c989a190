"""Learned subspaces and masks, against planted answers and against `measure`."""

import functools
import json
import operator

import gradient_job
import jax
import jobs
import numpy as np
import optax
import pytest
import tiny
import xarray as xr
from plain import Plain, log_softmax

import jaxinterp as ji
from jaxinterp import learn
from jaxinterp.learn import settings

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(3, 6, 64)
BASE, SOURCE = ([RANDOM.integers(4, 99, n).tolist() for n in LENGTHS] for _ in range(2))
ANSWERS = [RANDOM.integers(4, 99, n - 2).tolist()[:2] for n in LENGTHS]
LAST = ji.at("resid_post", layer=2, position=-1)
HELD_OUT = range(48, 64)
SMALL = {"held_out": HELD_OUT, "batch_size": 16}
PLANTED = np.linalg.qr(RANDOM.normal(size=(32, 1)))[0][:, 0]


@functools.cache
def confident():
    """With logits ten times as large, so that its likeliest answers also have the least loss."""

    def scaled(path, weight):
        return 10 * weight if "final" in jax.tree_util.keystr(path) else weight

    return jax.tree.map_with_path(scaled, tiny.load("gpt2"))


def recording(values):
    return ji.named(values.astype(np.float32), "prompt", "embed")


@functools.cache
def planted_subspace():
    """The answers are those that a patch along one direction gives, in the plain pass.

    Each prompt meets five sources, since a few dozen examples do not fix a direction among 32.
    """
    plain, values = Plain(confident()), np.random.default_rng(1).normal(size=(320, 32))
    values += np.outer(np.resize([3, -3], 320) - values @ PLANTED, PLANTED)
    streams = np.array([plain.cache(tokens)["resid_post", 2][-1] for tokens in BASE] * 5)
    values *= 6 * streams.std()
    streams += np.outer((values - streams) @ PLANTED, PLANTED)
    answers = plain.unembed(plain.norm(plain.outer, "final_norm", streams)).argmax(1)
    given = {"source": recording(values), "answers": answers, "held_out": range(304, 320)}
    found = learn.subspace(confident(), BASE * 5, LAST, steps=100, batch_size=16, **given)
    return found, recording(values[-16:]), answers[-16:]


def three_heads():
    """A model in which only the heads 0.3, 1.0 and 2.2 write anything."""
    model, writes = tiny.load("gpt2"), np.zeros((3, 4), np.float32)
    writes[[0, 1, 2], [3, 0, 2]] = 1
    return model.with_weight("W_O", model.weight("W_O") * ji.named(writes, "layer", "head"))


@functools.cache
def planted_mask():
    options = {"over": ("layer", "head"), "metric": ji.metrics.kl(), "keep": True, "steps": 40}
    return learn.mask(three_heads(), BASE, ji.zero(ji.at("z")), **options, **SMALL)


@pytest.mark.slow
def test_a_planted_direction_is_found_and_its_controls_fail():
    found, source, answers = planted_subspace()
    (direction,) = found.directions.unwrap("direction", "embed")
    assert abs(direction @ PLANTED) > 0.8 and np.linalg.norm(direction) == pytest.approx(1)
    assert found.score > 0.8 and max(found.controls[c] for c in ("random", "unedited")) < 0.3
    assert found.controls["shuffled"] < 0.6 and found.losses[-1] < found.losses[0]
    edits = {"learned": ji.patch(LAST, source, subspace=found.directions), "unedited": ()}
    for name, edit in (edits | {"whole": ji.patch(LAST, source)}).items():
        measured = ji.measure(confident(), BASE[48:], edit, metric=ji.metrics.accuracy(answers))
        np.testing.assert_array_equal(found.scores.sel(intervention=name), measured)


def test_planted_heads_are_found():
    found = planted_mask()
    assert found.cells == [
        {"layer": 0, "head": 3},
        {"layer": 1, "head": 0},
        {"layer": 2, "head": 2},
    ]
    assert found.goal == "lower" and abs(found.score) < 1e-5
    assert min(found.controls["random"], found.controls["whole"]) > 100 * 1e-5
    assert "keeps 3 of 12 cells" in repr(found)


def first_gradients(run):
    """What an optimizer is given at its first step, with the true targets and with shuffled."""
    seen = []

    def update(gradient, state, parameters):
        jax.debug.callback(lambda *pair: seen.append(pair), parameters, gradient)
        return gradient * 0, state

    run(steps=1, optimizer=optax.GradientTransformation(lambda _: (), update))
    return seen


@pytest.mark.slow
def test_a_step_follows_the_gradient_of_score_however_it_is_chunked():
    # With no position, the patch also reaches the first token of each longer answer.
    model, where = tiny.load("gpt2"), ji.at("z", layer=[1, 2])
    base, source, answers = BASE[:6], SOURCE[:6], ANSWERS[:6]
    given = {"source": source, "answers": answers, "rank": 2, "held_out": [5], "memory": 1}
    seen = first_gradients(functools.partial(learn.subspace, model, base, where, **given))
    order = settings.Split(np.arange(5), np.array([5]), 6).shuffled(
        settings.LearningSettings.checked(1, 1, None, 0)
    )
    assert sorted(order[:5]) == [0, 1, 2, 3, 4] != list(order[:5])
    for (start, gradient), rows in zip(seen, (range(6), order), strict=True):

        def loss(directions, rows=rows):
            edit = ji.patch(where, source, subspace=directions)
            metric = ji.metrics.log_prob([answers[row] for row in rows])
            return -ji.score(model, base, edit, metric=metric)[:5].mean()

        assert np.abs(gradient).max() > 1e-4
        np.testing.assert_allclose(gradient, jax.grad(loss)(start), rtol=1e-3, atol=1e-6)


WINDOWS = {"early": ji.at("mlp_post", layer=[0, 1]), "late": ji.at("mlp_post", layer=[1, 2])}
CASES = {
    "overlapping windows": (
        functools.partial(ji.add, value=0.5),
        ji.at("mlp_post", position=[-1, -2], neuron=[7, 3, 20]),
        ({"window": WINDOWS}, "position", "neuron"),
        ji.metrics.indirect_effect(ANSWERS, 3),
    ),
    "keys": (
        ji.zero,
        ji.at("pattern", layer=1, key_position=[-2, -3]),
        ("head", "key_position"),
        ji.metrics.next_token(lambda logits: logits[{"vocab": 3}]),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_mask_scores_as_the_edit_of_its_cells_does(case):
    model, (make, where, over, metric) = tiny.load("gpt2"), CASES[case]
    found = learn.mask(model, BASE, make(where), over=over, metric=metric, steps=20, **SMALL)
    assert 0 < len(found.cells) < found.chosen.size

    def selected(window=None, **cell):
        own = where & ji.at(where.site, **cell)
        return own if window is None else own & WINDOWS[window]

    union = functools.reduce(operator.or_, (selected(**cell) for cell in found.cells))
    for name, selection in (("learned", union), ("whole", where)):
        measured = ji.measure(model, BASE, make(selection), metric=metric)[48:]
        np.testing.assert_allclose(found.scores.sel(intervention=name), measured, atol=1e-4)
    sign = 1 if found.goal == "raise" else -1
    assert sign * found.score > sign * found.controls["random"]


def test_more_steps_and_other_prompts_compile_only_the_optimizer():
    planted_subspace()
    given = {"source": recording(np.ones((320, 32))), "answers": 3, "held_out": range(16)}
    with tiny.compiles() as seen:
        learn.subspace(confident(), SOURCE * 5, LAST, steps=7, batch_size=16, **given)
    assert sorted(seen) == ["jit(formed)", "jit(updated)"]


def test_copies_of_a_prompt_are_held_out_together():
    prompts = BASE[:32] * 2
    found = learn.subspace(
        tiny.load("gpt2"),
        prompts,
        LAST,
        source=np.ones(32),
        answers=3,
        steps=1,
        batch_size=16,
    )
    held = found.scores["prompt"].values
    assert len(held) == 16 and (held[:8] + 32 == held[8:]).all()


@pytest.mark.parametrize("make", [lambda: planted_subspace()[0], planted_mask])
def test_results_are_saved_and_replace_only_their_own_files(make, tmp_path):
    found, path, other = make(), tmp_path / "found[1]*.json", tmp_path / "notes.json"
    found.save(path)
    found.save(path)
    loaded = type(found).load(path)
    xr.testing.assert_identical(loaded.scores, found.scores)
    np.testing.assert_array_equal(loaded.losses, found.losses)
    if isinstance(found, learn.Mask):
        xr.testing.assert_identical(loaded.chosen, found.chosen)
    else:
        assert (loaded.directions == found.directions).unwrap("direction", "embed").all()
    assert repr(loaded) == repr(found)
    fields = json.loads(path.read_text())
    for change, message in (({"format": "mine"}, "is not a"), ({"version": 2}, "Upgrade")):
        other.write_text(text := json.dumps(fields | change))
        with pytest.raises(ji.InputError, match="did not write"):
            found.save(other)
        with pytest.raises(ji.InputError, match=message):
            type(found).load(other)
        assert other.read_text() == text
    other.write_text(json.dumps(fields | {"held_out": [1]}))
    with pytest.raises(ji.InputError, match="damaged"):
        type(found).load(other)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rank": 33}, "from 1 to 32"),
        ({"steps": 0}, "steps=0"),
        ({"held_out": 1.0}, "above 0 and below 1"),
        ({"held_out": [64]}, "An index in held_out"),
        ({"held_out": range(64)}, "leaves none"),
        ({"optimizer": "adam"}, "not an optax optimizer"),
        ({"source": BASE}, "nothing to learn"),
        ({"where": LAST | ji.at("z")}, "no subspace in common"),
        ({"where": ji.at("pattern")}, "has no subspaces"),
        ({"source": np.full(32, np.nan)}, "NaN or infinite at step 0"),
    ],
)
def test_a_subspace_refuses(given, message):
    given = {"where": LAST, "source": SOURCE, "answers": 3, **SMALL} | given
    with pytest.raises(ji.InputError, match=message):
        learn.subspace(tiny.load("gpt2"), BASE, **given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"metric": ji.metrics.accuracy(3)}, "has no gradient"),
        ({"penalty": 0}, "above 0"),
        ({"goal": "rise"}, "Did you mean 'raise'"),
        ({"over": "neuron"}, "no 'neuron' axis"),
    ],
)
def test_a_mask_refuses(given, message):
    given = {"over": "head", "metric": ji.metrics.kl()} | given
    with pytest.raises(ji.InputError, match=message):
        learn.mask(tiny.load("gpt2"), BASE, ji.zero(ji.at("z")), **given)


@pytest.mark.slow
def test_a_mesh_in_mixed_gives_what_one_device_gives(tmp_path):
    path = tmp_path / "found.npy"
    assert jobs.wait(jobs.start(gradient_job.on_a_mesh, path, devices=4)) == [0]
    np.testing.assert_allclose(np.load(path), gradient_job.gradients_of_each_kind(), atol=1e-4)


def test_a_mask_finds_the_one_feature_that_is_decoded():
    encoder, decoder = np.random.default_rng(2).normal(size=(32, 8)), np.zeros((8, 32))
    decoder[5] = PLANTED
    model = tiny.load("gpt2").attach(
        ji.features.Dictionary(encoder, decoder, site="resid_post", layer=2)
    )
    edit = ji.zero(ji.at("features", layer=2, position=-1))
    found = learn.mask(model, BASE, edit, over="feature", metric=ji.metrics.kl(), steps=30, **SMALL)
    assert found.cells == [{"feature": 5}]
    assert found.score == pytest.approx(found.controls["whole"]) and found.score > 1e-3


def test_a_kept_cell_is_whole_where_it_overlaps_an_edited_one():
    # Both hold the head 1.0, and only the first holds 0.3, so the last is not worth keeping.
    cells = {"first": ji.at("z", layer=[0, 1], head=[0, 3]), "last": ji.at("z", layer=1)}
    options = {"over": {"k": cells}, "metric": ji.metrics.kl(), "keep": True, "penalty": 0.1}
    found = learn.mask(three_heads(), BASE, ji.zero(ji.at("z")), steps=20, **options, **SMALL)
    assert found.cells == [{"k": "first"}]
    assert abs(found.score) < 1e-5 and found.controls["whole"] > 100 * 1e-5


HYBRID = "qwen3_5_moe_text"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("site", "axis", "units"), [("z", "head", [5, 3, 4]), ("expert_out", "expert", [1, 4, 2])]
)
def test_planted_heads_and_experts_of_a_hybrid_are_found(site, axis, units):
    model = tiny.load(HYBRID)

    def planted(weight):
        """In each layer, only one head or expert writes anything."""
        for layer, block in enumerate(model.network.blocks):
            if weight is block["o" if site == "z" else "down"]:
                count = 4 if (site, layer) == ("z", 1) else 6
                writes = (np.arange(count) == units[layer])[:, None]
                return (weight.reshape(count, -1) * writes).reshape(weight.shape)
        return weight

    options = {"over": ("layer", axis), "metric": ji.metrics.kl(), "keep": True, "steps": 40}
    model = jax.tree.map(planted, model)
    found = learn.mask(model, BASE, ji.zero(ji.at(site)), **options, **SMALL, penalty=0.003)
    assert found.cells == [{"layer": layer, axis: unit} for layer, unit in enumerate(units)]
    assert abs(found.score) < 1e-5 and found.controls["random"] > 1e-3


@pytest.mark.slow
def test_a_step_through_a_hybrid_follows_finite_differences():
    model, where = tiny.load(HYBRID), ji.at("z", layer=[0, 2])
    given = {"source": SOURCE[:6], "answers": 3, "held_out": [5]}
    (start, gradient), _ = first_gradients(
        functools.partial(learn.subspace, model, BASE[:6], where, **given)
    )
    plain = Plain(model)

    def loss(direction, row):
        source, unit = plain.remembered(tuple(SOURCE[row])), direction / np.linalg.norm(direction)

        def hook(site, layer, value):
            is_patched = site == "z" and layer != 1
            return value + (source[site, layer] - value) @ unit.T @ unit if is_patched else value

        return -log_softmax(plain.logits(BASE[row], hook)[-1])[3]

    start = np.asarray(start, float)
    expected = [
        np.mean([loss(start + step, row) - loss(start - step, row) for row in range(5)]) / 2e-6
        for step in 1e-6 * np.eye(4)
    ]
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(gradient[0], expected, rtol=1e-3, atol=1e-5)


def test_layers_of_different_sizes_have_no_subspace_in_common():
    with pytest.raises(ji.InputError, match=r"'head_dim' at 'z' differs by layer.*layer="):
        learn.subspace(tiny.load(HYBRID), BASE, ji.at("z"), source=SOURCE, answers=3)
