"""One task's figures for the paper's claims, and the verdict on each."""

from typing import Any

import numpy as np
import xarray as xr

from jaxinterp.arithmetic import estimates
from jaxinterp.arithmetic.claims import FAITHFUL
from jaxinterp.arithmetic.classification import RULES, SIDES
from jaxinterp.arithmetic.estimates import UNKNOWN, Estimate, exactly, judge, share, together
from jaxinterp.arithmetic.knockout import CHOICES
from jaxinterp.arithmetic.pipeline import TaskRun

# A skipped operator has these too, as null. A dot nests a name.
HEADLINES = (
    "faithfulness",
    "circuit_accuracy",
    "neuron_faithfulness",
    "neuron_accuracy",
    "classified",
    "classified_shuffled",
    "classified_untrained",
    *(f"knockout.{choice}" for choice in CHOICES),
)

Found = dict[str, Estimate]


def measure(run: TaskRun, rng: np.random.Generator) -> Found:
    """Asking for the figures runs their stages. Edition 1 lacks some."""
    parts = (_circuit, _probe, _neurons, _classified, _knockouts, _failures)
    return {name: estimate for part in parts for name, estimate in part(run, rng).items()}


def _faithfulness(run: TaskRun, terms: xr.Dataset) -> Estimate:
    """Every circuit gets the same draws of the evaluation prompts, so that any two are paired."""
    return estimates.faithfulness(run.parent.rng(f"{run.task.name}/evaluation"), terms)


def _circuit(run: TaskRun, rng: np.random.Generator) -> Found:
    circuit = run.circuit
    found = {
        "faithfulness": _faithfulness(run, circuit.sel(heads=circuit.attrs["size"])),
        "head_share": exactly(circuit.attrs["size"] / circuit.sizes["rank"]),
    }
    if run.edition > 1:
        found["circuit_accuracy"] = share(rng, circuit["correct"].sel(kept="size"))
        found["few_heads.faithfulness"] = _faithfulness(
            run, circuit.sel(heads=circuit.attrs["few"])
        )
        found["few_heads.accuracy"] = share(rng, circuit["correct"].sel(kept="few"))
    return found


def _probe(run: TaskRun, rng: np.random.Generator) -> Found:
    probed, count = run.probed, run.probed.sizes["prompt"]
    samples = {"probe": probed["final_correct"]}
    if run.edition > 1:
        samples["probe_inputs"] = probed["inputs_correct"]
    guessed = round(count * max(float(probed["shuffled"][-1, -1]), probed.attrs["chance"]))
    return together(rng, samples) | {"probe_control": share(rng, np.arange(count) < guessed)}


def _neurons(run: TaskRun, rng: np.random.Generator) -> Found:
    thinned, top = run.thinned, run.ranking.attrs["top"]
    everywhere, last = thinned.isel(scope=0), thinned.isel(scope=1)
    terms = {
        "top": everywhere.sel(neurons=top),
        "last_position": last.sel(neurons=top),
        "none": everywhere.sel(neurons=0),
    }
    if run.edition > 1:
        random = terms["top"]["random_faithfulness"], terms["top"]["random_circuit"]
        terms["random"] = terms["top"].assign(faithfulness=random[0], circuit=random[1])
    found = {}
    for kept, own in terms.items():
        ending = "" if kept == "top" else f"_{kept}"
        found[f"neuron_faithfulness{ending}"] = _faithfulness(run, own)
        if run.edition > 1:
            found[f"neuron_accuracy{ending}"] = share(rng, thinned["correct"].sel(kept=kept))
    return found


def _classified(run: TaskRun, rng: np.random.Generator) -> Found:
    flags = {
        "classified": run.classified["match"].any("heuristic"),
        "classified_shuffled": run.classified["shuffled"],
        "classified_untrained": run.untrained["classified"],
    }
    if run.edition > 1:
        for name, matched in run.matched.items():
            for side in SIDES:
                own = matched.sel(rule=run.settings.heuristics.rule, side=side)
                flags[f"{side}_rules.{name}"] = own
            for rule in RULES:
                flags[f"by_rule.{rule}.{name}"] = matched.sel(rule=rule).any("side")
    return together(rng, flags)


