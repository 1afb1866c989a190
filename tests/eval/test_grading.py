import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
import sympy

import jaxinterp as ji
from jaxinterp.eval import grade

CORRECT = [
    (r"3 and 4 give \boxed{7}, not 8", "7"),
    (r"Put it in \boxed{}. \boxed{\frac{1}{2}} of 9", "0.5"),
    (r"\boxed{3}, no: \boxed{x = 4 \text{ cm}^2}. It took 9 steps", "4"),
    ("3 and 4\n#### 7\nchecked in 2 ways", "7"),
    ("#### 1. Add\nWe get 7", "7"),
    ("3 and 4\nA: 7\n12 more", "7"),
    ("The answer is 7 apples, from 3 trees", "7"),
    ("The answer is: **7**. It took 2 steps", "7"),
    ("**Answer:** 3 + 4 = 7 (in 2 steps)", "7"),
    ("A: 5 balls and 6 balls make 11. The answer is 11.", "11"),
    ("A: I have 5, then 6", "6"),
    ("The answer is not 5 but 6", "6"),
    ("The answer is 5!", "5"),
    ("158\n3+4=7", "7"),
    ("Totals:\n- 5 apples", "5"),
    ("it fell to -5 (brr)", "-5"),
    ("(that is, 5)", "5"),
    ("an area of 25 m^2", "25"),
    ("an area of 25 cm\u00b2.", "25 cm^2"),
    ("she earns $5/hour", "5"),
    ("1,000", "1000"),
    ("-1,000", "-1000"),
    (r"\boxed{1{,}000}", "1,000"),
    ("It costs $18.00.", "18"),
    ("-$5", -5),
    ("\u22125", "-5"),
    ("It is 42.", 42),
    ("007", "7"),
    ("\uff14\uff12", "42"),
    ("50%", "50"),
    ("1.5 million", "1,500,000"),
    ("1e3", 1000.0),
    ("2/4", "0.5"),
    ("about 2/4 of it", r"\frac{1}{2}"),
    (r"\dfrac12", Fraction(1, 2)),
    ("1 1/2", "1.5"),
    ("1\u00bd", "1.5"),
    (r"-1\frac{1}{2}", "-1.5"),
    ("5\u00b2", "25"),
    ("-2^2", "-4"),
    ("2**3**2", "512"),
    ("2^-1", ".5"),
    (r"3 \times 10^{4}", "30000"),
    (r"\boxed{0.1+0.2}", "0.3"),
    (r"\sqrt{12}", "2*sqrt(3)"),
    ("so we get 2*sqrt(3).", r"\sqrt{12}"),
    (r"\frac{1}{\sqrt{2}-1}", "1+sqrt(2)"),
    (r"\sqrt[3]{-8}", "-2"),
    ("sqrt(10^40)", "10^20"),
    (r"\frac{\pi}{2}", "pi/2"),
    ("(x+1)^2", "x^2+2x+1"),
    ("It expands to x^2 + 2x + 1.", "(x+1)^2"),
    ("(x^2-1)/(x-1)", "x+1"),
    ("2ab", "a*b*2"),
    ("x", "x"),
    ("sqrt(x+1)", "(1+x)^(1/2)"),
    ("18", "She has 9 * 2 = <<9*2=18>>18\n#### 18"),
    ("9" * 400, "10^400-1"),
]
WRONG = [
    ("0.67", "2/3"),
    ("0.3333333333333333", "1/3"),
    ("1/2^99", "1/2^98"),
    ("1" + "0" * 60, "1" + "0" * 59 + "1"),
    ("5", "-5"),
    ("5 million", "5"),
    (r"\boxed{5x}", "5"),
    (r"\boxed{8} although 7 was close", "7"),
    ("so we get 2*sqrt(3)", "3"),
    ("3.14159265358979", "pi"),
    ("(x+1)^2", "x^2+1"),
    ("x+y", "2x"),
    ("2^x", "x^2"),
    ("sqrt(2)+sqrt(3)", "sqrt(5)"),
]
UNPARSEABLE = [
    "",
    "no idea",
    "1/0",
    "The answer is 1/(2-2).",
    "0^-1",
    r"\boxed{1",
    r"\boxed{1 +}",
    r"\log 0",
    r"\int_0^1 1",
    r"\tan(90^\circ)",
    "The answer is 1 or 2",
    "A: 1:30",
    "A: 1,5",
    "__import__('os').system('exit 1')",
    r"\boxed{__import__('os')._exit(1)}",
    "().__class__.__bases__[1]",
    "print(1)",
    "lambda: 1",
    "import os\nx = 1",
]
TIMEOUT = [
    "9**9**9",
    "I think it is 9^{9^{9}}.",
    "1e999999999",
    "(x+y+z+1)^999",
    "2^(pi^99)",
    "(" * 50 + "1" + ")" * 50,
    "(" * 5000 + "1" + ")" * 5000,
    "(" * 5000 + "1",
    r"\sqrt" * 300 + "1",
    "-" * 300 + "1",
    r"\boxed{" + "{" * 9000 + "1" + "}" * 9001,
    "9" * 5000,
    "A: " + "9" * 5000,
    "1+" * 9000 + "1",
    "word " * 200_000 + "1",
    "<abc>" * 30_000 + "1",
    r"\boxed{99999999!}",
    r"\binom{9999999}{4999999}",
    "exp(exp(exp(9)))",
    r"\sin(10^{999} x)",
    r"\boxed{" + r"\{" * 90 + "1" + r"\}" * 90 + "}",
]


def short(value):
    return ascii(value)[:40]


@pytest.mark.parametrize(("text", "expected"), CORRECT, ids=short)
def test_equal_answers_are_correct(text, expected):
    verdict = grade(text, expected)
    assert verdict.status == "correct"
    assert verdict.correct is True


