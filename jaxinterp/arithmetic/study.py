"""The whole study of one model, from a config to a report."""

import dataclasses
import json
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.typing import DTypeLike

import jaxinterp as ji
from jaxinterp.arithmetic import gallery, paper, reporting
from jaxinterp.arithmetic.accounts import report as accounts
from jaxinterp.arithmetic.accounts.opening import opening
from jaxinterp.arithmetic.appendix import report as appendix
from jaxinterp.arithmetic.estimates import jsonable
from jaxinterp.arithmetic.grid import Grid, find_problem, make_grid
from jaxinterp.arithmetic.heuristics import Heuristic, catalogue
from jaxinterp.arithmetic.layers import check_layers
from jaxinterp.arithmetic.phases import report as phases
from jaxinterp.arithmetic.pipeline import Grids, OperatorRun
from jaxinterp.arithmetic.settings import StudySettings
from jaxinterp.arithmetic.stages import FORMAT_VERSION, Stages, StudyFolder, describe
from jaxinterp.arithmetic.summary import overlaps, summarize
from jaxinterp.files.config import read_config
from jaxinterp.files.output import prepare_folder, write_atomic
from jaxinterp.files.owned import FIGURES, REPORT, check_outputs
from jaxinterp.loading import networks
from jaxinterp.loading.networks import check_dtype
from jaxinterp.model.api import Model
from jaxinterp.report import Section, write_report
from jaxinterp.storage.identity import weights_identity


