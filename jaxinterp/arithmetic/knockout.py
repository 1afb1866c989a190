"""Testing the heuristics: zeroing their neurons, and comparing right answers with wrong ones."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

import jaxinterp as ji
from jaxinterp import metrics
from jaxinterp.arithmetic.grid import DIGITS_AFTER
from jaxinterp.arithmetic.pipeline import TaskRun, stage

CHOICES = ("associated", "random", "matched")
MIN_GROUP = 5  # prompts, heuristics or pairs below which nothing is compared


def association(classified: xr.Dataset, prompts: np.ndarray) -> np.ndarray:
    """Give [prompt, neuron]: the best score of a neuron's heuristics that hold there, or 0."""
    score = classified["score"].where(classified["match"], 0).values
    holds = classified["holds"].values
    best = [score[:, holds[:, prompt]].max(1, initial=0) for prompt in prompts]
    return np.reshape(best, (len(prompts), len(score)))


def testable(run: TaskRun, rng: np.random.Generator) -> np.ndarray:
    """Shuffle the correctly answered prompts that classification did not see."""
    flags = run.mapped["correct"].values & run.classified["testable"].values
    return rng.permutation(np.flatnonzero(flags))


def _accuracy(
    run: TaskRun, rows: np.ndarray, cells: Sequence[ji.Selection], position: int | None
) -> np.ndarray:
    """Say if the answer survives zeroing each cell at `position` or everywhere: [cell, prompt]."""
    swept = ji.sweep(
        run.model,
        run.task.prompts(rows),
        ji.zero(ji.at("mlp_post", position=position)),
        over={"k": dict(enumerate(cells))},
        metric=metrics.accuracy(run.task.answers(rows)),
    )
    return swept.transpose("k", "prompt").values


@stage("heuristic_knockout", lambda run: [run.classified, run.settings.knockout])
def by_heuristic(run: TaskRun, rng: np.random.Generator) -> xr.Dataset:
    """Zero each heuristic's neurons, and grade the prompts where it holds and others (Figure 7)."""
    mapped, classified, settings = run.mapped, run.classified, run.settings.knockout
    pool = testable(run, rng)[: settings.pool]
    holds = classified["holds"].values[:, pool]
    enough = np.minimum(holds.sum(1), (~holds).sum(1)) >= MIN_GROUP
    if enough.sum() < MIN_GROUP or settings.heuristics < MIN_GROUP:
        return xr.Dataset()
    # Where too few heuristics have `min_neurons`, those that have the most are taken.
    sizes = classified["match"].values.sum(0)
    least = min(settings.min_neurons, np.sort(sizes[enough])[-MIN_GROUP])
    enough &= sizes >= least
    chosen = np.sort(rng.permutation(np.flatnonzero(enough))[: settings.heuristics])
    members = classified["match"].values[:, chosen].T
    cells = []
    for member in members:
        mask = np.zeros((run.model.spec.layers, run.model.spec.neurons), bool)
        mask[mapped["layer"].values[member], mapped["index"].values[member]] = True
        cells.append(ji.at("mlp_post", mask=ji.named(mask, "layer", "neuron")))
    survived = _accuracy(run, run.task.rows[pool], cells, None)
    groups = np.stack([holds[chosen], ~holds[chosen]], axis=1)
    groups &= groups.cumsum(-1) <= settings.prompts
    axes = ("heuristic", "group")
    return xr.Dataset(
        {
            "accuracy": (axes, (survived[:, None] * groups).sum(-1) / groups.sum(-1)),
            "prompts": (axes, groups.sum(-1)),
            "neurons": ("heuristic", members.sum(1)),
        },
        coords={
            "heuristic": classified["heuristic"].values[chosen],
            "kind": ("heuristic", classified["kind"].values[chosen]),
            "group": ["satisfying", "other"],
        },
    )


