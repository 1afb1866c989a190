"""`ji.attribute`: estimate a sweep from one backward pass, and find its largest cells exactly."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike

import numpy as np
import xarray as xr

from jaxinterp.engine.jobs import open_job
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.metrics import MetricLike
from jaxinterp.model.api import Edits, Model
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.nn.relevance import Rule, check_rule, method_name
from jaxinterp.storage.store import Progress
from jaxinterp.sweeps.api import Over, check_chunk
from jaxinterp.sweeps.gradients import estimate_cells, estimate_flops
from jaxinterp.sweeps.ledger import Ledger, open_ledger
from jaxinterp.sweeps.manifest import manifest
from jaxinterp.sweeps.problem import (
    Problem,
    Swept,
    joined,
    make_problems,
    report_not_finite,
)
from jaxinterp.sweeps.search import Search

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
    """Estimate `sweep` with the same arguments to first order: baseline + change x gradient.

    An estimate can be far off, even in its sign. To rely on the largest effects, give `exact`.

    Args:
        exact: Find this many cells of largest true mean effect, and patch them exactly. All other
            cells are checked in groups, and a group that disagrees with its estimates is split.
        rule: "relevance" changes the backward pass: each norm's denominator is a constant, an
            activation's derivative is f(x) / x, and a gated product passes half to each factor.
        store: Keeps the estimates only, so `exact` may change between calls.

    Returns:
        What `sweep` does. With `exact`, the boolean coordinate `top` marks the n cells, and
        `exact` every cell that was patched alone. `attrs["threshold"]` is then the size of the nth
        effect, and `attrs["largest_residual"]` the most by which a group that passed differed from
        its estimates.
    """
    check_rule(rule)
    if rule == "relevance":
        outline(model.spec).require_parts("rule='relevance'")
    check_chunk(chunk)
    if not isinstance(exact, int | np.integer) or isinstance(exact, bool) or exact < 0:
        raise InputError(f"exact={exact!r} must be a number of cells, 0 or more.")
    axis, problems = make_problems(model, prompts, edit, over, metric, background, bos, mesh)
    problem, share = joined(axis, problems), (0.2 if exact else 1) / len(problems)
    name, cells = problem.scorer.name, problem.cells
    if problem.scorer.readout.kind in ("accuracy", "kl"):
        raise InputError(
            f"{name} has no gradient at the unedited run, so every estimate would be 0. "
            "Use logit_diff or log_prob, or sweep."
        )
    if not exact and any("router_logits" in each.edit.sites for each in problems):
        raise InputError(
            "An edit of router_logits changes which experts are chosen, which no gradient shows. "
            "Use ji.sweep, or give exact=. To estimate what an expert adds, edit expert_out."
        )
    network, template = problem.network, problem.template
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
        values, attrs = estimates.values, {"flops": sum(map(estimate_flops, problems))}
        if exact:
            search = Search(problems, values - estimates.baseline, int(exact), job, chunk)
            search.run()
            values[search.is_exact] = search.effects[search.is_exact] + estimates.baseline
            attrs |= search.agreement() | {
                "flops": attrs["flops"] + search.flops,
                "threshold": search.threshold,
                "groups": search.groups,
                "largest_residual": float(search.largest_residual),
            }
    report_not_finite(values, cells.measured, name)
    result = problem.label(values, estimates.baseline).assign_attrs(attrs, complete=True, rule=rule)
    if exact:
        result.coords["exact"] = tuple(cells.coords), search.is_exact.reshape(cells.shape)
        is_top = np.isin(np.arange(len(cells)), search.top)
        result.coords["top"] = tuple(cells.coords), is_top.reshape(cells.shape)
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
