"""`jaxinterp sweep`: a config and a prompt file, as a call of `sweep` or `attribute`."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import NonNegativeInt

import jaxinterp as ji
from jaxinterp.cli.common import Flags, parse_shard
from jaxinterp.cli.settings import (
    ActivationConfig,
    DictionaryConfig,
    EditConfig,
    ModelConfig,
    expand,
    load_dictionaries,
    position_names,
    read_settings,
    selection,
)
from jaxinterp.errors import InputError
from jaxinterp.files.messages import is_conversation
from jaxinterp.files.output import prepare_folder
from jaxinterp.files.owned import GRADED_SWEEP, SWEEP, check_outputs
from jaxinterp.files.prompts import read_prompts
from jaxinterp.interventions.sites import check_axis
from jaxinterp.storage.identity import PORTABLE_WEIGHTS, digest, weights_identity

if TYPE_CHECKING:
    import xarray as xr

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
    """The options of `metric = "graded"`, which are those of `ji.metrics.graded`.

    With this metric the command also writes `replies.csv`, and counts the ungraded replies in
    `sweep.csv`.
    """

    max_tokens: int = 64
    """The most tokens to generate for each reply."""
    stop: str | tuple[str, ...] | None = None
    """Text that ends a reply, or a list of such texts."""
    samples: int = 1
    """How many replies to draw for each cell and prompt."""
    temperature: float = 0.0
    """The sampling temperature. At 0, decoding is greedy."""
    seed: int = 0
    """The seed for sampling."""
    pick: Literal["first", "last"] | None = None
    """Which of several answers in a reply to grade. By default, the first for text prompts and the
    last for chat messages."""
    tolerance: float = 0.0
    """The relative error that still counts as correct."""


@dataclass(frozen=True, kw_only=True)
class SweepConfig(ModelConfig):
    """A sweep applies an edit to one cell at a time, such as one head, and scores each cell."""

    dictionaries: tuple[DictionaryConfig, ...] = ()
    """Sparse autoencoders and transcoders to attach."""
    prompts: Path
    """The prompt file, with a row for each prompt.

    A prompt file has these columns, and any other column is ignored. Column names, and so the
    names of positions, are read in lower case.

    - `prompt` is the base prompt, and is always needed.
    - `source` is the source prompt, for a `"patch"` edit or a `"mean"` edit without `reference`.
    - `answer` is needed by every metric except `kl`, `kl_all`, `loss` and `activation`.
    - `distractor` is needed by `logit_diff`, and `source_answer` by `indirect_effect`.
    - `position_NAME` defines `position = "NAME"` as a token's index. The index counts the BOS
      token, and a negative index counts from the end.
    - `substring_NAME` defines the name as the last token of some text in the prompt.
    - `span_NAME` defines the name as every token of some text in the prompt. This column is read
      only if the config uses the name.
    - `source_position_NAME`, `source_substring_NAME` and `source_span_NAME` define the name for
      the source prompt, where it differs from the base prompt.

    In JSON and Parquet a prompt may be a list of token ids, and a bare number among its answers is
    then a token id too. For `sweep` and `eval`, a prompt may also be a list of
    `{"role", "content"}` messages, which the model's chat template writes out.

    **Formats.** The end of the file's name gives the format, for prompt files and task files alike.
    Add `.gz` to any name for a gzipped file.

    - `.csv`, `.tsv` or any unknown ending is text with commas, tabs, semicolons or bars between
      cells. An error names the bad line.
    - `.jsonl`, `.ndjson` or `.json` has one object on each line, or one array of objects. An error
      names the bad line or item.
    - `.parquet` is a table. A float is read in its shortest form, so 2.0 becomes `2`. An error
      names the bad row.
    - `.xlsx` is a workbook in which exactly one visible sheet has the wanted columns. An error
      names the sheet and the row.

    Cells are kept exactly: spaces count, and `007` stays text. A byte-order mark, UTF-16 with such
    a mark, CRLF, any case and spacing in the header, blank rows and a title above the header all
    make no difference. Text that is not Unicode is read as Windows-1252, with a warning, so save a
    file in any other encoding as UTF-8.

    A no-break space, a zero-width space or an accent stored as a separate character reaches the
    model unchanged. Such a character changes the tokens and cannot be seen, so a warning names it,
    in a file or in a template.

    **Cells that are refused.**

    - In the row `a, b` under the header `prompt, answer`, the space may belong to the comma or to
      the cell. Write `"b"` or `" b"`.
    - A workbook's date, time, truth value, error, percentage or number of over 15 digits is not
      what was typed: a spreadsheet makes a date of `1/2`. Format the column as text.
    - A workbook's formula may be typed text, such as `-5+3`, and its stored result may be missing.
      Write it as text, or paste the result as a value.
    - A workbook's number in a format such as `000` is stored as `7` but shown as `007`. Write it
      as text.

    The first and the last of these are accepted where no model sees the cell: in a task's answer
    or group, a probe's label or a position's index.

    **Decimal marks.** A task's answer and a probe's label are read for their value, so in CSV, TSV
    and xlsx files their decimal mark must be clear. An answer in a prompt file is text to score,
    and is never respelt.

    - With semicolons between cells, `2,5` is 2.5 and `1.234,5` is 1234.5. The comma is then the
      decimal mark of the column, so `2.5` or `1.250` in that column is refused.
    - With semicolons, `1.250` and `1,250` are refused unless another number, such as `0.5` or
      `0,5`, shows the mark.
    - Without semicolons, `1.250` is 1.25 and `1,250` is 1250. `2,5` and `1.234,5` are refused:
      write `2.5`, or `2, 5` for a list.
    - `1.23457E+11`, a spreadsheet's short form of a long number, is always refused.

    **Limits.** A file is refused if it has more than 200 MB once gunzipped, 2,000,000 lines, 1,000
    columns or 32 levels of nesting, or if its first 50 lines hold no header.
    """
    edit: EditConfig
    """The edit to apply to each cell in turn."""
    over: str | tuple[str, ...]
    """The axes of the edit's site to sweep, such as `"layer"`, `"position"`, `"head"`, `"expert"`
    or `"neuron"`. An axis that the site lacks is refused before any weight is fetched."""
    metric: Metric = "logit_diff"
    """The function of `ji.metrics` that scores each cell. `"kl_all"` is `kl` averaged over all
    positions."""
    # Stored attributions are known by their config's repr, which a new field must not change.
    activation: ActivationConfig | None = field(default=None, repr=False)
    """The activations that `metric = "activation"` sums."""
    graded: GradedConfig | None = field(default=None, repr=False)
    """The options of `metric = "graded"`."""
    method: Literal["exact", "attribution"] = "exact"
    """`"exact"` runs every cell, as `ji.sweep` does. `"attribution"` estimates every cell from a
    gradient, as `ji.attribute` does.

    An attribution is neither resumed nor sharded. Running it again replaces the result, and is
    refused if any key other than `exact` or `top` has changed.
    """
    exact: NonNegativeInt = 0
    """With attribution, how many of the largest effects to find and patch exactly."""
    rule: Literal["gradient", "relevance"] = "gradient"
    """With attribution, whether the backward pass uses the plain gradient or relevance rules."""
    background: tuple[EditConfig, ...] = ()
    """Edits that apply in every cell and in the baseline."""
    bos: bool | None = None
    """Whether prompts start with the BOS token. By default the tokenizer decides."""
    top: NonNegativeInt = 10
    """How many cells to print. They are the cells of largest effect, of either sign."""
    columns: dict[str, str] = field(default_factory=dict)
    """The headers that the prompt file uses, such as `{prompt = "clean", source = "corrupted"}` or
    `{prompt = "messages"}`. A file with other headers is refused, with the columns found and
    wanted."""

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


def _read(config: SweepConfig) -> Callable[[ji.Model], dict[str, Any]]:
    """Read the config's files, and return a function from a model to the arguments of `sweep`.

    Faults in the files are found at once. The model is needed only for its chat template.
    """
    answers, edits = _ANSWER_COLUMNS.get(config.metric, ()), (config.edit, *config.background)
    sourced = any(edit.needs_source for edit in edits)
    columns = [*answers, "source"] if sourced else answers
    names = [name for each in (*edits, config.activation) if each for name in position_names(each)]
    file = read_prompts(config.prompts, columns, config.columns, spans=names, chat=True)
    is_chat = is_conversation(file.columns["prompt"][0])
    if is_chat and config.bos is not None:
        raise InputError("A chat template decides on BOS itself. Leave `bos` out of the config.")

    def prompts(model: ji.Model | None, column: str, positions: Any, spans: Any) -> ji.Prompts:
        if is_chat:
            return ji.Prompts.chat(model, file.columns[column], positions, spans=spans)
        return ji.Prompts(file.columns[column], positions, spans=spans, bos=config.bos)

    def arguments(model: ji.Model | None) -> dict[str, Any]:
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


class ConfiguredSweep:
    """The call that a config describes. Its files are read once, whatever models it then takes."""

    def __init__(self, config: SweepConfig) -> None:
        self.config, self.arguments = config, _read(config)

    def compute(self, model: ji.Model, **options: Any) -> xr.DataArray:
        arguments = self.arguments(model) | options
        if self.config.method == "attribution":
            return ji.attribute(model, **arguments, exact=self.config.exact, rule=self.config.rule)
        return ji.sweep(model, **arguments)

    def stages(self, model: ji.Model, **options: Any) -> dict[str, StageCost]:
        """Estimate what `compute` would take."""
        from jaxinterp.planning import tools

        arguments = self.arguments(model) | options
        if self.config.method == "attribution":
            return {"attribution": tools.attribute(model, **arguments, exact=self.config.exact)}
        return {"sweep": tools.sweep(model, **arguments)}


def _inputs_digest(model: ji.Model, config: SweepConfig) -> str:
    """Hash what tells one attribution from another. Checking or printing more cells does not."""
    edits = (config.edit, *config.background)
    files = [config.prompts, *(edit.reference for edit in edits)]
    contents = [file.read_bytes() for file in files if file]
    weights = weights_identity(model.network)[PORTABLE_WEIGHTS]
    experts = [(i, repr(edit.expert)) for i, edit in enumerate(edits) if edit.expert is not None]
    summed = [] if config.activation is None else [repr(config.activation)]
    return digest([repr(replace(config, exact=0, top=0)), contents, weights, *experts, *summed])


def run(flags: Flags, *, shard: str | None, memory: str | None, **cluster: Any) -> None:
    """Run the sweep that a config describes, and write three files in `--out`.

    - `sweep.zarr` is the store, with the metric for each cell and prompt. Open it with
      `xarray.open_dataarray(path, engine="zarr")`.
    - `sweep.png` is a heat map of the mean over prompts, and is white at the baseline.
    - `sweep.csv` has a row for each cell. `mean` is the metric's mean over prompts, `effect` is the
      mean difference from the unedited metric, and `standard_error` is the standard error of that
      difference over prompts. `nan_prompts` counts the prompts that gave NaN, and one such prompt
      makes the cell's figures NaN. If the key `exact` is above 0, the column `exact` says whether
      the cell was patched exactly.

    A cell that its layer lacks, such as head 20 in a hybrid's layer of 16 heads, is NaN in the
    table and grey in the map. Zeroing an expert that no selected token chose has an effect of 0.

    **Resuming.** The rules from here on also hold for `store=` in Python.

    - Ctrl-C keeps every finished cell. SIGKILL or a full disk loses the cells in flight and those
      finished since the last write, which is at most half a second ago unless the disk is slow.
    - Progress is kept for each cell and prompt. So a sweep resumes with another `chunk`, memory
      budget, mesh, number of shards, processor or library version.
    - Other weights, dtype, tokens, edit, background, axes or metric are refused, with a message
      that names the difference. So is a folder that holds something else, or a newer format. A
      refused folder is unchanged, and xarray still opens a refused store.
    - A damaged or missing file gives a warning, and its cells are computed again.
    - In a partial store the missing entries are NaN, `done` is false for them, and the attribute
      `complete` is false. A NaN where `done` is true came from the metric, or lies outside the
      edit's selection.
    - While a sweep runs, and after a kill, what xarray sees may be 30 seconds or more behind what a
      resumed run keeps.

    **How a stale store is noticed.** First the settings are compared. Your own edit or metric
    function is identified by its bytecode, its defaults, its closure and the globals that it reads.
    So a changed threshold or vector is noticed, and a moved line is not. State that changes as the
    function runs, such as a call counter, makes it a different function, and so does another
    version of Python.

    A hash cannot see a file that your function opens, or a result that an upgrade corrects. So
    every call that opens a store also computes part of it again:

    - A sweep or a path patching computes the baseline and 8 stored cells of each edit, on all
      prompts. The cells have large and small effects, and are spread over every axis.
    - An attribution computes every cell on 32 stored prompts, from the shortest to the longest.
    - An edge attribution computes the first stored part of the prompts.
    - Both kinds of attribution also compute the baseline of your own metric on all prompts.

    Values that agree to 1 part in 100,000 pass at once. Otherwise the same part runs up to 8 more
    times, with the model's gains and biases moved by a little more than rounding moves them. The
    store is refused if it differs by more than twice as much as those runs do. That allows for
    another device, and for a metric that jumps.

    A smaller change passes, and so does a change that reaches none of the checked entries. For
    logit differences in a sweep of the embedded model's heads, the limit is about 0.002 in float32,
    0.3 in mixed and 1.4 in bfloat16.

    A store whose manifest lacks `portable_weights` may be refused, for other `weights`, when it
    moves between processors with and without AVX-512. Open it once on the machine that made it,
    which adds that hash.

    **The store's format, version 1.** A store is a Zarr format 2 group with consolidated metadata.
    Each chunk of an array carries a CRC-32.

    - `result` holds the metric, by the sweep's axes and `prompt`. `done` flags each entry.
    - `baseline`, `baseline_noise` and `baseline_done` hold, for each prompt, the unedited metric,
      its rounding noise and their flag.
    - One array for each axis holds its coordinates.
    - The attributes are `format`, `format_version`, `complete`, `manifest` (the settings or their
      hashes, as JSON), `versions` (every set of library versions that opened the store, as JSON)
      and the attributes of the result.
    - `_journal/` holds finished cells that are not yet in the arrays, the store's lock, and a lock
      file for each running job.

    Edge attribution and `per_prompt=False` store sums, with the axis `part` in place of `prompt`.
    With `per_prompt=False` there is also the axis `summed`, which holds the `count` of prompts and
    their sums of `baseline`, `effect` and `squared_effect`.

    A job adds checksummed files to the journal without a lock. Now and then it takes the lock and
    folds the journal into the chunks that gain entries. Every file is replaced whole, and a job
    that finds itself alone removes the unfinished files of killed jobs.

    **Meshes.** These rules also hold for `mesh=` in Python.

    - The `data` axis splits the prompts, which are padded to a multiple of its size. In a sweep of
      few prompts it splits the cells.
    - The `model` axis splits heads, neurons and the width of the embeddings. Weights are read from
      their files straight onto the devices that hold them.
    - Norms and learned positions are copied to every device. So is a weight whose heads or neurons
      `model` does not divide, such as the key and value weights of 8 key/value heads at `model=16`.
    - A delta layer is split by head, as attention is. Its convolution is copied.
    - Each expert is split along its neurons. So every device holds a part of every expert, a
      device's load does not depend on the routing, and no expert's weights pass between devices.
      Routers and a shared expert are copied.
    - `ji.sweep(..., mesh=)` lays a loaded model out anew for one sweep, and holds both copies.

    **Several hosts.** Only `sweep` runs on several hosts, and the other commands refuse to.

    - The mesh must cover every device of a TPU pod.
    - Process 0 alone reads and writes `--out`. Put that folder on a shared mount, since process 0
      may be another worker next time.
    - With `--coordinator`, no cluster is looked for. Processes that see the same GPUs take one GPU
      each. To give a process several, set `CUDA_VISIBLE_DEVICES` for each process.
    - With several GPU processes the default compile cache is off, because only process 0 writes
      it. To keep a cache, set `JAX_COMPILATION_CACHE_DIR` to a folder that all nodes share.
    - If a device runs out of memory, the job stops and does not retry with a smaller budget.
    """
    settings, out, part = read_settings(flags, SweepConfig), flags.out, parse_shard(shard)
    if part is not None and settings.method == "attribution":
        raise InputError("Attribution is one pass and cannot be sharded. Leave out --shard.")
    sweep = ConfiguredSweep(settings)

    from jaxinterp.cli import dry_run, hosts, sweep_output

    dictionaries = load_dictionaries(settings.dictionaries)
    work = partial(sweep.stages, memory=memory)
    planned = dry_run.PlannedCommand(flags, settings, work, dictionaries=dictionaries)
    if flags.dry_run:
        dry_run.report(planned)
        return
    check_outputs(out, GRADED_SWEEP if settings.metric == "graded" else SWEEP)
    writes, store = hosts.join(**cluster), out / "sweep.zarr"
    if settings.method == "attribution":
        sweep_output.check_replaceable(store)
    if writes:
        prepare_folder(out)
    model = dry_run.load_checked(planned)
    if settings.method == "exact":
        result = sweep.compute(model, memory=memory, store=store, shard=part)
    else:
        inputs = _inputs_digest(model, settings)
        sweep_output.check_replaceable(store, inputs)
        result = sweep.compute(model, memory=memory)
        if writes:
            sweep_output.write_attribution(result, store, inputs)
    if writes:
        sweep_output.present(result, out, title=_title(settings), top=settings.top)


def _title(config: SweepConfig) -> str:
    edit, name = config.edit, Path(str(config.model)).resolve().name
    verb = edit.kind if config.method == "exact" else f"{config.rule} estimate of {edit.kind}"
    layers = "" if edit.layer is None else f" (layer={reprlib.repr(expand(edit.layer))})"
    return f"{name}: {verb} at {edit.site}{layers}"
