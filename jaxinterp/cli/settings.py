"""The parts of a config that `sweep` and `eval` share: the model, dictionaries and edits."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from pydantic import PositiveInt

import jaxinterp as ji
from jaxinterp.errors import InputError
from jaxinterp.files.config import find_config, read_config
from jaxinterp.files.prompts import read_prompts
from jaxinterp.interventions.sites import FEATURES, parse_site
from jaxinterp.nn.attaching import check_name

if TYPE_CHECKING:
    from jaxinterp.interventions.edits import Edit
    from jaxinterp.interventions.prompts import Prompts
    from jaxinterp.interventions.selections import Selection
    from jaxinterp.nn.attaching import Dictionary


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model: str | None = None
    revision: str | None = None
    dtype: Literal["float32", "bfloat16", "mixed"] = "float32"


Config = TypeVar("Config", bound=ModelConfig)


def read_settings(
    name: str,
    cls: type[Config],
    *,
    kind: str,
    model: str | None,
    revision: str | None,
    dtype: str | None,
) -> Config:
    """Read a config, and apply the flags that choose the model."""
    config = read_config(name, cls, {"dtype": dtype}, kind=kind)
    if revision is None and model in (None, config.model):
        revision = config.revision  # It belongs to the config's model, and to no other.
    if model is None and config.model is not None and config.model.startswith(("./", "../")):
        model = str(find_config(name, kind).resolve().parent / config.model)
    chosen = config.model if model is None else model
    return dataclasses.replace(config, model=chosen, revision=revision)


@dataclass(frozen=True)
class DictionaryConfig:
    """A config lists these before its edits, so that an edit's site may be one of their names."""

    path: Path | None = None
    repo: str | None = None
    subfolder: str | None = None
    revision: str | None = None
    name: str = FEATURES
    site: str | None = None
    layer: int | None = None
    writes: str | None = None
    centre: bool | None = None
    folded: bool | None = None
    input_scale: float | None = None
    any_model: bool = False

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
        loaded.append((ji.features.load(repo or path, **options), name))
    return loaded


@dataclass(frozen=True)
class Range:
    """`{start = 6, stop = 12}`, which leaves out `stop` as Python does."""

    stop: int
    start: int = 0
    step: PositiveInt = 1


def expand(value: Any) -> Any:
    """Turn a config's Range into Python's range, and leave any other value as it is."""
    return range(value.start, value.stop, value.step) if isinstance(value, Range) else value


Indices = int | tuple[int, ...] | Range | None
Positions = int | str | tuple[int | str, ...] | Range | None


@dataclass(frozen=True)
class ActivationConfig:
    """The selection that `metric = "activation"` sums."""

    site: str
    layer: Indices = None
    head: Indices = None
    neuron: Indices = None
    feature: Indices = None
    expert: Indices = None
    position: Positions = None
    key_position: Positions = None


def selection(config: ActivationConfig | EditConfig) -> Selection:
    axes = ("layer", "head", "expert", "neuron", "feature", "position", "key_position")
    return ji.at(config.site, **{axis: expand(getattr(config, axis)) for axis in axes})


def position_names(config: ActivationConfig | EditConfig) -> list[str]:
    """List the positions and spans that a config selects by name."""
    given = (p if isinstance(p, tuple) else (p,) for p in (config.position, config.key_position))
    return [item for items in given for item in items if isinstance(item, str)]


@dataclass(frozen=True)
class EditConfig:
    kind: Literal["patch", "zero", "mean", "scale"]
    site: str
    layer: Indices = None
    head: Indices = None
    neuron: Indices = None
    feature: Indices = None
    # Stored attributions are known by their config's repr, which a new field must not change.
    expert: Indices = field(default=None, repr=False)
    position: Positions = None
    key_position: Positions = None
    factor: float | None = None
    reference: Path | None = None
    columns: dict[str, str] = field(default_factory=dict)  # of `reference`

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

    @property
    def names(self) -> list[str]:
        return position_names(self)

    def build(self, source: Prompts | None = None, bos: bool | None = None) -> Edit:
        where = selection(self)
        if self.reference is not None:
            file = read_prompts(self.reference, renamed=self.columns, spans=self.names)
            source = ji.Prompts(file.columns["prompt"], file.positions, spans=file.spans, bos=bos)
        if self.kind == "zero":
            return ji.zero(where)
        if self.kind == "scale":
            return ji.scale(where, self.factor)
        return ji.patch(where, source) if self.kind == "patch" else ji.mean(where, source)
