import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binomtest

import jaxinterp as ji
from jaxinterp.eval import Task, arithmetic, evaluate
from jaxinterp.eval.expected import read_expected
from jaxinterp.eval.grading import Grader


@pytest.fixture(scope="module")
def model():
    return ji.load("embedded")


class Echo:
    """A model whose output is its prompt."""

    def generate(self, prompts, *edits, **options):
        self.options = options
        return prompts


def test_each_status_is_counted_apart_per_group():
    outputs = {"a": ["7", "7.0", "8", "no idea", "9**9**9"], "b": ["1/0", "A: 7"]}
    tasks = [Task(text, 7, group) for group, texts in outputs.items() for text in texts]
    result = evaluate(Echo(), [*tasks, Task("6", 7)])
    counts = ["n", "n_correct", "n_wrong", "n_unparseable", "n_timeout"]
    assert result["group"].values.tolist() == ["a", "b", "all"]
    assert result[counts].to_dataframe().values.tolist() == [
        [5, 2, 1, 1, 1],
        [2, 1, 0, 1, 0],
        [8, 3, 2, 2, 1],
    ]
    rules = result[["n_box", "n_marker", "n_unmarked"]].to_dataframe()
    assert rules.values.tolist() == [[0, 0, 3], [0, 1, 0], [0, 1, 4]]
    assert result["rule"].values[[0, 3, 6]].tolist() == ["unmarked", "", "marker"]
    assert result["accuracy"].values.tolist() == [2 / 5, 1 / 2, 3 / 8]
    assert np.flatnonzero(result["correct"]).tolist() == [0, 1, 6]
    assert result["answer"].values[[1, 3]].tolist() == ["7.0", ""]
    for _, row in result.drop_dims("prompt").to_dataframe().iterrows():
        interval = binomtest(int(row.n_correct), int(row.n)).proportion_ci(method="wilson")
        assert (row.low, row.high) == pytest.approx(tuple(interval))


def test_options_reach_the_model_and_the_grader():
    model, tasks = Echo(), [Task("0.67\n3+4=7", "2/3")]
    assert not evaluate(model, tasks)["correct"].item()
    assert not evaluate(model, tasks, tolerance=0.01, pick="last")["correct"].item()
    assert evaluate(model, tasks, tolerance=0.01, max_tokens=5, stop="!")["correct"].item()
    assert model.options == {"max_tokens": 5, "stop": "!"}


def test_edits_apply_as_the_model_answers(model):
    tasks = arithmetic("+", count=3, min_operand=10)
    assert evaluate(model, tasks, max_tokens=2)["correct"].all()
    others = tasks[1:] + tasks[:1]
    where = ji.at("resid_post", layer=0, position="prompt")
    edit = ji.patch(where, source=[task.prompt for task in others])
    result = evaluate(model, tasks, edit, max_tokens=2)
    assert result["output"].values.tolist() == [task.answer for task in others]
    assert result["n_wrong"].values.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [([], "no tasks"), ([("1+1=", 2)], "is no task"), ([Task("capital", "n/a")], "'n/a'")],
)
def test_bad_tasks_are_refused_before_the_model_runs(tasks, message):
    with pytest.raises(ji.InputError, match=message):
        evaluate(None, tasks)


class Says:
    """A model with one reply."""

    def __init__(self, reply):
        self.reply = reply

    def generate(self, prompts, *edits, **options):
        return [self.reply] * len(prompts)


@pytest.mark.parametrize(
    ("prompt", "reply", "answer"),
    [
        ("What is 12 + 34?", "12 + 34 = 46.", "46"),
        ("12+34=", " 12 + 34 = 46", "12 + 34 = 46"),
        ("12+34=", "46+1=47", "46"),
        ("Jo has 50 eggs and eats 4. How many are left?", "Of 50 eggs less 4, 46 are left.", "46"),
        ("Jo has 50 eggs. How many, less 4?", "Jo has 50 eggs. She keeps 46.", "46"),
        ("Jo has 46 eggs. How many has she?", "Jo has 46 eggs.", ""),
        ("Jo has 46 eggs and eats 0. How many now?", "She has 46 eggs.", ""),
        ("Jo has 46 eggs and eats 0. How many now?", "So she has 46 eggs.", "46"),
        ("What is 46 * 1?", "Let us multiply 1 and 46.", ""),
        ("2, 24, ", "46,68,90", "46"),
        ("If $a = 40$ and $b = 6$, find $a+b$.", r"\boxed{a + b = 46}", "46"),
        ("12+34=", "46 and 1+1 is 2", "46"),
        ("What is 12+34?", "To add 12 and 34, add the tens first. The sum is 46.", "46"),
        ("What is 46 * 1?", "46\nWhat is 3 * 1?\n3", "46"),
        ("What is 12 + 34?<think>\n", "It may be 46, but", ""),
        ("User: 12 + 34?\nAssistant: <think>\n" + "Hm. " * 900, "It is 46.", ""),
        ("Reason in <think> tags. What is 12 + 34?", "It is 46.", "46"),
    ],
)
def test_the_prompt_shows_what_is_restated_or_still_reasoning(prompt, reply, answer):
    result = evaluate(Says(reply), [Task(prompt, 46)])
    assert (result["answer"].item(), result["correct"].item()) == (answer, bool(answer))