def run_study(
    config: str | Path = "embedded",
    *,
    out: str | Path,
    model: str | Model | None = None,
    overrides: Mapping[str, Any] | None = None,
    heuristics: Iterable[Heuristic] = (),
    dtype: DTypeLike | None = None,
    mesh: Mapping[str, int] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Study a model, write `report.html`, `summary.json`, `figures/` and `arrays/` to `out`.

    `config` is a TOML file or a bundled name, and `overrides` replaces its keys, as in
    `{"prompts.max_operand": 99}`. `model` replaces the config's model and its revision, and `dtype`
    its dtype. Stages already in `out` are kept, and a folder made with other settings or weights is
    refused. Results of the first release are moved to `edition-1/` in `out`. Returns the summary.
    """
    if jax.process_count() > 1:
        raise ji.InputError(
            "A study runs on one host, and JAX spans several here. Start it on a single host, "
            "where it can use all the devices."
        )
    settings = study_settings(config, model, overrides, dtype)
    custom, out = list(heuristics), Path(out)
    numbers = check_settings(settings, custom)
    explained = settings.report.explain
    problem = None if explained is None else find_problem(explained, numbers)
    identity = describe(settings, custom)
    StudyFolder(prepare_folder(out), identity, None).check(unknown=["weights"])
    check_outputs(out, (*REPORT, *FIGURES))
    stages = Stages(out / "arrays", progress=progress)
    if not isinstance(model, Model):
        name = str(settings.model)
        with warnings.catch_warnings(action="ignore"):  # loading will give them
            check_layers(networks.describe(name, revision=settings.revision).spec)
        model = ji.load(name, revision=settings.revision, dtype=settings.dtype, mesh=mesh)

    grids = Grids(settings.prompts, model.tokenizer)
    runs: dict[str, OperatorRun] = {
        op: OperatorRun(model, grids, op, settings, stages, custom) for op in settings.operators
    }
    weights = weights_identity(model.network)
    with StudyFolder(out, {**weights, **identity}, None):
        return _study(runs, settings, weights["weights"], problem, stages, out)


def study_settings(
    config: str | Path,
    model: str | Model | None,
    overrides: Mapping[str, Any] | None,
    dtype: DTypeLike | None = None,
) -> StudySettings:
    """Read the config, and apply the other arguments of `run_study` to it."""
    name = model.name if isinstance(model, Model) else model
    overrides = with_dtype(overrides, _dtype_of(model, dtype))
    settings = read_config(config, StudySettings, overrides, kind="study")
    if name is not None:
        revision = overrides.get("revision")
        settings = dataclasses.replace(settings, model=str(name), revision=revision)
    if settings.model is None:
        raise ji.InputError("No model is named. Pass one, or set `model` in the config.")
    return settings


def _study(
    runs: Mapping[str, OperatorRun],
    settings: StudySettings,
    weights: str,
    problem: tuple[str, int] | None,
    stages: Stages,
    out: Path,
) -> dict[str, Any]:
    """Compute what is missing, and write the summary and the report."""
    operators = {operator: summarize(run) for operator, run in runs.items()}
    summary = jsonable(
        {
            "format_version": FORMAT_VERSION,
            "model": settings.model,
            "weights": weights,
            "operators": operators,
            **overlaps([p for run in runs.values() if not run.skipped for p in run.studied]),
            "settings": dataclasses.asdict(settings),
            "seconds": stages.seconds,
        }
    )
    write_atomic(out / "summary.json", json.dumps(summary, indent=2) + "\n")

    name = str(settings.model)
    start = time.perf_counter()
    lead = f"The analysis of {paper.CITATION}, with controls that the paper lacks."
    lead += reporting.TOY if name.partition("@")[0] == "embedded" else ""
    title = " ".join(filter(None, ["Arithmetic heuristics in", name, settings.revision]))
    write_report(out, title, lead, _sections(summary, runs, problem))
    stages.log(f"report: {time.perf_counter() - start:.1f} s")
    return summary


def with_dtype(overrides: Mapping[str, Any] | None, dtype: DTypeLike | None) -> dict[str, Any]:
    """Add `dtype`, if one is given, to the keys that replace the config's."""
    return {**(overrides or {}), **({} if dtype is None else {"dtype": check_dtype(dtype).name})}


def _dtype_of(model: str | Model | None, dtype: DTypeLike | None) -> DTypeLike | None:
    """Choose the dtype that replaces the config's. A loaded model keeps the one that it has."""
    if not isinstance(model, Model):
        return dtype
    loaded = model.network.dtype_name
    if dtype is not None and check_dtype(dtype).name != loaded:
        raise ji.InputError(
            f"dtype={dtype!r} was given with a model that is loaded in {loaded}. Leave it out, or "
            "give the model's name."
        )
    # Folders of version 1 hold the config's dtype, whatever that of a loaded model was.
    return loaded if loaded == "mixed" else dtype


def check_settings(settings: StudySettings, custom: Sequence[Heuristic]) -> dict[str, Grid]:
    """Find what is wrong with the heuristics before any weight is fetched. Returns the grids."""
    grids: dict[str, Grid] = {op: make_grid(op, settings.prompts) for op in settings.operators}
    if custom or settings.heuristics.custom:
        for grid in filter(len, grids.values()):
            catalogue(grid, settings.heuristics, custom)
    return grids


def _sections(
    summary: Mapping[str, Any], runs: Mapping[str, OperatorRun], problem: tuple[str, int] | None
) -> list[Section]:
    studied = {operator: run.studied for operator, run in runs.items() if not run.skipped}
    tasks = [task for places in studied.values() for task in places]
    sections = [opening(summary), reporting.verdicts(summary), reporting.accuracy(summary)]
    if tasks:
        # Unless one is named, the first evaluation prompt: nobody chose it for its looks.
        first = tasks[0].experiment.rows(discovery=False)
        operator, row = problem or (tasks[0].task.grid.operator, int(first[0]))
        sections += [
            accounts.section(summary, tasks),
            phases.section(summary, tasks),
            reporting.circuit(summary, tasks),
            reporting.neurons(summary, tasks),
            gallery.gallery(tasks),
            reporting.heuristics(summary, tasks),
            reporting.failures(summary, tasks),
            gallery.explain(studied.get(operator, []), row),
            appendix.first_mlp_section(tasks),
            appendix.attention_section(tasks),
        ]
    return [*sections, reporting.settings_section(summary)]
