"""`ji.attribute`: estimate a sweep from one backward pass, and patch its largest cells exactly."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike

import numpy as np
import xarray as xr
from jaxtyping import Float

from jaxinterp.engine.jobs import open_job
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.metrics import MetricLike
from jaxinterp.model.api import Edits, Model
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.nn.relevance import Rule, check_rule, method_name
from jaxinterp.storage.store import Progress
from jaxinterp.sweeps.api import Over, check_chunk, exact_runner
from jaxinterp.sweeps.gradients import estimate_cells
from jaxinterp.sweeps.ledger import Ledger, open_ledger
from jaxinterp.sweeps.manifest import manifest
from jaxinterp.sweeps.problem import (
    Problem,
    Swept,
    by_edit,
    joined,
    make_problems,
    report_not_finite,
)
from jaxinterp.sweeps.schedule import run_cells

CHECKED_PROMPTS = 32  # when a store is opened


def attribute(
    model: Model,
    prompts: PromptsLike,
    edit: Swept,
    *,
    over: Over,
    metric: MetricLike,
    exact: int = 0,
    background: Edits = (),
    store: str | PathLike[str] | None = None,
    mesh: Mapping[str, int] | None = None,
    memory: int | str | None = None,
    chunk: int | None = None,
    progress: bool | None = None,
    bos: bool | None = None,
    rule: Rule = "gradient",
) -> xr.DataArray:
    """A first-order estimate of `sweep` with the same arguments: baseline + change x gradient.

    `rule="relevance"` changes the backward pass: each norm's denominator is a constant, an
    activation's derivative is f(x) / x, and a gated product passes half to each factor.

    `exact=n` then patches the n cells of largest mean estimated effect exactly, and marks them in
    the boolean coordinate `exact`. The attributes `exact_correlation` and `exact_error` say how
    well their mean effects were estimated. A store keeps the estimates only.
    """
    check_rule(rule)
    if rule == "relevance":
        outline(model.spec).require_parts("rule='relevance'")
    check_chunk(chunk)
    if not isinstance(exact, int | np.integer) or isinstance(exact, bool) or exact < 0:
        raise InputError(f"exact={exact!r} must be a number of cells, 0 or more.")
    axis, problems = make_problems(model, prompts, edit, over, metric, background, bos, mesh)
    problem, share = joined(axis, problems), (0.5 if exact else 1) / len(problems)
    name, cells = problem.scorer.name, problem.cells
    if problem.scorer.readout.kind in ("accuracy", "kl"):
        raise InputError(
            f"{name} has no gradient at the unedited run, so every estimate would be 0. "
            "Use logit_diff or log_prob, or sweep."
        )
    network, template, chosen = problem.network, problem.template, np.zeros(len(cells), bool)
    method = method_name("attribution", rule)

    def recompute(network: Network, stored: Progress, empty: Ledger) -> None:
        with empty.split(len(problems)) as ledgers:
            for each, ledger in zip(problems, ledgers, strict=True):
                prompts = _prompts_to_check(each, stored)
                estimate_cells(replace(each, network=network), ledger, job, 0, rule, prompts)

    with open_job(network, "attribute", memory, progress) as job:
        with open_ledger(
            template, lambda: manifest(problems, method), network, recompute, store
        ) as ledger:
            with ledger.split(len(problems)) as ledgers:
                for each, part in zip(problems, ledgers, strict=True):
                    estimate_cells(each, part, job, share, rule)
            estimates = ledger.finish({"metric": name})
        values, agreement = estimates.values, {}

        def mean_effects(values: np.ndarray, live: np.ndarray) -> Float[np.ndarray, " cell"]:
            """Over the prompts that have each cell, as `.mean("prompt")` of the result is."""
            total = np.where(live, values - estimates.baseline, 0).sum(1)
            return total / np.maximum(cells.measured.sum(1), 1)

        if exact:
            estimated = mean_effects(values, cells.live)
            order = np.argsort(-abs(estimated), kind="stable")
            top = np.sort(order[cells.measured[order].any(1)][:exact])
            patched, todo = Ledger.empty(template), by_edit(top[cells.live[top].any(1)], problems)
            with patched.split(len(problems)) as ledgers:
                live = [
                    run_cells(exact_runner(each), some, part, job, chunk, share)
                    for each, some, part in zip(problems, todo, ledgers, strict=True)
                ]
            values[top], chosen[top] = patched.progress.values[top], True
            agreement = _agreement(estimated[top], mean_effects(values, np.concatenate(live))[top])
    report_not_finite(values, cells.measured, name)
    result = problem.label(values, estimates.baseline).assign_attrs(
        agreement, complete=True, rule=rule
    )
    if exact:
        result.coords["exact"] = tuple(cells.coords), chosen.reshape(cells.shape)
    return result


def _prompts_to_check(problem: Problem, stored: Progress) -> np.ndarray | None:
    """Stored prompts, from the shortest answer and prompt to the longest. None stands for all."""
    if problem.has_function:
        return None
    scorer = problem.scorer
    answer_lengths = np.count_nonzero(np.asarray(scorer.readout.weights), axis=(1, 2))
    order = np.lexsort((scorer.batch.lengths, answer_lengths))
    order = order[np.asarray(stored.done.any(0))[order]]
    return order[np.linspace(0, len(order) - 1, min(CHECKED_PROMPTS, len(order))).astype(int)]


def _agreement(
    estimated: Float[np.ndarray, " cell"], exact: Float[np.ndarray, " cell"]
) -> dict[str, float]:
    """Pearson's correlation, and the size of the error as a share of that of the exact effects."""
    # Effects that are all alike have no correlation, and two cells would always have 1 or -1.
    with np.errstate(divide="ignore", invalid="ignore"):
        correlation = np.corrcoef(estimated, exact)[0, 1] if len(exact) > 2 else np.nan
        error = np.linalg.norm(estimated - exact) / np.linalg.norm(exact)
    return {"exact_correlation": float(correlation), "exact_error": float(error)}
