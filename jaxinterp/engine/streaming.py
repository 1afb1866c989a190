"""Tokenize any number of texts, from a list or an iterator, into batches of bounded size."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import is_named
from jaxinterp.interventions.prompts import Batch, Prompts, as_prompts
from jaxinterp.loading.tokens import CUT_TOKENS, Codec

MOST_TEXTS = 4096  # in one batch
MOST_CHARACTERS = 2**23  # in one batch, were all of its texts as long as its longest


@dataclass(frozen=True)
class Part:
    """Some consecutive texts. One that has no tokens is left out."""

    batch: Batch
    numbers: Int[np.ndarray, " prompt"]  # of each among all the texts


def parts(codec: Codec, texts: Any, truncate: bool | int, bos: bool | None) -> Iterator[Part]:
    """Yield the texts in batches.

    `truncate` is the most tokens to keep of a text: True for the context, and False for all.
    """
    context = codec.spec.context
    if not isinstance(truncate, int | np.integer) or not (truncate is False or truncate >= 1):
        raise InputError(f"truncate={truncate!r} must be True, False or a number of tokens.")
    is_unpadded = False  # whether an attention mask has said so
    is_chat = False  # a chat template's choice of BOS says nothing about plain text beside it
    if isinstance(texts, Prompts | str | Mapping) or is_named(texts):
        prompts = as_prompts(texts, bos)
        if prompts.positions or prompts.spans:
            if truncate:
                raise InputError(
                    "truncate= could cut off the prompts' named positions. Leave one of them out."
                )
            yield Part(codec.batch(prompts), np.arange(len(prompts)))
            return
        texts, bos, is_unpadded = prompts.items, prompts.bos, prompts._masked
        is_chat = prompts._templated
    if not isinstance(texts, Iterable):
        raise InputError(f"The texts are {texts!r:.80}. Give a list or an iterator of them.")
    limit = context if isinstance(truncate, bool) else min(int(truncate), context)
    # Lengths are checked here, where a long text may be cut instead.
    unlimited = Codec(replace(codec.spec, context=sys.maxsize), codec.tokenizer)
    first = 0
    for items in _groups(_clipped(unlimited, item, limit) for item in texts):
        rows = _encoded(unlimited, items, bos, first, is_unpadded)
        lengths = np.array([len(row) for row in rows])
        if not truncate and lengths.max() > limit:
            raise InputError(
                f"Text {first + (lengths > limit).argmax()} has more tokens than the model's "
                f"context of {context}. Shorten it, or give truncate=True."
            )
        if lengths.any():
            batch = Batch.of([row[:limit] for row in rows if row], bos=None if is_chat else bos)
            yield Part(batch, first + np.flatnonzero(lengths))
        first += len(items)


def _clipped(codec: Codec, item: Any, limit: int) -> Any:
    """A text, or a start of it that has the same first tokens and more than `limit` of them."""
    size = 16 * (limit + CUT_TOKENS)
    while isinstance(item, str) and size < len(item):
        if len(codec.encode(Prompts(item[:size]))[0]) > limit + CUT_TOKENS:
            return item[:size]
        size *= 4
    return item


def _groups(items: Iterable[Any]) -> Iterator[list[Any]]:
    group: list[Any] = []
    longest = 0
    for number, item in enumerate(items):
        if isinstance(item, Mapping) or not hasattr(item, "__len__"):
            raise InputError(
                f"Text {number} is {item!r:.80}. Give each as a string or a list of token ids."
            )
        longest = max(longest, len(item))
        if group and (len(group) == MOST_TEXTS or (len(group) + 1) * longest > MOST_CHARACTERS):
            yield group
            group, longest = [], len(item)
        group.append(item)
    if group:
        yield group


def _encoded(
    codec: Codec, items: list[Any], bos: bool | None, first: int, is_unpadded: bool
) -> list[list[int]]:
    try:
        mask = [[1] * len(ids) for ids in items] if is_unpadded else None
        prompts = Prompts(items, bos=bos, attention_mask=mask)
        if isinstance(items[0], str):
            rows = codec.encode(prompts)
        else:
            batch = codec.batch(prompts)
            rows = [batch.ids(row) for row in range(len(batch))]
    except InputError as error:
        if not first:
            raise
        raise InputError(f"Counting text {first} as prompt 0: {error}") from None
    # A tokenizer may have tokens that the model has no rows for.
    for number, row in enumerate(rows, first):
        if max(row, default=0) >= codec.spec.vocab:
            raise InputError(
                f"Text {number} has the token id {max(row)}, which is out of range. "
                f"Use 0 to {codec.spec.vocab - 1}."
            )
    return rows
