"""The checkpoints that a hub repository or a folder really has."""

import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from jax.typing import DTypeLike

from jaxinterp.errors import InputError, suggest
from jaxinterp.loading import sources
from jaxinterp.loading.hub import list_revisions
from jaxinterp.loading.steps import order_steps
from jaxinterp.model.api import Model, load

Steps = Iterable[int | str] | int | str | None


@dataclass(frozen=True)
class Checkpoint:
    """One revision of a hub model, or one subfolder. Nothing is fetched until it is loaded."""

    model: str
    revision: str
    stage: int  # 1 unless the name gives another, as in "stage2-step1000"
    step: int  # as in the name, so it may start again with each stage
    version: str  # changes whenever the files do: the commit, on the hub

    def load(self, *, dtype: DTypeLike = "float32", mesh: Mapping[str, int] | None = None) -> Model:
        return load(self.model, revision=self.revision, dtype=dtype, mesh=mesh)


def find(model: str | os.PathLike[str], *, steps: Steps = None) -> list[Checkpoint]:
    """A model's checkpoints, ordered by stage and then by step.

    `model` is a hub id, "embedded", or a folder with subfolders such as `step512` or
    `checkpoint-500`. `steps` chooses some, each by its number or its whole name.
    """
    if (folder := sources.local_folder(model)) is None:
        name, versions = str(model), list_revisions(str(model))
    else:
        name = "embedded" if model == "embedded" else str(folder.resolve())
        found = sources.folder_steps(folder)
        versions = {step.name: sources.Folder(folder / step.name).version for step in found}
    every = [
        Checkpoint(name, s.name, s.stage, s.step, versions[s.name]) for s in order_steps(versions)
    ]
    if not every:
        where = "branch or tag" if folder is None else "subfolder"
        raise InputError(
            f"{model} has no {where} named like step1000, stage1-step1000 or checkpoint-500. "
            "Give the repository or the folder that holds the whole series."
        )
    if steps is None:
        return every
    wanted = steps if isinstance(steps, Iterable) and not isinstance(steps, str) else [steps]
    chosen = {_one(every, step) for step in wanted}
    if not chosen:
        raise InputError("steps is empty. Give at least one, or None for all.")
    return [checkpoint for checkpoint in every if checkpoint in chosen]


def _one(every: list[Checkpoint], step: object) -> Checkpoint:
    model = every[0].model
    if isinstance(step, str):
        by_name = {checkpoint.revision: checkpoint for checkpoint in every}
        if step not in by_name:
            raise InputError(f"{model} has no checkpoint {step!r}. {suggest(step, list(by_name))}")
        return by_name[step]
    if not isinstance(step, numbers.Integral) or isinstance(step, bool):
        raise InputError(f"A step is a whole number or a revision's name, not {step!r}.")
    matches = [checkpoint for checkpoint in every if checkpoint.step == step]
    if len(matches) > 1:
        names = ", ".join(checkpoint.revision for checkpoint in matches)
        raise InputError(f"{model} has several checkpoints at step {step}. Name one of: {names}.")
    if not matches:
        nearest = sorted(every, key=lambda checkpoint: abs(checkpoint.step - int(step)))[:2]
        names = " and ".join(checkpoint.revision for checkpoint in nearest)
        raise InputError(f"{model} has no step {step}. The nearest: {names}.")
    return matches[0]
