"""Generate for a user: check the options, decode the new tokens, and record their activations."""

import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxinterp.engine import generation, recording
from jaxinterp.engine.binding import BoundEdit, BoundEdits, bind_all, no_values_for_following
from jaxinterp.engine.functions import UserFunction
from jaxinterp.engine.generation import NO_TOKEN, Cutoff, Decoding, IsFinished
from jaxinterp.engine.jobs import Chunk, open_job
from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray
from jaxinterp.interventions.edits import Edit
from jaxinterp.interventions.prompts import Batch, Prompts
from jaxinterp.interventions.selections import Selection
from jaxinterp.interventions.sites import is_whole
from jaxinterp.loading.tokens import Codec
from jaxinterp.nn.network import Network
from jaxinterp.resolve.finished import Finished
from jaxinterp.resolve.regions import Region

_USERS_CALL = 5  # the stack level of a warning from `GenerationOptions.decoding`


@dataclass(frozen=True)
class GenerationOptions:
    """The arguments of `Model.generate` that say how tokens are chosen and when to stop."""

    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    stop: str | Sequence[str] | None = None
    top_k: int | None = None
    top_p: float | None = None
    sample: int = 0  # which of several samples to draw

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

    def check_samples(self, samples: int) -> None:
        if not is_whole(samples, 1):
            raise InputError(f"samples={samples!r} must be a whole number, 1 or more.")
        if samples > 1 and not self.temperature:
            raise InputError(
                f"At temperature=0 all {samples} samples would be the same. Give a temperature "
                "such as 1.0, or samples=1."
            )

    def decoding(self, vocab: int, finished: IsFinished) -> Decoding:
        how = Decoding(self.max_tokens, float(self.temperature), int(self.seed), finished)
        cutoff = Cutoff(int(min(self.top_k or vocab, vocab)), float(self.top_p or 1))
        if cutoff == (vocab, 1):
            return how
        if not self.temperature:
            warnings.warn(
                "top_k and top_p change nothing at temperature=0, which is greedy. To sample, give "
                "a temperature such as 1.0.",
                stacklevel=_USERS_CALL,
            )
        return replace(how, cutoff=cutoff) if self.temperature else how


class Continuation(NamedTuple):
    output: str | list[int]
    cut_off: bool  # it ran out of tokens before it reached an end-of-text token or a stop string
    finite: bool  # False if it broke off at logits that were NaN or infinite


@dataclass(frozen=True)
class Endings:
    """Knows where the text that follows each prompt of a batch ends."""

    codec: Codec
    batch: Batch
    end_ids: Collection[int]
    stops: list[str]

    def is_end(self, token: int) -> bool:
        eos = getattr(self.codec.tokenizer, "eos_token_id", None)
        return token in self.end_ids or token in (eos, NO_TOKEN)

    def finished(self, row: int, tokens: list[int]) -> bool:
        if self.is_end(tokens[-1]):
            return True
        text = self.codec.continuation_text(self.batch.ids(row), tokens) if self.stops else ""
        return any(string in text for string in self.stops)

    def ids(self, row: int, tokens: list[int]) -> list[int]:
        return self.codec.ids_before_stop(self.batch.ids(row), self._kept(tokens), self.stops)

    def reply(self, row: int, tokens: list[int]) -> tuple[str, bool, bool]:
        """Give the fields of a `Continuation`, as text."""
        text = self.codec.before_stop(self.batch.ids(row), self._kept(tokens), self.stops)
        return text, *self.why(row, tokens)

    def why(self, row: int, tokens: list[int]) -> tuple[bool, bool]:
        """Say whether the text was cut off, and whether its logits were finite."""
        return not self.finished(row, tokens), tokens[-1] != NO_TOKEN

    def _kept(self, tokens: list[int]) -> list[int]:
        return tokens[:-1] if self.is_end(tokens[-1]) else tokens


def new_tokens(
    network: Network,
    endings: Endings,
    edits: Sequence[Edit],
    options: GenerationOptions,
    finished: IsFinished,
    *,
    runs_last_token: bool = False,
    forced: Sequence[list[int]] = (),
) -> tuple[BoundEdits, list[list[int]]]:
    """Bind the edits to the prompts and the tokens to come, and generate those tokens.

    With `forced`, there is one prompt, and it gets a reply that begins with each list of tokens.
    They count towards `max_tokens`, and are decoded one at a time as if the model had chosen them.
    So position -1, "prompt" and "generated" mean the same in every reply.
    """
    codec, batch, following = endings.codec, endings.batch, options.max_tokens - 1 + runs_last_token
    codec.check_context(int(batch.lengths.argmax()), batch.width, following)
    batch = batch.followed_by(np.zeros((len(batch), following), np.int32))
    bound = bind_all(network, codec, batch, edits)
    require_values_for_replies(bound.edits)
    batch = batch.cut(batch.width + options.max_tokens - 1)
    how = options.decoding(network.spec.vocab, finished)
    prompt_of = np.zeros(len(forced), int) if forced else np.arange(len(batch))
    for edit in bound.edits if forced else ():
        edit.functions = {key: _OneReplyAtATime(**vars(f)) for key, f in edit.functions.items()}

    def work(chunk: Chunk) -> list[list[int]]:
        prompts, draws = prompt_of[chunk.rows], options.sample * len(prompt_of) + chunk.rows
        decoder = generation.start(network, batch.take(prompts), bound.take(prompts))
        in_chunk = replace(how, forced=[forced[row] for row in chunk.real_rows]) if forced else how
        return generation.decode(decoder, prompts[: chunk.real], draws, in_chunk, chunk.report)

    replies: dict[int, list[int]] = {}
    need = partial(
        generation.need, network, new_tokens=how.max_tokens, edits=bound, cutoff=how.cutoff
    )
    with open_job(network, "resample" if forced else "generate") as job:
        for chunk, tokens in job.map(batch.lengths[prompt_of], need, work):
            replies.update(zip(chunk.real_rows.tolist(), tokens, strict=True))
    return bound, [replies[row] for row in range(len(prompt_of))]


class _OneReplyAtATime(UserFunction):
    """Shows a function of `ji.apply` the one prompt that it was checked on, in each row in turn."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.vmap(super().__call__)(x[:, None])[:, 0]


def require_values_for_replies(edits: Sequence[BoundEdit]) -> None:
    """No source or reference prompt is followed by tokens that are yet to be chosen."""
    for each in edits:
        if each.other is not None and any(map(each.reaches_following, each.sites)):
            raise no_values_for_following(each.edit)


def continue_prompts(
    network: Network,
    endings: Endings,
    prompts: Prompts,
    edits: Sequence[Edit],
    options: GenerationOptions,
    record: Selection | None = None,
) -> tuple[list[Continuation], dict[str, NamedArray]]:
    """Generate after each prompt, and read the selection `record` in the finished texts."""
    batch = endings.batch
    if record is not None and network.spec.wrapped is not None:
        network.spec.wrapped.require_causal("a recording of the finished texts")
    stages = {} if record is None else _stages_to_record(network, batch, record, options.max_tokens)
    bound, generated = new_tokens(
        network, endings, edits, options, endings.finished, runs_last_token=record is not None
    )
    continuations = [
        Continuation(*endings.reply(row, tokens))
        if isinstance(prompts.items[0], str)
        else Continuation(endings.ids(row, tokens), *endings.why(row, tokens))
        for row, tokens in enumerate(generated)
    ]
    if record is None:
        return continuations, {}
    texts = Finished.after(batch, [endings.ids(row, ids) for row, ids in enumerate(generated)])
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
