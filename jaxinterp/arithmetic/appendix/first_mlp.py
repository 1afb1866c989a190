"""Figures 12 and 13: how few neurons of the first MLP suffice, and what they make of a number."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

import jaxinterp as ji
from jaxinterp import circuits, lens
from jaxinterp.arithmetic import estimates
from jaxinterp.arithmetic.estimates import Estimate
from jaxinterp.arithmetic.experiment import Experiment
from jaxinterp.arithmetic.localization import importance, top_neurons
from jaxinterp.arithmetic.pipeline import TaskRun, stage

CHOICES = ("top", "random")
# The choice and the count of each headline figure. The first count above 0 is the smallest share.
HEADLINES = {"top": (0, 1), "random": (1, 1), "none": (0, 0), "all": (0, -1)}
_PROFILED = 32  # top neurons whose activation on each number is kept


@stage("first_mlp", lambda run: [run.circuit, run.ranking, run.settings.first_mlp])
def first_mlp(run: TaskRun, rng: np.random.Generator) -> xr.Dataset:
    effect = neuron_effects(run.experiment)
    order = np.argsort(-effect, kind="stable")
    top = top_neurons(run.ranking)
    late = dict(zip(top["layer"].values.tolist(), top.values, strict=True))
    orders = np.array([order, rng.permutation(len(order))])
    thinned = thin(run.experiment, run.heads, late, orders, run.settings.first_mlp.shares)
    # The other two terms of faithfulness are the same for all these circuits.
    terms = run.circuit.isel(heads=0, drop=True)
    full, none = (xr.DataArray(terms[n].values, dims="prompt") for n in ("model", "nothing"))
    span = float(full.mean() - none.mean()) if np.isfinite(terms["faithfulness"]) else np.nan
    return thinned.assign(
        model=full,
        nothing=none,
        faithfulness=(thinned["circuit"].mean("prompt", skipna=False) - none.mean()) / span,
        effect=("neuron", effect),
        order=(("choice", "rank"), orders),
        activation=on_numbers(run.experiment, order[:_PROFILED]),
    )


def neuron_effects(experiment: Experiment) -> np.ndarray:
    """Give the mean plus deviation of each neuron's effect on the operands and the operator.

    It is estimated by attribution, since patching one such neuron costs a whole pass.
    """
    spans = experiment.task.spans
    positions = [position for role in ("op1", "operator", "op2") for position in spans[role]]
    where = ji.at("mlp_post", layer=0, position=positions)
    return importance(experiment.effects(where, ("neuron",), exact=False))


def thin(
    experiment: Experiment,
    heads: np.ndarray,
    late: dict[int, np.ndarray],
    orders: np.ndarray,
    shares: Sequence[float],
) -> xr.Dataset:
    """Score the circuit of `heads` and `late` with the first of each order in the first MLP."""
    width = orders.shape[1]
    counts = sorted({0, width, *(max(round(share * width), 1) for share in shares)})
    scores: dict[tuple[str, int], tuple[np.ndarray, np.ndarray]] = {}
    for choice, order in zip(CHOICES, orders, strict=True):
        for count in counts:
            kept = experiment.circuit(heads, late | {0: order[:count]})
            alike = choice != CHOICES[0] and count in (0, width)  # no choice is left
            scores[choice, count] = scores[CHOICES[0], count] if alike else _score(experiment, kept)
    table = np.array(list(scores.values())).reshape(len(CHOICES), len(counts), 2, -1)
    axes = ("choice", "neurons", "prompt")
    return xr.Dataset(
        {"circuit": (axes, table[:, :, 0]), "correct": (axes, table[:, :, 1].astype(bool))},
        coords={"choice": list(CHOICES), "neurons": counts},
    )


def _score(experiment: Experiment, kept: circuits.Circuit) -> tuple[np.ndarray, np.ndarray]:
    """Give the normalized logit of each evaluation prompt's answer, and if it is the largest.

    One plain pass gives both. A sweep would skip nothing, since the ablation starts in layer 0.
    """
    model, rows = experiment.model, experiment.rows(discovery=False)
    last, answers = ji.at("resid_post", layer=-1, position=-1), experiment.task.answers(rows)
    ablation = ji.mean(kept.complement, experiment.means)
    stream = model.record(experiment.task.prompts(rows), last, ablation)
    logits = lens.residual(model, stream).values
    return logits[np.arange(len(rows)), answers] / logits.max(1), logits.argmax(1) == answers


def on_numbers(experiment: Experiment, neurons: np.ndarray) -> xr.DataArray:
    """Record [top_neuron, op1] at the first operand's last token, which sees no later one."""
    tokens = experiment.task.tokens
    numbers, rows = np.unique(tokens.grid.op1, return_index=True)
    prompts = [tokens.ids[row][: tokens.marks[row, 0] + 1] for row in rows]
    where = ji.at("mlp_post", layer=0, position=-1, neuron=neurons.tolist())
    values = experiment.model.record(prompts, where).unwrap("neuron", "prompt")
    return xr.DataArray(np.asarray(values, np.float32), {"top_neuron": neurons, "op1": numbers})


def measure(run: TaskRun, rng: np.random.Generator) -> dict[str, Estimate]:
    """Estimate the faithfulness and the accuracy of each of `HEADLINES`."""
    thinned, figures = first_mlp(run), {}
    seed = rng.integers(2**63)  # the same draws for each, so that differences are paired
    for name, (choice, count) in HEADLINES.items():
        terms = thinned.isel(choice=choice, neurons=count)
        figures[f"first_mlp.{name}"] = estimates.faithfulness(np.random.default_rng(seed), terms)
        figures[f"first_mlp_accuracy.{name}"] = estimates.share(rng, terms["correct"])
    return figures
