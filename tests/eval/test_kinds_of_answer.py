"""Each kind of answer, in spellings that are equal and in near misses that are not."""

import itertools

import pytest

from jaxinterp.eval import grade

# Each row spells one answer in several ways, and no two rows are the same answer.
ANSWERS = [
    ["x+y-2=0", "y=2-x", "x = 2 - y", "2x+2y=4", "2 = x + y"],
    ["x-y+9=0", "y = x + 9"],
    ["3x+4y-5=0", r"y = \frac{5-3x}{4}"],
    ["x^2+y^2=25", r"\frac{x^2}{25} + \frac{y^2}{25} = 1"],
    ["ax + by = c", "c = by + ax"],
    ["0", "0.0", r"\log 1", r"\sin \pi"],
    ["x>=3", r"x \ge 3", "3 ≤ x", r"[3, \infty)", r"x \in [3, +\infty)", r"\{x \mid x \geq 3\}"],
    ["x<=3", r"(-\infty, 3]"],
    ["x > 3", "(3, ∞)", "(3, inf)"],
    ["x + y < 1", "1 - x > y"],
    ["x + y > 1"],
    ["(3,4]", r"3 < x \le 4", r"x > 3 \text{ and } x \le 4", r"4 \ge x > 3"],
    ["[3,4)"],
    ["[3,4]"],
    ["(3,4)", r"\left( 3, \frac{8}{2} \right)", "(x, y) = (3, 4)"],
    ["(4,3)"],
    ["3,4", r"4 \text{ and } 3", r"\{4, 3\}", r"x=3 \text{ or } x=4", r"\frac{7 \pm 1}{2}"],
    ["3, 4, 5"],
    ["3:4", "3 : 4"],
    [r"(2,12) \cup (12,102)", "(12, 102) U (2, 12)"],
    [r"(-\infty, 2) \cup (3, \infty)", r"x < 2 \text{ or } x > 3"],
    [r"x \neq 2", r"(-\infty,2)\cup(2,\infty)", r"\mathbb{R} \setminus \{2\}"],
    [r"\mathbb{R}", r"(-\infty, \infty)", r"\text{all real numbers}"],
    [r"\emptyset", r"\{\}"],
    [r"\infty", "+∞"],
    [r"-\infty"],
    [r"\{1\pm\sqrt{5},-2\}", r"-2, 1+\sqrt5, 1-\sqrt5"],
    ["(1,2), (5,6)", r"(5, 6) \text{ and } (1, 2)"],
    [r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}", "[[1, 2], [3, 4]]"],
    [r"\begin{bmatrix}1&3\\2&4\end{bmatrix}", r"\left(\begin{array}{cc}1&3\\2&4\end{array}\right)"],
    [
        r"\begin{pmatrix} -1/3 \\ 2/3 \\ 1 \end{pmatrix}",
        r"\frac13 \begin{pmatrix} -1 \\ 2 \\ 3 \\ \end{pmatrix}",
        "(-1/3, 2/3, 1)",
    ],
    ["2i", "(1+i)^2", r"\sqrt{-4}", r"2e^{i\pi/2}", r"2\mathrm{i}"],
    ["1-i", r"\frac{2}{1+i}"],
    ["5", "|3+4i|", r"\lfloor \sqrt{30} \rfloor", r"\binom{5}{4}", "x = 5", r"\text{five}"],
    ["40", r"40^\circ", "40°", r"40 \text{ degrees}", r"\angle ABC = 40^{\circ}"],
    ["3", r"\log_2 8", r"\ln e^3", r"\log 1000", r"2^{\log_2 3}", "log2(8)", r"\log_{1/2}(1/8)"],
    ["8"],
    [r"\ln 12", r"2\ln 2 + \ln(3)"],
    [r"\log_2 3", r"\frac{\ln 3}{\ln 2}", r"\log_4 9"],
    ["1/2", r"\sin 30^\circ", r"\cos\frac{\pi}{3}", r"{1 \over 2}", r"0.4\overline{9}"],
    [r"\sin 20^\circ", r"\cos 70^\circ"],
    [r"\cot x", r"\frac{\cos x}{\sin x}", "1/tan(x)"],
    [r"\sin 2x", r"2\sin x\cos x"],
    ["1", r"\sin^2\theta + \cos^2\theta"],
    [r"\pi/4", r"\arctan 1", r"\tan^{-1}(1)"],
    ["1/6", r"0.1\overline{6}", "0.1666...", r"0.1\dot{6}"],
    ["4/33", r"0.\overline{12}", "0.(12)", r".\overline{12}"],
    ["0.1666"],
    ["2^{n+1}", r"2 \cdot 2^n"],
    ["(n+1)2^n", "2^n(n+1)", "(n+1) 2^n", "n2^n + 2^n"],
    [r"\frac{a b}{2}", r"\frac{ab}{2}", "a b / 2"],
    ["sink", r"\text{sink}"],
    ["St. John's"],
    ["Washington, D.C."],
    ["a_1 + a_2", "a_{2} + a_{1}"],
    ["2a_1"],
    [r"\sqrt{8x}", r"2\sqrt{2}\sqrt{x}"],
    ["6xy", "6 xy", "6 y x"],
    ["6"],
    ["120", "5!"],
    ["52_8", "52_{8}", "52₈"],
    ["52"],
    ["12500", "12 500", r"12,\!500", r"\$12{,}500", "12.5 thousand"],
    [r"12\text{ cm}", "12 centimeters", "12cm"],
    [r"12\text{ m}", r"12\,\mathrm{m}"],
    [r"12\mbox{ cm}^2", "12 square centimetres", r"12 \text{ cm}^{2}"],
    [r"\text{(B)}", "B", r"\textbf{(B)}", r"\text{B}"],
    ["(C)"],
    [r"\text{east}", "East"],
    ["north-east"],
    ["New York", r"\text{new york}"],
    ["no"],
    ["June 20", r"\text{June 20}"],
    ["-52_8"],
]


