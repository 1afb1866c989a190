"""`jaxinterp checkpoints`: a sweep, an evaluation, a probe or a user's function at each step."""

import runpy
import warnings
from collections.abc import Callable, Sized
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray as xr
from pydantic import NonNegativeInt

from jaxinterp import checkpoints, probes
from jaxinterp.checkpoints.listing import Steps
from jaxinterp.checkpoints.series import Series
from jaxinterp.cli import dry_run, hosts
from jaxinterp.cli.common import Flags, parse_mesh, parse_shard, say, say_table
from jaxinterp.cli.eval import EvalConfig
from jaxinterp.cli.eval import compute as compute_eval
from jaxinterp.cli.eval import stages as eval_stages
from jaxinterp.cli.settings import ModelConfig, Range, expand, read_settings
from jaxinterp.cli.sweep import ConfiguredSweep, SweepConfig
from jaxinterp.errors import InputError, suggest
from jaxinterp.files.config import find_config, read_toml
from jaxinterp.files.output import write_csv, write_figure
from jaxinterp.files.owned import REPORT, SERIES, check_outputs
from jaxinterp.files.prompts import read_prompts
from jaxinterp.files.tables import column_name
from jaxinterp.interventions.prompts import Prompts
from jaxinterp.interventions.selections import at
from jaxinterp.interventions.sites import parse_site
from jaxinterp.loading.hub import Unavailable
from jaxinterp.loading.networks import describe
from jaxinterp.model.api import Model
from jaxinterp.nn.outline import outline
from jaxinterp.planning import tools
from jaxinterp.planning.tools import StageCost
from jaxinterp.storage.covered import covered
from jaxinterp.storage.folders import Shard

ANALYSES = ("sweep", "eval", "probe", "function")
_UNFINISHED = "This shard is done. The last one to finish writes the tables and figures."
_UNKNOWN_FUNCTION = "What your function takes is not known, so only the weights are counted."
_UNLISTED = "The hub did not list the checkpoints, so these figures are for one."
_SHARDS = "Start a job on each host, with its own --shard."

Planned = Callable[[int], dry_run.PlannedCommand]  # a series as a run, from its number of steps


@dataclass(frozen=True)
class ProbeConfig:
    """Linear probes to fit at each checkpoint, as `ji.probes.scan` does."""

    prompts: Path
    """A prompt file, with the column `prompt` and a column of labels."""
    label: str = "label"
    """The column to predict."""
    kind: Literal["classes", "regression"] = "classes"
    """Whether the labels are classes or numbers."""
    site: str = "resid_post"
    """The site that the probes read."""
    layer: int | tuple[int, ...] | None = None
    """The layers to probe. By default, all."""
    position: int | str | tuple[int | str, ...] = -1
    """The tokens to probe, by index or by a name from the prompt file."""
    seed: NonNegativeInt = 0
    """The seed of the probes, as in `ji.probes.Settings`."""
    columns: dict[str, str] = field(default_factory=dict)
    """The headers that the prompt file uses, such as `{prompt = "text"}`."""


@dataclass(frozen=True)
class FunctionConfig:
    """Your own function to call on each checkpoint, as `ji.checkpoints.run` does."""

    file: Path
    """A Python file. The command runs it, so name only a file that you trust."""
    name: str
    """The name of a function in that file, which takes a model."""


@dataclass(frozen=True, kw_only=True)
class SeriesConfig(ModelConfig):
    """A series repeats one analysis at each checkpoint of a training run.

    Give exactly one of the tables `[sweep]`, `[eval]`, `[probe]` and `[function]`. A config with a
    `[dynamics]` table writes the training-dynamics report instead, and has the keys listed under
    dynamics. `model` and `dtype` go at the top and not inside a table. A series takes no
    `dictionaries`, because a dictionary belongs to the checkpoint that it was trained on.
    """

    steps: tuple[int | str, ...] | Range | None = None
    """The checkpoints, by step number or by revision name. By default, all."""
    sweep: SweepConfig | None = None
    """A sweep to run at each checkpoint."""
    eval: EvalConfig | None = None
    """An evaluation to run at each checkpoint. The result is the accuracy of each group."""
    probe: ProbeConfig | None = None
    """Probes to fit at each checkpoint. The result has their `score`, `shuffled` and `chance`."""
    function: FunctionConfig | None = None
    """Your own function to call on each checkpoint. The result is what it returns."""

    def __post_init__(self) -> None:
        if sum(getattr(self, name) is not None for name in ANALYSES) != 1:
            tables = ", ".join(f"[{name}]" for name in (*ANALYSES, "dynamics"))
            raise InputError(f"Give exactly one of the tables {tables}.")
        if self.revision is not None:
            raise InputError("A series has no one `revision`. Choose checkpoints with `steps`.")
        for inner in (self.sweep, self.eval):
            if inner is not None and (inner.model or inner.revision or inner.dtype != "float32"):
                raise InputError("`model`, `steps` and `dtype` go at the top, before any table.")
            if inner is not None and inner.dictionaries:
                raise InputError(
                    "A dictionary belongs to the checkpoint that it was trained on, so a series "
                    "takes no `dictionaries`. Run that checkpoint alone, or attach them in a "
                    "[function]."
                )


