"""`ji.sweep`: check the arguments, open the store, compute the cells, and label the result."""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, overload

import numpy as np
import xarray as xr

from jaxinterp.engine.jobs import open_job
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import PromptsLike, as_prompts
from jaxinterp.interventions.selections import Selection
from jaxinterp.metrics import GradedMetric, MetricLike, as_one
from jaxinterp.model.api import Edits, Model
from jaxinterp.nn.network import Network
from jaxinterp.storage.folders import check_shard
from jaxinterp.storage.store import Progress
from jaxinterp.sweeps import several, summary
from jaxinterp.sweeps.exact import ExactRunner
from jaxinterp.sweeps.graded import graded_problems, sweep_graded
from jaxinterp.sweeps.ledger import Ledger, SweepOptions, cells_to_check, open_ledger, pooled
from jaxinterp.sweeps.manifest import manifest
from jaxinterp.sweeps.problem import (
    EditAxis,
    Problem,
    Swept,
    by_edit,
    joined,
    make_problems,
    report_not_finite,
)
from jaxinterp.sweeps.savings import may_be_idle
from jaxinterp.sweeps.schedule import run_cells
from jaxinterp.sweeps.tiles import TileRunner
from jaxinterp.sweeps.whole import WholePassRunner

Axis = str | Mapping[str, Mapping[Any, Selection]]
Over = Axis | Sequence[Axis]


@overload
def sweep(
    model: Model,
    prompts: PromptsLike,
    edit: Swept,
    *,
    over: Over,
    metric: MetricLike,
    **options: Any,
) -> xr.DataArray: ...
@overload
def sweep(
    model: Model,
    prompts: PromptsLike,
    edit: Swept,
    *,
    over: Over,
    metric: Mapping[str, MetricLike],
    **options: Any,
) -> xr.Dataset: ...
def sweep(  # type: ignore[misc]  # the overloads leave the other options unnamed
    model: Model,
    prompts: PromptsLike,
    edit: Swept,
    *,
    over: Over,
    metric: MetricLike | Mapping[str, MetricLike],
    background: Edits = (),
    per_prompt: bool = True,
    store: str | PathLike[str] | None = None,
    shard: tuple[int, int] | None = None,
    mesh: Mapping[str, int] | None = None,
    memory: int | str | None = None,
    chunk: int | None = None,
    progress: bool | None = None,
    bos: bool | None = None,
) -> xr.DataArray | xr.Dataset:
    """Apply the edit once per cell of the `over` axes, and give the metric per cell and prompt.

    Args:
        edit: One edit, or `{"strength": {label: edit}}` for an axis of them, which comes first in
            the result. `over` may then be `()`.
        over: Some axes of the edited site, such as "layer", "position", "head" or "neuron". The
            other axes are edited together. An axis may also be `{"k": {label: selection}}`, for the
            part of the edit inside each selection.
        metric: One metric, or `{name: metric}` for several from the same pass.
        background: Edits that apply first in every cell, and in the baseline.
        per_prompt: False keeps only each cell's mean over the prompts. `baseline` is then the mean
            over the same prompts, and `standard_error` is that of the difference of the two.
        store: A folder that keeps the results as they come, so that the same call resumes.
        shard: `(i, n)` computes the i-th of n shares of the cells, into a store that all share.
        mesh: Lays the model over these devices for this call. `load(mesh=)` saves that copy.
        memory: The most that activations may take on each device: bytes, or text such as "4GB".
        chunk: The most cells to run at once.
        progress: Whether to show a bar. By default, in terminals and notebooks.

    Returns:
        The `over` axes and `prompt`, with the unedited metric as the coordinate `baseline`. Cells
        outside the selection, and positions that a prompt lacks, are NaN. `attrs["noise"]` is the
        typical rounding error of an entry's difference from the baseline.

        A dict of metrics gives a Dataset. Its variable "kl", say, has its own `attrs["noise"]`,
        and its baseline is the coordinate "kl_baseline".
    """
    check_chunk(chunk)
    check_shard(shard, store)
    options = SweepOptions(store, shard, memory, chunk, progress, per_prompt)
    if isinstance(metric, GradedMetric):
        prompts = as_prompts(prompts, bos)
        return sweep_graded(
            *graded_problems(model, prompts, edit, over, metric, background, mesh), options
        )
    axis, problems = make_problems(
        model, prompts, edit, over, as_one(metric), background, bos, mesh, per_prompt=per_prompt
    )
    method = "sweep" if per_prompt else "sweep with per_prompt=False"
    runners = list(map(exact_runner, problems))
    if problems[0].parts:
        return _run_several(axis, runners, method, options)
    return run_sweep(axis, runners, lambda: manifest(problems, method), options, {})


def run_sweep(
    axis: EditAxis,
    runners: Sequence[TileRunner],
    manifest: Callable[[], Mapping[str, Any]],
    options: SweepOptions,
    attrs: dict[str, Any],
) -> xr.DataArray:
    """Compute every cell of each edit's problem, and give the labelled result."""
    return _run_metrics(axis, runners, [manifest], [options.store], options, attrs)[0]


def _run_several(
    axis: EditAxis, runners: Sequence[TileRunner], method: str, options: SweepOptions
) -> xr.Dataset:
    problems = [runner.problem for runner in runners]
    names = list(problems[0].scorer.parts)
    several.check_names(names, [*axis, *problems[0].cells.coords])
    by_metric = zip(*(problem.parts for problem in problems), strict=True)
    manifests = [partial(manifest, parts, method) for parts in by_metric]
    stores = several.stores(options.store, names)
    results = _run_metrics(axis, runners, manifests, stores, options, {})
    return several.as_dataset(dict(zip(names, results, strict=True)))


