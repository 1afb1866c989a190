"""When heuristics appear in training: the study's later stages at each checkpoint."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from jax.typing import DTypeLike

from jaxinterp import checkpoints
from jaxinterp.arithmetic import dynamics_report, knockout, stages
from jaxinterp.arithmetic.accounts import stages as accounts
from jaxinterp.arithmetic.accounts import training
from jaxinterp.arithmetic.heuristics import Heuristic
from jaxinterp.arithmetic.layers import check_layers
from jaxinterp.arithmetic.localization import check_first_late
from jaxinterp.arithmetic.pipeline import Grids, OperatorRun, TaskRun
from jaxinterp.arithmetic.settings import DynamicsSettings
from jaxinterp.arithmetic.stages import DynamicsFolder, Stages
from jaxinterp.arithmetic.study import check_settings, with_dtype
from jaxinterp.checkpoints.store import SeriesFolder, stored_name
from jaxinterp.errors import InputError
from jaxinterp.files.config import read_config
from jaxinterp.files.owned import FIGURES, REPORT, check_outputs
from jaxinterp.loading import networks
from jaxinterp.model.api import Model
from jaxinterp.storage.folders import Shard, check_shard
from jaxinterp.storage.identity import digest

KEPT = ("all", "shared", "none")
Neuron = tuple[int, int]  # layer, index
Pair = tuple[int, int, str]  # layer, neuron, heuristic


def run_dynamics(
    config: str | Path = "embedded",
    *,
    out: str | Path,
    model: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    heuristics: Iterable[Heuristic] = (),
    shard: Shard | None = None,
    delete_downloads: bool = False,
    dtype: DTypeLike | None = None,
    mesh: Mapping[str, int] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Follow the last checkpoint's heuristics back through training, and write a report.

    Each finished checkpoint is stored, so the same call goes on where it stopped. Adding earlier
    steps keeps those already done.

    Args:
        config: A TOML file with a `[dynamics]` table, or the name of a bundled one.
        out: The folder to write to.
        model: The name of a model that has checkpoints. It replaces the config's `model`.
        overrides: Values that replace the config's, by dotted key, as in
            `{"dynamics.steps": [4000, 6000]}`.
        heuristics: Your own conditions, each a `ji.arithmetic.Heuristic`.
        shard: `(i, n)` computes the i-th of n shares of the checkpoints.
        delete_downloads: Delete each downloaded checkpoint once it is done.
        dtype: The precision, which replaces the config's `dtype`.
        mesh: How to spread each checkpoint over devices, as for `ji.load`.
        progress: Print a line for each checkpoint.

    Returns:
        The summary, as `summary.json` holds it. A shard that is not the last to finish returns one
        with no tasks, whose `complete` is False.

    Raises:
        InputError: If the config is wrong, fewer than two checkpoints are chosen, or `out` was
            made with another model or other settings. The folder is then left untouched.

    Example:
        The embedded model cannot add by step 250, so this series ends early, with the reason.
        Without the overrides, all eight checkpoints take a few minutes.

        >>> overrides = {"dynamics.steps": [0, 250], "operators": ["+"]}
        >>> summary = ji.arithmetic.run_dynamics(out="series", overrides=overrides, progress=False)
        >>> summary["checkpoints"], summary["complete"]
        (['step0', 'step250'], True)
        >>> print(summary["skipped"]["+"])
        The model solves too few prompts...

    Notes:
        - `report.html` and `figures/` hold the verdicts and the figures. The report also names any
          broken, duplicated or stale checkpoint.
        - `summary.json` has `checkpoints`, `complete`, `skipped`, `settings` and `tasks`.
        - A task has `claims`, and a value for each checkpoint under `accuracy`, `present`,
          `present_shuffled`, `faithfulness`, `knockout`, `result_gain`, `replacement`,
          `replacement_equal_size`, `replacement_ceiling` and `replacement_exact`. The last five
          have `intervals`.
        - A task also has `result_gain_untrained`, and `arrival`, which names a checkpoint under
          `value`, `low` and `high`.
        - `arrays/dynamics.zarr` holds the values per neuron and prompt, along `step` and `task`.
          `checkpoints/` holds each finished checkpoint, and `manifest.json` the model and the
          settings. The manifest, the summary and the arrays carry `format_version` 1.
        - The first shard to start studies the last checkpoint, and the others wait for it. The
          last shard to finish writes the summary, the arrays and the report.
        - A copy of the checkpoints in another folder counts as the same model.
        - A folder of the first release is set aside as by `ji.arithmetic.run_study`.
    """
    shard = check_shard(shard, out)
    settings = dynamics_settings(config, model, with_dtype(overrides, dtype))
    custom, out = list(heuristics), Path(out)
    check_settings(settings, custom)
    listed = checkpoints.find(str(settings.model), steps=settings.dynamics.steps)
    if len(listed) < 2:
        raise InputError(f"Only {listed[0].revision} was found or chosen. Give two or more steps.")
    reference = out / "checkpoints" / "final"
    identity = {"model": listed[0].model, **stages.describe(settings, custom)}
    if DynamicsFolder(out, identity, shard).is_outdated():
        _check_against_model(settings, listed[-1])
    else:
        identity["model"] = stored_name(reference, listed[0].model)
    DynamicsFolder(out, identity, shard).check()
    check_outputs(out, (*REPORT, *FIGURES))
    analysis = _Analysis(settings, custom)
    series = partial(
        checkpoints.run,
        listed[0].model,
        key=identity,
        delete_downloads=delete_downloads,
        dtype=settings.dtype,
        mesh=mesh,
        progress=progress,
    )
    steps = [checkpoint.revision for checkpoint in listed]
    with DynamicsFolder(out, identity, shard) as folder:
        # All shards must compare with one reference, so one computes it while the others wait.
        with contextlib.nullcontext() if shard is None else folder.locked():
            final = series(analysis.final, steps=steps[-1:], store=reference).isel(step=0)
        result = None
        if final.sizes["task"]:
            store = _store_against(reference, listed[-1])
            compare = partial(analysis.compare, final=final)
            result = series(compare, steps=steps, store=store, shard=shard)
        with folder.locked():
            return _conclude(out, settings, steps, final, result)


