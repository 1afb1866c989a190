"""Finding the mathematical answer in a normalized reply. It is taken whole or not at all."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from jaxinterp.eval import replies
from jaxinterp.eval.limits import MAX_CHARACTERS, OverLimit, Unparseable
from jaxinterp.eval.replies import Pick, Rule
from jaxinterp.eval.spans import TokenSpan, find_spans
from jaxinterp.eval.tokens import ENDS_VALUE, FUNCTIONS, Token, split, tokenize
from jaxinterp.eval.words import number_in_words

_SENTENCES_TRIED = 12
_CODE = re.compile(
    rf"__\w{{1,40}}__|\b(?!(?:sqrt|pi|log2|log10|{FUNCTIONS})[(_])[A-Za-z_]\w{{2,40}}+"
    r"(?<!sqrt)\((?!e?s\))|[A-Za-z)\]]\.[a-z_]{1,40}+[(\[]"
    r"|\blambda\b[\w ,*]{0,40}:|\bfor \w{1,40} in [\[(]|\[\d{1,9}\] ?\*"
)
# A program, or JSON with several numbers.
_PROGRAM = re.compile(
    r"\s*+(?:import [\w.]++ *+(?:[;,\n]|as |$)|from [\w.]++ import |def \w++\(|while \w++:"
    r"|(?:[^:]*+(?<=\"): ?\"?-?\d){2})"
)
_BOUND = "(?:less|more|greater|fewer|smaller|larger) than|at (?:least|most)|over|under|above|below"
# Words before and after a value which make it a part of something else.
_BEFORE_A_PART = re.compile(
    rf"(?i)(?:(?:^|\b(?:is|be)) *(?:{_BOUND}|up to|n?either)|\b(?:than|twice|half|between|minus)"
    r"|\d%? (?:to|through|(?:out )?of|from|by|remainder|R)|\b(?:between|of|add(?:ing)?) \S+ and"
    r"|\b(?:root|square|cube|log|logarithm|sine|cosine|tangent|factorial|reciprocal|inverse"
    r"|multiple|power|half|third|quarter)s? of) +$"
)
_AFTER_A_PART = re.compile(
    r" *(?:[a-z]+ +)?(?:or +(?:more|less|fewer|greater|higher|lower|above|below)\b"
    r"|[,(]? *(?:or +)?(?:maybe|perhaps|possibly) +-?\d|\(or \d+\)"
    r"|(?:to|through|(?:out )?of|remainder|R) +-?\d)| +-?\d|_|, *\.\.\."
    rf"| +is (?:{_BOUND})\b| +(?:less|more) than [b-z]\b| +if\b.*\botherwise\b"
    r"| +(?:is|would be)(?: wrong| incorrect|(?: not|n't) (?:the|it|right|correct))\b"
)
# A value that is only supposed, is denied, or stands in a remark in brackets.
_SET_ASIDE = re.compile(
    r"(?i)\b(?:if|whether|suppose|assume)\b(?:(?!\bthen\b)[^,;:])*$|\d[^()]*\([^()]*$"
    r"|(?:not|n['\u2019]t|\bnever|instead of|rather than) "
    r"(?:(?!\b(?:but|so|and|then|is|are)\b)[^,;:=])*$"
)
_BEFORE_A_RESULT = re.compile(
    r"(?i)(?<!which )(?<!that )\b(?:is|are|equals?|gives?|makes?|yields?|gets?|be|results in|so"
    r"|thus|hence)(?: us| you| about| approximately)?:? +$|⇒ *$"
)
_JOINT = re.compile(r" *(?:[A-Za-z]+(?:\^\{?\d\}?)? *)??(?:([,;])|,? *\b(or|and)\b) *")
_CHOICE_LABEL = re.compile(r"^ *\( *[A-E] *\) *(?=[-\d\\(])")


@dataclass(frozen=True)
class Question:
    """What guides the search: the expected answer's letters and shape, and the prompt if known.

    `bold` holds what was in bold in the picked sentence, before the reply was normalized.
    """

    variables: frozenset[str] = frozenset()
    several: bool = False
    prompt: str = ""
    bold: Collection[str] = ()


def extract(text: str, pick: Pick, question: Question) -> tuple[TokenSpan, Rule]:
    """A reply's answer, and the rule that found it."""
    if (box := replies.boxed(text, pick)) is not None:
        return alone(box, question.variables), "box"
    if span := _marked(text, pick, question):
        return span, "marker"
    return _unmarked(text, pick, question), "unmarked"