def run(flags: Flags, *, delete_downloads: bool, shard: str | None) -> None:
    """Run the series that a config describes, and write three files in `--out`.

    - `result.zarr` is the whole result. Open it with `xarray.open_zarr`.
    - `series.csv` is the result averaged over prompts.
    - `series.png` draws the result against the training step.

    A config with a `[dynamics]` table writes `report.html` instead.

    `--out` is also the store of the series, so a second run resumes. The entry of
    `ji.checkpoints.run` has the rules. Of several shards, the last to finish writes the table and
    the figure, or the report. To use several hosts, start a job on each with its own `--shard`.
    """
    part, out = parse_shard(shard), flags.out
    if "dynamics" in read_toml(find_config(flags.config, flags.command)):
        _run_dynamics(flags, part, delete_downloads)
        return
    settings = read_settings(flags, SeriesConfig)
    name, steps = str(settings.model), expand(settings.steps)
    notes = () if settings.function is None else (_UNKNOWN_FUNCTION,)

    def planned(count: int) -> dry_run.PlannedCommand:
        work = partial(_stages, settings=settings, steps=count)
        return dry_run.PlannedCommand(flags, settings, work, notes, count)

    if flags.dry_run:
        _report(name, steps, planned)
        return
    hosts.require_one("checkpoints", _SHARDS)
    check_outputs(out, SERIES)
    # A user's function has no key, and is known by its code.
    key, fn = _key(settings.sweep or settings.eval or settings.probe), _analysis(settings)
    mesh = _check(name, steps, planned, flags)
    series = Series(name, fn, dtype=settings.dtype, mesh=mesh, progress=True)
    with series.run(steps, out, part, key, delete_downloads=delete_downloads) as result:
        if len(series.outcomes) < result.sizes["step"]:
            say(_UNFINISHED)
            return
        means = _means(result if isinstance(result, xr.Dataset) else result.to_dataset())
        write_csv(means.to_dataframe().reset_index(), out / "series.csv")
        write_figure(checkpoints.plot(result, title=Path(name).resolve().name), out / "series.png")
    _show(means)
    say(f"\nWrote result.zarr, series.csv and series.png to {out}")


def _run_dynamics(flags: Flags, shard: Shard | None, delete_downloads: bool) -> None:
    from jaxinterp.arithmetic.dynamics import dynamics_settings, run_dynamics
    from jaxinterp.arithmetic.layers import check_layers
    from jaxinterp.arithmetic.plan import ASSUMED, dynamics_stages

    config, out = find_config(flags.config, flags.command), flags.out
    overrides = {"dtype": flags.dtype}
    settings = dynamics_settings(config, flags.model, overrides)
    name, steps = str(settings.model), settings.dynamics.steps

    def planned(count: int) -> dry_run.PlannedCommand:
        work = partial(dynamics_stages, settings=settings, steps=count)
        return dry_run.PlannedCommand(
            flags, settings, work, (ASSUMED,), count, check_spec=check_layers
        )

    if flags.dry_run:
        _report(name, steps, planned)
        return
    hosts.require_one("checkpoints", _SHARDS)
    check_outputs(out, REPORT)
    summary = run_dynamics(
        config,
        model=flags.model,
        out=out,
        overrides=overrides,
        shard=shard,
        delete_downloads=delete_downloads,
        mesh=_check(name, steps, planned, flags),
    )
    say(f"Report: {out / 'report.html'}" if summary["complete"] else _UNFINISHED)


def _report(name: str, steps: Steps, planned: Planned) -> None:
    """Print the plan of a dry run, in which the last checkpoint stands for all."""
    try:
        chosen = checkpoints.find(name, steps=steps)
    except Unavailable:
        if isinstance(steps, Sized):
            run = planned(len(steps))
        else:
            run = planned(1)
            run = replace(run, notes=(*run.notes, _UNLISTED))
    else:
        run = replace(planned(len(chosen)), checkpoint=chosen[-1].revision)
    dry_run.report(run)


def _check(name: str, steps: Steps, planned: Planned, flags: Flags) -> dict[str, int] | None:
    """Check the last checkpoint that can be described, and give the mesh."""
    chosen = checkpoints.find(name, steps=steps)
    for checkpoint in reversed(chosen):
        try:
            with warnings.catch_warnings(action="ignore"):
                description = describe(name, revision=checkpoint.revision)
        except (InputError, OSError):
            continue  # The series flags it as broken.
        return dry_run.check(planned(len(chosen)), description)
    return None if flags.mesh is None else parse_mesh(flags.mesh)


