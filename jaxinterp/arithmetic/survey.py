"""Passes over the grid: which problems a model solves, and what its neurons do on them."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

import jaxinterp as ji
from jaxinterp import lens
from jaxinterp.arithmetic.grid import DIGITS_AFTER, PlaceTask, Tokens
from jaxinterp.arithmetic.settings import PromptSettings
from jaxinterp.eval.intervals import wilson
from jaxinterp.model.api import Model

BLOCK = 256  # prompts a call. Every call has this many, so that one compile serves all.
_SURE = 0.999  # the confidence at which a sample settles a question early
_PROMOTED = 8
_TRIVIAL = "Problems count only above prompts.operands_above and prompts.results_above."


def blocks(rows: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Cut rows into blocks padded with repeats, each with its count of real rows."""
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        yield np.resize(block, BLOCK), len(block)


def _pass(
    model: Model, tokens: Tokens, rows: np.ndarray, layers: Sequence[int], *, grade: bool
) -> tuple[np.ndarray | None, Array | None]:
    """Run a teacher-forced pass, for `right[row, digit]` and `neurons[layer, row, digit, neuron]`.

    Digits count up from the units. A last extra column of `right` says that no digit follows.
    `neurons` stays on the device.
    """
    digits = int(tokens.answer_lengths.max())
    texts = [tokens.ids[row] for row in rows]
    follows = tokens.split and grade
    positions = [-1 - follows - digit for digit in range(digits)]
    parts = [ji.at("mlp_post", layer=list(layers), position=positions)] if layers else []
    if grade:
        parts.append(ji.at("resid_post", layer=-1, position=positions + [-1] * follows))
    where = parts[0] | parts[1] if len(parts) > 1 else parts[0]
    recorded = model.record(texts if follows else [ids[:-1] for ids in texts], where)
    by_site = recorded if isinstance(recorded, dict) else {where.sites[0]: recorded}
    right = neurons = None
    if layers:
        neurons = by_site["mlp_post"].unwrap("layer", "prompt", "position", "neuron")
    if grade:
        best = lens.residual(model, by_site["resid_post"], top=1, centred=False)
        if not np.isfinite(best.values).all():
            raise ji.InputError(f"{model.name} gives logits that are not finite. Try float32.")
        best = best.isel(rank=0).transpose("prompt", "position")
        right = best["vocab"].values[:, :digits] == [ids[: -1 - digits : -1] for ids in texts]
        right |= np.arange(digits) >= tokens.answer_lengths[rows, None]
        ends = [not (follows and text[:1].isdigit()) for text in best["token"].values[:, -1]]
        right = np.column_stack([right, ends])
    return right, neurons


def solves(model: Model, tokens: Tokens, rows: np.ndarray) -> np.ndarray:
    """Say whether greedy decoding gives every digit of the result, and no further one."""
    parts = []
    for block, real in blocks(rows):
        right, _ = _pass(model, tokens, block, (), grade=True)
        assert right is not None
        parts.append(right[:real].all(1))
    return np.concatenate(parts)


def screen(
    model: Model, tokens: Tokens, settings: PromptSettings, rng: np.random.Generator
) -> xr.Dataset:
    """Grade random problems until it is clear whether the operator can be studied."""
    grid, needed = tokens.grid, settings.discovery + settings.evaluation
    sample = rng.permutation(len(grid))[: settings.sample]
    correct = np.zeros(0, bool)
    while len(correct) < len(sample):
        rows = sample[len(correct) :][:BLOCK]
        correct = np.append(correct, solves(model, tokens, rows))
        share = wilson(int(correct.sum()), len(correct), confidence=_SURE)
        if not share.low <= max(needed / len(sample), grid.commonest) <= share.high:
            break
    rows, skipped = sample[: len(correct)], ""
    solved = f"{correct.sum()} of {len(rows)} random prompts ({correct.mean():.1%})"
    if correct.mean() * len(sample) < needed:
        skipped = (
            f"The model solves too few prompts: {solved}. The study needs {needed} among "
            f"{len(sample):,}."
        )
    elif correct.mean() <= grid.commonest:
        skipped = (
            f"The model solves too few prompts: {solved}, no better than always giving the "
            f"commonest result ({grid.commonest:.1%})."
        )
    coords = {"row": ("prompt", rows), **grid[rows].coords()}
    return xr.Dataset({"correct": ("prompt", correct)}, coords, {"skipped": skipped})


