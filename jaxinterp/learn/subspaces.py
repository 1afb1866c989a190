"""`subspace`: distributed alignment search (Geiger et al., arXiv 2303.02536)."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxinterp import metrics
from jaxinterp.engine.jobs import open_job
from jaxinterp.engine.ops import Op
from jaxinterp.engine.slots import Slots
from jaxinterp.engine.steady import steady_shapes
from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import named
from jaxinterp.interventions.edits import patch
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.interventions.selections import Selection, as_selection
from jaxinterp.learn.fitting import Objective, fit_with_control
from jaxinterp.learn.gates import from_first_change
from jaxinterp.learn.results import Subspace, held_out_scores
from jaxinterp.learn.runs import LearningRuns
from jaxinterp.learn.settings import RANDOM_DRAWS, HeldOut, LearningSettings, Split, require_whole
from jaxinterp.learn.trials import Targets, Trial
from jaxinterp.model.api import Model, codec
from jaxinterp.nn.context import AnyArray
from jaxinterp.resolve.regions import Region
from jaxinterp.sweeps.base_run import BaseRun
from jaxinterp.sweeps.problem import make_problems

Directions = Float[AnyArray, "direction feature"]


def subspace(
    model: Model,
    prompts: PromptsLike,
    where: Selection,
    *,
    source: Any,
    answers: metrics.Answers,
    rank: int = 1,
    held_out: HeldOut = 0.25,
    steps: int = 200,
    batch_size: int = 32,
    optimizer: optax.GradientTransformation | None = None,
    seed: int = 0,
    memory: int | str | None = None,
    progress: bool | None = None,
    bos: bool | None = None,
) -> Subspace:
    """Learn directions that make the model give the `answers` when only they are patched.

    This is distributed alignment search (Geiger et al., arXiv 2303.02536). The loss is the
    cross-entropy of the answers under `ji.patch(where, source, subspace=directions)`. The score is
    the interchange accuracy, which is the share of held-out prompts on which every token of the
    answer is the likeliest.

    Args:
        model: The model to run. Its weights are not trained.
        prompts: The base prompts, which are patched.
        where: The selection to patch. The directions lie along the last axis of its site, and the
            same directions serve every selected layer, position and head.
        source: The source prompts or recorded values, as for `ji.patch`.
        answers: What each prompt should give once it is patched.
        rank: The number of directions.
        held_out: The share of the prompts that is scored and not trained on, or a list of their
            indices.
        steps: The number of optimizer steps. The shuffled control takes as many again.
        batch_size: The number of prompts in a minibatch.
        optimizer: Any optax optimizer. The default is Adam, with a rate that falls from 0.2 to
            0.02. The directions start as standard normal vectors.
        seed: The seed of the split, the minibatches, the starting directions and the controls.
        memory: The memory budget, as in `ji.sweep`. A minibatch that does not fit runs in chunks.
        progress: Whether to show a progress bar, as in `ji.sweep`.
        bos: Whether to put the BOS token first, as in `ji.Model.run`.

    Returns:
        A `ji.learn.Subspace`, with the `directions`, their held-out `score` and the `controls`.

    Raises:
        InputError: If the last axis differs in size between the selected layers, as that of `z` may
            between delta layers and attention layers.

    Example:
        >>> model = ji.load("embedded")
        >>> rng = np.random.default_rng(0)
        >>> a, b, c, d = rng.integers([30, 1, 30, 1], [70, 30, 70, 30], (64, 4)).T
        >>> sums = [f"{x}+{y}=" for x, y in zip(a, b)]
        >>> source = [f"{x}-{y}=" for x, y in zip(c, d)]
        >>> differences = [str(n) for n in a - b]
        >>> operator = ji.at("resid_pre", layer=0, position=2)
        >>> learned = ji.learn.subspace(
        ...     model, sums, operator, source=source, answers=differences, steps=40, batch_size=16
        ... )
        >>> learned.score > 0.8 > learned.controls["random"]  # sums now give differences
        True

    Notes:
        - Training can stall far from the best directions, so a low score does not show that there
          are none. Look at `losses`, and try more varied prompts.
        - A copy of a held-out prompt, with the same source prompt and answers, is never trained on.
        - The prompts are dealt into minibatches once. Each pass takes the minibatches in a new
          order.
        - A training step starts at the first edited layer and token. The unedited runs and the
          source values are kept in half of the memory budget, and those that do not fit are
          computed again.
    """
    settings = LearningSettings.checked(steps, batch_size, optimizer, seed)
    batch = codec(model).batch(prompts, bos)
    axis, size = _space(Region(as_selection(where), model.spec, batch))
    require_whole("rank", rank, 1, size)
    generator = settings.generator("directions")
    start, *others = generator.standard_normal((1 + RANDOM_DRAWS, rank, size), np.float32)
    edit = patch(where, source, subspace=named(_orthonormal(start), "direction", axis))
    # The whole edit is the one cell of a sweep with no axes.
    swept, metric = {"edit": {"patch": edit}}, metrics.log_prob(answers)
    _, (problem,) = make_problems(model, prompts, swept, (), metric, (), bos)
    split = Split.of(problem, held_out, settings)
    readout = replace(problem.scorer.readout, kind="accuracy")
    accuracy = Targets(replace(problem.scorer, name="accuracy", readout=readout))
    whole = Trial(_patch_ops, "basis", None)
    objective = Objective(start, -1.0, whole, lambda directions, _: (_orthonormal(directions), 0.0))
    with steady_shapes(), open_job(problem.network, "learn", memory, progress) as job:
        runs = LearningRuns(problem, job)
        found, shuffled = fit_with_control(runs, objective, split, settings)
        bases = map(_orthonormal, (found.parameters, shuffled.parameters, *others))
        trials = [whole._replace(values=np.asarray(basis)) for basis in bases]
        scores = held_out_scores(runs, split, accuracy, whole, trials)
    return Subspace(scores, found.losses, named(_orthonormal(found.parameters), "direction", axis))


def _space(region: Region) -> tuple[str, int]:
    """The name and size of the axis that the directions lie along."""
    last = {s: region.features(s)[-1] for s in region.require_any().sites if region.stages[s]}
    for site, axis in last.items():
        sizes = {stage: region.layout(site).sizes_at(stage)[axis] for stage in region.stages[site]}
        if len(set(sizes.values())) > 1:
            raise InputError(
                f"The size of {axis!r} at {site!r} differs by layer ({sizes}), so these layers "
                "have no subspace in common. Give layer= with layers of one size."
            )
    spaces = {(axis, region.sizes(site)[axis]) for site, axis in last.items()}
    if len(spaces) > 1:
        raise InputError(
            f"The sites {list(last)} end in different axes, so they have no subspace in common. "
            "Learn one for each."
        )
    return spaces.pop()


@jax.jit
def _orthonormal(directions: Directions) -> Array:
    """A basis of their span. Each keeps its side, or it could flip from one step to the next."""
    basis, triangle = jnp.linalg.qr(directions.T)
    return (basis * jnp.sign(jnp.diag(triangle))).T


def _patch_ops(basis: Array | None, base: BaseRun, stage: int, slots: Slots) -> tuple[Op, ...]:
    edit = replace(base.edit, bases={} if basis is None else dict.fromkeys(base.edit.sites, basis))

    def op(site: str) -> Op:
        parts = from_first_change(base, slots, edit.parts(site, stage, slots))
        return edit.op(site, stage, slots, parts)

    return tuple(op(site) for site in edit.sites if stage in edit.region.stages[site])
