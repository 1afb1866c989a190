import numpy as np
import pytest
import tiny
from plain import Plain

import jaxinterp as ji

PROMPTS = [[5, 9, 2, 77, 31, 8], [60, 3, 14]]
SOURCES = [[1, 2, 3, 4, 5, 6], [7, 8, 9]]
WHERE = ji.at("resid_pre", layer=1)
VECTORS = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)


def stream(prompt):
    return Plain(tiny.load("gpt2")).cache(prompt)["resid_pre", 1]


def plain_logits(prompt, change):
    def hook(site, layer, value):
        return change(value) if (site, layer) == ("resid_pre", 1) else value

    return Plain(tiny.load("gpt2")).logits(prompt, hook)


def assert_edit_gives(edit, change):
    """`change` takes a prompt's stream and its source's."""
    logits = np.asarray(tiny.load("gpt2").run(PROMPTS, edit).unwrap("prompt", "position", "vocab"))
    for row, (prompt, source) in enumerate(zip(PROMPTS, SOURCES, strict=True)):
        expected = plain_logits(prompt, lambda x, source=source: change(x, stream(source)))
        np.testing.assert_allclose(logits[row, -len(prompt) :], expected, atol=1e-4)


def test_the_vector_is_the_difference_of_means():
    model, last = tiny.load("gpt2"), ji.at("resid_pre", layer=1, position=-1)
    vector = ji.steering_vector(model, last, toward=PROMPTS, away_from=SOURCES[:1])
    expected = np.mean([stream(prompt)[-1] for prompt in PROMPTS], 0) - stream(SOURCES[0])[-1]
    np.testing.assert_allclose(vector.unwrap("embed"), expected, atol=1e-5)
    assert_edit_gives(ji.add(WHERE, 2 * vector), lambda x, _: x + 2 * expected)


def test_projecting_out_and_patching_within_a_skew_subspace():
    directions, onto = ji.named(VECTORS, "direction", "embed"), np.linalg.pinv(VECTORS) @ VECTORS
    assert_edit_gives(ji.project_out(WHERE, directions), lambda x, _: x - x @ onto)
    edit = ji.patch(WHERE, source=SOURCES, subspace=directions)
    assert_edit_gives(edit, lambda x, source: x + (source - x) @ onto)


def test_steering_reaches_every_generated_token():
    model, vector = tiny.load("gpt2"), VECTORS[0]
    replies = model.generate([p[:3] for p in PROMPTS], ji.add(WHERE, vector), max_tokens=4)
    whole = [prompt[:3] + reply[:-1] for prompt, reply in zip(PROMPTS, replies, strict=True)]

    def likeliest(change):
        return [plain_logits(tokens, change)[2:].argmax(-1).tolist() for tokens in whole]

    assert likeliest(lambda x: x + vector) == replies != likeliest(lambda x: x)


def test_steered_samples_follow_the_seed_and_the_softmax():
    model, vector = tiny.load("gpt2"), VECTORS[0]

    def sample(seed):
        options = {"max_tokens": 1, "temperature": 0.5, "seed": seed}
        return np.ravel(model.generate([PROMPTS[1]] * 2000, ji.add(WHERE, vector), **options))

    drawn = sample(0)
    assert (drawn == sample(0)).all() and (drawn != sample(1)).any()
    weights = np.exp(plain_logits(PROMPTS[1], lambda x: x + vector)[-1] / 0.5)
    expected = 2000 * weights / weights.sum()
    assert (abs(np.bincount(drawn, minlength=101) - expected) < 4 * expected**0.5 + 2).all()


@pytest.mark.parametrize(
    ("where", "message"),
    [(WHERE, "one position"), (ji.at("z", position=-1) | ji.at("q", position=-1), "one site")],
)
def test_a_vector_needs_one_site_and_position(where, message):
    with pytest.raises(ji.InputError, match=message):
        ji.steering_vector(tiny.load("gpt2"), where, toward=PROMPTS, away_from=SOURCES)
