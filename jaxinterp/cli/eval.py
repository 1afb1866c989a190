"""`jaxinterp eval`: accuracy on generated arithmetic or on tasks from a file."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from pydantic import NonNegativeFloat, PositiveInt

from jaxinterp.cli.common import Flags, say, say_table
from jaxinterp.cli.settings import (
    DictionaryConfig,
    EditConfig,
    ModelConfig,
    load_dictionaries,
    read_settings,
)
from jaxinterp.errors import InputError
from jaxinterp.eval import Task, arithmetic, evaluate, read_tasks
from jaxinterp.eval.grading import Status
from jaxinterp.eval.replies import Pick, Rule
from jaxinterp.eval.scoring import TEXT_TOKENS, prompts_of, token_limit
from jaxinterp.files.output import prepare_folder, replacing_files, write_atomic, write_csv
from jaxinterp.files.owned import EVAL, check_outputs
from jaxinterp.storage.identity import PORTABLE_WEIGHTS, digest, weights_identity

if TYPE_CHECKING:
    import xarray as xr

    from jaxinterp.interventions.edits import Edit
    from jaxinterp.model.api import Model
    from jaxinterp.planning.tools import StageCost

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ArithmeticConfig:
    """Arithmetic problems to generate. The keys are the arguments of `ji.eval.arithmetic`."""

    operators: str | tuple[str, ...] = "+-*/"
    """The operators. Each is a group in the results. Division rounds down."""
    count: int = 100
    """How many different problems to draw for each operator."""
    min_operand: int = 0
    """The smallest operand."""
    max_operand: int = 99
    """The largest operand."""
    max_result: int | None = None
    """The largest result. By default there is no limit. No result is negative."""
    template: str = "{op1}{operator}{op2}="
    """The text of a prompt, with fields for the operands and the operator."""
    seed: int = 0
    """The seed that draws the problems."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(ModelConfig):
    """An evaluation generates an answer to each task and grades it, as `ji.eval.evaluate` does.

    Give either `tasks` or an `[arithmetic]` table.
    """

    dictionaries: tuple[DictionaryConfig, ...] = ()
    """Sparse autoencoders and transcoders to attach."""
    tasks: Path | None = None
    """A task file, with the columns `prompt`, `answer` and optionally `group`. It has the same
    formats and limits as a sweep's `prompts`."""
    template: str | None = None
    """Text to put around each prompt of `tasks`, such as `"Q: {prompt} A:"`. By default, none."""
    arithmetic: ArithmeticConfig | None = None
    """Arithmetic problems to generate, in place of `tasks`."""
    edits: tuple[EditConfig, ...] = ()
    """Edits to apply while the model answers. Tasks have no source prompts, so the kind must be
    `"zero"`, `"scale"`, or `"mean"` with a `reference`."""
    max_tokens: PositiveInt | None = None
    """The most tokens to generate. By default, 16 for text prompts. For chat messages the default
    is 512, or what fits in the context."""
    stop: str | tuple[str, ...] | None = None
    """Text that ends an output, or a list of such texts."""
    pick: Pick | None = None
    """Which of several answers in an output to grade. By default, the first for text prompts and
    the last for chat messages."""
    tolerance: NonNegativeFloat = 0.0
    """The relative error that still counts as correct."""
    columns: dict[str, str] = field(default_factory=dict)
    """The headers that the task file uses, such as `{prompt = "question"}`."""

    def __post_init__(self) -> None:
        if (self.tasks is None) == (self.arithmetic is None):
            raise InputError('Give either tasks = "file.csv" or an [arithmetic] table.')
        if self.template is not None and self.tasks is None:
            raise InputError("This `template` is for a task file. Move it under [arithmetic].")
        if self.columns and self.tasks is None:
            raise InputError("`columns` names those of a task file, and there is none. Remove it.")
        if any(edit.needs_source for edit in self.edits):
            raise InputError(
                "Tasks have no source prompts. Use a zero or scale edit, or a mean edit with "
                'reference = "file.csv".'
            )
        # A series is known by its config, so a default must read the same as its value written out.
        is_located = self.tasks is not None and self.tasks.is_absolute()
        with contextlib.suppress(InputError):  # A bad task file is refused when the run reads it.
            if self.arithmetic or (is_located and isinstance(_tasks(self)[0].prompt, str)):
                object.__setattr__(self, "max_tokens", self.max_tokens or TEXT_TOKENS)
                object.__setattr__(self, "pick", self.pick or "first")


def _tasks(config: EvalConfig) -> list[Task]:
    if config.tasks is None:
        return arithmetic(**vars(config.arithmetic))
    template = "{prompt}" if config.template is None else config.template
    return read_tasks(config.tasks, template=template, columns=config.columns)


def _prepare(config: EvalConfig) -> tuple[list[Task], list[Edit]]:
    return _tasks(config), [edit.build() for edit in config.edits]


