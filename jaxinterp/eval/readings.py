"""What a reply stands by: its text without reasoning, later problems or what it takes back.

Where that is unclear the reply has several readings, and it gets a verdict only if they agree.
"""

import re

from jaxinterp.eval.limits import MAX_TEXT, OverLimit, Unparseable
from jaxinterp.eval.replies import BOX, MARKER, Pick, in_order

_MAX_REASONING = 20 * MAX_TEXT
_TAG = re.compile(
    r"<\|channel\|?>\w++|assistantfinal|\[/?[A-Z_]{4,30}\]"
    r"|(?<!<)[<◁][|\uff5c]?/?[A-Za-z][\w:▁-]{2,30}+(?: \w++=[^<>]{1,80}+)?[|\uff5c]?[>▷]"
)
_CLOSING_TAG = re.compile(r"(?i)/|\bend|_end\b|.final$|^<(?!.(?:begin|start|th|reas))\S+\W>$")
_REASONING_TAG = re.compile(
    r"(?i)think|thought|reason|scratch|analy|reflect|channel|assistantfinal"
)
_OTHER_THAN_HTML = re.compile(r"^(?!</?(?:div|span|strong|code)\b)")
_ANSWER_BLOCK = re.compile(
    r"(?is)[<\[](\w{0,20}(?:answer|final|result|solution|response|output)\w{0,20})[>\]]"
    r"(?!\s*+(?:\.\.\.|answer here)?\s*+</| (?:tags?|and)\b)(.*?)(?:[<\[]/\1[>\]]|\Z)"
)
NEXT_PROBLEM = re.compile(r"\n\W{0,4}(?:Q|Question|Problem|Exercise|User) ?\d{0,3}[:.]")
_RETRACTION = re.compile(
    r"(?im)(?:^|(?<=[.?!,;:\u2014-])) *+(?:(?:but|oh|no|hmm|however),? )?(?:(?P<denial>th(?:at|is)"
    r"(?: answer)?(?: is| was|.s| can?) ?(?:wrong|incorrect|n.t(?: be)? (?:right|correct)))"
    r"|(?:wait|actually|oops|sorry|hold on)[,.!: \u2014-]{1,4}(?:no(?= ?[,.!:;\u2014-])"
    r"|(?=it(?: is|.s| should be) -?\d|the (?:final |correct )?answer (?:is|should be)))"
    r"|no,? wait\b|scratch that\b|correction:|i was wrong\b|i made (?:a mistake|an error)\b)"
    r"(?![,. ]*+(?:that|this|it)(?: is| was|.s) (?:right|correct))[,.!:; ]*+"
)


def readings_of(reply: str, prompt: str, pick: Pick) -> list[str]:
    """The reply without its reasoning, and also without the blocks that may be reasoning."""
    if len(reply) > _MAX_REASONING:
        raise OverLimit
    reply = _outside_blocks(reply, _REASONING_TAG, inside=_ends_in_reasoning(prompt))
    if len(reply) >= MAX_TEXT:
        raise OverLimit
    if pick == "first":
        reply = NEXT_PROBLEM.split(reply)[0]
    for block in in_order(list(_ANSWER_BLOCK.finditer(reply)), pick)[:1]:
        if not any(mark.search(reply, block.end()) for mark in (BOX, MARKER)):
            # Several sentences may be a worked solution, which only the weaker marker allows for.
            marker = "Answer" if re.search(r"\n|\.\s", block[2].strip()) else "Final answer"
            return [f"{marker}: {block[2].strip()}"]
    untagged = _outside_blocks(reply, _OTHER_THAN_HTML)
    # A tag around the whole reply is only a wrapper.
    return [reply] if untagged == reply or untagged.isspace() else [reply, untagged]


def _ends_in_reasoning(prompt: str) -> bool:
    """Whether the model's turn has an open block. "Use <think> tags" only mentions one."""
    turn = re.split(r"(?i)assistant(?=\W{0,2}[:\n>])|\[/INST\]|>model\n", prompt)[-1]
    turn = re.sub(r"(?:[a-z] |[`'\"(])<\w+>(?=[^\w\n]{1,3}\w)", "", turn)
    tags = [tag for tag in _TAG.findall(turn) if _REASONING_TAG.search(tag)]
    return bool(tags) and not _CLOSING_TAG.search(tags[-1])


def _outside_blocks(text: str, names: re.Pattern[str], *, inside: bool = False) -> str:
    """A closing tag alone closes a block that the prompt opened. An open block runs to the end."""
    kept, start = [], 0
    for tag in _TAG.finditer(text):
        if names.search(tag[0]):
            opens = not _CLOSING_TAG.search(tag[0])
            if opens and not inside:
                kept.append(text[start : tag.start()])
            inside, start = opens, tag.end()
    return "\n".join(kept if inside else [*kept, text[start:] or "\n" * bool(start)])


def after_retractions(text: str) -> str:
    """What follows the last "wait, no" or "that is wrong" of a normalized reply."""
    for retraction in list(_RETRACTION.finditer(text))[-1:]:
        before, after = text[: retraction.start()], text[retraction.end() :]
        marks = [mark.end() for pattern in (BOX, MARKER) for mark in pattern.finditer(before)]
        if retraction["denial"] and not marks and not re.search(r"\d", before):
            return text  # "No, that is wrong." is an answer.
        # It takes back either the marked answer or the work that came after that.
        worked_on = marks and len(re.findall(r"\d+", before[max(marks) :])) > 1
        if worked_on and not (BOX.search(after) or MARKER.search(after)):
            raise Unparseable
        return after
    return text
