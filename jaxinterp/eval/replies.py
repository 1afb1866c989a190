"""The parts of a reply: its boxes, its markers and its sentences."""

import re
from collections.abc import Iterator
from typing import Literal, TypeVar

from jaxinterp.eval.limits import MAX_CHARACTERS, OverLimit, Unparseable

Pick = Literal["first", "last"]
Rule = Literal["box", "marker", "unmarked"]
T = TypeVar("T")

_MARKERS_TRIED = 8
# A blank box, or one with a placeholder, only repeats the question or the instruction.
_PLACEHOLDER = r"[\s?_.\\]*+(?i:(?:your |final |the )*answer(?: here)?)?\s*+"
BOX = re.compile(rf"\\(?:boxed|fbox|framebox) ?\{{(?!{_PLACEHOLDER}\}})")
_BETWEEN_BOXES = re.compile(
    r"\s*+(?:(?:[a-z]{1,12}+\s*+)??(?:[,;.]?\s*+(?i:and|or)\b,?|[,;]))?\s*+"
    r"(?:[-*•] ++)?(?:\w{1,3} *+=\s*+)?"
)
# In "the answer is correct" and "the answer is found by", nothing is marked.
ABOUT_THE_ANSWER = re.compile(
    r"(?<=answer is) (?:(?:indeed |not )?(?:correct|incorrect|valid|reasonable|wrong)\b(?! ?:)"
    r"|(?:[a-z]{2,12}ed|found|given) (?:by|from|using|through|when|if|after) [a-z]{2})"
)
# What `states` an answer gives it at once. A `label`, "A:" or "####" may also open a solution.
MARKER = re.compile(
    r"(?:(?<!#)####(?!#| *+\d++[.)] ++[A-Z])|(?<![^\s.])(?<![a-z] )A:"
    r"|(?i:(?P<states>\b(?:answers?|final result|correct (?:option|choice))"
    rf"(?: is| are| would be| should be)\b(?!{ABOUT_THE_ANSWER.pattern})"
    r"|\bfinal[ _]?answer(?:[ :]*+(?=\n)|[\"']? ?[:=]))"
    r"|(?P<label>(?<![a-z])ans(?:wer)?(?:[\"']? ?[:=]| - )|(?:^|\"|final.)(?:result|final)\"? ?:"
    r"|^#* *answer *\n)))[\s:=\"']*+"
    r"(?i:(?:about|approximately|exactly|equal to|therefore|then|thus|indeed|simply) )?",
    re.MULTILINE,
)
# A sentence with one of these words refuses to answer, or does not commit to its answer.
HEDGE = re.compile(
    r"(?i)\b(?:sorry|maybe|perhaps|possibly|might|(?:may|could) be|unsure|uncertain|unable|doubt"
    r"|impossible|refuse|not (?:sure|certain)|no (?:idea|way|answer)|anything (?:but|except)"
    r"|(?:i|we)(?:.m|.re| [a-z]+)?(?: ?not|n['\u2019]t))\b"
)
_SUPPOSES = re.compile(r"(?i)\b(?:whether|if|suppos(?:e|ing)|assum(?:e|ing)|check|verify|wrong)\b")
SENTENCE = re.compile(r"(?:[^.?!\n]|[.?!](?=[^\s]))++[.?!]?")
_WORDS = re.compile(r"[a-z]{2} [a-z]{2}")
_BULLETS = r"[-*•] [^\n]*+(?:\n\s*+[-*•] [^\n]*+)*+"


def in_order(items: list[T], pick: Pick) -> list[T]:
    return items if pick == "first" else items[::-1]


def boxed(text: str, pick: Pick) -> str | None:
    """The content of the first or last box. Boxes that make a list are one answer."""
    contents: list[str] = []
    reached: tuple[int, int] | None = None
    for box in in_order(list(BOX.finditer(text)), pick)[:_MARKERS_TRIED]:
        end = _closing_brace(text, box.end())
        extent = (box.start(), len(text) if end is None else end + 1)
        if reached is not None:
            (_, gap_start), (gap_end, _) = sorted([reached, extent])
            if gap_start > gap_end or not _BETWEEN_BOXES.fullmatch(text, gap_start, gap_end):
                break
        if end is None:
            raise Unparseable
        contents.append(text[box.end() : end].strip())
        reached = extent
    if not contents:
        return None
    if sum(map(len, contents)) > MAX_CHARACTERS:
        raise OverLimit
    content = ", ".join(dict.fromkeys(in_order(contents, pick)))
    return re.sub(r"\\boxed ?(?=\{)", "", content)


def marked_lines(text: str, pick: Pick) -> Iterator[tuple[re.Match[str], str]]:
    """Markers such as "the answer is" in the order to try them, each with the rest of its line."""
    for marker in in_order(list(MARKER.finditer(text)), pick)[:_MARKERS_TRIED]:
        clause = re.split(r"[.!?,;:\n]|\b(?:but|so|then)\b", text[: marker.start()][-80:])[-1]
        if HEDGE.search(clause) or _SUPPOSES.search(clause):
            raise Unparseable
        rest = text[marker.end() :][: MAX_CHARACTERS + 1]
        if "\n" in marker[0] and (bullets := re.match(_BULLETS, rest)):
            rest = _on_one_line(bullets[0])
        yield marker, rest.partition("\n")[0]


def _on_one_line(bullets: str) -> str:
    """A list's items without their bullets, of which a dash would pass for a minus sign."""
    return ", ".join(line.strip()[2:].strip() for line in bullets.split("\n") if line.strip())


def statements(text: str, prompt: str) -> list[str]:
    """The sentences that are no question, heading or copy of the prompt."""
    text = re.sub(r"(?i)\b(?:step|case|part|problem|question) \d{1,2} ?[:.]", "", text)
    if re.search(r"(?m)^1[.)] ", text) and re.search(r"(?m)^2[.)] ", text):
        text = re.sub(r"(?m)^\d{1,2}[.)] ", "", text)
    text = re.sub(
        rf"\b(is|are|equals):? *+\n\s*+({_BULLETS})?",
        lambda lead_in: f"{lead_in[1]} {_on_one_line(lead_in[2] or '')}",
        text,
    )
    sentences = [sentence for sentence in SENTENCE.findall(text) if sentence.strip()]
    # A bare "46?" is a hesitant answer.
    sentences = [s for s in sentences if not (s.endswith("?") and " " in s.strip())]
    return [s for s in sentences if not (_WORDS.search(s) and s.strip(" .") in prompt)]


def _closing_brace(text: str, start: int) -> int | None:
    """Where the brace that is open at `start` closes, if it does."""
    depth = 1
    for brace in re.compile(r"(?<!\\)[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    return None
