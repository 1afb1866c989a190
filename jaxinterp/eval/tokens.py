"""Splitting normalized text into tokens of mathematics and tokens of prose."""

import re
from collections.abc import Collection
from typing import NamedTuple

from jaxinterp.eval.units import unit_named


class Token(NamedTuple):
    """`kind` is a group of `_TOKEN`, or letter or scale. `spaced` says that a space precedes it.

    A token of the kind "unknown" is mathematics that the grader cannot read. It stays part of
    its formula, so that the rest is not taken for the whole.
    """

    kind: str
    text: str
    spaced: bool
    start: int
    end: int


SCALES = {
    **{"dozen": 12, "hundred": 10**2, "thousand": 10**3, "lakh": 10**5, "million": 10**6},
    **{"crore": 10**7, "billion": 10**9, "trillion": 10**12, "quadrillion": 10**15},
    **{"quintillion": 10**18, "bn": 10**9},
}
FUNCTIONS = "(?:arc|a)?(?:sin|cos|tan)|sec|csc|cot|sinh|cosh|tanh|log|ln|exp|abs|floor|ceil|cbrt"
ENDS_VALUE = ("number", "numeral", "letter", "pi", "infinity", "close", "scale", "postfix")

_TOKEN = re.compile(
    rf"""(?P<numeral>\d[\dA-F.]{{0,99}}+\ ?_(?:\{{\ *\d\d?\ *\}}|\d\d?))
      | (?P<number>\d*+\.\d*+\\overline\{{\d+\}}
          | (?<![\d.])[1-9]\d{{0,2}}(?:\ \d{{3}})++(?:\.\d+)?(?![\d/]|-\w|\ ?[+*=]|\ -\ )
          | (?:(?<!\d,)[1-9]\d{{0,2}}(?:,\d{{3}})+(?!,?\d)(?:\.\d+)?
               | \d+(?:\.\d+)? | (?<![\w.])\.\d+)(?:[eE][+-]?\d+)?)
      | (?P<sqrt>\\?sqrt(?![a-z])|√) | (?P<frac>\\frac) | (?P<binom>\\binom)
      | (?P<pi>\\pi|pi(?![a-z])|π) | (?P<infinity>∞|(?:[Ii]nfinity|inf|oo)\b)
      | (?P<function>\\(?:{FUNCTIONS})(?![a-z]) | ∛ | log(?:2|10)(?=\()
          | (?:{FUNCTIONS})(?=[({{_^])
          | (?:sin|cos|tan|cot|csc|log|ln)(?=\ ?[\d\\]|(?:\ [^\W\d]|[xA-Z\u0391-\u03c9])\b))
      | (?P<connective>(?:or|and)\b) | (?P<union>[∪∖]|(?<=[)\]]\ )U(?=\ [(\[])|(?<=[)\]])U(?=[(\[]))
      | (?P<word>[A-Za-z\u00c0-\u024f]+(?:['\u2019][a-z]+)? | [^\W\d_])
      | (?P<operator>[-+*/^±∓]) | (?P<postfix>[°%]|(?<=[\w)}}!])!)
      | (?P<open>[({{\[⟨⌊⌈]|\\\{{) | (?P<close>[)}}\]⟩⌋⌉]|\\\}}) | (?P<bar>\|)
      | (?P<relation>[=≈<>≤≥≠∈]) | (?P<comma>[,;]) | (?P<colon>(?<=\d):(?=\d)|(?<=\w\ ):(?=\ \w))
      | (?P<subscript>_(?=[\w{{]))
      | (?P<unknown>\\[a-zA-Z]+|[∑∏∫∩≡∜]|(?<=\d)[^\w\s](?=\d)) | (?P<other>\S)""",
    re.VERBOSE,
)
_SHORT_WORDS = re.compile(
    "a[hmnst]|b[ey]|do|e[gx]|go|h[ei]|i[efnst]|m[ey]|no|o[fhknr]|so|to|u[ps]|we|vs|sq|cu|pt|qt|pc"
    "|st|nd|rd|th|pcs|pts|km|hmm"
)
# After a number these change its value, in ways that the grader does not follow.
_CHANGES_VALUE = re.compile(
    "half|halves|(?:third|four|fif|six|seven|eigh|nin|ten|hundred|thousand)(?:th)?s|factorial"
    "|root|choose|mod|modulo|repeating|recurring|point(?= \\d)|to the (?:power|\\d+(?:th|nd|rd))"
    "|[a-z]+illions?|(?:times|plus|minus|over) (?:pi|[b-z]\\b|\\\\)"
)
_UNIT_TAIL = re.compile(r"(?: */ *[A-Za-z]+)?(?: *\^(?:\{-?\d\}|-?\d))?")
_SUBSCRIPT = re.compile(r"_(?:\{[^{}]{1,20}\}|\w)")


