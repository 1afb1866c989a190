"""Appendix B.2: does a head copy a token's own information, or what that token gathered earlier?

Attention weights are set to 0, as in the paper, and the others are not scaled up to make up.
A hybrid is left out, since its delta layers would go on reading the tokens that are cut.
"""

import numpy as np
import xarray as xr

import jaxinterp as ji
from jaxinterp import metrics
from jaxinterp.arithmetic import estimates
from jaxinterp.arithmetic.estimates import UNKNOWN, Estimate
from jaxinterp.arithmetic.experiment import Experiment
from jaxinterp.arithmetic.pipeline import TaskRun, stage
from jaxinterp.model.layers import is_hybrid

ROLES = ("op1", "operator", "op2")
CUTS = {
    "earlier": "the role sees no earlier token",
    "problem": "the role sees no earlier part of the problem",
    "reading": "control: no later token sees the role",
}
_HEADS = 20  # the paper's largest circuit. Heads of lower rank are not taken as a role's reader.


@stage("attention_knockout", lambda run: [run.circuit])
def attention_knockout(run: TaskRun, _: np.random.Generator) -> xr.Dataset:
    heads = run.circuit["ranked"].values[: np.clip(run.circuit.attrs["size"], 1, _HEADS)]
    return knock_out(run.experiment, heads)


def knock_out(experiment: Experiment, heads: np.ndarray) -> xr.Dataset:
    """`correct[role, cut, prompt]` on the evaluation prompts, and NaN where nothing can be cut.

    A role's reader is the one of `heads` that attends most to it from the last position.
    """
    model, task = experiment.model, experiment.task
    spans, last = task.spans, task.positions["last"]
    by_key = experiment.attention[*heads.T]
    attention = np.array([by_key[:, spans[role]].sum(1) for role in ROLES])
    readers = heads[attention.argmax(1)]

    rows = experiment.rows(discovery=False)
    prompts, metric = task.prompts(rows), metrics.accuracy(task.answers(rows))
    correct = np.full((len(ROLES), len(CUTS), len(rows)), np.nan)
    for i, (role, layer) in enumerate(zip(ROLES, readers[:, 0].tolist(), strict=True)):
        own, start = spans[role], spans["op1"][0]
        cuts = [
            (range(layer), own, range(own[0])),
            (range(layer), own, range(start, own[0])),
            (range(model.spec.layers), range(own[-1] + 1, last + 1), own),
        ]
        for j, (layers, queries, keys) in enumerate(cuts):
            if layers and keys:
                cut = ji.at("pattern", layer=layers, position=queries, key_position=keys)
                correct[i, j] = ji.measure(model, prompts, ji.zero(cut), metric=metric).values
    return xr.Dataset(
        {
            "correct": (("role", "cut", "prompt"), correct),
            "reader": (("role", "layer_head"), readers),
            "attention": ("role", attention.max(1)),
        },
        coords={"role": list(ROLES), "cut": list(CUTS), **task.grid[rows].coords()},
    )


def measure(run: TaskRun, rng: np.random.Generator) -> dict[str, Estimate]:
    figures = {f"attention_knockout.{role}_{cut}": UNKNOWN for role in ROLES for cut in CUTS}
    if not is_hybrid(run.model.spec):
        by_cut = attention_knockout(run)["correct"].values.reshape(len(figures), -1)
        for name, correct in zip(figures, by_cut, strict=True):
            figures[name] = UNKNOWN if np.isnan(correct).any() else estimates.share(rng, correct)
    return figures
