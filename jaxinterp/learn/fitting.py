"""The training loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxinterp.errors import InputError
from jaxinterp.learn.runs import LearningRuns
from jaxinterp.learn.settings import LearningSettings, Rows, Split
from jaxinterp.learn.trials import Targets, Trial

# They stay on the host between steps, so that a mesh's layout never changes what is compiled.
Parameters: TypeAlias = Float[np.ndarray, "..."]

TRAINING_SHARE = 0.45  # of the progress bar, for each of the two fits


@dataclass(frozen=True)
class Objective:
    """The loss is `slope` times the metric's mean over a minibatch, plus the edit's penalty."""

    start: Parameters
    slope: float
    trial: Trial
    # A JAX function from the parameters and a random key to the trial's values and their penalty.
    form: Callable[[Array, Array], tuple[Array, Array | float]]


class Fit(NamedTuple):
    parameters: Parameters
    losses: Float[np.ndarray, " step"]


def fit_with_control(
    runs: LearningRuns, objective: Objective, split: Split, settings: LearningSettings
) -> tuple[Fit, Fit]:
    """A fit to the true targets, and one to shuffled targets that is otherwise the same."""

    @jax.jit
    def formed(parameters: Array, step: int) -> tuple[Array, Array | float]:
        key = jax.random.key(np.uint32(settings.seed), impl="threefry2x32")
        return objective.form(parameters, jax.random.fold_in(key, step))

    @jax.jit
    def updated(parameters: Array, state: Any, step: int, of_metric: Array) -> tuple[Any, Any]:
        def linear_loss(parameters: Array) -> Array:
            values, penalty = formed(parameters, step)
            return objective.slope * (values * of_metric).sum() + penalty

        gradient = jax.grad(linear_loss)(parameters)
        updates, state = settings.optimizer.update(gradient, state, parameters)
        return optax.apply_updates(parameters, updates), state

    def fit(targets: Targets) -> Fit:
        parameters, losses = objective.start, np.zeros(settings.steps, np.float32)
        state = jax.device_get(settings.optimizer.init(parameters))
        for step, rows in enumerate(_schedule(runs, split, settings)):
            values, penalty = jax.device_get(formed(parameters, step))
            trial, share = objective.trial._replace(values=values), TRAINING_SHARE / settings.steps
            mean, gradient = runs.gradient(rows, trial, targets, share)
            parameters, state = jax.device_get(updated(parameters, state, step, gradient))
            losses[step] = objective.slope * mean + penalty
            if not (np.isfinite(losses[step]) and np.isfinite(parameters).all()):
                raise InputError(
                    f"The loss or its gradient is NaN or infinite at step {step}. Check the metric "
                    "and the edit's values with ji.measure, or lower the optimizer's rate."
                )
        return Fit(parameters, losses)

    return fit(Targets(runs.problem.scorer)), fit(runs.shuffled(split.shuffled(settings)))


def _schedule(runs: LearningRuns, split: Split, settings: LearningSettings) -> Iterator[Rows]:
    """Each step's prompts. The minibatches are fixed, and come in a new order at each pass."""
    minibatches = [split.training] if runs.together else split.minibatches(settings)
    generator, left = settings.generator("schedule"), list[int]()
    for _ in range(settings.steps):
        left = left or generator.permutation(len(minibatches)).tolist()
        yield minibatches[left.pop()]
