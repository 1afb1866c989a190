"""`sweep`."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import xarray as xr

from jaxinterp.engine.jobs import open_job
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.interventions.selections import Selection
from jaxinterp.model import Edits, Model
from jaxinterp.nn.network import Network
from jaxinterp.storage.folders import check_shard
from jaxinterp.storage.store import Progress
from jaxinterp.sweeps import summary
from jaxinterp.sweeps.exact import Exact
from jaxinterp.sweeps.ledger import Ledger, open_ledger, pooled
from jaxinterp.sweeps.manifest import manifest
from jaxinterp.sweeps.problem import (
    EditAxis,
    Problem,
    Swept,
    by_edit,
    joined,
    pose_each,
    report_not_finite,
)
from jaxinterp.sweeps.schedule import run_cells
from jaxinterp.sweeps.tiles import Kind

Axis = str | Mapping[str, Mapping[Any, Selection]]
Over = Axis | Sequence[Axis]

CHECKED_CELLS = 8  # of each edit, when a store is opened


def sweep(
    model: Model,
    prompts: PromptsLike,
    edit: Swept,
    *,
    over: Over,
    metric: Any,
    background: Edits = (),
    per_prompt: bool = True,
    store: str | PathLike[str] | None = None,
    shard: tuple[int, int] | None = None,
    mesh: Mapping[str, int] | None = None,
    memory: int | str | None = None,
    chunk: int | None = None,
    progress: bool | None = None,
    bos: bool | None = None,
) -> xr.DataArray:
    """Apply the edit once per cell of the `over` axes, and give the metric per cell and prompt.

    Args:
        edit: One edit, or `{"strength": {label: edit}}` for an axis of them, which comes first in
            the result. `over` may then be `()`.
        over: Some of "layer", "position", "key_position", "head", "neuron" and "feature"; the
            other axes are edited together. An axis may also be `{"k": {label: selection}}`, for the
            part of the edit inside each selection.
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
    """
    check_chunk(chunk)
    check_shard(shard, store)
    axis, problems = pose_each(
        model, prompts, edit, over, metric, background, bos, mesh, per_prompt=per_prompt
    )
    options = Options(store, shard, memory, chunk, progress, per_prompt)
    method = "sweep" if per_prompt else "sweep with per_prompt=False"
    kinds = [Exact(problem) for problem in problems]
    return run_sweep(axis, kinds, lambda: manifest(problems, method), options, {})


@dataclass(frozen=True)
class Options:
    """The arguments of `sweep` that do not change what is computed."""

    store: str | PathLike[str] | None = None
    shard: tuple[int, int] | None = None
    memory: int | str | None = None
    chunk: int | None = None
    progress: bool | None = None
    per_prompt: bool = True


def run_sweep(
    axis: EditAxis,
    kinds: Sequence[Kind],
    manifest: Callable[[], Mapping[str, Any]],
    options: Options,
    attrs: dict[str, Any],
) -> xr.DataArray:
    """Every cell of each edit's problem, computed by tiles of some kind."""
    problems = [kind.problem for kind in kinds]
    problem, (index, count) = joined(axis, problems), options.shard or (0, 1)
    network, todo = problem.network, np.flatnonzero(problem.cells.live.any(1))[index::count]
    attrs = {"metric": problem.scorer.name, **attrs}
    template = problem.template
    fill: Callable[..., np.ndarray] = run_cells
    if not options.per_prompt:
        parts = summary.parts(problems)
        template, fill = summary.template(problem, parts), partial(summary.run_parts, parts)

    def recompute(network: Network, stored: Progress, empty: Ledger) -> None:
        with Ledger(stored).split(len(kinds)) as olds, empty.split(len(kinds)) as news:
            for kind, old, new in zip(map(copy.copy, kinds), olds, news, strict=True):
                kind.problem = replace(kind.problem, network=network)
                fill(kind, _cells_to_check(kind.problem, old.progress), new, job, options.chunk, 0)

    with (
        open_job(network, kinds[0].name, options.memory, options.progress) as job,
        open_ledger(template, manifest, network, recompute, options.store, options.shard) as ledger,
    ):
        with ledger.split(len(kinds)) as ledgers:
            for kind, cells, own in zip(kinds, by_edit(todo, problems), ledgers, strict=True):
                live = fill(kind, cells, own, job, options.chunk, 1 / len(kinds))
                for name, amount in kind.work(np.asarray(live.any(1))).items():
                    attrs[name] = attrs.get(name, 0) + amount
        attrs["noise"] = pooled(ledger.progress.noise)
        found = ledger.finish(attrs)
    if options.per_prompt:
        report_not_finite(found.values, problem.cells.measured & found.done, problem.scorer.name)
        _report_noise(problem, found, pooled(found.noise))
        result = problem.label(found.values, found.baseline)
    else:
        result = summary.label(problem, found.values)
        counted = problem.cells.measured.any(1) & found.done.reshape(result.size, -1).all(1)
        report_not_finite(result.values.ravel(), np.asarray(counted), problem.scorer.name)
    return result.assign_attrs(attrs, complete=bool(found.done.all()))


def _cells_to_check(problem: Problem, stored: Progress) -> np.ndarray:
    """Stored cells of large and of small effect in turn, spread over the labels of every axis."""
    cells = problem.cells
    with np.errstate(invalid="ignore"):
        effects = np.abs(stored.values - stored.baseline).reshape(len(cells), -1)
    order = np.argsort(np.fmax.reduce(effects, 1), kind="stable")
    is_computed = np.asarray(stored.done.reshape(len(cells), -1).any(1) & cells.live.any(1))
    order = order[is_computed[order]]
    labels = np.indices(cells.shape).reshape(-1, len(cells))[:, order]
    repeats = np.zeros(len(order))  # how many labels each cell shares with the chosen cells
    for turn in range(min(CHECKED_CELLS, len(order))):
        chosen = np.flatnonzero(repeats == repeats.min())[0 if turn % 2 else -1]
        repeats += (labels == labels[:, [chosen]]).sum(0)
        repeats[chosen] = np.inf
    return np.sort(order[np.isinf(repeats)])


def check_chunk(chunk: Any) -> None:
    if chunk is not None and (not isinstance(chunk, int | np.integer) or chunk < 1):
        raise InputError(f"chunk={chunk!r} must be a whole number of cells, 1 or more.")


def _report_noise(problem: Problem, found: Progress, noise: float) -> None:
    if problem.network.mixed:
        return  # its noise is mostly that of the largest cells, and says little of the small ones
    computed = problem.cells.live & found.done
    if problem.network.spec.dictionaries:  # an idle entry holds the baseline, in a store too
        computed &= found.values != found.baseline
    with np.errstate(invalid="ignore"):
        below = np.count_nonzero((np.abs(found.values - found.baseline) < noise) & computed)
    if 2 * below > np.count_nonzero(computed):
        narrow = problem.network.dtype.itemsize < 4
        wider = "Load the model with dtype='mixed' or in float32, or rely" if narrow else "Rely"
        warnings.warn(
            f"{below / np.count_nonzero(computed):.0%} of the effects are smaller than the "
            f"rounding noise, about {noise:.1g}. {wider} only on the larger ones.",
            RuntimeWarning,
            stacklevel=4,
        )
