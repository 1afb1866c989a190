"""Fit a Jacobian lens on some texts, and keep the average so far in a store."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxinterp.engine import costs, streaming
from jaxinterp.engine.jobs import Job, open_job
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.interventions.sites import is_whole
from jaxinterp.lens import formats
from jaxinterp.lens.fitted import JacobianLens, weights_hash
from jaxinterp.lens.jacobians import Jacobians
from jaxinterp.model.api import Model, codec
from jaxinterp.nn.outline import outline
from jaxinterp.nn.relevance import Rule, check_rule
from jaxinterp.nn.sharding import on_mesh
from jaxinterp.storage.folders import JsonFolder
from jaxinterp.storage.identity import digest, weights_identity

SAVE_SECONDS = 60  # between two writes to a store, since each writes all the matrices
STORED_LENS = "lens.safetensors"


class _Average(NamedTuple):
    """The mean matrices of the texts that are done."""

    matrices: Float[np.ndarray, "layer out in"]
    is_done: Bool[np.ndarray, " text"]


class _LensFolder(JsonFolder):
    FORMAT = "jaxinterp-lens-store"
    OUTPUTS = RESULTS = (STORED_LENS,)


def jacobian(
    model: Model,
    texts: PromptsLike | Iterable[str],
    skip: int = 16,
    rule: Rule = "gradient",
    store: str | os.PathLike[str] | None = None,
    *,
    truncate: bool | int = False,
    bos: bool | None = None,
    memory: int | float | str | None = None,
    mesh: Mapping[str, int] | None = None,
    progress: bool | None = None,
) -> JacobianLens:
    """Fit a Jacobian lens: for each layer, the average linear map to the last layer's stream.

    A layer's matrix is the derivative of the last block's output, summed over the valid positions,
    by the layer's `resid_post` at one valid position. It is averaged over those positions, and then
    over the texts. The valid positions are all but the first `skip` and the last.

    Args:
        model: A model from `ji.load`.
        texts: Strings or lists of token ids, of any lengths, in a list or an iterator.
        skip: How many tokens to leave out at the start of each text, a BOS token included. Early
            tokens serve as attention sinks, and their streams are not typical.
        rule: `"gradient"` takes true derivatives. `"relevance"` takes those of `ji.attribute`'s
            relevance rule, which holds the norms' divisors and the neurons' slopes constant.
        store: A folder that keeps the average so far. The same call then resumes from there.
        truncate: The most tokens to keep of each text, or True for the model's context. By default
            a text that is longer than the context is refused.
        bos: Whether each text starts with a BOS token. By default the tokenizer decides.
        memory: The working memory for each device, in bytes or as text such as `"4GB"`.
        mesh: The devices to use, such as `{"data": 4}`, which share out the texts.
        progress: Whether to show a progress bar. By default long work shows one in a terminal.

    Returns:
        A `JacobianLens` with a float32 matrix [width, width] for each layer but the last.

    Raises:
        InputError: If no text has a valid position, if a derivative is not finite, if the model
            comes from `ji.wrap`, or if the store was made with other weights, texts or settings.

    Example:
        >>> model = ji.load("embedded")
        >>> lens = ji.lens.jacobian(model, ["12+34=", "50+27="], skip=0)
        >>> list(lens.matrices), lens.n_prompts
        ([0, 1, 2], 2)

    Notes:
        - Each text costs as much as one backward pass over its valid positions for every
          dimension of the stream. All layers come from the same passes.
        - Every text counts equally, whatever its length. A text with fewer than `skip + 2` tokens
          is left out with a warning, and one with no tokens is left out silently.
        - The fit computes in float32, also for a model in `"bfloat16"` or `"mixed"`.
        - Attached dictionaries change nothing. In a mixture, each token keeps the experts that it
          chose, and the derivative passes through their weights in the router.
        - A store is written once a minute, and when the fit ends or is interrupted. It holds
          `manifest.json` and `lens.safetensors`, which `ji.lens.load` reads as the lens of the
          texts that are done. Only one run, on one host, can use a store at a time.
        - TransformerLens starts GPT-2's texts with a BOS token and keeps 128 tokens. To fit the
          same lens as it does, give `bos=True, truncate=128`.
    """
    outline(codec(model).spec).require_parts("ji.lens.jacobian")
    check_rule(rule)
    if not is_whole(skip, 0):
        raise InputError(f"skip={skip!r:.80} must be a number of tokens, 0 or more.")
    skip, layers, width = int(skip), model.spec.layers, model.spec.width
    if layers < 2:
        raise InputError("This model has one layer, whose lens is the identity. Leave out lens=.")
    shape = layers - 1, width, width
    advice = "Use a host with more memory."
    costs.require_room(8 * int(np.prod(shape)), "Fitting this lens", advice, on_device=False)
    ids = _long_enough(model, texts, skip, truncate, bos)
    network = on_mesh(model.network.without_dictionaries(), mesh)
    facts: dict[str, Any] = {"rule": rule, "skip": skip, "model_layers": layers}
    facts |= {"model_name": model.name, "weights_hash": weights_hash(network)}

    def lens_of(average: _Average) -> JacobianLens:
        matrices = dict(enumerate(average.matrices))
        return JacobianLens(matrices, n_prompts=int(average.is_done.sum()), **facts)

    # Gradients that were rounded to 16 bits in every block would lose most of their digits.
    precise = replace(network, mixed=True) if network.dtype.itemsize == 2 else network
    jacobians = Jacobians(precise, ids, skip, rule)
    average = _Average(np.zeros(shape, np.float32), np.zeros(len(ids), bool))
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(open_job(network, "lens", memory, progress))
        file = None
        if store is not None:
            settings: dict[str, Any] = {**weights_identity(network), "dtype": network.dtype_name}
            settings |= {"texts": digest(repr(ids)), "skip": skip, "rule": rule}
            file = stack.enter_context(_folder(store, settings)).path / STORED_LENS
            average = _stored(file, average) if file.exists() else average
        saved_texts, saved_at = average.is_done.sum(), time.monotonic()

        def save() -> None:
            nonlocal saved_texts, saved_at
            if file is not None and average.is_done.sum() > saved_texts:
                formats.write(file, lens_of(average)._contents(average.is_done))
                saved_texts, saved_at = average.is_done.sum(), time.monotonic()

        stack.callback(save)
        for average in _averages(job, jacobians, average):  # noqa: B007, B020 (`save` reads it)
            if time.monotonic() - saved_at >= SAVE_SECONDS:
                save()
    return lens_of(average)


def _averages(job: Job, jacobians: Jacobians, average: _Average) -> Iterator[_Average]:
    """Yield the average after each chunk. Each is new, so an interruption leaves none half made."""
    for chunk, sums in job.map(
        jacobians.lengths,
        lambda length: jacobians.plan(length, job.budget).need,
        lambda chunk: jacobians.summed(chunk, job.local(len(chunk.rows))),
        among=np.flatnonzero(~average.is_done),
    ):
        if not np.isfinite(sums).all():
            raise InputError(
                "The derivatives hold NaN or infinity on one of the texts that start with the "
                f"token ids {[jacobians.texts[row][:8] for row in chunk.real_rows]!s:.200}. Leave "
                "that text out, or check the model's weights."
            )
        is_done = average.is_done.copy()
        is_done[chunk.real_rows] = True
        sums += int(average.is_done.sum()) * average.matrices
        sums /= int(is_done.sum())
        yield (average := _Average(sums, is_done))


def _long_enough(
    model: Model, texts: object, skip: int, truncate: bool | int, bos: bool | None
) -> list[list[int]]:
    """Tokenize the texts, and keep those that have a valid position."""
    by_number = {
        int(number): part.batch.ids(row)
        for part in streaming.parts(codec(model), texts, truncate, bos)
        for row, number in enumerate(part.numbers)
    }
    if not by_number:
        raise InputError("The texts have no tokens. Give some: an iterator can be read only once.")
    short = [number for number, ids in by_number.items() if len(ids) < skip + 2]
    needed = f"With skip={skip} a text needs {skip + 2} tokens"
    if len(short) == len(by_number):
        longest = max(map(len, by_number.values()))
        raise InputError(
            f"{needed}, and the longest has {longest}. Give longer texts, or a smaller skip."
        )
    if short:
        warnings.warn(
            f"{needed}. Left out as too short: {len(short)} of {len(by_number)}, starting with "
            f"text {short[0]}.",
            stacklevel=3,
        )
    return [ids for ids in by_number.values() if len(ids) >= skip + 2]


def _folder(store: object, settings: Mapping[str, object]) -> _LensFolder:
    if not isinstance(store, str | os.PathLike):
        raise InputError(f"store={store!r:.80} must be the path of a folder.")
    if jax.process_count() > 1:
        raise InputError("ji.lens.jacobian(store=) runs on one host. Leave out store=.")
    return _LensFolder(Path(store).expanduser(), settings, None)


def _stored(file: Path, empty: _Average) -> _Average:
    contents = formats.read(file)
    if contents.is_done is None or contents.is_done.shape != empty.is_done.shape:
        raise InputError(f"{file} was not written by this fit. Move it, or choose another folder.")
    return _Average(np.stack(list(contents.matrices.values())), contents.is_done)