def alone(text: str, variables: frozenset[str]) -> TokenSpan:
    """A text that is nothing but an answer, perhaps with a name before it and a unit after."""
    if len(text) > MAX_CHARACTERS:
        raise OverLimit
    text = _CHOICE_LABEL.sub("", " ".join(text.split())).rstrip(". ")
    text = re.sub(r"^(?:[A-Za-z]{2}[A-Za-z ]*?(?:[a-z]{2} *[=≈:]| is )|[=≈])", "", text)
    text = re.sub(r"(?<=\d) \([A-Za-z ]{3,}\)$", "", number_in_words(text) or text)
    if _CODE.search(text):
        raise Unparseable
    kept: list[Token] = []
    in_unit = False
    for token in tokenize(text, variables | {"a"}):
        if token.kind == "word":
            after_value = kept and (kept[-1].kind in ENDS_VALUE or kept[-1].text == "/")
            if not after_value or re.match(rf"(?:{_BOUND}|not)\b", text[token.start :]):
                raise Unparseable
            # In `5/hour` the stroke belongs to the unit.
            kept, in_unit = kept[:-1] if kept[-1].text == "/" else kept, True
        elif not (in_unit and token.text == "."):
            if in_unit and token.kind not in ("comma", "connective", "close", "relation"):
                raise Unparseable
            kept.append(token)
            in_unit = False
    if not kept or (in_unit and re.search(r"\b(?:a[nst]|b[ey]|m[ey])$", text)):
        raise Unparseable  # The "at" of "2 at" is no unit.
    return TokenSpan(text, kept)


def without_what_was_asked(span: TokenSpan, question: Question) -> TokenSpan:
    """The 7 of `a + b = 7` if the prompt asks for a + b. Otherwise that is an equation."""
    sides, signs = split(span.tokens, "relation")
    if question.several or signs != ["="] or not all(sides):
        return span
    left = " *".join(re.escape(token.text) for token in sides[0])
    asked = rf"[A-Za-z]{{2}} +{left} *(?:[.?,]|$| (?:if|when|given|for|in)\b)"
    return TokenSpan(span.line, sides[1]) if re.search(asked, question.prompt) else span


def _marked(text: str, pick: Pick, question: Question) -> TokenSpan | None:
    """The answer that a marker points to, if there is one."""
    for marker, line in replies.marked_lines(text, pick):
        sentence = re.split(r"\.\s", line)[0]
        rest = text[marker.end() + len(sentence) :]
        sentence = _CHOICE_LABEL.sub("", number_in_words(sentence) or sentence)
        if not (spans := _values(sentence, question, commas=True)):
            continue
        if replies.HEDGE.search(spans[0].before):
            raise Unparseable
        at_once = re.fullmatch(r"(?:[\w ]*[=≈])?[ (\[]*", spans[0].before)
        if at_once and (marker["states"] or len(spans) == 1):
            return _whole(spans[0])
        # In `A: 5 and 6 make 11. The answer is 11.` the first marker only opens a solution.
        works_on = "=" in rest or replies.MARKER.search(rest)
        if not marker["states"] and (works_on or not (at_once or marker["label"])):
            continue
        span = _result(spans) or (spans[0] if at_once or len(spans) == 1 else None)
        may_open_work = not (at_once or marker["states"] or text[: marker.start()].strip())
        if span is None or (may_open_work and _numbers(rest)):
            raise Unparseable
        return _whole(span)
    return None


def _unmarked(text: str, pick: Pick, question: Question) -> TokenSpan:
    """The first or last value that the reply states and does not merely repeat from the prompt."""
    if _PROGRAM.match(text):
        raise Unparseable
    letters = [rf"\b{re.escape(letter[0])}" + r"(?![a-z]{3})" for letter in question.variables]
    anchor = re.compile("|".join([r"\d|[π∞]|\bpi\b|\\\{", *letters]))
    sentences = [s for s in replies.statements(text, question.prompt) if anchor.search(s)]
    signed = text.lstrip().startswith("-") and not re.search(r"\S *\n *+- ", text)
    for sentence in replies.in_order(sentences, pick)[:_SENTENCES_TRIED]:
        # Enough of a very long sentence to hold its answer, or to show that it is too long.
        at = replies.in_order(list(anchor.finditer(sentence)), pick)[0].start()
        sentence = sentence[max(at - MAX_CHARACTERS - 1, 0) : at + MAX_CHARACTERS + 1]
        if _CODE.search(sentence):
            raise Unparseable
        if not signed:
            sentence = re.sub(r"^ *- +(?=\S)", "", sentence)  # A bullet.
        spans = _values(sentence, question, commas=question.several)
        if spans and pick == "first" and (opening := _continuation(spans[0], text, question)):
            return opening
        if replies.HEDGE.search(sentence) or (not spans and _SET_ASIDE.search(sentence[-80:-1])):
            raise Unparseable
        if spans and not _is_echo(spans, question.prompt):
            return _whole(_chosen(spans, pick, question))
    raise Unparseable


def _values(sentence: str, question: Question, *, commas: bool) -> list[TokenSpan]:
    """The values that a sentence asserts."""
    spans = _lists(find_spans(sentence, question.variables), commas=commas)
    # A closing remark, as in "46 (12 + 34)".
    if len(spans) > 1 and re.fullmatch(r"\([^(),]*\)[ .]*", spans[-1].text + spans[-1].after):
        spans.pop()
    if replies.ABOUT_THE_ANSWER.search(sentence):
        spans = list(filter(_is_stated, spans))
    return [span for span in spans if not _SET_ASIDE.search(span.before[-80:])]


