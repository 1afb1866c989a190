"""Split a text into sentences, without losing a character."""

from __future__ import annotations

import re

from jaxinterp.errors import InputError

_POSSIBLE_END = re.compile(
    r"(?P<line>\s*\n)"
    r"|[。\uff01\uff1f]++[」』”\uff09]*+(?!\s*\n)"  # Chinese and Japanese put no space after these
    r"|(?P<stop>[.?!…]++)[\"'”\u2019)\]*_$]*+(?=[^\S\n]++(?P<next>\S.?))"
)
_ABBREVIATION = re.compile(
    r"(?:\b(?:Mrs?|Ms|Dr|Prof|St|Mt|vs|cf|approx|[Ff]ig|[Ee]qn?)|\b[A-Za-z]\.[A-Za-z])\Z"
)
_LIST_MARKER = re.compile(r"[\s*#(]*+(?:Step )?(?:\d{1,2}|[A-Za-z])|.*: 1")
_OPERATOR = re.compile(r"[=+*/\u00d7<>] ")


def sentences(text: str) -> list[str]:
    """Split a text into sentences, without losing a character.

    A sentence ends at a line break, or at ".", "?" or "!" before a space.

    Args:
        text: The text to split.

    Returns:
        A list of strings, which give the text again when they are joined.

    Example:
        >>> ji.eval.sentences("Dr. Li has 3.5 kg. She eats half.")
        ['Dr. Li has 3.5 kg.', ' She eats half.']

    Notes:
        - Decimals, common abbreviations and the numbers of a list do not end a sentence.
        - A line break stays with the sentence before it, and a space stays with the sentence after
          it, as in most tokenizers.
        - A line with no letter or digit joins the sentence before it.
        - The rules are made for English. They mistake a sentence that is only a small number, such
          as "46.", for the number of a list item.
    """
    if not isinstance(text, str):
        raise InputError(f"The text to split must be a str, not {text!r:.80}.")
    pieces, start = [], 0
    for end in _POSSIBLE_END.finditer(text):
        if end["stop"] is None or _ends_sentence(text[start : end.start()], end):
            pieces.append(text[start : end.end()])
            start = end.end()
    merged: list[str] = []
    for piece in filter(None, [*pieces, text[start:]]):
        # A line such as "$$" or "---" says nothing, and is no sentence of its own.
        if merged and not (_has_words(piece) and _has_words(merged[-1])):
            merged[-1] += piece
        else:
            merged.append(piece)
    return merged


def _ends_sentence(before: str, end: re.Match[str]) -> bool:
    is_period = end["stop"] == "."
    if is_period and (_ABBREVIATION.search(before) or _LIST_MARKER.fullmatch(before)):
        return False
    if end["next"][0].islower():  # "x = 3. y = 4" is two sentences, and "3 oz. of tea" is one.
        return is_period and before[-1:].isdigit()
    return not _OPERATOR.match(end["next"])  # as in "5! = 120"


def _has_words(text: str) -> bool:
    return any(character.isalnum() for character in text)