def tokenize(text: str, variables: Collection[str]) -> list[Token]:
    """The tokens of normalized text. `variables` are letters known to be mathematics."""
    tokens: list[Token] = []
    at = 0
    while found := _TOKEN.search(text, at):
        start, at = found.span()
        token = Token(str(found.lastgroup), found[0], text[start - 1 : start].isspace(), start, at)
        before = tokens[-1] if tokens else None
        if token.kind == "word":
            tokens += _read_word(token, before, text, variables)
            at = tokens[-1].end
        else:
            tokens.append(token)
    return tokens


def split(tokens: list[Token], *kinds: str) -> tuple[list[list[Token]], list[str]]:
    """The parts between tokens of these kinds outside any bracket, and those tokens' texts."""
    parts: list[list[Token]] = [[]]
    separators, depth = [], 0
    for token in tokens:
        depth += (token.kind == "open") - (token.kind == "close")
        if depth == 0 and token.kind in kinds:
            parts.append([])
            separators.append(token.text)
        else:
            parts[-1].append(token)
    return parts, separators


def closing(tokens: list[Token], start: int) -> int | None:
    """The index of the bracket that closes the one at `start`."""
    depth = 0
    for index in range(start, len(tokens)):
        depth += (tokens[index].kind == "open") - (tokens[index].kind == "close")
        if depth == 0:
            return index
    return None


def _read_word(
    token: Token, before: Token | None, text: str, variables: Collection[str]
) -> list[Token]:
    """A run of letters as a scale, a times sign, a product of variables, or prose."""
    word, after = token.text, text[token.end : token.end + 40]
    follows = before.kind if before else None
    if follows in ("number", "scale", "close"):
        if word.lower() in SCALES:
            return [token._replace(kind="scale", text=word.lower())]
        changes = _CHANGES_VALUE.match(word + after)
        if changes and changes.end() >= len(word):
            return [token._replace(kind="unknown")]
        if word in ("x", "X") and word not in variables and re.match(r" ?\d", after):
            return [token._replace(kind="operator", text="*")]
    if not _is_product(token, before, after, variables):
        # The power in cm^2 and the stroke in km/h are part of the word.
        tail = _UNIT_TAIL.match(after)
        return [token._replace(end=token.end + (tail.end() if tail else 0))]
    letters = [
        Token("letter", letter, token.spaced and at == token.start, at, at + 1)
        for at, letter in enumerate(word, token.start)
    ]
    if subscript := _SUBSCRIPT.match(after):
        name = word[-1] + re.sub("[{} ]", "", subscript[0])
        letters[-1] = letters[-1]._replace(text=name, end=token.end + subscript.end())
    return letters


def _is_product(token: Token, before: Token | None, after: str, variables: Collection[str]) -> bool:
    word = token.text
    if len(word) > 4 or not (word.isascii() and word.isalpha()):
        return len(word) == 1 and "\u0391" <= word <= "\u03c9"
    follows_value = before is not None and before.kind in ENDS_VALUE
    known = all(letter in variables for letter in word)
    if len(word) == 1:
        return _is_variable(token, before, after, known)
    attached = follows_value and not token.spaced
    if unit_named(word) or _SHORT_WORDS.fullmatch(word.lower()):
        in_formula = attached or (before is not None and before.kind in ("operator", "relation"))
        return known and (in_formula or re.match(r"\^| ?\+", after) is not None)
    if attached or (known and len(word) <= 3):
        return True
    if word.isupper() and re.match(" *=", after):
        return True
    return word.islower() and (len(word) == 2 or word in "abcd pqrs uvw wxyz")


def _is_variable(token: Token, before: Token | None, after: str, known: bool) -> bool:
    """Whether one letter is a variable, and not a unit, "a", "I" or the x of "x-axis"."""
    if re.match(r"-[a-z]{4}|\.[eg]\.", after):
        return False
    if before is not None and before.text == "°" and token.text in "CF":
        return False
    in_formula = before is not None and before.kind in ("operator", "relation", "function")
    follows_value = before is not None and before.kind in ENDS_VALUE
    if token.text in "aAI" and not known and before is not None and before.text == "-":
        in_formula = not (before.spaced and token.spaced)  # "46 - a round number" has a dash.
    if token.text in "aAI" and not in_formula and (token.spaced or not follows_value):
        prose = (
            r" +(?!or\b|and\b)[A-Za-z]{2}" if known else r" +(?!(?:or|and|[b-z])\b)(?:[\w(]|-\d)"
        )
        return not re.match(prose, after)
    if known or not (follows_value and token.spaced and unit_named(token.text)):
        return True
    # The m of "5 m" is a unit, and that of "5 m + 1" is not.
    squared = token.text != "m" and after.startswith("^")
    return squared or re.match(r" *(?:[-+] *\w|[b-z]\b|/\d|_)", after) is not None
