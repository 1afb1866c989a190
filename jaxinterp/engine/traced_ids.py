"""Accept token ids that are arguments of a user's jitted function, so that a minibatch is only
data.

Only their shapes are known. Zeros of those shapes are checked in their place.
"""

from dataclasses import replace
from functools import reduce
from operator import and_
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import is_traced
from jaxinterp.interventions.prompts import Batch, Prompts
from jaxinterp.loading.tokens import Codec


def stand_in(ids: Int[Array, "prompt position"], bos: bool | None) -> Prompts:
    if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise InputError(
            f"Traced prompts are integers [prompt, position], not {ids.dtype}{list(ids.shape)}."
        )
    if bos:
        raise InputError("bos=True cannot look into traced token ids. Put the BOS token in them.")
    return Prompts(np.zeros(ids.shape, int), attention_mask=np.ones(ids.shape, int))


def batch_of(codec: Codec, ids: Int[Array, "prompt position"], bos: bool | None) -> Batch:
    tokens: Any = ids.astype(jnp.int32)  # a steady pass only indexes them, as it would NumPy's
    return replace(codec.batch(stand_in(ids, bos)), tokens=tokens)


def single_answers(given: Any, count: int) -> Int[Array, " prompt"]:
    """Answers that go with traced ids. Several tokens would have to be laid out on the host."""
    answers = given if is_traced(given) else np.asarray(given, object)
    if is_traced(given):
        are_ids = jnp.issubdtype(answers.dtype, jnp.integer)
    else:
        are_ids = all(type(item) is int or isinstance(item, np.integer) for item in answers.flat)
    if not are_ids or answers.shape not in ((), (count,)):
        raise InputError(
            f"With traced token ids, the answers are one token id for each of the {count} prompts, "
            f"not {given!r:.80}. For text or longer answers, keep the prompts and answers out of "
            "the jitted function's arguments."
        )
    return jnp.broadcast_to(answers.astype(np.int32), (count,))


def in_range(vocab: int, *arrays: Int[Array | np.ndarray, "prompt ..."]) -> Bool[Array, " prompt"]:
    """Whether all of a prompt's ids are tokens. JAX would take the nearest token for any other."""
    each = (((ids >= 0) & (ids < vocab)).reshape(len(ids), -1).all(1) for ids in arrays)
    return jnp.asarray(reduce(and_, each))