def dynamics_settings(
    config: str | Path, model: str | None, overrides: Mapping[str, Any]
) -> DynamicsSettings:
    """Read the config, with `model` and `overrides` in place of its keys."""
    changes = {**overrides, **({} if model is None else {"model": str(model)})}
    settings = read_config(config, DynamicsSettings, changes, kind="checkpoints")
    if settings.model is None:
        raise InputError("No model is named. Pass one, or set `model` in the config.")
    return settings


def _check_against_model(settings: DynamicsSettings, last: checkpoints.Checkpoint) -> None:
    """Refuse a config that does not suit the model, before any old result is moved."""
    description = networks.describe(last.model, revision=last.revision)
    check_layers(description.spec)
    check_first_late(settings.neurons, last.model, description.spec.layers)
    grids = Grids(settings.prompts, description.tokenizer)
    for operator in settings.operators:
        grids[operator]  # tokenizing checks the template and the limits


def _store_against(reference: Path, last: checkpoints.Checkpoint) -> Path:
    """Name the store of comparisons with `last`. It is kept for as long as `last` is the same."""
    outcome = SeriesFolder(reference, {}, None).read(last)
    version = last.version if outcome is None else outcome.version  # a copy keeps the first's
    return reference.with_name(f"against-{digest([last.revision, version])}")


