"""The stretches of mathematics in a line of prose, each of them whole."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from jaxinterp.eval.tokens import ENDS_VALUE, SCALES, Token, closing, tokenize
from jaxinterp.eval.units import unit_at_start

_PROSE = ("word", "other", "connective", "comma")
_VALUES = ("number", "numeral", "pi", "infinity")
# In prose, the m of 12m is no variable, and `3 apples + 4 apples = 7` is one calculation.
_GLUED_UNIT = re.compile(r"(?<=\d)(?:[mgshlLNJWV]|(?=[a-z]{0,3}[aeiou])[a-z]{3,4})\b(?![_(])")
_NO_UNIT = "|".join([*SCALES, "and", "is", "are", "gets?"])
_INNER_UNIT = re.compile(rf"(?<=\d) (?!(?:{_NO_UNIT})\b)(?:[a-z]{{3,}}+|[ck][mg])(?= [-+*/=] +\d)")


@dataclass(frozen=True)
class TokenSpan:
    """Some tokens of `line`."""

    line: str
    tokens: list[Token]

    @property
    def text(self) -> str:
        return self.line[self.tokens[0].start : self.tokens[-1].end]

    @property
    def before(self) -> str:
        return self.line[: self.tokens[0].start]

    @property
    def after(self) -> str:
        return self.line[self.tokens[-1].end :]

    @property
    def unit(self) -> str | None:
        last = self.tokens[-1].text
        return last if last in ("°", "%") else unit_at_start(self.after)

    def gap_to(self, other: "TokenSpan") -> str:
        return self.line[self.tokens[-1].end : other.tokens[0].start]

    def joined(self, other: "TokenSpan", word: str) -> "TokenSpan":
        at = self.tokens[-1].end
        joint = Token("connective", word, True, at, at)
        return TokenSpan(self.line, [*self.tokens, joint, *other.tokens])


def find_spans(line: str, variables: Collection[str]) -> list[TokenSpan]:
    """The stretches of the line that hold a number, one of the `variables`, or an empty set."""
    line = _GLUED_UNIT.sub(lambda unit: " " * (unit[0][0] not in variables) + unit[0], line)
    line = _INNER_UNIT.sub("", line)
    tokens = tokenize(line, variables)
    runs: list[list[Token]] = [[]]
    depth = 0
    for index, token in enumerate(tokens):
        prose = token.kind in _PROSE and not (depth > 0 and token.kind in ("comma", "connective"))
        if prose or (runs[-1] and depth <= 0 and _starts_anew(tokens, index)):
            runs.append([])
            depth = 0
        if not prose:
            runs[-1].append(token)
            depth += (token.kind == "open") - (token.kind == "close")
    spans = [TokenSpan(line, _trimmed(run, line)) for run in runs if run]
    return [span for span in spans if _has_value(span.tokens, variables)]


def _starts_anew(tokens: list[Token], index: int) -> bool:
    before, token = tokens[index - 1], tokens[index]
    if not token.spaced or before.kind not in ENDS_VALUE:
        return False
    earlier = {t.kind for t in tokens[max(index - 5, 0) : index]}
    if token.kind == "number":
        following = [t.text for t in tokens[index + 1 : index + 2] if not t.spaced]
        mixed_number = before.kind == "number" and following == ["/"]
        return not (mixed_number or following == ["^"] or earlier & {"subscript", "function"})
    if token.text in ("(", "["):
        # `2 (x + 1)` is a product, and `46 (12 + 34)` is an answer with a remark.
        inside = tokens[index : closing(tokens[: index + 60], index)]
        kinds = {t.kind for t in inside}
        product = {"letter", "operator"} <= kinds or "function" in earlier
        return not product or bool(kinds & {"word", "relation"})
    return False


def _has_value(tokens: list[Token], variables: Collection[str]) -> bool:
    return any(
        token.kind in _VALUES or token.text == r"\{" or token.text in variables for token in tokens
    )


def _trimmed(tokens: list[Token], line: str) -> list[Token]:
    """Without the brackets, dashes and marks that belong to the prose around a value."""
    in_table = sum(token.kind == "bar" for token in tokens) % 2 or line.lstrip().startswith("| ")
    # More than a few of them are no punctuation, and are left for the parser to refuse.
    for _ in range(min(6, len(tokens) - 1)):
        first, last, after = tokens[0], tokens[-1], line[tokens[-1].end :]
        unclosed = sum((token.kind == "open") - (token.kind == "close") for token in tokens)
        loose = ("open", "comma", "connective", *["close"] * (unclosed < 0))
        opens_remark = first.text in ("(", "[") and unclosed > 0 and after.strip(" .,")
        dash = last.text in ("-", "/", "*") and after.strip()
        stray = (")", "]", "}", "=", "≈", *["|"] * in_table)
        if last.kind in loose or last.text == "!" or dash or (in_table and last.kind == "bar"):
            tokens = tokens[:-1]
        elif opens_remark or first.text in stray or _is_dash(tokens, line):
            tokens = tokens[1:]
    return tokens


def _is_dash(tokens: list[Token], line: str) -> bool:
    """Whether the first token is a bullet, a dash or a hyphen rather than a sign."""
    before = line[: tokens[0].start]
    if tokens[0].text == "*":
        return not before.strip()
    if tokens[0].text != "-" or re.search(r"(?:\bis|[=:]) *$", before[-20:]):
        return False
    return before[-1:].isalpha() or (tokens[1].spaced and bool(before.strip()))
