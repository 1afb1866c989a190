"""`mask`: the few cells of a sweep that matter when they are edited together."""

from __future__ import annotations

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from jaxtyping import Array, Bool, Float

from jaxinterp.engine.jobs import open_job
from jaxinterp.engine.scoring import refuse_gradient
from jaxinterp.engine.steady import steady_shapes
from jaxinterp.errors import InputError, suggest
from jaxinterp.interventions.edits import Edit
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.learn.fitting import Objective, Parameters, fit_with_control
from jaxinterp.learn.gates import gated_ops, kept_ops
from jaxinterp.learn.results import Mask, held_out_scores
from jaxinterp.learn.runs import LearningRuns
from jaxinterp.learn.settings import RANDOM_DRAWS, HeldOut, LearningSettings, Split
from jaxinterp.learn.trials import Targets, Trial
from jaxinterp.metrics import MetricLike
from jaxinterp.model.api import Model
from jaxinterp.sweeps.api import Over
from jaxinterp.sweeps.problem import make_problem

Goal = Literal["raise", "lower"]

# Hard concrete gates (Louizos et al. 2018): a noisy sigmoid, stretched a little past 0 and 1 and
# then clipped, so that training often sees a cell wholly off or on.
TEMPERATURE, STRETCH = 2 / 3, 0.1


def mask(
    model: Model,
    prompts: PromptsLike,
    edit: Edit,
    *,
    over: Over,
    metric: MetricLike,
    keep: bool = False,
    goal: Goal | None = None,
    penalty: float = 0.01,
    held_out: HeldOut = 0.25,
    steps: int = 200,
    batch_size: int = 32,
    optimizer: optax.GradientTransformation | None = None,
    seed: int = 0,
    memory: int | str | None = None,
    progress: bool | None = None,
    bos: bool | None = None,
) -> Mask:
    """Learn a small set of components, such as heads, that matter when they are edited together.

    The edit, axes and metric are those of `ji.sweep`. A cell is one combination of the `over` axes,
    such as one head of one layer. A sweep edits one cell at a time, whereas a mask is a set of
    cells that are edited at once.

    Args:
        model: The model to run. Its weights are not trained.
        prompts: The prompts to train and score on.
        edit: The edit that the mask turns on or off in each cell.
        over: The axes of the cells, such as `("layer", "head")`.
        metric: The metric to move. It must have a gradient, which rules out accuracy.
        keep: By default the chosen cells are edited. With True they are left alone and all other
            cells are edited, as in a circuit.
        goal: Whether to "raise" or "lower" the metric. The default is the direction in which
            editing all cells moves it, or with `keep` the opposite direction.
        penalty: How much a cell must contribute to be chosen, as a share of the mean absolute
            effect of editing all cells. Lower it for neurons and features, each of which does
            little.
        held_out: The share of the prompts that is scored and not trained on, or a list of their
            indices.
        steps: The number of optimizer steps. The shuffled control takes as many again.
        batch_size: The number of prompts in a minibatch.
        optimizer: Any optax optimizer. The default is Adam, with a rate that falls from 0.2 to
            0.02. The gates start as logits of 0.
        seed: The seed of the split, the minibatches, the gates' noise and the controls.
        memory: The memory budget, as in `ji.sweep`. A minibatch that does not fit runs in chunks.
        progress: Whether to show a progress bar, as in `ji.sweep`.
        bos: Whether to put the BOS token first, as in `ji.Model.run`.

    Returns:
        A `ji.learn.Mask`, with the chosen `cells`, their held-out `score` and the `controls`.

    Raises:
        InputError: If editing all cells does not change the metric, so there is nothing to learn.

    Example:
        >>> model = ji.load("embedded")
        >>> sums = [f"{a}+12=" for a in range(20, 84)]
        >>> metric = ji.metrics.log_prob([str(a + 12) for a in range(20, 84)])
        >>> ablation = ji.mean(ji.at("z"), reference=sums)
        >>> options = {"over": ("layer", "head"), "keep": True, "steps": 20, "batch_size": 16}
        >>> learned = ji.learn.mask(model, sums, ablation, metric=metric, **options)
        >>> learned.score > learned.controls["whole"]  # better than with every head ablated
        True

    Notes:
        - In training, each cell has a hard concrete gate between 0 and 1. The mask then takes the
          cells with the largest gates, as many as the gates sum to. Every reported score is of a
          mask whose cells are wholly on or off.
        - The mask of the shuffled control is cut to the size of the learned mask.
        - Where two chosen cells overlap, the shared part is edited once. With `keep`, the whole of
          a chosen cell is left alone.
        - To mask attention, zero `pattern`. A gate cannot blend in a score of minus infinity.
        - To mask experts, zero `expert_out` over `("layer", "expert")`. A gradient sees no change
          of routing, so gates cannot be trained on a knockout at `router_logits`.
        - Your own function, as the metric or in `ji.apply`, sees all prompts at every step, so
          there are then no minibatches. The held-out prompts are run, but add nothing to the loss.
        - The notes of `ji.learn.subspace` on copies, minibatches and memory hold here too.
    """
    settings = LearningSettings.checked(steps, batch_size, optimizer, seed)
    _check(keep, goal, penalty)
    problem = make_problem(model, prompts, edit, over, metric, (), bos)
    problem.scorer.require_logits("ji.learn.mask")
    if not problem.scorer.has_gradient:
        refuse_gradient(problem.scorer.name)
    split, cells = Split.of(problem, held_out, settings), problem.cells
    targets, live = Targets(problem.scorer), np.asarray(cells.live.any(1))

    whole = Trial(gated_ops, "gates", np.ones(len(cells), np.float32))
    gated = Trial(kept_ops, "gates", whole.values) if keep else whole

    def form(logits: Array, key: Array) -> tuple[Array, Array]:
        noise = jax.random.logistic(key, logits.shape, logits.dtype)
        on = _stretched(jax.nn.sigmoid((logits + noise) / TEMPERATURE))
        return on, float(penalty) * on.sum()

    with steady_shapes(), open_job(problem.network, "learn", memory, progress) as job:
        runs = LearningRuns(problem, job)
        before, after = runs.scores(split.minibatches(settings), [None, whole], targets, 0.05)
        goal, slope = _aim(after - before, goal, keep, edit)
        objective = Objective(np.zeros(len(cells), np.float32), slope, gated, form)
        found, shuffled = fit_with_control(runs, objective, split, settings)
        chosen = _largest(found.parameters, live)
        # The controls have as many cells, so that their scores can be compared.
        generator, size = settings.generator("random"), int(chosen.sum())
        others = [generator.random(len(cells)) for _ in range(RANDOM_DRAWS)]
        masks = [chosen, *(_largest(x, live, size) for x in (shuffled.parameters, *others))]
        trials = [gated._replace(values=each.astype(np.float32)) for each in masks]
        scores = held_out_scores(runs, split, targets, whole, trials)
    labelled = xr.DataArray(chosen.reshape(cells.shape), cells.coords, tuple(cells.coords))
    return Mask(scores, found.losses, labelled, keep, goal)


