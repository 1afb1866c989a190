"""Generate replies to one prompt, each of which must begin with some given tokens.

The given tokens are decoded one at a time, as if the model had chosen them. They are never made
part of the prompt, so position -1, "prompt" and "generated" mean the same in every reply.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import jax
import numpy as np
from jaxtyping import Int

from jaxinterp.engine import generation
from jaxinterp.engine.binding import BoundEdits, bind_all
from jaxinterp.engine.continuations import Endings, GenerationOptions, require_values_for_replies
from jaxinterp.engine.functions import UserFunction
from jaxinterp.engine.jobs import Chunk, open_job
from jaxinterp.interventions.edits import Edit
from jaxinterp.nn.network import Network


def generate_after_prefixes(
    network: Network,
    endings: Endings,
    edits: Sequence[Edit],
    options: GenerationOptions,
    prefixes: Sequence[list[int]],
) -> list[list[int]]:
    """Give one reply's tokens for each prefix. They include it, and `max_tokens` counts it."""
    following = options.max_tokens - 1
    endings.codec.check_context(0, endings.batch.width, following)
    batch = endings.batch.followed_by(np.zeros((1, following), np.int32))
    bound = _for_each_reply(bind_all(network, endings.codec, batch, edits))
    require_values_for_replies(bound.edits)

    def whole(row: int, chosen: list[int]) -> list[int]:
        return prefixes[row] + chosen[len(prefixes[row]) :]

    def finished(row: int, chosen: list[int]) -> bool:
        return len(chosen) > len(prefixes[row]) and endings.finished(0, whole(row, chosen))

    def work(chunk: Chunk) -> list[list[int]]:
        copies = np.zeros_like(chunk.rows)
        decoder = generation.start(network, batch.take(copies), bound.take(copies))
        forced = cast(generation.Decoder, _Forced(decoder, [prefixes[row] for row in chunk.rows]))
        how = options.decoding(network, finished)
        return generation.decode(forced, chunk.real_rows, chunk.rows, how, chunk.report)

    replies: dict[int, list[int]] = {}
    need = partial(generation.need, network, new_tokens=options.max_tokens, edits=bound)
    with open_job(network, "resample") as job:
        for chunk, chosen in job.map(np.full(len(prefixes), batch.width), need, work):
            replies |= dict(zip(chunk.real_rows.tolist(), chosen, strict=True))
    return [whole(row, replies[row]) for row in range(len(prefixes))]


@dataclass(frozen=True)
class _Forced:
    """A decoder that reads each row's prefix in place of the first tokens that are chosen."""

    decoder: generation.Decoder
    prefixes: list[list[int]]

    def __getattr__(self, name: str) -> object:
        return getattr(self.decoder, name)

    def advance(self, chosen: Int[np.ndarray, " row"], column: int) -> None:
        step, tokens = column - self.decoder.batch.width, chosen.copy()
        for row, prefix in enumerate(self.prefixes):
            if step < len(prefix):
                tokens[row] = prefix[step]
        self.decoder.advance(tokens, column)


class _OneReplyAtATime(UserFunction):
    """Shows a function of `ji.apply` the one prompt that it was checked on, in each row in turn."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.vmap(super().__call__)(x[:, None])[:, 0]


def _for_each_reply(bound: BoundEdits) -> BoundEdits:
    edits = []
    for edit in bound.edits:
        functions = {key: _OneReplyAtATime(**vars(each)) for key, each in edit.functions.items()}
        edits.append(replace(edit, functions=dict(functions)))
    return replace(bound, edits=edits)
