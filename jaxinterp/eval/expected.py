"""Reading an expected answer, and refusing one that nothing could be graded against."""

import functools
import numbers
import re
import reprlib
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from jaxinterp.errors import InputError
from jaxinterp.eval import extraction, replies, words
from jaxinterp.eval.algebra import Algebra, Ratio
from jaxinterp.eval.functions import Functions
from jaxinterp.eval.limits import OverLimit, Unparseable
from jaxinterp.eval.spans import TokenSpan
from jaxinterp.eval.spelling import normalize
from jaxinterp.eval.tokens import tokenize
from jaxinterp.eval.values import Named, Numeral, read_value

Expected = str | int | float | Fraction

# These would parse: dates (which a spreadsheet makes of 1/2), an accountant's negative, a decimal
# comma, the marks of a missing value, a range or score such as 10-20, and a day of a month.
_NOT_AN_ANSWER = re.compile(
    r"\d{1,4}([-/])\d\d?\1\d{2,4}|\d\d?-[A-Z][a-z]{2}|[A-Z][a-z]{2}-\d\d|\([\d.]+\)"
    r"|\(\d+,(?:0\d\d|\d{3}\.\d\d)\)|-?0,\d+|-?\d+,0\d|(?i:n/a|nan|null)|NA"
    r"|\d[\d.]* ?- ?\d[\d.]*(?: ?%| [a-z]{2,})?"
    r"|\d\d?(?:st|nd|rd|th)? (?:of )?(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
    r"(?:r?uary|ch|il|e|y|ust|t|(?:t?em|o)ber)?"
)


@dataclass(frozen=True)
class Mathematics:
    """`several` says that the answer is more than one formula: a list, a tuple or a relation."""

    span: TokenSpan
    variables: frozenset[str]
    several: bool


@dataclass(frozen=True)
class Words:
    plain: str


@dataclass(frozen=True)
class Choice:
    letter: str


def read_expected(expected: Expected) -> Mathematics | Words | Choice:
    """What kind of answer is expected, and its content."""
    if isinstance(expected, bool) or not isinstance(expected, str | numbers.Real | Decimal):
        raise InputError(f"The expected answer must be text or a number, not {type(expected)}.")
    try:
        text = str(expected)
    except ValueError:
        raise InputError("The expected answer has too many digits to grade.") from None
    try:
        if not isinstance(expected, str) and not re.search(r"\d", text):
            raise Unparseable
        return _read(text)
    except Unparseable:
        problem = (
            "is not a number, a formula or a few words. Write it like 1250.5, 2/3, sqrt(2)*x, "
            "(1, 2) or east, with numbers in digits"
        )
    except OverLimit:
        problem = "is too large to grade. Simplify it"
    raise InputError(f"The expected answer {reprlib.repr(text)} {problem}.")


@functools.lru_cache(maxsize=1024)
def _read(text: str) -> Mathematics | Words | Choice:
    text = _final_answer(normalize(text)).strip()
    if _NOT_AN_ANSWER.fullmatch(text) or words.number_in_words(text):
        raise Unparseable
    if letter := words.as_choice(text):
        return Choice(letter)
    if _is_words(text):
        return Words(words.plain(text))
    # The first pass finds the letters, which tell the second that the "by" of "ax + by" is two.
    letters = {token.text for token in tokenize(text[:2000], ()) if token.kind == "letter"}
    letters |= set("".join(re.findall(r"[-+*=] ?\d*([a-z]{2,3})\b(?<!sin|cos|tan|log)", text)))
    span = extraction.alone(text, frozenset(letters))
    value = read_value(span.tokens, Functions(Algebra()))
    value = value.value if isinstance(value, Named) else value
    variables = frozenset(token.text for token in span.tokens if token.kind == "letter")
    return Mathematics(span, variables, several=not isinstance(value, Ratio | Numeral))


def _final_answer(text: str) -> str:
    """A data set's answer is often a worked solution, with a box or a marker near its end."""
    if (box := replies.boxed(text, "last")) is not None:
        return box
    for _, line in replies.marked_lines(text, "last"):
        return re.split(r"\.\s", line)[0].strip(" .")
    return text


def _is_words(text: str) -> bool:
    if re.fullmatch(r"[A-Z][a-z]{2,} \d{1,4}|(?:[A-Z]\.)+[A-Z]\.?", text):
        return True  # "June 20", "Room 4", "U.S.A."
    if not re.fullmatch(r"[^\W\d_](?:[^\W\d_]|[ '\u2019.,-]){1,80}", text):
        return False
    kinds = {token.kind for token in tokenize(text, ())}
    formula = (
        ("word" not in kinds and kinds != {"connective"}) or "function" in kinds or " - " in text
    )
    return not formula and len(text.split()) <= words.MAX_WORDS
