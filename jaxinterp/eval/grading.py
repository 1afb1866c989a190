"""Whether a text gives the expected answer."""

import math
import numbers
import re
import reprlib
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal, get_args

from sympy import Rational

from jaxinterp.errors import InputError
from jaxinterp.eval import extraction, replies, words
from jaxinterp.eval.algebra import Algebra, Ratio
from jaxinterp.eval.comparing import Comparison
from jaxinterp.eval.expected import Choice, Expected, Mathematics, Words, read_expected
from jaxinterp.eval.functions import Functions
from jaxinterp.eval.limits import MAX_CHARACTERS, OverLimit, Unparseable
from jaxinterp.eval.readings import NEXT_PROBLEM, after_retractions, readings_of
from jaxinterp.eval.replies import Pick, Rule
from jaxinterp.eval.spans import TokenSpan
from jaxinterp.eval.spelling import normalize
from jaxinterp.eval.units import units_differ
from jaxinterp.eval.values import Named, Ordered, Unordered, read_value

Status = Literal["correct", "wrong", "unparseable", "timeout", "cut_off", "not_finite"]

# A label such as "**Day 3:**" does not open with its number, and "after **3** days" is a condition.
_BOLD = re.compile(r"(?<![\w)}*])(?<![Aa]fter )\*\*(?![A-Za-z]{2})([^*\n]{1,200}+)(?<!:)\*\*(?!:)")
# An operation that is still to do. 3/4 and 3 * 10^4 are numbers, and 3 / 4 is a division.
_OPERATION = re.compile(
    r"(?P<basic>[\d)}] ?(?:[-+(]|\*(?! ?10\^)|/ |x ?\d))|[√!|]|\w\(|\\(?!frac|overline)"
    r"|(?<!\*10)(?<!\* 10)\^"
)
_UNIT_LETTERS = re.compile(r"(?<=\d)(?:[dghkmpstΩ]|μ[a-z]|[a-z]?[A-Z]\w*)$")
_LAST_WORDS = re.compile(r"(?:(?:\w++|\S) *+){1,3}\Z")


@dataclass(frozen=True)
class Verdict:
    """`answer` is the part of the text that was graded, or None if none was found.

    "unparseable" means that the text has no single answer with a value. "timeout" means that it
    ran past the limit on work, which counts steps and so is the same on every machine. `rule` says
    how a correct or wrong answer was found: in a "box", after a "marker", or "unmarked".
    """

    status: Status
    answer: str | None = None
    rule: Rule | None = field(default=None, compare=False)

    @property
    def correct(self) -> bool:
        return self.status == "correct"

    def __bool__(self) -> bool:
        return self.correct


def grade(text: str, expected: Expected, pick: Pick = "last", *, tolerance: float = 0.0) -> Verdict:
    r"""Find the answer in `text`, whole or not at all, and compare it exactly with `expected`.

    Reasoning blocks are skipped, as is an answer that is taken back. An answer marked by
    `\boxed{}`, `####`, `A:` or "the answer is" wins. Otherwise `pick` chooses the first or the last
    value. `tolerance` is relative to `expected`. No text is run as code or makes this raise; an
    `expected` that is neither mathematics, a choice nor a few words raises InputError.

    >>> grade(r"So it is \boxed{\sqrt{12}}.", "2*sqrt(3)").correct
    True
    """
    check_options(pick, tolerance)
    if not isinstance(text, str):
        raise InputError(f"The text to grade must be a str, not {reprlib.repr(text)}.")
    return Grader(read_expected(expected), pick, tolerance).verdict(text)