def _evaluate(model: Model, config: EvalConfig, tasks: list[Task], edits: list[Edit]) -> xr.Dataset:
    options = {key: getattr(config, key) for key in ("max_tokens", "stop", "pick", "tolerance")}
    return evaluate(model, tasks, *edits, **options)


def compute(model: Model, config: EvalConfig) -> xr.DataArray:
    """Compute the accuracy per group of the evaluation that a config describes."""
    return _evaluate(model, config, *_prepare(config))["accuracy"]


def stages(model: Model, config: EvalConfig) -> dict[str, StageCost]:
    """Estimate what `compute` would take."""
    return _stages(model, config, *_prepare(config))


def _stages(
    model: Model, config: EvalConfig, tasks: list[Task], edits: list[Edit]
) -> dict[str, StageCost]:
    from jaxinterp.planning import tools

    prompts = prompts_of(model, tasks)
    max_tokens = token_limit(model, prompts, config.max_tokens)
    return {"generate": tools.generate(model, prompts, edits, max_tokens=max_tokens)}


def run(flags: Flags) -> None:
    """Run the evaluation that a config describes, and write four files in `--out`.

    - `prompts.csv` has a row for each task, with the model's output and its grade.
    - `prompts.jsonl` has the same rows, with no apostrophe added for spreadsheets.
    - `groups.csv` has the accuracy and the counts of each group.
    - `summary.json` has the config and the figures of each group.

    A second run into the same folder replaces these files if the settings, tasks and weights are
    the same, and is refused otherwise.
    """
    settings, out = read_settings(flags, EvalConfig), flags.out
    reads = [path for path in (settings.tasks, *(e.reference for e in settings.edits)) if path]
    if not flags.dry_run:
        check_outputs(out, EVAL, reads=reads)
    tasks, edits = _prepare(settings)

    from jaxinterp.cli import dry_run, hosts

    work = partial(_stages, config=settings, tasks=tasks, edits=edits)
    dictionaries = load_dictionaries(settings.dictionaries)
    planned = dry_run.PlannedCommand(flags, settings, work, dictionaries=dictionaries)
    if flags.dry_run:
        dry_run.report(planned)
        return
    hosts.require_one("eval")
    described = json.loads(json.dumps(dataclasses.asdict(settings), default=str))
    digests = {"input_files": digest([file.read_bytes() for file in reads])}
    _refuse_other_settings(out, described | digests)
    prepare_folder(out)
    loaded = dry_run.load_checked(planned)
    digests["weights"] = weights_identity(loaded.network)[PORTABLE_WEIGHTS]
    _refuse_other_settings(out, described | digests)
    result = _evaluate(loaded, settings, tasks, edits)
    _present(result, out, {"config": described, "digests": digests})


def _refuse_other_settings(out: Path, settings: dict[str, object]) -> None:
    """A run replaces only the results of the same run. What was not recorded is not compared."""
    if not (path := out / "summary.json").exists():
        return
    try:
        summary = json.loads(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is damaged. Remove it, or choose another --out.") from None
    differences = [
        f"{key} was {old!r:.120} and is now {settings[key]!r:.120}"
        for key, old in (summary["config"] | summary.get("digests", {})).items()
        if settings.get(key, old) != old
    ]
    if differences:
        raise InputError(
            f"{out} was made with other settings: {'; '.join(differences)}. It is unchanged. "
            "Choose another --out."
        )


def _present(result: xr.Dataset, out: Path, settings: dict[str, object]) -> None:
    rows = result.drop_dims("group").to_dataframe()
    rows = rows.rename(columns={"text": "prompt", "prompt_group": "group"})
    groups = result.drop_dims("prompt").to_dataframe()
    summary = {"format_version": FORMAT_VERSION, **settings, "groups": groups.to_dict("index")}
    with replacing_files(out) as scratch:
        write_csv(rows, scratch / "prompts.csv")
        # The CSV is for spreadsheets, and marks formulas as text. This copy is exact.
        lines = [json.dumps(row) + "\n" for row in rows.to_dict("records")]
        write_atomic(scratch / "prompts.jsonl", "".join(lines))
        write_csv(groups.reset_index(), scratch / "groups.csv")
        write_atomic(scratch / "summary.json", json.dumps(summary, indent=2) + "\n")

    counts = {"n": "n"} | {f"n_{name}": name.replace("_", " ") for name in get_args(Status)}
    say_table(
        ["group", "accuracy", "95% interval", *counts.values()],
        [
            [group, f"{row['accuracy']:.3f}", f"{row['low']:.3f} to {row['high']:.3f}"]
            + [row[name] for name in counts]
            for group, row in groups.to_dict("index").items()
        ],
    )
    rules = ", ".join(f"{rule} {groups[f'n_{rule}'].iloc[-1]}" for rule in get_args(Rule))
    say(f"\nAnswers found, by rule: {rules}")
    say(f"Wrote prompts.csv, prompts.jsonl, groups.csv and summary.json to {out}")
