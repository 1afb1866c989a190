"""Splitting prose, plain mathematics and LaTeX into one kind of token."""

import re
import unicodedata
from typing import NamedTuple

MAX_TEXT = 100_000
MAX_CHARACTERS = 2_000
MAX_TOKENS = 400
MAX_NESTING = 24


class Unparseable(Exception):
    """There is no single answer with a value."""


class OverLimit(Exception):
    """Reading or comparing the answer would take more work than is allowed."""


class Token(NamedTuple):
    """`kind` is number, letter, pi, sqrt, frac, scale, operator, open, close, equals, unknown
    (mathematics that is not supported), word or other. `spaced` says that a space precedes it."""

    kind: str
    text: str
    spaced: bool
    start: int
    end: int


SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9}

_SUPERSCRIPTS = "\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079"
_BEFORE_NFKC = (
    # NFKC would turn five squared into 52, and one and a half into 11/2.
    (f"[{_SUPERSCRIPTS}]+", r"^{\g<0>}"),
    ("[\u00bc-\u00be\u2150-\u215e]", r" \g<0>"),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ","),
)
_AFTER_NFKC = (
    ("[\u2212\u2010-\u2013]", "-"),
    (r"\\(?:times|cdot)(?![a-z])|[\u00d7\u00b7\u22c5]", "*"),
    (r"\\div(?![a-z])|[\u00f7\u2044\u2215]", "/"),
    (r"\\approx|\u2248", "="),
    (r"\^\{?\\circ\}?", "\u00b0"),
    (r"\\?[$\u20ac\u00a3\u00a5]|\\(?:left|right|displaystyle)(?![a-z])|\\!|\\(?=%)|\u200b", ""),
    (r"\\\\|\\[,;: ()\[\]]|\\q?quad|~", " "),
    (r"\\(?:text|textbf|mathrm|mathbf|mbox)\s?\{([^{}]{0,200})\}", r" \1 "),
    (r"(?<![\w)}*])\*\*(?=\S)([^*\n]{1,200})(?<=\S)\*\*(?![\d(])", r"\1"),
    (r"\*\*", "^"),
    (r"\\[dt]?frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
)
_TOKEN = re.compile(
    r"""(?P<number>(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)
                   (?:[eE][+-]?\d+)?)
      | (?P<sqrt>\\?sqrt(?![a-z])|\u221a) | (?P<frac>\\[dt]?frac) | (?P<pi>\\?pi(?![a-z])|\u03c0)
      | (?P<unknown>\\?(?:sin|cos|tan|log|ln|exp)(?![a-z])(?=\ ?[\d({_^\\])
                  | \\(?:sin|cos|tan|log|ln|exp|infty|pm|binom|sum|int|overline)(?![a-z])
                  | [\u00b1\u221e])
      | (?P<word>[^\W\d_]+) | (?P<operator>[-+*/^]) | (?P<open>[({\[]) | (?P<close>[)}\]])
      | (?P<equals>=) | (?P<other>\\[a-zA-Z]+|\S)""",
    re.VERBOSE,
)


def normalize(text: str) -> str:
    """One spelling for each operator, and no currency signs, emphasis or LaTeX spacing."""
    if len(text) >= MAX_TEXT:
        raise OverLimit
    for pattern, replacement in _BEFORE_NFKC:
        text = re.sub(pattern, replacement, text)
    # By character, since reordering a long run of combining marks takes quadratic time.
    text = text.translate({ord(c): unicodedata.normalize("NFKC", c)[:4] for c in set(text)})
    if len(text) >= 2 * MAX_TEXT:
        raise OverLimit
    for pattern, replacement in _AFTER_NFKC:
        text = re.sub(pattern, replacement, text)
    return text


def tokenize(text: str, variables: frozenset[str]) -> list[Token]:
    """The tokens of normalized text. A short word made of `variables` is their product."""
    tokens: list[Token] = []
    for found in _TOKEN.finditer(text):
        kind, word, start = str(found.lastgroup), found[0], found.start()
        spaced = start > 0 and text[start - 1].isspace()
        if kind == "word" and word.lower() in SCALES and tokens and tokens[-1].kind == "number":
            kind, word = "scale", word.lower()
        elif kind == "word" and word == "x" and "x" not in variables and _is_times(text, start):
            kind, word = "operator", "*"
        elif kind == "word" and _is_product(word, variables):
            for at, letter in enumerate(word, start):
                tokens.append(Token("letter", letter, spaced and at == start, at, at + 1))
            continue
        tokens.append(Token(kind, word, spaced, start, found.end()))
    return tokens


def _is_product(word: str, variables: frozenset[str]) -> bool:
    return word.isascii() and (len(word) == 1 or (len(word) <= 3 and variables.issuperset(word)))


def _is_times(text: str, at: int) -> bool:
    before, after = text[max(at - 2, 0) : at].strip(), text[at + 1 : at + 3].strip()
    return before[-1:].isdigit() and after[:1].isdigit()