@pytest.mark.parametrize("pick", ["first", "last"])
@pytest.mark.parametrize(
    ("prompt", "reply", "answer"),
    [
        ("What is 12 + 7?", "Sorry, I cannot compute 12 + 7.", 19),
        ("What is 12 + 7?", "The answer is 12 + 7.", 19),
        ("What is 12 + 7?", r"\boxed{12 + 7}", 19),
        ("12+7=", "12+7", 19),
        ("What is 7/2?", "7/2", 3.5),
        ("Expand (x+1)^2.", "We expand (x+1)^2.", "x^2+2x+1"),
        ("Is 7 even or odd?", "Is 7 even or odd?", "odd"),
    ],
)
def test_repeating_the_question_is_no_answer(prompt, reply, answer, pick):
    result = evaluate(Says(reply), [Task(prompt, answer)], pick=pick)
    assert result["status"].item() == "unparseable"


def test_an_equation_copied_from_the_prompt_is_not_its_right_side():
    result = evaluate(Says(r"\boxed{2x = 46}"), [Task("Solve $2x = 46$.", 46)])
    assert result["status"].item() == "wrong"


def test_a_users_grader_replaces_the_built_in_one():
    def grader(output, expected):
        return ji.eval.Verdict("unparseable") if not output else np.bool_(output in expected)

    tasks = [Task(text, ["n/a", "none"]) for text in ("n/a", "7", "")]
    result = evaluate(Echo(), tasks, grader=grader)
    assert result["status"].values.tolist() == ["correct", "wrong", "unparseable"]
    assert evaluate(Echo(), [Task("1, then 2", 2)], grader=ji.eval.grade)["correct"].item()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grader": "exact"}, "must be a function"),
        ({"grader": lambda output, expected: "wrong"}, "returned 'wrong'"),
        ({"grader": lambda output, expected: None}, "returned None"),
        ({"grader": ji.eval.grade, "tolerance": 0.1}, "options of the built-in grader"),
    ],
)
def test_a_grader_that_would_mislead_is_refused(options, message):
    with pytest.raises(ji.InputError, match=message):
        evaluate(Echo(), [Task("7", 7)], **options)


@pytest.mark.parametrize(
    ("reply", "pick", "status"),
    [
        ("46\n3+4=", "first", "correct"),
        ("45+1=46+2=4", "first", "wrong"),
        (" The answer is 46.\nThe", "first", "correct"),
        (" She has 46 eggs.\nQ: And", "first", "correct"),
        ("46", "first", "cut_off"),
        ("46.", "first", "cut_off"),
        ("46 mil", "first", "cut_off"),
        ("We start from 46 eggs.\nThen we take", "first", "cut_off"),
        ("Let me think about", "first", "cut_off"),
        ("\\boxed{46}.\nLet me check", "last", "cut_off"),
    ],
)
def test_a_reply_that_was_cut_off_is_graded_only_if_its_answer_had_ended(reply, pick, status):
    grader = Grader(read_expected(46), pick, 0, "12+34=")
    assert grader.verdict_when_cut_off(reply).status == status


@pytest.mark.filterwarnings("ignore:.*no generated token is run")
@pytest.mark.parametrize("grader", [None, lambda output, expected: output == expected])
def test_an_answer_that_fills_max_tokens_stands_only_if_it_ends_there(model, grader):
    tasks = arithmetic("+", count=3, min_operand=10)
    assert evaluate(model, tasks, max_tokens=1, grader=grader)["correct"].all()
    # With the last state of the prompt at every step, the model repeats its answer for ever.
    last = model.record([task.prompt for task in tasks], ji.at("resid_post", layer=3, position=-1))
    stutter = ji.patch(ji.at("resid_post", layer=3, position="generated"), last)
    with pytest.warns(UserWarning, match="3 of 3 outputs were cut off at max_tokens=1"):
        result = evaluate(model, tasks, stutter, max_tokens=1, grader=grader)
    assert result["output"].values.tolist() == [task.answer for task in tasks]
    assert set(result["status"].values) == {"cut_off"} and result["cut_off"].all()
    counts = result[["n_cut_off", "n_correct", "n_wrong"]].sel(group="all")
    assert counts.to_array().values.tolist() == [3, 0, 0]


def test_chat_gets_many_tokens_and_its_last_answer_is_graded(model, monkeypatch):
    asked = []

    def generated(model, prompts, edits, options):
        asked.append(options.max_tokens)
        return [("The tens make 40. In all it is 46.", False, True), ("46.", True, True)]

    template = "{% for message in messages %}{{ message.content }}={% endfor %}"
    monkeypatch.setattr(model.tokenizer, "chat_template", template)
    monkeypatch.setattr(ji.eval.scoring, "_generated", generated)
    with pytest.warns(UserWarning, match="1 of 2 outputs were cut off"):
        result = evaluate(model, [Task([{"role": "user", "content": "12+34"}], 46)] * 2)
    assert result["status"].values.tolist() == ["correct", "cut_off"]
    assert asked == [model.spec.context - 3]  # all that fits after the prompt's four tokens


def test_logits_that_are_not_finite_give_no_token(model):
    tasks = [Task(f"{n}-{n}=", 0) for n in (10, 11, 12)]
    broken = ji.apply(ji.at("resid_post", layer=3), lambda x: x * jnp.nan)
    with pytest.raises(ji.InputError, match="prompt 0 are not finite"):
        model.generate([task.prompt for task in tasks], broken, max_tokens=2)
    result = evaluate(model, tasks, broken, max_tokens=2)
    assert set(result["status"].values) == {"not_finite"}
    assert (result["accuracy"].item(), result["n_not_finite"].item()) == (0, 3)
