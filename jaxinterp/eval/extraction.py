"""Finding the answer in a text."""

import re
from typing import NamedTuple

from jaxinterp.eval.tokens import (
    MAX_CHARACTERS,
    MAX_NESTING,
    MAX_TOKENS,
    OverLimit,
    Token,
    Unparseable,
    tokenize,
)

_MARKERS_TRIED = 8
_BOXED = re.compile(r"\\(?:boxed|fbox) ?\{(?!\s*+\})")
_MARKER = re.compile(
    r"(?:(?<!#)####(?!#| *+\d++\. ++[A-Z])|(?<![^\s.])(?<![a-z] )A:|(?i:\banswer(?: is\b| ?[:=])))"
    r"[\s:=]*+(?i:(?:about|approximately|exactly|equal to|therefore|then|thus) )?"
)
_CODE = re.compile(
    r"__\w{1,40}__|\b(?!sqrt|pi\()[A-Za-z_]\w{2,40}+\((?!e?s\))|[A-Za-z)\]]\.[a-z_]{1,40}+[(\[]"
    r"|\blambda\b[\w ,*]{0,40}:|\bfor \w{1,40} in [\[(]|\[\d{1,9}\] ?\*"
)
_STATEMENT = re.compile(
    r"\s*+(?:import [\w.]++ *+(?:[;,\n]|as |$)|from [\w.]++ import |def \w++\(|while \w++:)"
)
_ENDS_VALUE = ("number", "letter", "pi", "close", "scale")
_STARTS_VALUE = ("number", "letter", "pi", "open", "sqrt", "frac", "unknown")
_PROSE = ("word", "other", "equals")


class Answer(NamedTuple):
    text: str
    tokens: list[Token]


def extract(text: str, pick: str, variables: frozenset[str]) -> Answer:
    """The answer in normalized text: boxed, else marked, else its first or last number."""
    return marked(text, pick, variables) or _unmarked(text, pick, variables)


def marked(text: str, pick: str, variables: frozenset[str]) -> Answer | None:
    """The answer that a box or a marker points to, if there is one."""
    order = 1 if pick == "first" else -1
    for box in list(_BOXED.finditer(text))[::order][:1]:
        return alone(_braced(text, box.end()), variables)
    # `A: 5 and 6 make 11. The answer is 11.` A marker before more numbers may only open a solution.
    fallback = None
    for marker in list(_MARKER.finditer(text))[::order][:_MARKERS_TRIED]:
        line = text[marker.end() : marker.end() + MAX_CHARACTERS + 1].partition("\n")[0]
        tokens = tokenize(line, variables)
        span = _leading(tokens, variables)
        if span is None:
            continue
        if not re.search(r"\d", re.split(r"\.\s", line[span[-1].end :])[0]):
            return _after_marker(line, span)
        fallback = fallback or (line, span)
    return _after_marker(*fallback) if fallback else None


def alone(text: str, variables: frozenset[str]) -> Answer:
    """A text that is nothing but an answer, perhaps with `x =` before it and a unit after."""
    if len(text) > MAX_CHARACTERS:
        raise OverLimit
    text = text.rpartition("=")[2]
    tokens = tokenize(text, variables)
    spans = _spans(tokens, variables)
    if not spans or spans[0][0] != tokens[0] or _CODE.search(text):
        raise Unparseable
    unit = text[spans[0][-1].end :]
    if not re.fullmatch(r"(?:[^\W\d_]|[\s/%\u00b0.]|\^\{?[23]\}?)*+", unit):
        raise Unparseable
    # In `5/hour` the stroke belongs to the unit.
    span = spans[0][:-1] if spans[0][-1].text == "/" and unit[:1].isalpha() else spans[0]
    return _answer(text, _within_limits(span))


