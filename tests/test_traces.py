"""Sentences as spans, and resampling from each sentence, on a tiny model that reads any text."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import jaxinterp as ji
from jaxinterp.eval.intervals import difference, wilson

pytestmark = pytest.mark.filterwarnings("ignore:.*were cut off")

TEMPLATE = "{{ bos_token }}{% for m in messages %}Q: {{ m.content }}\n{% endfor %}A:"
TASK, REPLY = ji.eval.Task("Add up:", 46), " Hm. So 46. Ok"
KEPT = ["", " Hm. ", " Hm. So 46. ", REPLY]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokens are bytes, but for ". " and ".\\n", which lie across the ends of sentences."""
    folder = tmp_path_factory.mktemp("traces") / "model"
    shutil.copytree(tiny.folder("llama"), folder)
    letters = [chr(code) for code in range(33, 127) if chr(code) not in "`~"]
    pieces = ["<pad>", "<s>", "</s>", *letters, "Ġ", "Ċ", ".Ġ", ".Ċ", "Ã", "©"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(".", "Ġ"), (".", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    config |= {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return ji.load(folder)


@pytest.mark.parametrize(
    "parts",
    [
        ["It is 3.5 kg.", " Is it?", " Yes!"],
        ["Dr. Li, e.g. Ann, has 3 oz. of U.S. tea.", " Good."],
        ["Steps:\n\n", "1. Add 2.\n", "2. Halve it.", " Then stop.\n"],
        ["Do this: 1. Add.", " 2. Halve."],
        ["**Step 1.** Add.  \n", "  - x = 3.", " y = 4."],
        ["\n\nSo 5! = 120.\n$$\n", "x\n$$"],
        ['He said "no."', " Wait...", " It is **7.**", " Done."],
        ["是三。", "对吗\uff1f\n", "对。"],
        [],
    ],
)
def test_sentences(parts):
    assert ji.eval.sentences("".join(parts)) == parts


def named_texts(model, prompts, row=0):
    ids = np.array(model.tokenize(prompts)[row])
    names = prompts.positions | prompts.spans
    return {name: model.tokenizer.decode(ids[np.r_[at[row]]]) for name, at in names.items()}


def test_spans_hold_each_token_once_and_the_prompts_keep_their_names(model):
    texts = pd.Series(["Ann has 2:", "Is Bo in?"], index=["x", "y"])
    asked = ji.Prompts(texts, {"last": -1, "third": 3}, spans={"who": ["Ann", "Bo"]})
    prompts = ji.Prompts.with_replies(model, asked, [" No. No. No. Hé", " A 3.5.\nCé\nD? E"])
    first, second = (list(named_texts(model, prompts, row).values()) for row in (0, 1))
    assert first == [":", "n", "Ann", " No. ", "No. ", "No. ", "Hé"]
    assert second == ["?", " ", "Bo", " A 3.5.\n", "Cé\n", "D?", " E"]
    assert model.tokenize(prompts)[0] == model.tokenize("Ann has 2: No. No. No. Hé")[0]
    assert prompts.labels.tolist() == ["x", "y"]


def test_a_later_bos_moves_no_span(model):
    prompts = ji.Prompts.with_replies(model, ji.Prompts("Hi:", {"h": 0}, bos=False), " A b. C")
    opened = ji.Prompts(prompts.items, prompts.positions, spans=prompts.spans, bos=True)
    assert model.tokenize(opened) == [[1, *model.tokenize(prompts)[0]]]
    assert named_texts(model, opened) == {"h": "H", "sentence0": " A b. ", "sentence1": "C"}


def test_conversations_have_one_bos_and_keep_their_index(model):
    chats = pd.Series([[{"role": "user", "content": "Hi"}]], index=[7])
    prompts = ji.Prompts.with_replies(model, chats, [[" One, ", "two"]])
    assert model.tokenizer.decode(model.tokenize(prompts)[0]) == "<s>Q: Hi\nA: One, two"
    assert named_texts(model, prompts) == {"sentence0": " One,", "sentence1": " two"}
    assert prompts.labels.tolist() == [7]


def test_only_sentences_that_every_reply_has_are_named(model):
    with pytest.warns(UserWarning, match="from 1 to 2 sentences") as caught:
        prompts = ji.Prompts.with_replies(model, ["a:", "b:"], [" Yes. No.", " Yes."])
    assert list(prompts.spans) == ["sentence0"] and caught[0].filename == __file__


@pytest.mark.parametrize(
    ("prompts", "replies", "message"),
    [
        (["a:", "b:"], [" x"], "1 given for 2 prompts"),
        ("a:", " ", "Give some text"),
        ("a:", [[4, 5]], "Give some text"),
        ("a:", " x ~", "The tokenizer reads the reply"),
        (ji.Prompts("a:", {"sentence0": 0}), " x", "already define 'sentence0'"),
        (pd.Series(["a:", "b:"]), pd.Series([" x", " y"], [1, 0]), "another order"),
    ],
)
def test_bad_replies_are_refused(model, prompts, replies, message):
    with pytest.raises(ji.InputError, match=message):
        ji.Prompts.with_replies(model, prompts, replies)


@pytest.mark.slow
@pytest.mark.parametrize(("site", "edit"), [("scores", ji.add), ("pattern", ji.scale)])
def test_a_knockout_sweep_equals_a_loop_over_token_indices(model, site, edit):
    texts, replies = ["Add up:", "Sum:"], [" Hm. Hm. Ok", " A b c.\nD e. F"]
    keys = [[range(8, 12), range(12, 15), range(15, 17)], [range(5, 12), range(12, 16), [16]]]
    prompts, metric = ji.Prompts.with_replies(model, texts, replies), ji.metrics.log_prob("!?")
    value = -1e9 if site == "scores" else 0.0
    over = {"sentence": {name: ji.at(site, key_position=name) for name in prompts.spans}}
    swept = ji.sweep(model, prompts, edit(ji.at(site), value), over=over, metric=metric)
    for row, number in np.ndindex(2, 3):
        block = edit(ji.at(site, key_position=keys[row][number]), value)
        expected = ji.measure(model, texts[row] + replies[row], block, metric=metric).item()
        assert swept[number, row].item() == pytest.approx(expected, abs=1e-4)
    assert abs(swept - swept.baseline).min() > 1e-3


def ending_at_once(model):
    """An edit under which the model always chooses its end-of-text token."""
    unembedding = np.asarray(model.weight("W_U").unwrap("embed", "vocab"))
    return ji.patch(ji.at("final_norm"), 1e3 * unembedding[:, model.tokenizer.eos_token_id])


@pytest.fixture(scope="module")
def planted(model):
    reply = " Hm $x_$. The answer is 45. No, the answer is 46."
    return ji.eval.resample(model, TASK, reply, ending_at_once(model), samples=10)


def test_an_answer_in_the_kept_sentences_counts(planted):
    assert planted.output[:, 0].values.tolist() == ["", *np.cumsum(planted.text.values)]
    assert planted.n_unparseable.values.tolist() == [10, 10, 0, 0]
    assert planted.n_wrong.values.tolist() == [0, 0, 10, 0]
    assert planted.importance.values.tolist() == [0, 0, 1]
    assert planted.low[3] == pytest.approx(0.7225, abs=1e-4)
    assert (planted.importance_low > 0).values.tolist() == [False, False, True]


def test_the_interval_of_a_difference_is_newcombes():
    # The first example of Newcombe (1998), by his method 10.
    interval = difference(wilson(56, 70), wilson(48, 80))
    assert interval == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)


def test_the_picture_keeps_text_as_text(planted):
    figure = ji.plot.resampling(planted, title="$x_$")
    assert figure._repr_png_()  # as mathematics, "$x_$" would raise
    assert figure.axes[0].get_yticklabels()[1].get_text() == r"Hm \$x_\$. [0]"
    part = ji.plot.resampling(planted.sel(sentence=[2]))
    assert part.axes[0].collections[1].get_offsets()[:, 0].tolist() == [0, 1]


def greedy(model, *edits):
    result = ji.eval.resample(model, TASK, REPLY, *edits, samples=1, temperature=0, max_tokens=20)
    return result.output[:, 0].values.tolist()


def looped(model, edits_of):
    """Continue each kept part as a prompt, under `edits_of` the indices of its kept tokens."""
    start = len(model.tokenize(TASK.prompt)[0])
    for kept in KEPT:
        end = len(model.tokenize(TASK.prompt + kept)[0])
        edits = edits_of(list(range(start, end)))
        yield kept + model.generate(TASK.prompt + kept, edits, max_tokens=20 - end + start)[0]


@pytest.mark.slow
def test_greedy_replies_are_those_of_a_loop(model):
    assert greedy(model) == list(looped(model, lambda _: []))


def where(position):
    return ji.at("resid_post", layer=0, position=position)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["generated", "last", "prompt", "source", "apply"])
def test_an_edit_means_the_same_at_every_k(model, kind):
    push = np.random.default_rng(0).normal(size=32).astype(np.float32) * 3
    recorded = model.record("Sum it:", where(-1))
    given, by_index = {
        "generated": (
            ji.add(where("generated"), push),
            lambda kept: ji.add(where([*kept, "generated"]), push),
        ),
        "last": (ji.add(where(-1), push), lambda _: ji.add(where(7), push)),
        "prompt": (ji.scale(where("prompt"), -1.0), lambda _: ji.scale(where(range(8)), -1.0)),
        "source": (
            ji.patch(where(-1), "Sum it:"),
            lambda _: ji.patch(where(7), np.asarray(recorded.unwrap("prompt", "embed"))[0]),
        ),
        "apply": (
            ji.apply(where("generated"), lambda x: -x.untag("prompt").sum()),
            lambda kept: ji.scale(where([*kept, "generated"]), -1.0),
        ),
    }[kind]
    assert greedy(model, given) == list(looped(model, by_index)) != greedy(model)


@pytest.mark.slow
def test_samples_are_drawn_and_graded_as_a_loop_would(model):
    stop = list("aeiuxyz")
    result = ji.eval.resample(model, TASK, REPLY, samples=8, max_tokens=20, stop=stop, seed=3)
    drawn = model.generate([TASK.prompt] * 32, max_tokens=20, temperature=1.0, stop=stop, seed=3)
    assert result.output[0].values.tolist() == drawn[::4]
    for (k, sample), output in np.ndenumerate(result.output.values):
        assert output.startswith(KEPT[k])
        assert result.status[k, sample] in ("cut_off", ji.eval.grade(output, 46).status)
    assert 0 < result.n_cut_off.sum() < 32
    assert (result.accuracy == (result.status == "correct").mean("sample")).all()


@pytest.mark.parametrize(
    ("reply", "options", "message"),
    [
        (REPLY, {"max_tokens": 12}, "has 12 tokens"),
        (REPLY, {"stop": "So"}, "`stop` string"),
        (" Hm.</s> So", {}, "end-of-text"),
        (REPLY, {"temperature": 0}, "would be the same"),
    ],
)
def test_what_cannot_be_resampled_is_refused(model, reply, options, message):
    with pytest.raises(ji.InputError, match=message):
        ji.eval.resample(model, TASK, reply, **options)
