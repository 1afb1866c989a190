"""Path patching against the several passes that define it, in NumPy."""

import numpy as np
import pytest
import tiny
from language import one_shape
from plain import Plain, log_softmax

import jaxinterp as ji
from jaxinterp.circuits import path_patch

# Unequal lengths, and sources that share a prefix with their prompts.
TOKENS = [[5, 17, 42, 8, 99, 23], [61, 2, 77, 30]]
OTHERS = [[5, 17, 11, 64, 99, 3], [61, 50, 9, 30]]
PROMPTS = ji.Prompts(TOKENS, positions={"subject": [3, 1]})
SOURCES = ji.Prompts(OTHERS, positions={"subject": [3, 1]})
ANSWERS, DISTRACTORS = [7, 70], [13, 31]
METRIC = ji.metrics.logit_diff(ANSWERS, DISTRACTORS)
ALL = np.s_[:]


@pytest.fixture(scope="module", autouse=True)
def tiles_of_one_shape():
    with one_shape.tiles():
        yield


def several_passes(plain, tokens, source, senders, receivers, through_mlps=False, following=()):
    """Logits, for senders and receivers given as {(site, layer): index into [position, ...]}."""
    whole = [*tokens, *following]
    base, other, noted = plain.cache(whole), plain.cache([*source, *following]), {}

    def first(site, layer, value):
        noted[site, layer] = value
        if site == "z" or (site == "mlp_post" and not through_mlps):
            value = base[site, layer]
        if (site, layer) in senders:
            value, index = value.copy(), senders[site, layer]
            value[index] = other[site, layer][index]
        return value

    def second(site, layer, value):
        if (site, layer) in receivers:
            value, index = value.copy(), receivers[site, layer]
            value[index] = noted[site, layer][index]
        return value

    plain.logits(whole, first)
    return plain.logits(whole, second)


def logit_diffs(plain, senders, receivers, **options):
    last = [
        several_passes(plain, tokens, source, senders, receivers, **options)[-1]
        for tokens, source in zip(TOKENS, OTHERS, strict=True)
    ]
    return [x[a] - x[d] for x, a, d in zip(last, ANSWERS, DISTRACTORS, strict=True)]


def check(found, expected):
    np.testing.assert_allclose(found, expected, atol=5e-5)
    assert np.abs(expected - found.baseline.values).max() > 5e-3


# One of each wiring and each norm of queries and keys. The last has windows too.
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gptj", "olmo2", "gemma3_text"])
def test_heads_and_mlps_to_every_kind_of_receiver(family):
    model = tiny.load(family)
    plain, heads = Plain(model), [(layer, head) for layer in range(3) for head in range(4)]
    cells = {f"{i}.{h}": ji.at("z", layer=i, head=h) for i, h in heads}
    cells |= {f"mlp{i}": ji.at("mlp_out", layer=i) for i in range(3)}
    senders = [{("z", i): np.s_[:, h]} for i, h in heads] + [
        {("mlp_out", i): ALL} for i in range(3)
    ]
    edit = ji.patch(ji.at("z") | ji.at("mlp_out"), source=SOURCES)
    to = ji.at("q", layer=[1, 2], head=3) | ji.at("k", layer=[1, 2], head=0)
    to |= ji.at("v", layer=[1, 2], head=-1) | ji.at("mlp_post", layer=[1, 2], neuron=range(24))
    parts = {"q": np.s_[:, 3], "k": np.s_[:, 0], "v": np.s_[:, -1], "mlp_post": np.s_[:, :24]}
    receivers = {(site, layer): index for site, index in parts.items() for layer in (1, 2)}
    for given, by_hand in ((to, receivers), ("logits", {("final_norm", None): ALL})):
        if given == "logits" and family not in ("gpt_neox", "olmo2"):
            continue
        found = path_patch(model, PROMPTS, edit, to=given, over={"k": cells}, metric=METRIC)
        check(found, np.array([logit_diffs(plain, sender, by_hand) for sender in senders]))
        np.testing.assert_allclose(found.baseline, logit_diffs(plain, {}, {}), atol=5e-5)


def test_paths_through_mlps_in_many_small_tiles():
    model = tiny.load("gpt2")
    edit, to = ji.patch(ji.at("z"), source=SOURCES), ji.at("q", layer=2, head=1, position=-1)
    options = {"over": ("layer", "head"), "metric": METRIC, "through_mlps": True, "memory": 1}
    found = path_patch(model, PROMPTS, edit, to=to, **options)
    plain, receivers = Plain(model), {("q", 2): np.s_[-1, 1]}
    expected = [
        [
            logit_diffs(plain, {("z", i): np.s_[:, h]}, receivers, through_mlps=True)
            for h in range(4)
        ]
        for i in range(3)
    ]
    assert found.dims == ("layer", "head", "prompt")
    check(found, np.array(expected))
    assert (found.sel(layer=2) == found.baseline).all()


