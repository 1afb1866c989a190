"""The study's summary: each task's figures and verdicts, and their mean over places."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxinterp.arithmetic import claims, estimates, headlines
from jaxinterp.arithmetic.accounts import by_layer
from jaxinterp.arithmetic.accounts import measures as accounts
from jaxinterp.arithmetic.appendix import attention, first_mlp
from jaxinterp.arithmetic.claims import Claim
from jaxinterp.arithmetic.estimates import Estimate, judge, share
from jaxinterp.arithmetic.localization import top_neurons
from jaxinterp.arithmetic.phases import stage as phases
from jaxinterp.arithmetic.pipeline import OperatorRun, TaskRun


def shown_claims(settings: Mapping[str, Any]) -> dict[str, Claim]:
    """Word the claims that are put before the user. `settings` are those of a summary."""
    values = {"few": settings["circuit"]["few"], "margin": settings["knockout"]["margin"]}
    shown = {
        name: claim._replace(measure=claim.measure.format(**values), bar=claim.bar.format(**values))
        for name, claim in claims.CLAIMS.items()
    }
    return shown | accounts.CLAIMS | phases.CLAIMS


def _measure(run: TaskRun) -> dict[str, Estimate]:
    rng = run.parent.rng(f"{run.task.name}/bootstrap")
    parts = (headlines, accounts, phases, first_mlp, attention)
    return {name: one for part in parts for name, one in part.measure(run, rng).items()}


def _entry(figures: dict[str, Estimate]) -> dict[str, Any]:
    """Give the figures with their intervals and verdicts. With none, the headlines are null."""
    values = {name: estimate.value for name, estimate in figures.items()}
    judges = (headlines, accounts, phases) if figures else ()
    return estimates.nested(dict.fromkeys(headlines.HEADLINES + accounts.HEADLINES) | values) | {
        "intervals": {name: estimate.interval for name, estimate in figures.items()},
        "claims": {name: one for part in judges for name, one in part.claims(figures).items()},
    }


def summarize(run: OperatorRun) -> dict[str, Any]:
    """Build one operator's part of the summary: the mean over its places, and each place."""
    grid = run.tokens.grid
    entry = {"skipped": run.skipped or None, **_entry({}), "places": {}}
    if not len(grid):
        return {"accuracy": None, "commonest": None, "graded": 0, **entry}
    if not run.skipped:
        by_place = {place.task.place: _measure(place) for place in run.studied}
        names = dict.fromkeys(name for one in by_place.values() for name in one)
        means = {
            n: estimates.average(one[n] for one in by_place.values() if n in one) for n in names
        }
        entry |= _entry(means)
        for place in run.places:
            of_place: dict[str, Any] = {"skipped": place.skipped or None}
            if not place.skipped:
                of_place |= _entry(by_place[place.task.place]) | headlines.details(place)
                of_place |= by_layer.details(place) | phases.details(place)
            entry["places"][place.task.place] = of_place
    correct = (run.screened if run.skipped else run.mapped)["correct"]
    accuracy = share(run.rng(f"{run.name}/bootstrap"), correct)
    entry["intervals"]["accuracy"] = accuracy.interval
    entry["claims"] = {"accuracy": judge(accuracy, grid.commonest), **entry["claims"]}
    return {"accuracy": accuracy.value, "commonest": grid.commonest, "graded": len(correct)} | entry


def overlap(a: TaskRun, b: TaskRun) -> tuple[Estimate, float]:
    """Give the intersection over union of two tasks' top neurons in common layers, and chance."""
    first = max(a.first_late, b.first_late)
    tops = [top_neurons(run.ranking).sel(layer=slice(first, None)).values for run in (a, b)]
    width = a.model.spec.neurons
    left, right = (top + width * np.arange(len(top))[:, None] for top in tops)
    shared = np.isin(np.union1d(left, right), np.intersect1d(left, right))
    kept = tops[0].shape[1] / width
    return share(a.parent.rng(f"{a.task.name}/{b.task.name}"), shared), kept / (2 - kept)


def overlaps(runs: Sequence[TaskRun]) -> dict[str, Any]:
    """Average the overlap over all pairs of operators, and judge that of + and - (Figure 15)."""
    pairs = [(a, b) for a, b in itertools.combinations(runs, 2) if a.task.place == b.task.place]
    by_pair = [overlap(a, b) for a, b in pairs]
    sums = [
        estimate
        for (a, b), (estimate, _) in zip(pairs, by_pair, strict=True)
        if {a.task.grid.operator, b.task.grid.operator} == {"+", "-"}
    ]
    mean = estimates.average(estimate for estimate, _ in by_pair)
    return {
        "overlap": judge(estimates.average(sums), by_pair[0][1]) if sums else None,
        "mean_overlap": mean.value,
    }