def _check(keep: object, goal: object, penalty: object) -> None:
    if not isinstance(keep, bool):
        raise InputError(f"keep={keep!r:.80} must be True or False.")
    if goal is not None and goal not in ("raise", "lower"):
        raise InputError(f"Unknown goal {goal!r:.80}. {suggest(goal, ['raise', 'lower'])}")
    if not isinstance(penalty, int | float | np.number) or not 0 < float(penalty) < np.inf:
        raise InputError(f"penalty={penalty!r:.80} must be a number above 0, such as 0.01.")


def _aim(
    effects: Float[np.ndarray, " prompt"], goal: Goal | None, keep: bool, edit: Edit
) -> tuple[Goal, float]:
    """The goal, and the loss's slope in the metric, from the effects of editing all cells."""
    size = float(np.abs(effects).mean())
    if not 0 < size < np.inf:
        raise InputError(
            f"In all cells at once, {edit!r:.200} changes the metric by {size}, so there is "
            "nothing to learn from. Check the edit and the metric with ji.measure."
        )
    if goal is None:
        goal = "raise" if (effects.mean() > 0) != keep else "lower"
    return goal, (-1 if goal == "raise" else 1) / size


def _stretched(shares: Array) -> Array:
    return jnp.clip(shares * (1 + 2 * STRETCH) - STRETCH, 0, 1)


def _largest(
    logits: Parameters, live: Bool[np.ndarray, " cell"], count: int | None = None
) -> Bool[np.ndarray, " cell"]:
    """The live cells with the largest logits, by default as many as their gates sum to.

    A threshold would choose none of several cells that each suffice and share the work.
    """
    if count is None:
        count = round(float(np.asarray(_stretched(jax.nn.sigmoid(logits)))[live].sum()))
    chosen = np.zeros(len(live), bool)
    chosen[np.argsort(np.where(live, -logits, np.inf), kind="stable")[:count]] = True
    return chosen
