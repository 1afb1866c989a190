import re

import pytest

from jaxinterp import InputError
from jaxinterp.eval import Task, arithmetic, read_tasks
from jaxinterp.tasks import _templates


@pytest.mark.parametrize("options", [{"max_result": 520}, {"max_operand": 10**12}])
def test_problems_are_distinct_right_and_in_range(options):
    tasks = arithmetic(count=50, **options)
    assert len({task.prompt for task in tasks}) == 200
    for task in tasks:
        a, symbol, b = re.fullmatch(r"(\d+)(.)(\d+)=", task.prompt).groups()
        a, b = int(a), int(b)
        expected = a // b if symbol == "/" else {"+": a + b, "-": a - b, "*": a * b}[symbol]
        assert (task.answer, task.group) == (str(expected), symbol)
        assert 0 <= expected <= options.get("max_result", expected)


def test_the_seed_alone_decides_an_operators_problems():
    assert arithmetic("*") == [task for task in arithmetic() if task.group == "*"]
    assert arithmetic("*") != arithmetic("*", seed=1)


def test_the_whole_grid_in_a_template():
    tasks = arithmetic("/", count=None, max_operand=1, template="{a}\n{op1} {operator} {op2} =")
    assert tasks == [Task("{a}\n0 / 1 =", "0", "/"), Task("{a}\n1 / 1 =", "1", "/")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"operators": "+x"}, "no operator 'x'"),
        ({"count": 0}, "no task"),
        ({"max_operand": 2}, "Only 9 problems"),
        ({"min_operand": 100}, "min_operand"),
        ({"template": "{op1}="}, "needs the fields"),
        ({"template": "{op1}{op}{op2}"}, "no field {op}"),
        ({"template": "{op1}+{op2}"}, "several operators"),
        ({"max_operand": 10**6, "count": None}, "too many"),
    ],
)
def test_impossible_requests_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        arithmetic(**options)


def test_tasks_from_a_file(tmp_path):
    (tmp_path / "t.csv").write_text("Prompt;Answer;Group\n3+4 ;007; sums\n{half};1/2;\n")
    tasks = read_tasks(tmp_path / "t.csv", template="Q: {prompt}\nA:")
    assert tasks == [Task("Q: 3+4 \nA:", "007", "sums"), Task("Q: {half}\nA:", "1/2", "all")]


@pytest.mark.parametrize("row", ["capital,n/a", "half,2-Jan", "Total,9"])
def test_a_row_that_cannot_be_graded_is_refused_by_line(tmp_path, row):
    (tmp_path / "t.csv").write_text(f"prompt,answer\n1+1=,2\n{row}\n")
    with pytest.raises(InputError, match="line 3"):
        read_tasks(tmp_path / "t.csv")


def read_answers(tmp_path, delimiter, answers):
    rows = "".join(f'x{delimiter}"{answer}"\n' for answer in answers)
    (tmp_path / "t.csv").write_text(f"prompt{delimiter}answer\n{rows}")
    return [task.answer for task in read_tasks(tmp_path / "t.csv")]


@pytest.mark.parametrize(
    ("delimiter", "answers", "message"),
    [
        (";", ["7", "1,250"], "line 3: 1,250 is unclear"),
        (";", ["-1.250"], "line 2: 1.250 is unclear"),
        (";", [" 1.250 m"], "line 2: 1.250 is unclear"),
        (";", ["0,125", "1.250"], "line 3: 1.250 is unclear"),
        (";", ["0,5", "2.5"], "line 3: 2.5 is unclear"),
        ("\t", ["1.250", "2,5"], "line 3: 2,5 could be one number or a list"),
        ("\t", ["1.250", "1.234,5"], "line 3: 1.234,5 could be"),
        ("\t", ["1 234,5"], "line 2: 1234,5 could be"),
        (",", ["1.23457E+11"], "line 2: .* shortens a long number"),
        ("|", ["1234,567"], "line 2: 1234,567 could be"),
        (",", ["$3,75"], "line 2: 3,75 could be"),
    ],
)
def test_a_number_that_has_two_readings_is_refused(tmp_path, delimiter, answers, message):
    with pytest.raises(InputError, match=message):
        read_answers(tmp_path, delimiter, answers)


@pytest.mark.filterwarnings("error")
def test_one_clear_decimal_comma_settles_a_file_with_semicolons(tmp_path):
    written = ["1,125", "-0,5", "1.234,5", "7", "2/3", "2,5 m", "1,5e3", "(1,2)", "1 234,5"]
    expected = ["1.125", "-0.5", "1234.5", "7", "2/3", "2.5 m", "1.5e3", "(1,2)", "1234.5"]
    assert read_answers(tmp_path, ";", written) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("delimiter", "answers"),
    [
        (";", ["3.142", "1,250", "0.5"]),
        ("\t", ["3.142", "1,250", "1,250,000", "2, 5", "1,2,3", "(2,5)", "Paris"]),
    ],
)
def test_numbers_with_a_decimal_point_stay_as_written(tmp_path, delimiter, answers):
    assert read_answers(tmp_path, delimiter, answers) == answers


def test_a_space_after_each_comma_is_no_part_of_an_answer_or_a_group(tmp_path):
    (tmp_path / "t.csv").write_text('prompt, answer, group\n"1, 2, ", 3, next\n')
    assert read_tasks(tmp_path / "t.csv") == [Task("1, 2, ", "3", "next")]


def test_a_group_is_never_split_by_its_spelling(tmp_path):
    path, rows = tmp_path / "t.csv", "prompt,answer,group\na,1,caf\u00e9\nb,2,{}\n"
    path.write_text(rows.format(" cafe\u0301"), "utf-8")
    assert [task.group for task in read_tasks(path)] == ["caf\u00e9"] * 2
    path.write_text(rows.format("Caf\u00e9."), "utf-8")
    with pytest.raises(InputError, match=r"line 3: The group .* is nearly"):
        read_tasks(path)


def test_a_no_break_space_in_a_template_is_kept_and_reported_as_in_a_prompt(tmp_path):
    (tmp_path / "t.csv").write_text("prompt,answer\n1+1=,2\n")
    with pytest.warns(UserWarning, match="template holds a no-break space"):
        assert read_tasks(tmp_path / "t.csv", template="Q:\xa0{prompt}")[0].prompt == "Q:\xa01+1="
    with pytest.warns(UserWarning, match="template holds a no-break space"):
        [task] = arithmetic("+", count=1, max_operand=0, template="{op1}\xa0+{op2}")
    assert task.prompt == "0\xa0+0"
    with pytest.warns(UserWarning, match="templates holds a no-break space"):
        _templates(["When\xa0then {A} and {B} left, {C} gave it to"])
