"""Tokens as the lens takes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import PromptsLike, as_prompts
from jaxinterp.model.api import Model, codec

Tokens = Sequence[int | str] | np.ndarray


def token_ids(model: Model, tokens: Tokens | int) -> np.ndarray:
    given = [tokens] if isinstance(tokens, str | int | np.integer) else list(tokens)
    texts = [token for token in given if isinstance(token, str)]
    if texts and model.tokenizer is None:
        raise InputError(f"This model has no tokenizer to read {texts[0]!r}. Give token ids.")
    named = dict(zip(texts, codec(model).named(texts), strict=True))
    ids = [named[token] if isinstance(token, str) else token for token in given]
    return checked_indices(ids, model.spec.vocab, "token id")


def answer_ids(model: Model, prompts: PromptsLike, answers: Any) -> np.ndarray:
    """Give each prompt's answer as the id of the one token that would follow it."""
    coder, prompts = codec(model), as_prompts(prompts)
    ids = coder.answers(prompts, coder.batch(prompts), answers)
    for row, tokens in enumerate(ids):
        if len(tokens) != 1:
            raise InputError(
                f"A logit belongs to one token, and the answer to prompt {row} is "
                f"{coder.show(tokens)}. Move all but the token of interest into the prompt."
            )
    return np.ravel(ids)


def checked_indices(value: Any, size: int, axis: str, *, single: bool = False) -> np.ndarray:
    indices = np.asarray(value)
    most_axes = 0 if single else 1
    if indices.dtype.kind not in "iu" or indices.ndim > most_axes or not indices.size:
        wanted = "an integer" if single else "an integer or a list of them"
        raise InputError(f"{axis} is {value!r:.80}. Give {wanted}.")
    lowest = 0 if axis == "token id" else -size
    if (outside := indices[(indices < lowest) | (indices >= size)]).size:
        raise InputError(f"There is no {axis} {outside[0]}. Give one from 0 to {size - 1}.")
    return np.asarray(indices % size)