def _knockouts(run: TaskRun, rng: np.random.Generator) -> Found:
    groups = {f"heuristic_knockout.{group}": group for group in ("satisfying", "other")}
    choices = {f"knockout.{choice}": choice for choice in CHOICES}
    found = dict.fromkeys([*groups, *choices], UNKNOWN)
    if run.by_heuristic:
        accuracy = run.by_heuristic["accuracy"]
        by_group = {name: accuracy.sel(group=one) for name, one in groups.items()}
        found |= together(rng, by_group, bounded=True)
    if run.by_prompt:
        correct = run.by_prompt["correct"].sel(n=run.settings.knockout.headline)
        found |= together(rng, {name: correct.sel(choice=one) for name, one in choices.items()})
    return found


def _failures(run: TaskRun, rng: np.random.Generator) -> Found:
    names = ["neurons", "neurons_margin", "contribution"]
    names += ["unassociated_contribution"] if run.edition > 1 else []
    if not run.failures:
        return {f"failure_{name}": UNKNOWN for name in names}
    right, wrong = (run.failures.sel(answer=answer) for answer in ("right", "wrong"))
    samples = {name: right[name] - wrong[name] for name in names if name in right}
    samples["neurons"] = -samples["neurons"]
    samples["neurons_margin"] = -run.settings.knockout.margin * right["neurons"]
    return together(rng, {f"failure_{name}": samples[name] for name in names})


def claims(found: Found) -> dict[str, dict[str, Any]]:
    def known(*names: str) -> list[Estimate]:
        return [found[name] for name in names if name in found]

    def lost(group: str, *names: str) -> list[Estimate]:
        return [found[f"{group}.{name}"].complement() for name in names]

    verdicts = {
        "faithfulness": judge(found["faithfulness"], FAITHFUL),
        "probe": judge(*known("probe", "probe_control", "probe_inputs")),
        "neuron_faithfulness": judge(
            found["neuron_faithfulness"], FAITHFUL, *known("neuron_faithfulness_random")
        ),
        "classified": judge(*known("classified", "classified_shuffled", "classified_untrained")),
        "heuristic_knockout": judge(*lost("heuristic_knockout", "satisfying", "other")),
        "knockout": judge(*lost("knockout", *CHOICES)),
        "failure_neurons": judge(found["failure_neurons"], found["failure_neurons_margin"]),
        "failure_contribution": judge(
            found["failure_contribution"], 0.0, *known("failure_unassociated_contribution")
        ),
    }
    if "few_heads.faithfulness" in found:
        verdicts["few_heads"] = judge(found["few_heads.faithfulness"], FAITHFUL)
    for side in SIDES:
        rates = known(*(f"{side}_rules.{name}" for name in ("classified", "shuffled", "untrained")))
        if rates:
            verdicts[f"{side}_rules"] = judge(*rates)
    return verdicts


def details(run: TaskRun) -> dict[str, Any]:
    """What has no mean over places."""
    rng = run.parent.rng(f"{run.task.name}/permutations")
    # Sorted, because a stage read from disk lists its variables in another order.
    tests = {
        name: estimates.paired_test(rng, *run.failures[name].values)
        for name in sorted(map(str, run.failures))
    }
    zeroed = run.by_heuristic["neurons"].values.tolist() if run.by_heuristic else []
    return {
        "heads": run.circuit["ranked"].values[: run.circuit.attrs["size"]].tolist(),
        "first_late_layer": run.first_late,
        "neurons_per_layer": run.ranking.attrs["top"],
        "attribution_agreement": run.ranking.attrs.get("agreement"),
        "heuristic_knockout_neurons": zeroed,
        "failure_tests": tests,
    }
