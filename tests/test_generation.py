"""Sampling's cut-offs, and what is recorded while generating."""

import numpy as np
import pytest
import tiny
from plain import Plain

import jaxinterp as ji

PROMPTS = [[5, 9, 2, 77, 31, 8], [60, 3, 14]]
VECTOR = np.random.default_rng(0).normal(size=32)
STEER = ji.add(ji.at("resid_pre", layer=1, position="generated"), VECTOR)
SAMPLED = {"max_tokens": 5, "temperature": 1.0, "seed": 3}


def steered_cache(model, prompt, reply):
    cache = {}

    def hook(site, layer, value):
        if (site, layer) == ("resid_pre", 1):
            value[len(prompt) :] += VECTOR
        return cache.setdefault((site, layer), value)

    Plain(model).logits(prompt + reply, hook)
    return cache


@pytest.fixture(scope="module")
def ending():
    """A model that ends the first prompt's steered sample after 2 tokens, and not the other's."""
    model = tiny.load("llama")
    first, second = model.generate(PROMPTS, STEER, **SAMPLED)
    assert first[2] not in first[:2] + second
    return ji.Model(model.network, end_ids=[first[2]]), [first[:2], second]


def test_a_seed_gives_the_samples_of_the_first_release():
    assert tiny.load("llama").generate(PROMPTS, **SAMPLED) == [
        [2, 63, 90, 40, 79],
        [15, 5, 69, 97, 81],
    ]


@pytest.mark.parametrize(("top_k", "top_p"), [(4, None), (None, 0.3), (9, 0.6), (None, 1e-9)])
def test_samples_follow_the_softmax_of_the_tokens_that_are_kept(top_k, top_p):
    model = tiny.load("llama")
    weights = np.exp(Plain(model).logits(PROMPTS[1])[-1] / 0.7)
    ranked, kept = np.argsort(-weights)[:top_k], []
    while ranked[len(kept) :].size and weights[kept].sum() < (top_p or 1) * weights[ranked].sum():
        kept.append(ranked[len(kept)])
    options = {"max_tokens": 1, "temperature": 0.7, "top_k": top_k, "top_p": top_p}
    drawn = np.ravel(model.generate([PROMPTS[1]] * 2000, **options))
    assert set(drawn) == set(kept)
    expected = 2000 * weights[kept] / weights[kept].sum()
    assert (abs(np.bincount(drawn)[kept] - expected) < 4 * expected**0.5).all()


def test_a_cutoff_with_no_temperature_is_greedy_and_says_so():
    model = tiny.load("llama")
    with pytest.warns(UserWarning, match="temperature=0") as caught:
        found = model.generate(PROMPTS, max_tokens=5, top_p=0.9)
    assert caught[0].filename == __file__
    assert found == model.generate(PROMPTS, max_tokens=5)


def test_the_reply_is_recorded_to_its_last_token_and_no_further(ending):
    model, replies = ending
    where = ji.at("mlp_post", layer=[2, 1], neuron=7, position="generated")
    texts, values = model.generate(PROMPTS, STEER, record=where, **SAMPLED)
    assert texts == replies
    expected = np.zeros((2, 2, 5))
    for row, (prompt, reply) in enumerate(zip(PROMPTS, replies, strict=True)):
        cache = steered_cache(model, prompt, reply)
        expected[:, row, : len(reply)] = [cache["mlp_post", n][len(prompt) :, 7] for n in (2, 1)]
    np.testing.assert_allclose(values.unwrap("layer", "prompt", "position"), expected, atol=1e-4)
    _, labelled = model.generate(PROMPTS, STEER, record=where, labelled=True, **SAMPLED)
    assert labelled.token.values[0].tolist() == [*map(str, replies[0]), "", "", ""]
    assert labelled.position.values.tolist() == [0, 1, 2, 3, 4]
    assert labelled.sel(layer=1).count("position").values.tolist() == [2, 5]