def _run_metrics(
    axis: EditAxis,
    runners: Sequence[TileRunner],
    manifests: Sequence[Callable[[], Mapping[str, Any]]],
    stores: Sequence[str | PathLike[str] | None],
    options: SweepOptions,
    attrs: dict[str, Any],
) -> list[xr.DataArray]:
    """Run the cells once, into a ledger for each metric, which has its own manifest and store."""
    problems, edits = [runner.problem for runner in runners], len(runners)
    problem, (index, count) = joined(axis, problems), options.shard or (0, 1)
    network, todo = problem.network, np.flatnonzero(problem.cells.live.any(1))[index::count]
    attrs, template = dict(attrs), problem.template
    fill: Callable[..., np.ndarray] = run_cells
    if not options.per_prompt:
        parts = summary.parts(problems)
        template, fill = summary.template(problem, parts), partial(summary.run_parts, parts)

    def recompute(metric: int, network: Network, stored: Progress, empty: Ledger) -> None:
        alone = [exact_runner(each.parts[metric]) for each in problems if each.parts] or runners
        with Ledger(stored).split(edits) as olds, empty.split(edits) as news:
            for runner, old, new in zip(map(copy.copy, alone), olds, news, strict=True):
                runner.problem = replace(runner.problem, network=network)
                cells = cells_to_check(runner.problem.cells, old.progress)
                fill(runner, cells, [new], job, options.chunk, 0)

    with contextlib.ExitStack() as stack:
        job = stack.enter_context(
            open_job(network, runners[0].name, options.memory, options.progress)
        )
        ledgers = []
        for metric, (describe, store) in enumerate(zip(manifests, stores, strict=True)):
            check = partial(recompute, metric)
            opened = open_ledger(template, describe, network, check, store, options.shard)
            ledgers.append(stack.enter_context(opened))
        with contextlib.ExitStack() as splits:
            shares = [splits.enter_context(ledger.split(edits)) for ledger in ledgers]
            for runner, cells, *own in zip(runners, by_edit(todo, problems), *shares, strict=True):
                live = fill(runner, cells, own, job, options.chunk, 1 / edits)
                for name, amount in runner.work(np.asarray(live.any(1))).items():
                    attrs[name] = attrs.get(name, 0) + amount
        results = []
        for part, ledger in zip(problem.by_metric, ledgers, strict=True):
            own_attrs = {
                "metric": part.scorer.name,
                **attrs,
                "noise": pooled(ledger.progress.noise),
            }
            results.append((part, ledger.finish(own_attrs), own_attrs))
    return list(itertools.starmap(partial(_labelled, per_prompt=options.per_prompt), results))


def _labelled(
    problem: Problem, results: Progress, attrs: dict[str, Any], *, per_prompt: bool
) -> xr.DataArray:
    """Label one metric's results, and warn of any that cannot be trusted."""
    if per_prompt:
        report_not_finite(
            results.values, problem.cells.measured & results.done, problem.scorer.name
        )
        _report_noise(problem, results, pooled(results.noise))
        result = problem.label(results.values, results.baseline)
    else:
        result = summary.label(problem, results.values)
        counted = problem.cells.measured.any(1) & results.done.reshape(result.size, -1).all(1)
        report_not_finite(result.values.ravel(), np.asarray(counted), problem.scorer.name)
    return result.assign_attrs(attrs, complete=bool(results.done.all()))


def exact_runner(problem: Problem) -> TileRunner:
    """Choose how to compute a problem's cells exactly."""
    return (
        ExactRunner(problem) if problem.network.spec.wrapped is None else WholePassRunner(problem)
    )


def check_chunk(chunk: object) -> None:
    if chunk is not None and (not isinstance(chunk, int | np.integer) or chunk < 1):
        raise InputError(f"chunk={chunk!r} must be a whole number of cells, 1 or more.")


def _report_noise(problem: Problem, results: Progress, noise: float) -> None:
    """Warn if most effects are smaller than the rounding error."""
    if problem.network.mixed:
        return  # its noise is mostly that of the largest cells, and says little of the small ones
    computed = problem.cells.live & results.done
    # An idle entry holds the baseline, in a store too. So does an activation that no edit reached.
    if may_be_idle(problem) or problem.scorer.activations:
        computed &= results.values != results.baseline
    with np.errstate(invalid="ignore"):
        effects = np.abs(results.values - results.baseline, dtype=float)
    if problem.scorer.is_relative and computed.any():
        # An exponential's error grows as it does, so that of a small effect is so much less.
        noise /= np.sqrt(1 + np.square(np.nan_to_num(effects[computed], posinf=0)).mean())
    below = np.count_nonzero((effects < noise) & computed)
    if 2 * below > np.count_nonzero(computed):
        narrow = problem.network.dtype.itemsize < 4
        wider = "Load the model with dtype='mixed' or in float32, or rely" if narrow else "Rely"
        warnings.warn(
            f"{below / np.count_nonzero(computed):.0%} of the effects are smaller than the "
            f"rounding noise, about {noise:.1g}. {wider} only on the larger ones.",
            RuntimeWarning,
            stacklevel=6,
        )
