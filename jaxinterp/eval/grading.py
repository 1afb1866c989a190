"""Whether a text gives the expected answer."""

import contextlib
import functools
import math
import numbers
import re
import reprlib
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Literal, get_args

from sympy import Rational

from jaxinterp.errors import InputError
from jaxinterp.eval import extraction
from jaxinterp.eval.algebra import Algebra
from jaxinterp.eval.parsing import parse
from jaxinterp.eval.tokens import OverLimit, Token, Unparseable, normalize, tokenize

Pick = Literal["first", "last"]
Status = Literal["correct", "wrong", "unparseable", "timeout"]
Expected = str | int | float | Fraction

# These would parse: dates (which a spreadsheet makes of 1/2), an accountant's negative, and n/a.
_NOT_A_FORMULA = re.compile(
    r"\d{1,4}([-/])\d\d?\1\d{2,4}|\d\d?-[A-Z][a-z]{2}|[A-Z][a-z]{2}-\d\d|\([\d.,]+\)|(?i:n/a)"
)


@dataclass(frozen=True)
class Verdict:
    """`answer` is the part of the text that was graded, or None if none was found.

    "unparseable" means that the text has no single answer with a value. "timeout" means that it
    ran past the limit on work, which counts steps and so is the same on every machine.
    """

    status: Status
    answer: str | None = None

    @property
    def correct(self) -> bool:
        return self.status == "correct"

    def __bool__(self) -> bool:
        return self.correct


def grade(text: str, expected: Expected, pick: Pick = "last", *, tolerance: float = 0.0) -> Verdict:
    r"""Find the answer in `text` and compare it exactly with `expected`.

    An answer marked by `\boxed{}`, `####`, `A:` or "the answer is" wins. Otherwise `pick` chooses
    the first or the last number. `tolerance` is relative to `expected`. No text is run as code or
    makes this raise; an `expected` that is not mathematics raises InputError.

    >>> grade(r"So it is \boxed{\sqrt{12}}.", "2*sqrt(3)").correct
    True
    """
    check_options(pick, tolerance)
    if not isinstance(text, str):
        raise InputError(f"The text to grade must be a str, not {reprlib.repr(text)}.")
    target, variables = read_expected(expected)
    found = None
    try:
        found, tokens = extraction.extract(normalize(text), pick, variables)
        algebra = Algebra()
        margin = Rational(*Fraction(str(float(tolerance))).as_integer_ratio())
        same = algebra.equal(parse(tokens, algebra), parse(target, algebra), margin)
    except Unparseable:
        return Verdict("unparseable", found)
    except OverLimit:
        return Verdict("timeout", found)
    return Verdict("correct" if same else "wrong", found)


def check_options(pick: str, tolerance: float) -> None:
    if pick not in get_args(Pick):
        raise InputError(f"pick must be 'first' or 'last', not {pick!r}.")
    if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be 0 or more, such as 0.01 for 1%, not {tolerance!r}.")


def read_expected(expected: Expected) -> tuple[list[Token], frozenset[str]]:
    """An expected answer's tokens and the letters that are variables in it."""
    if isinstance(expected, bool) or not isinstance(expected, str | numbers.Real | Decimal):
        raise InputError(f"The expected answer must be text or a number, not {type(expected)}.")
    try:
        text = str(expected)
    except ValueError:
        raise InputError("The expected answer has too many digits to grade.") from None
    try:
        return _read_expected(text)
    except Unparseable:
        problem = "is not a number or a formula. Write it like 1250.5, 2/3 or sqrt(2)*x"
    except OverLimit:
        problem = "is too large to grade. Simplify it"
    raise InputError(f"The expected answer {reprlib.repr(text)} {problem}.")


@functools.lru_cache(maxsize=1024)
def _read_expected(text: str) -> tuple[list[Token], frozenset[str]]:
    text = normalize(text).strip()
    # A data set's answer is often a worked solution that ends in a marker.
    with contextlib.suppress(Unparseable):
        solution = extraction.marked(text, "last", frozenset("xyz"))
        text = text if solution is None else solution.text
    formula = re.sub(r"(?<=\d) (?![xyzn]$)[A-Za-z][A-Za-z/ ]{0,40}(\^\{?[23]\}?)?\.?$", "", text)
    words = [t.text for t in tokenize(formula, frozenset()) if t.kind in ("word", "letter")]
    if len(formula) > 1 and words == [formula.rstrip(".")]:
        raise Unparseable
    variables = frozenset("".join(word for word in words if len(word) <= 3 and word.isascii()))
    if "=" in formula:
        variables &= frozenset(formula.rpartition("=")[2])
    answer = extraction.alone(text, variables)
    if _NOT_A_FORMULA.fullmatch(answer.text):
        raise Unparseable
    parse(answer.tokens, Algebra())
    return answer.tokens, variables
