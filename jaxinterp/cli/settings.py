"""The parts of a config that `sweep` and `eval` share: the model, dictionaries and edits."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import PositiveInt

import jaxinterp as ji
from jaxinterp.cli.common import Flags
from jaxinterp.errors import InputError
from jaxinterp.files.config import find_config, read_config
from jaxinterp.files.prompts import read_prompts
from jaxinterp.interventions.sites import FEATURES, parse_site
from jaxinterp.nn.attaching import Dictionary, check_name


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The keys that choose the model."""

    model: str | None = None
    """A hub id, a folder or `"embedded"`. A folder that starts with `./` or `../` is relative to
    the config. `--model` overrides this key."""
    revision: str | None = None
    """A branch, tag, commit or checkpoint subfolder. It is dropped when `--model` names another
    model, and `checkpoints` refuses it."""
    dtype: Literal["float32", "bfloat16", "mixed"] = "float32"
    """The precision. Use `"mixed"` on a GPU or TPU.

    These rules hold for `"mixed"`, in a config and in `ji.load`. In them, `W` is a weight matrix,
    `x` is its input in a sweep's cell, and `x0` is its input in the unedited run.

    - A sweep first scales `x0` to lie nearest to `x`. So a zeroed vector stays exactly 0, and a
      scaled vector leaves almost no rounding error for a later norm to enlarge.
    - The products of bfloat16 operands stay in float32. The unembedding is computed like every
      other matrix.
    - Single passes (`run`, `record`, `generate` and `measure`) have the accuracy of float32, and
      take three bfloat16 passes for each bfloat16 matrix.
    - A sweep keeps `x0` and `x0 @ W` for every matrix. If the memory budget cannot hold them for
      one prompt, the cells take three passes too. So do the cells of a mixture of experts.
    - A sweep's `attrs["noise"]` comes from running up to 24 cells again at full precision.
    - On a CPU, mixed saves memory but is slower than float32, because each weight is widened as it
      is multiplied.
    - On a GPU, a log-probability takes the whole vocabulary in one matmul if the unembedding is
      stored in bfloat16. That holds 4 bytes for each logit, so a small memory budget runs fewer
      cells at once. Other metrics and other unembeddings go through the vocabulary in blocks.
    - On a GPU, `x0 @ W` is added in the kernel after the matmul, so it is never written out for
      each cell.
    """


Config = TypeVar("Config", bound=ModelConfig)


def read_settings(flags: Flags, cls: type[Config]) -> Config:
    """Read the command's config, and apply the flags that choose the model. One must be named."""
    path = find_config(flags.config, flags.command)
    config = read_config(path, cls, {"dtype": flags.dtype})
    model = config.model if flags.model is None else flags.model
    if not model:
        raise InputError("No model is named. Pass --model, or set `model` in the config.")
    revision = flags.revision
    if revision is None and model == config.model:
        revision = config.revision  # It belongs to the config's model, and to no other.
    if flags.model is None and model.startswith(("./", "../")):
        model = str(path.resolve().parent / model)
    return dataclasses.replace(config, model=model, revision=revision)


# A config lists these before its edits, so that an edit's site may be one of their names.
@dataclass(frozen=True)
class DictionaryConfig:
    """A sparse autoencoder or transcoder to attach to the model.

    Give either `path` or `repo`. The other keys, except `name`, are the arguments of
    `ji.features.load`. A dry run downloads the dictionary too.
    """

    path: Path | None = None
    """A folder that holds the dictionary."""
    repo: str | None = None
    """The hub id of a repository that holds the dictionary."""
    subfolder: str | None = None
    """The dictionary's subfolder, where `path` or `repo` holds several."""
    revision: str | None = None
    """A branch, tag or commit of `repo`."""
    name: str = FEATURES
    """The name of the new site that holds the features. An edit can use it as its `site`."""
    site: str | None = None
    """The site that the dictionary reads. By default its files or its path say."""
    layer: int | None = None
    """The layer that the dictionary reads. By default its files or its path say."""
    writes: str | None = None
    """The site that a transcoder predicts. By default its files or its path say."""
    centre: bool | None = None
    """Whether the dictionary was trained on activations with each token's mean subtracted. Give it
    if the files do not say."""
    folded: bool | None = None
    """Whether TransformerLens had folded the norms and value biases of the model that the
    dictionary was trained on. Give it if the files do not say."""
    input_scale: float | None = None
    """The factor on the dictionary's input in training, which SAELens calls
    `norm_scaling_factor`."""
    any_model: bool = False
    """Whether to allow another model than the one that the dictionary's files name."""

    def __post_init__(self) -> None:
        if (self.path is None) == (self.repo is None):
            raise InputError('Give a dictionary either path = "its/folder" or repo = "its/hub-id".')
        check_name(self.name)


