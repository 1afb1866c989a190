"""The whole study of one model, from a config to a report."""

from __future__ import annotations

import dataclasses
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.typing import DTypeLike

import jaxinterp as ji
from jaxinterp.arithmetic import gallery, paper, reporting
from jaxinterp.arithmetic.accounts import overview
from jaxinterp.arithmetic.accounts import report as accounts
from jaxinterp.arithmetic.appendix import report as appendix
from jaxinterp.arithmetic.grid import Grid, find_problem, make_grid
from jaxinterp.arithmetic.heuristics import Heuristic, catalogue
from jaxinterp.arithmetic.layers import check_layers
from jaxinterp.arithmetic.phases import report as phases
from jaxinterp.arithmetic.pipeline import Grids, OperatorRun
from jaxinterp.arithmetic.settings import StudySettings
from jaxinterp.arithmetic.stages import Stages, StudyFolder, as_summary, describe, write_summary
from jaxinterp.arithmetic.summary import overlaps, summarize
from jaxinterp.files.config import read_config
from jaxinterp.files.output import prepare_folder
from jaxinterp.files.owned import FIGURES, REPORT, check_outputs
from jaxinterp.loading import networks
from jaxinterp.loading.networks import check_dtype
from jaxinterp.model.api import Model
from jaxinterp.report import Part, Section, write_report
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
    """Study how a model does arithmetic, and write a report, as `jaxinterp study` does.

    Each stage is stored when it ends, so the same call goes on where it stopped.

    Args:
        config: A TOML file, or the name of a bundled config.
        out: The folder to write to.
        model: A model's name, or a loaded model. It replaces the config's `model` and `revision`.
        overrides: Values that replace the config's, by dotted key, as in
            `{"prompts.max_operand": 99}`.
        heuristics: Your own conditions, each a `ji.arithmetic.Heuristic`.
        dtype: The precision, which replaces the config's `dtype`.
        mesh: How to spread the model over devices, as for `ji.load`.
        progress: Print a line for each stage.

    Returns:
        The summary, as `summary.json` holds it. The notes list its keys.

    Raises:
        InputError: If the config is wrong, the model cannot be studied, or `out` was made with
            other weights or settings. The folder is then left untouched.

    Example:
        The untrained checkpoint of the embedded model cannot add, so its study ends at the first
        stage, with the reason. Without the overrides, the whole study takes a few minutes.

        >>> overrides = {"revision": "step0", "operators": ["+"]}
        >>> summary = ji.arithmetic.run_study(out="study", overrides=overrides, progress=False)
        >>> addition = summary["operators"]["+"]
        >>> addition["accuracy"] < 0.05, addition["faithfulness"]
        (True, None)
        >>> print(addition["skipped"])
        The model solves too few prompts...

    Notes:
        The folder `out` holds these files. The manifest, the summary and each array carry
        `format_version` 1.

        - `report.html` is one self-contained page, and `figures/` has each figure as a PNG.
        - `manifest.json` has the weights' hash and the settings.
        - `arrays/addition/screen.zarr` and `maps.zarr` are an operator's stages, and
          `arrays/addition/PLACE/STAGE.zarr` are a task's. `PLACE` is `result` if numbers are single
          tokens. Open them with `xarray.open_dataset(path, engine="zarr")`.
        - In `heuristics.zarr`, `testable` marks the held-out prompts. `result_gain.zarr`,
          `replacement.zarr` and `replacement_by_layer.zarr` hold values per neuron or prompt.
        - `summary.json` has `model`, `weights`, `settings`, `seconds` per stage and `operators`.
          For Figure 15, `mean_overlap` is the mean over all pairs of operators, and `overlap` is
          the verdict for + and - against chance.

        Each entry of `operators`, such as `operators["+"]`, has these keys. A figure that was
        skipped or could not be measured is `None`.

        - `skipped` is the reason why the operator was not studied, or `None`.
        - `accuracy` is the model's, `commonest` is that of always giving the commonest result, and
          `graded` is the number of prompts behind the accuracy.
        - `faithfulness` and `circuit_accuracy` score the circuit. `neuron_faithfulness` and
          `neuron_accuracy` score it with only the top late neurons.
        - `classified`, `classified_shuffled` and `classified_untrained` are the shares of top
          neurons that match any heuristic, in the model and in its two controls.
        - `knockout` has Figure 8's accuracies: `associated`, `random` and `matched`.
        - `result_gain` and `result_gain_untrained` are the shares of top neurons with a gain.
        - `replacement` has the accuracies with all late layers replaced at once: `mean`,
          `swapped`, `labels`, `without_labels`, `indicators` and `waves`.
        - `replacement_equal_size` has `indicators` and `waves` from dictionaries of equal size, and
          `replacement_without` has the accuracies with each of the two fits taken out.
        - `replacement_share` is the share of late neurons that were fitted. `replacement_ceiling`
          is the accuracy with those left to run, and `replacement_exact` with their recorded values
          patched in. Verdicts take the higher of the two as the ceiling.
        - `claims` has for each claim its `verdict`, the measure's `value`, `low` and `high`, the
          highest `bar`, and the `difference` from that bar with its interval.
        - `intervals` has the 95% interval of each figure.
        - `places` has the same keys for each place of the answer, or for `result` alone.

        An operator that was studied also has these keys.

        - `head_share` is the circuit's share of all heads, and `few_heads` has the `faithfulness`
          and `accuracy` with a few heads.
        - `probe` is the probe's accuracy in the last layer, `probe_inputs` that of a probe with no
          model, and `probe_control` that of the better of shuffled labels and the commonest label.
        - `neuron_faithfulness` and `neuron_accuracy` also come with the endings `_random` for as
          many random neurons, `_none` for none, and `_last_position` for ablating only there.
        - `operand_rules` and `result_rules` have the shares `classified`, `shuffled` and
          `untrained` for one kind of heuristic. `by_rule` has them pooled, under `text` and `code`.
        - `heuristic_knockout` has Figure 7's accuracies: `satisfying` and `other`.
        - `failure_neurons` and `failure_contribution` are Figure 9's gaps. Their bars are
          `failure_neurons_margin` and `failure_unassociated_contribution`.
        - `first_mlp` and `first_mlp_accuracy` score Figure 12's circuit with the `top` neurons, as
          many `random` ones, `none` and `all`.
        - `attention_knockout` has an accuracy for each role and cut, as in `op2_problem`. A role's
          reader is the one of the circuit's top 20 heads that attends most to it. In the layers
          before that head, the role's attention is zeroed and not renormalised: to all earlier
          tokens (`earlier`), or to those of the problem (`problem`). The control (`reading`) hides
          the role from all later tokens. The paper scores the circuit, and this is the whole
          model's accuracy. It is `None` where nothing comes earlier, and on a hybrid model.
        - `phases` has `follows` and `untrained`, the mean share of a turn that is followed in the
          model and in an untrained one. `elsewhere` is the size of each other wave's mean turn,
          averaged over those waves. `waves_accuracy` and `components_accuracy` are the accuracies
          with op1 replaced by the whole fit, and by as many principal components.

        Each entry of `places` also has these keys.

        - `heads`, `first_late_layer`, `neurons_per_layer`, `attribution_agreement`,
          `heuristic_knockout_neurons`, `failure_tests`, `phases_by_period` and `phases_skipped`.
        - `replacement_by_layer` lists the late layers. Each has its `layer`, whether it is
          `judged`, and the accuracies, `intervals` and `claims` of replacing that layer alone.
        - `layers_by_verdict` lists, for each claim on replacement, the layers in which it is
          `supported`, `not supported` and `inconclusive`.

        Intervals are the bootstrap's, with two exceptions. A share, such as an accuracy, has
        Wilson's interval corrected for continuity, so 0 of 100 reaches to 0.05, and the bootstrap
        only pairs two shares. The intervals of faithfulness and of Figure 7's mean accuracies are
        widened for as many unseen cases at 0 or 1 as Wilson's interval allows.

        A folder of the first release, whose manifest has no `edition`, is not resumed, because that
        method lacked controls that the verdicts need. Its results move unchanged into `edition-1/`,
        with a warning, and the study starts afresh.

        - Your own files stay where they are, even in `figures/` or `arrays/`.
        - A dry run, or a config that is refused, moves nothing.
        - If a run is killed during the move, the next run finishes it. If several shards start at
          once, one moves the files and the others wait.
        - If `edition-1/` already holds other files, the run is refused. Rename that folder.
        - The first release holds no lock, so let its run end before you start another there.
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
        results = {
            "weights": weights["weights"],
            "operators": {operator: summarize(run) for operator, run in runs.items()},
            **overlaps([task for run in runs.values() if not run.skipped for task in run.studied]),
        }
        summary = as_summary(settings, results) | {"seconds": dict(stages.seconds)}
        write_summary(out, summary)

        name, start = str(settings.model), time.perf_counter()
        lead = f"The analysis of {paper.CITATION}, with controls that the paper lacks."
        lead += reporting.TOY if name.partition("@")[0] == "embedded" else ""
        title = " ".join(filter(None, ["Arithmetic heuristics in", name, settings.revision]))
        write_report(out, title, lead, _sections(summary, runs, problem))
        stages.log(f"report: {time.perf_counter() - start:.1f} s")
        return summary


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
    outline: dict[str, Iterable[Part]] = {
        "Which account suffices, and which is needed?": overview.section(summary),
        "Verdicts": reporting.verdicts(summary),
        "Accuracy": reporting.accuracy(summary),
    }
    if tasks:
        # Unless one is named, the first evaluation prompt: nobody chose it for its looks.
        first = tasks[0].experiment.rows(discovery=False)
        operator, row = problem or (tasks[0].task.grid.operator, int(first[0]))
        outline |= {
            "Heuristics or an algorithm?": accounts.section(summary, tasks),
            "Phases": phases.section(summary, tasks),
            "Circuit": reporting.circuit(summary, tasks),
            "Layers and neurons": reporting.neurons(summary, tasks),
            "Gallery": gallery.gallery(tasks),
            "Heuristics": reporting.heuristics(summary, tasks),
            "Wrong answers": reporting.failures(summary, tasks),
            "One prompt": gallery.explain(studied.get(operator, []), row),
            "The first MLP": appendix.first_mlp_section(tasks),
            "What the heads copy": appendix.attention_section(tasks),
        }
    outline["Settings"] = [reporting.settings_table(summary)]
    return [Section(title, list(parts)) for title, parts in outline.items()]
