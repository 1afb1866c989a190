"""A metric from the last hidden states of one run: traced, on the host, or with its gradient.

`unedited` is None where there is no edit, or where the metric does not compare the two runs.
"""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxinterp.engine.readout import AnyHidden, Hidden, read_out, read_out_with_gradient
from jaxinterp.engine.scoring import Scorer, Values
from jaxinterp.errors import InputError
from jaxinterp.nn.network import Network

ByPrompt = Float[np.ndarray, " prompt"]


def metric_of(
    network: Network, scorer: Scorer, edited: AnyHidden, unedited: AnyHidden | None
) -> Float[Array, " prompt"]:
    """By steps that JAX can all trace."""

    def numbers(hidden: AnyHidden, other: AnyHidden) -> Array:
        return read_out(network.unembedding, scorer.readout, hidden, other)[:, 0]

    if not scorer.has_gradient:
        edited = _without_gradient(scorer.name, edited)
    return _finished(scorer, numbers, edited, unedited)


def metric_on_host(
    network: Network, scorer: Scorer, edited: AnyHidden, unedited: AnyHidden | None
) -> ByPrompt:
    """Finished in float64."""
    return _finished(scorer, partial(numbers_on_host, network, scorer), edited, unedited)


def metric_with_gradient(
    network: Network,
    scorer: Scorer,
    edited: AnyHidden,
    unedited: AnyHidden | None,
    weights: ByPrompt | None = None,
) -> tuple[ByPrompt, Hidden]:
    """The metric on the host, and the gradient at `edited` of its sum, or its weighted sum."""
    slopes, before = np.array(scorer.slope), None
    if scorer.is_relative and unedited is not None:
        before = numbers_on_host(network, scorer, unedited, unedited)
        slopes = scorer.slopes(numbers_on_host(network, scorer, edited, unedited), before)
    if weights is not None:
        slopes = (weights[:, None] * slopes).astype(np.float32)
    numbers, gradient = read_out_with_gradient(
        network.unembedding,
        scorer.readout,
        edited,
        edited if unedited is None else unedited,
        slopes,
    )
    raw = np.asarray(numbers)[:, 0]
    return scorer.finish(raw, raw if before is None else before), gradient


def numbers_on_host(
    network: Network, scorer: Scorer, hidden: AnyHidden, unedited: AnyHidden
) -> Float[np.ndarray, "prompt answer"]:
    """The readout's numbers, which `Scorer.finish` takes."""
    return np.asarray(read_out(network.unembedding, scorer.readout, hidden, unedited))[:, 0]


def _finished(
    scorer: Scorer,
    numbers: Callable[[AnyHidden, AnyHidden], Values],
    edited: AnyHidden,
    unedited: AnyHidden | None,
) -> Values:
    raw = numbers(edited, edited if unedited is None else unedited)
    if scorer.is_relative and unedited is not None:
        return scorer.finish(raw, numbers(unedited, unedited))
    return scorer.finish(raw, raw)


def refuse_gradient(name: str) -> NoReturn:
    raise InputError(
        f"{name} is a step function of the logits, so it has no gradient. Differentiate log_prob "
        f"or logit_diff, and take {name} outside jax.grad."
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_gradient(name: str, hidden: AnyHidden) -> AnyHidden:
    """JAX's own gradient would be 0, and a training loop would quietly learn nothing."""
    return hidden


_without_gradient.defjvp(lambda name, *_: refuse_gradient(name))