def _braced(text: str, start: int) -> str:
    depth = 1
    for brace in re.finditer("[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start : start + brace.start()]
    raise Unparseable


def _leading(tokens: list[Token], variables: frozenset[str]) -> list[Token] | None:
    """The value that opens a line. Of `x = 3 + 4 = 7` that is the last side."""
    spans = {span[0]: span for span in _spans(tokens, variables)}
    span, at = None, 0
    while at < len(tokens) and tokens[at] in spans:
        span = spans[tokens[at]]
        at += len(span)
        if at == len(tokens) or tokens[at].kind != "equals":
            break
        at += 1
    return span if span and _has_value(span, variables) else None


def _after_marker(line: str, span: list[Token]) -> Answer:
    several = re.match(r"[,:._]\d|,? or -?\d|, -?\d+\s*(?:[,.]|$)", line[span[-1].end :])
    if several or _CODE.match(line):
        raise Unparseable
    return _answer(line, _trim(_within_limits(span)))


def _unmarked(text: str, pick: str, variables: frozenset[str]) -> Answer:
    anchor = "|".join([r"\d|\u03c0|\bpi\b", *(rf"\b{letter}\b" for letter in variables)])
    places = [found.start() for found in re.finditer(anchor, text)] or [0]
    at = places[0 if pick == "first" else -1]
    start = max(text.rfind("\n", 0, at) + 1, at - MAX_CHARACTERS - 1)
    line = text[start:at] + text[at : at + MAX_CHARACTERS + 1].partition("\n")[0]
    if _CODE.search(line) or _STATEMENT.match(text):
        raise Unparseable
    spans = _spans(tokenize(line, variables), variables)
    spans = [span for span in spans if _has_value(span, variables) and not _is_unit(line, span)]
    if not spans:
        raise Unparseable
    span = _within_limits(spans[0 if pick == "first" else -1])
    before = text[: start + span[0].start].rstrip()
    if span[0].text == "-" and before and not before.endswith("="):
        # A bullet, a dash or a hyphen.
        span = span[1:] if span[1].spaced or text[start + span[0].start - 1].isalpha() else span
    span = _trim(span)
    whole = text.strip().rstrip(".") == _answer(line, span).text
    return _answer(line, span if whole and pick == "last" else _one_number(span, pick))


def _is_unit(line: str, span: list[Token]) -> bool:
    """Whether this is the power in `5 cm^2` or `5 m^2`."""
    unit = re.search(r"\d ?[a-z/]{1,6}$| $", line[max(span[0].start - 8, 0) : span[0].start])
    power = re.match(r"\^\{?[23]\b", line[span[0].start :]) and unit
    metres = re.match(r"m\^\{?[23]\b", line[span[0].start :]) and unit
    return bool(power or metres)


def _one_number(span: list[Token], pick: str) -> list[Token]:
    """Of a sum or product of plain numbers, as in `pages 10-12`, the first or last number."""
    if any(token.kind not in ("number", "operator") or token.text == "^" for token in span):
        return span
    numbers: list[list[Token]] = [[]]
    for token in span:
        if token.text in ("+", "-", "*") and numbers[-1] and numbers[-1][-1].kind == "number":
            numbers.append([])
        else:
            numbers[-1].append(token)
    return numbers[0 if pick == "first" else -1]


def _spans(tokens: list[Token], variables: frozenset[str]) -> list[list[Token]]:
    """The unbroken stretches of mathematics."""
    spans: list[list[Token]] = [[]]
    for index, token in enumerate(tokens):
        if token.kind in _PROSE or (spans[-1] and _starts_anew(tokens, index, variables)):
            spans.append([])
        if token.kind not in _PROSE:
            spans[-1].append(token)
    return [span for span in spans if span]


def _starts_anew(tokens: list[Token], index: int, variables: frozenset[str]) -> bool:
    before, token = tokens[index - 1], tokens[index]
    if before.kind == "letter" and before.text not in variables and token.spaced:
        # `a -5` and `I (5)` are prose, and `y + 1` is not.
        return before.text in "aAI" or token.kind != "operator"
    if not token.spaced or before.kind not in _ENDS_VALUE or token.kind not in _STARTS_VALUE:
        return False
    if token.kind == "number":
        after = tokens[index + 1 : index + 3]
        mixed = [(t.kind, t.spaced) for t in after] == [("operator", False), ("number", False)]
        return not (before.kind == "number" and mixed and after[0].text == "/")
    if token.kind == "letter":
        return token.text not in variables
    return token.text in "([" and not variables


def _has_value(span: list[Token], variables: frozenset[str]) -> bool:
    return any(
        token.kind in ("number", "pi") or (token.kind == "letter" and token.text in variables)
        for token in span
    )


def _within_limits(span: list[Token]) -> list[Token]:
    if not span:
        raise Unparseable
    if len(span) > MAX_TOKENS or span[-1].end - span[0].start >= MAX_CHARACTERS:
        raise OverLimit
    if abs(_unclosed(span)) > MAX_NESTING:
        raise OverLimit
    return span


def _unclosed(span: list[Token]) -> int:
    return sum((token.kind == "open") - (token.kind == "close") for token in span)


def _trim(span: list[Token]) -> list[Token]:
    """Drop the brackets and strokes that belong to the prose around a value."""
    while len(span) > 1:
        unclosed, first, last = _unclosed(span), span[0], span[-1]
        if last.kind == "open" or last.text in "+-*/" or (last.kind == "close" and unclosed < 0):
            span = span[:-1]
        elif first.kind == "close" or first.text in "*/" or (first.kind == "open" and unclosed > 0):
            span = span[1:]
        else:
            break
    return span


def _answer(text: str, span: list[Token]) -> Answer:
    if not span:
        raise Unparseable
    return Answer(text[span[0].start : span[-1].end], span)