def _stages(model: Model, settings: SeriesConfig, steps: int) -> dict[str, StageCost]:
    stages: dict[str, StageCost] = {}
    if settings.sweep is not None:
        stages = ConfiguredSweep(settings.sweep).stages(model)
    elif settings.eval is not None:
        stages = eval_stages(model, settings.eval)
    elif settings.probe is not None:
        stages = {"probes": _probe_estimate(model, settings.probe)}
    # Every step's result is kept, and they are joined in a copy.
    return {
        name: stage.times(steps).holding(host=8 * steps * stage.cells * stage.prompts)
        for name, stage in stages.items()
    }


def _probe_estimate(model: Model, config: ProbeConfig) -> StageCost:
    file = read_prompts(config.prompts, [column_name(config.label)], config.columns)
    prompts = Prompts(file.columns["prompt"], positions=file.positions)
    if not outline(model.spec).site(parse_site(config.site)[0]).has_layers:
        return tools.record(model, prompts, at(config.site, position=config.position))
    layers = range(model.spec.layers) if config.layer is None else np.atleast_1d(config.layer)
    return tools.probe(
        model,
        prompts,
        lambda some: at(config.site, layer=some, position=config.position),
        [int(layer) for layer in layers],
        probes.Settings().memory,
    )


def _means(data: xr.Dataset) -> xr.Dataset:
    """Average each variable and each baseline over its prompts."""
    axes = {"prompt", *(f"{key}_prompt" for key in data.data_vars)} & set(data.dims)
    names = {"baseline", *(f"{key}_baseline" for key in data.data_vars)}
    baselines = [name for name in data.coords if name in names and name not in data.dims]
    if not axes:
        return data
    return data.reset_coords(baselines).mean(axes, skipna=False).set_coords(baselines)


def _analysis(settings: SeriesConfig) -> Callable[[Model], Any]:
    """Give the function to run on each model."""
    if settings.sweep is not None:
        return ConfiguredSweep(settings.sweep).compute
    if settings.eval is not None:
        return partial(compute_eval, config=settings.eval)
    if settings.probe is not None:
        return _probe(settings.probe)
    assert settings.function is not None
    file, name = settings.function.file, settings.function.name
    if not file.is_file():
        raise InputError(f"The function's file {file} was not found. Check the path.")
    defined = {key: value for key, value in runpy.run_path(str(file)).items() if callable(value)}
    if name not in defined:
        raise InputError(f"{file} defines no function {name!r}. {suggest(name, defined)}")
    return defined[name]


def _key(value: Any) -> Any:
    """Copy a config, with each file's content in place of its path."""
    if is_dataclass(value):
        return {name: _key(part) for name, part in covered(value).items()}
    if isinstance(value, tuple):
        return [_key(part) for part in value]
    if isinstance(value, Path):
        if not value.is_file():
            raise InputError(f"The file {value} was not found. Check the path in the config.")
        return value.read_bytes()
    return value


def _probe(config: ProbeConfig) -> Callable[[Model], xr.Dataset]:
    column = column_name(config.label)
    file = read_prompts(config.prompts, [column], config.columns)
    prompts = Prompts(file.columns["prompt"], positions=file.positions)
    # Beside prompts of token ids, the reader takes a bare number for a list of one id.
    labels: list[Any] = [
        str(cell[0] if isinstance(cell, list) and len(cell) == 1 else cell)
        for cell in file.columns[column]
    ]
    if config.kind == "regression":
        try:
            labels = [float(label) for label in labels]
        except ValueError as error:
            raise InputError(
                f"Regression needs numbers in the column {column!r} of {config.prompts}: {error}."
            ) from None

    def scores(model: Model) -> xr.Dataset:
        scanned = probes.scan(
            model,
            prompts,
            labels,
            site=config.site,
            layer=config.layer,
            position=config.position,
            kind=config.kind,
            settings=probes.Settings(keep_weights=False, seed=config.seed),
        )
        return scanned[["score", "shuffled", "chance"]]

    return scores


def _show(data: xr.Dataset) -> None:
    """Print a row per checkpoint, with the first variable's value, or its extremes."""
    name = next(iter(data.data_vars))
    values = data[name].transpose("step", ...).values.reshape(data.sizes["step"], -1)
    columns = {str(name): values[:, 0]}
    if values.shape[1] > 1 and values.dtype.kind in "biuf":
        # A cell that its layer lacks is NaN at every step, and would hide all the others.
        if (exists := ~np.isnan(values).all(0)).any():
            values = values[:, exists]
        columns = {f"lowest {name}": values.min(1), f"highest {name}": values.max(1)}
    flags = ("broken", "duplicate", "stale")
    say_table(
        ["checkpoint", *columns, "flags"],
        [
            [revision]
            + [f"{c[row]:.4g}" if c.dtype.kind == "f" else c[row] for c in columns.values()]
            + [", ".join(flag for flag in flags if data[flag].values[row])]
            for row, revision in enumerate(data["revision"].values)
        ],
    )
