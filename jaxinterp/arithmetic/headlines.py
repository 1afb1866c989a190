"""One task's figures for the paper's claims, and the verdict on each."""

from typing import Any

import numpy as np
import xarray as xr

from jaxinterp.arithmetic import estimates, knockout
from jaxinterp.arithmetic.claims import FAITHFUL
from jaxinterp.arithmetic.classification import RULES, SIDES
from jaxinterp.arithmetic.estimates import UNKNOWN, Estimate, exactly, judge, share, together
from jaxinterp.arithmetic.knockout import CHOICES
from jaxinterp.arithmetic.localization import headline_circuits
from jaxinterp.arithmetic.pipeline import TaskRun

# A skipped operator has these too, as null. A dot nests a name.
HEADLINES: tuple[str, ...] = (
    "faithfulness",
    "circuit_accuracy",
    "neuron_faithfulness",
    "neuron_accuracy",
    "classified",
    "classified_shuffled",
    "classified_untrained",
    *(f"knockout.{choice}" for choice in CHOICES),
)

Figures = dict[str, Estimate]


def measure(run: TaskRun, rng: np.random.Generator) -> Figures:
    """Estimate the figures for the paper's claims, running any stage that is missing."""
    parts = (_circuit, _probe, _neurons, _classified, _knockouts, _failures)
    return {name: estimate for part in parts for name, estimate in part(run, rng).items()}


def _faithfulness(run: TaskRun, terms: xr.Dataset) -> Estimate:
    """Every circuit gets the same draws of the evaluation prompts, so that any two are paired."""
    return estimates.faithfulness(run.parent.rng(f"{run.task.name}/evaluation"), terms)


def _circuit(run: TaskRun, rng: np.random.Generator) -> Figures:
    circuit, size, few = run.circuit, run.circuit.attrs["size"], run.circuit.attrs["few"]
    return {
        "faithfulness": _faithfulness(run, circuit.sel(heads=size)),
        "head_share": exactly(size / circuit.sizes["rank"]),
        "circuit_accuracy": share(rng, circuit["correct"].sel(kept="size")),
        "few_heads.faithfulness": _faithfulness(run, circuit.sel(heads=few)),
        "few_heads.accuracy": share(rng, circuit["correct"].sel(kept="few")),
    }


def _probe(run: TaskRun, rng: np.random.Generator) -> Figures:
    probed, count = run.probed, run.probed.sizes["prompt"]
    samples = {"probe": probed["final_correct"], "probe_inputs": probed["inputs_correct"]}
    guessed = round(count * max(float(probed["shuffled"][-1, -1]), probed.attrs["chance"]))
    return together(rng, samples) | {"probe_control": share(rng, np.arange(count) < guessed)}


def _neurons(run: TaskRun, rng: np.random.Generator) -> Figures:
    thinned, figures = run.thinned, {}
    for kept, scores in headline_circuits(thinned, run.ranking.attrs["top"]).items():
        ending = "" if kept == "top" else f"_{kept}"
        figures[f"neuron_faithfulness{ending}"] = _faithfulness(run, scores)
        figures[f"neuron_accuracy{ending}"] = share(rng, thinned["correct"].sel(kept=kept))
    return figures


def _classified(run: TaskRun, rng: np.random.Generator) -> Figures:
    flags = {
        "classified": run.classified["match"].any("heuristic"),
        "classified_shuffled": run.classified["shuffled"],
        "classified_untrained": run.untrained["classified"],
    }
    for name, matched in run.matched.items():
        for side in SIDES:
            of_side = matched.sel(rule=run.settings.heuristics.rule, side=side)
            flags[f"{side}_rules.{name}"] = of_side
        for rule in RULES:
            flags[f"by_rule.{rule}.{name}"] = matched.sel(rule=rule).any("side")
    return together(rng, flags)


def _knockouts(run: TaskRun, rng: np.random.Generator) -> Figures:
    groups = {f"heuristic_knockout.{group}": group for group in ("satisfying", "other")}
    choices = {f"knockout.{choice}": choice for choice in CHOICES}
    figures = dict.fromkeys([*groups, *choices], UNKNOWN)
    by_heuristic, by_prompt = knockout.by_heuristic(run), knockout.by_prompt(run)
    if by_heuristic:
        by_group = {name: by_heuristic["accuracy"].sel(group=one) for name, one in groups.items()}
        figures |= together(rng, by_group, bounded=True)
    if by_prompt:
        correct = by_prompt["correct"].sel(n=run.settings.knockout.headline)
        figures |= together(rng, {name: correct.sel(choice=one) for name, one in choices.items()})
    return figures


def _failures(run: TaskRun, rng: np.random.Generator) -> Figures:
    names = ["neurons", "neurons_margin", "contribution", "unassociated_contribution"]
    failures = knockout.failures(run)
    if not failures:
        return {f"failure_{name}": UNKNOWN for name in names}
    right, wrong = (failures.sel(answer=answer) for answer in ("right", "wrong"))
    samples = {name: right[name] - wrong[name] for name in names if name in right}
    samples["neurons"] = -samples["neurons"]
    samples["neurons_margin"] = -run.settings.knockout.margin * right["neurons"]
    return together(rng, {f"failure_{name}": samples[name] for name in names})


def claims(figures: Figures) -> dict[str, dict[str, Any]]:
    def named(*names: str) -> list[Estimate]:
        return [figures[name] for name in names]

    def lost(group: str, *names: str) -> list[Estimate]:
        return [figures[f"{group}.{name}"].complement() for name in names]

    verdicts = {
        "faithfulness": judge(figures["faithfulness"], FAITHFUL),
        "probe": judge(*named("probe", "probe_control", "probe_inputs")),
        "neuron_faithfulness": judge(
            figures["neuron_faithfulness"], FAITHFUL, figures["neuron_faithfulness_random"]
        ),
        "classified": judge(*named("classified", "classified_shuffled", "classified_untrained")),
        "heuristic_knockout": judge(*lost("heuristic_knockout", "satisfying", "other")),
        "knockout": judge(*lost("knockout", *CHOICES)),
        "failure_neurons": judge(figures["failure_neurons"], figures["failure_neurons_margin"]),
        "failure_contribution": judge(
            figures["failure_contribution"], 0.0, figures["failure_unassociated_contribution"]
        ),
        "few_heads": judge(figures["few_heads.faithfulness"], FAITHFUL),
    }
    for side in SIDES:
        rates = (f"{side}_rules.{name}" for name in ("classified", "shuffled", "untrained"))
        verdicts[f"{side}_rules"] = judge(*named(*rates))
    return verdicts


def details(run: TaskRun) -> dict[str, Any]:
    """Give the part of a task's summary that has no mean over places."""
    rng = run.parent.rng(f"{run.task.name}/permutations")
    failures, by_heuristic = knockout.failures(run), knockout.by_heuristic(run)
    # Sorted, because a stage read from disk lists its variables in another order.
    names = sorted(map(str, failures))
    tests = {name: estimates.paired_test(rng, *failures[name].values) for name in names}
    zeroed = by_heuristic["neurons"].values.tolist() if by_heuristic else []
    return {
        "heads": run.heads.tolist(),
        "first_late_layer": run.first_late,
        "neurons_per_layer": run.ranking.attrs["top"],
        "attribution_agreement": run.ranking.attrs.get("agreement"),
        "heuristic_knockout_neurons": zeroed,
        "failure_tests": tests,
    }
