from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers

import jaxinterp as ji
from jaxinterp.arithmetic.grid import PlaceTask, make_grid, read_grid, tokenize
from jaxinterp.arithmetic.settings import DynamicsSettings, PromptSettings, StudySettings
from jaxinterp.files import bundled
from jaxinterp.files.config import read_config, read_toml

TEMPLATE = "<b>{op1}{operator}{op2} ="


@pytest.fixture(scope="module")
def digits():
    return ji.load(Path(__file__).parent / "digits").tokenizer


def split(tokenizer, operator="+"):
    return tokenize(make_grid(operator, PromptSettings(max_operand=59)), TEMPLATE, tokenizer)


@pytest.mark.parametrize(("operator", "python"), [("+", "+"), ("-", "-"), ("*", "*"), ("/", "//")])
def test_the_grid_is_every_problem_within_the_limits(operator, python):
    grid = make_grid(operator, PromptSettings(max_operand=12, max_result=20))
    pairs = [(a, b) for a in range(13) for b in range(operator == "/", 13)]
    every = [(a, b, eval(f"{a} {python} {b}")) for a, b in pairs]
    wanted = [problem for problem in every if 0 <= problem[2] <= 20]
    assert list(zip(grid.op1, grid.op2, grid.result, strict=True)) == wanted


def test_each_place_is_asked_after_the_earlier_digits(digits):
    tokens = split(digits)
    row = np.flatnonzero((tokens.grid.op1 == 58) & (tokens.grid.op2 == 47))
    tasks = tokens.tasks(["thousands", "hundreds", "tens", "units"])
    asked = [(digits.decode(t.prompts(row)[0]), digits.decode(t.answers(row))) for t in tasks]
    assert asked == [("<b>58+47 = ", "1"), ("<b>58+47 = 1", "0"), ("<b>58+47 = 10", "5")]
    assert [task.values(row)[0] for task in tasks] == [1, 0, 5]
    assert [tokens.grid.result[task.rows].min() for task in tasks] == [100, 10, 0]


@pytest.mark.parametrize("place", ["tens", "units"])
def test_pairs_share_a_layout_and_earlier_digits_and_differ_in_this_one(digits, place):
    task = PlaceTask(split(digits), place)
    sources = task.partners(task.aligned, np.random.default_rng(0))
    for base, source in zip(task.prompts(task.aligned), task.prompts(sources), strict=True):
        assert len(base) == len(source) and base[6:] == source[6:]
    assert (np.array(task.answers(task.aligned)) != task.answers(sources)).all()
    last = 8 if place == "tens" else 9
    assert task.positions == {"op1": 2, "operator": 3, "op2": 5, "equals": 7, "last": last}
    spans = {"op1": [1, 2], "operator": [3], "op2": [4, 5], "equals": [6, 7], "last": [last]}
    assert task.spans == spans | ({"answer": [8]} if place == "units" else {})


def test_sources_have_any_operator_and_no_prompt_is_trivial(digits):
    settings = PromptSettings(template=TEMPLATE, max_operand=59)
    tasks = {
        operator: PlaceTask(read_grid(make_grid(operator, settings), settings, digits), "units")
        for operator in "+-*/"
    }
    grid = tasks["/"].grid[tasks["/"].aligned]
    assert min(grid.op1.min(), grid.op2.min()) > 5 and grid.result.min() == 3

    task = tasks["-"]
    rows = task.aligned[::5]
    operators, sources = task.partners_among(list(tasks.values()), rows, np.random.default_rng(0))
    assert {"+", "-"} <= set(operators)
    for row, operator, source_row in zip(rows, operators, sources, strict=True):
        (base,), (source,) = task.prompts([row]), tasks[operator].prompts([source_row])
        assert len(base) == len(source) and base[6:] == source[6:]
        assert task.answers([row]) != tasks[operator].answers([source_row])


def test_a_grid_of_trivial_problems_has_no_pairs(digits):
    settings = PromptSettings(template=TEMPLATE, max_operand=5)
    assert not len(
        PlaceTask(read_grid(make_grid("+", settings), settings, digits), "units").aligned
    )


def test_a_bos_is_added_on_request_and_only_once():
    vocabulary = {text: i for i, text in enumerate(["<s>", "+", "=", *map(str, range(13))])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")
    grid, plain = make_grid("+", PromptSettings(max_operand=2)), "{op1}{operator}{op2}="
    assert tokenize(grid, plain, tokenizer).ids[0] == [3, 1, 3, 2, 3]
    for template in (plain, f"<s>{plain}"):
        assert tokenize(grid, template, tokenizer, bos=True).ids[0] == [0, 3, 1, 3, 2, 3]


def test_a_digit_that_never_varies_has_no_pairs(digits):
    assert not len(PlaceTask(split(digits), "hundreds").aligned)


def test_means_are_over_all_operators_in_one_layout(digits):
    grids = [split(digits, operator) for operator in "+-/"]
    reference = PlaceTask(grids[0], "tens").reference(grids, 30, np.random.default_rng(0))
    texts = digits.batch_decode(reference)
    assert sorted(text[5] for text in texts) == sorted("+-/" * 10)
    assert {text[8:] for text in texts} == {" = "}


def test_whole_numbers_make_one_task():
    model = ji.load("embedded")
    grid = make_grid("*", PromptSettings(min_operand=7, max_operand=9))
    (task,) = tokenize(grid, "{op1}{operator}{op2}=", model.tokenizer).tasks(["tens", "units"])
    assert task.prompts([1]) == model.tokenize("7*8=") and task.answers([1]) == [56]
    assert task.positions == {"op1": 1, "operator": 2, "op2": 3, "last": 4}
    with pytest.raises(ji.InputError, match=r"no token for .*max_result"):
        beyond = make_grid("*", PromptSettings(max_operand=30, max_result=900))
        tokenize(beyond, "{op1}{operator}{op2}=", model.tokenizer)


def test_the_bundled_configs_read():
    for path in (bundled.folder("configs") / "study").glob("*.toml"):
        assert read_config(path, StudySettings).operators
    series = (bundled.folder("configs") / "checkpoints").glob("*.toml")
    found = [read_config(p, DynamicsSettings) for p in series if "dynamics" in read_toml(p)]
    steps = {settings.model: settings.dynamics.steps for settings in found}
    assert steps["EleutherAI/pythia-6.9b"] == tuple(range(23_000, 143_001, 10_000))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prompts.template", "{op1}+{op2}="),
        ("prompts.max_operand", 5000),
        ("prompts.sample", 10),
        ("heuristics.threshold", 60),
        ("knockout.headline", 7),
        ("operators", ["+", "+"]),
        ("prompts.max_result", 0),
        ("prompts.operands_above", -2),
        ("neurons.first_late", -1),
        ("heuristics.moduli", [2, 1000]),
        ("heuristics.held_out", 1),
        ("accounts.terms", [4, 33]),
        ("first_mlp.shares", [0]),
        ("phases.waves", 17),
        ("report.gallery", 0),
        ("seed", -1),
    ],
)
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(ji.InputError, match=key):
        read_config("embedded", StudySettings, {key: value}, kind="study")