def _chosen(spans: list[TokenSpan], pick: Pick, question: Question) -> TokenSpan:
    """Of a sentence's values, the one in bold, or else the first new one or the last."""
    in_bold = {span.text for part in question.bold for span in find_spans(part, question.variables)}
    stressed = [span for span in spans if in_bold & {span.text, span.text.split("=")[-1].strip()}]
    if len(stressed) == 1 and not any(map(_is_stated, spans[spans.index(stressed[0]) + 1 :])):
        return stressed[0]
    if pick == "last":
        return spans[-1]
    given = set(_numbers(question.prompt))
    new = [s for s in spans if _is_stated(s) or not given.issuperset(_numbers(s.text))]
    return _result(spans) or (new if new and spans[0].before.strip() else spans)[0]


def _whole(span: TokenSpan) -> TokenSpan:
    is_part = _BEFORE_A_PART.search(span.before[-60:]) or _AFTER_A_PART.match(span.after)
    if is_part or _CODE.match(span.line):
        raise Unparseable
    return span


def _is_stated(span: TokenSpan) -> bool:
    return "=" in span.text or bool(_BEFORE_A_RESULT.search(span.before[-40:]))


def _result(spans: list[TokenSpan]) -> TokenSpan | None:
    """The 46 of "the sum of 12 and 34 is 46"."""
    goes_on = re.match(r",? *(?:and|by|from|to|of|is|times|so|thus|hence|⇒)(?!\w)", spans[0].after)
    between = spans[0].gap_to(spans[-1])
    is_reason = re.search(r"\b(?:because|since|as|which)\b", between)
    is_result = _BEFORE_A_RESULT.search(between[-40:])
    return spans[-1] if goes_on and is_result and not is_reason else None


def _is_echo(spans: list[TokenSpan], prompt: str) -> bool:
    """Whether a sentence such as "Let us add 12 and 34" only has the question's numbers."""
    sentence = spans[0].line
    numbers = set(_numbers(sentence))
    concludes = any(map(_is_stated, spans)) or re.match(r" *(?:So|Therefore|Thus)\b", sentence)
    if concludes or not numbers or not numbers <= set(_numbers(prompt)):
        return False
    # One number may be the answer by chance, unless it keeps the question's word beside it.
    phrases = re.findall(r"(?=\b([A-Za-z]+ \d+|(?<=\w )\d+ [a-z]+)\b)", sentence)
    return len(spans) > 1 or any(re.search(rf"\b{phrase}\b", prompt) for phrase in phrases)


def _continuation(span: TokenSpan, text: str, question: Question) -> TokenSpan | None:
    """The value with which a base model completes its prompt: the 158 of `158 + 3 = 161`."""
    left_side = "".join(token.text for token in split(span.tokens, "relation")[0][0])
    restates = len(span.tokens) > 1 and left_side in "".join(question.prompt.split())
    if restates or not text.lstrip().startswith(span.text):
        return None
    awaited = question.prompt.rstrip().endswith(("=", ","))
    in_series = awaited and not question.several and span.text.count(",") > 1
    runs_on = not span.after.strip() and (awaited or "=" not in span.text or text.startswith(" "))
    number = re.match(rf"-?[\d.,/]*?\d(?= ?[-+*={',' * in_series}])", span.text)
    if number and (runs_on or in_series) and not re.search(r"[^-+*/=\d., ]", span.text):
        return find_spans(number[0], ())[0]
    return span if awaited else None


def _lists(spans: list[TokenSpan], *, commas: bool) -> list[TokenSpan]:
    """The spans, with those that only make an answer together joined into one.

    Those are alternatives, measures in two units, and with `commas` the items of any list.
    """
    joined = spans[:1]
    for index, span in enumerate(spans[1:], 1):
        previous = joined[-1]
        gap = previous.gap_to(span)
        joint = _JOINT.fullmatch(gap)
        word = (joint[2] or ",") if joint else None
        if gap == ",":
            word = ","  # 3,75 may have a decimal comma, and is neither 3 nor 75.
        elif previous.unit and span.unit not in (None, previous.unit):
            if word == "or":
                continue  # "120 minutes, or 2 hours" gives one answer twice.
            word = "and" if re.fullmatch(r" *[a-z]+ +(?:and +)?", gap) else None  # "2 hours 30 min"
        elif word in (",", "and"):
            ends = re.match(r" *(?:[a-z]+(?:\^\{?\d\}?)? *)?(?:$|[.!,;)]|and\b|or\b)", span.after)
            name = re.match(r"[^\W\d]\w* *[=<>≤≥]", span.text)
            solutions = name and spans[index - 1].text.startswith(name[0])
            plural = re.search(r"\bare:? +$", previous.before[-20:])
            word = word if solutions or (ends and (commas or plural)) else None
        if word is None:
            joined.append(span)
        else:
            joined[-1] = previous.joined(span, word)
    return joined


def _numbers(text: str) -> list[str]:
    return re.findall(r"\d+(?:[.,]\d+)*", text)
