"""Generate for a user: check the options, decode the new tokens, and record their activations."""

import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxinterp.engine import generation, recording
from jaxinterp.engine.binding import bind_all, no_values_for_following
from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray
from jaxinterp.interventions.edits import Edit
from jaxinterp.interventions.prompts import Batch, Prompts
from jaxinterp.interventions.selections import Selection
from jaxinterp.loading.tokens import Codec
from jaxinterp.nn.network import Network
from jaxinterp.resolve.finished import Finished
from jaxinterp.resolve.regions import Region

_USERS_CALL = 4  # the stack level of a warning from a function that `continue_prompts` calls


@dataclass(frozen=True)
class GenerationOptions:
    """The arguments of `Model.generate` that say how tokens are chosen and when to stop."""

    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    stop: str | Sequence[str] | None = None
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        whole, real = int | np.integer, int | float | np.number
        if not isinstance(self.max_tokens, whole) or self.max_tokens < 1:
            raise InputError(f"max_tokens={self.max_tokens!r} must be a whole number, 1 or more.")
        if not isinstance(self.temperature, real) or not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature={self.temperature!r} must be 0 (greedy) or more.")
        if not isinstance(self.seed, whole) or not 0 <= self.seed < 2**31:
            raise InputError(f"seed={self.seed!r} must be a whole number from 0 to 2**31 - 1.")
        if not all(isinstance(text, str) and text for text in self.stops):
            raise InputError(f"stop={self.stop!r} must be a non-empty string or a list of them.")
        if self.top_k is not None and not (isinstance(self.top_k, whole) and self.top_k >= 1):
            raise InputError(f"top_k={self.top_k!r} must be a whole number, 1 or more, or None.")
        if self.top_p is not None and not (isinstance(self.top_p, real) and 0 < self.top_p <= 1):
            raise InputError(f"top_p={self.top_p!r} must be above 0 and at most 1, or None.")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())


class Continuation(NamedTuple):
    output: str | list[int]
    cut_off: bool  # it ran out of tokens before it reached an end-of-text token or a stop string
    finite: bool  # False if it broke off at logits that were NaN or infinite


def continue_prompts(
    network: Network,
    codec: Codec,
    end_ids: Collection[int],
    prompts: Prompts,
    edits: Sequence[Edit],
    options: GenerationOptions,
    record: Selection | None = None,
) -> tuple[list[Continuation], dict[str, NamedArray]]:
    """Generate after each prompt, and read the selection `record` in the finished texts."""
    batch, stops, max_tokens = codec.batch(prompts), options.stops, options.max_tokens
    if record is not None and network.spec.wrapped is not None:
        network.spec.wrapped.require_causal("a recording of the finished texts")
    # The last token is only ever run to be recorded.
    following = max_tokens - 1 if record is None else max_tokens
    codec.check_context(int(batch.lengths.argmax()), batch.width, following)
    extended = batch.followed_by(np.zeros((len(batch), following), np.int32))
    bound = bind_all(network, codec, extended, edits)
    for each in bound.edits:
        # No source or reference prompt is followed by tokens that are yet to be chosen.
        if each.other is not None and any(map(each.reaches_following, each.sites)):
            raise no_values_for_following(each.edit)
    stages = {} if record is None else _stages_to_record(network, batch, record, max_tokens)
    ends = {*end_ids, getattr(codec.tokenizer, "eos_token_id", None), generation.NO_TOKEN}

    def finished(row: int, tokens: list[int]) -> bool:
        if tokens[-1] in ends:
            return True
        text = codec.continuation_text(batch.ids(row), tokens) if stops else ""
        return any(string in text for string in stops)

    cutoff = _cutoff(options, network.spec.vocab)
    how = generation.Decoding(
        max_tokens, float(options.temperature), int(options.seed), finished, cutoff
    )
    new_tokens = generation.generate(
        network, extended.cut(batch.width + max_tokens - 1), bound, how
    )
    kept = [tokens[:-1] if tokens[-1] in ends else tokens for tokens in new_tokens]
    cut = codec.before_stop if isinstance(prompts.items[0], str) else codec.ids_before_stop
    continuations = [
        Continuation(
            cut(batch.ids(row), kept[row], stops),
            cut_off=not finished(row, new_tokens[row]),
            finite=new_tokens[row][-1] != generation.NO_TOKEN,
        )
        for row in range(len(batch))
    ]
    if record is None:
        return continuations, {}
    replies = [codec.ids_before_stop(batch.ids(row), ids, stops) for row, ids in enumerate(kept)]
    texts = Finished.after(batch, replies)
    region = Region(record, network.spec, texts)
    region.stages = stages  # even if every reply is empty, so that nothing is selected
    return continuations, recording.record(network, texts.as_run(), bound, region, average=False)


def _stages_to_record(
    network: Network, batch: Batch, where: Selection, max_tokens: int
) -> dict[str, list[int]]:
    """List each site's stages, and refuse a bad or oversized selection before generating."""
    longest = Finished.after(batch, [[0] * max_tokens] * len(batch))
    region = Region(where, network.spec, longest).require_any()
    recording.requests_for(network, region, average=False)
    return region.stages


def _cutoff(options: GenerationOptions, vocab: int) -> generation.Cutoff | None:
    top_k, top_p = min(options.top_k or vocab, vocab), options.top_p or 1
    if top_k == vocab and top_p == 1:
        return None
    if not options.temperature:
        warnings.warn(
            "top_k and top_p change nothing at temperature=0, which is greedy. To sample, give a "
            "temperature such as 1.0.",
            stacklevel=_USERS_CALL,
        )
        return None
    return generation.Cutoff(int(top_k), float(top_p))