@pytest.mark.parametrize(("text", "expected"), WRONG, ids=short)
def test_unequal_answers_are_wrong(text, expected):
    verdict = grade(text, expected)
    assert verdict.status == "wrong"
    assert verdict.correct is False
    assert not verdict


@pytest.mark.parametrize("text", UNPARSEABLE, ids=short)
def test_text_without_a_value_is_unparseable(text):
    assert grade(text, "1").status == "unparseable"


@pytest.mark.parametrize("text", TIMEOUT, ids=short)
def test_too_much_work_is_a_timeout_in_any_thread(text):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grade, text, "1").result().status == "timeout"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("158\n3+4=7", "158"),
        (" 158 + 3 = 161", "158"),
        ("158+3", "158"),
        (" -2\n1-4=-3", "-2"),
        (" 1/2, then 3", "1/2"),
        ("3 and 4\nA: 7\nQ: 1 and 1?\nA: 2", "7"),
    ],
)
def test_pick_first(text, answer):
    assert grade(text, answer, pick="first") == ji.eval.Verdict("correct", answer)


def test_what_cannot_be_proved_is_neither_correct_nor_wrong():
    assert grade("sqrt(10^200+1)", "10^100").status == "timeout"
    assert grade("sqrt(3+2*sqrt(2))", "1+sqrt(2)").status == "timeout"


def test_tolerance_is_relative():
    assert grade("0.67", "2/3", tolerance=0.01).correct
    assert not grade("0.68", "2/3", tolerance=0.01).correct
    assert grade("3.14", "pi", tolerance=0.001).correct
    assert not grade("1/2^99", "1/2^98", tolerance=0.01).correct


def test_code_is_not_run(tmp_path):
    target = tmp_path / "touched"
    code = f"open({str(target)!r}, 'w')"
    for text in (code, rf"\boxed{{{code}}}", f"#### {code}"):
        assert grade(text, "1").status == "unparseable"
    assert not target.exists()


@pytest.mark.parametrize(
    "expected",
    [
        "two",
        "a whole sentence that goes on and on",
        "",
        "1/0",
        "0,5",
        "9**9**9",
        "2024-01-02",
        "2000-2005",
        "10\u201320 cm",
        "15 April",
        "2nd of December",
        "n/a",
        "(2)",
        None,
        True,
        float("nan"),
    ],
)
def test_an_expected_answer_that_is_no_value_is_refused(expected):
    with pytest.raises(ji.InputError, match="expected answer"):
        grade("1", expected)


@pytest.mark.parametrize("options", [{"pick": "middle"}, {"tolerance": -1}, {"tolerance": "1%"}])
def test_bad_options_are_refused(options):
    with pytest.raises(ji.InputError, match=next(iter(options))):
        grade("1", "1", **options)


PIECES = [
    *"0123456789+-*/^()[]{}=.,:$% \n\\xyae!_#",
    *["\\frac", "\\sqrt", "sqrt(", "\\boxed{", "\\text{", "####", "A: ", "the answer is ", "pi"],
    *["**", "99999", "1e99", " million", "\u00b2", "\u00bd", "\u0663", "\u2460", "\ud800", "\0"],
    *["\\sin", "\\log_", "\\arctan", "\\binom", "\\pm", "\\cup", "\\infty", "\\{", "\\}"],
    *["\\begin{pmatrix}", "\\end{pmatrix}", "&", "\\overline{3}", "\\lfloor", "\\rfloor"],
    *["<", ">=", "|", "i", " or ", " and ", " cm", "^\\circ", "</think>", "(B)", "\\approx"],
    *["<answer>", "<plan>", "Answer: ", "\nQ:", "not ", "wait, no,", "m", "\\phantom{"],
]


def test_arbitrary_text_always_gets_a_verdict():
    rng = random.Random(0)
    seen = set()
    for _ in range(3000):
        parts = rng.choices(PIECES, k=rng.randrange(30))
        parts.insert(rng.randrange(30), chr(rng.randrange(0x3000)) * rng.randrange(2))
        expected = rng.choice(["1", "x+1", "sqrt(2)", "(1, 2]", "x < 1", "1, 2", "(B)", "east"])
        verdict = grade("".join(parts), expected, pick=rng.choice(["first", "last"]))
        assert (verdict.rule is not None) == (verdict.status in ("correct", "wrong"))
        assert verdict.correct is (verdict.status == "correct")
        seen.add(verdict.status)
    assert seen == {"correct", "wrong", "unparseable", "timeout"}


def random_formula(rng, depth):
    """The same formula as text and as a sympy object."""
    if depth == 0:
        n = rng.randrange(1, 13)
        leaves = [(f"{n}", sympy.Integer(n)), (rf"\sqrt{{{n}}}", sympy.sqrt(n))]
        return rng.choice([*leaves, ("x", sympy.Symbol("x"))])
    (s, a), (t, b) = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    forms = [(f"({s}+{t})", a + b), (f"({s}-{t})", a - b), (f"({s}*{t})", a * b)]
    return rng.choice([*forms, (f"({s})^2", a**2), (rf"\frac{{{s}}}{{7}}", a / 7)])


def test_verdicts_agree_with_sympy_on_random_formulas():
    rng = random.Random(0)
    for _ in range(100):
        text, value = random_formula(rng, 2)
        assert grade(rf"\boxed{{{text}}}", str(sympy.expand(value))).status == "correct", text
        assert grade(rf"\boxed{{{text}}}", str(sympy.expand(value + 1))).status == "wrong", text


def test_grading_does_not_import_jax():
    code = "import sys, jaxinterp as ji; assert ji.eval.grade('1', 1); print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