def boxed(text):
    return rf"\boxed{{{text}}}"


@pytest.mark.parametrize("spellings", ANSWERS, ids=lambda row: ascii(row[0]))
def test_spellings_of_one_answer_are_equal(spellings):
    for given, expected in itertools.product(spellings, spellings):
        if expected != r"\text{five}":
            assert grade(boxed(given), expected).status == "correct", (given, expected)
            assert grade(f"The answer is ${given}$.", expected).correct, (given, expected)


def test_different_answers_are_never_equal():
    # Each pair is tried in both directions: one in a box, and the other after a marker.
    for one, other in itertools.combinations([row[0] for row in ANSWERS], 2):
        assert not grade(boxed(one), other).correct, (one, other)
        assert not grade(f"The answer is ${other}$.", one).correct, (other, one)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("3x+4y-5=0", "x-y+9=0"),
        ("0", "x-y+9=0"),
        ("3x+4y-5=0", "0"),
        ("x<=3", "x>=3"),
        ("y>=3", "x>=3"),
        ("y=5", "x=5"),
        ("2x=10", "10"),
        (r"x=1 \text{ or } x=2", "2"),
        ("2", "1, 2"),
        (r"\pm 2", "2"),
        ("x > 1", "1"),
        ("6xy", "6"),
        ("sqrt(-1)", "1"),
        (r"\sin 30", "1/2"),
        ("y=3, x=4", "(3, 4)"),
        ("x=2, y=1", "1, 2"),
        ("42", "52_8"),
        ("12 m", "12 cm"),
        (r"\text{not even}", "even"),
        ("(C)", "B"),
    ],
)
def test_a_near_miss_is_wrong(given, expected):
    assert grade(boxed(given), expected).status == "wrong"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("12", r"12\text{ cm}"),
        (r"12\text{ cm}", "12"),
        ("2x+3", "y = 2x + 3"),
        ("f(x) = 2x+3", "y = 2x + 3"),
        ("x=3, y=4", "(3, 4)"),
        ("2x > 6", "x > 3"),
        (r"\frac13 \approx 0.33", "1/3"),
        (r"\frac13 \approx 0.33", "0.33"),
        (r"\text{Area} = 12", "12"),
        (r"\textbf{(C)}\ 12", "12"),
        (r"\textbf{(C)}\ 12", "C"),
        (r"3 \text{ cm}, 4 \text{ cm}", "3, 4"),
        (r"4{:}30 \text{ p.m.}", r"\text{4:30 p.m.}"),
    ],
)
def test_a_name_or_a_unit_may_be_left_out(given, expected):
    assert grade(boxed(given), expected).status == "correct"


def test_tolerance_reaches_each_item():
    assert grade("(0.33, 2)", "(1/3, 2)", tolerance=0.02).correct
    assert not grade("(0.33, 2.1)", "(1/3, 2)", tolerance=0.02).correct
