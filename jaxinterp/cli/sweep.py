"""`jaxinterp sweep`: a config and a prompt file, as a call of `sweep` or `attribute`."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import NonNegativeInt

import jaxinterp as ji
from jaxinterp.cli.common import Flags, require_model
from jaxinterp.cli.settings import (
    ActivationConfig,
    DictionaryConfig,
    EditConfig,
    ModelConfig,
    load_dictionaries,
    position_names,
    read_settings,
    selection,
)
from jaxinterp.errors import InputError
from jaxinterp.files.config import find_config
from jaxinterp.files.messages import is_conversation
from jaxinterp.files.output import prepare_folder
from jaxinterp.files.owned import SWEEP, check_outputs
from jaxinterp.files.prompts import read_prompts
from jaxinterp.interventions.sites import check_axis

if TYPE_CHECKING:
    import xarray as xr

    from jaxinterp.interventions.prompts import Prompts
    from jaxinterp.model.api import Model
    from jaxinterp.planning.tools import StageCost

Metric = Literal[
    "logit_diff",
    "indirect_effect",
    "log_prob",
    "accuracy",
    "normalized_logit",
    "kl",
    "kl_all",
    "loss",
    "activation",
    "graded",
]
_ANSWER_COLUMNS = {
    "logit_diff": ("answer", "distractor"),
    "indirect_effect": ("answer", "source_answer"),
    "log_prob": ("answer",),
    "accuracy": ("answer",),
    "normalized_logit": ("answer",),
    "graded": ("answer",),
}


@dataclass(frozen=True, kw_only=True)
class GradedConfig:
    """The options of `ji.metrics.graded`."""

    max_tokens: int = 64
    stop: str | tuple[str, ...] | None = None
    samples: int = 1
    temperature: float = 0.0
    seed: int = 0
    pick: Literal["first", "last"] | None = None
    tolerance: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SweepConfig(ModelConfig):
    dictionaries: tuple[DictionaryConfig, ...] = ()
    prompts: Path
    edit: EditConfig
    over: str | tuple[str, ...]
    metric: Metric = "logit_diff"
    # Stored attributions are known by their config's repr, which a new field must not change.
    activation: ActivationConfig | None = field(default=None, repr=False)
    graded: GradedConfig | None = field(default=None, repr=False)
    method: Literal["exact", "attribution"] = "exact"
    exact: NonNegativeInt = 0
    rule: Literal["gradient", "relevance"] = "gradient"
    background: tuple[EditConfig, ...] = ()
    bos: bool | None = None
    top: NonNegativeInt = 10
    columns: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.axes:
            raise InputError('`over` is empty. Name the axes to sweep, such as ["layer", "head"].')
        for axis in self.axes:
            check_axis(axis)  # Only typing mistakes. The run's plan checks against the model.
        if self.graded is not None and self.metric != "graded":
            raise InputError('The table `graded` holds the options of metric = "graded". Set that.')
        if (self.metric == "activation") != (self.activation is not None):
            raise InputError('metric = "activation" and an [activation] table need each other.')
        if self.exact and self.method != "attribution":
            raise InputError('`exact` counts the cells to find, and needs method = "attribution".')
        if self.rule != "gradient" and self.method != "attribution":
            raise InputError('`rule` is for the backward pass, and needs method = "attribution".')

    @property
    def axes(self) -> tuple[str, ...]:
        return (self.over,) if isinstance(self.over, str) else self.over


def _read(config: SweepConfig) -> Callable[[Model], dict[str, Any]]:
    """Read the config's files, and return a function from a model to the arguments of `sweep`.

    Faults in the files are found at once. The model is needed only for its chat template.
    """
    answers, edits = _ANSWER_COLUMNS.get(config.metric, ()), (config.edit, *config.background)
    sourced = any(edit.needs_source for edit in edits)
    columns = [*answers, "source"] if sourced else answers
    names = [name for edit in edits for name in edit.names]
    names += position_names(config.activation) if config.activation else []
    file = read_prompts(config.prompts, columns, config.columns, spans=names, chat=True)
    is_chat = is_conversation(file.columns["prompt"][0])
    if is_chat and config.bos is not None:
        raise InputError("A chat template decides on BOS itself. Leave `bos` out of the config.")

    def prompts(model: Model | None, column: str, positions: Any, spans: Any) -> Prompts:
        if is_chat:
            return ji.Prompts.chat(model, file.columns[column], positions, spans=spans)
        return ji.Prompts(file.columns[column], positions, spans=spans, bos=config.bos)

    def arguments(model: Model | None) -> dict[str, Any]:
        source = None
        if sourced:
            source = prompts(model, "source", file.source_positions, file.source_spans)
        return {
            "prompts": prompts(model, "prompt", file.positions, file.spans),
            "edit": config.edit.build(source, config.bos),
            "over": config.axes,
            "metric": _metric(config, [file.columns[name] for name in answers]),
            "background": [edit.build(source, config.bos) for edit in config.background],
        }

    if is_chat:
        return arguments
    ready = arguments(None)
    return lambda _: ready


def _metric(config: SweepConfig, answers: list[Any]) -> ji.metrics.Metric:
    if config.activation is not None:
        return ji.metrics.activation(selection(config.activation))
    if config.metric == "kl_all":
        return ji.metrics.kl(position="all")
    options = {} if config.graded is None else asdict(config.graded)
    return getattr(ji.metrics, config.metric)(*answers, **options)


def _compute(model: Model, config: SweepConfig, **arguments: Any) -> xr.DataArray:
    if config.method == "attribution":
        return ji.attribute(model, **arguments, exact=config.exact, rule=config.rule)
    return ji.sweep(model, **arguments)


def compute(model: Model, config: SweepConfig) -> xr.DataArray:
    """Run the sweep that a config describes."""
    return _compute(model, config, **_read(config)(model))


def stages(model: Model, config: SweepConfig) -> dict[str, StageCost]:
    """Estimate what `compute` would take."""
    return _stages(model, config, **_read(config)(model))


def _stages(model: Model, config: SweepConfig, **arguments: Any) -> dict[str, StageCost]:
    from jaxinterp.planning import tools

    if config.method == "attribution":
        return {"attribution": tools.attribute(model, **arguments, exact=config.exact)}
    return {"sweep": tools.sweep(model, **arguments)}


def _inputs_digest(model: Model, config: SweepConfig) -> str:
    """Hash what tells one attribution from another. Checking or printing more cells does not."""
    from jaxinterp.storage.identity import PORTABLE_WEIGHTS, digest, weights_identity

    edits = (config.edit, *config.background)
    files = [config.prompts, *(edit.reference for edit in edits)]
    contents = [file.read_bytes() for file in files if file]
    weights = weights_identity(model.network)[PORTABLE_WEIGHTS]
    experts = [(i, repr(edit.expert)) for i, edit in enumerate(edits) if edit.expert is not None]
    summed = [] if config.activation is None else [repr(config.activation)]
    return digest([repr(replace(config, exact=0, top=0)), contents, weights, *experts, *summed])


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if match is None or int(match[1]) >= int(match[2]):
        raise InputError(f"Cannot use --shard {text!r}. Write I/N with I from 0 to N-1, like 0/4.")
    return int(match[1]), int(match[2])


def run(
    config: str,
    *,
    model: str | None = None,
    revision: str | None = None,
    out: Path,
    flags: Flags,
    shard: str | None = None,
    memory: str | None = None,
    distributed: bool = False,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
) -> None:
    settings = read_settings(
        config, SweepConfig, kind="sweep", model=model, revision=revision, dtype=flags.dtype
    )
    name = require_model(settings.model)
    part = None if shard is None else parse_shard(shard)
    if part is not None and settings.method == "attribution":
        raise InputError("Attribution is one pass and cannot be sharded. Leave out --shard.")
    arguments = _read(settings)

    from jaxinterp.cli import dry_run, hosts, sweep_output

    def work(model: Model) -> dict[str, StageCost]:
        return _stages(model, settings, **arguments(model), memory=memory)

    dictionaries, path = load_dictionaries(settings.dictionaries), find_config(config, "sweep")
    planned = dry_run.PlannedCommand(
        path, name, settings.revision, settings.dtype, work, dictionaries=dictionaries
    )
    if flags.dry_run:
        dry_run.report(planned, flags)
        return
    check_outputs(out, SWEEP)
    writes = hosts.join(
        distributed=distributed, coordinator=coordinator, processes=processes, process_id=process_id
    )
    store = out / "sweep.zarr"
    options: dict[str, Any] = {"memory": memory}
    if settings.method == "exact":
        options |= {"store": store, "shard": part}
    else:
        sweep_output.check_replaceable(store)
    if writes:
        prepare_folder(out)
    loaded = dry_run.load_checked(planned, flags)
    if settings.method == "attribution":
        inputs = _inputs_digest(loaded, settings)
        sweep_output.check_replaceable(store, inputs)
    result = _compute(loaded, settings, **arguments(loaded), **options)
    if not writes:
        return
    verb = str(settings.edit.kind)
    if settings.method == "attribution":
        sweep_output.write_attribution(result, store, inputs)
        verb = f"{settings.rule} estimate of {verb}"
    title = f"{Path(name).resolve().name}: {verb} at {settings.edit.site}"
    sweep_output.present(result, out, title=title, top=settings.top)
