"""The study's summary: each task's figures and verdicts, and their mean over places."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxinterp.arithmetic import claims, estimates, headlines
from jaxinterp.arithmetic.accounts import measures as accounts
from jaxinterp.arithmetic.appendix import attention, first_mlp
from jaxinterp.arithmetic.claims import Claim
from jaxinterp.arithmetic.estimates import Estimate, judge, share
from jaxinterp.arithmetic.localization import top_neurons
from jaxinterp.arithmetic.phases import stage as phases
from jaxinterp.arithmetic.pipeline import OperatorRun, TaskRun

# Edition 1 has only the first of each.
_MEASURES = (
    headlines.measure,
    accounts.measure,
    phases.measure,
    first_mlp.measure,
    attention.measure,
)
_VERDICTS = (headlines.claims, accounts.claims, phases.claims)
_DETAILS = (headlines.details, phases.details)
_LATER_CLAIMS = accounts.CLAIMS | phases.CLAIMS
_HEADLINES = headlines.HEADLINES + accounts.HEADLINES

T = TypeVar("T")


def shown_claims(settings: Mapping[str, Any]) -> dict[str, Claim]:
    """The claims that are put before the user. `settings` are those of a summary."""
    values = {"few": settings["circuit"]["few"], "margin": settings["knockout"]["margin"]}
    shown = {
        name: claim._replace(measure=claim.measure.format(**values), bar=claim.bar.format(**values))
        for name, claim in claims.CLAIMS.items()
    }
    if settings["edition"] > 1:
        # An untrained model matches operand rules so easily that the pooled rate hides the others.
        del shown["classified"]
        return shown | _LATER_CLAIMS
    for name in ("few_heads", "operand_rules", "result_rules"):
        del shown[name]
    bars = {
        "probe": "shuffled labels or the commonest label",
        "neuron_faithfulness": "0.8",
        "failure_contribution": "0",
    }
    return shown | {name: shown[name]._replace(bar=bar) for name, bar in bars.items()}


def _merged(
    parts: Sequence[Callable[..., Mapping[str, T]]], edition: int, *arguments: object
) -> dict[str, T]:
    found = [part(*arguments) for part in (parts[:1] if edition == 1 else parts)]
    return {name: value for part in found for name, value in part.items()}


def _measure(run: TaskRun) -> dict[str, Estimate]:
    return _merged(_MEASURES, run.edition, run, run.parent.rng(f"{run.task.name}/bootstrap"))


def _entry(found: dict[str, Estimate], edition: int) -> dict[str, Any]:
    """The figures with their intervals and verdicts. With none found, the headlines are null."""
    values = {name: estimate.value for name, estimate in found.items()}
    return estimates.nested(dict.fromkeys(_HEADLINES) | values) | {
        "intervals": {name: estimate.interval for name, estimate in found.items()},
        "claims": _merged(_VERDICTS, edition, found) if found else {},
    }


def summarize(run: OperatorRun) -> dict[str, Any]:
    """One operator's part of the summary: the mean over its places, and each place."""
    grid, edition = run.tokens.grid, run.settings.edition
    entry = {"skipped": run.skipped or None, **_entry({}, edition), "places": {}}
    if not len(grid):
        return {"accuracy": None, "commonest": None, "graded": 0, **entry}
    if not run.skipped:
        found = {place.task.place: _measure(place) for place in run.studied}
        names = dict.fromkeys(name for own in found.values() for name in own)
        means = {n: estimates.average(own[n] for own in found.values() if n in own) for n in names}
        entry |= _entry(means, edition)
        for place in run.places:
            own: dict[str, Any] = {"skipped": place.skipped or None}
            if not place.skipped:
                own |= _entry(found[place.task.place], edition) | _merged(_DETAILS, edition, place)
            entry["places"][place.task.place] = own
    correct = (run.screened if run.skipped else run.mapped)["correct"]
    accuracy = share(run.rng(f"{run.name}/bootstrap"), correct)
    entry["intervals"]["accuracy"] = accuracy.interval
    entry["claims"] = {"accuracy": judge(accuracy, grid.commonest), **entry["claims"]}
    return {
        "accuracy": accuracy.value,
        "commonest": grid.commonest,
        "graded": len(correct),
        **entry,
    }


def overlap(a: TaskRun, b: TaskRun) -> tuple[Estimate, float]:
    """Intersection over union of two tasks' top neurons in their common layers, and chance."""
    first = max(a.first_late, b.first_late)
    tops = [top_neurons(run.ranking).sel(layer=slice(first, None)).values for run in (a, b)]
    width = a.model.spec.neurons
    left, right = (top + width * np.arange(len(top))[:, None] for top in tops)
    shared = np.isin(np.union1d(left, right), np.intersect1d(left, right))
    kept = tops[0].shape[1] / width
    return share(a.parent.rng(f"{a.task.name}/{b.task.name}"), shared), kept / (2 - kept)


def overlaps(runs: Sequence[TaskRun]) -> dict[str, Any]:
    """Figure 15: the mean over all pairs of operators, and a verdict for the pair + and -."""
    pairs = [(a, b) for a, b in itertools.combinations(runs, 2) if a.task.place == b.task.place]
    found = [overlap(a, b) for a, b in pairs]
    sums = [
        estimate
        for (a, b), (estimate, _) in zip(pairs, found, strict=True)
        if {a.task.grid.operator, b.task.grid.operator} == {"+", "-"}
    ]
    mean = estimates.average(estimate for estimate, _ in found)
    return {
        "overlap": judge(estimates.average(sums), found[0][1]) if sums else None,
        "mean_overlap": mean.value,
    }