def _conclude(
    out: Path,
    settings: DynamicsSettings,
    steps: list[str],
    final: xr.Dataset,
    result: xr.Dataset | None,
) -> dict[str, Any]:
    """Build the summary. Once all shards have finished, write it, the arrays and the report."""
    complete = result is None or bool(result.attrs["complete"])
    tasks = {}
    if complete and result is not None:
        result.attrs = {"format_version": stages.FORMAT_VERSION}
        stages.write_arrays(result, out / "arrays" / "dynamics.zarr")
        tasks = dynamics_report.summarize(result, settings)
    reasons = zip(settings.operators, final["skipped"].values.tolist(), strict=True)
    skipped = {operator: why for operator, why in reasons if why}
    results = {"complete": complete, "checkpoints": steps, "skipped": skipped, "tasks": tasks}
    summary = stages.as_summary(settings, results)
    if complete:
        stages.write_summary(out, summary)
        dynamics_report.write(out, summary, result)
    return summary


def _neurons(table: xr.Dataset, prefix: str = "") -> list[Neuron]:
    layers, indices = (table[prefix + name].values.tolist() for name in ("layer", "index"))
    return list(zip(layers, indices, strict=True))


def _pairs(where: xr.Dataset, scored: xr.Dataset) -> list[Pair]:
    neurons, names = _neurons(where), scored["heuristic"].values.tolist()
    return [(*neurons[row], names[column]) for row, column in np.argwhere(scored["match"].values)]


class _Analysis:
    """Analyses one checkpoint at a time. It keeps no model, so that each is freed in turn."""

    def __init__(self, settings: DynamicsSettings, custom: list[Heuristic]) -> None:
        self.settings, self.custom = settings, custom
        self.grids = Grids(settings.prompts, None)

    def runs(self, model: Model) -> dict[str, OperatorRun]:
        if model.tokenizer is not self.grids.tokenizer:
            self.grids = Grids(self.settings.prompts, model.tokenizer)
        unstored = Stages(None, progress=False)
        return {
            operator: OperatorRun(model, self.grids, operator, self.settings, unstored, self.custom)
            for operator in self.settings.operators
        }

    def final(self, model: Model) -> xr.Dataset:
        """Find the last checkpoint's late layers, (neuron, heuristic) pairs and top neurons."""
        tasks, pairs, skipped = [], [], []
        for run in self.runs(model).values():
            studied = [] if run.skipped else run.studied
            matching = [task for task in studied if task.classified["match"].any()]
            for task in matching:
                tasks.append(task)
                pairs += [(task.task.name, *p) for p in _pairs(task.classified, task.classified)]
            unmatched = "No top neuron of the last checkpoint matches a heuristic."
            skipped.append(run.skipped or ("" if matching else unmatched))
        columns = {"pair_task": str, "layer": int, "index": int, "heuristic": str}
        at_last = xr.Dataset(
            {
                "skipped": ("operator", skipped),
                "first_late": ("task", np.array([task.first_late for task in tasks], int)),
                **{
                    name: ("pair", np.array([pair[i] for pair in pairs], kind))
                    for i, (name, kind) in enumerate(columns.items())
                },
            },
            coords={"task": np.array([task.task.name for task in tasks], str)},
        )
        if not tasks:
            return at_last
        return at_last.merge(xr.concat([_top_neurons(task) for task in tasks], "top"))

    def compare(self, model: Model, final: xr.Dataset) -> xr.Dataset:
        late = dict(zip(final["task"].values, final["first_late"].values.tolist(), strict=True))
        parts = []
        for run in self.runs(model).values():
            run.places = [task for task in run.places if task.task.name in late]
            for task in run.places:
                task.first_late = late[task.task.name]
            for task in run.places:
                parts.append(_compare_task(task, final).expand_dims(task=[task.task.name]))
        return xr.concat(parts, "task", join="outer")


def _top_neurons(run: TaskRun) -> xr.Dataset:
    """List a task's top neurons, with their result gain in an untrained model."""
    untrained = accounts.result_gain(run).sel(model="untrained")
    columns = {
        "top_task": np.full(untrained.sizes["neuron"], run.task.name),
        "top_layer": untrained["layer"].values,
        "top_index": untrained["index"].values,
        "top_gain_untrained": untrained["gain"].fillna(0).values,
    }
    return xr.Dataset({name: ("top", values) for name, values in columns.items()})


