"""Whether a text gives the expected answer."""

from __future__ import annotations

import math
import numbers
import re
import reprlib
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal, get_args

from sympy import Rational

from jaxinterp.errors import InputError
from jaxinterp.eval import extraction, replies, spans, words
from jaxinterp.eval.algebra import Algebra, Ratio
from jaxinterp.eval.comparing import Comparison
from jaxinterp.eval.expected import Choice, Expected, Mathematics, Words, read_expected
from jaxinterp.eval.functions import Functions
from jaxinterp.eval.limits import MAX_CHARACTERS, OverLimit, Unparseable
from jaxinterp.eval.readings import NEXT_PROBLEM, after_retractions, readings_of
from jaxinterp.eval.replies import Pick, Rule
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
_PLAIN_CALCULATION = re.compile(r"-?[\d.,]++(?: *+[-+*] *+[\d.,]++)++")
_UNIT_LETTERS = re.compile(r"(?<=\d)(?:[dghkmpstΩ]|μ[a-z]|[a-z]?[A-Z]\w*)$")
_LAST_WORDS = re.compile(r"(?:(?:\w++|\S) *+){1,3}\Z")


@dataclass(frozen=True)
class Verdict:
    r"""The outcome of grading one text, which is truthy only if the text is correct.

    Args:
        status: One of the six statuses in the notes.
        answer: The part of the text that was graded, or None if no answer was found.
        rule: How a correct or wrong answer was found, which is in a "box", after a "marker", or
            "unmarked". Two verdicts are compared without it.

    Attributes:
        correct: True if the status is "correct", and False for every other status.

    Example:
        >>> verdict = ji.eval.grade("The answer is 47.", 46)
        >>> verdict
        Verdict(status='wrong', answer='47', rule='marker')
        >>> verdict.correct
        False

    Notes:
        - "correct" means that the answer was proved equal to the expected one, or is within the
          tolerance. Examples are `$1,000.00` for `1000`, `2/4` for ``\frac{1}{2}``, and `(x+1)^2`
          for `x^2+2x+1`.
        - "wrong" means that the two were shown to differ. Examples are `0.67` for `2/3`, `1/2^99`
          for `1/2^98`, and `x > 3` for `3`.
        - "unparseable" means that the text has no single answer with a value. Examples are a text
          with no number, `1/0`, "the answer is 1 or 2", `3,75`, an integral and Python code.
        - "timeout" means that grading passed a limit on its work, as for `9**9**9`. It also means
          that two values agree to 50 digits but could not be proved equal, as for
          `sqrt(3+2*sqrt(2))` and `1+sqrt(2)`.
        - "cut_off" means that the model reached `max_tokens` before its answer had ended.
          `ji.eval.grade` never gives this status, since it runs no model.
        - "not_finite" means that the model's logits were NaN or infinite. `ji.eval.grade` never
          gives this status either.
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
    r"""Find the answer in a text, and compare it exactly with the expected answer.

    A boxed answer, or one after a marker such as "the answer is", wins over other values in the
    text. No text is ever run as code, and no text makes this function raise. It needs no model, and
    does not import JAX.

    Args:
        text: The model's output.
        expected: The right answer, as a number or a string. It is of one of the kinds in the notes,
            or is a worked solution with a box or a marker such as `#### 18`.
        pick: Whether to grade the "first" or the "last" answer, if the text has several.
        tolerance: The error that is allowed, relative to the expected answer. 0.01 allows 1%.

    Returns:
        A `ji.eval.Verdict`, with the `status`, the `answer` that was found, the `rule` that found
        it, and the bool `correct`.

    Raises:
        InputError: If `expected` is not mathematics, a choice or a few words. A date such as
            "15 April" and a range such as "10-20" are refused.

    Example:
        >>> ji.eval.grade(r"So it is \boxed{\sqrt{12}}, in 3 steps.", "2*sqrt(3)").correct
        True
        >>> ji.eval.grade("<answer>5</answer> It took 3 steps.", 5)
        Verdict(status='correct', answer='5', rule='marker')
        >>> ji.eval.grade("158\n3+4=7", 158, pick="first").status
        'correct'
        >>> ji.eval.grade("The answer is (3, 4).", 3).status
        'wrong'
        >>> ji.eval.grade("9**9**9", 1).status
        'timeout'

    Notes:
        First the grader drops these parts of the text:

        - It drops reasoning, in any tag whose name speaks of thinking, reasoning, analysis,
          reflection or a scratchpad. This holds also if the prompt opened the block. A block that
          never closes holds no answer.
        - It drops everything before a retraction, such as "Wait, no", "That is wrong" or "I made a
          mistake".
        - With `pick="first"`, it drops everything from a new line that opens with `Q:`, `Question:`
          or `Problem:`.

        Then the first of three rules that applies finds the answer:

        - The rule "box" takes the content of ``\boxed{}``, and passes over a blank box. Boxes with
          only "and", "or", a comma or a space between them form one list.
        - The rule "marker" takes what follows `####`, `A:`, `Answer:`, `Result:`, "the answer is"
          or a JSON key such as `final_answer`, or what `<answer>` encloses. A "final answer" or
          `####` after a box overrules the box.
        - The rule "unmarked" takes a value that the text states outside questions and step numbers.
          If one value of that sentence is in `**bold**`, it takes that one. This rule goes by
          position and not by meaning, so the last value of "18 apples after 3 days" is 3.

        The answer is read as follows:

        - It is taken whole or not at all. `(3, 4)`, `x > 3`, `3xy`, `3 million` and `3x + y = 3`
          are never 3.
        - A finished calculation gives its result. `12 + 34 = 46.` and "the sum of 12 and 34 is 46"
          are 46. So is `a + b = 46`, if the prompt asks for `a + b`.
        - The exception is a base model that runs on from its answer. With `pick="first"`, `158+3`
          is 158. So is `158+3=161` with no full stop, if the text opens with a space or its prompt
          ends with `=`.
        - Below a marker, a dash and a space at the start of a line are a bullet. So
          ``Answer:\n- 3`` is 3, and several bullets form one list. ``Answer:\n-3``, `Answer: - 3`
          and `$$- 3$$` are negative.

        A text is unparseable if it gives no answer of its own, or if two ways to read it get
        different verdicts. These are the cases:

        - An unmarked calculation has no result, as in `12 + 7`, "20 is 12 + 7" or "We need 84 /
          12".
        - A marker is followed by only a sum, difference or product of plain numbers, as in "The
          answer is 7 + 12", and the expected answer is no calculation itself.
        - The text repeats the prompt, as with "Tom has 3 apples" from the question, or
          ``\boxed{12 + 7}`` for "What is 12 + 7?". This needs the prompt, which `ji.eval.evaluate`
          knows.
        - The text refuses, hedges, denies or supposes, as in "I can't say it is 19", "Maybe 19",
          "It is not 19" or "whether the answer is 19".
        - A marker with another answer follows a box, as in ``\boxed{40}. The answer is 42.``
        - An unknown tag may enclose reasoning, as in `<draft>The answer is 3.</draft> It is 5.`
        - A retraction follows further work and marks no new answer, as in
          ``\boxed{12}. Check: 2 * 12 = 25. Wait, no, 24.``
        - A comma may be a decimal mark, as in `3,75`, and no list is expected.

        These kinds of answer are understood, in plain text, LaTeX or Unicode:

        - Numbers may be grouped, repeating or mixed. `12 500`, ``12,\!500`` and `12.5 thousand` are
          equal. So are ``0.1\overline{6}``, `0.1666...` and `1/6`, and so are `1 1/2` and `1.5`.
          `0.1666` is not `1/6`.
        - Formulas may hold roots, powers, absolute values, floors, factorials and binomials, in
          variables of one letter. `i` is the imaginary unit and `e` is Euler's number.
        - Complex numbers such as `(1+i)^2`, `2i` and ``2e^{i\pi/2}`` are equal.
        - Logarithms are simplified, so ``\log_2 8`` is `3` and ``\ln 12`` is ``2\ln 2 + \ln 3``. A
          bare `log` has base 10, so ``\log 2`` is not ``\ln 2``.
        - Trigonometric functions are simplified, so ``\sin 30^\circ`` is `1/2` and ``\sin 2x`` is
          ``2\sin x\cos x``. ``\sin 30`` is not `1/2`.
        - A unit may be left out. `12`, `12 cm` and `12 centimeters` are equal, `12m` in prose is
          `12`, ``40^\circ`` is `40`, and `50%` is `50`. Nothing is converted, so `12 cm` is not
          `12 m`, `50%` is not `0.5`, and ``180^\circ`` is not ``\pi``.
        - A value may have a name. `x = 5` is `5` and `y = 2x` is `2x`, but `x = 5` is not `y = 5`.
        - Equations may be rearranged. `y = 2 - x` is `2x + 2y = 4`, but `2x = 10` is not `10`.
        - Inequalities equal intervals and their unions. ``3 < x \le 4`` is `(3, 4]` and not
          `[3, 4]`, and `x < 2 or x > 3` is ``(-\infty, 2) \cup (3, \infty)``. Intervals that touch
          are not merged.
        - Lists and sets have no order. `1, 2`, ``\{2, 1\}`` and `x = 1 or x = 2` are equal, and
          ``\pm 3`` is `-3, 3`. The list `1, 2` is not the tuple `(1, 2)`.
        - Tuples, vectors and matrices have an order. `(1, 2)` equals `x = 1, y = 2` and a `pmatrix`
          column, but not `(2, 1)`. `[[1, 2], [3, 4]]` equals its `bmatrix`.
        - Ratios and times are not reduced. `3:4` is `3 : 4`, but not `6:8`.
        - Digits in a base are not converted. `52_8` is `52_{8}`, but neither `52` nor `42`.
        - An expected `A` to `E`, or `(A)` to `(J)`, is a choice. `B`, ``\text{(B)}`` and "option B"
          are equal, and "B or C" is none of them.
        - An answer may be up to six words. "The function is even." matches ``\text{even}``, and
          "not even" does not.
        - Sums, integrals, congruences, and numbers in words inside a sentence are not read.

        The work is limited:

        - The text may have 2,000,000 characters, of which 100,000 may be outside reasoning blocks.
        - The answer may have 2,000 characters, 400 symbols and 24 levels of nesting.
        - A number may have 20,000 bits, or about 6,000 digits, at any step.
        - The limits count steps and use no timer, so a verdict is the same on every machine and in
          every thread.
        - jaxinterp's own parser builds the sympy objects. sympy's `parse_latex` (Lark) and
          latex2sympy2-extended cannot be limited in this way, because both compute as they parse.
          Neither finishes ``\binom{9999999}{4999999}`` in four seconds.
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
    span: spans.TokenSpan, rule: Rule, prompt: str, target: Mathematics, tolerance: float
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
    span: spans.TokenSpan, value: Ratio, rule: Rule, prompt: str, expected: spans.TokenSpan
) -> bool:
    """Whether this is the question's own formula, or a calculation with no result."""
    formula, wanted = (re.sub(r".*[=≈] *(?=.*\d)", "", one.text) for one in (span, expected))
    operation = _OPERATION.search(formula)
    quotient = value.top.is_Integer and re.search("/|frac", formula)
    is_calculation = value.rational is not None and bool(operation or quotient)
    formula, wanted, prompt = (re.sub(r"[\s{}]", "", text) for text in (formula, wanted, prompt))
    if formula == wanted:
        return False
    if formula in prompt:
        return is_calculation or (rule == "unmarked" and bool(re.search(r"\w[-+*/^]", formula)))
    if rule == "marker" and _PLAIN_CALCULATION.fullmatch(span.text):
        return not _OPERATION.search(wanted)  # A factorization may be what is expected.
    # As a whole reply, 2^10 is a way to write a number.
    is_alone = span.line.strip(" .") == span.text and not (operation and operation["basic"])
    return is_calculation and rule == "unmarked" and not is_alone


def check_options(pick: str, tolerance: float) -> None:
    if pick not in get_args(Pick):
        raise InputError(f"pick must be 'first' or 'last', not {pick!r}.")
    if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be 0 or more, such as 0.01 for 1%, not {tolerance!r}.")