def load_dictionaries(configs: Sequence[DictionaryConfig]) -> list[tuple[Dictionary, str]]:
    """Load each dictionary, and pair it with the name of its site."""
    loaded = []
    for config in configs:
        options = dict(vars(config))
        path, repo, name = (options.pop(key) for key in ("path", "repo", "name"))
        found = ji.features.load(repo or path, **options)
        loaded += [(each, name) for each in (found if isinstance(found, list) else [found])]
    return loaded


@dataclass(frozen=True)
class Range:
    """A range is written `{start = 6, stop = 12}`, and leaves out `stop` as Python's does."""

    stop: int
    """The first number that is left out."""
    start: int = 0
    """The first number."""
    step: PositiveInt = 1
    """The distance from each number to the next."""


def expand(value: Any) -> Any:
    """Turn a config's Range into Python's range, and leave any other value as it is."""
    return range(value.start, value.stop, value.step) if isinstance(value, Range) else value


Indices = int | tuple[int, ...] | Range | None
Positions = int | str | tuple[int | str, ...] | Range | None


@dataclass(frozen=True)
class ActivationConfig:
    """The activations that `metric = "activation"` sums, selected as in an edit."""

    site: str
    """The site to read, such as `"mlp_post"`."""
    layer: Indices = None
    """The layers to sum over. By default, all."""
    head: Indices = None
    """The heads to sum over. By default, all."""
    neuron: Indices = None
    """The neurons to sum over. By default, all."""
    feature: Indices = None
    """The features of an attached dictionary to sum over. By default, all."""
    expert: Indices = None
    """The experts to sum over. By default, all."""
    position: Positions = None
    """The tokens to sum over, by index or by a name from the prompt file. By default, all."""
    key_position: Positions = None
    """For `scores` and `pattern`, the attended tokens to sum over. By default, all."""


def selection(config: ActivationConfig | EditConfig) -> ji.Selection:
    axes = ("layer", "head", "expert", "neuron", "feature", "position", "key_position")
    return ji.at(config.site, **{axis: expand(getattr(config, axis)) for axis in axes})


def position_names(config: ActivationConfig | EditConfig) -> list[str]:
    """List the positions and spans that a config selects by name."""
    given = (p if isinstance(p, tuple) else (p,) for p in (config.position, config.key_position))
    return [item for items in given for item in items if isinstance(item, str)]


@dataclass(frozen=True)
class EditConfig:
    """An edit: which activations to change, and how."""

    kind: Literal["patch", "zero", "mean", "scale"]
    """`"patch"` copies the activations from the prompts in the column `source`, `"zero"` sets them
    to 0, `"mean"` sets them to their mean over other prompts, and `"scale"` multiplies them."""
    site: str
    """The site to edit, such as `"z"`, `"resid_pre"` or `"mlp_post"`."""
    layer: Indices = None
    """The layers to edit. By default, all."""
    head: Indices = None
    """The heads to edit. By default, all."""
    neuron: Indices = None
    """The neurons to edit. By default, all."""
    feature: Indices = None
    """The features of an attached dictionary to edit. By default, all."""
    # Stored attributions are known by their config's repr, which a new field must not change.
    expert: Indices = field(default=None, repr=False)
    """The experts to edit. By default, all."""
    position: Positions = None
    """The tokens to edit: indices, names of positions and spans from the prompt file, or
    `"generated"` for the tokens after the prompt. By default, all."""
    key_position: Positions = None
    """For `scores` and `pattern`, the attended tokens, written like `position`. By default, all."""
    factor: float | None = None
    """The factor of a `"scale"` edit, which needs one."""
    reference: Path | None = None
    """For a `"mean"` edit, a prompt file to average over. By default the mean is over the column
    `source`."""
    columns: dict[str, str] = field(default_factory=dict)
    """The headers that the file `reference` uses, such as `{prompt = "text"}`."""

    def __post_init__(self) -> None:
        parse_site(self.site)
        if (self.factor is not None) != (self.kind == "scale"):
            raise InputError("A scale edit needs `factor`, and no other kind takes it.")
        if self.reference is not None and self.kind != "mean":
            raise InputError(f"Only a mean edit takes `reference`, and this is a {self.kind} edit.")
        if self.columns and self.reference is None:
            raise InputError(
                "An edit's `columns` are those of its `reference`, and it has none. For the "
                "prompt file's, move `columns` above the edit's table."
            )

    @property
    def needs_source(self) -> bool:
        return self.kind == "patch" or (self.kind == "mean" and self.reference is None)

    def build(self, source: ji.Prompts | None = None, bos: bool | None = None) -> ji.Edit:
        where = selection(self)
        if self.reference is not None:
            file = read_prompts(self.reference, renamed=self.columns, spans=position_names(self))
            source = ji.Prompts(file.columns["prompt"], file.positions, spans=file.spans, bos=bos)
        if self.kind == "zero":
            return ji.zero(where)
        if self.kind == "scale":
            return ji.scale(where, self.factor)
        return ji.patch(where, source) if self.kind == "patch" else ji.mean(where, source)
