"""How to train, and on which prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optax
from jaxtyping import Int

from jaxinterp.errors import InputError
from jaxinterp.sweeps.problem import Problem

HeldOut = float | Sequence[int] | np.ndarray
Rows = Int[np.ndarray, " prompt"]

# Adam's default rate falls in a straight line. It suits parameters of about 1.
FIRST_RATE, LAST_RATE = 0.2, 0.02
MOST_STEPS = 10**7
RANDOM_DRAWS = 5  # the random control is the mean of so many


@dataclass(frozen=True)
class LearningSettings:
    steps: int
    batch_size: int
    optimizer: optax.GradientTransformation
    seed: int

    @classmethod
    def checked(cls, steps: int, batch_size: int, optimizer: Any, seed: int) -> "LearningSettings":
        require_whole("steps", steps, 1, MOST_STEPS)
        require_whole("batch_size", batch_size, 1, 2**32 - 1)
        require_whole("seed", seed, 0, 2**32 - 1)
        if optimizer is None:
            optimizer = optax.adam(optax.linear_schedule(FIRST_RATE, LAST_RATE, steps))
        if not isinstance(optimizer, optax.GradientTransformation):
            raise InputError(
                f"optimizer={optimizer!r:.80} is not an optax optimizer. Give one such as "
                "optax.adam(0.1)."
            )
        return cls(int(steps), int(batch_size), optimizer, int(seed))

    def generator(self, purpose: str) -> np.random.Generator:
        """Each purpose has its own, so that no setting changes the draws for another."""
        return np.random.default_rng([self.seed, *purpose.encode()])


@dataclass(frozen=True)
class Split:
    training: Rows
    held_out: Rows
    count: int  # of all prompts. A copy of one that is held out may be in neither list.

    @classmethod
    def of(cls, problem: Problem, held_out: HeldOut, settings: LearningSettings) -> "Split":
        count, examples = len(problem.scorer.batch), _examples(problem)
        if isinstance(held_out, float | np.floating) and 0 < held_out < 1:
            chosen = _drawn(examples, float(held_out), settings.generator("split"))
        else:
            chosen = _listed(held_out, count)
        training = np.flatnonzero(~np.isin(examples, examples[chosen]))
        if not len(training):
            raise InputError(
                f"held_out={held_out!r:.80} leaves none of the {count} prompts to train on. Give "
                "more prompts that differ, or hold out fewer."
            )
        return cls(training, chosen, count)

    def minibatches(self, settings: LearningSettings) -> list[Rows]:
        """The training prompts, dealt out at random. The last is filled up from the first."""
        order = settings.generator("minibatches").permutation(self.training)
        size = min(settings.batch_size, len(order))
        return list(np.sort(np.resize(order, (math.ceil(len(order) / size), size))))

    def shuffled(self, settings: LearningSettings) -> Rows:
        """Whose targets each prompt takes in the control. The held-out prompts keep their own."""
        order = np.arange(self.count)
        order[self.training] = settings.generator("shuffle").permutation(self.training)
        return order


def require_whole(name: str, value: object, least: int, most: int) -> None:
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_whole or not least <= value <= most:  # type: ignore[operator]
        raise InputError(f"{name}={value!r:.80} must be a whole number from {least} to {most:,}.")


def _examples(problem: Problem) -> Rows:
    """Numbers the prompts, so that copies with the same source and answers share a number."""
    batch, source = problem.scorer.batch, problem.edit.other
    parts = [batch.tokens, batch.positions]
    if problem.edit.edit.kind == "patch" and source is not None:
        parts += [source.tokens, source.positions]
    if (targets := problem.scorer.readout.targets) is not None:
        parts.append(np.asarray(targets).reshape(len(batch), -1))
    return np.unique(np.hstack(parts), axis=0, return_inverse=True)[1].reshape(-1)


def _drawn(examples: Rows, share: float, generator: np.random.Generator) -> Rows:
    """Copies stay on one side, or the held-out score would be partly a training score."""
    distinct = int(examples.max()) + 1
    count = max(min(round(share * distinct), distinct - 1), 1)
    return np.flatnonzero(np.isin(examples, generator.permutation(distinct)[:count]))


def _listed(held_out: Any, count: int) -> Rows:
    is_list = isinstance(held_out, list | tuple | range) or np.ndim(held_out) == 1
    if not is_list or not len(held_out):
        raise InputError(
            f"held_out={held_out!r:.80} must be a share above 0 and below 1, or a list of the "
            "prompts' indices."
        )
    indices = held_out.tolist() if hasattr(held_out, "tolist") else held_out
    for index in indices:
        require_whole("An index in held_out", index, -count, count - 1)
    return np.unique(np.array(indices) % count)
