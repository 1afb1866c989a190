import re

import pytest

from jaxinterp import InputError
from jaxinterp.eval import Task, arithmetic, read_tasks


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


@pytest.mark.parametrize("row", ["capital,Paris", "half,2-Jan", "Total,9"])
def test_a_row_that_cannot_be_graded_is_refused_by_line(tmp_path, row):
    (tmp_path / "t.csv").write_text(f"prompt,answer\n1+1=,2\n{row}\n")
    with pytest.raises(InputError, match="line 3"):
        read_tasks(tmp_path / "t.csv")


def test_a_comma_that_may_be_a_decimal_mark_gets_a_warning(tmp_path):
    (tmp_path / "t.csv").write_text("prompt;answer\n5/4=;1,250\n")
    with pytest.warns(UserWarning, match="line 2: 1,250 is read as 1250"):
        read_tasks(tmp_path / "t.csv")
