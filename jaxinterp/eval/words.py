"""Answers that are a few words, or the letter of a choice."""

import re
from collections.abc import Iterator

from jaxinterp.eval import replies
from jaxinterp.eval.limits import MAX_CHARACTERS, Unparseable
from jaxinterp.eval.replies import Pick, Rule

MAX_WORDS = 6

_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen""".split()  # noqa: SIM905
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()  # noqa: SIM905
_IN_WORDS = _SMALL + [f"{tens} {unit}".strip() for tens in _TENS for unit in ["", *_SMALL[1:10]]]

_CHOICE = re.compile(
    r" *(?i:(?:option|choice|letter) +)?(?:\( *([A-Za-z]) *\)|([A-Z])(?= *[).:,]| +[-(]| *$"
    r"| +(?:is|because|since|as|or|and)\b)|([a-z])(?=\)|\.? *$))"
)
_ANOTHER_CHOICE = re.compile(
    r"(?:\b(?:or|and)\b|^\)? *[,/]) *(?:option )?\(? *[A-J] *(?:[).,]|$|or|and)"
)
_DOUBT = re.compile(rf"{replies.HEDGE.pattern}|\b(?:n?or|not|neither|never|incorrect|wrong)\b|n't")
_CLAUSE_END = re.compile(r"[,;!(]|\.(?:\s|$)| - | (?:because|since|as|with)\b")
_VERB = re.compile(r"\b(?:is|are|was|were|be|choose|pick|select)\b:? |: |\b[Ii]t's ")


def number_in_words(text: str) -> str | None:
    """The digits of a text that is only a number from zero to ninety-nine in words."""
    words = text.strip(" .").lower().replace("-", " ")
    return str(_IN_WORDS.index(words)) if words in _IN_WORDS else None


def as_choice(expected: str) -> str | None:
    """The letter of an expected answer such as "B" or "(b)". Later letters need their brackets."""
    found = re.fullmatch(r"\( *([A-Ja-j]) *\)|([A-J])\)|([A-E])\.?", expected)
    return found[found.lastindex or 0].upper() if found else None


def plain(text: str) -> str:
    """The words alone, without case, punctuation or a leading article."""
    words = re.findall(r"[^\W_]+|[-+](?=\d)", text.casefold())
    return " ".join(words[1:] if len(words) > 1 and words[0] in ("a", "an", "the") else words)


def find_choice(text: str, pick: Pick, prompt: str) -> tuple[str, Rule]:
    """The one letter that a normalized reply chooses."""
    # A reply that goes through the options, one to a line, has not chosen the first or the last.
    listed = len(re.findall(r"(?m)^[- ]*\(?[A-J][).:] ", text)) > 1
    for clause, rule in _clauses(text, pick, prompt):
        parts = re.split(rf"{_VERB.pattern}|(?i:\b(?:option|choice) )", clause)
        readings = [clause] if rule != "unmarked" else parts[1:] if listed else [clause, *parts]
        letter = next(filter(None, map(_letter, readings)), None)
        if letter and (rule != "unmarked" or not _DOUBT.search(clause)):
            return letter, rule
    raise Unparseable


def find_words(text: str, pick: Pick, prompt: str, expected: str) -> tuple[str, Rule]:
    """The words that a normalized reply gives as its answer: `expected`, if it says just that."""
    # The stops and commas of "St. John's" and "Washington, D.C." end nothing.
    spelt_out = r"(?i)\b" + r"[^\w\n]{1,2}".join(map(re.escape, expected.split())) + r"\b"
    text = re.sub(spelt_out, lambda name: re.sub("[.,] ", " ", name[0]), text)
    # These open a reply, whatever explanation follows.
    opening = re.match(r"(?i)\s*+(yes|no|true|false)(?=[,.!\n])", text)
    for clause, rule in _clauses(text, pick, prompt):
        if rule == "unmarked" and opening and expected in ("yes", "no", "true", "false"):
            return opening[1], rule
        return _words_in(clause, expected), rule
    raise Unparseable


def _clauses(text: str, pick: Pick, prompt: str) -> Iterator[tuple[str, Rule]]:
    """Where the answer may be, in the order to try, each with its rule."""
    if (box := replies.boxed(text, pick)) is not None:
        yield box, "box"
        return
    yield from ((line, "marker") for _, line in replies.marked_lines(text, pick))
    for sentence in replies.in_order(replies.statements(text, prompt), pick)[:50]:
        yield sentence[:MAX_CHARACTERS], "unmarked"


def _words_in(sentence: str, expected: str) -> str:
    sentence = re.sub(r"^ *\( *[A-E] *\) +(?=\w)", "", sentence)
    if plain(sentence) == expected:
        return sentence.strip(" .")
    sentence = re.sub(r"(?i)^ *(?:so|thus|therefore|hence), ", "", sentence)
    clause = _CLAUSE_END.split(sentence)[0]
    rest = sentence[len(clause) :]
    if re.match(r",? (?:or|and) |, \w+(?:,| or | and |$)", rest):
        return sentence.strip(" .")  # One of several is not the answer.
    readings = [_VERB.split(clause)[-1], re.split(r" (?:is|was|has|had) the ", clause)[0]]
    for reading in [clause, *([] if _DOUBT.search(clause) else readings)]:
        if plain(reading) == expected:
            return reading.strip()
    if not 0 < len(plain(readings[0]).split()) <= MAX_WORDS or replies.HEDGE.search(clause):
        raise Unparseable
    return (clause if _DOUBT.search(clause) else readings[0]).strip()


def _letter(clause: str) -> str | None:
    found = _CHOICE.match(clause)
    if found is None:
        return None
    if _ANOTHER_CHOICE.search(re.split(r"\.\s", clause[found.end() :])[0]):
        raise Unparseable
    return found[found.lastindex or 0].upper()