def choose_prompts(
    model: Model,
    task: PlaceTask,
    siblings: Sequence[PlaceTask],
    screened: xr.Dataset,
    settings: PromptSettings,
    rng: np.random.Generator,
) -> xr.Dataset:
    """Choose correctly answered discovery and evaluation prompts, each with a source prompt.

    `siblings` are the tasks of this place for all operators.
    """
    needed, seen = settings.discovery + settings.evaluation, screened["row"].values
    if not len(task.aligned):
        reason = "The earlier digits fix this one, so no two prompts can be paired."
        if task.tokens.trivial[task.rows].all():
            reason = f"Every problem is trivial. {_TRIVIAL}"
        return xr.Dataset(attrs={"skipped": reason})
    solved = seen[screened["correct"].values & np.isin(seen, task.aligned)]
    rest = rng.permutation(np.setdiff1d(task.aligned, seen))[: settings.sample]
    for start in range(0, len(rest), BLOCK):
        if len(solved) < needed:
            rows = rest[start : start + BLOCK]
            solved = np.append(solved, rows[solves(model, task.tokens, rows)])
    if len(solved) < needed:
        reason = (
            f"The model solves too few prompts of one layout: {len(solved)}, of {needed} needed."
        )
        reason += f" {_TRIVIAL}" if task.tokens.trivial[task.rows].any() else ""
        return xr.Dataset(attrs={"skipped": reason})
    rows = solved[:needed]
    variables: dict[str, tuple[str, ArrayLike]] = {
        "row": ("prompt", rows),
        "discovery": ("prompt", np.arange(needed) < settings.discovery),
    }
    if settings.sources == "same":
        variables["source_row"] = "prompt", task.partners(rows, rng)
    else:
        operators, sources = task.partners_among(siblings, rows, rng)
        variables |= {"source_row": ("prompt", sources), "source_operator": ("prompt", operators)}
    return xr.Dataset(variables, task.grid[rows].coords(), {"skipped": ""})


def neuron_table(top: dict[str, xr.DataArray]) -> xr.Dataset:
    """Put the top neurons of several places, each given as [layer, rank], on one axis."""
    rows = [
        (place, layer, index, rank)
        for place, indices in top.items()
        for layer, row in zip(
            indices["layer"].values.tolist(), indices.values.tolist(), strict=True
        )
        for rank, index in enumerate(row)
    ]
    columns = zip(("place", "layer", "index", "rank"), zip(*rows, strict=True), strict=True)
    return xr.Dataset(coords={name: ("neuron", np.array(values)) for name, values in columns})


def map_neurons(
    model: Model, tokens: Tokens, table: xr.Dataset, rows: np.ndarray, *, grade: bool
) -> xr.Dataset:
    """Record the neurons' activations on `rows`, NaN elsewhere, and their logits for all answers.

    With `grade`, also whether each answer and each of its digits is right.
    """
    layers, layer_of = np.unique(table["layer"].values, return_inverse=True)
    digits_after = np.array([DIGITS_AFTER[place] for place in table["place"].values])
    chosen = layer_of, digits_after, table["index"].values
    activation = np.full((table.sizes["neuron"], len(tokens.grid)), np.nan, np.float32)
    rights = []
    for block, real in blocks(rows):
        right, neurons = _pass(model, tokens, block, layers.tolist(), grade=grade)
        activation[:, block[:real]] = np.asarray(_picked(neurons, *chosen))[:, :real]
        rights += [] if right is None else [right[:real]]

    activation[digits_after[:, None] >= tokens.answer_lengths] = np.nan
    values: dict[int, int] = {}  # the number that each answer token stands for
    for task in tokens.tasks(np.unique(table["place"].values).tolist()):
        values |= dict(zip(task.answers(task.rows), task.values(task.rows).tolist(), strict=True))
    ids = sorted(values)
    # The table is sorted by place and not by layer.
    back = np.argsort(np.argsort(layer_of, kind="stable"))
    by_layer = [
        (int(layer), table["index"].values[layer_of == i]) for i, layer in enumerate(layers)
    ]
    logits = [lens.neurons(model, layer, indices, tokens=ids).values for layer, indices in by_layer]
    result = table.assign(
        activation=(("neuron", "prompt"), activation),
        logit=(("neuron", "token"), np.concatenate(logits)[back]),
    ).assign_coords(token=ids, value=("token", [values[i] for i in ids]))
    result = result.assign_coords(tokens.grid.coords())
    if grade:
        right = np.concatenate(rights)
        result["correct"] = "prompt", right.all(1)
        result["digit_correct"] = ("prompt", "digits_after"), right[:, :-1]
        for name, count in (("promoted", _PROMOTED), ("suppressed", -_PROMOTED)):
            ends = [lens.neurons(model, layer, indices, top=count) for layer, indices in by_layer]
            texts = np.concatenate([end["token"].values for end in ends])[back]
            result[name] = ("neuron", "token_rank"), texts.astype(str)
    return result


@jax.jit
def _picked(
    neurons: Float[Array, "layer prompt digit neuron"],
    layers: np.ndarray,
    digits: np.ndarray,
    indices: np.ndarray,
) -> Float[Array, "chosen prompt"]:
    return neurons[layers, :, digits, indices]


def for_task(mapped: xr.Dataset, task: PlaceTask) -> xr.Dataset:
    """Select one task's neurons and prompts, and add `answer`: each prompt's column of `logit`."""
    of_task = mapped.isel(neuron=mapped["place"].values == task.place, prompt=task.rows)
    answer = np.searchsorted(of_task["token"].values, task.answers(task.rows))
    return of_task.assign_coords(answer=("prompt", answer), row=("prompt", task.rows))