def _compare_task(run: TaskRun, final: xr.Dataset) -> xr.Dataset:
    """Compare one task at one checkpoint with the last checkpoint.

    All but Figures 10b and 10c follows the last checkpoint's neurons. That needs no correct
    answers, so it covers checkpoints that cannot yet do the task.
    """
    of_task = final.isel(pair=final["pair_task"].values == run.task.name)
    columns = (of_task[name].values.tolist() for name in ("layer", "index", "heuristic"))
    pairs = set(zip(*columns, strict=True))
    top = final.isel(top=final["top_task"].values == run.task.name)
    where = top["top_layer"].values, top["top_index"].values
    replaced = accounts.late_neurons(run) if accounts.fits_every_neuron(run) else where
    mapped = accounts.map_neurons(run, *replaced)
    followed = training.at_checkpoint(run, mapped, _among(mapped, _neurons(top, "top_")))
    followed["result_gain_untrained"] = "top_neuron", top["top_gain_untrained"].values
    present = _present(run, pairs, _among(mapped, sorted({pair[:2] for pair in pairs})))
    return xr.merge([present, followed, _causal(run, pairs)], join="exact")


def _among(mapped: xr.Dataset, neurons: list[Neuron]) -> xr.Dataset:
    place = {neuron: i for i, neuron in enumerate(_neurons(mapped))}
    return mapped.isel(neuron=[place[neuron] for neuron in neurons])


def _present(run: TaskRun, final: set[Pair], mapped: xr.Dataset) -> xr.Dataset:
    """Count how many of each final neuron's heuristics it matches here, and by chance (10a)."""
    neurons = _neurons(mapped)

    def count(pairs: Iterable[Pair]) -> tuple[str, list[int]]:
        counts = Counter(pair[:2] for pair in final.intersection(pairs))
        return "neuron", [counts[neuron] for neuron in neurons]

    shuffle = run.parent.rng(f"{run.task.name}/present")
    variables = {
        "pairs": count(final),
        "present": count(_pairs(mapped, run.score(mapped))),
        "present_shuffled": count(_pairs(mapped, run.score(mapped, shuffle))),
    }
    return xr.Dataset(variables, {"neuron": np.arange(len(neurons))})


def _causal(run: TaskRun, final: set[Pair]) -> xr.Dataset:
    """Compute Figures 10b and 10c, which are NaN where the checkpoint solves too few prompts."""
    evaluation, how = run.settings.prompts.evaluation, run.settings.knockout
    terms = np.full((len(KEPT) + 2, evaluation), np.nan)
    faithful = np.full(len(KEPT), np.nan)
    correct = np.full((len(knockout.CHOICES), len(how.counts), how.prompts), np.nan)
    graded = run.parent.screened
    if not run.skipped:
        graded, pairs = run.parent.mapped, set(_pairs(run.classified, run.classified))
        kept = {}
        for name, chosen in zip(KEPT, (pairs, pairs & final, set()), strict=True):
            late = range(run.first_late, run.model.spec.layers)
            neurons = {layer: [p[1] for p in chosen if p[0] == layer] for layer in late}
            kept[name] = run.experiment.circuit(None, neurons)
        scores = run.experiment.faithfulness(kept, discovery=False)
        terms = np.vstack([scores["circuit"], scores["model"], scores["nothing"][0]])
        faithful = scores["faithfulness"].values
        tested = knockout.by_prompt(run)
        if tested:
            correct[..., : tested.sizes["prompt"]] = tested["correct"].values
    return xr.Dataset(
        {
            "accuracy": graded["correct"].mean().item(),
            "faithfulness": ("kept", faithful),
            "circuit": (("kept", "evaluation_prompt"), terms[:-2]),
            "model": ("evaluation_prompt", terms[-2]),
            "nothing": ("evaluation_prompt", terms[-1]),
            "knockout": (("choice", "n", "knockout_prompt"), correct),
        },
        coords={"kept": list(KEPT), "choice": list(knockout.CHOICES), "n": sorted(how.counts)},
    )