def test_whole_texts_their_keys_and_the_prompts_own_positions(ending):
    model, replies = ending
    prompts = ji.Prompts(PROMPTS, {"second": 1}, spans={"rest": [range(2, 6), range(2, 3)]})
    where = ji.at("pattern", layer=2) | ji.at("z", layer=2, position=[-1, "second", 0, "rest"])
    where |= ji.at("scores", layer=2, position="generated")
    _, found = model.generate(prompts, STEER, record=where, labelled=True, **SAMPLED)
    for row, (prompt, reply) in enumerate(zip(PROMPTS, replies, strict=True)):
        cache, length = steered_cache(model, prompt, reply), len(prompt)
        own = {site: values.sel(prompt=row) for site, values in found.items()}
        own = {site: values.dropna("position", how="all") for site, values in own.items()}
        pattern = own["pattern"].dropna("key_position")
        np.testing.assert_allclose(pattern, cache["pattern", 2], atol=1e-4)
        scores = np.exp(own["scores"].dropna("key_position"))
        weights = scores / scores.sum("key_position")
        np.testing.assert_allclose(weights, cache["pattern", 2][length:], atol=1e-4)
        places = [length - 1, 1, 0, *range(2, length)]
        np.testing.assert_allclose(own["z"], cache["z", 2][places], atol=1e-4)


def test_generated_tokens_are_labelled_from_the_first_beside_other_positions(ending):
    where = ji.at("z", layer=2, position=[-1, "generated"])
    _, found = ending[0].generate(PROMPTS, STEER, record=where, labelled=True, **SAMPLED)
    assert found.position.values.tolist() == ["-1", *(f"generated[{n}]" for n in range(5))]
    assert found.token.sel(position="generated[0]").values.tolist() == [
        str(reply[0]) for reply in ending[1]
    ]


def test_the_lens_reads_each_next_token_off_the_recording():
    model, where = ji.load("embedded"), ji.at("resid_post", layer=3, position="generated")
    texts, stream = model.generate(["7*8=56", "12+34="], record=where, max_tokens=4)
    best = ji.lens.residual(model, stream, top=1).squeeze("rank")
    assert texts == ["", "46"] and best.count("position").values.tolist() == [0, 1]
    assert best.token.values[1, 0] == "</s>"


@pytest.mark.parametrize(("stop", "tokens"), [("+", 1), (list("0123456789"), 0)])
def test_a_stop_string_is_not_recorded(stop, tokens):
    where = ji.at("mlp_post", layer=0, neuron=0, position="generated")
    [text], values = ji.load("embedded").generate(
        "50+", stop=stop, record=where, labelled=True, max_tokens=4
    )
    assert "".join(values.token.values[0]) == text and values.count() == tokens


def test_a_mean_that_misses_the_reply_is_refused_and_its_advice_works():
    model, where = tiny.load("llama"), ji.at("mlp_out", layer=1)
    with pytest.raises(ji.InputError, match=r"position='prompt'.*position='generated'"):
        model.generate(PROMPTS, ji.mean(where, PROMPTS), max_tokens=5)
    later, last, own = (ji.at("mlp_out", layer=1, position=p) for p in ("generated", -1, "prompt"))
    alone = model.generate(PROMPTS, ji.mean(own, PROMPTS), max_tokens=5)
    assert model.generate(PROMPTS, ji.mean(where & ~later, PROMPTS), max_tokens=5) == alone
    edit = ji.mean(later, model.record_mean(PROMPTS, last))
    _, values = model.generate(PROMPTS, edit, max_tokens=5, record=later)
    expected = np.mean([Plain(model).cache(prompt)["mlp_out", 1][-1] for prompt in PROMPTS], 0)
    assert abs(values.unwrap("prompt", "position", "embed") - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "top_k=0"),
        ({"top_k": 0.5}, "top_k=0.5"),
        ({"top_p": 0}, "top_p=0"),
        ({"top_p": float("nan")}, "top_p=nan"),
        ({"top_p": 90}, "at most 1"),
        ({"labelled": True}, "record="),
        ({"record": True}, "Expected a selection"),
        ({"record": ji.at("z", layer=9)}, "layer=9"),
        ({"record": ji.at("z", position=4)}, "out of range for prompt 1"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(options, message):
    model = tiny.load("llama")
    with tiny.compiles() as compiled, pytest.raises(ji.InputError, match=message):
        model.generate(PROMPTS * 9, max_tokens=2, **options)
    assert compiled == []
