"""Find the tokens of each sentence of a reply, and join replies to their prompts."""

import warnings
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from jaxinterp.errors import InputError
from jaxinterp.files.sentences import sentences
from jaxinterp.interventions.prompts import Batch, Prompts, per_prompt, require_same_order
from jaxinterp.loading.tokens import Codec

_USERS_CALL = 5  # the stack level of a warning from `_sentence_spans`


@dataclass(frozen=True)
class Trace:
    """A reply's tokens and sentences. The first k sentences are `ids[: cuts[k]]`."""

    ids: list[int]
    cuts: list[int]
    sentences: list[str]  # the text of each sentence's tokens


def read_traces(codec: Codec, prompts: Prompts, batch: Batch, replies: Any) -> list[Trace]:
    """Tokenize each reply whole and after its prompt, and only then cut it into sentences."""
    require_same_order(prompts._index, replies, "The replies")
    given = per_prompt(replies, len(prompts), "The replies")
    split = [_split(reply, row) for row, reply in enumerate(given)]
    tokens = codec.answers(prompts, batch, ["".join(parts) for parts in split])
    return [_aligned(codec, batch.ids(row), ids, split[row]) for row, ids in enumerate(tokens)]


def _split(reply: object, row: int) -> list[str]:
    parts = sentences(reply) if isinstance(reply, str) else reply
    is_text = isinstance(parts, list) and all(isinstance(part, str) for part in parts)
    if not isinstance(parts, list) or not is_text or not "".join(parts).strip():
        raise InputError(
            f"The reply to prompt {row} is {reply!r:.80}. Give some text, or a list of its "
            "sentences."
        )
    return parts


def _aligned(codec: Codec, prompt: list[int], ids: list[int], parts: list[str]) -> Trace:
    """Give a token that lies across two sentences to the first of them."""
    reply = "".join(parts)
    if (read := codec.continuation_text(prompt, ids)) != reply:
        raise InputError(
            f"The tokenizer reads the reply {reply!r:.200} as {read!r:.200}, so its sentences "
            "cannot be found among the tokens. Give the reply as the tokenizer reads it."
        )
    # A space between two sentences is often part of the second one's first token.
    boundaries = [len(text.rstrip(" ")) for text in accumulate(parts[:-1])] + [len(reply)]
    cuts, ends = [0], [0]  # in tokens and in characters
    for count in range(1, len(ids) + 1):
        text = codec.continuation_text(prompt, ids[:count])
        is_whole = reply.startswith(text)  # a token may end in the middle of a character
        if is_whole and any(ends[-1] < boundary <= len(text) for boundary in boundaries):
            cuts.append(count)
            ends.append(len(text))
    return Trace(ids, cuts, [reply[start:end] for start, end in pairwise(ends)])


def join_replies(codec: Codec, prompts: Prompts, replies: Any) -> Prompts:
    """Make the token ids, positions and spans of `Prompts.with_replies`."""
    batch = codec.batch(prompts)
    traces = read_traces(codec, prompts, batch, replies)
    # Every index counts from the end, so that a later `bos=True` moves none of them.
    ends = [batch.width + len(trace.ids) for trace in traces]
    positions = {name: columns - ends for name, columns in batch.names.items()}
    spans = {
        name: [
            range(first - end, last + 1 - end)
            for (first, last), end in zip(columns, ends, strict=True)
        ]
        for name, columns in batch.spans.items()
    }
    for name, runs in _sentence_spans(traces).items():
        if name in batch.defined:
            raise InputError(f"The prompts already define {name!r}. Rename that position or span.")
        spans[name] = runs
    ids = [batch.ids(row) + trace.ids for row, trace in enumerate(traces)]
    mask = [[1] * len(row) for row in ids]  # or a closing end-of-text token would pass for padding
    joined = Prompts(ids, positions, spans=spans, bos=prompts.bos, attention_mask=mask)
    if prompts._templated:
        joined._templated = True
    if prompts._index is not None:
        joined._index = prompts._index
    return joined


def _sentence_spans(traces: list[Trace]) -> dict[str, list[range]]:
    """Name the sentences that every reply has. An empty span would pass for one with no effect."""
    counts = [len(trace.sentences) for trace in traces]
    if min(counts) < max(counts):
        warnings.warn(
            f"The replies have from {min(counts)} to {max(counts)} sentences, so only the first "
            f"{min(counts)} of each have spans. To reach the others, give one reply at a time.",
            stacklevel=_USERS_CALL,
        )
    return {
        f"sentence{k}": [range(t.cuts[k] - len(t.ids), t.cuts[k + 1] - len(t.ids)) for t in traces]
        for k in range(min(counts))
    }