@dataclass(frozen=True)
class Grader:
    """Grades any number of replies to one prompt, which shows what a reply only repeats."""

    target: Mathematics | Words | Choice
    pick: Pick
    tolerance: float
    prompt: str = ""

    def verdict(self, reply: str) -> Verdict:
        """The verdict on a whole reply, on which all of its readings must agree."""
        try:
            first, *others = map(self._on_reading, readings_of(reply, self.prompt, self.pick))
        except Unparseable:
            return Verdict("unparseable")
        except OverLimit:
            return Verdict("timeout")
        return first if all(v.status == first.status for v in others) else Verdict("unparseable")

    def verdict_when_cut_off(self, reply: str) -> Verdict:
        """A reply that was cut off is graded only if it had given its first answer and gone on.

        Otherwise it is "cut_off", with an `answer` if a few more tokens might settle that answer.
        """
        verdict = self.verdict(reply)
        if self.pick == "first" and NEXT_PROBLEM.search(reply):
            return verdict
        # An unmarked value further in may be a step on the way.
        opens = normalize(reply[:80]).lstrip(" \n(").startswith((verdict.answer or "")[:3])
        if verdict.rule is None or (verdict.rule == "unmarked" and not opens):
            return Verdict("cut_off")
        earlier = reply[:-80] + _LAST_WORDS.sub("", reply[-80:])
        has_ended = self.pick == "first" and self.verdict(earlier) == verdict
        return verdict if has_ended else Verdict("cut_off", verdict.answer)

    def _on_reading(self, reading: str) -> Verdict:
        text = after_retractions(normalize(reading))
        numbered = [s for s in replies.SENTENCE.findall(reading) if re.search(r"\d", s)]
        bold = _BOLD.findall("".join(replies.in_order(numbered, self.pick)[:1])[:MAX_CHARACTERS])
        verdict = self._on_text(text, tuple(map(normalize, bold)))
        if verdict.rule != "box":
            return verdict
        # The box may hold a step. Only an answer that is called final overrules it.
        rest = replies.in_order(replies.BOX.split(text)[1:], self.pick)[0]
        later = self._on_text(rest) if replies.MARKER.search(rest) else verdict
        if later.rule != "marker" or later.status == verdict.status:
            return verdict
        return later if re.search(r"(?i)final[ _]?answer|####", rest) else Verdict("unparseable")

    def _on_text(self, text: str, bold: tuple[str, ...] = ()) -> Verdict:
        prompt = NEXT_PROBLEM.split(normalize(self.prompt[-MAX_CHARACTERS:]))[-1]
        answer = None
        try:
            match self.target:
                case Choice(letter):
                    answer, rule = words.find_choice(text, self.pick, prompt)
                    same = answer == letter
                case Words(plain):
                    answer, rule = words.find_words(text, self.pick, prompt, plain)
                    same = words.plain(answer) == plain
                case Mathematics(_, variables, several):
                    question = extraction.Question(variables, several, prompt, bold)
                    span, rule = extraction.extract(text, self.pick, question)
                    span = extraction.without_what_was_asked(span, question)
                    answer = span.text
                    same = _same_value(span, rule, prompt, self.target, self.tolerance)
        except Unparseable:
            return Verdict("unparseable", answer)
        except OverLimit:
            return Verdict("timeout", answer)
        return Verdict("correct" if same else "wrong", answer, rule)


def _same_value(
    span: TokenSpan, rule: Rule, prompt: str, target: Mathematics, tolerance: float
) -> bool:
    functions = Functions(Algebra())
    given, expected = (read_value(one.tokens, functions) for one in (span, target.span))
    value = given.value if isinstance(given, Named) else given
    if isinstance(value, Ratio) and _is_unfinished(span, value, rule, prompt, target.span):
        raise Unparseable
    margin = Rational(*Fraction(str(float(tolerance))).as_integer_ratio())
    listed = isinstance(given, Unordered) or (isinstance(given, Ordered) and given.brackets == ":")
    listed = listed and not target.several
    if Comparison(functions.algebra, margin).same(given, expected):
        if listed and re.search(r"\d,\d", span.text):
            raise Unparseable  # 5,5 need not be 5 twice.
        return not units_differ(span.unit, target.span.unit)
    # In prose, "1 or 2" and "1:30" need not be one answer. 3,75 may be 3.75, and 12GB may be 12.
    reread = [_UNIT_LETTERS.sub("", one.text).replace(",", ".") for one in (span, target.span)]
    if (listed and rule != "box") or reread[0] == target.span.text or reread[1] == span.text:
        raise Unparseable
    return False


def _is_unfinished(
    span: TokenSpan, value: Ratio, rule: Rule, prompt: str, expected: TokenSpan
) -> bool:
    """Whether this is the question's own formula, or an unmarked calculation with no result."""
    formula, wanted = (re.sub(r".*[=≈] *(?=.*\d)", "", one.text) for one in (span, expected))
    operation = _OPERATION.search(formula)
    quotient = value.top.is_Integer and re.search("/|frac", formula)
    is_calculation = value.rational is not None and bool(operation or quotient)
    formula, wanted, prompt = (re.sub(r"[\s{}]", "", text) for text in (formula, wanted, prompt))
    if formula == wanted:
        return False
    if formula in prompt:
        return is_calculation or (rule == "unmarked" and bool(re.search(r"\w[-+*/^]", formula)))
    # As a whole reply, 2^10 is a way to write a number.
    is_alone = span.line.strip(" .") == span.text and not (operation and operation["basic"])
    return is_calculation and rule == "unmarked" and not is_alone


def check_options(pick: str, tolerance: float) -> None:
    if pick not in get_args(Pick):
        raise InputError(f"pick must be 'first' or 'last', not {pick!r}.")
    if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be 0 or more, such as 0.01 for 1%, not {tolerance!r}.")
