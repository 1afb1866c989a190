"""Tokenizers as real models ship them: their settings, their pieces and their padding."""

import json
import shutil
import sys

import numpy as np
import pytest
import tiny
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import jaxinterp as ji
from jaxinterp.loading import sources, tokens
from jaxinterp.loading.networks import card_spec, load_tokenizer
from jaxinterp.loading.tokens import Codec

EMBEDDED = sources.local_folder("embedded") / "step6000"
BOS, EOS = 526, 527
TEXTS = ["12+34=", "1+2+3="]


@pytest.fixture(scope="module")
def model():
    return ji.load("embedded")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EMBEDDED, tmp_path / "model")


def update(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def set_template(folder, template):
    inner = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = [("<s>", BOS), ("</s>", EOS)]
    inner.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    inner.save(str(folder / "tokenizer.json"))


def codec_of(inner, **special):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, **special)
    return Codec(tiny.load("llama").spec, tokenizer)


def byte_level(*, trim=False):
    """One token a byte, but for の with the first byte of 首, and for a space with an i."""
    merges = [("ã", "ģ"), ("ãģ", "®"), ("ãģ®", "é"), ("Ġ", "i")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    inner.normalizer = normalizers.NFC()
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.post_processor = processors.ByteLevel(trim_offsets=trim)
    inner.decoder = decoders.ByteLevel()
    return inner


def sentencepiece():
    """Made as Llama 2's is."""
    pieces = ["<unk>", "▁", "i", "s", "7", "is", "▁is", "▁▁", "▁s", "<0x37>", "<0xE9>", "▁7s"]
    merges = [("i", "s"), ("▁", "is"), ("▁", "s")]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    inner = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return codec_of(inner, unk_token="<unk>")


@pytest.mark.parametrize(("template", "opening"), [("<s> $A </s>", [BOS]), ("$A </s>", [])])
def test_what_a_tokenizer_appends_is_not_part_of_a_prompt(model, folder, template, opening):
    set_template(folder, template)
    appending, [plain] = ji.load(folder), model.tokenize("12+34=", bos=False)
    assert appending.tokenize(["12+34=", "12+34=</s>"]) == [
        opening + plain,
        [*opening, *plain, EOS],
    ]
    assert appending.tokenize("<s>12+34=") == [[BOS, *plain]]
    found = ji.measure(appending, "12+34=", metric=ji.metrics.log_prob("46"), bos=True)
    np.testing.assert_allclose(found, -0.001, atol=1e-3)


def test_add_bos_token_counts_though_only_the_tokenizer_config_has_it(model, folder):
    set_template(folder, "$A")
    assert ji.load(folder).tokenize(TEXTS) == model.tokenize(TEXTS, bos=False)
    update(folder / "tokenizer_config.json", add_bos_token=True)
    assert ji.load(folder).tokenize(TEXTS) == model.tokenize(TEXTS)


def test_tokenizer_files_that_disagree_on_dropping_the_bos_get_a_warning(model, folder):
    update(folder / "tokenizer_config.json", add_bos_token=False)
    with pytest.warns(UserWarning, match="bos=False"):
        assert ji.load(folder).tokenize(TEXTS) == model.tokenize(TEXTS)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_byte_level_tokenizer_that_is_called_llamas_keeps_its_spaces(tmp_path, family):
    inner = byte_level()  # as the DeepSeek-R1 distills have it
    inner.add_special_tokens(["<s>"])
    inner.save(str(tmp_path / "tokenizer.json"))
    shutil.copy(tiny.folder(family) / "config.json", tmp_path)
    settings = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(tmp_path)("it is 4")["input_ids"] == inner.encode("<s>it is 4").ids


def test_a_sentencepiece_file_that_does_not_load_names_that_package(folder, monkeypatch):
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    update(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(ji.InputError, match="pip install sentencepiece"):
        ji.load(folder)


def test_a_checkpoint_uses_the_tokenizer_of_its_run(model, tmp_path, monkeypatch):
    run = tmp_path / "run"
    shutil.copytree(EMBEDDED, run, ignore=shutil.ignore_patterns("config.json", "model.*"))
    without_tokenizer = shutil.ignore_patterns("tokenizer*")
    shutil.copytree(EMBEDDED, run / "final", ignore=without_tokenizer)
    assert ji.load(run / "final").tokenizer is None  # nothing says that the two belong together
    shutil.copytree(EMBEDDED, run / "checkpoint-500", ignore=without_tokenizer)
    monkeypatch.chdir(run / "checkpoint-500")
    for name, revision in [
        (".", None),
        (run, None),
        (run, "checkpoint-500"),
        (run / "final", None),
    ]:
        assert ji.load(name, revision=revision).tokenize(TEXTS) == model.tokenize(TEXTS)


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize(
    ("text", "part", "token"),
    [
        ("aの首b", "の", 1),  # a, の and a byte, a byte, a byte, b
        ("aの首b", "首", 3),
        ("a 首b", "a ", 1),
        ("ab it", "b ", 2),
        ("ab it", "ab", 1),
        ("ae\u0301b", "e\u0301", 2),  # composed into the two bytes of é
    ],
)
def test_a_substring_stands_for_the_token_that_holds_its_last_byte(text, part, token, trim):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_level(trim=trim))
    coder = Codec(card_spec("openai-community/gpt2"), tokenizer)
    assert coder.batch(ji.Prompts(text, {"it": part})).names["it"] == [token]


def test_a_substring_that_ends_in_a_dropped_space_stays_with_its_own_token(model):
    batch = Codec(model.spec, model.tokenizer).batch(ji.Prompts("12 + 34 =", {"a": "12 "}))
    assert batch.tokens[0, batch.names["a"][0]] == 12


def test_every_token_has_a_label_of_its_own_and_is_found_by_it():
    coder = sentencepiece()
    labels = coder.labels(range(13))
    assert labels[1:8] == [" ", "i", "s", "7", "is", " is", "  "]
    assert labels[9:] == ["<0x37>", "<0xE9>", " 7s", "<unused 12>"]
    assert coder.named(labels) == list(range(13))
    assert coder.named(["▁is"]) == [6]
    with pytest.raises(ji.InputError, match=r"'77' is 3 tokens, \[' ', '7', '7'\]"):
        coder.named(["77"])
    with pytest.raises(ji.InputError, match="not in this model's vocabulary"):
        coder.named(["x"])


def test_the_lens_tells_sentencepiece_tokens_apart_and_finds_a_digit():
    model = ji.Model(tiny.load("llama").network, sentencepiece().tokenizer)
    found = ji.lens.neurons(model, 0, 0, tokens=["7", " is", 2, "is"])
    assert found["vocab"].values.tolist() == [4, 6, 2, 5]
    assert found["token"].values.tolist() == ["7", " is", "i", "is"]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_generation_ends_at_every_end_token_that_the_configs_name(folder, file):
    update(folder / "tokenizer_config.json", eos_token="<unk>")
    update(folder / "config.json", eos_token_id=46)  # stale, if there is a generation config
    (folder / "generation_config.json").write_text("{}")
    update(folder / file, eos_token_id=[528, EOS])
    model = ji.load(folder)
    assert model.generate("12+34=", max_tokens=4) == ["46"]
    assert sources.plan(sources.open_source(folder, None)).end_ids == model.randomized()._end_ids
    ids = model.tokenize("12+34=")
    (folder / "tokenizer.json").unlink()
    assert ji.load(folder).generate(ids, max_tokens=4) == [[46]]


def test_a_stop_string_cuts_ids_where_it_cuts_text(folder):
    update(folder / "tokenizer_config.json", eos_token="<unk>")
    update(folder / "config.json", eos_token_id=None)
    model = ji.load(folder)
    ids = model.tokenize("12+34=")
    assert model.generate(ids, max_tokens=4) == [[46, EOS, EOS, EOS]]
    for stop, text, kept in [("</s></s>", "46", [46]), ("></", "46</s", [46]), ("6<", "4", [])]:
        assert model.generate("12+34=", max_tokens=4, stop=stop) == [text]
        assert model.generate(ids, max_tokens=4, stop=stop) == [kept]


def test_parts_of_characters_are_labelled_by_their_bytes():
    labels = codec_of(byte_level()).labels(range(260))
    assert labels[256:] == [r"\xe3\x81", "の", r"の\xe9", " i"] and len(set(labels)) == 260


def test_a_huge_text_is_refused_after_reading_only_its_start(model, monkeypatch):
    read, tokenize = [], type(model.tokenizer).__call__

    def counting(self, texts, **options):
        read.extend(map(len, texts))
        return tokenize(self, texts, **options)

    monkeypatch.setattr(type(model.tokenizer), "__call__", counting)
    with pytest.raises(ji.InputError, match=r"2,000,000 characters.*context is 64"):
        model.tokenize("1+" * 10**6)
    with pytest.raises(ji.InputError, match="context is 64"):
        ji.measure(model, "1+", metric=ji.metrics.log_prob("1+" * 10**6))
    assert sum(read) < 3 * tokens.CHUNK
    assert model.tokenize("1" + " " * 10**5 + "+2") == model.tokenize("1+2")  # long, but it fits


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("padding", [{"padding": True}, {"padding": "max_length", "max_length": 9}])
def test_padded_ids_with_their_mask_are_the_texts(model, side, padding):
    padded = model.tokenizer(TEXTS, padding_side=side, return_tensors="np", **padding)
    masked = ji.Prompts(padded["input_ids"], {"last": -1}, attention_mask=padded["attention_mask"])
    assert model.tokenize(masked) == model.tokenize(padded) == model.tokenize(TEXTS)


def test_an_answer_that_would_gain_a_space_is_refused():
    coder, prompts = sentencepiece(), ji.Prompts("is ")
    with pytest.raises(ji.InputError, match="would read 'is  s'"):
        coder.answers(prompts, coder.batch(prompts), "s")
    prompts = ji.Prompts("is")
    assert coder.labels(coder.answers(prompts, coder.batch(prompts), " s")[0]) == [" s"]


def test_ids_that_are_not_padded_are_kept(model):
    real = ji.Prompts([[1, EOS, EOS], [1, 2, 3]], attention_mask=[[1] * 3] * 2)
    assert model.tokenize(real) == real.items and model.tokenize(real[:1]) == real.items[:1]
    assert model.tokenize(model.tokenizer("12+34=")) == model.tokenize("12+34=")
    for prompts in ([[1, EOS], [2, EOS]], [[1, EOS, 2], [1, 2, 3]], [[1, EOS], [2]]):
        assert model.tokenize(prompts) == prompts


@pytest.mark.parametrize(
    ("prompts", "mask", "message"),
    [
        (["12"], [[1]], "goes with token ids"),
        ([[1, 2]], [[1, 1], [1, 1]], "2 given for 1"),
        ([[1, 2]], [[1]], "each of its 2 ids"),
        ([[1, 2]], [[1, 2]], "a 0 or a 1"),
        ([[1, 2]], [[0, 0]], "run of 1s"),
        ([[1, 2, 3]], [[1, 0, 1]], "unbroken"),
    ],
)
def test_a_bad_attention_mask_is_refused(prompts, mask, message):
    with pytest.raises(ji.InputError, match=message):
        ji.Prompts(prompts, attention_mask=mask)


@pytest.mark.hub
def test_gpt2_has_a_token_that_spans_two_characters():
    source = sources.open_source("openai-community/gpt2", None)
    found = sources.plan(source)
    coder = Codec(found.spec, load_tokenizer(found.tokenizer))
    assert coder.batch(ji.Prompts("東京は日本の首都です。", {"of": "の"})).names["of"] == [9]