def test_positions_and_answers_of_several_tokens():
    model, answers = tiny.load("llama"), [[7, 8, 9], [70, 71]]
    edit, to = ji.patch(ji.at("embed"), source=SOURCES), ji.at("v", layer=1, head=0)
    found = path_patch(
        model, PROMPTS, edit, to=to, over="position", metric=ji.metrics.log_prob(answers)
    )
    plain, expected = Plain(model), np.full((6, 2), np.nan)
    for row, (tokens, source, answer) in enumerate(zip(TOKENS, OTHERS, answers, strict=True)):
        for position in range(-len(tokens), 0):
            senders, receivers = {("embed", None): position + len(tokens)}, {("v", 1): np.s_[:, 0]}
            logits = several_passes(
                plain, tokens, source, senders, receivers, following=answer[:-1]
            )
            scored = log_softmax(logits[len(tokens) - 1 :])
            expected[position, row] = scored[np.arange(len(answer)), answer].sum()
    np.testing.assert_allclose(found, expected, atol=5e-5)
    assert np.nanmax(np.abs(expected - found.baseline.values)) > 5e-3


def test_neurons_at_a_named_position_with_a_source_of_another_length():
    model, longer = tiny.load("llama"), [[1, *tokens] for tokens in OTHERS]
    source = ji.Prompts(longer, positions={"subject": [4, 2]})
    senders = ji.at("mlp_post", layer=0, neuron=[3, 40], position="subject")
    to = ji.at("mlp_post", layer=1, position="subject")
    edit = ji.patch(senders, source=source)
    found = path_patch(model, PROMPTS, edit, to=to, over="neuron", metric=ji.metrics.kl())
    plain, expected = Plain(model), np.zeros((2, 2))
    for row, place in enumerate((3, 1)):
        base, cache = log_softmax(plain.logits(TOKENS[row])[-1]), plain.cache(TOKENS[row])
        change = plain.cache(longer[row])["mlp_post", 0][place + 1] - cache["mlp_post", 0][place]
        for i, neuron in enumerate((3, 40)):
            # The receiver reads its usual stream, plus this one neuron's change.
            w, x = plain.blocks[1], cache["resid_mid", 1][place]
            x = plain.norm(w, "mlp_norm", x + change[neuron] * plain.blocks[0]["down"][neuron])
            post = cache["mlp_post", 1].copy()
            post[place] = x @ w["gate"] / (1 + np.exp(-x @ w["gate"])) * (x @ w["up"])
            logits = plain.logits(TOKENS[row], replacing("mlp_post", 1, post))
            expected[i, row] = np.exp(base) @ (base - log_softmax(logits[-1]))
    np.testing.assert_allclose(found, expected, atol=2e-6)
    assert expected.max() > 2e-5


def replacing(site, layer, new):
    return lambda at, index, value: new if (at, index) == (site, layer) else value


@pytest.mark.parametrize(
    "metric",
    [
        ji.metrics.loss(),
        ji.metrics.indirect_effect(ANSWERS, DISTRACTORS),
        ji.metrics.next_token(lambda logits: logits[{"vocab": 3}]),
    ],
    ids=lambda metric: metric.name,
)
def test_the_last_mlp_has_no_path_but_the_direct_one(metric):
    model, edit = tiny.load("llama"), ji.zero(ji.at("mlp_out", layer=2))
    found = path_patch(model, PROMPTS, edit, to="logits", over="layer", metric=metric)
    plain, expected = Plain(model), []
    for tokens, answer, other in zip(TOKENS, ANSWERS, DISTRACTORS, strict=True):
        logits = plain.logits(tokens, replacing("mlp_out", 2, 0))
        ratio = np.exp(log_softmax(logits[-1]) - log_softmax(plain.logits(tokens)[-1]))
        by_name = {
            "loss": -log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]].mean(),
            "indirect_effect": (ratio[other] + 1 / ratio[answer]) / 2 - 1,
            "next_token": logits[-1, 3],
        }
        expected.append(by_name[metric.name])
    check(found, np.array([expected]))


def test_senders_after_every_receiver_give_the_baseline():
    model, edit = tiny.load("llama"), ji.zero(ji.at("mlp_out", layer=2))
    found = path_patch(model, PROMPTS, edit, to=ji.at("k", layer=1), over="layer", metric=METRIC)
    np.testing.assert_allclose(found[0], logit_diffs(Plain(model), {}, {}), atol=5e-5)


@pytest.mark.parametrize(
    ("edit", "to", "message"),
    [
        (ji.zero(ji.at("resid_pre")), "logits", "cannot start at 'resid_pre'"),
        (ji.apply(ji.at("z"), lambda z: z * 2), "logits", "cannot take apply"),
        (ji.zero(ji.at("z")), ji.at("mlp_pre"), "cannot end at 'mlp_pre'"),
        (ji.zero(ji.at("z")), "logit", "cannot end at 'logit'"),
        (ji.zero(ji.at("z")), (9, 9), "Expected a selection"),
        (ji.zero(ji.at("z")), ji.at("k", head=3), "2 key/value heads"),
        (ji.zero(ji.at("z")), ~ji.at("q"), "selects nothing"),
        (ji.patch(ji.at("z"), source=[[1, 2], [3, 4]]), "logits", "differ in length"),
    ],
)
def test_bad_input_is_refused(edit, to, message):
    with pytest.raises(ji.InputError, match=message):
        path_patch(tiny.load("llama"), PROMPTS, edit, to=to, over="layer", metric=METRIC)
