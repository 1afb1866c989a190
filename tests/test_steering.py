import numpy as np
import pytest
import tiny

import jaxinterp as ji

PROMPTS = [[5, 9, 2, 77, 31, 8], [60, 3, 14]]
SOURCES = [[1, 2, 3, 4, 5, 6], [7, 8, 9]]
NAME = "blocks.1.hook_resid_pre"
WHERE = ji.at("resid_pre", layer=1)
VECTORS = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)


def hooked(model, prompts, fn):
    return model.run_with_hooks(prompts, fwd_hooks=[(NAME, lambda x, hook: fn(x))])


def logits_of(model, *edits):
    return model.run(PROMPTS, *edits).unwrap("prompt", "position", "vocab")


def test_the_vector_is_the_difference_of_means():
    model, last = tiny.load("gpt2"), ji.at("resid_pre", layer=1, position=-1)
    vector = ji.steering_vector(model, last, toward=PROMPTS, away_from=SOURCES[:1])
    toward, away = (model.run_with_cache(p, NAME)[1][NAME][:, -1] for p in (PROMPTS, SOURCES))
    expected = toward.mean(0) - away[0]
    np.testing.assert_allclose(vector.unwrap("embed"), expected, atol=1e-5)
    steered = hooked(model, PROMPTS, lambda x: x + 2 * expected)
    np.testing.assert_allclose(logits_of(model, ji.add(WHERE, 2 * vector)), steered, atol=1e-4)


def test_projecting_out_and_patching_within_a_skew_subspace():
    model, directions = tiny.load("gpt2"), ji.named(VECTORS, "direction", "embed")
    onto = np.linalg.pinv(VECTORS) @ VECTORS
    removed = hooked(model, PROMPTS, lambda x: x - x @ onto)
    np.testing.assert_allclose(
        logits_of(model, ji.project_out(WHERE, directions)), removed, atol=1e-4
    )
    source = model.run_with_cache(SOURCES, NAME)[1][NAME]
    patched = hooked(model, PROMPTS, lambda x: x + (source - x) @ onto)
    edit = ji.patch(WHERE, source=SOURCES, subspace=directions)
    np.testing.assert_allclose(logits_of(model, edit), patched, atol=1e-4)


def test_steering_reaches_every_generated_token():
    model, vector = tiny.load("gpt2"), VECTORS[0]
    found = model.generate([p[:3] for p in PROMPTS], ji.add(WHERE, vector), max_tokens=4)
    whole = [prompt[:3] + tokens[:-1] for prompt, tokens in zip(PROMPTS, found, strict=True)]
    assert hooked(model, whole, lambda x: x + vector)[:, 2:].argmax(-1).tolist() == found
    assert hooked(model, whole, lambda x: x)[:, 2:].argmax(-1).tolist() != found


def test_steered_samples_follow_the_seed_and_the_softmax():
    model, vector = tiny.load("gpt2"), VECTORS[0]

    def sample(seed):
        options = {"max_tokens": 1, "temperature": 0.5, "seed": seed}
        return np.ravel(model.generate([PROMPTS[1]] * 2000, ji.add(WHERE, vector), **options))

    drawn = sample(0)
    assert (drawn == sample(0)).all() and (drawn != sample(1)).any()
    weights = np.exp(hooked(model, PROMPTS, lambda x: x + vector)[1, -1] / 0.5)
    expected = 2000 * weights / weights.sum()
    assert (abs(np.bincount(drawn, minlength=101) - expected) < 4 * expected**0.5 + 2).all()


@pytest.mark.parametrize(
    ("where", "message"),
    [(WHERE, "one position"), (ji.at("z", position=-1) | ji.at("q", position=-1), "one site")],
)
def test_a_vector_needs_one_site_and_position(where, message):
    with pytest.raises(ji.InputError, match=message):
        ji.steering_vector(tiny.load("gpt2"), where, toward=PROMPTS, away_from=SOURCES)