def nearest_free(wanted: np.ndarray, values: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Find, for each of `wanted` in turn, the index of the nearest of `values` still free."""
    free, partners = free.copy(), []
    for value in wanted:
        partners.append(np.where(free, np.abs(values - value), np.inf).argmin())
        free[partners[-1]] = False
    return np.array(partners, int)


def choose_neurons(
    scores: np.ndarray, top: np.ndarray, strength: np.ndarray, most: int, rng: np.random.Generator
) -> np.ndarray:
    """Choose one layer's neurons to zero for one prompt, and the two controls, as [choice, n].

    `scores` is the association of the neurons `top`, and `strength` covers the whole layer. There
    are equally many of each choice, so no more than the top neurons that are unassociated.
    """
    ranked = top[np.argsort(-scores, kind="stable")]
    count = int((scores > 0).sum())
    associated = ranked[: min(most, count, len(top) - count)]
    free = np.ones(len(strength), bool)
    free[ranked[:count]] = False
    matched = nearest_free(strength[associated], strength, free)
    return np.array([associated, rng.permutation(ranked[count:])[: len(associated)], matched], int)


@stage("prompt_knockout", lambda run: [run.classified, run.settings.knockout])
def by_prompt(run: TaskRun, rng: np.random.Generator) -> xr.Dataset:
    """Zero each prompt's associated neurons, or as many others, and grade it (Figure 8)."""
    model, task, mapped, settings = run.model, run.task, run.mapped, run.settings.knockout
    prompts = testable(run, rng)[: settings.prompts]
    if len(prompts) < MIN_GROUP:
        return xr.Dataset()
    spec, rows, counts = model.spec, task.rows[prompts], sorted(settings.counts)
    layers = np.unique(mapped["layer"].values).tolist()
    recorded = model.record(task.prompts(rows), ji.at("mlp_post", layer=layers, position=-1))
    activations = np.asarray(recorded.unwrap("layer", "prompt", "neuron"), np.float32)
    scores = association(run.classified, prompts)
    masks = np.zeros((len(CHOICES), len(counts), spec.layers, len(rows), spec.neurons), bool)
    removed = np.zeros((len(CHOICES), len(counts), len(rows)))
    for layer, activation in zip(layers, activations, strict=True):
        in_layer = mapped["layer"].values == layer
        norms = _vector_norms(model, layer)
        top = mapped["index"].values[in_layer]
        for prompt, strength in enumerate(np.abs(activation) * norms):
            chosen = choose_neurons(scores[prompt, in_layer], top, strength, counts[-1], rng)
            for i, n in enumerate(counts):
                np.put_along_axis(masks[:, i, layer, prompt], chosen[:, :n], True, axis=1)
                removed[:, i, prompt] += strength[chosen[:, :n]].sum(1)
    cells = [
        ji.at("mlp_post", mask=ji.named(mask, "layer", "prompt", "neuron"))
        for mask in masks.reshape(-1, *masks.shape[2:])
    ]
    axes = ("choice", "n", "prompt")
    return xr.Dataset(
        {
            "correct": (axes, _accuracy(run, rows, cells, -1).reshape(removed.shape)),
            "strength": (axes, removed),
            "zeroed_per_layer": (axes[1:], masks[0].sum((1, 3)) / len(layers)),
        },
        coords={"choice": list(CHOICES), "n": counts, **task.grid[rows].coords()},
    )


def _vector_norms(model: ji.Model, layer: int) -> np.ndarray:
    """Measure the length of the vector that each neuron writes."""
    vectors = model.weight("W_out", layer).unwrap("neuron", "embed")
    return np.sqrt(np.asarray((vectors * vectors).sum(1)))


@stage("failures", lambda run: [run.classified, run.settings.knockout.pairs])
def failures(run: TaskRun, rng: np.random.Generator) -> xr.Dataset:
    """Compare the associated neurons on right and wrong answers of like size (Figure 9)."""
    mapped, pairs = run.mapped, run.settings.knockout.pairs
    digit_right = mapped["digit_correct"].values[:, DIGITS_AFTER[run.task.place]]
    right = rng.permutation(np.flatnonzero(mapped["correct"].values))
    wrong = rng.permutation(np.flatnonzero(~digit_right))[: min(pairs, len(right))]
    if len(wrong) < MIN_GROUP:
        return xr.Dataset()
    result = mapped["result"].values
    partners = nearest_free(result[wrong], result[right], np.ones(len(right), bool))
    prompts = np.concatenate([right[partners], wrong])
    associated = association(run.classified, prompts) > 0
    logit = mapped["logit"].values[:, mapped["answer"].values[prompts]]
    added = (mapped["activation"].values[:, prompts] * logit).T
    axes = ("answer", "pair")
    sums = {
        "neurons": associated,
        "contribution": added * associated,
        "unassociated_contribution": added * ~associated,
    }
    return xr.Dataset(
        {name: (axes, values.sum(1).reshape(2, -1)) for name, values in sums.items()},
        coords={"answer": ["right", "wrong"], "result": (axes, result[prompts].reshape(2, -1))},
    )
